//! The inbox. The queue keeps itself fresh, but the request beside it is never replaced by another unasked, so that a
//! click cannot land on one that the approver has not read.

use api::*;
use axum::{
    extract::{Path, Query},
    response::{Html, IntoResponse},
};
use maud::{Markup, html};
use serde::Deserialize;

use crate::{
    page::{Page, badge, empty, field, link},
    text::{Block, Json, Line, Sentence, cut, when},
    timeline,
    visitor::{Posted, Visitor},
};

const LISTED: usize = 100;

#[derive(Deserialize)]
pub(crate) struct Shown {
    #[serde(default)]
    shown: String,
}

#[derive(Deserialize)]
pub(crate) struct Verdict {
    approve: bool,
    #[serde(default)]
    reason: String,
}

pub(crate) async fn inbox(visitor: Visitor) -> Page {
    let pending = pending(&visitor).await?;
    render(visitor, pending.first().map(|oldest| oldest.id.clone()), pending).await
}

pub(crate) async fn show(visitor: Visitor, Path(id): Path<String>) -> Page {
    let pending = pending(&visitor).await?;
    render(visitor, Some(id), pending).await
}

pub(crate) async fn queue(visitor: Visitor, Query(Shown { shown }): Query<Shown>) -> Page {
    Ok(Html(list(&pending(&visitor).await?, &shown).into_string()).into_response())
}

pub(crate) async fn decide(
    Path(id): Path<String>,
    Posted(visitor, Verdict { approve, reason }): Posted<Verdict>,
) -> Page {
    let decided = visitor.api().decide_approval(DecideApprovalRequest { id, approve, reason }).await?.into_inner();
    Ok(visitor.done("/approvals", &decided.approval.unwrap_or_default().describe_state()))
}

async fn pending(visitor: &Visitor) -> Result<Vec<Approval>, tonic::Status> {
    Ok(visitor.api().list_approvals(ListApprovalsRequest { all: false, limit: u32::MAX }).await?.into_inner().approvals)
}

async fn render(visitor: Visitor, id: Option<String>, pending: Vec<Approval>) -> Page {
    let Some(id) = id else {
        let none = "No call waits for approval. One shows here the moment that an `approve` rule, a tool's `approval` or provenance holds it.";
        let body =
            html! { .heading { h1 { "Approvals" } } section.panel { (empty(none)) } div hidden { (list(&[], "")) } };
        return visitor.page("Approvals", "Approvals", body);
    };
    let GetApprovalResponse { approval, conversation } =
        visitor.api().get_approval(GetApprovalRequest { id }).await?.into_inner();
    let approval = approval.unwrap_or_default();
    let body = html! {
        .heading { h1 { "Approvals" } span.faint.keys { kbd { "j" } kbd { "k" } " move, " kbd { "a" } " or " kbd { "d" } " then " kbd { "Enter" } " decides" } }
        .inbox { (request(&visitor, &approval, &conversation)) (list(&pending, &approval.id)) }
    };
    visitor.page("Approvals", "Approvals", body)
}

/// When the stamp changes, the script loads the page at `data-then`.
fn list(pending: &[Approval], shown: &str) -> Markup {
    let at = pending.iter().position(|it| it.id == shown);
    let stamp = if shown.is_empty() {
        pending.first().map(|_| 0)
    } else {
        at.and_then(|at| pending.get(at)).map(|it| it.votes.len())
    };
    let key = |place: usize| match at {
        Some(at) if place + 1 == at => Some("k"),
        _ => (place == at.map_or(0, |at| at + 1)).then_some("j"),
    };
    html! {
        nav #queue .panel aria-label="Waiting" data-live=(link("/approvals/queue", [("shown", shown)])) data-every="1"
            data-stamp=(stamp.map(|votes| votes.to_string()).unwrap_or_default()) data-count=(pending.len())
            data-then=(format!("/approvals/{shown}").trim_end_matches('/')) {
            h2 { (pending.len()) " waiting" }
            @for (place, it) in pending.iter().enumerate().take(LISTED) {
                a href={"/approvals/" (it.id)} aria-current=[(it.id == shown).then_some("true")] data-key=[key(place)] {
                    code { (Line(&it.tool)) }
                    span.faint { (when(it.at_us)) }
                    span.faint { (Line(&it.user)) " of " (Line(&it.tenant)) }
                }
            }
            @if pending.len() > LISTED { (empty("These are the oldest.")) }
        }
    }
}

