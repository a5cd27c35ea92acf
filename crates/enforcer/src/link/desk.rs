//! Takes the engine's questions about approvals to the control node in use.

use std::time::Duration;

use api::{ConsultRequest, consult_request::Request};
use engine::{Approvals, Consulted, Declined};
use parking_lot::Mutex;
use tokio::time::timeout;
use tonic::{Code, Status, transport::Channel};

use super::credential::Credential;
use crate::Config;

const PATIENCE: Duration = Duration::from_secs(4);

pub(crate) struct Desk {
    pub(super) credential: Credential,
    /// `None` while there is no link.
    pub(super) channel: Mutex<Option<Channel>>,
}

impl Desk {
    pub(crate) fn new(config: &Config) -> Self {
        Self { credential: Credential::new(&config.data, config.join_token.clone()), channel: Mutex::default() }
    }
}

impl Approvals for Desk {
    fn consult(&self, request: Request) -> Consulted<'_> {
        Box::pin(async move {
            let channel = self.channel.lock().clone().ok_or(Declined::Unavailable)?;
            let asked = async {
                let mut client = super::client(&channel, &self.credential.get(&channel).await?)?;
                Ok::<_, Status>(client.consult(ConsultRequest { request: Some(request) }).await?.into_inner().filing)
            };
            timeout(PATIENCE, asked).await.map_err(|_| Declined::Unavailable)?.map_err(|status| match status.code() {
                Code::Aborted | Code::NotFound => Declined::Gone,
                Code::ResourceExhausted => Declined::TooMany,
                _ => Declined::Unavailable,
            })
        })
    }
}
