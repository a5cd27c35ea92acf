//! What would happen to this call.

use api::{CheckCallRequest, CheckResponse, Decision, ImaginedCall, Standing};
use axum::extract::Query;
use maud::{Markup, html};
use serde::{Deserialize, Serialize};

use crate::{
    page::{Page, badge, empty, field, link, panel},
    policies,
    text::{Line, Sentence},
    visitor::Visitor,
};

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Form {
    policy: String,
    tool: String,
    arguments: String,
    tenant: String,
    user: String,
    agent: String,
    conversation: String,
    /// These two are separated by commas.
    roles: String,
    scopes: String,
    claims: String,
}

pub(crate) fn address(it: &Decision) -> String {
    let Standing { roles, scopes, claims, .. } = it.standing();
    let claims =
        claims.as_deref().map(|claims| claims.get()).filter(|claims| claims.starts_with('{')).unwrap_or("{}").into();
    let (roles, scopes) = (roles.join(", "), scopes.join(", "));
    let [policy, tool, arguments, tenant, user, agent, conversation] =
        [&it.policy, &it.tool, &it.arguments, &it.tenant, &it.user, &it.agent, &it.conversation].map(String::clone);
    link("/policies/try", Form { policy, tool, arguments, tenant, user, agent, conversation, roles, scopes, claims })
}

pub(crate) async fn show(visitor: Visitor, Query(form): Query<Form>) -> Page {
    let Form { policy, tool, arguments, tenant, user, agent, conversation, roles, scopes, claims } = form.clone();
    let list =
        |text: String| Vec::from_iter(text.split(',').map(str::trim).filter(|it| !it.is_empty()).map(String::from));
    let call = ImaginedCall {
        tool,
        arguments,
        tenant,
        user,
        agent,
        conversation,
        roles: list(roles),
        scopes: list(scopes),
        claims,
    };
    let answer = if call.tool.is_empty() {
        html! { section.panel { h2 { "Verdict" } (empty("Name a tool, a user and a tenant. An enforcer judges the call as things stand now, and nothing is spent or recorded.")) } }
    } else {
        let answer = visitor.api().check_call(CheckCallRequest { policy, call: Some(call) }).await;
        panel("Verdict", answer, |it| verdict(&form.policy, &it.check.unwrap_or_default()))
    };
    let body = html! {
        .heading { h1 { "What would happen to a call?" } a href=(policies::home(&form.policy)) { (Line(&form.policy)) } }
        .columns {
            form.panel action="/policies/try" {
                input type="hidden" name="policy" value=(form.policy);
                (field("Tool", "tool", &form.tool, ""))
                label { span { "Arguments" } textarea name="arguments" rows="5" placeholder="{\"amount\": 50}" spellcheck="false" { (form.arguments) } }
                .fields {
                    (field("Tenant", "tenant", &form.tenant, ""))
                    (field("User", "user", &form.user, ""))
                    (field("Roles", "roles", &form.roles, "support, billing"))
                    (field("Scopes", "scopes", &form.scopes, ""))
                    (field("Agent", "agent", &form.agent, ""))
                    (field("Conversation", "conversation", &form.conversation, ""))
                }
                (field("Claims", "claims", &form.claims, "{\"plan\": \"free\"}"))
                .actions { button.primary { "Check" } }
            }
            (answer)
        }
    };
    visitor.page("Policies", "What would happen", body)
}

fn verdict(policy: &str, it: &CheckResponse) -> Markup {
    html! {
        dl.facts {
            dt { "The call" }
            dd { (match &it.refusal {
                _ if it.allowed => badge("good", "would run"),
                Some(refusal) if refusal.code == "approval_pending" => badge("warn", "would wait for a person"),
                _ => badge("bad", "would be refused"),
            }) }
            @if let Some(refusal) = &it.refusal {
                dt { @if it.allowed { "Only observed" } @else { "Code" } } dd { code { (refusal.code) } }
                dt { "Rule" } dd { (Line(&refusal.rule)) }
                dt { "Model told" } dd { (Sentence(&refusal.message)) }
            }
            @if !it.allowed_by.is_empty() { dt { "Allow rule" } dd { (Line(&it.allowed_by)) } }
            @if !it.limits.is_empty() { dt { "Counts toward" } dd { (Line(&it.limits.join(", "))) } }
            dt { "Policy" } dd { a href=(policies::address(policy, it.policy_version)) { "Version " (it.policy_version) } }
        }
    }
}