fn request(visitor: &Visitor, it: &Approval, conversation: &[Audited]) -> Markup {
    let tone = match it.state.as_str() {
        "pending" => "warn",
        "approved" | "used" => "good",
        "denied" => "bad",
        _ => "plain",
    };
    let messages = conversation.iter().flat_map(|event| &event.entry).filter(|entry| entry.kind == "message");
    // Deny comes first, so that Enter in the field never approves.
    let decision = html! {
        (field("Reason", "reason", "", "optional; on a denial the model is told"))
        button.danger name="approve" value="false" data-focus="d" aria-keyshortcuts="d" { "Deny" }
        button.primary name="approve" value="true" data-focus="a" aria-keyshortcuts="a" { "Approve" }
    };
    html! {
        article.panel.request {
            header {
                h2 { code { (Line(&it.tool)) } }
                (badge(tone, &it.state))
                @if !it.outcome.is_empty() { (badge("plain", &it.outcome)) }
                span.faint { "asked " (when(it.at_us)) @if it.state == "pending" { ", expires " (when(it.expires_at_us)) } }
            }
            @if !it.repeats.is_empty() {
                p.notice.warn { "This very call " a href={"/approvals/" (it.repeats)} { "was approved and sent before" } "." }
            }
            dl.facts {
                dt { "Arguments" } dd { (Json(&it.arguments)) }
                dt { "Why it waits" } dd {
                    @for why in &it.why { p { (Sentence(why)) } }
                    @for value in it.unvouched.iter().filter(|value| !value.first_tool.is_empty()) {
                        p.notice.warn { code { (Line(&value.value)) } " first appeared in a result of " code { (Line(&value.first_tool)) } "." }
                    }
                }
                @if let Some(message) = messages.last() { dt { "User last said" } dd { blockquote { (Block(&cut(&message.text, 2000))) } } }
                @if !it.reason.is_empty() { dt { "Model's reason" } dd { blockquote { (Block(&it.reason)) } } }
                dt { "For" } dd {
                    (Line(&it.user)) " of " (Line(&it.tenant))
                    @if !it.agent.is_empty() { ", through " (Line(&it.agent)) }
                }
                dt { "Risk" } dd {
                    meter value=(it.risk) max="100" low="40" high="70" optimum="0" {} " " b { (it.risk) } " "
                    span.faint { (it.describe_risk()) }
                }
                @if it.state == "pending" { dt { "Waits for" } dd { (Line(&Vec::from_iter(it.waiting_for.iter().map(|who| if who == "any" { "any approver" } else { who })).join(", "))) } }
                @for vote in &it.votes {
                    dt { @if vote.approved { "Approved" } @else { "Denied" } }
                    dd { "by " (Line(&vote.by)) ", " (when(vote.at_us)) @if !vote.reason.is_empty() { ": " (Line(&vote.reason)) } }
                }
            }
            @if it.state == "pending" && (visitor.has_role("approver") || it.waiting_for.iter().any(|who| who == "self")) { .decision { (visitor.form(&format!("/approvals/{}", it.id), &[], decision)) } }
            header {
                h2 { "The conversation so far" }
                a href=(timeline::address([&it.tenant, &it.user, &it.agent, &it.conversation], 0)) { "Open the conversation" }
            }
            @if conversation.is_empty() { (empty("This is the first call of its conversation.")) } @else { (timeline::events(visitor, conversation.iter().rev(), false)) }
        }
    }
}
