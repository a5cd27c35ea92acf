//! The local ledger as a state machine: a step and the time go in, a verdict comes out.

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::{bucket::Bucket, claim::Claim, conversation::Conversation, counter::Counter, pool::Pool};
use crate::{Digest, End, KEEP_MS, Key, Mode, Op, Readings, Reason, Refused, STEP_MEMORY_MS, Stamp, Step, Verdict};

const SWEEP_EVERY_MS: u64 = 30_000;

#[derive(Clone, Serialize, Deserialize)]
struct Remembered {
    at: u64,
    /// `None` is a tombstone.
    readings: Option<Readings>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct State {
    steps: HashMap<Digest, Remembered>,
    counters: HashMap<Key, Counter>,
    buckets: HashMap<Key, Bucket>,
    conversations: HashMap<Key, Conversation>,
    /// When each member was put there, and until when.
    rosters: HashMap<Key, HashMap<String, (u64, u64)>>,
    swept_at: u64,
    claims: HashMap<Key, Claim>,
    pools: HashMap<Key, Pool>,
    #[serde(skip)]
    order: u64,
    /// The steps since all was last swept, and when that was.
    #[serde(skip)]
    unswept: (usize, u64),
    /// For the inbox.
    #[serde(skip)]
    pub(super) mail: Vec<String>,
}

impl State {
    /// Returns the verdict, and whether the step must be run again to arrive at this state.
    pub(super) fn run(&mut self, mode: Mode, step: &Step, now: u64) -> (Verdict, bool) {
        let verdict = self.judge(mode, step, now);
        let changed = match &verdict {
            Verdict::Refused(Refused { op, reason: Reason::Wait(_) }) => match step.ops.get(*op) {
                Some((key, Op::Count { span, .. })) => {
                    self.counters.get_mut(key).is_some_and(|counter| counter.keep_for(*span))
                }
                _ => false,
            },
            verdict => mode != Mode::Peek && matches!(verdict, Verdict::Applied(_)),
        };
        (verdict, changed)
    }

    pub(super) fn stamp(&mut self, now: u64) -> Stamp {
        self.order = (self.order + 1).max(now * 1000);
        Stamp { order: self.order, ms: now }
    }

    fn judge(&mut self, mode: Mode, step: &Step, now: u64) -> Verdict {
        if now.abs_diff(self.swept_at) >= SWEEP_EVERY_MS {
            self.sweep(now);
        }
        if mode == Mode::Undo {
            let earlier = self.steps.insert(step.id, Remembered { at: now, readings: None });
            if let Some(Remembered { at, readings: Some(readings) }) = earlier {
                step.ops.iter().zip(readings).for_each(|((key, op), reading)| self.refund(key, op, reading, at, now));
            }
            return Verdict::Applied(Readings::new());
        }
        if let Some(earlier) = self.steps.get(&step.id) {
            return earlier.readings.clone().map_or(Verdict::Void, Verdict::Applied);
        }
        for (index, (key, op)) in step.ops.iter().enumerate() {
            if let Err(reason) = self.check(key, op, now) {
                return Verdict::Refused(Refused { op: index, reason });
            }
        }
        if mode == Mode::Peek {
            return Verdict::Applied(step.ops.iter().map(|(key, op)| self.look(key, op, now)).collect());
        }
        let readings: Readings = step.ops.iter().map(|(key, op)| self.commit(*key, op, now)).collect();
        self.steps.insert(step.id, Remembered { at: now, readings: Some(readings.clone()) });
        Verdict::Applied(readings)
    }

    pub(super) fn roster(&self, key: &Key, since_ms: u64) -> Vec<String> {
        let mut members =
            Vec::from_iter(self.rosters.get(key).into_iter().flatten().filter(|(_, (at, _))| *at >= since_ms));
        members.sort_by_key(|&(_, &(at, _))| std::cmp::Reverse(at));
        members.into_iter().take(crate::MAX_ROSTER).map(|(member, _)| member.clone()).collect()
    }

    pub(super) fn result(&self, key: &Key) -> Option<String> {
        self.claims.get(key)?.result.clone()
    }

    fn check(&self, key: &Key, op: &Op, now: u64) -> Result<(), Reason> {
        match *op {
            Op::Count { span, max, amount, soft: false } => {
                self.counters.get(key).unwrap_or(&Counter::default()).check(span, max, amount, now)
            }
            Op::Rate { per_ms, burst, soft: false } => {
                self.buckets.get(key).copied().unwrap_or_default().check(per_ms, burst, now)
            }
            Op::Turn(ref turn) => {
                let live = self.conversations.get(key).filter(|conversation| conversation.is_kept(now));
                live.unwrap_or(&Conversation::default()).check(turn, now)
            }
            Op::Claim { request, over_unknown, .. } => {
                self.claims.get(key).map_or(Ok(()), |claim| claim.check(request, over_unknown, now))
            }
            _ => Ok(()),
        }
    }

    fn look(&self, key: &Key, op: &Op, now: u64) -> u64 {
        match op {
            Op::Count { span, .. } => self.counters.get(key).map_or(0, |counter| counter.used(*span, now)),
            Op::Turn(turn) => {
                self.conversations.get(key).filter(|it| it.is_kept(now)).map_or(0, |it| it.past(turn, now).into())
            }
            _ => 0,
        }
    }

