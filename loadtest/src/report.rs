//! What a scenario has found.

use std::time::Duration;

use anyhow::Result;
use comfy_table::presets;
use hdrhistogram::Histogram;
use serde_json::{Value, json};

use crate::driver::Load;

pub(crate) struct Report {
    pub(crate) title: &'static str,
    pub(crate) columns: Vec<&'static str>,
    pub(crate) rows: Vec<Vec<Value>>,
    pub(crate) plots: Vec<Plot>,
}

pub(crate) struct Plot {
    pub(crate) title: String,
    pub(crate) kind: Kind,
    pub(crate) series: Vec<(String, Vec<(f64, f64)>)>,
}

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    /// Microseconds, over the number of nines in the percentile.
    Latency,
    /// Calls a second, over seconds.
    Throughput,
}

impl Report {
    pub(crate) fn new(title: &'static str, columns: &[&'static str]) -> Self {
        Self { title, columns: columns.into(), rows: Vec::new(), plots: Vec::new() }
    }

    /// For [`Self::figure`].
    pub(crate) fn of_figures(title: &'static str) -> Self {
        Self::new(title, &["Measure", "Figure"])
    }

    /// `row` is an array.
    pub(crate) fn add(&mut self, row: Value) {
        self.rows.push(row.as_array().cloned().unwrap_or_default());
    }

    pub(crate) fn figure(&mut self, what: &str, figure: f64) {
        eprintln!("{what}: {figure:.1}");
        self.add(json!([what, figure]));
    }

    pub(crate) fn text(&self) -> String {
        let mut table = comfy_table::Table::new();
        table.load_preset(presets::ASCII_MARKDOWN).set_header(&self.columns);
        table.add_rows(self.rows.iter().map(|row| Vec::from_iter(row.iter().map(cell)))).to_string()
    }

    pub(crate) fn json(&self) -> Value {
        self.rows.iter().map(|row| Value::from_iter(self.columns.iter().copied().zip(row.iter().cloned()))).collect()
    }
}

impl Plot {
    pub(crate) fn latency(title: &str, series: impl IntoIterator<Item = (String, Histogram<u64>)>) -> Self {
        let points = |times: &Histogram<u64>| {
            let nines =
                (1..=80).map(|step| f64::from(step) / 20.0).filter(|&nines| 10f64.powf(nines) <= times.len() as f64);
            nines.map(|nines| (nines, times.value_at_quantile(1.0 - 10f64.powf(-nines)).max(1) as f64)).collect()
        };
        Self {
            title: title.into(),
            kind: Kind::Latency,
            series: series.into_iter().map(|(name, times)| (name, points(&times))).collect(),
        }
    }

    /// A line for each way in which calls ended.
    pub(crate) fn throughput(title: &str, load: &Load) -> Self {
        const STEPS: usize = 50;
        let step = load.elapsed.as_secs_f64() / STEPS as f64;
        let line = |code: &str| {
            let mut counts = [0.0; STEPS];
            for call in load.with(code) {
                counts
                    .get_mut(((call.ended - load.began).as_secs_f64() / step) as usize)
                    .into_iter()
                    .for_each(|count| *count += 1.0);
            }
            Vec::from_iter(counts.into_iter().enumerate().map(|(at, count)| ((at as f64 + 0.5) * step, count / step)))
        };
        Self {
            title: title.into(),
            kind: Kind::Throughput,
            series: load.codes().into_keys().map(|code| (code.into(), line(code))).collect(),
        }
    }
}

pub(crate) fn cell(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Number(number) if let Some(figure) = number.as_f64().filter(|_| number.is_f64()) => {
            format!("{figure:.*}", [100.0, 10.0].iter().filter(|&&bound| figure.abs() < bound).count())
        }
        Value::Null => String::new(),
        other => other.to_string(),
    }
}

/// In microseconds.
pub(crate) fn histogram(times: impl IntoIterator<Item = Duration>) -> Result<Histogram<u64>> {
    let mut histogram = Histogram::new(3)?;
    times.into_iter().try_for_each(|time| histogram.record(time.as_micros() as u64))?;
    Ok(histogram)
}

pub(crate) fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}

/// By nearest rank. Zero if there are no times.
pub(crate) fn percentile(times: &mut [Duration], percent: usize) -> Duration {
    times.sort_unstable();
    times.get((times.len() * percent).div_ceil(100).saturating_sub(1)).copied().unwrap_or_default()
}
