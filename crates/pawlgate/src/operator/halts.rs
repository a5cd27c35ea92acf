//! `halt`, `halts`, `resume` and `acknowledge-loss`.

use std::{process::ExitCode, time::Duration};

use anyhow::Result;
use api::{AddHaltRequest, Conversation, Halt, ListHaltsRequest, ResumeRequest, Scope};
use clap::{ArgGroup, builder::NonEmptyStringValueParser as NonEmpty};
use serde_json::{Value, json};

use super::{Connection, reach};
use crate::{
    cli,
    output::{Output, some, some_time},
};

const SELECTORS: [&str; 5] = ["tool", "agent", "tenant", "user", "conversation"];

/// Several of these select the calls that meet them all.
#[derive(clap::Args)]
struct Selectors {
    /// Calls to this tool; `*` stands for any text
    #[arg(long, value_parser = NonEmpty::new())]
    tool: Option<String>,
    /// Calls by this agent
    #[arg(long, value_parser = NonEmpty::new())]
    agent: Option<String>,
    /// Calls for this tenant
    #[arg(long, value_parser = NonEmpty::new())]
    tenant: Option<String>,
    /// Calls for this user; without --tenant, in every tenant
    #[arg(long, value_parser = NonEmpty::new())]
    user: Option<String>,
    /// Calls in the conversation with this id
    #[arg(long, value_name = "ID", value_parser = NonEmpty::new())]
    conversation: Option<String>,
    /// Every call
    #[arg(long, conflicts_with_all = SELECTORS)]
    all: bool,
    /// Only under this policy [default: all]
    #[arg(long, value_name = "NAME")]
    policy: Option<String>,
}

impl Selectors {
    fn scope(self) -> Option<Scope> {
        let given = [self.policy, self.tool, self.agent, self.tenant, self.user, self.conversation];
        let [policy, tool, agent, tenant, user, conversation] = given.map(Option::unwrap_or_default);
        Some(Scope { policy, tool, agent, tenant, user, conversation })
    }
}

#[derive(clap::Args)]
#[command(group(ArgGroup::new("which").required(true).multiple(true).args(SELECTORS).arg("all")))]
pub(crate) struct HaltArgs {
    #[command(flatten)]
    selectors: Selectors,
    /// Why, for other operators; the model is not told
    #[arg(long, default_value = "", hide_default_value = true)]
    reason: String,
    /// Lift it after this long [default: at `pawlgate resume`]
    #[arg(long, visible_alias = "for", value_name = "DURATION", value_parser = cli::duration)]
    expire: Option<Duration>,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Args)]
#[command(group(ArgGroup::new("which").required(true).multiple(true).args(SELECTORS).args(["all", "stopped"])))]
pub(crate) struct ResumeArgs {
    #[command(flatten)]
    selectors: Selectors,
    /// Lift no halt, but revive the stopped conversations that the other flags select
    #[arg(long, conflicts_with = "tool")]
    stopped: bool,
    /// Only conversations that were stopped since this time, or this long ago
    #[arg(long, value_name = "TIME", value_parser = cli::time)]
    since: Option<i64>,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Args)]
pub(crate) struct LossArgs {
    /// What was looked into, for the record
    #[arg(long, default_value = "", hide_default_value = true)]
    reason: String,
    #[command(flatten)]
    connection: Connection,
}

pub(crate) async fn acknowledge_loss(LossArgs { reason, connection }: LossArgs, output: Output) -> Result<()> {
    let had_loss =
        connection.open().await?.acknowledge_loss(api::AcknowledgeLossRequest { reason }).await?.into_inner().had_loss;
    let text = if had_loss { "Acknowledged. Calls run as the policy says again." } else { "No loss is known." };
    Ok(output.print(&json!({"had_loss": had_loss}), text)?)
}

pub(crate) async fn halt(args: HaltArgs, output: Output) -> Result<ExitCode> {
    let (all, ttl_seconds) = (args.selectors.all, cli::seconds(args.expire));
    let request = AddHaltRequest { scope: args.selectors.scope(), all, reason: args.reason, ttl_seconds };
    let answer = args.connection.open().await?.add_halt(request).await?.into_inner();
    let halt = answer.halt.unwrap_or_default();
    if answer.unknown_tool {
        eprintln!("warning: no policy has such a tool, so this halts nothing yet; is it spelt right?");
    }
    let scope = halt.scope.clone().unwrap_or_default().describe();
    let headline = if halt.provisional {
        format!(
            "Partial halt of {scope}: this control node has no quorum. It will pass the halt on when it has one. Until then it is"
        )
    } else {
        format!("Halted {scope};")
    };
    let code = reach::print(answer.reach, row(&halt), &headline, output)?;
    Ok(if halt.provisional { crate::cli::INCOMPLETE.into() } else { code })
}

pub(crate) async fn list(connection: Connection, output: Output) -> Result<()> {
    let halts = connection.open().await?.list_halts(ListHaltsRequest {}).await?.into_inner().halts;
    Ok(output.table(
        halts.iter().map(row).collect(),
        &["halts", "since", "until", "by", "partial", "reason"],
        "Nothing is halted.",
    )?)
}

pub(crate) async fn resume(args: ResumeArgs, output: Output) -> Result<ExitCode> {
    let (all, stopped, since_us) = (args.selectors.all, args.stopped, args.since.unwrap_or_default());
    let answer = args
        .connection
        .open()
        .await?
        .resume(ResumeRequest { scope: args.selectors.scope(), all, stopped, since_us })
        .await?
        .into_inner();
    let conversation = |Conversation { tenant, user, agent, id }| json!({"tenant": tenant, "user": user, "agent": some(agent), "conversation": some(id)});
    let resumed: Vec<_> = answer.resumed.into_iter().map(conversation).collect();
    let [lifted, remaining] =
        [&answer.lifted, &answer.remaining].map(|halts| halts.iter().map(row).collect::<Vec<_>>());
    let json = json!({"lifted": lifted, "resumed": resumed, "remaining": remaining});
    let mut code = ExitCode::SUCCESS;
    if lifted.is_empty() {
        let halts = if stopped { "" } else { "No halt has exactly that scope. " };
        output.print(&json, format!("{halts}Revived {} stopped conversation(s).", resumed.len()))?;
    } else {
        code = reach::print(
            answer.reach,
            json,
            &format!("Lifted {} halt(s) and revived {} conversation(s);", lifted.len(), resumed.len()),
            output,
        )?;
    }
    for halt in &answer.remaining {
        eprintln!("Still halted: {}.", crate::output::visible(&halt.scope.clone().unwrap_or_default().describe(), &[]));
    }
    if !answer.revive_error.is_empty() {
        eprintln!("warning: {}", answer.revive_error);
    }
    Ok(code)
}

fn row(halt: &Halt) -> Value {
    let scope = halt.scope.clone().unwrap_or_default();
    let mut row = json!({
        "id": halt.id, "halts": scope.describe(), "reason": some(&halt.reason), "by": halt.by, "partial": halt.provisional,
        "since": some_time(halt.at_us), "until": some_time(halt.expires_at_us),
    });
    row.as_object_mut()
        .into_iter()
        .for_each(|row| row.extend(scope.fields().map(|(field, value)| (field.into(), json!(some(value))))));
    row
}
