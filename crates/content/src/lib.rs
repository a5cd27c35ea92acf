//! Reading and cleaning what passes through. No I/O.

mod clean;
mod escape;
pub mod fields;
pub mod json;
mod mask;
mod redact;
mod screen;
mod secrets;
mod sketch;
#[cfg(test)]
mod tests;
pub mod tokens;
pub mod words;

use std::ops::Range;

pub use clean::{Boundary, Cleaner, Findings, Form, own_mask_in, summary, text_block, truncation_mark, with_note};
pub use mask::{MASK, Masker, find_secrets};
pub use redact::{Detector, Redactor};
pub use screen::{Screen, Strict};
pub use secrets::is_secret_name;
pub use simdutf8::basic::from_utf8 as utf8;

/// As many whole characters from the start of `text` as fit in `bytes`.
pub fn head(text: &str, bytes: usize) -> &str {
    text.get(..text.floor_char_boundary(bytes)).unwrap_or_default()
}

/// As [`String::from_utf8_lossy`], which takes ten times as long over valid text.
pub fn lossy(bytes: &[u8]) -> std::borrow::Cow<'_, str> {
    utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Into::into)
}

/// The part of `text` in `range`, as far as it has one, widened to whole characters.
fn part(text: &str, range: Range<usize>) -> &str {
    text.get(text.floor_char_boundary(range.start)..text.ceil_char_boundary(range.end)).unwrap_or_default()
}

/// Where `part` lies in `text`, of which it is a slice.
fn span_in(text: &str, part: &str) -> Range<usize> {
    let start = part.as_ptr().addr().wrapping_sub(text.as_ptr().addr());
    start..start.wrapping_add(part.len())
}

/// `text` with what `replace` makes of each span in its place. Spans that overlap count as one, under the first's label.
fn splice<L>(text: &str, mut spans: Vec<(Range<usize>, L)>, mut replace: impl FnMut(&str, &L) -> String) -> String {
    spans.sort_by_key(|(span, _)| (span.start, std::cmp::Reverse(span.end)));
    spans.dedup_by(|(next, _), (span, _)| (next.start < span.end).then(|| span.end = span.end.max(next.end)).is_some());
    let (mut spliced, mut done) = (String::with_capacity(text.len()), 0);
    for (span, label) in spans {
        spliced.extend([part(text, done..span.start), &replace(part(text, span.clone()), &label)]);
        done = span.end;
    }
    spliced + part(text, done..text.len())
}
