use anyhow::Result;
use api::{Conversation, ResumeRequest, StoppedFilter};
use clap::{ArgGroup, builder::NonEmptyStringValueParser as NonEmpty};
use serde_json::json;

use crate::output::Output;

#[derive(clap::Args)]
#[command(group(ArgGroup::new("which").required(true).multiple(true).args(["stopped", "conversation"])))]
pub(crate) struct Args {
    /// Every stopped conversation that the other flags leave
    #[arg(long)]
    stopped: bool,
    /// The conversation with this id
    #[arg(long, value_name = "ID", value_parser = NonEmpty::new())]
    conversation: Option<String>,
    /// Only those stopped since this time, or this long ago
    #[arg(long, value_name = "TIME", value_parser = crate::cli::time)]
    since: Option<i64>,
    /// Only those of this tenant
    #[arg(long, value_parser = NonEmpty::new())]
    tenant: Option<String>,
    /// Only those of this user
    #[arg(long, value_parser = NonEmpty::new())]
    user: Option<String>,
    /// Only those in which this agent called without a conversation id
    #[arg(long, value_parser = NonEmpty::new())]
    agent: Option<String>,
    /// [default: the only one]
    #[arg(long, value_name = "NAME")]
    policy: Option<String>,
    #[command(flatten)]
    connection: super::Connection,
}

pub(crate) async fn execute(args: Args, output: Output) -> Result<()> {
    let filter = StoppedFilter {
        tenant: args.tenant.unwrap_or_default(),
        user: args.user.unwrap_or_default(),
        agent: args.agent.unwrap_or_default(),
        conversation: args.conversation.unwrap_or_default(),
        since_ms: args.since.unwrap_or_default().max(0).cast_unsigned() / 1000,
    };
    let request = ResumeRequest { policy: args.policy.unwrap_or_default(), stopped: Some(filter) };
    let resumed = args.connection.open().await?.resume(request).await?.into_inner().resumed;
    eprintln!("Resumed {} stopped conversation(s).", resumed.len());
    let named = |text: String| (!text.is_empty()).then_some(text);
    let row = |Conversation { tenant, user, agent, id }| json!({"tenant": tenant, "user": user, "agent": named(agent), "conversation": named(id)});
    Ok(output.table(resumed.into_iter().map(row).collect(), &["tenant", "user", "conversation", "agent"])?)
}
