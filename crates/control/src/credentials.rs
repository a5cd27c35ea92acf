//! The tokens that the control plane itself accepts. All are sealed under the root secret, so they
//! can be checked with the store down.

use api::bearer_token;
use identity::{Root, Sealed, unix_seconds};
use serde::{Deserialize, Serialize};
use tonic::{Request, Status};

/// A connected node gets a new credential long before this; one that is away for longer must join again.
const NODE_SECONDS: u64 = 30 * 86_400;

#[derive(Serialize, Deserialize)]
pub(crate) struct Admin {
    pub(crate) name: String,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Join {
    pub(crate) policy: String,
    expires: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Node {
    pub(crate) id: String,
    pub(crate) policy: String,
    expires: u64,
}

pub(crate) trait Credential: Sealed {
    /// What to say to a request that has none.
    const WANTED: &str;

    fn expires(&self) -> u64;
}

impl Sealed for Admin {
    const KIND: &str = "admin";
}

impl Credential for Admin {
    const WANTED: &str = "an admin token of this control plane; `pawlgate control admin-token` makes one";

    fn expires(&self) -> u64 {
        u64::MAX
    }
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
    root.seal(&Admin { name: name.into() })
}

/// Lets any number of enforcers join `policy` until `expires`, in seconds since the Unix epoch.
pub fn join_token(root: &Root, policy: &str, expires: u64) -> String {
    root.seal(&Join { policy: policy.into(), expires })
}

pub(crate) fn node_credential(root: &Root, id: &str, policy: &str) -> String {
    root.seal(&Node { id: id.into(), policy: policy.into(), expires: unix_seconds() + NODE_SECONDS })
}

pub(crate) fn authenticate<C: Credential, T>(root: &Root, request: &Request<T>) -> Result<C, Status> {
    let token = request.metadata().get("authorization").map(|value| bearer_token(value.as_bytes()));
    match token.and_then(|token| root.open::<C>(token)) {
        Some(credential) if unix_seconds() < credential.expires() => Ok(credential),
        Some(_) => Err(Status::unauthenticated(format!("the token has expired, and this needs {}", C::WANTED))),
        None => Err(Status::unauthenticated(format!("this needs {}", C::WANTED))),
    }
}
