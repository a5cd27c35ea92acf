//! Faults of a request as such. A refused tool call is not one of them: it is a result, for the model to read.

use axum::body::Body;
use engine::Unidentified;
use http::{HeaderName, HeaderValue, Response, StatusCode, header};
use serde_json::{Value, json};
use upstream::mcp::wire;

pub(super) struct Error {
    status: StatusCode,
    /// JSON text.
    id: String,
    object: Value,
    challenge: Option<HeaderValue>,
}

impl Error {
    pub(super) fn rpc(code: i64, message: impl Into<String>) -> Self {
        Self {
            status: StatusCode::BAD_REQUEST,
            id: "null".into(),
            object: json!({"code": code, "message": message.into()}),
            challenge: None,
        }
    }

    pub(super) fn http(status: StatusCode, message: impl Into<String>) -> Self {
        Self::rpc(wire::error::INVALID_REQUEST, message).with_status(status)
    }

    pub(super) fn to(self, id: &str) -> Self {
        Self { id: id.into(), ..self }
    }

    pub(super) fn with_status(self, status: StatusCode) -> Self {
        Self { status, ..self }
    }

    pub(super) fn with_data(mut self, data: Value) -> Self {
        self.object.as_object_mut().map(|object| object.insert("data".into(), data));
        self
    }

    pub(super) fn into_answer(self) -> super::Answer {
        (self.status, wire::response(&self.id, "error", &self.object.to_string()).into())
    }

    pub(super) fn into_response(self) -> Response<Body> {
        let extra = match self.status {
            StatusCode::METHOD_NOT_ALLOWED => Some((header::ALLOW, HeaderValue::from_static("POST"))),
            StatusCode::SERVICE_UNAVAILABLE => Some((header::RETRY_AFTER, HeaderValue::from_static("1"))),
            _ => self.challenge.clone().map(|challenge| (header::WWW_AUTHENTICATE, challenge)),
        };
        let mut response = super::into_response(self.into_answer());
        response.headers_mut().extend(extra);
        response
    }
}

impl Error {
    pub(super) fn unidentified(unidentified: Unidentified, challenge: Option<HeaderValue>) -> Self {
        let message = match unidentified {
            Unidentified::NoToken => {
                "send an agent token as `Authorization: Bearer …`; `pawlgate token` makes one".into()
            }
            Unidentified::Invalid(reason) => reason,
            Unidentified::Unavailable(reason) => return Self::http(StatusCode::SERVICE_UNAVAILABLE, reason),
        };
        Self {
            challenge: challenge.or(Some(HeaderValue::from_static("Bearer"))),
            ..Self::http(StatusCode::UNAUTHORIZED, message)
        }
    }

    /// One that is about the request's content, which HTTP has delivered well.
    pub(super) fn invalid(message: impl Into<String>) -> Self {
        Self::rpc(wire::error::INVALID_PARAMS, message).with_status(StatusCode::OK)
    }

    pub(super) fn mismatch(header: &HeaderName) -> Self {
        Self::rpc(wire::error::HEADER_MISMATCH, format!("the header `{header}` is missing or does not match the body"))
    }
}
