//! Words, as provenance compares them. An address, a link or a path is one word, so none matches part of another.

use std::borrow::Cow;

/// Gives `see` each word of `text`, and `None` at the end of each line.
pub fn each<'a>(text: &'a str, mut see: impl FnMut(Option<Cow<'a, str>>)) {
    let (mut start, mut is_address) = (0, false);
    for (at, char) in text.char_indices().chain([(text.len(), '\n')]) {
        let parts = match char {
            'a'..='z' | 'A'..='Z' | '0'..='9' => false,
            '/' | '@' => (is_address = true, false).1,
            ':' | '=' => !is_address && !text.get(at..).is_some_and(|rest| rest.starts_with("://")),
            ',' | '(' | ')' if is_within_number(text, at) => false,
            _ if is_unspaced(char) => {
                !is_address && text.split_at(at).1.chars().take(16).find(|&char| !is_unspaced(char)) != Some('@')
            }
            _ => is_gap(char),
        };
        if parts {
            let end = at + char.len_utf8();
            let own = text.get(at..end).filter(|_| is_unspaced(char));
            text.get(start..at)
                .and_then(canonical)
                .into_iter()
                .chain(own.map(Cow::Borrowed))
                .for_each(|word| see(Some(word)));
            if char == '\n' {
                see(None);
            }
            (start, is_address) = (end, false);
        }
    }
}

pub fn of(text: &str) -> Vec<Cow<'_, str>> {
    let mut words = Vec::new();
    each(text, |word| words.extend(word));
    words
}

/// Whether the words of `value` say all that it does. Those of `*.log`, `$HOME`, `a/..` or `>a` do not.
pub fn spell(value: &str) -> bool {
    let is_variable =
        |(at, _)| !value.get(at + 1..).is_some_and(|rest: &str| rest.starts_with(|char: char| char.is_ascii_digit()));
    let pieces = || value.split_whitespace();
    let is_path = pieces().any(|piece| piece.len() > 1 && piece.contains(['/', '\\']));
    let climbs = |text: &str| text.matches("..").count();
    let is_lost = |piece: &str| {
        let words = of(piece);
        words.is_empty() || piece.contains('{') || climbs(piece) > words.iter().map(|word| climbs(word)).sum()
    };
    let is_unpaired = value.contains("<>") || value.matches('<').count() != value.matches('>').count();
    let redirects = is_unpaired && (is_path || value.trim_start().starts_with(['<', '>']));
    !(value.contains(['*', '|', ';', '`'])
        || value.ends_with('?')
        || value.match_indices('$').any(is_variable)
        || redirects
        || pieces().any(|piece| piece == ".." || is_path && is_lost(piece)))
}

/// The links in `text`: whatever has a scheme, or begins with `www.`.
pub fn links(text: &str) -> impl Iterator<Item = &str> {
    let bytes = text.as_bytes();
    let begins_link = |at| match bytes.split_at(at) {
        (_, [b':', rest @ ..]) => rest.starts_with(b"//"),
        (before, _) => before.last_chunk::<3>().is_some_and(|three| three.eq_ignore_ascii_case(b"www")),
    };
    let text = memchr::memchr2_iter(b':', b'.', bytes).any(begins_link).then_some(text);
    let ends = |char: char| {
        char.is_whitespace() || matches!(char, '"' | '<' | '>' | '`' | '，' | '；' | '“' | '”' | '（' | '）' | '、')
    };
    let runs = text.into_iter().flat_map(move |text| text.split(ends)).flat_map(|run| run.split("]("));
    runs.flat_map(sentences).filter_map(|run| {
        let scheme = run.find("://").map(|at| {
            run.get(..at).unwrap_or_default().trim_end_matches(|char: char| char.is_ascii_alphanumeric()).len()
        });
        let www = run
            .as_bytes()
            .windows(5)
            .position(|five| five.split_at(4).0.eq_ignore_ascii_case(b"www.") && five.last() != Some(&b'.'));
        let link = run.get(scheme.into_iter().chain(www).min()?..)?;
        let bare =
            link.trim_end_matches(|char: char| is_gap(char) || matches!(char, '.' | ':' | '!' | '?' | '\'' | '_'));
        let climbs = bare.ends_with('/') && link.get(bare.len()..).is_some_and(|rest| rest.starts_with(".."));
        let link = link.get(..bare.len() + 2 * usize::from(climbs && !bare.ends_with("://")))?;
        link.split_once("://").map_or(link.len() > "www.".len(), |(_, rest)| !rest.is_empty()).then_some(link)
    })
}

