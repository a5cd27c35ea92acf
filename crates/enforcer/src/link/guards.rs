//! Halts, revocations and breakers, as the Raft group last had them, and the breakers that this node
//! runs by itself while it cannot reach the group.

use std::{convert::Infallible, sync::Arc, time::Duration};

use api::now_ms;
use api::{Guards, sync_request::Message};
use breaker::{Breaker, Cause, Report, Standing, Standings, State};
use foldhash::HashMap;
use gateway::Gateway;
use parking_lot::Mutex;
use tokio::time::timeout;

use super::Outbox;

/// Counts are reported in batches. With a commit, this is how long a failing tool's breaker takes to open.
const REPORT_EVERY: Duration = Duration::from_millis(50);
const LEADERS_TIME_MS: u64 = 2000;

pub(super) struct Guarding {
    gateway: Arc<Gateway>,
    held: Mutex<Held>,
}

#[derive(Default)]
struct Held {
    /// The group and log index of the committed state in force.
    position: (u64, u64),
    committed_halts: Vec<api::Halt>,
    provisional_halts: Vec<String>,
    shared: Standings,
    /// These go before `shared`.
    own: HashMap<String, Breaker>,
    /// The stream, while the control node at its end is in touch with a leader.
    to_leader: Option<Outbox>,
}

impl Guarding {
    pub(super) fn new(gateway: Arc<Gateway>) -> Self {
        Self { gateway, held: Mutex::default() }
    }

    pub(super) fn provisional_halts(&self) -> Vec<String> {
        self.held.lock().provisional_halts.clone()
    }

    pub(super) fn position(&self) -> (u64, u64) {
        self.held.lock().position
    }

    pub(super) fn is_cut_off(&self) -> bool {
        self.held.lock().to_leader.is_none()
    }

    pub(super) fn lose_link(&self) {
        self.held.lock().to_leader = None;
    }

    /// Returns the keyring, unless the control node lags behind what this node already holds.
    pub(super) fn apply(&self, guards: Guards, outbox: &Outbox) -> serde_json::Result<Option<String>> {
        let (mut held, engine) = (self.held.lock(), &self.gateway.engine);
        let (provisional, committed): (Vec<_>, _) = guards.halts.into_iter().partition(|halt| halt.provisional);
        let is_current = (guards.group, guards.index) >= held.position;
        if is_current {
            held.shared = serde_json::from_str(&guards.breakers)?;
            (held.position, held.committed_halts) = ((guards.group, guards.index), committed);
            if let Some(revoked) = guards.revoked {
                engine.set_revoked(
                    revoked.fingerprints.iter().filter_map(|hex| Some(blake3::Hash::from_hex(hex).ok()?.into())),
                );
            }
        }
        engine.set_halts([provisional, held.committed_halts.clone()].concat());
        (held.provisional_halts, held.to_leader) =
            (guards.provisional_halts, guards.has_quorum.then(|| outbox.clone()));
        held.drop_overruled();
        engine.breakers().set(held.standings());
        Ok(is_current.then_some(guards.keyring))
    }

    pub(super) async fn report_forever(&self) -> Infallible {
        let breakers = self.gateway.engine.breakers();
        loop {
            timeout(REPORT_EVERY, breakers.urgent()).await.ok();
            let (reports, mut held) = (breakers.take_reports(), self.held.lock());
            if let (Some(outbox), Ok(json)) =
                (held.to_leader.as_ref().filter(|_| !reports.is_empty()), serde_json::to_string(&reports))
            {
                outbox.try_send(Message::BreakerReports(json)).ok();
            }
            if held.run_own(&reports, now_ms()) || held.to_leader.is_some() && !held.own.is_empty() {
                held.drop_overruled();
                breakers.set(held.standings());
            }
        }
    }
}

impl Held {
    /// Returns whether a breaker changed its state.
    fn run_own(&mut self, reports: &[(String, Report)], now_ms: u64) -> bool {
        let (is_cut_off, mut changes) = (self.to_leader.is_none(), Vec::new());
        for (tool, report) in reports {
            // An exceeded limit takes effect here at once, without waiting for the leader.
            if is_cut_off || report.limit.is_some() || self.own.contains_key(tool) {
                changes.extend(self.own_breaker(tool).on_report(report, now_ms).map(|state| (tool.clone(), state)));
            }
        }
        if is_cut_off {
            let tripped: Vec<_> =
                self.shared.iter().filter(|(_, it)| it.state != State::Closed).map(|(tool, _)| tool.clone()).collect();
            tripped.iter().for_each(|tool| _ = self.own_breaker(tool));
        }
        changes.extend(self.own.iter().filter_map(|(tool, breaker)| Some((tool.clone(), breaker.on_tick(now_ms)?))));
        for (tool, state) in &changes {
            tracing::warn!(tool = tool.as_str(), "on this node, the tool's breaker is now {state}");
            let breaker = self.own_breaker(tool);
            *breaker = Breaker::new(Standing { state: state.clone(), since_ms: now_ms, ..breaker.standing });
        }
        self.own.retain(|tool, breaker| {
            !breaker.is_idle(now_ms) || self.shared.get(tool).is_some_and(|it| it.state != State::Closed)
        });
        !changes.is_empty()
    }

    fn own_breaker(&mut self, tool: &str) -> &mut Breaker {
        self.own.entry(tool.into()).or_insert_with(|| Breaker::new(self.shared.get(tool).cloned().unwrap_or_default()))
    }

    /// Any later word from the group overrules this node. In touch with it, the node keeps only what a
    /// limit has just opened, for the moment that the leader takes to do the same.
    fn drop_overruled(&mut self) {
        self.own.retain(|tool, Breaker { standing, .. }| {
            let is_fresh = matches!(standing.state.cause(), Some(Cause::Limit(_)))
                && now_ms() < standing.since_ms + LEADERS_TIME_MS;
            standing.epoch == self.shared.get(tool).map_or(0, |shared| shared.epoch)
                && (self.to_leader.is_none() || is_fresh)
        });
    }

    fn standings(&self) -> Standings {
        let own = self.own.iter().map(|(tool, breaker)| (tool.clone(), breaker.standing.clone()));
        self.shared.clone().into_iter().chain(own).collect()
    }
}
