//! Enforcers' counts travel to the leader, which sums them in memory. Only a change of state enters
//! the log, so a new leader starts counting afresh.

use std::time::Duration;

use breaker::{Breaker, Report, Standing};
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, mpsc},
    time::{Instant, timeout},
};

use crate::{
    Control,
    errands::Errand,
    now_ms,
    state::{Change, State},
};

/// With nothing to report, the leader is still asked this often whether it has its quorum.
const REPORT_EVERY: Duration = Duration::from_millis(200);
/// So long without an answer from a leader, and enforcers are told to fend for themselves.
const QUORUM_LOST_AFTER: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_millis(50);
/// Under a glob, callers choose the names of tools.
const MAX_MACHINES: usize = 50_000;

/// A report, under its policy and tool.
pub(crate) type Reported = (String, String, Report);

pub(crate) struct Breakers {
    pub(crate) inbox: mpsc::Sender<Reported>,
    reported: tokio::sync::Mutex<mpsc::Receiver<Reported>>,
    /// On the leader.
    machines: Mutex<HashMap<(String, String), Machine>>,
    has_proposal: Notify,
}

struct Machine {
    breaker: Breaker,
    next: Option<breaker::State>,
}

impl Default for Breakers {
    fn default() -> Self {
        let (inbox, reported) = mpsc::channel(16_384);
        Self { inbox, reported: reported.into(), machines: Mutex::default(), has_proposal: Notify::new() }
    }
}

impl Breakers {
    /// On the leader.
    pub(crate) fn take(&self, state: &State, reports: Vec<Reported>) {
        let (mut machines, now) = (self.machines.lock(), now_ms());
        for (policy, tool, report) in reports {
            let name = (policy, tool);
            if machines.len() < MAX_MACHINES || machines.contains_key(&name) {
                let machine = current(&mut machines, state, name);
                machine.next = machine.next.take().or_else(|| machine.breaker.on_report(&report, now));
                if machine.next.is_some() {
                    self.has_proposal.notify_one();
                }
            }
        }
    }

    /// The changes of state that are due. Each stays due until it is committed.
    fn proposals(&self, state: &State) -> Vec<Change> {
        let (mut machines, now) = (self.machines.lock(), now_ms());
        for (policy, standings) in &state.breakers {
            standings.keys().for_each(|tool| _ = current(&mut machines, state, (policy.clone(), tool.clone())));
        }
        machines.retain(|_, machine| machine.next.is_some() || !machine.breaker.is_idle(now));
        let due = machines.iter().filter_map(|((policy, tool), Machine { breaker, next })| {
            let state = next.clone().or_else(|| breaker.on_tick(now))?;
            Some(Change::Breaker {
                policy: policy.clone(),
                tool: tool.clone(),
                from_epoch: Some(breaker.standing.epoch),
                state,
            })
        });
        due.collect()
    }
}

/// The machine of a tool, made anew if the committed state has moved on.
fn current<'a>(
    machines: &'a mut HashMap<(String, String), Machine>,
    state: &State,
    name: (String, String),
) -> &'a mut Machine {
    let standing = state.breakers.get(&name.0).and_then(|standings| standings.get(&name.1));
    let fresh = || Machine { breaker: Breaker::new(standing.cloned().unwrap_or_default()), next: None };
    let machine = machines.entry(name).or_insert_with(fresh);
    if machine.breaker.standing.epoch != standing.map_or(0, |standing: &Standing| standing.epoch) {
        *machine = fresh();
    }
    machine
}

impl Control {
    /// Never returns.
    pub(crate) async fn report_to_leader_forever(&self) {
        let (mut reported, mut answered_at) = (self.breakers.reported.lock().await, None::<Instant>);
        let mut leaders_index = 0;
        loop {
            let mut reports = Vec::new();
            timeout(if self.views.has_quorum() { REPORT_EVERY } else { TICK }, reported.recv_many(&mut reports, 4096))
                .await
                .ok();
            if let Ok(index) = self.try_at_leader(Errand::Report(self.group.own.id, reports)).await {
                // A node that can reach the leader, but that the log does not reach, is cut off all the same.
                answered_at = (self.group.current().index >= leaders_index).then(Instant::now).or(answered_at);
                leaders_index = index;
            }
            let has_quorum = answered_at.is_some_and(|at| at.elapsed() < QUORUM_LOST_AFTER);
            match (self.views.has_quorum(), has_quorum) {
                (false, true) => tracing::info!("in touch with a quorum of the cluster"),
                (true, false) => {
                    tracing::warn!("cut off from the cluster: halts given here are provisional, and cannot be lifted")
                }
                _ => {}
            }
            self.views.set_quorum(has_quorum);
        }
    }

    /// What the leader does unasked. Never returns.
    pub(crate) async fn lead_forever(&self) {
        loop {
            timeout(TICK, self.breakers.has_proposal.notified()).await.ok();
            if !self.group.leads() {
                self.breakers.machines.lock().clear();
                continue;
            }
            let state = self.group.current();
            for change in
                state.is_untidy(now_ms()).then_some(Change::Tidy).into_iter().chain(self.breakers.proposals(&state))
            {
                let outcome = self.commit(change.clone()).await.map(|committed| committed.outcome);
                if let (Ok(outcome), Change::Breaker { policy, tool, state, .. }) = (outcome, change) {
                    if outcome.is_ok() {
                        self.audit.note("pawlgate", "breaker", format!("`{tool}` of `{policy}` is {state}"), "");
                        if matches!(state, breaker::State::Open { .. }) {
                            self.audit.alert(&policy, format!("the breaker of `{tool}` is {state}"));
                        }
                    } else {
                        self.breakers.machines.lock().remove(&(policy, tool));
                    }
                }
            }
        }
    }
}
