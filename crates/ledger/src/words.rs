//! The words that vouch for values. Each is a keyed hash of seven characters and a mark, so that a search for text
//! finds them; a space ends each run of words that stood together.

use std::hash::Hasher;

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use foldhash::HashSet;
use serde::{Deserialize, Serialize};
use siphasher::sip::SipHasher13;

use crate::MAX_WORDS;

const HASH: usize = 7;
/// A word takes this many bytes at most.
pub(crate) const ROOM: usize = HASH + 2;
const PLAIN: char = '.';
/// The result only repeats this word from its call. A run of such words vouches for nothing.
const ECHO: char = '!';

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Word([u8; HASH]);

impl Word {
    /// Several `parts` make one word of their own.
    pub fn new(key: &[u8; 16], parts: &[impl AsRef<str>]) -> Self {
        let (mut hasher, mut text) = (SipHasher13::new_with_key(key), [0; HASH + 1]);
        for part in parts {
            hasher.write(part.as_ref().as_bytes());
            hasher.write_u8(0xff);
        }
        URL_SAFE_NO_PAD.encode_slice(hasher.finish().to_le_bytes().split_at(6).0, &mut text).ok();
        Self(text.first_chunk().copied().unwrap_or_default())
    }

    pub fn as_str(&self) -> &str {
        str::from_utf8(&self.0).unwrap_or_default()
    }

    /// The words of a text that was put together from [`Self::as_str`].
    pub fn split(joined: &str) -> impl Iterator<Item = Self> {
        joined.as_bytes().as_chunks().0.iter().copied().map(Self)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Words(String);

impl Words {
    /// Adds a word to the current run.
    pub fn push(&mut self, word: Word, is_echo: bool) {
        self.0.push_str(word.as_str());
        self.0.push(if is_echo { ECHO } else { PLAIN });
    }

    pub fn end_run(&mut self) {
        if !self.0.is_empty() && !self.0.ends_with(' ') {
            self.0.push(' ');
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether there are several times more than a conversation can keep.
    pub fn is_crowded(&self) -> bool {
        self.0.len() > 4 * MAX_WORDS[0] * ROOM
    }

    /// The first that fit in one [`crate::Op::Learn`], without repeated runs, and whether those are all.
    pub fn fitted(self, by_user: bool) -> (Self, bool) {
        let (mut seen, mut kept, room) = (HashSet::default(), String::with_capacity(self.0.len()), after_trim(by_user));
        for run in self.0.split_terminator(' ').filter(|run| run.contains(PLAIN) && seen.insert(*run)) {
            let left = room.saturating_sub(kept.len() + 1) / (HASH + 1) * (HASH + 1);
            if left > 0 {
                kept.extend([run.get(..left).unwrap_or(run), " "]);
            }
            if left < run.len() {
                return (Self(kept), false);
            }
        }
        (Self(kept), true)
    }

    /// Returns whether any had to be forgotten.
    pub(crate) fn append(&mut self, more: &Self, by_user: bool) -> bool {
        self.0.push_str(&more.0);
        if self.0.len() <= after_trim(by_user) / 3 * 4 {
            return false;
        }
        let (mut seen, mut size) = (HashSet::default(), 0);
        let distinct = self.0.split_inclusive(' ').rev().filter(|run| seen.insert(*run));
        let kept = Vec::from_iter(distinct.take_while(|run| (size += run.len(), size <= after_trim(by_user)).1));
        self.0 = kept.into_iter().rev().collect();
        size > after_trim(by_user)
    }

    /// `form` is words put together from [`Word::as_str`].
    pub(crate) fn vouch_for(&self, form: &str) -> bool {
        let wanted = form.as_bytes().as_chunks::<HASH>().0;
        let stands_at = |at: usize| {
            let held = self.0.as_bytes().split_at(at).1.as_chunks::<{ HASH + 1 }>().0.get(..wanted.len())?;
            Some(
                held.iter().zip(wanted).all(|(held, word)| held.starts_with(word))
                    && held.iter().any(|held| held[HASH] == PLAIN as u8),
            )
        };
        form.get(..HASH).is_some_and(|first| self.0.match_indices(first).any(|(at, _)| stands_at(at) == Some(true)))
    }
}

/// Three quarters of the bytes that a conversation may hold.
fn after_trim(by_user: bool) -> usize {
    let [results, user] = MAX_WORDS;
    (if by_user { user } else { results }) * ROOM / 4 * 3
}
