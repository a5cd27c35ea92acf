//! One budget of one holder, and how large a request can be under several. No I/O.

use ledger::{Digest, Key, MAX_AMOUNT, Op, Span};
use policy::{Allowance, Budget, Scope, Weights};
use serde::{Deserialize, Serialize};

use crate::{
    conversation,
    counters::{self, Whose},
};

/// How long a reservation counts as in flight after its node's last word. From then on it counts as spent.
pub(crate) const HOLD: Span = Span::Sliding(10_000);
const FOREVER_MS: u64 = 3660 * ledger::DAY_MS;
/// A request is refused sooner than given less output than this, which is also the least that OpenAI takes.
const LEAST_OUTPUT: u64 = 16;
/// It waits for others to settle sooner than be cut below this for their sake.
const USEFUL_OUTPUT: u64 = 4096;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Purse {
    pub(crate) name: String,
    /// Counts what is spent or reserved.
    pub(super) key: Key,
    pub(super) span: Span,
    pub(super) allowance: Allowance,
    pub(super) downgrades: bool,
    pub(super) warn_at: Option<f64>,
    /// Counts the reservations of this tenant, where others have the same budget.
    pub(super) own: Option<Key>,
}

/// What the ledger holds for a purse.
#[derive(Clone, Copy, Default)]
pub(super) struct Standing {
    pub(super) used: u64,
    /// The part of that which is in flight, and the tenant's part of that.
    pub(super) held: u64,
    pub(super) own: u64,
    pub(super) granted: u64,
}

/// What a request asks for.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Demand {
    pub(crate) input: u64,
    /// For each of its `choices`.
    pub(crate) cap: u64,
    pub(crate) choices: u64,
    pub(crate) weights: Weights,
}

#[derive(PartialEq)]
pub(super) enum Fit {
    Cap(u64),
    Downgrade,
    /// For the requests in flight under this one of the purses.
    Wait(usize),
    Spent(usize),
}

impl Demand {
    pub(super) fn cost(&self, cap: u64) -> u64 {
        self.weights.cost(self.input, 0, cap.saturating_mul(self.choices))
    }

    pub(super) fn least(&self) -> u64 {
        self.cost(self.cap.min(LEAST_OUTPUT))
    }

    fn cap_within(&self, room: u64) -> u64 {
        self.weights.output_within(self.input, room).map_or(0, |output| output / self.choices).min(self.cap)
    }
}

impl Standing {
    pub(super) fn spent(self) -> u64 {
        self.used.saturating_sub(self.held)
    }
}

impl Purse {
    pub(super) fn new(policy: &str, budget: &Budget, whose: &Whose, allowance: Allowance) -> Self {
        let key = whose.key("budget", counters::owner(policy, &budget.name, budget.shared.as_deref()), &budget.per);
        let idle_ms = match whose.conversation {
            _ if !budget.per.contains(&Scope::Conversation) => FOREVER_MS,
            [_, ""] => conversation::IDLE_MS,
            _ => ledger::DAY_MS,
        };
        Self {
            name: budget.name.clone(),
            key,
            span: budget.window.map_or(Span::Total([idle_ms]), counters::span),
            allowance,
            downgrades: budget.downgrades,
            warn_at: budget.warn_at,
            own: (!budget.per.contains(&Scope::Tenant)).then(|| beside(key, &["own", whose.tenant])),
        }
    }

    /// The budget that a delegated token carries.
    pub(super) fn of_share(whose: &Whose, (id, tokens): &(String, u64)) -> Self {
        let (key, allowance) = (
            whose.key("share", ["", id], &[Scope::Tenant, Scope::User]),
            Allowance { tokens: *tokens, hard_stop: *tokens, per_step: None },
        );
        Self {
            name: "delegation".into(),
            key,
            span: Span::Total([ledger::DAY_MS]),
            allowance,
            downgrades: false,
            warn_at: None,
            own: None,
        }
    }

    /// The counters of what is in flight: that of all, then any of the tenant.
    pub(super) fn holds(&self) -> impl Iterator<Item = Key> + use<> {
        std::iter::once(beside(self.key, &["held"])).chain(self.own)
    }

    pub(super) fn grants(&self) -> Key {
        beside(self.key, &["granted"])
    }

    /// The operations whose readings [`Self::standing`] takes, but for the last.
    pub(super) fn counts(&self, amount: u64, max: u64, own_max: u64) -> impl Iterator<Item = (Key, Op)> + use<> {
        let count = move |span, max: u64| Op::Count { span, max: max.min(MAX_AMOUNT), amount, soft: max == u64::MAX };
        std::iter::once((self.key, count(self.span, max)))
            .chain(self.holds().zip([u64::MAX, own_max]).map(move |(key, max)| (key, count(HOLD, max))))
    }

    pub(super) fn standing(&self, readings: &mut impl Iterator<Item = u64>) -> Standing {
        let mut next = || readings.next().unwrap_or_default();
        Standing { used: next(), held: next(), own: self.own.map_or(0, |_| next()), granted: next() }
    }

    pub(super) fn ceiling(&self, standing: Standing, is_last_resort: bool) -> u64 {
        standing.granted + if is_last_resort { self.allowance.hard_stop } else { self.allowance.tokens }
    }

    /// The most that one request may reserve now. A tenant holds at most three times what it leaves to others, but
    /// can always have one request of a `useful` size in flight.
    pub(super) fn room(&self, standing: Standing, ceiling: u64, useful: u64) -> u64 {
        let free = ceiling.saturating_sub(standing.used);
        match self.own {
            None => free,
            Some(_) => {
                ((3 * free).saturating_sub(standing.own) / 4).max(if standing.own == 0 { free.min(useful) } else { 0 })
            }
        }
    }
}

pub(super) fn fit(demand: &Demand, purses: &[(&Purse, Standing)], can_downgrade: bool, is_last_resort: bool) -> Fit {
    let nears_end = |(purse, standing): &(&Purse, Standing)| {
        purse.downgrades && standing.spent() + demand.least() > purse.ceiling(*standing, false) / 5 * 4
    };
    if can_downgrade && purses.iter().any(nears_end) {
        return Fit::Downgrade;
    }
    let left = || {
        purses.iter().map(|(purse, standing)| purse.ceiling(*standing, is_last_resort).saturating_sub(standing.spent()))
    };
    if let Some(spent) = left().position(|left| left < demand.least()) {
        return Fit::Spent(spent);
    }
    let wanted = demand.cap_within(left().min().unwrap_or(u64::MAX));
    let useful = demand.cost(wanted.min(USEFUL_OUTPUT));
    let rooms = || {
        purses.iter().map(|(purse, standing)| purse.room(*standing, purse.ceiling(*standing, is_last_resort), useful))
    };
    rooms()
        .position(|room| room < useful)
        .map_or_else(|| Fit::Cap(wanted.min(demand.cap_within(rooms().min().unwrap_or(u64::MAX)))), Fit::Wait)
}

fn beside(key: Key, parts: &[&str]) -> Key {
    Key { name: Digest::of(&[&[key.name.as_str()], parts].concat()), ..key }
}
