//! Publishing. Versions only grow, and the store's key on (policy, version) orders racing publishers.

use std::{sync::Arc, time::Duration};

use api::{ApplyPolicyRequest, ChangedTools, RollbackPolicyRequest, Rollout, Version};
use policy::{Catalog, Listing, Policy};
use tonic::{Code, Status};

use crate::{Control, now_us, store_failed};

const DEFAULT_WAIT: Duration = Duration::from_secs(5);

enum Content {
    New(Arc<str>),
    Of(u64),
    /// Of the version before the latest.
    Previous,
}

impl Control {
    /// Checks a policy, publishes it, and waits for the live enforcers.
    pub async fn apply(&self, author: &str, request: ApplyPolicyRequest) -> Result<Rollout, Status> {
        let ApplyPolicyRequest { source, message, expected_version, file_name, wait_ms } = request;
        if source.len() > self.max_policy_bytes {
            let limit = self.max_policy_bytes;
            return Err(Status::invalid_argument(format!(
                "the policy has {} bytes, and --max-policy-size is {limit}",
                source.len()
            )));
        }
        let (source, file) = (Arc::<str>::from(source), if file_name.is_empty() { "policy" } else { &file_name });
        // The name, which says whose pins to check against, is in the text.
        let policy = check(&source, file, None).await?;
        self.check_against_pins(&policy, &source, file).await?;
        let draft = Version { policy, author: author.into(), message, ..Version::default() };
        self.publish(draft, expected_version, wait_ms, Content::New(source)).await
    }

    /// Checks the latest version against pins that it could not be checked against when it was published.
    pub async fn recheck(&self, policy: &str) -> Result<(), Status> {
        let (version, source) = self.version(policy, 0).await?;
        self.check_against_pins(policy, &source.into(), &format!("version {}", version.version)).await
    }

    /// [`Self::recheck`], with its faults in the log.
    pub(crate) async fn log_recheck(&self, policy: &str) {
        if let Some(faults) = self.recheck(policy).await.err().filter(|status| status.code() == Code::InvalidArgument) {
            tracing::error!("the policy `{policy}` does not fit its upstreams' tools:\n{}", faults.message());
        }
    }

    async fn check_against_pins(&self, policy: &str, source: &Arc<str>, file: &str) -> Result<(), Status> {
        let pins = self.store.pins(policy).await.map_err(store_failed)?;
        let catalog: Catalog = pins
            .into_iter()
            .filter_map(|pin| Some((pin.upstream, Arc::new(Listing::parse(pin.pinned).ok()?))))
            .collect();
        if catalog.is_empty() { Ok(()) } else { check(source, file, Some(catalog)).await.map(drop) }
    }

    /// Not checked against the pins: what ran before must be able to run again at once.
    pub(crate) async fn rollback(&self, author: &str, request: RollbackPolicyRequest) -> Result<Rollout, Status> {
        let RollbackPolicyRequest { policy, to, message, expected_version, wait_ms } = request;
        let draft =
            Version { policy: self.policy_named(policy).await?, author: author.into(), message, ..Version::default() };
        self.publish(draft, expected_version, wait_ms, if to == 0 { Content::Previous } else { Content::Of(to) }).await
    }

    /// A version and its text; 0 is the latest.
    pub(crate) async fn version(&self, policy: &str, version: u64) -> Result<(Version, String), Status> {
        let found = if version == 0 {
            self.store.latest_after(policy, 0).await
        } else {
            self.store.version(policy, version).await
        };
        found.map_err(store_failed)?.ok_or_else(|| {
            Status::not_found(format!("`{policy}` has no version {version}; `pawlgate policy history` lists them"))
        })
    }

    /// `name` if there is such a policy, or the only one if `name` is empty.
    pub(crate) async fn policy_named(&self, name: String) -> Result<String, Status> {
        let mut all = self.store.policies().await.map_err(store_failed)?;
        match all.as_slice() {
            _ if all.contains(&name) => Ok(name),
            [] => Err(Status::not_found("no policy has been published yet; `pawlgate policy apply FILE` does that")),
            [_] if name.is_empty() => Ok(all.remove(0)),
            _ if name.is_empty() => {
                Err(Status::invalid_argument(format!("say which policy with --policy: `{}`", all.join("`, `"))))
            }
            _ => Err(Status::not_found(format!("no policy named `{name}`; there are `{}`", all.join("`, `")))),
        }
    }

    pub(crate) async fn accept_tools(&self, policy: &str, dry_run: bool) -> sqlx::Result<Vec<ChangedTools>> {
        let mut changes = self.store.pins(policy).await?;
        changes.retain(|pin| pin.listed != pin.pinned);
        if !dry_run {
            for change in &changes {
                self.store.pin(policy, &change.upstream, &change.listed).await?;
            }
            self.publications.refresh(&self.store, policy).await?;
            self.log_recheck(policy).await;
        }
        Ok(changes)
    }

    async fn publish(
        &self,
        mut draft: Version,
        expected: Option<u64>,
        wait_ms: u64,
        content: Content,
    ) -> Result<Rollout, Status> {
        let unchanged = loop {
            let latest = self.store.latest_after(&draft.policy, 0).await.map_err(store_failed)?;
            let (latest, latest_source) = latest.map(|(version, source)| (version.version, source)).unwrap_or_default();
            if let Some(expected) = expected.filter(|&expected| expected != latest) {
                return Err(Status::aborted(format!(
                    "the latest version of `{}` is {latest}, not the expected {expected}",
                    draft.policy
                )));
            }
            let (source, restores) = match content {
                Content::New(ref source) => (source.to_string(), 0),
                Content::Of(version) => (self.version(&draft.policy, version).await?.1, version),
                Content::Previous if latest > 1 => (self.version(&draft.policy, latest - 1).await?.1, latest - 1),
                Content::Previous => {
                    return Err(Status::failed_precondition(format!(
                        "`{}` has no earlier version to go back to",
                        draft.policy
                    )));
                }
            };
            // A second copy would make the next rollback do nothing.
            if source == latest_source {
                draft.version = latest;
                break true;
            }
            (draft.version, draft.restores, draft.created_at_us) = (latest + 1, restores, now_us());
            if self.store.add_version(&draft, &source).await.map_err(store_failed)? {
                tracing::info!(author = ?draft.author, "published version {} of the policy `{}`", draft.version, draft.policy);
                break false;
            }
        };
        let Version { policy, version, .. } = draft;
        // If this fails the poll catches up, and the nodes are named as not having answered.
        self.publications.refresh(&self.store, &policy).await.ok();
        let wait = if wait_ms == 0 { DEFAULT_WAIT } else { Duration::from_millis(wait_ms) };
        let (mut acknowledged, mut unacknowledged) = self.fleet.await_version(&policy, version, wait).await;
        acknowledged.sort();
        unacknowledged.sort_by(|a, b| a.node.cmp(&b.node));
        Ok(Rollout { policy, version, unchanged, acknowledged, unacknowledged })
    }
}

/// Returns the policy's name.
async fn check(source: &Arc<str>, file: &str, catalog: Option<Catalog>) -> Result<String, Status> {
    let text = Arc::clone(source);
    let compiled =
        tokio::task::spawn_blocking(move || Policy::compile(&text, catalog.as_ref()).map(|policy| policy.name)).await;
    compiled.map_err(|error| Status::internal(error.to_string()))?.map_err(|faults| {
        // The message travels in a header, whose size clients limit.
        Status::invalid_argument(format!("{:.2500}", faults.render(file, source)))
    })
}
