//! The stages of a call, in their order.

use std::sync::Arc;

use api::{Decision, KeptResult, record::Event};
use identity::Caller;
use ledger::Stamp;

use crate::{
    Call, Dispatch, Door, Engine, Failure, Journey, Refusal, Revision, Status, Ticket, Unidentified,
    admission::{Admitted, Heard, Spent, Stop},
    approval::Need,
    case::Case,
    dispatch, idempotency,
    journey::Cleared,
    permit::{self, Permit},
    provenance, records,
    refusal::Cause,
};

/// What [`Engine::begin`] gives.
pub enum Begun {
    /// With the arguments to use.
    Permitted(Box<Ticket>, String),
    /// It has run before, with this result.
    Repeat(KeptResult),
}

/// What [`Engine::check`] found.
pub struct Explanation {
    pub allowed: bool,
    pub refusal: Option<Refusal>,
    pub allowed_by: String,
    pub limits: Vec<String>,
}

impl Engine {
    /// Stage 1. Only a verified token says who is calling.
    pub async fn identify(
        &self,
        revision: &Revision,
        token: Option<&[u8]>,
        door: Door,
        address: &str,
    ) -> Result<Arc<Caller>, Unidentified> {
        let unidentified = match revision.identify(token).await {
            Ok(caller) if self.is_revoked(&caller) => Unidentified::Invalid("the token has been revoked".into()),
            Ok(caller) => return Ok(caller),
            Err(unidentified) => unidentified,
        };
        let why = match &unidentified {
            Unidentified::NoToken => "there is no token",
            Unidentified::Invalid(why) | Unidentified::Unavailable(why) => why,
        };
        self.turn_away(door, address, why);
        Err(unidentified)
    }

