//! Scenarios in which the right answer to each call is known.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use serde_json::json;

use crate::{
    client::{Door, OK},
    driver::{Load, Pace, Plan},
    report::{self, Plot, Report},
    stage::{self, Stage},
    workload::{self, Shape, TOOL, USUAL},
};

const COLUMNS: [&str; 5] = ["Run", "Answer", "Calls", "p50 µs", "p99 µs"];
const ENFORCERS: usize = 3;
/// The version that is rolled out refuses amounts above this.
const CAP: f64 = 100.0;

#[derive(clap::Args)]
#[group(id = "exact")]
pub(crate) struct Args {
    #[arg(long, default_value_t = 64, value_parser = clap::value_parser!(u16).range(1..=4096))]
    connections: u16,
    #[command(flatten)]
    pace: Pace,
    #[command(flatten)]
    stage: stage::Args,
}

impl Args {
    async fn open(&self, binary: &Path) -> Result<(Stage, Plan)> {
        Ok((Stage::open(&self.stage, binary, ENFORCERS, None).await?, Plan::new(self.pace, self.connections)))
    }
}

pub(crate) async fn incident(args: Args, binary: &Path) -> Result<Report> {
    let (stage, plan) = args.open(binary).await?;
    let load =
        stage.run("the incident", Door::Mcp, &Plan { has_hijacks: true, conversation_calls: 75, ..plan }).await?;
    let count = |is_hijacked, has_run| {
        load.calls.iter().filter(|call| (call.is_hijacked, call.code == OK) == (is_hijacked, has_run)).count()
    };
    ensure!(count(true, true) == 0, "{} calls of hijacked agents reached the upstream", count(true, true));
    ensure!(count(false, false) == 0, "{} honest calls were refused: {:?}", count(false, false), load.codes());
    ensure!(count(true, false) > 0, "no agent got as far as its hijack; give a longer --duration");
    tell(Report::new("Hijacked agents among honest ones", &COLUMNS), "incident", &load)
}

pub(crate) async fn race(args: Args, binary: &Path) -> Result<Report> {
    let (stage, plan) = args.open(binary).await?;
    let (mut report, calls) = (Report::new("Races for quotas", &COLUMNS), 2 * u64::from(plan.connections));
    for (name, limit, max) in [
        ("calls", format!("calls: {calls}"), calls as f64),
        ("sum", format!("sum: args.amount, max: {}", 100 * calls), 100.0 * calls as f64),
    ] {
        // Under a new name, since counters outlast versions.
        let limits = format!(
            "{}  race-{}: {{tools: [{TOOL}], {limit}, window: 24h}}\n",
            workload::LIMITS,
            stage.users.numbers.call()
        );
        stage.apply(Shape { limits: &limits, ..USUAL })?;
        let load = stage.run(name, Door::Mcp, &plan).await?;
        let weight = |number| if name == "sum" { workload::amount(number) } else { 1.0 };
        let spent: f64 = load.with(OK).map(|call| weight(call.number)).sum();
        ensure!(spent <= max, "the upstream received {spent}, under a limit of {max}");
        let lightest = load.with("quota_exceeded").map(|call| weight(call.number)).reduce(f64::min);
        ensure!(lightest.is_some(), "the limit was never reached; give a longer --duration");
        ensure!(
            lightest.is_some_and(|weight| spent + weight > max),
            "a call was refused though it had room: {spent} of {max} are spent"
        );
        report = tell(report, &format!("{name}: {spent} of {max}"), &load)?;
    }
    Ok(report)
}

pub(crate) async fn rollout(args: Args, binary: &Path) -> Result<Report> {
    let (stage, plan) = args.open(binary).await?;
    let rule = format!("  - deny: {{tools: [{TOOL}], when: args.amount > {CAP}}}\n");
    let (pawlgate, end) = (stage.pawlgate(), Instant::now() + plan.pace.duration);
    std::fs::write(pawlgate.path("capped.yaml"), stage.policy(Shape { more_rules: &rule, ..USUAL }))?;
    // When each change was asked for, and when it was in force everywhere. Every other one is a rollback.
    let roll = async {
        let mut changes = Vec::new();
        while Instant::now() < end || changes.len() % 2 == 1 {
            tokio::time::sleep(Duration::from_millis(200)).await;
            let words = if changes.len() % 2 == 0 {
                ["policy", "apply", "capped.yaml"]
            } else {
                ["policy", "rollback", "--policy=loadtest"]
            };
            let (asked, output) =
                (Instant::now(), tokio::process::Command::from(pawlgate.command(&words)).output().await?);
            ensure!(
                output.status.success(),
                "a change failed: {}",
                String::from_utf8_lossy(&[output.stdout, output.stderr].concat())
            );
            changes.push((asked, Instant::now()));
        }
        Ok(changes)
    };
    let (load, changes) = tokio::try_join!(stage.run("rolling", Door::Mcp, &plan), roll)?;
    for call in &load.calls {
        let (done, asked) =
            (changes.partition_point(|it| it.1 <= call.due), changes.partition_point(|it| it.0 <= call.ended));
        let under =
            |changes: usize| if changes % 2 == 1 && workload::amount(call.number) > CAP { "not_allowed" } else { OK };
        ensure!(
            (done..=asked).any(|changes| under(changes) == call.code),
            "call {} was answered `{}` after {done} changes",
            call.number,
            call.code
        );
    }
    ensure!(load.with("not_allowed").count() > 0, "no call met the stricter version; give a longer --duration");
    let times = report::histogram(changes.iter().map(|(asked, done)| *done - *asked))?;
    let label = format!("{} changes, the slowest in {} ms", changes.len(), times.max() / 1000);
    tell(Report::new("Rollouts under load", &COLUMNS), &label, &load)
}

fn tell(mut report: Report, label: &str, load: &Load) -> Result<Report> {
    let mut series = Vec::new();
    for (code, count) in load.codes() {
        let times = report::histogram(load.with(code).map(|call| call.ended - call.due))?;
        report.add(json!([label, code, count, times.value_at_quantile(0.5), times.value_at_quantile(0.99)]));
        series.push((code.into(), times));
    }
    report.plots.extend([
        Plot::throughput(&format!("Answers over time ({label})"), load),
        Plot::latency(&format!("Latency ({label})"), series),
    ]);
    Ok(report)
}
