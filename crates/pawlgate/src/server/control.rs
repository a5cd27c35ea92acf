use std::{net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use control::{Control, store::Store};
use serde_json::json;
use tower::ServiceExt;

use super::{
    Shared,
    port::{Port, Serving},
};
use crate::{data, output::Output, policy_file};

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
    /// Where records wait for Postgres [default: .pawlgate/control-PORT]
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
    /// Where operators and enforcers reach this node
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7401")]
    listen: SocketAddr,
    #[command(flatten)]
    shared: Shared,
    #[command(flatten)]
    limit: policy_file::Limit,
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
    let (root, port) = (data::read_root(&secret_file)?, Port::bind(args.listen, args.shared.mesh)?);
    let folder = data::Folder::open(
        &args.data.unwrap_or_else(|| format!("{}/control-{}", data::DEFAULT, port.address.port()).into()),
    )?;
    let (store, url) = (Store::postgres(&postgres).await?, port.url());
    let config = control::Config {
        store,
        root,
        data: folder.part("control")?,
        max_policy_bytes: args.limit.max_policy_size,
        spool_bytes: args.shared.max_spool_size as u64,
    };
    let node = Node::start(config, port)?;
    output.print(&json!({"control": url}), format!("control plane: {url}"))?;
    stop.await;
    node.stop().await;
    Ok(())
}

pub(super) struct Node {
    pub(super) control: Arc<Control>,
    serving: Serving,
}

impl Node {
    pub(super) fn start(config: control::Config, port: Port) -> Result<Self> {
        let control = Control::open(config)?;
        let (background, router) = (Arc::clone(&control), control.router());
        tokio::spawn(async move { background.run().await });
        let serving = port.serve(move |request, _| {
            let response = router.clone().oneshot(request);
            async { response.await.unwrap_or_else(|never| match never {}) }
        });
        Ok(Self { control, serving })
    }

    pub(super) async fn stop(self) {
        tokio::join!(self.serving.stop(GRACE), self.control.stop());
    }
}
