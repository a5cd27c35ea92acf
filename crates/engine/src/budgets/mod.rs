//! Token budgets. A model request reserves the most that it can use, and is settled to what it did use.
//!
//! The ledger only counts. A request first tries to reserve all that it wants, which is one step. If that is refused or
//! turns out unfair, it looks at what there is, and reserves what fits or waits in line for others to settle.

mod purse;
mod report;
mod reservation;

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use ledger::{Digest, Key, Op, Reason, Refused, Step, Verdict};
use parking_lot::Mutex;
use policy::{Model, Vars};
use purse::{Demand, Fit, Purse, Standing};
pub(crate) use reservation::Reservation;
use serde::{Deserialize, Serialize};
use tokio::{
    sync::OwnedMutexGuard,
    time::{Instant, sleep, timeout_at},
};
use uuid::Uuid;

use crate::{
    Code, Engine, Journey, Refusal,
    admission::Admitted,
    case::Case,
    conversation::step_id,
    counters::Whose,
    journey::Cleared,
    refusal::{Cause, spoken},
};

/// For a request that names no cap, where its model has none either.
const USUAL_CAP: u64 = 16_384;
/// How long a request waits for others to settle.
const PATIENCE: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(20);

/// The arguments of a call to a model's entry, which are all that rules and records see of the request.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Wants {
    pub input_tokens: u64,
    pub max_output_tokens: u64,
    pub choices: u64,
    /// The model that was asked for, if this is its downgrade.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub instead_of: Option<String>,
    /// The first of the definitions that were taken out of the request.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub removed_tools: Vec<String>,
}

impl Wants {
    pub fn new(model: Option<&Model>, input_tokens: u64, cap: Option<u64>, choices: u64) -> Self {
        let max_output_tokens = cap.or(model.and_then(|model| model.max_output_tokens)).unwrap_or(USUAL_CAP);
        Self { input_tokens, max_output_tokens, choices, ..Self::default() }
    }
}

type Line = Arc<tokio::sync::Mutex<()>>;

/// What a node remembers of budgets.
pub(crate) struct Budgets {
    /// For each budget and tenant, the requests that wait. Only the first asks the ledger.
    lines: Mutex<HashMap<(Key, String), Line>>,
    /// The holders that it has put on a roster of late.
    enrolled: quick_cache::sync::Cache<Digest, ()>,
}

impl Default for Budgets {
    fn default() -> Self {
        Self { lines: Mutex::default(), enrolled: quick_cache::sync::Cache::new(16_384) }
    }
}

/// What a request carries from one try to the next.
#[derive(Default)]
pub(crate) struct Funding {
    pub(crate) downgrade_to: Option<String>,
    waits_until: Option<Instant>,
    pub(crate) first_in_line: Option<OwnedMutexGuard<()>>,
}

/// One request, with the budgets that count it.
struct Bid<'a> {
    demand: Demand,
    purses: Vec<Purse>,
    model: &'a Model,
    can_downgrade: bool,
}

