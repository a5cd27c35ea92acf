//! A policy's history, its candidate and its changed tools.

use api::*;
use axum::extract::Query;
use maud::{Markup, html};
use serde::Deserialize;

use crate::{
    page::{Page, badge, empty, field, link, panel, reach, table},
    text::{Block, Line, diff, number, percent, when},
    visitor::{Posted, Visitor},
};

const LISTED: usize = 50;

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Which {
    policy: String,
    version: u64,
    /// The latest version when the page was made.
    latest: u64,
    message: String,
    digest: String,
    /// With the report of a shadow.
    report: bool,
}

pub(crate) async fn show(visitor: Visitor, Query(which): Query<Which>) -> Page {
    let all = visitor.api().list_policies(ListPoliciesRequest {}).await?.into_inner().latest;
    let Some(policy) = Some(which.policy).filter(|it| !it.is_empty()).or(all.first().map(|it| it.policy.clone()))
    else {
        let none = empty("No policy is published. `pawlgate policy apply FILE` publishes one.");
        return visitor.page("Policies", "Policies", html! { .heading { h1 { "Policies" } } section.panel { (none) } });
    };
    // A shadow's report takes a replay, so the page does not wait for it.
    let is_lazy = !which.report && all.iter().any(|it| it.policy == policy && it.shadow);
    let with_report = link("/policies", (("policy", &policy), ("report", true)));
    let (rollout, versions, tools) = tokio::join!(
        async {
            match is_lazy {
                true => Ok(tonic::Response::new(GetRolloutResponse::default())),
                false => visitor.api().get_rollout(GetRolloutRequest { policy: policy.clone() }).await,
            }
        },
        async { visitor.api().list_versions(ListVersionsRequest { policy: policy.clone() }).await },
        async {
            visitor
                .api()
                .accept_tools(AcceptToolsRequest { policy: policy.clone(), dry_run: true, ..Default::default() })
                .await
        },
    );
    let versions = versions?.into_inner().versions;
    let body = html! {
        .heading {
            h1 { "Policies" }
            nav.choice aria-label="Policies" {
                @for it in &all { a href=(home(&it.policy)) aria-current=[(it.policy == policy).then_some("true")] { (Line(&it.policy)) } }
            }
            a.button href=(link("/policies/try", [("policy", &policy)])) { "What would happen to a call?" }
        }
        @if let Some(latest) = versions.last().filter(|it| it.is_candidate()) {
            (panel("Candidate", rollout, |it| html! {
                // The buttons stay with the version that was here when the page was loaded.
                #rollout data-live=(with_report) data-lazy[is_lazy] {
                    @if is_lazy { p.empty { a href=(with_report) { "See what the shadow would have decided" } } } @else { (candidate(&it)) }
                }
                @if visitor.operates() { (verdicts(&visitor, latest)) }
            }))
        } @else {
            // For a page that was loaded during the rollout.
            div hidden { #rollout { (candidate(&GetRolloutResponse::default())) } }
        }
        @if !tools.as_ref().is_ok_and(|it| it.get_ref().changes.is_empty()) {
            (panel("Changed tool definitions", tools, |it| changed_tools(&visitor, &policy, &it)))
        }
        section.panel { h2 { "History" } (history(&versions, which.version)) }
    };
    visitor.page("Policies", "Policies", body)
}

pub(crate) async fn version(visitor: Visitor, Query(Which { policy, version, .. }): Query<Which>) -> Page {
    let get = async |version, live_before| {
        let found = visitor
            .api()
            .get_version(GetVersionRequest { policy: policy.clone(), version, live_before })
            .await?
            .into_inner();
        Ok::<_, tonic::Status>((found.version.unwrap_or_default(), found.source))
    };
    let ((it, source), (live, live_source), (latest, _)) =
        tokio::try_join!(get(version, false), get(0, true), get(0, false))?;
    let before = get(it.version, true).await.ok();
    let changes = |old: &str| match policy::diff::unified("", old, "", &source) {
        same if same.is_empty() => empty("The text is the same."),
        changes => diff(&changes),
    };
    let rollback = html! { (field("Message", "message", "", "why, for the record")) button.danger { "Roll back to version " (it.version) } };
    let body = html! {
        .heading {
            h1 { a href=(home(&it.policy)) { (Line(&it.policy)) } ", version " (it.version) }
            (standing(&it, live.version, latest.version))
            span.faint { "by " (Line(&it.author)) ", " (when(it.created_at_us)) @if !it.message.is_empty() { ": " (Line(&it.message)) } }
        }
        @if it.version < live.version && !it.is_candidate() {
            section.panel {
                h2 { "What a rollback would change in version " (live.version) ", which is in force" }
                (changes(&live_source))
                @if visitor.operates() {
                    .decision { (visitor.form("/policies/rollback", &[("policy", &it.policy), ("version", &it.version.to_string()), ("latest", &latest.version.to_string())], rollback)) }
                }
            }
        }
        @if let Some((before, old)) = before { section.panel { h2 { "What it changed in version " (before.version) } (changes(&old)) } }
        section.panel { h2 { "Text" } pre { (Block(&source)) } }
    };
    visitor.page("Policies", "Policy version", body)
}

pub(crate) async fn rollback(
    Posted(visitor, Which { policy, version: to, latest, message, .. }): Posted<Which>,
) -> Page {
    let request = RollbackPolicyRequest { policy, to, message, expected_version: Some(latest), wait_ms: 0 };
    let rollout = visitor.api().rollback_policy(request).await?.into_inner().rollout;
    published(visitor, rollout)
}

