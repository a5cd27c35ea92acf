//! Who a request comes from: the browser with its cookies, the operator who is logged in, and their forms.

use std::{convert::Infallible, sync::Arc};

use api::{Bearer, Operator, Source, WhoAmIRequest, admin_service_client::AdminServiceClient};
use axum::{
    Router,
    body::Bytes,
    extract::{FromRequest, FromRequestParts, Request},
    http::{Method, header, request::Parts},
    response::{IntoResponse, Redirect, Response},
};
use axum_extra::extract::cookie::{Cookie, CookieJar, SameSite};
use serde::{Deserialize, de::DeserializeOwned};
use tonic::{
    Code, Status,
    service::{Interceptor, interceptor::InterceptedService},
};

use crate::{Console, login, page::Failure};

/// A browser keeps about 4,000 bytes a cookie, and the session of an operator with many groups is longer.
const PIECE: usize = 3500;

pub(crate) type Api = AdminServiceClient<InterceptedService<Router, Credentials>>;

#[derive(Clone)]
pub(crate) struct Credentials(Bearer, Option<Source>);

impl Interceptor for Credentials {
    fn call(&mut self, mut request: tonic::Request<()>) -> Result<tonic::Request<()>, Status> {
        self.1.clone().map(|source| request.extensions_mut().insert(source));
        self.0.call(request)
    }
}

pub(crate) struct Browser {
    pub(crate) console: Arc<Console>,
    pub(crate) jar: CookieJar,
    /// Such as `https://host:7401`.
    pub(crate) origin: String,
    source: Option<Source>,
}

impl FromRequestParts<Arc<Console>> for Browser {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, console: &Arc<Console>) -> Result<Self, Infallible> {
        let named = parts.headers.get(header::HOST).and_then(|host| host.to_str().ok());
        let host = named.or(parts.uri.authority().map(|it| it.as_str())).unwrap_or_default();
        let origin = match &console.settings.public_url {
            Some(url) => url.origin().ascii_serialization(),
            None => format!("http{}://{host}", if console.settings.has_tls { "s" } else { "" }),
        };
        let (jar, source) = (CookieJar::from_headers(&parts.headers), parts.extensions.get().cloned());
        Ok(Self { console: Arc::clone(console), jar, origin, source })
    }
}

impl Browser {
    pub(crate) fn api(&self, token: &str) -> Result<Api, Status> {
        let bearer = Bearer::new(token).map_err(|_| Status::unauthenticated("this is not a token"))?;
        let api =
            AdminServiceClient::with_interceptor(self.console.api.clone(), Credentials(bearer, self.source.clone()));
        Ok(api.max_decoding_message_size(api::MAX_CONTROL_MESSAGE))
    }

    pub(crate) fn get(&self, name: &str) -> Option<String> {
        let piece = |number| self.jar.get(self.cookie(name, number, "").name()).map(Cookie::value);
        Some(String::from_iter((0..).map_while(piece))).filter(|value| !value.is_empty())
    }

    /// An empty value removes the cookie.
    pub(crate) fn set(&mut self, name: &str, value: &str) {
        let chars = Vec::from_iter(value.chars());
        let mut pieces = chars.chunks(PIECE).map(String::from_iter);
        for number in 0.. {
            let cookie = self.cookie(name, number, &pieces.next().unwrap_or_default());
            self.jar = match cookie.value() {
                "" if self.jar.get(cookie.name()).is_none() => return,
                "" => std::mem::take(&mut self.jar).remove(cookie),
                _ => std::mem::take(&mut self.jar).add(cookie),
            };
        }
    }

    pub(crate) fn take(&mut self, name: &str) -> Option<String> {
        self.get(name).inspect(|_| self.set(name, ""))
    }

    pub(crate) fn redirect(self, to: &str) -> Response {
        (self.jar, Redirect::to(to)).into_response()
    }

    /// Browsers share cookies between the ports of a host, so the name tells consoles apart.
    fn cookie(&self, name: &str, number: usize, value: &str) -> Cookie<'static> {
        let (is_secure, console) = (self.origin.starts_with("https"), blake3::hash(self.origin.as_bytes()).to_hex());
        let name = format!("{}pawlgate-{console:.6}-{name}{number}", if is_secure { "__Host-" } else { "" });
        Cookie::build((name, value.to_owned()))
            .path("/")
            .http_only(true)
            .secure(is_secure)
            .same_site(SameSite::Lax)
            .build()
    }
}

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
