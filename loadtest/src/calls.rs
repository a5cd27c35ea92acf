//! Sends the same calls to each target in turn. Figures from a shared machine drift, so only the ratios within one run
//! mean much.

use std::path::Path;

use anyhow::Result;
use hdrhistogram::Histogram;
use serde_json::json;

use crate::{
    client::{Door, Target},
    driver::{Pace, Plan},
    nginx::Nginx,
    peer::Peer,
    report::{Plot, Report, median},
    stage::{self, Stage},
    usage::{self, Cores},
    workload::{Shape, USUAL},
};

#[derive(clap::Args)]
#[group(id = "calls")]
pub(crate) struct Args {
    /// Each is measured
    #[arg(long, value_delimiter = ',', default_value = "mcp")]
    door: Vec<Door>,
    /// Each number is measured
    #[arg(long, value_delimiter = ',', default_values_t = [64, 1], value_parser = clap::value_parser!(u16).range(1..=4096))]
    connections: Vec<u16>,
    #[command(flatten)]
    pace: Pace,
    /// Measurements of each target, interleaved; the median is shown
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// The size of a request's body
    #[arg(long, default_value_t = 1024, value_parser = clap::value_parser!(u32).range(..=4_000_000))]
    request_bytes: u32,
    /// The size of a response's body; each is measured
    #[arg(long, value_delimiter = ',', default_value = "1024", value_parser = clap::value_parser!(u32).range(..=2_000_000))]
    result_bytes: Vec<u32>,
    /// Results are a JSON list of orders, and not prose
    #[arg(long)]
    json_results: bool,
    /// Rules in the policy, and as many tools
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u32).range(10..))]
    rules: u32,
    /// Keep no results in the audit log, as under `audit: {results: none}`
    #[arg(long)]
    keep_no_results: bool,
    /// name=N,url=U,pid=P, with more pid= for what is behind it. It gets the first door's calls, for --mock; or with
    /// body=FILE that file, which for a grpc:// URL is an encoded message. Repeat for several
    #[arg(long, value_name = "PEER")]
    peer: Vec<Peer>,
    #[command(flatten)]
    stage: stage::Args,
}

pub(crate) struct Subject {
    pub(crate) name: String,
    pub(crate) target: Target,
    /// Whose CPU time counts. The first is its own.
    pub(crate) processes: Vec<(String, u32)>,
}

/// One measurement.
pub(crate) struct Sample {
    calls_per_second: f64,
    latencies: Histogram<u64>,
    /// Of each process.
    cpu_us_per_call: Vec<f64>,
    resident_mb: Option<f64>,
    heap_mb: Option<f64>,
}

