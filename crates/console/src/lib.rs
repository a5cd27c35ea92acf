//! The web pages. Each is made from answers of the admin API, asked as the operator who is logged in, so a page can
//! show or do nothing that their token could not.

pub mod account;
mod approvals;
mod browser;
mod chart;
mod conversations;
mod fleet;
mod login;
mod overview;
mod page;
mod policies;
mod stops;
mod text;
mod timeline;
mod trial;
mod visitor;

use std::sync::Arc;

use axum::{
    Router,
    http::{HeaderValue, header},
    middleware::map_response,
    response::Response,
    routing::{get, post},
};
use identity::CodeFlow;
use url::Url;

const HEADERS: [(header::HeaderName, &str); 5] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
         form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    ),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::REFERRER_POLICY, "no-referrer"),
    (header::CACHE_CONTROL, "no-store"),
    (header::HeaderName::from_static("cross-origin-opener-policy"), "same-origin"),
];

pub struct Settings {
    /// Where browsers reach the console. Without it, at the host that they name.
    pub public_url: Option<Url>,
    pub has_tls: bool,
    pub flow: Option<CodeFlow>,
}

struct Console {
    api: Router,
    settings: Settings,
}

/// `api` serves `AdminService`.
pub fn router(api: Router, settings: Settings) -> Router {
    let asset = |kind: &'static str, body: &'static str| get(async move || ([(header::CONTENT_TYPE, kind)], body));
    Router::new()
        .route("/", get(overview::show))
        .route("/budgets", get(overview::budgets))
        .route("/halt", post(stops::halt))
        .route("/resume", post(stops::resume))
        .route("/breakers/reset", post(stops::reset))
        .route("/approvals", get(approvals::inbox))
        .route("/approvals/queue", get(approvals::queue))
        .route("/approvals/{id}", get(approvals::show).post(approvals::decide))
        .route("/conversations", get(conversations::search))
        .route("/conversations/timeline", get(timeline::show))
        .route("/policies", get(policies::show))
        .route("/policies/version", get(policies::version))
        .route("/policies/rollback", post(policies::rollback))
        .route("/policies/promote", post(policies::promote))
        .route("/policies/accept", post(policies::accept))
        .route("/policies/try", get(trial::show))
        .route("/fleet", get(fleet::show))
        .route("/login", get(login::by_link))
        .route("/login/oidc", get(login::to_issuer))
        .route("/login/callback", get(login::from_issuer))
        .route("/logout", post(login::leave))
        .route("/console.css", asset("text/css; charset=utf-8", include_str!("../assets/console.css")))
        .route("/console.js", asset("text/javascript; charset=utf-8", include_str!("../assets/console.js")))
        .route("/icon.svg", asset("image/svg+xml", include_str!("../assets/icon.svg")))
        .route_layer(map_response(async |mut response: Response| {
            response.headers_mut().extend(HEADERS.map(|(name, value)| (name, HeaderValue::from_static(value))));
            response
        }))
        .with_state(Arc::new(Console { api, settings }))
}
