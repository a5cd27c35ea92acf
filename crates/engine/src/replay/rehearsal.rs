//! The stages of a live call, without its waits. The steps that a call takes in the ledger are apart here too, so
//! that those of many calls can be put in the order in which they happened.

use std::{
    io,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use api::{KeptResult, consult_request::Request, record::Event};
use foldhash::HashMap;
use futures_util::FutureExt;
use identity::{KeyVersions, Root, Trust, Verifier};
use ledger::{Ledger, Op, Stamp};
use policy::{Mode, OnInjection, Policy, Returns, Sampling};

use super::{Ruling, Verdict};
use crate::{
    Approvals, Call, Consulted, Declined, Engine, Failure, Reach, Records, Refusal, Revision, Status, Telemetry,
    Ticket,
    admission::{Admission, Heard, Stop},
    approval::{Need, Review},
    case::Case,
    conversation::Conversation,
    journey::Cleared,
    permit::Permit,
    provenance::{Answers, FLAGGED},
    refusal::Cause,
    result,
};

/// The most that `--max-json-depth` can be.
const MAX_JSON_DEPTH: usize = 120;

pub(super) struct Rehearsal {
    pub(super) engine: Engine,
    pub(super) revision: Revision,
    now_ms: Arc<AtomicU64>,
    /// The highest count that each limit has reached.
    pub(super) peaks: HashMap<String, u64>,
}

/// A call that has been decided.
#[derive(Clone)]
pub(super) struct Tried {
    pub(super) ruling: Ruling,
    /// If it runs.
    pub(super) ticket: Option<Box<Ticket>>,
    /// If it is refused.
    pub(super) to_count: Option<Box<(Conversation<'static>, Refusal)>>,
}

/// What a replay takes for granted about a call.
#[derive(Clone, Copy)]
pub(crate) struct Given<'a> {
    pub(crate) at_us: i64,
    /// The paths of the values that the record lacks.
    pub(crate) unknown: &'a [String],
    /// What the ledger answered then, for where the record lacks what it went by.
    pub(crate) vouched: &'a Answers,
    pub(crate) error_percent: Option<u32>,
    /// What screening found in its arguments then, for where the record lacks some.
    pub(crate) was_flagged: bool,
    pub(crate) had_mask: bool,
    /// What `check_intent` made of it.
    pub(super) is_astray: bool,
    /// If a person is asked, they approve.
    pub(super) is_approved: bool,
    /// If it cannot be decided, it runs.
    pub(super) has_run: bool,
}

struct Nowhere;

impl Records for Nowhere {
    fn keep(&self, _: Event) -> io::Result<u64> {
        Ok(0)
    }

    fn write(&self, _: u64) -> io::Result<()> {
        Ok(())
    }

    fn sync(&self, _: u64) -> Pin<Box<dyn Future<Output = io::Result<()>> + Send + '_>> {
        Box::pin(async { Ok(()) })
    }
}

impl Approvals for Nowhere {
    fn consult(&self, _: Request) -> Consulted<'_> {
        Box::pin(async { Err(Declined::Unavailable) })
    }
}

/// A ledger in this process never makes anything wait.
#[expect(clippy::expect_used, reason = "nothing else is awaited in a rehearsal, as every test of one shows")]
pub(super) fn at_once<T>(work: impl Future<Output = T>) -> T {
    work.now_or_never().expect("a rehearsal does not wait")
}

impl Rehearsal {
    pub(super) fn new(policy: Arc<Policy>) -> Result<Self, identity::Error> {
        // Its hashes never leave this process, so any key will do.
        let keys = Arc::new(Root::new(&[b'r'; 32])?.keyring(&policy.name, &KeyVersions::default())?);
        let (verifier, (version, canary, catalog, masker)) =
            (Verifier::new(&Trust::default(), None, &[], None), Default::default());
        Ok(Self::with(Revision { version, canary, policy, catalog, keys, verifier, masker, assistant: None }, None))
    }

    /// Another with the same policy, which begins with what this one's ledger holds, or with nothing.
    pub(super) fn fork(&self, keeps_ledger: bool) -> Self {
        Self::with(self.revision.clone(), keeps_ledger.then_some(&self.engine.ledger))
    }

    fn with(revision: Revision, earlier: Option<&Ledger>) -> Self {
        let now_ms = Arc::new(AtomicU64::new(0));
        let clock = Arc::clone(&now_ms);
        let ledger = Ledger::scratch(earlier, Arc::new(move || clock.load(Ordering::Relaxed)));
        let mut engine =
            Engine::new(ledger, Arc::new(Nowhere), Arc::new(Nowhere), Telemetry::default(), 0, MAX_JSON_DEPTH);
        engine.alerts.is_muted = true;
        Self { engine, revision, now_ms, peaks: HashMap::default() }
    }

    pub(super) fn set_time(&self, ms: u64) {
        self.now_ms.store(ms, Ordering::Relaxed);
    }

