//! An issuer's public keys. A failed fetch never takes away the keys that worked.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use arc_swap::ArcSwapOption;
use jsonwebtoken::{
    DecodingKey, Header,
    jwk::{Jwk, PublicKeyUse},
};
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::Mutex;
use url::{Host, Url};

use crate::{
    Issuer,
    oidc::{Failure, fetch_json},
};

/// Anyone can send a token with a new key id, so those cause a fetch at most this often.
const REFETCH_PAUSE: Duration = Duration::from_secs(10);
/// The pause while there are no keys at all.
const FIRST_FETCH_PAUSE: Duration = Duration::from_secs(1);
/// Older keys are fetched again in the background, so that a withdrawn key stops working.
pub(crate) const MAX_AGE: Duration = Duration::from_secs(300);

/// Whether keys from `url` are safe from the network: it is HTTPS, or on this machine.
pub fn is_trustworthy_url(url: &Url) -> bool {
    url.scheme() == "https" || url.scheme() == "http" && is_loopback(url)
}

pub fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(name)) => name == "localhost",
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    }
}

pub(crate) struct KeySet {
    keys: Vec<(Option<String>, DecodingKey)>,
    made: Instant,
}

impl KeySet {
    pub(crate) fn new(keys: impl IntoIterator<Item = Jwk>) -> Self {
        let for_signing = keys.into_iter().filter(|key| key.common.public_key_use != Some(PublicKeyUse::Encryption));
        let keys = for_signing.filter_map(|key| Some((key.common.key_id.clone(), DecodingKey::from_jwk(&key).ok()?)));
        Self { keys: keys.collect(), made: Instant::now() }
    }

    /// The keys that may have signed a token with this header.
    pub(crate) fn candidates(&self, header: &Header) -> impl Iterator<Item = &DecodingKey> {
        let named = self.keys.iter().filter(|(id, _)| header.kid.is_none() || id.is_none() || *id == header.kid);
        named.map(|(_, key)| key).filter(|key| key.family().algorithms().contains(&header.alg))
    }
}

pub(crate) struct RemoteKeys {
    pub(crate) issuer: Issuer,
    extra_roots: Vec<u8>,
    keys: ArcSwapOption<KeySet>,
    /// No fetch before this time. Held during one, so that the others wait for its result.
    next_fetch: Mutex<Instant>,
}

impl RemoteKeys {
    pub(crate) fn new(issuer: Issuer, extra_roots: &[u8]) -> Arc<Self> {
        Arc::new(Self {
            issuer,
            extra_roots: extra_roots.into(),
            keys: ArcSwapOption::empty(),
            next_fetch: Mutex::new(Instant::now()),
        })
    }

    /// The keys, fetched first if none fits `header`. `None` if the issuer has never been reached.
    pub(crate) async fn get(self: &Arc<Self>, header: &Header) -> Option<Arc<KeySet>> {
        let held = self.keys.load_full();
        let fits = held.as_ref().is_some_and(|keys| keys.candidates(header).next().is_some());
        if !fits || held.as_ref().is_some_and(|keys| keys.made.elapsed() > MAX_AGE) {
            // A task of its own, so that a caller who hangs up does not waste the fetch.
            let refresh = tokio::spawn(Arc::clone(self).refresh(held));
            if !fits {
                refresh.await.ok();
            }
        }
        self.keys.load_full()
    }

    async fn refresh(self: Arc<Self>, seen: Option<Arc<KeySet>>) {
        let mut next_fetch = self.next_fetch.lock().await;
        let is_new = self.keys.load().as_ref().map(Arc::as_ptr) != seen.as_ref().map(Arc::as_ptr);
        if is_new || Instant::now() < *next_fetch {
            return;
        }
        let fetched = self.fetch().await;
        *next_fetch = Instant::now()
            + match (&seen, &fetched) {
                (Some(_), _) => REFETCH_PAUSE,
                (None, Err(_)) => FIRST_FETCH_PAUSE,
                (None, Ok(_)) => Duration::ZERO,
            };
        match fetched {
            Ok(keys) => self.keys.store(Some(Arc::new(keys))),
            Err(error) => {
                tracing::warn!(issuer = self.issuer.url, "cannot fetch the issuer's keys: {error}")
            }
        }
    }

    async fn fetch(&self) -> Result<KeySet, Failure> {
        #[derive(Deserialize)]
        struct Keys {
            keys: Vec<Value>,
        }
        let url = match &self.issuer.jwks_url {
            Some(url) => url.clone(),
            None => self.issuer.discover(&self.extra_roots).await?.jwks_uri,
        };
        // One key of an unknown kind must not spoil the set.
        let keys = fetch_json::<Keys>(&url, &self.extra_roots, |client, url| client.get(url))
            .await?
            .keys
            .into_iter()
            .filter_map(|key| serde_json::from_value(key).ok());
        Some(KeySet::new(keys))
            .filter(|set| !set.keys.is_empty())
            .ok_or_else(|| format!("{url} holds no usable key").into())
    }
}
