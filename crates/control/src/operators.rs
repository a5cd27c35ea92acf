//! Who an admin request comes from, and what they may do. None of it needs the store.

use std::sync::Arc;

use api::Operator;
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use identity::{ClaimNames, Issuer, Rejected, Trust, Verifier};
use tonic::Status;

use crate::{Control, credentials::Admin, now_us};

const TOKEN_PREFIX: &str = "pawl_operator_";
pub const ROLES: [&str; 4] = ["viewer", "approver", "operator", "admin"];

/// Operators who log in elsewhere.
pub struct Oidc {
    pub issuer: Issuer,
    pub name_claim: String,
    pub groups_claim: String,
    pub roles_claim: String,
    pub tenants_claim: String,
    /// A group, and a role that its members have.
    pub group_roles: Vec<(String, String)>,
    pub extra_roots: Vec<u8>,
}

pub(crate) struct Login {
    pub(crate) oidc: Oidc,
    verifier: Arc<Verifier>,
}

/// What a request needs of its operator. Every role can read.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Need {
    Read,
    Operate,
    Administer,
}

/// An authenticated operator.
#[derive(Clone)]
pub(crate) struct Actor(pub(crate) Operator);

impl Actor {
    pub(crate) fn name(&self) -> &str {
        &self.0.name
    }

    /// For what can be kept to the operator's tenants. The caller must do that.
    pub(crate) fn require(&self, need: Need) -> Result<(), Status> {
        let enough: &[&str] = match need {
            Need::Read => &ROLES,
            Need::Operate => &["operator", "admin"],
            Need::Administer => &["admin"],
        };
        if self.0.roles.iter().any(|role| enough.contains(&role.as_str())) {
            return Ok(());
        }
        Err(Status::permission_denied(format!(
            "this needs the role `{}`, which `{}` does not have",
            enough.join("` or `"),
            self.name()
        )))
    }

    pub(crate) fn require_all_tenants(&self) -> Result<(), Status> {
        if self.0.tenants.is_empty() { Ok(()) } else { Err(self.confined("this concerns all tenants")) }
    }

    pub(crate) fn is_limited(&self) -> bool {
        !self.0.tenants.is_empty()
    }

    /// The tenants to ask the store for, one at a time. To the store, an empty one means all.
    pub(crate) fn tenant_filters(&self) -> impl Iterator<Item = &str> {
        self.0.tenants.iter().map(String::as_str).chain((!self.is_limited()).then_some(""))
    }

    pub(crate) fn sees(&self, tenant: &str) -> bool {
        self.0.tenants.is_empty() || self.0.tenants.iter().any(|own| own == tenant)
    }

    /// Holds `tenant` to the operator's own. An empty one becomes theirs if they have just one.
    pub(crate) fn confine(&self, tenant: &mut String) -> Result<(), Status> {
        match self.0.tenants.as_slice() {
            _ if self.sees(tenant) => {}
            [only] if tenant.is_empty() => only.clone_into(tenant),
            _ if tenant.is_empty() => return Err(self.confined("name one with --tenant")),
            _ => return Err(self.confined(&format!("not `{tenant}`"))),
        }
        Ok(())
    }

    fn confined(&self, remark: &str) -> Status {
        Status::permission_denied(format!(
            "`{}` is limited to the tenants `{}`; {remark}",
            self.name(),
            self.0.tenants.join("`, `")
        ))
    }
}

/// A new token, and the hash under which it is kept.
pub(crate) fn new_token() -> Result<(String, String), Status> {
    let mut secret = [0; 32];
    aws_lc_rs::rand::fill(&mut secret).map_err(|_| Status::internal("the system gives no random numbers"))?;
    let token = format!("{TOKEN_PREFIX}{}", URL_SAFE_NO_PAD.encode(secret));
    Ok((blake3::hash(token.as_bytes()).to_string(), token))
}

impl Control {
    pub(crate) async fn identify(&self, token: Option<&[u8]>) -> Result<Actor, Status> {
        let (token, state) = (token.unwrap_or_default(), self.group.current());
        if let Some(Admin { name, issued_ms }) = self.root.open(token) {
            if state.revoked_names.get(&name).is_some_and(|&revoked_ms| issued_ms <= revoked_ms) {
                return Err(Status::unauthenticated("this admin token has been revoked"));
            }
            return Ok(Actor(Operator { name, roles: vec!["admin".into()], ..Operator::default() }));
        }
        if token.starts_with(TOKEN_PREFIX.as_bytes()) {
            let stored = state.operators.get(blake3::hash(token).to_hex().as_str());
            let live = stored.filter(|operator| operator.expires_at_us == 0 || now_us() < operator.expires_at_us);
            return live
                .cloned()
                .map(Actor)
                .ok_or_else(|| Status::unauthenticated("this admin token is unknown, expired or revoked"));
        }
        match &self.login {
            Some(login) if token.starts_with(b"ey") => login.identify(token, &state.revoked_tokens).await,
            _ => Err(Status::unauthenticated(
                "this needs an admin token of this control plane; `pawlgate control admin-token` makes one",
            )),
        }
    }
}

impl Login {
    pub(crate) fn new(oidc: Oidc) -> Self {
        let claims = ClaimNames { user: Some(oidc.name_claim.clone()), ..ClaimNames::default() };
        Self {
            verifier: Verifier::new(
                &Trust { issuers: vec![oidc.issuer.clone()], claims },
                None,
                &oidc.extra_roots,
                None,
            ),
            oidc,
        }
    }

    async fn identify(&self, token: &[u8], revoked: &std::collections::BTreeMap<String, u64>) -> Result<Actor, Status> {
        let refuse = |reason: &str| {
            Status::unauthenticated(format!(
                "this needs an admin token, or a login at {}: {reason}",
                self.oidc.issuer.url
            ))
        };
        let caller = self.verifier.verify(token).await.map_err(|rejected| match rejected {
            Rejected::Invalid(reason) => refuse(&reason),
            unreachable => Status::unavailable(unreachable.to_string()),
        })?;
        let (groups, tenants) =
            (caller.names(&self.oidc.groups_claim).unwrap_or_default(), caller.names(&self.oidc.tenants_claim));
        let by_group =
            self.oidc.group_roles.iter().filter(|(group, _)| groups.contains(group)).map(|(_, role)| role.clone());
        let roles = caller.names(&self.oidc.roles_claim).unwrap_or_default().into_iter().chain(by_group).collect();
        match () {
            () if caller.user.is_empty() => Err(refuse(&format!("the token has no `{}` claim", self.oidc.name_claim))),
            () if caller.names("aud").is_some_and(|audiences| audiences.len() > 1) => {
                Err(refuse("the token has other audiences too, so an agent may hold it"))
            }
            () if caller.delegation_depth > 0 => Err(refuse("the token is held by an agent")),
            () if revoked.contains_key(blake3::Hash::from(caller.fingerprint).to_hex().as_str()) => {
                Err(refuse("the token has been revoked"))
            }
            // An empty list means no tenant here, and must not come to mean all.
            () if tenants.as_ref().is_some_and(Vec::is_empty) => {
                Err(Status::permission_denied("the token is for no tenant"))
            }
            () => {
                let (name, tenants) = (format!("oidc:{}", caller.user), tenants.unwrap_or_default());
                Ok(Actor(Operator {
                    name,
                    roles,
                    groups,
                    tenants,
                    expires_at_us: (caller.expires as i64).saturating_mul(1_000_000),
                    added_by: String::new(),
                    issuer: caller.issuer().into(),
                    subject: caller.subject().into(),
                }))
            }
        }
    }
}
