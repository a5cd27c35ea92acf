//! MCP's names and encodings, for both sides of the gateway.

use std::borrow::Cow;

use base64::{Engine, engine::general_purpose::STANDARD};
use http::{HeaderMap, HeaderName, HeaderValue};
use policy::Definition;
use serde_json::Value;

/// The stateless revision.
pub const MODERN: &str = "2026-07-28";
/// The revisions that begin with `initialize`, newest first.
pub const LEGACY: [&str; 3] = ["2025-11-25", "2025-06-18", "2025-03-26"];

pub const META_PREFIX: &str = "io.modelcontextprotocol/";
pub const META_VERSION: &str = "io.modelcontextprotocol/protocolVersion";
pub const META_CAPABILITIES: &str = "io.modelcontextprotocol/clientCapabilities";

pub const META_LOG_LEVEL: &str = "io.modelcontextprotocol/logLevel";
pub const META_SUBSCRIPTION: &str = "io.modelcontextprotocol/subscriptionId";

pub const VERSION: HeaderName = HeaderName::from_static("mcp-protocol-version");
pub const METHOD: HeaderName = HeaderName::from_static("mcp-method");
pub const NAME: HeaderName = HeaderName::from_static("mcp-name");
pub const SESSION: HeaderName = HeaderName::from_static("mcp-session-id");
pub const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");
pub const TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");
pub const PARAM_PREFIX: &str = "mcp-param-";

/// Pawlgate as an MCP `Implementation`.
pub const IMPLEMENTATION: &str = concat!(r#"{"name":"pawlgate","version":""#, env!("CARGO_PKG_VERSION"), r#""}"#);

pub mod error {
    pub const PARSE: i64 = -32700;
    pub const INVALID_REQUEST: i64 = -32600;
    pub const UNKNOWN_METHOD: i64 = -32601;
    pub const INVALID_PARAMS: i64 = -32602;
    pub const INTERNAL: i64 = -32603;
    pub const HEADER_MISMATCH: i64 = -32020;
    pub const UNSUPPORTED_VERSION: i64 = -32022;
}

/// `id` and `params` are JSON text.
pub fn request(id: &str, method: &str, params: &str) -> String {
    format!(r#"{{"jsonrpc":"2.0","id":{id},"method":"{method}","params":{params}}}"#)
}

pub fn notification(method: &str, params: &str) -> String {
    format!(r#"{{"jsonrpc":"2.0","method":"{method}","params":{params}}}"#)
}

/// In JSON a line break can only be space between tokens.
pub fn on_one_line(json: &[u8]) -> impl Iterator<Item = u8> {
    json.iter().map(|&byte| if matches!(byte, b'\n' | b'\r') { b' ' } else { byte })
}

/// The member of `params` that `Mcp-Name` mirrors.
pub fn named_by(method: &str) -> Option<&'static str> {
    match method {
        "tools/call" | "prompts/get" => Some("name"),
        "resources/read" => Some("uri"),
        _ => None,
    }
}

/// Each header that mirrors an argument, with what it must say, if anything.
pub fn mirrored(
    definition: &Definition,
    arguments: &Value,
    is_wanted: impl Fn(&str) -> bool,
) -> impl Iterator<Item = (HeaderName, Option<String>)> {
    definition.mirrored.iter().filter(move |(pointer, _)| pointer.split('/').nth(1).is_some_and(&is_wanted)).filter_map(
        |(pointer, ending)| {
            let value = match arguments.pointer(pointer) {
                Some(Value::String(text)) => Some(text.clone()),
                Some(value @ (Value::Number(_) | Value::Bool(_))) => Some(value.to_string()),
                _ => None,
            };
            Some((format!("{PARAM_PREFIX}{ending}").try_into().ok()?, value))
        },
    )
}

pub(crate) fn set_call_headers(headers: &mut HeaderMap, target: &engine::Target) {
    headers.extend(target.idempotency_key.and_then(|key| Some((IDEMPOTENCY_KEY, key.try_into().ok()?))));
    headers.extend(target.parent.and_then(|parent| Some((TRACEPARENT, parent.to_string().try_into().ok()?))));
}

/// `member` is `result` or `error`; `id` and `json` are JSON text.
pub fn response(id: &str, member: &str, json: &str) -> String {
    [r#"{"jsonrpc":"2.0","id":"#, id, ",\"", member, "\":", json, "}"].concat()
}

/// The `_meta` of a modern request of Pawlgate's own.
pub(super) fn own_meta() -> String {
    format!(r#"{{"{META_VERSION}":"{MODERN}","{META_CAPABILITIES}":{{}},"{META_PREFIX}clientInfo":{IMPLEMENTATION}}}"#)
}

pub(super) fn set_modern_headers(headers: &mut HeaderMap, method: &'static str) {
    headers.insert(VERSION, HeaderValue::from_static(MODERN));
    headers.insert(METHOD, HeaderValue::from_static(method));
}

/// Text that a header cannot carry as it is travels in Base64.
pub fn encode_header(text: &str) -> Option<HeaderValue> {
    let is_safe =
        text.bytes().all(|byte| matches!(byte, b' '..=b'~')) && text.trim() == text && !text.starts_with("=?base64?");
    if is_safe { text.try_into().ok() } else { format!("=?base64?{}?=", STANDARD.encode(text)).try_into().ok() }
}

pub fn decode_header(value: &HeaderValue) -> Option<Cow<'_, str>> {
    let text = value.to_str().ok()?;
    match text.strip_prefix("=?base64?").and_then(|rest| rest.strip_suffix("?=")) {
        Some(encoded) => String::from_utf8(STANDARD.decode(encoded).ok()?).ok().map(Cow::Owned),
        None => Some(text.into()),
    }
}
