use api::*;
use tonic::Status;

use super::Session;
use crate::{jobs::Job, operators::Need, store_failed};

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

    pub(super) async fn list_policies(self, _: ListPoliciesRequest) -> Result<ListPoliciesResponse, Status> {
        let mut latest = Vec::new();
        for policy in self.control.store.policies().await.map_err(store_failed)? {
            latest.push(self.control.version(&policy, 0).await?.0);
        }
        Ok(ListPoliciesResponse { latest })
    }

    pub(super) async fn check_call(self, request: CheckCallRequest) -> Result<CheckCallResponse, Status> {
        let (policy, call) = (self.control.live_policy_named(request.policy).await?, request.call.unwrap_or_default());
        if call.user.is_empty() || call.tenant.is_empty() {
            return Err(Status::invalid_argument("a call needs a user and a tenant"));
        }
        let mut found = self.control.everywhere(Job::Check { policy, call: call.into() }).await;
        match (found.check, found.errors.pop()) {
            (None, Some(error)) => Err(Status::failed_precondition(error)),
            (None, None) => Err(Status::unavailable("no enforcer of that policy is connected")),
            (check, _) => Ok(CheckCallResponse { check }),
        }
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
        self.actor.require(if request.dry_run { Need::Read } else { Need::Operate })?;
        let policy = self.control.policy_named(request.policy).await?;
        let mut changes = self.control.store.pins(&policy).await.map_err(store_failed)?;
        changes.retain(|pin| pin.listed != pin.pinned);
        let digest = blake3::hash(&serde_json::to_vec(&changes).unwrap_or_default()).to_string();
        if !request.expected_digest.is_empty() && request.expected_digest != digest {
            return Err(Status::aborted("the tools have changed again; look at them once more"));
        } else if !request.dry_run {
            self.control.accept_tools(&policy, &changes).await.map_err(store_failed)?;
        }
        for change in changes.iter().filter(|_| !request.dry_run) {
            self.note("policy accept", format!("the tools of `{}` in `{policy}`", change.upstream));
        }
        Ok(AcceptToolsResponse { changes, digest })
    }
}
