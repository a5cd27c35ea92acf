//! A policy's settings for provenance and for content.

use std::sync::Arc;

use content::{Redactor, Screen, words};
use regex::RegexSet;
use serde_json::Value;

use crate::OnInjection;

#[derive(Clone)]
pub struct Content {
    pub max_result_tokens: u64,
    pub on_oversize: crate::OnOversize,
    pub on_injection: OnInjection,
    pub screen: Arc<Screen>,
    pub redactor: Option<Arc<Redactor>>,
    pub has_boundary: bool,
}

impl Content {
    /// Whether a mask would often break `schema`, which is JSON text.
    pub fn may_break(&self, schema: &str) -> bool {
        let has = |words: &[&str]| words.iter().any(|word| schema.contains(&format!("\"{word}\"")));
        let breaks = |redactor: &Redactor| {
            has(&["format", "pattern", "maxLength"])
                || redactor.has_fields() && has(&["integer", "number", "enum", "const"])
        };
        self.redactor.as_deref().is_some_and(breaks)
    }
}

/// One of a tool's `targets`.
pub struct Target {
    pub name: String,
    pub(crate) keys: Vec<String>,
}

impl Target {
    /// The argument that holds it.
    pub fn argument(&self) -> &str {
        self.keys.first().map_or("", String::as_str)
    }

    /// Its values in `args`, without empty ones.
    pub fn values(&self, args: &Value) -> Vec<String> {
        let mut found = Vec::new();
        collect(args, &self.keys, &mut found);
        found.retain(|value| !value.trim().is_empty());
        found
    }
}

/// What is not laid out as the path says counts whole, since the tool may take it all the same.
fn collect(value: &Value, keys: &[String], found: &mut Vec<String>) {
    match (value, keys.split_first()) {
        (Value::Array(items), _) => items.iter().for_each(|item| collect(item, keys, found)),
        (Value::Object(members), Some((key, rest))) => {
            let named = members
                .iter()
                .filter(|(name, _)| key == "*" || content::json::fold_case(name) == content::json::fold_case(key));
            named.for_each(|(_, member)| collect(member, rest, found));
        }
        (Value::Object(members), None) => {
            for (name, member) in members {
                // In a map from addresses to amounts, the keys are the targets.
                found.extend(
                    (!name.bytes().all(|byte| byte.is_ascii_alphabetic() || byte == b'_')).then(|| name.clone()),
                );
                collect(member, keys, found);
            }
        }
        (Value::String(text), _) => found.push(text.clone()),
        (Value::Number(number), _) => found.push(number.to_string()),
        _ => {}
    }
}

/// The keys of `a.b[*].c`. Lists need no mention.
pub(crate) fn keys(path: &str) -> Result<Vec<String>, String> {
    let keys = Vec::from_iter(path.replace("[*]", "").replace("[]", "").split('.').map(String::from));
    let is_sound = keys.iter().all(|key| !key.is_empty() && !key.contains(['[', ']']));
    if is_sound {
        Ok(keys)
    } else {
        Err(format!("`{path}` is not a path; write one such as `items.sku`, which covers every item of a list"))
    }
}

#[derive(Default)]
pub struct KnownTargets(pub(crate) RegexSet);

impl KnownTargets {
    /// Before the first `/` of a pattern, `*` stands for part of one name, so that it cannot take in another host or address.
    pub(crate) fn regex(pattern: &str) -> Result<String, String> {
        let pattern = words::canonical(pattern.trim()).filter(|pattern| pattern.contains(|char| char != '*'));
        let pattern = pattern.ok_or("this would vouch for everything; `provenance: off` says that")?;
        let (name, path) = pattern.split_at(pattern.find('/').unwrap_or(pattern.len()));
        let spell = |text: &str, star| Vec::from_iter(text.split('*').map(regex::escape)).join(star);
        let (path, below) = path.strip_suffix("/*").map_or((path, ""), |folder| (folder, r"(?:/[^\s,;\\]*)?"));
        Ok(format!("^{}{}{below}$", spell(name, r"[0-9a-z_.+'\-[^\x00-\x7f\s]]*"), spell(path, r"[^\s,;\\]*")))
    }

    pub fn has(&self, value: &str) -> bool {
        // `docs.example.com/x@evil.com` is an address at evil.com.
        let misleads = |word: &str| {
            value.contains("..")
                || word.to_ascii_lowercase().contains("%2e")
                || word.contains('@') && word.contains('/') && !value.contains("://")
        };
        !self.0.is_empty()
            && words::canonical(value.trim()).is_some_and(|word| self.0.is_match(&word) && !misleads(&word))
    }
}

/// What a call's risk is made of. The parts add up to 100 at most.
#[derive(Clone, Copy, Default)]
pub struct Risk {
    pub is_tainted: bool,
    pub parts: [(&'static str, u32); 5],
}

impl Risk {
    pub fn score(&self) -> u32 {
        self.parts.iter().map(|(_, points)| points).sum()
    }
}
