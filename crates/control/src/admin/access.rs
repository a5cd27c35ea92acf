//! Agent tokens, operators and keys.

use api::*;
use identity::{AgentToken, Unverified};
use tonic::Status;

use super::{Session, expiry, micros, require_short};
use crate::{
    ROLES,
    credentials::{Credential, Join},
    now_ms,
    operators::{self, Need},
    state::Change,
};

const AGENT_TOKEN_SECONDS: u64 = 3600;

impl Session {
    pub(super) async fn mint_token(self, request: MintTokenRequest) -> Result<MintTokenResponse, Status> {
        let MintTokenRequest { user, mut tenant, agent, roles, scopes, claims, conversation, ttl_seconds } = request;
        self.actor.confine(&mut tenant)?;
        if user.is_empty() || tenant.is_empty() {
            return Err(Status::invalid_argument("a token needs a user and a tenant"));
        }
        let claims = claims.into_iter().map(|(name, json)| match serde_json::from_str(&json) {
            Ok(value) => Ok((name, value)),
            Err(error) => Err(Status::invalid_argument(format!("the claim `{name}` is not JSON: {error}"))),
        });
        let (claims, expires) = (
            claims.collect::<Result<_, _>>()?,
            expiry(if ttl_seconds == 0 { AGENT_TOKEN_SECONDS } else { ttl_seconds })?,
        );
        self.control.require_state().await?;
        let (detail, for_tenant) =
            (format!("for the user `{user}`, with the roles [{}]", roles.join(", ")), tenant.clone());
        let token = AgentToken {
            id: uuid::Uuid::now_v7().simple().to_string(),
            user,
            tenant,
            agent,
            conversation,
            roles,
            scopes,
            claims,
            expires,
        };
        let token = self.control.root.mint(token, self.control.group.current().issuer_version());
        let token = token.map_err(|error| Status::invalid_argument(error.to_string()))?;
        self.control.audit.note(self.actor.name(), "token", detail, &for_tenant);
        Ok(MintTokenResponse { token, expires_at_us: micros(expires) })
    }

    pub(super) async fn revoke_token(self, request: RevokeTokenRequest) -> Result<RevokeTokenResponse, Status> {
        if let Some(join) = self.control.root.open::<Join>(request.token.trim().as_bytes()) {
            self.actor.require(Need::Administer).and(self.actor.require_all_tenants())?;
            let change =
                Change::Retire { id: join.id.clone(), attempt: None, until_ms: join.expires().saturating_mul(1000) };
            let (_, reach) = self.control.change(change, &join.policy).await?;
            self.note("token revoke", format!("the join token {}", join.id));
            return Ok(RevokeTokenResponse { reach: Some(reach) });
        }
        let not_one = || {
            Status::invalid_argument(
                "this is not an agent token or a join token; `pawlgate operators revoke` and `pawlgate nodes revoke` end the others",
            )
        };
        let Unverified { caller, is_own } = Unverified::read(request.token.trim().as_bytes()).ok_or_else(not_one)?;
        // Where an outside token keeps its tenant is for each policy to say.
        let mut tenant =
            if is_own { caller.tenant } else { self.actor.require_all_tenants().map(|()| String::new())? };
        self.actor.confine(&mut tenant)?;
        // Kept a day longer, for enforcers whose clocks are behind.
        let until_ms = caller.expires.saturating_add(86_400).saturating_mul(1000);
        let change = Change::RevokeToken {
            fingerprint: blake3::Hash::from(caller.fingerprint).to_string(),
            until_ms,
            limited: self.actor.is_limited(),
        };
        let (_, reach) = self.control.change(change, "").await?;
        self.control.audit.note(
            self.actor.name(),
            "token revoke",
            format!("of the user `{:.200}`", caller.user),
            &tenant,
        );
        Ok(RevokeTokenResponse { reach: Some(reach) })
    }

