//! How fast records are stored, found, verified and replayed. They are made up, and sent as an enforcer sends them.

use std::{
    fs::File,
    path::Path,
    process::Stdio,
    time::{Duration, Instant, UNIX_EPOCH},
};

use anyhow::{Context, Result, ensure};
use api::{Decision, Milestone, Outcome, Record, record::Event};
use prost::Message;
use testbed::{Cluster, Feeder, Pawlgate, Postgres, Redis, free_port, id_at};

use crate::{
    report::{Report, percentile},
    usage::{self, Cores},
    workload::{self, TOOL},
};

/// So many conversations are under way at once, and each has so many calls.
const AT_ONCE: u64 = 1000;
const CONVERSATION_CALLS: u64 = 20;
const CALLS_A_BATCH: u64 = 2000;
const VISITS: usize = 10;
/// The calls are spread over this long before now.
const SPAN_US: u64 = 30 * 86_400_000_000;

#[derive(clap::Args)]
#[group(id = "audit")]
pub(crate) struct Args {
    /// Calls to store, spread over 30 days
    #[arg(long, default_value_t = 5_000_000, value_parser = clap::value_parser!(u64).range(20_000..))]
    calls: u64,
}

pub(crate) async fn measure(Args { calls }: Args, binary: &Path) -> Result<Report> {
    let calls = calls.next_multiple_of(AT_ONCE * CONVERSATION_CALLS);
    let (cores, policy) = (
        Cores::split()?,
        workload::USUAL.policy("http://127.0.0.1:1").replacen("\nprovenance: refuse", "\nprovenance: alert", 1),
    );
    let postgres = Postgres::start(&[])?;
    cores.give_measured(postgres.process.id())?;
    let cluster = Cluster::start(Pawlgate::new(binary)?, postgres, Redis::start(&[])?, &[free_port()], &policy)?;
    let (pawlgate, control) = (&cluster.pawlgate, cluster.controls.first().context("no control node")?);
    let mut report = Report::of_figures("The record");
    let mut row = |what: &str, figure| report.figure(what, figure);

    let processes = [("Postgres", cluster.postgres.process.id()), ("control", control.process.id())];
    let (before, began) = (usage::cpu_of_each(&processes)?, Instant::now());
    feed(Feeder::join(pawlgate, &control.url, "feeder").await?, calls).await?;
    let last = conversation(calls - 1);
    while pawlgate.run(&["audit", "export", "--conversation", &last])?.lines().count() < CONVERSATION_CALLS as usize {
        tokio::task::yield_now().await;
    }
    row("Stored, calls/s", calls as f64 / began.elapsed().as_secs_f64());
    for ((name, _), (after, before)) in processes.iter().zip(usage::cpu_of_each(&processes)?.iter().zip(before)) {
        row(&format!("CPU of {name} for that, µs/call"), (after - before) / calls as f64);
    }

    let mut times = Vec::new();
    for n in 0..100 {
        let (id, began) = (conversation(n * 7919 * 611 % calls), Instant::now());
        let shown = pawlgate.run(&["audit", "show", &id])?;
        times.push(began.elapsed());
        ensure!(shown.matches("model calls").count() as u64 == CONVERSATION_CALLS, "`audit show {id}` lacks calls");
    }
    for percent in [50, 99] {
        row(
            &format!("`audit show` of a conversation, p{percent} ms"),
            percentile(&mut times, percent).as_secs_f64() * 1e3,
        );
    }

    for (what, filter) in [("a user", ["--user", "user7"]), ("nothing", ["--tool", "none"])] {
        let (seconds, _) = run(pawlgate, &[["audit", "search"], filter].concat(), "found")?;
        row(&format!("`audit search` that finds {what}, ms"), seconds * 1e3);
    }
    for (page, slowest) in pages(pawlgate, calls).await? {
        row(&format!("Console, {page}, slowest of {VISITS} in ms"), slowest.as_secs_f64() * 1e3);
    }

    let (seconds, _) = run(pawlgate, &["audit", "verify"], "verified")?;
    row("`audit verify`, calls/s", calls as f64 / seconds);
    let (seconds, _) = run(pawlgate, &["audit", "export", "--since", "6d"], "export")?;
    row("`audit export`, calls/s", calls as f64 / 5.0 / seconds);
    for (what, args, share) in [
        ("an export of 6 days", ["export"].as_slice(), 0.2),
        ("6 days from the store", &["--since=6d", "--warm-up=0s"], 0.2),
        ("30 days from the store", &["--since=31d"], 1.0),
    ] {
        let (seconds, megabytes) = run(pawlgate, &[&["replay", "applied.yaml", "--check"], args].concat(), "replayed")?;
        row(&format!("`replay` of {what}, calls/s"), share * calls as f64 / seconds);
        row(&format!("`replay` of {what}, peak MB"), megabytes);
    }

    Ok(report)
}

