//! `risk.score`: a few signs of trouble, added up. It is a way to ask more often, and never to ask less.

use ledger::{Digest, Key, MAX_AMOUNT, Op, Past, Span};
use policy::{Effect, Risk};

use crate::provenance::FLAGGED;

const RECENT_MS: u64 = 15 * 60_000;

pub(crate) fn weigh(effect: Effect, past: Past, refusals: u64, error_percent: u32) -> Risk {
    let is_tainted = past.has(Past::TAINTED);
    let parts = [
        ("effect", 10 * effect as u32),
        ("taint", if past.has(FLAGGED) { 30 } else { 20 * u32::from(is_tainted) }),
        ("sensitive_reads", 5 * u32::from(past.sensitive_calls.min(2))),
        ("refusals", 4 * refusals.min(5) as u32),
        ("errors", error_percent.min(50) / 5),
    ];
    Risk { is_tainted, parts }
}

/// Counts a refusal of the user who has `conversation`.
pub(crate) fn refusal(policy: &str, conversation: Key) -> (Key, Op) {
    let key = Key { tag: conversation.tag, name: Digest::of(&["refusals", policy]) };
    (key, Op::Count { span: Span::Sliding(RECENT_MS), max: MAX_AMOUNT, amount: 1, soft: true })
}
