use std::{path::PathBuf, process::ExitCode, time::Duration};

use anyhow::Result;
use api::{
    AcceptToolsRequest, ApplyPolicyRequest, GetVersionRequest, ListVersionsRequest, RollbackPolicyRequest, Rollout,
    Version,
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
        #[command(flatten)]
        limit: policy_file::Limit,
    },
    /// Publish a policy file, and wait for the live enforcers to run it
    Apply {
        file: PathBuf,
        #[command(flatten)]
        change: Change,
        #[command(flatten)]
        limit: policy_file::Limit,
    },
    /// Publish an earlier version's content as a new version
    Rollback {
        /// The version to restore [default: the one before the latest]
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
        to: Option<u64>,
        #[command(flatten)]
        which: Which,
        #[command(flatten)]
        change: Change,
    },
    /// List the versions
    History(Which),
    /// Print a version's text
    Show {
        /// [default: the latest]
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
        Command::Check { file, limit } => return check(&file, limit, output),
        Command::Apply { file, change: Change { message, expected_version, wait }, limit } => {
            let (source, file_name) = (policy_file::read(&file, limit)?, file.display().to_string());
            let request =
                ApplyPolicyRequest { source, message, expected_version, file_name, wait_ms: wait.as_millis() as u64 };
            return report(connection.open().await?.apply_policy(request).await?.into_inner().rollout, output);
        }
        Command::Rollback { to, which: Which { policy }, change: Change { message, expected_version, wait } } => {
            let request = RollbackPolicyRequest {
                policy,
                to: to.unwrap_or(0),
                message,
                expected_version,
                wait_ms: wait.as_millis() as u64,
            };
            return report(connection.open().await?.rollback_policy(request).await?.into_inner().rollout, output);
        }
        Command::History(Which { policy }) => {
            let versions =
                connection.open().await?.list_versions(ListVersionsRequest { policy }).await?.into_inner().versions;
            output.table(
                versions.into_iter().map(row).collect(),
                &["version", "time", "author", "restores", "message"],
                "",
            )?;
        }
        Command::Show { version, which: Which { policy } } => {
            let shown = connection
                .open()
                .await?
                .get_version(GetVersionRequest { policy, version: version.unwrap_or(0) })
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
                .accept_tools(AcceptToolsRequest { policy, dry_run })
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

fn check(file: &std::path::Path, limit: policy_file::Limit, output: Output) -> Result<ExitCode> {
    let source = policy_file::read(file, limit)?;
    match policy::Policy::compile(&source, None) {
        Ok(policy) => {
            let (name, tools, (rules, limits)) = (&policy.name, policy.tools().len(), policy.size());
            let json =
                json!({"valid": true, "policy": name, "tools": tools, "rules": rules, "limits": limits, "errors": []});
            output.print(
                &json,
                format!("The policy `{name}` is valid: {tools} tool(s), {rules} rule(s), {limits} limit(s)."),
            )?;
            Ok(ExitCode::SUCCESS)
        }
        Err(faults) => {
            let errors: Vec<_> = faults
                .0
                .iter()
                .map(|it| json!({"line": it.line, "column": it.column, "message": it.message}))
                .collect();
            output.print(&json!({"valid": false, "errors": errors}), "")?;
            Err(anyhow::anyhow!(faults.render(&file.display().to_string(), &source)))
        }
    }
}

fn report(rollout: Option<Rollout>, output: Output) -> Result<ExitCode> {
    let Rollout { policy, version, unchanged, reach } = rollout.unwrap_or_default();
    let headline = format!(
        "Version {version} of `{policy}` {};",
        if unchanged { "already has this content" } else { "is published" }
    );
    super::reach::print(reach, json!({"policy": policy, "version": version, "unchanged": unchanged}), &headline, output)
}

fn row(Version { policy, version, author, message, created_at_us, restores }: Version) -> Value {
    json!({
        "policy": policy, "version": version, "time": some_time(created_at_us), "author": author,
        "restores": (restores > 0).then_some(restores), "message": message,
    })
}
