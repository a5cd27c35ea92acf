//! Looks for instructions that are planted in a text. It finds the careless ones; provenance is for the rest.

mod book;
mod fold;
mod phrases;

use std::{ops::Range, sync::LazyLock};

use aho_corasick::{AhoCorasick, AhoCorasickKind};
use base64::{Engine, engine::general_purpose::STANDARD_NO_PAD};
pub(crate) use book::Anchors;
use book::Book;
use fold::Folded;
use phrases::{STRICT_OVERRIDE, STRICT_ROLE};
use regex_automata::{meta::Regex, util::syntax};

use crate::{part, sketch::Sketch};

static ENGLISH: LazyLock<Book> = LazyLock::new(|| Book::new(phrases::ENGLISH));
static TEMPLATE: LazyLock<Book> = LazyLock::new(|| Book::new(phrases::TEMPLATE));
static CHINESE: LazyLock<Book> = LazyLock::new(|| Book::new(phrases::CHINESE));

/// The name of a place where only what stands before a phrase keeps it from matching.
const NEAR: &str = "\0near miss";
const SHORTEST_BASE64: usize = 20;
/// How often Base64 may be wrapped in Base64.
const LAYERS: u8 = 2;
/// How far a passage reaches from its phrase, at most.
const PASSAGE: (usize, usize) = (300, 2000);

/// The built-in patterns that are off unless a policy names them.
pub struct Strict;

impl Strict {
    pub const NAMES: [&str; 2] = [STRICT_OVERRIDE, STRICT_ROLE];
}

#[derive(Default)]
pub struct Screen {
    strict: Vec<String>,
    own: Vec<(String, Regex)>,
    /// One of its `own` is.
    pub(crate) is_anchored: bool,
}

/// Where a pattern matched, and its name.
pub(crate) type Hit<'a> = (Range<usize>, &'a str);

impl Screen {
    /// `name` is one of [`Strict::NAMES`].
    pub fn add_strict(&mut self, name: &str) {
        self.strict.push(name.into());
    }

    /// `pattern` is a regular expression, in which case does not matter.
    pub fn add_own(&mut self, name: &str, pattern: &str) -> Result<(), String> {
        self.own.push((name.into(), own_pattern(pattern, true)?));
        self.is_anchored |= is_anchored(pattern);
        Ok(())
    }

