//! What the model route and agent routes answer in place of an upstream, in the shapes that providers' SDKs know.

use axum::body::Body;
use engine::{Code, Refusal, Unidentified};
use http::{HeaderName, HeaderValue, Response, StatusCode, header};
use policy::Provider;
use serde_json::{Value, json};

use crate::json_response;

/// Some SDKs wait for as long as they are told to.
const LONGEST_WAIT_MS: u64 = 61_000;

pub(crate) struct Fault {
    pub(crate) status: StatusCode,
    pub(crate) message: String,
    refusal: Option<Box<Refusal>>,
}

impl Fault {
    pub(crate) fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), refusal: None }
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub(crate) fn json(&self, provider: Provider) -> Value {
        let (code, detail) = self.refusal.as_ref().map(|refusal| (refusal.code, detail(refusal))).unzip();
        let kind = match self.status.as_u16() {
            401 => "authentication_error",
            403 => "permission_error",
            404 => "not_found_error",
            413 => "request_too_large",
            429 => "rate_limit_error",
            500.. => "api_error",
            _ => "invalid_request_error",
        };
        let (own_kind, code) = match code {
            // Codex reports that as a matter of quota.
            Some(Code::BudgetExceeded) => ("insufficient_quota", Some("insufficient_quota")),
            Some(_) if self.status == StatusCode::NOT_FOUND => (kind, Some("model_not_found")),
            code => (kind, code.map(Code::name)),
        };
        match provider {
            Provider::OpenAi => {
                json!({"error": {"message": self.message, "type": own_kind, "param": null, "code": code, "pawlgate/refusal": detail}})
            }
            Provider::Anthropic => {
                json!({"type": "error", "error": {"type": kind, "message": self.message, "pawlgate/refusal": detail}})
            }
        }
    }

    pub(crate) fn into_response(self, provider: Provider) -> Response<Body> {
        let mut response = json_response(self.status, self.json(provider).to_string());
        let wait_ms = self.refusal.as_ref().and_then(|refusal| refusal.retry_after_ms);
        let may_retry = self.refusal.map_or(self.status.is_server_error(), |refusal| refusal.retryable)
            && wait_ms.is_none_or(|ms| ms <= LONGEST_WAIT_MS);
        let headers = response.headers_mut();
        headers.insert("x-should-retry", HeaderValue::from_static(if may_retry { "true" } else { "false" }));
        headers.extend(wait_ms.into_iter().flat_map(|ms| {
            [(header::RETRY_AFTER, ms.div_ceil(1000).into()), (HeaderName::from_static("retry-after-ms"), ms.into())]
        }));
        headers.extend(
            (self.status == StatusCode::UNAUTHORIZED)
                .then(|| (header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))),
        );
        response
    }
}

/// A refusal for programs to read.
pub(crate) fn detail(Refusal { code, rule, retryable, retry_after_ms, approval_id, .. }: &Refusal) -> Value {
    json!({"code": code.name(), "rule": rule, "retryable": retryable, "retry_after_ms": retry_after_ms, "approval_id": approval_id})
}

impl From<Refusal> for Fault {
    fn from(refusal: Refusal) -> Self {
        let status = match refusal.code {
            Code::NotAllowed if refusal.rule == "models" => StatusCode::NOT_FOUND,
            Code::NotAllowed
            | Code::BlockedContent
            | Code::ConversationStopped
            | Code::Halted
            | Code::ApprovalPending
            | Code::ApprovalDenied => StatusCode::FORBIDDEN,
            Code::InvalidArguments | Code::IdempotencyConflict => StatusCode::BAD_REQUEST,
            Code::RateLimited
            | Code::QuotaExceeded
            | Code::BudgetExceeded
            | Code::LoopDetected
            | Code::QueueTimeout => StatusCode::TOO_MANY_REQUESTS,
            Code::UpstreamFailed | Code::OutcomeUnknown => StatusCode::BAD_GATEWAY,
            Code::BreakerOpen | Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        };
        Self { status, message: refusal.message.clone(), refusal: Some(refusal.into()) }
    }
}

impl From<Unidentified> for Fault {
    fn from(why: Unidentified) -> Self {
        match why {
            Unidentified::NoToken => Self::new(
                StatusCode::UNAUTHORIZED,
                "send an agent token as the bearer token or the API key; `pawlgate token` makes one",
            ),
            Unidentified::Invalid(why) => Self::new(StatusCode::UNAUTHORIZED, why),
            Unidentified::Unavailable(why) => Self::new(StatusCode::SERVICE_UNAVAILABLE, why),
        }
    }
}
