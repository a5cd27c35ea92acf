//! Token budgets. A model request reserves the most that it can use, and is settled to what it did use.
//!
//! The ledger only counts. A request first tries to reserve all that it wants, which is one step. If that is refused or
//! turns out unfair, it looks at what there is, and reserves what fits or waits in line for others to settle.

mod bid;
mod lines;
mod purse;
mod report;
mod reservation;

use std::time::Duration;

use bid::Bid;
use ledger::{Op, Reason, Refused, Verdict};
pub(crate) use lines::Budgets;
use policy::Model;
use purse::{Fit, Purse, Standing};
pub(crate) use reservation::Reservation;
use serde::{Deserialize, Serialize};
use tokio::{
    sync::OwnedMutexGuard,
    time::{Instant, sleep, timeout_at},
};

use crate::{
    Code, Engine, Journey, Refusal,
    admission::Admitted,
    case::Case,
    journey::Cleared,
    refusal::{Cause, spoken},
    steps,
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

/// What a request carries from one try to the next.
#[derive(Default)]
pub(crate) struct Funding {
    pub(crate) downgrade_to: Option<String>,
    waits_until: Option<Instant>,
    pub(crate) first_in_line: Option<OwnedMutexGuard<()>>,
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
        let Ok(Verdict::Applied(readings)) = self.ledger.peek(&steps::fresh(ops)).await else {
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
        let step = steps::fresh(purse.counts(bid.demand.least(), ceiling, u64::MAX).take(1));
        let retry_after_ms = match self.ledger.peek(&step).await {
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
