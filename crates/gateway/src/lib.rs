//! The HTTP doors, and the policy version that all doors of a node currently enforce.

mod active;
mod calls;
mod discovery;
mod mcp;
mod persist;

use std::sync::Arc;

pub use active::{Active, Live, Published, Update};
use axum::body::Body;
pub use calls::Client;
use engine::Engine;
use http::{HeaderValue, Request, Response, StatusCode, header};
use hyper::body::Incoming;
pub use persist::{Persistence, Persistent};

/// The header, or gRPC metadata, with a conversation's id.
pub const CONVERSATION_HEADER: &str = "x-conversation-id";

pub struct Gateway {
    pub engine: Engine,
    pub active: Active,
    pub max_request_bytes: usize,
    pub max_json_depth: usize,
}

impl Gateway {
    /// Answers a request to `/mcp`.
    pub async fn mcp(self: Arc<Self>, request: Request<Incoming>, address: Arc<str>) -> Response<Body> {
        mcp::serve(self, request, address).await
    }

    /// The keys with which upstreams check `Pawlgate-Caller`.
    pub fn jwks(&self) -> Response<Body> {
        match self.active.live().and_then(|live| serde_json::to_string(&live.revision.keys.jwks().ok()?).ok()) {
            Some(keys) => json_response(StatusCode::OK, keys),
            None => json_response(StatusCode::SERVICE_UNAVAILABLE, r#"{"keys":[]}"#),
        }
    }
}

fn json_response(status: StatusCode, json: impl Into<Body>) -> Response<Body> {
    let mut response = Response::new(json.into());
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}
