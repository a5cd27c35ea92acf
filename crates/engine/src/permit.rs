//! Permission as a value: nothing is dispatched without a [`Permit`], and none ends without a record.

use std::{io, time::Duration};

use api::KeptResult;
use breaker::Ending;
use identity::{Keyring, Sealed};
use ledger::{Digest, End, Key, Lease, Op, Slot};
use policy::Effect;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{
    Engine, Reach, Refusal,
    breakers::Passage,
    case::Case,
    conversation::single,
    idempotency::{Claim, SLACK_MS},
    records::{self, now_us},
};

/// For a tool that only `mode: observe` lets through.
const UNLISTED_TIMEOUT: Duration = Duration::from_secs(600);

/// How a call ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Status {
    Ok,
    /// The tool answered with an error.
    Error,
    /// The tool answered that it needs more input.
    Incomplete,
    /// The tool answered with a task, and is still at work.
    Deferred,
    /// There was no answer, and nothing was changed.
    Failed,
    /// There was no answer to a write, which may have happened.
    Unknown,
    /// The caller went away first.
    Abandoned,
    /// It had run before, and was given that result.
    Replayed,
}

/// What the ledger must be told when a call ends.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Settlement {
    pub(crate) conversation: Key,
    pub(crate) tool: Digest,
    pub(crate) facts: Vec<Digest>,
    /// A success has a run of failures to end.
    pub(crate) was_failing: bool,
    pub(crate) max_failures: Option<u64>,
    pub(crate) passage: Passage,
    pub(crate) claim: Option<Claim>,
    /// The fact to keep if its outcome is unknown, whatever key it or its retry may have.
    pub(crate) write: Option<Digest>,
}

/// All that is needed to end a call. Sealed, it is the permit of the gRPC service.
#[derive(Clone, Serialize, Deserialize)]
pub struct Ticket {
    pub id: Uuid,
    pub expires_ms: u64,
    pub(crate) tool: String,
    pub(crate) writes: bool,
    pub(crate) timeout_ms: u64,
    began_us: i64,
    settlement: Option<Settlement>,
    leases: Vec<Lease>,
}

impl Sealed for Ticket {
    const KIND: &str = "permit";
}

impl Ticket {
    pub fn has_expired(&self) -> bool {
        self.expires_ms < now_us().unsigned_abs() / 1000
    }

    /// For whatever the tool itself calls.
    pub fn idempotency_key(&self) -> Option<&str> {
        Some(&self.claim()?.passed_on)
    }

    fn claim(&self) -> Option<&Claim> {
        self.settlement.as_ref()?.claim.as_ref()
    }

    fn extend(&mut self) {
        self.expires_ms = now_us().unsigned_abs() / 1000 + self.timeout_ms;
    }
}

impl Engine {
    /// Gives a call that runs inside the agent its tool's timeout again, from now, with its slots and its key.
    pub async fn renew(&self, ticket: &mut Ticket) -> Result<(), Refusal> {
        ticket.extend();
        let mut is_kept = true;
        for lease in &ticket.leases {
            is_kept &= self.ledger.hold(lease, ticket.timeout_ms).await;
        }
        if let Some(claim) = ticket.claim() {
            is_kept &= claim.conclude(self, End::Running(ticket.timeout_ms + SLACK_MS)).await;
        }
        if is_kept { Ok(()) } else { Err(Refusal::unavailable("ledger")) }
    }
}

pub(crate) struct Permit<'a> {
    engine: &'a Engine,
    ticket: Ticket,
    is_open: bool,
}

impl<'a> Permit<'a> {
    pub(crate) fn new(engine: &'a Engine, ticket: Ticket) -> Self {
        Self { engine, ticket, is_open: true }
    }

