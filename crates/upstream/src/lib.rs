//! Calling out to what runs tools. An upstream gets the policy's credentials and a signed statement of who is
//! calling, and never the caller's own token.

pub mod converse;
mod credentials;
mod database;
mod http;
pub mod mcp;
pub mod model;
mod process;
mod request;
pub mod sandbox;
mod secrets;
mod sse;
mod webhook;

use std::sync::Arc;

use foldhash::HashMap;
use identity::Keyring;
use policy::{Endpoint, Policy};
pub use process::Launcher;
pub use secrets::Secrets;
pub use sse::{Event, Events};

pub use crate::http::{Body, Pieces, reach};
use tokio::sync::broadcast;

use crate::{
    credentials::Credentials,
    database::Database,
    http::Http,
    mcp::{News, Server},
    request::Api,
    webhook::Webhook,
};

/// What all upstreams of a node share, whatever the policy.
#[derive(Clone)]
pub struct Outbound {
    http: Http,
    secrets: Arc<Secrets>,
    /// Without it, no command is started.
    launcher: Option<Arc<Launcher>>,
    max_result_bytes: usize,
    pub extra_roots: Vec<u8>,
    /// The notifications that belong to no request.
    pub news: broadcast::Sender<News>,
}

impl Outbound {
    /// `extra_roots` are certificates in PEM, to trust besides the system's.
    pub fn new(
        secrets: Secrets,
        launcher: Option<Launcher>,
        max_result_bytes: usize,
        extra_roots: Vec<u8>,
    ) -> Result<Self, rustls::Error> {
        let (http, news) = (Http::new(max_result_bytes, &extra_roots)?, broadcast::Sender::new(1024));
        Ok(Self {
            http,
            secrets: Arc::new(secrets),
            launcher: launcher.map(Arc::new),
            max_result_bytes,
            extra_roots,
            news,
        })
    }
}

enum Service {
    Mcp(Server),
    Api(Box<Api>),
    Database(Arc<Database>),
}

/// The upstreams of one policy version.
#[derive(Default)]
pub struct Upstreams {
    services: HashMap<String, (Arc<Credentials>, Service)>,
    webhooks: Vec<Webhook>,
    secret_values: Vec<String>,
}

impl Upstreams {
    /// Fails if a secret is missing. An upstream that is the same as in `previous` keeps its sessions and connections.
    pub fn new(
        policy: &Policy,
        keys: &Arc<Keyring>,
        outbound: &Outbound,
        previous: Option<&Self>,
    ) -> Result<Self, String> {
        Self::of(policy.upstreams.iter(), &policy.approvals.notify, keys, outbound, previous)
    }

    /// The same for some of a policy's.
    pub fn of<'a>(
        chosen: impl Iterator<Item = &'a policy::Upstream>,
        webhooks: &[policy::Webhook],
        keys: &Arc<Keyring>,
        outbound: &Outbound,
        previous: Option<&Self>,
    ) -> Result<Self, String> {
        let mut upstreams = Self::default();
        for written in chosen {
            let address = check(written, &outbound.secrets, &mut upstreams.secret_values)?;
            let credentials =
                Arc::new(Credentials::new(written, address, Arc::clone(keys), Arc::clone(&outbound.secrets)));
            let earlier = previous.and_then(|previous| previous.services.get(&written.name));
            let earlier = earlier
                .filter(|(own, _)| own.written == *written && own.address == credentials.address)
                .map(|(_, service)| service);
            let service = match (&written.endpoint, earlier) {
                (_, Some(Service::Mcp(server))) => Ok(Service::Mcp(server.with(&credentials))),
                (_, Some(Service::Database(database))) => Ok(Service::Database(Arc::clone(database))),
                (Endpoint::Mcp(_) | Endpoint::Command(_), _) => Server::new(&credentials, outbound).map(Service::Mcp),
                (Endpoint::Http(_) | Endpoint::Model(..), _) => Ok(Service::Api(Api(outbound.http.clone()).into())),
                (Endpoint::Postgres(_), _) => {
                    Database::new(&credentials.address, outbound).map(|database| Service::Database(database.into()))
                }
            };
            upstreams.services.insert(
                written.name.clone(),
                (credentials, service.map_err(|error| format!("upstream `{}`: {error}", written.name))?),
            );
        }
        for written in webhooks {
            let endpoint = webhook::resolve(written, &outbound.secrets, &mut upstreams.secret_values)?;
            upstreams.webhooks.push(Webhook { endpoint, keys: Arc::clone(keys), http: outbound.http.clone() });
        }
        Ok(upstreams)
    }

    /// Sends `notice` to the webhooks that lack it, and adds those that take it to its `delivered`.
    pub async fn notify(&self, notice: &mut api::Notice) -> Result<(), String> {
        let lacking = self.webhooks.iter().filter(|webhook| !notice.delivered.contains(&webhook.endpoint.id));
        let sent = futures_util::future::join_all(lacking.map(|webhook| webhook.send(notice))).await;
        let failure = sent.iter().find_map(|sent| sent.clone().err());
        notice.delivered.extend(sent.into_iter().flatten());
        failure.map_or(Ok(()), Err)
    }

    /// `None` unless it speaks MCP.
    pub fn get(&self, name: &str) -> Option<&Server> {
        if let (_, Service::Mcp(server)) = self.services.get(name)? { Some(server) } else { None }
    }

    /// Ends the sessions and processes that have been idle for too long, or all of them.
    pub fn sweep(&self, all: bool) {
        self.services.keys().filter_map(|name| self.get(name)).for_each(|server| server.sweep(all));
    }

    /// The credentials of `upstream` that are `caller`'s own.
    pub fn own_secrets(&self, upstream: &str, caller: &identity::Caller) -> Vec<String> {
        self.services.get(upstream).map(|(credentials, _)| credentials.own_secrets(caller)).unwrap_or_default()
    }

    /// The credentials that are the same for all callers, to keep out of records.
    pub fn secret_values(&self) -> impl Iterator<Item = &str> {
        self.secret_values.iter().map(String::as_str)
    }
}

/// Checks that all secrets of `policy` which are the same for every caller can be found.
pub fn check_secrets(policy: &Policy, secrets: &Secrets) -> Result<(), String> {
    policy
        .approvals
        .notify
        .iter()
        .try_for_each(|written| webhook::resolve(written, secrets, &mut Vec::new()).map(drop))?;
    policy.upstreams.iter().try_for_each(|written| check(written, secrets, &mut Vec::new()).map(drop))
}

fn check(written: &policy::Upstream, secrets: &Secrets, values: &mut Vec<String>) -> Result<String, String> {
    credentials::check(written, secrets, values).map_err(|error| format!("upstream `{}`: {error}", written.name))
}
