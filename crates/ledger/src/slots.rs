//! Fleet-wide slots, as leases. Whoever frees one hands it to the next in the queue, and tells that
//! waiter's node through its inbox. Waiters also ask every second, so a lost message costs only time.
//!
//! The queue goes by priority, and within one gives each user a turn in every round.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::{
    sync::oneshot,
    task::JoinHandle,
    time::{Instant, sleep, timeout_at},
};

use crate::digest::unique;
use crate::{Digest, Key, Ledger, Op, Place, Step, Verdict};

pub(crate) const LEASE_MS: u64 = 10_000;
/// How long a place in the queue, or a slot that was handed on, outlasts its waiter's last word.
pub(crate) const WAITER_MS: u64 = 4000;
const BEAT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub struct Wanted {
    pub key: Key,
    pub max: u64,
    pub queue_size: u32,
    pub wait: Duration,
    pub priority: u64,
    pub user: Digest,
}

#[derive(Debug, PartialEq)]
pub enum NoSlot {
    Full,
    TimedOut,
    Unavailable,
}

/// Names a slot, so that any node can keep or free it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Lease {
    key: Key,
    /// The time and a random part, then the digests of the node and of the user.
    holder: String,
    max: u64,
}

/// Renewed while it lives, and freed when it is dropped.
pub struct Slot {
    ledger: Ledger,
    lease: Lease,
    renewal: Option<JoinHandle<()>>,
    is_handed_over: bool,
    pub has_waited: bool,
}

impl Ledger {
    pub async fn slot(&self, Wanted { key, max, queue_size, wait, priority, user }: Wanted) -> Result<Slot, NoSlot> {
        let now = chrono::Utc::now().timestamp_micros();
        let holder = format!("{now:016x}{:08x}{}{}", fastrand::u32(..), self.1.node.as_str(), user.as_str());
        let (deadline, lease) = (Instant::now() + wait, Lease { key, holder, max });
        let mut slot = Slot { ledger: self.clone(), lease, renewal: None, is_handed_over: false, has_waited: false };
        loop {
            let (asked, holder, (sender, told)) = (Instant::now(), slot.lease.holder.clone(), oneshot::channel());
            self.1.waiters.lock().insert(holder.clone(), sender);
            let place = match self.apply(&slot.lease.step(Op::Enter { holder, max, queue_size, priority })).await {
                Ok(Verdict::Applied(readings)) => readings.first().copied(),
                // One late answer need not cost a waiter its place.
                _ if slot.has_waited && asked < deadline => Some(Place::Queued as u64),
                _ => return Err(NoSlot::Unavailable),
            };
            if place == Some(Place::Held as u64) {
                break;
            } else if place == Some(Place::Full as u64) {
                slot.is_handed_over = true;
                return Err(NoSlot::Full);
            }
            slot.has_waited = true;
            match timeout_at(deadline.min(asked + BEAT), told).await {
                // After a stall, what was handed on may have lapsed.
                Ok(Ok(Place::Held)) if asked.elapsed() < 2 * BEAT => break,
                Ok(Ok(Place::Full)) => return Err(NoSlot::Full),
                _ if Instant::now() >= deadline => return Err(NoSlot::TimedOut),
                _ => {}
            }
        }
        let (ledger, lease) = (self.clone(), slot.lease.clone());
        slot.renewal = Some(tokio::spawn(async move {
            loop {
                sleep(BEAT).await;
                ledger.hold(&lease, LEASE_MS).await;
            }
        }));
        Ok(slot)
    }

    /// Returns whether the ledger has heard.
    pub async fn hold(&self, lease: &Lease, lease_ms: u64) -> bool {
        self.apply(&lease.step(Op::Hold { holder: lease.holder.clone(), lease_ms })).await.is_ok()
    }

    pub fn free(&self, lease: &Lease) {
        self.note_later(lease.step(Op::Leave { holder: lease.holder.clone(), max: lease.max }));
    }
}

impl Lease {
    fn step(&self, op: Op) -> Arc<Step> {
        Arc::new(Step { id: unique(), ops: vec![(self.key, op)] })
    }
}

impl Slot {
    pub fn key(&self) -> Key {
        self.lease.key
    }

    /// Keeps the slot for `lease_ms`, and leaves it to the caller to hold it longer or to free it.
    pub async fn hand_over(mut self, lease_ms: u64) -> Option<Lease> {
        self.renewal.take().inspect(|renewal| renewal.abort());
        self.is_handed_over = self.ledger.hold(&self.lease, lease_ms).await;
        self.is_handed_over.then(|| self.lease.clone())
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.renewal.iter().for_each(JoinHandle::abort);
        self.ledger.1.waiters.lock().remove(&self.lease.holder);
        if !self.is_handed_over {
            self.ledger.free(&self.lease);
        }
    }
}
