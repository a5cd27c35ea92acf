//! Every request that reaches an upstream, but a list: each becomes a call for the engine.

use std::borrow::Cow;

use content::json::{self, Object};
use engine::{About, Call, Code, Door, Parent, Refusal};
use http::{HeaderMap, HeaderName, StatusCode};
use policy::Kind;
use serde_json::json;
use upstream::mcp::{Request, wire};

use super::{
    Answer, Context, NOTHING,
    attend::{self, Attending},
    error::Error,
    rounds::{self, Next, Round},
};
use crate::{CONVERSATION_HEADER, Client, Persistence};

const TRACESTATE: HeaderName = HeaderName::from_static("tracestate");
const META_KEY: &str = "pawlgate/idempotency-key";
const OTHER_METHODS: [&str; 5] =
    ["prompts/get", "resources/read", "completion/complete", "resources/subscribe", "resources/unsubscribe"];
/// Outside what JSON-RPC and MCP reserve.
const REFUSED: i64 = -31000;
const LEGACY_NO_RESOURCE: i64 = -32002;

pub(super) async fn answer(
    context: &Context,
    id: &str,
    method: &str,
    mut request: Request<'_>,
    persistence: &Persistence,
) -> Result<Answer, Error> {
    let Context { gateway, caller, address, headers, live, .. } = context;
    request.method = OTHER_METHODS.into_iter().find(|other| *other == method).unwrap_or_default();
    if let Err(refusal) = attend::take_answer(context, &mut request).await {
        return refused(id, &refusal, &request);
    }
    let conversation = conversation(headers, &request);
    let in_header = headers.get(wire::IDEMPOTENCY_KEY).map(|key| content::lossy(key.as_bytes()));
    let in_meta =
        request.meta.borrow(META_KEY).filter(|&key| key != "null").map(|key| json::string(key).unwrap_or(key.into()));
    let (key, reason) =
        (in_header.into_iter().chain(in_meta).find(|key| !key.is_empty()), request.meta.string("pawlgate/reason"));
    let header = |name: &HeaderName| headers.get(name)?.to_str().ok();
    let tool_call_id = ["pawlgate/tool-call-id", "claudecode/toolUseId", "callId"]
        .into_iter()
        .find_map(|key| request.meta.string(key));
    let (own_parent, trace_state) =
        (request.meta.string("traceparent").and_then(|text| Parent::parse(&text)), request.meta.string("tracestate"));
    let carrier = header(&wire::TRACEPARENT).and_then(Parent::parse);
    let call = Call {
        conversation: conversation.as_deref(),
        idempotency_key: key.as_deref(),
        about: About {
            reason: reason.as_deref().unwrap_or_default(),
            by_person: request.meta.string("pawlgate/origin").is_some_and(|origin| origin == "person"),
            tool_call_id: tool_call_id.as_deref().unwrap_or_default(),
            parent: own_parent.or(carrier),
            link: carrier.filter(|&carrier| own_parent.is_some_and(|own| own != carrier)),
            trace_state: trace_state.as_deref().or(header(&TRACESTATE)).unwrap_or_default(),
            method: request.method,
            request_id: id.trim_matches('"'),
            protocol_version: header(&wire::VERSION).unwrap_or_default(),
        },
        ..Call::new(caller, address, Door::Mcp, "", "")
    };
    let revision = &live.of(&call).revision;
    let (tool, arguments) = subject(&request, &revision.policy)?;
    let (call, entry) = (Call { tool: &tool, arguments: &arguments, ..call }, revision.policy.tool(&tool));
    if let Some((entry, definition)) = entry
        .and_then(|entry| Some((entry, revision.definition(entry, &tool)?)))
        .filter(|(_, it)| request.is_modern && !it.mirrored.is_empty())
        && revision.shows(caller, address, &tool, entry)
    {
        check_mirrored(headers, entry, definition, &arguments)?;
    }

    let round = request.params.borrow("requestState").map(|state| Round::open(context, state, &call)).transpose()?;
    match round.as_ref().map(|round| &round.next) {
        Some(Next::Wake(address)) => {
            return Box::pin(rounds::wake(
                context,
                id,
                &request,
                *address,
                entry.map(|entry| entry.timeout).unwrap_or_default(),
            ))
            .await;
        }
        Some(Next::Resend(Some(state))) => request.params.set("requestState", state.clone()),
        Some(Next::Resend(None)) => request.params.retain(|key| key != "requestState"),
        None => {}
    }
    let binding = || rounds::binding(context, &call);
    let attendant = Attending::new(context, id, &request, entry, persistence, &binding);
    let attended = Call { attendant: &attendant, continues: round.as_ref().map(|round| round.id.as_str()), ..call };
    let result = |json: &str| Ok((StatusCode::OK, wire::response(id, "result", json).into()));
    match (
        gateway.call(live, &attended, Client { request: &request, headers, relay: &attendant }).await,
        attendant.input_required.get(),
    ) {
        (Err(_), _) if attendant.is_cancelled.get().is_some() => Ok(NOTHING),
        (Ok(reply), _) if reply.is_incomplete => result(&Round::wrap(context, &call, round.as_ref(), &reply)),
        (Ok(reply), _) => Ok((reply.status, reply.message)),
        (Err(Refusal { code: Code::ApprovalPending, .. }), Some(question)) => result(question),
        (Err(refusal), _) => refused(id, &refusal, &request),
    }
}

