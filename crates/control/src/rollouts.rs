//! How a candidate is doing. One on canary is counted as its records are stored. One in shadow is a replay that follows
//! the store, so it costs enforcers and Redis nothing, and sees the calls of the whole fleet in the ledger's order.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use api::{Audited, ExportAuditRequest, GetRolloutResponse, ReplayReport, Tally, Version};
use engine::replay::{Replayer, Reporter};
use foldhash::{HashMap, HashSet};
use futures_util::TryStreamExt;
use parking_lot::Mutex;
use tonic::Status;

use crate::{Control, jobs::Job, now_us, outbox, policies, store::TallyUpdate, store_failed};

/// A shadow begins this much earlier, so that it knows the conversations and counts under way.
const WARM_UP_US: i64 = 24 * 3_600_000_000;
/// By then a call's records are in the store. Later calls are replayed again for each report.
const SETTLED_US: i64 = 120_000_000;
const FOLLOW_EVERY: Duration = Duration::from_secs(30);
const EXAMPLES: usize = 20;

/// A canary's refusals have jumped once they are this much above the rest's, with this many calls, and at this many
/// standard errors.
const JUMP: (f64, u64, f64) = (0.05, 20, 3.0);

#[derive(Default)]
pub(crate) struct Rollouts {
    /// Under their policies' names.
    shadows: Mutex<HashMap<String, Arc<tokio::sync::Mutex<Option<Shadow>>>>>,
    /// The canaries whose jump this node has told of.
    alerted: Mutex<HashSet<(String, u64)>>,
}

struct Shadow {
    version: Version,
    /// It has been given the records from before this time.
    until_us: i64,
    replayer: Replayer,
    reporter: Reporter,
}

/// Counts a call when its decision comes, and a result that screening held back when its outcome does.
pub(crate) fn tally(tallies: &mut BTreeMap<(String, u64, u64), TallyUpdate>, policy: &str, record: &Audited) {
    let (canary, version, calls, is_refused) = match (&record.decision, &record.outcome) {
        (Some(it), _) => (it.canary, it.policy_version, 1, !it.was_let_through() && !it.circumstantial),
        (_, Some(it)) => (it.canary, it.policy_version, 0, true),
        _ => return,
    };
    if canary != 0 {
        let tally = tallies.entry((policy.into(), canary, version)).or_default();
        tally.calls += calls;
        tally.refused += i64::from(is_refused);
    }
}

impl Control {
    pub(crate) async fn rollout(&self, policy: &str) -> Result<GetRolloutResponse, Status> {
        let (latest, source) = self.version(policy, 0).await?;
        let mut rollout =
            GetRolloutResponse { live: Some(self.live_version(policy, 0).await?.0), ..Default::default() };
        if latest.is_candidate() {
            self.everywhere(Job::Flush).await;
        }
        if latest.shadow {
            rollout.shadow = self.follow_shadow(&latest, source, true).await?;
        } else if latest.is_candidate() {
            let (canary, rest) = self.tallies(policy, latest.version).await.map_err(store_failed)?;
            (rollout.has_jumped, rollout.canary, rollout.rest) = (has_jumped(canary, rest), Some(canary), Some(rest));
        }
        Ok(GetRolloutResponse { candidate: Some(latest).filter(Version::is_candidate), ..rollout })
    }

    /// Keeps shadows close to the present, so that a report is quick. Never returns.
    pub(crate) async fn follow_shadows_forever(&self) {
        loop {
            tokio::time::sleep(FOLLOW_EVERY).await;
            for policy in self.store.policies().await.unwrap_or_default() {
                match self.version(&policy, 0).await {
                    Ok((latest, source)) if latest.shadow => drop(self.follow_shadow(&latest, source, false).await),
                    Ok(_) => drop(self.rollouts.shadows.lock().remove(&policy)),
                    Err(_) => {}
                }
            }
        }
    }

    /// Raises an alert, once, if the refusals of a canary have jumped.
    pub(crate) async fn watch_canary(&self, policy: &str, version: u64) {
        let Ok((canary, rest)) = self.tallies(policy, version).await else { return };
        if has_jumped(canary, rest) && self.rollouts.alerted.lock().insert((policy.into(), version)) {
            let [own, others] = [canary, rest].map(|tally| 100.0 * rate(tally));
            let text = format!(
                "version {version} of `{policy}`, on canary, refuses {own:.0}% of its calls, and the version in force {others:.0}%; `pawlgate policy rollback` ends it"
            );
            tracing::warn!("{text}");
            // Under one id on every node.
            let notice =
                api::Notice { at_us: now_us(), ..outbox::alert(policy, &format!("canary {version}"), text, 0) };
            self.raise(&notice).await.ok();
        }
    }

