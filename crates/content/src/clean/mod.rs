//! Stage 7: screens, redacts, truncates and wraps a result. What none of that touches keeps its bytes.

mod boundary;
mod schema;
mod shorten;
pub mod summary;
mod survey;
mod text;

use std::{borrow::Cow, sync::LazyLock};

use base64::{Engine, engine::general_purpose::STANDARD};
pub use boundary::Boundary;
use memchr::memmem::Finder;
pub use shorten::truncation_mark;

use crate::{
    Masker, Redactor, Screen,
    json::{self, Object, Scalar},
    secrets,
    sketch::Sketch,
    span_in, tokens,
};

/// What each of Pawlgate's masks holds, after one of [`MASK_VERBS`].
const SIGNATURE: &str = " by pawlgate";
const MASK_VERBS: [&str; 3] = ["[redacted", "[withheld", "[truncated"];
const STRUCTURED: &str = "structuredContent";
/// A shorter string of a structured result is a value, and not prose.
pub(crate) const LONGEST_VALUE: usize = 80;

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    /// The `result` of an MCP response.
    Result,
    /// Its `error`.
    Error,
    /// Any text, which may be JSON.
    Raw,
}

/// The default changes nothing.
#[derive(Clone, Copy, Default)]
pub struct Cleaner<'a> {
    /// Knows the credentials that upstreams are given, in case one repeats them.
    pub credentials: Option<&'a Masker>,
    /// Will mask the payload for the record. It looks at long texts here, while they are decoded and sketched.
    pub recorder: Option<&'a Masker>,
    pub screen: Option<&'a Screen>,
    /// A passage that screening finds stays, between marks.
    pub only_marks: bool,
    pub redactor: Option<&'a Redactor>,
    pub max_tokens: Option<u64>,
    pub boundary: Option<Boundary<'a>>,
    /// Whether a client would accept this as the structured content.
    pub fits_schema: Option<&'a dyn Fn(&str) -> bool>,
}

#[derive(Default)]
pub struct Findings {
    /// The first few passages that screening found, each with its pattern's name.
    pub passages: Vec<(String, String)>,
    /// A hash of all of them.
    pub passages_hash: [u8; 32],
    pub redactions: usize,
    pub is_truncated: bool,
    /// The `recorder` is known to find nothing in the payload.
    pub needs_no_masking: bool,
    /// The latest object whose `name` or `key` was that of a secret, so that its `value` is one.
    named_a_secret: Option<usize>,
    /// How many texts that are JSON lie around the one that is being cleaned.
    layers: u8,
}

/// The first of Pawlgate's own masks in `text`: what it says was done.
pub fn own_mask_in(text: &str) -> Option<&'static str> {
    let verb =
        |at: usize| MASK_VERBS.into_iter().find(|verb| text.as_bytes().split_at(at).0.ends_with(verb.as_bytes()));
    static FINDER: LazyLock<Finder> = LazyLock::new(|| Finder::new(SIGNATURE));
    FINDER.find_iter(text.as_bytes()).find_map(|at| verb(at)?.strip_prefix('['))
}

