//! The pipeline, written once for every door. A door turns its request into a [`Call`], and the
//! answer into its own wire format; all that is decided is decided here.

mod admission;
mod alerts;
mod approval;
mod arguments;
mod breakers;
mod call;
mod canonical;
mod case;
mod conversation;
mod dispatch;
mod halts;
mod idempotency;
mod journey;
mod load;
mod permit;
mod records;
mod refusal;
mod revision;

use std::sync::Arc;

use admission::{Spent, Stop};
use alerts::Alerts;
use api::KeptResult;
use approval::Need;
pub use approval::{Approvals, Consulted, Declined, FiledCall};
use arc_swap::ArcSwap;
pub use breakers::Breakers;
pub use call::{Attendant, Call, Confirming, Door};
use case::Case;
pub use conversation::Resumed;
use dispatch::Retries;
pub use dispatch::{Dispatch, Failure, Reach, Target};
use foldhash::HashSet;
use halts::Halts;
pub use idempotency::bounded;
use identity::Caller;
use journey::Cleared;
pub use journey::Journey;
use ledger::Ledger;
use load::Load;
use permit::Permit;
pub use permit::{Status, Ticket};
pub use records::Records;
pub use refusal::{Code, Refusal};
pub use revision::{Revision, Unidentified};

pub struct Engine {
    ledger: Ledger,
    records: Arc<dyn Records>,
    alerts: Alerts,
    halts: ArcSwap<Halts>,
    /// The fingerprints of revoked tokens.
    revoked: ArcSwap<HashSet<[u8; 32]>>,
    breakers: Breakers,
    approvals: Arc<dyn Approvals>,
    retries: Retries,
    load: Load,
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
        max_calls: usize,
        max_json_depth: usize,
    ) -> Self {
        let ((alerts, halts, revoked, breakers, retries), load) = (Default::default(), Load::new(max_calls));
        Self { ledger, records, alerts, halts, revoked, breakers, approvals, retries, load, max_json_depth }
    }

    pub fn approvals(&self) -> &dyn Approvals {
        &*self.approvals
    }

    /// Whether no call is in progress.
    pub fn is_idle(&self) -> bool {
        self.load.is_idle()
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

    pub fn set_revoked(&self, fingerprints: impl IntoIterator<Item = [u8; 32]>) {
        self.revoked.store(Arc::new(fingerprints.into_iter().collect()));
    }

    /// Stage 1. Only a verified token says who is calling.
    pub async fn identify(&self, revision: &Revision, token: Option<&[u8]>) -> Result<Arc<Caller>, Unidentified> {
        let caller = revision.identify(token).await?;
        if self.revoked.load().contains(&caller.fingerprint) {
            return Err(Unidentified::Invalid("the token has been revoked".into()));
        }
        Ok(caller)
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
        let mut case = Case::open(revision, call, self.max_json_depth, journey.id);
        let route = case.route();
        let (permit, spent) = match self.decide(&mut case, journey, route.as_ref().err()).await? {
            Cleared::Go(permitted) => permitted,
            Cleared::Repeat(kept) => return Ok(Some(dispatch.replay(kept))),
            Cleared::Again => return Ok(None),
        };
        spent.into_iter().for_each(Spent::keep);
        // A slot that was freed when the client left would be free while the tool is still at work.
        if permit.ticket().writes || !journey.slots.is_empty() {
            call.attendant.see_through();
        }
        let result = dispatch::execute(dispatch, &self.retries, &permit, &case, route?).await;
        journey.slots.clear();
        match result {
            Ok((reply, status)) => {
                permit.close(status, &revision.keys, || D::keep(&reply)).await;
                Ok(Some(reply))
            }
            Err(failure) => {
                let (status, refusal) = failure.explain(call.tool, permit.ticket().writes);
                Box::pin(permit.fail(status, failure.reach, &revision.masker.text(&failure.detail))).await;
                Err(refusal)
            }
        }
    }

    /// Decides a call that the caller will run itself. `None` is as for [`Self::call`].
    pub async fn begin<'e>(
        &'e self,
        revision: &Revision,
        call: &Call<'_>,
        journey: &mut Journey<'e>,
    ) -> Result<Option<Begun>, Refusal> {
        let mut case = Case::open(revision, call, self.max_json_depth, journey.id);
        Ok(match self.decide(&mut case, journey, None).await? {
            Cleared::Go((permit, spent)) => {
                let ticket = permit.hand_over(std::mem::take(&mut journey.slots)).await?;
                spent.into_iter().for_each(Spent::keep);
                Some(Begun::Permitted(Box::new(ticket), case.arguments.sent.into_owned()))
            }
            Cleared::Repeat(kept) => Some(Begun::Repeat(kept)),
            Cleared::Again => None,
        })
    }

    /// Settles and records a call that [`Self::begin`] let through, here or at another node.
    pub async fn finish(&self, revision: &Revision, ticket: Ticket, result: KeptResult) -> Result<(), Refusal> {
        if ticket.has_expired() {
            let failure =
                Failure { reach: Reach::Unknown, detail: "it was reported after its permit had expired".into() };
            let (status, refusal) = failure.explain(&ticket.tool, ticket.writes);
            Permit::new(self, ticket).fail(status, failure.reach, &failure.detail).await;
            return Err(refusal);
        }
        let status = if result.is_error { Status::Error } else { Status::Ok };
        Permit::new(self, ticket).close(status, &revision.keys, || result).await;
        Ok(())
    }

    /// What would happen to `call` now. Spends nothing and records nothing.
    pub async fn check(&self, revision: &Revision, call: &Call<'_>) -> Explanation {
        let mut case = Case::open(revision, call, self.max_json_depth, uuid::Uuid::nil());
        let (refusal, limits) = match case.examine(self) {
            Ok(mut admission) => {
                let refusal = match admission.foresee(self, false).await {
                    (Some(Stop::Refused(refusal)), _) => Some(refusal),
                    (Some(_), _) => Some(idempotency::already_sent(call.tool)),
                    (None, is_unsure) => {
                        Need::of(&case, admission.tool, &admission.asks, is_unsure).map(|need| need.pending())
                    }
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
        let share = journey.share.take().map_or_else(|| self.load.admit(case.conversation.key.tag), Ok);
        let has_room = share.map(|share| journey.share = Some(share)).inspect_err(|_| case.is_halted = true);
        let cleared = match has_room.and_then(|()| case.examine(self)) {
            // After authorization, so that only a caller who may use the tool learns of its upstream.
            Ok(_) if let Some(refusal) = unroutable => Err(refusal.clone()),
            // Last, so that a call refused for any other reason spends nothing.
            Ok(admission) => self.clear(case, admission, journey).await,
            Err(refusal) => Err(refusal),
        };
        let mut admitted = match cleared {
            Ok(Cleared::Go(admitted)) => Ok(admitted),
            Ok(Cleared::Again) => return Ok(Cleared::Again),
            Ok(Cleared::Repeat(kept)) if kept.form.is_empty() => Err(idempotency::already_sent(case.call.tool)),
            Ok(Cleared::Repeat(kept)) => {
                let decision = records::decision(case, None, false, Vec::new(), journey.approval_id.as_deref());
                let outcome = records::outcome(case.id, case.at_us, Status::Replayed, "");
                let recorded = self.records.keep(&decision).and_then(|_| self.records.keep(&outcome));
                return recorded.map(|_| Cleared::Repeat(kept)).map_err(|_| Refusal::unavailable("audit"));
            }
            Err(refusal) => Err(Box::pin(self.count_refusal(case, refusal)).await),
        };
        let alerts = admitted.as_mut().map(|admitted| std::mem::take(&mut admitted.alerts)).unwrap_or_default();
        alerts.iter().for_each(|alert| self.alerts.raise(alert, case.call));

        let (observed, refusal) = (case.is_observed() && unroutable.is_none(), admitted.as_ref().err());
        let approval_id = refusal.and_then(|refusal| refusal.approval_id.as_deref()).or(journey.approval_id.as_deref());
        let recorded = self.records.keep(&records::decision(case, refusal, observed, alerts, approval_id));
        let admitted = match admitted {
            Err(refusal) if !observed => return Err(refusal),
            admitted => admitted.ok(),
        };
        let (spent, settlement) = admitted.map(|admitted| (admitted.spent, admitted.settlement)).unzip();
        let permit = match recorded {
            Ok(position) => Permit::issue(self, case, settlement, position).await,
            Err(error) => Err(error),
        };
        permit.map(|permit| Cleared::Go((permit, spent))).map_err(|error| {
            self.alerts.raise(&format!("calls are refused because they cannot be recorded: {error}"), case.call);
            Refusal::unavailable("audit")
        })
    }
}
