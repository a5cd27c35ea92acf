//! Permission as a value: nothing is dispatched without a [`Permit`], and none ends without a record.

use std::io;

use api::{KeptResult, Outcome, Usage, record::Event};
use breaker::Ending;
use ledger::{Digest, End, Op, Slot, Stamp};
use policy::{Definition, Effect, Returns};

use crate::{
    Attendant, Code, Engine, Failure, Reach, Refusal, Revision, Status, Ticket,
    case::Case,
    provenance::Lesson,
    records::{self, now_us},
    result::{Cleaned, Verdict},
    steps,
    ticket::Settlement,
};

pub(crate) const TOO_LATE: &str = "it was reported after its permit had expired";

pub(crate) struct Permit<'a> {
    engine: &'a Engine,
    ticket: Ticket,
    /// Until the call is recorded as ended, or handed over.
    is_open: bool,
    /// How it ended. This is recorded once the ledger has heard, or the permit is dropped.
    outcome: Option<Outcome>,
    /// Of a model request, if anything is known of it.
    pub(crate) usage: Option<Usage>,
}

impl<'a> Permit<'a> {
    pub(crate) fn new(engine: &'a Engine, ticket: Ticket) -> Self {
        Self { engine, ticket, is_open: true, outcome: None, usage: None }
    }

    /// Waits until the decision, which ends at `position`, is as safe as the tool's effect demands.
    pub(crate) async fn issue(engine: &'a Engine, case: &Case<'_>, ticket: Ticket, position: u64) -> io::Result<Self> {
        let mut permit = Self::new(engine, ticket);
        let safe = if case.effect == Effect::Irreversible {
            engine.records.sync(position).await
        } else {
            // The calls that came out of the ledger together get their records in first, and share a write.
            tokio::task::yield_now().await;
            engine.records.write(position)
        };
        if let Err(error) = safe {
            let (code, detail) = (Code::Unavailable.name().into(), "its decision could not be written".into());
            permit.outcome = Some(Outcome { code, detail, ..permit.ending(Status::Failed) });
            return Err(error);
        }
        Ok(permit)
    }

    /// The call is about to go to its upstream, with `secrets` among its credentials.
    pub(crate) fn send_off(&mut self, secrets: Vec<String>) {
        self.ticket.secrets.extend_from_slice(&secrets);
        self.ticket.credentials = secrets;
        self.ticket.watched.iter_mut().for_each(|watched| watched.sent_us = Some(now_us()));
    }

    pub(crate) fn ticket(&self) -> &Ticket {
        &self.ticket
    }

    /// Leaves it to the caller to end the call.
    pub(crate) async fn hand_over(mut self, slots: Vec<Slot>) -> Result<Ticket, Refusal> {
        self.ticket.extend();
        for slot in slots {
            let lease = slot.hand_over(self.ticket.timeout_ms).await;
            self.ticket.leases.push(lease.ok_or_else(|| Refusal::unavailable("ledger"))?);
        }
        self.is_open = false;
        let leases = std::mem::take(&mut self.ticket.leases);
        Ok(Ticket { leases, ..self.ticket.clone() })
    }

    /// The tool answered. Returns what to hand back, where that is not `result`.
    pub(crate) async fn close(
        mut self,
        status: Status,
        revision: &Revision,
        result: KeptResult,
        (definition, attendant): (Option<&Definition>, &dyn Attendant),
    ) -> Result<Option<KeptResult>, Refusal> {
        let (engine, mut outcome) = (self.engine, self.ending(status));
        let Cleaned { result: mut cleaned, lesson, verdict, uncut } =
            self.ticket.clean(revision, definition, status, &result, &mut outcome);
        if let (Some(uncut), Some(cut)) = (uncut, &mut cleaned) {
            Box::pin(self.ticket.summarise(engine, revision, definition, &uncut, cut, &mut outcome)).await;
        }
        outcome.alerts.iter().for_each(|alert| engine.alerts.raise(alert, self.ticket.id));
        let claim = self.ticket.claim().filter(|_| status != Status::Incomplete);
        let end = claim.map_or(End::Released, |claim| match verdict {
            Verdict::Pass => claim.done(&revision.keys, cleaned.clone().unwrap_or(result)),
            _ => claim.done(&revision.keys, KeptResult::default()),
        });
        self.settle(
            status,
            Some(if status == Status::Error { Ending::Error } else { Ending::Ok }),
            end,
            outcome,
            lesson,
        )
        .await;
        let handed = match (verdict, self.ticket.review.take()) {
            (Verdict::Refuse(refusal), _) => Err(refusal),
            (Verdict::Review(findings, marked), Some(review)) => {
                Box::pin(review.ask(engine, revision, &findings, attendant)).await.map(|()| marked)
            }
            _ => Ok(cleaned),
        };
        handed.inspect_err(|refusal| {
            self.outcome.iter_mut().for_each(|outcome| outcome.code = refusal.code.name().into())
        })
    }

    /// For a request whose answer is not the engine's to clean.
    pub(crate) async fn conclude(mut self, status: Status) {
        let (outcome, ending) = (self.ending(status), if status == Status::Error { Ending::Error } else { Ending::Ok });
        self.settle(status, Some(ending), End::Released, outcome, Lesson::default()).await;
    }

    pub(crate) async fn renew_reservation(&mut self) {
        self.ticket.renew_reservation(&self.engine.ledger).await;
    }

