use anyhow::Result;
use api::{Approval, Audited, DecideApprovalRequest, GetApprovalRequest, ListApprovalsRequest};
use serde_json::{Value, json};

use crate::output::{Output, some, some_time, visible};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    connection: super::Connection,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List the pending requests (the default)
    List {
        /// Also those of the last week that are decided, used or expired
        #[arg(long)]
        all: bool,
    },
    /// Show a request, with its conversation so far
    Show { id: String },
    /// Let the call run, once
    Approve(Decision),
    /// Refuse the call
    Deny(Decision),
}

#[derive(clap::Args)]
struct Decision {
    id: String,
    /// Why, for the record; the model is told the reason for a denial
    #[arg(long, default_value = "", hide_default_value = true)]
    reason: String,
}

pub(crate) async fn execute(Args { command, connection }: Args, output: Output) -> Result<()> {
    let mut client = connection.open().await?;
    let (approve, Decision { id, reason }) = match command.unwrap_or(Command::List { all: false }) {
        Command::List { all } => {
            let approvals = client.list_approvals(ListApprovalsRequest { all, limit: 0 }).await?.into_inner().approvals;
            let columns = ["id", "state", "tool", "tenant", "user", "waiting_for", "at", "repeats", "arguments"];
            return Ok(output.table(approvals.iter().map(row).collect(), &columns, "No call waits for approval.")?);
        }
        Command::Show { id } => {
            let found = client.get_approval(GetApprovalRequest { id }).await?.into_inner();
            let (approval, (calls, entries)) = (
                found.approval.unwrap_or_default(),
                found.conversation.into_iter().partition::<Vec<_>, _>(|it| it.decision.is_some()),
            );
            let messages: Vec<_> = entries
                .into_iter()
                .filter_map(|it| it.entry)
                .filter(|it| it.kind == "message")
                .map(|it| it.text)
                .collect();
            let calls = Vec::from_iter(calls.into_iter().map(call));
            let (text, mut json) = (describe(&approval, &messages, &calls), row(&approval));
            json.as_object_mut().into_iter().for_each(|members| {
                members.extend([("calls".into(), json!(calls)), ("messages".into(), json!(messages))])
            });
            return Ok(output.print(&json, text)?);
        }
        Command::Approve(decision) => (true, decision),
        Command::Deny(decision) => (false, decision),
    };
    let approval = client
        .decide_approval(DecideApprovalRequest { id, approve, reason })
        .await?
        .into_inner()
        .approval
        .unwrap_or_default();
    Ok(output.print(&row(&approval), approval.describe_state())?)
}

/// JSON text as a value, unless that would change a number in it.
fn exact(json: &str) -> Value {
    let has_long_number =
        json.split(|char: char| !char.is_ascii_digit() && char != '.').any(|digits| digits.len() > 15);
    serde_json::from_str(json).ok().filter(|_| !has_long_number).unwrap_or_else(|| json.into())
}

fn row(it: &Approval) -> Value {
    let votes = it.votes.iter().map(|vote| json!({"by": vote.by, "approved": vote.approved, "reason": some(&vote.reason), "at": some_time(vote.at_us)}));
    json!({
        "id": it.id, "state": it.state, "policy": it.policy, "tool": it.tool, "arguments": exact(&it.arguments),
        "tenant": it.tenant, "user": it.user, "agent": some(&it.agent), "conversation": some(&it.conversation),
        "reason": some(&it.reason), "rule": it.rule, "why": it.why, "waiting_for": it.waiting_for,
        "votes": Value::from_iter(votes), "at": some_time(it.at_us), "expires": some_time(it.expires_at_us),
        "dispatch_on_approval": it.dispatch_on_approval, "outcome": some(&it.outcome), "repeats": some(&it.repeats),
        "risk": {"score": it.risk, "parts": Value::from_iter(it.risk_parts.iter().map(|part| (part.name.as_str(), part.points)))},
        "unvouched": Value::from_iter(it.unvouched.iter().map(|it| json!({"value": it.value, "first_call_id": some(&it.first_call_id), "first_tool": some(&it.first_tool)}))),
    })
}

fn call(Audited { decision, outcome, .. }: Audited) -> Value {
    let decision = decision.unwrap_or_default();
    let ended = some(decision.code).or(outcome.map(|outcome| outcome.status)).unwrap_or("running".into());
    json!({"at": some_time(decision.at_us), "tool": decision.tool, "arguments": exact(&decision.arguments), "ended": ended})
}

/// Each text keeps to its own line, so that none can pose as another.
fn describe(it: &Approval, messages: &[String], calls: &[Value]) -> String {
    let time = |micros| some_time(micros).unwrap_or_default();
    let mut lines = vec![
        ("Request", format!("{}, {}", it.id, it.state)),
        ("Tool", it.tool.clone()),
        ("Arguments", it.arguments.clone()),
        ("User", format!("{} of {}", it.user, it.tenant)),
        ("Agent", it.agent.clone()),
        ("Conversation", it.conversation.clone()),
        ("Model's reason", it.reason.clone()),
        ("Asked", time(it.at_us)),
        ("Waiting for", it.waiting_for.join(", ")),
        (
            "Expires",
            if matches!(it.state.as_str(), "pending" | "approved") { time(it.expires_at_us) } else { String::new() },
        ),
    ];
    lines.extend(it.why.iter().map(|why| ("Why", why.clone())));
    let traced = it.unvouched.iter().filter(|it| !it.first_tool.is_empty());
    lines.extend(traced.map(|it| {
        ("First seen", format!("{:?} in a result of `{}` (call {})", it.value, it.first_tool, it.first_call_id))
    }));
    lines.push(("Risk", format!("{} of 100: {}", it.risk, it.describe_risk())));
    lines.extend(it.votes.iter().map(|vote| {
        (
            if vote.approved { "Approved" } else { "Denied" },
            format!("{} by {}  {}", time(vote.at_us), vote.by, vote.reason),
        )
    }));
    lines.push(("Outcome", it.outcome.clone()));
    lines.extend(messages.iter().map(|message| ("User said", format!("{message:.1000}"))));
    lines.extend(calls.iter().map(|call| {
        let field = |name| {
            call.get(name)
                .map(|value| value.as_str().map_or_else(|| value.to_string(), String::from))
                .unwrap_or_default()
        };
        ("Earlier call", format!("{}  {}  {}  {:.200}", field("at"), field("tool"), field("ended"), field("arguments")))
    }));
    let lines = lines.into_iter().filter(|(_, text)| !text.is_empty());
    lines.map(|(label, text)| format!("{label:<16}{}\n", visible(&text, &[]))).collect()
}
