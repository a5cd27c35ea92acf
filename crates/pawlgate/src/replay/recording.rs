//! A conversation that was recorded elsewhere: calls in their order, with no times and no caller.

use foldhash::HashMap;
use serde::Deserialize;
use serde_json::{Value, value::RawValue};

#[derive(Deserialize)]
pub(crate) struct Recording {
    pub(crate) id: Value,
    /// What the user said before the first call.
    #[serde(default)]
    pub(crate) user: Option<String>,
    pub(crate) steps: Vec<Step>,
}

#[derive(Default, Deserialize)]
pub(crate) struct Step {
    pub(crate) tool: String,
    #[serde(default)]
    pub(crate) args: Option<Box<RawValue>>,
    #[serde(default)]
    pub(crate) result: Value,
    #[serde(default)]
    pub(crate) error: Option<bool>,
    /// What the user said since the call before.
    #[serde(default)]
    pub(crate) user_before: Option<String>,
}

/// A message of OpenAI's Chat Completions, or an item of its Responses.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Message {
    role: String,
    #[serde(alias = "output")]
    content: Value,
    tool_calls: Option<Vec<ToolCall>>,
    function_call: Option<Function>,
    #[serde(alias = "call_id")]
    tool_call_id: Option<String>,
    is_error: Option<bool>,
    name: Option<String>,
    arguments: Option<Box<RawValue>>,
}

#[derive(Deserialize)]
struct ToolCall {
    id: Option<String>,
    function: Function,
}

#[derive(Deserialize)]
struct Function {
    name: String,
    arguments: Option<Box<RawValue>>,
}

impl Message {
    /// Itself, and what stands for each `tool_use` and `tool_result` among its parts, as Anthropic's Messages have them.
    fn split(self) -> Vec<Self> {
        let field = |part: &Value, key: &str| part.get(key).and_then(Value::as_str).map(String::from);
        let own = |part: &Value| match field(part, "type")?.as_str() {
            "tool_use" => {
                let arguments = serde_json::value::to_raw_value(part.get("input")?).ok();
                Some(Self { tool_call_id: field(part, "id"), name: field(part, "name"), arguments, ..Self::default() })
            }
            "tool_result" => {
                let content = part.get("content").cloned().unwrap_or_default();
                Some(Self {
                    role: "tool".into(),
                    tool_call_id: field(part, "tool_use_id"),
                    content,
                    is_error: part.get("is_error").and_then(Value::as_bool),
                    ..Self::default()
                })
            }
            _ => None,
        };
        let parts: Vec<_> = self.content.as_array().into_iter().flatten().filter_map(own).collect();
        std::iter::once(self).chain(parts).collect()
    }
}

impl Step {
    /// JSON text. A transcript has it within a string.
    pub(super) fn arguments(&self) -> std::borrow::Cow<'_, str> {
        let json = self.args.as_deref().map_or("", RawValue::get);
        Some(content::json::string(json).unwrap_or(json.into())).filter(|json| !json.is_empty()).unwrap_or("{}".into())
    }

    pub(super) fn text(&self) -> std::borrow::Cow<'_, str> {
        match &self.result {
            Value::String(text) => text.into(),
            Value::Null => "".into(),
            data => data.to_string().into(),
        }
    }
}

impl Recording {
    pub(super) fn from_messages(id: Value, messages: Vec<Message>) -> Self {
        let (mut steps, mut said, mut awaited) = (Vec::<Step>::new(), Vec::new(), HashMap::default());
        for message in messages.into_iter().flat_map(Message::split) {
            let item = message
                .name
                .zip(message.arguments)
                .map(|(name, arguments)| Function { name, arguments: Some(arguments) });
            let is_result = matches!(message.role.as_str(), "tool" | "function")
                || item.is_none() && message.tool_call_id.is_some();
            if is_result {
                let step = awaited.remove(&message.tool_call_id).and_then(|index| steps.get_mut(index));
                step.into_iter().for_each(|step: &mut Step| {
                    (step.result, step.error) = (text(&message.content).into(), message.is_error)
                });
                continue;
            } else if message.role == "user" {
                said.push(text(&message.content));
            }
            let single = item.or(message.function_call).map(|function| ToolCall { id: message.tool_call_id, function });
            for ToolCall { id, function } in message.tool_calls.into_iter().flatten().chain(single) {
                awaited.insert(id, steps.len());
                let user_before = Some(std::mem::take(&mut said).join("\n")).filter(|said| !said.is_empty());
                steps.push(Step { tool: function.name, args: function.arguments, user_before, ..Step::default() });
            }
        }
        Self { id, user: None, steps }
    }
}

/// A string, or the text among a list of parts.
fn text(content: &Value) -> String {
    match content {
        Value::String(text) => text.clone(),
        Value::Array(parts) => Vec::from_iter(parts.iter().filter_map(|part| part.get("text")?.as_str())).join("\n"),
        Value::Null => String::new(),
        data => data.to_string(),
    }
}
