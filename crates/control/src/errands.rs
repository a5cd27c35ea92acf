//! What changes the group's state goes to the leader, from whichever node was asked.

use crate::{
    Control,
    breakers::Reported,
    now_ms,
    peers::{Ask, decode, encode},
    raft::Committed,
    state::{Change, Proposal},
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::time::Duration;
use tokio::time::{Instant, sleep, timeout};
use tonic::{Code, Status};

/// Long enough for an election.
const LEADER_PATIENCE: Duration = Duration::from_secs(3);
/// One try at a leader that may have frozen must leave time for its successor.
const ONE_TRY: Duration = Duration::from_millis(800);
const MEMBERSHIP_TIMEOUT: Duration = Duration::from_secs(30);
pub(crate) const RETRY: Duration = Duration::from_millis(20);

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Errand {
    Commit(Box<Proposal>),
    /// From the node with this id. The answer, the leader's index, tells it that it is in touch with a quorum.
    Report(u64, Vec<Reported>),
    AddMember(String),
    RemoveMember(u64),
}

impl Control {
    pub(crate) async fn commit(&self, change: Change) -> Result<Committed, Status> {
        self.at_leader(Errand::Commit(Box::new(Proposal { at_ms: now_ms(), change }))).await
    }

    /// Tries for as long as an election may take. Every errand is safe to repeat.
    pub(crate) async fn at_leader<R: DeserializeOwned>(&self, errand: Errand) -> Result<R, Status> {
        let deadline = Instant::now() + LEADER_PATIENCE;
        loop {
            match self.try_at_leader(errand.clone()).await {
                Err(status) if status.code() == Code::Unavailable && Instant::now() < deadline => sleep(RETRY).await,
                Err(status) if status.code() == Code::Unavailable => {
                    return Err(Status::unavailable(
                        "this control node cannot reach a quorum of its cluster; see `pawlgate cluster status`",
                    ));
                }
                result => return result,
            }
        }
    }

    pub(crate) async fn try_at_leader<R: DeserializeOwned>(&self, errand: Errand) -> Result<R, Status> {
        let leader = self.group.leader().ok_or_else(|| Status::unavailable("there is no leader"))?;
        let patience =
            if matches!(errand, Errand::Commit(_) | Errand::Report(..)) { ONE_TRY } else { MEMBERSHIP_TIMEOUT };
        if leader.id != self.group.own.id {
            return self.group.peers.ask(&leader, &Ask::Leader(errand), patience).await;
        }
        decode(
            &timeout(patience, self.run_errand(errand))
                .await
                .map_err(|_| Status::unavailable("no quorum answered"))??,
        )
    }

    pub(crate) async fn run_errand(&self, errand: Errand) -> Result<Vec<u8>, Status> {
        match errand {
            _ if !self.group.leads() => Err(Status::unavailable("it does not lead a quorum")),
            Errand::Commit(proposal) => encode(&self.group.commit(*proposal).await?),
            Errand::Report(from, _) if self.group.members().iter().all(|member| member.id != from) => {
                Err(Status::unavailable("this node is not a member"))
            }
            Errand::Report(_, reports) => {
                let state = self.group.current();
                self.breakers.take(&state, reports);
                encode(&state.index)
            }
            Errand::AddMember(url) => self.group.add_member(&url).await.and(encode(&())),
            Errand::RemoveMember(id) => self.group.remove_member(id).await.and(encode(&())),
        }
    }
}