pub(crate) async fn measure(args: Args, binary: &Path) -> Result<Report> {
    let cores = Cores::split()?;
    let stage = Stage::open(&args.stage, binary, 1, Some(&cores)).await?;
    stage.pin(args.rules)?;
    stage.mock.set_json(args.json_results);
    stage.apply(Shape {
        rules: args.rules,
        rest: if args.keep_no_results { "audit: {results: none}\n" } else { "" },
        ..USUAL
    })?;
    let nginx = stage
        .cluster()
        .map(|_| Nginx::start(&stage.mock_url, &stage.pawlgate().path(""), &cores.measured()))
        .transpose()?;

    let door = args.door.first().copied().filter(|door| !door.is_grpc()).unwrap_or(Door::Mcp);
    let other = |name: &str, url: &str, body, processes: &[u32]| {
        let target = Target { urls: vec![url.parse()?], is_pawlgate: false, body, ..stage.target(door) };
        anyhow::Ok(Subject {
            name: name.into(),
            target,
            processes: processes.iter().map(|&id| (format!("process {id}"), id)).collect(),
        })
    };
    let mut subjects = vec![other("direct", &stage.mock_url, None, &[])?];
    subjects.extend(nginx.as_ref().map(|it| other("nginx", &it.url, None, &[it.process.id()])).transpose()?);
    for Peer { name, url, processes, body } in &args.peer {
        processes.first().map(|&own| cores.give_measured(own)).transpose()?;
        subjects.push(other(name, url.as_str(), body.clone(), processes)?);
    }
    let own = |&door: &Door| Subject {
        name: format!("pawlgate {}", door.name()),
        target: stage.target(door),
        processes: stage.processes(),
    };
    subjects.extend(args.door.iter().map(own));

    let columns = [
        "Target",
        "Result bytes",
        "Connections",
        "Calls/s",
        "p50 µs",
        "p99 µs",
        "CPU µs/call",
        "× nginx",
        "RSS MB",
        "Heap MB",
        "CPU µs/call behind it",
        "All × nginx",
    ];
    let mut report = Report::new("The cost of a call", &columns);
    for (&bytes, &connections) in
        args.result_bytes.iter().flat_map(|bytes| args.connections.iter().map(move |it| (bytes, it)))
    {
        stage.mock.answer_with(bytes as usize, Default::default());
        let mut plan = Plan { request_bytes: args.request_bytes as usize, ..Plan::new(args.pace, connections) };
        let mut samples = Vec::from_iter(subjects.iter().map(|_| Vec::new()));
        for round in 0..=args.rounds {
            plan.pace.duration = args.pace.duration / if round == 0 { 3 } else { 1 };
            for (subject, samples) in subjects.iter().zip(&mut samples) {
                let sample =
                    subject.sample(&stage, &plan, &format!("{connections} connection(s), round {round}")).await?;
                samples.extend((round > 0).then_some(sample));
            }
        }
        let measured = Vec::from_iter(subjects.iter().zip(&samples));
        let hop = measured.iter().find(|(subject, _)| subject.name == "nginx").and_then(|(_, samples)| cpu(samples, 0));
        for (subject, samples) in &measured {
            let of = |field: fn(&Sample) -> Option<f64>| median(samples.iter().filter_map(field));
            let each = Vec::from_iter((0..subject.processes.len()).filter_map(|place| cpu(samples, place)));
            let behind = subject.processes.iter().zip(&each).skip(1).map(|((name, _), cpu)| format!("{name} {cpu:.1}"));
            report.add(json!([
                subject.name,
                bytes,
                connections,
                of(|it| Some(it.calls_per_second)),
                of(|it| Some(it.latencies.value_at_quantile(0.5) as f64)),
                of(|it| Some(it.latencies.value_at_quantile(0.99) as f64)),
                each.first(),
                each.first().zip(hop).map(|(own, hop)| own / hop),
                of(|it| it.resident_mb),
                of(|it| it.heap_mb),
                Vec::from_iter(behind).join(", "),
                hop.filter(|_| each.len() > 1).map(|hop| each.iter().sum::<f64>() / hop),
            ]));
        }
        let joined = |samples: &[Sample]| samples.iter().map(|it| it.latencies.clone()).sum();
        let series = measured.iter().map(|(subject, samples)| (subject.name.clone(), joined(samples)));
        report.plots.push(Plot::latency(
            &format!("Latency at {connections} connection(s), with results of {bytes} bytes"),
            series,
        ));
    }
    Ok(report)
}

/// The median of one process.
pub(crate) fn cpu(samples: &[Sample], place: usize) -> Option<f64> {
    median(samples.iter().filter_map(|sample| sample.cpu_us_per_call.get(place).copied()))
}

impl Subject {
    pub(crate) async fn sample(&self, stage: &Stage, plan: &Plan, label: &str) -> Result<Sample> {
        let (before, Self { name, target, processes }) = (usage::cpu_of_each(&self.processes)?, self);
        let load = stage.drive(&format!("{name}, {label}"), target, plan).await?;
        load.require_no_refusal()?;
        let [resident_mb, heap_mb] =
            [usage::resident_megabytes, usage::own_megabytes].map(|read| read(processes.first()?.1));
        // Storing the records is part of the cost, and reading them back is not.
        target.is_pawlgate.then(|| stage.settle()).transpose()?;
        let (after, calls) = (usage::cpu_of_each(processes)?, load.calls.len() as f64);
        if target.is_pawlgate {
            stage.check_record(&load, target.door).await?;
        }
        let cpu_us_per_call = after.iter().zip(before).map(|(after, before)| (after - before) / calls).collect();
        Ok(Sample {
            calls_per_second: calls / load.elapsed.as_secs_f64(),
            latencies: load.latencies()?,
            cpu_us_per_call,
            resident_mb,
            heap_mb,
        })
    }
}
