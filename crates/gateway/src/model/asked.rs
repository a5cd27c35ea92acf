//! A tool call, in any of the shapes in which models ask for one.

use content::json::{self, Object};
use serde::{Deserialize, Serialize};

/// Where a call may have its arguments: as JSON within a string, as an object, or as free text.
const FIELDS: [&str; 5] = ["arguments", "input", "action", "actions", "operation"];

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Asked {
    pub(super) id: String,
    pub(super) name: String,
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
        Some(Self { id: id.into(), name, arguments }.or_empty())
    }

    pub(super) fn or_empty(self) -> Self {
        if self.arguments.trim().is_empty() { Self { arguments: "{}".into(), ..self } } else { self }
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
