//! Permission as a value: nothing is dispatched without a [`Permit`], and none ends without a record.

use std::{io, sync::Arc, time::Duration};

use api::{KeptResult, Outcome, record::Event};
use breaker::Ending;
use identity::Sealed;
use ledger::{Digest, End, Key, Lease, Op, Past, Slot, Stamp, Step};
use policy::{Definition, Effect, Returns, Sampling};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{
    Attendant, Code, Engine, Failure, Reach, Refusal, Revision,
    approval::Review,
    breakers::Passage,
    case::Case,
    conversation::{single, step_id},
    idempotency::{Claim, SLACK_MS},
    provenance::{Lesson, Voucher},
    records::{self, now_us},
    result::{Cleaned, Verdict},
    telemetry::Watched,
};

/// For a tool that only `mode: observe` lets through.
const UNLISTED_TIMEOUT: Duration = Duration::from_secs(600);

pub(crate) const TOO_LATE: &str = "it was reported after its permit had expired";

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

impl Status {
    pub(crate) const ALL: [Self; 8] = [
        Self::Ok,
        Self::Error,
        Self::Incomplete,
        Self::Deferred,
        Self::Failed,
        Self::Unknown,
        Self::Abandoned,
        Self::Replayed,
    ];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Error => "error",
            Self::Incomplete => "incomplete",
            Self::Deferred => "deferred",
            Self::Failed => "failed",
            Self::Unknown => "unknown",
            Self::Abandoned => "abandoned",
            Self::Replayed => "replayed",
        }
    }
}

/// What the ledger must be told when a call ends.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Settlement {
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
    /// Of the policy.
    pub version: u64,
    pub(crate) tool: String,
    pub(crate) conversation: Key,
    pub(crate) returns: Returns,
    pub(crate) voucher: Option<Voucher>,
    pub(crate) review: Option<Box<Review>>,
    /// To tell the ledger with its result.
    pub(crate) marks: u8,
    pub(crate) writes: bool,
    pub(crate) timeout_ms: u64,
    began_us: i64,
    settlement: Option<Settlement>,
    leases: Vec<Lease>,
    /// How far the ledger's order is ahead of this node's clock, at least.
    ledger_lead: i64,
    pub(crate) sampling: Sampling,
    /// To mask in the result.
    pub(crate) secrets: Vec<String>,
    /// Those of them that are the caller's own for the upstream.
    #[serde(skip)]
    pub(crate) credentials: Vec<String>,
    pub(crate) watched: Option<Watched>,
}

impl Sealed for Ticket {
    const KIND: &str = "permit";
}

impl Ticket {
    pub(crate) fn new(case: &Case, settlement: Option<Settlement>, stamp: Stamp) -> Self {
        let (effect, timeout) = case.tool.map_or((Effect::Write, UNLISTED_TIMEOUT), |tool| (tool.effect, tool.timeout));
        let returns = case.tool.map_or(Returns::Untrusted, |tool| tool.returns);
        Self {
            version: case.revision.version,
            conversation: case.conversation.key,
            returns,
            voucher: Voucher::of(case),
            review: Review::of(case),
            // An admission would have done that.
            marks: if settlement.is_none() && returns != Returns::Trusted { Past::TAINTED } else { 0 },
            id: case.id,
            expires_ms: 0,
            tool: case.call.tool.into(),
            writes: effect.writes(),
            timeout_ms: timeout.as_millis() as u64,
            began_us: case.at_us,
            settlement,
            leases: Vec::new(),
            ledger_lead: if stamp.order == 0 { 0 } else { stamp.order.cast_signed() - now_us() },
            sampling: case.revision.policy.audit.sampling(case.tool),
            secrets: case.arguments.secrets.clone(),
            credentials: Vec::new(),
            watched: None,
        }
    }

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
    /// Until the call is recorded as ended, or handed over.
    is_open: bool,
    /// How it ended. This is recorded once the ledger has heard, or the permit is dropped.
    outcome: Option<Outcome>,
}

impl<'a> Permit<'a> {
    pub(crate) fn new(engine: &'a Engine, ticket: Ticket) -> Self {
        Self { engine, ticket, is_open: true, outcome: None }
    }

    /// Waits until the decision, which ends at `position`, is as safe as the tool's effect demands.
    pub(crate) async fn issue(engine: &'a Engine, case: &Case<'_>, ticket: Ticket, position: u64) -> io::Result<Self> {
        let mut permit = Self::new(engine, ticket);
        let safe = if case.tool.is_some_and(|tool| tool.effect == Effect::Irreversible) {
            engine.records.sync(position).await
        } else {
            // The calls that came out of the ledger together get their records in first, and share a write.
            tokio::task::yield_now().await;
            engine.records.write(position)
        };
        if let Err(error) = safe {
            let (code, detail) = (Code::Unavailable.name().into(), "its decision could not be written".into());
            permit.outcome = Some(Outcome { code, detail, ..permit.ending(Status::Failed) });
            return Err(error);
        }
        Ok(permit)
    }

