use std::time::Duration;

use anyhow::Result;
use api::{CreateJoinTokenRequest, ListNodesRequest, Node};
use chrono::SecondsFormat;
use serde_json::{Value, json};

use crate::output::{Output, timestamp};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    connection: super::Connection,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Print a token with which any number of enforcers can join one policy
    Token {
        /// The policy that they will follow [default: the only one, or `default` before there is any]
        #[arg(long, value_name = "NAME")]
        policy: Option<String>,
        /// How long it can be used for joining
        #[arg(long, default_value = "24h", value_name = "DURATION", value_parser = crate::cli::duration)]
        ttl: Duration,
    },
    /// List the enforcers
    List,
}

pub(crate) async fn execute(args: Args, output: Output) -> Result<()> {
    let mut client = args.connection.open().await?;
    match args.command {
        Command::Token { policy, ttl } => {
            let request =
                CreateJoinTokenRequest { policy: policy.unwrap_or_default(), ttl_seconds: ttl.as_secs().max(1) };
            let made = client.create_join_token(request).await?.into_inner();
            let expires_at = timestamp(made.expires_at_us, SecondsFormat::Secs);
            eprintln!("Enforcers can join the policy `{}` with this token until {expires_at}.", made.policy);
            output
                .print(&json!({"token": made.token, "policy": made.policy, "expires_at": expires_at}), &made.token)?;
        }
        Command::List => {
            let nodes = client.list_nodes(ListNodesRequest {}).await?.into_inner().nodes;
            if nodes.is_empty() {
                eprintln!("No enforcer has joined yet; `pawlgate nodes token` makes the token for that.");
            }
            output.table(
                nodes.into_iter().map(row).collect(),
                &["name", "policy", "applied_version", "state", "software", "last_seen", "nack"],
            )?;
        }
    }
    Ok(())
}

fn row(Node { id, name, policy, software, live, applied_version, nack, last_seen_us }: Node) -> Value {
    json!({
        "id": id, "name": name, "policy": policy, "software": software, "state": if live { "live" } else { "gone" },
        "applied_version": (applied_version > 0).then_some(applied_version), "nack": (!nack.is_empty()).then_some(nack),
        "last_seen": timestamp(last_seen_us, SecondsFormat::Secs),
    })
}
