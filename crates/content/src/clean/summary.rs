//! What a model is given to sum up, and the result that its summary becomes.

use super::{SIGNATURE, STRUCTURED, is_text, text_block};
use crate::{
    json::{self, Object},
    tokens,
};

/// The texts of a tool's result, or else its structured content. `None` for one of a prompt or a resource.
pub fn source(result: &str, is_raw: bool) -> Option<String> {
    if is_raw {
        return Some(result.into());
    }
    let (object, mut text) =
        (Object::parse(result).ok().filter(|result| result.get("content").is_some())?, String::new());
    json::walk(result, |scalar| (is_text(&scalar).then(|| text.extend([&scalar.text(), "\n"])), None).1);
    Some(object.get(STRUCTURED).filter(|structured| structured.len() > 2 * text.len()).map_or(text, String::from))
}

/// `summary` is of the `head` of a `whole` text. It takes the place of the texts `within` an MCP result, if there is one.
pub fn result(summary: &str, (head, whole): (&str, &str), within: Option<&str>, keeps_structure: bool) -> String {
    let [head, whole] = [head, whole].map(|text| tokens::estimate(text.as_bytes()));
    let part = if head < whole { format!("the first {head} of ") } else { String::new() };
    let text = format!(
        "[truncated{SIGNATURE}: a model summed up {part}the result's {whole} tokens. Narrow your query for the exact text.]\n{summary}"
    );
    let Some(mut result) = within.and_then(|result| Object::parse(result).ok()) else { return text };
    let is_other = |block: &&str| {
        Object::parse(block)
            .is_ok_and(|block| matches!(block.string("type").as_deref(), Some("image" | "audio" | "resource_link")))
    };
    let (first, others) = (text_block(&text), json::items(result.borrow("content").unwrap_or_default()));
    result.set("content", json::list([first.as_str()].into_iter().chain(others.into_iter().filter(is_other))));
    // Some clients show the model only this.
    result.retain(|key| keeps_structure || key != STRUCTURED);
    result.text().into_owned()
}