    fn commit(&mut self, key: Key, op: &Op, now: u64) -> u64 {
        match *op {
            Op::Count { span, amount, .. } => {
                return self.counters.entry(key).or_default().add(span, amount, now);
            }
            Op::Rate { per_ms, burst, .. } => {
                return (!self.buckets.entry(key).or_default().take(per_ms, burst, now)).into();
            }
            Op::Turn(ref turn) => return self.conversation(key, now).take(turn, now).into(),
            Op::Untaint {} => self.conversation(key, now).untaint(),
            Op::Learn { marks, ref words, by_user } => self.conversation(key, now).learn(marks, words, by_user, now),
            Op::Refusal { idle_ms, max_refusals, stop } => {
                return self.conversation(key, now).refuse(idle_ms, max_refusals, stop, now) as u64;
            }
            Op::Resume { since_ms } => return self.conversation(key, now).resume(since_ms).into(),
            Op::Success { tool, ref facts } => self.conversation(key, now).succeed(tool, facts),
            Op::Failure { tool, max_failures, cool_down_ms } => {
                self.conversation(key, now).fail(tool, max_failures, now + cool_down_ms);
            }
            Op::Claim { owner, request, lease_ms, keep_ms, .. } => {
                let was_unknown = self.claims.get(&key).is_some_and(|claim| now < claim.expires);
                let (running_until, expires) = (now + lease_ms, now + lease_ms + keep_ms);
                self.claims.insert(key, Claim { owner, request, running_until, expires, was_unknown, result: None });
            }
            Op::Conclude { owner, keep_ms, ref end } => {
                self.claims.entry(key).and_modify(|claim| claim.conclude(owner, keep_ms, end, now));
            }
            Op::Enter { ref holder, max, queue_size, priority } => {
                let pool = self.pools.entry(key).or_default();
                return pool.enter(holder, (max, queue_size, priority), now, &mut self.mail) as u64;
            }
            Op::Hold { ref holder, lease_ms } => self.pools.entry(key).or_default().hold(holder, lease_ms, now),
            Op::Leave { ref holder, max } => self.pools.entry(key).or_default().leave(holder, max, now, &mut self.mail),
            Op::Enrol { ref member, keep_ms } => {
                _ = self.rosters.entry(key).or_default().insert(member.clone(), (now, now + keep_ms))
            }
            Op::Amend { span, at_ms, back, more } => {
                let counter = self.counters.entry(key).or_default();
                counter.refund(span, back, at_ms);
                return if more > 0 { counter.add(span, more, now) } else { counter.used(span, now) };
            }
            Op::Now {} => return now,
            Op::Keep { ref text, keep_ms } => {
                let (owner, result) = (key.name, Some(text.clone()));
                self.claims.insert(
                    key,
                    Claim {
                        owner,
                        request: owner,
                        running_until: 0,
                        expires: now + keep_ms,
                        was_unknown: false,
                        result,
                    },
                );
            }
        }
        0
    }

    fn refund(&mut self, key: &Key, op: &Op, reading: u64, charged_at: u64, now: u64) {
        match *op {
            Op::Count { span, amount, .. } => {
                self.counters.get_mut(key).into_iter().for_each(|counter| counter.refund(span, amount, charged_at));
            }
            Op::Rate { per_ms, .. } if reading == 0 => {
                self.buckets.get_mut(key).into_iter().for_each(|bucket| bucket.refund(per_ms, charged_at, now));
            }
            Op::Turn(ref turn) => self.conversation(*key, now).give_back(turn),
            Op::Claim { owner, keep_ms, .. } => {
                self.claims.entry(*key).and_modify(|claim| claim.conclude(owner, keep_ms, &End::Released, now));
            }
            _ => {}
        }
    }

    fn conversation(&mut self, key: Key, now: u64) -> &mut Conversation {
        let conversation = self.conversations.entry(key).or_default();
        if !conversation.is_kept(now) {
            *conversation = Conversation::new(now);
        }
        conversation
    }

    fn sweep(&mut self, now: u64) {
        (self.swept_at, self.unswept.0) = (now, self.unswept.0 + self.steps.len());
        self.steps.retain(|_, step| now < step.at + STEP_MEMORY_MS);
        self.steps.shrink_to(4 * self.steps.len() + 1024);
        // On a virtual clock a day passes in seconds, and sweeps must cost no more than the steps between them.
        let held = self.counters.len() + self.conversations.len() + self.claims.len();
        if self.unswept.0 + 1024 < held && now.abs_diff(self.unswept.1) < KEEP_MS {
            return;
        }
        self.unswept = (0, now);
        self.counters.retain(|_, counter| now < counter.expires);
        self.buckets.retain(|_, bucket| now < bucket.expires);
        self.conversations.retain(|_, conversation| conversation.is_kept(now));
        self.rosters.values_mut().for_each(|roster| roster.retain(|_, (_, until)| now < *until));
        self.claims.retain(|_, claim| now < claim.expires);
        self.pools.retain(|_, pool| now < pool.expires + STEP_MEMORY_MS);
    }
}