impl<'a> Bid<'a> {
    fn of(engine: &Engine, case: &Case<'a>) -> Result<Option<Self>, Refusal> {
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

    fn fit(&self, standings: &[Standing]) -> Fit {
        purse::fit(
            &self.demand,
            &Vec::from_iter(self.purses.iter().zip(standings.iter().copied())),
            self.can_downgrade,
            self.model.is_last_resort,
        )
    }

    /// Reserves `amount`, within what `standings` allow if the ledger has been asked.
    fn step(&self, amount: u64, standings: Option<&[Standing]>) -> Arc<Step> {
        let ops = self.purses.iter().enumerate().flat_map(|(index, purse)| {
            let standing = standings.and_then(|standings| standings.get(index)).copied();
            let ceiling = purse.ceiling(standing.unwrap_or_default(), self.model.is_last_resort);
            let own_max = standing.map_or(u64::MAX, |standing| standing.own + purse.room(standing, ceiling, amount));
            purse.counts(amount, if amount == 0 { u64::MAX } else { ceiling }, own_max).chain([(purse.key, Op::Now {})])
        });
        Arc::new(Step { id: step_id(Uuid::now_v7(), "reserve"), ops: ops.collect() })
    }

    /// What each purse held before a step of `amount`, and when that was applied.
    fn read(&self, readings: &[u64], amount: u64) -> (Vec<Standing>, Vec<u64>) {
        let readings = &mut readings.iter().copied();
        let before = |Standing { used, held, own, granted: at_ms }| {
            let [used, held, own] = [used, held, own].map(|count| count.saturating_sub(amount));
            (Standing { used, held, own, granted: 0 }, at_ms)
        };
        self.purses.iter().map(|purse| before(purse.standing(readings))).unzip()
    }
}

impl Engine {
    /// The part of stage 4 that only a model request has. It gives back the admission of one that does not go now.
    pub(crate) async fn fund<'e>(
        &'e self,
        case: &Case<'_>,
        mut admitted: Admitted<'e>,
        journey: &mut Journey<'_>,
    ) -> Result<Cleared<Admitted<'e>>, Refusal> {
        let Some(mut bid) = Bid::of(self, case)? else { return Ok(Cleared::Go(admitted)) };
        // A replay, and `mode: observe`, can change no request. They charge what it turns out to use.
        let only_watches = case.given.is_some() || case.is_observed();
        let (tenant, funding) = (&case.call.caller.tenant, &mut journey.funding);
        let in_line = |bid: &Bid| bid.purses.iter().position(|purse| self.budgets.has_line(purse.key, tenant));
        let mut standings = None;
        if only_watches || funding.first_in_line.is_some() || in_line(&bid).is_some() {
            standings = Some(self.standings(&bid.purses).await?);
        }
        let deadline = *funding.waits_until.get_or_insert_with(|| Instant::now() + PATIENCE);

        let blocked = loop {
            let cap = match standings.as_deref().map_or(Fit::Cap(bid.demand.cap), |standings| bid.fit(standings)) {
                Fit::Spent(index) => {
                    return Err(self.spent(&bid, index, standings.unwrap_or_default(), admitted).await);
                }
                Fit::Downgrade
                    if only_watches
                        && let Some(index) = bid.spent_for_good(standings.as_deref().unwrap_or_default()) =>
                {
                    return Err(self.spent(&bid, index, standings.unwrap_or_default(), admitted).await);
                }
                _ if only_watches => 0,
                Fit::Downgrade => break None,
                Fit::Wait(index) => break Some(index),
                Fit::Cap(_) if let Some(index) = in_line(&bid).filter(|_| funding.first_in_line.is_none()) => {
                    break Some(index);
                }
                Fit::Cap(cap) => cap,
            };
            let amount = if only_watches { 0 } else { bid.demand.cost(cap) };
            let step = bid.step(amount, standings.as_deref().filter(|_| !only_watches));
            let verdict = if step.ops.is_empty() {
                Ok(Verdict::Applied(Default::default()))
            } else {
                self.ledger.apply(&step).await
            };
            match verdict {
                Ok(Verdict::Applied(readings)) => {
                    let (before, times) = bid.read(&readings, amount);
                    if standings.is_some() || bid.fit(&before) == Fit::Cap(cap) {
                        let is_capped =
                            !only_watches && (!bid.purses.is_empty() || bid.model.max_output_tokens.is_some());
                        bid.demand.cap = if only_watches { bid.demand.cap } else { cap };
                        admitted.settlement.reservation =
                            Some(Box::new(Reservation::new(bid.demand, is_capped, amount, bid.purses, times)));
                        admitted.spent.add(step);
                        funding.first_in_line = None;
                        return Ok(Cleared::Go(admitted));
                    }
                    self.ledger.undo(&step).await.map_err(|_| Refusal::unavailable("ledger"))?;
                }
                // Another has been quicker.
                Ok(Verdict::Refused(_)) if Instant::now() < deadline => {}
                Ok(Verdict::Refused(_)) => break Some(0),
                _ => return Err(Refusal::unavailable("ledger")),
            }
            standings = Some(self.standings(&bid.purses).await?);
        };

