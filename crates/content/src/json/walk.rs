use std::borrow::Cow;

use crate::sketch::{each_bit, each_block};

/// A key, a string or a number.
pub struct Scalar<'a, 'p> {
    /// The keys that lead to it. Lists leave no trace here, and a key's own path is that of its object.
    pub path: &'p [Cow<'a, str>],
    /// As it is written.
    pub json: &'a str,
    pub is_key: bool,
    /// The innermost object that holds it, by its address, and all the text that follows it.
    pub(crate) holder: usize,
    pub(crate) after: &'a str,
}

impl<'a> Scalar<'a, '_> {
    pub fn is_string(&self) -> bool {
        self.json.starts_with('"')
    }

    /// A string that does not decode, for a lone surrogate, keeps its escapes.
    pub fn text(&self) -> Cow<'a, str> {
        super::string(self.json).unwrap_or_else(|| self.json.trim_matches('"').into())
    }

    pub fn is_at(&self, path: &[&str]) -> bool {
        !self.is_key && self.path == path
    }
}

/// Shows `edit` each scalar of `json`, which must be valid, and puts any JSON text that it returns in its place. All
/// else keeps its bytes. It does not recurse, so no depth is too much for it. `None` if nothing has changed.
pub fn walk<'a>(json: &'a str, mut edit: impl FnMut(Scalar<'a, '_>) -> Option<String>) -> Option<String> {
    let (bytes, mut at, mut done, mut edited) = (json.as_bytes(), 0, 0, String::new());
    // For each open object or list, how long the path was at its start, whether it is an object, and its `holder`.
    let (mut path, mut open, mut expects_key) = (Vec::new(), Vec::<(usize, bool, usize)>::new(), false);
    while let Some(&byte) = bytes.get(at) {
        let length = match byte {
            b'"' => string_length(bytes.get(at..)?),
            b'-' | b'0'..=b'9' => bytes
                .get(at..)?
                .iter()
                .take_while(|byte| matches!(byte, b'-' | b'+' | b'.' | b'e' | b'E' | b'0'..=b'9'))
                .count(),
            _ => {
                match byte {
                    b'{' => open.push((path.len(), true, json.as_ptr().addr() + at)),
                    b'[' => open.push((path.len(), false, open.last().map_or(0, |outer| outer.2))),
                    b',' | b'}' | b']' => path.truncate(open.last()?.0),
                    _ => {}
                }
                open.pop_if(|_| matches!(byte, b'}' | b']'));
                expects_key =
                    if matches!(byte, b'{' | b',' | b'}') { byte != b'}' && open.last()?.1 } else { expects_key };
                at += 1;
                continue;
            }
        };
        let ((own, after), holder) = (json.get(at..)?.split_at_checked(length)?, open.last().map_or(0, |it| it.2));
        let scalar = Scalar { path: &path, json: own, is_key: std::mem::take(&mut expects_key), holder, after };
        let key = scalar.is_key.then(|| scalar.text());
        if let Some(new) = edit(scalar) {
            edited.reserve(json.len() - done + new.len());
            edited.extend([json.get(done..at)?, &new]);
            done = at + length;
        }
        path.extend(key);
        at += length;
    }
    (done > 0).then(|| edited + json.get(done..).unwrap_or_default())
}

/// Of the valid JSON value that `bytes` begin with, if a comma or a bracket ends it.
pub(super) fn value_length(bytes: &[u8]) -> usize {
    let (mut at, mut depth) = (0, 0usize);
    while let Some(byte) = bytes.get(at) {
        match byte {
            b'"' => at += string_length(bytes.split_at(at).1) - 1,
            b',' | b'}' | b']' if depth == 0 => break,
            b'{' | b'[' => depth += 1,
            b'}' | b']' => depth -= 1,
            _ => {}
        }
        at += 1;
    }
    at
}

pub(super) fn string_length(bytes: &[u8]) -> usize {
    let is_escaped = |at: usize| bytes.split_at(at).0.iter().rev().take_while(|&&byte| byte == b'\\').count() % 2 == 1;
    let first = bytes.get(1..).and_then(|rest| super::find(b'"', rest)).map_or(bytes.len(), |at| at + 1);
    let mut end = Some(first).filter(|&at| !is_escaped(at));
    // JSON within a string has too many quotes to search for each. One after a lone backslash is escaped.
    if let (None, Some(rest)) = (end, bytes.get(first + 1..)) {
        each_block!(rest, |offset, block| {
            let slashes = block.within(b'\\', b'\\');
            each_bit(block.within(b'"', b'"') & (!(slashes << 1) | slashes << 2 | 0b10), |bit| {
                end = end.or(Some(first + 1 + offset + bit).filter(|&at| !is_escaped(at)));
            });
            if end.is_some() {
                break;
            }
        });
    }
    end.map_or(bytes.len(), |end| bytes.len().min(end + 1))
}

#[cfg(test)]
#[test]
fn a_string_ends_at_its_own_quote() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..5000 {
        let json =
            super::quote(&String::from_iter((0..random.usize(..200)).filter_map(|_| random.choice(['"', '\\', 'a']))));
        assert_eq!(string_length(format!(r#"{json},"b\"""#).as_bytes()), json.len(), "{json}");
    }
}
