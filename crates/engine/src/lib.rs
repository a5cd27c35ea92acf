//! The pipeline, written once for every door. A door turns its request into a [`Call`], and the
//! answer into its own wire format; all that is decided is decided here.

mod admission;
mod alerts;
mod arguments;
mod breakers;
mod call;
mod canonical;
mod case;
mod conversation;
mod dispatch;
mod halts;
mod permit;
mod records;
mod refusal;
mod revision;

use std::sync::Arc;

use alerts::Alerts;
use arc_swap::ArcSwap;
pub use breakers::Breakers;
pub use call::{Call, Door};
use case::Case;
pub use conversation::Resumed;
pub use dispatch::{Dispatch, Failure, Reach, Target};
use foldhash::HashSet;
use halts::Halts;
use identity::Caller;
use ledger::Ledger;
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
    max_json_depth: usize,
}

/// What [`Engine::check`] found.
pub struct Explanation {
    pub allowed: bool,
    pub refusal: Option<Refusal>,
    pub allowed_by: String,
    pub limits: Vec<String>,
}

impl Engine {
    pub fn new(ledger: Ledger, records: Arc<dyn Records>, max_json_depth: usize) -> Self {
        let (alerts, halts, revoked, breakers) = Default::default();
        Self { ledger, records, alerts, halts, revoked, breakers, max_json_depth }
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

    /// Decides `call`, and runs it on its upstream.
    pub async fn call<D: Dispatch>(
        &self,
        revision: &Revision,
        call: &Call<'_>,
        dispatch: D,
    ) -> Result<D::Reply, Refusal> {
        let mut case = Case::open(revision, call, self.max_json_depth);
        let route = case.route();
        let permit = self.decide(&mut case, route.as_ref().err()).await?;
        let result = dispatch::execute(dispatch, &permit, &case, route?).await;
        match result {
            Ok((reply, status)) => {
                permit.close(status).await;
                Ok(reply)
            }
            Err(failure) => {
                let (status, refusal) = failure.explain(call.tool, permit.ticket().writes);
                permit.fail(status, failure.reach, &revision.masker.text(&failure.detail)).await;
                Err(refusal)
            }
        }
    }

    /// Decides a call that the caller will run itself. Returns its ticket, and the arguments to use.
    pub async fn begin(&self, revision: &Revision, call: &Call<'_>) -> Result<(Ticket, String), Refusal> {
        let mut case = Case::open(revision, call, self.max_json_depth);
        let permit = self.decide(&mut case, None).await?;
        Ok((permit.hand_over(), case.arguments.sent.into_owned()))
    }

    /// Settles and records a call that [`Self::begin`] let through, here or at another node.
    pub async fn finish(&self, ticket: Ticket, status: Status) -> Result<(), Refusal> {
        if ticket.has_expired() {
            let failure =
                Failure { reach: Reach::Unknown, detail: "it was reported after its permit had expired".into() };
            let (status, refusal) = failure.explain(&ticket.tool, ticket.writes);
            Permit::new(self, ticket).fail(status, failure.reach, &failure.detail).await;
            return Err(refusal);
        }
        Permit::new(self, ticket).close(status).await;
        Ok(())
    }

    /// What would happen to `call` now. Spends nothing and records nothing.
    pub async fn check(&self, revision: &Revision, call: &Call<'_>) -> Explanation {
        let mut case = Case::open(revision, call, self.max_json_depth);
        let (refusal, limits) = match case.examine(self) {
            Ok(admission) => (admission.peek(&self.ledger).await.err(), admission.limit_names()),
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
    async fn decide(&self, case: &mut Case<'_>, unroutable: Option<&Refusal>) -> Result<Permit<'_>, Refusal> {
        let admitted = match case.examine(self) {
            // After authorization, so that only a caller who may use the tool learns of its upstream.
            Ok(_) if let Some(refusal) = unroutable => Err(refusal.clone()),
            // Last, so that a call refused for any other reason spends nothing.
            Ok(admission) => admission.apply(self).await,
            Err(refusal) => Err(refusal),
        };
        let admitted = match admitted {
            Ok(admitted) => Ok(admitted),
            Err(refusal) => Err(Box::pin(self.count_refusal(case, refusal)).await),
        };
        let alerts = admitted.as_ref().map(|admitted| admitted.alerts.clone()).unwrap_or_default();
        alerts.iter().for_each(|alert| self.alerts.raise(alert, case.call));

        let observed = case.is_observed() && unroutable.is_none();
        let recorded = self.records.keep(&records::decision(case, admitted.as_ref().err(), observed, alerts));
        let admitted = match admitted {
            Err(refusal) if !observed => return Err(refusal),
            admitted => admitted.ok(),
        };
        let (step, settlement) = admitted.map(|admitted| (admitted.step, admitted.settlement)).unzip();
        let permit = match recorded {
            Ok(position) => Permit::issue(self, case, settlement, position).await,
            Err(error) => Err(error),
        };
        if let (Err(_), Some(step)) = (&permit, step) {
            Box::pin(self.ledger.undo(&step)).await.ok();
        }
        permit.map_err(|error| {
            self.alerts.raise(&format!("calls are refused because they cannot be recorded: {error}"), case.call);
            Refusal::unavailable("audit")
        })
    }
}
