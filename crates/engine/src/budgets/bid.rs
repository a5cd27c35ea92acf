//! One request, with the budgets that count it.

use super::purse::{self, Demand, Fit, Purse, Standing};
use crate::{Engine, Refusal, case::Case, counters::Whose, steps};
use ledger::{Op, Step};
use policy::{Model, Vars};
use serde::Deserialize;
use std::sync::Arc;

use super::Wants;

pub(super) struct Bid<'a> {
    pub(super) demand: Demand,
    pub(super) purses: Vec<Purse>,
    pub(super) model: &'a Model,
    can_downgrade: bool,
}

impl<'a> Bid<'a> {
    pub(super) fn of(engine: &Engine, case: &Case<'a>) -> Result<Option<Self>, Refusal> {
        let Some((tool, model)) = case.tool.and_then(|tool| Some((tool, tool.model.as_deref()?))) else {
            return Ok(None);
        };
        let (policy, vars, whose) = (&case.revision.policy, case.vars(tool), Whose::of(case));
        let wants = Wants::deserialize(&case.arguments.value)
            .map_err(|error| Refusal::invalid("models", &error.to_string()))?;

        let mut purses =
            Vec::from_iter(case.call.caller.inherited.shares.iter().map(|share| Purse::of_share(&whose, share)));
        // The budget that has downgraded a request goes on counting it, whichever models it selects.
        let asked = wants.instead_of.as_deref().and_then(|name| Some(Vars { name, tool: policy.tool(name)?, ..vars }));
        for (vars, is_own) in [(vars, true)].into_iter().chain(asked.map(|vars| (vars, false))) {
            for budget in
                vars.tool.model.iter().flat_map(|model| policy.budgets_of(model)).filter(|it| is_own || it.downgrades)
            {
                let allowance = budget.allowance(&vars).map_err(|fault| Refusal::unevaluable(&budget.name, &fault))?;
                let whose = Whose { tool: vars.name, ..whose };
                let purse = allowance.map(|allowance| Purse::new(&policy.name, budget, &whose, allowance));
                if let Some(purse) = purse.filter(|purse| purses.iter().all(|other| other.key != purse.key)) {
                    engine.enrol(case, budget, &whose, &purse);
                    purses.push(purse);
                }
            }
        }

        let caps = purses.iter().filter_map(|purse| purse.allowance.per_step).chain(model.max_output_tokens);
        let choices = wants.choices.max(1);
        let demand = Demand {
            input: wants.input_tokens,
            cap: caps.fold(wants.max_output_tokens, u64::min),
            choices,
            weights: model.weights,
        };
        let may_use = |name: &String| {
            policy.tool(name).is_some_and(|tool| policy.authorize(&Vars { name, tool, ..vars }).is_ok())
        };
        Ok(Some(Self {
            demand,
            can_downgrade: purses.iter().any(|it| it.downgrades) && model.downgrade_to.as_ref().is_some_and(may_use),
            purses,
            model,
        }))
    }

    pub(super) fn fit(&self, standings: &[Standing]) -> Fit {
        purse::fit(
            &self.demand,
            &Vec::from_iter(self.purses.iter().zip(standings.iter().copied())),
            self.can_downgrade,
            self.model.is_last_resort,
        )
    }

    /// Reserves `amount`, within what `standings` allow if the ledger has been asked.
    pub(super) fn step(&self, amount: u64, standings: Option<&[Standing]>) -> Arc<Step> {
        let ops = self.purses.iter().enumerate().flat_map(|(index, purse)| {
            let standing = standings.and_then(|standings| standings.get(index)).copied();
            let ceiling = purse.ceiling(standing.unwrap_or_default(), self.model.is_last_resort);
            let own_max = standing.map_or(u64::MAX, |standing| standing.own + purse.room(standing, ceiling, amount));
            purse.counts(amount, if amount == 0 { u64::MAX } else { ceiling }, own_max).chain([(purse.key, Op::Now {})])
        });
        steps::fresh(ops)
    }

    /// What each purse held before a step of `amount`, and when that was applied.
    pub(super) fn read(&self, readings: &[u64], amount: u64) -> (Vec<Standing>, Vec<u64>) {
        let readings = &mut readings.iter().copied();
        let before = |Standing { used, held, own, granted: at_ms }| {
            let [used, held, own] = [used, held, own].map(|count| count.saturating_sub(amount));
            (Standing { used, held, own, granted: 0 }, at_ms)
        };
        self.purses.iter().map(|purse| before(purse.standing(readings))).unzip()
    }

    /// The purse that would stop it even once it is downgraded.
    pub(super) fn spent_for_good(&self, standings: &[Standing]) -> Option<usize> {
        self.purses
            .iter()
            .zip(standings)
            .position(|(purse, standing)| standing.spent() + self.demand.least() > purse.ceiling(*standing, true))
    }
}
