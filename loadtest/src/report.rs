use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;
use comfy_table::{Table, presets};
use serde::Serialize;

use crate::{driver::Load, usage};

/// One measurement.
#[derive(Serialize)]
pub(crate) struct Sample {
    calls_per_second: f64,
    p50_us: f64,
    p99_us: f64,
    /// Of the target's own process.
    cpu_us_per_call: Option<f64>,
    resident_mb: Option<f64>,
    /// Of each process behind it.
    backing_cpu_us_per_call: BTreeMap<&'static str, f64>,
}

#[derive(Serialize)]
pub(crate) struct Row {
    target: &'static str,
    connections: u16,
    times_nginx: Option<f64>,
    #[serde(flatten)]
    median: Sample,
}

impl Sample {
    pub(crate) fn new(load: &Load, processes: &[(&'static str, u32)], cpu_before: &[f64]) -> Result<Self> {
        let (calls, cpu_after) = (load.latencies.len() as f64, usage::cpu_of_each(processes)?);
        let mut cpu = processes
            .iter()
            .zip(cpu_after.iter().zip(cpu_before))
            .map(|(&(name, _), (after, before))| (name, (after - before) / calls));
        Ok(Self {
            calls_per_second: calls / load.elapsed.as_secs_f64(),
            p50_us: load.latencies.value_at_quantile(0.5) as f64,
            p99_us: load.latencies.value_at_quantile(0.99) as f64,
            cpu_us_per_call: cpu.next().map(|(_, cpu)| cpu),
            resident_mb: processes.first().and_then(|&(_, id)| usage::resident_megabytes(id)),
            backing_cpu_us_per_call: cpu.collect(),
        })
    }
}

impl Row {
    pub(crate) fn median(target: &'static str, connections: u16, samples: &[Sample]) -> Self {
        let median = |field: &dyn Fn(&Sample) -> Option<f64>| {
            let mut values: Vec<_> = samples.iter().filter_map(field).collect();
            values.sort_by(f64::total_cmp);
            values.get(values.len() / 2).copied()
        };
        let backing = samples.iter().take(1).flat_map(|sample| sample.backing_cpu_us_per_call.keys());
        let backing = backing
            .filter_map(|&name| Some((name, median(&|sample| sample.backing_cpu_us_per_call.get(name).copied())?)));
        let median = Sample {
            calls_per_second: median(&|sample| Some(sample.calls_per_second)).unwrap_or_default(),
            p50_us: median(&|sample| Some(sample.p50_us)).unwrap_or_default(),
            p99_us: median(&|sample| Some(sample.p99_us)).unwrap_or_default(),
            cpu_us_per_call: median(&|sample| sample.cpu_us_per_call),
            resident_mb: median(&|sample| sample.resident_mb),
            backing_cpu_us_per_call: backing.collect(),
        };
        Self { target, connections, times_nginx: None, median }
    }
}

pub(crate) fn print(mut rows: Vec<Row>, json: bool) -> Result<()> {
    for same_run in rows.chunk_by_mut(|a, b| a.connections == b.connections) {
        let nginx = same_run.iter().find(|row| row.target == "nginx").and_then(|row| row.median.cpu_us_per_call);
        same_run
            .iter_mut()
            .for_each(|row| row.times_nginx = row.median.cpu_us_per_call.zip(nginx).map(|(own, nginx)| own / nginx));
    }
    if json {
        println!("{}", serde_json::to_string(&rows)?);
        return Ok(());
    }
    let mut table = Table::new();
    let header = [
        "Target",
        "Connections",
        "Calls/s",
        "p50 µs",
        "p99 µs",
        "CPU µs/call",
        "× nginx",
        "RSS MB",
        "CPU µs/call behind it",
    ];
    table.load_preset(presets::ASCII_MARKDOWN).set_header(header);
    for Row { target, connections, times_nginx, median } in rows {
        let figure =
            |value: Option<f64>, decimals| value.map_or_else(String::new, |value| format!("{value:.decimals$}"));
        let backing: Vec<_> =
            median.backing_cpu_us_per_call.iter().map(|(name, cpu)| format!("{name} {cpu:.1}")).collect();
        let whole = [median.calls_per_second, median.p50_us, median.p99_us].map(|value| figure(Some(value), 0));
        let used = [
            figure(median.cpu_us_per_call, 1),
            figure(times_nginx, 2),
            figure(median.resident_mb, 0),
            backing.join(", "),
        ];
        table.add_row([target.into(), connections.to_string()].into_iter().chain(whole).chain(used));
    }
    println!("{table}");
    Ok(())
}

pub(crate) fn print_figures(rows: &[(String, f64)], json: bool) -> Result<()> {
    let mut table = Table::new();
    table.load_preset(presets::ASCII_MARKDOWN).set_header(["Measure", "Figure"]);
    table.add_rows(rows.iter().map(|(what, figure)| [what.clone(), format!("{figure:.0}")]));
    println!(
        "{}",
        if json { serde_json::Value::from_iter(rows.iter().cloned()).to_string() } else { table.to_string() }
    );
    Ok(())
}

/// By nearest rank. Zero if there are no times.
pub(crate) fn percentile(times: &mut [Duration], percent: usize) -> Duration {
    times.sort_unstable();
    times.get((times.len() * percent).div_ceil(100).saturating_sub(1)).copied().unwrap_or_default()
}