    /// The call is about to go to its upstream, with `secrets` among its credentials.
    pub(crate) fn send_off(&mut self, secrets: Vec<String>) {
        self.ticket.secrets.extend_from_slice(&secrets);
        self.ticket.credentials = secrets;
        self.ticket.watched.iter_mut().for_each(|watched| watched.sent_us = Some(now_us()));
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

    /// The tool answered. Returns what to hand back, where that is not `result`.
    pub(crate) async fn close(
        mut self,
        status: Status,
        revision: &Revision,
        result: KeptResult,
        (definition, attendant): (Option<&Definition>, &dyn Attendant),
    ) -> Result<Option<KeptResult>, Refusal> {
        let (engine, mut outcome) = (self.engine, self.ending(status));
        let Cleaned { result: cleaned, lesson, verdict } =
            self.ticket.clean(revision, definition, status, &result, &mut outcome);
        outcome.alerts.iter().for_each(|alert| engine.alerts.raise(alert, self.ticket.id));
        let claim = self.ticket.claim().filter(|_| status != Status::Incomplete);
        let end = claim.map_or(End::Released, |claim| match verdict {
            Verdict::Pass => claim.done(&revision.keys, cleaned.clone().unwrap_or(result)),
            _ => claim.done(&revision.keys, KeptResult::default()),
        });
        self.settle(
            status,
            Some(if status == Status::Error { Ending::Error } else { Ending::Ok }),
            end,
            outcome,
            lesson,
        )
        .await;
        let handed = match (verdict, self.ticket.review.take()) {
            (Verdict::Refuse(refusal), _) => Err(refusal),
            (Verdict::Review(findings, marked), Some(review)) => {
                Box::pin(review.ask(engine, revision, &findings, attendant)).await.map(|()| marked)
            }
            _ => Ok(cleaned),
        };
        handed.inspect_err(|refusal| {
            self.outcome.iter_mut().for_each(|outcome| outcome.code = refusal.code.name().into())
        })
    }

    /// It did not. Returns what to tell the caller.
    pub(crate) async fn fail(mut self, failure: &Failure, revision: &Revision) -> Refusal {
        let (status, refusal) = failure.explain(&self.ticket.tool, self.ticket.writes);
        let detail = revision.masker.and(&self.ticket.secrets).excerpt(&failure.detail, 2000).0.into_owned();
        let outcome = Outcome { detail, code: refusal.code.name().into(), ..self.ending(status) };
        if let Some(Settlement { write: Some(write), .. }) = self.ticket.settlement
            && matches!(failure.reach, Reach::Unknown | Reach::Cancelled)
        {
            // Under no tool's name, since it must end no run of failures.
            let op = Op::Success { tool: Digest::of(&[]), facts: vec![write] };
            self.engine.ledger.note(single(self.ticket.id, "unknown", self.ticket.conversation, op)).await;
        }
        // An upstream that turns a request away is still up, so that counts as the tool's own error would.
        let ending = match failure.reach {
            Reach::Cancelled => None,
            Reach::Rejected => Some(Ending::Error),
            _ => Some(Ending::Fault),
        };
        self.settle(
            status,
            ending,
            if status == Status::Unknown { End::Unknown } else { End::Released },
            outcome,
            Lesson::default(),
        )
        .await;
        refusal
    }

    fn ending(&self, status: Status) -> Outcome {
        let outcome = records::outcome(self.ticket.id, self.ticket.began_us, status);
        Outcome { order: (outcome.at_us + self.ticket.ledger_lead).cast_unsigned(), ..outcome }
    }

    /// Stage 8. Most successes have nothing to tell the ledger, and cost no second round trip.
    async fn settle(&mut self, status: Status, ending: Option<Ending>, end: End, outcome: Outcome, mut lesson: Lesson) {
        self.outcome = Some(outcome);
        self.free_slots();
        if let Some(claim) = self.ticket.claim() {
            Box::pin(claim.conclude(self.engine, end)).await;
        }
        // A tool inside the agent has had its say, even if it is reported too late.
        let is_silent = matches!(status, Status::Failed | Status::Unknown)
            && self.outcome.as_ref().is_some_and(|it| it.detail != TOO_LATE);
        let untaint = (is_silent && self.ticket.settlement.is_some() && self.ticket.returns != Returns::Trusted)
            .then_some(Op::Untaint {});
        let counted = self.ticket.settlement.take().and_then(
            |Settlement { tool, facts, was_failing, max_failures, passage, .. }| {
                self.engine.breakers.count(&self.ticket.tool, passage, ending?);
                let cool_down_ms = passage.settings.cool_down_ms;
                match status {
                    Status::Ok if was_failing || !facts.is_empty() => Some(Op::Success { tool, facts }),
                    Status::Error | Status::Failed | Status::Unknown => {
                        Some(Op::Failure { tool, max_failures: max_failures?, cool_down_ms })
                    }
                    _ => None,
                }
            },
        );
        lesson.marks |= self.ticket.marks;
        let ops = Vec::from_iter(
            counted.into_iter().chain(untaint).chain(lesson.into_op()).map(|op| (self.ticket.conversation, op)),
        );
        if ops.is_empty() {
            return;
        }
        // Awaited, so that the caller's next call sees it. If it is lost, a later call is refused or asked about.
        let (step, mut stamp) = (Arc::new(Step { id: step_id(self.ticket.id, "settle"), ops }), Stamp::default());
        if let (Ok(_), Some(outcome)) =
            (Box::pin(self.engine.ledger.apply_stamped(&step, &mut stamp)).await, &mut self.outcome)
        {
            outcome.order = stamp.order;
        }
    }

    fn free_slots(&mut self) {
        self.ticket.leases.drain(..).for_each(|lease| self.engine.ledger.free(&lease));
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        self.free_slots();
        if self.is_open {
            let outcome = self.outcome.take().unwrap_or_else(|| self.ending(Status::Abandoned));
            self.engine.telemetry.ended(self.ticket.watched.take(), &outcome);
            if let Err(error) = self.engine.records.keep(Event::Outcome(outcome)) {
                tracing::error!(call = %self.ticket.id, %error, "an outcome could not be recorded");
            }
        }
    }
}
