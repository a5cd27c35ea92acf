use std::{
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context, Result};
use api::{
    AcceptToolsRequest, ApplyPolicyRequest, GetRolloutRequest, GetVersionRequest, ListVersionsRequest,
    PromotePolicyRequest, RollbackPolicyRequest, Rollout, Version,
};
use serde_json::{Value, json};

use super::diff;
use crate::{
    output::{Output, some_time},
    policy_file,
};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    connection: super::Connection,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Check a policy file; needs no control plane
    Check {
        file: PathBuf,
        /// A server's answer to `tools/list`, whose descriptions are checked too
        #[arg(long, value_name = "FILE")]
        tools: Option<PathBuf>,
        #[command(flatten)]
        limit: policy_file::Limit,
    },
    /// Play scenarios against a policy file; needs no control plane
    Test(crate::scenarios::Args),
    /// Publish a policy file, and wait for the live enforcers to run it
    Apply {
        file: PathBuf,
        /// Enforce nothing of it, and report what it would decide differently; see `policy status`
        #[arg(long, conflicts_with = "canary")]
        shadow: bool,
        /// Enforce it for this share of conversations, from 1 to 99
        #[arg(long, value_name = "PERCENT", value_parser = percent)]
        canary: Option<u32>,
        #[command(flatten)]
        change: Change,
        #[command(flatten)]
        limit: policy_file::Limit,
    },
    /// Publish an earlier version's content as a new version
    Rollback {
        /// The version to restore [default: the one that was in force before the latest]
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
        to: Option<u64>,
        #[command(flatten)]
        which: Which,
        #[command(flatten)]
        change: Change,
    },
    /// Say which version is in force, and how one in shadow or on canary is doing
    Status(Which),
    /// Put the version that is in shadow or on canary in force everywhere
    Promote {
        #[command(flatten)]
        which: Which,
        #[command(flatten)]
        change: Change,
    },
    /// Propose a tighter policy, from the recorded calls
    Suggest(Box<crate::suggest::Args>),
    /// List the versions
    History(Which),
    /// Print a version's text
    Show {
        /// [default: the one in force]
        #[arg(value_parser = clap::value_parser!(u64).range(1..))]
        version: Option<u64>,
        #[command(flatten)]
        which: Which,
    },
    /// Compare versions and files
    Diff(diff::Args),
    /// Show how upstreams' tools have changed since they were pinned, and pin them as they are now
    Accept {
        /// Only show the changes
        #[arg(long)]
        dry_run: bool,
        #[command(flatten)]
        which: Which,
    },
    /// Print the JSON Schema of the policy format, for editors
    Schema,
}

#[derive(clap::Args)]
pub(super) struct Which {
    /// [default: the only one]
    #[arg(long, value_name = "NAME", default_value = "", hide_default_value = true)]
    pub(super) policy: String,
}

#[derive(clap::Args)]
struct Change {
    /// Why, for the history
    #[arg(long, short, default_value = "", hide_default_value = true)]
    message: String,
    /// Fail unless this is the latest version; 0 if there should be none yet
    #[arg(long, value_name = "N")]
    expected_version: Option<u64>,
    /// How long to wait for enforcers
    #[arg(long, default_value = "5s", value_name = "DURATION", value_parser = crate::cli::duration)]
    wait: Duration,
}

