//! All that a call may wait for: an earlier try under its key, a person, a slot. After each wait it is
//! examined afresh, so what it runs under is the policy, the halts and the limits of that moment.

use std::time::Duration;

use api::{KeptResult, consult_request::Request};
use ledger::{NoSlot, Slot, Wanted};
use tokio::time::sleep;

use crate::{
    Code, Declined, Door, Engine, Refusal,
    admission::{Admission, Admitted, Heard, Stop},
    approval::{Answer, Grant, Need},
    arguments::Parsed,
    case::Case,
    idempotency,
    load::Share,
    refusal::Cause,
};

const LONGEST_POLL: Duration = Duration::from_millis(100);
/// A hook is not told of a call that its user declines, so an earlier try there may never end.
const HOOK_PATIENCE: Duration = Duration::from_secs(2);

/// What one call carries from one wait to the next. Dropping it frees all that it holds.
#[derive(Default)]
pub struct Journey<'a> {
    pub(crate) parsed: Option<Parsed>,
    pub(crate) heard: Heard,
    pub(crate) share: Option<Share<'a>>,
    pub(crate) slots: Vec<Slot>,
    pub(crate) grant: Option<Grant>,
    pub(crate) approval_id: Option<String>,
    pub has_taken_approval: bool,
    /// The ledger could not say whether another door has seen the call, so its conversation is not known.
    pub(crate) is_blind: bool,
    pub(crate) funding: crate::budgets::Funding,
    /// The rules whose question is left to the client.
    pub(crate) questions: Vec<String>,
    is_intended: bool,
    polled_for: Duration,
}

pub(crate) enum Cleared<T> {
    Go(T),
    Repeat(KeptResult),
    Again,
}

impl Journey<'_> {
    /// For a call that is sent because it has been approved.
    pub fn approved(id: String, binding: String) -> Self {
        Self { approval_id: Some(id.clone()), grant: Some(Grant { id, binding }), ..Self::default() }
    }
}

