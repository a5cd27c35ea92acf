//! One conversation, event by event.

use api::{Audited, Decision, ExportAuditRequest, Scope};
use axum::extract::Query;
use maud::{Markup, html};
use serde::{Deserialize, Serialize};

use crate::{
    account,
    conversations::latest,
    page::{Page, badge, empty, link},
    stops,
    text::{Block, Json, Line, Sentence, clock, cut},
    trial,
    visitor::Visitor,
};

const EVENTS: u64 = 200;
/// In characters, of one text.
const SHOWN: usize = 4000;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Which {
    tenant: String,
    user: String,
    /// Stands for the id where there is none.
    agent: String,
    id: String,
    until: i64,
}

pub(crate) fn address([tenant, user, agent, id]: [&str; 4], until: i64) -> String {
    let [tenant, user, agent, id] = [tenant, user, if id.is_empty() { agent } else { "" }, id].map(String::from);
    link("/conversations/timeline", Which { tenant, user, agent, id, until })
}

pub(crate) async fn show(visitor: Visitor, Query(which): Query<Which>) -> Page {
    let Which { tenant, user, agent, id: conversation, until } = which.clone();
    let scope = Scope { tenant, user, agent, conversation, ..Scope::default() };
    let whose = [&which.tenant, &which.user, &which.agent, &which.id].map(String::as_str);
    let filter = ExportAuditRequest { until_us: until, limit: EVENTS, ..ExportAuditRequest::of_conversation(whose) };
    let (found, earlier) = latest(&visitor, filter).await?;
    let last = found.iter().find(|it| it.decision.is_some() || it.entry.as_ref().is_some_and(|it| it.kind == "resume"));
    let is_stopped = last.and_then(|it| it.decision.as_ref()).is_some_and(|it| it.code == "conversation_stopped");
    let body = html! {
        .heading {
            h1 { @if which.id.is_empty() { "Calls without a conversation id" } @else { (Line(&which.id)) } }
            span.faint { (Line(&which.user)) " of " (Line(&which.tenant)) @if let Some(it) = found.first() { ", " (clock(it.at_us(), "%F UTC")) } }
            @if is_stopped { (badge("bad", "stopped")) (stops::resume_button(&visitor, if which.id.is_empty() && which.agent.is_empty() { "Revive all of this user's" } else { "Revive" }, &scope, "stopped")) }
            (stops::halt_button(&visitor, "Halt it…", &scope))
        }
        @if let Some(earlier) = earlier { p { a.button href=(address(whose, earlier)) { "Earlier events" } } }
        section.panel {
            @if found.is_empty() { (empty("Nothing of this conversation is on record. Retention may have dropped it.")) }
            (events(&visitor, found.iter().rev(), true))
        }
        @if until != 0 { p { a.button href=(address(whose, 0)) { "Latest events" } } }
    };
    visitor.page("Conversations", "Conversation", body)
}

/// With `are_open`, a call's arguments show without a click.
pub(crate) fn events<'a>(visitor: &Visitor, events: impl Iterator<Item = &'a Audited>, are_open: bool) -> Markup {
    html! {
        ol.timeline { @for event in events {
            li {
                time title=(clock(event.at_us(), "%F %T%.6f UTC")) { (clock(event.at_us(), "%T")) }
                @if let Some(decision) = &event.decision { (call(visitor, decision, event, are_open)) } @else {
                    @let (label, text) = account::headline(event);
                    div { span.faint { (Sentence(label)) } blockquote { (Block(&cut(&text, SHOWN))) } }
                }
            }
        } }
    }
}

fn call(visitor: &Visitor, it: &Decision, event: &Audited, is_open: bool) -> Markup {
    let verdict = match it.code.as_str() {
        "" if it.approval_id == "client" => badge("warn", "asked in the client"),
        "" => badge("good", "allowed"),
        code if it.observed => badge("warn", &format!("would be {code}")),
        "approval_pending" => badge("warn", "held"),
        code => badge("bad", code),
    };

    let is_long = it.arguments.chars().nth(SHOWN).is_some();
    html! {
        div {
            .call {
                code { b { (Line(&it.tool)) } }
                (verdict)
                @if let Some(outcome) = event.outcome.as_ref().filter(|it| it.status != "ok") { (badge("warn", &outcome.status)) }
                @if it.tainted { (badge("plain", "tainted")) }
                span.faint { (Line(&it.rule)) }
                @if !matches!(it.approval_id.as_str(), "" | "client") { a href={"/approvals/" (it.approval_id)} { "approval" } }
            }
            @if !is_open { code.faint { (Line(&cut(&it.arguments, 160))) } } @else {
                @if is_long { .json { (Block(&cut(&it.arguments, SHOWN))) } } @else if it.arguments != "{}" { (Json(&it.arguments)) }
                @if !it.reason.is_empty() { p { span.faint { "Because " } (Line(&it.reason)) } }
                @if !it.message.is_empty() { p { span.faint { "Model told " } (Sentence(&it.message)) } }
            }
            @for alert in event.alerts() { p.notice.warn { (Sentence(alert)) } }
            @if is_open {
                details {
                    summary { @if event.outcome.as_ref().is_some_and(|it| !it.result.is_empty()) { "Result and details" } @else { "Details" } }
                    dl.facts { dt { "Policy" } dd { (Line(&it.policy)) ", version " (it.policy_version) } @for (label, text) in account::facts(it, event) { dt { (Sentence(label)) } dd { (Block(&cut(&text, SHOWN))) } } }
                    p.faint {
                        @if visitor.sees_all() && !is_long { a href=(trial::address(it)) { "What would happen to it now?" } " " }
                        (Sentence(&format!("`pawlgate audit show --full {}` cuts nothing.", api::id(&it.call_id))))
                    }
                }
            }
        }
    }
}
