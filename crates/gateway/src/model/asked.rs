//! A tool call, in any of the shapes in which models ask for one.

use content::json::{self, Object};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// Where a call may have its arguments: as JSON within a string, as an object, or as free text.
const FIELDS: [&str; 5] = ["arguments", "input", "action", "actions", "operation"];

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Asked {
    pub(super) id: String,
    pub(super) name: String,
    /// The `type` of its item.
    pub(super) kind: String,
    /// JSON text, not yet checked. Anything but an object is within one, under its field's name.
    pub(super) arguments: String,
}

impl Asked {
    /// `None` for anything else, and for a call that the provider runs itself.
    pub(super) fn of(item: &Object) -> Option<Self> {
        let (kind, inner) = (item.string("type").unwrap_or("function".into()), nested(item));
        let id = match kind.as_ref() {
            _ if inner.is_some() || kind == "tool_use" => item.string("id").unwrap_or_default(),
            kind => item.string("call_id").filter(|_| kind.ends_with("_call"))?,
        };
        let call = inner.as_ref().map_or(item, |(_, inner)| inner);
        let arguments = match field(call) {
            Some(("arguments", json)) if json.starts_with('"') => json::string(json).map_or(json.into(), String::from),
            Some((_, json)) if json.starts_with('{') => json.into(),
            Some((key, json)) => format!(r#"{{"{key}":{json}}}"#),
            None => String::new(),
        };
        let name = call.string("name").map_or_else(|| kind.trim_end_matches("_call").into(), String::from);
        Some(Self { id: id.into(), name, kind: kind.into(), arguments }.or_empty())
    }

    pub(super) fn or_empty(self) -> Self {
        if self.arguments.trim().is_empty() { Self { arguments: "{}".into(), ..self } } else { self }
    }

    pub(super) fn is_same_call(&self, other: &Self) -> bool {
        let value = |asked: &Self| serde_json::from_str::<Value>(&asked.arguments).ok();
        (&self.id, &self.name) == (&other.id, &other.name)
            && (self.arguments == other.arguments || value(self).is_some_and(|own| Some(own) == value(other)))
    }

    /// The item of the Responses API that answers it with `sentence`.
    pub(super) fn output(&self, sentence: &str) -> String {
        let (kind, id) = (format!("{}_output", self.kind), &self.id);
        match self.kind.as_str() {
            "apply_patch_call" => json!({"type": kind, "call_id": id, "status": "failed", "output": sentence}),
            "local_shell_call" => json!({"type": kind, "call_id": id, "id": id, "output": sentence}),
            "shell_call" => {
                let failed = json!({"stdout": "", "stderr": sentence, "outcome": {"type": "exit", "exit_code": 1}});
                json!({"type": kind, "call_id": id, "output": [failed]})
            }
            _ => json!({"type": kind, "call_id": id, "output": sentence}),
        }
        .to_string()
    }

    /// `item` with `arguments` in place of its own.
    pub(super) fn rewrite(item: &Object, arguments: &str) -> String {
        let mut item = item.clone();
        match (nested(&item), field(&item)) {
            (Some((key, inner)), _) => item.set(key, Self::rewrite(&inner, arguments)),
            (_, Some((key, json))) if json.starts_with('{') => item.set(key, arguments.to_owned()),
            (_, Some((key, _))) if key != "arguments" => {
                item.set(key, Object::parse(arguments).unwrap_or_default().get(key).unwrap_or("null").to_owned())
            }
            _ => item.set("arguments", json::quote(arguments)),
        }
        item.text().into_owned()
    }
}

/// Chat Completions has the name and the arguments a level down.
pub(super) fn nested<'a>(item: &Object<'a>) -> Option<(&'static str, Object<'a>)> {
    ["function", "custom"].into_iter().find_map(|key| Some((key, Object::parse(item.borrow(key)?).ok()?)))
}

fn field<'a>(call: &Object<'a>) -> Option<(&'static str, &'a str)> {
    FIELDS.into_iter().find_map(|key| Some((key, call.borrow(key).filter(|&json| json != "null")?)))
}