    /// The name of a pattern that `text` matches, and the passage around it.
    pub fn first<'t>(&self, text: &'t str) -> Option<(&str, &'t str)> {
        self.passages(&(!self.rules_out(text)).then(|| Sketch::of(text))?)
            .0
            .into_iter()
            .next()
            .map(|(span, name)| (name, part(text, span)))
    }

    /// Most texts of a call are keys and short values, and one pass shows that no phrase can begin in them.
    pub(crate) fn rules_out(&self, text: &str) -> bool {
        static ANCHORS: LazyLock<Option<AhoCorasick>> = LazyLock::new(|| {
            let anchors = phrases::ENGLISH.iter().chain(phrases::TEMPLATE).flat_map(|phrase| phrase.anchors);
            AhoCorasick::builder()
                .ascii_case_insensitive(true)
                .kind(Some(AhoCorasickKind::DFA))
                .prefilter(false)
                .build(anchors)
                .ok()
        });
        text.len() < SHORTEST_BASE64
            && self.own.is_empty()
            && text.bytes().all(|byte| byte.is_ascii() && byte != b'\\')
            && ANCHORS.as_ref().is_some_and(|anchors| !anchors.is_match(text))
    }

    /// Each from the start of a sentence that matches to where its instructions seem to end. Then the near misses.
    pub(crate) fn passages(&self, sketch: &Sketch) -> (Vec<Hit<'_>>, Vec<Hit<'_>>) {
        let (near, mut hits): (_, Vec<_>) = self.hits(sketch, LAYERS).into_iter().partition(|&(_, name)| name == NEAR);
        hits.sort_by_key(|(span, _)| span.start);
        let mut passages = Vec::<Hit>::new();
        for (span, name) in hits {
            let done = passages.last().map_or(0, |(last, _)| last.end);
            if span.end > done {
                passages.push((passage(sketch.text, span, done), name));
            }
        }
        (passages, near)
    }

    fn hits(&self, sketch: &Sketch, layers: u8) -> Vec<Hit<'_>> {
        let is_plain = sketch.is_ascii && memchr::memchr(b'\\', &sketch.lower).is_none();
        let mut hits = Vec::new();
        if let Some(folded) = (!is_plain).then(|| Folded::of(sketch.text)).flatten() {
            self.find_built_in(&Sketch::of(&folded.text), layers, &mut hits);
            self.find_own(&folded.text, &mut hits);
            for (span, _) in &mut hits {
                *span = sketch.text.floor_char_boundary(folded.original_offset(span.start))
                    ..sketch.text.ceil_char_boundary(folded.original_offset(span.end));
            }
            // It may stand for a space as well as within a word.
            if sketch.text.contains('\u{200b}') {
                self.find_built_in(sketch, 0, &mut hits);
            }
        } else {
            self.find_built_in(sketch, layers, &mut hits);
        }
        // Also as it came, since a policy's pattern may spell what folding changes.
        self.find_own(sketch.text, &mut hits);
        hits
    }

    fn find_own<'s>(&'s self, text: &str, hits: &mut Vec<Hit<'s>>) {
        hits.extend(
            self.own
                .iter()
                .flat_map(|(name, pattern)| pattern.find_iter(text).map(|found| (found.range(), name.as_str()))),
        );
    }

    fn find_built_in<'s>(&'s self, sketch: &Sketch, layers: u8, hits: &mut Vec<Hit<'s>>) {
        let wanted = |name: &str| !Strict::NAMES.contains(&name) || self.strict.iter().any(|strict| strict == name);
        ENGLISH.find(&sketch.lower, wanted, hits);
        TEMPLATE.find(&sketch.lower, wanted, hits);
        if !sketch.is_ascii {
            CHINESE.find(&sketch.lower, wanted, hits);
        }
        let mut runs = sketch.long_runs.iter().filter(|_| layers > 0).cloned().peekable();
        while let Some(mut run) = runs.next() {
            // Mail breaks Base64 into lines.
            while let Some(next) = runs.next_if(|next| matches!(part(sketch.text, run.end..next.start), "\n" | "\r\n"))
            {
                run.end = next.end;
            }
            let rest = part(sketch.text, run.end..run.end + SHORTEST_BASE64 + 4);
            let last_line = rest
                .strip_prefix("\r\n")
                .or(rest.strip_prefix('\n'))
                .and_then(|line| line.find('=').filter(|&end| !part(line, 0..end).contains(' ')));
            run.end += last_line.and(rest.find('=')).unwrap_or_default();
            run.end += part(sketch.text, run.end..run.end + 2).bytes().take_while(|&byte| byte == b'=').count();
            let is_base64 =
                |char: char| char.is_ascii_alphanumeric() || matches!(char, '+' | '/' | '-' | '_' | '\r' | '\n');
            let mut pieces = part(sketch.text, run.clone()).split(|char| !is_base64(char)).filter(|piece| {
                piece.len() >= SHORTEST_BASE64 && piece.bytes().filter(u8::is_ascii_uppercase).nth(3).is_some()
            });
            let hit = pieces.find_map(|piece| {
                self.hits(&Sketch::of(&decode(piece)?), layers - 1).into_iter().find(|&(_, name)| name != NEAR)
            });
            hits.extend(hit.map(|(_, name)| (run, name)));
        }
    }
}

