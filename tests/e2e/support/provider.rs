//! A provider of all three APIs. A request's `mock` says how to answer: `text`, `calls`, the `input`, `cached` and `output`
//! tokens to report, `stall` after the text, `cut` there, `status`, or `bytewise`. Without one, the next of `script` does.

use std::{collections::VecDeque, convert::Infallible, sync::Arc, time::Duration};

use axum::{
    Router,
    body::{Body, Bytes},
    extract::{DefaultBodyLimit, State},
    http::{HeaderMap, StatusCode, Uri},
    response::{IntoResponse, Response},
};
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::watch;

use super::upstream::Received;

pub(crate) const CHAT: &str = "/v1/chat/completions";
pub(crate) const RESPONSES: &str = "/v1/responses";
pub(crate) const MESSAGES: &str = "/v1/messages";
pub(crate) const APIS: [&str; 3] = [CHAT, RESPONSES, MESSAGES];

#[derive(Default)]
pub(crate) struct Provider {
    url: Mutex<String>,
    received: Mutex<Vec<Received>>,
    pub(crate) script: Mutex<VecDeque<Value>>,
    /// All tokens that it has reported, or would have.
    pub(crate) total: Mutex<u64>,
    released: watch::Sender<bool>,
}

impl Provider {
    pub(crate) async fn start() -> Arc<Self> {
        let provider = Arc::new(Self::default());
        *provider.url.lock() = super::serve(
            Router::new().fallback(answer).layer(DefaultBodyLimit::disable()).with_state(Arc::clone(&provider)),
        )
        .await;
        provider
    }

    /// The lines of the upstreams `llm` and `claude`.
    pub(crate) fn upstreams(&self) -> String {
        let url = self.url.lock();
        format!(
            "  llm: {{openai: '{url}/v1', headers: {{Authorization: Bearer k3y-of-openai}}}}\n  claude: {{anthropic: '{url}', headers: {{x-api-key: k3y-of-anthropic}}}}\n"
        )
    }

    /// With the models `gpt` and `claude`, which have `keys`, then `rest`.
    pub(crate) fn policy(&self, keys: &str, rest: &str) -> String {
        format!(
            "upstreams:\n{}models:\n  gpt: {{upstream: llm, {keys}}}\n  claude: {{upstream: claude, {keys}}}\n{rest}",
            self.upstreams()
        )
    }

    /// A request to `api` with one message.
    pub(crate) fn request(api: &str, is_stream: bool, cap: u64, mock: Value) -> Value {
        let (model, messages, cap_field) = match api {
            CHAT => ("gpt", "messages", "max_completion_tokens"),
            RESPONSES => ("gpt", "input", "max_output_tokens"),
            _ => ("claude", "messages", "max_tokens"),
        };
        json!({"model": model, messages: [{"role": "user", "content": "Hello"}], cap_field: cap, "stream": is_stream, "mock": mock})
    }

    pub(crate) fn received(&self) -> Vec<Received> {
        self.received.lock().clone()
    }

    pub(crate) fn last(&self) -> Value {
        self.received.lock().last().unwrap().json.clone()
    }

    pub(crate) fn release(&self) {
        self.released.send_replace(true);
    }
}

