//! What a node enforces now. Calls read it without a lock; a change builds a whole new [`Live`] and
//! swaps it in, so no call sees half of one.

use std::sync::Arc;

use arc_swap::ArcSwapOption;
use content::Masker;
use engine::Revision;
use identity::{Keyring, Verifier};
use parking_lot::Mutex;
use policy::{Catalog, Listing, Policy};
use tokio::sync::watch;
use upstream::{Outbound, Upstreams};

use crate::discovery::Discovery;

pub struct Live {
    pub revision: Revision,
    pub upstreams: Arc<Upstreams>,
}

/// A part that is absent stays as it is.
#[derive(Default)]
pub struct Update {
    pub policy: Option<(u64, Arc<Policy>)>,
    pub keys: Option<Arc<Keyring>>,
    pub pins: Catalog,
}

pub struct Active {
    live: ArcSwapOption<Live>,
    outbound: Outbound,
    /// Held while a new `Live` is built.
    held: Mutex<Held>,
    /// What this node's upstreams listed last. Until one is pinned, its listing stands in.
    listings: watch::Sender<Catalog>,
    pub(crate) discovery: Discovery,
}

#[derive(Default)]
struct Held {
    keys: Option<Arc<Keyring>>,
    pins: Catalog,
    /// What was last logged of tools that cannot be served as the policy or the upstream has them.
    notices: Vec<String>,
}

impl Active {
    pub fn new(outbound: Outbound) -> Self {
        Self {
            live: ArcSwapOption::empty(),
            outbound,
            held: Mutex::default(),
            listings: watch::Sender::default(),
            discovery: Discovery::default(),
        }
    }

    /// `None` until the first policy is in force.
    pub fn live(&self) -> Option<Arc<Live>> {
        self.live.load_full()
    }

    /// Enforces nothing from now on: every request is turned away.
    pub fn withdraw(&self) {
        self.held.lock().keys = None;
        self.live.store(None);
    }

    pub fn listings(&self) -> watch::Receiver<Catalog> {
        self.listings.subscribe()
    }

    /// Keys and pins always take effect. If the policy cannot, the one in force stays, and the error says why.
    pub fn update(&self, update: Update) -> Result<(), String> {
        let mut held = self.held.lock();
        held.pins.extend(update.pins);
        held.keys = update.keys.or(held.keys.take());
        let Some(keys) = &held.keys else { return Err("the control plane sent no keys".into()) };
        let mut catalog = self.listings.borrow().clone();
        catalog.extend(held.pins.clone());

        let current = self.live();
        let install = |version, policy| self.install(version, policy, keys, &catalog, current.as_deref());
        let installed = update.policy.map(|(version, policy)| install(version, policy));
        if let (None | Some(Err(_)), Some(current)) = (&installed, &current) {
            if current.revision.keys == *keys {
                let revision = Revision { catalog: catalog.clone(), ..current.revision.clone() };
                self.live.store(Some(Arc::new(Live { revision, upstreams: Arc::clone(&current.upstreams) })));
            } else {
                install(current.revision.version, Arc::clone(&current.revision.policy))?;
            }
        }
        let notices = self.live().map(|live| self.notices(&live.revision)).unwrap_or_default();
        notices.iter().filter(|notice| !held.notices.contains(notice)).for_each(|notice| tracing::warn!("{notice}"));
        held.notices = notices;
        installed.unwrap_or(Ok(()))
    }

    fn notices(&self, revision: &Revision) -> Vec<String> {
        let listings = self.listings.borrow();
        let changed = revision
            .catalog
            .iter()
            .filter(|(name, pin)| listings.get(*name).is_some_and(|listed| listed.json != pin.json));
        let changed = changed.map(|(name, _)| {
            format!(
                "the tools of `{name}` differ from its pin, which stays in force; `pawlgate policy accept` takes them"
            )
        });
        changed.chain(revision.policy.unoffered(&revision.catalog).take(20)).collect()
    }

    pub(crate) fn set_listing(&self, upstream: &str, listing: Listing) {
        let changed = self.listings.send_if_modified(|listings| {
            let changed = listings.get(upstream).is_none_or(|held| held.json != listing.json);
            if changed {
                listings.insert(upstream.into(), Arc::new(listing));
            }
            changed
        });
        if changed {
            self.update(Update::default()).ok();
        }
    }

    fn install(
        &self,
        version: u64,
        policy: Arc<Policy>,
        keys: &Arc<Keyring>,
        catalog: &Catalog,
        current: Option<&Live>,
    ) -> Result<(), String> {
        let upstreams = Upstreams::new(&policy, keys, &self.outbound, current.map(|live| &*live.upstreams))?;
        let masker = Masker::new(upstreams.secret_values()).map_err(|error| error.to_string())?;
        let verifier = Verifier::new(
            &policy.identity.trust,
            Some(keys),
            &self.outbound.extra_roots,
            current.map(|live| &live.revision.verifier),
        );
        let revision = Revision {
            version,
            policy,
            catalog: catalog.clone(),
            keys: Arc::clone(keys),
            verifier,
            masker: Arc::new(masker),
        };
        self.live.store(Some(Arc::new(Live { revision, upstreams: Arc::new(upstreams) })));
        self.discovery.wake();
        Ok(())
    }
}
