//! Files a request, and holds its call.

use std::time::Duration;

use api::{AwaitApproval, Filing, consult_request::Request};
use tokio::time::{Instant, sleep};

use super::{Answer, Declined, Grant};
use crate::{Attendant, Code, Confirming, Engine, Refusal, idempotency, refusal::Cause};

/// How long a call is held for a user who has the question before them. Clients give up at a minute.
const CONFIRM_HOLD: Duration = Duration::from_secs(50);
const BEAT: Duration = Duration::from_secs(1);

pub(crate) struct Wait<'a> {
    pub(super) tool: &'a str,
    pub(super) attendant: &'a dyn Attendant,
    pub(super) hold: Duration,
    pub(crate) binding: String,
    /// What the call is told while nobody has decided.
    pub(crate) pending: Refusal,
    /// Whether to tell it instead that it has been sent before, if it has.
    pub(super) warns_of_repeat: bool,
}

impl Wait<'_> {
    /// Files the request or joins it, and holds the call.
    pub(crate) async fn ask(
        &self,
        engine: &Engine,
        filing: Filing,
        question: Option<String>,
    ) -> Result<Answer, Refusal> {
        match engine.approvals.consult(Request::File(filing)).await {
            Ok(Some(filing)) => self.hold(engine, filing, question).await,
            Err(Declined::TooMany) => {
                let message =
                    "Too many of your calls already wait for approval; make no more such calls, and tell the user.";
                Err(Refusal::new(Code::QuotaExceeded, "approvals", message).because_of(Cause::Circumstance))
            }
            _ => Err(Refusal::unavailable("approvals")),
        }
    }

    /// For a call that is refused now, perhaps for what its own sending has spent.
    pub(crate) async fn recall(&self, engine: &Engine, refusal: Refusal) -> Result<Answer, Refusal> {
        match engine.approvals.consult(Request::Find(self.binding.clone())).await {
            Ok(Some(filing)) if filing.used_at_us != 0 => self.hold(engine, filing, None).await,
            _ => Err(refusal),
        }
    }

    async fn hold(&self, engine: &Engine, mut filing: Filing, question: Option<String>) -> Result<Answer, Refusal> {
        let (began, attendant) = (Instant::now(), self.attendant);
        let (mut hold, mut told) = (self.hold, None);
        if let Some(approval) = filing.approval.as_ref().filter(|it| it.waiting_for.iter().any(|who| who == "self"))
            && approval.state == "pending"
            && let Some(question) = question
        {
            match attendant.confirm(&approval.id, &question) {
                Confirming::Asked => hold = hold.max(CONFIRM_HOLD),
                Confirming::WithTheAnswer => hold = Duration::ZERO,
                Confirming::Unable => {}
            }
        }
        loop {
            let id = filing.approval.as_ref().map(|approval| approval.id.clone()).unwrap_or_default();
            let with_id = |refusal| Refusal { approval_id: Some(id.clone()), ..refusal };
            if let Some(answer) = self.read(&filing) {
                return answer.map_err(with_id);
            }
            let (waited, left) = (began.elapsed().as_secs(), hold.saturating_sub(began.elapsed()));
            if left.is_zero() {
                let is_repeat =
                    self.warns_of_repeat && filing.approval.is_some_and(|approval| !approval.repeats.is_empty());
                return Err(with_id(if is_repeat { self.pending_again() } else { self.pending.clone() }));
            }
            if told.replace(waited) != Some(waited) {
                attendant.waiting(waited);
            }
            let wait = AwaitApproval { id, wait_ms: left.min(BEAT).as_millis() as u64 + 1 };
            match engine.approvals.consult(Request::Wait(wait)).await {
                Ok(Some(latest)) => filing = latest,
                _ => sleep(left.min(BEAT / 10)).await,
            }
        }
    }

    /// `None` while there is something to wait for.
    fn read(&self, filing: &Filing) -> Option<Result<Answer, Refusal>> {
        let (approval, name) = (filing.approval.as_ref()?, self.tool);
        let denied = |why: &str| {
            let message = format!("This call to `{name}` was not approved{why}; do not retry it, and tell the user.");
            Err(Refusal::new(Code::ApprovalDenied, &self.pending.rule, message))
        };
        Some(match approval.state.as_str() {
            "approved" if !approval.dispatch_on_approval => {
                Ok(Answer::Granted(Grant { id: approval.id.clone(), binding: self.binding.clone() }))
            }
            "denied" => match approval.votes.last().map(|vote| vote.reason.as_str()).unwrap_or_default() {
                "" => denied(""),
                reason => denied(&format!(" ({reason})")),
            },
            "expired" => denied(" in time"),
            "used" if !approval.dispatch_on_approval => Err(idempotency::already_sent(name)),
            "used" => match (&filing.result, serde_json::from_str(&filing.refusal)) {
                (Some(result), _) => Ok(Answer::Sent(approval.id.clone(), result.clone())),
                (None, Ok(refusal)) => Err(refusal),
                _ if approval.outcome.is_empty() => return None,
                _ => Err(crate::dispatch::unknown_outcome(name)),
            },
            _ => return None,
        })
    }

    fn pending_again(&self) -> Refusal {
        let message = format!(
            "This very call to `{}` was approved and sent before, and a second one waits for a new approval; tell the user, and repeat it only if it is wanted again.",
            self.tool
        );
        Refusal { message, ..self.pending.clone() }
    }
}
