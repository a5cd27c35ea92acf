//! Starts a cluster and a mock upstream on loopback, and measures it.

mod audit;
mod calls;
mod cleaning;
mod control;
mod driver;
mod http;
mod mock;
mod nginx;
mod report;
mod streams;
mod surge;
mod usage;
mod workload;

use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;

/// Measures CPU per call, throughput and latency of an enforcer, beside a direct call and nginx. Linux only.
#[derive(Parser)]
#[command(args_conflicts_with_subcommands = true)]
struct Args {
    #[command(subcommand)]
    scenario: Option<Scenario>,
    #[command(flatten)]
    calls: calls::Args,
    /// The binary to measure [default: the one beside this]
    #[arg(long, global = true)]
    pawlgate: Option<PathBuf>,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Scenario {
    /// Measure how fast policies, halts and breakers reach a fleet, and how soon halts work after the leader dies
    Control(control::Args),
    /// Measure how fast records are stored, found, verified and replayed
    Audit(audit::Args),
    /// Measure how fast results are screened and redacted
    Cleaning(cleaning::Args),
    /// Measure what the model route adds before the first token, and what a long stream costs
    Streams(streams::Args),
    /// Grow the number of clients of a slow tool that has few slots
    Surge(surge::Args),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let Args { scenario, calls, pawlgate, json } = Args::parse();
    let binary = pawlgate.map_or_else(|| std::env::current_exe().map(|own| own.with_file_name("pawlgate")), Ok)?;
    let measured = async {
        match scenario {
            None => calls::measure(calls, &binary, json).await,
            Some(Scenario::Audit(args)) => audit::measure(args, &binary, json).await,
            Some(Scenario::Cleaning(args)) => cleaning::measure(args, json),
            Some(Scenario::Streams(args)) => streams::measure(args, &binary, json).await,
            Some(Scenario::Surge(args)) => surge::measure(args, &binary, json).await,
            Some(Scenario::Control(args)) => control::measure(args, &binary, json).await,
        }
    };
    // Returning drops the servers. Ctrl-C alone would leave their files behind.
    tokio::select! {
        measured = measured => measured,
        _ = tokio::signal::ctrl_c() => anyhow::bail!("interrupted"),
    }
}
