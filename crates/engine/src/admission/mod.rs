//! Stage 4: the one ledger step of a call, and what its verdict means.

mod explain;
mod foresee;

use std::sync::Arc;

use ledger::{Digest, Key, Ledger, Op, Past, Readings, Reason, Span, Stamp, Step, Turn, Verdict, Wanted};
use policy::{Ask, Charge, Limit, OnExceed, Policy, Provenance, Returns, Risk, Tool};

use crate::{
    Engine, Refusal,
    breakers::Passage,
    canonical,
    case::Case,
    counters::{Whose, owner, span},
    idempotency::Claim,
    provenance::{Answers, Doubt, Suspects},
    steps,
    ticket::Settlement,
};

/// The rule of a refusal that met a stop and did not cause it.
pub const ALREADY_STOPPED: &str = "conversation";

pub(crate) struct Admission<'a> {
    /// The claim of any idempotency key, the conversation's turn, one operation for each of `limits`,
    /// then any for a breaker's probe, or the one that uses a round up.
    step: Arc<Step>,
    limits: Vec<&'a Limit>,
    policy: &'a Policy,
    name: &'a str,
    settlement: Settlement,
    pub(crate) tool: &'a Tool,
    suspects: Option<Suspects<'a>>,
    /// What makes it wait for a person. Not all of that is known before [`Self::foresee`].
    pub(crate) asks: Vec<&'a Ask>,
    /// An earlier try may have taken effect.
    pub(crate) is_unsure: bool,
    pub(crate) follows_loss: bool,
    pub(crate) doubt: Option<Doubt>,
    /// Why the `assistant_model` could not tie it to what the user asked.
    pub(crate) strays: Option<String>,
    pub(crate) risk: Risk,
    /// Under their limits' names, in one order for all calls, so that none waits for another in a ring.
    pub(crate) slots: Vec<(&'a str, Wanted)>,
}

/// What the ledger last said of a call, for its record.
#[derive(Default)]
pub(crate) struct Heard {
    pub(crate) stamp: Stamp,
    pub(crate) is_tainted: bool,
    pub(crate) vouched: Answers,
    pub(crate) error_percent: Option<u32>,
    pub(crate) is_astray: bool,
}

pub(crate) struct Admitted<'e> {
    pub(crate) spent: Spent<'e>,
    pub(crate) settlement: Settlement,
    pub(crate) alerts: Vec<String>,
    pub(crate) readings: Readings,
}

/// What a call has spent. Dropped before it is kept, it is given back.
pub(crate) struct Spent<'e>(&'e Ledger, [Option<Arc<Step>>; 2]);

impl Spent<'_> {
    /// Its admission is the first step, and this reservation of tokens the second.
    pub(crate) fn add(&mut self, step: Arc<Step>) {
        self.1[1] = Some(step);
    }

    pub(crate) fn keep(mut self) {
        self.1 = Default::default();
    }

    pub(crate) async fn give_back(mut self) {
        while let Some(step) = self.1.iter_mut().find_map(Option::take) {
            Box::pin(self.0.undo(&step)).await.ok();
        }
    }
}

impl Drop for Spent<'_> {
    fn drop(&mut self) {
        self.1.iter_mut().filter_map(Option::take).for_each(|step| self.0.undo_later(step));
    }
}

/// Why the ledger did not admit a call.
pub(crate) enum Stop {
    Refused(Refusal),
    /// An earlier try is on its way, has ended, or may have taken effect.
    Running,
    Done(Claim),
    Unknown,
    Doubt,
}

