//! Operators who log in elsewhere.

use crate::sessions::Proof;
use api::Operator;
use identity::{ClaimNames, Issuer, Rejected, Trust, Verifier};
use std::sync::Arc;
use tonic::Status;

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

pub(crate) struct Provider {
    pub(crate) oidc: Oidc,
    verifier: Arc<Verifier>,
}

impl Provider {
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

    pub(crate) async fn identify(&self, token: &[u8]) -> Result<Proof, Status> {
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
            // An empty list means no tenant here, and must not come to mean all.
            () if tenants.as_ref().is_some_and(Vec::is_empty) => {
                Err(Status::permission_denied("the token is for no tenant"))
            }
            () => {
                let (name, tenants) = (format!("oidc:{}", caller.user), tenants.unwrap_or_default());
                Ok(Proof::Oidc(
                    blake3::Hash::from(caller.fingerprint).to_string(),
                    Box::new(Operator {
                        name,
                        roles,
                        groups,
                        tenants,
                        expires_at_us: (caller.expires as i64).saturating_mul(1_000_000),
                        added_by: String::new(),
                        issuer: caller.issuer().into(),
                        subject: caller.subject().into(),
                    }),
                ))
            }
        }
    }
}
