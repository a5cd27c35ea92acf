//! What is recorded of the doors besides calls: users' messages, and requests without a good credential.

use std::sync::Arc;

use api::{Entry, record::Event};
use foldhash::HashMap;
use ledger::{Digest, Key, Op, Past, Span, Stamp, Step, Verdict};
use parking_lot::Mutex;
use uuid::Uuid;

use crate::{
    Call, Door, Engine, Refusal, Revision, canonical,
    conversation::{Conversation, step_id},
    provenance::Lesson,
    records::now_us,
};

const MAX_MESSAGE: usize = 16 << 10;
/// Of the new messages in one request to a model, the last so many are recorded.
const MAX_NEWS: usize = 100;
/// Between two takings of the counts: how many failures get records, and how many addresses get counts.
const MAX_RECORDED: usize = 20;
const MAX_ADDRESSES: usize = 20;

pub(crate) fn new(kind: &str) -> Entry {
    Entry { id: Uuid::now_v7().as_bytes().to_vec().into(), at_us: now_us(), kind: kind.into(), ..Entry::default() }
}

pub(crate) fn of(kind: &str, revision: &Revision, call: &Call) -> Entry {
    Entry {
        door: call.door.name().into(),
        tenant: call.caller.tenant.clone(),
        user: call.caller.user.clone(),
        agent: call.caller.agent.clone(),
        conversation: Conversation::of(&revision.policy.name, call).recorded_id(revision),
        address: call.address.into(),
        trace_id: call.about.parent.map(|parent| parent.trace_id()).unwrap_or_default(),
        ..new(kind)
    }
}

/// Failed authentication, which anybody can cause, and so must not be able to fill a spool with.
#[derive(Default)]
pub struct Strangers(Mutex<(usize, HashMap<String, Entry>)>);

impl Strangers {
    /// Returns an entry to record now, unless this failure was only counted.
    pub fn note(&self, door: &str, address: &str, why: &str) -> Option<Entry> {
        let entry = |address: &str| {
            let text = content::Masker::default().excerpt(why, 500).0.into_owned();
            Entry { door: door.into(), address: address.into(), text, ..new("unauthenticated") }
        };
        let (recorded, counted) = &mut *self.0.lock();
        if *recorded < MAX_RECORDED {
            *recorded += 1;
            return Some(entry(address));
        }
        let address = if counted.len() < MAX_ADDRESSES || counted.contains_key(address) { address } else { "others" };
        counted.entry(address.into()).and_modify(|first| first.repeats += 1).or_insert_with(|| entry(address));
        None
    }

    pub fn take_counts(&self) -> impl Iterator<Item = Entry> + use<> {
        std::mem::take(&mut *self.0.lock()).1.into_values()
    }
}

impl Engine {
    /// Takes what the user of `call`'s conversation said. The call's tool and arguments mean nothing.
    pub async fn observe(&self, revision: &Revision, call: &Call<'_>, message: &str) -> Result<(), Refusal> {
        self.hear(revision, call, &[message], &[message]).await
    }

    /// Takes what a request to a model shows of its conversation: the user's messages, and whether it holds anything
    /// untrusted. Each request repeats the last, so a node tells the ledger only what it has not told it of late.
    pub async fn read_along(
        &self,
        revision: &Revision,
        call: &Call<'_>,
        messages: &[String],
        taints: bool,
    ) -> Result<(), Refusal> {
        let (key, hour) = (Conversation::of(&revision.policy.name, call).key, now_us() / 3_600_000_000);
        let name = |place: usize, text: &str| {
            canonical::keyed(
                revision.keys.fact_key(),
                &["heard", key.tag.as_str(), key.name.as_str(), &place.to_string(), text],
            )
        };
        let is_news = |name: &Digest| self.heard.get(name) != Some(hour);
        // A sub-agent's "user" is its parent.
        let messages = messages.iter().enumerate().filter(|_| call.caller.delegation_depth == 0);
        let (names, news): (Vec<_>, Vec<_>) =
            messages.map(|(place, text)| (name(place, text), text.as_str())).filter(|(name, _)| is_news(name)).unzip();
        let taint = taints.then(|| name(usize::MAX, "")).filter(is_news);
        if names.is_empty() && taint.is_none() {
            return Ok(());
        }

        // Only the first node to count a message records it.
        let count = |&name: &Digest| {
            (Key { name, ..key }, Op::Count { span: Span::Total([ledger::KEEP_MS]), max: 0, amount: 1, soft: true })
        };
        let ops = names
            .iter()
            .rev()
            .take(MAX_NEWS)
            .map(count)
            .chain(taint.and_then(|_| Some((key, Lesson::of_marks(Past::TAINTED).into_op()?))));
        let Ok(Verdict::Applied(counts)) =
            self.ledger.apply(&Arc::new(Step { id: step_id(Uuid::now_v7(), "heard"), ops: ops.collect() })).await
        else {
            return Err(Refusal::unavailable("ledger"));
        };
        let mut unrecorded = Vec::from_iter(
            news.iter().rev().take(MAX_NEWS).zip(counts).filter(|&(_, count)| count == 1).map(|(text, _)| *text),
        );
        unrecorded.reverse();
        self.hear(revision, call, &news, &unrecorded).await?;
        names.into_iter().chain(taint).for_each(|name| self.heard.insert(name, hour));
        Ok(())
    }

    async fn hear(
        &self,
        revision: &Revision,
        call: &Call<'_>,
        messages: &[&str],
        unrecorded: &[&str],
    ) -> Result<(), Refusal> {
        let (key, mut stamp) = (Conversation::of(&revision.policy.name, call).key, Stamp::default());
        if !self.learn(key, Lesson::of_messages(revision, key, messages), &mut stamp).await
            || !self.keep_words(revision, call, messages).await
        {
            return Err(Refusal::unavailable("ledger"));
        }
        unrecorded.iter().try_for_each(|message| {
            let text = match revision.masker.excerpt(message, MAX_MESSAGE) {
                (whole, true) => whole.into_owned(),
                (head, false) => format!("{head}[cut; {} bytes in all]", message.len()),
            };
            let entry = Entry { order: stamp.order, text, ..of("message", revision, call) };
            self.records.keep(Event::Entry(entry)).map(drop).map_err(|_| Refusal::unavailable("audit"))
        })
    }

    /// Records a request that is turned away before it has a caller.
    pub fn turn_away(&self, door: Door, address: &str, why: &str) {
        self.telemetry.unidentified(door);
        self.strangers.note(door.name(), address, why).map(|entry| self.records.keep(Event::Entry(entry)));
    }

    /// Records the failures of authentication that have only been counted.
    pub fn record_counts(&self) {
        self.strangers.take_counts().for_each(|entry| _ = self.records.keep(Event::Entry(entry)));
    }
}
