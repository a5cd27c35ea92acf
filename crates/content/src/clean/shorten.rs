//! Truncation. Each function returns `None` for what fits already.

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::value::RawValue;

use super::{SIGNATURE, STRUCTURED, text_block};
use crate::{
    json::{self, Object},
    tokens,
};

pub(super) const KEY: &str = "pawlgate/truncated";
/// Below this, a value is kept whole or left out.
const MAX_DEPTH: usize = 16;
/// A string with no more tokens than this is never cut: it may be an id, or one of a schema's choices.
const SHORT: u64 = 24;
/// Past the limit, records keep their keys for an eighth of it more, or for so many tokens.
const LEAST_SPARE: u64 = 200;

pub(super) fn text(text: &str, max: u64) -> Option<String> {
    let (all, head) = (tokens::estimate(text.as_bytes()), tokens::head(text, max));
    (head.len() < text.len()).then(|| format!("{head}\n{}", note(max, all)))
}

/// Of an MCP result. A model is shown the text or the structure, so each may have `max`.
pub(super) fn result(result: &str, max: u64) -> Option<String> {
    let mut object = Object::parse(result).ok()?;
    if object.get("contents").or(object.get("messages")).is_some() {
        return texts(result, max);
    }
    let all = |json: Option<&str>| tokens::estimate(json.unwrap_or_default().as_bytes());
    let structured = object.borrow(STRUCTURED).and_then(|json| structure(json, max));
    let blocks: Vec<&RawValue> = serde_json::from_str(object.borrow("content").unwrap_or("[]")).unwrap_or_default();
    let (mut kept, mut left, mut total, mut is_cut) = (Vec::new(), max, 0, false);
    for block in blocks {
        let (mut has_text, mut is_link) = (false, false);
        let mut cut = json::walk(block.get(), |scalar| {
            is_link |= scalar.is_at(&["type"]) && scalar.text() == "resource_link";
            let is_blob = scalar.is_at(&["resource", "blob"]);
            let text = match is_blob {
                true => String::from_utf8(STANDARD.decode(&*scalar.text()).ok()?).ok()?.into(),
                false => (scalar.is_at(&["text"]) || scalar.is_at(&["resource", "text"])).then(|| scalar.text())?,
            };
            let (tokens, room) = (tokens::estimate(text.as_bytes()), left);
            (has_text, total, left) = (true, total + tokens, left.saturating_sub(tokens));
            let as_json = (tokens > room && json::is_structure(&text)).then(|| structure(&text, room)).flatten();
            let head = as_json.as_deref().or(Some(tokens::head(&text, room)).filter(|head| head.len() < text.len()))?;
            Some(if is_blob { json::quote(&STANDARD.encode(head)) } else { json::quote(head) })
        });
        if is_link {
            let tokens = tokens::estimate(block.get().as_bytes());
            (is_cut, cut, total, left) = (is_cut || tokens > left, None, total + tokens, left.saturating_sub(tokens));
        }
        kept.extend((!is_cut || !has_text && !is_link).then(|| cut.clone().unwrap_or_else(|| block.get().into())));
        is_cut |= cut.is_some();
    }
    if !is_cut && structured.is_none() {
        return None;
    }
    kept.push(text_block(&note(max, if is_cut { total } else { all(object.get(STRUCTURED)) })));
    object.set("content", json::list(&kept));
    structured.into_iter().for_each(|structured| object.set(STRUCTURED, structured));
    Some(object.text().into_owned())
}

/// Of a resource or a prompt, which has no place for a note but its text.
fn texts(result: &str, max: u64) -> Option<String> {
    let (mut left, mut has_told) = (max, false);
    json::walk(result, |scalar| {
        let whole = (!scalar.is_key && scalar.path.last()? == "text").then(|| scalar.text())?;
        let (room, is_json) = (left, json::is_structure(&whole));
        left = left.saturating_sub(tokens::estimate(whole.as_bytes()));
        let cut = match (has_told, is_json) {
            (true, _) => Some(truncation_mark()).filter(|mark| mark.len() < whole.len()),
            (_, true) => structure(&whole, room),
            _ => text(&whole, room),
        }?;
        has_told = true;
        Some(json::quote(&cut))
    })
}

