//! Finds what a model must not be shown.

use std::{ops::Range, sync::LazyLock};

use regex_automata::{Input, meta::Regex};

use crate::{
    part, secrets,
    sketch::{Sketch, add_region},
};

#[derive(Clone, Copy, PartialEq)]
pub enum Detector {
    Secrets,
    CardNumber,
    Iban,
    ChineseId,
    Email,
    Phone,
}

#[derive(Default)]
pub struct Redactor {
    detectors: Vec<Detector>,
    patterns: Vec<(String, Regex)>,
    /// Each with its keys, of which `*` stands for any.
    fields: Vec<(String, Vec<String>)>,
    named: Vec<(String, regex::Regex)>,
    /// One of the `patterns` is.
    pub(crate) is_anchored: bool,
}

macro_rules! pattern {
    ($source:expr) => {{
        static PATTERN: LazyLock<Option<Regex>> = LazyLock::new(|| Regex::new(concat!("(?-u)", $source)).ok());
        PATTERN.as_ref()
    }};
}

impl Detector {
    pub const ALL: [Self; 6] = [Self::Secrets, Self::CardNumber, Self::Iban, Self::ChineseId, Self::Email, Self::Phone];

    pub fn name(self) -> &'static str {
        match self {
            Self::Secrets => "secrets",
            Self::CardNumber => "card_number",
            Self::Iban => "iban",
            Self::ChineseId => "chinese_resident_id",
            Self::Email => "email",
            Self::Phone => "phone",
        }
    }

    /// Every match is of bounded length, so trying again after one that fails its check stays linear.
    fn pattern(self) -> Option<&'static Regex> {
        match self {
            Self::Secrets => None,
            Self::CardNumber => {
                pattern!(r"[2-6]\d{3}(?:\d{9,15}|(?:[ -]\d{4}){2}[ -]\d{1,4}(?:[ -]\d{3})?|[ -]\d{6}[ -]\d{4,5})\b")
            }
            Self::Iban => pattern!(r"[A-Z]{2}\d{2}(?: ?[A-Z\d]{4}){2,7}(?: ?[A-Z\d]{1,3})?\b"),
            Self::ChineseId => pattern!(r"[1-9]\d{5}(?:19|20)\d{2}(?:0[1-9]|1[0-2])[0-3]\d{4}[\dXx]\b"),
            Self::Email => {
                pattern!(r"(?u:[0-9A-Z_a-zÀ-ɏ][0-9A-Z_a-zÀ-ɏ.+%'-]{0,63})@(?:[A-Za-z\d-]{1,63}\.){1,6}[A-Za-z]{2,24}\b")
            }
            Self::Phone => pattern!(
                r"(?:\+[1-9](?:[ .-]?\(?\d\)?){7,14}|(?:\([2-9]\d{2}\) ?|[2-9]\d{2}[ .-])\d{3}[ .-]\d{4}|07\d{3} ?\d{6}|\(0\d{2,3}\) ?\d{7,8}|1[3-9]\d(?:[ -]?\d{4}){2}|0\d{2,3}(?:-\d{7,8}| \d{3,4} \d{4}))\b"
            ),
        }
    }

    /// How much of `found` passes its checksum.
    fn checked(self, found: &str) -> Option<usize> {
        let values = |text: &str| Vec::from_iter(text.chars().filter_map(|char| char.to_digit(36)));
        let passes = match self {
            // What looks like a last group may be its security code.
            Self::CardNumber => {
                let doubled =
                    |(place, digit): (usize, u32)| if place % 2 == 1 { digit * 2 % 10 + digit / 5 } else { digit };
                let mut ends = std::iter::once(found.len()).chain(Some(19).filter(|_| found.len() == 23));
                return ends.find(|&end| {
                    values(part(found, 0..end)).into_iter().rev().enumerate().map(doubled).sum::<u32>() % 10 == 0
                });
            }
            Self::ChineseId => values(found).into_iter().fold(0, |sum, value| (2 * sum + value.min(10)) % 11) == 1,
            // A word in capitals after it looks like one more group.
            Self::Iban => {
                let mut ends = std::iter::once(found.len()).chain(found.rmatch_indices(' ').map(|(at, _)| at));
                return ends.find(|&end| {
                    let mut values = values(part(found, 0..end));
                    values.rotate_left(4);
                    values.len() >= 15
                        && values
                            .into_iter()
                            .fold(0, |rest, value| (rest * if value > 9 { 100 } else { 10 } + value) % 97)
                            == 1
                });
            }
            _ => true,
        };
        passes.then_some(found.len())
    }

    fn find(self, sketch: &Sketch, spans: &mut Vec<(Range<usize>, &str)>) {
        let (text, mut regions) = (sketch.text, Vec::new());
        let Some(pattern) = self.pattern() else {
            let found = secrets::find_in(sketch)
                .spans
                .iter()
                .filter(|span| !is_cursor(part(text, span.start.saturating_sub(32)..span.start)));
            return spans.extend(found.map(|span| (span.clone(), self.name())));
        };
        let digits = |run: &Range<usize>| part(text, run.clone()).bytes().filter(u8::is_ascii_digit).count();
        let numbers = sketch.numbers.iter().filter(|run| match self {
            Self::CardNumber => run.len() >= 13 && digits(run) >= 13,
            Self::ChineseId => run.len() >= 17 && digits(run) >= 17,
            _ => digits(run) >= 10 || part(text, (*run).clone()).contains('+'),
        });
        let mut add = |start: usize, end: usize| add_region(&mut regions, start..text.len().min(end));
        match self {
            Self::Email => memchr::memchr_iter(b'@', text.as_bytes()).for_each(|at| {
                let name =
                    text.as_bytes().split_at(at).0.iter().rev().take(64).take_while(|&&byte| byte > b'"').count();
                add(
                    at - name,
                    at + text.as_bytes().split_at(at).1.iter().take(256).take_while(|&&byte| byte > b'"').count(),
                );
            }),
            Self::Iban => sketch.country_codes.iter().for_each(|&at| add(at, at + 48)),
            _ => numbers.for_each(|run| add(run.start, run.end + 1)),
        }
        for region in regions {
            let mut from = region.start;
            while let Some(found) = pattern.search(&Input::new(text).range(from..region.end)) {
                let (start, before) = (found.start(), text.as_bytes().split_at(found.start()).0);
                let is_within = match before {
                    [.., b'\\', b'n' | b't' | b'r'] => false,
                    [.., digit, b'.'] => digit.is_ascii_digit(),
                    [.., last] => last.is_ascii_alphanumeric(),
                    [] => false,
                };
                let length = self.checked(part(text, found.range())).filter(|_| !is_within || self == Self::Email);
                let is_escape = before.ends_with(b"\\") && part(text, found.range()).starts_with(['n', 't', 'r']);
                spans.extend(length.map(|length| (start + usize::from(is_escape)..start + length, self.name())));
                from = start + length.unwrap_or(1);
            }
        }
    }
}

