use std::path::Path;

use anyhow::Result;
use api::{ChangedTools, GetVersionRequest};
use serde_json::json;

use super::{Client, Connection, policy::Which};
use crate::{output::Output, policy_file};

#[derive(clap::Args)]
#[command(after_help = "\
  diff           what the latest version changed
  diff FILE      what applying FILE would change
  diff 3         what has changed since version 3
  diff 3 5       from version 3 to version 5; either may be a file")]
pub(super) struct Args {
    #[arg(num_args = 0..=2, value_name = "VERSION|FILE")]
    sides: Vec<String>,
    #[command(flatten)]
    which: Which,
    #[command(flatten)]
    limit: policy_file::Limit,
}

enum Side {
    Text {
        label: String,
        source: String,
    },
    /// 0 is the latest.
    Version(u64),
    InForce,
    BeforeLatest,
}

pub(super) async fn policies(args: Args, connection: Connection, output: Output) -> Result<()> {
    let side = |name: &String| match name.strip_prefix('v').unwrap_or(name).parse() {
        Ok(version) => Ok(Side::Version(version)),
        Err(_) => {
            policy_file::read(Path::new(name), args.limit).map(|source| Side::Text { label: name.clone(), source })
        }
    };
    let mut sides = args.sides.iter().map(side).collect::<Result<Vec<_>>>()?.into_iter();
    let (old, new) = match (sides.next(), sides.next()) {
        (Some(old), Some(new)) => (old, new),
        (Some(file @ Side::Text { .. }), None) => (Side::InForce, file),
        (old, _) => (old.unwrap_or(Side::BeforeLatest), Side::Version(0)),
    };
    let ((from, old), (to, new)) = match (old, new) {
        (Side::Text { label: from, source: old }, Side::Text { label: to, source: new }) => ((from, old), (to, new)),
        (old, new) => {
            let named = |side: &Side| {
                if let Side::Text { source, .. } = side { policy::Policy::compile(source, None).ok() } else { None }
            };
            let policy = Some(args.which.policy)
                .filter(|name| !name.is_empty())
                .or_else(|| Some(named(&new).or(named(&old))?.name));
            let (mut client, policy) = (connection.open().await?, policy.unwrap_or_default());
            (fetch(&mut client, &policy, old).await?, fetch(&mut client, &policy, new).await?)
        }
    };
    let diff = policy::diff::unified(&from, &old, &to, &new);
    Ok(output.print(&json!({"from": from, "to": to, "diff": diff}), &diff)?)
}

/// A side's label and text.
async fn fetch(client: &mut Client, policy: &str, side: Side) -> Result<(String, String)> {
    let mut get = async |version, live_before| {
        let found =
            client.get_version(GetVersionRequest { policy: policy.into(), version, live_before }).await?.into_inner();
        anyhow::Ok((found.version.unwrap_or_default().version, found.source))
    };
    let (version, source) = match side {
        Side::Text { label, source } => return Ok((label, source)),
        Side::Version(version) => get(version, false).await?,
        Side::InForce => get(0, true).await?,
        Side::BeforeLatest => match get(0, false).await?.0 {
            ..=1 => (0, String::new()),
            latest => get(latest, true).await?,
        },
    };
    Ok((format!("version {version}"), source))
}

pub(super) fn tools(changes: &[ChangedTools], output: Output) -> Result<()> {
    let (mut json, mut text) = (Vec::new(), String::new());
    for ChangedTools { upstream, pinned, listed } in changes {
        let diff = policy::diff::of_tools(upstream, pinned, listed);
        text.push_str(&diff);
        json.push(json!({"upstream": upstream, "diff": diff}));
    }
    Ok(output.print(&json.into(), text)?)
}
