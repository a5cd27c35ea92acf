use std::{collections::VecDeque, ops::Range};

use chrono::{DateTime, Datelike};
use serde::{Deserialize, Serialize};

use crate::{DAY_MS, KEEP_MS, MAX_AMOUNT, Period, Reason, Span};

/// Charges in buckets, oldest first. A bucket carries the time of its latest charge.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Counter {
    buckets: VecDeque<(u64, u64)>,
    pub(super) expires: u64,
}

impl Counter {
    pub(super) fn check(&self, span: Span, max: u64, amount: u64, now: u64) -> Result<(), Reason> {
        let room = max.checked_sub(amount).ok_or(Reason::TooLarge)?;
        let oldest = counted_from(span, now);
        let live = self.buckets.iter().filter(|&&(at, _)| at >= oldest);
        let mut used = self.used(span, now);
        if used <= room {
            return Ok(());
        }
        let frees_enough = live.into_iter().find(|&&(_, amount)| {
            used -= amount;
            used <= room
        });
        Err(Reason::Wait(counted_until(span, frees_enough.map_or(now, |&(at, _)| at)).saturating_sub(now)))
    }

    pub(super) fn used(&self, span: Span, now: u64) -> u64 {
        let oldest = counted_from(span, now);
        self.buckets.iter().filter(|&&(at, _)| at >= oldest).map(|&(_, amount)| amount).sum()
    }

    /// Returns the new total.
    pub(super) fn add(&mut self, span: Span, amount: u64, now: u64) -> u64 {
        let oldest = counted_from(span, now);
        while self.buckets.pop_front_if(|&mut (at, _)| at < oldest).is_some() {}
        let used = self.used(span, now);
        let amount = amount.min(MAX_AMOUNT - used);
        let width = bucket_width(span);
        match self.buckets.back_mut() {
            Some((at, held)) if *at / width >= now / width => (*at, *held) = (now.max(*at), *held + amount),
            _ => self.buckets.push_back((now, amount)),
        }
        self.keep_for(span);
        used + amount
    }

    /// Keeps it for a day longer than `span` needs, in case that is edited to a longer one.
    /// Returns whether this changed anything.
    pub(super) fn keep_for(&mut self, span: Span) -> bool {
        let expires = self.buckets.back().map_or(0, |&(at, _)| counted_until(span, at) + KEEP_MS);
        std::mem::replace(&mut self.expires, expires) != expires
    }

    pub(super) fn refund(&mut self, span: Span, amount: u64, charged_at: u64) {
        let width = bucket_width(span);
        if let Some((_, held)) = self.buckets.iter_mut().find(|(at, _)| *at / width == charged_at / width) {
            *held = held.saturating_sub(amount);
        }
    }
}

fn bucket_width(span: Span) -> u64 {
    match span {
        Span::Sliding(length) => length.div_ceil(60).max(1),
        Span::Calendar(_) => DAY_MS,
        Span::Total(_) => u64::MAX,
    }
}

/// The time of the oldest charge that still counts at `now`.
fn counted_from(span: Span, now: u64) -> u64 {
    match span {
        Span::Sliding(length) | Span::Total([length]) => now.saturating_sub(length),
        Span::Calendar(period) => around(period, now).start,
    }
}

/// When a charge made at `at` stops counting.
fn counted_until(span: Span, at: u64) -> u64 {
    match span {
        Span::Sliding(length) | Span::Total([length]) => at + length + 1,
        Span::Calendar(period) => around(period, at).end,
    }
}

fn around(period: Period, at: u64) -> Range<u64> {
    let date = DateTime::from_timestamp_millis(at.cast_signed()).unwrap_or_default();
    let (days_gone, days) = match period {
        Period::Day => (0, 1),
        Period::Month => (date.day0().into(), date.num_days_in_month().into()),
    };
    let first = at / DAY_MS - days_gone;
    first * DAY_MS..(first + days) * DAY_MS
}