/// Whether `name` ends as that of a token for the next page does, which is no secret, and which an agent needs.
fn is_cursor(name: &str) -> bool {
    let letters: String =
        name.chars().filter(char::is_ascii_alphabetic).map(|char| char.to_ascii_lowercase()).collect();
    ["page", "pagination", "next", "continuation", "sync"]
        .iter()
        .any(|kind| letters.strip_suffix("token").is_some_and(|rest| rest.ends_with(kind)))
}

impl Redactor {
    pub fn add_detector(&mut self, detector: Detector) {
        self.detectors.push(detector);
    }

    pub fn add_pattern(&mut self, name: &str, pattern: &str) -> Result<(), String> {
        self.patterns.push((name.into(), crate::screen::own_pattern(pattern, false)?));
        self.is_anchored |= crate::screen::is_anchored(pattern);
        Ok(())
    }

    pub fn add_field(&mut self, name: &str, keys: Vec<String>) {
        // Where a text is not JSON, the last key alone has to do.
        let value = r#"["']? *[:=] *(?:"((?:[^"\\]|\\.)+)|'((?:[^'\\]|\\.)+)|\[([^\[\]]+)\]|\{([^{}]+)\}|([^\s"'{\[,}][^\r\n,}]*))"#;
        let pattern =
            keys.last().filter(|key| *key != "*").map(|key| format!(r"(?:^|[^\w.]){}{value}", regex::escape(key)));
        self.named.extend(pattern.and_then(|pattern| Some((name.into(), regex::Regex::new(&pattern).ok()?))));
        self.fields.push((name.into(), keys));
    }

    pub fn has_fields(&self) -> bool {
        !self.fields.is_empty()
    }

    /// No detector finds anything in a short name or a small number.
    pub(crate) fn rules_out(&self, text: &str) -> bool {
        let is_plain =
            |byte: u8| byte.is_ascii_alphabetic() || byte == b'_' || byte.is_ascii_digit() && text.len() < 10;
        self.patterns.is_empty() && self.named.is_empty() && text.len() < 20 && text.bytes().all(is_plain)
    }

    pub(crate) fn spans(&self, sketch: &Sketch) -> Vec<(Range<usize>, &str)> {
        let mut spans = Vec::new();
        self.detectors.iter().for_each(|detector| detector.find(sketch, &mut spans));
        spans.extend(
            self.patterns
                .iter()
                .flat_map(|(name, pattern)| pattern.find_iter(sketch.text).map(|found| (found.range(), name.as_str()))),
        );
        for (name, pattern) in &self.named {
            spans.extend(
                pattern
                    .captures_iter(sketch.text)
                    .filter_map(|found| found.iter().flatten().last())
                    .filter(|value| !value.as_str().starts_with("redacted by pawlgate: "))
                    .map(|value| (value.range(), name.as_str())),
            );
        }
        spans
    }

    /// Whether it may find something by the keys of a text that is JSON.
    pub(crate) fn reads_keys(&self, sketch: &Sketch) -> bool {
        self.has_fields() || self.detectors.contains(&Detector::Secrets) && secrets::find_in(sketch).may_have_names
    }

    /// The name under which the value at `path` is redacted whole.
    pub(crate) fn field(&self, path: &[impl AsRef<str>], follows_secret_name: bool) -> Option<&str> {
        let within = |keys: &[String]| {
            keys.len() <= path.len() && keys.iter().zip(path).all(|(key, own)| key == "*" || key == own.as_ref())
        };
        let is_secret = || {
            follows_secret_name
                || path.iter().any(|key| crate::is_secret_name(key.as_ref()) && !is_cursor(key.as_ref()))
        };
        let secret =
            || (self.detectors.contains(&Detector::Secrets) && is_secret()).then_some(Detector::Secrets.name());
        self.fields.iter().find(|(_, keys)| within(keys)).map(|(name, _)| name.as_str()).or_else(secret)
    }
}
