//! The console's logins and sessions. Both are sealed, and stand for a token without holding it.

use api::Operator;
use identity::Sealed;
use serde::{Deserialize, Serialize};
use tonic::Status;

use crate::{Control, credentials::Admin, now_ms, state::Change};

const LOGIN_MS: u64 = 5 * 60_000;
const SESSION_MS: u64 = 12 * 3_600_000;
/// A used login is remembered this much longer, for nodes whose clocks are behind.
const SKEW_MS: u64 = 3_600_000;

/// What is needed to tell whether a token still holds.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Proof {
    Secret(Admin),
    /// Its hash.
    Stored(String),
    /// Its fingerprint, and what it says.
    Oidc(String, Box<Operator>),
}

/// How an operator came to a request.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Visit {
    /// Of the session. Empty without one.
    pub(crate) id: String,
    pub(crate) proof: Proof,
    pub(crate) until_ms: u64,
}

#[derive(Serialize, Deserialize)]
struct Login {
    id: String,
    until_ms: u64,
    visit: Visit,
}

impl Sealed for Visit {
    const KIND: &str = "session";
}

impl Sealed for Login {
    const KIND: &str = "login";
}

fn new_id() -> String {
    uuid::Uuid::now_v7().simple().to_string()
}

impl Control {
    pub(crate) fn new_login(&self, visit: Visit) -> String {
        self.root.seal(&Login { id: new_id(), until_ms: now_ms() + LOGIN_MS, visit })
    }

    /// One that is made from another ends with that.
    pub(crate) fn new_session(&self, Visit { id, proof, until_ms }: Visit) -> String {
        self.root.seal(&Visit {
            id: if id.is_empty() { new_id() } else { id },
            proof,
            until_ms: until_ms.min(now_ms() + SESSION_MS),
        })
    }

    pub(crate) async fn end_session(&self, Visit { id, until_ms, .. }: Visit) -> Result<(), Status> {
        if id.is_empty() {
            return Err(Status::invalid_argument("this token is not that of a session"));
        }
        self.change(Change::Retire { id, until_ms: until_ms + SKEW_MS, attempt: None }, "").await.map(drop)
    }

    /// `None` if `token` is neither a session nor a login. A login is used up.
    pub(crate) async fn visit(&self, token: &[u8]) -> Result<Option<Visit>, Status> {
        let visit = match self.root.open(token) {
            Some(Login { id, until_ms, visit }) => {
                let change = Change::Retire { id, until_ms: until_ms + SKEW_MS, attempt: Some(new_id()) };
                if until_ms < now_ms() || self.commit(change).await?.outcome.is_err() {
                    return Err(Status::unauthenticated(
                        "this link has been used or has expired; `pawlgate console` makes another",
                    ));
                }
                Some(visit)
            }
            None => self.root.open(token),
        };
        match visit {
            Some(visit) if visit.until_ms < now_ms() || self.group.current().revoked_ids.contains_key(&visit.id) => {
                Err(Status::unauthenticated("this session has ended"))
            }
            visit => Ok(visit),
        }
    }
}
