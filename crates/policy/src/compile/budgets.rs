use foldhash::HashSet;

use super::{
    limits::{Compiler, check_shared, scopes},
    selectors::{Selected, Selecting},
};
use crate::{
    Budget, Diagnostics,
    document::{self, Named, OnSpent},
    limit::Setting,
};

pub(super) fn compile(
    written: &Named<document::Budget>,
    selecting: &Selecting,
    faults: &mut Diagnostics,
) -> Vec<(Budget, Selected)> {
    let mut shared_names = HashSet::default();
    let compile_one = |(name, budget): (&crate::located::At<String>, &document::Budget)| {
        let document::Budget { tokens, window, period, per_step, hard_stop, shared, warn_at, .. } = budget;
        check_shared(shared, warn_at, &mut shared_names, faults);
        let (selector, selected) = selecting.for_budget(&budget.selectors(), name.place, faults);
        let downgrades = budget.on_exceed == OnSpent::DowngradeModel;
        if downgrades && !selected.is_empty() && !selected.iter().any(|&index| selecting.can_downgrade(index)) {
            faults.add(name.place, "`downgrade_model` needs a model that has `downgrade_to`");
        }
        let tokens = faults.ok(name.place, tokens.get().ok_or_else(|| "a budget needs `tokens`".into()));

        let mut numbers = Compiler { limit: budget, place: name.place, selecting, selected: &selected, faults };
        let window =
            if window.get().is_none() && period.get().is_none() { None } else { numbers.window(window, period) };
        let per_step = per_step.get().and_then(|step| {
            numbers.amount(step, |step| step >= 1.0 && step.fract() == 0.0, "a whole number, 1 or more")
        });
        let (stop, tokens) = (hard_stop.get().and_then(|stop| numbers.count(stop)), numbers.count(tokens?)?);
        match (hard_stop.place(), &stop, &tokens) {
            (Some(place), ..) if !downgrades => faults.add(place, "`hard_stop` is for `on_exceed: downgrade_model`"),
            (Some(place), Some(Setting::Fixed(stop)), Setting::Fixed(tokens)) if stop < tokens => {
                faults.add(place, "`hard_stop` is at least `tokens`")
            }
            _ => {}
        }
        let (name, shared, per, warn_at) = (name.value.clone(), shared.value(), scopes(&budget.per), warn_at.value());
        Some((
            Budget { name, shared, per, window, downgrades, warn_at, selector, tokens, hard_stop: stop, per_step },
            selected,
        ))
    };
    written.iter().filter_map(compile_one).collect()
}
