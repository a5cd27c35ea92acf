use std::time::Duration;

use anyhow::Result;
use api::MintTokenRequest;
use chrono::SecondsFormat;
use serde_json::{Value, json};

use crate::output::{Output, timestamp};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The person for whom the agent acts
    #[arg(long)]
    user: String,
    /// The user's organisation
    #[arg(long)]
    tenant: String,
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

fn claim(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').filter(|(key, _)| !key.is_empty()).ok_or("write KEY=TEXT or KEY:=JSON")?;
    Ok(key
        .strip_suffix(':')
        .map_or_else(|| (key.into(), Value::from(value).to_string()), |key| (key.into(), value.into())))
}

pub(crate) async fn mint(args: Args, output: Output) -> Result<()> {
    let request = MintTokenRequest {
        user: args.user,
        tenant: args.tenant,
        agent: args.agent.unwrap_or_default(),
        roles: args.role,
        scopes: args.scope,
        claims: args.claim.into_iter().collect(),
        conversation: args.conversation.unwrap_or_default(),
        ttl_seconds: args.ttl.as_secs().max(1),
    };
    let minted = args.connection.open().await?.mint_token(request).await?.into_inner();
    Ok(output.print(
        &json!({"token": minted.token, "expires_at": timestamp(minted.expires_at_us, SecondsFormat::Secs)}),
        &minted.token,
    )?)
}