pub(crate) async fn promote(Posted(visitor, Which { policy, latest, message, .. }): Posted<Which>) -> Page {
    let request = PromotePolicyRequest { policy, message, expected_version: Some(latest), wait_ms: 0 };
    let rollout = visitor.api().promote_policy(request).await?.into_inner().rollout;
    published(visitor, rollout)
}

pub(crate) async fn accept(Posted(visitor, Which { policy, digest, .. }): Posted<Which>) -> Page {
    let request = AcceptToolsRequest { policy: policy.clone(), dry_run: false, expected_digest: digest };
    let changes = visitor.api().accept_tools(request).await?.into_inner().changes;
    Ok(visitor.done(&home(&policy), &format!("Accepted the changed tools of {} upstream(s).", changes.len())))
}

fn published(visitor: Visitor, rollout: Option<Rollout>) -> Page {
    let it = rollout.unwrap_or_default();
    Ok(visitor.done(&home(&it.policy), &reach(&format!("Version {} of `{}` is", it.version, it.policy), it.reach)))
}

pub(crate) fn home(policy: &str) -> String {
    link("/policies", [("policy", policy)])
}

pub(crate) fn address(policy: &str, version: u64) -> String {
    link("/policies/version", (("policy", policy), ("version", version)))
}

fn standing(it: &Version, live: u64, latest: u64) -> Markup {
    html! {
        @if it.version == live { (badge("good", "in force")) }
        @else if let Some(stage) = it.stage() {
            @if it.version == latest { (badge("warn", &stage)) } @else { (badge("plain", &format!("was {stage}"))) }
        }
    }
}

/// From `newest` back, or from the latest.
fn history(versions: &[Version], newest: u64) -> Markup {
    let number = |version: Option<&Version>| version.map_or(0, |it| it.version);
    let (live, latest) = (number(versions.iter().rfind(|it| !it.is_candidate())), number(versions.last()));
    let mut listed = versions.iter().rev().filter(|it| newest == 0 || it.version <= newest);
    html! {
        (table(&["Version", "Message", "By", "Published", ""], &Vec::from_iter(listed.by_ref().take(LISTED)), "There is no such version.", |it| html! {
            td { a href=(address(&it.policy, it.version)) { "Version " (it.version) } " " (standing(it, live, latest)) }
            td { (Line(&it.message)) @if it.restores != 0 { span.faint { " restores version " (it.restores) } } }
            td { (Line(&it.author)) }
            td.faint { (when(it.created_at_us)) }
            td.end { @if it.version < live && !it.is_candidate() { a href=(address(&it.policy, it.version)) { "Roll back…" } } }
        }))
        @if let Some(next) = listed.next() { p.empty { a href=(link("/policies", (("policy", &next.policy), ("version", next.version)))) { "Earlier versions" } } }
    }
}

fn candidate(rollout: &GetRolloutResponse) -> Markup {
    let Some(it) = &rollout.candidate else { return empty("The rollout has ended.") };
    let tallies =
        Vec::from_iter(["On the canary", "The rest"].into_iter().zip(rollout.canary.iter().chain(&rollout.rest)));
    html! {
        p {
            a href=(address(&it.policy, it.version)) { "Version " (it.version) } " is " (it.stage().unwrap_or_default()) ", published " (when(it.created_at_us)) "."
            @if let Some(report) = &rollout.shadow {
                " Of " (number(report.calls)) " calls since then it would have decided " b { (number(report.changed)) } " differently (" (percent(report.changed, report.calls)) ")"
                @if report.undecidable > 0 { ", and " (number(report.undecidable)) " are undecidable" } "."
            }
        }
        @if rollout.has_jumped { p.notice.bad { "The canary refuses clearly more than the rest." } }
        @if let Some(report) = rollout.shadow.as_ref().filter(|it| !it.differences.is_empty()) {
            (table(&["Was", "Would be", "Rule", "Calls", "For example"], &report.differences, "", |it| html! {
                td data-label="was" { (it.was) } td data-label="would be" { (it.now) " " span.faint { (it.code) } } td { (Line(&it.rule)) } td data-label="calls" { (number(it.calls)) }
                td { @if let Some(it) = it.examples.first() { a href=(link("/conversations", [("id", &it.call)])) { code { (Line(&it.tool)) " " (Line(&it.arguments)) } } } }
            }))
        }
        @if !tallies.is_empty() {
            (table(&["", "Calls", "Refused or held", "Share"], &tallies, "", |(name, it)| html! {
                td { (name) } td data-label="calls" { (number(it.calls)) } td data-label="refused" { (number(it.refused)) } td { (percent(it.refused, it.calls)) }
            }))
        }
    }
}

fn verdicts(visitor: &Visitor, candidate: &Version) -> Markup {
    let version = candidate.version.to_string();
    let fields = [("policy", candidate.policy.as_str()), ("latest", &version)];
    html! {
        .actions {
            (visitor.form("/policies/rollback", &fields, html! { button { "End it" } }))
            (visitor.form("/policies/promote", &fields, html! { button.primary { "Promote version " (version) } }))
        }
    }
}

fn changed_tools(visitor: &Visitor, policy: &str, found: &AcceptToolsResponse) -> Markup {
    html! {
        p { "Agents go on seeing the accepted definitions. A description is read by the model, so read what has changed." }
        @for it in &found.changes { h3 { (Line(&it.upstream)) } (diff(&policy::diff::of_tools(&it.upstream, &it.pinned, &it.listed))) }
        @if visitor.operates() {
            .actions { (visitor.form("/policies/accept", &[("policy", policy), ("digest", &found.digest)], html! { button.primary { "Accept" } })) }
        }
    }
}