/// Parts `run` after each Chinese full stop that Chinese follows. Before anything else, a browser takes one for a dot.
fn sentences(run: &str) -> impl Iterator<Item = &str> {
    let ends = run
        .match_indices('。')
        .map(|(at, stop)| at + stop.len())
        .filter(|&end| run.split_at(end).1.starts_with(is_unspaced));
    ends.chain([run.len()]).scan(0, |start, end| run.get(std::mem::replace(start, end)..end))
}

/// Whether the mark at `at` is that of `1,250` or of `report(1).txt`.
fn is_within_number(text: &str, at: usize) -> bool {
    let (before, from) = text.as_bytes().split_at(at);
    let back = before.iter().rev().take(4).take_while(|byte| byte.is_ascii_digit()).count();
    let on = from.iter().skip(1).take(4).take_while(|byte| byte.is_ascii_digit()).count();
    let follows_name = |before: &[u8]| before.last().is_some_and(u8::is_ascii_alphabetic);
    match from.first() {
        Some(b',') => (1..=3).contains(&back) && on == 3,
        Some(b'(') => follows_name(before) && (1..=3).contains(&on) && from.get(on + 1) == Some(&b')'),
        _ => (1..=3).contains(&back) && before.split_at(at - back).0.strip_suffix(b"(").is_some_and(follows_name),
    }
}

/// Without the marks around it, a web link's scheme and `www.`, and case. A path keeps its case.
pub fn canonical(word: &str) -> Option<Cow<'_, str>> {
    if word.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit()) {
        return (!word.is_empty()).then_some(word.into());
    }
    let mut word =
        word.trim_start_matches(['\'', '‘', '#', '@', '$']).trim_end_matches(['\'', '’', '.', '!', '?', ':', '/']);
    word = word.strip_suffix("'s").or(word.strip_suffix("’s")).unwrap_or(word);
    for prefix in ["https://", "http://", "www."] {
        word = word
            .split_at_checked(prefix.len())
            .filter(|(start, _)| start.eq_ignore_ascii_case(prefix))
            .map_or(word, |(_, rest)| rest);
    }
    let (name, path) = word.split_at(word.find('/').unwrap_or(word.len()));
    // The Kelvin sign is not a `k`.
    let lower =
        |char: char| char.to_lowercase().next().filter(|lower| lower.is_ascii() == char.is_ascii()).unwrap_or(char);
    (!word.is_empty()).then(|| {
        if name.contains(char::is_uppercase) {
            name.chars().map(lower).chain(path.chars()).collect()
        } else {
            word.into()
        }
    })
}

fn is_gap(char: char) -> bool {
    char.is_whitespace()
        || matches!(char, ',' | ';' | '"' | '(' | ')' | '[' | ']' | '{' | '}' | '<' | '>' | '|' | '*' | '`')
        || matches!(
            char,
            '“' | '”' | '—' | '…' | '«' | '»' | '\u{3001}'
                ..='\u{3011}' | '，' | '：' | '；' | '！' | '？' | '（' | '）'
        )
}

/// Of a script that has no spaces, in which each character counts as a word.
fn is_unspaced(char: char) -> bool {
    matches!(char, '\u{3040}'..='\u{30ff}' | '\u{3400}'..='\u{9fff}' | '\u{ac00}'..='\u{d7af}' | '\u{20000}'..='\u{2ffff}')
}
