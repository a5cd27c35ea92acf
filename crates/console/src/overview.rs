use api::*;
use axum::extract::Query;
use maud::{Markup, html};
use serde::Deserialize;

use crate::{
    chart::bars,
    page::{Page, empty, link, panel, problem, table},
    stops,
    text::{Line, Sentence, number, percent, when},
    visitor::Visitor,
};

/// With the format of their times.
const RANGES: [(&str, &str, &str); 3] =
    [("hour", "Hour", "%H:%M UTC"), ("day", "Day", "%a %H:%M UTC"), ("month", "Month", "%b %-d")];
const LISTED_BUDGETS: usize = 100;

#[derive(Deserialize)]
pub(crate) struct Span {
    range: Option<String>,
}

pub(crate) async fn show(visitor: Visitor, Query(Span { range }): Query<Span>) -> Page {
    let range = range.unwrap_or("hour".into());
    let (activity, halts, breakers, alerts) = tokio::join!(
        async { visitor.api().get_activity(GetActivityRequest { range: range.clone() }).await },
        async { visitor.api().list_halts(ListHaltsRequest {}).await },
        async { visitor.api().list_breakers(ListBreakersRequest::default()).await },
        async { visitor.api().list_alerts(ListAlertsRequest {}).await },
    );
    let format = RANGES.iter().find(|it| it.0 == range).map_or("", |it| it.2);
    let live = link("/", [("range", &range)]);
    let body = html! {
        .heading {
            h1 { "Overview" }
            nav.choice aria-label="Range" {
                @for (name, label, _) in RANGES { a href=(link("/", [("range", name)])) aria-current=[(name == range).then_some("true")] { (label) } }
            }
            (stops::halt_button(&visitor, "Halt…", &Scope::default()))
        }
        #activity data-live=(live) {
            (activity.map_or_else(|status| problem(&status), |it| charts(it.get_ref(), format)))
        }
        .columns {
            div {
                #halts data-live=(live) { (panel("Halts", halts, |it| stops::halts(&visitor, &it.halts))) }
                #breakers data-live=(live) { (panel("Open breakers", breakers, |it| stops::breakers(&visitor, it.breakers))) }
                // Enforcers must search the ledger for these, so the page does not wait for them.
                #budgets data-live="/budgets" data-every="30" data-lazy {
                    section.panel { h2 { "Budgets" } p.empty { a href="/budgets" { "See what is spent" } } }
                }
            }
            @if visitor.sees_all() { #alerts data-live=(live) { (panel("Alerts", alerts, |it| alert_list(&it.alerts))) } }
        }
    };
    visitor.page("Overview", "Overview", body)
}

pub(crate) async fn budgets(visitor: Visitor) -> Page {
    let budgets = visitor.api().list_budgets(ListBudgetsRequest::default()).await;
    visitor.page(
        "Overview",
        "Budgets",
        html! { #budgets { (panel("Budgets", budgets, |it| budget_table(it.budgets))) } },
    )
}

fn charts(GetActivityResponse { steps, step_seconds }: &GetActivityResponse, format: &str) -> Markup {
    let (calls, refused) = (steps.iter().map(|it| it.calls).sum(), steps.iter().map(|it| it.refused).sum());
    let step =
        if *step_seconds < 3600 { format!("{} min", step_seconds / 60) } else { format!("{} h", step_seconds / 3600) };
    html! {
        @if calls == 0 {
            p.notice { (Sentence("No call has come in this time. Point an agent at an enforcer's `/mcp`, with a token from `pawlgate token`.")) }
        }
        .charts {
            (bars("Calls", &format!("each bar is {step}"), steps, format, |it| it.calls))
            (bars("Refusals", &format!("{} refused or held", percent(refused, calls)), steps, format, |it| it.refused))
            (bars("Tokens", "of models", steps, format, |it| it.tokens))
        }
    }
}

fn alert_list(alerts: &[Notice]) -> Markup {
    html! {
        @if alerts.is_empty() { (empty("None in the last week. Injected text, stopped conversations, open breakers and changed tools show here.")) } @else {
            ul.feed tabindex="0" { @for alert in alerts { li { span { (alert_text(&alert.text)) } span.faint { (when(alert.at_us)) } } } }
        }
    }
}

/// An alert about a call ends in the command that shows it.
fn alert_text(text: &str) -> Markup {
    let parts = text.strip_suffix("`)").and_then(|text| text.rsplit_once("(see `pawlgate audit show "));
    html! { @if let Some((text, id)) = parts { (Sentence(text)) a href=(link("/conversations", [("id", id)])) { "Find it" } } @else { (Sentence(text)) } }
}

fn budget_table(mut budgets: Vec<Budget>) -> Markup {
    let share = |it: &Budget| {
        it.tokens.map_or(0.0, |tokens| (it.spent + it.reserved) as f64 / (tokens + it.granted).max(1) as f64)
    };
    budgets.sort_by(|a, b| share(b).total_cmp(&share(a)));
    let more = budgets.drain(budgets.len().min(LISTED_BUDGETS)..).len();
    let none = "No budget has been used. Put `budgets` in the policy, and send model requests through an enforcer.";
    html! {
        .short { (table(&["Budget", "Holder", "Used", "Left"], &budgets, none, |it| html! {
            td { (Line(&it.name)) span.faint { " (" (it.span) ")" } }
            td { (Sentence(&it.holder.clone().unwrap_or_default().describe())) }
            td.nowrap { meter value=(format!("{:.3}", share(it))) low="0.8" high="0.99" optimum="0" {} " " (number(it.spent + it.reserved)) }
            td data-label="left" { (it.left.map_or("–".into(), number)) }
        })) }
        @if more > 0 { (empty(&format!("`pawlgate budgets` lists {more} more."))) }
    }
}
