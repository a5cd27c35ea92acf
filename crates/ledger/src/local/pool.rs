use std::collections::BTreeSet;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::{
    Place,
    slots::{LEASE_MS, WAITER_MS},
};

/// A rank is a round of turns, within the band of its priority.
const BAND: i64 = 1 << 40;

/// The slots of one key, and their queue.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Pool {
    /// With the end of each lease.
    holders: HashMap<String, u64>,
    queue: BTreeSet<(i64, String)>,
    /// With each one's rank, and the time at which it lapses.
    waiters: HashMap<String, (i64, u64)>,
    waiting_by_user: HashMap<String, i64>,
    pub(super) expires: u64,
}

impl Pool {
    pub(super) fn enter(
        &mut self,
        holder: &str,
        (max, size, priority): (u64, u32, u64),
        now: u64,
        mail: &mut Vec<String>,
    ) -> Place {
        self.hand_on(max, now, mail);
        if self.holders.contains_key(holder) || (self.holders.len() as u64) < max {
            self.hold(holder, LEASE_MS, now);
            return Place::Held;
        }
        if let Some((_, lapses)) = self.waiters.get_mut(holder) {
            *lapses = now + WAITER_MS;
            return Place::Queued;
        }
        let band = -priority.cast_signed() * BAND;
        let round =
            self.queue.range((band, String::new())..(band + BAND, String::new())).next().map_or(band, |first| first.0);
        let rank = round + self.waiting_by_user.get(user(holder)).copied().unwrap_or(1);
        if self.queue.len() >= size as usize {
            let Some((_, last)) = self.queue.last().filter(|last| last.0 > rank + 1).cloned() else {
                return Place::Full;
            };
            self.unqueue(&last);
            mail.push(format!("-{last}"));
        }
        self.queue.insert((rank, holder.into()));
        self.waiters.insert(holder.into(), (rank, now + WAITER_MS));
        *self.waiting_by_user.entry(user(holder).into()).or_default() += 1;
        Place::Queued
    }

    pub(super) fn hold(&mut self, holder: &str, lease_ms: u64, now: u64) {
        self.holders.insert(holder.into(), now + lease_ms);
        self.expires = self.expires.max(now + lease_ms);
    }

    pub(super) fn leave(&mut self, holder: &str, max: u64, now: u64, mail: &mut Vec<String>) {
        self.holders.remove(holder);
        self.unqueue(holder);
        self.hand_on(max, now, mail);
    }

    fn hand_on(&mut self, max: u64, now: u64, mail: &mut Vec<String>) {
        self.holders.retain(|_, ends| now < *ends);
        while (self.holders.len() as u64) < max
            && let Some((_, next)) = self.queue.first().cloned()
        {
            if self.unqueue(&next).is_some_and(|lapses| now < lapses) {
                self.hold(&next, WAITER_MS, now);
                mail.push(format!("+{next}"));
            }
        }
    }

    fn unqueue(&mut self, holder: &str) -> Option<u64> {
        let (holder, (rank, lapses)) = self.waiters.remove_entry(holder)?;
        if let Some(count) = self.waiting_by_user.remove(user(&holder)).filter(|&count| count > 1) {
            self.waiting_by_user.insert(user(&holder).into(), count - 1);
        }
        self.queue.remove(&(rank, holder));
        Some(lapses)
    }
}

fn user(holder: &str) -> &str {
    holder.get(holder.len().saturating_sub(16)..).unwrap_or_default()
}
