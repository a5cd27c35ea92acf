//! The commands that talk to a control plane.

pub(crate) mod access;
pub(crate) mod approvals;
pub(crate) mod audit;
pub(crate) mod breakers;
pub(crate) mod budgets;
pub(crate) mod cluster;
pub(crate) mod console;
mod diff;
pub(crate) mod halts;
pub(crate) mod nodes;
pub(crate) mod policy;
mod reach;
mod rollout;
pub(crate) mod token;

use std::{path::PathBuf, time::Duration};

use anyhow::{Result, anyhow};
use api::{Bearer, WhoAmIRequest, admin_service_client::AdminServiceClient};
use futures_util::{StreamExt, stream::FuturesUnordered};
use tonic::{service::interceptor::InterceptedService, transport::Channel};

use crate::{data, tls::Roots};

/// Of several control nodes, how long to look for one with a quorum before another will do.
const LOOK_FOR_QUORUM: Duration = Duration::from_millis(300);

pub(crate) type Client = AdminServiceClient<InterceptedService<Channel, Bearer>>;

#[derive(Clone, clap::Args)]
pub(crate) struct Connection {
    /// The control plane; of several nodes, one that answers and has a quorum
    #[arg(long, global = true, value_name = "URL", value_delimiter = ',', help_heading = "Control plane")]
    control: Vec<String>,
    /// For --control; `pawlgate control admin-token` makes the first
    #[arg(long, global = true, value_name = "TOKEN", help_heading = "Control plane")]
    admin_token: Option<String>,
    /// The data folder of a `pawlgate run`, in place of those two [default: .pawlgate]
    #[arg(long, global = true, value_name = "DIR", help_heading = "Control plane")]
    data: Option<PathBuf>,
    /// Also trust these authorities, in PEM
    #[arg(long, global = true, value_name = "FILE", help_heading = "Control plane")]
    pub(crate) tls_ca: Option<PathBuf>,
}

impl Connection {
    pub(crate) async fn open(self) -> Result<Client> {
        Ok(self.locate().await?.0)
    }

    /// Also gives the URL of the node that it has chosen.
    async fn locate(self) -> Result<(Client, String)> {
        let (urls, token, tls_ca) = match (self.control.is_empty(), self.admin_token, self.data) {
            (false, Some(token), _) => (self.control, token, self.tls_ca),
            (false, None, None) => {
                return Err(anyhow!("--control needs --admin-token, or PAWLGATE_ADMIN_TOKEN"));
            }
            (is_local, token, folder) => {
                let saved = data::read_admin(&folder.unwrap_or(data::DEFAULT.into()))?;
                (
                    if is_local { vec![saved.control] } else { self.control },
                    token.unwrap_or(saved.token),
                    self.tls_ca.or(saved.tls_ca),
                )
            }
        };
        connect(&urls, &token, &Roots::read(tls_ca.as_deref())?).await
    }
}

pub(crate) async fn connect(urls: &[String], token: &str, roots: &Roots) -> Result<(Client, String)> {
    let bearer = Bearer::new(token).map_err(|_| anyhow!("the admin token holds characters that no token has"))?;
    let open = async |url: &String| {
        let unreachable =
            |error| anyhow!("cannot reach the control plane at {url}: {}", anyhow::Error::new(error).root_cause());
        let channel = roots.endpoint(url)?.connect().await.map_err(unreachable)?;
        let mut client = AdminServiceClient::with_interceptor(channel, bearer.clone())
            .max_decoding_message_size(api::MAX_CONTROL_MESSAGE);
        let will_do = urls.len() == 1 || client.who_am_i(WhoAmIRequest {}).await?.into_inner().has_quorum;
        anyhow::Ok(((client, url.clone()), will_do))
    };
    // All at once: in an emergency, a frozen node must cost no time.
    let (mut attempts, mut best) =
        (urls.iter().map(open).collect::<FuturesUnordered<_>>(), Err(anyhow!("no control plane was given")));
    loop {
        let patience = if best.is_ok() { LOOK_FOR_QUORUM } else { Duration::MAX };
        match tokio::time::timeout(patience, attempts.next()).await {
            Ok(Some(Ok((client, true)))) => return Ok(client),
            Ok(Some(Ok((client, false)))) => best = best.or(Ok(client)),
            // What a node said tells more than that another was silent.
            Ok(Some(Err(error))) => {
                best = best.map_err(|earlier| if earlier.is::<tonic::Status>() { earlier } else { error })
            }
            Ok(None) | Err(_) => return best,
        }
    }
}
