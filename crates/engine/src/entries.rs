//! What is recorded of the doors besides calls: users' messages, and requests without a good credential.

use api::{Entry, record::Event};
use foldhash::HashMap;
use parking_lot::Mutex;
use uuid::Uuid;

use crate::{Call, Engine, Refusal, Revision, conversation::Conversation, provenance::Lesson, records::now_us};

const MAX_MESSAGE: usize = 16 << 10;
/// Between two takings of the counts: how many failures get records, and how many addresses get counts.
const MAX_RECORDED: usize = 20;
const MAX_ADDRESSES: usize = 20;

pub(crate) fn new(kind: &str) -> Entry {
    Entry { id: Uuid::now_v7().as_bytes().to_vec().into(), at_us: now_us(), kind: kind.into(), ..Entry::default() }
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
        let (caller, conversation) = (call.caller, Conversation::of(&revision.policy.name, call));
        let mut stamp = ledger::Stamp::default();
        if !self.learn(conversation.key, Lesson::of_message(revision, conversation.key, message), &mut stamp).await {
            return Err(Refusal::unavailable("ledger"));
        }
        let entry = Entry {
            order: stamp.order,
            door: call.door.name().into(),
            tenant: caller.tenant.clone(),
            user: caller.user.clone(),
            agent: caller.agent.clone(),
            conversation: conversation.recorded_id(revision),
            address: call.address.into(),
            text: match revision.masker.excerpt(message, MAX_MESSAGE) {
                (whole, true) => whole.into_owned(),
                (head, false) => format!("{head}[cut; {} bytes in all]", message.len()),
            },
            trace_id: call.about.parent.map(|parent| parent.trace_id()).unwrap_or_default(),
            ..new("message")
        };
        self.records.keep(Event::Entry(entry)).map(drop).map_err(|_| Refusal::unavailable("audit"))
    }

    /// Records the failures of authentication that have only been counted.
    pub fn record_counts(&self) {
        self.strangers.take_counts().for_each(|entry| _ = self.records.keep(Event::Entry(entry)));
    }
}
