//! Stage 5: asking a person. The control plane keeps the requests; nothing is spent while one waits.

use std::{pin::Pin, time::Duration};

use api::{Approval, AwaitApproval, Filing, KeptResult, consult_request::Request};
use identity::Caller;
use policy::{Ask, Tool};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use crate::{Code, Confirming, Engine, Refusal, canonical, case::Case, idempotency, refusal::Cause};

/// An approver must see all that they approve.
const MAX_ARGUMENTS: usize = 1 << 20;
const MAX_QUESTION: usize = 8192;
/// How long a call is held for a user who has the question before them. Clients give up at a minute.
const CONFIRM_HOLD: Duration = Duration::from_secs(50);
const BEAT: Duration = Duration::from_secs(1);
const UNSURE: &str = "An earlier try of this call gave no answer and may have taken effect (outcome_unknown)";

pub type Consulted<'a> = Pin<Box<dyn Future<Output = Result<Option<Filing>, Declined>> + Send + 'a>>;

/// Where requests for approval are kept.
pub trait Approvals: Send + Sync {
    fn consult(&self, request: Request) -> Consulted<'_>;
}

#[derive(Debug, PartialEq)]
pub enum Declined {
    /// The approval is used up, or no longer holds.
    Gone,
    TooMany,
    Unavailable,
}

/// A call that an enforcer sends once it is approved.
#[derive(Serialize, Deserialize)]
pub struct FiledCall {
    pub caller: Caller,
    pub address: String,
    pub conversation: Option<String>,
    pub tool: String,
    pub arguments: String,
    pub idempotency_key: Option<String>,
}

/// An approval that a call has seen granted, and has yet to take.
pub(crate) struct Grant {
    pub(crate) id: String,
    pub(crate) binding: String,
}

/// What a call needs of people.
pub(crate) struct Need<'a> {
    case: &'a Case<'a>,
    tool: &'a Tool,
    asks: &'a [&'a Ask],
    is_unsure: bool,
    groups: Vec<&'a str>,
    pub(crate) binding: String,
}

pub(crate) enum Answer {
    Granted(Grant),
    /// An enforcer has sent the call.
    Sent(String, KeptResult),
}

