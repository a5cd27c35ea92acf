//! What a call needs of people.

use api::{Approval, Filing, RiskPart, Unvouched};
use policy::Tool;

use super::{Answer, FiledCall, wait::Wait};
use crate::{Code, Engine, Refusal, admission::Admission, canonical, case::Case, outage, refusal::Cause, screening};

/// An approver must see all that they approve.
const MAX_ARGUMENTS: usize = 1 << 20;
const MAX_QUESTION: usize = 8192;
/// Of a doubt's reasons and values, so many are shown.
const MAX_DOUBTS: usize = 20;
const UNSURE: &str = "An earlier try of this call gave no answer and may have taken effect (outcome_unknown)";

pub(crate) struct Need<'a> {
    case: &'a Case<'a>,
    admission: &'a Admission<'a>,
    groups: Vec<&'a str>,
    pub(crate) wait: Wait<'a>,
}

impl<'a> Need<'a> {
    pub(crate) fn of(case: &'a Case<'a>, admission: &'a Admission<'a>) -> Option<Self> {
        let Admission { tool, asks, is_unsure, doubt, .. } = admission;
        let own = [
            (*is_unsure, "idempotency"),
            (doubt.is_some(), "provenance"),
            (admission.follows_loss, outage::RULE),
            (admission.strays.is_some(), crate::assistant::RULE),
            (admission.asks_of_injection(case).is_some(), screening::RULE),
        ];
        let own = own.into_iter().find_map(|(asks, rule)| asks.then_some(rule));
        let rule = asks.first().filter(|_| !is_unsure).map(|ask| ask.name.as_str()).or(own)?;
        let named = asks.iter().map(|ask| if ask.by.is_empty() { "any" } else { ask.by.as_str() });
        let mut groups: Vec<_> = named.chain(own.map(|_| "any")).collect();
        groups.sort_unstable();
        groups.dedup();
        // A call that an enforcer has sent must find its request again, whatever its conversation has become since.
        let fixed = Vec::from_iter(asks.iter().filter(|ask| !ask.reads_risk()).map(|ask| ask.by.as_str()));
        let bound = if tool.runs_on_approval { &fixed } else { &groups };
        let (name, why) =
            (case.call.tool, if *is_unsure { ", because an earlier try may have taken effect" } else { "" });
        let message = if tool.runs_on_approval {
            format!(
                "`{name}` waits for a person's approval{why}, and will then run by itself; tell the user, and repeat this very call later to learn the outcome."
            )
        } else {
            format!(
                "`{name}` has not run: it waits for a person's approval{why}; tell the user, and repeat this very call later."
            )
        };
        let wait = Wait {
            tool: name,
            attendant: case.call.attendant,
            hold: case.revision.policy.approvals.hold,
            binding: binding(case, &format!("approval {is_unsure} {}", tool.runs_on_approval), bound),
            pending: Refusal::new(Code::ApprovalPending, rule, message)
                .retry_after(5000)
                .because_of(if rule == outage::RULE { Cause::Circumstance } else { Cause::Policy }),
            warns_of_repeat: !is_unsure,
        };
        Some(Self { case, admission, groups, wait })
    }

    pub(crate) async fn ask(&self, engine: &Engine) -> Result<Answer, Refusal> {
        let (Case { call, arguments, .. }, Admission { tool, asks, is_unsure, doubt, risk, .. }) =
            (self.case, self.admission);
        if arguments.sent.len() > MAX_ARGUMENTS {
            return Err(Refusal::invalid(
                &self.wait.pending.rule,
                "they are larger than 1 MiB, which is more than a person can approve",
            ));
        }
        let (mut filing, mut approval) = blank(self.case, tool);
        let question = format!("Allow `{}` with these arguments?\n{}", call.tool, approval.arguments);
        approval.why.extend(is_unsure.then(|| UNSURE.into()));
        approval.why.extend(self.admission.follows_loss.then(|| outage::WHY.into()));
        approval.why.extend(asks.iter().map(|ask| match &ask.condition {
            Some(condition) => format!("{} asks for approval when {condition}", ask.name),
            None => format!("{} asks for approval", ask.name),
        }));
        approval.why.extend(
            self.admission
                .asks_of_injection(self.case)
                .map(|pattern| format!("Screening found `{pattern}` in the arguments")),
        );
        approval.why.extend(
            self.admission.strays.iter().map(|why| format!("The call may not be what the user asked for: {why}")),
        );
        if let Some(doubt) = doubt {
            approval.why.extend(doubt.why.iter().take(MAX_DOUBTS).cloned());
            approval.unvouched.extend(
                doubt
                    .values
                    .iter()
                    .take(MAX_DOUBTS)
                    .map(|value| Unvouched { value: value.clone(), ..Unvouched::default() }),
            );
        }
        let filed = tool.runs_on_approval.then(|| FiledCall {
            caller: call.caller.clone(),
            address: call.address.into(),
            conversation: call.conversation.map(Into::into),
            tool: call.tool.into(),
            arguments: call.arguments.into(),
            idempotency_key: call.idempotency_key.map(Into::into),
        });
        filing.call = filed.and_then(|filed| serde_json::to_string(&filed).ok()).unwrap_or_default();
        filing.binding.clone_from(&self.wait.binding);
        filing.approval = Some(Approval {
            rule: self.wait.pending.rule.clone(),
            waiting_for: self.groups.iter().map(|&group| group.into()).collect(),
            dispatch_on_approval: tool.runs_on_approval,
            risk: risk.score(),
            risk_parts: risk.parts.map(|(name, points)| RiskPart { name: name.into(), points }).into(),
            ..approval
        });
        self.wait.ask(engine, filing, (question.len() <= MAX_QUESTION).then_some(question)).await
    }
}

/// Ties a request to its caller, its conversation and its very call.
pub(super) fn binding(case: &Case, kind: &str, groups: &[&str]) -> String {
    let (secret, caller) = (case.revision.keys.fact_key(), case.call.caller);
    let call = canonical::call(secret, case.call.tool, &case.arguments);
    let who = [caller.issuer(), caller.subject(), &caller.tenant, &caller.user, &caller.agent];
    let what = [kind, case.conversation.key.name.as_str(), call.as_str()];
    canonical::keyed(secret, &[who.as_slice(), &what, groups].concat()).as_str().into()
}

/// What any request says of its call.
pub(super) fn blank(case: &Case, tool: &Tool) -> (Filing, Approval) {
    let Case { call, revision, conversation, arguments, .. } = case;
    let (caller, settings) = (call.caller, &revision.policy.approvals);
    let filing = Filing {
        conversation_key: conversation.key.name.as_str().into(),
        expire_ms: settings.expire.as_millis() as u64,
        timeout_ms: tool.timeout.as_millis() as u64,
        max_pending_per_conversation: settings.max_pending_per_conversation,
        max_pending_per_user: settings.max_pending_per_user,
        ..Filing::default()
    };
    let approval = Approval {
        tool: call.tool.into(),
        arguments: case.masker().json(&arguments.sent, &arguments.value).into_owned(),
        tenant: caller.tenant.clone(),
        user: caller.user.clone(),
        agent: caller.agent.clone(),
        conversation: conversation.recorded_id(revision),
        issuer: caller.issuer().into(),
        subject: caller.subject().into(),
        reason: case.reason(),
        ..Approval::default()
    };
    (filing, approval)
}