        admitted.spent.give_back().await;
        journey.slots.clear();
        let Some(purse) = blocked.and_then(|index| bid.purses.get(index)) else {
            funding.downgrade_to.clone_from(&bid.model.downgrade_to);
            return Ok(Cleared::Again);
        };
        let wait = async {
            if funding.first_in_line.is_none() {
                funding.first_in_line = Some(self.budgets.line(purse.key, tenant).lock_owned().await);
            }
            while self.standings(&bid.purses).await.is_ok_and(|standings| matches!(bid.fit(&standings), Fit::Wait(_))) {
                sleep(POLL).await;
            }
        };
        if Instant::now() < deadline && timeout_at(deadline, wait).await.is_ok() {
            return Ok(Cleared::Again);
        }
        let message = format!(
            "What is left of the budget `{}` is reserved by requests in flight; try again in a moment.",
            purse.name
        );
        Err(Refusal::new(Code::RateLimited, &purse.name, message).because_of(Cause::Accident).retry_around(2000))
    }

    async fn standings(&self, purses: &[Purse]) -> Result<Vec<Standing>, Refusal> {
        let grants = |purse: &Purse| (purse.grants(), Op::Count { span: purse.span, max: 0, amount: 0, soft: true });
        let ops =
            Vec::from_iter(purses.iter().flat_map(|purse| purse.counts(0, u64::MAX, u64::MAX).chain([grants(purse)])));
        if ops.is_empty() {
            return Ok(Vec::new());
        }
        let Ok(Verdict::Applied(readings)) =
            self.ledger.peek(&Arc::new(Step { id: step_id(Uuid::now_v7(), "look"), ops })).await
        else {
            return Err(Refusal::unavailable("ledger"));
        };
        let readings = &mut readings.into_iter();
        Ok(purses.iter().map(|purse| purse.standing(readings)).collect())
    }

    async fn spent(&self, bid: &Bid<'_>, index: usize, standings: Vec<Standing>, admitted: Admitted<'_>) -> Refusal {
        admitted.spent.give_back().await;
        let Some((purse, standing)) = bid.purses.iter().zip(standings).nth(index) else {
            return Refusal::unavailable("ledger");
        };
        let (name, ceiling) = (&purse.name, purse.ceiling(standing, bid.model.is_last_resort));
        let step = Step {
            id: step_id(Uuid::now_v7(), "look"),
            ops: purse.counts(bid.demand.least(), ceiling, u64::MAX).take(1).collect(),
        };
        let retry_after_ms = match self.ledger.peek(&Arc::new(step)).await {
            Ok(Verdict::Refused(Refused { reason: Reason::Wait(ms), .. }))
                if !matches!(purse.span, ledger::Span::Total(_)) =>
            {
                Some(ms)
            }
            _ => None,
        };
        let (left, until) =
            (ceiling.saturating_sub(standing.spent()), retry_after_ms.map(|ms| format!(" for another {}", spoken(ms))));
        let message = format!(
            "The budget `{name}` has {left} tokens left, too few for this request{}; do not retry, and tell the user.",
            until.unwrap_or_default()
        );
        Refusal { retry_after_ms, ..Refusal::new(Code::BudgetExceeded, name, message) }
    }

    /// What is left to `case`'s caller of the tightest budget. `None` if none applies.
    pub(crate) async fn tokens_left(&self, case: &Case<'_>) -> Result<Option<u64>, Refusal> {
        let purses = Bid::of(self, case)?.map(|bid| bid.purses).unwrap_or_default();
        let standings = self.standings(&purses).await?;
        Ok(purses
            .iter()
            .zip(standings)
            .map(|(purse, standing)| purse.ceiling(standing, false).saturating_sub(standing.spent()))
            .min())
    }
}

impl Bid<'_> {
    /// The purse that would stop it even once it is downgraded.
    fn spent_for_good(&self, standings: &[Standing]) -> Option<usize> {
        self.purses
            .iter()
            .zip(standings)
            .position(|(purse, standing)| standing.spent() + self.demand.least() > purse.ceiling(*standing, true))
    }
}

impl Budgets {
    fn has_line(&self, key: Key, tenant: &str) -> bool {
        let lines = self.lines.lock();
        !lines.is_empty() && lines.get(&(key, tenant.into())).is_some_and(|line| Arc::strong_count(line) > 1)
    }

    fn line(&self, key: Key, tenant: &str) -> Line {
        let mut lines = self.lines.lock();
        if lines.len() == lines.capacity() {
            lines.retain(|_, line| Arc::strong_count(line) > 1);
        }
        Arc::clone(lines.entry((key, tenant.into())).or_default())
    }
}
