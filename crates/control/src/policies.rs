//! Publishing. Versions only grow, and the store's key on (policy, version) orders racing publishers.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use api::{ApplyPolicyRequest, ChangedTools, PromotePolicyRequest, RollbackPolicyRequest, Rollout, Version};
use policy::{Catalog, Listing, Policy};
use tonic::{Code, Status};

use crate::{Control, jobs::Job, now_us, store_failed};

const DEFAULT_WAIT: Duration = Duration::from_secs(5);
const LONGEST_WAIT: Duration = Duration::from_secs(3600);

enum Content {
    New(Arc<str>),
    Of(u64),
    /// Of the version that was in force before the latest.
    Previous,
    Candidate,
}

impl Control {
    /// Checks a policy, publishes it, and waits for the live enforcers.
    pub async fn apply(&self, author: &str, request: ApplyPolicyRequest) -> Result<api::ApplyPolicyResponse, Status> {
        let ApplyPolicyRequest { source, message, expected_version, file_name, wait_ms, shadow, canary_percent } =
            request;
        if canary_percent > 99 || shadow && canary_percent > 0 {
            return Err(Status::invalid_argument(
                "a version is in shadow, or on canary for 1 to 99 percent, or neither",
            ));
        }
        if source.len() > self.settings.max_policy_bytes {
            let limit = self.settings.max_policy_bytes;
            return Err(Status::invalid_argument(format!(
                "the policy has {} bytes, and --max-policy-size is {limit}",
                source.len()
            )));
        }
        let (source, file) = (Arc::<str>::from(source), if file_name.is_empty() { "policy" } else { &file_name });
        // The name, which says whose pins to check against, is in the text.
        let compiled = check(&source, file, None).await?;
        let Policy { name: policy, identity, .. } = &compiled;
        if let Some(operators) = self.login.as_ref().map(|login| &login.oidc.issuer)
            && identity
                .trust
                .issuers
                .iter()
                .any(|agents| operators.is(&agents.url) && agents.audience == operators.audience)
        {
            let message = "agents and operators cannot share an issuer and an audience, or one's token would pass for the other's";
            return Err(Status::invalid_argument(message));
        }
        let warnings = compiled.warnings(&self.check_against_pins(policy, &source, file).await?, None).render(file, "");
        let draft = Version {
            policy: policy.clone(),
            author: author.into(),
            message,
            shadow,
            canary_percent,
            ..Version::default()
        };
        if draft.is_candidate() {
            let Some((_, live)) = self.store.live_before(&draft.policy, u64::MAX).await.map_err(store_failed)? else {
                return Err(Status::failed_precondition(
                    "a first version has no other to run beside; `mode: observe` tries one out",
                ));
            };
            if check(&live.into(), "the version in force", None).await?.identity != *identity {
                let message = "a candidate cannot change `identity`, since a token is checked before its conversation is known; apply that change by itself";
                return Err(Status::invalid_argument(message));
            }
        }
        Ok(api::ApplyPolicyResponse {
            rollout: Some(self.publish(draft, expected_version, wait_ms, Content::New(source)).await?),
            warnings,
        })
    }

    pub(crate) async fn promote(&self, author: &str, request: PromotePolicyRequest) -> Result<Rollout, Status> {
        let PromotePolicyRequest { policy, message, expected_version, wait_ms } = request;
        let draft =
            Version { policy: self.policy_named(policy).await?, author: author.into(), message, ..Version::default() };
        self.publish(draft, expected_version, wait_ms, Content::Candidate).await
    }

    /// The version that was in force before `version`, or is now if that is 0, and its text.
    pub(crate) async fn live_version(&self, policy: &str, version: u64) -> Result<(Version, String), Status> {
        let found = self
            .store
            .live_before(policy, if version == 0 { u64::MAX } else { version })
            .await
            .map_err(store_failed)?;
        found.ok_or_else(|| Status::failed_precondition(format!("`{policy}` has no earlier version to go back to")))
    }

    /// Checks the latest version against pins that it could not be checked against when it was published.
    pub async fn recheck(&self, policy: &str) -> Result<(), Status> {
        let (version, source) = self.version(policy, 0).await?;
        self.check_against_pins(policy, &source.into(), &format!("version {}", version.version)).await.map(drop)
    }

    /// [`Self::recheck`], with its faults in the log.
    pub(crate) async fn log_recheck(&self, policy: &str) {
        if let Some(faults) = self.recheck(policy).await.err().filter(|status| status.code() == Code::InvalidArgument) {
            tracing::error!("the policy `{policy}` does not fit its upstreams' tools:\n{}", faults.message());
        }
    }

