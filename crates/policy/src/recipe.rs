//! Tools that need no server: the policy says what request or statement each call becomes.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Map, Value};

use crate::{
    Definition, Fault, Vars,
    template::{self, Part, Template, ValueTemplate},
};

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

pub struct Recipe {
    pub definition: Definition,
    pub(crate) defaults: Map<String, Value>,
    pub(crate) form: Form,
}

pub(crate) enum Form {
    Http {
        method: http::Method,
        path: Template,
        query: Vec<(String, ValueTemplate)>,
        body: Option<ValueTemplate>,
    },
    /// The text before each value, with the value's template, and the text after the last.
    Sql {
        pieces: Vec<String>,
        values: Vec<Template>,
        max_rows: u32,
    },
}

pub enum Prepared<'a> {
    Http {
        method: &'a http::Method,
        path_and_query: String,
        body: Option<Value>,
    },
    /// A value stands between each two pieces.
    Sql {
        pieces: &'a [String],
        values: Vec<Value>,
        max_rows: u32,
    },
}

impl Recipe {
    /// What the call has left out, so that rules see what will be sent.
    pub fn defaults(&self, args: &Value) -> impl Iterator<Item = (&str, Value)> {
        self.defaults
            .iter()
            .filter(move |(name, value)| !value.is_null() && args.get(name).is_none())
            .map(|(name, value)| (name.as_str(), value.clone()))
    }

    pub fn prepare(&self, vars: &Vars) -> Result<Prepared<'_>, Fault> {
        let mut args = self.defaults.clone();
        args.extend(vars.args.and_then(Value::as_object).cloned().unwrap_or_default());
        let vars = &Vars { args: Some(&Value::Object(args)), ..*vars };
        Ok(match &self.form {
            Form::Sql { pieces, values, max_rows } => Prepared::Sql {
                pieces,
                values: values.iter().map(|value| value.value(vars)).collect::<Result<_, _>>()?,
                max_rows: *max_rows,
            },
            Form::Http { method, path, query, body } => {
                let mut path_and_query = path_of(path, vars)?;
                for (name, value) in query {
                    let value = value.value(vars)?;
                    for item in value
                        .as_array()
                        .map_or(std::slice::from_ref(&value), Vec::as_slice)
                        .iter()
                        .filter(|item| !item.is_null())
                    {
                        let (mark, text) = (
                            if path_and_query.contains('?') { '&' } else { '?' },
                            item.as_str().map_or_else(|| item.to_string(), String::from),
                        );
                        path_and_query += &format!(
                            "{mark}{}={}",
                            utf8_percent_encode(name, RESERVED),
                            utf8_percent_encode(&text, RESERVED)
                        );
                    }
                }
                let body = body.as_ref().map(|body| body.without_absent(vars)).transpose()?;
                Prepared::Http { method, path_and_query, body }
            }
        })
    }
}

/// Many servers decode `%2F` before they resolve `..`, so no value may hold such a step at all.
fn path_of(path: &Template, vars: &Vars) -> Result<String, Fault> {
    let mut whole = String::new();
    for part in &path.0 {
        match part {
            Part::Text(text) => whole += text,
            Part::Slot(slot) => {
                let text = template::text(slot, vars.find(slot))?;
                if !whole.contains('?') && (text.is_empty() || crate::has_dot_segment(&text)) {
                    return Err(template::fault(slot, "is empty, or has `.` or `..` as part of a path"));
                }
                whole.extend(utf8_percent_encode(&text, RESERVED));
            }
        }
    }
    Ok(whole)
}
