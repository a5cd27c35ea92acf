use std::time::Duration;

use foldhash::HashSet;

use super::selectors::{Selected, Selecting};
use crate::{
    Diagnostics, Limit, OnExceed, Queue, Scope, Window,
    condition::Type,
    document::{self, Amount, Named},
    limit::{Kind, MAX_CALLS, MAX_PRIORITY, MAX_SUM, Rate, Setting},
    located::{At, Maybe, Place},
};

pub(super) fn compile(
    written: &Named<document::Limit>,
    selecting: &Selecting,
    faults: &mut Diagnostics,
) -> Vec<(Limit, Selected)> {
    let (mut limits, mut shared_names) = (Vec::new(), HashSet::default());
    for (name, limit) in written {
        check_shared(&limit.shared, &limit.warn_at, &mut shared_names, faults);
        let (selector, selected) = selecting.compile(&limit.selectors(), name.place, faults);
        let Some(kind) = (Compiler { limit, place: name.place, selecting, selected: &selected, faults }).kind() else {
            continue;
        };
        let (shared, warn_at) = (limit.shared.value(), limit.warn_at.value());
        let limit = Limit {
            name: name.value.clone(),
            shared,
            per: scopes(&limit.per),
            on_exceed: limit.on_exceed,
            warn_at,
            selector,
            kind,
        };
        limits.push((limit, selected));
    }
    // Of several refusals the first is reported: one with consequences goes first, and a spent quota says more than a moment's rate.
    limits.sort_by_key(|(limit, _)| (limit.on_exceed == OnExceed::Refuse, matches!(limit.kind, Kind::Rate { .. })));
    limits
}

pub(super) fn check_shared(
    shared: &Maybe<String>,
    warn_at: &Maybe<f64>,
    taken: &mut HashSet<String>,
    faults: &mut Diagnostics,
) {
    if let Some(shared) = shared.get().filter(|shared| !taken.insert(shared.value.clone())) {
        faults.add(shared.place, format!("another of this policy is already shared as `{}`", shared.value));
    }
    if let Some(share) = warn_at.get().filter(|share| !(share.value > 0.0 && share.value <= 1.0)) {
        faults.add(share.place, "`warn_at` is a share above 0 and at most 1, such as `0.8`");
    }
}

pub(super) fn scopes(written: &[Scope]) -> Vec<Scope> {
    let within = |scope: &Scope| match scope {
        Scope::Conversation => [Scope::Tenant, Scope::User].as_slice(),
        Scope::User => &[Scope::Tenant],
        _ => &[],
    };
    let mut per: Vec<_> = written.iter().chain(written.iter().flat_map(within)).copied().collect();
    per.sort_unstable();
    per.dedup();
    per
}

pub(super) struct Compiler<'a, T> {
    pub(super) limit: &'a T,
    pub(super) place: Place,
    pub(super) selecting: &'a Selecting<'a>,
    pub(super) selected: &'a [usize],
    pub(super) faults: &'a mut Diagnostics,
}

