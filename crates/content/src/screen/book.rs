//! Searches for one list of phrases.

use std::{ops::Range, sync::OnceLock};

use aho_corasick::{AhoCorasick, MatchKind, packed};
use memchr::memmem;
use regex::bytes::Regex;

use super::{
    NEAR,
    phrases::{OVERRIDE, Phrase, TERMS},
};

/// How far from its anchor a phrase can reach.
const BEFORE: usize = 96;
const AFTER: usize = 384;
/// A search for more anchors than this meets so many false starts that two searches are quicker.
const AT_ONCE: usize = 16;
/// A phrase that tells the reader not to drop its instructions is the opposite of an attack.
const NEGATIONS: [&str; 7] = ["not ", "never ", "n't ", "n’t ", "不要", "请勿", "别"];

pub(super) struct Book {
    anchors: Vec<Anchors>,
    /// For each anchor, the phrases that have it.
    by_anchor: Vec<Vec<usize>>,
    /// Each is compiled when its anchor is first met.
    phrases: Vec<(&'static Phrase, OnceLock<Option<Patterns>>)>,
}

struct Patterns {
    before: Option<Regex>,
    from: Regex,
}

/// A search for several short texts, the fastest that this machine has.
pub(crate) enum Anchors {
    One(Box<memmem::Finder<'static>>),
    Packed(packed::Searcher),
    Plain(Option<AhoCorasick>),
}

impl Anchors {
    pub(crate) fn new(texts: &[&'static str]) -> Self {
        match (texts, packed::Config::new().heuristic_pattern_limits(false).builder().extend(texts).build()) {
            (&[only], _) => Self::One(Box::new(memmem::Finder::new(only))),
            (_, Some(searcher)) => Self::Packed(searcher),
            (_, None) => Self::Plain(AhoCorasick::builder().match_kind(MatchKind::LeftmostFirst).build(texts).ok()),
        }
    }

    /// Gives `see` each one's index and offset, also where they overlap.
    pub(crate) fn each(&self, text: &[u8], mut see: impl FnMut(usize, usize)) {
        let next = |from: usize| {
            let found = match self {
                Self::One(finder) => return Some((0, from + finder.find(text.get(from..)?)?)),
                Self::Packed(searcher) => searcher.find_in(text, (from..text.len()).into()),
                Self::Plain(automaton) => automaton.as_ref()?.find(aho_corasick::Input::new(text).range(from..)),
            };
            found.map(|found| (found.pattern().as_usize(), found.start()))
        };
        std::iter::successors(next(0), |&(_, at)| next(at + 1)).for_each(|(index, at)| see(index, at));
    }
}

impl Book {
    pub(super) fn new(phrases: &'static [Phrase]) -> Self {
        let mut anchors: Vec<_> = phrases.iter().flat_map(|phrase| phrase.anchors).copied().collect();
        anchors.sort_unstable();
        anchors.dedup();
        let having = |anchor| {
            (0..).zip(phrases).filter(|(_, phrase)| phrase.anchors.contains(anchor)).map(|(index, _)| index).collect()
        };
        Self {
            by_anchor: anchors.iter().map(having).collect(),
            anchors: anchors.chunks(AT_ONCE).map(Anchors::new).collect(),
            phrases: phrases.iter().map(|phrase| (phrase, OnceLock::new())).collect(),
        }
    }

    /// Adds the phrases in `lower` whose names are `wanted`.
    pub(super) fn find(&self, lower: &[u8], wanted: impl Fn(&str) -> bool, found: &mut Vec<(Range<usize>, &str)>) {
        let (mut places, mut done) = (Vec::new(), 0);
        for (first, anchors) in (0..).step_by(AT_ONCE).zip(&self.anchors) {
            anchors.each(lower, |anchor, at| places.push((at, first + anchor)));
        }
        places.sort();
        places.into_iter().for_each(|(at, anchor)| {
            let (before, from) = lower.split_at(at);
            if at < done
                || before
                    .last()
                    .zip(from.first())
                    .is_some_and(|(last, first)| last.is_ascii_alphabetic() && first.is_ascii_alphabetic())
            {
                return;
            }
            let (before, from) = (before.split_at(at.saturating_sub(BEFORE)).1, from.get(..AFTER).unwrap_or(from));
            let phrases = self.by_anchor.get(anchor).into_iter().flatten().filter_map(|&index| self.phrases.get(index));
            let mut is_near = false;
            let hit = phrases.filter(|(phrase, _)| wanted(phrase.name)).find_map(|(phrase, patterns)| {
                let patterns = patterns.get_or_init(|| Patterns::of(phrase)).as_ref()?;
                let end = at + patterns.from.shortest_match(from)?;
                is_near = true;
                let start =
                    at - patterns.before.as_ref().map_or(Some(0), |pattern| Some(pattern.find(before)?.len()))?;
                let is_negated = phrase.name == OVERRIDE
                    && NEGATIONS.iter().any(|word| lower.split_at(start).0.ends_with(word.as_bytes()));
                (!is_negated).then_some((start..end, phrase.name))
            });
            done = hit.as_ref().map_or(done, |(span, _)| span.end);
            found.extend(hit.or(is_near.then_some((at..at + 1, NEAR))));
        });
    }

    #[cfg(test)]
    pub(super) fn assert_sound(&self) {
        self.phrases.iter().for_each(|(phrase, _)| assert!(Patterns::of(phrase).is_some(), "{}", phrase.from));
    }
}

impl Patterns {
    fn of(phrase: &Phrase) -> Option<Self> {
        const GAP: &str = r#"(?:[\t\n\r\x20_*,"'\-\u{200b}]|&nbsp;)"#;
        let compile = |form: String| {
            let named = TERMS.iter().fold(form, |form, (name, term)| form.replace(name, term));
            let spelt = named
                .replace(r"[\t #", r"[\t\x20#")
                .replace('~', "(?:[a-z'’]+ ){0,3}")
                .replace('…', r"[^。！？\n]{0,10}");
            Regex::new(
                &spelt.replace(" ?", &format!("{GAP}*")).replace(' ', &format!("{GAP}+")).replace(r"\b", r"(?-u:\b)"),
            )
            .ok()
        };
        let before = if phrase.before.is_empty() { None } else { Some(compile(format!("(?:{})$", phrase.before))?) };
        Some(Self { before, from: compile(format!("^(?:{})", phrase.from))? })
    }
}
