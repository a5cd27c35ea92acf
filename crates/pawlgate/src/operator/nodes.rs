use std::{process::ExitCode, time::Duration};

use anyhow::Result;
use api::{CreateJoinTokenRequest, ListNodesRequest, Node, RevokeNodeRequest};
use serde_json::{Value, json};

use crate::output::{Output, some, some_time};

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
    /// Cut an enforcer off for good, and rotate the keys that it held
    Revoke {
        #[arg(value_name = "NAME|ID")]
        node: String,
        /// Let the token with which it joined go on working; whoever holds the node can then join again
        #[arg(long)]
        keep_join_token: bool,
    },
}

pub(crate) async fn execute(args: Args, output: Output) -> Result<ExitCode> {
    let mut client = args.connection.open().await?;
    match args.command {
        Command::Token { policy, ttl } => {
            let request = CreateJoinTokenRequest {
                policy: policy.unwrap_or_default(),
                ttl_seconds: crate::cli::seconds(Some(ttl)),
            };
            let made = client.create_join_token(request).await?.into_inner();
            let expires_at = some_time(made.expires_at_us).unwrap_or_default();
            eprintln!("Enforcers can join the policy `{}` with this token until {expires_at}.", made.policy);
            output
                .print(&json!({"token": made.token, "policy": made.policy, "expires_at": expires_at}), &made.token)?;
        }
        Command::List => {
            let nodes = client.list_nodes(ListNodesRequest {}).await?.into_inner().nodes;
            let columns = ["name", "id", "policy", "applied_version", "state", "software", "last_seen", "nack"];
            output.table(
                nodes.iter().map(row).collect(),
                &columns,
                "No enforcer has joined; `pawlgate nodes token` makes the token for that.",
            )?;
        }
        Command::Revoke { node, keep_join_token } => {
            let revoked = client.revoke_node(RevokeNodeRequest { node, keep_join_token }).await?.into_inner();
            let node = revoked.node.unwrap_or_default();
            if !keep_join_token {
                eprintln!(
                    "Its join token is revoked too. Nodes that have joined by it stay; new ones need `pawlgate nodes token`."
                );
            }
            return super::reach::print(
                revoked.reach,
                row(&node),
                &format!("Revoked `{}`; new keys are", node.name),
                output,
            );
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn row(node: &Node) -> Value {
    let state = match (node.revoked, node.live) {
        (true, _) => "revoked",
        (false, true) => "live",
        (false, false) => "gone",
    };
    json!({
        "id": node.id, "name": node.name, "policy": node.policy, "software": node.software, "state": state, "control": some(&node.control),
        "applied_version": (node.applied_version > 0).then_some(node.applied_version), "nack": some(&node.nack),
        "last_seen": some_time(node.last_seen_us),
    })
}
