//! `audit show`.

use std::fmt::Write;

use anyhow::{Result, bail};
use api::{Audited, Decision, ExportAuditRequest, GetApprovalRequest};
use chrono::SecondsFormat;
use console::account;
use serde_json::Value;

use super::{Client, collect};
use crate::output::{Output, some, timestamp, visible};

const HOUR_US: i64 = 3_600_000_000;
const SHORT: usize = 400;

#[derive(clap::Args)]
pub(super) struct Args {
    /// Of a conversation or a trace; that of a call or an approval shows its conversation
    id: String,
    /// Only of this tenant, where several use one conversation id
    #[arg(long)]
    tenant: Option<String>,
    /// Only of this user
    #[arg(long)]
    user: Option<String>,
    /// Do not shorten long texts
    #[arg(long)]
    full: bool,
    /// At most this many of the latest events
    #[arg(long, default_value_t = 1000, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    limit: u64,
}

pub(super) async fn show(args: Args, client: &mut Client, output: Output) -> Result<()> {
    let (tenant, user) = (args.tenant.unwrap_or_default(), args.user.unwrap_or_default());
    let any =
        ExportAuditRequest { tenant, user, entries: true, newest_first: true, limit: args.limit, ..Default::default() };
    let around = |[tenant, user, agent, conversation]: [&str; 4], at_us: i64| match conversation {
        "" => ExportAuditRequest {
            tenant: tenant.into(),
            user: user.into(),
            agent: agent.into(),
            without_conversation: true,
            since_us: at_us - HOUR_US,
            until_us: at_us + HOUR_US,
            ..any.clone()
        },
        id => ExportAuditRequest { tenant: tenant.into(), user: user.into(), conversation: id.into(), ..any.clone() },
    };
    let mut events = if args.id.is_empty() {
        Vec::new()
    } else {
        collect(client, ExportAuditRequest { conversation: args.id.clone(), ..any.clone() }).await?
    };
    let wanted = args.id.parse::<uuid::Uuid>().ok().filter(|_| events.is_empty());
    let is_wanted = |it: &Decision| wanted.is_some_and(|id| id == api::id(&it.call_id) || it.approval_id == args.id);
    if wanted.is_some() {
        events = collect(client, ExportAuditRequest { trace: args.id.clone(), ..any.clone() }).await?;
        if let Some(call) = events.iter().find(|event| event.decision.as_ref().is_some_and(is_wanted)) {
            events = collect(client, around(call.whose(), call.at_us())).await?;
        } else if events.is_empty()
            && let Ok(found) = client.get_approval(GetApprovalRequest { id: args.id.clone() }).await
        {
            let it = found.into_inner().approval.unwrap_or_default();
            events = collect(client, around([&it.tenant, &it.user, &it.agent, &it.conversation], it.at_us)).await?;
        }
    }
    if events.is_empty() {
        bail!("no conversation, trace, call or approval has the id `{}`; `pawlgate audit search` lists calls", args.id);
    } else if events.len() as u64 == args.limit {
        eprintln!("These are the latest {} events; --limit shows more.", args.limit);
    }
    events.extend(votes(client, &events).await?);
    events.sort_by_key(Audited::at_us);
    if output.json {
        return super::print_json(events);
    }
    let mut timeline =
        Timeline { text: String::new(), max: if args.full { usize::MAX } else { SHORT }, heading: String::new() };
    events.iter().for_each(|event| timeline.add(event, event.decision.as_ref().is_some_and(is_wanted)));
    Ok(output.print(&Value::Null, timeline.text.trim_start())?)
}

/// What people decided about the approvals of `events`.
async fn votes(client: &mut Client, events: &[Audited]) -> Result<Vec<Audited>> {
    let asked: Vec<_> =
        events.iter().flat_map(|event| &event.decision).filter(|it| !it.approval_id.is_empty()).collect();
    let Some(first) = asked.iter().min_by_key(|it| it.at_us) else { return Ok(Vec::new()) };
    let request = api::ListChangesRequest { since_us: first.at_us - 24 * HOUR_US, limit: 100_000 };
    let changes = client.list_changes(request).await?.into_inner().changes.into_iter();
    let votes = changes.filter(|change| asked.iter().any(|it| change.detail.starts_with(&it.approval_id)));
    Ok(votes.map(|change| Audited { change: Some(change), ..Audited::default() }).collect())
}

struct Timeline {
    text: String,
    /// In characters, of one text.
    max: usize,
    heading: String,
}

impl Timeline {
    fn add(&mut self, event: &Audited, is_marked: bool) {
        let (time, [tenant, user, agent, conversation]) =
            (timestamp(event.at_us(), SecondsFormat::Millis), event.whose());
        let (day, clock) = time.trim_end_matches('Z').split_once('T').unwrap_or_default();
        let agent = some(agent).map(|agent| format!(", agent {agent}")).unwrap_or_default();
        let heading = format!(
            "{day} UTC, conversation {}, user {user} of {tenant}{agent}",
            some(conversation).unwrap_or("without an id")
        );
        if event.change.is_none() && heading != self.heading {
            writeln!(self.text, "\n{}", visible(&heading, &[])).ok();
            self.heading = heading;
        }
        let clock = format!("{} {clock}", if is_marked { '>' } else { ' ' });
        let (label, text) = account::headline(event);
        self.line(&clock, label, &text);
        event.decision.iter().for_each(|decision| self.call(decision, event));
    }

    fn call(&mut self, it: &Decision, event: &Audited) {
        let mut line = |label: &str, text: &str| self.line("", label, text);
        line("because", &it.reason);
        let by = format!("by {}, version {} of {}", it.rule, it.policy_version, it.policy);
        match it.code.as_str() {
            "" => line("allowed", &by),
            code => line(if it.observed { "would refuse" } else { "refused" }, &format!("{code}, {by}")),
        }
        line("tainted", if it.tainted { "by this call or an earlier one" } else { "" });
        line("model told", &it.message);
        line("approval", &it.approval_id);
        event.alerts().for_each(|alert| line("alert", alert));
        account::facts(it, event).iter().for_each(|(label, text)| line(label, text));
    }

    /// Each text keeps to its own line, so that none can pose as another.
    fn line(&mut self, clock: &str, label: &str, text: &str) {
        if !text.is_empty() {
            let (shown, more) =
                (String::from_iter(text.chars().take(self.max)), text.chars().nth(self.max).map_or("", |_| "…"));
            writeln!(self.text, "{clock:<16}{:<14}{}{more}", visible(label, &[]), visible(&shown, &[])).ok();
        }
    }
}
