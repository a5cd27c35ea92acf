//! The control plane's end of each enforcer's stream.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use api::{sync_request::Message as Up, sync_response::Message as Down, *};
use breaker::Report;
use foldhash::HashMap;
use tokio::{
    sync::{Notify, mpsc, oneshot, watch},
    time::sleep,
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};

use crate::{
    Control, credentials,
    fleet::Seat,
    peers::decode,
    published::Published,
    state::{Change, State},
};

const RENEW_EVERY: Duration = Duration::from_secs(3600);
const RETRY_STORE: Duration = Duration::from_secs(1);

/// Serves the stream in the background, and returns what it sends.
pub(crate) fn start(
    control: Arc<Control>,
    node: credentials::Node,
    held: (u64, u64),
    seat: Seat,
    inbox: Streaming<SyncRequest>,
) -> ReceiverStream<Result<SyncResponse, Status>> {
    let ((outbox, responses), Node { name, applied_version, .. }) =
        (mpsc::channel(64), seat.node().unwrap_or_default());
    tracing::info!(node = name.as_str(), policy = node.policy, "an enforcer connected");
    tokio::spawn(Stream { control, node, name, applied_version, held, outbox }.serve(seat, inbox));
    ReceiverStream::new(responses)
}

/// An enforcer takes `PermissionDenied` as final, and stops.
pub(crate) fn require_unrevoked(state: &State, node: &str) -> Result<(), Status> {
    if state.revoked_ids.contains_key(node) { Err(Status::permission_denied("it has been revoked")) } else { Ok(()) }
}

/// Tasks of the same stream never wait for the store or the disk on each other's behalf, so an
/// acknowledgement or a policy is not held up behind them.
struct Stream {
    control: Arc<Control>,
    node: credentials::Node,
    name: String,
    /// What the node ran when it connected.
    applied_version: u64,
    /// The group and index of the state that it held then.
    held: (u64, u64),
    outbox: mpsc::Sender<Result<SyncResponse, Status>>,
}

/// What is yet to be written to the store.
#[derive(Default)]
struct Unsaved {
    node: Option<Node>,
    listings: BTreeMap<String, String>,
}

impl Stream {
    async fn serve(self, mut seat: Seat, inbox: Streaming<SyncRequest>) {
        let unsaved = watch::Sender::new(Unsaved { node: seat.node(), ..Unsaved::default() });
        let ((batches, to_spool), has_keys) = (mpsc::channel(16), Notify::new());
        let ended = tokio::select! {
            ended = self.receive(&mut seat, inbox, &unsaved, batches) => ended,
            ended = self.send_guards(&has_keys) => ended,
            ended = self.overtake() => ended,
            ended = self.send_config(&has_keys) => ended,
            ended = self.spool_records(to_spool) => ended,
            ended = self.renew_credential() => ended,
            ended = self.save(&unsaved) => ended,
        };
        let last_seen = seat.node();
        drop(seat);
        tracing::info!(node = self.name.as_str(), "an enforcer left");
        if let Err(status) = ended {
            self.outbox.try_send(Err(status)).ok();
        }
        if let Some(node) = last_seen {
            self.control.store.save_node(&node).await.ok();
        }
    }

    async fn receive(
        &self,
        seat: &mut Seat,
        mut inbox: Streaming<SyncRequest>,
        unsaved: &watch::Sender<Unsaved>,
        batches: mpsc::Sender<RecordBatch>,
    ) -> Result<(), Status> {
        let mut awaited = HashMap::<u64, oneshot::Sender<CommandResult>>::default();
        loop {
            let request = tokio::select! {
                request = inbox.message() => request?,
                order = seat.orders.recv() => {
                    let (command, result) = order.ok_or_else(|| Status::unavailable("it is stopping, or this node has connected again"))?;
                    awaited.retain(|_, result| !result.is_closed());
                    awaited.insert(command.id, result);
                    self.send(Down::Command(command)).await?;
                    continue;
                }
            };
            let Some(request) = request else { return Ok(()) };
            match request.message {
                Some(Up::Ack(ack)) => {
                    seat.answered(ack);
                    unsaved.send_modify(|unsaved| unsaved.node = seat.node());
                }
                Some(Up::Listing(Listing { upstream, tools })) => {
                    policy::Listing::parse(tools.clone())
                        .map_err(|error| Status::invalid_argument(format!("a malformed listing: {error}")))?;
                    unsaved.send_modify(|unsaved| drop(unsaved.listings.insert(upstream, tools)));
                }
                Some(Up::Records(batch)) => drop(batches.send(batch).await),
                Some(Up::CommandResult(result)) => {
                    _ = awaited.remove(&result.id).map(|waiting| waiting.send(result).ok())
                }
                Some(Up::GuardsApplied(serial)) => seat.applied_guards(serial),
                Some(Up::BreakerReports(json)) => {
                    for (tool, report) in decode::<Vec<(String, Report)>>(json.as_bytes())? {
                        self.control.breakers.inbox.try_send((self.node.policy.clone(), tool, report)).ok();
                    }
                }
                Some(Up::Hello(_)) | None => {}
            }
        }
    }

