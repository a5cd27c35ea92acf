//! `run`: the same control plane and enforcer as in a cluster, in one process.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use anyhow::Result;
use control::store::Store;
use serde_json::json;

use super::{
    Shared, control as control_node,
    enforcer::{self, Doors, Membership},
    port::Port,
    watch::Watcher,
};
use crate::{data, output::Output};

/// After this it serves anyway, and `/readyz` says what is missing.
const READY_PATIENCE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The policy file. Each change to it is published
    #[arg(value_name = "POLICY")]
    file: PathBuf,
    /// Where all is kept, and where operator commands find this process
    #[arg(long, value_name = "DIR", default_value = data::DEFAULT)]
    data: PathBuf,
    /// Where operators reach the control plane
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7401")]
    admin_listen: SocketAddr,
    /// Keep policies and records in Postgres [default: SQLite in the data folder]
    #[arg(long, value_name = "URL")]
    postgres: Option<String>,
    #[command(flatten)]
    doors: Doors,
    #[command(flatten)]
    shared: Shared,
    #[command(flatten)]
    plane: control_node::Plane,
}

pub(crate) async fn execute(args: Args, output: Output) -> Result<()> {
    let stop = super::stop_signal()?;
    let stack = Stack::start(args).await?;
    let (agents, operators) = (&stack.url, &stack.admin.control);
    output.print(
        &json!({"enforcer": agents, "control": operators}),
        format!("MCP: {agents}/mcp\ngRPC: {agents}\nmodels: {agents}/v1\ncontrol plane: {operators}"),
    )?;
    stack.serve_until(stop).await
}

pub(crate) struct Stack {
    pub(crate) url: String,
    pub(crate) admin: data::Admin,
    control: control_node::Node,
    enforcer: enforcer::Node,
    watcher: Watcher,
    _folder: data::Folder,
}

impl Stack {
    pub(crate) async fn start(mut args: Args) -> Result<Self> {
        let (agents, operators) =
            (Port::bind(args.doors.listen, &args.shared.tls)?, Port::bind(args.admin_listen, &args.shared.tls)?);
        let folder = data::Folder::open(&args.data)?;
        args.doors.secrets = Some(args.doors.secrets.map_or_else(|| folder.part(data::SECRETS), Ok)?);
        let (root, control_data) = (folder.root()?, folder.part("control")?);
        let store = match &args.postgres {
            Some(url) => Store::postgres(url, &args.shared.roots()?.0)?,
            None => Store::sqlite(&control_data.join("store.sqlite")).await?,
        };
        store.migrate().await??;
        let tls_ca = args.shared.tls.tls_ca.as_ref().map(std::path::absolute).transpose()?;
        let admin = data::Admin { control: operators.url(), token: control::admin_token(&root, "admin"), tls_ca };
        let (url, limit) = (agents.url(), args.plane.limit);
        let parts = control_node::Parts { store, root, data: control_data, url: operators.url(), peers: Vec::new() };
        let control = control_node::Node::start(parts, args.plane, &args.shared, operators).await?;
        folder.save_admin(&admin)?;

        let watcher =
            Watcher::start(control.control.clone(), args.file.clone(), limit, args.doors.secrets.clone()).await?;
        let membership = Membership {
            name: "run".into(),
            allows_commands: true,
            policy_file: Some(args.file),
            control: vec![control.channel()],
            // It never leaves this process. Being the same at every start, it keeps the node its id.
            join_token: control::join_token(&folder.root()?, control::OWN_JOIN_TOKEN, &watcher.policy, u64::MAX),
        };
        let enforcer = enforcer::Node::start(membership, args.doors, &args.shared, &folder, agents).await?;
        let began = tokio::time::Instant::now();
        while enforcer.enforcer.unready().is_some() && began.elapsed() < READY_PATIENCE {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        // Only now can the names of a first version's arguments be checked, and there is no good one to keep.
        let store = control.control.store();
        if store.latest_after(&watcher.policy, 1).await?.is_none() {
            while store.pin_revisions(&watcher.policy).await?.len() < enforcer.enforcer.upstreams_listed()
                && began.elapsed() < READY_PATIENCE
            {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
            control.control.recheck(&watcher.policy).await?;
        }
        Ok(Self { url, admin, control, enforcer, watcher, _folder: folder })
    }

    pub(crate) async fn serve_until(mut self, stop: impl Future<Output = ()>) -> Result<()> {
        tokio::select! {
            () = stop => {}
            () = self.watcher.follow() => {}
            error = &mut self.enforcer.link => return Err(error?),
            error = &mut self.control.background => return Err(error?),
        }
        self.enforcer.stop().await;
        self.control.stop().await;
        Ok(())
    }
}