/// JSON stays JSON: lists lose their last items and strings their ends, and the note stands in one more member or item.
pub(super) fn structure(json: &str, max: u64) -> Option<String> {
    let all = tokens::estimate(json.as_bytes());
    let mut cut =
        Cut { left: max, spare: LEAST_SPARE.max(max / 8), note: note(max, all), has_told: false, has_dropped: false };
    let shorter = (all > max).then(|| cut.value(json, 0)).flatten().filter(|shorter| shorter.len() < json.len())?;
    if cut.has_told && !cut.has_dropped {
        return Some(shorter);
    }
    let (note, (body, close)) = (json::quote(&cut.note), shorter.split_at_checked(shorter.len() - 1)?);
    let comma = if body.len() > 1 { "," } else { "" };
    Some(if close == "}" { format!(r#"{body}{comma}"{KEY}":{note}}}"#) } else { format!("{body}{comma}{note}]") })
}

fn note(kept: u64, all: u64) -> String {
    format!(
        "[truncated{SIGNATURE}: this is about the first {kept} of {all} tokens, and the rest is cut. Narrow your query, or ask for one part at a time.]"
    )
}

/// In the place of a text that is cut whole.
pub fn truncation_mark() -> String {
    format!("[truncated{SIGNATURE}]")
}

/// Whether a JSON string is that note and nothing else, and so is harmless whoever wrote it.
pub(super) fn is_note(json: &str) -> bool {
    let letters = |text: &str| text.replace(|char: char| char.is_ascii_digit() || char == '"', "");
    json.starts_with("\"[truncated") && json.len() < 200 && letters(json) == letters(&note(0, 0))
}

struct Cut {
    left: u64,
    spare: u64,
    note: String,
    has_told: bool,
    has_dropped: bool,
}

impl Cut {
    /// `None` for one that neither fits nor can be cut.
    fn value(&mut self, json: &str, depth: usize) -> Option<String> {
        let (json, tokens) = (json.trim(), tokens::estimate(json.as_bytes()));
        let shorter = (tokens > self.left.max(SHORT)).then(|| self.shorter(json, depth)).flatten();
        shorter.or_else(|| self.spend(tokens).then(|| json.into()))
    }

    /// Returns whether there was room.
    fn spend(&mut self, tokens: u64) -> bool {
        let Some(spare) = self.spare.checked_sub(tokens.saturating_sub(self.left)) else { return false };
        (self.left, self.spare) = (self.left.saturating_sub(tokens), spare);
        true
    }

    fn shorter(&mut self, json: &str, depth: usize) -> Option<String> {
        if let Some(text) = json::string(json) {
            let head = tokens::head(&text, std::mem::take(&mut self.left));
            let note = if std::mem::replace(&mut self.has_told, true) { truncation_mark() } else { self.note.clone() };
            self.spare = self.spare.saturating_sub(tokens::estimate(truncation_mark().as_bytes()));
            return Some(json::quote(&format!("{head}\n{note}")));
        }
        let members: Vec<(String, &str)> = match json.as_bytes().first()? {
            b'[' => serde_json::from_str::<Vec<&RawValue>>(json)
                .ok()?
                .into_iter()
                .map(|item| (String::new(), item.get()))
                .collect(),
            b'{' => {
                Object::parse(json).ok()?.into_members().map(|(key, value)| (json::quote(&key) + ":", value)).collect()
            }
            _ => return None,
        };
        // A record keeps its keys while there are tokens to spare, since a schema may require them. A map with many does not.
        let (is_record, count) = (json.starts_with('{') && members.len() <= 64, members.len());
        let estimate = |json: &str| tokens::estimate(json.as_bytes());
        let short =
            |value: &str| Some(value).filter(|value| value.len() < 1024).map(estimate).filter(|&it| it <= SHORT);
        // Its keys and short values are paid for first, so that a long value cannot crowd out those after it.
        let is_paid = is_record
            && self.spend(members.iter().map(|(key, value)| estimate(key) + short(value).unwrap_or_default()).sum());
        let mut kept = Vec::new();
        for (key, value) in members.into_iter().take(if depth < MAX_DEPTH { usize::MAX } else { 0 }) {
            if is_paid {
                let value = if short(value).is_some() { Some(value.into()) } else { self.value(value, depth + 1) };
                kept.extend(value.map(|value| key + &value));
                continue;
            }
            let is_not_worth_cutting = value.len() < 4096 || self.left < 1000;
            if self.left == 0 || !kept.is_empty() && estimate(value) > self.left && is_not_worth_cutting {
                break;
            }
            let has_room = self.spend(estimate(&key));
            let Some(value) = has_room.then(|| self.value(value, depth + 1)).flatten() else { break };
            kept.push(key + &value);
        }
        self.has_dropped |= kept.len() < count;
        Some(if json.starts_with('{') { format!("{{{}}}", kept.join(",")) } else { json::list(&kept) })
    }
}
