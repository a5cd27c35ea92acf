//! What a node remembers of budgets.

use foldhash::HashMap;
use ledger::{Digest, Key};
use parking_lot::Mutex;
use std::sync::Arc;

type Line = Arc<tokio::sync::Mutex<()>>;

pub(crate) struct Budgets {
    /// For each budget and tenant, the requests that wait. Only the first asks the ledger.
    lines: Mutex<HashMap<(Key, String), Line>>,
    /// The holders that it has put on a roster of late.
    pub(super) enrolled: quick_cache::sync::Cache<Digest, ()>,
}

impl Default for Budgets {
    fn default() -> Self {
        Self { lines: Mutex::default(), enrolled: quick_cache::sync::Cache::new(16_384) }
    }
}

impl Budgets {
    pub(super) fn has_line(&self, key: Key, tenant: &str) -> bool {
        let lines = self.lines.lock();
        !lines.is_empty() && lines.get(&(key, tenant.into())).is_some_and(|line| Arc::strong_count(line) > 1)
    }

    pub(super) fn line(&self, key: Key, tenant: &str) -> Line {
        let mut lines = self.lines.lock();
        if lines.len() == lines.capacity() {
            lines.retain(|_, line| Arc::strong_count(line) > 1);
        }
        Arc::clone(lines.entry((key, tenant.into())).or_default())
    }
}