    /// Returns the pins.
    async fn check_against_pins(&self, policy: &str, source: &Arc<str>, file: &str) -> Result<Catalog, Status> {
        let pins = self.store.pins(policy).await.map_err(store_failed)?;
        let catalog: Catalog = pins
            .into_iter()
            .filter_map(|pin| Some((pin.upstream, Arc::new(Listing::parse(pin.pinned).ok()?))))
            .collect();
        if catalog.is_empty() { Ok(catalog) } else { check(source, file, Some(catalog.clone())).await.map(|_| catalog) }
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

    /// [`Self::policy_named`] for what must work with the store down: the enforcers' own word goes first.
    pub(crate) async fn live_policy_named(&self, name: String) -> Result<String, Status> {
        let live: BTreeSet<_> =
            self.everywhere(Job::Describe).await.nodes.into_iter().map(|node| node.policy).collect();
        if live.contains(&name) {
            return Ok(name);
        }
        match (self.policy_named(name.clone()).await, live.first()) {
            (Err(down), Some(only)) if down.code() == Code::Unavailable && name.is_empty() && live.len() == 1 => {
                Ok(only.clone())
            }
            (named, _) => named,
        }
    }

    /// Whether `policy`, or any if that is empty, has a tool that `name` matches. `None` if this node holds no such policy.
    pub(crate) async fn knows_tool(&self, policy: &str, name: &str) -> Option<bool> {
        let (sources, name) = (self.publications.latest(policy), name.to_owned());
        let has_tool = move |policy: Policy| policy.tools().iter().any(|tool| policy::globs_overlap(&name, &tool.name));
        let search =
            move || sources.iter().filter_map(|text| Policy::compile(&text.source, None).ok()).map(has_tool).max();
        tokio::task::spawn_blocking(search).await.ok()?
    }

    /// Has every control node read the policy and its pins again now, and not only at its next poll.
    pub(crate) async fn refresh_everywhere(&self, policy: &str) {
        self.everywhere(Job::AwaitVersion { policy: policy.into(), version: 0, wait: Duration::from_secs(1) }).await;
    }

    pub(crate) async fn accept_tools(&self, policy: &str, changes: &[ChangedTools]) -> sqlx::Result<()> {
        for change in changes {
            self.store.pin(policy, &change.upstream, &change.listed).await?;
        }
        self.refresh_everywhere(policy).await;
        self.log_recheck(policy).await;
        Ok(())
    }

    async fn publish(
        &self,
        mut draft: Version,
        expected: Option<u64>,
        wait_ms: u64,
        content: Content,
    ) -> Result<Rollout, Status> {
        // Later than the store's latest only if that was restored from a backup. No node takes an earlier one.
        let nodes = [self.fleet.nodes(), self.enforcers_elsewhere()].concat();
        let in_force = nodes.iter().filter(|node| node.policy == draft.policy).map(|node| node.applied_version);
        let known = self.publications.latest(&draft.policy).first().map(|text| text.version);
        let highest = in_force.chain(known).max().unwrap_or_default().min(u32::MAX.into());
        let unchanged = loop {
            let latest = self.store.latest_after(&draft.policy, 0).await.map_err(store_failed)?;
            let (latest, latest_source) = latest.unwrap_or_default();
            if let Some(expected) = expected.filter(|&expected| expected != latest.version) {
                let message = format!(
                    "the latest version of `{}` is {}, not the expected {expected}",
                    draft.policy, latest.version
                );
                return Err(Status::aborted(message));
            }
            let restored = |(version, source): (Version, String)| (source, version.version, "policy rollback");
            let (source, restores, action) = match content {
                Content::New(ref source) => (source.to_string(), 0, "policy apply"),
                Content::Of(version) => restored(self.version(&draft.policy, version).await?),
                Content::Previous => restored(self.live_version(&draft.policy, latest.version).await?),
                Content::Candidate if latest.is_candidate() => (latest_source.clone(), 0, "policy promote"),
                Content::Candidate => {
                    let message = format!("`{}` has no version in shadow or on canary", draft.policy);
                    return Err(Status::failed_precondition(message));
                }
            };
            // A second copy would make the next rollback do nothing.
            if highest <= latest.version
                && source == latest_source
                && (draft.shadow, draft.canary_percent) == (latest.shadow, latest.canary_percent)
            {
                draft.version = latest.version;
                break true;
            }
            (draft.version, draft.restores, draft.created_at_us) =
                (latest.version.max(highest) + 1, restores, now_us());
            if self.store.add_version(&draft, &source).await.map_err(store_failed)? {
                let stage = draft.stage().map(|stage| format!(", {stage}")).unwrap_or_default();
                self.audit.note(
                    &draft.author,
                    action,
                    format!("version {} of `{}`{stage}", draft.version, draft.policy),
                    "",
                );
                break false;
            }
        };
        let Version { policy, version, .. } = draft;
        let wait = if wait_ms == 0 { DEFAULT_WAIT } else { Duration::from_millis(wait_ms).min(LONGEST_WAIT) };
        let reach = self.reach(Job::AwaitVersion { policy: policy.clone(), version, wait }, &policy).await;
        Ok(Rollout { policy, version, unchanged, reach: Some(reach) })
    }
}

pub(crate) async fn check(source: &Arc<str>, file: &str, catalog: Option<Catalog>) -> Result<Policy, Status> {
    let text = Arc::clone(source);
    let compiled = tokio::task::spawn_blocking(move || Policy::compile(&text, catalog.as_ref())).await;
    compiled.map_err(|error| Status::internal(error.to_string()))?.map_err(|faults| {
        // The message travels in a header, whose size clients limit.
        Status::invalid_argument(format!("{:.2500}", faults.render(file, source)))
    })
}
