//! Loads a cluster, checks what it did, and reports how fast it was.

mod audit;
mod calls;
mod cleaning;
mod client;
mod control;
mod driver;
mod exact;
mod features;
mod html;
mod http;
mod issuer;
mod mock;
mod nginx;
mod peer;
mod report;
mod scale;
mod stage;
mod streams;
mod surge;
mod usage;
mod workload;

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Parser;

/// Loads a cluster, which it starts on loopback unless you give --enforcer. The run fails unless what the mock upstream
/// received agrees with the limits, the answers and the audit log. Linux only.
#[derive(Parser)]
struct Args {
    #[command(subcommand)]
    scenario: Scenario,
    /// The binary to measure, and to steer the cluster with [default: the one beside this]
    #[arg(long, global = true, value_name = "FILE")]
    pawlgate: Option<PathBuf>,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    /// Also write the report, with plots, as one page
    #[arg(long, global = true, value_name = "FILE")]
    html: Option<PathBuf>,
}

#[derive(clap::Subcommand)]
enum Scenario {
    /// CPU per call, throughput and latency at each door, beside a direct call, nginx and any peers
    Calls(calls::Args),
    /// Hijacked agents among honest ones: none of their writes may arrive, and all of the others' must
    Incident(exact::Args),
    /// Clients race for quotas at all enforcers: exactly the quota must arrive
    Race(exact::Args),
    /// A policy is rolled forward and back under load: each call must meet the version that was in force
    Rollout(exact::Args),
    /// Ever more clients of a slow tool that has few slots
    Surge(surge::Args),
    /// What many rules, many live conversations and a large window cost, and Redis's memory for a conversation
    Scale(scale::Args),
    /// How fast policies, halts and breakers reach a fleet, and how soon halts work after the leader dies
    Control(control::Args),
    /// How fast records are stored, found, shown, verified and replayed
    Audit(audit::Args),
    /// How fast results are screened and redacted
    Cleaning(cleaning::Args),
    /// What the model route adds before the first token, and what a long stream costs
    Streams(streams::Args),
    /// Compiling, starting, listing, SQL and stdio tools, each at several sizes
    Features,
    #[command(hide = true)]
    ServeStdio,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let Args { scenario, pawlgate, json, html } = Args::parse();
    let binary = pawlgate.map_or_else(|| std::env::current_exe().map(|own| own.with_file_name("pawlgate")), Ok)?;
    if matches!(scenario, Scenario::ServeStdio) {
        return mock::serve_stdio();
    }
    anyhow::ensure!(binary.is_file(), "there is no binary at {}; give --pawlgate", binary.display());
    // Before the run, so that a wrong path does not cost its results.
    let create = |path: PathBuf| {
        std::fs::File::options()
            .write(true)
            .create(true)
            .truncate(false)
            .open(&path)
            .with_context(|| format!("cannot write {}", path.display()))
    };
    let page = html.map(create).transpose()?;
    let measured = async {
        match scenario {
            Scenario::Calls(args) => calls::measure(args, &binary).await,
            Scenario::Incident(args) => exact::incident(args, &binary).await,
            Scenario::Race(args) => exact::race(args, &binary).await,
            Scenario::Rollout(args) => exact::rollout(args, &binary).await,
            Scenario::Surge(args) => surge::measure(args, &binary).await,
            Scenario::Scale(args) => scale::measure(args, &binary).await,
            Scenario::Control(args) => control::measure(args, &binary).await,
            Scenario::Audit(args) => audit::measure(args, &binary).await,
            Scenario::Cleaning(args) => cleaning::measure(args),
            Scenario::Streams(args) => streams::measure(args, &binary).await,
            Scenario::Features | Scenario::ServeStdio => features::measure(&binary).await,
        }
    };
    // Returning drops the servers. Ctrl-C alone would leave their files behind.
    let report = tokio::select! {
        measured = measured => measured?,
        _ = tokio::signal::ctrl_c() => anyhow::bail!("interrupted"),
    };
    println!("{}", if json { report.json().to_string() } else { report.text() });
    page.map_or(Ok(()), |page| page.set_len(0).map_err(Into::into).and_then(|()| html::write(&report, page)))
}
