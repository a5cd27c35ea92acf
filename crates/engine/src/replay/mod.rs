//! The pipeline on a virtual clock, with a ledger of its own and no tool behind it.

mod audit;
mod rehearsal;
mod report;
mod script;

pub use audit::Replayer;
pub(crate) use rehearsal::Given;
pub use report::Reporter;
pub use script::{Answer, Script};

use crate::{Code, result::was_held, screening::RULE};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Allow,
    Approve,
    Refuse,
    Undecidable,
}

/// What became of one call.
#[derive(Clone, Debug)]
pub struct Ruling {
    pub verdict: Verdict,
    /// Of a refusal, or of a request for approval. Otherwise empty.
    pub code: String,
    pub rule: String,
    pub message: String,
    /// It had run before, and got that result.
    pub is_repeat: bool,
}

impl Verdict {
    pub fn name(self) -> &'static str {
        match self {
            Self::Allow => "allow",
            Self::Approve => "approve",
            Self::Refuse => "refuse",
            Self::Undecidable => "undecidable",
        }
    }
}

impl Ruling {
    pub fn allowed(rule: &str) -> Self {
        Self {
            verdict: Verdict::Allow,
            code: String::new(),
            rule: rule.into(),
            message: String::new(),
            is_repeat: false,
        }
    }

    /// What a recorded call met, or its result did.
    pub fn recorded(decision: &api::Decision, outcome: Option<&api::Outcome>) -> Self {
        let (code, rule) = match outcome.filter(|outcome| !outcome.cleaning.is_empty()) {
            Some(outcome) if was_held(outcome) => ("approval_pending", RULE),
            Some(outcome) if outcome.code == Code::BlockedContent.name() => (outcome.code.as_str(), RULE),
            _ => (decision.code.as_str(), decision.rule.as_str()),
        };
        let (verdict, code) = match code {
            _ if decision.observed => (Verdict::Allow, ""),
            "" if decision.approval_id.is_empty() => (Verdict::Allow, ""),
            "" | "approval_pending" | "approval_denied" => (Verdict::Approve, "approval_pending"),
            code => (Verdict::Refuse, code),
        };
        Self { verdict, code: code.into(), ..Self::allowed(rule) }
    }

    pub fn differs_from(&self, other: &Self) -> bool {
        (self.verdict, &self.code) != (other.verdict, &other.code)
    }

    fn of(verdict: Verdict, refusal: crate::Refusal) -> Self {
        let code = if verdict == Verdict::Undecidable { "" } else { refusal.code.name() };
        Self { verdict, code: code.into(), rule: refusal.rule, message: refusal.message, is_repeat: false }
    }
}
