//! Publishes the policy file of `run` when, and only when, its text has changed.

use std::{
    path::PathBuf,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Result, ensure};
use api::ApplyPolicyRequest;
use control::Control;

use crate::{output, policy_file};

/// A change must last from one look to the next, so that a file is not read half written.
const LOOK_EVERY: Duration = Duration::from_millis(150);

type Stamp = Option<(SystemTime, u64)>;

pub(super) struct Watcher {
    /// The policy's name.
    pub(super) policy: String,
    control: Arc<Control>,
    file: PathBuf,
    limit: policy_file::Limit,
    secrets: Option<PathBuf>,
    read_at: Stamp,
}

impl Watcher {
    /// A bad file is an error only if no good version was ever published from it.
    pub(super) async fn start(
        control: Arc<Control>,
        file: PathBuf,
        limit: policy_file::Limit,
        secrets: Option<PathBuf>,
    ) -> Result<Self> {
        let mut watcher = Self { policy: String::new(), control, file, limit, secrets, read_at: None };
        watcher.read_at = watcher.stamp();
        if let Err(error) = watcher.publish().await {
            let files = watcher.control.store().watched_files().await?;
            let Some((policy, ..)) = files.into_iter().find(|(_, path, _)| *path == watcher.path()) else {
                return Err(error);
            };
            watcher.policy = policy;
            report(&error);
        }
        Ok(watcher)
    }

    /// Never returns.
    pub(super) async fn follow(&mut self) {
        let mut seen = self.read_at;
        loop {
            tokio::time::sleep(LOOK_EVERY).await;
            let before = std::mem::replace(&mut seen, self.stamp());
            if seen != before || seen == self.read_at {
                continue;
            }
            let earlier = std::mem::replace(&mut self.read_at, seen);
            if let Err(error) = self.publish().await {
                report(&error);
                // A fault of the file waits for the next edit. One of the store passes by itself.
                if self.control.store().policies().await.is_err() {
                    self.read_at = earlier;
                }
            }
        }
    }

    async fn publish(&mut self) -> Result<()> {
        let (file, limit, secrets) = (self.file.clone(), self.limit, self.secrets.clone());
        let read = move || {
            let source = policy_file::read(&file, limit)?;
            let policy = policy_file::compile(&file, &source)?;
            // A version that cannot be enforced must not become the one that a restart needs.
            enforcer::check_secrets(&policy, secrets).map_err(anyhow::Error::msg)?;
            anyhow::Ok((policy.name, source))
        };
        let (name, source) = tokio::task::spawn_blocking(read).await??;
        ensure!(
            self.policy.is_empty() || self.policy == name,
            "the policy is now named `{name}`, and this process follows `{}`; restart it",
            self.policy
        );
        let store = self.control.store();
        if !store.watched_files().await?.iter().any(|(policy, _, published)| *policy == name && *published == source) {
            let file_name = self.file.display().to_string();
            let request = ApplyPolicyRequest {
                source: source.clone(),
                message: format!("from {file_name}"),
                file_name,
                ..Default::default()
            };
            self.control.apply("run", request).await?.warnings.lines().for_each(|warning| tracing::warn!("{warning}"));
        }
        store.save_watched_file(&name, &self.path(), &source).await?;
        self.policy = name;
        Ok(())
    }

    fn stamp(&self) -> Stamp {
        self.file.metadata().and_then(|metadata| Ok((metadata.modified()?, metadata.len()))).ok()
    }

    fn path(&self) -> String {
        std::path::absolute(&self.file).unwrap_or_default().display().to_string()
    }
}

fn report(error: &anyhow::Error) {
    tracing::error!("keeping the last good version of the policy:\n{}", output::describe(error));
}
