//! The connection to Redis: made on demand, checked for fitness, and replaced after any failure.

use std::{
    sync::OnceLock,
    time::{Duration, Instant},
};

use futures_util::FutureExt;
use parking_lot::Mutex;
use redis::{
    AsyncConnectionConfig, Cmd, ErrorKind, InfoDict, Pipeline, RedisError, RedisFuture, RedisResult, Value,
    aio::{ConnectionLike, MultiplexedConnection},
    cluster::{ClusterClient, ClusterClientBuilder},
    cluster_async::ClusterConnection,
};
use tokio::time::timeout;

use super::{address::Address, loss::Loss, witness::Witness};
use crate::{Clock, Error};

/// Callers give up sooner. This is when the connection itself is given up.
const TIMEOUT: Duration = Duration::from_secs(1);
/// After a failed attempt to connect, steps fail at once for this long.
const RECONNECT_PAUSE: Duration = Duration::from_millis(50);

#[derive(Clone)]
pub(super) enum Connection {
    Single(MultiplexedConnection),
    Cluster(ClusterConnection),
}

enum Slot {
    Empty,
    Connected(Connection),
    Failed(Instant, Error),
}

pub(super) struct Link {
    pub(super) address: Address,
    pub(super) witness: Witness,
    pub(super) loss: Loss,
    /// The ids of the primaries' processes, at the last connection.
    servers: Mutex<Vec<String>>,
    clock: Option<Clock>,
    slot: tokio::sync::Mutex<Slot>,
    is_cluster: OnceLock<bool>,
    /// `None` until the first try.
    is_up: Mutex<Option<bool>>,
    /// Redis's time in its latest reply, and ours when that came.
    last_time: Mutex<Option<(u64, Instant)>>,
}

impl Link {
    pub(super) fn new(address: Address, witness: Witness, clock: Option<Clock>) -> Self {
        Self {
            address,
            witness,
            loss: Loss::default(),
            servers: Mutex::default(),
            clock,
            slot: tokio::sync::Mutex::new(Slot::Empty),
            is_cluster: OnceLock::new(),
            is_up: Mutex::default(),
            last_time: Mutex::default(),
        }
    }

    pub(super) fn is_up(&self) -> bool {
        *self.is_up.lock() == Some(true) && self.loss.trusts(Instant::now())
    }

    pub(super) async fn is_cluster(&self) -> Result<bool, Error> {
        match self.is_cluster.get() {
            Some(&known) => Ok(known),
            None => Box::pin(self.connect()).await,
        }
    }

    /// Makes sure of a connection, and says whether it is to a cluster.
    pub(super) async fn connect(&self) -> Result<bool, Error> {
        Ok(matches!(self.connection().await?, Connection::Cluster(_)))
    }

    pub(super) fn is_known_cluster(&self) -> bool {
        self.is_cluster.get() == Some(&true)
    }

    pub(super) fn own_time(&self) -> Option<u64> {
        self.clock.as_ref().map(|clock| clock())
    }

    pub(super) fn estimate_time(&self) -> Option<u64> {
        self.own_time()
            .or_else(|| self.last_time.lock().map(|(theirs, ours)| theirs + ours.elapsed().as_millis() as u64))
    }

    /// Only a script shows that the ledger is up: a Redis that is full, or a replica, still answers reads.
    pub(super) fn ran_script(&self, now: u64) {
        self.note(None);
        *self.last_time.lock() = Some((now, Instant::now()));
    }

    /// Runs `request`, and once more on a new connection if the first one broke. It must be safe to repeat.
    pub(super) async fn with_connection<T, F>(&self, request: impl Fn(Connection) -> F) -> Result<T, Error>
    where
        F: Future<Output = RedisResult<T>>,
    {
        let mut may_retry = true;
        loop {
            match request(self.connection().await?).await {
                Ok(reply) => return Ok(reply),
                Err(error) => {
                    self.disconnect().await;
                    if !std::mem::take(&mut may_retry) || !error.is_connection_dropped() {
                        let error = classify(&error);
                        self.note(Some(&error));
                        return Err(error);
                    }
                }
            }
        }
    }

    pub(super) async fn disconnect(&self) {
        *self.slot.lock().await = Slot::Empty;
    }

    async fn connection(&self) -> Result<Connection, Error> {
        let mut slot = self.slot.lock().await;
        match &*slot {
            Slot::Connected(connection) => return Ok(connection.clone()),
            Slot::Failed(at, error) if at.elapsed() < RECONNECT_PAUSE => return Err(error.clone()),
            _ => {}
        }
        let opened = timeout(2 * TIMEOUT, self.open().boxed()).await;
        let opened = opened.unwrap_or_else(|_| Err(Error::Unavailable("connecting to Redis timed out".into())));
        *slot = match &opened {
            Ok(connection) => Slot::Connected(connection.clone()),
            Err(error) => {
                self.note(Some(error));
                Slot::Failed(Instant::now(), error.clone())
            }
        };
        opened
    }

