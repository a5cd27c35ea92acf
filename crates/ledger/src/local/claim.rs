use serde::{Deserialize, Serialize};

use crate::{Digest, End, Reason};

/// An idempotency key that has been taken.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Claim {
    pub(super) owner: Digest,
    pub(super) request: Digest,
    pub(super) running_until: u64,
    pub(super) expires: u64,
    pub(super) was_unknown: bool,
    pub(super) result: Option<String>,
}

impl Claim {
    pub(super) fn check(&self, request: Digest, over_unknown: bool, now: u64) -> Result<(), Reason> {
        match () {
            () if now >= self.expires => Ok(()),
            () if request != self.request => Err(Reason::Conflict),
            () if self.result.is_some() => Err(Reason::Done),
            () if now < self.running_until => Err(Reason::Running),
            () if over_unknown => Ok(()),
            () => Err(Reason::Unknown),
        }
    }

    pub(super) fn conclude(&mut self, owner: Digest, keep_ms: u64, end: &End, now: u64) {
        if owner != self.owner || now >= self.expires || self.result.is_some() {
            return;
        }
        (self.running_until, self.expires) = (0, now + keep_ms);
        match end {
            End::Done(result) => self.result = Some(result.clone()),
            End::Running(lease_ms) => (self.running_until, self.expires) = (now + lease_ms, now + lease_ms + keep_ms),
            End::Released if !self.was_unknown => self.expires = 0,
            End::Released | End::Unknown => {}
        }
    }
}
