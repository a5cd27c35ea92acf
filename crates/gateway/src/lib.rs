//! The HTTP doors, and the policy version that all doors of a node currently enforce.

mod active;
mod calls;
mod discovery;
mod exchange;
mod exposure;
mod fault;
mod hook;
mod intake;
mod mcp;
mod model;
mod persist;
mod pipe;
mod route;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

pub use active::{Active, Live, Published, Update};
use axum::body::Body;
pub use calls::Client;
use engine::Engine;
pub use exposure::Exposure;
use http::{HeaderValue, Request, Response, StatusCode, header};
use hyper::body::Incoming;
pub use intake::messages;
pub use mcp::parse_request;
pub use persist::{Persistence, Persistent};

/// The header, or gRPC metadata, with a conversation's id.
pub const CONVERSATION_HEADER: &str = "x-conversation-id";

pub struct Gateway {
    pub engine: Engine,
    pub active: Active,
    pub exposure: Exposure,
    pub max_request_bytes: usize,
    max_model_request_bytes: usize,
    pub max_json_depth: usize,
    levels: mcp::Levels,
    is_closing: AtomicBool,
}

impl Gateway {
    pub fn new(
        engine: Engine,
        active: Active,
        exposure: Exposure,
        (max_request_bytes, max_model_request_bytes): (usize, usize),
        max_json_depth: usize,
    ) -> Self {
        Self {
            engine,
            active,
            exposure,
            max_request_bytes,
            max_model_request_bytes,
            max_json_depth,
            levels: Default::default(),
            is_closing: AtomicBool::new(false),
        }
    }

    /// Answers a request to `/mcp`.
    pub async fn mcp(self: Arc<Self>, request: Request<Incoming>, address: Arc<str>) -> Response<Body> {
        mcp::serve(self, request, address).await
    }

    /// Its work in the background. Never returns.
    pub async fn run(&self) {
        let sweep = async {
            loop {
                tokio::time::sleep(Duration::from_millis(500)).await;
                self.active.sweep(false);
            }
        };
        tokio::join!(self.active.discover(), sweep, mcp::spread_news(self), self.levels.follow(self.engine.ledger()));
    }

    /// Ends the streams that only wait for news, which would never end by themselves.
    pub fn close_streams(&self) {
        self.is_closing.store(true, Ordering::Relaxed);
    }

    /// Returns once [`Self::close_streams`] has been called.
    pub async fn closing(&self) {
        while !self.is_closing.load(Ordering::Relaxed) {
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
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