    /// Waits until the decision, which ends at `position`, is as safe as the tool's effect demands.
    pub(crate) async fn issue(
        engine: &'a Engine,
        case: &Case<'_>,
        settlement: Option<Settlement>,
        position: u64,
    ) -> io::Result<Self> {
        let (effect, timeout) = case.tool.map_or((Effect::Write, UNLISTED_TIMEOUT), |tool| (tool.effect, tool.timeout));
        let timeout_ms = timeout.as_millis() as u64;
        let tool = case.call.tool.into();
        let ticket = Ticket {
            id: case.id,
            expires_ms: 0,
            tool,
            writes: effect.writes(),
            timeout_ms,
            began_us: case.at_us,
            settlement,
            leases: Vec::new(),
        };
        let mut permit = Self::new(engine, ticket);
        let safe = if effect == Effect::Irreversible {
            engine.records.sync(position).await
        } else {
            // The calls that came out of the ledger together get their records in first, and share a write.
            tokio::task::yield_now().await;
            engine.records.write(position)
        };
        safe.inspect_err(|_| permit.record(Status::Failed, "its decision could not be written")).map(|()| permit)
    }

    pub(crate) fn ticket(&self) -> &Ticket {
        &self.ticket
    }

    /// Leaves it to the caller to end the call.
    pub(crate) async fn hand_over(mut self, slots: Vec<Slot>) -> Result<Ticket, Refusal> {
        self.ticket.extend();
        for slot in slots {
            let lease = slot.hand_over(self.ticket.timeout_ms).await;
            self.ticket.leases.push(lease.ok_or_else(|| Refusal::unavailable("ledger"))?);
        }
        self.is_open = false;
        let leases = std::mem::take(&mut self.ticket.leases);
        Ok(Ticket { leases, ..self.ticket.clone() })
    }

    /// The tool answered. `result` is asked for only if the call has a key.
    pub(crate) async fn close(self, status: Status, keys: &Keyring, result: impl FnOnce() -> KeptResult) {
        let claim = self.ticket.claim().filter(|_| status != Status::Incomplete);
        let end = claim.map_or(End::Released, |claim| claim.done(keys, result()));
        self.settle(status, if status == Status::Error { Ending::Error } else { Ending::Ok }, end, "").await;
    }

    /// It did not. An upstream that turns a request away is still up, so that counts as the tool's own error would.
    pub(crate) async fn fail(self, status: Status, reach: Reach, detail: &str) {
        if let Some(Settlement { conversation, write: Some(write), .. }) = self.ticket.settlement
            && reach == Reach::Unknown
        {
            // Under no tool's name, since it must end no run of failures.
            let op = Op::Success { tool: Digest::of(&[]), facts: vec![write] };
            self.engine.ledger.note(single(self.ticket.id, "unknown", conversation, op)).await;
        }
        let end = if status == Status::Unknown { End::Unknown } else { End::Released };
        self.settle(status, if reach == Reach::Rejected { Ending::Error } else { Ending::Fault }, end, detail).await;
    }

    /// Stage 8. Most successes have nothing to tell the ledger, and cost no second round trip.
    async fn settle(mut self, status: Status, ending: Ending, end: End, detail: &str) {
        self.record(status, detail);
        if let Some(claim) = self.ticket.claim() {
            Box::pin(claim.conclude(self.engine, end)).await;
        }
        let Some(Settlement { conversation, tool, facts, was_failing, max_failures, passage, .. }) =
            self.ticket.settlement.take()
        else {
            return;
        };
        self.engine.breakers.count(&self.ticket.tool, passage, ending);
        let cool_down_ms = passage.settings.cool_down_ms;
        let op = match (status, max_failures) {
            (Status::Ok, _) if was_failing || !facts.is_empty() => Op::Success { tool, facts },
            (Status::Error | Status::Failed | Status::Unknown, Some(max_failures)) => {
                Op::Failure { tool, max_failures, cool_down_ms }
            }
            _ => return,
        };
        // Awaited, so that the caller's next call sees it. If it is lost, a `requires` asks for the call again.
        Box::pin(self.engine.ledger.apply(&single(self.ticket.id, "settle", conversation, op))).await.ok();
    }

    fn record(&mut self, status: Status, detail: &str) {
        self.ticket.leases.drain(..).for_each(|lease| self.engine.ledger.free(&lease));
        if std::mem::take(&mut self.is_open)
            && let Err(error) =
                self.engine.records.keep(&records::outcome(self.ticket.id, self.ticket.began_us, status, detail))
        {
            tracing::error!(call = %self.ticket.id, %error, "an outcome could not be recorded");
        }
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        self.record(Status::Abandoned, "");
    }
}
