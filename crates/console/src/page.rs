//! The frame around every page, and the parts that pages share.

use api::Reach;
use axum::{
    http::StatusCode,
    response::{Html, IntoResponse, Response},
};
use maud::{DOCTYPE, Markup, html};
use serde::Serialize;
use tonic::Status;

use crate::{
    text::{Line, Sentence},
    visitor::Visitor,
};

pub(crate) type Page = Result<Response, Failure>;
/// Of the admin API.
pub(crate) type Answer<T> = Result<tonic::Response<T>, Status>;

/// With their paths and keys, and whether they concern all tenants.
const TABS: [(&str, &str, &str, bool); 5] = [
    ("Overview", "/", "1", false),
    ("Approvals", "/approvals", "2", false),
    ("Conversations", "/conversations", "3", false),
    ("Policies", "/policies", "4", true),
    ("Fleet", "/fleet", "5", true),
];

pub(crate) struct Failure(Box<Status>);

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        Self(Box::new(status))
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let status = api::http_status(self.0.code());
        let body = html! {
            (problem(&self.0))
            p { a.button href="/" { "Go to the overview" } }
        };
        bare(status, status.canonical_reason().unwrap_or_default(), body)
    }
}

impl Visitor {
    pub(crate) fn page(mut self, tab: &str, title: &str, body: Markup) -> Page {
        let news = self.browser.take("news");
        let body = html! {
            a.skip href="#main" { "Skip to the content" }
            header.top {
                (brand())
                nav aria-label="Pages" {
                    @for (name, path, key, _) in TABS.into_iter().filter(|(.., is_of_all)| self.sees_all() || !is_of_all) {
                        a href=(path) data-key=(key) aria-keyshortcuts=(key) aria-current=[(name == tab).then_some("page")] { (name) }
                    }
                }
                span.who title=(self.operator.roles.join(", ")) { (Line(&self.operator.name)) }
                (self.form("/logout", &[], html! { button.quiet { "Log out" } }))
            }
            main #main {
                p #stale .notice.warn role="status" hidden { "The control plane does not answer, or your session has ended. What you see may be out of date." }
                @if !self.has_quorum { p.notice.warn { "This control node has no quorum. A halt reaches only its own enforcers." } }
                @if let Some(news) = news { p.notice role="status" { (Sentence(&news)) } }
                (body)
            }
        };
        Ok((self.browser.jar, document(title, body)).into_response())
    }

    pub(crate) fn form(&self, action: &str, hidden: &[(&str, &str)], body: Markup) -> Markup {
        html! {
            form method="post" action=(action) {
                input type="hidden" name="csrf" value=(self.csrf);
                @for (name, value) in hidden { input type="hidden" name=(name) value=(value); }
                (body)
            }
        }
    }
}

/// A page for someone who may not be logged in.
pub(crate) fn bare(status: StatusCode, title: &str, body: Markup) -> Response {
    (status, document(title, html! { main.bare { (brand()) h1 { (title) } (body) } })).into_response()
}

fn document(title: &str, body: Markup) -> Html<String> {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) " · Pawlgate" }
                link rel="icon" href="/icon.svg";
                link rel="stylesheet" href="/console.css";
                script src="/console.js" defer {}
            }
            body { (body) }
        }
    };
    Html(page.into_string())
}

fn brand() -> Markup {
    html! { a.brand href="/" { img src="/icon.svg" alt="" width="20" height="20"; "Pawlgate" } }
}

/// One part of a page. If its answer is missing, the others still show.
pub(crate) fn panel<T>(title: &str, answer: Answer<T>, show: impl FnOnce(T) -> Markup) -> Markup {
    html! {
        section.panel {
            h2 { (title) }
            (answer.map_or_else(|status| problem(&status), |answer| show(answer.into_inner())))
        }
    }
}

pub(crate) fn problem(status: &Status) -> Markup {
    html! { p.notice.bad role="alert" { (Sentence(status.message())) } }
}

/// Says what to do next.
pub(crate) fn empty(text: &str) -> Markup {
    html! { p.empty { (Sentence(text)) } }
}

/// A table, or `if_empty`.
pub(crate) fn table<T>(columns: &[&str], rows: &[T], if_empty: &str, row: impl Fn(&T) -> Markup) -> Markup {
    if rows.is_empty() {
        return empty(if_empty);
    }
    html! {
        .scroll { table {
            thead { tr { @for column in columns { th scope="col" { (column) } } } }
            tbody { @for each in rows { tr { (row(each)) } } }
        } }
    }
}

/// `tone` is `good`, `warn`, `bad` or `plain`.
pub(crate) fn badge(tone: &str, word: &str) -> Markup {
    html! { span.badge.(tone) { (Line(&word.replace('_', " "))) } }
}

pub(crate) fn field(label: &str, name: &str, value: &str, hint: &str) -> Markup {
    html! { label { span { (label) } input name=(name) value=(value) placeholder=(hint) autocomplete="off" autocapitalize="off" spellcheck="false"; } }
}

pub(crate) fn link(path: &str, query: impl Serialize) -> String {
    format!("{path}?{}", serde_urlencoded::to_string(query).unwrap_or_default())
}

pub(crate) fn reach(headline: &str, reach: Option<Reach>) -> String {
    reach.unwrap_or_default().describe(headline)
}
