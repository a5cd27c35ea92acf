//! A circuit breaker as a state machine: reports and the time go in, a new state may come out.
//!
//! It does not change its own state. The Raft leader commits what it proposes, and an enforcer that
//! is cut off takes it at once; either then goes on with a new [`Breaker`] in that state.

mod state;
mod tally;
#[cfg(test)]
mod tests;
mod window;

use std::time::Duration;

use serde::{Deserialize, Serialize};
pub use state::{Cause, Standing, Standings, State};
pub use tally::{Ending, Tally};
use window::Window;

/// How many calls a half-open breaker lets through within one deadline, across the fleet.
pub const PROBES: u64 = 3;
/// So that no one user can use up all the probes. This many successes close the breaker.
pub const PROBES_PER_USER: u64 = 2;
/// Error results are ordinary, so by default only this share of them says that a tool is broken.
const ERROR_RATE: f64 = 0.9;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub failure_rate: f64,
    pub min_calls: u64,
    pub window_ms: u64,
    pub cool_down_ms: u64,
    pub count_errors: bool,
    /// By then a probe has ended or is lost.
    pub probe_deadline_ms: u64,
}

impl Default for Settings {
    fn default() -> Self {
        let (window_ms, cool_down_ms) = (120_000, 300_000);
        Self { failure_rate: 0.2, min_calls: 20, window_ms, cool_down_ms, count_errors: false, probe_deadline_ms: 0 }
    }
}

impl Settings {
    pub fn for_timeout(self, timeout: Duration) -> Self {
        Self { probe_deadline_ms: timeout.as_millis() as u64 + 1000, ..self }
    }
}

/// How some calls to one tool ended, at one enforcer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    /// Of the [`Standing`] under which they began.
    pub epoch: u64,
    pub settings: Settings,
    pub calls: Tally,
    pub probes: Tally,
    /// A limit with `on_exceed: open_breaker` that was exceeded.
    pub limit: Option<String>,
}

impl Report {
    pub fn new(epoch: u64, settings: Settings) -> Self {
        Self { epoch, settings, calls: Tally::default(), probes: Tally::default(), limit: None }
    }
}

pub struct Breaker {
    pub standing: Standing,
    window: Window,
    probes: Tally,
    /// When the first probe's fellows are overdue, and the cool-down that then applies.
    probes_due_ms: Option<(u64, u64)>,
}

impl Breaker {
    pub fn new(standing: Standing) -> Self {
        Self { standing, window: Window::default(), probes: Tally::default(), probes_due_ms: None }
    }

    pub fn on_report(&mut self, report: &Report, now_ms: u64) -> Option<State> {
        let settings = &report.settings;
        let is_counting =
            matches!(self.standing.state, State::Closed | State::Open { cause: Cause::OneUser { .. }, .. });
        let cause = match (&self.standing.state, &report.limit) {
            _ if report.epoch != self.standing.epoch => None,
            (_, None) if is_counting => {
                self.window.add(&report.calls, settings, now_ms);
                self.judge_calls(settings)
            }
            (State::Open { .. }, _) if !is_counting => None,
            (_, Some(limit)) => Some(Cause::Limit(limit.clone())),
            (state, None) => {
                let errors_count = settings.count_errors || matches!(state.cause(), Some(Cause::Errors { .. }));
                self.probes.merge(&if errors_count {
                    report.probes.clone()
                } else {
                    report.probes.with_errors_as_answers()
                });
                let total = self.probes.total();
                if total.ok >= PROBES_PER_USER {
                    return Some(State::Closed);
                }
                let due = (total.calls() > 0).then_some((now_ms + settings.probe_deadline_ms, settings.cool_down_ms));
                self.probes_due_ms = self.probes_due_ms.or(due);
                // One user's failed probes wait for the deadline, in case another's succeeds.
                state.cause().filter(|_| self.probes.failing_users() > 1).cloned()
            }
        };
        cause.map(|cause| State::Open { cause, until_ms: Some(now_ms + settings.cool_down_ms) })
    }

    pub fn on_tick(&self, now_ms: u64) -> Option<State> {
        match (&self.standing.state, self.probes_due_ms) {
            (State::Open { until_ms, .. }, _) if until_ms.is_none_or(|until| now_ms < until) => None,
            (State::Open { cause: Cause::OneUser { .. }, .. }, _) => Some(State::Closed),
            (State::Open { cause, .. }, _) => Some(State::HalfOpen { cause: cause.clone() }),
            // A quiet tool may get no more probes.
            (State::HalfOpen { cause }, Some((due, cool_down_ms))) if now_ms >= due => {
                Some(match self.probes.total().ok {
                    0 => State::Open { cause: cause.clone(), until_ms: Some(now_ms + cool_down_ms) },
                    _ => State::Closed,
                })
            }
            _ => None,
        }
    }

    /// Whether it holds nothing that a new one in its state would not.
    pub fn is_idle(&self, now_ms: u64) -> bool {
        self.standing.state == State::Closed && self.window.is_empty_at(now_ms)
    }

    fn judge_calls(&self, settings: &Settings) -> Option<Cause> {
        let total = self.window.total();
        let (calls, error_rate) =
            (total.calls(), if settings.count_errors { settings.failure_rate } else { ERROR_RATE });
        let (too_many_faults, too_many_errors) =
            (total.faults_reach(settings.failure_rate), total.failures_reach(error_rate));
        if calls < settings.min_calls || !(too_many_faults || too_many_errors) {
            return None;
        }
        let users = self.window.merged();
        if too_many_faults {
            let (user, rest) = users.without_worst(|counts| counts.faults);
            let blamed =
                if let Some(Cause::OneUser { user, .. }) = self.standing.state.cause() { Some(*user) } else { None };
            // It takes two witnesses to tell an outage from a provocation.
            if rest.faults_reach(settings.failure_rate) || blamed.is_some_and(|blamed| blamed != user) {
                return Some(Cause::Faults { failed: total.faults, calls });
            }
            if blamed.is_none() {
                return Some(Cause::OneUser { user, failed: total.faults - rest.faults });
            }
        }
        // Anyone can provoke errors at will, so the others' must suffice.
        let (_, rest) = users.without_worst(tally::Counts::failures);
        let others_suffice = rest.calls() >= settings.min_calls.div_ceil(2) && rest.failures_reach(error_rate);
        (too_many_errors && others_suffice).then_some(Cause::Errors { failed: total.failures(), calls })
    }
}
