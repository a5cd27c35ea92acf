//! The tokens that are sealed under the root secret, and so can be checked with the store down.

use api::bearer_token;
use identity::{Root, Sealed, unix_seconds};
use serde::{Deserialize, Serialize};
use tonic::{Status, metadata::MetadataMap};

/// The id of the join token of `run`'s own enforcer.
pub const OWN_JOIN_TOKEN: &str = "run";

/// The first admin, and the way back in when all other tokens are lost.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Admin {
    pub(crate) name: String,
    pub(crate) issued_ms: u64,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Join {
    pub(crate) id: String,
    pub(crate) policy: String,
    expires: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Node {
    pub(crate) id: String,
    pub(crate) policy: String,
    pub(crate) join_token_id: String,
    pub(crate) expires: u64,
}

pub(crate) trait Credential: Sealed {
    /// What to say to a request that has none.
    const WANTED: &str;

    fn expires(&self) -> u64;
}

impl Sealed for Admin {
    const KIND: &str = "admin";
}

impl Sealed for Join {
    const KIND: &str = "join";
}

impl Credential for Join {
    const WANTED: &str = "a live join token of this control plane; `pawlgate nodes token` makes one";

    fn expires(&self) -> u64 {
        self.expires
    }
}

impl Sealed for Node {
    const KIND: &str = "node";
}

impl Credential for Node {
    const WANTED: &str = "a live node credential of this control plane";

    fn expires(&self) -> u64 {
        self.expires
    }
}

/// An admin token whose changes are recorded under `name`.
pub fn admin_token(root: &Root, name: &str) -> String {
    root.seal(&Admin { name: name.into(), issued_ms: crate::now_ms() })
}

/// Lets any number of enforcers join `policy` until `expires`, in seconds since the Unix epoch.
pub fn join_token(root: &Root, id: &str, policy: &str, expires: u64) -> String {
    root.seal(&Join { id: id.into(), policy: policy.into(), expires })
}

pub(crate) fn authenticate<C: Credential>(root: &Root, metadata: &MetadataMap) -> Result<C, Status> {
    let token = metadata.get("authorization").map(|value| bearer_token(value.as_bytes()));
    match token.and_then(|token| root.open::<C>(token)) {
        Some(credential) if unix_seconds() < credential.expires() => Ok(credential),
        Some(_) => Err(Status::unauthenticated(format!("the token has expired, and this needs {}", C::WANTED))),
        None => Err(Status::unauthenticated(format!("this needs {}", C::WANTED))),
    }
}
