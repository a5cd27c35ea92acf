//! Finds secrets in text by their shapes, and by the names before them.

use std::{ops::Range, sync::LazyLock};

use regex::Regex;

use crate::{
    part,
    screen::Anchors,
    sketch::{Sketch, add_region},
};

/// Group 1, where a pattern has one, is the part to mask. The start of each is known to [`may_be_token`] or [`ANCHORS`].
/// A token takes the rest of its run, or the search for the first shape would read that again after each match.
const SHAPES: &[&str] = &[
    r"eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*",
    r"pawl_[a-z]+_[\w.-]{20,}",
    r"(?:AKIA|ASIA)[0-9A-Z]{16}[\w-]*",
    r"(?:gh[pousr]|github_pat|npm|hf)_\w{30}[\w-]*|glpat-[\w-]{20,}",
    r"\bsk-[\w-]{20,}|(?:[sr]k_(?:live|test)_\w{16}|whsec_\w{20})[\w-]*",
    r"xox[abeprs]-[\w-]{10,}",
    r"AIza[\w-]{35,}",
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----(?u:(?s).*?)(?:-----END [A-Z ]*PRIVATE KEY-----|$)",
];
const SHAPES_IN_CONTEXT: &[&str] = &[
    r"(?:[Bb]earer|BEARER) +([\w.~+/=-]{16,})",
    r"--(?:password|secret|token|api-key) +(?u:([^\s-]\S*))",
    r#"(?i:authorization|cookie)\\?["']? *[=:] *\\?["']?(?i:(?:bearer|basic|token) +)?(?u:([^"'\\\r\n]+))"#,
    r"://[\w.%-]*:((?u:[^\s/@])+)@",
    concat!(
        r"(?:(?i:(?:passw(?:or)?d|passphrase|secret)(?:[_-]\w{1,12}|\d)?|pwd|token|credentials?|(?:api|access|secret|private)[_-]?key)|(?u:密码|口令))",
        r#"(?:["']?,?\s+["']?value)?\\?["']? *(?:[=:]|(?u:：)) *(?u:\\"([^"]+)|"((?:[^"\\]|\\.)+)|'((?:[^'\\]|\\.)+)|([^\s"'&,;，。]+))"#,
    ),
];

#[expect(clippy::expect_used, reason = "the patterns are constants, and the tests compile them")]
static PATTERNS: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(&format!("(?-u){}", [SHAPES, SHAPES_IN_CONTEXT].concat().join("|"))).expect("valid patterns")
});

/// Every secret's name holds one of these.
const IN_NAMES: [&str; 11] =
    ["pass", "pwd", "p_w_d", "secr", "toke", "cred", "key", "authoriz", "cookie", "密码", "口令"];

/// Every shape that need not be a long run has one of these near its start.
static ANCHORS: LazyLock<Anchors> =
    LazyLock::new(|| Anchors::new(&[IN_NAMES.as_slice(), &["bearer", "xox", "://", "-----b"]].concat()));

#[expect(clippy::expect_used, reason = "the pattern is a constant, and the tests compile it")]
static NAME: LazyLock<Regex> = LazyLock::new(|| {
    let anywhere = "passw(?:or)?d|passphrase|secret";
    let ending = "pwd|p_w_d|token|(?:api|a_p_i|access|private)[_ -]*key|authorization|credentials?|cookie";
    Regex::new(&format!("(?i-u:{anywhere}|(?:{ending})[_ -]*$)|密码|口令")).expect("a valid pattern")
});

/// Below this, the patterns themselves are quicker than a sketch.
pub(crate) const SHORT: usize = 256;
/// The most spaces between a name and its value.
const MAX_PADDING: usize = 256;

pub(crate) struct Secrets {
    pub(crate) spans: Vec<Range<usize>>,
    /// Without this, no part of the text is a secret's name, even once its escapes are read.
    pub(crate) may_have_names: bool,
}

/// Whether a value under this key or header name is a secret.
pub fn is_secret_name(name: &str) -> bool {
    NAME.is_match(name)
}

pub(crate) fn is_in(text: &str) -> bool {
    if text.len() < SHORT { PATTERNS.is_match(text) } else { !find(text).is_empty() }
}

pub(crate) fn find(text: &str) -> Vec<Range<usize>> {
    if text.len() < SHORT { find_slowly(text) } else { search(&Sketch::of(text)).spans }
}

pub(crate) fn find_slowly(text: &str) -> Vec<Range<usize>> {
    PATTERNS.captures_iter(text).filter_map(|found| Some(found.iter().flatten().last()?.range())).collect()
}

pub(crate) fn find_in<'a>(sketch: &'a Sketch) -> &'a Secrets {
    sketch.secrets.get_or_init(|| search(sketch))
}

fn search(sketch: &Sketch) -> Secrets {
    let (text, mut near) = (
        sketch.text,
        Vec::from_iter(
            sketch
                .long_runs
                .iter()
                .filter(|run| may_be_token(part(sketch.text, (*run).clone())))
                .map(|run| run.start.saturating_sub(1)..run.end + 1),
        ),
    );
    let mut may_have_names = text.contains(r"\u");
    ANCHORS.each(&sketch.lower, |anchor, at| {
        may_have_names |= anchor < IN_NAMES.len();
        let (before, from) = sketch.lower.split_at(at);
        // A name counts only as a flag, or before a colon or an equals sign, which may be aligned with others.
        let mut solid = from.iter().take(32 + MAX_PADDING).enumerate().filter(|(_, byte)| !byte.is_ascii_whitespace());
        let padding = solid.nth(31).map_or(MAX_PADDING, |(end, _)| end - 31);
        let assigns = from.iter().take(32 + padding).any(|byte| matches!(byte, b':' | b'=' | 0x9a))
            || before.iter().rev().take(6).any(|&byte| byte == b'-');
        // A password in a URL is one only by the `@` after it.
        let in_url = from.strip_prefix(b"://").and_then(|rest| memchr::memchr3(b'@', b'/', b' ', rest)).unwrap_or(0);
        if assigns || matches!(from.first(), Some(b'b' | b'x' | b'-')) {
            near.push(at.saturating_sub(10)..at + 96 + padding + in_url);
        }
    });
    near.sort_unstable_by_key(|region| region.start);
    let (mut regions, mut spans, mut done) = (Vec::new(), Vec::new(), 0);
    near.into_iter().for_each(|region| add_region(&mut regions, region));
    for region in regions {
        let (mut from, window) = (text.floor_char_boundary(region.start.max(done)), part(text, 0..region.end));
        // A match that is found in the window is made again on the whole text, where it may go on.
        while let Some(found) = (from < window.len()).then(|| PATTERNS.find_at(window, from)).flatten()
            && let Some(groups) = PATTERNS.captures_at(text, found.start())
        {
            spans.extend(groups.iter().flatten().last().map(|secret| secret.range()));
            done = groups.get_match().end();
            from = done;
        }
    }
    Secrets { spans, may_have_names }
}

/// Paths and long names are passed over.
fn may_be_token(run: &str) -> bool {
    static PREFIXES: LazyLock<Anchors> = LazyLock::new(|| {
        Anchors::new(&[
            "eyJ",
            "pawl_",
            "AKIA",
            "ASIA",
            "ghp_",
            "gho_",
            "ghu_",
            "ghs_",
            "ghr_",
            "github_pat_",
            "glpat-",
            "npm_",
            "hf_",
            "sk-",
            "k_live",
            "k_test",
            "whsec_",
            "AIza",
        ])
    });
    let mut has_prefix = false;
    PREFIXES.each(run.as_bytes(), |_, _| has_prefix = true);
    has_prefix
}
