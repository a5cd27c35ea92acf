//! Behind `deploy/local-cluster`: Postgres, Redis, three control nodes and three enforcers, until a signal.

use std::{env, fs, net::TcpListener};

use anyhow::{Context, Result};
use nix::sys::signal::{SigSet, Signal};
use pawlgate_testbed::{Cluster, Pawlgate, Postgres, Redis, free_port};

fn main() -> Result<()> {
    let file = env::args_os().nth(1).context("usage: local-cluster POLICY")?;
    let policy = fs::read_to_string(&file).with_context(|| format!("cannot read {}", file.display()))?;
    let binary = env::current_exe()?.with_file_name("pawlgate");
    let mut pawlgate = Pawlgate::new(&binary)?;
    let is_passed_on = |name: &String| {
        name.starts_with("PAWLGATE_SECRET_") || matches!(name.as_str(), "PAWLGATE_SECRETS" | "PAWLGATE_LOG")
    };
    pawlgate.env.extend(env::vars().filter(|(name, _)| is_passed_on(name)));

    // Held back from the start, so that even an early Ctrl-C leaves nothing behind.
    let signals = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP]);
    signals.thread_block()?;
    let usual_or_free = |port| if TcpListener::bind(("127.0.0.1", port)).is_ok() { port } else { free_port() };
    let mut cluster = Cluster::start(
        pawlgate,
        Postgres::start(&[])?,
        Redis::start(&[])?,
        &[7401, 7411, 7421].map(usual_or_free),
        &policy,
    )?;
    cluster.add_enforcers_at(&[7400, 7410, 7420].map(usual_or_free), &[])?;

    println!("# Postgres {}\n# Redis {}", cluster.postgres.url, cluster.redis.url);
    for (kind, nodes) in [("control", &cluster.controls), ("enforcer", &cluster.enforcers)] {
        nodes.iter().for_each(|node| println!("# {kind} {} (process {})", node.url, node.process.id()));
    }
    println!("# Logs are in {}. All is deleted at Ctrl-C. In another shell:", cluster.pawlgate.path("").display());
    for (name, value) in cluster
        .pawlgate
        .env
        .iter()
        .filter(|(name, _)| matches!(name.as_str(), "PAWLGATE_CONTROL" | "PAWLGATE_ADMIN_TOKEN"))
    {
        println!("export {name}={value}");
    }
    println!("alias pawlgate='{}'", binary.display());
    signals.wait()?;
    Ok(())
}
