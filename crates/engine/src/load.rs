//! Sheds calls past this node's own capacity.

use foldhash::HashMap;
use ledger::Digest;
use parking_lot::Mutex;

use crate::{Code, Refusal};

pub(crate) struct Load {
    capacity: usize,
    /// The calls in progress: in all, and of each user.
    calls: Mutex<(usize, HashMap<Digest, usize>)>,
}

pub(crate) struct Share<'a>(&'a Load, Digest);

impl Load {
    pub(crate) fn new(capacity: usize) -> Self {
        Self { capacity, calls: Mutex::default() }
    }

    /// No user gets more than is left for the others, so a flood takes half at most.
    pub(crate) fn admit(&self, user: Digest) -> Result<Share<'_>, Refusal> {
        let (all, by_user) = &mut *self.calls.lock();
        if by_user.get(&user).copied().unwrap_or_default() >= self.capacity.saturating_sub(*all) {
            let message = "The call did not run, because too many are in progress; try again in a moment.";
            return Err(Refusal::new(Code::Unavailable, "capacity", message).retry_around(1000));
        }
        *all += 1;
        *by_user.entry(user).or_default() += 1;
        Ok(Share(self, user))
    }

    pub(crate) fn calls(&self) -> usize {
        self.calls.lock().0
    }
}

impl Drop for Share<'_> {
    fn drop(&mut self) {
        let (all, by_user) = &mut *self.0.calls.lock();
        *all -= 1;
        if let Some(own) = by_user.remove(&self.1).filter(|&own| own > 1) {
            by_user.insert(self.1, own - 1);
        }
    }
}
