//! `/mcp`, for clients of both eras. It keeps no sessions, so any node can serve any request.

mod attend;
mod error;
mod request;
mod stream;
mod tools;

use std::sync::Arc;

use axum::body::Body;
use bytes::Bytes;
use error::Error;
use http::{HeaderMap, Method, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::{Body as _, Incoming};
use identity::Caller;
use serde_json::json;
use stream::Notifications;
use upstream::mcp::wire;

use crate::{Gateway, Live, Persistence, Persistent, json_response};

/// One authenticated request.
struct Context {
    gateway: Arc<Gateway>,
    live: Arc<Live>,
    caller: Arc<Caller>,
    address: Arc<str>,
    headers: HeaderMap,
    body: Bytes,
}

/// An HTTP status, and a JSON-RPC message unless it is empty.
type Answer = (StatusCode, Bytes);

pub(crate) async fn serve(gateway: Arc<Gateway>, request: Request<Incoming>, address: Arc<str>) -> Response<Body> {
    match accept(gateway, request, address).await {
        Ok(context) => {
            let notifications = Notifications::new(&context.headers);
            let (sink, session) = (notifications.clone(), attend::session(&context.body));
            let work = Persistent::new(|persistence| async move { answer(&context, &sink, &persistence).await });
            let mut response = stream::respond(notifications, work).await;
            response.headers_mut().extend(session.map(|session| (wire::SESSION, session)));
            response
        }
        Err(error) => error.into_response(),
    }
}

/// Checks who is asking before it reads what they ask.
async fn accept(gateway: Arc<Gateway>, request: Request<Incoming>, address: Arc<str>) -> Result<Context, Error> {
    let (head, body) = request.into_parts();
    // A web page could otherwise reach a loopback port through a name of its own.
    let is_local = |origin: &str| url::Url::parse(origin).is_ok_and(|origin| identity::is_loopback(&origin));
    if head.headers.get(header::ORIGIN).is_some_and(|origin| !origin.to_str().is_ok_and(is_local)) {
        return Err(Error::http(StatusCode::FORBIDDEN, "requests from web pages on other hosts are not served"));
    }
    let live = gateway
        .active
        .live()
        .ok_or_else(|| Error::http(StatusCode::SERVICE_UNAVAILABLE, "this enforcer has no policy yet"))?;
    let token = head.headers.get(header::AUTHORIZATION).map(|value| api::bearer_token(value.as_bytes()));
    let caller = gateway.engine.identify(&live.revision, token, engine::Door::Mcp, &address).await?;
    if head.method != Method::POST {
        return Err(Error::http(StatusCode::METHOD_NOT_ALLOWED, "this endpoint keeps no sessions and takes only POST"));
    }
    let max = gateway.max_request_bytes;
    let too_large = || Error::http(StatusCode::PAYLOAD_TOO_LARGE, format!("a request may have at most {max} bytes"));
    if body.size_hint().lower() > max as u64 {
        return Err(too_large());
    }
    match Limited::new(body, max).collect().await {
        Ok(body) => Ok(Context { gateway, live, caller, address, headers: head.headers, body: body.to_bytes() }),
        Err(error) if error.is::<LengthLimitError>() => Err(too_large()),
        Err(_) => Err(Error::http(StatusCode::BAD_REQUEST, "the request ended early")),
    }
}

async fn answer(context: &Context, notifications: &Notifications, persistence: &Persistence) -> Answer {
    let parsed = match request::parse(&context.body, &context.headers, context.gateway.max_json_depth) {
        Ok(Some(parsed)) => parsed,
        Ok(None) => {
            let taken = Box::pin(attend::take_response(context)).await;
            return (taken.map_or(StatusCode::SERVICE_UNAVAILABLE, |()| StatusCode::ACCEPTED), Bytes::new());
        }
        Err(error) => return error.into_answer(),
    };
    let (id, request) = (parsed.id, &parsed.request);
    let result = match (parsed.method.as_ref(), request.is_modern) {
        ("tools/call", _) => return tools::call(context, id, request, notifications, persistence).await,
        ("tools/list", _) => Box::pin(tools::list(context, request)).await,
        ("server/discover", true) => {
            let versions = json!([[wire::MODERN].as_slice(), &wire::LEGACY].concat());
            let meta = format!(r#"{{"{}serverInfo":{}}}"#, wire::META_PREFIX, wire::IMPLEMENTATION);
            format!(r#"{{{PRIVATE},"supportedVersions":{versions},"capabilities":{CAPABILITIES},"_meta":{meta}}}"#)
        }
        ("initialize", false) => {
            let [newest, ..] = wire::LEGACY;
            let asked = request.params.string("protocolVersion");
            let version = wire::LEGACY.into_iter().find(|&version| asked.as_deref() == Some(version)).unwrap_or(newest);
            format!(
                r#"{{"protocolVersion":"{version}","capabilities":{CAPABILITIES},"serverInfo":{}}}"#,
                wire::IMPLEMENTATION
            )
        }
        ("ping", false) => "{}".into(),
        (method, is_modern) => {
            let status = if is_modern { StatusCode::NOT_FOUND } else { StatusCode::OK };
            return Error::rpc(wire::error::UNKNOWN_METHOD, format!("there is no method `{method:.100}`"))
                .to(id)
                .with_status(status)
                .into_answer();
        }
    };
    (StatusCode::OK, wire::response(id, "result", &result).into())
}

const CAPABILITIES: &str = r#"{"tools":{}}"#;
/// How a modern result that a cache could keep begins. It depends on the caller, and a policy can change at any time.
const PRIVATE: &str = r#""resultType":"complete","ttlMs":0,"cacheScope":"private""#;

fn into_response((status, message): Answer) -> Response<Body> {
    let is_empty = message.is_empty();
    let mut response = json_response(status, message);
    if is_empty {
        response.headers_mut().clear();
    }
    response
}
