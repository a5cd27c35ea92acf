//! What the HTTP doors do first.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use engine::{About, Door, Parent};
use http::{HeaderMap, StatusCode, header};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::{Body as _, Incoming};
use identity::Caller;
use tokio::time::{Instant, timeout_at};
use upstream::Pieces;

use crate::{Gateway, Live, fault::Fault};

/// A body has this long to come, and a second more for each [`SLOWEST_BYTES`] that have.
const PATIENCE: Duration = Duration::from_secs(10);
const SLOWEST_BYTES: u64 = 16 << 10;

impl Gateway {
    pub(crate) fn live(&self) -> Result<Arc<Live>, Fault> {
        self.active.live().ok_or_else(|| Fault::new(StatusCode::SERVICE_UNAVAILABLE, "this enforcer has no policy yet"))
    }

    /// For a gRPC request of one message, which has five bytes before it.
    pub async fn whole_message(&self, incoming: Incoming) -> Result<Bytes, StatusCode> {
        body(incoming, self.max_request_bytes + 5).await.map_err(|fault| fault.status)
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
    let (mut pieces, began) = (Pieces::expecting(&body), Instant::now());
    let mut body = Limited::new(body, max);
    loop {
        match timeout_at(due(began, pieces.size()), body.frame()).await {
            Ok(None) => return Ok(pieces.join()),
            Ok(Some(Ok(frame))) => pieces.push(frame.into_data().unwrap_or_default()),
            Ok(Some(Err(error))) if error.is::<LengthLimitError>() => return Err(too_large()),
            Ok(Some(Err(_))) => return Err(Fault::invalid("the request ended early")),
            Err(_) => return Err(Fault::new(StatusCode::REQUEST_TIMEOUT, "the request comes too slowly")),
        }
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

fn due(began: Instant, received: usize) -> Instant {
    began + PATIENCE + Duration::from_secs(received as u64 / SLOWEST_BYTES)
}

/// A stream of gRPC messages, which may rest between two, and breaks off if one comes as slowly as a body may not.
pub fn messages(incoming: Incoming) -> axum::body::Body {
    axum::body::Body::from_stream(futures_util::stream::try_unfold(
        (incoming, Message::default()),
        async |(mut incoming, mut message)| {
            let frame = match message.began {
                Some(began) => timeout_at(due(began, message.received), incoming.frame()).await?,
                None => incoming.frame().await,
            };
            let data = frame.transpose()?.map(|frame| frame.into_data().unwrap_or_default());
            Ok::<_, axum::BoxError>(data.inspect(|data| message.follow(data)).map(|data| (data, (incoming, message))))
        },
    ))
}

/// The one that is under way. Five bytes come first, of which the last four are its length.
#[derive(Default)]
struct Message {
    began: Option<Instant>,
    received: usize,
    length: usize,
}

impl Message {
    fn follow(&mut self, mut data: &[u8]) {
        while let Some(&byte) = data.first() {
            self.length =
                if (1..5).contains(&self.received) { self.length << 8 | usize::from(byte) } else { self.length };
            let taken = if self.received < 5 { 1 } else { data.len().min(5 + self.length - self.received) };
            (self.received, data) = (self.received + taken, data.split_at(taken).1);
            if self.received == 5 + self.length {
                *self = Self::default();
            }
        }
        self.began = (self.received > 0).then(|| self.began.unwrap_or_else(Instant::now));
    }
}
