//! Reads a JSON-RPC request in place. The body decides; the headers of a modern one must agree with it.

use std::borrow::Cow;

use content::json::{self, Object};
use http::HeaderMap;
use serde_json::json;
use upstream::mcp::{
    Request,
    wire::{self, error::*},
};

use super::error::Error;

pub(super) struct Parsed<'a> {
    /// JSON text.
    pub(super) id: &'a str,
    pub(super) method: Cow<'a, str>,
    pub(super) request: Request<'a>,
}

/// `None` for a notification or a response, which get no answer.
pub(super) fn parse<'a>(body: &'a [u8], headers: &HeaderMap, max_depth: usize) -> Result<Option<Parsed<'a>>, Error> {
    let text = content::utf8(body).map_err(|_| Error::rpc(PARSE, "the request is not UTF-8"))?;
    let envelope = level(Object::parse(text), "the request", &["params"], max_depth)?;
    if envelope.string("jsonrpc").as_deref() != Some("2.0") {
        return Err(Error::rpc(INVALID_REQUEST, r#"`jsonrpc` must be "2.0""#));
    }
    let (id, method) = match (envelope.borrow("id"), envelope.string("method")) {
        (Some(id), Some(method)) if id.starts_with(|first: char| matches!(first, '"' | '-' | '0'..='9')) => {
            (id, method)
        }
        (None, Some(method)) if method.starts_with("notifications/") => return Ok(None),
        (Some(_), None) if envelope.get("result").or(envelope.get("error")).is_some() => {
            return Ok(None);
        }
        _ => {
            return Err(Error::rpc(
                INVALID_REQUEST,
                "a request needs a `method`, and a string or a number as its `id`",
            ));
        }
    };
    let inner = |json: Option<&'a str>, name, nested| {
        level(Object::split(json.filter(|&json| json != "null").unwrap_or("{}")), name, nested, max_depth)
    };
    // The arguments are left to the engine, which records what it refuses.
    let params = inner(envelope.borrow("params"), "`params`", &["arguments", "_meta"]).map_err(|error| error.to(id))?;
    let meta = inner(params.borrow("_meta"), "`_meta`", &[]).map_err(|error| error.to(id))?;
    let is_modern = era(&method, &params, &meta, headers).map_err(|error| error.to(id))?;
    Ok(Some(Parsed { id, method, request: Request { envelope, params, meta, is_modern, ..Request::default() } }))
}

/// Checks one level, and all below it but the members in `checked_later`.
fn level<'a>(
    parsed: serde_json::Result<Object<'a>>,
    name: &str,
    checked_later: &[&str],
    max_depth: usize,
) -> Result<Object<'a>, Error> {
    let malformed = |error: serde_json::Error| {
        Error::rpc(
            if error.is_data() { INVALID_REQUEST } else { PARSE },
            format!("{name} cannot be used: {:.200}", error.to_string()),
        )
    };
    let object = parsed.map_err(malformed)?;
    // To a decoder that ignores case, `Arguments` would stand in for the arguments that were checked.
    let mimics = |key: &str| matches!(json::fold_case(key), Cow::Owned(folded) if checked_later.contains(&folded.as_str()) || name == "`params`" && matches!(folded.as_str(), "uri" | "name" | "ref" | "task"));
    if let Some(twin) = object.case_twin().or_else(|| object.iter().map(|(key, _)| key).find(|key| mimics(key))) {
        return Err(Error::rpc(
            INVALID_REQUEST,
            format!("in {name}, the key `{twin:.100}` differs from another only in case"),
        ));
    }
    for (_, value) in object
        .iter()
        .filter(|(key, value)| value.len() > 2 && value.starts_with(['{', '[']) && !checked_later.contains(key))
    {
        json::parse(value, max_depth).map_err(malformed)?;
    }
    Ok(object)
}

/// Whether the request is a modern one.
fn era(method: &str, params: &Object, meta: &Object, headers: &HeaderMap) -> Result<bool, Error> {
    let header = |name: http::HeaderName| headers.get(name).and_then(wire::decode_header);
    let unsupported = |requested: &str| {
        let supported = [[wire::MODERN].as_slice(), &wire::LEGACY].concat();
        Error::rpc(UNSUPPORTED_VERSION, "this protocol version is not supported")
            .with_data(json!({"supported": supported, "requested": requested}))
    };
    let missing = |key| Error::rpc(INVALID_PARAMS, format!("`params._meta` needs `{key}`"));
    let mismatch = |name| Error::mismatch(&name);
    let in_header = header(wire::VERSION);
    let Some(version) = meta.string(wire::META_VERSION).filter(|version| !wire::LEGACY.contains(&version.as_ref()))
    else {
        return match in_header.as_deref() {
            _ if method == "initialize" => Ok(false),
            Some(wire::MODERN) if meta.get(wire::META_VERSION).is_some() => Err(mismatch(wire::VERSION)),
            Some(wire::MODERN) => Err(missing(wire::META_VERSION)),
            Some(other) if !wire::LEGACY.contains(&other) => Err(unsupported(other)),
            _ => Ok(false),
        };
    };
    if in_header.as_ref() != Some(&version) {
        Err(mismatch(wire::VERSION))
    } else if version != wire::MODERN {
        Err(unsupported(&version))
    } else if header(wire::METHOD).as_deref() != Some(method) {
        Err(mismatch(wire::METHOD))
    } else if wire::named_by(method).is_some_and(|key| header(wire::NAME) != params.string(key)) {
        Err(mismatch(wire::NAME))
    } else if meta.get(wire::META_CAPABILITIES).is_none() {
        Err(missing(wire::META_CAPABILITIES))
    } else {
        Ok(true)
    }
}
