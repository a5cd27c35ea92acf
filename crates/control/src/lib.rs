//! The control plane: policy versions, pins, the registry of enforcers, and the audit store.

mod admin;
mod audit;
mod credentials;
mod fleet;
mod nodes;
mod policies;
mod published;
pub mod store;

use std::{path::PathBuf, sync::Arc};

use anyhow::Context;
use api::{admin_service_server::AdminServiceServer, node_service_server::NodeServiceServer};
use audit::Audit;
use axum::{Router, routing::get};
pub use credentials::{admin_token, join_token};
use fleet::Fleet;
use http::StatusCode;
use identity::Root;
use published::Publications;
use store::Store;
use tonic::{Status, service::Routes};

pub struct Config {
    pub store: Store,
    pub root: Root,
    pub data: PathBuf,
    pub max_policy_bytes: usize,
    pub spool_bytes: u64,
}

pub struct Control {
    store: Store,
    root: Root,
    max_policy_bytes: usize,
    publications: Publications,
    fleet: Fleet,
    audit: Audit,
}

impl Control {
    pub fn open(config: Config) -> anyhow::Result<Arc<Self>> {
        let Config { store, root, data, max_policy_bytes, spool_bytes } = config;
        let audit = Audit::open(&data.join("spool"), spool_bytes).context("cannot open the audit spool")?;
        Ok(Arc::new(Self {
            store,
            root,
            max_policy_bytes,
            publications: Publications::default(),
            fleet: Fleet::default(),
            audit,
        }))
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    /// The background work. Never returns.
    pub async fn run(&self) {
        tokio::join!(self.audit.store_forever(&self.store), self.publications.poll_forever(&self.store));
    }

    pub fn router(self: &Arc<Self>) -> Router {
        let admin = AdminServiceServer::new(admin::Service(Arc::clone(self)))
            .max_decoding_message_size(api::MAX_CONTROL_MESSAGE);
        let nodes = NodeServiceServer::new(nodes::Service(Arc::clone(self)))
            .max_decoding_message_size(api::MAX_CONTROL_MESSAGE);
        let control = Arc::clone(self);
        let ready = async move || match control.store.policies().await {
            Ok(_) => (StatusCode::OK, "ready\n"),
            Err(_) => (StatusCode::SERVICE_UNAVAILABLE, "the store does not answer\n"),
        };
        Routes::new(admin)
            .add_service(nodes)
            .into_axum_router()
            .route("/healthz", get(async || "ok\n"))
            .route("/readyz", get(ready))
    }

    /// Ends the enforcers' streams, and gives the records in hand a moment to reach the store.
    pub async fn stop(&self) {
        self.fleet.dismiss_all();
        self.audit.stored().await;
    }
}

fn store_failed(error: sqlx::Error) -> Status {
    Status::unavailable(format!("the store cannot be reached: {error}"))
}

fn now_us() -> i64 {
    chrono::Utc::now().timestamp_micros()
}
