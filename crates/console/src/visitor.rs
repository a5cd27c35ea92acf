//! The operator who is logged in, and their forms.

use std::sync::Arc;

use api::{Operator, WhoAmIRequest};
use axum::{
    body::Bytes,
    extract::{FromRequest, FromRequestParts, Request},
    http::{Method, request::Parts},
    response::{IntoResponse, Response},
};
use serde::{Deserialize, de::DeserializeOwned};
use tonic::{Code, Status};

use crate::{
    Console,
    browser::{Api, Browser},
    login,
    page::Failure,
};

/// An operator who is logged in.
pub(crate) struct Visitor {
    pub(crate) browser: Browser,
    pub(crate) operator: Operator,
    pub(crate) has_quorum: bool,
    /// What their forms must carry.
    pub(crate) csrf: blake3::Hash,
    api: Api,
}

impl Visitor {
    pub(crate) fn api(&self) -> Api {
        self.api.clone()
    }

    /// Only to leave out buttons. The API decides.
    pub(crate) fn has_role(&self, wanted: &str) -> bool {
        self.operator.roles.iter().any(|role| role == wanted || role == "admin")
    }

    pub(crate) fn operates(&self) -> bool {
        self.has_role("operator")
    }

    pub(crate) fn sees_all(&self) -> bool {
        self.operator.tenants.is_empty()
    }

    /// Ends a form's request. The page at `to` shows `news`.
    pub(crate) fn done(mut self, to: &str, news: &str) -> Response {
        self.browser.set("news", &format!("{news:.400}"));
        self.browser.redirect(to)
    }
}

impl FromRequestParts<Arc<Console>> for Visitor {
    type Rejection = Response;

    async fn from_request_parts(parts: &mut Parts, console: &Arc<Console>) -> Result<Self, Response> {
        let Ok(browser) = Browser::from_request_parts(parts, console).await;
        let is_navigation = parts.headers.get("sec-fetch-mode").is_none_or(|mode| mode == "navigate");
        let wanted = parts.uri.path_and_query().filter(|_| parts.method == Method::GET && is_navigation);
        let Some(session) = browser.get("session") else {
            return Err(login::ask(browser, wanted.map(|it| it.as_str()), ""));
        };
        let known = async {
            let mut api = browser.api(&session)?;
            Ok::<_, Status>((api.who_am_i(WhoAmIRequest {}).await?.into_inner(), api))
        };
        match known.await {
            Ok((who, api)) => {
                let csrf = blake3::derive_key("pawlgate console form", session.as_bytes()).into();
                Ok(Self { browser, operator: who.operator.unwrap_or_default(), has_quorum: who.has_quorum, csrf, api })
            }
            Err(status) if status.code() == Code::Unauthenticated => {
                Err(login::ask(browser, wanted.map(|it| it.as_str()), "Your session has ended."))
            }
            Err(status) => Err(Failure::from(status).into_response()),
        }
    }
}

/// A form that one of the console's own pages has sent.
pub(crate) struct Posted<T>(pub(crate) Visitor, pub(crate) T);

impl<T: DeserializeOwned> FromRequest<Arc<Console>> for Posted<T> {
    type Rejection = Response;

    async fn from_request(request: Request, console: &Arc<Console>) -> Result<Self, Response> {
        #[derive(Deserialize)]
        struct Signed {
            csrf: String,
        }
        let (mut parts, body) = request.into_parts();
        let visitor = Visitor::from_request_parts(&mut parts, console).await?;
        let is_foreign = parts.headers.get("sec-fetch-site").is_some_and(|site| site != "same-origin");
        let body = Bytes::from_request(Request::from_parts(parts, body), console)
            .await
            .map_err(IntoResponse::into_response)?;
        let csrf =
            serde_urlencoded::from_bytes(&body).ok().and_then(|Signed { csrf }| csrf.parse::<blake3::Hash>().ok());
        let form = match is_foreign || csrf != Some(visitor.csrf) {
            true => {
                Err(Status::permission_denied("this form is not from your session of the console; reload the page"))
            }
            false => serde_urlencoded::from_bytes(&body).map_err(|error| Status::invalid_argument(error.to_string())),
        };
        form.map(|form| Self(visitor, form)).map_err(|status| Failure::from(status).into_response())
    }
}
