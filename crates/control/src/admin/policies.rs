use api::*;
use tonic::Status;

use super::Session;
use crate::store_failed;

impl Session {
    pub(super) async fn apply_policy(self, request: ApplyPolicyRequest) -> Result<ApplyPolicyResponse, Status> {
        self.control.apply(self.actor.name(), request).await
    }

    pub(super) async fn rollback_policy(
        self,
        request: RollbackPolicyRequest,
    ) -> Result<RollbackPolicyResponse, Status> {
        Ok(RollbackPolicyResponse { rollout: Some(self.control.rollback(self.actor.name(), request).await?) })
    }

    pub(super) async fn promote_policy(self, request: PromotePolicyRequest) -> Result<PromotePolicyResponse, Status> {
        Ok(PromotePolicyResponse { rollout: Some(self.control.promote(self.actor.name(), request).await?) })
    }

    pub(super) async fn get_rollout(self, request: GetRolloutRequest) -> Result<GetRolloutResponse, Status> {
        self.control.rollout(&self.control.policy_named(request.policy).await?).await
    }

    pub(super) async fn list_versions(self, request: ListVersionsRequest) -> Result<ListVersionsResponse, Status> {
        let policy = self.control.policy_named(request.policy).await?;
        Ok(ListVersionsResponse { versions: self.control.store.history(&policy).await.map_err(store_failed)? })
    }

    pub(super) async fn get_version(self, request: GetVersionRequest) -> Result<GetVersionResponse, Status> {
        let policy = self.control.policy_named(request.policy).await?;
        let (version, source) = match request.live_before {
            true => self.control.live_version(&policy, request.version).await?,
            false => self.control.version(&policy, request.version).await?,
        };
        Ok(GetVersionResponse { version: Some(version), source })
    }

    pub(super) async fn accept_tools(self, request: AcceptToolsRequest) -> Result<AcceptToolsResponse, Status> {
        let policy = self.control.policy_named(request.policy).await?;
        let changes = self.control.accept_tools(&policy, request.dry_run).await.map_err(store_failed)?;
        for change in changes.iter().filter(|_| !request.dry_run) {
            self.note("policy accept", format!("the tools of `{}` in `{policy}`", change.upstream));
        }
        Ok(AcceptToolsResponse { changes })
    }
}
