//! Patterns in which one byte stands for any text.

use memchr::memmem;

pub(crate) fn is_glob(name: &str) -> bool {
    name.contains('*')
}

/// `*` stands for any text.
pub fn matches(pattern: &str, text: &str) -> bool {
    wildcard(pattern.as_bytes(), text.as_bytes(), b'*')
}

pub(crate) fn any(patterns: &[String], text: &str) -> bool {
    patterns.iter().any(|pattern| matches(pattern, text))
}

/// Whether some text matches both.
pub fn overlap(one: &str, other: &str) -> bool {
    wildcards_overlap(one.as_bytes(), other.as_bytes(), b'*')
}

pub(crate) fn wildcard(pattern: &[u8], text: &[u8], star: u8) -> bool {
    let mut pieces = pattern.split(|&byte| byte == star);
    let (first, Some(last)) = (pieces.next().unwrap_or_default(), pieces.next_back()) else {
        return pattern == text;
    };
    let middle = text.strip_prefix(first).and_then(|rest| rest.strip_suffix(last));
    middle
        .and_then(|middle| pieces.try_fold(middle, |rest, piece| rest.get(memmem::find(rest, piece)? + piece.len()..)))
        .is_some()
}

pub(crate) fn wildcards_overlap(one: &[u8], other: &[u8], star: u8) -> bool {
    if !other.contains(&star) {
        return wildcard(one, other, star);
    }
    if !one.contains(&star) {
        return wildcard(other, one, star);
    }
    // Each side's stars can take in the other's middle, so only the ends can disagree.
    let fixed = |(a, b): &(&u8, &u8)| **a != star && **b != star;
    let starts = one.iter().zip(other).take_while(fixed);
    starts.chain(one.iter().rev().zip(other.iter().rev()).take_while(fixed)).all(|(a, b)| a == b)
}
