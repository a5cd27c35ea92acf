//! Enforcers and control nodes.

use api::*;
use tonic::{Code, Status};

use super::{LONGEST_TTL_SECONDS, Session, expiry, micros};
use crate::{OWN_JOIN_TOKEN, errands::Errand, jobs::Job, join_token, now_ms, state::Change};

const JOIN_TOKEN_SECONDS: u64 = 86_400;

impl Session {
    pub(super) async fn create_join_token(
        self,
        request: CreateJoinTokenRequest,
    ) -> Result<CreateJoinTokenResponse, Status> {
        let CreateJoinTokenRequest { policy, ttl_seconds } = request;
        // Enforcers may join before their policy is published.
        let policy = match policy.as_str() {
            "" => match self.control.live_policy_named(policy).await {
                Err(none) if none.code() == Code::NotFound => policy::DEFAULT_NAME.into(),
                only => only?,
            },
            name if policy::is_valid_name(name) => policy,
            name => return Err(Status::invalid_argument(format!("`{name}` cannot be the name of a policy"))),
        };
        let (id, expires) = (
            uuid::Uuid::now_v7().to_string(),
            expiry(if ttl_seconds == 0 { JOIN_TOKEN_SECONDS } else { ttl_seconds })?,
        );
        self.note("nodes token", format!("{id}, for the policy `{policy}`"));
        Ok(CreateJoinTokenResponse {
            token: join_token(&self.control.root, &id, &policy, expires),
            policy,
            expires_at_us: micros(expires),
        })
    }

    pub(super) async fn list_nodes(self, _: ListNodesRequest) -> Result<ListNodesResponse, Status> {
        Ok(ListNodesResponse { nodes: self.control.all_nodes().await })
    }

    pub(super) async fn revoke_node(self, request: RevokeNodeRequest) -> Result<RevokeNodeResponse, Status> {
        let mut named = self.control.all_nodes().await;
        named.retain(|node| node.id == request.node || node.name == request.node && !node.revoked);
        // A name passes to whichever node next has that address.
        if named.iter().any(|node| node.live) {
            named.retain(|node| node.live);
        }
        let node = match named.as_slice() {
            [node] if node.join_token_id == OWN_JOIN_TOKEN => {
                return Err(Status::failed_precondition("this enforcer is part of `pawlgate run`"));
            }
            [node] => node.clone(),
            [] => {
                return Err(Status::not_found(format!(
                    "no node is named `{}`; `pawlgate nodes list` shows them",
                    request.node
                )));
            }
            _ => {
                return Err(Status::invalid_argument(format!(
                    "several nodes are named `{}`; give an id from `pawlgate nodes list`",
                    request.node
                )));
            }
        };
        let ids = [node.id.clone()]
            .into_iter()
            .chain((!request.keep_join_token).then(|| node.join_token_id.clone()))
            .collect();
        let change =
            Change::RevokeNode { policy: node.policy.clone(), ids, until_ms: now_ms() + LONGEST_TTL_SECONDS * 1000 };
        let (_, reach) = self.control.change(change, &node.policy).await?;
        self.note("nodes revoke", format!("`{}` ({}) of `{}`", node.name, node.id, node.policy));
        Ok(RevokeNodeResponse { node: Some(Node { live: false, revoked: true, ..node }), reach: Some(reach) })
    }

    pub(super) async fn get_cluster(self, _: GetClusterRequest) -> Result<GetClusterResponse, Status> {
        let answered = self.control.everywhere(Job::Describe).await.members;
        let members = self.control.group.members().into_iter().map(|address| {
            let silent = || Member { id: address.name(), state: "unreachable".into(), ..Member::default() };
            Member {
                url: address.url.clone(),
                ..answered.iter().find(|member| member.id == address.name()).cloned().unwrap_or_else(silent)
            }
        });
        let mut members: Vec<_> = members.collect();
        members.sort_by(|a, b| a.url.cmp(&b.url));
        Ok(GetClusterResponse { own: answered.into_iter().next(), members })
    }

    pub(super) async fn add_member(self, request: AddMemberRequest) -> Result<AddMemberResponse, Status> {
        let url = request.url.trim_end_matches('/');
        self.control.at_leader::<()>(Errand::AddMember(url.into())).await?;
        self.note("cluster add", url.into());
        Ok(AddMemberResponse {})
    }

    pub(super) async fn remove_member(self, request: RemoveMemberRequest) -> Result<RemoveMemberResponse, Status> {
        let wanted = request.member.trim_end_matches('/');
        let member =
            self.control.group.members().into_iter().find(|member| member.name() == wanted || member.url == wanted);
        let member = member.ok_or_else(|| {
            Status::not_found(format!("no control node is `{wanted}`; `pawlgate cluster status` shows them"))
        })?;
        self.control.at_leader::<()>(Errand::RemoveMember(member.id)).await?;
        self.note("cluster remove", format!("{} ({})", member.url, member.name()));
        Ok(RemoveMemberResponse {})
    }
}
