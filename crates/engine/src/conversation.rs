//! Which conversation a call belongs to, and stopping and resuming one.

use std::borrow::Cow;

use api::{Entry, StoppedFilter, record::Event};
use ledger::{Digest, Key, Op, Stamp, Standing, Verdict};
use policy::Policy;
use serde::{Deserialize, Serialize};

use crate::{Call, Code, Engine, Refusal, Revision, canonical, entries, refusal::Cause, steps};

/// Calls without an id form one conversation, whose caps start afresh after this long without one.
pub(crate) const IDLE_MS: u64 = 30 * 60_000;
const MAX_ID: usize = 256;

pub use api::Conversation as Resumed;

/// Always of one tenant and user, so that nobody can reach into another's by naming its id.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Name<'a> {
    tenant: Cow<'a, str>,
    user: Cow<'a, str>,
    /// Of the latest call. It tells conversations apart only where there is no id.
    agent: Cow<'a, str>,
    pub(crate) id: Cow<'a, str>,
}

#[derive(Clone)]
pub(crate) struct Conversation<'a> {
    pub(crate) name: Name<'a>,
    pub(crate) key: Key,
}

impl<'a> Conversation<'a> {
    pub(crate) fn of(policy: &str, call: &Call<'a>) -> Self {
        let caller = call.caller;
        let id = shortened(caller.conversation.as_deref().or(call.conversation).unwrap_or_default());
        let [tenant, user, agent] = [&caller.tenant, &caller.user, &caller.agent].map(|text| text.as_str().into());
        let name = Name { tenant, user, agent, id };
        Self { key: name.key(policy), name }
    }

    pub(crate) fn into_owned(self) -> Conversation<'static> {
        let Name { tenant, user, agent, id } = self.name;
        let [tenant, user, agent, id] = [tenant, user, agent, id].map(|text| text.into_owned().into());
        Conversation { name: Name { tenant, user, agent, id }, key: self.key }
    }

    /// Its id, masked. Two that mask alike stay two.
    pub(crate) fn recorded_id(&self, revision: &Revision) -> String {
        match revision.masker.text(&self.name.id) {
            Cow::Borrowed(id) => id.into(),
            Cow::Owned(masked) => masked + canonical::keyed(revision.keys.fact_key(), &[&self.name.id]).as_str(),
        }
    }

    pub(crate) fn idle_ms(&self) -> Option<u64> {
        self.name.id.is_empty().then_some(IDLE_MS)
    }

    /// What tells it from the user's other conversations.
    pub(crate) fn parts(&self) -> [&str; 2] {
        self.name.parts()
    }
}

impl Call<'_> {
    /// Whether its conversation is among the first `percent` of those of `policy`. A wider share holds a narrower one.
    pub fn is_within(&self, policy: &str, percent: u32) -> bool {
        let Key { tag, name } = Conversation::of(policy, self).key;
        let mut digester = ledger::Digester::default();
        [tag, name].iter().for_each(|part| digester.part(part.as_str().as_bytes()));
        digester.number() % 100 < percent.into()
    }
}

impl Name<'_> {
    fn parts(&self) -> [&str; 2] {
        [if self.id.is_empty() { &self.agent } else { "" }, &self.id]
    }

    fn key(&self, policy: &str) -> Key {
        let [agent, id] = self.parts();
        Key { tag: steps::user_tag(&self.tenant, &self.user), name: Digest::of(&["conversation", policy, agent, id]) }
    }

    fn matches(&self, filter: &StoppedFilter) -> bool {
        let pairs = [
            (&filter.tenant, &self.tenant),
            (&filter.user, &self.user),
            (&filter.agent, &self.agent),
            (&filter.conversation, &self.id),
        ];
        pairs.into_iter().all(|(wanted, own)| wanted.is_empty() || wanted == own)
    }
}

/// A conversation's id as it is kept.
pub fn shortened(id: &str) -> Cow<'_, str> {
    if id.len() > MAX_ID { format!("{id:.48}…{}", Digest::of(&[id]).as_str()).into() } else { id.into() }
}

