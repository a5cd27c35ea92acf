//! `operators` and `keys`.

use std::{process::ExitCode, time::Duration};

use anyhow::Result;
use api::{
    AddOperatorRequest, ListOperatorsRequest, Operator, RevokeOperatorRequest, RotateKeysRequest, WhoAmIRequest,
};
use serde_json::{Value, json};

use super::Connection;
use crate::{
    cli,
    output::{Output, some, some_time},
};

const COLUMNS: [&str; 6] = ["name", "roles", "groups", "tenants", "expires", "added_by"];

#[derive(clap::Args)]
pub(crate) struct OperatorsArgs {
    #[command(subcommand)]
    command: OperatorsCommand,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Subcommand)]
enum OperatorsCommand {
    /// Print a new admin token; only its hash is kept
    Add {
        /// Who its changes are recorded under
        name: String,
        /// Repeat for several
        #[arg(long, required = true, value_parser = control::ROLES)]
        role: Vec<String>,
        /// A group of operators; repeat for several
        #[arg(long)]
        group: Vec<String>,
        /// Limit all that it sees and does to this tenant; repeat for several
        #[arg(long)]
        tenant: Vec<String>,
        /// How long it lasts [default: until it is revoked]
        #[arg(long, value_name = "DURATION", value_parser = cli::duration)]
        ttl: Option<Duration>,
    },
    /// List the named admin tokens
    List,
    /// End the admin tokens of one name, also those that `control admin-token` has made under it
    Revoke {
        name: String,
        /// The name has only such tokens, and none that `operators list` shows
        #[arg(long)]
        from_secret: bool,
    },
    /// Say whose admin token this is
    Whoami,
}

#[derive(clap::Args)]
pub(crate) struct KeysArgs {
    #[command(subcommand)]
    command: KeysCommand,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Subcommand)]
enum KeysCommand {
    /// Sign agent tokens, permits and statements with new keys from now on
    Rotate {
        /// End the agent tokens under all earlier keys after this long; `0s` is at once [default: each at its own expiry]
        #[arg(long, value_name = "DURATION", value_parser = crate::cli::duration_or_zero)]
        retire_after: Option<Duration>,
    },
}

pub(crate) async fn operators(args: OperatorsArgs, output: Output) -> Result<()> {
    let mut client = args.connection.open().await?;
    match args.command {
        OperatorsCommand::Add { name, role, group, tenant, ttl } => {
            let request = AddOperatorRequest {
                name,
                roles: role,
                groups: group,
                tenants: tenant,
                ttl_seconds: cli::seconds(ttl),
            };
            let added = client.add_operator(request).await?.into_inner();
            output.print(&json!({"token": added.token, "operator": added.operator.map(row)}), &added.token)?;
        }
        OperatorsCommand::List => {
            let operators = client.list_operators(ListOperatorsRequest {}).await?.into_inner().operators;
            output.table(
                operators.into_iter().map(row).collect(),
                &COLUMNS,
                "There is no named admin token; `pawlgate operators add` makes one.",
            )?;
        }
        OperatorsCommand::Revoke { name, from_secret } => {
            client.revoke_operator(RevokeOperatorRequest { name: name.clone(), from_secret }).await?;
            output.print(&json!({"revoked": name}), format!("Revoked the admin tokens of `{name}`."))?;
        }
        OperatorsCommand::Whoami => {
            let own = row(client.who_am_i(WhoAmIRequest {}).await?.into_inner().operator.unwrap_or_default());
            if output.json { output.print(&own, "") } else { output.table(vec![own], &COLUMNS, "") }?;
        }
    }
    Ok(())
}

pub(crate) async fn keys(args: KeysArgs, output: Output) -> Result<ExitCode> {
    let KeysCommand::Rotate { retire_after } = args.command;
    let request = RotateKeysRequest { retire_after_seconds: retire_after.map(|after| after.as_secs()) };
    let rotated = args.connection.open().await?.rotate_keys(request).await?.into_inner();
    let headline = format!("The keys are at version {};", rotated.issuer_version);
    super::reach::print(rotated.reach, json!({"version": rotated.issuer_version}), &headline, output)
}

fn row(Operator { name, roles, groups, tenants, expires_at_us, added_by, .. }: Operator) -> Value {
    json!({"name": name, "roles": roles, "groups": groups, "tenants": tenants, "expires": some_time(expires_at_us), "added_by": some(added_by)})
}
