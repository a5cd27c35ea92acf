use std::sync::Arc;

use jsonwebtoken::{Algorithm, Header, Validation, errors::ErrorKind};
use quick_cache::sync::Cache;
use serde::Deserialize;
use serde_json::Value;

use crate::{
    Caller, ClaimNames, Keyring, OWN_ISSUER,
    jwks::{KeySet, RemoteKeys},
    unix_seconds,
};

const CACHED_TOKENS: usize = 32_768;
pub(crate) const MAX_TOKEN: usize = 16 << 10;
/// For an issuer whose clock runs ahead. Expiry gets none.
const NOT_BEFORE_LEEWAY: u64 = 60;

#[derive(Clone, Debug, PartialEq)]
pub struct Issuer {
    pub url: String,
    pub audience: String,
    /// Without it, keys come through OIDC discovery.
    pub jwks_url: Option<String>,
}

impl Issuer {
    pub fn is(&self, name: &str) -> bool {
        self.url.trim_end_matches('/') == name.trim_end_matches('/')
    }
}

/// Whose tokens count, besides the control plane's, and how to read them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Trust {
    pub issuers: Vec<Issuer>,
    pub claims: ClaimNames,
}

#[derive(Debug, thiserror::Error)]
pub enum Rejected {
    #[error("{0}")]
    Invalid(String),
    /// The token may be good.
    #[error("the keys of the token's issuer cannot be fetched")]
    IssuerUnreachable,
}

fn invalid(reason: impl Into<String>) -> Rejected {
    Rejected::Invalid(reason.into())
}

/// Checks agent tokens, and remembers the good ones for a while.
pub struct Verifier {
    trust: Trust,
    own: Vec<jsonwebtoken::jwk::Jwk>,
    /// The enforcers' name as an issuer, and their keys.
    minting: Option<(String, Vec<jsonwebtoken::jwk::Jwk>)>,
    remote: Vec<Arc<RemoteKeys>>,
    /// With the time of the check, which is repeated in case the key has been withdrawn.
    verified: Cache<Box<[u8]>, (u64, Arc<Caller>)>,
}

impl Verifier {
    /// Without `keys`, the control plane's own tokens do not count. `extra_roots` are certificates in PEM.
    /// Keeps what it can of `previous`: all of it if nothing changed, else the keys of the same issuers.
    pub fn new(trust: &Trust, keys: Option<&Keyring>, extra_roots: &[u8], previous: Option<&Arc<Self>>) -> Arc<Self> {
        let own = keys.map(|keys| keys.issuer.clone()).unwrap_or_default();
        let minting = keys.map(|keys| (keys.name(), keys.minting_keys()));
        if let Some(same) = previous.filter(|it| it.trust == *trust && it.own == own && it.minting == minting) {
            return Arc::clone(same);
        }
        let remote = trust.issuers.iter().map(|issuer| {
            let known = previous.iter().flat_map(|previous| &previous.remote).find(|remote| remote.issuer == *issuer);
            known.cloned().unwrap_or_else(|| RemoteKeys::new(issuer.clone(), extra_roots))
        });
        let (remote, verified) = (remote.collect(), Cache::new(CACHED_TOKENS));
        Arc::new(Self { trust: trust.clone(), own, minting, remote, verified })
    }

    /// The caller's `user` is empty if the token names none.
    pub async fn verify(&self, token: &[u8]) -> Result<Arc<Caller>, Rejected> {
        let now = unix_seconds();
        let caller = match self.verified.get(token) {
            Some((at, caller)) if now.abs_diff(at) < crate::jwks::MAX_AGE.as_secs() => caller,
            _ => {
                let caller = Arc::new(Box::pin(self.check(token)).await?);
                self.verified.insert(token.into(), (now, Arc::clone(&caller)));
                caller
            }
        };
        if caller.expires <= now { Err(invalid("the token has expired")) } else { Ok(caller) }
    }

