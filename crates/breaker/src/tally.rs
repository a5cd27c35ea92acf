use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Past this many users, those who have only succeeded are counted together.
const MAX_USERS: usize = 32;
/// Past this many, those who fail are too: so many are not one user's doing.
const MAX_FAILING_USERS: usize = 256;
/// Stands for the users who are counted together, and is never blamed.
const OTHERS: u64 = 0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    Ok,
    /// The tool answered with an error.
    Error,
    /// A time-out, a connection error or a 5xx.
    Fault,
}

/// How calls ended, for each user, in bounded memory.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Tally(BTreeMap<u64, Counts>);

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(from = "[u64; 3]", into = "[u64; 3]")]
pub(crate) struct Counts {
    pub(crate) ok: u64,
    pub(crate) errors: u64,
    pub(crate) faults: u64,
}

impl Tally {
    /// `user` is a hash.
    pub fn add(&mut self, user: u64, ending: Ending) {
        self.absorb(user, [Ending::Ok, Ending::Error, Ending::Fault].map(|kind| u64::from(kind == ending)).into());
    }

    /// How many calls failed, and how many there were.
    pub fn failures_of_all(&self) -> (u64, u64) {
        let total = self.total();
        (total.failures(), total.failures() + total.ok)
    }

    pub(crate) fn merge(&mut self, other: &Self) {
        other.0.iter().for_each(|(&user, &counts)| self.absorb(user, counts));
    }

    pub(crate) fn with_errors_as_answers(&self) -> Self {
        Self(self.0.iter().map(|(&user, it)| (user, [it.ok + it.errors, 0, it.faults].into())).collect())
    }

    /// Without bound, for judging a whole window.
    pub(crate) fn extend(&mut self, other: &Self) {
        other.0.iter().for_each(|(&user, counts)| self.0.entry(user).or_default().add(counts));
    }

    pub(crate) fn total(&self) -> Counts {
        self.0.values().sum()
    }

    pub(crate) fn failing_users(&self) -> usize {
        self.0.values().filter(|counts| counts.failures() > 0).count()
    }

    /// The user who is worst by `measure`, and the counts of all the others.
    pub(crate) fn without_worst(&self, measure: fn(&Counts) -> u64) -> (u64, Counts) {
        let worst = self.0.iter().filter(|&(&user, _)| user != OTHERS).max_by_key(|(_, counts)| measure(counts));
        let rest = self.0.iter().filter(|&(user, _)| worst.is_none_or(|(worst, _)| worst != user));
        (worst.map_or(OTHERS, |(&user, _)| user), rest.map(|(_, counts)| counts).sum())
    }

    fn absorb(&mut self, user: u64, counts: Counts) {
        let room = if counts.failures() > 0 { MAX_FAILING_USERS } else { MAX_USERS };
        let user = if self.0.len() < room || self.0.contains_key(&user) { user } else { OTHERS };
        self.0.entry(user).or_default().add(&counts);
    }
}

impl Counts {
    pub(crate) fn calls(&self) -> u64 {
        self.ok + self.failures()
    }

    pub(crate) fn failures(&self) -> u64 {
        self.errors + self.faults
    }

    pub(crate) fn faults_reach(&self, rate: f64) -> bool {
        self.faults as f64 / self.calls() as f64 >= rate
    }

    pub(crate) fn failures_reach(&self, rate: f64) -> bool {
        self.failures() as f64 / self.calls() as f64 >= rate
    }

    pub(crate) fn add(&mut self, other: &Self) {
        (self.ok, self.errors, self.faults) =
            (self.ok + other.ok, self.errors + other.errors, self.faults + other.faults);
    }
}

impl<'a> std::iter::Sum<&'a Self> for Counts {
    fn sum<I: Iterator<Item = &'a Self>>(all: I) -> Self {
        let mut sum = Self::default();
        all.for_each(|counts| sum.add(counts));
        sum
    }
}

impl From<[u64; 3]> for Counts {
    fn from([ok, errors, faults]: [u64; 3]) -> Self {
        Self { ok, errors, faults }
    }
}

impl From<Counts> for [u64; 3] {
    fn from(counts: Counts) -> Self {
        [counts.ok, counts.errors, counts.faults]
    }
}
