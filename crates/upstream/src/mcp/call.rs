//! Sends a permitted call. Where client and server are of one era and no rule changes anything, each gets the other's
//! bytes; otherwise only the members that must differ are rewritten.

use std::borrow::Cow;

use api::KeptResult;
use bytes::Bytes;
use content::json::{self, Object};
use engine::{Dispatch, Failure, Reach, Status, Target};
use http::{HeaderMap, StatusCode};
use identity::Caller;
use policy::Prepared;

use super::{Abilities, Answer, Asker, MAX_ROUNDS, Relay, Server, exchange::parse, wire};
use crate::{Service, Upstreams};

/// A client's JSON-RPC request, one level at a time.
#[derive(Clone, Default)]
pub struct Request<'a> {
    pub envelope: Object<'a>,
    pub params: Object<'a>,
    pub meta: Object<'a>,
    pub is_modern: bool,
    /// Empty for the usual one of a tool, a prompt or a resource.
    pub method: &'static str,
    pub abilities: Abilities,
    /// The least level of log message that the client wants.
    pub log_level: Option<&'static str>,
}

pub struct Forward<'a> {
    pub upstreams: &'a Upstreams,
    /// The default is for a caller that does not speak MCP.
    pub request: &'a Request<'a>,
    /// The client's HTTP headers. Only `Mcp-Param-…` are passed on.
    pub headers: &'a HeaderMap,
    pub relay: &'a dyn Relay,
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
    /// It asks for input.
    pub is_incomplete: bool,
}

impl Dispatch for Forward<'_> {
    type Reply = Reply;

    async fn send(&self, target: Target<'_>) -> Result<(Reply, Status), Failure> {
        let (credentials, service) = self
            .upstreams
            .services
            .get(target.upstream)
            .ok_or_else(|| Failure::rejected("the policy has no such upstream"))?;
        let prepared =
            target.vars.as_ref().and_then(|vars| Some((vars.tool, vars.tool.recipe.as_ref()?.prepare(vars).ok()?)));
        let result = match (service, prepared) {
            (Service::Mcp(server), _) => return self.send_mcp(server, &target).await,
            (Service::Api(api), Some((_, Prepared::Http { method, path_and_query, body }))) => {
                Box::pin(api.call(credentials, &target, (method, &path_and_query), body)).await?.to_string()
            }
            (Service::Database(database), Some((tool, Prepared::Sql { pieces, values, max_rows }))) => {
                Box::pin(database.call(tool, pieces, &values, max_rows)).await?
            }
            _ => return Err(Failure::rejected("no request can be made of these arguments")),
        };
        self.own_reply(&result)
    }

    fn secrets(&self, upstream: &str, caller: &Caller) -> Vec<String> {
        self.upstreams.own_secrets(upstream, caller)
    }

    fn keep(reply: &Reply) -> KeptResult {
        KeptResult { payload: reply.payload.clone(), is_error: reply.is_error, form: reply.member.into() }
    }

    fn replace(&self, reply: Reply, cleaned: KeptResult) -> Reply {
        Reply { status: reply.status, is_incomplete: reply.is_incomplete, ..self.replay(cleaned) }
    }

    fn replay(&self, KeptResult { payload, is_error, form }: KeptResult) -> Reply {
        let text = content::lossy(&payload);
        let text = match form.as_str() {
            api::form::RAW => {
                serde_json::json!({"content": [{"type": "text", "text": text}], "isError": is_error}).to_string().into()
            }
            _ => text,
        };
        let member = if form == api::form::ERROR { "error" } else { "result" };
        let mut object = Object::split(&text).unwrap_or_default();
        if member == "result" {
            self.adapt(&mut object);
        }
        let (id, json) = (self.request.envelope.get("id").unwrap_or("0"), object.text());
        let message = Bytes::from(wire::response(id, member, &json));
        let payload = message.slice(message.len() - 1 - json.len()..message.len() - 1);
        Reply { status: StatusCode::OK, message, payload, is_error, member, is_incomplete: false }
    }
}

