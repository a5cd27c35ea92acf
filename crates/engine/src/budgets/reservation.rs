use api::Usage;
use ledger::{Key, Ledger, Op, Verdict};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::purse::{Demand, HOLD, Purse};
use crate::steps;

/// What a model request has been charged in advance. If nobody settles it, that stands.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Reservation {
    pub(crate) demand: Demand,
    /// The provider must be told the cap, even if the request named none.
    pub(crate) is_capped: bool,
    pub(crate) amount: u64,
    /// Each with when it was charged, and when its hold was last renewed.
    charges: Vec<(Purse, u64, u64)>,
}

impl Reservation {
    pub(super) fn new(demand: Demand, is_capped: bool, amount: u64, purses: Vec<Purse>, times: Vec<u64>) -> Self {
        Self {
            demand,
            is_capped,
            amount,
            charges: purses.into_iter().zip(times).map(|(purse, at_ms)| (purse, at_ms, at_ms)).collect(),
        }
    }

    pub(crate) fn in_full(&self) -> Usage {
        Usage {
            input: self.demand.input,
            cached_input: 0,
            output: self.demand.cap.saturating_mul(self.demand.choices),
            estimated: true,
        }
    }

    pub(crate) fn cost(&self, usage: &Usage) -> u64 {
        self.demand.weights.cost(usage.input, usage.cached_input, usage.output)
    }

    /// Says that it is still in flight.
    pub(crate) async fn renew(&mut self, ledger: &Ledger) {
        let ops = self
            .charges
            .iter()
            .flat_map(|(purse, _, held_ms)| self.rehold(purse, *held_ms, self.amount).chain([(purse.key, Op::Now {})]));
        let step = steps::fresh(ops);
        if !step.ops.is_empty()
            && let Ok(Verdict::Applied(readings)) = ledger.apply(&step).await
        {
            let mut readings = readings.into_iter();
            self.charges
                .iter_mut()
                .for_each(|(purse, _, held_ms)| *held_ms = readings.nth(purse.holds().count()).unwrap_or(*held_ms));
        }
    }

    /// Charges `cost` in its place. Returns the alerts that this raises.
    pub(crate) async fn settle(&self, ledger: &Ledger, call: Uuid, cost: u64) -> Vec<String> {
        let (back, more) = (self.amount.saturating_sub(cost), cost.saturating_sub(self.amount));
        let ops = self.charges.iter().flat_map(|&(ref purse, at_ms, held_ms)| {
            let grants = (purse.grants(), Op::Amend { span: purse.span, at_ms: 0, back: 0, more: 0 });
            [(purse.key, Op::Amend { span: purse.span, at_ms, back, more })]
                .into_iter()
                .chain(self.rehold(purse, held_ms, 0))
                .chain(purse.warn_at.map(|_| grants))
        });
        let step = steps::step(call, "settle tokens", ops);
        if step.ops.is_empty() {
            return Vec::new();
        }
        let Ok(Verdict::Applied(readings)) = ledger.apply(&step).await else {
            return (ledger.note_later(step), Vec::new()).1;
        };
        let readings = &mut readings.into_iter();
        let alert = |(purse, ..): &(Purse, u64, u64)| {
            let standing =
                purse.standing(&mut readings.take(1 + purse.holds().count() + usize::from(purse.warn_at.is_some())));
            let (share, spent) = (purse.warn_at?, standing.spent());
            let reaches = |spent: u64| spent as f64 >= share * purse.ceiling(standing, false) as f64;
            (reaches(spent) && !reaches(spent.saturating_sub(cost)))
                .then(|| format!("the budget `{}` is {:.0}% used", purse.name, share * 100.0))
        };
        self.charges.iter().filter_map(alert).collect()
    }

    fn rehold(&self, purse: &Purse, at_ms: u64, more: u64) -> impl Iterator<Item = (Key, Op)> + use<> {
        let back = self.amount;
        purse.holds().map(move |key| (key, Op::Amend { span: HOLD, at_ms, back, more }))
    }
}
