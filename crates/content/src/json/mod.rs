//! JSON that is inspected in place and forwarded as it came.
//!
//! Parsers disagree on which of two equal keys wins, so a policy and a tool could read different
//! values from the same bytes. Everything here refuses such text.

mod object;
mod strict;
mod walk;

use std::borrow::Cow;

pub use object::Object;
pub use strict::{depth, parse};
pub use walk::{Scalar, walk};

/// The text of a JSON string, or `None` for any other value.
pub fn string(json: &str) -> Option<Cow<'_, str>> {
    let inner = json.strip_prefix('"')?.strip_suffix('"')?;
    if has_escapes(inner) { serde_json::from_str(json).ok().map(Cow::Owned) } else { Some(Cow::Borrowed(inner)) }
}

pub(crate) fn has_escapes(text: &str) -> bool {
    find(b'\\', text.as_bytes()).is_some()
}

/// Most strings are keys, which end before `memchr` has begun.
#[inline]
fn find(byte: u8, bytes: &[u8]) -> Option<usize> {
    let (near, far) = bytes.split_at(bytes.len().min(16));
    near.iter()
        .position(|&it| it == byte)
        .or_else(|| (!far.is_empty()).then(|| Some(near.len() + memchr::memchr(byte, far)?))?)
}

/// `text` as a JSON string.
pub fn quote(text: &str) -> String {
    serde_json::to_string(text).unwrap_or_default()
}

/// The one spelling of all the keys that a decoder which ignores case takes for the same.
pub fn fold_case(key: &str) -> Cow<'_, str> {
    if key.bytes().all(|byte| byte.is_ascii() && !byte.is_ascii_uppercase()) {
        Cow::Borrowed(key)
    } else {
        Cow::Owned(key.to_uppercase().to_lowercase())
    }
}

/// Whether `text` is a JSON object or list.
pub fn is_structure(text: &str) -> bool {
    may_be_structure(text) && (is_plainly_valid(text) || serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok())
}

/// Several times as quick as serde over long strings, but false for deep nesting and for lone surrogates.
fn is_plainly_valid(text: &str) -> bool {
    let mut reader = jiter::Jiter::new(text.as_bytes());
    reader.next_skip().and_then(|()| reader.finish()).is_ok()
}

pub(crate) fn may_be_structure(text: &str) -> bool {
    text.trim_start().starts_with(['{', '['])
}

/// The items of a JSON list, as text. Any other value has none.
pub fn items(json: &str) -> Vec<&str> {
    serde_json::from_str::<Vec<&serde_json::value::RawValue>>(json)
        .unwrap_or_default()
        .into_iter()
        .map(|item| item.get())
        .collect()
}

/// A JSON list of `items`, which are JSON text.
pub fn list(items: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let mut list = String::from("[");
    items.into_iter().for_each(|item| list.extend([if list.len() > 1 { "," } else { "" }, item.as_ref()]));
    list + "]"
}
