//! Asks upstreams for their tools: at each new policy, now and then, and when a call cannot do without.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use engine::Call;
use foldhash::HashMap;
use futures_util::future::join_all;
use identity::Caller;
use parking_lot::Mutex;
use policy::{Endpoint, Kind, Listing, Upstream};
use tokio::{sync::Notify, time::timeout};
use upstream::mcp::{Abilities, List, Server};

use crate::{Active, Live};

const LIST_TIMEOUT: Duration = Duration::from_secs(30);
/// How long readiness, or a request, waits for an upstream that has never been listed.
const PATIENCE: Duration = Duration::from_secs(3);
const COMMAND_PATIENCE: Duration = Duration::from_secs(15);
const GLANCE: Duration = Duration::from_millis(250);
/// Listing waits this long after a new version, so that it does not compete with the rollout.
const SETTLE: Duration = Duration::from_millis(500);
const RETRY_EVERY: Duration = Duration::from_secs(2);
const REFRESH_EVERY: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct Discovery {
    attempts: Mutex<HashMap<String, Attempts>>,
    new_policy: Notify,
    has_tried_all: AtomicBool,
}

/// When the first began, and the latest.
type Attempts = (Instant, Arc<tokio::sync::Mutex<Attempt>>);

#[derive(Default)]
struct Attempt {
    ended: Option<Instant>,
    failed: bool,
}

impl Discovery {
    fn attempts(&self, upstream: &str) -> Attempts {
        self.attempts.lock().entry(upstream.into()).or_insert_with(|| (Instant::now(), Arc::default())).clone()
    }

    pub(crate) fn wake(&self) {
        self.new_policy.notify_one();
    }
}

impl Active {
    /// Whether each upstream of the first policy has been tried once.
    pub fn has_tried_upstreams(&self) -> bool {
        self.discovery.has_tried_all.load(Ordering::Relaxed)
    }

    /// The version that decides `call`, from `live` or a later one, with the tools of the call's upstream if they can
    /// be had. For a call that names no tool, with those of every upstream.
    pub async fn ready_for(&self, live: &Arc<Live>, call: &Call<'_>) -> Arc<Live> {
        let live = live.of(call);
        let policy = &live.revision.policy;
        let own = policy.tool(call.tool).filter(|tool| tool.kind == Kind::Tool).and_then(|tool| tool.upstream.as_ref());
        let needed =
            policy.upstreams.iter().filter(|it| (call.tool.is_empty() || own == Some(&it.name)) && it.speaks_mcp());
        let missing: Vec<_> = needed.filter(|it| !live.revision.catalog.contains_key(&it.name)).collect();
        if missing.is_empty() {
            return Arc::clone(live);
        }
        let wait = |upstream: &'_ Upstream| {
            let patience = if matches!(upstream.endpoint, Endpoint::Command(_)) { COMMAND_PATIENCE } else { PATIENCE };
            // A member that has kept others waiting once costs a list no more than its own tools.
            let is_personal = live.upstreams.get(&upstream.name).is_some_and(Server::needs_caller);
            let waited = if own.is_some() || is_personal {
                Duration::ZERO
            } else {
                self.discovery.attempts(&upstream.name).0.elapsed()
            };
            patience.saturating_sub(waited).max(GLANCE)
        };
        Box::pin(join_all(
            missing.into_iter().map(|it| timeout(wait(it), self.list(live, &it.name, Some(call.caller)))),
        ))
        .await;
        Arc::clone(self.live().as_ref().unwrap_or(live).of(call))
    }

    /// Keeps the listings fresh. Never returns.
    pub async fn discover(&self) {
        loop {
            let round = async {
                let Some(live) = self.live() else { return std::future::pending().await };
                if self.has_tried_upstreams() {
                    tokio::time::sleep(SETTLE).await;
                }
                // Where a canary has an upstream of the same name, the listing is that of the version in force.
                let mut upstreams = HashMap::default();
                for version in live.versions() {
                    version
                        .revision
                        .policy
                        .upstreams
                        .iter()
                        .for_each(|upstream| _ = upstreams.entry(&upstream.name).or_insert(version));
                }
                let (mut due, refresh_at) = (Vec::from_iter(upstreams), tokio::time::Instant::now() + REFRESH_EVERY);
                while !due.is_empty() && tokio::time::Instant::now() < refresh_at {
                    let mut all =
                        Box::pin(join_all(Vec::from_iter(due.iter().map(|&(name, live)| self.list(live, name, None)))));
                    let early = timeout(PATIENCE, &mut all).await;
                    self.discovery.has_tried_all.store(true, Ordering::Relaxed);
                    let mut succeeded = if let Ok(early) = early { early } else { all.await }.into_iter();
                    due.retain(|_| succeeded.next() == Some(false));
                    tokio::time::sleep(RETRY_EVERY).await;
                }
                self.discovery.has_tried_all.store(true, Ordering::Relaxed);
                tokio::time::sleep_until(refresh_at).await;
            };
            tokio::select! {
                () = round => {}
                () = self.discovery.new_policy.notified() => {}
            }
        }
    }

    /// Returns false if it failed. One attempt at a time serves all who wait for it.
    pub(crate) async fn list(&self, live: &Live, name: &str, caller: Option<&Caller>) -> bool {
        let Some(server) = live.upstreams.get(name) else { return true };
        let nobody = Caller::anonymous("", "");
        let Some(caller) = (if server.needs_caller() { caller } else { Some(&nobody) }) else {
            return true;
        };
        let (asked, attempt) = (Instant::now(), self.discovery.attempts(name).1);
        let mut attempt = attempt.lock().await;
        if attempt.ended.is_some_and(|ended| ended > asked) && !(attempt.failed && server.needs_caller()) {
            return !attempt.failed;
        }
        let listed = match timeout(LIST_TIMEOUT, server.list(caller, List::TOOLS, Abilities::ALL)).await {
            Ok(Ok(json)) if self.listings().borrow().get(name).is_some_and(|held| held.json == json) => Ok(None),
            Ok(Ok(json)) => parse(json).await.map(Some),
            Ok(Err(failure)) => Err(failure.detail),
            Err(_) => Err("it did not answer in time".into()),
        };
        let was_failing =
            std::mem::replace(&mut *attempt, Attempt { ended: Some(Instant::now()), failed: listed.is_err() }).failed;
        match listed {
            Ok(listing) => {
                listing.into_iter().for_each(|listing| self.set_listing(name, listing));
                server.watch_lists(&nobody);
                if was_failing {
                    tracing::info!("the upstream `{name}` answers again");
                }
            }
            Err(error) if !was_failing => {
                tracing::warn!("cannot list the tools of the upstream `{name}`: {}", live.revision.masker.text(&error))
            }
            Err(_) => {}
        }
        !attempt.failed
    }
}

/// A large listing takes a while, and calls must not wait for that.
async fn parse(json: String) -> Result<Listing, String> {
    let parsed = tokio::task::spawn_blocking(|| Listing::parse(json)).await.map_err(|error| error.to_string())?;
    parsed.map_err(|error| format!("a tool's definition is malformed: {error}"))
}
