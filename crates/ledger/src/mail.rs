//! Messages to one node, or to all. None is stored: one that finds no mailbox is lost.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use foldhash::HashMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc::{Receiver, Sender, channel};

use crate::{Backend, Digest, Ledger, digest::unique, step::Place};
use tokio::sync::oneshot;

/// A mailbox with this many unread messages loses the next.
const UNREAD: usize = 1024;
/// In place of a node's name.
pub(crate) const EVERYONE: &str = "all";

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Address {
    node: Option<Digest>,
    topic: Digest,
}

#[derive(Default)]
pub(crate) struct Mailboxes(Mutex<HashMap<String, Vec<Sender<Arc<str>>>>>);

pub struct Mailbox {
    pub address: Address,
    receiver: Receiver<Arc<str>>,
    ledger: Ledger,
}

pub(crate) struct Inbox {
    pub(crate) node: Digest,
    mailboxes: Mailboxes,
    pub(crate) waiters: Mutex<HashMap<String, oneshot::Sender<Place>>>,
}

impl Default for Inbox {
    fn default() -> Self {
        Self { node: unique(), mailboxes: Default::default(), waiters: Mutex::default() }
    }
}

impl Inbox {
    /// `message` is a holder, after `+` if it has a slot now, or `-` if it was pushed out of a full queue.
    /// After `m` it is the sender, a topic and a text.
    pub(crate) fn deliver(&self, message: &str) {
        if let Some((sender, rest)) =
            message.strip_prefix('m').and_then(|mail| mail.split_at_checked(self.node.as_str().len()))
        {
            let (topic, text) = rest.split_at_checked(sender.len()).unwrap_or_default();
            if sender != self.node.as_str() {
                self.mailboxes.deliver(topic, text);
            }
        } else if let Some((sign, holder)) = message.split_at_checked(1)
            && let Some(waiter) = self.waiters.lock().remove(holder)
        {
            waiter.send(if sign == "+" { Place::Held } else { Place::Full }).ok();
        }
    }
}

impl Address {
    /// Of every mailbox that is open for `topic`, at any node.
    pub fn everywhere(topic: Digest) -> Self {
        Self { node: None, topic }
    }
}

impl Mailboxes {
    pub(crate) fn deliver(&self, topic: &str, text: &str) {
        if let Some(senders) = self.0.lock().get(topic) {
            let text = Arc::<str>::from(text);
            senders.iter().for_each(|sender| _ = sender.try_send(Arc::clone(&text)));
        }
    }
}

impl Ledger {
    /// Without a topic, it has an address of its own.
    pub fn mailbox(&self, topic: Option<Digest>) -> Mailbox {
        let (address, (sender, receiver)) = (
            topic.map_or_else(|| Address { node: Some(self.1.node), topic: unique() }, Address::everywhere),
            channel(UNREAD),
        );
        self.1.mailboxes.0.lock().entry(address.topic.as_str().into()).or_default().push(sender);
        Mailbox { address, receiver, ledger: self.clone() }
    }

    /// Messages of one node arrive in the order in which it sent them.
    pub fn send(&self, Address { node, topic }: Address, text: &str) {
        self.send_here(topic, text);
        if let (Backend::Redis(redis), true) = (&self.0, node != Some(self.1.node)) {
            redis.publish(
                node.as_ref().map_or(EVERYONE, Digest::as_str),
                format!("m{}{}{text}", self.1.node.as_str(), topic.as_str()),
            );
        }
    }

    pub fn send_here(&self, topic: Digest, text: &str) {
        self.1.mailboxes.deliver(topic.as_str(), text);
    }
}

impl Mailbox {
    pub fn poll(&mut self, context: &mut Context) -> Poll<Arc<str>> {
        self.receiver.poll_recv(context).map(Option::unwrap_or_default)
    }

    pub async fn next(&mut self) -> Arc<str> {
        std::future::poll_fn(|context| self.poll(context)).await
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        self.receiver.close();
        let (mut all, topic) = (self.ledger.1.mailboxes.0.lock(), self.address.topic.as_str());
        if all
            .get_mut(topic)
            .is_some_and(|senders| (senders.retain(|sender| !sender.is_closed()), senders.is_empty()).1)
        {
            all.remove(topic);
        }
    }
}
