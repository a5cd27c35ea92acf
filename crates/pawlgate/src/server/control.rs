use std::{net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use axum::Router;
use control::{Control, store::Store};
use hyper::server::conn::http2;
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    service::TowerToHyperService,
};
use serde_json::json;
use tokio::task::JoinHandle;
use tonic::transport::{Channel, Endpoint};
use tower::ServiceExt;

use super::{
    Shared,
    port::{Port, Serving},
};
use crate::{cli, data, output::Output, policy_file, tls::Roots};

const GRACE: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
#[command(subcommand_negates_reqs = true)]
pub(crate) struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    /// Where policies and records are kept
    #[arg(long, value_name = "URL", required = true)]
    postgres: Option<String>,
    /// A file with at least 32 random bytes, the same on every control node
    #[arg(long, value_name = "FILE", required = true)]
    secret_file: Option<PathBuf>,
    /// For the Raft log, and records that wait for Postgres; it must last [default: .pawlgate/control-PORT]
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
    /// Where operators, enforcers and other control nodes reach this one
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7401")]
    listen: SocketAddr,
    /// The control nodes of the cluster; this one may be among them. Read only while --data is new
    #[arg(long, value_name = "URL", value_delimiter = ',')]
    peers: Vec<String>,
    /// This node's URL for the others [default: its entry in --peers, else from --listen]
    #[arg(long, value_name = "URL")]
    advertise: Option<String>,
    #[command(flatten)]
    plane: Plane,
    #[command(flatten)]
    shared: Shared,
}

/// What `control` and `run` have in common.
#[derive(clap::Args)]
pub(crate) struct Plane {
    /// An enforcer that has been away for this long is forgotten, and must join again
    #[arg(long, default_value = "7d", value_name = "DURATION", value_parser = cli::duration)]
    forget_nodes_after: Duration,
    /// Where people reach the control plane, for links and logins [default: this node's URL]
    #[arg(long, value_name = "URL")]
    public_url: Option<url::Url>,
    /// Replace the Raft log by a snapshot after this many entries
    #[arg(long, default_value_t = 1000, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=1_000_000))]
    snapshot_every: u64,
    #[command(flatten)]
    oidc: super::oidc::Args,
    #[command(flatten)]
    pub(super) limit: policy_file::Limit,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Print an admin token, from the root secret alone
    AdminToken {
        /// The control nodes' secret file
        #[arg(long, value_name = "FILE")]
        secret_file: PathBuf,
        /// Who its changes are recorded under
        #[arg(long, default_value = "admin")]
        name: String,
    },
}

pub(crate) async fn execute(args: Args, output: Output) -> Result<()> {
    if let Some(Command::AdminToken { secret_file, name }) = args.command {
        let token = control::admin_token(&data::read_root(&secret_file)?, &name);
        return Ok(output.print(&json!({"token": token}), &token)?);
    }
    let stop = super::stop_signal()?;
    let (postgres, secret_file) = args.postgres.zip(args.secret_file).context("give --postgres and --secret-file")?;
    let (root, roots, port) =
        (data::read_root(&secret_file)?, args.shared.roots()?, Port::bind(args.listen, &args.shared.tls)?);
    let folder = data::Folder::open(
        &args.data.unwrap_or_else(|| format!("{}/control-{}", data::DEFAULT, port.address.port()).into()),
    )?;
    let (store, data, local_url) = (Store::postgres(&postgres, &roots.0)?, folder.part("control")?, port.url());
    // At a first start, a store that cannot be reached is a mistake. Later it is an outage, and halts must go on working.
    if data.read_dir()?.next().is_none() {
        store.migrate().await??;
    }
    // A bare HOST:PORT is taken to be served as this node's port is.
    let scheme = local_url.split_inclusive("//").next().unwrap_or_default();
    let in_full =
        |url: String| format!("{}{}", if url.contains("://") { "" } else { scheme }, url.trim().trim_end_matches('/'));
    let (peers, url) =
        (args.peers.into_iter().map(in_full).collect(), args.advertise.map_or_else(|| local_url.clone(), in_full));

    let mut node = Node::start(Parts { store, root, data, url, peers }, args.plane, &args.shared, port).await?;
    output.print(&json!({"control": local_url}), format!("control plane: {local_url}"))?;
    tokio::select! {
        () = stop => node.stop().await,
        error = &mut node.background => return Err(error?),
    }
    Ok(())
}

pub(super) struct Parts {
    pub(super) store: Store,
    pub(super) root: identity::Root,
    pub(super) data: PathBuf,
    pub(super) url: String,
    pub(super) peers: Vec<String>,
}

pub(super) struct Node {
    pub(super) control: Arc<Control>,
    /// Ends if the node cannot go on.
    pub(super) background: JoinHandle<anyhow::Error>,
    router: Router,
    serving: Serving,
}

impl Node {
    pub(super) async fn start(parts: Parts, plane: Plane, shared: &Shared, port: Port) -> Result<Self> {
        let (Parts { store, root, data, url, peers }, roots) = (parts, shared.roots()?);
        ensure!(plane.forget_nodes_after >= Duration::from_secs(3), "--forget-nodes-after is at least 3s");
        let settings = control::Settings {
            max_policy_bytes: plane.limit.max_policy_size,
            spool_bytes: shared.max_spool_size as u64,
            forget_nodes_after: plane.forget_nodes_after,
            snapshot_every: plane.snapshot_every,
            public_url: plane.public_url.as_ref().map(ToString::to_string),
        };
        let (oidc, flow) = plane.oidc.settings(&roots)?.unzip();
        let dial = Box::new(move |url: &str| Ok(Roots::endpoint(&roots, url)?.connect_lazy()));
        let control = Control::open(control::Config { store, root, data, url, peers, dial, oidc, settings }).await?;
        let (working, router) = (Arc::clone(&control), control.router());
        let console = console::Settings {
            public_url: plane.public_url,
            has_tls: port.url().starts_with("https") || shared.tls.mesh,
            flow,
        };
        let served = router.clone().merge(console::router(router.clone(), console));
        let background = tokio::spawn(async move { working.run().await });
        let exporters = shared.exporters()?;
        exporters.meter().inspect(|meter| control.measure(meter));
        let serving = port.serve(exporters, move |mut request, address| {
            request.extensions_mut().insert(api::Source(address));
            let response = served.clone().oneshot(request);
            async { response.await.unwrap_or_else(|never| match never {}) }
        });
        Ok(Self { control, background, router, serving })
    }

    /// A channel to this node that never leaves the process, and so needs no certificate.
    pub(super) fn channel(&self) -> Channel {
        let router = self.router.clone();
        Endpoint::from_static("http://control").connect_with_connector_lazy(tower::service_fn(move |_| {
            let (client, server) = tokio::io::duplex(1 << 20);
            tokio::spawn(
                http2::Builder::new(TokioExecutor::new())
                    .serve_connection(TokioIo::new(server), TowerToHyperService::new(router.clone())),
            );
            std::future::ready(std::io::Result::Ok(TokioIo::new(client)))
        }))
    }

    pub(super) async fn stop(self) {
        tokio::join!(self.serving.stop(GRACE), self.control.stop());
    }
}
