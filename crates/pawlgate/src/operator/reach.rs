//! Says how far a change has come.

use std::process::ExitCode;

use anyhow::Result;
use api::Reach;
use serde_json::{Value, json};

use crate::{cli::INCOMPLETE, output::Output};

/// Prints the object `json` with the reach added, or `headline` with it.
pub(super) fn print(reach: Option<Reach>, mut json: Value, headline: &str, output: Output) -> Result<ExitCode> {
    let Reach { acknowledged, unacknowledged, unreachable } = reach.unwrap_or_default();
    let mut text = format!(
        "{headline} in force on {} of {} enforcer(s).",
        acknowledged.len(),
        acknowledged.len() + unacknowledged.len()
    );
    text.extend(unacknowledged.iter().map(|it| format!("\n  not on {}: {}", it.node, it.reason)));
    text.extend(unreachable.iter().map(|url| format!("\n  The control node {url} does not answer.")));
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
