//! Keeps secrets out of records: known credentials, well-known token shapes, and values that stand
//! under a name such as `password`.

use std::{borrow::Cow, ops::Range};

use aho_corasick::{AhoCorasick, MatchKind};
use serde_json::Value;

use crate::{
    head, is_secret_name,
    json::{self, Object},
    secrets,
    sketch::Sketch,
    splice,
};

pub const MASK: &str = "[masked]";

/// Shorter credentials would mask ordinary words.
const SHORTEST_CREDENTIAL: usize = 6;
const LONGEST_SECRET: usize = 1024;
/// How often JSON may lie in a string of JSON. Each layer is held whole while the next is read.
pub(crate) const LAYERS: u8 = 8;
/// Of one call.
const MAX_PASSING: usize = 16;

/// Of `{"name": "password", "value": …}`, whether `key` is that of the name.
pub(crate) fn holds_name(key: &str) -> bool {
    key.eq_ignore_ascii_case("name") || key.eq_ignore_ascii_case("key")
}

pub(crate) fn holds_value(key: &str) -> bool {
    key.eq_ignore_ascii_case("value")
}

fn names_a_secret(object: &Value) -> bool {
    let members = || object.as_object().into_iter().flatten();
    members().any(|(key, _)| holds_value(key))
        && members().any(|(key, name)| holds_name(key) && name.as_str().is_some_and(is_secret_name))
}

/// `secret` as it is, and as JSON writers spell it: in a string, and in JSON that is itself in a string.
fn spellings(secret: &str) -> Vec<String> {
    if secret.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_. ".contains(&byte)) {
        return vec![secret.into()];
    }
    let inner =
        |text: &str| json::quote(text).get(1..).and_then(|it| it.strip_suffix('"')).unwrap_or_default().to_owned();
    let escaping = |also: &str, is_upper: bool| {
        String::from_iter(inner(secret).encode_utf16().map(|unit| match u8::try_from(unit).map(char::from) {
            Ok('/') if also.contains('/') => r"\/".into(),
            Ok(plain) if plain.is_ascii() && !also.contains(plain) => plain.to_string(),
            _ if is_upper => format!("\\u{unit:04X}"),
            _ => format!("\\u{unit:04x}"),
        }))
    };
    // Python, PHP, Go, Gson and .NET.
    let others = [("", false), ("/", false), ("&<>", false), ("&<>='", false), ("&<>+'`", true)];
    let once = others.into_iter().map(|(also, is_upper)| escaping(also, is_upper)).chain([inner(secret)]);
    let mut all = Vec::from_iter(once.flat_map(|once| [inner(&once), once]).chain([secret.into()]));
    all.sort_unstable();
    all.dedup();
    all
}

/// Adds the texts in `value` that are secrets by their names, so that they can be masked where they come back.
pub fn find_secrets(value: &Value, found: &mut Vec<String>) {
    add_secrets(value, false, LAYERS, found);
}

fn add_secrets(value: &Value, is_named: bool, layers: u8, found: &mut Vec<String>) {
    match value {
        Value::String(text) if is_named && found.len() < MAX_PASSING && text.len() <= LONGEST_SECRET => {
            found.push(text.clone())
        }
        Value::Number(number) if is_named && found.len() < MAX_PASSING => found.push(number.to_string()),
        Value::String(text) if layers > 0 => {
            nested(text).iter().for_each(|value| add_secrets(value, false, layers - 1, found))
        }
        Value::Array(items) => items.iter().for_each(|item| add_secrets(item, is_named, layers, found)),
        Value::Object(members) => {
            members.iter().for_each(|(key, member)| add_secrets(member, is_named || hides(value, key), layers, found));
        }
        _ => {}
    }
}

/// The object or list that a text holds, as the results of most tools do.
fn nested(text: &str) -> Option<Value> {
    json::parse(Some(text).filter(|text| json::may_be_structure(text))?, 64).ok()
}

fn hides(object: &Value, key: &str) -> bool {
    is_secret_name(key) || holds_value(key) && names_a_secret(object)
}

#[derive(Clone, Default)]
pub struct Masker {
    credentials: Option<AhoCorasick>,
    /// The secrets of one call, which are too few to be worth an automaton.
    passing: Vec<String>,
}