async fn answer(State(provider): State<Arc<Provider>>, uri: Uri, headers: HeaderMap, text: String) -> Response {
    let json: Value = serde_json::from_str(&text).unwrap();
    provider.received.lock().push(Received { at: std::time::Instant::now(), headers, text, json: json.clone() });
    let mock = json.get("mock").cloned().or_else(|| provider.script.lock().pop_front()).unwrap_or_default();
    if let Some(status) = mock["status"].as_u64() {
        return (
            StatusCode::from_u16(status as u16).unwrap(),
            [("retry-after", "7")],
            r#"{"error":{"message":"no, k3y-of-openai"}}"#,
        )
            .into_response();
    } else if uri.path().ends_with("count_tokens") {
        return axum::Json(json!({"input_tokens": 9})).into_response();
    }
    let cap = ["max_completion_tokens", "max_tokens", "max_output_tokens"]
        .iter()
        .find_map(|key| json[key].as_u64())
        .unwrap_or(u64::MAX);
    let [input, cached, output] =
        [("input", 10), ("cached", 0), ("output", 5)].map(|(key, usual)| mock[key].as_u64().unwrap_or(usual));
    let (output, text) = (output.min(cap), mock["text"].as_str().unwrap_or("Hi"));
    *provider.total.lock() += input + cached + output;
    let calls = Vec::from_iter(mock["calls"].as_array().into_iter().flatten().enumerate().map(|(n, call)| {
        (call[2].as_str().map_or_else(|| format!("call_{n}"), Into::into), &call[0], call[1].to_string())
    }));
    let (whole, mut events) = match uri.path() {
        CHAT => chat(
            text,
            &calls,
            json!({"prompt_tokens": input + cached, "completion_tokens": output, "total_tokens": input + cached + output, "prompt_tokens_details": {"cached_tokens": cached}}),
        ),
        RESPONSES => responses(
            text,
            &calls,
            json!({"input_tokens": input + cached, "output_tokens": output, "input_tokens_details": {"cached_tokens": cached}}),
        ),
        _ => messages(
            text,
            &calls,
            json!({"input_tokens": input, "cache_read_input_tokens": cached, "output_tokens": output}),
        ),
    };
    if json["stream"] != true {
        return axum::Json(whole).into_response();
    }
    events.retain(|event| event["choices"] != json!([]) || json["stream_options"]["include_usage"] == true);
    let frame = |event: &Value| {
        event["type"].as_str().map(|kind| format!("event: {kind}\n")).unwrap_or_default()
            + &format!("data: {event}\n\n")
    };
    let after_text = events.iter().position(|event| event.to_string().contains(&json!(text).to_string())).unwrap() + 1;
    let [first, rest] =
        [&events[..after_text], &events[after_text..]].map(|events| String::from_iter(events.iter().map(frame)));
    let rest = if mock["cut"] == true {
        String::new()
    } else {
        rest + if uri.path() == CHAT { "data: [DONE]\n\n" } else { "" }
    };
    let (mut released, stalls, pause) = (
        provider.released.subscribe(),
        mock["stall"] == true,
        Duration::from_millis(mock["pause"].as_u64().unwrap_or(0)),
    );
    let first = Vec::from_iter(
        first.as_bytes().chunks(if mock["bytewise"] == true { 1 } else { usize::MAX }).map(Bytes::copy_from_slice),
    );
    let first = stream::iter(first).then(|piece| async { (tokio::task::yield_now().await, piece).1 });
    let rest = stream::once(async move {
        drop(released.wait_for(|&released| released || !stalls).await);
        (tokio::time::sleep(pause).await, rest.into()).1
    });
    ([("content-type", "text/event-stream")], Body::from_stream(first.chain(rest).map(Ok::<Bytes, Infallible>)))
        .into_response()
}

type Calls<'a> = [(String, &'a Value, String)];

fn halves(text: &str) -> [&str; 2] {
    text.split_at(text.floor_char_boundary(text.len() / 2)).into()
}

fn chat(text: &str, calls: &Calls, usage: Value) -> (Value, Vec<Value>) {
    let (reason, with) = (
        if calls.is_empty() { "stop" } else { "tool_calls" },
        |object: &str, choices: Value| json!({"id": "c", "object": object, "created": 1, "model": "m", "choices": choices}),
    );
    let chunk = |delta: Value, reason: Option<&str>| {
        with("chat.completion.chunk", json!([{"index": 0, "delta": delta, "finish_reason": reason}]))
    };
    let (mut events, mut all) = (vec![chunk(json!({"role": "assistant", "content": text}), None)], Vec::new());
    for (index, (id, name, arguments)) in calls.iter().enumerate() {
        all.push(json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}));
        events.push(chunk(json!({"tool_calls": [{"index": index, "id": id, "type": "function", "function": {"name": name, "arguments": ""}}]}), None));
        events.extend(
            halves(arguments)
                .map(|half| chunk(json!({"tool_calls": [{"index": index, "function": {"arguments": half}}]}), None)),
        );
    }
    let message = json!({"role": "assistant", "content": text, "tool_calls": Some(all).filter(|all| !all.is_empty())});
    let (mut whole, mut last) = (
        with("chat.completion", json!([{"index": 0, "message": message, "finish_reason": reason}])),
        with("chat.completion.chunk", json!([])),
    );
    (whole["usage"], last["usage"]) = (usage.clone(), usage);
    (whole, [events, vec![chunk(json!({}), Some(reason)), last]].concat())
}

