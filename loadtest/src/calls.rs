//! Sends the same calls directly, through nginx and through an enforcer, in turn. Figures from a shared
//! machine drift, so only the ratios within one run mean much.

use std::{path::Path, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use testbed::{Cluster, Pawlgate, Postgres, Redis, free_port};

use crate::{
    driver,
    mock::Mock,
    nginx::Nginx,
    report::{self, Row, Sample},
    usage::{self, Cores},
    workload::{self, Workload},
};

#[derive(clap::Args)]
#[group(id = "calls")]
pub(crate) struct Args {
    /// Calls in flight; each number is measured
    #[arg(long, value_delimiter = ',', default_values_t = [64, 1], value_parser = clap::value_parser!(u16).range(1..=4096))]
    connections: Vec<u16>,
    /// The length of one measurement
    #[arg(long, default_value = "3s", value_parser = humantime::parse_duration)]
    duration: Duration,
    /// Measurements of each target, interleaved; the median is shown
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// The size of a request's body
    #[arg(long, default_value_t = 1024)]
    request_bytes: usize,
    /// The size of a response's body
    #[arg(long, default_value_t = 1024)]
    result_bytes: usize,
    /// Rules in the policy, with a tool for every two
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u32).range(10..))]
    rules: u32,
}

struct Target {
    name: &'static str,
    port: u16,
    /// Whose CPU time counts; the first is the target itself.
    processes: Vec<(&'static str, u32)>,
}

pub(crate) async fn measure(args: Args, binary: &Path, json: bool) -> Result<()> {
    let cores = Cores::split()?;
    let mock = Mock::start(args.result_bytes, Duration::ZERO)?;
    let policy = workload::policy(mock.port, args.rules);
    let mut cluster =
        Cluster::start(Pawlgate::new(binary)?, Postgres::start(&[])?, Redis::start(&[])?, &[free_port()], &policy)?;
    let workload = Arc::new(Workload::new(&cluster.pawlgate, args.request_bytes)?);
    cluster.pawlgate.wrapper = cores.measured();
    cluster.add_enforcers(1)?;
    let nginx = Nginx::start(mock.port, &cluster.pawlgate.path(""), &std::mem::take(&mut cluster.pawlgate.wrapper))?;

    let enforcer = cluster.enforcers.first().context("no enforcer")?;
    let control = cluster.controls.first().context("no control node")?;
    let behind = [
        ("Redis", cluster.redis.process.id()),
        ("control", control.process.id()),
        ("Postgres", cluster.postgres.process.id()),
    ];
    let targets = [
        Target { name: "direct", port: mock.port, processes: Vec::new() },
        Target { name: "nginx", port: nginx.port, processes: vec![("nginx", nginx.process.id())] },
        Target {
            name: "pawlgate",
            port: enforcer.port,
            processes: [[("enforcer", enforcer.process.id())].as_slice(), &behind].concat(),
        },
    ];
    let measure = async |target: &Target, connections, duration| {
        let (cpu_before, received_before) = (usage::cpu_of_each(&target.processes)?, mock.calls());
        let load = driver::drive(target.port, connections, duration, &workload).await.with_context(|| target.name)?;
        let received = mock.calls() - received_before;
        ensure!(
            received == load.latencies.len(),
            "{} answered {} calls, but the upstream got {received}",
            target.name,
            load.latencies.len()
        );
        // An export of nothing returns once every record is in Postgres, so that work is counted too.
        cluster.pawlgate.run(&["audit", "export", "--since", "2200-01-01"])?;
        Sample::new(&load, &target.processes, &cpu_before)
    };
    let mut rows = Vec::new();
    for &connections in &args.connections {
        let mut samples: Vec<Vec<Sample>> = targets.iter().map(|_| Vec::new()).collect();
        for round in 0..=args.rounds {
            eprintln!(
                "{connections} connection(s): {}",
                if round == 0 { "warming up".into() } else { format!("round {round}") }
            );
            for (target, samples) in targets.iter().zip(&mut samples) {
                let sample =
                    measure(target, connections, if round == 0 { args.duration / 3 } else { args.duration }).await?;
                samples.extend((round > 0).then_some(sample));
            }
        }
        rows.extend(
            targets.iter().zip(&samples).map(|(target, samples)| Row::median(target.name, connections, samples)),
        );
    }
    report::print(rows, json)
}