impl Masker {
    pub fn new<'a>(credentials: impl IntoIterator<Item = &'a str>) -> Result<Self, aho_corasick::BuildError> {
        let long: Vec<_> =
            credentials.into_iter().filter(|secret| secret.len() >= SHORTEST_CREDENTIAL).flat_map(spellings).collect();
        let build = || AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(&long);
        Ok(Self { credentials: (!long.is_empty()).then(build).transpose()?, passing: Vec::new() })
    }

    /// This, and `secrets` too.
    pub fn and(&self, secrets: &[String]) -> Cow<'_, Self> {
        let mut masker = Cow::Borrowed(self);
        for secret in secrets.iter().filter(|secret| secret.len() >= SHORTEST_CREDENTIAL) {
            masker.to_mut().passing.extend(spellings(secret));
        }
        masker
    }

    /// Masks a text that may be JSON, and of which only about the first `max` bytes are wanted.
    /// Also returns whether it is whole.
    pub fn excerpt<'a>(&self, text: &'a str, max: usize) -> (Cow<'a, str>, bool) {
        if text.len() <= max {
            return (nested(text).map_or_else(|| self.text(text), |value| self.json(text, &value)), true);
        }
        // Cut after masking, or half of a secret could be left.
        let margin = if text.len() > max + LONGEST_SECRET { LONGEST_SECRET } else { 0 };
        let mut head = self.text(head(text, max + LONGEST_SECRET)).into_owned();
        head.truncate(head.floor_char_boundary(head.len().saturating_sub(margin).min(max)));
        (head.into(), false)
    }

    pub fn text<'a>(&self, text: &'a str) -> Cow<'a, str> {
        if !self.text_has_secret(text) {
            return text.into();
        }
        let spans = self.known(text).chain(secrets::find(text)).map(|span| (span, ()));
        splice(text, spans.collect(), |_, ()| MASK.into()).into()
    }

    /// Where the credentials that it knows stand in `text`.
    pub(crate) fn known<'a>(&'a self, text: &'a str) -> impl Iterator<Item = Range<usize>> {
        let known = self.credentials.iter().flat_map(move |known| known.find_iter(text)).map(|found| found.range());
        known.chain(
            self.passing.iter().flat_map(|secret| text.match_indices(secret)).map(|(at, found)| at..at + found.len()),
        )
    }

    /// Masks `json`, whose parsed form is `value`. What holds no secret keeps its bytes.
    pub fn json<'a>(&self, json: &'a str, value: &Value) -> Cow<'a, str> {
        self.layer(json, value, LAYERS)
    }

    /// What lies more than `layers` deep is masked whole.
    fn layer<'a>(&self, json: &'a str, value: &Value, layers: u8) -> Cow<'a, str> {
        if self.has_secret(value, layers) {
            self.rewrite(json, value, layers).unwrap_or_else(|| json::quote(MASK)).into()
        } else {
            json.into()
        }
    }

    /// True only if it would not change the text. It errs on the other side, and is quick.
    pub(crate) fn leaves(&self, sketch: &Sketch) -> bool {
        let (text, found) = (sketch.text, secrets::find_in(sketch));
        let hides_behind_escapes = || {
            let mut is_found = false;
            json::walk(text, |scalar| {
                is_found =
                    is_found || json::has_escapes(scalar.json) && self.has_secret(&scalar.text().into(), LAYERS - 1);
                None
            });
            is_found
        };
        // A number can be spelt in several ways.
        let may_hide =
            || found.may_have_names || !self.passing.is_empty() || json::has_escapes(text) && hides_behind_escapes();
        text.len() >= secrets::SHORT
            && found.spans.is_empty()
            && self.known(text).next().is_none()
            && !(json::may_be_structure(text) && may_hide())
    }

    /// The same for `json`, given that it [leaves](Self::leaves) the values at `spans`.
    pub(crate) fn leaves_the_rest(&self, json: &str, spans: Vec<(Range<usize>, ())>) -> bool {
        nested(&splice(json, spans, |_, ()| "null".into())).is_some_and(|rest| !self.has_secret(&rest, LAYERS))
    }

    fn text_has_secret(&self, text: &str) -> bool {
        text.len() >= SHORTEST_CREDENTIAL
            && (self.credentials.as_ref().is_some_and(|known| known.is_match(text))
                || secrets::is_in(text)
                || self.passing.iter().any(|secret| text.contains(secret)))
    }

    fn has_secret(&self, value: &Value, layers: u8) -> bool {
        match value {
            Value::String(text) => {
                self.text_has_secret(text)
                    || nested(text).is_some_and(|value| layers == 0 || self.has_secret(&value, layers - 1))
            }
            Value::Number(number) => !self.passing.is_empty() && self.passing.contains(&number.to_string()),
            Value::Array(items) => items.iter().any(|item| self.has_secret(item, layers)),
            Value::Object(members) => {
                names_a_secret(value)
                    || members.iter().any(|(key, value)| {
                        is_secret_name(key) || self.text_has_secret(key) || self.has_secret(value, layers)
                    })
            }
            _ => false,
        }
    }

    /// `None` where the whole value must go.
    fn rewrite(&self, json: &str, value: &Value, layers: u8) -> Option<String> {
        match value {
            Value::String(text) => Some(json::quote(&match nested(text) {
                Some(value) => self.layer(text, &value, layers.checked_sub(1)?),
                None => self.text(text),
            })),
            Value::Array(values) => Some(json::list(
                json::items(json).into_iter().zip(values).map(|(item, value)| self.layer(item, value, layers)),
            )),
            _ => {
                let mut object = Object::parse(json).ok()?;
                object.retain(|key| !self.text_has_secret(key));

                object.edit(|key, json| match value.get(key) {
                    Some(member) if !hides(value, key) => Some(self.layer(json, member, layers).into_owned()),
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
        let json = r#"{"password2":"x","a_p_i_key":"x","secret_value":"x","env":[{"name":"DB_PASSWORD","value":"x"}],"run":"db --password x -v"}"#;
        assert_eq!(masked(json), json.replace('x', MASK));
    }

    #[test]
    fn a_text_of_any_length_keeps_its_head_and_a_name_of_any_case_counts() {
        for length in [201, 1224, 1225, 5000] {
            assert_eq!(Masker::default().excerpt(&"a ".repeat(5000)[..length], 200).0.len(), 200);
        }
        assert!(!masked(r#"{"Name":"/db/password","Value":"hunter2"}"#).contains("hunter2"));
    }

    #[test]
    fn credentials_are_found_behind_escapes_and_in_keys() {
        assert_eq!(masked(r#"{"note":"a \u0073hop-key-123 b","shop-key-123":1}"#), r#"{"note":"a [masked] b"}"#);
    }

    #[test]
    fn json_within_a_string_is_masked_by_its_names() {
        let inner = r#"{"pwd":"x","credentials":{"a":"x"},"env":[{"name":"DB_PASSWORD","value":"x"}],"n":1}"#;
        let expected =
            r#"{"pwd":"[masked]","credentials":"[masked]","env":[{"name":"DB_PASSWORD","value":"[masked]"}],"n":1}"#;
        assert_eq!(masked(&json::quote(inner)), json::quote(expected));
    }

    #[test]
    fn the_secrets_of_a_call_are_masked_however_they_come_back() {
        let mut secrets = Vec::new();
        find_secrets(&serde_json::json!({"credentials": {"key": "one-ä\"two"}, "pwd": 918273645}), &mut secrets);
        let echo = r#"{"text":"no one-ä\"two or one-\\u00e4\\\"two","pin":918273645,"n":7}"#;
        assert_eq!(
            Masker::default().and(&secrets).excerpt(echo, 1000).0,
            r#"{"text":"no [masked] or [masked]","pin":"[masked]","n":7}"#
        );
    }

    #[test]
    fn shapes_lose_only_their_secret() {
        let token = format!("ghp_{}", "a1".repeat(18));
        for (text, expected) in [
            (format!("用 {token} 推送"), "用 [masked] 推送"),
            ("postgres://app:hünter2@db/x".into(), "postgres://app:[masked]@db/x"),
            ("curl -H 'Authorization: Bearer abcdefghij0123456789'".into(), "curl -H 'Authorization: Bearer [masked]'"),
            (r#"{"password": "two words", "a": 1}"#.into(), r#"{"password": "[masked]", "a": 1}"#),
            (r#"curl -H "Cookie: a=1; b=2" 密码：abc，好"#.into(), r#"curl -H "Cookie: [masked]" 密码：[masked]，好"#),
            (
                r#"got {'secret_value': 'a\'b', 'pwd': "c\"d"}"#.into(),
                r#"got {'secret_value': '[masked]', 'pwd': "[masked]"}"#,
            ),
            ("?api_key=abc&page=2".into(), "?api_key=[masked]&page=2"),
            ("eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.c2ln end".into(), "[masked] end"),
            ("-----BEGIN RSA PRIVATE KEY-----\nMIIE\n-----END RSA PRIVATE KEY-----.".into(), "[masked]."),
        ] {
            assert_eq!(Masker::default().text(&text), expected);
        }
    }

    #[test]
    fn a_long_password_or_an_aligned_value_is_masked_in_a_long_text_too() {
        let prose = "and so on ".repeat(40);
        for line in [
            format!("postgres://app:{}@db/x", "Leak".repeat(100)),
            format!("api_key{}= Leak123", " ".repeat(90)),
            format!("name: DB_PASSWORD\n{}value: Leak123", " ".repeat(20)),
        ] {
            for json in
                [serde_json::json!([line, prose]), serde_json::json!({"text": format!("{prose}{line} {prose}")})]
            {
                assert!(!Masker::default().excerpt(&json.to_string(), 9000).0.contains("Leak"), "{json}");
            }
        }
    }

    #[test]
    fn ordinary_text_is_left_alone() {
        let json =
            r#"{ "q": "reset the password of task-force-for-the-northern-region, see https://example.com:8080/a@b" }"#;
        assert_eq!(masked(json), json);
    }
}
