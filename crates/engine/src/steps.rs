//! Ledger steps, and their ids.

use std::sync::Arc;

use ledger::{Digest, Key, Op, Step};
use uuid::Uuid;

/// The one step that `call` takes for `purpose`, however often it is tried.
pub(crate) fn step(call: Uuid, purpose: &str, ops: impl IntoIterator<Item = (Key, Op)>) -> Arc<Step> {
    Arc::new(Step { id: step_id(call, purpose), ops: Vec::from_iter(ops) })
}

/// A step under an id that no other has.
pub(crate) fn fresh(ops: impl IntoIterator<Item = (Key, Op)>) -> Arc<Step> {
    step(Uuid::now_v7(), "", ops)
}

pub(crate) fn step_id(call: Uuid, purpose: &str) -> Digest {
    let mut digester = ledger::Digester::default();
    digester.part(call.as_bytes());
    digester.part(purpose.as_bytes());
    digester.finish()
}

/// Of all that is counted for one user, so that it shares a Redis slot.
pub(crate) fn user_tag(tenant: &str, user: &str) -> Digest {
    Digest::of(&[tenant, user])
}
