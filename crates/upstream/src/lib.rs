//! Calling out to the servers that run tools. An upstream gets the policy's credentials and a signed
//! statement of who is calling, and never the caller's own token.

mod credentials;
mod http;
pub mod mcp;
mod secrets;
mod sse;
mod webhook;

use std::sync::Arc;

use foldhash::HashMap;
use identity::Keyring;
use policy::Policy;
pub use secrets::Secrets;

use crate::{credentials::Credentials, http::Http, mcp::Server, webhook::Webhook};

/// What all upstreams of a node share, whatever the policy.
#[derive(Clone)]
pub struct Outbound {
    http: Http,
    secrets: Arc<Secrets>,
    pub extra_roots: Vec<u8>,
}

impl Outbound {
    /// `extra_roots` are certificates in PEM, to trust besides the system's.
    pub fn new(secrets: Secrets, max_result_bytes: usize, extra_roots: Vec<u8>) -> Result<Self, rustls::Error> {
        Ok(Self { http: Http::new(max_result_bytes, &extra_roots)?, secrets: Arc::new(secrets), extra_roots })
    }
}

/// The upstreams of one policy version.
#[derive(Default)]
pub struct Upstreams {
    servers: HashMap<String, Server>,
    webhooks: Vec<Webhook>,
    secret_values: Vec<String>,
}

impl Upstreams {
    /// Fails if a secret is missing. An upstream that is the same as in `previous` keeps its sessions.
    pub fn new(
        policy: &Policy,
        keys: &Arc<Keyring>,
        outbound: &Outbound,
        previous: Option<&Self>,
    ) -> Result<Self, String> {
        let mut upstreams = Self::default();
        for written in &policy.upstreams {
            let credentials = Credentials::new(written, Arc::clone(keys), Arc::clone(&outbound.secrets));
            let url = check(written, &outbound.secrets, &mut upstreams.secret_values)?;
            let earlier = previous.and_then(|previous| previous.get(&written.name));
            upstreams
                .servers
                .insert(written.name.clone(), Server::new(url, credentials, outbound.http.clone(), earlier));
        }
        for written in &policy.approvals.notify {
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

    pub fn get(&self, name: &str) -> Option<&Server> {
        self.servers.get(name)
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

fn check(written: &policy::Upstream, secrets: &Secrets, values: &mut Vec<String>) -> Result<::http::Uri, String> {
    credentials::check(written, secrets, values).map_err(|error| format!("upstream `{}`: {error}", written.name))
}
