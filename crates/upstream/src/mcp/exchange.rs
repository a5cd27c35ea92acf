//! One POST and its answer, which comes as JSON or at the end of a stream of events.

use bytes::Bytes;
use content::json::Object;
use engine::{Failure, Reach};
use http::{HeaderMap, HeaderValue, Method, Response, StatusCode, Uri, header};

use super::wire;
use crate::{
    http::{Body, Http},
    sse::Events,
};

#[derive(Clone)]
pub(super) struct Channel {
    pub(super) http: Http,
    pub(super) url: Uri,
}

pub(super) struct Answer {
    pub(super) status: StatusCode,
    pub(super) session: Option<HeaderValue>,
    pub(super) body: Bytes,
}

impl Channel {
    pub(super) async fn post(&self, mut headers: HeaderMap, body: Bytes) -> Result<Response<Body>, Failure> {
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.insert(header::ACCEPT, HeaderValue::from_static("application/json, text/event-stream"));
        self.http.send(Method::POST, &self.url, headers, body).await
    }

    /// `aside` gets the notifications and requests that come before the response.
    pub(super) async fn exchange<F: Future>(
        &self,
        headers: HeaderMap,
        body: Bytes,
        aside: impl Fn(Bytes) -> F,
    ) -> Result<Answer, Failure> {
        let (mut head, mut body) = self.post(headers, body).await?.into_parts();
        let (status, session) = (head.status, head.headers.remove(wire::SESSION));
        let is_aside = |data: &Bytes| parse(data).is_some_and(|message| message.get("method").is_some());
        if !is_stream(&head.headers) {
            let mut body = body.whole().await?;
            // Some servers write one message a line.
            while let Some(first) = memchr::memmem::find(&body, b"}\n{").map(|at| body.slice(..=at)).filter(is_aside) {
                body = body.slice(first.len() + 1..);
                aside(first).await;
            }
            return Ok(Answer { status, session, body });
        }
        let mut events = Events::default();
        while let Some(chunk) = body.chunk().await? {
            events.feed(&chunk);
            while let Some(data) = events.take() {
                if !is_aside(&data) {
                    body.discard();
                    return Ok(Answer { status, session, body: data });
                }
                aside(data).await;
            }
        }
        Err(Failure::unknown("its stream ended without a response"))
    }

    /// Gives `see` each message of a stream that may never end.
    pub(super) async fn follow<F: Future>(&self, response: Response<Body>, see: impl Fn(Bytes) -> F) {
        let mut events = if is_stream(response.headers()) { Events::default() } else { Events::of_lines() };
        let mut body = response.into_body();
        while let Ok(Some(chunk)) = body.chunk().await {
            events.feed(&chunk);
            while let Some(data) = events.take() {
                see(data).await;
            }
            body.renew(self.http.max_body.saturating_sub(events.unfinished()));
        }
    }
}

fn is_stream(headers: &HeaderMap) -> bool {
    headers.get(header::CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"))
}

pub(super) fn parse(body: &[u8]) -> Option<Object<'_>> {
    Object::parse(content::utf8(body).ok()?).ok()
}

impl Answer {
    /// The JSON-RPC response, with a result or an error.
    pub(super) fn message(&self) -> Result<Object<'_>, Failure> {
        let is_error = |message: &Object| message.get("error").is_some_and(|error| error.starts_with('{'));
        let message = parse(&self.body).filter(|message| is_error(message) || message.get("result").is_some());
        let reach = match (self.status.as_u16(), message) {
            // JSON-RPC's own 500. What it says is for the record, and not for the model.
            (200 | 400, Some(message)) if is_error(&message) && self.error_code() == Some(wire::error::INTERNAL) => {
                let detail = format!("{:.500}", message.get("error").unwrap_or_default());
                return Err(Failure { reach: Reach::Faulted, detail });
            }
            (200, Some(message)) => return Ok(message),
            (400, Some(message)) if !self.is_stranger() => return Ok(message),
            (200..300, _) => {
                return Err(Failure::unknown("its answer is not a JSON-RPC response"));
            }
            _ => crate::reach(self.status),
        };
        Err(Failure { reach, detail: format!("HTTP {}", self.status) })
    }

    /// The result of a request of Pawlgate's own.
    pub(super) fn result(&self) -> Result<Object<'_>, Failure> {
        let result = self.message()?.borrow("result").and_then(|result| Object::parse(result).ok());
        result.ok_or_else(|| {
            Failure::rejected(format!("it answered with the JSON-RPC error {}", self.error_code().unwrap_or_default()))
        })
    }

    /// Whether the server turned the request away as not belonging to a session or an era of its own.
    pub(super) fn is_stranger(&self) -> bool {
        use wire::error::{HEADER_MISMATCH, INVALID_REQUEST, UNSUPPORTED_VERSION};
        match self.status {
            StatusCode::NOT_FOUND => true,
            StatusCode::BAD_REQUEST => matches!(
                self.error_code(),
                None | Some(-32001..=-32000 | INVALID_REQUEST | HEADER_MISMATCH | UNSUPPORTED_VERSION)
            ),
            _ => false,
        }
    }

    pub(super) fn error_code(&self) -> Option<i64> {
        Object::parse(parse(&self.body)?.get("error")?).ok()?.get("code")?.parse().ok()
    }
}
