//! The link to the control plane. One loop connects, says what the node holds, and applies what
//! comes. While it is down the node goes on with what it has, and its records wait in the spool.

mod commands;
mod config;
mod credential;
mod desk;
mod guards;
mod session;
mod shipper;

use std::{sync::Arc, time::Duration};

use api::{
    Bearer, GetQuorumRequest, Hello, SyncRequest, node_service_client::NodeServiceClient, sync_request::Message as Up,
};
pub(crate) use desk::Desk;
use gateway::Gateway;
use guards::Guarding;
use session::Session;
use shipper::Shipper;
use spool::Run;
use tokio::{
    sync::mpsc,
    time::{sleep, timeout},
};
use tokio_stream::{StreamExt, wrappers::ReceiverStream};
use tonic::{Code, Status, Streaming, service::interceptor::InterceptedService, transport::Channel};

use crate::Config;

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// A control node that takes longer than this to answer is passed over for the next.
const OPEN_TIMEOUT: Duration = Duration::from_secs(2);
/// How often a node whose control node is cut off asks the others whether they are too.
const LOOK_ROUND_EVERY: Duration = Duration::from_millis(300);

type Outbox = mpsc::Sender<Up>;

pub(crate) struct Link {
    name: String,
    run: u64,
    control: Vec<Channel>,
    desk: Arc<Desk>,
    gateway: Arc<Gateway>,
    guarding: Guarding,
    shipper: Arc<Shipper>,
}

impl Link {
    pub(crate) fn new(config: Config, gateway: Arc<Gateway>, run: &Run, desk: Arc<Desk>) -> Self {
        let guarding = Guarding::new(Arc::clone(&gateway));
        Self {
            name: config.name,
            run: run.id,
            control: config.control,
            desk,
            gateway,
            guarding,
            shipper: Arc::new(Shipper::new(Arc::clone(&run.spool))),
        }
    }

    /// Returns only if the control plane turns the node away for good.
    pub(crate) async fn run(&self) -> anyhow::Error {
        let refusal = tokio::select! {
            refusal = self.stay_connected() => refusal,
            never = self.guarding.report_forever() => match never {},
        };
        self.gateway.active.withdraw();
        self.sync_spool().await;
        anyhow::anyhow!("the control plane turned this node away: {}", refusal.message())
    }

    pub(crate) fn is_up(&self) -> bool {
        self.desk.channel.lock().is_some()
    }

    pub(crate) async fn flushed(&self) {
        self.shipper.flushed().await;
    }

    pub(crate) async fn sync_spool(&self) {
        if let Err(error) = self.shipper.spool.synced(self.shipper.spool.end()).await {
            tracing::error!(%error, "cannot write the spool");
        }
    }

    async fn stay_connected(&self) -> Status {
        let (mut pause, mut logged) = (FIRST_PAUSE, Vec::new());
        // From a random one, so that a fleet spreads over the control nodes.
        let mut index = fastrand::usize(..self.control.len().max(1));
        while let Some(channel) = self.control.get(index) {
            let status = match timeout(OPEN_TIMEOUT, self.open(channel)).await {
                Ok(Ok((outbox, inbox))) => {
                    tracing::info!("connected to the control plane");
                    (pause, logged) = (FIRST_PAUSE, Vec::new());
                    *self.desk.channel.lock() = Some(channel.clone());
                    let ended = tokio::select! {
                        Err(status) = Session { link: self, outbox }.follow(inbox) => Err(status),
                        better = self.find_quorum(index) => Ok(better),
                    };
                    *self.desk.channel.lock() = None;
                    self.guarding.lose_link();
                    match ended {
                        Err(status) => status,
                        Ok(better) => {
                            tracing::warn!("leaving a control node that is cut off from its cluster");
                            index = better;
                            continue;
                        }
                    }
                }
                Ok(Err(status)) => status,
                Err(_) => Status::unavailable("it does not answer"),
            };
            let never_served = self.gateway.active.live().is_none();
            if status.code() == Code::PermissionDenied || status.code() == Code::Unauthenticated && never_served {
                return status;
            }
            if !logged.iter().any(|message| message == status.message()) {
                tracing::warn!("no link to the control plane: {}", status.message());
                logged.push(status.message().to_owned());
            }
            sleep(pause.mul_f64(0.5 + fastrand::f64())).await;
            (pause, index) = (LONGEST_PAUSE.min(pause * 2), (index + 1) % self.control.len());
        }
        Status::invalid_argument("no control node was given")
    }

    async fn open(&self, channel: &Channel) -> Result<(Outbox, Streaming<api::SyncResponse>), Status> {
        let credential = self.desk.credential.get(channel).await?;
        let (outbox, requests) = mpsc::channel(64);
        let (group, index) = self.guarding.position();
        let hello = Up::Hello(Hello {
            group,
            index,
            name: self.name.clone(),
            run: self.run,
            software: env!("CARGO_PKG_VERSION").into(),
            applied_version: self.gateway.active.live().map_or(0, |live| live.published.latest),
            shared_ledger: self.gateway.engine.ledger().is_shared(),
            provisional_halts: self.guarding.provisional_halts(),
        });
        let requests = tokio_stream::once(hello).chain(ReceiverStream::new(requests));
        match client(channel, &credential)?.sync(requests.map(|message| SyncRequest { message: Some(message) })).await {
            Ok(inbox) => Ok((outbox, inbox.into_inner())),
            Err(status) if status.code() == Code::Unauthenticated => {
                self.desk.credential.forget();
                Err(Status::unavailable(format!("{}; joining again", status.message())))
            }
            Err(status) => Err(status),
        }
    }

    /// Returns when the control node in use has no quorum and another has. If none has, the node
    /// stays, so that a halt given to its control node still reaches it.
    async fn find_quorum(&self, in_use: usize) -> usize {
        let has_quorum = async |channel| {
            let answer =
                client(channel, &self.desk.credential.get(channel).await?)?.get_quorum(GetQuorumRequest {}).await?;
            Ok::<_, Status>(answer.into_inner().has_quorum)
        };
        loop {
            sleep(LOOK_ROUND_EVERY).await;
            for (index, channel) in self.control.iter().enumerate().filter(|&(index, _)| index != in_use) {
                let is_better = self.guarding.is_cut_off()
                    && matches!(timeout(LOOK_ROUND_EVERY, has_quorum(channel)).await, Ok(Ok(true)));
                if is_better && self.guarding.is_cut_off() {
                    return index;
                }
            }
        }
    }
}

async fn send(outbox: &Outbox, message: Up) -> Result<(), Status> {
    outbox.send(message).await.map_err(|_| Status::unavailable("the stream broke"))
}

fn client(channel: &Channel, token: &str) -> Result<NodeServiceClient<InterceptedService<Channel, Bearer>>, Status> {
    let bearer = Bearer::new(token)
        .map_err(|_| Status::unauthenticated("this is not a join token; `pawlgate nodes token` makes one"))?;
    Ok(NodeServiceClient::with_interceptor(channel.clone(), bearer).max_decoding_message_size(api::MAX_CONTROL_MESSAGE))
}