    async fn open(&self) -> Result<Connection, Error> {
        let failed = |error: RedisError| classify(&error);
        let config =
            AsyncConnectionConfig::new().set_connection_timeout(Some(TIMEOUT)).set_response_timeout(Some(TIMEOUT));
        let client = self.address.client().await.map_err(failed)?;
        let mut single = client.get_multiplexed_async_connection_with_config(&config).await.map_err(failed)?;
        let info: InfoDict = redis::cmd("INFO").query_async(&mut single).await.map_err(failed)?;
        check_fitness(&info)?;
        if !*self.is_cluster.get_or_init(|| info.get::<u8>("cluster_enabled") == Some(1)) {
            if info.get::<String>("role").is_some_and(|role| role != "master") {
                return Err(Error::Unavailable("Redis is a replica, not the primary".into()));
            }
            self.meet([&info]);
            return Ok(Connection::Single(single));
        }
        let builder = ClusterClient::builder([client.get_connection_info().clone()])
            .tcp_settings(client.get_connection_info().tcp_settings().clone());
        let builder = self.address.tls.clone().into_iter().fold(builder, ClusterClientBuilder::certs);
        let client =
            builder.connection_timeout(TIMEOUT).response_timeout(TIMEOUT).retries(2).build().map_err(failed)?;
        let mut cluster = client.get_async_connection().await.map_err(failed)?;
        let nodes: Vec<(String, InfoDict)> = redis::cmd("INFO").query_async(&mut cluster).await.map_err(failed)?;
        nodes.iter().try_for_each(|(_, info)| check_fitness(info))?;
        self.meet(nodes.iter().map(|(_, info)| info));
        self.address.learn(nodes.iter().map(|(address, _)| address.as_str()));
        Ok(Connection::Cluster(cluster))
    }

    fn meet<'a>(&self, servers: impl IntoIterator<Item = &'a InfoDict>) {
        let ids = Vec::from_iter(servers.into_iter().filter_map(|info| info.get::<String>("run_id")));
        let known = std::mem::replace(&mut *self.servers.lock(), ids.clone());
        if !known.is_empty() && ids.iter().any(|id| !known.contains(id)) {
            self.loss.meet_another_server();
        }
    }

    /// Logs each change of state once, however many calls meet it.
    fn note(&self, error: Option<&Error>) {
        match (self.is_up.lock().replace(error.is_none()), error) {
            (None | Some(true), Some(error)) => {
                tracing::error!("calls are refused until the ledger is back: {error}")
            }
            (Some(false), None) => tracing::info!("the ledger is back"),
            _ => {}
        }
    }
}

fn classify(error: &RedisError) -> Error {
    if error.kind() == ErrorKind::AuthenticationFailed || matches!(error.code(), Some("NOAUTH" | "NOPERM")) {
        Error::Unsuitable(format!("Redis refused the credentials in its URL: {error}"))
    } else {
        Error::Unavailable(format!("Redis: {error}"))
    }
}

fn check_fitness(info: &InfoDict) -> Result<(), Error> {
    let version: String = info.get("redis_version").unwrap_or_default();
    if version.split('.').next().and_then(|major| major.parse::<u32>().ok()).is_some_and(|major| major < 7) {
        return Err(Error::Unsuitable(format!("Redis {version} is too old; the ledger needs 7.0 or later")));
    }
    match info.get::<String>("maxmemory_policy") {
        Some(policy) if policy != "noeviction" => Err(Error::Unsuitable(format!(
            "Redis has `maxmemory-policy {policy}`, so it could drop counters and admit too much; set it to `noeviction`"
        ))),
        _ => Ok(()),
    }
}

impl ConnectionLike for Connection {
    fn req_packed_command<'a>(&'a mut self, command: &'a Cmd) -> RedisFuture<'a, Value> {
        match self {
            Self::Single(connection) => connection.req_packed_command(command),
            Self::Cluster(connection) => connection.req_packed_command(command),
        }
    }

    fn req_packed_commands<'a>(
        &'a mut self,
        pipeline: &'a Pipeline,
        offset: usize,
        count: usize,
    ) -> RedisFuture<'a, Vec<Value>> {
        match self {
            Self::Single(connection) => connection.req_packed_commands(pipeline, offset, count),
            Self::Cluster(connection) => connection.req_packed_commands(pipeline, offset, count),
        }
    }

    fn get_db(&self) -> i64 {
        match self {
            Self::Single(connection) => connection.get_db(),
            Self::Cluster(connection) => connection.get_db(),
        }
    }
}