    pub(super) async fn rotate_keys(self, request: RotateKeysRequest) -> Result<RotateKeysResponse, Status> {
        expiry(request.retire_after_seconds.unwrap_or(0))?;
        // So that the count of rotations is the group's, and not that of a node which lags.
        self.control.change(Change::Tidy, "").await?;
        let (from, retire_at_ms) =
            (self.control.group.current().rotations, request.retire_after_seconds.map(|after| now_ms() + after * 1000));
        let (_, reach) = self.control.change(Change::Rotate { from, retire_at_ms }, "").await?;
        let issuer_version = self.control.group.current().issuer_version();
        self.note("keys rotate", format!("to version {issuer_version}"));
        Ok(RotateKeysResponse { issuer_version, reach: Some(reach) })
    }

    pub(super) async fn add_operator(self, request: AddOperatorRequest) -> Result<AddOperatorResponse, Status> {
        let AddOperatorRequest { name, roles, groups, tenants, ttl_seconds } = request;
        require_short([&name].into_iter().chain(&groups).chain(&tenants))?;
        if matches!(name.as_str(), "" | "admin" | "run" | "pawlgate") || name.starts_with("oidc:") {
            return Err(Status::invalid_argument(format!(
                "`{name}` could be taken for another author of changes; choose another name"
            )));
        }
        if tenants.contains(&String::new()) {
            return Err(Status::invalid_argument("a tenant must not be empty"));
        }
        if roles.is_empty() || roles.iter().any(|role| !ROLES.contains(&role.as_str())) {
            return Err(Status::invalid_argument(format!(
                "an operator has one or more of the roles `{}`",
                ROLES.join("`, `")
            )));
        }
        let detail =
            format!("`{name}`, with the roles [{}] and the tenants [{}]", roles.join(", "), tenants.join(", "));
        let operator = Operator {
            issuer: identity::OWN_ISSUER.into(),
            subject: name.clone(),
            name,
            roles,
            groups,
            tenants,
            expires_at_us: micros(expiry(ttl_seconds)?),
            added_by: self.actor.name().into(),
        };
        let (hash, token) = operators::new_token()?;
        self.control.change(Change::AddOperator { hash, operator: operator.clone() }, "").await?;
        self.note("operators add", detail);
        Ok(AddOperatorResponse { token, operator: Some(operator) })
    }

    pub(super) async fn list_operators(self, _: ListOperatorsRequest) -> Result<ListOperatorsResponse, Status> {
        let mut operators: Vec<_> = self.control.group.current().operators.values().cloned().collect();
        operators.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(ListOperatorsResponse { operators })
    }

    pub(super) async fn revoke_operator(
        self,
        RevokeOperatorRequest { name, from_secret }: RevokeOperatorRequest,
    ) -> Result<RevokeOperatorResponse, Status> {
        require_short([&name])?;
        if name.starts_with("oidc:") {
            return Err(Status::invalid_argument(
                "remove this operator at the issuer; `pawlgate token revoke` ends one of their tokens",
            ));
        }
        let was_stored = self.control.group.current().operators.values().any(|operator| operator.name == name);
        if !was_stored && !from_secret {
            return Err(Status::not_found(format!(
                "no operator is named `{name}`; for tokens of `control admin-token`, pass --from-secret"
            )));
        }
        self.control.change(Change::RevokeOperator { name: name.clone() }, "").await?;
        self.note("operators revoke", format!("`{name}`"));
        Ok(RevokeOperatorResponse {})
    }

    pub(super) async fn create_login(self, _: CreateLoginRequest) -> Result<CreateLoginResponse, Status> {
        let public_url = self.control.settings.public_url.clone().unwrap_or_default();
        Ok(CreateLoginResponse { token: self.control.new_login(self.actor.1), public_url })
    }

    pub(super) async fn open_session(self, _: OpenSessionRequest) -> Result<OpenSessionResponse, Status> {
        Ok(OpenSessionResponse { token: self.control.new_session(self.actor.1) })
    }

    pub(super) async fn close_session(self, _: CloseSessionRequest) -> Result<CloseSessionResponse, Status> {
        self.control.end_session(self.actor.1).await.map(|()| CloseSessionResponse {})
    }

    pub(super) async fn who_am_i(self, _: WhoAmIRequest) -> Result<WhoAmIResponse, Status> {
        Ok(WhoAmIResponse { operator: Some(self.actor.0), has_quorum: self.control.views.has_quorum() })
    }
}
