//! What the ledger's refusals tell the model.

use ledger::{Op, Reason, Refused};
use policy::{Limit, OnExceed};

use super::{ALREADY_STOPPED, Admission};
use crate::{Code, Refusal, breakers, idempotency, refusal::spoken};

/// A quota that has room again within this long is worth waiting for.
const SHORT_WAIT_MS: u64 = 61_000;

impl Admission<'_> {
    pub(super) fn explain(&self, Refused { op, reason }: Refused) -> Refusal {
        let (name, rules) = (self.name, &self.policy.conversation);
        let looping =
            |rule: &str, message: String| Refusal::new(Code::LoopDetected, format!("conversation.{rule}"), message);
        match reason {
            Reason::Wait(ms) => self.over_limit(op, Some(ms)),
            Reason::TooLarge => self.over_limit(op, None),
            Reason::Conflict | Reason::Running | Reason::Done | Reason::Unknown | Reason::Doubt => {
                idempotency::conflict(name)
            }
            Reason::Stopped => Refusal::stopped(ALREADY_STOPPED),
            Reason::Calls => Refusal::stopped("conversation.max_calls"),
            Reason::ToolCalls => {
                let rule = self.tool.max_calls.as_ref().map_or("conversation", |(_, setting)| setting);
                Refusal::new(
                    Code::QuotaExceeded,
                    rule,
                    format!("`{name}` may not be called again in this conversation; do not retry, and tell the user."),
                )
            }
            Reason::Missing(index) => {
                let (tool, same) = self.tool.requires.get(index).map_or(("", [].as_slice()), |it| (&it.tool, &it.same));
                let same =
                    if same.is_empty() { String::new() } else { format!(" with the same `{}`", same.join("` and `")) };
                let message =
                    format!("`{name}` needs an earlier, successful call to `{tool}`{same}; make that call first.");
                Refusal::new(Code::NotAllowed, format!("tools.{}.requires", self.tool.name), message)
            }
            Reason::Repeats => looping(
                "loops.repeats",
                format!(
                    "You have made this very call {} times in a row; use the answer that you have, or try something else.",
                    rules.repeats
                ),
            ),
            Reason::Cycles => looping(
                "loops.cycles",
                "You are going round the same calls again; stop, and tell the user what is missing.".into(),
            ),
            Reason::Failing(ms) => {
                let message = format!(
                    "`{name}` failed {} times in a row and is paused for {}; stop calling it, and tell the user.",
                    rules.failures,
                    spoken(ms)
                );
                Refusal { retry_after_ms: Some(ms), ..looping("loops.failures", message) }
            }
            Reason::Sequence(index) => {
                let before =
                    rules.forbidden_before.get(name).and_then(|runs| runs.get(index)).map(|run| run.join("`, `"));
                looping(
                    "forbid_sequences",
                    format!(
                        "`{name}` may not come right after `{}`; do not retry, and tell the user.",
                        before.unwrap_or_default()
                    ),
                )
            }
        }
    }

    pub(super) fn limit(&self, op: usize) -> Option<&Limit> {
        self.limits.get(op.checked_sub(self.turn_index() + 1)?).copied()
    }

    fn over_limit(&self, op: usize, wait_ms: Option<u64>) -> Refusal {
        let Some(limit) = self.limit(op) else {
            if !self.tool.kind.is_relayed()
                && self.step.ops.iter().any(|(_, op)| matches!(op, Op::Turn(turn) if turn.continues))
            {
                return idempotency::already_sent(self.name);
            }
            // The probes are taken, and their outcome is due soon.
            return breakers::open(self.name, Some(1000));
        };
        let (rule, is_rate) = (limit.name.as_str(), matches!(self.step.ops.get(op), Some((_, Op::Rate { .. }))));
        let code = if is_rate { Code::RateLimited } else { Code::QuotaExceeded };
        match wait_ms {
            _ if limit.on_exceed == OnExceed::StopConversation => Refusal::stopped(rule),
            Some(ms) if is_rate || ms <= SHORT_WAIT_MS => Refusal::new(
                code,
                rule,
                format!("The limit `{rule}` is reached; wait {} before you call again.", spoken(ms)),
            )
            .retry_after(ms),
            Some(ms) => {
                let message = format!(
                    "The limit `{rule}` has no room for this call for another {}; do not retry, and tell the user.",
                    spoken(ms)
                );
                Refusal { retry_after_ms: Some(ms), ..Refusal::new(code, rule, message) }
            }
            None => Refusal::new(
                Code::QuotaExceeded,
                rule,
                format!("This call alone is more than the limit `{rule}` allows; do not retry it, and tell the user."),
            ),
        }
    }
}
