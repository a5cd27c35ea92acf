//! What conditions and templates can see of a call.

use identity::Caller;
use serde_json::Value;

use crate::{Risk, Tool, diagnostic::unknown};

#[derive(Clone, Copy)]
pub struct Vars<'a> {
    pub caller: &'a Caller,
    /// The token's client id, else the source address.
    pub client: &'a str,
    /// The tool's name as it was called, which under a glob is not the entry's.
    pub name: &'a str,
    pub tool: &'a Tool,
    /// Of this call.
    pub effect: crate::Effect,
    /// After `set_args`. `None` while listing tools.
    pub args: Option<&'a Value>,
    /// Microseconds since the Unix epoch.
    pub now_us: i64,
    /// In a replay, the paths of the values that the record lacks, such as `args.password`.
    pub unknown: &'a [String],
    /// Once the ledger has been asked.
    pub risk: Option<&'a Risk>,
}

/// Why a condition, template or amount has no value for this call.
#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    /// Never holds the value of an argument.
    pub message: String,
    /// Other arguments could mend it.
    pub in_arguments: bool,
    /// It needs one of [`Vars::unknown`].
    pub is_unknown: bool,
}

pub(crate) const ONLY_FOR_APPROVAL: &str = "`risk` is known only to conditions that ask for approval";
pub(crate) const CALLER_FIELDS: [&str; 8] =
    ["user", "tenant", "agent", "client", "roles", "scopes", "delegation_depth", "claims"];
pub(crate) const RISK_FIELDS: [&str; 2] = ["score", "tainted"];
pub(crate) const TOOL_FIELDS: [&str; 3] = ["name", "effect", "upstream"];

#[derive(Clone, Copy)]
pub(crate) enum Found<'a> {
    Text(&'a str),
    Texts(&'a [String]),
    Count(u32),
    Flag(bool),
    Json(&'a Value),
}

impl<'a> Vars<'a> {
    /// Fails if the value at `path` is, holds or lies within one that is unknown.
    pub fn require_known(&self, path: &str) -> Result<(), Fault> {
        let within = |inner: &str, outer: &str| {
            inner.strip_prefix(outer).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        };
        match self.unknown.iter().find(|unknown| within(path, unknown) || within(unknown, path)) {
            Some(unknown) => {
                Err(Fault { message: format!("the record lacks `{unknown}`"), in_arguments: false, is_unknown: true })
            }
            None => Ok(()),
        }
    }

    /// The value at a dotted path such as `caller.claims.region`.
    pub(crate) fn find(&self, path: &str) -> Option<Found<'a>> {
        let mut keys = path.split('.');
        let json = match keys.next()? {
            "args" => self.args?,
            root => match (root, keys.next()?) {
                ("caller", "claims") => &self.caller.claims,
                (root, field) => return self.field(root, field).filter(|_| keys.next().is_none()),
            },
        };
        keys.try_fold(json, |value, key| value.get(key)).map(Found::Json)
    }

    pub(crate) fn field(&self, root: &str, field: &str) -> Option<Found<'a>> {
        Some(match (root, field) {
            ("caller", "user") => Found::Text(&self.caller.user),
            ("caller", "tenant") => Found::Text(&self.caller.tenant),
            ("caller", "agent") => Found::Text(&self.caller.agent),
            ("caller", "client") => Found::Text(self.client),
            ("caller", "roles") => Found::Texts(&self.caller.roles),
            ("caller", "scopes") => Found::Texts(&self.caller.scopes),
            ("caller", "delegation_depth") => Found::Count(self.caller.delegation_depth),
            ("caller", "claims") => Found::Json(&self.caller.claims),
            ("risk", "score") => Found::Count(self.risk?.score()),
            ("risk", "tainted") => Found::Flag(self.risk?.is_tainted),
            ("tool", "name") => Found::Text(self.name),
            ("tool", "effect") => Found::Text(self.effect.name()),
            ("tool", "upstream") => Found::Text(self.tool.upstream.as_deref().unwrap_or_default()),
            _ => return None,
        })
    }
}

/// Checks that a path, given as its keys, can exist.
pub(crate) fn check_path(keys: &[&str]) -> Result<(), String> {
    match keys {
        ["caller", field, ..] if !CALLER_FIELDS.contains(field) => {
            Err(unknown("field of `caller`", field, CALLER_FIELDS))
        }
        ["tool", field, ..] if !TOOL_FIELDS.contains(field) => Err(unknown("field of `tool`", field, TOOL_FIELDS)),
        ["caller", "claims", ..] | ["args", ..] | ["now"] | ["caller" | "tool"] | ["caller" | "tool", _] | [] => Ok(()),
        [root @ ("caller" | "tool"), field, ..] => Err(format!("`{root}.{field}` has no fields")),
        ["risk", ..] => Err(ONLY_FOR_APPROVAL.into()),
        ["now", ..] => Err("`now` has no fields; use a method such as `now.getHours()`".into()),
        [root, ..] => Err(unknown("variable", root, ["caller", "tool", "args", "now"])),
    }
}