    pub(super) fn decide(&mut self, call: &Call, given: Given) -> Tried {
        let Self { engine, revision, peaks, .. } = self;
        let mut case = Case::open(revision, call, MAX_JSON_DEPTH, Some(given));
        let examined =
            match given.unknown.iter().find(|path| *path == "args").filter(|_| case.tool.is_some()) {
                Some(_) => Err(Refusal::new(crate::Code::NotAllowed, "tools", "the record lacks `args`")
                    .because_of(Cause::Unknown)),
                None => case.examine(engine),
            };
        let admitted =
            examined.and_then(|admission| at_once(admit(engine, &case, admission, given.is_approved, peaks)));
        at_once(engine.flag(&case));
        let refusal = match admitted {
            Ok(tried) => return tried,
            Err(refusal) => refusal,
        };
        if refusal.cause == Cause::Unknown {
            case.is_presumed = true;
            let planned = case
                .tool
                .filter(|_| given.has_run)
                .map(|tool| Admission::plan(&case, tool, engine.breakers.pass(&case, tool)?));
            let ticket =
                planned.and_then(|planned| at_once(admit(engine, &case, planned.ok()?, true, peaks)).ok()?.ticket);
            let ruling =
                if case.is_observed() { Ruling::allowed("") } else { Ruling::of(Verdict::Undecidable, refusal) };
            return Tried { ruling, ticket, to_count: None };
        }
        let (ruling, ticket) = match case.is_observed() {
            true => (Ruling::allowed(&refusal.rule), Some(ticket(&case, None))),
            false => (Ruling::of(Verdict::Refuse, refusal.clone()), None),
        };
        Tried { ruling, ticket, to_count: Some(Box::new((case.conversation.into_owned(), refusal))) }
    }

    /// Counts a refusal against its conversation, which may turn `ruling` into a stop.
    pub(super) fn count(&self, (conversation, refusal): (Conversation, Refusal), ruling: &mut Ruling) {
        let code = refusal.code;
        let counted =
            at_once(self.engine.count_refusal(&self.revision.policy, &conversation, refusal, &mut Stamp::default()));
        if ruling.verdict != Verdict::Allow && (counted.code != code || ruling.verdict == Verdict::Refuse) {
            *ruling = Ruling::of(Verdict::Refuse, counted);
        }
    }

    /// What the caller is told in place of a result in which screening finds something, if anything.
    pub(super) fn if_flagged(&self, ticket: &Ticket) -> Option<Ruling> {
        let policy = &self.revision.policy;
        match policy.tool(&ticket.tool)?.content.on_injection {
            _ if policy.mode == Mode::Observe || ticket.returns == Returns::Trusted => None,
            OnInjection::Refuse => Some(Ruling::of(Verdict::Refuse, result::blocked(&ticket.tool))),
            _ => ticket.review.as_ref().map(|_| Ruling::of(Verdict::Approve, Review::pending(&ticket.tool))),
        }
    }

    /// Returns what the caller is told in place of the result, if anything. Nobody is asked to review one.
    pub(super) fn close(&self, ticket: Ticket, status: Status, result: KeptResult) -> Option<Ruling> {
        let (held_back, is_flagged) = (self.if_flagged(&ticket), ticket.marks & FLAGGED != 0);
        let handed = at_once(Permit::new(&self.engine, ticket).close(status, &self.revision, result, (None, &())));
        held_back.filter(|_| is_flagged || handed.is_err())
    }

    pub(super) fn settle(&self, ticket: Ticket, usage: Option<api::Usage>) {
        let mut permit = Permit::new(&self.engine, ticket);
        permit.usage = usage;
        at_once(permit.conclude(Status::Ok));
    }

    pub(super) fn fail(&self, ticket: Ticket, reach: Reach, detail: &str) {
        at_once(Permit::new(&self.engine, ticket).fail(&Failure { reach, detail: detail.into() }, &self.revision));
    }
}

async fn admit(
    engine: &Engine,
    case: &Case<'_>,
    mut admission: Admission<'_>,
    is_approved: bool,
    peaks: &mut HashMap<String, u64>,
) -> Result<Tried, Refusal> {
    let (mut ruling, heard) = (Ruling::allowed(case.allowed_by), &mut Heard::default());
    let mut admitted =
        if admission.may_ask(case) { Err(Stop::Doubt) } else { admission.apply(engine, case, heard).await };
    if let Err(Stop::Unknown | Stop::Doubt) = admitted {
        let stop = admission.foresee(engine, case, true, heard).await.err();
        admission.strays =
            case.given.filter(|given| given.is_astray && admission.tool.checks_intent).map(|_| String::new());
        if let Some(need) = Need::of(case, &admission).filter(|_| stop.is_none()) {
            if case.is_observed() {
                return Err(need.wait.pending);
            }
            ruling = Ruling::of(Verdict::Approve, need.wait.pending);
            if !is_approved {
                return Ok(Tried { ruling, ticket: None, to_count: None });
            }
        }
        admitted = if let Some(stop) = stop { Err(stop) } else { admission.apply(engine, case, heard).await };
    }
    let admitted = match admitted {
        Ok(admitted) => admitted,
        Err(Stop::Refused(refusal)) => return Err(refusal),
        Err(_) => {
            return engine.taint_by_repeat(case).await.map(|()| Tried {
                ruling: Ruling { is_repeat: true, ..ruling },
                ticket: None,
                to_count: None,
            });
        }
    };
    for (limit, _, reading) in admission.counts(&admitted.readings).filter(|(_, op, _)| matches!(op, Op::Count { .. }))
    {
        match peaks.get_mut(&limit.name) {
            Some(peak) => *peak = reading.max(*peak),
            None => _ = peaks.insert(limit.name.clone(), reading),
        }
    }
    let Cleared::Go(admitted) = engine.fund(case, admitted, &mut Default::default()).await? else {
        return Err(Refusal::unavailable("ledger"));
    };
    admitted.spent.keep();
    Ok(Tried { ruling, ticket: Some(ticket(case, Some(admitted.settlement))), to_count: None })
}

fn ticket(case: &Case, settlement: Option<crate::ticket::Settlement>) -> Box<Ticket> {
    let mut ticket = Box::new(Ticket::new(case, settlement, Stamp::default()));
    ticket.sampling = Sampling::Never;
    ticket
}
