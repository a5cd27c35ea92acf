//! Text with `{caller.…}` and `{args.…}` in it. What is put in is never read as a template again.

use std::borrow::Cow;

use serde_json::Value;

use crate::vars::{Fault, Found, Vars, check_path};

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Part {
    Text(String),
    /// A dotted path.
    Slot(String),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Template(pub(crate) Vec<Part>);

impl Template {
    /// `{{` and `}}` stand for braces.
    pub(crate) fn parse(source: &str) -> Result<Self, String> {
        let (mut parts, mut text, mut chars) = (Vec::new(), String::new(), source.chars());
        while let Some(char) = chars.next() {
            match char {
                '{' | '}' if chars.as_str().starts_with(char) => text.extend(chars.next()),
                '}' => return Err("a `}` closes nothing; write `}}` for a brace".into()),
                '{' if text.ends_with('$') && chars.as_str().starts_with("secret:") => {
                    return Err("`${secret:…}` can stand only in `upstreams` and in `notify`".into());
                }
                '{' => {
                    let (path, rest) =
                        chars.as_str().split_once('}').ok_or("a `{` is not closed; write `{{` for a brace")?;
                    parts.extend([Part::Text(std::mem::take(&mut text)), Part::Slot(check_slot(path.trim())?)]);
                    chars = rest.chars();
                }
                _ => text.push(char),
            }
        }
        parts.push(Part::Text(text));
        parts.retain(|part| !matches!(part, Part::Text(text) if text.is_empty()));
        Ok(Self(parts))
    }

    pub(crate) fn slots(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter_map(|part| if let Part::Slot(path) = part { Some(path.as_str()) } else { None })
    }

    /// The top-level arguments that it reads.
    pub(crate) fn arguments(&self) -> impl Iterator<Item = &str> {
        self.slots().filter_map(|path| path.strip_prefix("args.")?.split('.').next())
    }

    /// A template that is one slot keeps the value's type; any other gives a string.
    pub(crate) fn value(&self, vars: &Vars) -> Result<Value, Fault> {
        self.slots().try_for_each(|path| vars.require_known(path))?;
        if let [Part::Slot(path)] = self.0.as_slice() {
            return Ok(match vars.find(path).ok_or_else(|| missing(path))? {
                Found::Text(text) => text.into(),
                Found::Texts(texts) => texts.into(),
                Found::Flag(flag) => flag.into(),
                Found::Count(count) => count.into(),
                Found::Json(value) => value.clone(),
            });
        }
        let texts = self.0.iter().map(|part| match part {
            Part::Text(text) => Ok(Cow::Borrowed(text.as_str())),
            Part::Slot(path) => text(path, vars.find(path)),
        });
        texts.collect::<Result<String, _>>().map(Value::String)
    }
}

fn check_slot(path: &str) -> Result<String, String> {
    let keys: Vec<_> = path.split('.').collect();
    check_path(&keys)?;
    match keys.as_slice() {
        ["caller" | "args", _, ..] if !keys.contains(&"") => Ok(path.into()),
        _ => Err(format!("`{{{path}}}` is neither `{{caller.…}}` nor `{{args.…}}`")),
    }
}

/// What was found at `path`, as text.
pub(crate) fn text<'a>(path: &str, found: Option<Found<'a>>) -> Result<Cow<'a, str>, Fault> {
    match found {
        Some(Found::Text(text)) => Ok(text.into()),
        Some(Found::Count(count)) => Ok(count.to_string().into()),
        Some(Found::Json(Value::String(text))) => Ok(text.as_str().into()),
        // `7.0` and `-0` must not slip past a pattern for `7` or `0`.
        Some(Found::Json(Value::Number(number))) if number.is_f64() => {
            Ok((number.as_f64().unwrap_or_default() + 0.0).to_string().into())
        }
        Some(Found::Json(value @ (Value::Number(_) | Value::Bool(_)))) => Ok(value.to_string().into()),
        None | Some(Found::Json(Value::Null)) => Err(missing(path)),
        Some(_) => Err(fault(path, "must be a string or a number")),
    }
}

fn missing(path: &str) -> Fault {
    fault(path, "is missing")
}

pub(crate) fn fault(path: &str, problem: &str) -> Fault {
    match path.strip_prefix("args.") {
        Some(argument) => {
            Fault { message: format!("the argument `{argument}` {problem}"), in_arguments: true, is_unknown: false }
        }
        None => Fault { message: format!("`{path}` {problem}"), in_arguments: false, is_unknown: false },
    }
}

/// A JSON value with templates for its strings.
#[derive(Debug)]
pub(crate) enum ValueTemplate {
    Plain(Value),
    Text(Template),
    Array(Vec<Self>),
    Object(Vec<(String, Self)>),
}

impl ValueTemplate {
    /// Shows `seen` each template.
    pub(crate) fn parse(value: &Value, seen: &mut impl FnMut(&Template)) -> Result<Self, String> {
        Ok(match value {
            Value::String(text) => Self::Text(Template::parse(text).inspect(seen)?),
            Value::Array(items) => {
                Self::Array(items.iter().map(|item| Self::parse(item, seen)).collect::<Result<_, _>>()?)
            }
            Value::Object(members) => {
                if let Some((key, _)) = members.iter().find(|(key, value)| value.is_null() && check_slot(key).is_ok()) {
                    return Err(format!("YAML reads this as a mapping; put it in quotes: \"{{{key}}}\""));
                }
                let members = members.iter().map(|(key, value)| Ok((key.clone(), Self::parse(value, seen)?)));
                Self::Object(members.collect::<Result<_, String>>()?)
            }
            plain => Self::Plain(plain.clone()),
        })
    }

    /// Without the members whose placeholders are null.
    pub(crate) fn without_absent(&self, vars: &Vars) -> Result<Value, Fault> {
        match self {
            Self::Array(items) => items.iter().map(|item| item.without_absent(vars)).collect(),
            Self::Object(members) => members
                .iter()
                .filter_map(|(key, member)| match (member, member.without_absent(vars)) {
                    (Self::Text(_), Ok(Value::Null)) => None,
                    (_, value) => Some(value.map(|value| (key.clone(), value))),
                })
                .collect(),
            other => other.value(vars),
        }
    }

    pub(crate) fn value(&self, vars: &Vars) -> Result<Value, Fault> {
        match self {
            Self::Plain(value) => Ok(value.clone()),
            Self::Text(template) => template.value(vars),
            Self::Array(items) => items.iter().map(|item| item.value(vars)).collect(),
            Self::Object(members) => members.iter().map(|(key, value)| Ok((key.clone(), value.value(vars)?))).collect(),
        }
    }
}
