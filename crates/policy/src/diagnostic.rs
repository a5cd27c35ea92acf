use std::fmt::{self, Write};

use crate::located::Place;

/// More than this many are counted and not shown.
const MAX_SHOWN: usize = 20;
const EXCERPT_CHARS: usize = 120;

/// One fault of a policy.
#[derive(Clone, Debug, PartialEq)]
pub struct Diagnostic {
    pub line: usize,
    pub column: usize,
    pub message: String,
}

/// Every fault that was found, in the order of the text.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Diagnostics(pub Vec<Diagnostic>);

impl Diagnostics {
    pub(crate) fn add(&mut self, place: Place, message: impl Into<String>) {
        self.0.push(Diagnostic { line: place.line.max(1), column: place.column.max(1), message: message.into() });
    }

    /// Notes the error of `result`, if it is one.
    pub(crate) fn ok<T>(&mut self, place: Place, result: Result<T, String>) -> Option<T> {
        result.map_err(|message| self.add(place, message)).ok()
    }

    /// [`Self::ok`], where only the error matters.
    pub(crate) fn check<T>(&mut self, place: Place, result: Result<T, String>) {
        self.ok(place, result);
    }

    /// Each fault as `file:line:column: message`, above its line of `source`.
    pub fn render(&self, file: &str, source: &str) -> String {
        let mut text = String::new();
        let lines: Vec<_> = source.trim_start_matches('\u{feff}').lines().collect();
        for Diagnostic { line, column, message } in self.0.iter().take(MAX_SHOWN) {
            writeln!(text, "{file}:{line}:{column}: {message}").ok();
            let from = column.saturating_sub(EXCERPT_CHARS / 2);
            let chars = lines.get(line - 1).into_iter().flat_map(|line| line.chars()).skip(from).take(EXCERPT_CHARS);
            let excerpt: String = chars.map(|char| if char.is_control() { ' ' } else { char }).collect();
            if !excerpt.trim().is_empty() {
                writeln!(text, "    {excerpt}\n    {:>width$}", "^", width = column - from).ok();
            }
        }
        if self.0.len() > MAX_SHOWN {
            writeln!(text, "and {} more", self.0.len() - MAX_SHOWN).ok();
        }
        text.trim_end().into()
    }
}

impl fmt::Display for Diagnostics {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.render("policy", ""))
    }
}

impl std::error::Error for Diagnostics {}

/// "no `kind` named `name`", with the nearest of `known`, or all of them if none is near and they are few.
pub(crate) fn unknown<'a>(kind: &str, name: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let known: Vec<_> = known.into_iter().collect();
    let distance = |other: &&str| strsim::osa_distance(&name.to_lowercase(), &other.to_lowercase());
    let length = name.chars().count();
    let comparable =
        known.iter().copied().filter(|other| length <= 200 && other.chars().count().abs_diff(length) <= length / 2 + 1);
    match comparable.min_by_key(distance).filter(|nearest| distance(nearest) <= length / 3 + 1) {
        Some(nearest) => format!("no {kind} named `{name}`; closest is `{nearest}`"),
        None if (1..=16).contains(&known.len()) => {
            format!("no {kind} named `{name}`; there are `{}`", known.join("`, `"))
        }
        None => format!("no {kind} named `{name}`"),
    }
}
