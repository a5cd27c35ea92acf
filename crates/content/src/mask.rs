//! Keeps secrets out of records: known credentials, well-known token shapes, and values that stand
//! under a name such as `password`.

use std::{borrow::Cow, sync::LazyLock};

use aho_corasick::{AhoCorasick, MatchKind};
use regex::Regex;
use serde_json::{Value, value::RawValue};

use crate::{
    head,
    json::{self, Object},
};

pub const MASK: &str = "[masked]";

/// Shorter credentials would mask ordinary words.
const SHORTEST_CREDENTIAL: usize = 6;
const LONGEST_SECRET: usize = 1024;
/// Of one call.
const MAX_PASSING: usize = 16;

/// How a secret's name ends, in lower case and without separators.
const SECRET_ENDINGS: &[&str] =
    &["pwd", "token", "apikey", "accesskey", "privatekey", "authorization", "credential", "credentials", "cookie"];

/// What makes a name a secret's wherever it stands in it.
#[expect(clippy::expect_used, reason = "the pattern is a constant, and the tests compile it")]
static SECRET_WORDS: LazyLock<Regex> =
    LazyLock::new(|| Regex::new("(?i-u:passw(?:or)?d|passphrase|secret)|密码|口令").expect("a valid pattern"));

/// Group 1, where a pattern has one, is the part to mask.
const SHAPES: &[&str] = &[
    r"eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*",
    r"pawl_[a-z]+_[\w.-]{20,}",
    r"(?:AKIA|ASIA)[0-9A-Z]{16}",
    r"gh[pousr]_\w{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}|npm_\w{30,}|hf_\w{30,}",
    r"\bsk-[\w-]{20,}|[sr]k_(?:live|test)_\w{16,}|whsec_\w{20,}",
    r"xox[abeprs]-[\w-]{10,}",
    r"AIza[\w-]{35}",
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----(?u:(?s).*?)(?:-----END [A-Z ]*PRIVATE KEY-----|$)",
];
const SHAPES_IN_CONTEXT: &[&str] = &[
    r"(?:[Bb]earer|BEARER) +([\w.~+/=-]{16,})",
    r"--(?:password|secret|token|api-key) +(?u:([^\s-]\S*))",
    r"[Aa]uthorization: *Basic +([\w+/=]{8,})",
    r"://[\w.%-]*:((?u:[^\s/@])+)@",
    r#"(?i:password|passwd|passphrase|secret|token|api[_-]?key|(?:access|secret|private)[_-]?key)\\?["']? *[=:] *\\?(?u:"([^"]+)|'([^']+)|([^\s"'&,;]+))"#,
];

#[expect(clippy::expect_used, reason = "the patterns are constants, and the tests compile them")]
static PATTERNS: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(&format!("(?-u){}", [SHAPES, SHAPES_IN_CONTEXT].concat().join("|"))).expect("valid patterns")
});

/// Whether a value under this key or header name is a secret.
pub fn is_secret_name(name: &str) -> bool {
    let folded =
        name.bytes().rev().filter(|byte| !matches!(byte, b'_' | b'-' | b' ')).map(|byte| byte.to_ascii_lowercase());
    let last = folded.clone().next();
    let mut candidates = SECRET_ENDINGS.iter().filter(|ending| ending.bytes().last() == last);
    candidates.any(|ending| folded.clone().take(ending.len()).eq(ending.bytes().rev())) || SECRET_WORDS.is_match(name)
}

/// Whether `object` is such as `{"name": "password", "value": …}`.
fn names_a_secret(object: &Value) -> bool {
    object.get("value").is_some()
        && ["name", "key"].iter().filter_map(|key| object.get(key)?.as_str()).any(is_secret_name)
}

/// Adds the texts in `value` that are secrets by their names, so that they can be masked where they come back.
pub fn find_secrets(value: &Value, is_named: bool, found: &mut Vec<String>) {
    match value {
        Value::String(text) if is_named && found.len() < MAX_PASSING && text.len() <= LONGEST_SECRET => {
            found.push(text.clone())
        }
        Value::Array(items) => items.iter().for_each(|item| find_secrets(item, is_named, found)),
        Value::Object(members) => {
            members.iter().for_each(|(key, member)| find_secrets(member, hides(value, key), found));
        }
        _ => {}
    }
}

fn hides(object: &Value, key: &str) -> bool {
    is_secret_name(key) || key == "value" && names_a_secret(object)
}

#[derive(Clone, Default)]
pub struct Masker {
    credentials: Option<AhoCorasick>,
    /// The secrets of one call, which are too few to be worth an automaton.
    passing: Vec<String>,
}