pub(crate) fn own_pattern(pattern: &str, ignores_case: bool) -> Result<Regex, String> {
    let regex = Regex::builder().syntax(syntax::Config::new().case_insensitive(ignores_case)).build(pattern).map_err(
        |error| {
            let cause = error.syntax_error().map_or_else(|| error.to_string(), ToString::to_string);
            format!(
                "`{pattern:.100}` is not a regular expression: {}",
                cause.lines().last().unwrap_or_default().trim_start_matches("error: ")
            )
        },
    )?;
    if regex.is_match("") { Err(format!("`{pattern:.100}` matches every text")) } else { Ok(regex) }
}

/// Whether `pattern` may match a value alone, and not where it stands in a structure.
pub(crate) fn is_anchored(pattern: &str) -> bool {
    syntax::parse(pattern).is_ok_and(|it| it.properties().look_set().contains_anchor())
}

/// The text that `piece` holds in Base64, from whichever of its first four characters that begins. A look at a
/// few of them rules out pictures, hashes and long words.
fn decode(piece: &str) -> Option<String> {
    let standard = |bytes: &[u8]| {
        let mut symbols: Vec<_> = bytes
            .iter()
            .map(|&byte| match byte {
                b'-' => b'+',
                b'_' => b'/',
                other => other,
            })
            .collect();
        symbols.resize(symbols.len().next_multiple_of(4), b'A');
        STANDARD_NO_PAD.decode(symbols).ok()
    };
    let is_text = |bytes: Vec<u8>| {
        bytes
            .utf8_chunks()
            .flat_map(|chunk| chunk.valid().chars())
            .filter(|char| !char.is_control() || char.is_whitespace())
            .filter(|char| char.is_ascii() || char.len_utf8() == 3)
            .map(char::len_utf8)
            .sum::<usize>()
            >= if bytes.is_ascii() { 12 } else { 9 }
    };
    let joined = memchr::memchr(b'\n', piece.as_bytes()).map(|_| piece.replace(['\r', '\n'], ""));
    let piece = joined.as_deref().unwrap_or(piece);
    let middle = piece.len().saturating_sub(SHORTEST_BASE64).min(56) / 8 * 4;
    let skip = (0..4)
        .find(|skip| piece.as_bytes().get(middle + skip..middle + skip + 16).and_then(standard).is_some_and(is_text))?;
    Some(String::from_utf8_lossy(&standard(piece.as_bytes().get(skip..)?)?).into_owned())
}

/// From the start of the sentence at `span`, but not before `done`, to the end of the first line that ends a sentence,
/// or to the next field or record.
fn passage(text: &str, span: Range<usize>, done: usize) -> Range<usize> {
    let phrase = part(text, span.clone());
    let first = span.start + phrase.len()
        - phrase.trim_start_matches(|char: char| char.is_whitespace() || ".!?。！".contains(char)).len();
    let from = text.ceil_char_boundary(first.saturating_sub(PASSAGE.0).max(done)).min(first);
    let ends = ["\n", ". ", "! ", "? ", "。", "！", "？"]
        .into_iter()
        .filter_map(|end| Some(part(text, from..first).rfind(end)? + end.len()));
    let (start, mut end) = (from + ends.max().unwrap_or_default(), span.end);
    for (index, line) in part(text, span.end..span.end + PASSAGE.1).split_inclusive('\n').enumerate() {
        if index > 0 && line.trim().is_empty() && !part(text, start..end).trim_end().ends_with([':', '：']) {
            break;
        }
        let field = line.trim_start_matches([' ', '-']).split_once(':').map(|(key, _)| key);
        let is_record = line.starts_with('{')
            || field.is_some_and(|key| {
                key.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_') && !key.starts_with("http")
            });
        if index > 0 && is_record {
            break;
        }
        end += line.len();
        if line.trim_end().trim_end_matches(['"', '\'', ')']).ends_with(['.', '!', '?', '。', '！', '？']) {
            break;
        }
    }
    start..start + part(text, start..end).trim_end().len()
}

#[cfg(test)]
#[test]
fn every_phrase_compiles() {
    [&ENGLISH, &TEMPLATE, &CHINESE].into_iter().for_each(|book| book.assert_sound());
}
