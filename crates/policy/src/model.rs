use serde::{Deserialize, Serialize};

use crate::{
    CapField, Provider, Scope, Window,
    limit::{MAX_CALLS, Setting},
    rule::Selector,
    vars::{Fault, Vars},
};

/// Weights are kept in millionths, so that thirty tenths make exactly three.
pub(crate) const WEIGHT_SCALE: u128 = 1_000_000;

/// What an entry under `models` has beyond a tool's settings.
pub struct Model {
    /// `None` without an upstream.
    pub provider: Option<Provider>,
    /// The last of its chain, as `model:NAME`.
    pub downgrade_to: Option<String>,
    /// Another is downgraded to it, so it may be used until `hard_stop`.
    pub is_last_resort: bool,
    pub weights: Weights,
    pub max_output_tokens: Option<u64>,
    pub cap_field: CapField,
    pub system: Option<String>,
    pub max_history_messages: u64,
    pub max_history_tokens: u64,
    pub(crate) budgets: Vec<usize>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Weights {
    pub(crate) input: u64,
    pub(crate) cached_input: u64,
    pub(crate) output: u64,
}

impl Weights {
    /// Rounded up. `input` is without `cached`.
    pub fn cost(self, input: u64, cached: u64, output: u64) -> u64 {
        let parts = [(input, self.input), (cached, self.cached_input), (output, self.output)];
        let scaled: u128 = parts.into_iter().map(|(tokens, weight)| u128::from(tokens) * u128::from(weight)).sum();
        scaled.div_ceil(WEIGHT_SCALE).min(MAX_CALLS as u128) as u64
    }

    /// The most output that can follow `input` for `room`. `None` if the input alone costs more.
    pub fn output_within(self, input: u64, room: u64) -> Option<u64> {
        let left = (u128::from(room) * WEIGHT_SCALE).checked_sub(u128::from(input) * u128::from(self.input))?;
        Some(left.checked_div(self.output.into()).and_then(|output| output.try_into().ok()).unwrap_or(u64::MAX))
    }
}

pub struct Budget {
    pub name: String,
    pub shared: Option<String>,
    /// As a limit's.
    pub per: Vec<Scope>,
    /// `None` for a total.
    pub window: Option<Window>,
    pub downgrades: bool,
    pub warn_at: Option<f64>,
    pub(crate) selector: Selector,
    pub(crate) tokens: Setting<f64>,
    pub(crate) hard_stop: Option<Setting<f64>>,
    pub(crate) per_step: Option<Setting<f64>>,
}

/// A budget's amounts for one caller.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Allowance {
    pub tokens: u64,
    pub hard_stop: u64,
    pub per_step: Option<u64>,
}

impl Budget {
    /// `None` if the budget does not count this request.
    pub fn allowance(&self, vars: &Vars) -> Result<Option<Allowance>, Fault> {
        let is_counted = self.selector.matches(vars, &Default::default())?;
        is_counted.then(|| self.amounts(|setting| setting.get(vars))).transpose()
    }

    /// `None` if it depends on the caller.
    pub fn fixed_allowance(&self) -> Option<Allowance> {
        self.amounts(|setting| if let Setting::Fixed(value) = setting { Ok(*value) } else { Err(()) }).ok()
    }

    fn amounts<E>(&self, get: impl Fn(&Setting<f64>) -> Result<f64, E>) -> Result<Allowance, E> {
        let get = |setting| get(setting).map(|amount| amount.min(MAX_CALLS) as u64);
        let (tokens, hard_stop) = (get(&self.tokens)?, self.hard_stop.as_ref().map(get).transpose()?);
        Ok(Allowance {
            tokens,
            hard_stop: hard_stop.unwrap_or_default().max(tokens),
            per_step: self.per_step.as_ref().map(get).transpose()?,
        })
    }
}
