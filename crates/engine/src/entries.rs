//! Users' messages, and the other records that are not calls.

use api::{Entry, record::Event};
use ledger::{Digest, Key, Op, Past, Span, Stamp, Verdict};
use uuid::Uuid;

use crate::{
    Call, Engine, Refusal, Revision, canonical, conversation::Conversation, provenance::Lesson, records::now_us, steps,
};

const MAX_MESSAGE: usize = 16 << 10;
/// Of the new messages in one request to a model, the last so many are recorded.
const MAX_NEWS: usize = 100;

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

impl Engine {
    /// Takes what the user of `call`'s conversation said. The call's tool and arguments mean nothing.
    pub async fn observe(&self, revision: &Revision, call: &Call<'_>, message: &str) -> Result<(), Refusal> {
        // A sub-agent's "user" is its parent. An outside issuer's `act` may name the agent that the user talks to.
        let messages = Vec::from_iter(call.caller.inherited.fingerprints().next().is_none().then_some(message));
        self.hear(revision, call, &messages, &messages).await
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
        // Here nobody has claimed that they are the user's, so any delegation casts doubt.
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
        let step = steps::fresh(ops);
        let Ok(Verdict::Applied(counts)) = self.ledger.apply(&step).await else {
            return Err(Refusal::unavailable("ledger"));
        };
        let mut unrecorded = Vec::from_iter(
            news.iter().rev().take(MAX_NEWS).zip(counts).filter(|&(_, count)| count == 1).map(|(text, _)| *text),
        );
        unrecorded.reverse();
        self.hear(revision, call, &news, &unrecorded).await.inspect_err(|_| self.ledger.undo_later(step))?;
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
}