/// The name and the arguments under which the policy sees a request.
fn subject<'a>(request: &Request<'a>, policy: &policy::Policy) -> Result<(Cow<'a, str>, Cow<'a, str>), Error> {
    let object =
        |within: &Object<'a>, key| within.borrow(key).and_then(|json| Object::parse(json).ok()).unwrap_or_default();
    let text = |within: &Object<'a>, key| {
        within.string(key).ok_or_else(|| Error::rpc(wire::error::INVALID_PARAMS, format!("`{key}` must be a string")))
    };
    let resource = |uri: Cow<str>| -> (Cow<'a, str>, Cow<'a, str>) {
        let name =
            policy.resource(&uri).map_or_else(|| [Kind::Resource.prefix(), &uri].concat(), |entry| entry.name.clone());
        (name.into(), format!(r#"{{"uri":{}}}"#, json::quote(&uri)).into())
    };
    let (params, prompt) = (&request.params, |name: Cow<str>| [Kind::Prompt.prefix(), &name].concat().into());
    let arguments = params.borrow("arguments").filter(|&arguments| arguments != "null").unwrap_or("{}").into();
    Ok(match request.method {
        "" => match text(params, "name")? {
            name if Kind::of(&name) == Kind::Tool => (name, arguments),
            _ => return Err(Error::invalid("`name` must be that of a tool")),
        },
        "prompts/get" => (prompt(text(params, "name")?), arguments),
        "completion/complete" => {
            let reference = object(params, "ref");
            let (name, own) = match (reference.string("type").as_deref(), reference.case_twin()) {
                (Some("ref/prompt"), None) => (prompt(text(&reference, "name")?), "{}".into()),
                (Some("ref/resource"), None) => resource(text(&reference, "uri")?),
                _ => return Err(Error::invalid("`ref` must name a prompt or a resource")),
            };
            // What is being completed is among the arguments, so that rules and screening see it.
            let (mut arguments, argument) =
                (object(&object(params, "context"), "arguments"), object(params, "argument"));
            let (key, own) = (text(&argument, "name")?, Object::parse(&own).unwrap_or_default());
            arguments.set(&key, argument.get("value").unwrap_or("null"));
            own.iter().for_each(|(key, value)| arguments.set(key, value));
            (name, arguments.text().into_owned().into())
        }
        _ => resource(text(params, "uri")?),
    })
}

fn check_mirrored(
    headers: &HeaderMap,
    entry: &policy::Tool,
    definition: &policy::Definition,
    arguments: &str,
) -> Result<(), Error> {
    let arguments = serde_json::from_str(arguments).unwrap_or_default();
    let number = |text: &str| text.parse::<f64>().ok();
    let mut mirrored = wire::mirrored(definition, &arguments, |argument| !entry.sets(argument));
    let wrong = mirrored.find(|(name, value)| match (headers.get(name).map(wire::decode_header), value) {
        (Some(Some(sent)), Some(value)) => {
            sent != *value && number(&sent).is_none_or(|sent| Some(sent) != number(value))
        }
        (sent, value) => sent.is_some() || value.is_some(),
    });
    wrong.map_or(Ok(()), |(name, _)| Err(Error::mismatch(&name)))
}

/// For a tool it is text only: some clients would show the model structured content in its place, or reject it.
fn refused(id: &str, refusal: &Refusal, request: &Request) -> Result<Answer, Error> {
    let (Refusal { rule, message, .. }, detail) = (refusal, crate::fault::detail(refusal));
    if request.method.is_empty() {
        let (content, kind) = (
            json!([{"type": "text", "text": message}]),
            if request.is_modern { r#""resultType":"complete","# } else { "" },
        );
        let result = format!(r#"{{{kind}"isError":true,"content":{content},"_meta":{{"pawlgate/refusal":{detail}}}}}"#);
        return Ok((StatusCode::OK, wire::response(id, "result", &result).into()));
    }
    let uri = request.params.string("uri");
    let error = match &uri {
        _ if rule != "tools" => Error::rpc(REFUSED, message),
        Some(_) if !request.is_modern => Error::rpc(LEGACY_NO_RESOURCE, "there is no such resource"),
        _ => Error::invalid("there is no such prompt or resource"),
    };
    Err(error.with_status(StatusCode::OK).with_data(json!({"uri": uri, "pawlgate/refusal": detail})))
}

/// Pawlgate's own ways to name a conversation, then those of clients that have one.
pub(super) fn conversation<'a>(headers: &'a HeaderMap, request: &Request<'a>) -> Option<Cow<'a, str>> {
    let named = |id: &Cow<str>| !id.is_empty();
    let header = |name: &str| headers.get(name).map(|value| content::lossy(value.as_bytes())).filter(named);
    let meta = |key: &str| request.meta.string(key).filter(named);
    let baggage = || {
        let entries = meta("baggage")?;
        let id = entries
            .split(',')
            .find_map(|entry| entry.trim().strip_prefix("gen_ai.conversation.id=")?.split(';').next())?;
        url::form_urlencoded::parse(id.replace('+', "%2B").as_bytes()).next().map(|(id, _)| id.into_owned().into())
    };
    header(CONVERSATION_HEADER)
        .or_else(|| ["pawlgate/conversation", "threadId", "sessionId", "openai/session"].into_iter().find_map(meta))
        .or_else(baggage)
        .or_else(|| header("x-claude-code-session-id"))
}
