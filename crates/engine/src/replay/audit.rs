//! Replays records in the order in which the ledger saw their steps. Halts, breakers, slots, outages and people's
//! decisions are not the policy's doing, and are taken as they were.

use std::{borrow::Cow, collections::BTreeMap, sync::Arc};

use api::{Audited, Decision, Entry, KeptResult, Outcome, Standing, form};
use content::json::{self, Object};
use foldhash::HashMap;
use identity::Caller;
use ledger::Op;
use policy::Policy;

use super::{
    Ruling, Verdict,
    rehearsal::{Given, Rehearsal, Tried, at_once},
};
use crate::{
    Call, Code, Door, Reach, Refusal, Status, Ticket,
    conversation::Conversation,
    provenance::{CHANGED, FLAGGED, Lesson, UNHEARD, UNREAD},
    result::was_held,
    screening,
};

/// Records come in the order of their nodes' clocks. This much disagreement with the ledger's order is put right.
const REORDER_US: u64 = 2_000_000;
const CACHED_CALLERS: usize = 10_000;

pub struct Replayer {
    rehearsal: Rehearsal,
    /// Under the place in the ledger's order, and a number that keeps ties apart.
    due: BTreeMap<(u64, u64), (Arc<Audited>, Due)>,
    serial: u64,
    /// Under their `identity`.
    callers: HashMap<String, Caller>,
}