impl Compiler<'_, document::Limit> {
    fn kind(&mut self) -> Option<Kind> {
        let limit = self.limit;
        if let Some(place) = limit.queue.place().filter(|_| limit.concurrent.get().is_none()) {
            self.faults.add(place, "a `queue` is for a limit with `concurrent`");
        }
        match (limit.rate.get(), limit.calls.get(), limit.sum.get(), limit.concurrent.get()) {
            (None, None, None, Some(max)) => self.concurrent(max),
            (Some(rate), None, None, None) => {
                let places = [limit.max.place(), limit.window.place(), limit.period.place(), limit.warn_at.place()];
                self.forbid(&places, "rate");
                let burst = limit.burst.get().and_then(|burst| self.count(burst));
                Some(Kind::Rate { rate: self.rate(rate)?, burst })
            }
            (None, Some(calls), None, None) => {
                self.forbid(&[limit.max.place(), limit.burst.place()], "calls");
                let (window, max) = self.window(&limit.window, &limit.period).zip(self.count(calls))?;
                Some(Kind::Calls { window, max })
            }
            (None, None, Some(sum), None) => {
                self.forbid(&[limit.burst.place()], "sum");
                let of = self.selecting.expression(sum, sum.place, Type::Number, self.selected, self.faults);
                let max =
                    self.faults.ok(self.place, limit.max.get().ok_or_else(|| "a limit with `sum` needs `max`".into()));
                let max = max.and_then(|max| {
                    self.amount(max, |max| (0.0..=MAX_SUM).contains(&max), "a number from 0 to 9 billion")
                });
                Some(Kind::Sum { window: self.window(&limit.window, &limit.period)?, of: of?, max: max? })
            }
            _ => self
                .faults
                .ok(self.place, Err("a limit has exactly one of `rate`, `calls`, `sum` and `concurrent`".into())),
        }
    }

    fn concurrent(&mut self, max: &At<Amount>) -> Option<Kind> {
        let document::Limit { max: sum_max, burst, window, period, warn_at, on_exceed, queue, .. } = self.limit;
        self.forbid(&[sum_max.place(), burst.place(), window.place(), period.place(), warn_at.place()], "concurrent");
        if *on_exceed != OnExceed::Refuse {
            self.faults
                .add(self.place, "past `concurrent`, a call waits in the `queue` or is refused; remove `on_exceed`");
        }
        let priority = queue.get().and_then(|queue| queue.priority.get()).and_then(|priority| {
            self.amount(priority, |priority| (0.0..=MAX_PRIORITY).contains(&priority), "a number from 0 to 1000")
        });
        let queue = queue.get().map(|queue| Queue {
            size: queue.size.value().unwrap_or(1000),
            wait: super::duration_or(&queue.wait, Duration::from_secs(5), self.faults),
        });
        Some(Kind::Concurrent { max: self.count(max)?, queue: queue.unwrap_or_default(), priority })
    }

    fn forbid(&mut self, places: &[Option<Place>], kind: &str) {
        places
            .iter()
            .flatten()
            .for_each(|&place| self.faults.add(place, format!("this has no meaning in a limit with `{kind}`")));
    }
}

impl<T> Compiler<'_, T> {
    pub(super) fn window(&mut self, window: &Maybe<String>, period: &Maybe<crate::Period>) -> Option<Window> {
        match (window.get(), period.value()) {
            (Some(length), None) => self.faults.ok(length.place, super::duration(length)).map(Window::Sliding),
            (None, Some(period)) => Some(Window::Calendar(period)),
            (Some(_), Some(_)) => self.faults.ok(self.place, Err("give `window` or `period`, and not both".into())),
            _ => self.faults.ok(self.place, Err("this needs either a sliding `window` or a calendar `period`".into())),
        }
    }

    fn rate(&mut self, text: &At<String>) -> Option<Setting<Rate>> {
        if text.contains(['"', '\'']) || text.contains("caller.") {
            self.selecting.expression(text, text.place, Type::Text, self.selected, self.faults).map(Setting::Computed)
        } else {
            self.faults.ok(text.place, Rate::parse(text)).map(Setting::Fixed)
        }
    }

    pub(super) fn count(&mut self, amount: &At<Amount>) -> Option<Setting<f64>> {
        self.amount(
            amount,
            |count| (0.0..=MAX_CALLS).contains(&count) && count.fract() == 0.0,
            "a whole number, 0 or more",
        )
    }

    pub(super) fn amount(
        &mut self,
        amount: &At<Amount>,
        is_valid: fn(f64) -> bool,
        wanted: &str,
    ) -> Option<Setting<f64>> {
        match &amount.value {
            Amount::Number(number) if is_valid(*number) => Some(Setting::Fixed(*number)),
            Amount::Number(_) => self.faults.ok(amount.place, Err(format!("this must be {wanted}"))),
            Amount::Expression(source) => self
                .selecting
                .expression(source, amount.place, Type::Number, self.selected, self.faults)
                .map(Setting::Computed),
        }
    }
}
