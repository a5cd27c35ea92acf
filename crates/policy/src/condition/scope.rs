//! Hands a call to CEL by reference. CEL asks for the longest dotted name first, so usually only the
//! leaf that a condition reads is converted.

use std::{collections::HashMap, sync::OnceLock};

use cel::{
    common::{
        types::{CelBool, CelDouble, CelInt, CelList, CelMap, CelMapKey, CelNull, CelString, CelTimestamp, CelUInt},
        value::{CowVal, Val},
    },
    context::VariableResolver,
};
use chrono::DateTime;
use serde_json::Value;

use crate::vars::{CALLER_FIELDS, Found, RISK_FIELDS, TOOL_FIELDS, Vars};

pub(super) struct Scope<'a> {
    vars: &'a Vars<'a>,
    /// Kept, so that reading them inside a loop does not convert them each time round.
    args: OnceLock<Box<dyn Val + 'a>>,
    claims: OnceLock<Box<dyn Val + 'a>>,
}

impl<'a> Scope<'a> {
    pub(super) fn new(vars: &'a Vars<'a>) -> Self {
        Self { vars, args: OnceLock::new(), claims: OnceLock::new() }
    }

    fn record(&self, root: &str, fields: &[&'static str]) -> Box<dyn Val + 'a> {
        map(fields.iter().filter_map(|field| Some((*field, convert(self.vars.field(root, field)?)))))
    }
}

impl VariableResolver for Scope<'_> {
    fn resolve<'b>(&'b self, name: &str) -> Option<CowVal<'b, 'b>> {
        Some(CowVal::Owned(match name {
            "args" => {
                return self.vars.args.map(|args| CowVal::Borrowed(self.args.get_or_init(|| json(args)).as_ref() as _));
            }
            "caller.claims" => {
                return Some(CowVal::Borrowed(self.claims.get_or_init(|| json(&self.vars.caller.claims)).as_ref()));
            }
            "caller" => self.record("caller", &CALLER_FIELDS),
            "risk" => self.record("risk", &RISK_FIELDS),
            "tool" => self.record("tool", &TOOL_FIELDS),
            // A listing outlives the moment, so for one the time is as unknown as the arguments.
            "now" if self.vars.args.is_none() => return None,
            "now" => Box::new(CelTimestamp::from(DateTime::from_timestamp_micros(self.vars.now_us)?.fixed_offset())),
            path => match self.vars.find(path)? {
                Found::Json(Value::Array(_) | Value::Object(_)) => return None,
                leaf => convert(leaf),
            },
        }))
    }
}

fn convert(found: Found<'_>) -> Box<dyn Val + '_> {
    match found {
        Found::Text(text) => Box::new(CelString::from(text)),
        Found::Texts(texts) => {
            Box::new(CelList::from(texts.iter().map(|text| convert(Found::Text(text))).collect::<Vec<_>>()))
        }
        Found::Count(count) => Box::new(CelInt::from(i64::from(count))),
        Found::Flag(flag) => Box::new(CelBool::from(flag)),
        Found::Json(value) => json(value),
    }
}

fn json(value: &Value) -> Box<dyn Val + '_> {
    match value {
        Value::Null => Box::new(CelNull),
        Value::Bool(value) => Box::new(CelBool::from(*value)),
        // `int` wherever it fits: CEL will not add an `int` literal to a `uint`.
        Value::Number(number) => match (number.as_i64(), number.as_u64()) {
            (Some(int), _) => Box::new(CelInt::from(int)),
            (_, Some(uint)) => Box::new(CelUInt::from(uint)),
            _ => Box::new(CelDouble::from(number.as_f64().unwrap_or(f64::NAN))),
        },
        Value::String(text) => convert(Found::Text(text)),
        Value::Array(items) => Box::new(CelList::from(items.iter().map(json).collect::<Vec<_>>())),
        Value::Object(members) => map(members.iter().map(|(key, value)| (key.as_str(), json(value)))),
    }
}

fn map<'a>(members: impl Iterator<Item = (&'a str, Box<dyn Val + 'a>)>) -> Box<dyn Val + 'a> {
    Box::new(CelMap::from(members.map(|(key, value)| (CelMapKey::from(key), value)).collect::<HashMap<_, _>>()))
}