impl<'a> Admission<'a> {
    pub(crate) fn plan(case: &Case<'a>, tool: &'a Tool, passage: Passage) -> Result<Self, Refusal> {
        let (policy, name, is_charged) = (&*case.revision.policy, case.call.tool, case.call.continues.is_some());
        let suspects = if case.is_presumed || is_charged { None } else { Suspects::of(case, tool) };
        let turn = turn(case, tool, suspects.as_ref());
        let (claim, claiming) = turn.unless.map_or(Ok(None), |call| Claim::plan(case, tool, call))?.unzip();
        let provides = policy.conversation.required.get(name).into_iter().flatten();
        let settlement = Settlement {
            tool: turn.tool,
            facts: provides
                .map(|same| canonical::fact(case.revision.keys.fact_key(), name, &case.arguments, same))
                .collect(),
            was_failing: false,
            max_failures: (!tool.poll).then_some(policy.conversation.failures),
            passage,
            claim,
            write: turn.unless,
            reservation: None,
        };
        let (mut ops, mut limits, mut slots) = (Vec::with_capacity(5), Vec::with_capacity(4), Vec::new());
        ops.extend(claiming);
        ops.push((case.conversation.key, Op::Turn(turn)));
        let vars = case.vars(tool);
        for limit in policy.limits_of(tool) {
            let charge = match limit.charge(&vars) {
                Ok(charge) => charge,
                Err(_) if case.is_presumed => continue,
                Err(fault) if fault.in_arguments => return Err(Refusal::invalid(&limit.name, &fault.message)),
                Err(fault) => return Err(Refusal::unevaluable(&limit.name, &fault)),
            };
            let (count, soft) = (
                |window, max, amount, soft| Op::Count { span: span(window), max, amount, soft },
                limit.on_exceed == OnExceed::Alert,
            );
            let (kind, op) = match charge {
                Some(Charge::Rate { .. } | Charge::Calls { .. } | Charge::Sum { .. }) if is_charged => continue,
                Some(Charge::Rate { per_ms, burst }) => ("rate", Op::Rate { per_ms, burst, soft }),
                Some(Charge::Calls { window, max }) => ("calls", count(window, max, 1, soft)),
                Some(Charge::Sum { window, max, amount }) => ("sum", count(window, max, amount, soft)),
                Some(Charge::Slot { max, queue, priority }) => {
                    let (key, user) = (limit_key(case, limit, "slots"), case.conversation.key.tag);
                    let wanted = Wanted { key, max, queue_size: queue.size, wait: queue.wait, priority, user };
                    slots.push((limit, wanted));
                    continue;
                }
                None => continue,
            };
            ops.push((limit_key(case, limit, kind), op));
            limits.push(limit);
        }
        match case.call.continues {
            Some(round) => {
                let key = Key { tag: case.conversation.key.tag, name: Digest::of(&["round", round]) };
                ops.push((key, Op::Count { span: Span::Sliding(crate::ROUND_MS), max: 1, amount: 1, soft: false }));
            }
            None => ops.extend(passage.probe_ops(case)),
        }
        // The narrowest first: a call that waits for one of its user's own must not sit on everyone's.
        slots.sort_by_key(|(limit, _)| {
            (std::cmp::Reverse(limit.per.len()), limit.shared.as_ref().unwrap_or(&limit.name))
        });
        let slots = slots.into_iter().map(|(limit, wanted)| (limit.name.as_str(), wanted)).collect();
        let asks = if case.is_presumed || is_charged { Ok(Vec::new()) } else { policy.asks(&vars) };
        let asks = asks.map_err(|(rule, fault)| Refusal::unevaluable(rule, &fault))?;
        let step = steps::step(case.id, "admit", ops);
        Ok(Self {
            step,
            limits,
            policy,
            tool,
            name,
            settlement,
            suspects,
            asks,
            is_unsure: false,
            follows_loss: false,
            doubt: None,
            strays: None,
            risk: Risk::default(),
            slots,
        })
    }

