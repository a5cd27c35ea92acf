//! What a user's message or a result vouches for.

use std::borrow::Cow;

use content::{Form, fields, json, words};
use foldhash::HashSet;
use ledger::{Key, Op, Past, Word, Words};
use policy::Returns;
use serde::{Deserialize, Serialize};

use super::word_key;
use crate::{Revision, case::Case};

/// The result of a call with more distinct words than this vouches for nothing, since a permit must hold them all.
const MAX_ECHOES: usize = 2000;

/// The right of a call's result to vouch.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Voucher {
    /// The words of the call's arguments.
    echoes: String,
}

/// What to tell the ledger of a conversation.
#[derive(Default)]
pub(crate) struct Lesson {
    pub(crate) marks: u8,
    words: Words,
    by_user: bool,
}

impl Voucher {
    pub(crate) fn of(case: &Case) -> Option<Self> {
        case.tool.filter(|tool| tool.returns != Returns::Untrusted && case.revision.policy.checks_provenance)?;
        let (key, mut echoes) = (word_key(case.revision, case.conversation.key), HashSet::default());
        json::walk(&case.arguments.sent, |scalar| {
            // The name of an argument is the tool's own word.
            if echoes.len() <= MAX_ECHOES && !scalar.path.is_empty() {
                let (text, mut add) =
                    (scalar.text(), |word: Option<Cow<str>>| echoes.extend(word.map(|word| Word::new(&key, &[word]))));
                words::each(&text, &mut add);
                // A tool may take a query apart.
                text.split(['%', '=', '&', '?', '/', '^', '~'])
                    .filter(|part| part.len() < text.len())
                    .for_each(|part| words::each(part, &mut add));
            }
            None
        });
        (echoes.len() <= MAX_ECHOES).then(|| Self { echoes: echoes.iter().map(Word::as_str).collect() })
    }

    pub(crate) fn read(
        &self,
        revision: &Revision,
        conversation: Key,
        returns: Returns,
        payload: &str,
        form: Form,
    ) -> Lesson {
        let mut reader = Reader {
            key: word_key(revision, conversation),
            echoes: Word::split(&self.echoes).collect(),
            words: Words::default(),
        };
        let is_trusted = returns == Returns::Trusted;
        if form == Form::Raw {
            reader.text(payload, is_trusted);
        } else {
            json::walk(payload, |scalar| {
                if scalar.is_at(&["content", "text"])
                    || scalar.is_at(&["content", "resource", "text"])
                    || scalar.is_at(&["contents", "text"])
                {
                    reader.text(&scalar.text(), is_trusted);
                } else if scalar.path.first().is_some_and(|key| key == "structuredContent")
                    || scalar.is_at(&["content", "uri"])
                {
                    reader.field(&scalar.text(), is_trusted);
                }
                None
            });
        }
        Lesson { words: reader.words, ..Lesson::default() }
    }
}

impl Lesson {
    pub(crate) fn of_marks(marks: u8) -> Self {
        Self { marks, ..Self::default() }
    }

    pub(crate) fn of_messages(revision: &Revision, conversation: Key, messages: &[&str]) -> Self {
        let mut reader =
            Reader { key: word_key(revision, conversation), echoes: HashSet::default(), words: Words::default() };
        // The latest first, in case not all can be kept.
        messages.iter().rev().for_each(|message| reader.field(message, true));
        Self { marks: 0, words: reader.words, by_user: true }
    }

    /// `None` if there is nothing to tell.
    pub(crate) fn into_op(self) -> Option<Op> {
        let (words, is_whole) = self.words.fitted(self.by_user);
        let marks = self.marks | if is_whole { 0 } else { Past::FORGOT };
        (marks != 0 || !words.is_empty()).then_some(Op::Learn { marks, words, by_user: self.by_user })
    }
}

struct Reader {
    key: [u8; 16],
    echoes: HashSet<Word>,
    words: Words,
}

impl Reader {
    fn text(&mut self, text: &str, is_trusted: bool) {
        match if is_trusted { fields::of_literal(text) } else { fields::of(text) } {
            Some(fields) => {
                // The rows of a list repeat their keys, and many values.
                let mut seen = HashSet::default();
                fields.iter().filter(|&field| seen.insert(field)).for_each(|field| self.field(field, is_trusted));
            }
            None if is_trusted => self.field(text, true),
            None => {}
        }
    }

    /// A trusted one vouches for any run of its words, and another only for itself whole.
    fn field(&mut self, field: &str, is_trusted: bool) {
        let Self { key, echoes, words: all } = self;
        if all.is_crowded() {
            return;
        }
        if is_trusted {
            words::each(content::head(field, 1 << 20), |word| match word.map(|word| Word::new(key, &[word])) {
                Some(word) => all.push(word, echoes.contains(&word)),
                None => all.end_run(),
            });
        } else if fields::is_value(field)
            && let words = words::of(field)
            && !words.is_empty()
        {
            all.push(Word::new(key, &words), words.iter().all(|word| echoes.contains(&Word::new(key, &[word]))));
            all.end_run();
        }
    }
}
