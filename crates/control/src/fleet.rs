//! The enforcers whose streams this control node holds.

use std::{
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use api::{Ack, Command, CommandResult, Laggard, Node, Reach, command};
use foldhash::{HashMap, HashSet};
use futures_util::future::join_all;
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::{Instant, timeout, timeout_at},
};
use tonic::Status;

use crate::now_us;

/// A command, and where its result goes.
pub(crate) type Order = (Command, oneshot::Sender<CommandResult>);

struct Member {
    /// Tells this stream from an earlier one of the same node.
    stream: u64,
    node: Node,
    /// The version that `node.nack` is about.
    refused_version: u64,
    /// The serial of the guards in force.
    guards: u64,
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
    /// `elsewhere` are nodes that other control nodes hold.
    pub(crate) fn seat(&self, node: Node, elsewhere: &[Node]) -> Result<Seat, Status> {
        let (id, stream, (sender, orders)) =
            (node.id.clone(), self.serial.fetch_add(1, Ordering::Relaxed), mpsc::channel(64));
        let mut seated = Ok(());
        self.members.send_modify(|members| {
            let mut others = members.values().map(|member| &member.node).chain(elsewhere);
            match others.find(|other| other.policy == node.policy && other.id != id && !(node.shared_ledger && other.shared_ledger)) {
                Some(Node { name, policy, .. }) => {
                    seated = Err(format!("this node and `{name}` would count the limits of `{policy}` apart, and so admit too much; give both --redis"));
                }
                None => _ = members.insert(id.clone(), Member { stream, node, refused_version: 0, guards: 0, orders: sender }),
            }
        });
        seated.map(|()| Seat { id, stream, orders, members: self.members.clone() }).map_err(Status::failed_precondition)
    }

    pub(crate) fn nodes(&self) -> Vec<Node> {
        self.members.borrow().values().map(Member::seen_now).collect()
    }

    /// Those that have an enforcer here.
    pub(crate) fn policies(&self) -> HashSet<String> {
        self.members.borrow().values().map(|member| member.node.policy.clone()).collect()
    }

    /// Waits until every live node of `policy` has taken or refused `version`.
    pub(crate) async fn await_version(&self, policy: &str, version: u64, deadline: Instant) -> Reach {
        self.await_answers(policy, deadline, |member| match () {
            () if member.node.applied_version >= version => Some(Ok(())),
            () => (member.refused_version >= version).then(|| Err(member.node.nack.clone())),
        })
        .await
    }

    /// Waits until every live node of `policy`, or of all if that is empty, has the guards of `serial`.
    pub(crate) async fn await_guards(&self, policy: &str, serial: u64, deadline: Instant) -> Reach {
        self.await_answers(policy, deadline, |member| (member.guards >= serial).then_some(Ok(()))).await
    }

    /// Gives `command` to all live nodes at once.
    pub(crate) async fn command_all(&self, command: &command::Command, wait: Duration) {
        join_all(self.addressees("").into_values().flatten().map(|orders| self.command(orders, command.clone(), wait)))
            .await;
    }

    /// For `policy`, or for each if that is empty, gives `command` to one node after another until one carries it out.
    pub(crate) async fn command_each_policy(
        &self,
        policy: &str,
        command: &command::Command,
        wait: Duration,
    ) -> Vec<CommandResult> {
        let until_done = |mut nodes: Vec<_>| async move {
            fastrand::shuffle(&mut nodes);
            let mut result = CommandResult::default();
            for orders in nodes.into_iter().take(3) {
                result = self.command(orders, command.clone(), wait / 3).await;
                // The next node would send a notice again to the webhooks that have just taken it.
                if result.error.is_empty() || !result.delivered.is_empty() {
                    break;
                }
            }
            result
        };
        join_all(self.addressees(policy).into_values().map(until_done)).await
    }

    pub(crate) fn dismiss_all(&self) {
        self.members.send_modify(HashMap::clear);
    }

    async fn await_answers(
        &self,
        policy: &str,
        deadline: Instant,
        answer: impl Fn(&Member) -> Option<Result<(), String>>,
    ) -> Reach {
        let has_answered = |member: &Member| !member.follows(policy) || answer(member).is_some();
        timeout_at(deadline, self.members.subscribe().wait_for(|members| members.values().all(has_answered)))
            .await
            .ok();
        let mut reach = Reach::default();
        for member in self.members.borrow().values().filter(|member| member.follows(policy)) {
            match answer(member).unwrap_or_else(|| Err("no answer in time".into())) {
                Ok(()) => reach.acknowledged.push(member.node.name.clone()),
                Err(reason) => reach.unacknowledged.push(Laggard { node: member.node.name.clone(), reason }),
            }
        }
        reach
    }

    /// Under each policy's name.
    fn addressees(&self, policy: &str) -> HashMap<String, Vec<mpsc::Sender<Order>>> {
        let mut addressees = HashMap::<_, Vec<_>>::default();
        for member in self.members.borrow().values().filter(|member| member.follows(policy)) {
            addressees.entry(member.node.policy.clone()).or_default().push(member.orders.clone());
        }
        addressees
    }

    async fn command(&self, orders: mpsc::Sender<Order>, command: command::Command, wait: Duration) -> CommandResult {
        let (sender, result) = oneshot::channel();
        orders
            .try_send((Command { id: self.serial.fetch_add(1, Ordering::Relaxed), command: Some(command) }, sender))
            .ok();
        drop(orders);
        let silent = || CommandResult { error: "the enforcer did not answer".into(), ..CommandResult::default() };
        timeout(wait, result).await.ok().and_then(Result::ok).unwrap_or_else(silent)
    }
}

impl Member {
    fn follows(&self, policy: &str) -> bool {
        policy.is_empty() || self.node.policy == policy
    }

    fn seen_now(&self) -> Node {
        Node { last_seen_us: now_us(), ..self.node.clone() }
    }
}

impl Seat {
    pub(crate) fn answered(&self, Ack { version, nack }: Ack) {
        self.change(|member| {
            *(if nack.is_empty() { &mut member.node.applied_version } else { &mut member.refused_version }) = version;
            member.node.nack = nack;
        });
    }

    pub(crate) fn applied_guards(&self, serial: u64) {
        self.change(|member| member.guards = member.guards.max(serial));
    }

    /// `None` once another stream of the node has taken the seat.
    pub(crate) fn node(&self) -> Option<Node> {
        self.members.borrow().get(&self.id).filter(|member| member.stream == self.stream).map(Member::seen_now)
    }

    fn change(&self, change: impl FnOnce(&mut Member)) {
        self.members.send_modify(|members| {
            _ = members.get_mut(&self.id).filter(|member| member.stream == self.stream).map(change)
        });
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.members.send_modify(|members| members.retain(|_, member| member.stream != self.stream));
    }
}