    /// Of the canary, and of the rest.
    async fn tallies(&self, policy: &str, canary: u64) -> sqlx::Result<(Tally, Tally)> {
        let (mut own, mut rest) = <(Tally, Tally)>::default();
        for (version, calls, refused) in self.store.tallies(policy, canary).await? {
            let tally = if version.cast_unsigned() == canary { &mut own } else { &mut rest };
            *tally =
                Tally { calls: tally.calls + calls.cast_unsigned(), refused: tally.refused + refused.cast_unsigned() };
        }
        Ok((own, rest))
    }

    async fn follow_shadow(
        &self,
        version: &Version,
        source: String,
        wants_report: bool,
    ) -> Result<Option<ReplayReport>, Status> {
        let held = Arc::clone(self.rollouts.shadows.lock().entry(version.policy.clone()).or_default());
        let mut held = held.lock().await;
        // Taken out, so that one which a failure has left half fed is begun again.
        let shadow = match held.take().filter(|shadow| shadow.version == *version) {
            Some(shadow) => shadow,
            None => {
                let policy = policies::check(&source.into(), "the candidate", None).await?;
                let replayer = Replayer::new(Arc::new(policy)).map_err(|error| Status::internal(error.to_string()))?;
                Shadow {
                    version: version.clone(),
                    until_us: version.created_at_us - WARM_UP_US,
                    replayer,
                    reporter: Reporter::new(EXAMPLES),
                }
            }
        };
        let settled = held.insert(self.feed(shadow, now_us() - SETTLED_US).await?);
        if !wants_report {
            return Ok(None);
        }
        let fork = Shadow {
            version: version.clone(),
            until_us: settled.until_us,
            replayer: settled.replayer.fork(),
            reporter: settled.reporter.clone(),
        };
        drop(held);
        let Shadow { version, replayer, mut reporter, .. } = self.feed(fork, i64::MAX).await?;
        let finish = move || {
            replayer.finish(&mut report_to(&mut reporter, &version));
            Some(reporter.finish())
        };
        tokio::task::spawn_blocking(finish).await.map_err(|error| Status::internal(error.to_string()))
    }

    async fn feed(&self, mut shadow: Shadow, until_us: i64) -> Result<Shadow, Status> {
        let (policy, since_us) = (shadow.version.policy.clone(), shadow.until_us);
        shadow.until_us = until_us.max(since_us);
        let mut pages = std::pin::pin!(
            self.store
                .search(ExportAuditRequest { policy, since_us, until_us, entries: true, ..Default::default() }, false)
        );
        while let Some(page) = pages.try_next().await.map_err(store_failed)? {
            let replay = move || {
                page.into_iter().for_each(|event| {
                    shadow.replayer.push(event, &mut report_to(&mut shadow.reporter, &shadow.version))
                });
                shadow
            };
            shadow = tokio::task::spawn_blocking(replay).await.map_err(|error| Status::internal(error.to_string()))?;
        }
        Ok(shadow)
    }
}

fn report_to(reporter: &mut Reporter, version: &Version) -> impl FnMut(&Audited, engine::replay::Ruling) {
    move |event, ruling| {
        if event.at_us() >= version.created_at_us {
            reporter.add_recorded(event, &ruling);
        }
    }
}

fn rate(tally: Tally) -> f64 {
    tally.refused as f64 / tally.calls.max(1) as f64
}

fn has_jumped(canary: Tally, rest: Tally) -> bool {
    let ((least_rise, least_calls, errors), rise) = (JUMP, rate(canary) - rate(rest));
    let pooled = rate(Tally { calls: canary.calls + rest.calls, refused: canary.refused + rest.refused });
    let error = (pooled * (1.0 - pooled) * (1.0 / canary.calls as f64 + 1.0 / rest.calls as f64)).sqrt();
    canary.calls >= least_calls && rest.calls > 0 && rise >= least_rise && rise >= errors * error
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_clear_rise_is_a_jump() {
        let jumped = |calls, refused, rest_calls, rest_refused| {
            has_jumped(Tally { calls, refused }, Tally { calls: rest_calls, refused: rest_refused })
        };
        assert!(jumped(20, 15, 200, 4));
        assert!(!jumped(10, 10, 200, 4), "too few calls");
        assert!(!jumped(20, 4, 200, 20), "within chance");
        assert!(!jumped(1_000_000, 30_000, 1_000_000, 20_000), "too small to matter");
        assert!(!jumped(20, 0, 0, 0));
    }
}
