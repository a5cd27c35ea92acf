//! The enforcers whose streams this control node holds.

use std::{
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use api::{Ack, Command, CommandResult, Hello, Laggard, Node, command};
use foldhash::HashMap;
use futures_util::future::join_all;
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::timeout,
};
use tonic::Status;

use crate::now_us;

/// A command, and where its result goes.
pub(crate) type Order = (Command, oneshot::Sender<CommandResult>);

struct Member {
    /// Tells this stream from an earlier one of the same node.
    stream: u64,
    node: Node,
    shared_ledger: bool,
    /// The version that `node.nack` is about.
    refused_version: u64,
    /// Dropping it ends the stream.
    orders: mpsc::Sender<Order>,
}

#[derive(Default)]
pub(crate) struct Fleet {
    members: watch::Sender<HashMap<String, Member>>,
    serial: AtomicU64,
}

/// A node's place in the fleet, for as long as its stream lasts.
pub(crate) struct Seat {
    id: String,
    stream: u64,
    pub(crate) orders: mpsc::Receiver<Order>,
    members: watch::Sender<HashMap<String, Member>>,
}

impl Fleet {
    pub(crate) fn seat(&self, id: &str, policy: &str, hello: Hello) -> Result<Seat, Status> {
        let Hello { name, software, applied_version, shared_ledger } = hello;
        let (stream, (sender, orders)) = (self.serial.fetch_add(1, Ordering::Relaxed), mpsc::channel(16));
        let node = Node {
            id: id.into(),
            name,
            policy: policy.into(),
            software,
            live: true,
            applied_version,
            ..Node::default()
        };
        let mut rival = None;
        self.members.send_if_modified(|members| {
            let mut others = members.values().filter(|other| other.node.policy == policy && other.node.id != id);
            rival = others.find(|other| !(shared_ledger && other.shared_ledger)).map(|other| other.node.name.clone());
            if rival.is_none() {
                members.insert(id.into(), Member { stream, node, shared_ledger, refused_version: 0, orders: sender });
            }
            rival.is_none()
        });
        match rival {
            None => Ok(Seat { id: id.into(), stream, orders, members: self.members.clone() }),
            Some(rival) => Err(Status::failed_precondition(format!(
                "this node and `{rival}` would count the limits of `{policy}` apart, and so admit too much; give both --redis"
            ))),
        }
    }

    pub(crate) fn nodes(&self) -> Vec<Node> {
        self.members.borrow().values().map(|member| Node { last_seen_us: now_us(), ..member.node.clone() }).collect()
    }

    /// Waits until every live node of `policy` has taken or refused `version`. Returns those that
    /// run it, and the others.
    pub(crate) async fn await_version(
        &self,
        policy: &str,
        version: u64,
        wait: Duration,
    ) -> (Vec<String>, Vec<Laggard>) {
        let has_answered = |member: &Member| {
            member.node.policy != policy || member.node.applied_version.max(member.refused_version) >= version
        };
        timeout(wait, self.members.subscribe().wait_for(|members| members.values().all(has_answered))).await.ok();
        let (mut acknowledged, mut laggards) = (Vec::new(), Vec::new());
        for Member { node, refused_version, .. } in
            self.members.borrow().values().filter(|member| member.node.policy == policy)
        {
            if node.applied_version >= version {
                acknowledged.push(node.name.clone());
            } else {
                let reason =
                    if *refused_version >= version { node.nack.clone() } else { format!("no answer within {wait:?}") };
                laggards.push(Laggard { node: node.name.clone(), reason });
            }
        }
        (acknowledged, laggards)
    }

    /// Gives `command` to the live nodes of `policy`, or of all, at once.
    pub(crate) async fn command_all(&self, policy: Option<&str>, command: &command::Command, wait: Duration) {
        join_all(self.addressees(policy).into_iter().map(|orders| self.command(orders, command.clone(), wait))).await;
    }

    /// Gives `command` to one live node of `policy` after another, until one carries it out.
    pub(crate) async fn command_any(
        &self,
        policy: &str,
        command: &command::Command,
        wait: Duration,
    ) -> Result<CommandResult, Status> {
        let mut error = format!("no enforcer of `{policy}` is connected");
        for orders in self.addressees(Some(policy)) {
            match self.command(orders, command.clone(), wait).await {
                Some(result) if result.error.is_empty() => return Ok(result),
                failed => error = failed.map_or_else(|| "the enforcer did not answer".into(), |result| result.error),
            }
        }
        Err(Status::unavailable(error))
    }

    pub(crate) fn dismiss_all(&self) {
        self.members.send_modify(HashMap::clear);
    }

    fn addressees(&self, policy: Option<&str>) -> Vec<mpsc::Sender<Order>> {
        let members = self.members.borrow();
        members
            .values()
            .filter(|member| policy.is_none_or(|policy| member.node.policy == policy))
            .map(|member| member.orders.clone())
            .collect()
    }

    async fn command(
        &self,
        orders: mpsc::Sender<Order>,
        command: command::Command,
        wait: Duration,
    ) -> Option<CommandResult> {
        let (sender, result) = oneshot::channel();
        orders
            .try_send((Command { id: self.serial.fetch_add(1, Ordering::Relaxed), command: Some(command) }, sender))
            .ok()?;
        drop(orders);
        timeout(wait, result).await.ok()?.ok()
    }
}

impl Seat {
    pub(crate) fn answered(&self, Ack { version, nack }: Ack) {
        self.members.send_modify(|members| {
            if let Some(member) = members.get_mut(&self.id).filter(|member| member.stream == self.stream) {
                *(if nack.is_empty() { &mut member.node.applied_version } else { &mut member.refused_version }) =
                    version;
                member.node.nack = nack;
            }
        });
    }

    /// `None` once another stream of the node has taken the seat.
    pub(crate) fn node(&self) -> Option<Node> {
        let members = self.members.borrow();
        members
            .get(&self.id)
            .filter(|member| member.stream == self.stream)
            .map(|member| Node { last_seen_us: now_us(), ..member.node.clone() })
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.members.send_modify(|members| members.retain(|_, member| member.stream != self.stream));
    }
}