fn responses(text: &str, calls: &Calls, usage: Value) -> (Value, Vec<Value>) {
    let response = |output: &[Value], usage: Value| json!({"id": "resp_1", "object": "response", "created_at": 1, "model": "m", "status": "completed", "output": output, "usage": usage, "tools": []});
    let (part, message) = (
        |text| json!({"type": "output_text", "text": text, "annotations": []}),
        |parts: Value| json!({"type": "message", "id": "m", "role": "assistant", "status": "completed", "content": parts}),
    );
    let mut output = vec![message(json!([part(text)]))];
    let mut events = vec![
        json!({"type": "response.created", "response": response(&[], Value::Null)}),
        json!({"type": "response.output_item.added", "output_index": 0, "item": message(json!([]))}),
        json!({"type": "response.content_part.added", "output_index": 0, "content_index": 0, "item_id": "m", "part": part("")}),
        json!({"type": "response.output_text.delta", "output_index": 0, "content_index": 0, "item_id": "m", "delta": text, "logprobs": []}),
        json!({"type": "response.output_item.done", "output_index": 0, "item": output[0]}),
    ];
    for (index, (id, name, arguments)) in (1..).zip(calls) {
        let item = |arguments| json!({"type": "function_call", "id": "f", "call_id": id, "name": name, "arguments": arguments});
        output.push(item(arguments.as_str()));
        events.push(json!({"type": "response.output_item.added", "output_index": index, "item": item("")}));
        events.extend(halves(arguments).map(|half| json!({"type": "response.function_call_arguments.delta", "output_index": index, "item_id": "f", "delta": half})));
        events.push(json!({"type": "response.function_call_arguments.done", "output_index": index, "item_id": "f", "arguments": arguments}));
        events.push(json!({"type": "response.output_item.done", "output_index": index, "item": item(arguments)}));
    }
    let whole = response(&output, usage);
    events.push(json!({"type": "response.completed", "response": whole}));
    events.iter_mut().enumerate().for_each(|(number, event)| event["sequence_number"] = number.into());
    (whole, events)
}

fn messages(text: &str, calls: &Calls, usage: Value) -> (Value, Vec<Value>) {
    let message = |content: &[Value], reason: Option<&str>, usage: &Value| json!({"id": "m", "type": "message", "role": "assistant", "model": "m", "content": content, "stop_reason": reason, "usage": usage});
    let (reason, mut early) = (if calls.is_empty() { "end_turn" } else { "tool_use" }, usage.clone());
    early["output_tokens"] = 1.into();
    let (mut events, mut content) = (
        vec![json!({"type": "message_start", "message": message(&[], None, &early)})],
        vec![json!({"type": "text", "text": text})],
    );
    let mut block = |index: usize, start: Value, deltas: &[Value]| {
        events.push(json!({"type": "content_block_start", "index": index, "content_block": start}));
        events
            .extend(deltas.iter().map(|delta| json!({"type": "content_block_delta", "index": index, "delta": delta})));
        events.push(json!({"type": "content_block_stop", "index": index}));
    };
    block(0, json!({"type": "text", "text": ""}), &[json!({"type": "text_delta", "text": text})]);
    for (index, (id, name, arguments)) in (1..).zip(calls) {
        let call = |input: Value| json!({"type": "tool_use", "id": id, "name": name, "input": input});
        content.push(call(serde_json::from_str(arguments).unwrap()));
        block(
            index,
            call(json!({})),
            &halves(arguments).map(|half| json!({"type": "input_json_delta", "partial_json": half})),
        );
    }
    events.extend([json!({"type": "message_delta", "delta": {"stop_reason": reason}, "usage": {"output_tokens": usage["output_tokens"]}}), json!({"type": "message_stop"})]);
    (message(&content, Some(reason), &usage), events)
}
