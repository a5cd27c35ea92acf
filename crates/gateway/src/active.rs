//! What a node enforces now. Calls read it without a lock; a change builds a whole new [`Live`] and
//! swaps it in, so no call sees half of one.

use std::sync::Arc;

use arc_swap::ArcSwapOption;
use content::Masker;
use engine::{Call, Revision};
use identity::{Keyring, Verifier};
use parking_lot::Mutex;
use policy::{Catalog, Listing, Policy};
use tokio::sync::watch;
use upstream::{Outbound, Upstreams};

use crate::discovery::Discovery;

#[derive(Clone)]
pub struct Live {
    pub revision: Revision,
    pub upstreams: Arc<Upstreams>,
    /// The version that a share of conversations is under.
    canary: Option<Arc<Live>>,
    pub published: Published,
}

/// What the latest version of a policy asks of a node.
#[derive(Clone)]
pub struct Published {
    /// It may be a candidate.
    pub latest: u64,
    pub live: (u64, Arc<Policy>),
    /// The latest, and its percentage, if it is on canary.
    pub canary: Option<(Arc<Policy>, u32)>,
}

impl Live {
    /// The version that decides the calls of `call`'s conversation.
    pub fn of(self: &Arc<Self>, call: &Call) -> &Arc<Self> {
        match (&self.canary, &self.published.canary) {
            (Some(canary), Some((policy, percent))) if call.is_within(&policy.name, *percent) => canary,
            _ => self,
        }
    }

    /// The canary if that has `version`, or else this.
    pub fn at(&self, version: u64) -> &Self {
        self.versions().find(|live| live.revision.version == version).unwrap_or(self)
    }

    /// This, and any canary.
    pub(crate) fn versions(&self) -> impl Iterator<Item = &Self> {
        std::iter::once(self).chain(self.canary.as_deref())
    }

    fn with_catalog(&self, catalog: &dyn Fn(&Policy) -> Catalog) -> Arc<Self> {
        let canary = self.canary.as_ref().map(|canary| canary.with_catalog(catalog));
        Arc::new(Self {
            revision: Revision { catalog: catalog(&self.revision.policy), ..self.revision.clone() },
            canary,
            ..self.clone()
        })
    }
}

/// A part that is absent stays as it is.
#[derive(Default)]
pub struct Update {
    pub policy: Option<Published>,
    pub keys: Option<Arc<Keyring>>,
    pub pins: Catalog,
}

pub struct Active {
    live: ArcSwapOption<Live>,
    pub(crate) outbound: Outbound,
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

    /// Ends the sessions and processes of upstreams that are idle, or all of them.
    pub fn sweep(&self, all: bool) {
        self.live().iter().flat_map(|live| live.versions()).for_each(|live| live.upstreams.sweep(all));
    }

    /// Whether the control plane is to pin this upstream's tools.
    pub fn is_pinned(&self, upstream: &str) -> bool {
        self.live().is_some_and(|live| {
            live.versions().any(|live| live.revision.policy.upstream(upstream).is_some_and(|it| it.is_pinned))
        })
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
        let (listings, pins) = (self.listings.borrow().clone(), &held.pins);
        let catalog = |policy: &Policy| -> Catalog {
            let listing = |it: &policy::Upstream| {
                Some((
                    it.name.clone(),
                    Arc::clone(pins.get(&it.name).filter(|_| it.is_pinned).or(listings.get(&it.name))?),
                ))
            };
            policy.upstreams.iter().filter(|upstream| upstream.speaks_mcp()).filter_map(listing).collect()
        };

        let current = self.live();
        let install = |published| self.install(published, keys, &catalog, current.as_deref());
        let installed = update.policy.map(install);
        if let (None | Some(Err(_)), Some(current)) = (&installed, &current) {
            if current.revision.keys == *keys {
                self.live.store(Some(current.with_catalog(&catalog)));
            } else {
                install(current.published.clone())?;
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
        self.listings.send_modify(|listings| _ = listings.insert(upstream.into(), Arc::new(listing)));
        self.update(Update::default()).ok();
    }

    fn install(
        &self,
        published: Published,
        keys: &Arc<Keyring>,
        catalog: &dyn Fn(&Policy) -> Catalog,
        current: Option<&Live>,
    ) -> Result<(), String> {
        let connect = |policy: &Policy| {
            Upstreams::new(policy, keys, &self.outbound, current.map(|live| &*live.upstreams)).map(Arc::new)
        };
        let (version, policy) = published.live.clone();
        let upstreams = connect(&policy)?;
        let canary = published
            .canary
            .clone()
            .map(|(policy, _)| connect(&policy).map(|upstreams| (policy, upstreams)))
            .transpose()?;
        let secrets =
            upstreams.secret_values().chain(canary.iter().flat_map(|(_, upstreams)| upstreams.secret_values()));
        let revision = Revision {
            version,
            canary: if canary.is_some() { published.latest } else { 0 },
            catalog: catalog(&policy),
            keys: Arc::clone(keys),
            verifier: Verifier::new(
                &policy.identity.trust,
                Some(keys),
                &self.outbound.extra_roots,
                current.map(|live| &live.revision.verifier),
            ),
            masker: Arc::new(Masker::new(secrets).map_err(|error| error.to_string())?),
            assistant: Some(Arc::clone(&upstreams) as _),
            policy,
        };
        let canary = canary.map(|(policy, upstreams)| {
            let revision = Revision {
                version: published.latest,
                catalog: catalog(&policy),
                policy,
                assistant: Some(Arc::clone(&upstreams) as _),
                ..revision.clone()
            };
            Arc::new(Live { revision, upstreams, canary: None, published: published.clone() })
        });
        self.live.store(Some(Arc::new(Live { revision, upstreams, canary, published })));
        self.listings.send_modify(|_| {});
        self.discovery.wake();
        Ok(())
    }
}
