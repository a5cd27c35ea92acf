//! Where a call's targets came from. Once a conversation has read what anybody could have written, a call that acts
//! must go only where the user, a trusted result or the policy has pointed.

mod learn;

use std::collections::BTreeMap;

use content::{json, words};
pub(crate) use learn::{Lesson, Voucher};
use ledger::{Gate, Key, Past, Scrutiny, Word};
use policy::{Effect, Provenance, Tool};

use crate::{Code, Refusal, Revision, case::Case, refusal::Cause};

/// Screening has found something in the conversation.
pub(crate) const FLAGGED: u8 = 4;
/// In a replay: the record lacks a result that vouches, or part of a user's message; or a tool has other `returns` now.
pub(crate) const UNREAD: u8 = 8;
pub(crate) const UNHEARD: u8 = 16;
pub(crate) const CHANGED: u8 = 32;

const MAX_VALUES: usize = 100;
/// A longer value is not looked for.
const MAX_WORDS: usize = 64;
const LINKS: &str = "links";

/// For each target and for [`LINKS`], as a decision's `vouched`.
pub(crate) type Answers = BTreeMap<String, i32>;

/// The values of one call that need vouching for.
pub(crate) struct Suspects<'a> {
    /// Each under the name of its target. An `irreversible` call's targets must be the user's own words.
    values: Vec<(&'a str, String)>,
    tool: &'a Tool,
    /// What puts the call in doubt whatever vouches.
    flaw: Option<&'static str>,
}

/// Why a call is in doubt.
#[derive(Default)]
pub(crate) struct Doubt {
    /// For the model, without any value.
    cause: String,
    /// For an approver.
    pub(crate) why: Vec<String>,
    pub(crate) values: Vec<String>,
}

impl<'a> Suspects<'a> {
    pub(crate) fn of(case: &Case, tool: &'a Tool) -> Option<Self> {
        let (known, args) = (&case.revision.policy.known_targets, &case.arguments.value);
        let is_free = |argument: &str| tool.fixed_args.iter().all(|fixed| fixed != argument);
        let (mut values, mut has_target) =
            ((tool.is_scrutinised() && case.effect != Effect::Read).then(Vec::new)?, false);
        for target in &tool.targets {
            let found = target.values(args);
            has_target |= !found.is_empty();
            let is_open = |value: &String| {
                is_free(target.argument()) && (tool.effect == Effect::Irreversible || !known.has(value))
            };
            values.extend(
                found.into_iter().filter(is_open).map(|value| (target.name.as_str(), value)).take(MAX_VALUES + 1),
            );
        }
        json::walk(&case.arguments.sent, |scalar| {
            let text = scalar.path.first().is_none_or(|argument| is_free(argument)).then(|| scalar.text())?;
            for link in words::links(&text).filter(|link| !known.has(link)) {
                if values.len() <= MAX_VALUES && values.iter().all(|(_, value)| value != link) {
                    values.push((LINKS, link.into()));
                }
            }
            None
        });
        let flaw = match values.len() {
            _ if !has_target => Some("it has no target that could be checked"),
            ..=MAX_VALUES => None,
            _ => Some("it has more than 100 targets and links, which is too many to check"),
        };
        values.truncate(MAX_VALUES);
        Some(Self { values, tool, flaw })
    }

    pub(crate) fn scrutiny(&self, case: &Case) -> Scrutiny {
        let key = if self.values.is_empty() { [0; 16] } else { word_key(case.revision, case.conversation.key) };
        let forms = |value: &str| {
            let words =
                Some(words::of(value)).filter(|words| words::spell(value) && (1..=MAX_WORDS).contains(&words.len()))?;
            let mut forms =
                vec![String::from_iter(words.iter().map(|word| Word::new(&key, &[word]).as_str().to_owned()))];
            forms.extend((words.len() > 1).then(|| Word::new(&key, &words).as_str().into()));
            Some(forms)
        };
        let gate = match self.tool.provenance {
            Provenance::Alert => Gate::Never,
            _ if self.flaw.is_some() || case.lacks("args") => Gate::Always,
            _ => Gate::IfUnvouched,
        };
        Scrutiny {
            gate,
            values: self
                .values
                .iter()
                .map(|(what, value)| (self.needs_user(what), forms(value).unwrap_or_default()))
                .collect(),
        }
    }

