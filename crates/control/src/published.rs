//! The latest version and the pins of each policy, as they were last read from
//! the store. Streams follow this, so an enforcer can connect while the store is down.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use api::PolicyText;
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::store::Store;

/// Finds what other control nodes published, and what could not be read at the time.
const POLL_EVERY: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
pub(crate) struct Published {
    pub(crate) policy: Option<Arc<PolicyText>>,
    pub(crate) pins: BTreeMap<String, Arc<str>>,
}

#[derive(Default)]
struct Publication {
    current: watch::Sender<Published>,
    /// Held from reading to announcing, so that an older reading never overwrites a newer one.
    /// It holds the revisions of the pins that were read.
    reading: tokio::sync::Mutex<Vec<(String, i64)>>,
}

#[derive(Default)]
pub(crate) struct Publications(Mutex<HashMap<String, Arc<Publication>>>);

impl Publications {
    pub(crate) fn follow(&self, policy: &str) -> watch::Receiver<Published> {
        self.publication(policy).current.subscribe()
    }

    pub(crate) async fn refresh(&self, store: &Store, policy: &str) -> sqlx::Result<()> {
        let publication = self.publication(policy);
        let mut pin_revisions = publication.reading.lock().await;
        let mut next = publication.current.borrow().clone();
        let newer = store.latest_after(policy, next.policy.as_ref().map_or(0, |held| held.version)).await?;
        let revisions = store.pin_revisions(policy).await?;
        if newer.is_none() && revisions == *pin_revisions {
            return Ok(());
        }
        if revisions != *pin_revisions {
            next.pins = store.pins(policy).await?.into_iter().map(|pin| (pin.upstream, pin.pinned.into())).collect();
            *pin_revisions = revisions;
        }
        if let Some((latest, source)) = newer {
            let mut text =
                PolicyText { version: latest.version, live_version: latest.version, source, ..PolicyText::default() };
            if latest.is_candidate()
                && let Some((live, source)) = store.live_before(policy, latest.version).await?
            {
                let candidate = std::mem::replace(&mut text.source, source);
                (text.live_version, text.canary_percent) = (live.version, latest.canary_percent);
                text.canary_source = if latest.shadow { String::new() } else { candidate };
            }
            next.policy = Some(Arc::new(text));
        }
        publication.current.send_replace(next);
        Ok(())
    }

    /// The latest version of `policy`, or of each if that is empty.
    pub(crate) fn latest(&self, policy: &str) -> Vec<Arc<PolicyText>> {
        let all = self.0.lock();
        let named = all.iter().filter(|(name, _)| policy.is_empty() || *name == policy);
        named.filter_map(|(_, publication)| publication.current.borrow().policy.clone()).collect()
    }

    /// Of every policy, and not only of those with enforcers here: others may move here while the store is down.
    pub(crate) async fn poll_forever(&self, store: &Store, answered: impl Fn()) {
        loop {
            for policy in store.policies().await.inspect(|_| answered()).unwrap_or_default() {
                self.refresh(store, &policy).await.ok();
            }
            tokio::time::sleep(POLL_EVERY).await;
        }
    }

    fn publication(&self, policy: &str) -> Arc<Publication> {
        Arc::clone(self.0.lock().entry(policy.into()).or_default())
    }
}
