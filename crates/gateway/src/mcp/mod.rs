//! `/mcp`, for clients of both eras. It keeps no sessions, so any node can serve any request.

mod attend;
mod call;
mod error;
mod listen;
mod lists;
mod news;
mod outlet;
mod request;
mod rounds;
mod session;

use std::sync::Arc;

use axum::body::Body;
use bytes::Bytes;
use error::Error;
use futures_util::future::join_all;
use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode, header, request::Parts};
use hyper::body::Incoming;
use identity::Caller;
use ledger::{Address, Digest, Mailbox};
pub(crate) use news::spread_news;
use outlet::Outlet;
use policy::Kind;
use serde_json::{json, value::RawValue};
pub(crate) use session::Levels;
use upstream::mcp::{List, wire};

use crate::{Gateway, Live, Persistence, Persistent, json_response};

const MAX_BATCH: usize = 100;
/// How a modern result that a cache could keep begins. It depends on the caller, and a policy can change at any time.
const PRIVATE: &str = r#""resultType":"complete","ttlMs":0,"cacheScope":"private""#;

/// One authenticated request.
struct Context {
    gateway: Arc<Gateway>,
    live: Arc<Live>,
    caller: Arc<Caller>,
    address: Arc<str>,
    method: Method,
    headers: HeaderMap,
    body: Bytes,
    outlet: Outlet,
}

/// An HTTP status, and a JSON-RPC message unless it is empty.
type Answer = (StatusCode, Bytes);

const NOTHING: Answer = (StatusCode::ACCEPTED, Bytes::new());

pub(crate) async fn serve(gateway: Arc<Gateway>, request: Request<Incoming>, address: Arc<str>) -> Response<Body> {
    let (head, body) = request.into_parts();
    let origin = match gateway.exposure.check(&head) {
        Ok(origin) => origin,
        Err(why) => return Error::http(StatusCode::FORBIDDEN, why).into_response(),
    };
    let asked_headers = origin.as_ref().and_then(|_| head.headers.get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned());
    let mut response = if origin.is_some() && head.method == Method::OPTIONS {
        into_response((StatusCode::NO_CONTENT, Bytes::new()))
    } else {
        match accept(gateway, head, body, address).await {
            Ok(context) => {
                let (outlet, session) = (context.outlet.clone(), session::begin(&context.body));
                let work = Persistent::new(|persistence| async move {
                    context.outlet.finish(&context, context.answer(&persistence).await)
                });
                let mut response = outlet.respond(work).await;
                response.headers_mut().extend(session.map(|session| (wire::SESSION, session)));
                response
            }
            Err(error) => error.into_response(),
        }
    };
    if let Some(origin) = origin {
        response.headers_mut().extend(
            asked_headers.map(|names| (header::ACCESS_CONTROL_ALLOW_HEADERS, names)).into_iter().chain([
                (header::ACCESS_CONTROL_ALLOW_ORIGIN, origin),
                (header::ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET, POST, DELETE")),
                (header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("mcp-session-id, www-authenticate")),
                (header::VARY, HeaderValue::from_static("origin")),
            ]),
        );
    }
    response
}

/// What `/mcp` makes of a legacy client's message, if that is a request.
pub fn parse_request(body: &[u8], max_depth: usize) -> Option<upstream::mcp::Request<'_>> {
    request::parse(body, &HeaderMap::new(), max_depth).ok().flatten().map(|parsed| parsed.request)
}

/// Checks who is asking before it reads what they ask.
async fn accept(gateway: Arc<Gateway>, head: Parts, body: Incoming, address: Arc<str>) -> Result<Context, Error> {
    let plain = |fault: crate::fault::Fault| Error::http(fault.status, fault.message);
    let live = gateway.live().map_err(plain)?;
    let token = head.headers.get(header::AUTHORIZATION).map(|value| api::bearer_token(value.as_bytes()));
    let caller = gateway.engine.identify(&live.revision, token, engine::Door::Mcp, &address).await;
    let caller = caller.map_err(|why| Error::unidentified(why, gateway.exposure.challenge(&head, token.is_some())))?;
    let outlet = Outlet::new(&head.headers);
    let is_legacy = || head.headers.get(wire::VERSION).is_none_or(|version| version != wire::MODERN);
    match head.method {
        Method::POST => {}
        Method::GET if is_legacy() && outlet.takes_stream() => {}
        Method::DELETE if is_legacy() && head.headers.contains_key(wire::SESSION) => {}
        _ => {
            return Err(Error::http(
                StatusCode::METHOD_NOT_ALLOWED,
                "this endpoint takes POST, and a legacy client's GET of a stream and DELETE of a session",
            ));
        }
    }
    let body = crate::intake::body(body, gateway.max_request_bytes).await.map_err(plain)?;
    Ok(Context { gateway, live, caller, address, method: head.method, headers: head.headers, body, outlet })
}

impl Context {
    async fn answer(&self, persistence: &Persistence) -> Answer {
        match self.method {
            Method::GET => Box::pin(listen::legacy(self)).await.unwrap_or_else(Error::into_answer),
            Method::DELETE => (session::end(self), (StatusCode::OK, Bytes::new())).1,
            _ if self.body.trim_ascii_start().starts_with(b"[") => {
                Box::pin(self.answer_batch(persistence)).await.unwrap_or_else(Error::into_answer)
            }
            _ => self.answer_one(&self.body, persistence).await,
        }
    }

