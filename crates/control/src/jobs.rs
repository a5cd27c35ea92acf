//! What must reach all enforcers goes to every control node, as a [`Job`].

use std::time::Duration;

use api::{Conversation, Flush, Halt, Laggard, Member, Node, Reach, StoppedFilter, command::Command};
use foldhash::HashMap;
use futures_util::future::join_all;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout};
use tonic::Status;

use crate::{
    Control,
    audit::Anchors,
    errands::RETRY,
    peers::{Address, Ask},
    raft::Committed,
    state::Change,
};

/// How long a change waits for enforcers.
const GUARDS_WAIT: Duration = Duration::from_secs(1);
const FLUSH_WAIT: Duration = Duration::from_secs(2);
const LEDGER_WAIT: Duration = Duration::from_secs(30);
/// How long the enforcers of a control node that has gone silent take to notice, and to move.
const MOVE_TIME: Duration = Duration::from_millis(3500);
/// For so long after that, those that have turned up nowhere are named as not reached.
const MISSED_FOR: Duration = Duration::from_secs(30);
/// Added to a job's own wait, for the way there and back.
const TRAVEL: Duration = Duration::from_millis(500);

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Job {
    /// Read a policy from the store, and wait for its enforcers to answer to `version`.
    AwaitVersion {
        policy: String,
        version: u64,
        wait: Duration,
    },
    /// Wait for the enforcers of a policy, or of all, to hold the state at `index`.
    AwaitGuards {
        policy: String,
        index: u64,
    },
    /// Get what enforcers have just recorded into the store.
    Flush,
    AcknowledgeLoss,
    Revive {
        policy: String,
        filter: StoppedFilter,
    },
    Budgets {
        policy: String,
        query: api::BudgetQuery,
    },
    Check {
        policy: String,
        call: Box<api::ImaginedCall>,
    },
    Describe,
    /// Say what the store must hold, and which runs go on.
    Witness,
    /// The request for approval with this id is new, or has changed.
    Announce(String),
}

/// Under each other control node's id: when it last answered, and the enforcers that it held.
pub(crate) type Rosters = Mutex<HashMap<u64, (Instant, Vec<Node>)>>;

/// What nodes found. Each job fills in its own part.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Findings {
    pub(crate) reach: Reach,
    pub(crate) members: Vec<Member>,
    pub(crate) nodes: Vec<Node>,
    pub(crate) resumed: Vec<Conversation>,
    pub(crate) budgets: Vec<api::Budget>,
    pub(crate) check: Option<api::CheckResponse>,
    /// How many policies' ledgers were looked at, and what kept others' from it.
    pub(crate) searched: usize,
    pub(crate) had_loss: bool,
    pub(crate) errors: Vec<String>,
    pub(crate) anchors: Vec<Anchors>,
    pub(crate) runs: Vec<u64>,
}

impl Control {
    /// Commits `change`, and waits until it is in force on the enforcers of `policy`, or of all if
    /// that is empty. Returns the halts that it lifted.
    pub(crate) async fn change(&self, change: Change, policy: &str) -> Result<(Vec<Halt>, Reach), Status> {
        let Committed { index, outcome } = self.commit(change).await?;
        let lifted = outcome.map_err(Status::failed_precondition)?;
        Ok((lifted, self.reach(Job::AwaitGuards { policy: policy.into(), index }, policy).await))
    }

    /// Runs a job that waits for the enforcers of `policy`, or of all if that is empty, and accounts
    /// for those that were last known to be with a control node which does not answer.
    pub(crate) async fn reach(&self, job: Job, policy: &str) -> Reach {
        let deadline = Instant::now() + MOVE_TIME;
        loop {
            let mut reach = self.everywhere(job.clone()).await.reach;
            let is_counted = |name: &String| {
                reach.acknowledged.contains(name) || reach.unacknowledged.iter().any(|it| it.node == *name)
            };
            let is_missed = |node: &&Node| (policy.is_empty() || node.policy == policy) && !is_counted(&node.name);
            let mut missed = Vec::new();
            for silent in self.group.members().iter().filter(|member| reach.unreachable.contains(&member.url)) {
                let rosters = self.rosters.lock();
                let held = rosters
                    .get(&silent.id)
                    .filter(|(at, _)| at.elapsed() < MISSED_FOR)
                    .into_iter()
                    .flat_map(|(_, nodes)| nodes);
                let reason = format!("its control node {} does not answer", silent.url);
                missed.extend(
                    held.filter(is_missed).map(|node| Laggard { node: node.name.clone(), reason: reason.clone() }),
                );
            }
            if missed.is_empty() || Instant::now() >= deadline {
                reach.unacknowledged.extend(missed);
                return reach;
            }
            sleep(RETRY).await;
        }
    }

    /// Those of the other control nodes, as these have just said, without asking them again.
    pub(crate) fn enforcers_elsewhere(&self) -> Vec<Node> {
        let rosters = self.rosters.lock();
        rosters.values().filter(|(at, _)| at.elapsed() < 4 * TRAVEL).flat_map(|(_, nodes)| nodes.clone()).collect()
    }

