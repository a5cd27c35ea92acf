//! The Raft group of the control nodes. One node is simply a group of one.

mod disk;
mod log;
mod machine;
mod membership;
mod network;
#[cfg(test)]
mod tests;

use std::{path::Path, sync::Arc, time::Duration};

pub(crate) use disk::Disk;
use machine::Machine;
pub(crate) use network::Rpc;
use openraft::{BasicNode, Config, Raft, ReadPolicy, SnapshotPolicy, async_runtime::WatchReceiver};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tonic::Status;

use crate::{
    peers::{Address, Peers},
    state::{Outcome, Proposal, State},
};

openraft::declare_raft_types!(pub(crate) Types: D = Proposal, R = Outcome, Node = BasicNode);

/// A follower waits out the leader's lease, which is the longest timeout, and then its own: a new
/// leader stands in 0.9 to 1.2 s.
const ELECTION_MS: (u64, u64) = (300, 600);
const HEARTBEAT_MS: u64 = 75;

pub(crate) struct Group {
    pub(crate) own: Address,
    pub(crate) state: watch::Receiver<Arc<State>>,
    pub(crate) disk: Disk,
    pub(crate) peers: Arc<Peers>,
    raft: Raft<Types, Machine>,
}

/// A change that is committed.
#[derive(Serialize, Deserialize)]
pub(crate) struct Committed {
    pub(crate) index: u64,
    pub(crate) outcome: Outcome,
}

impl Group {
    /// `snapshot_every` is in log entries.
    pub(crate) async fn open(
        folder: &Path,
        url: String,
        peers: Arc<Peers>,
        snapshot_every: u64,
    ) -> anyhow::Result<Self> {
        let disk = Disk::open(&folder.join("raft.redb"))?;
        let (machine, id) = (Machine::open(disk.clone()).await?, disk.node_id().await?);
        let config = Config {
            cluster_name: "pawlgate".into(),
            heartbeat_interval: HEARTBEAT_MS,
            election_timeout_min: ELECTION_MS.0,
            election_timeout_max: ELECTION_MS.1,
            // A node that comes back from a partition must not unseat a good leader.
            enable_pre_vote: Some(true),
            install_snapshot_timeout: 30_000,
            snapshot_policy: SnapshotPolicy::LogsSinceLast(snapshot_every),
            max_in_snapshot_log_to_keep: snapshot_every / 4,
            backoff: Some("100ms".into()),
            ..Config::default()
        };
        let (state, network) = (machine.state(), network::Network(Arc::clone(&peers)));
        let raft = Raft::new(id, Arc::new(config.validate()?), network, disk.clone(), machine).await?;
        Ok(Self { own: Address { id, url }, state, disk, peers, raft })
    }

    pub(crate) fn current(&self) -> Arc<State> {
        Arc::clone(&self.state.borrow())
    }

    pub(crate) fn members(&self) -> Vec<Address> {
        let membership = Arc::clone(&self.raft.metrics().borrow_watched().membership_config);
        membership.membership().nodes().map(|(&id, node)| Address { id, url: node.addr.clone() }).collect()
    }

    pub(crate) fn leader(&self) -> Option<Address> {
        let leader = self.raft.metrics().borrow_watched().current_leader?;
        self.members().into_iter().find(|member| member.id == leader)
    }

    /// Whether this node is the leader, and a quorum has answered it within its lease.
    pub(crate) fn leads(&self) -> bool {
        let metrics = self.raft.metrics();
        let metrics = metrics.borrow_watched();
        let is_alone = metrics.membership_config.membership().voter_ids().eq([self.own.id]);
        let in_lease = metrics
            .last_quorum_acked
            .as_ref()
            .is_some_and(|at| openraft::Instant::elapsed(&**at) < Duration::from_millis(ELECTION_MS.1));
        metrics.state.is_leader() && (is_alone || in_lease)
    }

    /// On the leader. An entry that an isolated leader appends can still be committed when it comes
    /// back, so it first makes sure of its quorum: a `resume` that was refused must stay refused.
    pub(crate) async fn commit(&self, proposal: Proposal) -> Result<Committed, Status> {
        self.raft.ensure_linearizable(ReadPolicy::ReadIndex).await.map_err(no_quorum)?;
        let written = self.raft.client_write(proposal).await.map_err(no_quorum)?;
        Ok(Committed { index: written.log_id.index, outcome: written.data })
    }

    /// Ends if the node can no longer take part, as when its disk fails.
    pub(crate) async fn failure(&self) -> anyhow::Error {
        let mut metrics = self.raft.metrics();
        loop {
            if let Err(fatal) = &metrics.borrow_watched().running_state {
                return anyhow::anyhow!("this node's part in the cluster has stopped: {fatal}");
            }
            if metrics.changed().await.is_err() {
                return anyhow::anyhow!("this node's part in the cluster has stopped");
            }
        }
    }
}

fn no_quorum(error: impl std::fmt::Display) -> Status {
    Status::unavailable(error.to_string())
}
