//! `audit.keep`. Records go a whole part at a time, and its head says that they did.

use std::{collections::BTreeMap, time::Duration};

use policy::Policy;
use tonic::Status;

use crate::{Control, now_us, store::Part, store_failed};

const EVERY: Duration = Duration::from_secs(600);

/// The time before which each policy's records are no longer kept.
pub(super) struct Horizons(BTreeMap<String, i64>);

impl Horizons {
    /// What belongs to no policy, such as operators' changes, is kept as long as anything is.
    pub(super) fn of(&self, policy: &str) -> i64 {
        self.0.get(policy).or(self.0.values().min()).copied().unwrap_or_default()
    }
}

impl Control {
    /// Never returns.
    pub(crate) async fn expire_records_forever(&self) {
        loop {
            if let Err(status) = self.expire_records().await {
                tracing::warn!("old records stay for now: {}", status.message());
            }
            tokio::time::sleep(EVERY).await;
        }
    }

    /// By the versions in force, and not by any candidate.
    pub(super) async fn horizons(&self) -> Result<Horizons, Status> {
        let mut horizons = BTreeMap::new();
        for name in self.store.policies().await.map_err(store_failed)? {
            let (_, source) = self.live_version(&name, 0).await?;
            let keep =
                tokio::task::spawn_blocking(move || Policy::compile(&source, None).map(|policy| policy.audit.keep))
                    .await;
            horizons.insert(name, keep.ok().and_then(Result::ok).map_or(0, |keep| now_us() - keep.as_micros() as i64));
        }
        Ok(Horizons(horizons))
    }

    async fn expire_records(&self) -> Result<(), Status> {
        self.prune_activity().await.map_err(store_failed)?;
        let (parts, chains) = (self.store.parts().await.map_err(store_failed)?, &self.audit.chains);
        // Today's cannot be due, and the policies need not be compiled for them.
        if parts.iter().all(|row| Part(row.part).to_us() > now_us()) {
            return Ok(());
        }
        let horizons = self.horizons().await?;
        // A name that has been edited into the row must not shorten the life of its records.
        let is_due =
            |part: Part, policy: &str| part == Part::of(policy, part.from_us()) && part.to_us() <= horizons.of(policy);
        for row in parts.iter().filter(|row| is_due(Part(row.part), &row.policy)) {
            if row.is_present {
                chains.open.lock().remove(&Part(row.part));
                self.store
                    .drop_part(Part(row.part), |head| chains.expire(Part(row.part), head))
                    .await
                    .map_err(store_failed)?;
                tracing::info!(policy = row.policy.as_str(), "dropped a day of records that had passed `audit.keep`");
            }
        }
        chains.anchor(|links| {
            links.retain(|&part, _| parts.iter().all(|row| row.part != part || !is_due(Part(part), &row.policy)))
        });
        Ok(())
    }
}
