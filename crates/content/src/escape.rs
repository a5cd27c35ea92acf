//! Backslash escapes, as JSON, YAML and Python write them within strings.

/// What the escape at the start of `text` stands for, if anything, and its length.
pub(crate) fn read(text: &str) -> Option<(Option<char>, usize)> {
    let hex = |from: usize, digits: usize| u32::from_str_radix(text.get(from..from + digits)?, 16).ok();
    let coded = |code, length| Some((Some(char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER)), length));
    match *text.as_bytes().get(1)? {
        b'n' => coded(0x0a, 2),
        b'r' => coded(0x0d, 2),
        b't' => coded(0x09, 2),
        own @ (b'"' | b'\'' | b'\\' | b'/' | b' ') => coded(own.into(), 2),
        b'x' => coded(hex(2, 2)?, 4),
        b'U' => coded(hex(2, 8)?, 10),
        b'u' => match (hex(2, 4)?, hex(8, 4).filter(|_| text.get(6..8) == Some("\\u"))) {
            (high @ 0xd800..0xdc00, Some(low @ 0xdc00..0xe000)) => {
                coded(0x10000 + ((high & 0x3ff) << 10 | low & 0x3ff), 12)
            }
            (code, _) => coded(code, 6),
        },
        // A line that goes on.
        b'\n' => Some((None, text.len() - text.get(2..)?.trim_start_matches(' ').len())),
        _ => None,
    }
}
