//! Ties a tool call in a model's answer, or at a hook, to the same call at another door, so that it has its conversation and its
//! reason there, and is charged once.

use api::KeptResult;
use ledger::{Digest, Key, Op, Span, Verdict};
use serde::{Deserialize, Serialize};

use crate::{
    About, Call, Door, Engine, Journey, Revision, Ticket, arguments::Arguments, canonical, notes::Topic, steps,
};

/// As long as an approval may take, by default.
const KEEP_MS: u64 = 15 * 60_000;
/// How long a client's own question may stand before its user.
const ASKING_MS: u64 = 3_600_000;

#[derive(Serialize, Deserialize)]
pub struct Handoff {
    conversation: Option<String>,
    reason: String,
    tool_call_id: String,
    /// Of a tool inside the agent, which has been admitted.
    ticket: Option<Ticket>,
}

impl Handoff {
    /// `call`, with what it lacks.
    pub fn complete<'a>(&'a self, call: &Call<'a>) -> Call<'a> {
        let or = |own: &'a str, known: &'a str| if own.is_empty() { known } else { own };
        let about = About {
            reason: or(call.about.reason, &self.reason),
            tool_call_id: or(call.about.tool_call_id, &self.tool_call_id),
            ..call.about
        };
        Call { conversation: call.conversation.or(self.conversation.as_deref()), about, ..*call }
    }
}

impl Engine {
    /// `call` has the arguments that the agent will see.
    pub async fn announce(&self, revision: &Revision, call: &Call<'_>, ticket: Option<Ticket>) {
        let (conversation, About { reason, tool_call_id, .. }) =
            (call.caller.conversation.as_deref().or(call.conversation), call.about);
        let keep_ms = ticket.as_ref().map_or(0, |ticket| ticket.timeout_ms).max(KEEP_MS);
        let handoff = Handoff {
            conversation: conversation.map(Into::into),
            reason: reason.into(),
            tool_call_id: tool_call_id.into(),
            ticket,
        };
        let digest = canonical::call(
            revision.keys.fact_key(),
            call.tool,
            &Arguments::read(call.arguments, self.max_json_depth, None),
        );
        // Most clients do not pass the model's id on.
        self.remember(
            revision,
            &[tool_call_id, ""].map(|id| call_topic(revision, call, digest, id)),
            &handoff,
            keep_ms,
        )
        .await;
    }

    /// Costs nothing under a policy that serves no model, unless the call may have been at a hook.
    pub async fn handoff(&self, revision: &Revision, call: &Call<'_>, journey: &mut Journey<'_>) -> Option<Handoff> {
        let was_hooked = call.door == Door::Mcp && call.conversation.is_none() && !call.about.tool_call_id.is_empty();
        if !revision.policy.serves_models && !was_hooked {
            return None;
        }
        let arguments = Arguments::read(call.arguments, self.max_json_depth, None);
        let digest = canonical::call(revision.keys.fact_key(), call.tool, &arguments);
        journey.parsed = arguments.into_parsed(digest);
        let found =
            Box::pin(self.recollect(revision, call_topic(revision, call, digest, call.about.tool_call_id))).await;
        journey.is_blind = found.is_err();
        found.ok()?
    }

    /// The admission that `call` was given with the model's answer, for the first to ask.
    pub async fn take_over(&self, revision: &Revision, call: &Call<'_>, handoff: &Handoff) -> Option<Ticket> {
        let ticket = handoff.ticket.as_ref().filter(|ticket| !ticket.has_expired())?;
        let conversation = crate::conversation::Conversation::of(&revision.policy.name, call);
        let is_halted = self
            .halts
            .load()
            .find(call.caller, &conversation.name.id, call.tool, crate::records::now_us(), false)
            .is_some();
        revision
            .policy
            .tool(call.tool)
            .filter(|tool| !is_halted && revision.shows(call.caller, call.address, call.tool, tool))?;
        self.take(ticket).await
    }

    /// The result of a call that no other door has taken over has come back, in a request to the model.
    pub async fn hear_back(&self, revision: &Revision, call: &Call<'_>, result: KeptResult) -> Option<()> {
        let mut ticket = self.take(&self.handoff(revision, call, &mut Journey::default()).await?.ticket?).await?;
        // The model is shown it as any other result of its history.
        (ticket.review, ticket.behalf) = (None, None);
        self.finish(revision, ticket, result).await.ok().map(drop)
    }

    /// Keeps the admission of a call until a hook reports its result. Returns whether the ledger has heard.
    pub async fn await_hook(&self, revision: &Revision, call: &Call<'_>, ticket: &Ticket) -> bool {
        self.remember(revision, &[hook_topic(revision, call)], ticket, ticket.timeout_ms + ASKING_MS).await
    }

    /// That admission, for the first to ask.
    pub async fn hear_hook(&self, revision: &Revision, call: &Call<'_>) -> Option<Ticket> {
        let mut ticket: Ticket = self.recollect(revision, hook_topic(revision, call)).await.ok()??;
        ticket.extend();
        self.once(&ticket, "hooked").await
    }

    async fn take(&self, ticket: &Ticket) -> Option<Ticket> {
        self.once(ticket, "taken").await
    }

    async fn once(&self, ticket: &Ticket, purpose: &str) -> Option<Ticket> {
        let key = Key { tag: ticket.conversation.tag, name: Digest::of(&[purpose, &ticket.id.to_string()]) };
        let once = Op::Count { span: Span::Sliding(ticket.timeout_ms + ASKING_MS), max: 1, amount: 1, soft: false };
        matches!(self.ledger.apply(&steps::fresh([(key, once)])).await, Ok(Verdict::Applied(_))).then(|| ticket.clone())
    }
}

fn call_topic(revision: &Revision, call: &Call, digest: Digest, id: &str) -> Topic {
    revision.topic(call.caller, &["call", &call.caller.agent, digest.as_str(), id])
}

fn hook_topic(revision: &Revision, call: &Call) -> Topic {
    revision.topic(call.caller, &["hook", call.conversation.unwrap_or_default(), call.about.tool_call_id])
}
