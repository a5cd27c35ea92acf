//! Which eras a server speaks, and its sessions. Servers keep state in those, so two users never share one.

use std::{
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use engine::{Failure, Reach};
use foldhash::HashMap;
use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use http::HeaderMap;
use identity::Caller;
use parking_lot::{Mutex, RwLock};
use policy::Endpoint;
use tokio::time::timeout;

use super::{
    Abilities, Asker, News,
    exchange::{Answer, Channel},
    hub::Hub,
    session::{Session, Transport},
    wire,
};
use crate::{Outbound, credentials::Credentials, sandbox};

const MAX_SESSIONS: usize = 4096;
const IDLE: Duration = Duration::from_secs(24 * 3600);
/// A command may have to fetch itself first.
const START_TIMEOUT: Duration = Duration::from_secs(120);
const INITIALIZE_TIMEOUT: Duration = Duration::from_secs(30);
/// A command that has failed to start is not tried again sooner.
const BACK_OFF: Duration = Duration::from_secs(2);

/// The tenant, the user, the agent, and what their client can be asked for.
type Key = (String, String, String, Abilities);
type Opening = Shared<BoxFuture<'static, Result<Arc<Session>, Failure>>>;

#[derive(Clone, Default)]
pub(super) struct Known {
    /// Its capabilities as a modern server, in JSON, if it is one.
    pub(super) modern: Option<Option<Arc<str>>>,
    refuses_legacy: bool,
    /// For a legacy server that keeps no sessions, one serves every caller.
    shared: Option<Arc<Session>>,
}

pub(super) struct Peer {
    /// `None` for a command.
    pub(super) channel: Option<Channel>,
    pub(super) outbound: Outbound,
    pub(super) known: RwLock<Known>,
    /// Each with when it was last used.
    sessions: Mutex<HashMap<Key, (Opening, Instant)>>,
    max_sessions: usize,
    idle: Duration,
}

impl Peer {
    pub(super) fn new(credentials: &Credentials, outbound: &Outbound) -> Result<Self, String> {
        let (channel, max_sessions, idle) = match &credentials.written.endpoint {
            Endpoint::Command(command) => {
                let launcher = outbound
                    .launcher
                    .as_ref()
                    .ok_or("it has a `command`, and this enforcer was started without --allow-commands")?;
                command
                    .sandbox
                    .as_ref()
                    .map(|written| sandbox::check().and(sandbox::grants::check(written, &launcher.private)))
                    .transpose()?;
                (None, command.max_processes, command.idle)
            }
            _ => (
                Some(Channel { http: outbound.http.clone(), url: credentials.address.parse().unwrap_or_default() }),
                MAX_SESSIONS,
                IDLE,
            ),
        };
        Ok(Self {
            channel,
            outbound: outbound.clone(),
            known: RwLock::default(),
            sessions: Mutex::default(),
            max_sessions,
            idle,
        })
    }

    /// `None` is modern HTTP, which needs no session. Of a server that speaks both eras, that is chosen unless the asker prefers the other.
    pub(super) async fn link(
        self: &Arc<Self>,
        caller: &Caller,
        asker: &Asker<'_>,
        credentials: &Arc<Credentials>,
        headers: &HeaderMap,
    ) -> Result<Option<Arc<Session>>, Failure> {
        let known = self.known.read().clone();
        let prefers_legacy = asker.prefers_legacy && !known.refuses_legacy;
        if !prefers_legacy && matches!(known.modern, Some(Some(_))) {
            return Ok(None);
        }
        let find = async {
            if !prefers_legacy && self.is_modern(headers).await? {
                return Ok(None);
            }
            match if let Some(shared) = known.shared.filter(|_| asker.abilities == Abilities::default()) {
                Ok(shared)
            } else {
                self.session(caller, asker, credentials).await
            } {
                Ok(session) if !session.is_kept() && asker.abilities == Abilities::default() => {
                    Ok(Some(Arc::clone(self.known.write().shared.insert(session))))
                }
                Ok(session) => Ok(Some(session)),
                Err(failure) if prefers_legacy && self.is_modern(headers).await? => {
                    self.known.write().refuses_legacy = failure.reach == Reach::Rejected;
                    Ok(None)
                }
                // A passing fault may have made it look like a legacy server.
                Err(failure) => (self.known.write().modern.take_if(|modern| modern.is_none()), Err(failure)).1,
            }
        };
        // Whatever goes wrong here, the call itself has not been sent.
        Box::pin(find).await.map_err(|failure: Failure| {
            if matches!(failure.reach, Reach::Rejected | Reach::Busy) {
                failure
            } else {
                Failure { reach: Reach::NotSent, ..failure }
            }
        })
    }

    /// The server does not know `stale`, so all must be found out again.
    pub(super) fn forget(&self, stale: Option<&Arc<Session>>) {
        *self.known.write() = Known::default();
        stale.map(|stale| stale.hub.is_closed.send_replace(true));
    }

    pub(super) fn sweep(&self, all: bool) {
        self.sessions.lock().retain(|_, (opening, used)| {
            *used = if is_busy(opening) { Instant::now() } else { *used };
            !all && used.elapsed() < self.idle && !is_spent(opening, *used, BACK_OFF)
        });
    }

    async fn is_modern(&self, credentials: &HeaderMap) -> Result<bool, Failure> {
        let (known, Some(channel)) = (self.known.read().modern.clone(), &self.channel) else { return Ok(false) };
        if let Some(known) = known {
            return Ok(known.is_some());
        }
        let mut headers = credentials.clone();
        wire::set_modern_headers(&mut headers, "server/discover");
        let capabilities = modern_capabilities(&channel.exchange(headers, discover().into(), |_| async {}).await?);
        Ok(self.known.write().modern.insert(capabilities).is_some())
    }

    async fn session(
        self: &Arc<Self>,
        caller: &Caller,
        asker: &Asker<'_>,
        credentials: &Arc<Credentials>,
    ) -> Result<Arc<Session>, Failure> {
        let opening = {
            let (key, mut sessions) = (
                (caller.tenant.clone(), caller.user.clone(), caller.agent.clone(), asker.abilities),
                self.sessions.lock(),
            );
            match sessions.get_mut(&key).filter(|(opening, used)| {
                !is_spent(opening, *used, if self.channel.is_some() { Duration::ZERO } else { BACK_OFF })
            }) {
                Some((opening, used)) => {
                    *used = if matches!(opening.peek(), Some(Err(_))) { *used } else { Instant::now() };
                    opening.clone()
                }
                None => {
                    sessions.remove(&key);
                    if sessions.len() >= self.max_sessions {
                        let idlest = sessions
                            .iter()
                            .filter(|(_, (opening, _))| !is_busy(opening))
                            .min_by_key(|(_, (_, used))| *used)
                            .map(|(key, _)| key.clone());
                        sessions.remove(&idlest.ok_or(Failure {
                            reach: Reach::Busy,
                            detail: "all of its sessions or `max_processes` are in use".into(),
                        })?);
                    }
                    let opening = Arc::clone(self)
                        .open(caller.clone(), asker.abilities, Arc::clone(credentials))
                        .boxed()
                        .shared();
                    // It goes on if the caller gives up, or a slow server would never start.
                    tokio::spawn(opening.clone().map(drop));
                    sessions.insert(key, (opening.clone(), Instant::now()));
                    opening
                }
            }
        };
        if self.channel.is_some() { opening.await } else { asker.paused(opening).await }
    }

    async fn open(
        self: Arc<Self>,
        caller: Caller,
        abilities: Abilities,
        credentials: Arc<Credentials>,
    ) -> Result<Arc<Session>, Failure> {
        let [newest, ..] = wire::LEGACY;
        let params = format!(
            r#"{{"protocolVersion":"{newest}","capabilities":{},"clientInfo":{}}}"#,
            abilities.json(),
            wire::IMPLEMENTATION
        );
        let (initialize, written) = (wire::request("0", "initialize", &params), &credentials.written);
        let source = News {
            upstream: written.name.clone(),
            user: Some((caller.tenant.clone(), caller.user.clone())),
            message: Default::default(),
        };
        let hub = Hub::new(self.outbound.news.clone(), source);
        let open = async {
            let session = match (&self.channel, &written.endpoint, &self.outbound.launcher) {
                (None, Endpoint::Command(command), Some(launcher)) => {
                    let started = launcher.start(command, &credentials, &caller).map_err(Failure::rejected)?;
                    let (session, nobody) =
                        (Session::of_process(started, hub, self.outbound.max_result_bytes), Asker::nobody());
                    // Legacy first, since some legacy servers end at a method that they do not know.
                    if let Err(failure) =
                        session.exchange(Some("0"), HeaderMap::new(), initialize.into(), &nobody).await?.result()
                    {
                        modern_capabilities(
                            &session.exchange(Some("0"), HeaderMap::new(), discover().into(), &nobody).await?,
                        )
                        .ok_or(failure)?;
                        session.is_modern.store(true, Ordering::Relaxed);
                        return Ok(session);
                    }
                    session
                }
                (channel, ..) => {
                    let (channel, own) = (
                        channel.clone().ok_or_else(|| Failure::rejected("it cannot be started"))?,
                        credentials.headers(&caller).map_err(Failure::rejected)?,
                    );
                    let answer = channel.exchange(HeaderMap::clone(&own), initialize.into(), |_| async {}).await?;
                    let version = answer.result()?.string("protocolVersion").and_then(|version| version.parse().ok());
                    let version = version
                        .ok_or_else(|| Failure::rejected("its answer to `initialize` has no `protocolVersion`"))?;
                    let headers = [(wire::VERSION, version)]
                        .into_iter()
                        .chain(answer.session.map(|id| (wire::SESSION, id)))
                        .collect();
                    Session::new(Transport::Http { channel: channel.into(), headers, credentials: own.into() }, hub)
                }
            };
            session.tell(r#"{"jsonrpc":"2.0","method":"notifications/initialized"}"#.into(), None).await?;
            if abilities != Abilities::default() {
                session.listen().await;
            }
            Ok(session)
        };
        let late = Failure { reach: Reach::NotSent, detail: "it did not answer `initialize` in time".into() };
        timeout(if self.channel.is_some() { INITIALIZE_TIMEOUT } else { START_TIMEOUT }, open)
            .await
            .unwrap_or(Err(late))
    }
}

fn is_busy(opening: &Opening) -> bool {
    opening.peek().is_none_or(|opened| opened.as_ref().is_ok_and(|session| Arc::strong_count(session) > 1))
        || opening.strong_count().is_some_and(|holders| holders > 1)
}

fn is_spent(opening: &Opening, used: Instant, back_off: Duration) -> bool {
    opening.peek().is_some_and(|opened| {
        opened.as_ref().map_or_else(|_| used.elapsed() >= back_off, |session| *session.hub.is_closed.borrow())
    })
}

fn discover() -> String {
    wire::request("0", "server/discover", &format!(r#"{{"_meta":{}}}"#, wire::own_meta()))
}

fn modern_capabilities(answer: &Answer) -> Option<Arc<str>> {
    let result = answer.result().ok()?;
    result.get("supportedVersions")?.contains(wire::MODERN).then(|| result.get("capabilities").unwrap_or("{}").into())
}
