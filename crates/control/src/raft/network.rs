//! Raft's own RPCs, over the peer service.

use std::{sync::Arc, time::Duration};

use openraft::{
    BasicNode, RaftNetworkFactory, RaftNetworkV2,
    errors::{RPCError, ReplicationClosed, StreamingError, Unreachable},
    network::RPCOption,
    raft::{AppendEntriesRequest, AppendError, AppendResult, SnapshotResponse, VoteRequest, VoteResponse},
    type_config::alias::{LogIdOf, SnapshotMetaOf, SnapshotOf, VoteOf},
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tonic::Status;

use super::{Group, Types, no_quorum};
use crate::{
    peers::{Address, Ask, Peers, encode},
    state::State,
};

const RPC_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
pub(crate) enum Rpc {
    Append(AppendEntriesRequest<Types>),
    Vote(VoteRequest<Types>),
    PreVote(VoteRequest<Types>),
    Snapshot(VoteOf<Types>, SnapshotMetaOf<Types>, Arc<State>),
}

/// [`AppendError`] without its optional hint, which cannot be serialised.
#[derive(Serialize, Deserialize)]
enum NotAppended {
    Conflict(LogIdOf<Types>),
    HigherVote(VoteOf<Types>),
}

impl Group {
    pub(crate) async fn serve(&self, rpc: Rpc) -> Result<Vec<u8>, Status> {
        match rpc {
            Rpc::Append(request) => {
                encode(&self.raft.append_entries(request).await.map_err(no_quorum)?.map_err(|refusal| match refusal {
                    AppendError::Conflict { log_id, .. } => NotAppended::Conflict(log_id),
                    AppendError::HigherVote(vote) => NotAppended::HigherVote(vote),
                }))
            }
            Rpc::Vote(request) => encode(&self.raft.vote(request).await.map_err(no_quorum)?),
            Rpc::PreVote(request) => encode(&self.raft.pre_vote(request).await.map_err(no_quorum)?),
            Rpc::Snapshot(vote, meta, snapshot) => encode(
                &self
                    .raft
                    .install_full_snapshot(vote, SnapshotOf::<Types, _> { meta, snapshot })
                    .await
                    .map_err(no_quorum)?,
            ),
        }
    }
}

pub(super) struct Network(pub(super) Arc<Peers>);

pub(super) struct Client {
    peers: Arc<Peers>,
    target: Address,
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Client;

    async fn new_client(&mut self, id: u64, node: &BasicNode) -> Client {
        Client { peers: Arc::clone(&self.0), target: Address { id, url: node.addr.clone() } }
    }
}

impl Client {
    async fn send<R: DeserializeOwned>(&self, rpc: Rpc, timeout: Duration) -> Result<R, Unreachable<Types>> {
        self.peers
            .ask(&self.target, &Ask::Raft(Box::new(rpc)), timeout)
            .await
            .map_err(|status| Unreachable::new(&status))
    }
}

impl RaftNetworkV2<Types> for Client {
    type SnapshotData = Arc<State>;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendResult<Types>, RPCError<Types>> {
        Ok(self.send::<Result<_, _>>(Rpc::Append(request), RPC_TIMEOUT).await?.map_err(|refusal| match refusal {
            NotAppended::Conflict(log_id) => AppendError::Conflict { log_id, hint: None },
            NotAppended::HigherVote(vote) => AppendError::HigherVote(vote),
        }))
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        Ok(self.send(Rpc::Vote(request), RPC_TIMEOUT).await?)
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        Ok(self.send(Rpc::PreVote(request), RPC_TIMEOUT).await?)
    }

    async fn full_snapshot(
        &mut self,
        vote: VoteOf<Types>,
        snapshot: SnapshotOf<Types, Arc<State>>,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        option: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        tokio::select! {
            sent = self.send(Rpc::Snapshot(vote, snapshot.meta, snapshot.snapshot), option.hard_ttl()) => Ok(sent?),
            closed = cancel => Err(closed.into()),
        }
    }
}
