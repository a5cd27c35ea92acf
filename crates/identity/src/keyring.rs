use jsonwebtoken::jwk::{Jwk, JwkSet};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{Caller, Cipher, Error, Sealed, seal, signer::Signer, unix_seconds};

/// The longest life of anything that an enforcer signs.
pub const STATEMENT_SECONDS: u64 = 15 * 60;

/// The keys of one policy, as its enforcers hold them. They are kept in memory only.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Keyring {
    pub(crate) policy: String,
    /// The public halves of the control plane's issuer keys.
    pub(crate) issuer: Vec<Jwk>,
    pub(crate) current: [u8; 32],
    pub(crate) earlier: Vec<([u8; 32], bool)>,
    pub(crate) facts: [u8; 32],
}

impl Keyring {
    pub fn seal<T: Sealed>(&self, value: &T) -> String {
        seal::seal(value, &self.current)
    }

    pub fn open<T: Sealed>(&self, token: &[u8]) -> Option<T> {
        std::iter::once(&self.current)
            .chain(self.earlier.iter().map(|(key, _)| key))
            .find_map(|key| seal::open(token, key))
    }

    /// The key for hashes of arguments. It never rotates, so conversations outlive a rotation.
    pub fn fact_key(&self) -> &[u8; 32] {
        &self.facts
    }

    /// For results in the ledger. It never rotates either.
    pub fn cipher(&self) -> Cipher {
        Cipher(blake3::derive_key("pawlgate 2027-01 results", &self.facts))
    }

    /// A JWT that vouches for the notification with this SHA-256.
    pub fn vouch(&self, sha256: &str) -> Result<String, Error> {
        let now = unix_seconds();
        let claims = json!({
            "iss": self.name(), "aud": "pawlgate:webhook",
            "iat": now, "exp": now + STATEMENT_SECONDS, "sha256": sha256,
        });
        Ok(signer(&self.current)?.sign(&claims)?)
    }

    /// A JWT that tells `upstream` who is calling. It ends no later than the caller's own token.
    pub fn statement(&self, caller: &Caller, upstream: &str) -> Result<String, Error> {
        let now = unix_seconds();
        let claims = json!({
            "iss": self.name(), "aud": upstream,
            "iat": now, "exp": caller.expires.min(now + STATEMENT_SECONDS),
            "sub": caller.user, "tenant": caller.tenant, "agent": caller.agent,
            "roles": caller.roles, "scope": caller.scopes.join(" "),
        });
        Ok(signer(&self.current)?.sign(&claims)?)
    }

    /// The `iss` of all that it signs.
    pub(crate) fn name(&self) -> String {
        format!("{}:{}", crate::OWN_ISSUER, self.policy)
    }

    pub(crate) fn trusted(&self) -> impl Iterator<Item = &[u8; 32]> {
        std::iter::once(&self.current)
            .chain(self.earlier.iter().filter_map(|(key, is_trusted)| is_trusted.then_some(key)))
    }

    /// The keys with which upstreams check statements.
    pub fn jwks(&self) -> Result<JwkSet, Error> {
        let keys = self.trusted().map(|key| Ok(signer(key)?.public));
        Ok(JwkSet { keys: keys.collect::<Result<_, Error>>()? })
    }
}

fn signer(key: &[u8; 32]) -> Result<Signer, Error> {
    Ok(Signer::from_seed(&blake3::derive_key("pawlgate 2027-01 statements", key))?)
}
