//! Guards the tools that run inside an agent. If no enforcer answers, the tool does not run.
//!
//! A [`Client`] holds one `Decide` stream, and moves to another enforcer when its own fails. A [`Conversation`] says for
//! whom calls are made, and gives a [`Guard`] for each that may run.

mod conversation;
mod error;
mod guard;
mod layer;
mod lease;
mod link;
mod retry;

use std::{
    sync::{Arc, atomic::AtomicUsize},
    time::Duration,
};

pub use api::{Refusal, Usage};
pub use conversation::{Begun, Call, Conversation, Delegation, Share};
pub use error::Error;
pub use guard::{Guard, Output, Reservation};
pub use layer::{GuardLayer, Guarded, ToolRequest};
use link::Link;
use tokio::sync::watch;
use tower::retry::budget::TpsBudget;

#[derive(Clone)]
pub struct Settings {
    /// How long a request is tried again, while no enforcer answers or a refusal is `retryable`. Default: 5 seconds.
    pub patience: Duration,
    /// How long a call waits for a person's approval before its refusal is returned. Default: 5 minutes.
    pub approval_wait: Duration,
    /// Authorities to trust besides the system's, in PEM.
    pub tls_ca: Vec<u8>,
}

impl Default for Settings {
    fn default() -> Self {
        Self { patience: Duration::from_secs(5), approval_wait: Duration::from_secs(300), tls_ca: Vec::new() }
    }
}

/// Clones share their connections.
#[derive(Clone)]
pub struct Client(Arc<Shared>);

struct Shared {
    links: Vec<Link>,
    /// The link that answered last.
    current: AtomicUsize,
    settings: Settings,
    /// Holds retries to a fifth of all requests, and ten a second besides.
    retries: TpsBudget,
    /// Each report that is on its way holds a receiver.
    reports: watch::Sender<()>,
}

impl Client {
    /// For enforcers of one policy. It needs a Tokio runtime, and connects at its first request.
    pub fn new(urls: impl IntoIterator<Item = impl AsRef<str>>, settings: Settings) -> Result<Self, Error> {
        let links =
            urls.into_iter().map(|url| Link::new(url.as_ref(), &settings.tls_ca)).collect::<Result<Vec<_>, _>>()?;
        if links.is_empty() {
            return Err(Error::Invalid("give the URL of at least one enforcer".into()));
        }
        let (current, retries) =
            (fastrand::usize(..links.len()).into(), TpsBudget::new(Duration::from_secs(10), 10, 0.2));
        Ok(Self(Arc::new(Shared { links, current, settings, retries, reports: watch::Sender::new(()) })))
    }

    /// `token` is an agent token, or empty for an anonymous caller. `id` counts unless the token names one, and may be empty.
    pub fn conversation(&self, token: impl Into<Arc<str>>, id: impl Into<Arc<str>>) -> Conversation {
        Conversation { client: self.clone(), token: token.into(), id: id.into() }
    }

    /// Waits for the reports of guards that were dropped. Call it before the runtime ends.
    pub async fn flush(&self) {
        self.0.reports.closed().await;
    }
}
