//! Stage 5: asking a person. The control plane keeps the requests; nothing is spent while one waits.

mod need;
mod review;
mod wait;

use std::pin::Pin;

use api::{Filing, KeptResult, consult_request::Request};
use identity::Caller;
pub(crate) use need::Need;
pub(crate) use review::Review;
use serde::{Deserialize, Serialize};

pub type Consulted<'a> = Pin<Box<dyn Future<Output = Result<Option<Filing>, Declined>> + Send + 'a>>;

/// Where requests for approval are kept.
pub trait Approvals: Send + Sync {
    fn consult(&self, request: Request) -> Consulted<'_>;
}

#[derive(Debug, PartialEq)]
pub enum Declined {
    /// The approval is used up, or no longer holds.
    Gone,
    TooMany,
    Unavailable,
}

/// A call that an enforcer sends once it is approved.
#[derive(Serialize, Deserialize)]
pub struct FiledCall {
    pub caller: Caller,
    pub address: String,
    pub conversation: Option<String>,
    pub tool: String,
    pub arguments: String,
    pub idempotency_key: Option<String>,
}

/// An approval that a call has seen granted, and has yet to take.
pub(crate) struct Grant {
    pub(crate) id: String,
    pub(crate) binding: String,
}

pub(crate) enum Answer {
    Granted(Grant),
    /// An enforcer has sent the call.
    Sent(String, KeptResult),
}
