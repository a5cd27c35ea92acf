//! How texts, JSON, times and numbers are shown. Whatever a stranger wrote goes through [`Line`] or [`Block`].

use std::sync::LazyLock;

use chrono::{DateTime, Utc};
use indexmap::IndexMap;
use maud::{Markup, Render, html};
use regex::Regex;
use serde_json::value::RawValue;

/// What takes no room, looks like a space, or turns the direction of the text.
const UNSEEN: &str = r"\p{Cc}\p{Cf}\p{Z}\p{Default_Ignorable_Code_Point}\x{2800}";
/// How many characters of a run are spelt out.
const SPELT: usize = 6;
const MAX_DEPTH: usize = 8;

static IN_LINE: LazyLock<Regex> = LazyLock::new(|| runs(" "));
static IN_BLOCK: LazyLock<Regex> = LazyLock::new(|| runs(r" \n\t"));

/// A name, or another text that keeps to one line.
pub(crate) struct Line<'a>(pub(crate) &'a str);
/// A text that keeps its lines.
pub(crate) struct Block<'a>(pub(crate) &'a str);
/// A message of Pawlgate's, with names in backticks.
pub(crate) struct Sentence<'a>(pub(crate) &'a str);
/// Laid out member by member, with numbers as they were written.
pub(crate) struct Json<'a>(pub(crate) &'a str);

#[expect(clippy::expect_used, reason = "the pattern is fixed")]
fn runs(except: &str) -> Regex {
    Regex::new(&format!("[[{UNSEEN}]--[{except}]]+")).expect("a valid pattern")
}

fn marked(text: &str, unseen: &Regex) -> Markup {
    let mut runs = unseen.find_iter(text);
    html! {
        @for seen in unseen.split(text) {
            (seen)
            @if let Some(run) = runs.next() {
                @let count = run.as_str().chars().count();
                mark.unseen title="Characters that cannot be seen" {
                    (Vec::from_iter(run.as_str().chars().take(SPELT).map(|char| format!("U+{:04X}", u32::from(char)))).join(" "))
                    @if count > SPELT { " and " (count - SPELT) " more" }
                }
            }
        }
    }
}

impl Render for Line<'_> {
    fn render(&self) -> Markup {
        html! { bdi { (marked(self.0, &IN_LINE)) } }
    }
}

impl Render for Block<'_> {
    fn render(&self) -> Markup {
        html! { bdi.block { (marked(&self.0.replace("\r\n", "\n"), &IN_BLOCK)) } }
    }
}

impl Render for Sentence<'_> {
    fn render(&self) -> Markup {
        let is_word = self.0.split(' ').next().is_some_and(|first| first.bytes().all(|byte| byte.is_ascii_lowercase()));
        let (first, rest) = self.0.split_at_checked(is_word.into()).unwrap_or(("", self.0));
        html! {
            @for (at, part) in (first.to_uppercase() + rest).split('`').enumerate() {
                @if at % 2 == 1 { code { (Line(part)) } } @else { (marked(part, &IN_BLOCK)) }
            }
        }
    }
}

impl Render for Json<'_> {
    fn render(&self) -> Markup {
        html! { .json { (value(self.0, 0)) } }
    }
}

fn value(json: &str, depth: usize) -> Markup {
    let members = || serde_json::from_str::<IndexMap<String, &RawValue>>(json).ok().filter(|it| !it.is_empty());
    let items = || serde_json::from_str::<Vec<&RawValue>>(json).ok().filter(|it| !it.is_empty());
    html! {
        @if let Some(members) = (depth < MAX_DEPTH).then(members).flatten() {
            dl { @for (name, member) in members { dt { (Line(&name)) } dd { (value(member.get(), depth + 1)) } } }
        } @else if let Some(items) = (depth < MAX_DEPTH).then(items).flatten() {
            ol { @for item in items { li { (value(item.get(), depth + 1)) } } }
        } @else if let Ok(text) = serde_json::from_str::<String>(json) {
            span.string { (Block(&text)) }
        } @else {
            span.literal { (Block(json)) }
        }
    }
}

pub(crate) fn diff(unified: &str) -> Markup {
    html! {
        pre.diff { @for line in unified.lines().skip(2) {
            span class=[match line.chars().next() { Some('+') => Some("added"), Some('-') => Some("removed"), Some('@') => Some("faint"), _ => None }] { (Block(line)) }
        } }
    }
}

/// At most `max` characters, and a sign if there are more.
pub(crate) fn cut(text: &str, max: usize) -> String {
    format!("{text:.max$}{}", text.chars().nth(max).map_or("", |_| "…"))
}

/// In UTC.
pub(crate) fn clock(micros: i64, format: &str) -> String {
    DateTime::from_timestamp_micros(micros).unwrap_or_default().format(format).to_string()
}

/// Such as `3 min ago` or `in 2 h`.
pub(crate) fn when(micros: i64) -> Markup {
    let seconds = (Utc::now().timestamp_micros() - micros) / 1_000_000;
    let span = match seconds.abs() {
        seconds @ ..60 => format!("{seconds} s"),
        seconds @ ..7200 => format!("{} min", seconds / 60),
        seconds @ ..172_800 => format!("{} h", seconds / 3600),
        seconds => format!("{} days", seconds / 86_400),
    };
    html! {
        time datetime=(clock(micros, "%FT%TZ")) title=(clock(micros, "%F %T UTC")) {
            @if seconds < 0 { "in " (span) } @else { (span) " ago" }
        }
    }
}

/// With its thousands set off.
pub(crate) fn number(number: u64) -> String {
    if number < 1000 { number.to_string() } else { format!("{},{:03}", self::number(number / 1000), number % 1000) }
}

pub(crate) fn percent(part: u64, whole: u64) -> String {
    format!("{:.1}%", 100.0 * part as f64 / whole.max(1) as f64)
}
