//! A request's input in tokens, on the high side.

use content::{json, tokens};
use upstream::model::Api;

use super::request::Request;

/// More than providers count for any one picture.
const PICTURE: u64 = 5000;
/// Anthropic adds a prompt of its own where there are tools.
const TOOL_PROMPT: u64 = 700;
/// Many chat templates bring a system prompt of their own.
const TEMPLATE: u64 = 32;

pub(super) fn input(request: &Request) -> u64 {
    let added = if request.api == Api::Messages && request.body.get("tools").is_some() { TOOL_PROMPT } else { 0 };
    TEMPLATE + added + request.body.iter().map(|(_, value)| of(value)).sum::<u64>()
}

/// The JSON around the texts stands for what a chat template adds.
pub(super) fn of(json: &str) -> u64 {
    let (mut text, mut others) = (tokens::ceiling(json.as_bytes()), 0);
    json::walk(json, |scalar| {
        let (key, bytes) = (scalar.path.last().filter(|_| !scalar.is_key)?.as_ref(), scalar.json.len() as u64);
        let is_within = |parent: &str| scalar.path.iter().rev().nth(1).is_some_and(|key| key == parent);
        let is_blob = || !content::head(scalar.json, 4096).contains(' ');
        let own = match key {
            "image_url" | "file_id" | "file_url" => PICTURE,
            "url" if is_within("image_url") || is_within("source") => PICTURE,
            // A page of a PDF counts about 2,500 tokens, and a picture far less than its bytes suggest.
            "data" if is_within("source") && scalar.json.starts_with("\"JVBER") => PICTURE + bytes / 16,
            "data" if is_within("source") && is_blob() => PICTURE,
            "data" if is_within("input_audio") => PICTURE + bytes / 100,
            "file_data" if is_blob() => PICTURE + bytes / 16,
            "encrypted_content" | "signature" if is_blob() => bytes / 4,
            _ => return None,
        };
        (text, others) = (text.saturating_sub(tokens::ceiling(scalar.json.as_bytes())), others + own);
        None
    });
    text + others
}