impl Forward<'_> {
    async fn send_mcp(&self, server: &Server, target: &Target<'_>) -> Result<(Reply, Status), Failure> {
        let Request { is_modern, method, abilities, meta, .. } = self.request;
        let prefers_legacy = !is_modern && *abilities != Abilities::default();
        let asker = Asker {
            abilities: *abilities,
            prefers_legacy,
            relay: self.relay,
            clock: Some(target.clock),
            progress_token: meta.get("progressToken"),
        };
        if method.ends_with("subscribe") {
            let uri = target.values.get("uri").and_then(|uri| uri.as_str()).unwrap_or_default();
            if Box::pin(server.subscribe(target.caller, &asker, uri, *method == "resources/subscribe")).await? {
                return self.own_reply("{}");
            }
        }
        let mut input = Vec::new();
        for round in 0..MAX_ROUNDS {
            let answer =
                server.request(target.caller, &asker, |way, headers| self.build(target, way, headers, &input)).await;
            // After a first round, part of the work may be done.
            let answer = answer
                .map_err(|failure| if round > 0 { Failure { reach: Reach::Unknown, ..failure } } else { failure })?;
            match self.reply(&answer)? {
                (reply, Status::Incomplete) if !is_modern => input = Box::pin(gather(&reply.payload, &asker)).await?,
                replied => return Ok(replied),
            }
        }
        Err(Failure::unknown("it never stops asking for input"))
    }

    /// Adds what a modern client needs. What one caller may read is for no cache to share.
    fn adapt(&self, result: &mut Object) {
        if self.request.is_modern && result.get("resultType").is_none() {
            result.set("resultType", r#""complete""#);
        }
        if self.request.is_modern && result.get("contents").is_some() {
            result.set("cacheScope", r#""private""#);
            result.set("ttlMs", "0");
        }
    }

    fn own_reply(&self, result: &str) -> Result<(Reply, Status), Failure> {
        self.reply(&Answer {
            status: StatusCode::OK,
            session: None,
            body: wire::response("0", "result", result).into(),
        })
    }

    fn reply(&self, answer: &Answer) -> Result<(Reply, Status), Failure> {
        let mut message = answer.message()?;
        let error = message.borrow("error").filter(|error| error.starts_with('{'));
        let member = if error.is_some() { "error" } else { "result" };
        let (payload, status) = match error {
            Some(error) => (error, Status::Error),
            None => {
                let payload = message.borrow("result").unwrap_or_default();
                let mut result = Object::split(payload)
                    .map_err(|_| Failure::unknown("its result is not an object, or repeats a key"))?;
                let status = match result.string("resultType").as_deref() {
                    None | Some("complete") if result.get("isError") == Some("true") => Status::Error,
                    None | Some("complete") => Status::Ok,
                    Some("input_required") => Status::Incomplete,
                    Some(_) if self.request.is_modern => Status::Deferred,
                    Some(_) => return Err(Failure::unknown("it answered with a task, which was not asked for")),
                };
                self.adapt(&mut result);
                message.set("result", result.text());
                (payload, status)
            }
        };
        // Whatever else stands beside it has not been cleaned.
        message.retain(|key| key == member || !matches!(key, "result" | "error"));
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
            is_incomplete: status == Status::Incomplete,
        };
        Ok((reply, status))
    }
}

/// Puts a modern server's requests for input to a legacy client. Returns what to add to the call's `params`.
async fn gather(result: &[u8], asker: &Asker<'_>) -> Result<Vec<(&'static str, String)>, Failure> {
    let (result, mut responses) = (parse(result).unwrap_or_default(), Vec::new());
    for (name, request) in Object::parse(result.get("inputRequests").unwrap_or("{}")).unwrap_or_default().iter() {
        let request = Object::parse(request).unwrap_or_default();
        let response =
            asker.ask(&request.string("method").unwrap_or_default(), request.get("params").unwrap_or("{}")).await;
        responses.push(format!(
            "{}:{}",
            json::quote(name),
            response.map_err(|_| Failure::rejected("it asks for input that the client does not give"))?
        ));
    }
    let state = result.get("requestState").map(|state| ("requestState", state.into()));
    Ok(state
        .into_iter()
        .chain((!responses.is_empty()).then(|| ("inputResponses", format!("{{{}}}", responses.join(",")))))
        .collect())
}
