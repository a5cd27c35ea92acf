//! Promise 2: a write under one key is sent at most once, and its result is kept for repeats.

use api::KeptResult;
use identity::Keyring;
use ledger::{Digest, End, Key, Op};
use policy::Tool;
use prost::Message;
use serde::{Deserialize, Serialize};

use crate::{
    Code, Engine, Refusal, canonical,
    case::Case,
    refusal::Cause,
    steps::{self, step_id},
};

const MAX_KEPT: usize = 1 << 20;
const MAX_KEY: usize = 1024;
/// Added to the tool's timeout, for what comes between the claim and the sending.
pub(crate) const SLACK_MS: u64 = 10_000;

type KeyedOp = (Key, Op);

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Claim {
    key: Key,
    owner: Digest,
    keep_ms: u64,
    /// The key for the upstream. It holds the scope, or one user could be served another's result there.
    pub(crate) passed_on: String,
}

impl Claim {
    /// `call` is the digest of the tool with its arguments.
    pub(crate) fn plan(case: &Case, tool: &Tool, call: Digest) -> Result<Option<(Self, KeyedOp)>, Refusal> {
        let (secret, caller, name) = (case.revision.keys.fact_key(), case.call.caller, case.call.tool);
        let is_absent = |name: &&String| case.arguments.value.get(name).is_none_or(serde_json::Value::is_null);
        if let Some(absent) = tool.idempotency_key.iter().find(is_absent) {
            return Err(Refusal::invalid(
                format!("tools.{}.idempotency", tool.name),
                &format!("`{absent}` is missing"),
            ));
        }
        let (digest, shown) = match case.call.idempotency_key {
            _ if !tool.idempotency_key.is_empty() => {
                let values = canonical::key(secret, name, &case.arguments, &tool.idempotency_key);
                (canonical::keyed(secret, &["policy key", &caller.tenant, name, values.as_str()]), "")
            }
            Some(own) if own.len() > MAX_KEY => {
                return Err(Refusal::invalid("idempotency", "the idempotency key is longer than 1,024 bytes"));
            }
            Some(own) => (canonical::keyed(secret, &["own key", &caller.tenant, &caller.user, name, own]), own),
            None => return Ok(None),
        };
        let fits_a_header = (1..=200).contains(&shown.len()) && shown.bytes().all(|byte| byte.is_ascii_graphic());
        let passed_on = if fits_a_header { format!("{shown}.{}", digest.as_str()) } else { digest.as_str().into() };
        let (key, owner) = (Key { tag: digest, name: digest }, step_id(case.id, "owner"));
        let (keep_ms, lease_ms) = (tool.keep_keys.as_millis() as u64, tool.timeout.as_millis() as u64 + SLACK_MS);
        let request = canonical::keyed(secret, &[&caller.user, call.as_str()]);
        let op = Op::Claim { owner, request, lease_ms, keep_ms, over_unknown: false };
        Ok(Some((Self { key, owner, keep_ms, passed_on }, (key, op))))
    }

    pub(crate) fn done(&self, keys: &Keyring, result: KeptResult) -> End {
        keys.cipher().encrypt(self.key.name.as_str(), bounded(result).encode_to_vec()).map_or(End::Unknown, End::Done)
    }

    /// Returns whether the ledger has heard. If not, it will.
    pub(crate) async fn conclude(&self, engine: &Engine, end: End) -> bool {
        let op = Op::Conclude { owner: self.owner, keep_ms: self.keep_ms, end };
        engine.ledger.note(steps::fresh([(self.key, op)])).await
    }

    pub(crate) async fn result(&self, engine: &Engine, keys: &Keyring) -> Result<KeptResult, Refusal> {
        let kept = engine.ledger.result(&self.key).await.map_err(|_| Refusal::unavailable("ledger"))?;
        let bytes = kept.and_then(|kept| keys.cipher().decrypt(self.key.name.as_str(), &kept));
        Ok(bytes.and_then(|bytes| KeptResult::decode(bytes.as_slice()).ok()).unwrap_or_default())
    }
}

/// `result`, or only whether it was an error if it is too large to keep.
pub fn bounded(result: KeptResult) -> KeptResult {
    if result.payload.len() > MAX_KEPT {
        KeptResult { is_error: result.is_error, ..KeptResult::default() }
    } else {
        result
    }
}

pub(crate) fn conflict(tool: &str) -> Refusal {
    let message = format!(
        "`{tool}` has been called under this key before, with other arguments or by another user; do not retry, and tell the user."
    );
    Refusal::new(Code::IdempotencyConflict, "idempotency", message)
}

pub(crate) fn still_open(tool: &str) -> Refusal {
    let message = format!(
        "An earlier call to `{tool}` with this key is still running, or the user declined it; do not repeat it now, and tell the user."
    );
    Refusal::new(Code::IdempotencyConflict, "idempotency", message).because_of(Cause::Accident)
}

/// For a repeat that cannot be given the first call's result.
pub(crate) fn already_sent(tool: &str) -> Refusal {
    let message = format!("This call to `{tool}` has been sent already; do not repeat it, and check its effect.");
    Refusal::new(Code::IdempotencyConflict, "idempotency", message).because_of(Cause::Circumstance)
}
