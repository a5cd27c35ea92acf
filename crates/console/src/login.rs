//! Logging in, by a one-time link or at the OIDC issuer, and out.

use api::{CloseSessionRequest, OpenSessionRequest};
use axum::{
    extract::Query,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use maud::{Markup, html};
use serde::Deserialize;
use tonic::Status;

use crate::{
    browser::Browser,
    page::{self, Page},
    text::Sentence,
    visitor::Posted,
};

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Arrival {
    code: String,
    state: String,
    error: String,
    error_description: String,
}

/// For a stranger, who is brought to `wanted` once they have logged in.
pub(crate) fn ask(mut browser: Browser, wanted: Option<&str>, why: &str) -> Response {
    browser.set("session", "");
    wanted.filter(|wanted| wanted.len() < 1000).inspect(|wanted| browser.set("next", wanted));
    if wanted.is_some() && browser.console.settings.flow.is_some() {
        return browser.redirect("/login/oidc");
    }
    door(browser, StatusCode::UNAUTHORIZED, why)
}

pub(crate) async fn by_link(browser: Browser, Query(arrival): Query<Arrival>) -> Response {
    if arrival.code.is_empty() {
        return door(browser, StatusCode::OK, "");
    }
    enter(browser, &arrival.code).await
}

pub(crate) async fn to_issuer(mut browser: Browser) -> Page {
    let Some(flow) = &browser.console.settings.flow else { return Ok(browser.redirect("/login")) };
    let begun = flow.begin(&callback(&browser)).await;
    let (url, secret) =
        begun.map_err(|error| Status::unavailable(format!("cannot use the issuer {}: {error}", flow.issuer.url)))?;
    browser.set("login", &secret);
    Ok(browser.redirect(url.as_str()))
}

pub(crate) async fn from_issuer(mut browser: Browser, Query(arrival): Query<Arrival>) -> Response {
    let secret = browser.take("login").unwrap_or_default();
    let token = match &browser.console.settings.flow {
        None => return browser.redirect("/login"),
        Some(_) if !arrival.error.is_empty() => Err(format!("{}: {}", arrival.error, arrival.error_description).into()),
        Some(flow) => flow.finish(&callback(&browser), &secret, (&arrival.code, &arrival.state)).await,
    };
    match token {
        Ok(token) => enter(browser, &token).await,
        Err(error) => door(browser, StatusCode::UNAUTHORIZED, &format!("the login at the issuer has failed: {error}")),
    }
}

pub(crate) async fn leave(Posted(mut visitor, Nothing {}): Posted<Nothing>) -> Page {
    visitor.api().close_session(CloseSessionRequest {}).await?;
    visitor.browser.set("session", "");
    Ok(visitor.browser.redirect("/login"))
}

#[derive(Deserialize)]
pub(crate) struct Nothing {}

async fn enter(mut browser: Browser, token: &str) -> Response {
    let opened = async { browser.api(token)?.open_session(OpenSessionRequest {}).await };
    match opened.await {
        Ok(session) => {
            browser.set("session", &session.into_inner().token);
            // Anything on this host can set a cookie, so it must not lead elsewhere.
            let is_here = |path: &String| {
                path.starts_with('/')
                    && !path.starts_with("//")
                    && path.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'\\')
            };
            let next = browser.take("next").filter(is_here);
            browser.redirect(next.as_deref().unwrap_or("/"))
        }
        Err(status) => door(browser, api::http_status(status.code()), status.message()),
    }
}

fn callback(browser: &Browser) -> String {
    format!("{}/login/callback", browser.origin)
}

fn door(browser: Browser, status: StatusCode, why: &str) -> Response {
    let body: Markup = html! {
        @if !why.is_empty() { p.notice.bad role="alert" { (Sentence(why)) } }
        @if browser.console.settings.flow.is_some() {
            p { a.button.primary href="/login/oidc" { "Log in with single sign-on" } }
        }
        p { "To get a link that logs you in, run this where you have an admin token:" }
        pre { "pawlgate console" }
        p.faint { "The link works once, within five minutes." }
    };
    (browser.jar, page::bare(status, "Log in", body)).into_response()
}
