//! `tools/call`. Where client and server are of one era and no rule changes anything, each gets the
//! other's bytes; otherwise only the members that must differ are rewritten.

use std::borrow::Cow;

use api::KeptResult;
use bytes::Bytes;
use content::json::{self, Object};
use engine::{Dispatch, Failure, Reach, Status, Target};
use http::{HeaderMap, HeaderName, StatusCode};
use identity::Caller;
use serde_json::Value;

use super::{Answer, Era, rejected, wire};
use crate::Upstreams;

/// A client's JSON-RPC request, one level at a time.
#[derive(Clone, Default)]
pub struct Request<'a> {
    pub envelope: Object<'a>,
    pub params: Object<'a>,
    pub meta: Object<'a>,
    pub is_modern: bool,
}

pub struct ToolCall<'a> {
    pub upstreams: &'a Upstreams,
    /// The default is for a caller that does not speak MCP.
    pub request: &'a Request<'a>,
    /// The client's HTTP headers. Only `Mcp-Param-…` are passed on.
    pub headers: &'a HeaderMap,
    /// Gets each notification, such as progress, that comes before the result.
    pub notify: &'a (dyn Fn(Bytes) + Sync),
}

pub struct Reply {
    /// What to answer the client with.
    pub status: StatusCode,
    pub message: Bytes,
    /// The result or error object within it, as it came.
    pub payload: Bytes,
    pub is_error: bool,
    /// `result` or `error`.
    pub member: &'static str,
}

impl Dispatch for ToolCall<'_> {
    type Reply = Reply;

    async fn send(&self, target: Target<'_>) -> Result<(Reply, Status), Failure> {
        let server = self.upstreams.get(target.upstream).ok_or_else(|| rejected("the policy has no such upstream"))?;
        let build = |era, id: Option<&str>, headers: &mut HeaderMap| {
            if era == Era::Modern {
                self.set_headers(&target, headers);
            }
            headers.extend(target.idempotency_key.and_then(|key| Some((wire::IDEMPOTENCY_KEY, key.try_into().ok()?))));
            headers.extend(
                target.parent.and_then(|parent| Some((wire::TRACEPARENT, parent.to_string().try_into().ok()?))),
            );
            self.body(&target, era, id)
        };
        self.reply(&server.request(target.caller, self.notify, build).await?)
    }

    fn secrets(&self, upstream: &str, caller: &Caller) -> Vec<String> {
        self.upstreams.get(upstream).map(|server| server.credentials.own_secrets(caller)).unwrap_or_default()
    }

    fn keep(reply: &Reply) -> KeptResult {
        KeptResult { payload: reply.payload.clone(), is_error: reply.is_error, form: reply.member.into() }
    }

    fn replace(&self, reply: Reply, cleaned: KeptResult) -> Reply {
        Reply { status: reply.status, ..self.replay(cleaned) }
    }

    fn replay(&self, KeptResult { payload, is_error, form }: KeptResult) -> Reply {
        let text = String::from_utf8_lossy(&payload);
        let text = match form.as_str() {
            "raw" => {
                serde_json::json!({"content": [{"type": "text", "text": text}], "isError": is_error}).to_string().into()
            }
            _ => text,
        };
        let member = if form == "error" { "error" } else { "result" };
        let mut object = Object::parse(&text).unwrap_or_default();
        if self.request.is_modern && member == "result" && object.get("resultType").is_none() {
            object.set("resultType", r#""complete""#);
        }
        let (id, json) = (self.request.envelope.get("id").unwrap_or("0"), object.text());
        let (message, payload) = (wire::response(id, member, &json).into(), json.into_owned().into());
        Reply { status: StatusCode::OK, message, payload, is_error, member }
    }
}

