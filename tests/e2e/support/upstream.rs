//! An MCP server that keeps all it receives, is strict about its era, and misbehaves on request:
//! the argument `act` says how.

use std::{collections::HashSet, convert::Infallible, sync::Arc};

use axum::{
    Router,
    body::Body,
    extract::{DefaultBodyLimit, State},
    http::{HeaderMap, StatusCode},
    response::{IntoResponse, Response},
    routing::post,
};
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{net::TcpListener, sync::watch};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Era {
    Modern,
    Legacy,
}

#[derive(Clone)]
pub(crate) struct Received {
    pub(crate) at: std::time::Instant,
    pub(crate) headers: HeaderMap,
    pub(crate) text: String,
    pub(crate) json: Value,
}

#[derive(Clone)]
pub(crate) struct Upstream {
    pub(crate) port: u16,
    era: Era,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    tools: Mutex<Vec<Value>>,
    calls: Mutex<Vec<Received>>,
    sessions: Mutex<HashSet<String>>,
    released: watch::Sender<bool>,
    told: Mutex<Value>,
    is_starting: Mutex<bool>,
}

impl Upstream {
    /// What `act: exact` answers with: spaces, a big number, an escape and an unknown member.
    pub(crate) const EXACT: &str =
        r#"{ "resultType": "complete", "content": [], "n": 123456789012345678901234567890.10, "x-new": "\u00e9" }"#;

    /// With tools that take any arguments.
    pub(crate) async fn start(tools: &[&str]) -> Self {
        Self::start_at(Era::Modern, testbed::free_port(), tools).await
    }

    pub(crate) async fn start_at(era: Era, port: u16, tools: &[&str]) -> Self {
        let upstream = Self { port, era, shared: Arc::default() };
        upstream.set_tools(tools.iter().map(|name| json!({"name": name, "inputSchema": {"type": "object"}})).collect());
        let router =
            Router::new().route("/mcp", post(serve)).layer(DefaultBodyLimit::disable()).with_state(upstream.clone());
        let listener = TcpListener::bind(("127.0.0.1", port)).await.unwrap();
        tokio::spawn(
            axum::serve(axum::serve::ListenerExt::tap_io(listener, |stream| stream.set_nodelay(true).unwrap()), router)
                .into_future(),
        );
        upstream
    }

    /// `rest`, after an upstream `shop` that is this.
    pub(crate) fn policy(&self, rest: &str) -> String {
        format!("upstreams:\n  shop:\n    mcp: http://127.0.0.1:{}/mcp\n{rest}", self.port)
    }

    /// Lists every tool as a trusted write and allows it, then goes on with `rest`.
    pub(crate) fn open_policy(&self, rest: &str) -> String {
        self.policy(&format!(
            "tools:\n  '*': {{upstream: shop, effect: write, returns: trusted, timeout: 60s}}\nrules:\n  - allow: {{}}\n{rest}"
        ))
    }

    pub(crate) fn set_tools(&self, tools: Vec<Value>) {
        *self.shared.tools.lock() = tools;
    }

    /// Has `agent` call `tool`, which answers with `result`: a whole one, or its text.
    pub(crate) async fn tell(
        &self,
        agent: &super::Agent,
        tool: &str,
        result: impl Into<Value>,
    ) -> super::agent::Answer {
        let result = result.into();
        *self.shared.told.lock() =
            if result.is_string() { json!({"content": [{"type": "text", "text": result}]}) } else { result };
        agent.call(tool, json!({"act": "tell", "query": "Asked@For.it", "n": format!("n{}", fastrand::u32(..))})).await
    }

    pub(crate) fn calls(&self) -> Vec<Received> {
        self.shared.calls.lock().clone()
    }

    pub(crate) fn arguments(&self) -> Vec<Value> {
        self.calls().iter().map(|call| call.json["params"]["arguments"].clone()).collect()
    }

    /// Its next request gets 503.
    pub(crate) fn stumble(&self) {
        *self.shared.is_starting.lock() = true;
    }

    pub(crate) fn forget_sessions(&self) {
        self.shared.sessions.lock().clear();
    }

    /// Lets the calls with `act: wait` or `act: progress` end.
    pub(crate) fn release(&self) {
        self.shared.released.send_replace(true);
    }

