//! The pipeline, written once for every door. A door turns its request into a [`Call`], and the
//! answer into its own wire format; all that is decided is decided here.

// The futures of the pipeline nest deeper than the default lets the compiler prove `Send`.
#![recursion_limit = "256"]

mod admission;
mod alerts;
mod approval;
mod arguments;
mod assistant;
mod breakers;
mod budgets;
mod call;
mod canonical;
mod case;
mod conversation;
mod counters;
mod delegation;
mod dispatch;
mod entries;
mod halts;
mod handoff;
mod idempotency;
mod journey;
mod load;
mod notes;
mod outage;
mod permit;
mod pipeline;
mod provenance;
mod records;
mod refusal;
mod relay;
pub mod replay;
mod result;
mod revision;
mod risk;
mod screening;
mod steps;
mod strangers;
mod telemetry;
mod ticket;

use std::sync::Arc;

pub use admission::ALREADY_STOPPED;
use alerts::Alerts;
pub use approval::{Approvals, Consulted, Declined, FiledCall};
use arc_swap::ArcSwap;
pub use assistant::{Assistant, Question};
pub use breakers::Breakers;
pub use budgets::Wants;
pub use call::{About, Attendant, Call, Confirming, Door};
pub use conversation::{Resumed, shortened as conversation_id};
pub use delegation::{Delegated, Delegation, Share, Undelegable};
use dispatch::Retries;
pub use dispatch::{Clock, Dispatch, Failure, Reach, Target};

use foldhash::HashSet;
use halts::Halts;
pub use handoff::Handoff;
pub use idempotency::bounded;
use identity::Caller;
pub use journey::Journey;
use ledger::Ledger;
use load::Load;
pub use pipeline::{Begun, Explanation};
pub use records::Records;
pub use refusal::{Code, Refusal};
pub use relay::Opened;
pub use revision::{Revision, Unidentified};
pub use strangers::Strangers;
pub use telemetry::{Parent, Telemetry, gauge};
pub use ticket::{Status, Ticket};

/// How long a tool's request for input can be answered.
pub const ROUND_MS: u64 = 15 * 60_000;

pub struct Engine {
    ledger: Ledger,
    spare: std::sync::OnceLock<Ledger>,
    records: Arc<dyn Records>,
    telemetry: Telemetry,
    strangers: Strangers,
    alerts: Alerts,
    halts: ArcSwap<Halts>,
    /// The fingerprints of revoked tokens.
    revoked: ArcSwap<HashSet<[u8; 32]>>,
    breakers: Breakers,
    approvals: Arc<dyn Approvals>,
    retries: Retries,
    load: Load,
    budgets: budgets::Budgets,
    /// What [`Self::read_along`] has told the ledger, and in which hour.
    heard: quick_cache::sync::Cache<ledger::Digest, i64>,
    max_json_depth: usize,
}

impl Engine {
    pub fn new(
        ledger: Ledger,
        records: Arc<dyn Records>,
        approvals: Arc<dyn Approvals>,
        telemetry: Telemetry,
        max_calls: usize,
        max_json_depth: usize,
    ) -> Self {
        let ((strangers, alerts, halts, revoked, breakers, retries), load) = (Default::default(), Load::new(max_calls));
        Self {
            ledger,
            spare: Default::default(),
            records,
            telemetry,
            strangers,
            alerts,
            halts,
            revoked,
            breakers,
            approvals,
            retries,
            load,
            budgets: Default::default(),
            heard: quick_cache::sync::Cache::new(65_536),
            max_json_depth,
        }
    }

    pub fn approvals(&self) -> &dyn Approvals {
        &*self.approvals
    }

    pub fn calls_in_progress(&self) -> usize {
        self.load.calls()
    }

    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    pub fn breakers(&self) -> &Breakers {
        &self.breakers
    }

    /// Replaces the halts. They must be those that apply to this node's policy.
    pub fn set_halts(&self, halts: Vec<api::Halt>) {
        self.halts.store(Arc::new(Halts::new(halts)));
    }

    /// Whether an operator has halted `tool` by name, for `caller` in any conversation.
    pub fn is_halted(&self, caller: &Caller, tool: &str) -> bool {
        self.halts.load().find(caller, "", tool, records::now_us(), true).is_some()
    }

    /// A token to compare by pointer: it is replaced when the halts change.
    pub fn halts(&self) -> Arc<impl Send + Sync + use<>> {
        self.halts.load_full()
    }

    pub fn is_revoked(&self, caller: &Caller) -> bool {
        let revoked = self.revoked.load();
        revoked.contains(&caller.fingerprint) || caller.inherited.fingerprints().any(|parent| revoked.contains(&parent))
    }

    /// Counts something that stays open, such as a stream, as one of `caller`'s calls in progress.
    pub fn occupy(&self, caller: &Caller) -> Result<impl Send + use<'_>, Refusal> {
        self.load.admit(steps::user_tag(&caller.tenant, &caller.user))
    }

    pub fn set_revoked(&self, fingerprints: impl IntoIterator<Item = [u8; 32]>) {
        self.revoked.store(Arc::new(fingerprints.into_iter().collect()));
    }
}
