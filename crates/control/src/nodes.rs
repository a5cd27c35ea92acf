//! The control plane's end of each enforcer's stream.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use api::{node_service_server::NodeService, sync_request::Message as Up, sync_response::Message as Down, *};
use foldhash::HashMap;
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::{sleep, timeout},
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use crate::{
    Control,
    credentials::{self, Join, authenticate, node_credential},
    fleet::Seat,
    published::Published,
};

const HELLO_TIMEOUT: Duration = Duration::from_secs(10);
const RENEW_EVERY: Duration = Duration::from_secs(3600);
const RETRY_STORE: Duration = Duration::from_secs(1);

pub(crate) struct Service(pub(crate) Arc<Control>);

#[tonic::async_trait]
impl NodeService for Service {
    type SyncStream = ReceiverStream<Result<SyncResponse, Status>>;

    async fn register(&self, request: Request<RegisterRequest>) -> Result<Response<RegisterResponse>, Status> {
        let join: Join = authenticate(&self.0.root, &request)?;
        let credential = node_credential(&self.0.root, &uuid::Uuid::now_v7().to_string(), &join.policy);
        Ok(Response::new(RegisterResponse { credential }))
    }

    async fn sync(&self, request: Request<Streaming<SyncRequest>>) -> Result<Response<Self::SyncStream>, Status> {
        let node: credentials::Node = authenticate(&self.0.root, &request)?;
        let mut inbox = request.into_inner();
        let Ok(Ok(Some(SyncRequest { message: Some(Up::Hello(hello)) }))) =
            timeout(HELLO_TIMEOUT, inbox.message()).await
        else {
            return Err(Status::invalid_argument("a stream begins with Hello"));
        };
        let name = hello.name.clone();
        let seat = self.0.fleet.seat(&node.id, &node.policy, hello)?;
        tracing::info!(node = ?name, policy = node.policy, "an enforcer connected");
        let (outbox, responses) = mpsc::channel(64);
        let stream = Stream { control: Arc::clone(&self.0), node, name, outbox };
        tokio::spawn(stream.serve(seat, inbox));
        Ok(Response::new(ReceiverStream::new(responses)))
    }
}

/// Tasks of the same stream never wait for the store or the disk on each other's behalf, so an
/// acknowledgement or a policy is not held up behind them.
#[derive(Clone)]
struct Stream {
    control: Arc<Control>,
    node: credentials::Node,
    name: String,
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
        let (batches, to_spool) = mpsc::channel(16);
        let ended = tokio::select! {
            ended = self.receive(&mut seat, inbox, &unsaved, batches) => ended,
            ended = self.send_config() => ended,
            ended = self.spool_records(to_spool) => ended,
            ended = self.renew_credential() => ended,
            ended = self.save(&unsaved) => ended,
        };
        let last_seen = seat.node();
        drop(seat);
        tracing::info!(node = ?self.name, "an enforcer left");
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
                Some(Up::CommandResult(result)) => drop(awaited.remove(&result.id).map(|waiting| waiting.send(result))),
                Some(Up::Hello(_)) | None => {}
            }
        }
    }

    /// Sends the keys, the policy and its pins, and from then on what changes.
    async fn send_config(&self) -> Result<(), Status> {
        let (control, policy) = (&self.control, &self.node.policy);
        let keyring = control.root.keyring(policy, 1).map_err(|error| Status::internal(error.to_string()))?;
        let mut keys = serde_json::to_string(&keyring).ok().map(|keyring| Keys { keyring });
        let (mut published, mut sent) = (control.publications.follow(policy), Published::default());
        if published.borrow().policy.is_none() {
            control.publications.refresh(&control.store, policy).await.ok();
        }
        loop {
            let current = published.borrow_and_update().clone();
            let version = |published: &Published| published.policy.as_ref().map(|policy| policy.version);
            let pins = current.pins.iter().filter(|&(upstream, tools)| sent.pins.get(upstream) != Some(tools));
            let config = Config {
                policy: current.policy.as_deref().filter(|_| version(&current) != version(&sent)).cloned(),
                keys: keys.take(),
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
            self.control.audit.take(&self.name, taken.drain(..)).await?;
            self.send(Down::RecordsStored(end)).await?;
        }
        Ok(())
    }

    async fn renew_credential(&self) -> Result<(), Status> {
        loop {
            self.send(Down::Credential(node_credential(&self.control.root, &self.node.id, &self.node.policy))).await?;
            sleep(RENEW_EVERY).await;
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
                    store.save_listing(policy, upstream, tools).await?;
                }
                if !listings.is_empty() && store.pin_revisions(policy).await?.len() > pinned {
                    self.control.publications.refresh(store, policy).await?;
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
