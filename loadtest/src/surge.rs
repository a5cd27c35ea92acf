//! Ever more clients for a slow tool with few slots. Each calls again as soon as it is answered, or
//! after the `retry_after_ms` of a refusal.

use std::{
    path::Path,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use comfy_table::{Table, presets};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde::Serialize;
use serde_json::Value;
use testbed::{Cluster, Pawlgate, Postgres, Redis, free_port};
use tokio::{io::AsyncWriteExt, net::TcpStream, task::JoinSet, time::sleep};

use crate::{
    http,
    mock::Mock,
    report::percentile,
    workload::{TOOL, Workload},
};

const TOOL_TIME: Duration = Duration::from_millis(100);
const SLOTS: u64 = 100;
/// New clients arrive over this long, and are measured after twice that.
const RAMP: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
#[group(id = "surge")]
pub(crate) struct Args {
    /// The number of clients at each stage
    #[arg(long, value_delimiter = ',', default_value = "200,2000,10000", value_parser = clap::value_parser!(u16).range(1..=25_000))]
    clients: Vec<u16>,
    /// How long each stage is measured
    #[arg(long, default_value_t = 15, value_parser = clap::value_parser!(u16).range(1..))]
    seconds: u16,
}

#[derive(Default)]
struct Tally {
    waits: Vec<Duration>,
    refusals: Vec<Duration>,
    timeouts: usize,
}

#[derive(Serialize)]
struct Row {
    clients: usize,
    ran: usize,
    most_at_once: u64,
    busy_percent: f64,
    wait_p50_ms: u128,
    wait_p99_ms: u128,
    timed_out_percent: f64,
    refused: usize,
    refusal_p50_ms: u128,
    refusal_p99_ms: u128,
}

pub(crate) async fn measure(args: Args, binary: &Path, json: bool) -> Result<()> {
    let most_files = getrlimit(Resource::RLIMIT_NOFILE)?.1;
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;
    let mock = Mock::start(1024, TOOL_TIME)?;
    let policy = format!(
        "upstreams: {{shop: {{mcp: 'http://127.0.0.1:{}/mcp'}}}}\ntools: {{{TOOL}: {{upstream: shop, effect: write}}}}\n\
         rules: [allow: {{}}]\nlimits: {{slots: {{concurrent: {SLOTS}, queue: {{size: 2000, wait: 5s}}}}}}\n",
        mock.port
    );
    let mut cluster =
        Cluster::start(Pawlgate::new(binary)?, Postgres::start(&[])?, Redis::start(&[])?, &[free_port()], &policy)?;
    cluster.add_enforcers(3)?;
    let (workload, tally) = (Arc::new(Workload::new(&cluster.pawlgate, 1024)?), Arc::<Mutex<Tally>>::default());
    let take = || tally.lock().map(|mut tally| std::mem::take(&mut *tally)).map_err(|_| anyhow!("a client panicked"));
    let (mut clients, mut rows) = (JoinSet::new(), Vec::new());
    for stage in args.clients {
        let arriving = usize::from(stage).saturating_sub(clients.len());
        for (node, index) in cluster.enforcers.iter().cycle().zip(0..arriving) {
            let start = RAMP.mul_f64(index as f64 / arriving as f64);
            clients.spawn(call_forever(node.port, start, Arc::clone(&workload), Arc::clone(&tally)));
        }
        sleep(2 * RAMP).await;
        let ((early_peak, _), _, began) = (mock.take_use(), take()?, Instant::now());
        tokio::select! {
            Some(failed) = clients.join_next() => return failed?,
            () = sleep(Duration::from_secs(args.seconds.into())) => {}
        }
        let ((peak, busy), Tally { mut waits, mut refusals, timeouts }) = (mock.take_use(), take()?);
        ensure!(peak.max(early_peak) <= SLOTS, "the tool had {} calls at once", peak.max(early_peak));
        rows.push(Row {
            clients: clients.len(),
            ran: waits.len(),
            most_at_once: peak,
            busy_percent: 100.0 * busy.div_duration_f64(began.elapsed()) / SLOTS as f64,
            wait_p50_ms: percentile(&mut waits, 50).as_millis(),
            wait_p99_ms: percentile(&mut waits, 99).as_millis(),
            timed_out_percent: 100.0 * timeouts as f64 / (timeouts + waits.len()).max(1) as f64,
            refused: refusals.len(),
            refusal_p50_ms: percentile(&mut refusals, 50).as_millis(),
            refusal_p99_ms: percentile(&mut refusals, 99).as_millis(),
        });
    }
    if json {
        println!("{}", serde_json::to_string(&rows)?);
        return Ok(());
    }
    let mut table = Table::new();
    let header = [
        "Clients",
        "Ran",
        "Most at once",
        "Slots busy",
        "Wait p50/p99 ms",
        "Timed out",
        "Refused",
        "Refusal p50/p99 ms",
    ];
    table.load_preset(presets::ASCII_MARKDOWN).set_header(header).add_rows(rows.iter().map(|row| {
        [
            row.clients.to_string(),
            row.ran.to_string(),
            row.most_at_once.to_string(),
            format!("{:.1}%", row.busy_percent),
            format!("{} / {}", row.wait_p50_ms, row.wait_p99_ms),
            format!("{:.2}%", row.timed_out_percent),
            row.refused.to_string(),
            format!("{} / {}", row.refusal_p50_ms, row.refusal_p99_ms),
        ]
    }));
    println!("{table}");
    Ok(())
}

/// Returns only with an error.
async fn call_forever(port: u16, start: Duration, workload: Arc<Workload>, tally: Arc<Mutex<Tally>>) -> Result<()> {
    sleep(start).await;
    let mut stream = TcpStream::connect(("127.0.0.1", port)).await?;
    stream.set_nodelay(true)?;
    let (mut request, mut buffer) = (Vec::new(), Vec::new());
    loop {
        workload.next_request(&mut request)?;
        let sent = Instant::now();
        stream.write_all(&request).await?;
        let body = http::read(&mut stream, &mut buffer).await?.context("the connection was closed")?.body;
        let (took, answer) = (sent.elapsed(), serde_json::from_slice::<Value>(body)?);
        let refusal = |field: &str| answer.pointer("/result/_meta/pawlgate~1refusal")?.get(field);
        if let Ok(mut tally) = tally.lock() {
            match refusal("code").and_then(Value::as_str) {
                None if answer.pointer("/result/isError") == Some(&false.into()) => {
                    tally.waits.push(took.saturating_sub(TOOL_TIME))
                }
                Some("queue_timeout") => tally.timeouts += 1,
                Some("rate_limited" | "unavailable") => tally.refusals.push(took),
                _ => bail!("a call failed: {answer:.600}"),
            }
        }
        if let Some(ms) = refusal("retry_after_ms").and_then(Value::as_u64) {
            sleep(Duration::from_millis(ms)).await;
        }
    }
}
