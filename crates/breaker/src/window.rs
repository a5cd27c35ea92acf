use std::collections::VecDeque;

use crate::{Settings, Tally, tally::Counts};

const BUCKETS: u64 = 12;

/// The calls of the last `window_ms`, or of up to a twelfth less.
#[derive(Default)]
pub(crate) struct Window(VecDeque<Bucket>);

struct Bucket {
    closes_ms: u64,
    expires_ms: u64,
    users: Tally,
    total: Counts,
}

impl Window {
    pub(crate) fn add(&mut self, calls: &Tally, settings: &Settings, now_ms: u64) {
        self.0.retain(|bucket| now_ms < bucket.expires_ms);
        if self.0.back().is_none_or(|last| now_ms >= last.closes_ms) {
            let (closes_ms, expires_ms) = (now_ms + settings.window_ms.div_ceil(BUCKETS), now_ms + settings.window_ms);
            self.0.push_back(Bucket { closes_ms, expires_ms, users: Tally::default(), total: Counts::default() });
        }
        if let Some(last) = self.0.back_mut() {
            last.users.merge(calls);
            last.total.add(&calls.total());
        }
    }

    pub(crate) fn total(&self) -> Counts {
        self.0.iter().map(|bucket| &bucket.total).sum()
    }

    pub(crate) fn merged(&self) -> Tally {
        let mut merged = Tally::default();
        self.0.iter().for_each(|bucket| merged.extend(&bucket.users));
        merged
    }

    pub(crate) fn is_empty_at(&self, now_ms: u64) -> bool {
        self.0.iter().all(|bucket| now_ms >= bucket.expires_ms)
    }
}
