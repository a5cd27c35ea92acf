//! MCP over Streamable HTTP and stdio, to servers of either era.

mod abilities;
mod call;
mod exchange;
mod hub;
mod list;
mod outgoing;
mod peer;
mod session;
mod watch;
pub mod wire;

use std::{sync::Arc, time::Duration};

pub use abilities::Abilities;
use bytes::Bytes;
pub use call::{Forward, Reply, Request};
use engine::{Clock, Failure};
use exchange::Answer;
use futures_util::future::BoxFuture;
use http::HeaderMap;
use identity::Caller;
pub use list::List;
use peer::Peer;
use session::Session;

use crate::{Outbound, credentials::Credentials};

/// How often a server may ask for input within one call.
const MAX_ROUNDS: usize = 32;

/// How long a client has to answer a question.
const ANSWER_WITHIN: Duration = Duration::from_millis(engine::ROUND_MS);
const NOT_ANSWERED: &str = r#"{"code":-32601,"message":"The client cannot answer this now"}"#;

#[derive(Clone, Copy, PartialEq)]
enum Era {
    Modern,
    Legacy,
}

/// The way back to a client while its request is under way.
pub trait Relay: Sync {
    fn notify(&self, _message: Bytes) {}

    /// Gives the client's result or error object, as JSON text. `None` if it cannot be asked.
    fn ask<'a>(&'a self, _method: &'a str, _params: &'a str) -> BoxFuture<'a, Option<Result<String, String>>> {
        Box::pin(async { None })
    }
}

impl Relay for () {}

/// A notification that belongs to no request.
#[derive(Clone)]
pub struct News {
    pub upstream: String,
    /// The tenant and user for whom it is. `None` if it is for all.
    pub user: Option<(String, String)>,
    pub message: Bytes,
}

/// The client's side of one request.
#[derive(Clone, Copy)]
struct Asker<'a> {
    abilities: Abilities,
    prefers_legacy: bool,
    relay: &'a dyn Relay,
    clock: Option<&'a Clock>,
    /// JSON text.
    progress_token: Option<&'a str>,
}

impl Asker<'_> {
    fn nobody() -> Self {
        Self { abilities: Abilities::default(), prefers_legacy: false, relay: &(), clock: None, progress_token: None }
    }

    async fn paused<T>(&self, work: impl Future<Output = T>) -> T {
        if let Some(clock) = self.clock { clock.paused(work).await } else { work.await }
    }

    async fn ask(&self, method: &str, params: &str) -> Result<String, String> {
        let asked = async {
            tokio::time::timeout(ANSWER_WITHIN, self.abilities.take(method).then(|| self.relay.ask(method, params))?)
                .await
                .ok()?
        };
        self.paused(asked).await.unwrap_or(Err(NOT_ANSWERED.into()))
    }
}

/// How one request is to be sent.
#[derive(Clone, Copy)]
struct Way<'a> {
    era: Era,
    /// The id to use, where the client's will not do.
    id: Option<&'a str>,
    is_pipe: bool,
}

pub struct Server {
    credentials: Arc<Credentials>,
    peer: Arc<Peer>,
    watches: Arc<watch::Watches>,
}

impl Server {
    pub(crate) fn new(credentials: &Arc<Credentials>, outbound: &Outbound) -> Result<Self, String> {
        Ok(Self {
            credentials: Arc::clone(credentials),
            peer: Arc::new(Peer::new(credentials, outbound)?),
            watches: Arc::default(),
        })
    }

    /// The same, with the same sessions, under new keys.
    pub(crate) fn with(&self, credentials: &Arc<Credentials>) -> Self {
        Self { credentials: Arc::clone(credentials), peer: Arc::clone(&self.peer), watches: Arc::clone(&self.watches) }
    }

    /// Whether it can be reached only with a caller's own secret.
    pub fn needs_caller(&self) -> bool {
        self.credentials.depend_on_caller()
    }

    pub(crate) fn sweep(&self, all: bool) {
        self.peer.sweep(all);
    }

    /// Sends the request that `build` makes.
    async fn request(
        &self,
        caller: &Caller,
        asker: &Asker<'_>,
        build: impl Fn(Way, &mut HeaderMap) -> Bytes,
    ) -> Result<Answer, Failure> {
        let own = self.credentials.headers(caller).map_err(Failure::rejected)?;
        let link = self.peer.link(caller, asker, &self.credentials, &own).await?;
        let answer = self.send(link.as_ref(), &own, asker, &build).await?;
        if !answer.is_stranger() {
            return Ok(answer);
        }
        // The server may have restarted, forgotten the session or changed its era. If so, it has not run the request.
        self.peer.forget(link.as_ref());
        let fresh = Box::pin(self.peer.link(caller, asker, &self.credentials, &own)).await?;
        let headers = |link: &Option<Arc<Session>>| link.as_ref().map(|session| session.headers(&own));
        if headers(&fresh) == headers(&link) {
            Ok(answer)
        } else {
            Box::pin(self.send(fresh.as_ref(), &own, asker, &build)).await
        }
    }

    async fn send(
        &self,
        link: Option<&Arc<Session>>,
        own: &Arc<HeaderMap>,
        asker: &Asker<'_>,
        build: &impl Fn(Way, &mut HeaderMap) -> Bytes,
    ) -> Result<Answer, Failure> {
        let (id, mut headers) =
            link.map_or_else(|| (None, with_room(own)), |session| (session.next_id(), session.headers(own)));
        let body = build(
            Way {
                era: link.map_or(Era::Modern, |session| session.era()),
                id: id.as_deref(),
                is_pipe: self.peer.channel.is_none(),
            },
            &mut headers,
        );
        match (link, &self.peer.channel) {
            (Some(session), _) => Box::pin(session.exchange(id.as_deref(), headers, body, asker)).await,
            (None, Some(channel)) => channel.exchange(headers, body, |aside| async { asker.relay.notify(aside) }).await,
            (None, None) => Err(Failure::rejected("it has no process")),
        }
    }
}

/// A copy that the transport's own headers fit in without growing it.
fn with_room(credentials: &HeaderMap) -> HeaderMap {
    let mut headers = HeaderMap::with_capacity(credentials.len() + 8);
    for (name, value) in credentials {
        headers.append(name, value.clone());
    }
    headers
}
