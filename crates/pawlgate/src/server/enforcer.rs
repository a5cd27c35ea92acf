use std::{net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use anyhow::Result;
use enforcer::Enforcer;
use serde_json::json;
use tokio::task::JoinHandle;
use tonic::transport::Channel;

use super::{
    Exporters, Shared,
    port::{Port, Serving},
};
use crate::{cli, data, output::Output};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The control nodes
    #[arg(long, value_name = "URL", required = true, value_delimiter = ',')]
    control: Vec<String>,
    /// From `pawlgate nodes token`; it says which policy to follow
    #[arg(long, value_name = "TOKEN")]
    join_token: String,
    /// For the node's credential and the records that wait to be sent [default: .pawlgate/enforcer-PORT]
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
    /// What `nodes list` calls this node [default: HOST:PORT]
    #[arg(long)]
    name: Option<String>,
    /// Start the `command` of an upstream. Whoever can publish the policy can then run programs here
    #[arg(long)]
    allow_commands: bool,
    #[command(flatten)]
    doors: Doors,
    #[command(flatten)]
    shared: Shared,
}

/// What `enforcer` and `run` have in common.
#[derive(clap::Args)]
pub(crate) struct Doors {
    /// Where agents reach MCP, gRPC and models, and users reach agents
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7400")]
    pub(super) listen: SocketAddr,
    /// The Redis in which enforcers count together: one server, a node of a cluster, or redis+sentinel://HOST:PORT,HOST:PORT/NAME [default: count in this process]
    #[arg(long, value_name = "URL")]
    redis: Option<String>,
    /// A folder with a file for each `${secret:name}` that is not in the environment [default for `run`: secrets/ in its data folder]
    #[arg(long, value_name = "DIR")]
    pub(super) secrets: Option<PathBuf>,
    /// The URL at which clients reach `/mcp`, for OAuth metadata [default: from each request's `Host`]
    #[arg(long, value_name = "URL")]
    mcp_url: Option<url::Url>,
    /// A name under which `/mcp` is served, besides loopback and that of --mcp-url [default: none on loopback, otherwise any]
    #[arg(long, value_name = "HOST", value_delimiter = ',')]
    allowed_host: Vec<String>,
    /// The origin of a web page that may call `/mcp`, such as https://app.example.com
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',')]
    allowed_origin: Vec<String>,
    /// How long calls in progress may take to end when the node is stopped
    #[arg(long, default_value = "15s", value_name = "DURATION", value_parser = cli::duration)]
    grace: Duration,
    /// The largest request
    #[arg(long, default_value = "4MiB", value_name = "SIZE", value_parser = cli::size, help_heading = "Limits")]
    max_request_size: usize,
    /// The largest request to a model
    #[arg(long, default_value = "32MiB", value_name = "SIZE", value_parser = cli::size, help_heading = "Limits")]
    max_model_request_size: usize,
    /// The largest answer of an upstream
    #[arg(long, default_value = "64MiB", value_name = "SIZE", value_parser = cli::size, help_heading = "Limits")]
    max_result_size: usize,
    /// The most calls in progress, waiting ones too; one user gets half at most
    #[arg(long, default_value_t = 10_000, value_name = "N", value_parser = clap::value_parser!(u32).range(1..), help_heading = "Limits")]
    max_calls: u32,
    /// The deepest nesting of JSON
    #[arg(long, default_value_t = 64, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=120), help_heading = "Limits")]
    max_json_depth: u8,
}

/// Where a node belongs.
pub(super) struct Membership {
    pub(super) name: String,
    pub(super) control: Vec<Channel>,
    pub(super) join_token: String,
    pub(super) allows_commands: bool,
    pub(super) policy_file: Option<PathBuf>,
}

