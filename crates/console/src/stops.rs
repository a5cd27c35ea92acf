//! Halts and breakers.

use api::*;
use maud::{Markup, html};
use serde::Deserialize;

use crate::{
    page::{Page, badge, field, reach, table},
    text::{Line, Sentence, when},
    visitor::{Posted, Visitor},
};

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Form {
    policy: String,
    tool: String,
    agent: String,
    tenant: String,
    user: String,
    conversation: String,
    all: bool,
    stopped: bool,
    reason: String,
    ttl_seconds: u64,
    /// The names that the form began with, as a JSON list, since a text field does not keep all of theirs.
    began: String,
}

impl Form {
    fn scope(&self) -> Scope {
        let Self { policy, tool, agent, tenant, user, conversation, .. } = self;
        let [policy, tool, agent, tenant, user, conversation] =
            [policy, tool, agent, tenant, user, conversation].map(String::clone);
        Scope { policy, tool, agent, tenant, user, conversation }
    }
}

pub(crate) async fn halt(Posted(visitor, mut form): Posted<Form>) -> Page {
    let began: Vec<String> = serde_json::from_str(&form.began).unwrap_or_default();
    let as_posted = |name: &str| name.replace(['\r', '\n'], "").replace('\0', "\u{fffd}");
    for name in [&mut form.tool, &mut form.agent, &mut form.tenant, &mut form.user, &mut form.conversation] {
        let untouched = began.iter().find(|own| !name.is_empty() && as_posted(own) == *name);
        // A pasted name often brings a space along, and would then halt nothing.
        *name = untouched.map_or(name.trim(), String::as_str).into();
    }
    let scope = form.scope();
    if !form.all && scope == Scope::default() {
        return Err(tonic::Status::invalid_argument("name what to halt, or tick “Halt everything”").into());
    }
    let request = AddHaltRequest {
        scope: Some(scope.clone()),
        all: scope == Scope::default(),
        reason: form.reason,
        ttl_seconds: form.ttl_seconds,
    };
    let added = visitor.api().add_halt(request).await?.into_inner();
    let doubt = if added.unknown_tool { "No policy has such a tool; check its name. " } else { "" };
    let news = reach(&format!("{doubt}Halted {}:", scope.describe()), added.reach);
    Ok(visitor.done("/", &news))
}

pub(crate) async fn resume(Posted(visitor, form): Posted<Form>) -> Page {
    let (scope, everything) = (form.scope(), Scope { policy: form.policy.clone(), ..Scope::default() });
    let request =
        ResumeRequest { all: form.all && scope == everything, scope: Some(scope), stopped: form.stopped, since_us: 0 };
    let done = visitor.api().resume(request).await?.into_inner();
    let revived = (form.stopped || !done.resumed.is_empty())
        .then(|| format!("Revived {} stopped conversation(s).", done.resumed.len()));
    let lifted = (!form.stopped).then(|| reach(&format!("Lifted {} halt(s):", done.lifted.len()), done.reach));
    let news = Vec::from_iter(lifted.into_iter().chain(revived)).join(" ");
    Ok(visitor.done("/", &format!("{news} {}", done.revive_error)))
}

pub(crate) async fn reset(Posted(visitor, Form { policy, tool, .. }): Posted<Form>) -> Page {
    let headline = format!("The breaker of `{tool}` is closed:");
    let done = visitor.api().set_breaker(SetBreakerRequest { policy, tool, ..Default::default() }).await?.into_inner();
    Ok(visitor.done("/", &reach(&headline, done.reach)))
}

/// Opens a form that starts from `scope`.
pub(crate) fn halt_button(visitor: &Visitor, label: &str, scope: &Scope) -> Markup {
    let form = html! {
        h2 { "Halt calls" }
        p.faint { "Calls that match all that you fill in are refused at once, on every enforcer." }
        .fields {
            label { span { "Tool" } input name="tool" placeholder="refund, or crm_*" autocomplete="off" autocapitalize="off" autofocus; }
            (field("Agent", "agent", &scope.agent, ""))
            (field("Tenant", "tenant", &scope.tenant, ""))
            (field("User", "user", &scope.user, ""))
            (field("Conversation", "conversation", &scope.conversation, ""))
            label { span { "For" } select name="ttl_seconds" {
                @for (seconds, label) in [(0, "until it is lifted"), (900, "15 minutes"), (3600, "an hour"), (86_400, "a day")] { option value=(seconds) { (label) } }
            } }
        }
        (field("Reason", "reason", "", "for the record"))
        label.check { input type="checkbox" name="all" value="true"; "Halt everything, if nothing is filled in" }
        .actions { button type="button" popovertarget="halt" popovertargetaction="hide" { "Cancel" } button.danger { "Halt" } }
    };
    let began = serde_json::json!([scope.agent, scope.tenant, scope.user, scope.conversation]).to_string();
    html! {
        @if visitor.operates() {
            button.danger type="button" popovertarget="halt" data-key="h" aria-keyshortcuts="h" { (label) }
            #halt popover role="dialog" aria-label="Halt calls" { (visitor.form("/halt", &[("began", &began)], form)) }
        }
    }
}

pub(crate) fn resume_button(visitor: &Visitor, label: &str, scope: &Scope, flag: &str) -> Markup {
    let fields =
        Vec::from_iter(scope.fields().into_iter().map(|(name, value)| (name, value.as_str())).chain([(flag, "true")]));
    html! { @if visitor.operates() { (visitor.form("/resume", &fields, html! { button { (label) } })) } }
}

pub(crate) fn halts(visitor: &Visitor, halts: &[Halt]) -> Markup {
    table(&["Halted", "Reason", "Since", ""], halts, "Nothing is halted.", |it| {
        let scope = it.scope.clone().unwrap_or_default();
        html! {
            td { (Sentence(&scope.describe())) @if it.provisional { " " (badge("warn", "on one control node")) } }
            td { (Line(&it.reason)) " " span.faint { "by " (Line(&it.by)) } }
            td { (when(it.at_us)) @if it.expires_at_us != 0 { span.faint { ", ends " (when(it.expires_at_us)) } } }
            td.end { (resume_button(visitor, "Lift", &scope, "all")) }
        }
    })
}

pub(crate) fn breakers(visitor: &Visitor, mut breakers: Vec<Breaker>) -> Markup {
    breakers.retain(|it| it.state != "closed");
    table(&["Tool", "State", "Cause", "Since", ""], &breakers, "All breakers are closed.", |it| {
        html! {
            td { code title=(it.policy) { (Line(&it.tool)) } }
            td { (badge(if it.state == "open" { "bad" } else { "warn" }, &it.state)) }
            td { (Sentence(&it.cause)) }
            td { (when(it.since_us)) }
            td.end {
                @if visitor.operates() && visitor.sees_all() {
                    (visitor.form("/breakers/reset", &[("policy", &it.policy), ("tool", &it.tool)], html! { button { "Reset" } }))
                }
            }
        }
    })
}
