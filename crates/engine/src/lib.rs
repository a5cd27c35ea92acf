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
mod provenance;
mod records;
mod refusal;
mod relay;
pub mod replay;
mod result;
mod revision;
mod risk;
mod screening;
mod telemetry;
mod ticket;

use std::sync::Arc;

use admission::{Heard, Spent, Stop};
use alerts::Alerts;
use api::{Decision, KeptResult, record::Event};
use approval::Need;
pub use approval::{Approvals, Consulted, Declined, FiledCall};
use arc_swap::ArcSwap;
pub use assistant::{Assistant, Question};
pub use breakers::Breakers;
pub use budgets::Wants;
pub use call::{About, Attendant, Call, Confirming, Door};
use case::Case;
pub use conversation::{Resumed, shortened as conversation_id};
pub use delegation::{Delegated, Delegation, Share, Undelegable};
use dispatch::Retries;
pub use dispatch::{Clock, Dispatch, Failure, Reach, Target};
pub use entries::Strangers;
use foldhash::HashSet;
use halts::Halts;
pub use handoff::Handoff;
pub use idempotency::bounded;
use identity::Caller;
use journey::Cleared;
pub use journey::Journey;
use ledger::{Ledger, Stamp};
use load::Load;
use permit::Permit;
pub use records::Records;
use refusal::Cause;
pub use refusal::{Code, Refusal};
pub use relay::Opened;
pub use revision::{Revision, Unidentified};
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

/// What [`Engine::begin`] gives.
pub enum Begun {
    /// With the arguments to use.
    Permitted(Box<Ticket>, String),
    /// It has run before, with this result.
    Repeat(KeptResult),
}

/// What [`Engine::check`] found.
pub struct Explanation {
    pub allowed: bool,
    pub refusal: Option<Refusal>,
    pub allowed_by: String,
    pub limits: Vec<String>,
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

    /// Another thing whenever the halts have changed.
    pub fn halts(&self) -> Arc<impl Send + Sync + use<>> {
        self.halts.load_full()
    }

    pub fn is_revoked(&self, caller: &Caller) -> bool {
        let revoked = self.revoked.load();
        revoked.contains(&caller.fingerprint) || caller.inherited.fingerprints().any(|parent| revoked.contains(&parent))
    }

