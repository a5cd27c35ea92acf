//! Founding the group, and changing who is in it.

use std::{collections::BTreeMap, time::Duration};

use api::Member;
use futures_util::future::join_all;
use openraft::{BasicNode, ChangeMembers, ServerState, async_runtime::WatchReceiver};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};
use tonic::Status;

use super::{Group, no_quorum};
use crate::peers::{Address, Ask};

const RETRY: Duration = Duration::from_millis(200);
const INTRODUCTION_TIMEOUT: Duration = Duration::from_secs(2);
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Serialize, Deserialize)]
pub(crate) struct Introduction {
    own: Address,
    /// Those of its group. Empty if it is in none.
    members: Vec<Address>,
    leads: bool,
}

impl Group {
    pub(crate) fn introduce(&self) -> Introduction {
        Introduction { own: self.own.clone(), members: self.members(), leads: self.leads() }
    }

    /// Returns once this node belongs to a group. Fresh nodes found one when all of `urls` have
    /// answered and none of them is in a group; a fresh node beside an existing group waits to be added.
    pub(crate) async fn join(&self, urls: &[String]) {
        let mut logged = String::new();
        while self.members().is_empty() {
            if let Err(reason) = self.try_to_found(urls).await {
                if reason != logged {
                    tracing::warn!("{reason}");
                    logged = reason;
                }
                sleep(RETRY).await;
            }
        }
    }

    async fn try_to_found(&self, urls: &[String]) -> Result<(), String> {
        let answers = join_all(urls.iter().map(|url| self.meet(url))).await;
        if let Some(group) = answers.iter().flatten().map(|peer| &peer.members).find(|members| !members.is_empty()) {
            let is_member = group.iter().any(|member| member.id == self.own.id);
            let add =
                format!("the cluster exists already; `pawlgate cluster add {}` makes this node a member", self.own.url);
            return Err(if is_member { "waiting for the leader".into() } else { add });
        }
        let mut members = BTreeMap::from([(self.own.id, BasicNode::new(&self.own.url))]);
        for (url, answer) in urls.iter().zip(answers) {
            let peer =
                answer.map_err(|status| format!("waiting for {url} to found the cluster: {}", status.message()))?;
            members.insert(peer.own.id, BasicNode::new(url));
        }
        // One founder, so that there is one first entry, even if the nodes spell each other's URLs differently.
        if members.keys().next() != Some(&self.own.id) {
            return Err("waiting for the leader".into());
        }
        self.raft.initialize(members).await.map_err(|error| format!("cannot found the cluster: {error}"))?;
        self.raft
            .wait(None)
            .metrics(|metrics| metrics.membership_config.log_id().is_some(), "founded")
            .await
            .map(drop)
            .map_err(|error| error.to_string())
    }

    /// Whether the leader of this node's group no longer counts it as a member. The log does not say:
    /// it stops reaching a node that is removed.
    pub(crate) async fn is_removed(&self) -> bool {
        let members = self.members();
        let answers = join_all(
            members
                .iter()
                .map(async |member| self.meet(&member.url).await.ok().filter(|peer| peer.own.id == member.id)),
        );
        answers
            .await
            .into_iter()
            .flatten()
            .any(|peer| peer.leads && peer.members.iter().all(|member| member.id != self.own.id))
    }

    async fn meet(&self, url: &str) -> Result<Introduction, Status> {
        self.peers.ask(&Address::stranger(url), &Ask::Introduce, INTRODUCTION_TIMEOUT).await
    }

    /// On the leader. The node first catches up without a vote, so that adding it cannot cost the quorum.
    pub(crate) async fn add_member(&self, url: &str) -> Result<(), Status> {
        let unreachable = |status: Status| {
            Status::failed_precondition(format!("{url} does not answer as a control node: {}", status.message()))
        };
        let Introduction { own: Address { id, .. }, members: its_group, .. } =
            self.meet(url).await.map_err(unreachable)?;
        let members = self.members();
        if !its_group.is_empty() && its_group.iter().all(|theirs| members.iter().all(|ours| ours.id != theirs.id)) {
            return Err(Status::failed_precondition(format!(
                "{url} belongs to another cluster; start it with an empty --data and with --peers"
            )));
        }
        // A node that began alone may since have been given an address at which others can reach it.
        let own = (members.len() == 1).then(|| (self.own.id, BasicNode::new(&self.own.url)));
        self.change(ChangeMembers::SetNodes(own.into_iter().chain([(id, BasicNode::new(url))]).collect())).await?;
        let caught_up = timeout(CATCH_UP_TIMEOUT, self.raft.add_learner(id, BasicNode::new(url), true)).await;
        caught_up
            .map_err(|_| Status::deadline_exceeded(format!("{url} has not caught up yet; add it again")))?
            .map_err(no_quorum)?;
        for earlier in members.iter().filter(|member| member.url == url && member.id != id) {
            self.remove_member(earlier.id).await?;
        }
        self.change(ChangeMembers::AddVoterIds([id].into())).await
    }

    /// On the leader.
    pub(crate) async fn remove_member(&self, id: u64) -> Result<(), Status> {
        let voters: Vec<_> = self.raft.metrics().borrow_watched().membership_config.membership().voter_ids().collect();
        if !voters.contains(&id) {
            return self.change(ChangeMembers::RemoveNodes([id].into())).await;
        }
        let rest: Vec<_> =
            self.members().into_iter().filter(|member| member.id != id && voters.contains(&member.id)).collect();
        let answers = join_all(rest.iter().map(async |member| {
            member.id == self.own.id || self.meet(&member.url).await.is_ok_and(|peer| peer.own.id == member.id)
        }));
        if 2 * answers.await.into_iter().filter(|&answers| answers).count() <= rest.len() {
            return Err(Status::failed_precondition(
                "without that node, too few of the others answer to make a quorum",
            ));
        }
        self.change(ChangeMembers::RemoveVoters([id].into())).await
    }

    async fn change(&self, change: ChangeMembers<u64, BasicNode>) -> Result<(), Status> {
        self.raft.change_membership(change, false).await.map(drop).map_err(no_quorum)
    }

    /// What this node can say of itself as a member.
    pub(crate) fn describe(&self) -> Member {
        let metrics = self.raft.metrics().borrow_watched().clone();
        let state = match metrics.state {
            ServerState::Leader => "leader",
            ServerState::Follower => "follower",
            ServerState::Candidate => "candidate",
            _ => "learner",
        };
        Member {
            id: self.own.name(),
            url: self.own.url.clone(),
            state: state.into(),
            applied_index: metrics.last_applied.map_or(0, |applied| applied.index),
            compacted_index: metrics.purged.map_or(0, |purged| purged.index),
            ..Member::default()
        }
    }
}