#[derive(Clone)]
enum Due {
    Begin,
    Count(Box<(Conversation<'static>, Refusal)>, Ruling),
    /// With the call's ruling, if its result may yet overturn that.
    End(Box<Ticket>, Option<Ruling>),
}

impl Replayer {
    pub fn new(policy: Arc<Policy>) -> Result<Self, identity::Error> {
        Ok(Self { rehearsal: Rehearsal::new(policy)?, due: BTreeMap::new(), serial: 0, callers: HashMap::default() })
    }

    /// One that goes on from here, and leaves this one as it is.
    pub fn fork(&self) -> Self {
        Self {
            rehearsal: self.rehearsal.fork(true),
            due: self.due.clone(),
            serial: self.serial,
            callers: HashMap::default(),
        }
    }

    /// Takes the next record. `ruled` is told of each call, a little later.
    pub fn push(&mut self, event: Audited, ruled: &mut impl FnMut(&Audited, Ruling)) {
        let stamped = match (&event.decision, &event.entry) {
            (Some(decision), _) if decision.order == 0 => decision.counted_order,
            (Some(decision), _) => decision.order,
            (_, Some(entry)) if entry.is_replayed() => entry.order,
            _ => return,
        };
        let order = if stamped == 0 { event.at_us().unsigned_abs() } else { stamped };
        self.put_off(order, Arc::new(event), Due::Begin);
        self.advance(order.saturating_sub(REORDER_US), ruled);
    }

    /// Returns the highest count that each limit reached.
    pub fn finish(mut self, ruled: &mut impl FnMut(&Audited, Ruling)) -> HashMap<String, u64> {
        self.advance(u64::MAX, ruled);
        self.rehearsal.peaks
    }

    fn put_off(&mut self, order: u64, event: Arc<Audited>, due: Due) {
        self.serial += 1;
        self.due.insert((order, self.serial), (event, due));
    }

    fn advance(&mut self, until: u64, ruled: &mut impl FnMut(&Audited, Ruling)) {
        while let Some(next) = self.due.first_entry().filter(|next| next.key().0 <= until) {
            let ((order, _), (event, due)) = next.remove_entry();
            self.rehearsal.set_time(order / 1000);
            match (due, &event.decision, &event.entry) {
                (Due::Begin, Some(decision), _) => {
                    let Tried { ruling, ticket, to_count } = self.decide(decision, event.outcome.as_ref());
                    if let Some(ticket) = ticket {
                        let ended = event.outcome.as_ref().map_or(0, |outcome| outcome.order).max(order);
                        if self.rehearsal.if_flagged(&ticket).is_some() {
                            self.put_off(ended, Arc::clone(&event), Due::End(ticket, Some(ruling)));
                            continue;
                        }
                        self.put_off(ended, Arc::clone(&event), Due::End(ticket, None));
                    }
                    match to_count {
                        Some(refusal) => self.put_off(
                            decision.counted_order.max(order),
                            Arc::clone(&event),
                            Due::Count(refusal, ruling),
                        ),
                        None => ruled(&event, ruling),
                    }
                }
                (Due::Count(refusal, mut ruling), Some(decision), _) => {
                    let (is_as_recorded, before) =
                        (is_as_recorded(decision, None) || ruling.verdict == Verdict::Undecidable, ruling.clone());
                    self.rehearsal.count(*refusal, &mut ruling);
                    ruled(&event, if is_as_recorded { before } else { ruling });
                }
                (Due::End(ticket, open), Some(decision), _) => {
                    let held_back = self.end(*ticket, decision, event.outcome.as_ref());
                    self.rehearsal.engine.breakers.take_reports();
                    if let Some(ruling) = open {
                        ruled(&event, held_back.filter(|_| ruling.verdict != Verdict::Undecidable).unwrap_or(ruling));
                    }
                }
                (_, _, Some(entry)) => self.enter(entry),
                _ => {}
            }
        }
    }

    fn decide(&mut self, decision: &Decision, outcome: Option<&Outcome>) -> Tried {
        if self.callers.len() >= CACHED_CALLERS {
            self.callers.clear();
        }
        if !self.callers.contains_key(&decision.identity) {
            self.callers.insert(decision.identity.clone(), caller(decision.standing()));
        }
        let mut nobody = Caller::default();
        let caller = self.callers.get_mut(&decision.identity).unwrap_or(&mut nobody);
        for (own, recorded) in [
            (&mut caller.tenant, &decision.tenant),
            (&mut caller.user, &decision.user),
            (&mut caller.agent, &decision.agent),
        ] {
            own.clone_from(recorded);
        }
        let (arguments, unknown) = (with_stand_ins(decision), Vec::from_iter(decision.hidden.keys().cloned()));
        let round = decision.continues.then(|| format!("{:x}", decision.call_id));
        let call = Call {
            conversation: Some(&decision.conversation),
            continues: round.as_deref(),
            idempotency_key: Some(decision.idempotency_key.as_str()).filter(|key| !key.is_empty()),
            ..Call::new(caller, &decision.client, Door::Grpc, &decision.tool, &arguments)
        };
        if decision.ledger_ms != 0 {
            self.rehearsal.set_time(decision.ledger_ms);
        }
        let is_approved = !decision.code.starts_with("approval_");
        let given = Given {
            at_us: decision.at_us,
            unknown: &unknown,
            vouched: &decision.vouched,
            error_percent: decision.error_percent,
            was_flagged: decision.flagged,
            had_mask: decision.code == Code::BlockedContent.name() && decision.rule == screening::MASK_RULE,
            is_astray: decision.intent_doubted,
            is_approved,
            has_run: decision.code.is_empty(),
        };
        let is_as_recorded = is_as_recorded(decision, outcome);
        let mut tried = match is_as_recorded {
            true => Tried { ruling: Ruling::recorded(decision, outcome), ticket: None, to_count: None },
            false => self.rehearsal.decide(&call, given),
        };
        let stays_refused = is_as_recorded
            || tried.ticket.is_none() && matches!(tried.ruling.verdict, Verdict::Approve | Verdict::Undecidable);
        if stays_refused && decision.counted_order != 0 {
            let conversation = Conversation::of(&self.rehearsal.revision.policy.name, &call).into_owned();
            tried.to_count = Some(Box::new((conversation, Refusal::new(Code::NotAllowed, "", ""))));
        }
        tried
    }

    /// A call that only now runs is taken to succeed. Returns what its caller is told in place of the result, if anything.
    fn end(&self, mut ticket: Ticket, decision: &Decision, outcome: Option<&Outcome>) -> Option<Ruling> {
        let status = match outcome {
            Some(outcome) => Status::ALL.into_iter().find(|status| status.name() == outcome.status),
            None => (!decision.was_let_through()).then_some(Status::Ok),
        };
        // Nobody is asked about a result that comes back in a model's history.
        ticket.review.take_if(|_| decision.door == Door::Model.name() && !outcome.is_some_and(was_held));
        let is_unanswered = outcome.is_some_and(|outcome| outcome.code == Code::OutcomeUnknown.name());
        let (result, detail) = (recall(&mut ticket, status, outcome), outcome.map_or("", |outcome| &outcome.detail));
        match status {
            _ if ticket.is_for_model() => self.rehearsal.settle(ticket, outcome.and_then(|outcome| outcome.usage)),
            None | Some(Status::Abandoned) => {}
            Some(Status::Unknown) if detail == crate::dispatch::CANCELLED => {
                self.rehearsal.fail(ticket, Reach::Cancelled, detail)
            }
            Some(Status::Failed) => self.rehearsal.fail(ticket, Reach::NotSent, detail),
            Some(Status::Unknown) => {
                self.rehearsal.fail(ticket, if is_unanswered { Reach::Unknown } else { Reach::Faulted }, detail)
            }
            Some(Status::Replayed) => _ = self.rehearsal.close(ticket, Status::Ok, result),
            Some(status) => {
                let is_unscreened = result.form.is_empty()
                    && outcome.is_some_and(|it| it.result_bytes > 0 && it.returns == policy::Returns::Trusted.name());
                let unknown = is_unscreened.then(|| {
                    let lack = Refusal::new(Code::BlockedContent, screening::RULE, "the record lacks its result");
                    Ruling::of(Verdict::Undecidable, lack)
                });
                return self.rehearsal.close(ticket, status, result).or(unknown);
            }
        }
        None
    }

    fn enter(&self, entry: &Entry) {
        let caller = Caller { agent: entry.agent.clone(), ..Caller::anonymous(&entry.user, &entry.tenant) };
        let call = Call { conversation: Some(&entry.conversation), ..Call::new(&caller, "", Door::Grpc, "", "") };
        let Rehearsal { engine, revision, .. } = &self.rehearsal;
        let key = Conversation::of(&revision.policy.name, &call).key;
        if entry.kind == "resume" {
            at_once(engine.ledger.apply(&crate::steps::fresh([(key, Op::Resume { since_ms: 0 })]))).ok();
        } else {
            at_once(engine.observe(revision, &call, &entry.text)).ok();
            let marks =
                if entry.text.ends_with(" bytes in all]") || entry.text.contains(content::MASK) { UNHEARD } else { 0 };
            at_once(engine.learn(key, Lesson::of_marks(marks), &mut Default::default()));
        }
    }
}

/// The result as far as it was recorded. What is missing of it goes into the ticket's marks.
fn recall(ticket: &mut Ticket, status: Option<Status>, outcome: Option<&Outcome>) -> KeptResult {
    let nothing = Outcome::default();
    let Outcome { result, result_form, returns, cleaning, .. } = outcome.unwrap_or(&nothing);
    let (is_whole, was) =
        (!matches!(result_form.as_str(), "" | form::CUT), |done: &str| cleaning.iter().any(|it| it == done));
    let is_lacking = !is_whole || was("redacted") || result.contains(content::MASK);
    let marks = [
        (is_lacking && ticket.voucher.is_some() && matches!(status, Some(Status::Ok | Status::Replayed)), UNREAD),
        (is_lacking && was("screened") && ticket.returns != policy::Returns::Trusted, FLAGGED),
        (status == Some(Status::Ok) && returns != ticket.returns.name(), CHANGED),
    ];
    marks.into_iter().filter(|&(holds, _)| holds).for_each(|(_, mark)| ticket.marks |= mark);
    // Masking may have broken its JSON.
    let is_usable = is_whole && (result_form == form::RAW || json::is_structure(result));
    if is_usable {
        KeptResult {
            payload: result.clone().into(),
            is_error: status == Some(Status::Error),
            form: result_form.clone(),
        }
    } else {
        KeptResult::default()
    }
}

fn is_as_recorded(decision: &Decision, outcome: Option<&Outcome>) -> bool {
    // An enforcer sent that call once it was approved, and has a record of its own for it.
    let only_heard =
        !decision.approval_id.is_empty() && outcome.is_some_and(|outcome| outcome.status == Status::Replayed.name());
    decision.circumstantial && decision.code != Code::ApprovalDenied.name() || only_heard
}

fn caller(Standing { roles, scopes, delegation, claims }: Standing) -> Caller {
    let claims = claims.and_then(|claims| serde_json::from_str(claims.get()).ok()).unwrap_or_default();
    Caller {
        inherited: identity::Inherited::of(&claims),
        roles,
        scopes,
        delegation_depth: delegation.len() as u32,
        claims,
        ..Caller::default()
    }
}

/// The arguments with its hash for each hidden value, so that two are equal only if they were.
fn with_stand_ins(decision: &Decision) -> Cow<'_, str> {
    if let Some(hash) = decision.hidden.get("args") {
        return format!(r#"{{"":{}}}"#, json::quote(hash)).into();
    }
    let Some(Ok(mut object)) = (!decision.hidden.is_empty()).then(|| Object::parse(&decision.arguments)) else {
        return decision.arguments.as_str().into();
    };
    object.edit(|name, _| decision.hidden.get(&format!("args.{name}")).map(|hash| json::quote(hash)));
    object.text()
}
