//! Verifies and mints tokens.
//!
//! Every key comes from the control nodes' root secret, so none is stored. Each kind of token has a
//! key of its own, which is why none is ever accepted in another's place.

mod caller;
mod cipher;
mod heir;
mod jwks;
mod keyring;
mod oidc;
mod root;
mod seal;
mod signer;
#[cfg(test)]
mod tests;
mod verifier;

pub use caller::{Caller, ClaimNames};
pub use cipher::Cipher;
pub use heir::Inherited;
pub use jsonwebtoken::get_current_timestamp as unix_seconds;
pub use jwks::{is_loopback, is_trustworthy_url};
pub use keyring::{Keyring, STATEMENT_SECONDS};
pub use oidc::CodeFlow;
pub use root::{AgentToken, KeyVersions, Root};
pub use seal::Sealed;
pub use verifier::{Issuer, Rejected, Trust, Unverified, Verifier};

/// The issuer and audience of the control plane's own agent tokens.
pub const OWN_ISSUER: &str = "pawlgate";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the root secret has {0} bytes and needs at least 32; `openssl rand -hex 32` makes one")]
    ShortSecret(usize),
    #[error("`{0}` is a claim that Pawlgate sets itself")]
    ReservedClaim(String),
    #[error("the token would be longer than 16 KiB")]
    TooLong,
    #[error("cannot sign: {0}")]
    Signing(#[from] jsonwebtoken::errors::Error),
}