    /// Counts something that stays open, such as a stream, as one of `caller`'s calls in progress.
    pub fn occupy(&self, caller: &Caller) -> Result<impl Send + use<'_>, Refusal> {
        self.load.admit(ledger::Digest::of(&[&caller.tenant, &caller.user]))
    }

    pub fn set_revoked(&self, fingerprints: impl IntoIterator<Item = [u8; 32]>) {
        self.revoked.store(Arc::new(fingerprints.into_iter().collect()));
    }

    /// Stage 1. Only a verified token says who is calling.
    pub async fn identify(
        &self,
        revision: &Revision,
        token: Option<&[u8]>,
        door: Door,
        address: &str,
    ) -> Result<Arc<Caller>, Unidentified> {
        let unidentified = match revision.identify(token).await {
            Ok(caller) if self.is_revoked(&caller) => Unidentified::Invalid("the token has been revoked".into()),
            Ok(caller) => return Ok(caller),
            Err(unidentified) => unidentified,
        };
        let why = match &unidentified {
            Unidentified::NoToken => "there is no token",
            Unidentified::Invalid(why) | Unidentified::Unavailable(why) => why,
        };
        self.turn_away(door, address, why);
        Err(unidentified)
    }

    /// Decides `call`, and runs it on its upstream. `None` means that it has waited for something:
    /// bring it again, with the latest revision and the same journey.
    pub async fn call<'e, D: Dispatch>(
        &'e self,
        revision: &Revision,
        call: &Call<'_>,
        journey: &mut Journey<'e>,
        dispatch: &D,
    ) -> Result<Option<D::Reply>, Refusal> {
        let mut case = Case::open(revision, call, self.max_json_depth, None);
        let route = case.route();
        let cleared = tokio::select! {
            biased;
            cleared = self.decide(&mut case, journey, route.as_ref().err()) => cleared?,
            () = call.cancelled() => return Err(dispatch::cancelled(call.tool)),
        };
        let (mut permit, spent) = match cleared {
            Cleared::Go(permitted) => permitted,
            Cleared::Repeat(kept) => return Ok(Some(dispatch.replay(kept))),
            Cleared::Again => return Ok(None),
        };
        spent.into_iter().for_each(Spent::keep);
        // A slot that was freed when the client left would be free while the tool is still at work.
        if permit.ticket().writes || !journey.slots.is_empty() {
            call.attendant.see_through();
        }
        let route = route?;
        permit.send_off(dispatch.secrets(route.upstream, call.caller));
        let result = dispatch::execute(dispatch, &self.retries, &permit, &case, route).await;
        journey.slots.clear();
        match result {
            Ok((reply, status)) => {
                let cleaned =
                    permit.close(status, revision, D::keep(&reply), (route.definition, call.attendant)).await?;
                Ok(Some(if let Some(cleaned) = cleaned { dispatch.replace(reply, cleaned) } else { reply }))
            }
            Err(failure) => Err(Box::pin(permit.fail(&failure, revision)).await),
        }
    }

    /// Decides a call that the caller will run itself. `None` is as for [`Self::call`].
    pub async fn begin<'e>(
        &'e self,
        revision: &Revision,
        call: &Call<'_>,
        journey: &mut Journey<'e>,
    ) -> Result<Option<Begun>, Refusal> {
        let mut case = Case::open(revision, call, self.max_json_depth, None);
        let is_no_tool = policy::Kind::of(call.tool).is_relayed().then(|| Refusal::not_a_tool(call.tool));
        Ok(match self.decide(&mut case, journey, is_no_tool.as_ref()).await? {
            Cleared::Go((permit, spent)) => {
                let mut ticket = permit.hand_over(std::mem::take(&mut journey.slots)).await?;
                ticket.questions = std::mem::take(&mut journey.questions);
                spent.into_iter().for_each(Spent::keep);
                Some(Begun::Permitted(Box::new(ticket), case.arguments.sent.into_owned()))
            }
            Cleared::Repeat(kept) => Some(Begun::Repeat(kept)),
            Cleared::Again => None,
        })
    }

    /// Settles and records a call that [`Self::begin`] let through, here or at another node. Returns what to show the model.
    pub async fn finish(
        &self,
        revision: &Revision,
        ticket: Ticket,
        result: KeptResult,
    ) -> Result<bytes::Bytes, Refusal> {
        if ticket.has_expired() {
            let failure = Failure { reach: Reach::Unknown, detail: permit::TOO_LATE.into() };
            return Err(Permit::new(self, ticket).fail(&failure, revision).await);
        }
        let status = if result.is_error { Status::Error } else { Status::Ok };
        Ok(Permit::new(self, ticket)
            .close(status, revision, result.clone(), (None, &()))
            .await?
            .unwrap_or(result)
            .payload)
    }

    /// Ends such a call that has no result, and may or may not have done its work.
    pub async fn abandon(&self, revision: &Revision, ticket: Ticket) -> Refusal {
        Permit::new(self, ticket)
            .fail(&Failure { reach: Reach::Cancelled, detail: dispatch::CANCELLED.into() }, revision)
            .await
    }

    /// What would happen to `call` now. Spends nothing and records nothing.
    pub async fn check(&self, revision: &Revision, call: &Call<'_>) -> Explanation {
        let mut case = Case::open(revision, call, self.max_json_depth, None);
        let (refusal, limits) = match case.examine(self) {
            Ok(mut admission) => {
                let refusal = match admission.foresee(self, &case, false, &mut Heard::default()).await {
                    Err(Stop::Refused(refusal)) => Some(refusal),
                    Err(_) => Some(idempotency::already_sent(call.tool)),
                    Ok(()) => Need::of(&case, &admission).map(|need| need.wait.pending),
                };
                (refusal, admission.limit_names())
            }
            Err(refusal) => (Some(refusal), Vec::new()),
        };
        Explanation {
            allowed: refusal.is_none() || case.is_observed(),
            refusal,
            allowed_by: case.allowed_by.into(),
            limits,
        }
    }

    /// Stages 2 to 6, up to the execution. `unroutable` is why the call has nowhere to go.
    async fn decide<'e>(
        &'e self,
        case: &mut Case<'_>,
        journey: &mut Journey<'e>,
        unroutable: Option<&Refusal>,
    ) -> Result<Cleared<(Permit<'e>, Option<Spent<'e>>)>, Refusal> {
        journey.heard = Heard::default();
        let share = journey.share.take().map_or_else(|| self.load.admit(case.conversation.key.tag), Ok);
        let has_room = share.map(|share| journey.share = Some(share)).inspect_err(|_| case.is_halted = true);
        let cleared = match has_room.and_then(|()| case.examine(self)) {
            // After authorization, so that only a caller who may use the tool learns of its upstream.
            Ok(_) if let Some(refusal) = unroutable => Err(refusal.clone().because_of(Cause::Circumstance)),
            // Last, so that a call refused for any other reason spends nothing.
            Ok(admission) => self.clear(case, admission, journey).await,
            Err(refusal) => Err(refusal),
        };
        let cleared = match cleared {
            Ok(Cleared::Go(admitted)) if case.tool.is_some_and(|tool| tool.model.is_some()) => {
                Box::pin(self.fund(case, admitted, journey)).await
            }
            other => other,
        };
        let mut counted = Stamp::default();
        let mut admitted = match cleared {
            Ok(Cleared::Go(admitted)) => Ok(admitted),
            Ok(Cleared::Again) => return Ok(Cleared::Again),
            Ok(Cleared::Repeat(kept)) if kept.form.is_empty() => Err(idempotency::already_sent(case.call.tool)),
            Ok(Cleared::Repeat(kept)) => {
                return Box::pin(self.repeat(case, journey)).await.map(|()| Cleared::Repeat(kept));
            }
            Err(refusal) => {
                Err(Box::pin(self.count_refusal(&case.revision.policy, &case.conversation, refusal, &mut counted))
                    .await)
            }
        };
        let observed = case.is_observed() && unroutable.is_none();
        let mut alerts = match &mut admitted {
            Ok(admitted) => std::mem::take(&mut admitted.alerts),
            Err(refusal) => Vec::from_iter(
                (refusal.has_stopped && !observed).then(|| format!("`{}` stopped a conversation", refusal.rule)),
            ),
        };
        alerts.extend(self.flag(case).await);
        alerts.iter().for_each(|alert| self.alerts.raise(alert, case.id));
        let decision = Decision {
            observed,
            alerts,
            counted_order: counted.order,
            reserved_tokens: admitted
                .as_ref()
                .ok()
                .and_then(|it| it.settlement.reservation.as_ref())
                .map_or(0, |it| it.amount),
            ..records::decision(case, journey, admitted.as_ref().err())
        };
        let watched = self.telemetry.decided(case, &decision);
        let recorded = self.records.keep(Event::Decision(decision));
        let admitted = match admitted {
            Err(refusal) if !observed => return Err(refusal),
            admitted => admitted.ok(),
        };
        let (spent, settlement) = admitted.map(|admitted| (admitted.spent, admitted.settlement)).unzip();
        let mut ticket = Ticket::new(case, settlement, journey.heard.stamp);
        ticket.watched = watched;
        let permit = match recorded {
            Ok(position) => Permit::issue(self, case, ticket, position).await,
            Err(error) => Err(error),
        };
        permit.map(|permit| Cleared::Go((permit, spent))).map_err(|error| {
            self.alerts.raise(&format!("calls are refused because they cannot be recorded: {error}"), case.id);
            Refusal::unavailable("audit")
        })
    }

    /// A result that is given again taints as it did the first time, which may have been in another conversation.
    async fn taint_by_repeat(&self, case: &Case<'_>) -> Result<(), Refusal> {
        let marks = if case.tool.is_some_and(|tool| tool.returns == policy::Returns::Trusted) {
            0
        } else {
            ledger::Past::TAINTED
        };
        let has_heard =
            self.learn(case.conversation.key, provenance::Lesson::of_marks(marks), &mut Stamp::default()).await;
        if has_heard { Ok(()) } else { Err(Refusal::unavailable("ledger")) }
    }

    async fn repeat(&self, case: &mut Case<'_>, journey: &Journey<'_>) -> Result<(), Refusal> {
        self.taint_by_repeat(case).await?;
        let (decision, outcome) =
            (records::decision(case, journey, None), records::outcome(case.id, case.at_us, Status::Replayed));
        self.telemetry.ended(self.telemetry.decided(case, &decision), &outcome);
        let recorded =
            self.records.keep(Event::Decision(decision)).and_then(|_| self.records.keep(Event::Outcome(outcome)));
        recorded.map(drop).map_err(|_| Refusal::unavailable("audit"))
    }
}