async fn pages(pawlgate: &Pawlgate, calls: u64) -> Result<Vec<(&'static str, Duration)>> {
    let link = pawlgate.run(&["console"])?;
    let (base, _) = link.split_once("/login").context("`console` prints no link")?;
    let browser = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none()).build()?;
    let login = browser.get(&link).send().await?;
    let cookie = login
        .headers()
        .get("set-cookie")
        .context("the link does not log in")?
        .to_str()?
        .split(';')
        .next()
        .unwrap_or_default();
    let (mut slowest, old) = (Vec::new(), conversation(calls / 10));
    for (page, path) in [
        ("overview of a month", "/?range=month"),
        ("approvals", "/approvals"),
        ("latest conversations", "/conversations"),
        ("search by user", "/conversations?tenant=tenant7&user=user7"),
        ("search that finds nothing", "/conversations?tool=none&verdict=refuse"),
        ("timeline", &format!("/conversations/timeline?id={old}")),
        ("policies", "/policies"),
        ("fleet", "/fleet"),
    ] {
        let mut times = Vec::new();
        for _ in 0..VISITS {
            let began = Instant::now();
            let html = browser
                .get(format!("{base}{path}"))
                .header("cookie", cookie)
                .send()
                .await?
                .error_for_status()?
                .text()
                .await?;
            times.push(began.elapsed());
            ensure!(!html.contains(r#"role="alert""#), "the page {path} shows an error");
        }
        slowest.push((page, percentile(&mut times, 100)));
    }
    Ok(slowest)
}

fn conversation(call: u64) -> String {
    format!("c{}", call / (AT_ONCE * CONVERSATION_CALLS) * AT_ONCE + call % AT_ONCE)
}

async fn feed(mut feeder: Feeder, calls: u64) -> Result<()> {
    let (now_us, note, mut serials) = (UNIX_EPOCH.elapsed()?.as_micros() as u64, workload::note(100), 0..);
    let mut record = |event| {
        Record { event: Some(event), run: 1, serial: serials.next().unwrap_or_default() }.encode_to_vec().into()
    };
    let call = |n: u64| {
        let order = now_us - (calls - n) * (SPAN_US / calls);
        let (at_us, user) = (order.cast_signed(), n % AT_ONCE);
        let claims = format!(
            r#"{{"aud":"pawlgate","exp":1800000000,"iss":"pawlgate","region":"eu","roles":["support"],"sub":"user{user}"}}"#
        );
        let decision = Decision {
            call_id: id_at(at_us),
            at_us,
            order,
            ledger_ms: order / 1000,
            policy: workload::NAME.into(),
            policy_version: 1,
            door: "mcp".into(),
            tenant: format!("tenant{}", user % 10),
            user: format!("user{user}"),
            client: "127.0.0.1".into(),
            identity: format!(r#"{{"roles":["support"],"claims":{claims}}}"#),
            conversation: conversation(n),
            tool: TOOL.into(),
            arguments: workload::arguments(n, n, &note),
            rule: "rules[0]".into(),
            ..Decision::default()
        };
        let outcome = Outcome {
            call_id: decision.call_id.clone(),
            at_us: at_us + 900,
            order: order + 900,
            status: "ok".into(),
            duration_us: 900,
            ..Outcome::default()
        };
        [Event::Decision(decision), Event::Outcome(outcome)]
    };
    for first in (0..calls).step_by(CALLS_A_BATCH as usize) {
        feeder.send((first..calls.min(first + CALLS_A_BATCH)).flat_map(call).map(&mut record).collect()).await?;
    }
    feeder
        .send(vec![record(Event::Milestone(Milestone { at_us: now_us.cast_signed(), is_closing: true, follows: 0 }))])
        .await
}

/// Runs a command that must succeed, with its output in `file`. Returns its seconds and its peak memory.
fn run(pawlgate: &Pawlgate, args: &[&str], file: &str) -> Result<(f64, f64)> {
    let (began, mut peak) = (Instant::now(), 0.0);
    let mut child = pawlgate.command(args).stdin(Stdio::null()).stdout(File::create(pawlgate.path(file))?).spawn()?;
    loop {
        peak = usage::peak_megabytes(child.id()).unwrap_or(peak);
        if let Some(status) = child.try_wait()? {
            ensure!(
                status.success(),
                "`pawlgate {}` failed: {:.2000}",
                args.join(" "),
                std::fs::read_to_string(pawlgate.path(file))?
            );
            return Ok((began.elapsed().as_secs_f64(), peak));
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}