    /// Also fills in `answers`. The error is that a replay cannot tell.
    pub(crate) fn judge(&self, case: &Case, past: Past, answers: &mut Answers) -> Result<Option<Doubt>, Refusal> {
        if !past.has(Past::TAINTED) {
            return Ok(None);
        }
        let mut doubt = Doubt::default();
        self.flaw.into_iter().for_each(|flaw| doubt.add(flaw.into(), format!("The call is in doubt: {flaw}")));
        let targets = self.tool.targets.iter().map(|target| (target.name.as_str(), Some(target.argument())));
        for (what, argument) in targets.chain([(LINKS, None)]) {
            let own = || self.values.iter().enumerate().filter(|(_, (name, _))| *name == what);
            let open = Vec::from_iter(
                own()
                    .filter(|(index, _)| past.unvouched >> index.min(&Past::LAST_BIT) & 1 == 1)
                    .map(|(_, (_, value))| value),
            );
            let (name, count) =
                (if self.needs_user(what) { format!("{what} by user") } else { what.into() }, own().count() as i32);
            let is_hidden = case.given.is_some()
                && case.lacks(&argument.map_or("args".into(), |argument| format!("args.{argument}")));
            let is_vouched = if is_hidden
                || !open.is_empty() && past.has(if self.needs_user(what) { UNHEARD } else { UNHEARD | UNREAD })
            {
                let recorded = case
                    .given
                    .and_then(|given| given.vouched.get(&name))
                    .filter(|answer| !past.has(CHANGED) && (is_hidden || answer.abs() == count));
                let lacking = || {
                    Refusal::new(
                        Code::NotAllowed,
                        "provenance",
                        format!("the record lacks what may vouch for `{what}`"),
                    )
                };
                *recorded.ok_or_else(|| lacking().because_of(Cause::Unknown))? >= 0
            } else {
                open.is_empty()
            };
            answers.insert(name, if is_vouched { count } else { -count });
            if is_vouched {
                continue;
            }
            let (subject, source) = (
                if what == LINKS { "a link in it".into() } else { format!("its `{what}`") },
                if self.needs_user(what) {
                    "was not named by the user, which an irreversible call needs"
                } else {
                    "came from neither the user nor a trusted source"
                },
            );
            for value in open.into_iter().map(String::as_str).chain(is_hidden.then_some("")) {
                let value = case.masker().excerpt(value, 200).0.into_owned();
                doubt.add(
                    format!("{subject} {source}"),
                    format!("The call is in doubt: {subject}, {}, {source}", json::quote(&value)),
                );
                doubt.values.push(value);
            }
        }
        if past.has(Past::FORGOT) && !doubt.values.is_empty() {
            doubt.why.push(
                "The conversation has seen more values than it can keep, so what vouched may be forgotten".into(),
            );
        }
        Ok((!doubt.why.is_empty()).then_some(doubt))
    }

    fn needs_user(&self, what: &str) -> bool {
        self.tool.effect == Effect::Irreversible && what != LINKS
    }
}

impl Doubt {
    pub(crate) fn refusal(&self, tool: &str) -> Refusal {
        let message = format!(
            "`{tool}` did not run, because this conversation has read untrusted content and {}; do not retry, and tell the user.",
            self.cause
        );
        Refusal::new(Code::NotAllowed, "provenance", message)
    }

    pub(crate) fn alert(&self, tool: &str) -> String {
        format!("a call to `{tool}` ran in a tainted conversation, though {}", self.cause)
    }

    fn add(&mut self, cause: String, why: String) {
        if self.why.is_empty() {
            self.cause = cause;
        }
        self.why.push(why);
    }
}

/// Each conversation has its own, so that the ledger does not show which have words in common.
fn word_key(revision: &Revision, Key { tag, name }: Key) -> [u8; 16] {
    let mut hasher = blake3::Hasher::new_keyed(revision.keys.fact_key());
    hasher.update(tag.as_str().as_bytes()).update(name.as_str().as_bytes());
    hasher.finalize().as_bytes().first_chunk().copied().unwrap_or_default()
}
