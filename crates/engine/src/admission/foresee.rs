//! Asks the ledger what a call would meet, and spends nothing.

use std::sync::Arc;

use ledger::{Digest, Gate, Op, Readings, Step};
use policy::{OnInjection, Provenance, Vars};

use super::{Admission, Heard, Stop};
use crate::{Engine, Refusal, case::Case, risk};

impl Admission<'_> {
    /// Whether it must be foreseen before it is applied. One that need not can still turn out to.
    pub(crate) fn may_ask(&self, case: &Case) -> bool {
        !self.asks.is_empty()
            || self.asks_of_injection(case).is_some()
            || self.policy.weighs_risk(self.tool)
            || self.tool.checks_intent
    }

    pub(crate) fn asks_of_injection<'c>(&self, case: &Case<'c>) -> Option<&'c str> {
        case.injection
            .filter(|_| case.call.continues.is_none() && self.tool.content.on_injection == OnInjection::Approve)
    }

    /// What would stop the call now. An earlier try that may have taken effect, or a doubt, stops it no longer: it must
    /// have a person's approval instead. If `is_meant`, a limit may open a breaker.
    pub(crate) async fn foresee(
        &mut self,
        engine: &Engine,
        case: &Case<'_>,
        is_meant: bool,
        heard: &mut Heard,
    ) -> Result<(), Stop> {
        // On Redis Cluster, a step that was refused has been undone, and its id is void from then on.
        Arc::make_mut(&mut self.step).id = Digest::of(&[self.step.id.as_str()]);
        self.amend(|op| {
            if let Op::Turn(turn) = op {
                turn.scrutiny.iter_mut().for_each(|scrutiny| scrutiny.gate = Gate::Never);
            }
        });
        let mut read = self.peek(engine, case, is_meant, heard).await;
        if let Err(Stop::Unknown) = read {
            self.is_unsure = true;
            self.amend(|op| match op {
                Op::Claim { over_unknown, .. } => *over_unknown = true,
                Op::Turn(turn) => turn.unless = None,
                _ => {}
            });
            read = self.peek(engine, case, is_meant, heard).await;
        }
        self.follows_loss = engine.asks_after_loss(case);
        self.weigh(engine, case, &read?, heard).map_err(Stop::Refused)
    }

    fn weigh(&mut self, engine: &Engine, case: &Case, readings: &Readings, heard: &mut Heard) -> Result<(), Refusal> {
        let (past, refusals) = (self.past(readings), readings.last().copied().unwrap_or_default());
        let errors = case
            .given
            .and_then(|given| given.error_percent)
            .unwrap_or_else(|| engine.breakers.error_percent(self.name));
        (self.risk, heard.error_percent) = (risk::weigh(case.effect, past, refusals, errors), Some(errors));
        if self.policy.weighs_risk(self.tool) && !case.is_presumed && case.call.continues.is_none() {
            let asks = self.policy.asks(&Vars { risk: Some(&self.risk), ..case.vars(self.tool) });
            self.asks = asks.map_err(|(rule, fault)| Refusal::unevaluable(rule, &fault))?;
        }
        match (self.judge(case, past, heard), self.tool.provenance) {
            (_, Provenance::Alert) => {}
            (Ok(Some(doubt)), Provenance::Refuse) => return Err(doubt.refusal(self.name)),
            (doubt, _) => self.doubt = doubt?,
        }
        Ok(())
    }

    /// The last reading is the user's recent refusals.
    async fn peek(
        &self,
        engine: &Engine,
        case: &Case<'_>,
        is_meant: bool,
        heard: &mut Heard,
    ) -> Result<Readings, Stop> {
        let mut step = Step::clone(&self.step);
        step.ops.push(risk::refusal(&self.policy.name, case.conversation.key));
        let step = Arc::new(step);
        self.read(
            engine.ask_ledger(case, |ledger| ledger.judge(&step, false), |_| true).await.0,
            heard,
            is_meant.then_some(engine),
        )
    }

    fn amend(&mut self, amend: impl Fn(&mut Op)) {
        Arc::make_mut(&mut self.step).ops.iter_mut().for_each(|(_, op)| amend(op));
    }
}
