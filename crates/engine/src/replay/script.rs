//! Plays calls one after another, as a scenario or a transcript has them. Nothing is known of what they met
//! before, so breakers run here too.

use std::{sync::Arc, time::Duration};

use api::KeptResult;
use breaker::{Breaker, Standing};
use foldhash::HashMap;
use policy::Policy;

use super::{
    Ruling,
    rehearsal::{Given, Rehearsal, Tried, at_once},
};
use crate::{Call, Reach, Status};

pub struct Script {
    rehearsal: Rehearsal,
    breakers: HashMap<String, Breaker>,
    now_us: i64,
}

/// What the tool does if it is called.
pub enum Answer<'a> {
    Text { text: &'a str, is_error: bool },
    None(Reach),
}

impl Script {
    pub fn new(policy: Arc<Policy>) -> Result<Self, identity::Error> {
        Ok(Self { rehearsal: Rehearsal::new(policy)?, breakers: HashMap::default(), now_us: 0 })
    }

    /// Forgets all that has happened, and sets the clock.
    pub fn restart(&mut self, now_us: i64) {
        *self = Self { rehearsal: self.rehearsal.fork(false), breakers: HashMap::default(), now_us: now_us.max(0) };
        self.wait(Duration::ZERO);
    }

    pub fn wait(&mut self, time: Duration) {
        self.now_us += time.as_micros() as i64;
        self.rehearsal.set_time(self.now_ms());
        self.drive_breakers();
    }

    /// The user of `call`'s conversation says something.
    pub fn say(&self, call: &Call, message: &str) {
        at_once(self.rehearsal.engine.observe(&self.rehearsal.revision, call, message)).ok();
    }

    /// `is_approved` is what a person says if one is asked.
    pub fn call(&mut self, call: &Call, answer: Answer, is_approved: bool) -> Ruling {
        let given = Given {
            at_us: self.now_us,
            unknown: &[],
            vouched: &Default::default(),
            error_percent: None,
            was_flagged: false,
            had_mask: false,
            is_astray: false,
            is_approved,
            has_run: true,
        };
        let Tried { mut ruling, ticket, to_count } = self.rehearsal.decide(call, given);
        to_count.into_iter().for_each(|refusal| self.rehearsal.count(*refusal, &mut ruling));
        match (ticket, answer) {
            (Some(ticket), Answer::Text { text, is_error }) => {
                let result = KeptResult::raw(text.to_owned(), is_error);
                ruling = self
                    .rehearsal
                    .close(*ticket, if is_error { Status::Error } else { Status::Ok }, result)
                    .unwrap_or(ruling);
            }
            (Some(ticket), Answer::None(reach)) => self.rehearsal.fail(*ticket, reach, ""),
            (None, _) => {}
        }
        self.drive_breakers();
        ruling
    }

    /// A result as the model would be shown it.
    pub fn shown(&self, tool: &str, text: &str) -> String {
        let revision = &self.rehearsal.revision;
        revision.clean_history(revision.policy.tool(tool), tool, text).unwrap_or_else(|| text.into())
    }

    fn now_ms(&self) -> u64 {
        self.now_us.unsigned_abs() / 1000
    }

    fn drive_breakers(&mut self) {
        let (now_ms, shared) = (self.now_ms(), &self.rehearsal.engine.breakers);
        let mut changes = Vec::new();
        for (tool, report) in shared.take_reports() {
            let breaker = self.breakers.entry(tool.clone()).or_insert_with(|| Breaker::new(Standing::default()));
            changes.extend(breaker.on_report(&report, now_ms).map(|state| (tool, state)));
        }
        changes
            .extend(self.breakers.iter().filter_map(|(tool, breaker)| Some((tool.clone(), breaker.on_tick(now_ms)?))));
        if changes.is_empty() {
            return;
        }
        for (tool, state) in changes {
            let epoch = self.breakers.get(&tool).map_or(0, |breaker| breaker.standing.epoch) + 1;
            self.breakers.insert(tool, Breaker::new(Standing { state, since_ms: now_ms, epoch }));
        }
        shared.set(self.breakers.iter().map(|(tool, breaker)| (tool.clone(), breaker.standing.clone())).collect());
    }
}
