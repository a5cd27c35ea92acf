use serde_json::{Map, Value, json};

use crate::{Cipher, Error, Keyring, OWN_ISSUER, Sealed, seal, signer::Signer, unix_seconds};

/// The secret that control nodes share.
pub struct Root([u8; 32]);

/// What an agent token says.
#[derive(Default)]
pub struct AgentToken {
    /// Tells it from a token with the same claims, which a revocation must not end too.
    pub id: String,
    pub user: String,
    pub tenant: String,
    pub agent: String,
    pub conversation: String,
    pub roles: Vec<String>,
    pub scopes: Vec<String>,
    pub claims: Map<String, Value>,
    /// Seconds since the Unix epoch.
    pub expires: u64,
}

/// Which keys are in use for one policy.
#[derive(Default)]
pub struct KeyVersions {
    /// Of the issuer's: all under which agent tokens count.
    pub issuer: Vec<u32>,
    /// Of the policy's: the one to sign with.
    pub current: u32,
    /// Those that still open permits, and whether upstreams should still believe their statements.
    pub earlier: Vec<(u32, bool)>,
}

impl Root {
    /// Space around the secret is ignored: an editor's final newline must not change every key.
    pub fn new(secret: &[u8]) -> Result<Self, Error> {
        match secret.trim_ascii() {
            short if secret.len() < 32 || short.len() < 24 => Err(Error::ShortSecret(short.len())),
            secret => Ok(Self(blake3::derive_key("pawlgate 2027-01 root", secret))),
        }
    }

    pub fn seal<T: Sealed>(&self, value: &T) -> String {
        seal::seal(value, &self.derive(&["seal", T::KIND]))
    }

    pub fn open<T: Sealed>(&self, token: &[u8]) -> Option<T> {
        seal::open(token, &self.derive(&["seal", T::KIND]))
    }

    /// For what the control plane stores.
    pub fn cipher(&self) -> Cipher {
        Cipher(self.derive(&["store"]))
    }

    /// For signing the chain of records.
    pub fn audit_key(&self) -> [u8; 32] {
        self.derive(&["audit"])
    }

    pub fn mint(&self, token: AgentToken, issuer_version: u32) -> Result<String, Error> {
        let own = json!({
            "jti": token.id, "iss": OWN_ISSUER, "aud": OWN_ISSUER, "iat": unix_seconds(), "exp": token.expires,
            "sub": token.user, "tenant": token.tenant, "agent": token.agent, "conversation": token.conversation,
            "roles": token.roles, "scope": token.scopes.join(" "),
        });
        let mut claims = token.claims;
        for (name, value) in own.as_object().into_iter().flatten() {
            if claims.contains_key(name) {
                return Err(Error::ReservedClaim(name.clone()));
            }
            if value != "" {
                claims.insert(name.clone(), value.clone());
            }
        }
        Ok(self.issuer(issuer_version)?.sign(&claims.into())?)
    }

    /// What an enforcer of `policy` gets: those versions of that policy's keys, and no way to any other.
    pub fn keyring(&self, policy: &str, versions: &KeyVersions) -> Result<Keyring, Error> {
        let key = |version: u32| self.derive(&["policy", policy, &version.to_string()]);
        Ok(Keyring {
            policy: policy.into(),
            issuer: versions
                .issuer
                .iter()
                .map(|&version| Ok(self.issuer(version)?.public))
                .collect::<Result<_, Error>>()?,
            current: key(versions.current),
            earlier: versions.earlier.iter().map(|&(version, is_trusted)| (key(version), is_trusted)).collect(),
            facts: self.derive(&["facts", policy]),
        })
    }

    fn issuer(&self, version: u32) -> Result<Signer, Error> {
        Ok(Signer::from_seed(&self.derive(&["issuer", &version.to_string()]))?)
    }

    fn derive(&self, path: &[&str]) -> [u8; 32] {
        path.iter().fold(self.0, |key, part| blake3::keyed_hash(&key, part.as_bytes()).into())
    }
}
