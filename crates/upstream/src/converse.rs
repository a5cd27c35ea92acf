//! Asks a model a question, and reads its answer whole.

use crate::Upstreams;
use api::Usage;
use engine::{Assistant, Failure, Question};
use futures_util::future::BoxFuture;
use http::{HeaderMap, HeaderValue, Method, header};
use policy::{CapField, Provider};
use serde_json::{Value, json};

use crate::model::Api;

pub enum Turn {
    User(String),
    Model(Said),
    /// Under the ids of their calls.
    Results(Vec<(String, String)>),
}

#[derive(Clone, Default)]
pub struct Said {
    pub text: String,
    /// Each an id, a tool and its arguments as JSON text.
    pub calls: Vec<[String; 3]>,
    pub usage: Option<Usage>,
}

/// A tool as a model is shown it.
pub struct Offer {
    pub name: String,
    pub description: String,
    pub schema: Value,
}

impl Upstreams {
    /// Goes on from the question's text with `turns`.
    pub async fn converse(&self, question: &Question<'_>, turns: &[Turn], tools: &[Offer]) -> Result<Said, Failure> {
        let Question { caller, entry, name, system, text, cap } = *question;
        let (upstream, model) = entry
            .upstream
            .as_ref()
            .zip(entry.model.as_ref())
            .ok_or_else(|| Failure::rejected("the model has no upstream"))?;
        let is_openai = model.provider == Some(Provider::OpenAi);
        let (api, first) = (if is_openai { Api::Chat } else { Api::Messages }, Turn::User(text.into()));
        let instruction = Some(system).filter(|system| !system.is_empty());
        let messages =
            instruction.filter(|_| is_openai).map(|system| json!({"role": "system", "content": system})).into_iter();
        let messages = messages.chain(
            [&first]
                .into_iter()
                .chain(turns)
                .flat_map(|turn| if is_openai { for_openai(turn) } else { for_anthropic(turn) }),
        );
        let tools = Vec::from_iter(tools.iter().map(|Offer { name, description, schema }| match is_openai {
            true => json!({"type": "function", "function": {"name": name, "description": description, "parameters": schema}}),
            false => json!({"name": name, "description": description, "input_schema": schema}),
        }));
        let cap_field =
            if is_openai && model.cap_field != CapField::MaxTokens { "max_completion_tokens" } else { "max_tokens" };
        let mut body = json!({
            "model": name, cap_field: cap, "messages": Vec::from_iter(messages),
            "system": instruction.filter(|_| !is_openai), "tools": Some(tools).filter(|tools| !tools.is_empty()),
        });
        body.as_object_mut().into_iter().for_each(|body| body.retain(|_, value| !value.is_null()));

        let mut headers = HeaderMap::from_iter([(header::CONTENT_TYPE, HeaderValue::from_static("application/json"))]);
        headers.extend(
            (!is_openai)
                .then(|| (http::HeaderName::from_static("anthropic-version"), HeaderValue::from_static("2023-06-01"))),
        );
        let (head, body) = self
            .relay(upstream, caller, (Method::POST, api.path()), headers, body.to_string().into())
            .await?
            .into_parts();
        let body = body.whole().await?;
        if !head.status.is_success() {
            return Err(Failure {
                reach: crate::reach(head.status),
                detail: format!("HTTP {}: {:.500}", head.status, String::from_utf8_lossy(&body)),
            });
        }
        let answer: Value = serde_json::from_slice(&body).map_err(|_| Failure::unknown("its answer is not JSON"))?;
        let text = |value: &Value, pointer| {
            value
                .pointer(pointer)
                .map(|it| it.as_str().map_or_else(|| it.to_string(), String::from))
                .filter(|it| it != "null")
                .unwrap_or_default()
        };
        let list = |pointer| answer.pointer(pointer).and_then(Value::as_array).into_iter().flatten();
        let (text, calls) = if is_openai {
            let call = |call| ["/id", "/function/name", "/function/arguments"].map(|pointer| text(call, pointer));
            (text(&answer, "/choices/0/message/content"), list("/choices/0/message/tool_calls").map(call).collect())
        } else {
            let calls = list("/content").filter(|block| text(block, "/type") == "tool_use");
            (
                list("/content").map(|block| text(block, "/text")).collect(),
                calls.map(|call| ["/id", "/name", "/input"].map(|pointer| text(call, pointer))).collect(),
            )
        };
        Ok(Said { text, calls, usage: answer.get("usage").and_then(|usage| api.usage(usage.as_object()?)) })
    }
}

impl Assistant for Upstreams {
    fn ask<'a>(&'a self, question: Question<'a>) -> BoxFuture<'a, Result<(String, Option<Usage>), Failure>> {
        Box::pin(async move { self.converse(&question, &[], &[]).await.map(|said| (said.text, said.usage)) })
    }
}

fn for_openai(turn: &Turn) -> Vec<Value> {
    let call = |[id, name, arguments]: &[String; 3]| json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
    match turn {
        Turn::User(text) => vec![json!({"role": "user", "content": text})],
        Turn::Model(Said { text, calls, .. }) if calls.is_empty() => {
            vec![json!({"role": "assistant", "content": text})]
        }
        Turn::Model(Said { text, calls, .. }) => {
            vec![json!({"role": "assistant", "content": text, "tool_calls": Vec::from_iter(calls.iter().map(call))})]
        }
        Turn::Results(results) => {
            results.iter().map(|(id, text)| json!({"role": "tool", "tool_call_id": id, "content": text})).collect()
        }
    }
}

fn for_anthropic(turn: &Turn) -> Vec<Value> {
    let call = |[id, name, arguments]: &[String; 3]| json!({"type": "tool_use", "id": id, "name": name, "input": serde_json::from_str::<Value>(arguments).unwrap_or_default()});
    let (role, content) = match turn {
        Turn::User(text) => ("user", vec![json!({"type": "text", "text": text})]),
        Turn::Model(Said { text, calls, .. }) => (
            "assistant",
            (!text.is_empty())
                .then(|| json!({"type": "text", "text": text}))
                .into_iter()
                .chain(calls.iter().map(call))
                .collect(),
        ),
        Turn::Results(results) => (
            "user",
            results
                .iter()
                .map(|(id, text)| json!({"type": "tool_result", "tool_use_id": id, "content": text}))
                .collect(),
        ),
    };
    Vec::from_iter((!content.is_empty()).then(|| json!({"role": role, "content": content})))
}
