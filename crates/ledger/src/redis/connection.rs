//! The connection to Redis: made on demand, checked for fitness, and replaced after any failure.

use std::{
    sync::OnceLock,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use redis::{
    AsyncConnectionConfig, Client, Cmd, ConnectionInfo, ErrorKind, InfoDict, IntoConnectionInfo, Pipeline, RedisError,
    RedisFuture, RedisResult, TlsCertificates, Value,
    aio::{ConnectionLike, MultiplexedConnection},
    cluster::{ClusterClient, ClusterClientBuilder},
    cluster_async::ClusterConnection,
    io::tcp::TcpSettings,
};
use tokio::time::timeout;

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
    info: ConnectionInfo,
    tls: Option<TlsCertificates>,
    clock: Option<Clock>,
    slot: tokio::sync::Mutex<Slot>,
    is_cluster: OnceLock<bool>,
    /// `None` until the first try.
    is_up: Mutex<Option<bool>>,
    /// Redis's time in its latest reply, and ours when that came.
    last_time: Mutex<Option<(u64, Instant)>>,
}

impl Link {
    pub(super) fn new(url: &str, roots: &[u8], clock: Option<Clock>) -> Result<Self, Error> {
        let info =
            url.into_connection_info().map_err(|error| Error::Unsuitable(format!("not a Redis URL: {error}")))?;
        let has_own_roots = url.starts_with("rediss:") && !roots.is_empty();
        Ok(Self {
            tls: has_own_roots.then(|| TlsCertificates { client_tls: None, root_cert: Some(roots.into()) }),
            info: info.set_tcp_settings(TcpSettings::default().set_nodelay(true)),
            clock,
            slot: tokio::sync::Mutex::new(Slot::Empty),
            is_cluster: OnceLock::new(),
            is_up: Mutex::default(),
            last_time: Mutex::default(),
        })
    }

    pub(super) fn is_up(&self) -> bool {
        *self.is_up.lock() == Some(true)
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

    pub(super) fn client(&self) -> RedisResult<Client> {
        match self.tls.clone() {
            Some(tls) => Client::build_with_tls(self.info.clone(), tls),
            None => Client::open(self.info.clone()),
        }
    }

    pub(super) fn own_time(&self) -> Option<u64> {
        self.clock.as_ref().map(|clock| clock())
    }

    pub(super) fn estimate_time(&self) -> Option<u64> {
        self.own_time()
            .or_else(|| self.last_time.lock().map(|(theirs, ours)| theirs + ours.elapsed().as_millis() as u64))
    }

    pub(super) fn saw_time(&self, now: u64) {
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
                Ok(reply) => {
                    self.note(None);
                    return Ok(reply);
                }
                Err(error) => {
                    *self.slot.lock().await = Slot::Empty;
                    if !std::mem::take(&mut may_retry) || !error.is_connection_dropped() {
                        let error = classify(&error);
                        self.note(Some(&error));
                        return Err(error);
                    }
                }
            }
        }
    }

    async fn connection(&self) -> Result<Connection, Error> {
        let mut slot = self.slot.lock().await;
        match &*slot {
            Slot::Connected(connection) => return Ok(connection.clone()),
            Slot::Failed(at, error) if at.elapsed() < RECONNECT_PAUSE => return Err(error.clone()),
            _ => {}
        }
        let opened = timeout(2 * TIMEOUT, Box::pin(self.open())).await;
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
        let client = self.client().map_err(failed)?;
        let mut single = client.get_multiplexed_async_connection_with_config(&config).await.map_err(failed)?;
        let info: InfoDict = redis::cmd("INFO").query_async(&mut single).await.map_err(failed)?;
        check_fitness(&info)?;
        if !*self.is_cluster.get_or_init(|| info.get::<u8>("cluster_enabled") == Some(1)) {
            return Ok(Connection::Single(single));
        }
        let builder = ClusterClient::builder([self.info.clone()]).tcp_settings(self.info.tcp_settings().clone());
        let builder = self.tls.clone().into_iter().fold(builder, ClusterClientBuilder::certs);
        let client =
            builder.connection_timeout(TIMEOUT).response_timeout(TIMEOUT).retries(2).build().map_err(failed)?;
        let mut cluster = client.get_async_connection().await.map_err(failed)?;
        let nodes: Vec<(String, InfoDict)> = redis::cmd("INFO").query_async(&mut cluster).await.map_err(failed)?;
        nodes.iter().try_for_each(|(_, info)| check_fitness(info))?;
        Ok(Connection::Cluster(cluster))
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
