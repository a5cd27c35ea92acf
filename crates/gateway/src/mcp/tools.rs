use std::borrow::Cow;

use content::json;
use engine::{About, Call, Code, Door, Parent, Refusal};
use http::{HeaderMap, HeaderName, StatusCode};
use serde_json::json;
use upstream::mcp::{Request, wire};

use super::{
    Answer, Context, PRIVATE,
    attend::{self, Attending},
    error::Error,
    stream::Notifications,
};
use crate::{CONVERSATION_HEADER, Client, Persistence};

const TRACESTATE: HeaderName = HeaderName::from_static("tracestate");
const META_KEY: &str = "pawlgate/idempotency-key";

pub(super) async fn list(context: &Context, request: &Request<'_>) -> String {
    let conversation = conversation(&context.headers, request);
    let asking = Call {
        conversation: conversation.as_deref(),
        ..Call::new(&context.caller, &context.address, Door::Mcp, "", "")
    };
    let live = context.gateway.active.ready_for(&context.live, &asking).await;
    let tools = live.revision.tools_for(&context.caller, &context.address).join(",");
    if request.is_modern { format!(r#"{{{PRIVATE},"tools":[{tools}]}}"#) } else { format!(r#"{{"tools":[{tools}]}}"#) }
}

pub(super) async fn call(
    context: &Context,
    id: &str,
    request: &Request<'_>,
    notifications: &Notifications,
    persistence: &Persistence,
) -> Answer {
    let Context { gateway, caller, address, headers, .. } = context;
    let Some(tool) = request.params.string("name") else {
        return Error::rpc(wire::error::INVALID_PARAMS, "`params.name` must be a string").to(id).into_answer();
    };
    let conversation = conversation(headers, request);
    let arguments = request.params.get("arguments").filter(|&arguments| arguments != "null").unwrap_or("{}");
    let result = |json: &str| (StatusCode::OK, wire::response(id, "result", json).into());
    let answered = match attend::take_answer(context, request).await {
        Ok(answered) => answered,
        Err(refusal) => return result(&refused(&refusal, request.is_modern)),
    };
    let in_header = headers.get(wire::IDEMPOTENCY_KEY).map(|key| String::from_utf8_lossy(key.as_bytes()));
    let in_meta =
        request.meta.get(META_KEY).filter(|&key| key != "null").map(|key| json::string(key).unwrap_or(key.into()));
    let (key, reason) =
        (in_header.into_iter().chain(in_meta).find(|key| !key.is_empty()), request.meta.string("pawlgate/reason"));
    let header = |name: &HeaderName| headers.get(name)?.to_str().ok();
    let tool_call_id = ["pawlgate/tool-call-id", "claudecode/toolUseId", "callId"]
        .into_iter()
        .find_map(|key| request.meta.string(key));
    let (own_parent, trace_state) =
        (request.meta.string("traceparent").and_then(|text| Parent::parse(&text)), request.meta.string("tracestate"));
    let carrier = header(&wire::TRACEPARENT).and_then(Parent::parse);
    let attendant = Attending { context, request, notifications, persistence, input_required: Default::default() };
    let call = Call {
        caller,
        address,
        door: Door::Mcp,
        conversation: conversation.as_deref(),
        tool: &tool,
        arguments,
        idempotency_key: key.as_deref(),
        about: About {
            reason: reason.as_deref().unwrap_or_default(),
            by_person: request.meta.string("pawlgate/origin").is_some_and(|origin| origin == "person"),
            tool_call_id: tool_call_id.as_deref().unwrap_or_default(),
            parent: own_parent.or(carrier),
            link: carrier.filter(|&carrier| own_parent.is_some_and(|own| own != carrier)),
            trace_state: trace_state.as_deref().or(header(&TRACESTATE)).unwrap_or_default(),
            request_id: id.trim_matches('"'),
            protocol_version: header(&wire::VERSION).unwrap_or_default(),
        },
        attendant: &attendant,
    };
    let client = Client {
        request: answered.as_ref().unwrap_or(request),
        headers,
        notify: &|message| notifications.push(&message),
    };
    match (gateway.call(&context.live, &call, client).await, attendant.input_required.get()) {
        (Ok(reply), _) => (reply.status, reply.message),
        (Err(Refusal { code: Code::ApprovalPending, .. }), Some(question)) => result(question),
        (Err(refusal), _) => result(&refused(&refusal, request.is_modern)),
    }
}

/// Text only: some clients would show the model structured content in its place, or reject it.
fn refused(refusal: &Refusal, is_modern: bool) -> String {
    let Refusal { code, rule, message, retryable, retry_after_ms, approval_id, .. } = refusal;
    let content = json!([{"type": "text", "text": message}]);
    let detail = json!({"code": code.name(), "rule": rule, "retryable": retryable, "retry_after_ms": retry_after_ms, "approval_id": approval_id});
    let kind = if is_modern { r#""resultType":"complete","# } else { "" };
    format!(r#"{{{kind}"isError":true,"content":{content},"_meta":{{"pawlgate/refusal":{detail}}}}}"#)
}

/// Pawlgate's own ways to name a conversation, then those of clients that have one.
fn conversation<'a>(headers: &'a HeaderMap, request: &Request<'a>) -> Option<Cow<'a, str>> {
    let named = |id: &Cow<str>| !id.is_empty();
    let header = |name: &str| headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes())).filter(named);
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
