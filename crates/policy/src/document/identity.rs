//! Who may call.

use crate::located::{At, Maybe};
use schemars::JsonSchema;
use serde::Deserialize;

/// Who may call.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct Identity {
    /// Issuers to trust besides the control plane.
    pub(crate) issuers: Vec<Issuer>,
    pub(crate) claims: Claims,
    /// Subjects that are refused unless they act for a user.
    pub(crate) service_accounts: Vec<String>,
    /// Subjects that may act as themselves.
    pub(crate) workloads: Vec<String>,
    /// The longest `act` chain. Default: 3.
    pub(crate) max_delegation_depth: Maybe<u32>,
    pub(crate) anonymous: Maybe<Anonymous>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Issuer {
    /// The tokens' `iss`.
    pub(crate) url: At<String>,
    /// The tokens' `aud`.
    pub(crate) audience: At<String>,
    /// Where the keys are. Default: found through OIDC discovery.
    #[serde(default)]
    pub(crate) jwks_url: Maybe<String>,
}

/// Which claims of an outside issuer's tokens hold each fact.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct Claims {
    pub(crate) user: Maybe<String>,
    pub(crate) tenant: Maybe<String>,
    pub(crate) agent: Maybe<String>,
    pub(crate) conversation: Maybe<String>,
    pub(crate) roles: Maybe<String>,
    pub(crate) scopes: Maybe<String>,
}

/// Who a request without a token is. Without this, it is refused.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Anonymous {
    pub(crate) user: String,
    pub(crate) tenant: String,
}