    async fn call(&self, id: &Value, arguments: &Value) -> Response {
        let mut released = self.shared.released.subscribe();
        let released = async move { drop(released.wait_for(|&released| released).await) };
        let result =
            |is_error| self.result(id, json!({"content": [{"type": "text", "text": "done"}], "isError": is_error}));
        match arguments["act"].as_str().unwrap_or_default() {
            "error" => self.respond(result(true)),
            "rpc_error" => self
                .respond(json!({"jsonrpc": "2.0", "id": id, "error": {"code": -32000, "message": "no"}}).to_string()),
            "internal" => self.respond(
                json!({"jsonrpc": "2.0", "id": id, "error": {"code": -32603, "message": "at db.internal"}}).to_string(),
            ),
            "task" => self.respond(
                json!({"jsonrpc": "2.0", "id": id, "result": {"resultType": "task", "taskId": "t1"}}).to_string(),
            ),
            "crash" => (StatusCode::INTERNAL_SERVER_ERROR, "stack trace at db.internal").into_response(),
            "reject" => (StatusCode::BAD_REQUEST, "no").into_response(),
            "exact" => self.respond(format!(r#"{{"jsonrpc":"2.0", "id":{id}, "result":{}}}"#, Self::EXACT)),
            "ask" => self.respond(json!({"jsonrpc": "2.0", "id": id, "result": {
                "resultType": "input_required", "requestState": "theirs", "inputRequests": {"who": {"method": "elicitation/create", "params": {"message": "Who?"}}},
            }}).to_string()),
            "tell" => self.respond(self.result(id, self.shared.told.lock().clone())),
            "say" => self.respond(self.result(id, arguments["result"].clone())),
            "huge" => {
                self.respond(self.result(id, json!({"content": [{"type": "text", "text": "x".repeat(1 << 20)}]})))
            }
            "wait" => {
                released.await;
                self.respond(result(false))
            }
            "chatter" => {
                let params = json!({"progressToken": 7, "progress": 1, "message": "x".repeat(1 << 18)});
                let event = format!("data: {}\n\n", json!({"jsonrpc": "2.0", "method": "notifications/progress", "params": params}));
                ([("content-type", "text/event-stream")], Body::from_stream(stream::repeat(Ok::<_, Infallible>(event)))).into_response()
            }
            "nag" => {
                let ask = |n| format!("data: {}\n\n", json!({"jsonrpc": "2.0", "id": n, "method": "roots/list"}));
                let events = stream::iter(0..100).map(ask).chain(stream::pending());
                ([("content-type", "text/event-stream")], Body::from_stream(events.map(Ok::<_, Infallible>))).into_response()
            }
            "progress" => {
                let progress = r#"{"jsonrpc":"2.0","method":"notifications/progress","params":{"progressToken":7,"progress":0.50}}"#;
                let (first, last) = (format!("data: {progress}\n\n"), format!("data: {}\n\n", result(false)));
                let events = stream::iter([first]).chain(stream::once(async { (released.await, last).1 }));
                ([("content-type", "text/event-stream")], Body::from_stream(events.map(Ok::<_, Infallible>)))
                    .into_response()
            }
            _ => self.respond(result(false)),
        }
    }

    fn result(&self, id: &Value, mut result: Value) -> String {
        if self.era == Era::Modern {
            result["resultType"] = "complete".into();
        }
        json!({"jsonrpc": "2.0", "id": id, "result": result}).to_string()
    }

    /// A legacy server answers with events, as the official ones do.
    fn respond(&self, message: String) -> Response {
        match self.era {
            Era::Modern => ([("content-type", "application/json")], message).into_response(),
            Era::Legacy => (
                [("content-type", "text/event-stream")],
                format!("id: 0\r\ndata:\r\n\r\nevent: message\r\ndata: {message}\r\n\r\n"),
            )
                .into_response(),
        }
    }
}

async fn serve(State(upstream): State<Upstream>, headers: HeaderMap, text: String) -> Response {
    let json: Value = serde_json::from_str(&text).unwrap();
    let (id, method, params) = (&json["id"], json["method"].as_str().unwrap_or_default(), &json["params"]);
    let header = |name: &str| headers.get(name).map(|value| value.to_str().unwrap());
    let version = params["_meta"]["io.modelcontextprotocol/protocolVersion"].as_str();
    match upstream.era {
        _ if std::mem::take(&mut *upstream.shared.is_starting.lock()) => {
            return StatusCode::SERVICE_UNAVAILABLE.into_response();
        }
        Era::Modern
            if version != Some("2026-07-28")
                || header("mcp-protocol-version") != version
                || header("mcp-method") != Some(method) =>
        {
            return (StatusCode::BAD_REQUEST, "not modern").into_response();
        }
        Era::Legacy if method == "initialize" => {
            let session = fastrand::u64(..).to_string();
            upstream.shared.sessions.lock().insert(session.clone());
            return (
                [("mcp-session-id", session)],
                upstream.respond(upstream.result(id, json!({"protocolVersion": "2025-06-18"}))),
            )
                .into_response();
        }
        Era::Legacy if version.is_some() || header("mcp-protocol-version") != Some("2025-06-18") => {
            return (StatusCode::BAD_REQUEST, "not legacy").into_response();
        }
        Era::Legacy if !upstream.shared.sessions.lock().contains(header("mcp-session-id").unwrap()) => {
            return StatusCode::NOT_FOUND.into_response();
        }
        _ => {}
    }
    match method {
        "server/discover" => upstream.respond(upstream.result(id, json!({"supportedVersions": ["2026-07-28"]}))),
        "tools/list" => {
            // Two to a page.
            let (tools, from) = (
                upstream.shared.tools.lock().clone(),
                params["cursor"].as_str().map_or(0, |cursor| cursor.parse().unwrap()),
            );
            let next = (from + 2 < tools.len()).then(|| (from + 2).to_string());
            upstream.respond(
                upstream.result(id, json!({"tools": tools[from..tools.len().min(from + 2)], "nextCursor": next})),
            )
        }
        "tools/call" => {
            upstream.shared.calls.lock().push(Received {
                at: std::time::Instant::now(),
                headers: headers.clone(),
                text,
                json: json.clone(),
            });
            match params["arguments"]["act"].as_str() {
                Some("ask") if params["requestState"] == "theirs" => upstream.call(id, &json!({})).await,
                Some("echo") => {
                    let text = format!(
                        "cannot serve {} with {headers:?}",
                        params["arguments"].to_string().replace(['"', ':'], " ")
                    );
                    upstream.respond(
                        upstream.result(id, json!({"content": [{"type": "text", "text": text}], "isError": true})),
                    )
                }
                _ => upstream.call(id, &params["arguments"]).await,
            }
        }
        _ => StatusCode::ACCEPTED.into_response(),
    }
}