    /// Each message is policed as if it had come alone.
    async fn answer_batch(&self, persistence: &Persistence) -> Result<Answer, Error> {
        let [.., with_batches] = wire::LEGACY;
        if self.headers.get(wire::VERSION).is_some_and(|version| version != with_batches) {
            return Err(Error::rpc(
                wire::error::INVALID_REQUEST,
                format!("only MCP {with_batches} has batches; send one request at a time"),
            ));
        }
        let messages = serde_json::from_slice::<Vec<&RawValue>>(&self.body)
            .map_err(|error| Error::rpc(wire::error::PARSE, format!("the batch cannot be used: {error}")))?;
        if !(1..=MAX_BATCH).contains(&messages.len()) {
            return Err(Error::rpc(wire::error::INVALID_REQUEST, format!("a batch has 1 to {MAX_BATCH} messages")));
        }
        let answers =
            join_all(messages.iter().map(|message| self.answer_one(message.get().as_bytes(), persistence))).await;
        let answers =
            Vec::from_iter(answers.iter().map(|(_, message)| message.as_ref()).filter(|message| !message.is_empty()));
        Ok(if answers.is_empty() {
            NOTHING
        } else {
            (StatusCode::OK, [b"[".as_slice(), &answers.join(&b','), b"]"].concat().into())
        })
    }

    async fn answer_one(&self, body: &[u8], persistence: &Persistence) -> Answer {
        let request::Parsed { id, method, mut request } =
            match request::parse(body, &self.headers, self.gateway.max_json_depth) {
                Ok(Some(parsed)) => parsed,
                Ok(None) => {
                    return (
                        Box::pin(attend::take_message(self, body))
                            .await
                            .map_or(StatusCode::SERVICE_UNAVAILABLE, |()| StatusCode::ACCEPTED),
                        Bytes::new(),
                    );
                }
                Err(error) => return error.into_answer(),
            };
        session::recall(self, &mut request);
        let has = |kind| self.live.revision.policy.tools().iter().any(|tool| tool.kind == kind);
        let list = |list| Box::pin(lists::list(self, &request, list));
        let result = match (method.as_ref(), request.is_modern) {
            ("tools/call" | "prompts/get" | "resources/read" | "completion/complete", _)
            | ("resources/subscribe" | "resources/unsubscribe", false) => {
                return call::answer(self, id, &method, request, persistence)
                    .await
                    .unwrap_or_else(|error| error.to(id).into_answer());
            }
            ("subscriptions/listen", true) => {
                return Box::pin(listen::modern(self, id, &request))
                    .await
                    .unwrap_or_else(|error| error.to(id).into_answer());
            }
            ("tools/list", _) => list(List::TOOLS).await,
            ("prompts/list", _) if has(Kind::Prompt) => list(List::PROMPTS).await,
            ("resources/list", _) if has(Kind::Resource) => list(List::RESOURCES).await,
            ("resources/templates/list", _) if has(Kind::Resource) => list(List::TEMPLATES).await,
            ("server/discover", true) => {
                let (versions, meta) = (
                    json!([[wire::MODERN].as_slice(), &wire::LEGACY].concat()),
                    format!(r#"{{"{}serverInfo":{}}}"#, wire::META_PREFIX, wire::IMPLEMENTATION),
                );
                Ok(format!(
                    r#"{{{PRIVATE},"supportedVersions":{versions},"capabilities":{},"_meta":{meta}}}"#,
                    capabilities(has)
                ))
            }
            ("initialize", false) => {
                let ([newest, ..], asked) = (wire::LEGACY, request.params.string("protocolVersion"));
                let version =
                    wire::LEGACY.into_iter().find(|&version| asked.as_deref() == Some(version)).unwrap_or(newest);
                Ok(format!(
                    r#"{{"protocolVersion":"{version}","capabilities":{},"serverInfo":{}}}"#,
                    capabilities(has),
                    wire::IMPLEMENTATION
                ))
            }
            ("logging/setLevel", false) => {
                session::set_level(self, &request.params.string("level").unwrap_or_default()).map(|()| "{}".into())
            }
            ("ping", false) => Ok("{}".into()),
            (method, is_modern) => {
                Err(Error::rpc(wire::error::UNKNOWN_METHOD, format!("there is no method `{method:.100}`"))
                    .with_status(if is_modern { StatusCode::NOT_FOUND } else { StatusCode::OK }))
            }
        };
        result.map_or_else(
            |error| error.to(id).into_answer(),
            |result| (StatusCode::OK, wire::response(id, "result", &result).into()),
        )
    }

    /// A topic of this user's alone.
    fn topic(&self, parts: &[&str]) -> Digest {
        news::topic(&self.live, &[[self.caller.tenant.as_str(), &self.caller.user].as_slice(), parts].concat())
    }

    fn mailbox(&self, topic: Option<Digest>) -> Mailbox {
        self.gateway.engine.ledger().mailbox(topic)
    }

    fn post(&self, address: Address, text: &[u8]) {
        self.gateway.engine.ledger().send(address, &news::wrap(&self.live, text));
    }

    /// The tenant, the user and the agent.
    fn who(&self) -> [String; 3] {
        [&self.caller.tenant, &self.caller.user, &self.caller.agent].map(String::clone)
    }
}

fn capabilities(has: impl Fn(Kind) -> bool) -> String {
    let (prompts, resources) = (has(Kind::Prompt), has(Kind::Resource));
    let offered = [
        (true, r#""tools":{"listChanged":true},"logging":{}"#),
        (prompts, r#""prompts":{"listChanged":true}"#),
        (resources, r#""resources":{"subscribe":true,"listChanged":true}"#),
        (prompts || resources, r#""completions":{}"#),
    ];
    format!(
        "{{{}}}",
        Vec::from_iter(offered.into_iter().filter_map(|(is_offered, json)| is_offered.then_some(json))).join(",")
    )
}

fn into_response((status, message): Answer) -> Response<Body> {
    let is_empty = message.is_empty();
    let mut response = json_response(status, message);
    if is_empty {
        response.headers_mut().clear();
    }
    response
}
