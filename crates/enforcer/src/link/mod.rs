//! The link to the control plane. One loop connects, says what the node holds, and applies what
//! comes. While it is down the node goes on with what it has, and its records wait in the spool.

mod config;
mod credential;
mod shipper;

use std::{convert::Infallible, sync::Arc, time::Duration};

use api::{
    Bearer, Command, CommandResult, Hello, SyncRequest, command, node_service_client::NodeServiceClient,
    sync_request::Message as Up, sync_response::Message as Down,
};
use config::Applier;
use credential::Credential;
use gateway::Gateway;
use shipper::Shipper;
use spool::Spool;
use tokio::{
    sync::mpsc,
    time::{sleep, timeout},
};
use tokio_stream::{StreamExt, wrappers::ReceiverStream};
use tonic::{Code, Status, Streaming, service::interceptor::InterceptedService, transport::Channel};

use crate::Config;

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// A control node that takes longer than this to open the stream is passed over for the next.
const OPEN_TIMEOUT: Duration = Duration::from_secs(3);
/// A policy that could not be applied is tried again this often: a missing secret may have come.
const RETRY_POLICY: Duration = Duration::from_secs(2);

type Outbox = mpsc::Sender<Up>;

pub(crate) struct Link {
    name: String,
    control: Vec<Channel>,
    credential: Credential,
    gateway: Arc<Gateway>,
    shipper: Arc<Shipper>,
}

impl Link {
    pub(crate) fn new(config: Config, gateway: Arc<Gateway>, spool: Arc<Spool>) -> Self {
        let credential = Credential::new(&config.data, config.join_token);
        Self { name: config.name, control: config.control, credential, gateway, shipper: Arc::new(Shipper::new(spool)) }
    }

