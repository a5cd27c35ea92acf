//! The commands that talk to a control plane.

pub(crate) mod audit;
mod diff;
pub(crate) mod nodes;
pub(crate) mod policy;
pub(crate) mod resume;
pub(crate) mod token;

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use api::{Bearer, admin_service_client::AdminServiceClient};
use tonic::{
    service::interceptor::InterceptedService,
    transport::{Channel, ClientTlsConfig, Endpoint},
};

use crate::data;

pub(crate) type Client = AdminServiceClient<InterceptedService<Channel, Bearer>>;

#[derive(clap::Args)]
pub(crate) struct Connection {
    /// The control plane; of several, the first that answers
    #[arg(long, global = true, value_name = "URL", value_delimiter = ',', help_heading = "Control plane")]
    control: Vec<String>,
    /// For --control; `pawlgate control admin-token` makes the first
    #[arg(long, global = true, value_name = "TOKEN", help_heading = "Control plane")]
    admin_token: Option<String>,
    /// The data folder of a `pawlgate run`, in place of those two [default: .pawlgate]
    #[arg(long, global = true, value_name = "DIR", help_heading = "Control plane")]
    data: Option<PathBuf>,
}

impl Connection {
    pub(crate) async fn open(self) -> Result<Client> {
        let (urls, token) = match (self.control.is_empty(), self.admin_token, self.data) {
            (false, Some(token), _) => (self.control, token),
            (false, None, None) => {
                return Err(anyhow!("--control needs --admin-token, or PAWLGATE_ADMIN_TOKEN"));
            }
            (is_local, token, folder) => {
                let saved = data::read_admin(&folder.unwrap_or(data::DEFAULT.into()))?;
                (if is_local { vec![saved.control] } else { self.control }, token.unwrap_or(saved.token))
            }
        };
        connect(&urls, &token).await
    }
}

pub(crate) async fn connect(urls: &[String], token: &str) -> Result<Client> {
    let bearer = Bearer::new(token).map_err(|_| anyhow!("the admin token holds characters that no token has"))?;
    let mut failure = anyhow!("no control plane was given");
    for url in urls {
        match endpoint(url)?.connect().await {
            Ok(channel) => {
                return Ok(AdminServiceClient::with_interceptor(channel, bearer)
                    .max_decoding_message_size(api::MAX_CONTROL_MESSAGE));
            }
            Err(error) => {
                failure = anyhow!("cannot reach the control plane at {url}: {}", anyhow::Error::new(error).root_cause())
            }
        }
    }
    Err(failure)
}

/// A control node, with pings that notice a dead one within seconds.
pub(crate) fn endpoint(url: &str) -> Result<Endpoint> {
    ensure!(
        url.starts_with("http://") || url.starts_with("https://"),
        "`{url}` is not a URL; write one such as `http://127.0.0.1:7401`"
    );
    let endpoint = Endpoint::from_shared(url.to_owned()).with_context(|| format!("`{url}` is not a URL"))?;
    let endpoint = if url.starts_with("https") {
        endpoint.tls_config(ClientTlsConfig::new().with_native_roots())?
    } else {
        endpoint
    };
    Ok(endpoint
        .connect_timeout(Duration::from_secs(2))
        .http2_keep_alive_interval(Duration::from_secs(2))
        .keep_alive_timeout(Duration::from_secs(5)))
}
