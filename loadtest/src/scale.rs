//! Whether a call costs more under many rules, under a large window, or among many conversations.

use std::{path::Path, time::Duration};

use anyhow::{Context, Result};
use serde_json::json;

use crate::{
    calls::{Subject, cpu},
    client::Door,
    driver::{Pace, Plan},
    report::Report,
    stage::{self, Stage},
    usage::Cores,
    workload::{Shape, USUAL},
};

/// Longer than Redis remembers a step.
const STEPS_EXPIRE: Duration = Duration::from_secs(65);
/// Places among [`Stage::processes`].
const ENFORCER: usize = 0;
const REDIS: usize = 2;

#[derive(clap::Args)]
#[group(id = "scale")]
pub(crate) struct Args {
    /// Conversations to begin, each with a message and a call
    #[arg(long, default_value_t = 1_000_000)]
    conversations: usize,
    /// Measurements on each side; the median is shown
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    #[command(flatten)]
    pace: Pace,
}

pub(crate) async fn measure(args: Args, binary: &Path) -> Result<Report> {
    let (cores, own) = (Cores::split()?, stage::Args::default());
    let (few, many) =
        (Stage::open(&own, binary, 1, Some(&cores)).await?, Stage::open(&own, binary, 1, Some(&cores)).await?);
    let (mut report, plan) =
        (Report::new("Scale", &["CPU µs/call", "Small", "Large", "Ratio"]), Plan::new(args.pace, 64));
    let mut compare = async |what: &str, shapes: [Shape<'_>; 2], processes: &[(&str, usize)]| {
        let mut samples = [Vec::new(), Vec::new()];
        [&few, &many].into_iter().zip(shapes).try_for_each(|(stage, shape)| stage.apply(shape))?;
        for round in 0..=args.rounds {
            for (stage, samples) in [&few, &many].into_iter().zip(&mut samples) {
                let subject =
                    Subject { name: what.into(), target: stage.target(Door::Mcp), processes: stage.processes() };
                let sample = subject.sample(stage, &plan, &format!("round {round}")).await?;
                samples.extend((round > 0).then_some(sample));
            }
        }
        for &(name, place) in processes {
            let [small, large] = samples.each_ref().map(|samples| cpu(samples, place).unwrap_or_default());
            report.add(json!([format!("{name}: {what}"), small, large, large / small]));
        }
        anyhow::Ok(())
    };
    many.pin(10_000)?;
    compare("100 and 10,000 tools and rules", [USUAL, Shape { rules: 10_000, ..USUAL }], &[("Enforcer", ENFORCER)])
        .await?;
    let windows =
        ["  window: {per: [conversation], calls: 100, window: 1m}\n", "  window: {calls: 1000000, window: 1m}\n"];
    compare(
        "a window of 100 and of 1,000,000 calls",
        windows.map(|limits| Shape { limits, ..USUAL }),
        &[("Redis", REDIS)],
    )
    .await?;

    let redis = |stage: &'_ Stage, command: &str| stage.cluster().context("no cluster")?.redis.query::<String>(command);
    let memory = || {
        let info = redis(&many, "INFO memory")?;
        anyhow::Ok(
            info.lines()
                .find_map(|line| line.strip_prefix("used_memory:"))
                .context("no `used_memory`")?
                .parse::<f64>()?,
        )
    };
    many.apply(USUAL)?;
    tokio::time::sleep(STEPS_EXPIRE).await;
    let (before, mut begun) = (memory()?, 0);
    while begun < args.conversations {
        let plan = Plan { conversation_calls: 1, request_bytes: 0, ..plan.clone() };
        let load = many.drive(&format!("{begun} conversations"), &many.target(Door::Begin), &plan).await?;
        begun += load.require_no_refusal().map(|()| load.calls.len())?;
    }
    tokio::time::sleep(STEPS_EXPIRE).await;
    let each = (memory()? - before) / begun as f64;
    compare(
        &format!("thousands of conversations and {}", args.conversations),
        [USUAL, USUAL],
        &[("Enforcer", ENFORCER), ("Redis", REDIS)],
    )
    .await?;
    report.add(json!(["Redis's bytes for a conversation", null, each, null]));
    Ok(report)
}
