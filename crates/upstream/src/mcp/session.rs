//! Which era a server speaks, and for a legacy one, a session for each user. Servers keep state in
//! sessions, so two users never share one.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use bytes::Bytes;
use engine::{Failure, Reach};
use http::{HeaderMap, HeaderValue, Method};
use identity::Caller;
use parking_lot::RwLock;
use quick_cache::sync::Cache;

use super::{exchange::Channel, rejected, wire};

/// Past this many, the session least in use is ended.
const MAX_SESSIONS: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Era {
    Modern,
    Legacy,
}

/// How one request is to be sent.
#[derive(Clone)]
pub(super) enum Link {
    Modern,
    Legacy(Arc<Session>),
}

pub(super) struct Session {
    version: HeaderValue,
    /// Its id, and what is needed to end it. A server may keep no sessions.
    open: Option<(HeaderValue, Channel, Arc<HeaderMap>)>,
    requests: AtomicU64,
}

#[derive(Clone)]
enum Known {
    Nothing,
    /// One link serves every caller.
    Stateless(Link),
    KeepsSessions,
}

pub(super) struct Peer {
    pub(super) channel: Channel,
    known: RwLock<Known>,
    sessions: Cache<(String, String), Arc<Session>>,
}

impl Peer {
    pub(super) fn new(channel: Channel) -> Self {
        Self { channel, known: RwLock::new(Known::Nothing), sessions: Cache::new(MAX_SESSIONS) }
    }

    pub(super) async fn link(&self, caller: &Caller, credentials: &Arc<HeaderMap>) -> Result<Link, Failure> {
        let known = self.known.read().clone();
        if let Known::Stateless(link) = known {
            return Ok(link);
        }
        // Whatever goes wrong here, the call itself has not been sent.
        let unsent = |failure: Failure| {
            if failure.reach == Reach::Rejected { failure } else { Failure { reach: Reach::NotSent, ..failure } }
        };
        if matches!(known, Known::Nothing) && Box::pin(self.is_modern(credentials)).await.map_err(unsent)? {
            *self.known.write() = Known::Stateless(Link::Modern);
            return Ok(Link::Modern);
        }
        let user = user(caller);
        let session =
            Box::pin(self.sessions.get_or_insert_async(&user, self.initialize(credentials))).await.map_err(unsent)?;
        let link = Link::Legacy(Arc::clone(&session));
        if matches!(known, Known::Nothing) {
            *self.known.write() =
                if session.open.is_some() { Known::KeepsSessions } else { Known::Stateless(link.clone()) };
        }
        Ok(link)
    }

    /// The server does not know `link`, so all must be found out again.
    pub(super) fn forget(&self, caller: &Caller, link: &Link) {
        *self.known.write() = Known::Nothing;
        if let Link::Legacy(stale) = link {
            self.sessions.remove_if(&user(caller), |held| Arc::ptr_eq(held, stale) || held.open.is_none());
        }
    }

    async fn is_modern(&self, credentials: &HeaderMap) -> Result<bool, Failure> {
        let mut headers = credentials.clone();
        wire::set_modern_headers(&mut headers, "server/discover");
        let request = wire::request("0", "server/discover", &format!(r#"{{"_meta":{}}}"#, wire::own_meta()));
        let answer = self.channel.exchange(headers, request.into(), &|_| {}, || credentials.clone()).await?;
        Ok(answer.result().is_ok_and(|result| {
            result.get("supportedVersions").is_some_and(|versions| versions.contains(wire::MODERN))
        }))
    }

    async fn initialize(&self, credentials: &Arc<HeaderMap>) -> Result<Arc<Session>, Failure> {
        let [newest, ..] = wire::LEGACY;
        let params =
            format!(r#"{{"protocolVersion":"{newest}","capabilities":{{}},"clientInfo":{}}}"#, wire::IMPLEMENTATION);
        let headers = || HeaderMap::clone(credentials);
        let answer = self
            .channel
            .exchange(headers(), wire::request("0", "initialize", &params).into(), &|_| {}, headers)
            .await?;
        let version = answer.result()?.string("protocolVersion").and_then(|version| version.parse().ok());
        let session = Arc::new(Session {
            version: version.ok_or_else(|| rejected("its answer to `initialize` has no `protocolVersion`"))?,
            open: answer.session.map(|id| (id, self.channel.clone(), Arc::clone(credentials))),
            requests: AtomicU64::new(1),
        });
        let initialized = Bytes::from_static(br#"{"jsonrpc":"2.0","method":"notifications/initialized"}"#);
        self.channel.post(session.headers(credentials), initialized).await?.into_body().discard();
        Ok(session)
    }
}

fn user(caller: &Caller) -> (String, String) {
    (caller.tenant.clone(), caller.user.clone())
}

impl Link {
    pub(super) fn era(&self) -> Era {
        if matches!(self, Self::Modern) { Era::Modern } else { Era::Legacy }
    }

    pub(super) fn headers(&self, credentials: &HeaderMap) -> HeaderMap {
        match self {
            Self::Modern => with_room(credentials),
            Self::Legacy(session) => session.headers(credentials),
        }
    }

    /// An id that is new to the session, if there is one.
    pub(super) fn next_id(&self) -> Option<String> {
        match self {
            Self::Legacy(session) if session.open.is_some() => {
                Some(session.requests.fetch_add(1, Ordering::Relaxed).to_string())
            }
            _ => None,
        }
    }
}

impl Session {
    fn headers(&self, credentials: &HeaderMap) -> HeaderMap {
        let mut headers = with_room(credentials);
        headers.insert(wire::VERSION, self.version.clone());
        headers.extend(self.open.as_ref().map(|(id, ..)| (wire::SESSION, id.clone())));
        headers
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

impl Drop for Session {
    fn drop(&mut self) {
        if let (Some((_, channel, credentials)), Ok(runtime)) = (&self.open, tokio::runtime::Handle::try_current()) {
            let (channel, headers) = (channel.clone(), self.headers(credentials));
            let end =
                async move { channel.http.send(Method::DELETE, &channel.url, headers, Bytes::new()).await.map(drop) };
            runtime.spawn(async { tokio::time::timeout(std::time::Duration::from_secs(5), end).await });
        }
    }
}
