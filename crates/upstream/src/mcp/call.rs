//! Sends a permitted call. Where client and server are of one era and no rule changes anything, each gets the other's
//! bytes; otherwise only the members that must differ are rewritten.

use std::borrow::Cow;

use api::KeptResult;
use bytes::Bytes;
use content::json::{self, Object};
use engine::{Dispatch, Failure, Reach, Status, Target};
use http::{HeaderMap, StatusCode};
use identity::Caller;
use policy::{Kind, Prepared};

use super::{Abilities, Answer, Asker, Era, MAX_ROUNDS, Relay, Server, Way, exchange::parse, wire};
use crate::{Service, Upstreams};

const TASKS: &str = "io.modelcontextprotocol/tasks";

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
            "raw" => {
                serde_json::json!({"content": [{"type": "text", "text": text}], "isError": is_error}).to_string().into()
            }
            _ => text,
        };
        let member = if form == "error" { "error" } else { "result" };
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

    fn build(&self, target: &Target, way: Way, headers: &mut HeaderMap, input: &[(&'static str, String)]) -> Bytes {
        let Request { envelope, params, meta, is_modern, abilities, log_level, .. } = self.request;
        let (mut envelope, mut params, mut edited) = (envelope.clone(), params.clone(), meta.clone());
        let kind = target.vars.map_or(Kind::Tool, |vars| vars.tool.kind);
        let method = match (self.request.method, kind) {
            ("", Kind::Tool | Kind::Model | Kind::Route) => "tools/call",
            ("", Kind::Prompt) => "prompts/get",
            ("", Kind::Resource) => "resources/read",
            (method, _) => method,
        };
        let uri = target.values.get("uri").and_then(|uri| uri.as_str()).filter(|_| kind == Kind::Resource);
        match (method, uri) {
            ("completion/complete", Some(_)) => {}
            ("completion/complete", None) => {
                params.set("ref", format!(r#"{{"type":"ref/prompt","name":{}}}"#, json::quote(target.name)))
            }
            (_, Some(uri)) => params.set("uri", json::quote(uri)),
            (_, None) => {
                if params.string("name").as_deref() != Some(target.name) {
                    params.set("name", json::quote(target.name));
                }
                if params.get("arguments").is_some() || target.arguments != "{}" {
                    params.set("arguments", target.arguments);
                }
            }
        }
        input.iter().for_each(|(key, json)| params.set(key, json.as_str()));
        // A task would bring its result by a way that is not policed.
        params.retain(|key| key != "task");
        if *is_modern != (way.era == Era::Modern) {
            edited.retain(|key| !key.starts_with(wire::META_PREFIX));
            if way.era == Era::Modern {
                edited.set(wire::META_VERSION, json::quote(wire::MODERN));
                edited.set(wire::META_CAPABILITIES, abilities.json());
                log_level.iter().for_each(|level| edited.set(wire::META_LOG_LEVEL, json::quote(level)));
            }
        } else if let Some(capabilities) = meta.get(wire::META_CAPABILITIES).and_then(without_tasks) {
            edited.set(wire::META_CAPABILITIES, capabilities);
        }
        target.parent.into_iter().for_each(|parent| edited.set("traceparent", format!(r#""{parent}""#)));
        if let (true, Some(id), Some(_)) = (way.is_pipe, way.id, meta.get("progressToken")) {
            edited.set("progressToken", id.to_owned());
        }
        if let Cow::Owned(edited) = edited.text()
            && (edited != "{}" || params.get("_meta").is_some())
        {
            params.set("_meta", edited);
        }
        if way.era == Era::Modern {
            self.set_headers(target, method, uri.unwrap_or(target.name), headers);
        }
        wire::set_call_headers(headers, target);
        if envelope.get("method").is_none() {
            return wire::request(way.id.unwrap_or("0"), method, &params.text()).into();
        }
        way.id.into_iter().for_each(|id| envelope.set("id", id.to_owned()));
        envelope.set("params", params.text());
        envelope.text().into_owned().into()
    }

    /// Mirrored arguments are made from what is sent, so that a header cannot tell the server otherwise.
    fn set_headers(&self, target: &Target, method: &'static str, name: &str, headers: &mut HeaderMap) {
        wire::set_modern_headers(headers, method);
        headers.extend(wire::named_by(method).and_then(|_| Some((wire::NAME, wire::encode_header(name)?))));
        let params = self.headers.iter().filter(|(name, _)| name.as_str().starts_with(wire::PARAM_PREFIX));
        headers.extend(params.map(|(name, value)| (name.clone(), value.clone())));
        for (name, value) in
            target.definition.into_iter().flat_map(|definition| wire::mirrored(definition, target.values, |_| true))
        {
            headers.remove(&name);
            headers.extend(value.and_then(|value| Some((name, wire::encode_header(&value)?))));
        }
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

/// `None` if they name no tasks.
fn without_tasks(capabilities: &str) -> Option<String> {
    let mut capabilities = Object::split(capabilities).ok()?;
    let mut extensions =
        Object::parse(capabilities.borrow("extensions")?).ok().filter(|extensions| extensions.get(TASKS).is_some())?;
    extensions.retain(|name| name != TASKS);
    capabilities.set("extensions", extensions.text());
    Some(capabilities.text().into_owned())
}