impl Masker {
    pub fn new<'a>(credentials: impl IntoIterator<Item = &'a str>) -> Result<Self, aho_corasick::BuildError> {
        let long: Vec<_> = credentials.into_iter().filter(|secret| secret.len() >= SHORTEST_CREDENTIAL).collect();
        let build = || AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(&long);
        Ok(Self { credentials: (!long.is_empty()).then(build).transpose()?, passing: Vec::new() })
    }

    /// This, and `secrets` too.
    pub fn and(&self, secrets: &[String]) -> Cow<'_, Self> {
        let mut masker = Cow::Borrowed(self);
        for secret in secrets.iter().filter(|secret| secret.len() >= SHORTEST_CREDENTIAL) {
            masker.to_mut().passing.push(secret.clone());
        }
        masker
    }

    /// Masks a text that may be JSON, and of which only about the first `max` bytes are wanted.
    /// Also returns whether it is whole.
    pub fn excerpt<'a>(&self, text: &'a str, max: usize) -> (Cow<'a, str>, bool) {
        if text.len() <= max {
            let parsed =
                Some(text).filter(|text| text.trim_start().starts_with(['{', '['])).map(|text| json::parse(text, 64));
            return (if let Some(Ok(value)) = parsed { self.json(text, &value) } else { self.text(text) }, true);
        }
        // Cut after masking, or half of a secret could be left.
        let mut head = self.text(head(text, max + LONGEST_SECRET)).into_owned();
        head.truncate(head.floor_char_boundary(head.len().saturating_sub(LONGEST_SECRET).min(max)));
        (head.into(), false)
    }

    pub fn text<'a>(&self, text: &'a str) -> Cow<'a, str> {
        if !self.text_has_secret(text) {
            return text.into();
        }
        let known = self.credentials.iter().flat_map(|known| known.find_iter(text)).map(|found| found.range());
        let shaped = PATTERNS.captures_iter(text).filter_map(|found| Some(found.iter().flatten().last()?.range()));
        let passing =
            self.passing.iter().flat_map(|secret| text.match_indices(secret)).map(|(at, found)| at..at + found.len());
        let mut spans: Vec<_> = known.chain(shaped).chain(passing).collect();
        spans.sort_by_key(|span| span.start);
        let (mut masked, mut done) = (String::new(), 0);
        for span in spans {
            if let Some(before) = text.get(done..span.start) {
                masked.extend([before, MASK]);
            }
            done = done.max(span.end);
        }
        masked.extend(text.get(done..));
        masked.into()
    }

    /// Masks `json`, whose parsed form is `value`. What holds no secret keeps its bytes.
    pub fn json<'a>(&self, json: &'a str, value: &Value) -> Cow<'a, str> {
        if self.has_secret(value) {
            self.rewrite(json, value).unwrap_or_else(|| json::quote(MASK)).into()
        } else {
            json.into()
        }
    }

    fn text_has_secret(&self, text: &str) -> bool {
        text.len() >= SHORTEST_CREDENTIAL
            && (self.credentials.as_ref().is_some_and(|known| known.is_match(text))
                || PATTERNS.is_match(text)
                || self.passing.iter().any(|secret| text.contains(secret)))
    }

    fn has_secret(&self, value: &Value) -> bool {
        match value {
            Value::String(text) => self.text_has_secret(text),
            Value::Array(items) => items.iter().any(|item| self.has_secret(item)),
            Value::Object(members) => {
                names_a_secret(value)
                    || members
                        .iter()
                        .any(|(key, value)| is_secret_name(key) || self.text_has_secret(key) || self.has_secret(value))
            }
            _ => false,
        }
    }

    /// `None` where the whole value must go.
    fn rewrite(&self, json: &str, value: &Value) -> Option<String> {
        match value {
            Value::String(text) => Some(json::quote(&self.text(text))),
            Value::Array(values) => {
                let items: Vec<&RawValue> = serde_json::from_str(json).ok()?;
                let items: Vec<_> =
                    items.iter().zip(values).map(|(item, value)| self.json(item.get(), value)).collect();
                Some(format!("[{}]", items.join(",")))
            }
            _ => {
                let mut object = Object::parse(json).ok()?;
                object.retain(|key| !self.text_has_secret(key));

                object.edit(|key, json| match value.get(key) {
                    Some(member) if !hides(value, key) => Some(self.json(json, member).into_owned()),
                    _ => Some(json::quote(MASK)),
                });
                Some(object.text().into_owned())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn masked(json: &str) -> String {
        Masker::new(["shop-key-123"]).unwrap().json(json, &json::parse(json, 64).unwrap()).into_owned()
    }

    #[test]
    fn values_under_secret_names_go_whole() {
        assert_eq!(
            masked(r#"{"n":1.50,"db":[{"New_Password":{"a":1},"X-Api-Key":7}],"max_tokens":5,"登录密码":"x"}"#),
            r#"{"n":1.50,"db":[{"New_Password":"[masked]","X-Api-Key":"[masked]"}],"max_tokens":5,"登录密码":"[masked]"}"#
        );
    }

    #[test]
    fn a_secret_is_known_by_any_part_of_its_name_or_by_its_neighbour() {
        let json = r#"{"password2":"x","secret_value":"x","env":[{"name":"DB_PASSWORD","value":"x"}],"run":"db --password x -v"}"#;
        assert_eq!(masked(json), json.replace('x', MASK));
    }

    #[test]
    fn credentials_are_found_behind_escapes_and_in_keys() {
        assert_eq!(masked(r#"{"note":"a \u0073hop-key-123 b","shop-key-123":1}"#), r#"{"note":"a [masked] b"}"#);
    }

    #[test]
    fn shapes_lose_only_their_secret() {
        let token = format!("ghp_{}", "a1".repeat(18));
        for (text, expected) in [
            (format!("用 {token} 推送"), "用 [masked] 推送"),
            ("postgres://app:hünter2@db/x".into(), "postgres://app:[masked]@db/x"),
            ("curl -H 'Authorization: Bearer abcdefghij0123456789'".into(), "curl -H 'Authorization: Bearer [masked]'"),
            (r#"{"password": "two words", "a": 1}"#.into(), r#"{"password": "[masked]", "a": 1}"#),
            ("?api_key=abc&page=2".into(), "?api_key=[masked]&page=2"),
            ("eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.c2ln end".into(), "[masked] end"),
            ("-----BEGIN RSA PRIVATE KEY-----\nMIIE\n-----END RSA PRIVATE KEY-----.".into(), "[masked]."),
        ] {
            assert_eq!(Masker::default().text(&text), expected);
        }
    }

    #[test]
    fn ordinary_text_is_left_alone() {
        let json =
            r#"{ "q": "reset the password of task-force-for-the-northern-region, see https://example.com:8080/a@b" }"#;
        assert_eq!(masked(json), json);
    }
}