impl<'a> Need<'a> {
    pub(crate) fn of(case: &'a Case<'a>, tool: &'a Tool, asks: &'a [&'a Ask], is_unsure: bool) -> Option<Self> {
        let named = asks.iter().map(|ask| if ask.by.is_empty() { "any" } else { ask.by.as_str() });
        let mut groups: Vec<_> = named.chain(is_unsure.then_some("any")).collect();
        groups.first()?;
        groups.sort_unstable();
        groups.dedup();
        let (secret, caller) = (case.revision.keys.fact_key(), case.call.caller);
        let call = canonical::call(secret, case.call.tool, &case.arguments);
        let kind = format!("approval {is_unsure} {}", tool.runs_on_approval);
        let who = [caller.issuer(), caller.subject(), &caller.tenant, &caller.user, &caller.agent];
        let what = [&kind, case.conversation.key.name.as_str(), call.as_str()];
        let binding = canonical::keyed(secret, &[who.as_slice(), &what, &groups].concat()).as_str().into();
        Some(Self { case, tool, asks, is_unsure, groups, binding })
    }

    /// What the call is told while nobody has decided.
    pub(crate) fn pending(&self) -> Refusal {
        let (name, why) =
            (self.case.call.tool, if self.is_unsure { ", because an earlier try may have taken effect" } else { "" });
        let message = if self.tool.runs_on_approval {
            format!(
                "`{name}` waits for a person's approval{why}, and will then run by itself; tell the user, and repeat this very call later to learn the outcome."
            )
        } else {
            format!(
                "`{name}` has not run: it waits for a person's approval{why}; tell the user, and repeat this very call later."
            )
        };
        Refusal::new(Code::ApprovalPending, self.rule(), message).retry_after(5000)
    }

    fn pending_again(&self) -> Refusal {
        let message = format!(
            "This very call to `{}` was approved and sent before, and a second one waits for a new approval; tell the user, and repeat it only if it is wanted again.",
            self.case.call.tool
        );
        Refusal { message, ..self.pending() }
    }

    /// Files the request or joins it, and holds the call.
    pub(crate) async fn ask(&self, engine: &Engine) -> Result<Answer, Refusal> {
        match engine.approvals.consult(Request::File(self.filing()?)).await {
            Ok(Some(filing)) => self.hold(engine, filing).await,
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
            Ok(Some(filing)) if filing.used_at_us != 0 => self.hold(engine, filing).await,
            _ => Err(refusal),
        }
    }

    async fn hold(&self, engine: &Engine, mut filing: Filing) -> Result<Answer, Refusal> {
        let (began, attendant) = (Instant::now(), self.case.call.attendant);
        let (mut hold, mut told) = (self.case.revision.policy.approvals.hold, None);
        if let Some(approval) = filing.approval.as_ref().filter(|it| it.waiting_for.iter().any(|who| who == "self"))
            && approval.state == "pending"
            && let Some(question) = self.question()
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
                let is_repeat = !self.is_unsure && filing.approval.is_some_and(|approval| !approval.repeats.is_empty());
                return Err(with_id(if is_repeat { self.pending_again() } else { self.pending() }));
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
        let (approval, name) = (filing.approval.as_ref()?, self.case.call.tool);
        let denied = |why: &str| {
            let message = format!("This call to `{name}` was not approved{why}; do not retry it, and tell the user.");
            Err(Refusal::new(Code::ApprovalDenied, self.rule(), message))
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

    fn rule(&self) -> &str {
        self.asks.first().filter(|_| !self.is_unsure).map_or("idempotency", |ask| &ask.name)
    }

    /// As the tool would get them.
    fn arguments(&self) -> String {
        self.case.masker().json(&self.case.arguments.sent, &self.case.arguments.value).into_owned()
    }

    /// `None` if it would be too long for a dialog.
    fn question(&self) -> Option<String> {
        let question = format!("Allow `{}` with these arguments?\n{}", self.case.call.tool, self.arguments());
        (question.len() <= MAX_QUESTION).then_some(question)
    }

    fn filing(&self) -> Result<Filing, Refusal> {
        let Case { call, revision, conversation, .. } = self.case;
        let (caller, settings) = (call.caller, &revision.policy.approvals);
        if self.case.arguments.sent.len() > MAX_ARGUMENTS {
            return Err(Refusal::invalid(
                self.rule(),
                "they are larger than 1 MiB, which is more than a person can approve",
            ));
        }
        let why = self.asks.iter().map(|ask| match &ask.condition {
            Some(condition) => format!("{} asks for approval when {condition}", ask.name),
            None => format!("{} asks for approval", ask.name),
        });
        let approval = Approval {
            tool: call.tool.into(),
            arguments: self.arguments(),
            tenant: caller.tenant.clone(),
            user: caller.user.clone(),
            agent: caller.agent.clone(),
            conversation: conversation.recorded_id(revision),
            issuer: caller.issuer().into(),
            subject: caller.subject().into(),
            reason: self.case.reason(),
            rule: self.rule().into(),
            why: self.is_unsure.then(|| UNSURE.into()).into_iter().chain(why).collect(),
            waiting_for: self.groups.iter().map(|&group| group.into()).collect(),
            dispatch_on_approval: self.tool.runs_on_approval,
            ..Approval::default()
        };
        let filed = self.tool.runs_on_approval.then(|| FiledCall {
            caller: caller.clone(),
            address: call.address.into(),
            conversation: call.conversation.map(Into::into),
            tool: call.tool.into(),
            arguments: call.arguments.into(),
            idempotency_key: call.idempotency_key.map(Into::into),
        });
        Ok(Filing {
            approval: Some(approval),
            binding: self.binding.clone(),
            conversation_key: conversation.key.name.as_str().into(),
            expire_ms: settings.expire.as_millis() as u64,
            timeout_ms: self.tool.timeout.as_millis() as u64,
            max_pending_per_conversation: settings.max_pending_per_conversation,
            max_pending_per_user: settings.max_pending_per_user,
            call: filed.and_then(|filed| serde_json::to_string(&filed).ok()).unwrap_or_default(),
            ..Filing::default()
        })
    }
}
