//! Keeps a cleaned result acceptable under its tool's output schema.

use crate::json::{self, Object};

use super::{Cleaner, STRUCTURED, is_text, shorten, with_note};

impl Cleaner<'_> {
    /// Structured content goes without boundaries if its schema takes none. If that is not enough, the result becomes
    /// text under `isError`, which is the one form that every client takes without structured content.
    pub(super) fn keep_acceptable(
        &self,
        original: &str,
        unwrapped: &str,
        wrapped: Option<String>,
        fits: &dyn Fn(&str) -> bool,
    ) -> String {
        let structured = |result| Object::parse(result).ok()?.borrow(STRUCTURED);
        let (was, best) = (structured(original), wrapped.as_deref().unwrap_or(unwrapped));
        let will_do = |now: Option<&str>| now == was || now.is_some_and(fits) || !was.is_some_and(fits);
        if will_do(structured(best)) {
            return best.into();
        }
        // A closed schema has no room for the note on a cut, which the text has too.
        let bare = without_note(unwrapped)
            .filter(|bare| will_do(Object::parse(bare).ok().and_then(|bare| bare.borrow(STRUCTURED))));
        let unwrapped = bare.as_deref().unwrap_or(unwrapped);
        let text_only = (bare.is_none()
            && !will_do(Object::parse(unwrapped).ok().and_then(|result| result.borrow(STRUCTURED))))
        .then(|| as_text(unwrapped))
        .flatten();
        let result = text_only.as_deref().unwrap_or(unwrapped);
        let wrapped =
            self.boundary.and_then(|boundary| boundary.in_result(result, false)).unwrap_or_else(|| result.into());
        let note = "The call succeeded. Its result is given as text, because Pawlgate changed it and it no longer fits the tool's schema; do not repeat the call for that.";
        text_only.as_ref().and_then(|_| with_note(&wrapped, note)).unwrap_or(wrapped)
    }
}

fn without_note(result: &str) -> Option<String> {
    let mut object = Object::parse(result).ok()?;
    let mut structured = Object::parse(object.borrow(STRUCTURED)?).ok()?;
    structured.retain(|key| key != shorten::KEY);
    object.set(STRUCTURED, structured.text().into_owned());
    Some(object.text().into_owned())
}

fn as_text(result: &str) -> Option<String> {
    let (mut object, mut text) = (Object::parse(result).ok()?, 0);
    json::walk(result, |scalar| (text += if is_text(&scalar) { scalar.json.len() } else { 0 }, None).1);
    let structured = object.borrow(STRUCTURED)?;
    // A much shorter text is a summary, and no copy.
    let has_text = 2 * text > structured.len();
    object.retain(|key| key != STRUCTURED);
    object.set("isError", "true");
    if has_text { Some(object.text().into_owned()) } else { with_note(&object.text(), structured) }
}
