//! Who an admin request comes from, and what they may do. None of it needs the store.

use api::Operator;
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use tonic::Status;

use crate::{
    Control,
    credentials::Admin,
    now_us,
    sessions::{Proof, Visit},
};

const TOKEN_PREFIX: &str = "pawl_operator_";
pub const ROLES: [&str; 4] = ["viewer", "approver", "operator", "admin"];

/// What a request needs of its operator. Every role can read.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Need {
    Read,
    Operate,
    Administer,
}

/// An authenticated operator.
#[derive(Clone)]
pub(crate) struct Actor(pub(crate) Operator, pub(crate) Visit);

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
        let token = token.unwrap_or_default();
        let proof = match &self.login {
            _ if let Some(visit) = self.visit(token).await? => return self.honour(visit),
            _ if let Some(admin) = self.root.open(token) => Proof::Secret(admin),
            _ if token.starts_with(TOKEN_PREFIX.as_bytes()) => Proof::Stored(blake3::hash(token).to_string()),
            Some(login) if token.starts_with(b"ey") => login.identify(token).await?,
            _ => {
                return Err(Status::unauthenticated(
                    "this needs an admin token of this control plane; `pawlgate control admin-token` makes one",
                ));
            }
        };
        self.honour(Visit { id: String::new(), proof, until_ms: u64::MAX })
    }

    /// Checked at each request, so that a session ends with the token that it was made from.
    fn honour(&self, visit: Visit) -> Result<Actor, Status> {
        let state = self.group.current();
        let operator = match &visit.proof {
            Proof::Secret(Admin { name, issued_ms }) => state
                .revoked_names
                .get(name)
                .is_none_or(|revoked_ms| revoked_ms < issued_ms)
                .then(|| Operator { name: name.clone(), roles: vec!["admin".into()], ..Operator::default() }),
            Proof::Stored(hash) => state.operators.get(hash).cloned(),
            Proof::Oidc(fingerprint, operator) => {
                (!state.revoked_tokens.contains_key(fingerprint)).then(|| Operator::clone(operator))
            }
        };
        let live = operator.filter(|operator| operator.expires_at_us == 0 || now_us() < operator.expires_at_us);
        live.map(|operator| Actor(operator, visit))
            .ok_or_else(|| Status::unauthenticated("this admin token is unknown, expired or revoked"))
    }
}
