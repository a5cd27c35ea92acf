//! The browser that a request comes from, with its cookies.

use crate::Console;
use api::{Bearer, Source, admin_service_client::AdminServiceClient};
use axum::{
    Router,
    extract::FromRequestParts,
    http::{header, request::Parts},
    response::{IntoResponse, Redirect, Response},
};
use axum_extra::extract::cookie::{Cookie, CookieJar, SameSite};
use std::{convert::Infallible, sync::Arc};
use tonic::{
    Status,
    service::{Interceptor, interceptor::InterceptedService},
};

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
