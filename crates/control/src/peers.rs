//! How control nodes call each other. A request carries a pass that is sealed under the root secret
//! and names the node that it is for; the answer carries the pass's nonce, sealed again. So each side
//! knows that the other holds the secret, and an impostor at a dead node's address learns nothing
//! that another node would accept.

use std::{sync::Arc, time::Duration};

use api::{AskRequest, AskResponse, Bearer, peer_service_client::PeerServiceClient, peer_service_server::PeerService};
use foldhash::HashMap;
use identity::{Root, Sealed, unix_seconds};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tonic::{Request, Response, Status, transport::Channel};
use uuid::Uuid;

use crate::{
    Control,
    credentials::{Credential, authenticate},
    errands::Errand,
    jobs::Job,
    raft::Rpc,
};

/// Long enough that clocks which disagree do not break the group.
const PASS_SECONDS: u64 = 3600;

/// Makes a channel to a URL, with this node's TLS settings.
pub type Dial = Box<dyn Fn(&str) -> anyhow::Result<Channel> + Send + Sync>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Address {
    pub(crate) id: u64,
    pub(crate) url: String,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Ask {
    /// All that can be asked of a node whose id is not known.
    Introduce,
    Raft(Box<Rpc>),
    Leader(Errand),
    Own(Job),
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Pass {
    to: u64,
    nonce: Uuid,
    expires: u64,
}

#[derive(Serialize, Deserialize)]
struct Proof(Uuid);

impl Sealed for Pass {
    const KIND: &str = "peer";
}

impl Credential for Pass {
    const WANTED: &str = "the same --secret-file, and a clock that is within an hour";

    fn expires(&self) -> u64 {
        self.expires
    }
}

impl Sealed for Proof {
    const KIND: &str = "proof";
}

impl Address {
    pub(crate) fn stranger(url: &str) -> Self {
        Self { id: 0, url: url.into() }
    }

    /// The id as operators see it.
    pub(crate) fn name(&self) -> String {
        format!("{:08x}", self.id as u32)
    }
}

pub(crate) struct Peers {
    root: Arc<Root>,
    dial: Dial,
    channels: Mutex<HashMap<String, Channel>>,
}

impl Peers {
    pub(crate) fn new(root: Arc<Root>, dial: Dial) -> Self {
        Self { root, dial, channels: Mutex::default() }
    }

    pub(crate) async fn ask<R: DeserializeOwned>(
        &self,
        peer: &Address,
        ask: &Ask,
        timeout: Duration,
    ) -> Result<R, Status> {
        let pass = Pass { to: peer.id, nonce: Uuid::now_v7(), expires: unix_seconds() + PASS_SECONDS };
        let bearer = Bearer::new(&self.root.seal(&pass)).map_err(|error| Status::internal(error.to_string()))?;
        let mut client = PeerServiceClient::with_interceptor(self.channel(&peer.url)?, bearer)
            .max_decoding_message_size(api::MAX_CONTROL_MESSAGE);
        let answer = tokio::time::timeout(timeout, client.ask(AskRequest { json: encode(ask)?.into() })).await;
        let AskResponse { json, proof } =
            answer.map_err(|_| Status::unavailable("it does not answer"))?.map_err(in_transit)?.into_inner();
        if self.root.open(proof.as_bytes()).is_none_or(|Proof(nonce)| nonce != pass.nonce) {
            return Err(Status::unauthenticated("it does not hold the root secret"));
        }
        decode(&json)
    }

    fn channel(&self, url: &str) -> Result<Channel, Status> {
        let mut channels = self.channels.lock();
        if let Some(channel) = channels.get(url) {
            return Ok(channel.clone());
        }
        let channel = (self.dial)(url).map_err(|error| Status::invalid_argument(error.to_string()))?;
        channels.insert(url.into(), channel.clone());
        Ok(channel)
    }
}

/// A status that has a source comes from the transport, and not from the peer.
fn in_transit(status: Status) -> Status {
    let causes = std::iter::successors(std::error::Error::source(&status), |cause| cause.source());
    causes.last().map(|cause| Status::unavailable(cause.to_string())).unwrap_or(status)
}

pub(crate) fn encode(value: &impl Serialize) -> Result<Vec<u8>, Status> {
    serde_json::to_vec(value).map_err(|error| Status::internal(error.to_string()))
}

pub(crate) fn decode<T: DeserializeOwned>(json: &[u8]) -> Result<T, Status> {
    serde_json::from_slice(json)
        .map_err(|error| Status::internal(format!("a message between nodes cannot be read: {error}")))
}

pub(crate) struct Service(pub(crate) Arc<Control>);

#[tonic::async_trait]
impl PeerService for Service {
    async fn ask(&self, request: Request<AskRequest>) -> Result<Response<AskResponse>, Status> {
        let control = &self.0;
        let pass: Pass = authenticate(&control.root, request.metadata())?;
        let json = match decode(&request.get_ref().json)? {
            Ask::Introduce => encode(&control.group.introduce())?,
            _ if pass.to != control.group.own.id => {
                return Err(Status::unavailable("another node is at this address now"));
            }
            Ask::Raft(rpc) => control.group.serve(*rpc).await?,
            Ask::Leader(errand) => control.run_errand(errand).await?,
            Ask::Own(job) => encode(&control.do_job(job).await)?,
        };
        Ok(Response::new(AskResponse { json: json.into(), proof: control.root.seal(&Proof(pass.nonce)) }))
    }
}