pub(crate) async fn execute(args: Args, output: Output) -> Result<()> {
    let stop = super::stop_signal()?;
    let port = Port::bind(args.doors.listen, &args.shared.tls)?;
    let roots = args.shared.roots()?;
    let (number, url) = (port.address.port(), port.url());
    let folder =
        data::Folder::open(&args.data.unwrap_or_else(|| format!("{}/enforcer-{number}", data::DEFAULT).into()))?;
    let host = nix::unistd::gethostname().unwrap_or_default();
    let membership = Membership {
        name: args.name.unwrap_or_else(|| format!("{}:{number}", host.display())),
        control: args.control.iter().map(|url| Ok(roots.endpoint(url)?.connect_lazy())).collect::<Result<_>>()?,
        join_token: args.join_token,
        allows_commands: args.allow_commands,
        policy_file: None,
    };
    let mut node = Node::start(membership, args.doors, &args.shared, &folder, port).await?;
    output.print(&json!({"enforcer": url}), format!("enforcer: {url}"))?;
    tokio::select! {
        () = stop => node.stop().await,
        error = &mut node.link => return Err(error?),
    }
    Ok(())
}

pub(super) struct Node {
    pub(super) enforcer: Arc<Enforcer>,
    /// Ends if the control plane turns the node away.
    pub(super) link: JoinHandle<anyhow::Error>,
    serving: Serving,
    exporters: Exporters,
    grace: Duration,
}

impl Node {
    pub(super) async fn start(
        membership: Membership,
        doors: Doors,
        shared: &Shared,
        folder: &data::Folder,
        port: Port,
    ) -> Result<Self> {
        let Membership { name, control, join_token, allows_commands, policy_file } = membership;
        let private = [Some(folder.path.clone()), doors.secrets.clone(), shared.tls.tls_key.clone(), policy_file];
        if let Some(secrets) = &doors.secrets {
            anyhow::ensure!(secrets.is_dir(), "--secrets: {} is not a folder", secrets.display());
        }
        let exporters = shared.exporters()?;
        let enforcer = Enforcer::open(enforcer::Config {
            name,
            control,
            join_token,
            data: folder.part("enforcer")?,
            launcher: allows_commands.then(|| launcher(private.into_iter().flatten())).transpose()?,
            exposure: enforcer::Exposure {
                url: doors.mcp_url,
                hosts: (!doors.allowed_host.is_empty() || doors.listen.ip().is_loopback() && !shared.tls.mesh)
                    .then_some(doors.allowed_host),
                origins: doors.allowed_origin,
                has_tls: port.url().starts_with("https"),
            },
            redis: doors.redis,
            secrets: doors.secrets,
            extra_roots: shared.roots()?.0,
            max_request_bytes: doors.max_request_size,
            max_model_request_bytes: doors.max_model_request_size,
            max_result_bytes: doors.max_result_size,
            max_json_depth: doors.max_json_depth.into(),
            max_calls: doors.max_calls as usize,
            spool_bytes: shared.max_spool_size as u64,
            telemetry: exporters.for_engine(),
        })
        .await?;
        let (following, served) = (Arc::clone(&enforcer), Arc::clone(&enforcer));
        let link = tokio::spawn(async move { following.run().await });
        exporters.meter().inspect(|meter| enforcer.measure(meter));
        let serving =
            port.serve(exporters.clone(), move |request, address| Arc::clone(&served).serve(request, address));
        Ok(Self { enforcer, link, serving, exporters, grace: doors.grace })
    }

    /// Calls first, so that their outcomes are among the records that are handed over.
    pub(super) async fn stop(self) {
        let deadline = tokio::time::Instant::now() + self.grace;
        self.enforcer.close_streams();
        self.serving.stop(self.grace).await;
        tokio::time::timeout_at(deadline, self.enforcer.idle()).await.ok();
        tokio::join!(self.enforcer.drain(), self.exporters.flush());
        self.link.abort();
    }
}

pub(crate) fn launcher(private: impl IntoIterator<Item = PathBuf>) -> Result<upstream::Launcher> {
    // It holds even when an upgrade has replaced the file.
    let binary = if cfg!(target_os = "linux") { "/proc/self/exe".into() } else { std::env::current_exe()? };
    Ok(upstream::Launcher {
        binary,
        private: private.into_iter().chain(Some(PathBuf::from(data::DEFAULT)).filter(|usual| usual.exists())).collect(),
    })
}
