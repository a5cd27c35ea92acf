//! The keys and values of a text that is JSON, a Python literal or YAML.

use std::borrow::Cow;

use serde_saphyr::granit_parser::{Event, Parser};

use crate::escape;

/// Longer YAML is too slow to read on the path of a call.
const MAX_YAML: usize = 1 << 20;
const CONSTANTS: [&str; 6] = ["null", "true", "false", "None", "True", "False"];

/// `None` unless all of `text` is one structure.
pub fn of(text: &str) -> Option<Vec<Cow<'_, str>>> {
    let lines =
        || text.trim().lines().try_fold(Vec::new(), |mut all, line| (all.extend(of_literal(line)?), Some(all)).1);
    of_literal(text).or_else(lines).or_else(|| of_yaml(text))
}

/// Whether `field` is short enough to be a value, and not prose.
pub fn is_value(field: &str) -> bool {
    field.chars().nth(crate::clean::LONGEST_VALUE).is_none()
}

/// JSON and Python's `repr` have brackets, strings and bare words in common. Prose is told from them by two values
/// with nothing between.
pub fn of_literal(text: &str) -> Option<Vec<Cow<'_, str>>> {
    let mut rest = Some(text.trim()).filter(|text| text.starts_with(['{', '[', '(']))?;
    let (mut fields, mut depth, mut after_value) = (Vec::new(), 0usize, false);
    while let Some(first) = rest.chars().next() {
        let (mut length, mut is_value) = (1, false);
        match first {
            '{' | '[' | '(' | '<' => depth += 1,
            '}' | ']' | ')' | '>' => depth = depth.checked_sub(1).filter(|&left| left > 0 || rest.len() == 1)?,
            ',' | ':' | '=' => {}
            '"' | '\'' => {
                let (field, after) = quoted(rest, first)?;
                (length, is_value) = (rest.len() - after.len(), true);
                fields.push(field);
            }
            _ => {
                length = rest
                    .find(|char: char| !char.is_ascii_alphanumeric() && !"._+-".contains(char))
                    .filter(|&length| length > 0)?;
                is_value = true;
                fields.extend(
                    rest.get(..length)
                        .filter(|word| !CONSTANTS.contains(word) && rest.as_bytes().get(length) != Some(&b'('))
                        .map(Cow::Borrowed),
                );
            }
        }
        if is_value && after_value {
            return None;
        }
        (rest, after_value) = (rest.get(length..)?.trim_start(), is_value || matches!(first, '}' | ']' | ')' | '>'));
    }
    (depth == 0).then_some(fields)
}

/// The string that `text` begins with, and what comes after it.
fn quoted(text: &str, quote: char) -> Option<(Cow<'_, str>, &str)> {
    let (mut rest, mut unescaped) = (text.get(1..)?, String::new());
    loop {
        let (plain, from) = rest.split_at(memchr::memchr2(quote as u8, b'\\', rest.as_bytes())?);
        if let Some(after) = from.strip_prefix(quote) {
            return Some((if unescaped.is_empty() { plain.into() } else { (unescaped + plain).into() }, after));
        }
        let (char, length) = escape::read(from).unwrap_or((Some('\\'), 1));
        unescaped.extend(plain.chars().chain(char));
        rest = from.get(length..)?;
    }
}

/// A sentence with a colon in it is YAML too, and is told by its key.
fn of_yaml(text: &str) -> Option<Vec<Cow<'_, str>>> {
    // For each open mapping, whether a key comes next.
    let (mut fields, mut open) = (Vec::new(), Vec::<Option<bool>>::new());
    for event in Parser::new_from_str(Some(text).filter(|text| text.len() <= MAX_YAML)?) {
        let event = event.ok()?.0;
        let is_node = matches!(
            event,
            Event::Scalar { .. } | Event::SequenceStart { .. } | Event::MappingStart { .. } | Event::Alias { .. }
        );
        let is_key = is_node
            && open.last_mut().and_then(Option::as_mut).is_some_and(|is_next| std::mem::replace(is_next, !*is_next));
        match event {
            Event::Scalar { .. } if open.is_empty() => return None,
            Event::Scalar { value, .. }
                if is_key
                    && crate::words::of(&value).len() > if open.len() == 1 && value.is_ascii() { 1 } else { 4 } =>
            {
                return None;
            }
            Event::Scalar { value, .. } => fields.push(value),
            Event::SequenceStart { .. } => open.push(None),
            Event::MappingStart { .. } => open.push(Some(true)),
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => _ = open.pop(),
            _ => {}
        }
    }
    Some(fields)
}