impl ToolCall<'_> {
    fn body(&self, target: &Target, era: Era, id: Option<&str>) -> Bytes {
        let Request { envelope, params, meta, is_modern } = self.request;
        let (mut envelope, mut params) = (envelope.clone(), params.clone());
        if params.string("name").as_deref() != Some(&target.definition.name) {
            params.set("name", json::quote(&target.definition.name));
        }
        if params.get("arguments").is_some() || target.arguments != "{}" {
            params.set("arguments", target.arguments);
        }
        let changes_era = *is_modern != (era == Era::Modern);
        if changes_era || target.parent.is_some() {
            let mut meta = meta.clone();
            meta.retain(|key| !changes_era || !key.starts_with(wire::META_PREFIX));
            if changes_era && era == Era::Modern {
                meta.set(wire::META_VERSION, json::quote(wire::MODERN));
                meta.set(wire::META_CAPABILITIES, "{}");
            }
            target.parent.into_iter().for_each(|parent| meta.set("traceparent", format!(r#""{parent}""#)));
            params.set("_meta", meta.text());
        }
        if envelope.get("id").is_none() {
            return wire::request(id.unwrap_or("0"), "tools/call", &params.text()).into();
        }
        id.into_iter().for_each(|id| envelope.set("id", id));
        envelope.set("params", params.text());
        envelope.text().into_owned().into()
    }

    /// Mirrored arguments are made from what is sent, so that a header cannot tell the server otherwise.
    fn set_headers(&self, target: &Target, headers: &mut HeaderMap) {
        wire::set_modern_headers(headers, "tools/call");
        headers.extend(wire::encode_header(&target.definition.name).map(|name| (wire::NAME, name)));
        let params = self.headers.iter().filter(|(name, _)| name.as_str().starts_with(wire::PARAM_PREFIX));
        headers.extend(params.map(|(name, value)| (name.clone(), value.clone())));
        for (pointer, ending) in &target.definition.mirrored {
            let Ok(name) = HeaderName::try_from(format!("{}{ending}", wire::PARAM_PREFIX)) else {
                continue;
            };
            headers.remove(&name);
            let value = match target.values.pointer(pointer) {
                Some(Value::String(text)) => wire::encode_header(text),
                Some(value @ (Value::Number(_) | Value::Bool(_))) => wire::encode_header(&value.to_string()),
                _ => None,
            };
            headers.extend(value.map(|value| (name, value)));
        }
    }

    fn reply(&self, answer: &Answer) -> Result<(Reply, Status), Failure> {
        let unusable = |detail: &str| Failure { reach: Reach::Unknown, detail: detail.into() };
        let mut message = answer.message()?;
        let error = message.borrow("error").filter(|error| error.starts_with('{'));
        let member = if error.is_some() { "error" } else { "result" };
        let (payload, status) = match error {
            Some(error) => (error, Status::Error),
            None => {
                let payload = message.borrow("result").unwrap_or_default();
                let mut result =
                    Object::parse(payload).map_err(|_| unusable("its result is not an object, or repeats a key"))?;
                let status = match result.string("resultType").as_deref() {
                    None | Some("complete") if result.get("isError") == Some("true") => Status::Error,
                    None | Some("complete") => Status::Ok,
                    Some("input_required") if self.request.is_modern => Status::Incomplete,
                    Some(_) if self.request.is_modern => Status::Deferred,
                    Some(_) => {
                        return Err(unusable("it asks for input or a task, which only a modern client can handle"));
                    }
                };
                if self.request.is_modern && result.get("resultType").is_none() {
                    result.set("resultType", r#""complete""#);
                    message.set("result", result.text());
                }
                (payload, status)
            }
        };
        self.request.envelope.get("id").into_iter().for_each(|id| message.set("id", id));
        let reply = Reply {
            status: if self.request.is_modern { answer.status } else { StatusCode::OK },
            message: match message.text() {
                Cow::Borrowed(_) => answer.body.clone(),
                Cow::Owned(edited) => edited.into(),
            },
            payload: answer.body.slice_ref(payload.as_bytes()),
            is_error: status == Status::Error,
            member,
        };
        Ok((reply, status))
    }
}
