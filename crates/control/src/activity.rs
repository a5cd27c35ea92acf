//! Counts for charts. They are added up as records are stored, so a chart costs the same over any number of calls.

use std::collections::BTreeMap;

use api::{Activity, Audited, GetActivityResponse};
use foldhash::HashMap;
use tonic::Status;

use crate::{Control, now_us, store::column, store_failed};

const MINUTE_US: i64 = 60_000_000;
/// Each with the length of its steps, and their number.
const RANGES: [(&str, i64, i64); 3] =
    [("hour", MINUTE_US, 60), ("day", 30 * MINUTE_US, 48), ("month", 720 * MINUTE_US, 60)];
const KEEP_ALERTS_US: i64 = 7 * 1440 * MINUTE_US;
/// What one record can add, so that no report of an agent's can overflow a sum.
const MAX_COUNT: u64 = 1 << 32;

/// Calls, refusals and tokens, for each tenant and minute.
#[derive(Default)]
pub(crate) struct Counts(HashMap<String, BTreeMap<i64, [i64; 3]>>);

impl Counts {
    pub(crate) fn add(&mut self, event: &Audited) {
        let (tenant, counts) = match (&event.decision, &event.outcome) {
            (Some(it), _) => {
                (&it.tenant, [1, u64::from(!it.was_let_through()), 0].map(|count| count * it.repeats.saturating_add(1)))
            }
            (_, Some(it)) if let Some(used) = it.usage => {
                (&it.tenant, [0, 0, used.input.saturating_add(used.cached_input).saturating_add(used.output)])
            }
            _ => return,
        };
        if !self.0.contains_key(tenant) {
            self.0.insert(tenant.clone(), BTreeMap::new());
        }
        let sums = self.0.get_mut(tenant).map(|minutes| minutes.entry(event.at_us() / MINUTE_US).or_default());
        sums.into_iter().flatten().zip(counts).for_each(|(sum, count)| *sum += count.min(MAX_COUNT).cast_signed());
    }

    pub(crate) fn into_steps(self) -> BTreeMap<(String, i64, i64), [i64; 3]> {
        let mut steps = BTreeMap::<_, [i64; 3]>::new();
        for (tenant, minutes) in &self.0 {
            let holders = std::iter::once("".into()).chain(Some(column(tenant)).filter(|tenant| !tenant.is_empty()));
            for (holder, (_, step_us, _)) in holders.flat_map(|holder| RANGES.map(|range| (holder.to_string(), range)))
            {
                for (minute, counts) in minutes {
                    let sums =
                        steps.entry((holder.clone(), step_us, minute * MINUTE_US / step_us * step_us)).or_default();
                    sums.iter_mut().zip(counts).for_each(|(sum, count)| *sum += count);
                }
            }
        }
        steps
    }
}

impl Control {
    pub(crate) async fn activity(&self, range: &str, tenants: Vec<&str>) -> Result<GetActivityResponse, Status> {
        let found = RANGES.into_iter().find(|(name, ..)| *name == range);
        let (_, step_us, count) =
            found.ok_or_else(|| Status::invalid_argument("`range` is `hour`, `day` or `month`"))?;
        let since_us = (now_us() / step_us + 1 - count) * step_us;
        let mut steps = Vec::from_iter(
            (0..count).map(|index| Activity { from_us: since_us + index * step_us, ..Activity::default() }),
        );
        for tenant in tenants {
            for (from_us, calls, refused, tokens) in
                self.store.activity(tenant, step_us, since_us).await.map_err(store_failed)?
            {
                if let Some(step) = steps.iter_mut().find(|step| step.from_us == from_us) {
                    step.calls += calls.cast_unsigned();
                    step.refused += refused.cast_unsigned();
                    step.tokens += tokens.cast_unsigned();
                }
            }
        }
        Ok(GetActivityResponse { step_seconds: step_us.cast_unsigned() / 1_000_000, steps })
    }

    pub(crate) async fn prune_activity(&self) -> sqlx::Result<()> {
        let steps = RANGES.into_iter().map(|(.., count)| count).max().unwrap_or_default();
        self.store.prune_activity(now_us(), steps, now_us() - KEEP_ALERTS_US).await
    }
}
