//! `on_injection: approve`, for a result. The tool runs again when the call is repeated, so this is only for one that
//! changes nothing. The approval holds for the very passages that a person has seen.

use api::{Approval, Filing, RiskPart, consult_request::Request};
use content::{Findings, json};
use ledger::Past;
use policy::{OnInjection, Returns};
use serde::{Deserialize, Serialize};

use super::{Answer, need, wait::Wait};
use crate::{Attendant, Code, Engine, Refusal, Revision, case::Case, provenance::FLAGGED, risk, screening::RULE};

const MAX_ARGUMENTS: usize = 4096;

/// The request, as far as it is known before the result.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Review(Filing);

impl Review {
    pub(crate) fn of(case: &Case) -> Option<Box<Self>> {
        let tool = case.tool.filter(|tool| {
            tool.content.on_injection == OnInjection::Approve
                && tool.returns != Returns::Trusted
                && !case.effect.writes()
        })?;
        let (filing, mut approval) = need::blank(case, tool);
        approval.arguments.truncate(approval.arguments.floor_char_boundary(MAX_ARGUMENTS));
        let risk = risk::weigh(case.effect, Past { marks: Past::TAINTED | FLAGGED, ..Past::default() }, 0, 0);
        let risk_parts =
            risk.parts.into_iter().take(2).map(|(name, points)| RiskPart { name: name.into(), points }).collect();
        let approval =
            Approval { rule: RULE.into(), waiting_for: vec!["any".into()], risk: risk.score(), risk_parts, ..approval };
        Some(Box::new(Self(Filing { approval: Some(approval), binding: need::binding(case, "review", &[]), ..filing })))
    }

    pub(crate) fn pending(tool: &str) -> Refusal {
        let message = format!(
            "The result of `{tool}` holds what looks like injected instructions, and waits for a person's approval; tell the user, and repeat this very call later."
        );
        Refusal::new(Code::ApprovalPending, RULE, message).retry_after(5000)
    }

    pub(crate) async fn ask(
        self,
        engine: &Engine,
        revision: &Revision,
        findings: &Findings,
        attendant: &dyn Attendant,
    ) -> Result<(), Refusal> {
        let Self(mut filing) = self;
        let approval = filing.approval.get_or_insert_default();
        let shown = |(pattern, passage): &(String, String)| {
            format!(
                "Screening found `{pattern}` in the result, which approving shows to the model: {}",
                json::quote(&revision.masker.text(passage))
            )
        };
        approval.why.extend(findings.passages.iter().map(shown));
        let (tool, hold) = (approval.tool.clone(), revision.policy.approvals.hold);
        filing.binding += &format!("{:.32}", blake3::Hash::from(findings.passages_hash).to_hex());
        let wait = Wait {
            tool: &tool,
            attendant,
            hold,
            binding: filing.binding.clone(),
            pending: Self::pending(&tool),
            warns_of_repeat: false,
        };
        match wait.ask(engine, filing, None).await? {
            Answer::Granted(grant) if engine.approvals.consult(Request::Take(grant.id.clone())).await.is_ok() => Ok(()),
            _ => Err(wait.pending),
        }
    }
}
