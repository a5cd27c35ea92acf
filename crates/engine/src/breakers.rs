//! The engine's side of the breakers: it obeys their states and counts how calls end. Whoever
//! drives the state machines takes the counts and sets the states.

use std::sync::Arc;

use arc_swap::ArcSwap;
use breaker::{Ending, PROBES, PROBES_PER_USER, Report, Settings, Standings, State};
use foldhash::HashMap;
use ledger::{Digest, Key, Op, Span};
use parking_lot::Mutex;
use policy::Tool;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use crate::{Code, Refusal, case::Case, refusal::spoken};

/// Under a glob, callers choose the names of tools. More than this many between two reports go uncounted.
const MAX_REPORTS: usize = 4096;
const RECENT_CALLS: f64 = 20.0;

#[derive(Default)]
pub struct Breakers {
    standings: ArcSwap<Standings>,
    reports: Mutex<HashMap<String, Report>>,
    urgent: Notify,
    /// For each tool, the share of about its latest [`RECENT_CALLS`] that failed.
    error_rates: Mutex<HashMap<String, f64>>,
}

/// How a call got past its tool's breaker.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Passage {
    pub(crate) settings: Settings,
    epoch: u64,
    user: u64,
    is_probe: bool,
}

impl Breakers {
    pub fn set(&self, standings: Standings) {
        self.standings.store(Arc::new(standings));
    }

    /// What has been counted since this was last called, under each tool's name.
    pub fn take_reports(&self) -> Vec<(String, Report)> {
        let (reports, mut rates) = (Vec::from_iter(self.reports.lock().drain()), self.error_rates.lock());
        for (tool, report) in &reports {
            let (failures, calls) = report.calls.failures_of_all();
            if calls > 0 && (rates.contains_key(tool) || failures > 0 && rates.len() < MAX_REPORTS) {
                let (rate, weight) =
                    (rates.entry(tool.clone()).or_default(), (1.0 - 1.0 / RECENT_CALLS).powf(calls as f64));
                *rate = *rate * weight + failures as f64 / calls as f64 * (1.0 - weight);
            }
        }
        reports
    }

    pub(crate) fn error_percent(&self, tool: &str) -> u32 {
        self.error_rates.lock().get(tool).map_or(0, |rate| (rate * 100.0).round() as u32)
    }

    /// Waits for a report that should not wait for its batch.
    pub async fn urgent(&self) {
        self.urgent.notified().await;
    }

    pub(crate) fn pass(&self, case: &Case, tool: &Tool) -> Result<Passage, Refusal> {
        let (standings, user) = (self.standings.load(), case.conversation.key.tag.short());
        let (epoch, state) =
            standings.get(case.call.tool).map_or((0, &State::Closed), |it| (it.epoch, it.state.for_user(user)));
        if let State::Open { until_ms, .. } = *state {
            let now_ms = case.at_us.unsigned_abs() / 1000;
            return Err(open(case.call.tool, until_ms.map(|until| until.saturating_sub(now_ms).max(100))));
        }
        Ok(Passage { settings: tool.breaker, epoch, user, is_probe: *state != State::Closed })
    }

    pub(crate) fn count(&self, tool: &str, passage: Passage, ending: Ending) {
        self.amend(tool, passage, |report| {
            if passage.is_probe { &mut report.probes } else { &mut report.calls }.add(passage.user, ending);
        });
        if passage.is_probe {
            self.urgent.notify_one();
        }
    }

    /// The limit named `limit` wants the tool's breaker open.
    pub(crate) fn trip(&self, tool: &str, passage: Passage, limit: &str) {
        self.amend(tool, passage, |report| report.limit = Some(limit.into()));
        self.urgent.notify_one();
    }

    fn amend(&self, tool: &str, Passage { settings, epoch, .. }: Passage, amend: impl FnOnce(&mut Report)) {
        let mut reports = self.reports.lock();
        if reports.get(tool).map_or(reports.len() < MAX_REPORTS, |held| held.epoch < epoch) {
            reports.insert(tool.into(), Report::new(epoch, settings));
        }
        // A call that began before the latest change of state says nothing about the tool since.
        if let Some(report) = reports.get_mut(tool).filter(|report| report.epoch == epoch) {
            amend(report);
        }
    }
}

impl Passage {
    /// Probes are granted by the ledger, which makes them exact across the fleet without a trip to the
    /// control plane. The window is their deadline: if they are lost, it slides and grants more.
    pub(crate) fn probe_ops(&self, case: &Case) -> Vec<(Key, Op)> {
        if !self.is_probe {
            return Vec::new();
        }
        let name = Digest::of(&["probes", &case.revision.policy.name, case.call.tool, &self.epoch.to_string()]);
        let count =
            |max| Op::Count { span: Span::Sliding(self.settings.probe_deadline_ms), max, amount: 1, soft: false };
        vec![
            (Key { tag: name, name }, count(PROBES)),
            (Key { tag: case.conversation.key.tag, name }, count(PROBES_PER_USER)),
        ]
    }
}

/// Without `wait_ms`, it is open until an operator resets it.
pub(crate) fn open(tool: &str, wait_ms: Option<u64>) -> Refusal {
    let next = wait_ms.map_or_else(|| "do not retry".into(), |ms| format!("do not call it for {}", spoken(ms)));
    let refusal = Refusal::new(Code::BreakerOpen, "breaker", format!("`{tool}` is paused; {next}, and tell the user."));
    Refusal { retryable: wait_ms.is_some(), retry_after_ms: wait_ms, ..refusal }
}
