//! Tokens that an enforcer mints from another: for an agent behind a route, or for a sub-agent.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{Caller, ClaimNames, Error, Keyring, OWN_ISSUER, STATEMENT_SECONDS, signer::Signer, unix_seconds};

const CLAIM: &str = "pawlgate";
/// Holds the claims of the first token, which stay those that conditions and approvals see.
const ORIGIN: &str = "origin";

/// What a token takes on from those that it was made from. All of it can only hold the caller back.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Inherited {
    /// A tool must match a pattern of each list.
    pub tools: Vec<Vec<String>>,
    /// Budgets of its own: an id, and its tokens.
    pub shares: Vec<(String, u64)>,
    /// Scopes that were given up. They allow nothing, and still select denials and limits.
    pub scopes: Vec<String>,
    /// The fingerprints of those tokens, in hexadecimal. Revoking one ends this one too.
    pub parents: Vec<String>,
}

impl Inherited {
    pub fn of(claims: &Value) -> Self {
        claims.get(CLAIM).and_then(|claim| Self::deserialize(claim).ok()).unwrap_or_default()
    }

    pub fn fingerprints(&self) -> impl Iterator<Item = [u8; 32]> {
        self.parents.iter().filter_map(|hex| blake3::Hash::from_hex(hex).ok()).map(Into::into)
    }
}

impl Caller {
    /// The same caller, to be changed and given to [`Keyring::mint`].
    pub fn heir(&self) -> Self {
        let mut heir = Self { recorded: Default::default(), ..self.clone() };
        heir.inherited.parents.push(blake3::Hash::from(self.fingerprint).to_string());
        heir.expires = self.expires.min(unix_seconds() + STATEMENT_SECONDS);
        heir
    }

    /// Puts `actor` at the head of the `act` chain.
    pub fn delegate_to(&mut self, mut actor: serde_json::Map<String, Value>) {
        if let Some(claims) = self.claims.as_object_mut() {
            actor.extend(claims.remove_entry("act"));
            claims.insert("act".into(), actor.into());
        }
        self.delegation_depth += 1;
    }

    pub(crate) fn from_minted(claims: Value, fingerprint: [u8; 32]) -> Result<Self, String> {
        let mut caller = Self::from_claims(claims, &ClaimNames::default(), fingerprint)?;
        // An empty one binds it to the conversation of calls without an id.
        caller.conversation = caller.claims.get("conversation").and_then(Value::as_str).map(Into::into);
        caller.claims = caller.claims.get_mut(ORIGIN).map(Value::take).unwrap_or_default();
        caller.inherited = Inherited::of(&caller.claims);
        Ok(caller)
    }
}

impl Keyring {
    /// A token that only the enforcers of this policy accept.
    pub fn mint(&self, heir: &Caller, id: &str) -> Result<String, Error> {
        let mut origin = heir.claims.as_object().cloned().unwrap_or_default();
        origin.insert(CLAIM.into(), json!(heir.inherited));
        let mut claims = json!({
            "jti": id, "iss": self.name(), "aud": OWN_ISSUER, "iat": unix_seconds(), "exp": heir.expires,
            "sub": heir.user, "tenant": heir.tenant, "agent": heir.agent, "conversation": heir.conversation,
            "client_id": heir.client, "roles": heir.roles, "scp": heir.scopes, "act": origin.get("act"), ORIGIN: origin,
        });
        claims.as_object_mut().into_iter().for_each(|claims| claims.retain(|_, value| !value.is_null()));
        let token = signer(&self.current)?.sign(&claims)?;
        if token.len() > crate::verifier::MAX_TOKEN { Err(Error::TooLong) } else { Ok(token) }
    }

    /// The keys under which such tokens count.
    pub(crate) fn minting_keys(&self) -> Vec<jsonwebtoken::jwk::Jwk> {
        self.trusted().filter_map(|key| Some(signer(key).ok()?.public)).collect()
    }
}

/// Not that of statements, or an upstream could use the one that it is shown as a token.
fn signer(key: &[u8; 32]) -> Result<Signer, Error> {
    Ok(Signer::from_seed(&blake3::derive_key("pawlgate 2027-01 delegated tokens", key))?)
}