    /// What a model request that ends so has used, and what that counts.
    pub(crate) fn charge(&self, status: Status) -> Option<(Usage, u64)> {
        let Some(reservation) = self.ticket.reservation() else { return self.usage.map(|usage| (usage, 0)) };
        let usage = self
            .usage
            .unwrap_or_else(|| if status == Status::Failed { Usage::default() } else { reservation.in_full() });
        Some((usage, reservation.cost(&usage)))
    }

    /// It did not. Returns what to tell the caller.
    pub(crate) async fn fail(mut self, failure: &Failure, revision: &Revision) -> Refusal {
        if failure.reach == Reach::Unknown {
            self.usage = self.usage.or(self.ticket.reservation().map(|reservation| reservation.in_full()));
        }
        let (status, refusal) = failure.explain(&self.ticket.tool, self.ticket.writes);
        let detail = revision.masker.and(&self.ticket.secrets).excerpt(&failure.detail, 2000).0.into_owned();
        let outcome = Outcome { detail, code: refusal.code.name().into(), ..self.ending(status) };
        if let Some(Settlement { write: Some(write), .. }) = self.ticket.settlement
            && matches!(failure.reach, Reach::Unknown | Reach::Cancelled)
        {
            // Under no tool's name, since it must end no run of failures.
            let op = Op::Success { tool: Digest::of(&[]), facts: vec![write] };
            self.engine.ledger.note(steps::step(self.ticket.id, "unknown", [(self.ticket.conversation, op)])).await;
        }
        // An upstream that turns a request away is still up, so that counts as the tool's own error would.
        let ending = match failure.reach {
            Reach::Cancelled => None,
            Reach::Rejected => Some(Ending::Error),
            _ => Some(Ending::Fault),
        };
        self.settle(
            status,
            ending,
            if status == Status::Unknown { End::Unknown } else { End::Released },
            outcome,
            Lesson::default(),
        )
        .await;
        refusal
    }

    fn ending(&self, status: Status) -> Outcome {
        let outcome = records::outcome(self.ticket.id, self.ticket.began_us, status);
        let (usage, charged_tokens) = self.charge(status).map_or((None, 0), |(usage, cost)| (Some(usage), cost));
        Outcome {
            order: (outcome.at_us + self.ticket.ledger_lead).cast_unsigned(),
            usage,
            charged_tokens,
            tenant: self.ticket.tenant.clone(),
            ..outcome
        }
    }

    /// Stage 8. Most successes have nothing to tell the ledger, and cost no second round trip.
    async fn settle(&mut self, status: Status, ending: Option<Ending>, end: End, outcome: Outcome, mut lesson: Lesson) {
        let outcome = self.outcome.insert(outcome);
        if let Some(reservation) = self.ticket.reservation() {
            outcome.alerts.extend(
                Box::pin(reservation.settle(&self.engine.ledger, self.ticket.id, outcome.charged_tokens)).await,
            );
            outcome.alerts.iter().for_each(|alert| self.engine.alerts.raise(alert, self.ticket.id));
        }
        self.free_slots();
        if let Some(claim) = self.ticket.claim() {
            Box::pin(claim.conclude(self.engine, end)).await;
        }
        // A tool inside the agent has had its say, even if it is reported too late.
        let is_silent = matches!(status, Status::Failed | Status::Unknown)
            && self.outcome.as_ref().is_some_and(|it| it.detail != TOO_LATE);
        let untaint = (is_silent && self.ticket.settlement.is_some() && self.ticket.returns != Returns::Trusted)
            .then_some(Op::Untaint {});
        let counted = self.ticket.settlement.take().and_then(
            |Settlement { tool, facts, was_failing, max_failures, passage, .. }| {
                self.engine.breakers.count(&self.ticket.tool, passage, ending?);
                let cool_down_ms = passage.settings.cool_down_ms;
                match status {
                    Status::Ok if was_failing || !facts.is_empty() => Some(Op::Success { tool, facts }),
                    Status::Error | Status::Failed | Status::Unknown => {
                        Some(Op::Failure { tool, max_failures: max_failures?, cool_down_ms })
                    }
                    _ => None,
                }
            },
        );
        lesson.marks |= self.ticket.marks;
        let ops = Vec::from_iter(
            counted.into_iter().chain(untaint).chain(lesson.into_op()).map(|op| (self.ticket.conversation, op)),
        );
        if ops.is_empty() {
            return;
        }
        // Awaited, so that the caller's next call sees it. If it is lost, so are its facts, words, marks and count of failures.
        let (step, mut stamp) = (steps::step(self.ticket.id, "settle", ops), Stamp::default());
        if let (Ok(_), Some(outcome)) =
            (Box::pin(self.engine.ledger.apply_stamped(&step, &mut stamp)).await, &mut self.outcome)
        {
            outcome.order = stamp.order;
        }
    }

    fn free_slots(&mut self) {
        self.ticket.leases.drain(..).for_each(|lease| self.engine.ledger.free(&lease));
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        self.free_slots();
        if self.is_open {
            let outcome = self.outcome.take().unwrap_or_else(|| self.ending(Status::Abandoned));
            self.engine.telemetry.ended(self.ticket.watched.take(), &outcome);
            if let Err(error) = self.engine.records.keep(Event::Outcome(outcome)) {
                tracing::error!(call = %self.ticket.id, %error, "an outcome could not be recorded");
            }
        }
    }
}
