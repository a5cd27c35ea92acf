use foldhash::HashMap;
use indexmap::IndexSet;
use serde::{Deserialize, Serialize};

use crate::{Digest, Gate, KEEP_MS, MAX_FACTS, MAX_TOOLS, Past, Reason, Standing, Turn, Words};

/// Calls and tools kept beyond what the checks need, so that an undo leaves enough.
const SPARE: usize = 4;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Conversation {
    last_call: u64,
    learnt_at: u64,
    stopped_at: Option<u64>,
    caps: Caps,
    facts: IndexSet<Digest>,
    /// The calls that taint it, and those that are sensitive.
    tainting: u64,
    sensitive: u64,
    marks: u8,
    vouched: Words,
    said: Words,
}

/// What starts afresh after idling or a resume.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Caps {
    calls: u64,
    refusals: u64,
    latest_calls: Vec<Digest>,
    latest_tools: Vec<Digest>,
    tools: HashMap<Digest, ToolUse>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct ToolUse {
    calls: u64,
    failures: u64,
    refused_until: u64,
}

impl Conversation {
    pub(super) fn new(now: u64) -> Self {
        Self { last_call: now, ..Self::default() }
    }

    pub(super) fn is_kept(&self, now: u64) -> bool {
        now < self.last_call.max(self.learnt_at) + KEEP_MS
    }

    pub(super) fn check(&self, turn: &Turn, now: u64) -> Result<(), Reason> {
        let fresh = Caps::default();
        let caps = if self.has_idled(turn.idle_ms, now) { &fresh } else { &self.caps };
        let known = caps.tools.get(&turn.tool);
        let tool = known.copied().unwrap_or_default();
        if self.stopped_at.is_some() {
            Err(Reason::Stopped)
        } else if turn.continues {
            Ok(())
        } else if turn.max_calls.is_some_and(|max| caps.calls >= max) {
            Err(Reason::Calls)
        } else if now < tool.refused_until {
            Err(Reason::Failing(tool.refused_until - now))
        } else if turn.max_tool_calls.is_some_and(|max| tool.calls >= max)
            || known.is_none() && caps.tools.len() >= MAX_TOOLS
        {
            Err(Reason::ToolCalls)
        } else if let Some(index) = turn.requires.iter().position(|fact| !self.facts.contains(fact)) {
            Err(Reason::Missing(index))
        } else if let Some(index) = turn.forbidden_after.iter().position(|run| caps.latest_tools.ends_with(run)) {
            Err(Reason::Sequence(index))
        } else if turn.unless.is_some_and(|fact| self.facts.contains(&fact)) {
            Err(Reason::Unknown)
        } else {
            turn.call.map_or(Ok(()), |call| check_loops(&caps.latest_calls, call, turn))?;
            let is_in_doubt = match turn.scrutiny.as_ref().map(|scrutiny| scrutiny.gate) {
                Some(Gate::Always) => self.is_tainted(),
                Some(Gate::IfUnvouched) => self.past(turn, now).unvouched != 0,
                _ => false,
            };
            if is_in_doubt { Err(Reason::Doubt) } else { Ok(()) }
        }
    }

    pub(super) fn past(&self, turn: &Turn, now: u64) -> Past {
        let tool = self.caps.tools.get(&turn.tool).filter(|_| !self.has_idled(turn.idle_ms, now));
        let values = turn.scrutiny.iter().filter(|_| self.is_tainted()).flat_map(|scrutiny| &scrutiny.values);
        let is_vouched = |(by_user, forms): &(bool, Vec<String>)| {
            forms.iter().any(|form| self.said.vouch_for(form) || !by_user && self.vouched.vouch_for(form))
        };
        Past {
            failures: tool.map_or(0, |tool| tool.failures.min(255) as u8),
            marks: self.marks | u8::from(self.is_tainted()),
            sensitive_calls: self.sensitive.min(255) as u8,
            unvouched: values
                .enumerate()
                .fold(0, |bits, (index, value)| bits | u32::from(!is_vouched(value)) << index.min(Past::LAST_BIT)),
        }
    }

    pub(super) fn learn(&mut self, marks: u8, words: &Words, by_user: bool, now: u64) {
        // What is learnt must last as long as if a call had come, and must not keep the caps from starting afresh.
        self.learnt_at = now.max(self.learnt_at);
        let has_forgotten = if by_user { &mut self.said } else { &mut self.vouched }.append(words, by_user);
        self.marks |= marks | if has_forgotten { Past::FORGOT } else { 0 };
    }

    pub(super) fn untaint(&mut self) {
        self.tainting = self.tainting.saturating_sub(1);
    }