impl Engine {
    /// Stages 4 and 5.
    pub(crate) async fn clear<'e>(
        &'e self,
        case: &Case<'_>,
        admission: Admission<'_>,
        journey: &mut Journey<'_>,
    ) -> Result<Cleared<Admitted<'e>>, Refusal> {
        if !admission.may_ask(case) && admission.slots.is_empty() && journey.grant.is_none() {
            match admission.apply(self, case, &mut journey.heard).await {
                Ok(admitted) => return Ok(Cleared::Go(admitted)),
                Err(Stop::Refused(refusal)) => return Err(refusal),
                Err(_) => {}
            }
        }
        Box::pin(self.clear_with_waits(case, admission, journey)).await
    }

    async fn clear_with_waits<'e>(
        &'e self,
        case: &Case<'_>,
        mut admission: Admission<'_>,
        journey: &mut Journey<'_>,
    ) -> Result<Cleared<Admitted<'e>>, Refusal> {
        let stop = admission.foresee(self, case, true, &mut journey.heard).await.err();
        if case.call.door == Door::Hook && !case.is_observed() {
            journey.questions =
                admission.asks.extract_if(.., |ask| ask.by == "self").map(|ask| ask.name.clone()).collect();
        }
        // Where a person is asked anyway, no model need be.
        let is_open = stop.is_none() && !journey.is_intended && case.call.continues.is_none();
        if is_open && admission.tool.checks_intent && Need::of(case, &admission).is_none() {
            admission.strays = self.check_intent(case, admission.tool).await;
            (journey.heard.is_astray, journey.is_intended) = (admission.strays.is_some(), admission.strays.is_none());
            if journey.is_intended {
                return Ok(Cleared::Again);
            }
        }
        let (name, need) = (case.call.tool, Need::of(case, &admission));
        let is_granted = |need: &Need| journey.grant.as_ref().is_some_and(|grant| grant.binding == need.wait.binding);
        let is_filed = matches!(case.call.door, Door::Approval);
        let answer = match (stop, need.filter(|need| !is_granted(need))) {
            (Some(Stop::Refused(refusal)), Some(need))
                if admission.tool.runs_on_approval && !is_filed && !case.is_observed() =>
            {
                need.wait.recall(self, refusal).await?
            }
            (Some(Stop::Refused(refusal)), _) => return Err(refusal),
            (Some(_), _) if case.is_observed() => return Err(idempotency::already_sent(name)),
            (Some(Stop::Done(claim)), _) => {
                // Another try has used any approval.
                journey.approval_id = None;
                return Ok(Cleared::Repeat(claim.result(self, &case.revision.keys).await?));
            }
            (Some(_), _) if case.call.door == Door::Hook && journey.polled_for > HOOK_PATIENCE => {
                return Err(idempotency::still_open(name));
            }
            (Some(_), _) => {
                journey.slots.clear();
                let pause = (journey.polled_for / 4).clamp(LONGEST_POLL / 20, LONGEST_POLL);
                journey.polled_for += pause;
                sleep(pause).await;
                return Ok(Cleared::Again);
            }
            (None, Some(_)) if is_filed => {
                let message = format!(
                    "`{name}` did not run, because what it needs changed after it was approved; tell the user."
                );
                return Err(Refusal::new(Code::ApprovalDenied, "approvals", message));
            }
            (None, Some(need)) if case.is_observed() => return Err(need.wait.pending),
            (None, Some(need)) => {
                journey.slots.clear();
                need.ask(self).await?
            }
            (None, None) => return self.admit(case, &admission, journey).await,
        };
        Ok(match answer {
            Answer::Granted(grant) => {
                (journey.approval_id, journey.grant) = (Some(grant.id.clone()), Some(grant));
                Cleared::Again
            }
            Answer::Sent(id, result) => {
                journey.approval_id = Some(id);
                Cleared::Repeat(result)
            }
        })
    }

    /// Takes the slots, then spends, and only then uses the approval up.
    async fn admit<'e>(
        &'e self,
        case: &Case<'_>,
        admission: &Admission<'_>,
        journey: &mut Journey<'_>,
    ) -> Result<Cleared<Admitted<'e>>, Refusal> {
        for (limit, wanted) in &admission.slots {
            if journey.slots.iter().all(|slot| slot.key() != wanted.key) {
                let queue_size = if case.is_observed() { 0 } else { wanted.queue_size };
                let asked = self.ask_ledger(
                    case,
                    |ledger| ledger.slot(Wanted { queue_size, ..*wanted }),
                    |no| *no == NoSlot::Unavailable,
                );
                let slot = asked.await.0.map_err(|no| no_slot(limit, &no))?;
                let has_waited = slot.has_waited;
                journey.slots.push(slot);
                if has_waited {
                    return Ok(Cleared::Again);
                }
            }
        }
        let admitted = match admission.apply(self, case, &mut journey.heard).await {
            Ok(admitted) => admitted,
            Err(Stop::Refused(refusal)) => return Err(refusal),
            Err(_) => return Ok(Cleared::Again),
        };
        if let Some(Grant { id, .. }) = &journey.grant {
            case.call.attendant.see_through();
            if let Err(declined) = self.approvals.consult(Request::Take(id.clone())).await {
                admitted.spent.give_back().await;
                let is_gone = declined == Declined::Gone;
                return Err(if is_gone { gone(case.call.tool) } else { Refusal::unavailable("approvals") });
            }
            journey.has_taken_approval = true;
        }
        Ok(Cleared::Go(admitted))
    }
}

fn gone(tool: &str) -> Refusal {
    let message = format!(
        "The approval of this call to `{tool}` was used by another try, or has lapsed; do not repeat it, and check its effect."
    );
    Refusal::new(Code::IdempotencyConflict, "approvals", message).because_of(Cause::Accident)
}

fn no_slot(limit: &str, no: &NoSlot) -> Refusal {
    let message = format!("The call did not run, because all slots of `{limit}` are busy; try again in a moment.");
    match no {
        NoSlot::Full => Refusal::new(Code::RateLimited, limit, message).because_of(Cause::Accident).retry_around(2000),
        NoSlot::TimedOut => Refusal::new(Code::QueueTimeout, limit, message).retry_around(2000),
        NoSlot::Unavailable => Refusal::unavailable("ledger"),
    }
}
