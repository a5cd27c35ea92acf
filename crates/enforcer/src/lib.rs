//! An enforcer node: the gRPC service, the link to the control plane, and the port that serves all doors.

mod grpc;
mod health;
mod link;
mod records;

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use axum::{Router, body::Body, routing::get};
use engine::Engine;
pub use gateway::Exposure;
use gateway::{Active, Gateway};
use http::{Request, Response, StatusCode};
use hyper::body::Incoming;
use ledger::Ledger;
use link::{Desk, Link};
use opentelemetry::metrics::Meter;
use records::Spooled;
use spool::Run;
use tokio::time::timeout;
use tonic::{Status, transport::Channel};
use tower::ServiceExt;
use upstream::{Launcher, Outbound, Secrets};

/// A stopping node gives up on its last records once the control plane has taken none for this long.
const DRAIN: Duration = Duration::from_secs(3);
/// How often what has only been counted gets a record.
const COUNT_FOR: Duration = Duration::from_secs(10);

const OWN_PATHS: [&str; 6] =
    ["/pawlgate.v1.", "/grpc.", "/healthz", "/readyz", "/.well-known/jwks.json", Exposure::METADATA];

pub struct Config {
    /// What `nodes list` shows.
    pub name: String,
    /// The control nodes. One is used at a time.
    pub control: Vec<Channel>,
    pub join_token: String,
    pub data: PathBuf,
    /// Without it the ledger is in this process.
    pub redis: Option<String>,
    pub secrets: Option<PathBuf>,
    /// Certificates in PEM, to trust for upstreams, issuers and Redis.
    pub extra_roots: Vec<u8>,
    /// Without it, no command is started.
    pub launcher: Option<Launcher>,
    pub exposure: Exposure,
    pub max_request_bytes: usize,
    pub max_model_request_bytes: usize,
    pub max_result_bytes: usize,
    pub max_json_depth: usize,
    pub max_calls: usize,
    pub spool_bytes: u64,
    pub telemetry: engine::Telemetry,
}

pub struct Enforcer {
    gateway: Arc<Gateway>,
    link: Link,
    records: Arc<Spooled>,
    health: health::Health,
    /// gRPC, health and discovery.
    router: Router,
}

impl Enforcer {
    /// Fails on what waiting cannot mend. A Redis or a control plane that is down only leaves the node unready.
    pub async fn open(mut config: Config) -> Result<Arc<Self>> {
        let run = Run::open(&config.data.join("spool"), config.spool_bytes).context("cannot open the audit spool")?;
        let ledger = match &config.redis {
            Some(url) => Ledger::redis(url, &config.extra_roots, Some(&config.data.join("marks")), None)?,
            None => Ledger::local(Some(&config.data.join("ledger")), None).context("cannot open the ledger")?,
        };
        if let Err(error @ ledger::Error::Unsuitable(_)) = ledger.check().await {
            return Err(error.into());
        }
        let records = Arc::new(Spooled::new(run, config.spool_bytes));
        let desk = Arc::new(Desk::new(&config));
        let engine = Engine::new(
            ledger,
            records.clone(),
            desk.clone(),
            config.telemetry.clone(),
            config.max_calls,
            config.max_json_depth,
        );
        let outbound = Outbound::new(
            Secrets::new(config.secrets.clone()),
            config.launcher.take(),
            config.max_result_bytes,
            config.extra_roots.clone(),
        )?;
        let gateway = Arc::new(Gateway::new(
            engine,
            Active::new(outbound),
            std::mem::take(&mut config.exposure),
            (config.max_request_bytes, config.max_model_request_bytes),
            config.max_json_depth,
        ));
        let health = health::Health::new(Arc::clone(&gateway)).await;
        let (keys, metadata) = (Arc::clone(&gateway), Arc::clone(&gateway));
        let metadata = get(async move |head: http::request::Parts| metadata.resource_metadata(&head));
        let router = grpc::routes(Arc::clone(&gateway), &health)?
            .merge(health.routes())
            .route("/.well-known/jwks.json", get(async move || keys.jwks()))
            .route(Exposure::METADATA, metadata.clone())
            .route(&format!("{}/{{*path}}", Exposure::METADATA), metadata)
            .fallback(async || {
                (
                    StatusCode::NOT_FOUND,
                    "MCP is at /mcp, and models are at /v1/chat/completions, /v1/responses and /v1/messages\n",
                )
            });
        Ok(Arc::new(Self {
            link: Link::new(config, Arc::clone(&gateway), &records.run, desk),
            gateway,
            records,
            health,
            router,
        }))
    }

    /// Follows the control plane. Returns only if that turns the node away for good.
    pub async fn run(&self) -> anyhow::Error {
        let background = async {
            tokio::join!(self.gateway.run(), self.health.report(), self.record_counts_forever(), self.report_losses())
        };
        tokio::select! {
            error = self.link.run() => {
                self.records.mark(true);
                error
            }
            _ = background => anyhow::anyhow!("the node's background work ended"),
        }
    }