impl Cleaner<'_> {
    /// `None` if nothing has changed.
    pub fn clean(&self, payload: &str, form: Form, findings: &mut Findings) -> Option<String> {
        let is_json = form != Form::Raw || json::is_structure(payload);
        let mut text = self.without_credentials(payload, is_json, findings).map_or(payload.into(), Cow::Owned);
        if self.screen.is_some() || self.redactor.is_some() {
            let payload = &*text;
            let cleaned = match form {
                Form::Result => self.result(payload, findings),
                // Its code is the protocol's.
                Form::Error => json::walk(payload, |scalar| {
                    self.scalar(&scalar, 1, None, findings).filter(|_| !scalar.is_at(&["code"]))
                }),
                Form::Raw => self.text(payload, findings),
            };
            text = cleaned.map_or(text, Cow::Owned);
        }
        if let Some(max) =
            self.max_tokens.filter(|&max| text.len() as u64 > max && tokens::estimate(text.as_bytes()) > max)
        {
            let shortened = match form {
                Form::Result => shorten::result(&text, max),
                _ if is_json => shorten::structure(&text, max),
                _ => shorten::text(&text, max),
            };
            findings.is_truncated = shortened.is_some();
            text = shortened.map_or(text, Cow::Owned);
        }
        let wrapped = self.boundary.and_then(|boundary| match form {
            Form::Result => boundary.in_result(&text, true),
            Form::Error => json::walk(&text, |scalar| {
                (scalar.is_at(&["message"]) && scalar.is_string() || is_prose(&scalar))
                    .then(|| boundary.around_json(scalar.json))
            }),
            Form::Raw if is_json => {
                json::walk(&text, |scalar| is_prose(&scalar).then(|| boundary.around_json(scalar.json)))
            }
            Form::Raw => (!text.is_empty())
                .then(|| boundary.marks(&text, |name| name.into()).join(&["\n", &text, "\n"].concat())),
        });
        match (wrapped, text, self.fits_schema.filter(|_| form == Form::Result)) {
            (None, Cow::Borrowed(_), _) => None,
            (wrapped, text, None) => wrapped.or(Some(text.into_owned())),
            (wrapped, text, Some(fits)) => Some(self.keep_acceptable(payload, &text, wrapped, fits)),
        }
    }

    fn result(&self, payload: &str, findings: &mut Findings) -> Option<String> {
        // After a redaction, this is no longer the payload that is recorded.
        let (recorder, mut plain) = (self.recorder.filter(|_| findings.redactions == 0), Vec::new());
        let structured = Object::split(payload).ok().and_then(|result| result.borrow(STRUCTURED));
        let structured = structured.filter(|json| json::may_be_structure(json)).map(Sketch::of);
        let leads = structured.as_ref().map(|sketch| self.survey(sketch).leads(sketch));
        let left = structured.iter().filter(|sketch| recorder.is_some_and(|it| it.leaves(sketch)));
        plain.extend(left.map(|sketch| (span_in(payload, sketch.text), ())));
        let cleaned = json::walk(payload, |scalar| {
            if scalar.path.first().is_some_and(|key| key == STRUCTURED) {
                return match &leads {
                    Some(leads) => self.scalar(&scalar, 1, Some(leads.as_ref()?), findings),
                    None => self.scalar(&scalar, 1, None, findings),
                };
            }
            let Some(recorder) = recorder.filter(|_| scalar.json.len() > secrets::SHORT && is_text(&scalar)) else {
                return self.in_result(&scalar, findings);
            };
            let text = scalar.text();
            let sketch = Sketch::of(&text);
            plain.extend(recorder.leaves(&sketch).then(|| (span_in(payload, scalar.json), ())));
            self.sketched(&sketch, findings).map(|cleaned| json::quote(&cleaned))
        });
        findings.needs_no_masking = !plain.is_empty() && recorder.is_some_and(|it| it.leaves_the_rest(payload, plain));
        cleaned
    }

    fn in_result(&self, scalar: &Scalar, findings: &mut Findings) -> Option<String> {
        if !scalar.is_key && scalar.path.last().is_some_and(|key| key == "blob") {
            let text = String::from_utf8(STANDARD.decode(&*scalar.text()).ok()?).ok()?;
            return self.text(&text, findings).map(|cleaned| json::quote(&STANDARD.encode(cleaned)));
        }
        // Pictures and sound, and what the protocol reads.
        let unread =
            [&["content", "data"][..], &["content", "type"], &["messages", "content", "data"], &["requestState"]];
        if scalar.is_key || !scalar.is_string() || unread.iter().any(|path| scalar.is_at(path)) {
            return None;
        }
        self.text(&scalar.text(), findings).map(|cleaned| json::quote(&cleaned))
    }
}

/// `result` with a block of text before its others.
pub fn with_note(result: &str, note: &str) -> Option<String> {
    let mut result = Object::parse(result).ok()?;
    let rest = result.borrow("content").and_then(|content| content.strip_prefix('[')).unwrap_or("]").trim_start();
    result.set("content", format!("[{}{}{rest}", text_block(note), if rest.starts_with(']') { "" } else { "," }));
    Some(result.text().into_owned())
}

pub fn text_block(text: &str) -> String {
    format!(r#"{{"type":"text","text":{}}}"#, json::quote(text))
}

fn is_text(scalar: &Scalar) -> bool {
    scalar.is_string()
        && !shorten::is_note(scalar.json)
        && (scalar.is_at(&["content", "text"])
            || scalar.is_at(&["content", "resource", "text"])
            || scalar.is_at(&["contents", "text"]))
}

fn is_prose(scalar: &Scalar) -> bool {
    !scalar.is_key
        && !shorten::is_note(scalar.json)
        && scalar.json.len() > LONGEST_VALUE + 2
        && (!scalar.json.is_ascii() || scalar.json.contains([' ', '\\']))
}