    pub(crate) async fn apply<'e>(
        &self,
        engine: &'e Engine,
        case: &Case<'_>,
        heard: &mut Heard,
    ) -> Result<Admitted<'e>, Stop> {
        if !self.follows_loss && engine.asks_after_loss(case) {
            return Err(Stop::Doubt);
        }
        let (answer, ledger) = engine.ask_ledger(case, |ledger| ledger.judge(&self.step, true), |_| true).await;
        let readings = self.read(answer, heard, Some(engine))?;
        let past = self.past(&readings);
        let was_failing = past.failures > 0;
        let mut alerts: Vec<_> =
            self.counts(&readings).filter_map(|(limit, op, reading)| alert(limit, op, reading)).collect();
        let doubt = self.judge(case, past, heard).ok().flatten().filter(|_| self.tool.provenance == Provenance::Alert);
        alerts.extend(doubt.map(|doubt| doubt.alert(self.name)));
        Ok(Admitted {
            spent: Spent(ledger, [Some(Arc::clone(&self.step)), None]),
            settlement: Settlement { was_failing, ..self.settlement.clone() },
            alerts,
            readings,
        })
    }

    /// Each limit that was charged, with what the ledger read for it.
    pub(crate) fn counts(&self, readings: &Readings) -> impl Iterator<Item = (&'a Limit, &Op, u64)> {
        let read = self.step.ops.iter().zip(readings).skip(self.turn_index() + 1);
        self.limits.iter().zip(read).map(|(&limit, ((_, op), &reading))| (limit, op, reading))
    }

    pub(crate) fn limit_names(&self) -> Vec<String> {
        let slots = self.slots.iter().map(|&(name, _)| name.into());
        self.limits.iter().map(|limit| limit.name.clone()).chain(slots).collect()
    }

    fn past(&self, readings: &Readings) -> Past {
        readings.get(self.turn_index()).copied().unwrap_or_default().into()
    }

    fn judge(&self, case: &Case, past: Past, heard: &mut Heard) -> Result<Option<Doubt>, Refusal> {
        heard.is_tainted = past.has(Past::TAINTED);
        self.suspects.as_ref().map_or(Ok(None), |suspects| suspects.judge(case, past, &mut heard.vouched))
    }

    fn turn_index(&self) -> usize {
        self.settlement.claim.is_some().into()
    }

    fn read(
        &self,
        answer: Result<(Verdict, Stamp), ledger::Error>,
        heard: &mut Heard,
        tripping: Option<&Engine>,
    ) -> Result<Readings, Stop> {
        let refused = match answer.map(|(verdict, stamp)| (verdict, heard.stamp = stamp).0) {
            Ok(Verdict::Applied(readings)) => return Ok(readings),
            Ok(Verdict::Refused(refused)) => refused,
            Ok(Verdict::Void) | Err(_) => return Err(Stop::Refused(Refusal::unavailable("ledger"))),
        };
        // One call that is too large by itself is no surge, and must not let its caller pause the tool for all.
        if let (Some(engine), Reason::Wait(_)) = (tripping, refused.reason)
            && let Some(limit) = self.limit(refused.op).filter(|limit| limit.on_exceed == OnExceed::OpenBreaker)
        {
            engine.breakers.trip(self.name, self.settlement.passage, &limit.name);
        }
        Err(match (refused.reason, &self.settlement.claim) {
            (Reason::Running, _) => Stop::Running,
            (Reason::Done, Some(claim)) => Stop::Done(claim.clone()),
            (Reason::Unknown, _) => Stop::Unknown,
            (Reason::Doubt, _) => Stop::Doubt,
            _ => Stop::Refused(self.explain(refused)),
        })
    }
}

fn turn(case: &Case, tool: &Tool, suspects: Option<&Suspects>) -> Turn {
    let (rules, name, key) = (&case.revision.policy.conversation, case.call.tool, case.revision.keys.fact_key());
    let digests = |run: &Vec<String>| run.iter().map(|name| Digest::of(&[name])).collect();
    let call = (!tool.poll || case.effect.writes()).then(|| canonical::call(key, name, &case.arguments));
    Turn {
        // From its admission on, which saves a second step, and is sooner than its result.
        taints: tool.returns != Returns::Trusted,
        is_sensitive: tool.is_sensitive && case.call.continues.is_none(),
        continues: case.call.continues.is_some() || tool.kind.is_relayed(),
        scrutiny: suspects.map(|suspects| suspects.scrutiny(case)),
        unless: call.filter(|_| case.effect.writes()),
        tool: Digest::of(&[name]),
        call: call.filter(|_| !tool.poll),
        idle_ms: case.conversation.idle_ms(),
        max_calls: rules.max_calls,
        max_tool_calls: tool.max_calls.as_ref().map(|&(max, _)| max),
        repeats: rules.repeats,
        cycles: rules.cycles,
        remember_tools: rules.longest_forbidden,
        forbidden_after: rules.forbidden_before.get(name).into_iter().flatten().map(digests).collect(),
        requires: tool.requires.iter().map(|it| canonical::fact(key, &it.tool, &case.arguments, &it.same)).collect(),
    }
}

fn limit_key(case: &Case, limit: &Limit, kind: &str) -> Key {
    Whose::of(case).key(kind, owner(&case.revision.policy.name, &limit.name, limit.shared.as_deref()), &limit.per)
}

fn alert(limit: &Limit, op: &Op, reading: u64) -> Option<String> {
    let exceeded = || format!("the limit `{}` is exceeded", limit.name);
    match *op {
        Op::Count { max, .. } if reading > max => Some(exceeded()),
        Op::Count { max, amount, .. } => {
            let share = limit.warn_at?;
            let reaches = |used: u64| used as f64 / max as f64 >= share;
            let crossed = reaches(reading) && !reaches(reading.saturating_sub(amount));
            crossed.then(|| format!("the limit `{}` is {:.0}% used", limit.name, share * 100.0))
        }
        _ => (reading == 1).then(exceeded),
    }
}