    /// Sends what the Raft group holds, and again at each change. A revoked node is never sent the keys that replace its own.
    async fn send_guards(&self, has_keys: &Notify) -> Result<(), Status> {
        let (mut views, mut revoked) = (self.control.views.follow(), None);
        loop {
            let view = views.borrow_and_update().clone();
            require_unrevoked(&view.state, &self.node.id)?;
            self.send(Down::Guards(view.guards(&self.control.root, &self.node.policy, revoked.as_ref())?)).await?;
            revoked = Some(Arc::clone(&view.state.revoked_tokens));
            has_keys.notify_one();
            views.changed().await.map_err(|_| Status::unavailable("it is stopping"))?;
        }
    }

    /// A node that is ahead ignores this one. Either this one lags, or the group was restored.
    async fn overtake(&self) -> Result<(), Status> {
        let is_ahead = || {
            let state = self.control.group.current();
            self.held > (state.group, state.index)
        };
        while is_ahead() && self.control.commit(Change::Overtake(self.held.0, self.held.1)).await.is_err() {
            sleep(RETRY_STORE).await;
        }
        std::future::pending().await
    }

    /// Sends the policy and its pins, and from then on what changes. The halts go first, so that a
    /// new node serves no call without them.
    async fn send_config(&self, has_keys: &Notify) -> Result<(), Status> {
        has_keys.notified().await;
        let (control, policy) = (&self.control, &self.node.policy);
        let (mut published, mut sent) = (control.publications.follow(policy), Published::default());
        if published.borrow().policy.is_none() {
            control.publications.refresh(&control.store, policy).await.ok();
        }
        loop {
            let current = published.borrow_and_update().clone();
            let version = |published: &Published| {
                published.policy.as_ref().map_or(0, |policy| policy.version).max(self.applied_version)
            };
            let pins = current.pins.iter().filter(|&(upstream, tools)| sent.pins.get(upstream) != Some(tools));
            let config = Config {
                policy: current.policy.as_deref().filter(|_| version(&current) > version(&sent)).cloned(),
                pins: pins
                    .map(|(upstream, tools)| Listing { upstream: upstream.clone(), tools: tools.to_string() })
                    .collect(),
            };
            self.send(Down::Config(config)).await?;
            sent = current;
            published.changed().await.map_err(|_| Status::unavailable("it is stopping"))?;
        }
    }

    async fn spool_records(&self, mut batches: mpsc::Receiver<RecordBatch>) -> Result<(), Status> {
        let mut taken = Vec::new();
        while batches.recv_many(&mut taken, 16).await > 0 {
            let end = taken.last().map_or(0, |batch| batch.end);
            self.control.audit.take(&self.name, &self.node.policy, taken.drain(..)).await?;
            self.send(Down::RecordsStored(end)).await?;
        }
        Ok(())
    }

    async fn renew_credential(&self) -> Result<(), Status> {
        loop {
            self.send(Down::Credential(self.control.node_credential(&self.node))).await?;
            sleep(RENEW_EVERY.min(self.control.settings.forget_nodes_after / 3)).await;
        }
    }

    async fn save(&self, unsaved: &watch::Sender<Unsaved>) -> Result<(), Status> {
        let (store, policy) = (&self.control.store, &self.node.policy);
        let mut changes = unsaved.subscribe();
        loop {
            changes.wait_for(|unsaved| unsaved.node.is_some() || !unsaved.listings.is_empty()).await.ok();
            let Unsaved { node, listings } = unsaved.send_replace(Unsaved::default());
            let write = async || {
                let pinned = if listings.is_empty() { 0 } else { store.pin_revisions(policy).await?.len() };
                for (upstream, tools) in &listings {
                    if store.save_listing(policy, upstream, tools).await? {
                        self.control.audit.alert(policy, format!("the tools of the upstream `{upstream}` have changed or grown; clients see the pinned ones until `pawlgate policy accept`"));
                    }
                }
                if !listings.is_empty() && store.pin_revisions(policy).await?.len() > pinned {
                    self.control.refresh_everywhere(policy).await;
                    self.control.log_recheck(policy).await;
                }
                if let Some(node) = &node { store.save_node(node).await } else { Ok(()) }
            };
            while write().await.is_err() {
                sleep(RETRY_STORE).await;
            }
        }
    }

    async fn send(&self, message: Down) -> Result<(), Status> {
        self.outbox
            .send(Ok(SyncResponse { message: Some(message) }))
            .await
            .map_err(|_| Status::cancelled("the stream broke"))
    }
}