    /// Decides `call`, and runs it on its upstream. `None` means that it has waited for something:
    /// bring it again, with the latest revision and the same journey.
    pub async fn call<'e, D: Dispatch>(
        &'e self,
        revision: &Revision,
        call: &Call<'_>,
        journey: &mut Journey<'e>,
        dispatch: &D,
    ) -> Result<Option<D::Reply>, Refusal> {
        let mut case = Case::resume(revision, call, self.max_json_depth, journey);
        let route = case.route();
        let cleared = tokio::select! {
            biased;
            cleared = self.decide(&mut case, journey, route.as_ref().err()) => cleared?,
            () = call.cancelled() => return Err(dispatch::cancelled(call.tool)),
        };
        let (mut permit, spent) = match cleared {
            Cleared::Go(permitted) => permitted,
            Cleared::Repeat(kept) => return Ok(Some(dispatch.replay(kept))),
            Cleared::Again => return Ok(None),
        };
        spent.into_iter().for_each(Spent::keep);
        // A slot that was freed when the client left would be free while the tool is still at work.
        if permit.ticket().writes || !journey.slots.is_empty() {
            call.attendant.see_through();
        }
        let route = route?;
        permit.send_off(dispatch.secrets(route.upstream, call.caller));
        let result = dispatch::execute(dispatch, &self.retries, &permit, &case, route).await;
        journey.slots.clear();
        match result {
            Ok((reply, status)) => {
                let cleaned =
                    permit.close(status, revision, D::keep(&reply), (route.definition, call.attendant)).await?;
                Ok(Some(if let Some(cleaned) = cleaned { dispatch.replace(reply, cleaned) } else { reply }))
            }
            Err(failure) => Err(Box::pin(permit.fail(&failure, revision)).await),
        }
    }

    /// Decides a call that the caller will run itself. `None` is as for [`Self::call`].
    pub async fn begin<'e>(
        &'e self,
        revision: &Revision,
        call: &Call<'_>,
        journey: &mut Journey<'e>,
    ) -> Result<Option<Begun>, Refusal> {
        let mut case = Case::resume(revision, call, self.max_json_depth, journey);
        let is_no_tool = policy::Kind::of(call.tool).is_relayed().then(|| Refusal::not_a_tool(call.tool));
        Ok(match self.decide(&mut case, journey, is_no_tool.as_ref()).await? {
            Cleared::Go((permit, spent)) => {
                let mut ticket = permit.hand_over(std::mem::take(&mut journey.slots)).await?;
                ticket.questions = std::mem::take(&mut journey.questions);
                spent.into_iter().for_each(Spent::keep);
                Some(Begun::Permitted(Box::new(ticket), case.arguments.sent.into_owned()))
            }
            Cleared::Repeat(kept) => Some(Begun::Repeat(kept)),
            Cleared::Again => None,
        })
    }

    /// Settles and records a call that [`Self::begin`] let through, here or at another node. Returns what to show the model.
    pub async fn finish(
        &self,
        revision: &Revision,
        ticket: Ticket,
        result: KeptResult,
    ) -> Result<bytes::Bytes, Refusal> {
        if ticket.has_expired() {
            return Err(self.end_late(revision, ticket).await);
        }
        let status = if result.is_error { Status::Error } else { Status::Ok };
        Ok(Permit::new(self, ticket)
            .close(status, revision, result.clone(), (None, &()))
            .await?
            .unwrap_or(result)
            .payload)
    }

    pub(crate) async fn end_late(&self, revision: &Revision, ticket: Ticket) -> Refusal {
        Permit::new(self, ticket).fail(&Failure::unknown(permit::TOO_LATE), revision).await
    }

    /// Ends such a call that has no result, and may or may not have done its work.
    pub async fn abandon(&self, revision: &Revision, ticket: Ticket) -> Refusal {
        Permit::new(self, ticket).fail(&Failure::cancelled(), revision).await
    }

    /// What would happen to `call` now. Spends nothing and records nothing.
    pub async fn check(&self, revision: &Revision, call: &Call<'_>) -> Explanation {
        let mut case = Case::open(revision, call, self.max_json_depth, None);
        let (refusal, limits) = match case.examine(self) {
            Ok(mut admission) => {
                let refusal = match admission.foresee(self, &case, false, &mut Heard::default()).await {
                    Err(Stop::Refused(refusal)) => Some(refusal),
                    Err(_) => Some(idempotency::already_sent(call.tool)),
                    Ok(()) => Need::of(&case, &admission).map(|need| need.wait.pending),
                };
                (refusal, admission.limit_names())
            }
            Err(refusal) => (Some(refusal), Vec::new()),
        };
        Explanation {
            allowed: refusal.is_none() || case.is_observed(),
            refusal,
            allowed_by: case.allowed_by.into(),
            limits,
        }
    }

    /// Stages 2 to 6, up to the execution. `unroutable` is why the call has nowhere to go.
    pub(crate) async fn decide<'e>(
        &'e self,
        case: &mut Case<'_>,
        journey: &mut Journey<'e>,
        unroutable: Option<&Refusal>,
    ) -> Result<Cleared<(Permit<'e>, Option<Spent<'e>>)>, Refusal> {
        journey.heard = Heard::default();
        let share = journey.share.take().map_or_else(|| self.load.admit(case.conversation.key.tag), Ok);
        let has_room = share.map(|share| journey.share = Some(share)).inspect_err(|_| case.is_always_refused = true);
        let cleared = match has_room.and_then(|()| case.examine(self)) {
            // After authorization, so that only a caller who may use the tool learns of its upstream.
            Ok(_) if let Some(refusal) = unroutable => Err(refusal.clone().because_of(Cause::Circumstance)),
            Ok(_) if journey.is_blind && self.spare_for(case).is_none() => Err(Refusal::unavailable("ledger")),
            // Last, so that a call refused for any other reason spends nothing.
            Ok(admission) => self.clear(case, admission, journey).await,
            Err(refusal) => Err(refusal),
        };
        let cleared = match cleared {
            Ok(Cleared::Go(admitted)) if case.tool.is_some_and(|tool| tool.model.is_some()) => {
                Box::pin(self.fund(case, admitted, journey)).await
            }
            other => other,
        };
        let mut counted = Stamp::default();
        let admitted = match cleared {
            Ok(Cleared::Go(admitted)) => Ok(admitted),
            Ok(Cleared::Again) => return Ok(Cleared::Again),
            Ok(Cleared::Repeat(kept)) if kept.form.is_empty() => Err(idempotency::already_sent(case.call.tool)),
            Ok(Cleared::Repeat(kept)) => {
                return Box::pin(self.repeat(case, journey)).await.map(|()| Cleared::Repeat(kept));
            }
            Err(refusal) => {
                Err(Box::pin(self.count_refusal(&case.revision.policy, &case.conversation, refusal, &mut counted))
                    .await)
            }
        };
        let observed = case.is_observed() && unroutable.is_none();
        self.record(case, journey, admitted, counted, observed).await.map(Cleared::Go)
    }

    /// Stage 6. An `observed` call gets its permit even if it is refused.
    async fn record<'e>(
        &'e self,
        case: &mut Case<'_>,
        journey: &Journey<'e>,
        mut admitted: Result<Admitted<'e>, Refusal>,
        counted: Stamp,
        observed: bool,
    ) -> Result<(Permit<'e>, Option<Spent<'e>>), Refusal> {
        let mut alerts = match &mut admitted {
            Ok(admitted) => std::mem::take(&mut admitted.alerts),
            Err(refusal) => Vec::from_iter(
                (refusal.has_stopped && !observed).then(|| format!("`{}` stopped a conversation", refusal.rule)),
            ),
        };
        alerts.extend(self.flag(case).await);
        alerts.iter().for_each(|alert| self.alerts.raise(alert, case.id));
        let decision = Decision {
            observed,
            alerts,
            counted_order: counted.order,
            reserved_tokens: admitted
                .as_ref()
                .ok()
                .and_then(|it| it.settlement.reservation.as_ref())
                .map_or(0, |it| it.amount),
            ..records::decision(case, journey, admitted.as_ref().err())
        };
        let watched = self.telemetry.decided(case, &decision);
        let recorded = self.records.keep(Event::Decision(decision));
        let admitted = match admitted {
            Err(refusal) if !observed => return Err(refusal),
            admitted => admitted.ok(),
        };
        let (spent, settlement) = admitted.map(|admitted| (admitted.spent, admitted.settlement)).unzip();
        let mut ticket = Ticket::new(case, settlement, journey.heard.stamp);
        ticket.watched = watched;
        let permit = match recorded {
            Ok(position) => Permit::issue(self, case, ticket, position).await,
            Err(error) => Err(error),
        };
        permit.map(|permit| (permit, spent)).map_err(|error| {
            self.alerts.raise(&format!("calls are refused because they cannot be recorded: {error}"), case.id);
            Refusal::unavailable("audit")
        })
    }

    /// A result that is given again taints as it did the first time, which may have been in another conversation.
    pub(crate) async fn taint_by_repeat(&self, case: &Case<'_>) -> Result<(), Refusal> {
        let marks = if case.tool.is_some_and(|tool| tool.returns == policy::Returns::Trusted) {
            0
        } else {
            ledger::Past::TAINTED
        };
        let has_heard =
            self.learn(case.conversation.key, provenance::Lesson::of_marks(marks), &mut Stamp::default()).await;
        if has_heard { Ok(()) } else { Err(Refusal::unavailable("ledger")) }
    }

    async fn repeat(&self, case: &mut Case<'_>, journey: &Journey<'_>) -> Result<(), Refusal> {
        self.taint_by_repeat(case).await?;
        let (decision, outcome) =
            (records::decision(case, journey, None), records::outcome(case.id, case.at_us, Status::Replayed));
        self.telemetry.ended(self.telemetry.decided(case, &decision), &outcome);
        let recorded =
            self.records.keep(Event::Decision(decision)).and_then(|_| self.records.keep(Event::Outcome(outcome)));
        recorded.map(drop).map_err(|_| Refusal::unavailable("audit"))
    }
}