    fn is_tainted(&self) -> bool {
        self.tainting > 0 || self.marks & Past::TAINTED != 0
    }

    pub(super) fn take(&mut self, turn: &Turn, now: u64) -> Past {
        let past = self.past(turn, now);
        self.tainting += u64::from(turn.taints);
        self.sensitive += u64::from(turn.is_sensitive);
        self.touch(turn.idle_ms, now);
        let caps = &mut self.caps;
        if turn.continues {
            return past;
        }
        caps.calls += 1;
        if let Some(call) = turn.call {
            remember(&mut caps.latest_calls, call, turn.repeats.max(4 * turn.cycles));
        }
        if turn.remember_tools > 0 {
            remember(&mut caps.latest_tools, turn.tool, turn.remember_tools);
        }
        caps.tools.entry(turn.tool).or_default().calls += 1;
        past
    }

    pub(super) fn give_back(&mut self, turn: &Turn) {
        self.tainting = self.tainting.saturating_sub(turn.taints.into());
        self.sensitive = self.sensitive.saturating_sub(turn.is_sensitive.into());
        let caps = &mut self.caps;
        if turn.continues {
            return;
        }
        caps.calls = caps.calls.saturating_sub(1);
        caps.tools.entry(turn.tool).and_modify(|tool| tool.calls = tool.calls.saturating_sub(1));
        let tool = (turn.remember_tools > 0).then_some(turn.tool);
        for (latest, digest) in [(&mut caps.latest_calls, turn.call), (&mut caps.latest_tools, tool)] {
            if let Some(index) = latest.iter().rposition(|&held| Some(held) == digest) {
                latest.remove(index);
            }
        }
    }

    pub(super) fn refuse(&mut self, idle_ms: Option<u64>, max_refusals: Option<u64>, stop: bool, now: u64) -> Standing {
        self.touch(idle_ms, now);
        self.caps.refusals += 1;
        if self.stopped_at.is_some() {
            Standing::Stopped
        } else if stop || max_refusals.is_some_and(|max| self.caps.refusals > max) {
            self.stopped_at = Some(now);
            Standing::JustStopped
        } else {
            Standing::Live
        }
    }

    pub(super) fn succeed(&mut self, tool: Digest, facts: &[Digest]) {
        self.caps.tools.entry(tool).and_modify(|tool| tool.failures = 0);
        for fact in facts {
            self.facts.shift_remove(fact);
            self.facts.insert(*fact);
        }
        self.facts.drain(..self.facts.len().saturating_sub(MAX_FACTS));
    }

    pub(super) fn fail(&mut self, tool: Digest, max_failures: u64, cool_until: u64) {
        self.caps.tools.entry(tool).and_modify(|tool| {
            tool.failures += 1;
            if tool.failures >= max_failures {
                (tool.failures, tool.refused_until) = (0, cool_until);
            }
        });
    }

    pub(super) fn resume(&mut self, since_ms: u64) -> bool {
        let resumed = self.stopped_at.take_if(|at| *at >= since_ms).is_some();
        if resumed {
            self.caps = Caps::default();
        }
        resumed
    }

    fn has_idled(&self, idle_ms: Option<u64>, now: u64) -> bool {
        idle_ms.is_some_and(|idle| now >= self.last_call + idle)
    }

    fn touch(&mut self, idle_ms: Option<u64>, now: u64) {
        if self.has_idled(idle_ms, now) {
            self.caps = Caps::default();
        }
        self.last_call = now.max(self.last_call);
    }
}

fn remember(latest: &mut Vec<Digest>, digest: Digest, needed: u32) {
    latest.push(digest);
    latest.drain(..latest.len().saturating_sub(needed as usize + SPARE));
}

fn check_loops(latest: &[Digest], call: Digest, turn: &Turn) -> Result<(), Reason> {
    let newest_first = || std::iter::once(&call).chain(latest.iter().rev());
    // Whether `call` begins another lap after `laps` whole ones of `period` calls.
    let goes_round = |period: usize, laps: u32| {
        let matching = newest_first().zip(newest_first().skip(period)).take_while(|(a, b)| a == b).count();
        matching + period > period * laps as usize
    };
    if goes_round(1, turn.repeats) {
        return Err(Reason::Repeats);
    }
    // One call over and over has every period, and is judged by `repeats` alone.
    let varies = |period: usize| newest_first().take(period).any(|&other| other != call);
    if (2..=4).any(|period| varies(period) && goes_round(period, turn.cycles)) { Err(Reason::Cycles) } else { Ok(()) }
}