    /// Keeps the rosters fresh. Returns if this node turns out to have been removed: with a state that
    /// no longer changes, it would miss halts and honour revoked tokens.
    pub(crate) async fn watch_peers(&self) -> anyhow::Error {
        while self.views.has_quorum() || !self.group.is_removed().await {
            self.everywhere(Job::Describe).await;
            sleep(TRAVEL).await;
        }
        anyhow::anyhow!("this node has been removed from its cluster; to add it again, start it with an empty --data")
    }

    /// Needs no quorum: it reaches the nodes that it can, and names the others.
    pub(crate) async fn everywhere(&self, job: Job) -> Findings {
        let wait = match &job {
            Job::AwaitVersion { wait, .. } => *wait,
            Job::AwaitGuards { .. } => GUARDS_WAIT,
            Job::Flush => FLUSH_WAIT + crate::audit::PATIENCE,
            Job::AcknowledgeLoss | Job::Revive { .. } | Job::Budgets { .. } | Job::Check { .. } => LEDGER_WAIT,
            Job::Describe | Job::Witness | Job::Announce(_) => Duration::ZERO,
        };
        let ask = Ask::Own(job.clone());
        let others: Vec<Address> =
            self.group.members().into_iter().filter(|member| member.id != self.group.own.id).collect();
        let asked = join_all(others.iter().map(|peer| self.group.peers.ask::<Findings>(peer, &ask, wait + TRAVEL)));
        let (mut all, answers) = tokio::join!(self.do_job(job), asked);
        for (peer, answer) in others.into_iter().zip(answers) {
            match answer {
                Ok(found) => {
                    if matches!(ask, Ask::Own(Job::Describe)) {
                        self.rosters.lock().insert(peer.id, (Instant::now(), found.nodes.clone()));
                    }
                    all.merge(found);
                }
                Err(_) => all.reach.unreachable.push(peer.url),
            }
        }
        all.reach.acknowledged.sort();
        all.reach.unacknowledged.sort_by(|a, b| a.node.cmp(&b.node));
        all
    }

    pub(crate) async fn do_job(&self, job: Job) -> Findings {
        let mut found = Findings::default();
        match job {
            Job::AwaitVersion { policy, version, wait } => {
                let deadline = Instant::now() + wait;
                // If this fails the poll catches up, and the enforcers are named as not having answered.
                timeout(wait, self.publications.refresh(&self.store, &policy)).await.ok();
                found.reach = self.fleet.await_version(&policy, version, deadline).await;
            }
            Job::AwaitGuards { policy, index } => {
                let deadline = Instant::now() + GUARDS_WAIT;
                let serial = timeout(GUARDS_WAIT, self.views.serial_at(index)).await.unwrap_or(u64::MAX);
                found.reach = self.fleet.await_guards(&policy, serial, deadline).await;
            }
            Job::Flush => {
                self.fleet.command_all(&Command::Flush(Flush {}), FLUSH_WAIT).await;
                self.audit.stored().await;
            }
            // Only enforcers reach the ledger.
            Job::Revive { policy, filter } => {
                found.take(self.fleet.command_each_policy(&policy, &Command::Resume(filter), LEDGER_WAIT).await)
            }
            Job::AcknowledgeLoss => found.take(
                self.fleet
                    .command_each_policy("", &Command::AcknowledgeLoss(api::AcknowledgeLoss {}), LEDGER_WAIT)
                    .await,
            ),
            Job::Budgets { policy, query } => {
                found.take(self.fleet.command_each_policy(&policy, &Command::Budgets(query), LEDGER_WAIT).await)
            }
            Job::Check { policy, call } => {
                found.take(self.fleet.command_each_policy(&policy, &Command::Check(*call), LEDGER_WAIT).await)
            }
            Job::Witness => {
                found.anchors.push(self.audit.chains.anchors());
                found.runs = self.fleet.nodes().iter().map(|node| node.run).chain([self.audit.run.id]).collect();
            }
            Job::Announce(id) => self.hear_of_approval(id),
            Job::Describe => {
                found.nodes = self.fleet.nodes();
                found.members.push(Member {
                    enforcers: found.nodes.len() as u32,
                    has_quorum: self.views.has_quorum(),
                    ..self.group.describe()
                });
            }
        }
        found
    }
}

impl Findings {
    fn take(&mut self, results: Vec<api::CommandResult>) {
        for result in results {
            self.searched += usize::from(result.error.is_empty());
            self.errors.extend(Some(result.error).filter(|error| !error.is_empty()));
            self.resumed.extend(result.resumed);
            self.budgets.extend(result.budgets);
            self.had_loss |= result.had_loss;
            self.check = self.check.take().or(result.check);
        }
    }

    fn merge(&mut self, other: Self) {
        self.had_loss |= other.had_loss;
        self.reach.acknowledged.extend(other.reach.acknowledged);
        self.reach.unacknowledged.extend(other.reach.unacknowledged);
        self.members.extend(other.members);
        self.nodes.extend(other.nodes);
        self.resumed.extend(other.resumed);
        self.budgets.extend(other.budgets);
        self.check = self.check.take().or(other.check);
        self.searched += other.searched;
        self.errors.extend(other.errors);
        self.anchors.extend(other.anchors);
        self.runs.extend(other.runs);
    }
}