pub(crate) async fn execute(Args { command, connection }: Args, output: Output) -> Result<ExitCode> {
    match command {
        Command::Check { file, tools, limit } => return check(&file, tools.as_deref(), limit, output),
        Command::Test(args) => return crate::scenarios::execute(args, output),
        Command::Suggest(args) => crate::suggest::execute(*args, connection, output).await?,
        Command::Status(Which { policy }) => {
            super::rollout::print(
                connection.open().await?.get_rollout(GetRolloutRequest { policy }).await?.into_inner(),
                output,
            )?;
        }
        Command::Promote { which: Which { policy }, change: Change { message, expected_version, wait } } => {
            let request = PromotePolicyRequest { policy, message, expected_version, wait_ms: wait.as_millis() as u64 };
            return report(connection.open().await?.promote_policy(request).await?.into_inner().rollout, None, output);
        }
        Command::Apply { file, shadow, canary, change: Change { message, expected_version, wait }, limit } => {
            let (source, file_name) = (policy_file::read(&file, limit)?, file.display().to_string());
            let (canary_percent, wait_ms) = (canary.unwrap_or_default(), wait.as_millis() as u64);
            let request =
                ApplyPolicyRequest { source, message, expected_version, file_name, wait_ms, shadow, canary_percent };
            let stage = Version { shadow, canary_percent, ..Version::default() }.stage();
            let applied = connection.open().await?.apply_policy(request).await?.into_inner();
            warn(&applied.warnings);
            return report(applied.rollout, stage, output);
        }
        Command::Rollback { to, which: Which { policy }, change: Change { message, expected_version, wait } } => {
            let request = RollbackPolicyRequest {
                policy,
                to: to.unwrap_or(0),
                message,
                expected_version,
                wait_ms: wait.as_millis() as u64,
            };
            return report(connection.open().await?.rollback_policy(request).await?.into_inner().rollout, None, output);
        }
        Command::History(Which { policy }) => {
            let versions =
                connection.open().await?.list_versions(ListVersionsRequest { policy }).await?.into_inner().versions;
            output.table(
                versions.into_iter().map(row).collect(),
                &["version", "time", "author", "stage", "restores", "message"],
                "",
            )?;
        }
        Command::Show { version, which: Which { policy } } => {
            let shown = connection
                .open()
                .await?
                .get_version(GetVersionRequest {
                    policy,
                    version: version.unwrap_or(0),
                    live_before: version.is_none(),
                })
                .await?
                .into_inner();
            let Version { policy, version, .. } = shown.version.unwrap_or_default();
            output.print(
                &json!({"policy": policy, "version": version, "source": shown.source}),
                shown.source.replace("\r\n", "\n"),
            )?;
        }
        Command::Diff(args) => diff::policies(args, connection, output).await?,
        Command::Accept { dry_run, which: Which { policy } } => {
            let changes = connection
                .open()
                .await?
                .accept_tools(AcceptToolsRequest { policy, dry_run, ..Default::default() })
                .await?
                .into_inner()
                .changes;
            diff::tools(&changes, output)?;
            eprintln!(
                "{} the changed tools of {} upstream(s).",
                if dry_run { "Would accept" } else { "Accepted" },
                changes.len()
            );
        }
        Command::Schema => Output { json: false }.print(&Value::Null, policy::json_schema())?,
    }
    Ok(ExitCode::SUCCESS)
}

fn check(file: &Path, tools: Option<&Path>, limit: policy_file::Limit, output: Output) -> Result<ExitCode> {
    let source = policy_file::read(file, limit)?;
    let listing = tools.map(|path| listing(path, limit)).transpose()?;
    let rows = |all: &policy::Diagnostics| {
        Vec::from_iter(all.0.iter().map(|it| json!({"line": it.line, "column": it.column, "message": it.message})))
    };
    match policy::Policy::compile(&source, None) {
        Ok(policy) => {
            let warnings = policy.warnings(&Default::default(), listing.as_ref());
            warn(&warnings.render(&file.display().to_string(), ""));
            let (name, tools, (rules, limits)) =
                (&policy.name, policy.tools().iter().filter(|it| it.kind == policy::Kind::Tool).count(), policy.size());
            let json = json!({"valid": true, "policy": name, "tools": tools, "rules": rules, "limits": limits, "errors": [], "warnings": rows(&warnings)});
            output.print(
                &json,
                format!("The policy `{name}` is valid: {tools} tool(s), {rules} rule(s), {limits} limit(s)."),
            )?;
            Ok(ExitCode::SUCCESS)
        }
        Err(faults) => {
            output.print(&json!({"valid": false, "errors": rows(&faults)}), "")?;
            Err(anyhow::anyhow!(faults.render(&file.display().to_string(), &source)))
        }
    }
}

/// The list itself, the result that holds it, or the whole response.
fn listing(path: &Path, limit: policy_file::Limit) -> Result<policy::Listing> {
    let text = policy_file::read(path, limit)?;
    let within =
        |json, key| content::json::Object::parse(json).ok().and_then(|object| object.borrow(key)).unwrap_or(json);
    policy::Listing::parse(within(within(&text, "result"), "tools").into())
        .with_context(|| format!("{} is not a list of tools", path.display()))
}

fn warn(warnings: &str) {
    warnings.lines().for_each(|line| eprintln!("{}", crate::output::visible(line, &[])));
}

fn percent(text: &str) -> Result<u32, &'static str> {
    text.trim_end_matches('%')
        .parse()
        .ok()
        .filter(|percent| (1..=99).contains(percent))
        .ok_or("write a whole number from 1 to 99")
}

fn report(rollout: Option<Rollout>, stage: Option<String>, output: Output) -> Result<ExitCode> {
    let Rollout { policy, version, unchanged, reach } = rollout.unwrap_or_default();
    let state = match stage {
        _ if unchanged => "already has this content;".into(),
        Some(stage) => format!("is {stage}; see `pawlgate policy status`. That arrangement is"),
        None => "is published;".into(),
    };
    let json = json!({"policy": policy, "version": version, "unchanged": unchanged});
    super::reach::print(reach, json, &format!("Version {version} of `{policy}` {state}"), output)
}

pub(super) fn row(it: Version) -> Value {
    let stage = if it.shadow {
        Some("shadow".into())
    } else {
        it.is_candidate().then(|| format!("canary {}%", it.canary_percent))
    };
    json!({
        "policy": it.policy, "version": it.version, "time": some_time(it.created_at_us), "author": it.author, "stage": stage,
        "restores": (it.restores > 0).then_some(it.restores), "message": it.message,
    })
}
