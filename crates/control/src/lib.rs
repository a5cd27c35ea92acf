//! The control plane: policy versions, pins, approvals, the registry of enforcers and the audit store in SQL,
//! and halts, breakers and credentials in a Raft group.

mod activity;
mod admin;
mod approvals;
mod audit;
mod breakers;
mod credentials;
mod errands;
mod fleet;
mod halts;
mod jobs;
mod nodes;
mod oidc;
mod operators;
mod outbox;
mod peers;
mod policies;
mod published;
mod raft;
mod rollouts;
mod routes;
mod sessions;
mod state;
pub mod store;
mod stream;
mod views;

use std::{
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Context;
use api::{now_ms, now_us};
use audit::Audit;
use breakers::Breakers;
pub use credentials::{OWN_JOIN_TOKEN, admin_token, join_token};
use fleet::Fleet;
use identity::Root;
pub use oidc::Oidc;
use oidc::Provider;
use opentelemetry::metrics::Meter;
pub use operators::ROLES;
pub use peers::Dial;
use peers::Peers;
use published::Publications;
use raft::Group;
use store::Store;
use tonic::Status;
use views::Views;

pub struct Config {
    pub store: Store,
    pub root: Root,
    pub data: PathBuf,
    /// Where other control nodes reach this one.
    pub url: String,
    /// The nodes with which to found the cluster, or whose cluster to join. It may hold this one.
    pub peers: Vec<String>,
    pub dial: Dial,
    pub oidc: Option<Oidc>,
    pub settings: Settings,
}

pub struct Settings {
    pub max_policy_bytes: usize,
    pub spool_bytes: u64,
    /// An enforcer that has been away for this long is forgotten, and must join again.
    pub forget_nodes_after: Duration,
    /// In entries of the Raft log.
    pub snapshot_every: u64,
    /// Where links in notices lead. Without it, to this node.
    pub public_url: Option<String>,
}

pub struct Control {
    store: Store,
    store_answered: parking_lot::Mutex<Option<Instant>>,
    root: Arc<Root>,
    settings: Settings,
    founders: Vec<String>,
    login: Option<Provider>,
    group: Group,
    views: Views,
    breakers: Breakers,
    publications: Publications,
    fleet: Fleet,
    audit: Audit,
    rosters: jobs::Rosters,
    rollouts: rollouts::Rollouts,
    approvals: approvals::Approvals,
    /// Rung when there may be a notice to send.
    outbox: tokio::sync::Notify,
}

impl Control {
    pub async fn open(config: Config) -> anyhow::Result<Arc<Self>> {
        let Config { store, root, data, url, peers: founders, dial, oidc, settings } = config;
        founders.iter().try_for_each(|url| dial(url).map(drop))?;
        let root = Arc::new(root);
        let audit = Audit::open(&data, settings.spool_bytes, url.clone(), Arc::clone(&root))
            .context("cannot open the audit spool")?;
        let group =
            Group::open(&data, url, Arc::new(Peers::new(Arc::clone(&root), dial)), settings.snapshot_every).await?;
        let views = Views::new(group.current(), group.disk.get(halts::PROVISIONAL)?.unwrap_or_default());
        let (login, (breakers, publications, fleet, rosters, rollouts, approvals, outbox)) =
            (oidc.map(Provider::new), Default::default());
        Ok(Arc::new(Self {
            store,
            store_answered: None.into(),
            root,
            settings,
            founders,
            login,
            group,
            views,
            breakers,
            publications,
            fleet,
            audit,
            rosters,
            rollouts,
            approvals,
            outbox,
        }))
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    /// Whether this node has ever been part of a cluster. Without that it knows no halts and no keys.
    fn has_state(&self) -> bool {
        self.views.current().state.group != 0
    }

    /// The background work. Returns only if the node cannot go on.
    pub async fn run(self: &Arc<Self>) -> anyhow::Error {
        let on_store = async {
            self.store.migrated().await?;
            tokio::join!(
                self.store_records_forever(),
                self.audit.record_counts_forever(),
                self.expire_records_forever(),
                self.follow_shadows_forever(),
                self.tend_approvals_forever(),
                self.deliver_forever(),
                self.publications.poll_forever(&self.store, || *self.store_answered.lock() = Some(Instant::now())),
                self.keep_registry_forever()
            );
            anyhow::Ok(())
        };
        let in_group = async {
            let leading = async {
                tokio::join!(self.lead_forever(), self.report_to_leader_forever(), self.commit_provisional_forever())
            };
            tokio::join!(self.group.join(&self.founders), self.follow_state(), leading)
        };
        tokio::select! {
            Err(error) = on_store => error,
            error = self.group.failure() => error,
            error = self.watch_peers() => error,
            _ = in_group => anyhow::anyhow!("the node's background work ended"),
        }
    }

    /// Ends the enforcers' streams, and gives the records in hand a moment to reach the store.
    pub async fn stop(&self) {
        self.fleet.dismiss_all();
        self.audit.mark(true);
        self.audit.stored().await;
    }

    /// Has `meter` read the state of the node.
    pub fn measure(self: &Arc<Self>, meter: &Meter) {
        let gauge = |name, what, read: fn(&Self) -> u64| engine::gauge(meter, name, what, self, read);
        gauge("pawlgate.control.spool.bytes", "Records that wait for the store", |node| node.audit.run.spool.backlog());
        gauge("pawlgate.control.spool.limit.bytes", "What the spool can hold", |node| node.settings.spool_bytes);
        gauge("pawlgate.control.store.up", "1 if the store has answered in the last five seconds", |node| {
            node.store_answered.lock().is_some_and(|at| at.elapsed().as_secs() < 5).into()
        });
        gauge("pawlgate.control.enforcers", "Enforcers connected to this node", |node| node.fleet.nodes().len() as u64);
        gauge("pawlgate.control.quorum", "1 if it is in touch with a quorum", |node| node.views.has_quorum().into());
        gauge("pawlgate.control.leader", "1 if it leads", |node| node.group.leads().into());
        gauge("pawlgate.control.halts", "Halts in force", |node| node.views.current().halts().count() as u64);
        gauge("pawlgate.control.breakers.open", "Breakers that are not closed", |node| {
            let state = node.group.current();
            state
                .breakers
                .values()
                .flat_map(|tools| tools.values())
                .filter(|it| it.state != breaker::State::Closed)
                .count() as u64
        });
    }

    async fn follow_state(&self) {
        let mut state = self.group.state.clone();
        state.mark_changed();
        while state.changed().await.is_ok() {
            self.views.set_state(Arc::clone(&state.borrow_and_update()));
        }
    }

    /// Waits a moment for a cluster that is being founded.
    async fn require_state(&self) -> Result<(), Status> {
        let founded = tokio::time::timeout(Duration::from_secs(1), self.views.serial_at(1)).await;
        founded.map(drop).map_err(|_| {
            Status::unavailable("this control node is not part of a cluster yet; its log says what it waits for")
        })
    }
}

fn store_failed(error: sqlx::Error) -> Status {
    Status::unavailable(format!("the store cannot be reached: {error}"))
}
