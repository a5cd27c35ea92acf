use serde::{Deserialize, Serialize};

use crate::Reason;

/// Absorbs rounding, so that a rate of 10 a second has exactly one token after 100 ms.
const SLACK: f64 = 1e-9;

/// A token bucket, kept as the tokens missing from it, so that it survives a change of its size.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Bucket {
    missing: f64,
    at: u64,
    pub(super) expires: u64,
}

impl Bucket {
    pub(super) fn check(self, per_ms: f64, burst: u64, now: u64) -> Result<(), Reason> {
        let short = self.missing_at(per_ms, now) + 1.0 - burst as f64 - SLACK;
        match burst {
            0 => Err(Reason::TooLarge),
            _ if short > 0.0 => Err(Reason::Wait((short / per_ms).ceil() as u64)),
            _ => Ok(()),
        }
    }

    /// Returns whether there was a token.
    pub(super) fn take(&mut self, per_ms: f64, burst: u64, now: u64) -> bool {
        let has_token = self.check(per_ms, burst, now).is_ok();
        if has_token {
            self.set(self.missing_at(per_ms, now) + 1.0, per_ms, now);
        }
        has_token
    }

    /// Gives back only the part of the token that time has not: the rest may have been spent again.
    pub(super) fn refund(&mut self, per_ms: f64, charged_at: u64, now: u64) {
        let owed = (1.0 - now.saturating_sub(charged_at) as f64 * per_ms).max(0.0);
        self.set((self.missing_at(per_ms, now) - owed).max(0.0), per_ms, now);
    }

    fn missing_at(self, per_ms: f64, now: u64) -> f64 {
        (self.missing - now.saturating_sub(self.at) as f64 * per_ms).max(0.0)
    }

    fn set(&mut self, missing: f64, per_ms: f64, now: u64) {
        let at = now.max(self.at);
        *self = Self { missing, at, expires: at + (missing / per_ms).ceil() as u64 + 1 };
    }
}
