//! Says how far a change has come.

use std::process::ExitCode;

use anyhow::Result;
use api::Reach;
use serde_json::{Value, json};

use crate::{cli::INCOMPLETE, output::Output};

/// Prints the object `json` with the reach added, or `headline` with it.
pub(super) fn print(reach: Option<Reach>, mut json: Value, headline: &str, output: Output) -> Result<ExitCode> {
    let reach = reach.unwrap_or_default();
    let (text, Reach { acknowledged, unacknowledged, unreachable }) = (reach.describe(headline), reach);
    let added = [
        ("acknowledged", json!(acknowledged)),
        ("unacknowledged", json!(unacknowledged)),
        ("unreachable", json!(unreachable)),
    ];
    json.as_object_mut()
        .into_iter()
        .for_each(|object| object.extend(added.clone().map(|(key, value)| (key.into(), value))));
    output.print(&json, text)?;
    Ok(if unacknowledged.is_empty() { ExitCode::SUCCESS } else { INCOMPLETE.into() })
}
