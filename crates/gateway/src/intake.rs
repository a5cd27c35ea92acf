//! What the HTTP doors do first.

use std::sync::Arc;

use bytes::Bytes;
use engine::{About, Door, Parent};
use http::{HeaderMap, StatusCode, header};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::{Body as _, Incoming};
use identity::Caller;

use crate::{Gateway, Live, fault::Fault};

impl Gateway {
    pub(crate) fn live(&self) -> Result<Arc<Live>, Fault> {
        self.active.live().ok_or_else(|| Fault::new(StatusCode::SERVICE_UNAVAILABLE, "this enforcer has no policy yet"))
    }

    /// Anthropic's SDKs send their key as `x-api-key`.
    pub(crate) async fn caller(
        &self,
        live: &Live,
        headers: &HeaderMap,
        door: Door,
        address: &str,
    ) -> Result<Arc<Caller>, Fault> {
        let token = headers
            .get(header::AUTHORIZATION)
            .or(headers.get("x-api-key"))
            .map(|value| api::bearer_token(value.as_bytes()));
        Ok(self.engine.identify(&live.revision, token, door, address).await?)
    }
}

pub(crate) async fn body(body: Incoming, max: usize) -> Result<Bytes, Fault> {
    let too_large = || Fault::new(StatusCode::PAYLOAD_TOO_LARGE, format!("a request may have at most {max} bytes"));
    if body.size_hint().lower() > max as u64 {
        return Err(too_large());
    }
    match Limited::new(body, max).collect().await {
        Ok(body) => Ok(body.to_bytes()),
        Err(error) if error.is::<LengthLimitError>() => Err(too_large()),
        Err(_) => Err(Fault::invalid("the request ended early")),
    }
}

/// What cannot be read cannot be checked.
pub(crate) fn require_plain(headers: &HeaderMap) -> Result<(), Fault> {
    match headers.get(header::CONTENT_ENCODING) {
        Some(encoding) if encoding != "identity" => {
            Err(Fault::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "send the request without compression"))
        }
        _ => Ok(()),
    }
}

/// The first of `names` that is there and not empty.
pub(crate) fn header<'a>(headers: &'a HeaderMap, names: &[&str]) -> Option<&'a str> {
    names.iter().find_map(|name| str::from_utf8(headers.get(*name)?.as_bytes()).ok().filter(|text| !text.is_empty()))
}

pub(crate) fn about(headers: &HeaderMap) -> About<'_> {
    About {
        parent: header(headers, &["traceparent"]).and_then(Parent::parse),
        trace_state: header(headers, &["tracestate"]).unwrap_or_default(),
        ..About::default()
    }
}
