//! The operators' API. Every method first checks the admin token.

use std::{sync::Arc, time::Duration};

use api::{admin_service_server::AdminService, *};
use futures_util::{StreamExt, stream::BoxStream};
use identity::{AgentToken, unix_seconds};
use tonic::{Code, Request, Response, Status};

use crate::{
    Control,
    credentials::{Admin, authenticate, join_token},
    store_failed,
};

const AGENT_TOKEN_SECONDS: u64 = 3600;
const JOIN_TOKEN_SECONDS: u64 = 86_400;
const LONGEST_TOKEN_SECONDS: u64 = 3660 * 86_400;
const RESUME_WAIT: Duration = Duration::from_secs(30);
/// How long an export waits for enforcers to hand over what they have just recorded.
const FLUSH_WAIT: Duration = Duration::from_secs(2);

type Answer<T> = Result<Response<T>, Status>;

pub(crate) struct Service(pub(crate) Arc<Control>);

impl Service {
    fn admit<T>(&self, request: Request<T>) -> Result<(Admin, T), Status> {
        Ok((authenticate(&self.0.root, &request)?, request.into_inner()))
    }
}

#[tonic::async_trait]
impl AdminService for Service {
    type ExportAuditStream = BoxStream<'static, Result<ExportAuditResponse, Status>>;

    async fn apply_policy(&self, request: Request<ApplyPolicyRequest>) -> Answer<ApplyPolicyResponse> {
        let (admin, request) = self.admit(request)?;
        Ok(Response::new(ApplyPolicyResponse { rollout: Some(self.0.apply(&admin.name, request).await?) }))
    }

    async fn rollback_policy(&self, request: Request<RollbackPolicyRequest>) -> Answer<RollbackPolicyResponse> {
        let (admin, request) = self.admit(request)?;
        Ok(Response::new(RollbackPolicyResponse { rollout: Some(self.0.rollback(&admin.name, request).await?) }))
    }

    async fn list_versions(&self, request: Request<ListVersionsRequest>) -> Answer<ListVersionsResponse> {
        let policy = self.0.policy_named(self.admit(request)?.1.policy).await?;
        Ok(Response::new(ListVersionsResponse { versions: self.0.store.history(&policy).await.map_err(store_failed)? }))
    }

    async fn get_version(&self, request: Request<GetVersionRequest>) -> Answer<GetVersionResponse> {
        let (_, request) = self.admit(request)?;
        let (version, source) = self.0.version(&self.0.policy_named(request.policy).await?, request.version).await?;
        Ok(Response::new(GetVersionResponse { version: Some(version), source }))
    }

    async fn accept_tools(&self, request: Request<AcceptToolsRequest>) -> Answer<AcceptToolsResponse> {
        let (_, request) = self.admit(request)?;
        let policy = self.0.policy_named(request.policy).await?;
        Ok(Response::new(AcceptToolsResponse {
            changes: self.0.accept_tools(&policy, request.dry_run).await.map_err(store_failed)?,
        }))
    }

    async fn mint_token(&self, request: Request<MintTokenRequest>) -> Answer<MintTokenResponse> {
        let MintTokenRequest { user, tenant, agent, roles, scopes, claims, conversation, ttl_seconds } =
            self.admit(request)?.1;
        if user.is_empty() || tenant.is_empty() {
            return Err(Status::invalid_argument("a token needs a user and a tenant"));
        }
        let claims = claims.into_iter().map(|(name, json)| match serde_json::from_str(&json) {
            Ok(value) => Ok((name, value)),
            Err(error) => Err(Status::invalid_argument(format!("the claim `{name}` is not JSON: {error}"))),
        });
        let (claims, expires) = (claims.collect::<Result<_, _>>()?, expiry(ttl_seconds, AGENT_TOKEN_SECONDS)?);
        let token = self.0.root.mint(AgentToken { user, tenant, agent, conversation, roles, scopes, claims, expires });
        let token = token.map_err(|error| Status::invalid_argument(error.to_string()))?;
        Ok(Response::new(MintTokenResponse { token, expires_at_us: expires.cast_signed() * 1_000_000 }))
    }

    async fn create_join_token(&self, request: Request<CreateJoinTokenRequest>) -> Answer<CreateJoinTokenResponse> {
        let CreateJoinTokenRequest { policy, ttl_seconds } = self.admit(request)?.1;
        // Enforcers may join before their policy is published.
        let policy = match policy.as_str() {
            "" => match self.0.policy_named(policy).await {
                Err(none) if none.code() == Code::NotFound => policy::DEFAULT_NAME.into(),
                only => only?,
            },
            name if policy::is_valid_name(name) => policy,
            name => {
                return Err(Status::invalid_argument(format!("`{name}` cannot be the name of a policy")));
            }
        };
        let expires = expiry(ttl_seconds, JOIN_TOKEN_SECONDS)?;
        let token = join_token(&self.0.root, &policy, expires);
        Ok(Response::new(CreateJoinTokenResponse { token, policy, expires_at_us: expires.cast_signed() * 1_000_000 }))
    }

    async fn list_nodes(&self, request: Request<ListNodesRequest>) -> Answer<ListNodesResponse> {
        self.admit(request)?;
        let (mut nodes, live) = (self.0.store.nodes().await.map_err(store_failed)?, self.0.fleet.nodes());
        nodes.retain(|stored| live.iter().all(|live| live.id != stored.id));
        nodes.extend(live);
        nodes.sort_by(|a, b| (&a.policy, &a.name, a.last_seen_us).cmp(&(&b.policy, &b.name, b.last_seen_us)));
        Ok(Response::new(ListNodesResponse { nodes }))
    }

    async fn resume(&self, request: Request<ResumeRequest>) -> Answer<ResumeResponse> {
        let (admin, ResumeRequest { policy, stopped }) = self.admit(request)?;
        let filter = stopped.ok_or_else(|| Status::invalid_argument("say which stopped conversations to resume"))?;
        let policy = self.0.policy_named(policy).await?;
        // Only enforcers reach the ledger.
        let resumed = self.0.fleet.command_any(&policy, &command::Command::Resume(filter), RESUME_WAIT).await?.resumed;
        tracing::info!(by = ?admin.name, policy, "resumed {} conversation(s)", resumed.len());
        Ok(Response::new(ResumeResponse { resumed }))
    }

    async fn export_audit(&self, request: Request<ExportAuditRequest>) -> Answer<Self::ExportAuditStream> {
        let (_, filter) = self.admit(request)?;
        self.0.fleet.command_all(None, &command::Command::Flush(Flush {}), FLUSH_WAIT).await;
        self.0.audit.stored().await;
        let pages = self
            .0
            .store
            .calls(filter)
            .map(|page| page.map(|calls| ExportAuditResponse { calls }).map_err(store_failed));
        Ok(Response::new(pages.boxed()))
    }
}

fn expiry(ttl_seconds: u64, default: u64) -> Result<u64, Status> {
    match ttl_seconds {
        0 => Ok(unix_seconds() + default),
        1..=LONGEST_TOKEN_SECONDS => Ok(unix_seconds() + ttl_seconds),
        _ => Err(Status::invalid_argument("a token can last ten years at most")),
    }
}