    pub(crate) async fn run(&self) -> anyhow::Error {
        let (mut pause, mut last_error) = (FIRST_PAUSE, String::new());
        // From a random one, so that a fleet spreads over the control nodes.
        for channel in self.control.iter().cycle().skip(fastrand::usize(..self.control.len().max(1))) {
            let opened = timeout(OPEN_TIMEOUT, self.open(channel))
                .await
                .unwrap_or_else(|_| Err(Status::unavailable("it does not answer")));
            let status = match opened {
                Ok((outbox, inbox)) => {
                    tracing::info!("connected to the control plane");
                    (pause, last_error) = (FIRST_PAUSE, String::new());
                    let Err(status) = self.follow(&outbox, inbox).await;
                    status
                }
                Err(status) if status.code() == Code::Unauthenticated && self.gateway.active.live().is_none() => {
                    return anyhow::anyhow!("the control plane turned this node away: {}", status.message());
                }
                Err(status) => status,
            };
            if status.message() != last_error {
                last_error = status.message().into();
                tracing::warn!("no link to the control plane: {last_error}");
            }
            sleep(pause.mul_f64(0.5 + fastrand::f64())).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
        anyhow::anyhow!("no control node was given")
    }

    pub(crate) async fn flushed(&self) {
        self.shipper.flushed().await;
    }

    pub(crate) async fn sync_spool(&self) {
        if let Err(error) = self.shipper.spool.synced(self.shipper.spool.end()).await {
            tracing::error!(%error, "cannot write the spool");
        }
    }

    async fn open(&self, channel: &Channel) -> Result<(Outbox, Streaming<api::SyncResponse>), Status> {
        let credential = self.credential.get(channel).await?;
        let (outbox, requests) = mpsc::channel(16);
        let hello = Up::Hello(Hello {
            name: self.name.clone(),
            software: env!("CARGO_PKG_VERSION").into(),
            applied_version: self.gateway.active.live().map_or(0, |live| live.revision.version),
            shared_ledger: self.gateway.engine.ledger().is_shared(),
        });
        let requests = tokio_stream::once(hello)
            .chain(ReceiverStream::new(requests))
            .map(|message| SyncRequest { message: Some(message) });
        match client(channel, &credential)?.sync(requests).await {
            Ok(inbox) => Ok((outbox, inbox.into_inner())),
            Err(status) if status.code() == Code::Unauthenticated => {
                self.credential.forget();
                Err(Status::unavailable(format!("{}; joining again", status.message())))
            }
            Err(status) => Err(status),
        }
    }

    async fn follow(&self, outbox: &Outbox, inbox: Streaming<api::SyncResponse>) -> Result<Infallible, Status> {
        tokio::select! {
            ended = self.receive(outbox, inbox) => ended,
            ended = self.report_listings(outbox) => ended,
            ended = self.shipper.ship(outbox) => ended,
        }
    }

    async fn receive(&self, outbox: &Outbox, mut inbox: Streaming<api::SyncResponse>) -> Result<Infallible, Status> {
        let mut applier = Applier::new(Arc::clone(&self.gateway));
        let mut retry = tokio::time::interval(RETRY_POLICY);
        loop {
            let message = tokio::select! {
                message = inbox.message() => message?.ok_or_else(|| Status::unavailable("it ended the stream"))?.message,
                _ = retry.tick() => Some(Down::Config(api::Config::default())).filter(|_| applier.has_refused()),
            };
            match message {
                Some(Down::Config(config)) => {
                    if let Some(ack) = applier.apply(config).await? {
                        send(outbox, Up::Ack(ack)).await?;
                    }
                }
                Some(Down::RecordsStored(position)) => self.shipper.acknowledge(position),
                Some(Down::Command(command)) => {
                    let (done, outbox) =
                        (obey(command, Arc::clone(&self.gateway), Arc::clone(&self.shipper)), outbox.clone());
                    tokio::spawn(async move {
                        tokio::select! {
                            result = done => drop(outbox.send(Up::CommandResult(result)).await),
                            () = outbox.closed() => {}
                        }
                    });
                }
                Some(Down::Credential(credential)) => self.credential.replace(&credential),
                None => {}
            }
        }
    }

    async fn report_listings(&self, outbox: &Outbox) -> Result<Infallible, Status> {
        let (mut listings, mut sent) = (self.gateway.active.listings(), policy::Catalog::new());
        loop {
            let current = listings.borrow_and_update().clone();
            for (upstream, listing) in
                current.iter().filter(|(name, listing)| sent.get(*name).is_none_or(|sent| !Arc::ptr_eq(sent, listing)))
            {
                send(outbox, Up::Listing(api::Listing { upstream: upstream.clone(), tools: listing.json.clone() }))
                    .await?;
            }
            sent = current;
            listings.changed().await.map_err(|_| Status::cancelled("the node is stopping"))?;
        }
    }
}

async fn obey(command: Command, gateway: Arc<Gateway>, shipper: Arc<Shipper>) -> CommandResult {
    let mut result = CommandResult { id: command.id, ..CommandResult::default() };
    match (command.command, gateway.active.live()) {
        (Some(command::Command::Flush(_)), _) => shipper.flushed().await,
        (Some(command::Command::Resume(filter)), Some(live)) => {
            match gateway.engine.resume(&live.revision.policy.name, &filter).await {
                Ok(resumed) => result.resumed = resumed,
                Err(error) => result.error = error.to_string(),
            }
        }
        (Some(_), None) => result.error = "the node has no policy yet".into(),
        (None, _) => result.error = "the node is too old for this command".into(),
    }
    result
}

async fn send(outbox: &Outbox, message: Up) -> Result<(), Status> {
    outbox.send(message).await.map_err(|_| Status::unavailable("the stream broke"))
}

fn client(channel: &Channel, token: &str) -> Result<NodeServiceClient<InterceptedService<Channel, Bearer>>, Status> {
    let bearer = Bearer::new(token)
        .map_err(|_| Status::unauthenticated("this is not a join token; `pawlgate nodes token` makes one"))?;
    Ok(NodeServiceClient::with_interceptor(channel.clone(), bearer).max_decoding_message_size(api::MAX_CONTROL_MESSAGE))
}
