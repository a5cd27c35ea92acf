//! Ever more clients for a slow tool with few slots. Each calls again as soon as it is answered, or
//! after the `retry_after_ms` of a refusal.

use std::{path::Path, time::Duration};

use anyhow::{Result, ensure};
use serde_json::json;
use tokio::time::sleep;

use crate::{
    client::{Door, OK},
    driver::{Pace, Plan},
    report::{Plot, Report, histogram},
    stage::{self, Stage},
    workload::{Shape, TOOL, USUAL},
};

const TOOL_TIME: Duration = Duration::from_millis(100);
const SLOTS: u64 = 100;
/// Clients arrive over this long, and are measured after twice that.
const RAMP: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
#[group(id = "surge")]
pub(crate) struct Args {
    /// The number of clients at each stage
    #[arg(long, value_delimiter = ',', default_value = "200,2000,10000", value_parser = clap::value_parser!(u16).range(1..=25_000))]
    clients: Vec<u16>,
    /// How long each stage is measured
    #[arg(long, default_value = "15s", value_parser = humantime::parse_duration)]
    duration: Duration,
    #[command(flatten)]
    stage: stage::Args,
}

pub(crate) async fn measure(args: Args, binary: &Path) -> Result<Report> {
    let stage = Stage::open(&args.stage, binary, 3, None).await?;
    let limits = format!("  slots: {{tools: [{TOOL}], concurrent: {SLOTS}, queue: {{size: 2000, wait: 5s}}}}\n");
    stage.apply(Shape { limits: &limits, ..USUAL })?;
    stage.mock.answer_with(1024, TOOL_TIME);
    let columns = [
        "Clients",
        "Ran",
        "Most at once",
        "Slots busy %",
        "Wait p50 ms",
        "Wait p99 ms",
        "Timed out",
        "Refused",
        "Refusal p99 ms",
    ];
    let mut report = Report::new("A surge", &columns);
    for clients in args.clients {
        let plan =
            Plan { ramp: Some(RAMP), ..Plan::new(Pace { duration: 2 * RAMP + args.duration, rate: None }, clients) };
        let watch = async {
            sleep(2 * RAMP).await;
            let (early, _) = stage.mock.take_use();
            sleep(args.duration).await;
            (early, stage.mock.take_use())
        };
        let label = format!("{clients} clients");
        let (load, (early, (peak, busy))) = tokio::join!(stage.run(&label, Door::Mcp, &plan), watch);
        let (load, peak) = (load?, early.max(peak).max(stage.mock.take_use().0));
        ensure!(peak <= SLOTS, "the tool had {peak} calls at once");
        let is_usual = |code: &&str| matches!(*code, OK | "queue_timeout" | "rate_limited" | "unavailable");
        ensure!(load.codes().keys().all(is_usual), "calls failed: {:?}", load.codes());
        let measured = load.began + 2 * RAMP..load.began + plan.pace.duration;
        let times = |codes: &[&str], less| {
            let calls =
                load.calls.iter().filter(|call| measured.contains(&call.ended) && codes.contains(&call.code.as_str()));
            histogram(calls.map(|call| (call.ended - call.due).saturating_sub(less)))
        };
        let (waits, refusals) = (times(&[OK], TOOL_TIME)?, times(&["rate_limited", "unavailable"], Duration::ZERO)?);
        report.add(json!([
            clients,
            waits.len(),
            peak,
            100.0 * busy.div_duration_f64(args.duration) / SLOTS as f64,
            waits.value_at_quantile(0.5) / 1000,
            waits.value_at_quantile(0.99) / 1000,
            times(&["queue_timeout"], Duration::ZERO)?.len(),
            refusals.len(),
            refusals.value_at_quantile(0.99) / 1000,
        ]));
        report.plots.push(Plot::throughput(&label, &load));
    }
    Ok(report)
}
