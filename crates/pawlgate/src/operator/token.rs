use std::{process::ExitCode, time::Duration};

use anyhow::Result;
use api::{MintTokenRequest, RevokeTokenRequest};
use serde_json::{Value, json};

use crate::output::{Output, some_time};

#[derive(clap::Args)]
#[command(subcommand_negates_reqs = true)]
pub(crate) struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    /// The person for whom the agent acts
    #[arg(long, required = true)]
    user: Option<String>,
    /// The user's organisation
    #[arg(long, required = true)]
    tenant: Option<String>,
    /// The agent's name
    #[arg(long)]
    agent: Option<String>,
    /// A role; repeat for several
    #[arg(long)]
    role: Vec<String>,
    /// A scope; repeat for several
    #[arg(long)]
    scope: Vec<String>,
    /// A claim for `caller.claims`: KEY=TEXT, or KEY:=JSON; repeat for several
    #[arg(long, value_name = "K=V", value_parser = claim)]
    claim: Vec<(String, String)>,
    /// Bind the token to one conversation, so that its holder cannot pick a fresh one
    #[arg(long, value_name = "ID")]
    conversation: Option<String>,
    /// How long the token lasts
    #[arg(long, default_value = "1h", value_name = "DURATION", value_parser = crate::cli::duration)]
    ttl: Duration,
    #[command(flatten)]
    connection: super::Connection,
}

#[derive(clap::Subcommand)]
enum Command {
    /// End an agent token of any issuer on every enforcer, or a join token
    Revoke {
        /// The token, or `-` to read it from standard input
        token: String,
    },
}

pub(crate) fn claim(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').filter(|(key, _)| !key.is_empty()).ok_or("write KEY=TEXT or KEY:=JSON")?;
    Ok(key
        .strip_suffix(':')
        .map_or_else(|| (key.into(), Value::from(value).to_string()), |key| (key.into(), value.into())))
}

pub(crate) async fn execute(args: Args, output: Output) -> Result<ExitCode> {
    let Some(Command::Revoke { token }) = args.command else {
        return mint(args, output).await.map(|()| ExitCode::SUCCESS);
    };
    let token = if token == "-" { std::io::read_to_string(std::io::stdin())? } else { token };
    let revoked = args.connection.open().await?.revoke_token(RevokeTokenRequest { token }).await?.into_inner();
    super::reach::print(revoked.reach, json!({"revoked": true}), "The token is revoked;", output)
}

async fn mint(args: Args, output: Output) -> Result<()> {
    let request = MintTokenRequest {
        user: args.user.unwrap_or_default(),
        tenant: args.tenant.unwrap_or_default(),
        agent: args.agent.unwrap_or_default(),
        roles: args.role,
        scopes: args.scope,
        claims: args.claim.into_iter().collect(),
        conversation: args.conversation.unwrap_or_default(),
        ttl_seconds: crate::cli::seconds(Some(args.ttl)),
    };
    let minted = args.connection.open().await?.mint_token(request).await?.into_inner();
    Ok(output.print(&json!({"token": minted.token, "expires_at": some_time(minted.expires_at_us)}), &minted.token)?)
}