fn stopped_roster(policy: &str) -> Key {
    Key { tag: Digest::of(&[policy]), name: Digest::of(&["stopped"]) }
}

impl Engine {
    /// Counts a refusal against its conversation, and returns what to answer: in a conversation that
    /// is stopped, or that this stops, it is `conversation_stopped`.
    pub(crate) async fn count_refusal(
        &self,
        policy: &Policy,
        conversation: &Conversation<'_>,
        refusal: Refusal,
        stamp: &mut Stamp,
    ) -> Refusal {
        if refusal.retryable || refusal.cause == Cause::Accident {
            return refusal;
        }
        let cause = refusal.cause;
        let stops = refusal.code == Code::ConversationStopped;
        // A call that only met an earlier stop must not stop again what was resumed meanwhile.
        let stop = stops && refusal.rule != crate::admission::ALREADY_STOPPED;
        let op = Op::Refusal { idle_ms: conversation.idle_ms(), max_refusals: policy.conversation.max_refusals, stop };
        let ops = vec![(conversation.key, op), crate::risk::refusal(&policy.name, conversation.key)];
        let Ok(Verdict::Applied(readings)) = self.ledger.apply_stamped(&steps::fresh(ops), stamp).await else {
            return refusal;
        };
        let is = |standing: Standing| readings.first() == Some(&(standing as u64));
        if is(Standing::Live) {
            return refusal;
        }
        // At every such call, so that the roster keeps it as long as the stop lasts.
        let member = serde_json::to_string(&conversation.name).unwrap_or_default();
        self.ledger
            .apply(&steps::fresh([(stopped_roster(&policy.name), Op::Enrol { member, keep_ms: ledger::KEEP_MS })]))
            .await
            .ok();
        if !is(Standing::JustStopped) {
            return Refusal::stopped(crate::admission::ALREADY_STOPPED).because_of(cause);
        }
        let refusal = if stops { refusal } else { Refusal::stopped("conversation.max_refusals").because_of(cause) };
        Refusal { has_stopped: true, ..refusal }
    }

    /// Returns whether the ledger has heard.
    pub(crate) async fn learn(&self, conversation: Key, lesson: crate::provenance::Lesson, stamp: &mut Stamp) -> bool {
        let Some(op) = lesson.into_op() else { return true };
        matches!(self.ledger.apply_stamped(&steps::fresh([(conversation, op)]), stamp).await, Ok(Verdict::Applied(_)))
    }

    /// Revives the stopped conversations that match `filter`, with fresh caps.
    pub async fn resume(&self, revision: &Revision, filter: &StoppedFilter) -> Result<Vec<Resumed>, ledger::Error> {
        let policy = &revision.policy.name;
        let members = self.ledger.roster(&stopped_roster(policy), filter.since_ms).await?;
        let names = members.iter().filter_map(|member| serde_json::from_str::<Name>(member).ok());
        let found: Vec<_> = names
            .filter(|name| name.matches(filter))
            .map(|name| Conversation { key: name.key(policy), name })
            .collect();
        let (mut resumed, mut stamp) = (Vec::new(), Stamp::default());
        for found in found.chunks(100) {
            let step = steps::fresh(found.iter().map(|it| (it.key, Op::Resume { since_ms: filter.since_ms })));
            let Verdict::Applied(readings) = self.ledger.apply_stamped(&step, &mut stamp).await? else {
                return Err(ledger::Error::Unavailable("Redis took too long".into()));
            };
            for (conversation, _) in found.iter().zip(readings).filter(|&(_, reading)| reading == 1) {
                let Name { tenant, user, agent, id } = conversation.clone().name;
                let it = Resumed { tenant: tenant.into(), user: user.into(), agent: agent.into(), id: id.into() };
                let entry = Entry {
                    tenant: it.tenant.clone(),
                    user: it.user.clone(),
                    agent: it.agent.clone(),
                    conversation: conversation.recorded_id(revision),
                    order: stamp.order,
                    ..entries::new("resume")
                };
                self.records.keep(Event::Entry(entry)).ok();
                resumed.push(it);
            }
        }
        Ok(resumed)
    }
}
