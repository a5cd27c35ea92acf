//! The registry: letting enforcers join and connect, and forgetting those that are long gone.

use std::{sync::Arc, time::Duration};

use api::{node_service_server::NodeService, *};
use identity::unix_seconds;
use tokio::time::{sleep, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use crate::{
    Control,
    credentials::{self, Join, authenticate},
    jobs::Job,
    now_us, stream,
    views::CarriedHalt,
};

const HELLO_TIMEOUT: Duration = Duration::from_secs(10);
/// How stale the time at which a node was last seen can be after its control node is killed.
const SAVE_EVERY: Duration = Duration::from_secs(60);

pub(crate) struct Service(pub(crate) Arc<Control>);

#[tonic::async_trait]
impl NodeService for Service {
    type SyncStream = ReceiverStream<Result<SyncResponse, Status>>;

    async fn register(&self, request: Request<RegisterRequest>) -> Result<Response<RegisterResponse>, Status> {
        let Join { id: join_token_id, policy, .. } = authenticate(&self.0.root, request.metadata())?;
        self.0.require_state().await?;
        if self.0.group.current().revoked_ids.contains_key(&join_token_id) {
            return Err(Status::unauthenticated(
                "this join token was revoked, by itself or with a node that had joined by it",
            ));
        }
        let node = credentials::Node { id: uuid::Uuid::now_v7().to_string(), policy, join_token_id, expires: 0 };
        Ok(Response::new(RegisterResponse { credential: self.0.node_credential(&node) }))
    }

    async fn sync(&self, request: Request<Streaming<SyncRequest>>) -> Result<Response<Self::SyncStream>, Status> {
        let control = &self.0;
        let credential: credentials::Node = authenticate(&control.root, request.metadata())?;
        control.require_state().await?;
        stream::require_unrevoked(&control.group.current(), &credential.id)?;
        let mut inbox = request.into_inner();
        let Ok(Ok(Some(SyncRequest { message: Some(sync_request::Message::Hello(hello)) }))) =
            timeout(HELLO_TIMEOUT, inbox.message()).await
        else {
            return Err(Status::invalid_argument("a stream begins with Hello"));
        };
        let Hello { name, software, applied_version, shared_ledger, provisional_halts, run, group, index } = hello;
        if name.is_empty() {
            return Err(Status::invalid_argument("a node needs a name"));
        }
        for CarriedHalt(halt) in provisional_halts.iter().filter_map(|sealed| control.root.open(sealed.as_bytes())) {
            control.views.add_provisional(halt);
        }
        let credentials::Node { id, policy, join_token_id, .. } = credential.clone();
        let (live, url) = (true, control.group.own.url.clone());
        let node = Node {
            id,
            name,
            policy,
            software,
            live,
            applied_version,
            control: url,
            join_token_id,
            shared_ledger,
            run,
            ..Node::default()
        };
        let elsewhere =
            if shared_ledger { control.enforcers_elsewhere() } else { control.everywhere(Job::Describe).await.nodes };
        let seat = control.fleet.seat(node, &elsewhere)?;
        Ok(Response::new(stream::start(Arc::clone(control), credential, (group, index), seat, inbox)))
    }

    async fn consult(&self, request: Request<ConsultRequest>) -> Result<Response<ConsultResponse>, Status> {
        let node: credentials::Node = authenticate(&self.0.root, request.metadata())?;
        stream::require_unrevoked(&self.0.group.current(), &node.id)?;
        let asked = request.into_inner().request.ok_or_else(|| Status::invalid_argument("it asks nothing"))?;
        // In a task of its own, so that what is stored is announced even if the enforcer's client has left.
        let control = Arc::clone(&self.0);
        let filing = tokio::spawn(async move { control.consult(&node.policy, asked).await }).await;
        Ok(Response::new(ConsultResponse { filing: filing.map_err(|error| Status::internal(error.to_string()))?? }))
    }

    async fn get_quorum(&self, _: Request<GetQuorumRequest>) -> Result<Response<GetQuorumResponse>, Status> {
        Ok(Response::new(GetQuorumResponse { has_quorum: self.0.views.has_quorum() }))
    }
}

impl Control {
    /// Good from now for as long as the node would be remembered.
    pub(crate) fn node_credential(&self, node: &credentials::Node) -> String {
        self.root.seal(&credentials::Node {
            expires: unix_seconds() + self.settings.forget_nodes_after.as_secs().max(1),
            ..node.clone()
        })
    }

    /// Live enforcers, and as far as the store answers, those that have gone.
    pub(crate) async fn all_nodes(&self) -> Vec<Node> {
        let (found, stored) =
            tokio::join!(self.everywhere(Job::Describe), timeout(Duration::from_secs(1), self.store.nodes()));
        let (mut nodes, state) = (found.nodes, self.group.current());
        nodes.extend(
            stored.into_iter().flatten().flatten().filter(|node| node.last_seen_us >= self.forgotten_before_us()),
        );
        let mut seen = foldhash::HashSet::default();
        nodes.retain(|node| seen.insert(node.id.clone()));
        nodes.iter_mut().for_each(|node| node.revoked = state.revoked_ids.contains_key(&node.id));
        nodes.sort_by(|a, b| (&a.policy, &a.name, a.last_seen_us).cmp(&(&b.policy, &b.name, b.last_seen_us)));
        nodes
    }

    /// Never returns.
    pub(crate) async fn keep_registry_forever(&self) {
        loop {
            sleep(SAVE_EVERY.min(self.settings.forget_nodes_after / 3)).await;
            for node in self.fleet.nodes() {
                self.store.save_node(&node).await.ok();
            }
            self.store.forget_nodes(self.forgotten_before_us()).await.ok();
        }
    }

    fn forgotten_before_us(&self) -> i64 {
        now_us().saturating_sub(self.settings.forget_nodes_after.as_micros() as i64)
    }
}
