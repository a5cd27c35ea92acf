//! What is known of a call between its decision and its end.

use std::time::Duration;

use identity::Sealed;
use ledger::{Digest, End, Key, Lease, Past, Stamp};
use policy::{Returns, Sampling};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{
    Engine, Refusal,
    approval::Review,
    assistant::Behalf,
    breakers::Passage,
    budgets::Reservation,
    case::Case,
    idempotency::{Claim, SLACK_MS},
    provenance::Voucher,
    records::now_us,
    telemetry::Watched,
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
    /// The fact to keep if it gets no answer at all, whatever key it or its retry may have.
    pub(crate) write: Option<Digest>,
    pub(crate) reservation: Option<Box<Reservation>>,
}

/// All that is needed to end a call. Sealed, it is the permit of the gRPC service.
#[derive(Clone, Serialize, Deserialize)]
pub struct Ticket {
    pub id: Uuid,
    pub expires_ms: u64,
    /// Of the policy.
    pub version: u64,
    pub(crate) tool: String,
    /// Only of a model request.
    pub(crate) tenant: String,
    pub(crate) conversation: Key,
    pub(crate) returns: Returns,
    pub(crate) voucher: Option<Voucher>,
    pub(crate) review: Option<Box<Review>>,
    pub(crate) behalf: Option<Box<Behalf>>,
    /// To tell the ledger with its result.
    pub(crate) marks: u8,
    pub(crate) writes: bool,
    pub(crate) timeout_ms: u64,
    pub(crate) began_us: i64,
    pub(crate) settlement: Option<Settlement>,
    pub(crate) leases: Vec<Lease>,
    /// How far the ledger's order is ahead of this node's clock, at least.
    pub(crate) ledger_lead: i64,
    pub(crate) sampling: Sampling,
    /// To mask in the result.
    pub(crate) secrets: Vec<String>,
    /// Those of them that are the caller's own for the upstream.
    #[serde(skip)]
    pub(crate) credentials: Vec<String>,
    pub(crate) watched: Option<Watched>,
    /// At a hook: the rules for which the client must ask its user before it runs the call.
    #[serde(skip)]
    pub questions: Vec<String>,
}

impl Sealed for Ticket {
    const KIND: &str = "permit";
}

impl Ticket {
    pub(crate) fn new(case: &Case, settlement: Option<Settlement>, stamp: Stamp) -> Self {
        let timeout = case.tool.map_or(UNLISTED_TIMEOUT, |tool| tool.timeout);
        let returns = case.tool.map_or(Returns::Untrusted, |tool| tool.returns);
        Self {
            version: case.revision.version,
            conversation: case.conversation.key,
            returns,
            voucher: Voucher::of(case),
            review: Review::of(case),
            behalf: Behalf::of(case),
            // An admission would have done that.
            marks: if settlement.is_none() && returns != Returns::Trusted { Past::TAINTED } else { 0 },
            id: case.id,
            expires_ms: 0,
            tool: case.call.tool.into(),
            tenant: if case.tool.is_some_and(|tool| tool.model.is_some()) {
                case.call.caller.tenant.clone()
            } else {
                String::new()
            },
            writes: case.effect.writes(),
            timeout_ms: timeout.as_millis() as u64,
            began_us: case.at_us,
            settlement,
            leases: Vec::new(),
            ledger_lead: if stamp.order == 0 { 0 } else { stamp.order.cast_signed() - now_us() },
            sampling: case.revision.policy.audit.sampling(case.tool),
            secrets: case.arguments.secrets.clone(),
            credentials: Vec::new(),
            watched: None,
            questions: Vec::new(),
        }
    }

    pub fn has_expired(&self) -> bool {
        self.expires_ms < now_us().unsigned_abs() / 1000
    }

    /// Often enough that one renewal may fail.
    pub fn renew_every_ms(&self) -> u64 {
        (self.timeout_ms / 3).min(if self.is_for_model() {
            crate::relay::RENEW_EVERY.as_millis() as u64
        } else {
            u64::MAX
        })
    }

    /// For whatever the tool itself calls.
    pub fn idempotency_key(&self) -> Option<&str> {
        Some(&self.claim()?.passed_on)
    }

    pub(crate) fn reservation(&self) -> Option<&Reservation> {
        self.settlement.as_ref()?.reservation.as_deref()
    }

    pub(crate) async fn renew_reservation(&mut self, ledger: &ledger::Ledger) {
        if let Some(reservation) = self.settlement.as_mut().and_then(|it| it.reservation.as_mut()) {
            reservation.renew(ledger).await;
        }
    }

    /// It is that of a request to a model, and not of a tool call.
    pub fn is_for_model(&self) -> bool {
        policy::Kind::of(&self.tool) == policy::Kind::Model
    }

    pub(crate) fn claim(&self) -> Option<&Claim> {
        self.settlement.as_ref()?.claim.as_ref()
    }

    pub(crate) fn extend(&mut self) {
        self.expires_ms = now_us().unsigned_abs() / 1000 + self.timeout_ms;
    }
}

impl Engine {
    /// Gives a call that runs inside the agent its tool's timeout again, from now, with its slots and its key.
    pub async fn renew(&self, ticket: &mut Ticket) -> Result<(), Refusal> {
        ticket.extend();
        ticket.renew_reservation(&self.ledger).await;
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
