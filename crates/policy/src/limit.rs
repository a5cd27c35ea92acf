use std::{cell::OnceCell, time::Duration};

use crate::{
    OnExceed, Period, Scope,
    condition::Expression,
    rule::Selector,
    vars::{Fault, Vars},
};

/// Sums are counted in millionths, so that 0.1 and 0.2 make exactly 0.3.
pub const SUM_SCALE: f64 = 1e6;
/// The ledger is exact up to 2^53, which in millionths is a little more than this.
pub(crate) const MAX_SUM: f64 = 9e9;
pub(crate) const MAX_CALLS: f64 = 9e15;

pub(crate) const MAX_PRIORITY: f64 = 1000.0;

pub struct Limit {
    pub name: String,
    /// Counted across policies under this name.
    pub shared: Option<String>,
    /// Sorted, and with the scopes that others lie within: `user` brings `tenant`.
    pub per: Vec<Scope>,
    pub on_exceed: OnExceed,
    pub warn_at: Option<f64>,
    pub(crate) selector: Selector,
    pub(crate) kind: Kind,
}

pub(crate) enum Kind {
    Rate { rate: Setting<Rate>, burst: Option<Setting<f64>> },
    Calls { window: Window, max: Setting<f64> },
    Sum { window: Window, of: Expression, max: Setting<f64> },
    Concurrent { max: Setting<f64>, queue: Queue, priority: Option<Setting<f64>> },
}

pub(crate) enum Setting<T> {
    Fixed(T),
    Computed(Expression),
}

#[derive(Clone, Copy)]
pub(crate) struct Rate {
    calls: f64,
    per: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Window {
    Sliding(Duration),
    Calendar(Period),
}

/// What one call costs under one limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Charge {
    Rate {
        per_ms: f64,
        burst: u64,
    },
    Calls {
        window: Window,
        max: u64,
    },
    /// In millionths.
    Sum {
        window: Window,
        max: u64,
        amount: u64,
    },
    Slot {
        max: u64,
        queue: Queue,
        priority: u64,
    },
}

/// The default is no queue.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Queue {
    pub size: u32,
    pub wait: Duration,
}

impl Limit {
    pub(crate) fn summand(&self) -> Option<&Expression> {
        if let Kind::Sum { of, .. } = &self.kind { Some(of) } else { None }
    }

    /// `None` if the limit does not count this call.
    pub fn charge(&self, vars: &Vars) -> Result<Option<Charge>, Fault> {
        if !self.selector.matches(vars, &OnceCell::new())? {
            return Ok(None);
        }
        Ok(Some(match &self.kind {
            Kind::Rate { rate, burst } => {
                let rate = match rate {
                    Setting::Fixed(rate) => *rate,
                    Setting::Computed(rate) => {
                        Rate::parse(&rate.text(vars)?).map_err(|_| rate.fault("does not give a rate"))?
                    }
                };
                let burst = burst.as_ref().map_or(Ok(rate.calls.max(1.0)), |burst| burst.get(vars))?;
                Charge::Rate { per_ms: rate.calls / (rate.per.as_secs_f64() * 1e3), burst: burst.min(MAX_CALLS) as u64 }
            }
            Kind::Calls { window, max } => Charge::Calls { window: *window, max: max.get(vars)?.min(MAX_CALLS) as u64 },
            Kind::Concurrent { max, queue, priority } => Charge::Slot {
                max: max.get(vars)?.min(MAX_CALLS) as u64,
                queue: *queue,
                priority: priority.as_ref().map_or(Ok(0.0), |priority| priority.get(vars))?.min(MAX_PRIORITY) as u64,
            },
            Kind::Sum { window, of, max } => Charge::Sum {
                window: *window,
                max: millionths(max.get(vars)?.min(MAX_SUM), f64::floor),
                amount: millionths(of.amount(vars)?.min(MAX_SUM + 1.0), f64::ceil),
            },
        }))
    }
}

/// A value with at most six decimals is taken exactly; any other is rounded by `round`.
fn millionths(value: f64, round: fn(f64) -> f64) -> u64 {
    let scaled = value * SUM_SCALE;
    let is_exact = (scaled - scaled.round()).abs() <= scaled * 4.0 * f64::EPSILON;
    (if is_exact { scaled.round() } else { round(scaled) }) as u64
}

impl Setting<f64> {
    pub(crate) fn get(&self, vars: &Vars) -> Result<f64, Fault> {
        match self {
            Self::Fixed(value) => Ok(*value),
            Self::Computed(expression) => expression.amount(vars),
        }
    }
}

impl Rate {
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        let malformed = || format!("`{text}` is not a rate; write one such as `50/s`, `600/m` or `10/5m`");
        let (calls, per) = text.split_once('/').ok_or_else(malformed)?;
        let calls = calls.trim().parse().ok().filter(|calls| (1e-3..=1e9).contains(calls)).ok_or_else(malformed)?;
        let per = per.trim();
        let count = if per.starts_with(|char: char| char.is_ascii_digit()) { "" } else { "1" };
        Ok(Self { calls, per: crate::compile::duration(&format!("{count}{per}")).map_err(|_| malformed())? })
    }
}