    async fn check(&self, token: &[u8]) -> Result<Caller, Rejected> {
        #[derive(Deserialize)]
        struct Claims {
            iss: Option<String>,
        }
        if token.len() > MAX_TOKEN {
            return Err(invalid("the token is longer than 16 KiB"));
        }
        let unverified = jsonwebtoken::dangerous::insecure_decode::<Claims>(token)
            .map_err(|_| invalid("the bearer token is not an agent token (a signed JWT)"))?;
        let header = unverified.header;
        if !matches!(header.alg, Algorithm::RS256 | Algorithm::ES256 | Algorithm::EdDSA) {
            return Err(invalid(format!(
                "the token is signed with {:?}; only RS256, ES256 and EdDSA count",
                header.alg
            )));
        }
        let issuer = unverified.claims.iss.ok_or_else(|| invalid("the token has no `iss` claim"))?;
        if let Some((_, keys)) = self.minting.as_ref().filter(|(name, _)| *name == issuer) {
            let claims = decode(token, &header, &KeySet::new(keys.clone()), &[OWN_ISSUER])?;
            return match Caller::from_minted(claims, fingerprint(token)).map_err(invalid)? {
                caller if caller.expires > unix_seconds() + crate::STATEMENT_SECONDS + NOT_BEFORE_LEEWAY => {
                    Err(invalid("an enforcer's token lasts 15 minutes at most"))
                }
                caller => Ok(caller),
            };
        }
        let (claims, names) = if issuer == OWN_ISSUER {
            (decode(token, &header, &KeySet::new(self.own.clone()), &[OWN_ISSUER])?, &ClaimNames::default())
        } else {
            // One issuer may be listed once for each of several audiences.
            let listed = self.remote.iter().filter(|remote| remote.issuer.is(&issuer));
            let audiences: Vec<_> = listed.clone().map(|remote| remote.issuer.audience.as_str()).collect();
            let remote =
                { listed }.next().ok_or_else(|| invalid("the token's issuer is not among `identity.issuers`"))?;
            let keys = remote.get(&header).await.ok_or(Rejected::IssuerUnreachable)?;
            (decode(token, &header, &keys, &audiences)?, &self.trust.claims)
        };
        Caller::from_claims(claims, names, fingerprint(token)).map_err(invalid)
    }
}

fn decode(token: &[u8], header: &Header, keys: &KeySet, audiences: &[&str]) -> Result<Value, Rejected> {
    let mut validation = Validation::new(header.alg);
    validation.set_audience(audiences);
    validation.set_required_spec_claims(&["exp", "aud"]);
    (validation.validate_nbf, validation.leeway) = (true, NOT_BEFORE_LEEWAY);
    let mut reason = "the token is signed with a key that its issuer does not list".into();
    for key in keys.candidates(header) {
        match jsonwebtoken::decode(token, key, &validation).map_err(jsonwebtoken::errors::Error::into_kind) {
            Ok(token) => return Ok(token.claims),
            Err(ErrorKind::ExpiredSignature) => return Err(invalid("the token has expired")),
            Err(ErrorKind::ImmatureSignature) => return Err(invalid("the token is not valid yet")),
            Err(ErrorKind::InvalidAudience) => {
                return Err(invalid("the token is for another audience"));
            }
            Err(ErrorKind::MissingRequiredClaim(name)) => {
                return Err(invalid(format!("the token has no `{name}` claim")));
            }
            Err(ErrorKind::InvalidClaimFormat(name)) => {
                return Err(invalid(format!("the token's `{name}` claim is malformed")));
            }
            Err(_) => reason = String::from("the token's signature is wrong"),
        }
    }
    Err(invalid(reason))
}

/// Of what the signature covers, and not of the signature, of which ECDSA has two that are valid.
fn fingerprint(token: &[u8]) -> [u8; 32] {
    blake3::hash(token.rsplitn(2, |&byte| byte == b'.').last().unwrap_or_default()).into()
}

/// What a token says of itself. That is enough to revoke it: a changed token has another fingerprint.
pub struct Unverified {
    pub caller: Caller,
    /// Its issuer is the control plane.
    pub is_own: bool,
}

impl Unverified {
    pub fn read(token: &[u8]) -> Option<Self> {
        let claims: Value = jsonwebtoken::dangerous::insecure_decode_claims(token).ok()?;
        let is_own = claims.get("iss").is_some_and(|issuer| issuer == OWN_ISSUER);
        Some(Self { caller: Caller::from_claims(claims, &ClaimNames::default(), fingerprint(token)).ok()?, is_own })
    }
}