    pub async fn serve(self: Arc<Self>, mut request: Request<Incoming>, address: Arc<str>) -> Response<Body> {
        match request.uri().path() {
            "/mcp" | "/mcp/" => return Arc::clone(&self.gateway).mcp(request, address).await,
            "/hooks/claude-code" => return Box::pin(self.gateway.hook(request, &address)).await,
            "/oauth/token" => return Box::pin(self.gateway.exchange(request, &address)).await,
            path if Gateway::is_model_path(path) => {
                return Box::pin(Arc::clone(&self.gateway).model(request, address)).await;
            }
            // A route with a `*` must not take these.
            path if OWN_PATHS.iter().any(|own| path.starts_with(own)) => {}
            path if self.gateway.has_route(path) => {
                return Box::pin(Arc::clone(&self.gateway).route(request, address)).await;
            }
            _ => {}
        }
        request.extensions_mut().insert(api::Source(address));
        let (head, body) = request.into_parts();
        let is_unary = head.uri.path().starts_with("/pawlgate.v1.") && !head.uri.path().ends_with("/Decide");
        let body = match is_unary {
            false => gateway::messages(body),
            true => match self.gateway.whole_message(body).await {
                Ok(message) => message.into(),
                Err(StatusCode::PAYLOAD_TOO_LARGE) => {
                    return Status::out_of_range(format!(
                        "a request may have at most {} bytes",
                        self.gateway.max_request_bytes
                    ))
                    .into_http();
                }
                Err(_) => return Status::deadline_exceeded("the request comes too slowly, or ended early").into_http(),
            },
        };
        let Ok(response) = self.router.clone().oneshot(Request::from_parts(head, body)).await;
        response
    }

    /// How many upstreams that are to be pinned have told this node their tools.
    pub fn upstreams_listed(&self) -> usize {
        let listings = self.gateway.active.listings().borrow().clone();
        listings.keys().filter(|upstream| self.gateway.active.is_pinned(upstream)).count()
    }

    /// Why the node is not ready, if it is not.
    pub fn unready(&self) -> Option<&'static str> {
        self.health.unready()
    }

    /// See [`Gateway::close_streams`].
    pub fn close_streams(&self) {
        self.gateway.close_streams();
    }

    /// Waits for the calls that go on without a client.
    pub async fn idle(&self) {
        while self.gateway.engine.calls_in_progress() > 0 {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    /// Hands the last records to the control plane, while [`Self::run`] goes on. What is left waits on disk.
    pub async fn drain(&self) {
        self.gateway.active.sweep(true);
        // The next process learns from this what Redis must still hold.
        timeout(DRAIN, self.gateway.engine.ledger().check()).await.ok();
        self.record_counts();
        self.records.mark(true);
        let mut backlog = u64::MAX;
        while timeout(DRAIN, self.link.flushed()).await.is_err() {
            if std::mem::replace(&mut backlog, self.records.run.spool.backlog()) <= backlog || !self.link.is_up() {
                tracing::warn!("some records stay in the spool, and will be sent at the next start");
                break;
            }
        }
        self.link.sync_spool().await;
    }

    /// Has `meter` read the state of the node.
    pub fn measure(self: &Arc<Self>, meter: &Meter) {
        let gauge = |name, what, read: fn(&Self) -> u64| engine::gauge(meter, name, what, self, read);
        gauge("pawlgate.enforcer.spool.bytes", "Records that wait for the control plane", |node| {
            node.records.run.spool.backlog()
        });
        gauge("pawlgate.enforcer.spool.limit.bytes", "What the spool can hold", |node| {
            node.records.run.spool.capacity()
        });
        gauge("pawlgate.enforcer.calls", "Calls in progress", |node| node.gateway.engine.calls_in_progress() as u64);
        gauge("pawlgate.enforcer.ledger.up", "1 if the ledger answers", |node| {
            node.gateway.engine.ledger().is_up().into()
        });
        gauge("pawlgate.enforcer.ledger.lost", "1 while a loss of writes is not acknowledged", |node| {
            node.gateway.engine.ledger().has_lost_writes().into()
        });
        gauge("pawlgate.enforcer.control.up", "1 if a control node is connected", |node| node.link.is_up().into());
        gauge("pawlgate.enforcer.policy.version", "The latest version applied", |node| {
            node.gateway.active.live().map_or(0, |live| live.published.latest)
        });
    }

    async fn record_counts_forever(&self) {
        loop {
            tokio::time::sleep(COUNT_FOR).await;
            self.record_counts();
        }
    }

    async fn report_losses(&self) {
        let mut was_lost = false;
        loop {
            tokio::time::sleep(Duration::from_millis(100)).await;
            let is_lost = self.gateway.engine.ledger().has_lost_writes();
            match (std::mem::replace(&mut was_lost, is_lost), is_lost) {
            (false, true) => self.records.raise("Redis has lost writes: limits, budgets, taint and idempotency keys may be forgotten. Calls that are not reads need approval until `pawlgate acknowledge-loss`"),
            (true, false) => tracing::info!("the loss of writes is acknowledged"),
            _ => {}
        }
        }
    }

    fn record_counts(&self) {
        self.gateway.engine.record_counts();
        self.records.record_counts();
    }
}

/// Checks that the secrets which `policy` names can be found, as a node with this `--secrets` would.
pub fn check_secrets(policy: &policy::Policy, folder: Option<PathBuf>) -> Result<(), String> {
    upstream::check_secrets(policy, &Secrets::new(folder))
}
