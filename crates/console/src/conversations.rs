//! The search for conversations.

use api::{Audited, ExportAuditRequest};
use axum::extract::Query;
use indexmap::IndexMap;
use maud::{Markup, html};
use serde::{Deserialize, Serialize};
use tonic::Status;

use crate::{
    page::{Page, badge, field, link, table},
    text::{Line, clock, number, when},
    timeline,
    visitor::Visitor,
};

/// A page groups at most so many events.
const EVENTS: u64 = 1000;
/// A search that no index serves stops after so many records, and offers to go on.
const AMONG: u32 = 50_000;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Search {
    id: String,
    tenant: String,
    user: String,
    tool: String,
    /// `allow`, `refuse` or a refusal's code.
    verdict: String,
    until: i64,
}

pub(crate) async fn search(visitor: Visitor, Query(search): Query<Search>) -> Page {
    let [id, tenant, user, tool, verdict] =
        [&search.id, &search.tenant, &search.user, &search.tool, &search.verdict].map(|it| it.trim().to_owned());
    let (verdict, code) = if matches!(verdict.as_str(), "allow" | "refuse") {
        (verdict, String::new())
    } else {
        (String::new(), verdict)
    };
    let (entries, among) =
        (tool.is_empty() && verdict.is_empty() && code.is_empty(), if id.is_empty() { AMONG } else { 0 });
    let filter = ExportAuditRequest {
        tenant,
        user,
        tool,
        verdict,
        code,
        entries,
        among,
        until_us: search.until,
        limit: EVENTS,
        ..Default::default()
    };
    let (mut events, mut earlier) =
        latest(&visitor, ExportAuditRequest { conversation: id.clone(), ..filter.clone() }).await?;
    if events.is_empty() && id.parse::<uuid::Uuid>().is_ok() {
        (events, earlier) = latest(&visitor, ExportAuditRequest { trace: id, ..filter }).await?;
    }
    let mut found = IndexMap::<_, Vec<_>>::new();
    for event in events.iter().filter(|event| event.entry.as_ref().is_none_or(|entry| entry.kind != "unauthenticated"))
    {
        found.entry(event.conversation()).or_default().push(event);
    }
    let none = match earlier {
        Some(time) => format!("Nothing matches since {}.", clock(time, "%F %T UTC")),
        None if entries && [&search.id, &search.tenant, &search.user].iter().all(|it| it.is_empty()) => {
            "No call is on record. Point an agent at an enforcer's `/mcp`, with a token from `pawlgate token`.".into()
        }
        None => "Nothing matches. Names must be whole and exact; try fewer of them.".into(),
    };
    let columns = ["Conversation", "User", "Calls found", "Tools", "", "Latest"];
    let body = html! {
        .heading { h1 { "Conversations" } }
        form.panel.search action="/conversations" {
            label { span { "Id" } input name="id" value=(search.id) placeholder="of a conversation, trace or call" data-focus="/" aria-keyshortcuts="/"; }
            (field("Tenant", "tenant", &search.tenant, ""))
            (field("User", "user", &search.user, ""))
            (field("Tool", "tool", &search.tool, ""))
            label { span { "Verdict" } input name="verdict" value=(search.verdict) list="verdicts" placeholder="or a code"; }
            datalist #verdicts { option value="allow" {} option value="refuse" {} }
            button.primary { "Search" }
        }
        section.panel { (table(&columns, &Vec::from_iter(found.into_values()), &none, |events| row(events, search.until))) }
        @if let Some(until) = earlier { p { a.button href=(link("/conversations", Search { until, ..search })) { "Look further back" } } }
    };
    visitor.page("Conversations", "Conversations", body)
}

/// Newest first, and the time before which there may be more.
pub(crate) async fn latest(
    visitor: &Visitor,
    filter: ExportAuditRequest,
) -> Result<(Vec<Audited>, Option<i64>), Status> {
    let (limit, mut events, mut looked_back_to) = (filter.limit, Vec::new(), None);
    let mut pages = visitor
        .api()
        .export_audit(ExportAuditRequest { newest_first: true, limit: limit + 1, ..filter })
        .await?
        .into_inner();
    while let Some(page) = pages.message().await? {
        looked_back_to = Some(page.looked_back_to_us).filter(|&time| time != 0);
        events.extend(page.events);
    }
    let has_more = events.drain(events.len().min(limit as usize)..).len() > 0;
    let earlier = events.last().filter(|_| has_more).map(Audited::at_us);
    Ok((events, earlier.or(looked_back_to)))
}

fn row(events: &[&Audited], until: i64) -> Markup {
    let Some(latest) = events.first() else { return html! {} };
    let (calls, [tenant, user, agent, id]) =
        (Vec::from_iter(events.iter().flat_map(|event| &event.decision)), latest.whose());
    let held = calls.iter().filter(|it| !it.was_let_through() && it.code == "approval_pending").count();
    let refused = calls.iter().filter(|it| !it.was_let_through()).count() - held;
    let tools = indexmap::IndexSet::<_>::from_iter(calls.iter().map(|it| it.tool.as_str()));
    html! {
        td { a href=(timeline::address(latest.whose(), until)) { @if id.is_empty() { "without an id" } @else { (Line(id)) } } }
        td { (Line(user)) span.faint { " of " (Line(tenant)) @if !agent.is_empty() { ", " (Line(agent)) } } }
        td data-label="calls" { (number(calls.len() as u64)) }
        td { @for (at, tool) in tools.iter().take(3).enumerate() { @if at > 0 { ", " } code { (Line(tool)) } } @if tools.len() > 3 { span.faint { " +" (tools.len() - 3) } } }
        td {
            @if refused > 0 { (badge("bad", &format!("{refused} refused"))) " " }
            @if held > 0 { (badge("warn", &format!("{held} held"))) " " }
            @if calls.iter().any(|it| it.tainted) { (badge("plain", "tainted")) }
        }
        td.faint { (when(latest.at_us())) }
    }
}
