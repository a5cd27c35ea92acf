//! Where recorded calls come from, and which of them a replay is about.

use std::{path::PathBuf, time::Duration};

use anyhow::{Result, bail};
use api::{Audited, ExportAuditRequest, ListVersionsRequest};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::files::{self, Item};
use crate::operator::{
    Client, Connection,
    audit::{self, Selection},
};

/// A run that is over by then shows no progress.
const QUIET: Duration = Duration::from_millis(500);

pub(crate) struct Source {
    from: From,
    pub(crate) selection: Selection,
}

enum From {
    File(PathBuf),
    /// With all that must be replayed: other calls spend from the same counters as those selected.
    Store(Box<(Client, ExportAuditRequest)>),
}

impl Source {
    pub(crate) fn file(path: PathBuf, selection: Selection) -> Self {
        Self { from: From::File(path), selection }
    }

    /// Of the policy that `selection` names, or `policy` if there is such a one, or else the only one. A selection
    /// without bounds goes back by `usual`.
    pub(crate) async fn store(
        mut client: Client,
        mut selection: Selection,
        policy: &str,
        usual: Duration,
        warm_up: Duration,
    ) -> Result<Self> {
        let mut named = async |policy: &str| {
            Ok::<_, tonic::Status>(
                client.list_versions(ListVersionsRequest { policy: policy.into() }).await?.into_inner().versions,
            )
        };
        let mut versions = match (named(selection.policy.as_deref().unwrap_or(policy)).await, &selection.policy) {
            (Err(_), None) => named("").await?,
            (versions, _) => versions?,
        };
        selection.policy = versions.pop().map(|version| version.policy);
        let mut request = selection.request();
        if selection.trace.is_some() || selection.conversation.is_some() {
            let mut time = async |newest_first| {
                Ok::<_, anyhow::Error>(
                    audit::collect(&mut client, ExportAuditRequest { newest_first, limit: 1, ..request.clone() })
                        .await?
                        .pop()
                        .map(|it| it.at_us()),
                )
            };
            let Some((first, last)) = time(false).await?.zip(time(true).await?) else {
                bail!("no recorded call matches")
            };
            (request.since_us, request.until_us) = (first, last + 1);
        } else {
            let end_us = selection.until.unwrap_or_else(|| chrono::Utc::now().timestamp_micros());
            request.since_us = *selection.since.get_or_insert(end_us - usual.as_micros() as i64);
        }
        let ExportAuditRequest { policy, since_us, until_us, .. } = request;
        let since_us = since_us.saturating_sub(warm_up.as_micros() as i64).max(0);
        let request = ExportAuditRequest { policy, since_us, until_us, entries: true, ..Default::default() };
        Ok(Self { from: From::Store(Box::new((client, request))), selection })
    }

    pub(crate) async fn open(
        file: Option<PathBuf>,
        connection: Connection,
        selection: Selection,
        policy: &str,
        usual: Duration,
        warm_up: Duration,
    ) -> Result<Self> {
        match file {
            Some(path) => Ok(Self::file(path, selection)),
            None => Self::store(connection.open().await?, selection, policy, usual, warm_up).await,
        }
    }

    pub(super) async fn read(&self, take: &mut dyn FnMut(Item) -> Result<()>) -> Result<()> {
        let style = ProgressStyle::with_template("replaying {wide_bar} {percent}%, {eta} left")?;
        let progress = ProgressBar::hidden().with_style(style).with_finish(ProgressFinish::AndClear);
        let mut items = 0u64;
        let mut take = |item| {
            items += 1;
            if items.is_multiple_of(256) && progress.is_hidden() && progress.elapsed() > QUIET {
                progress.set_draw_target(indicatif::ProgressDrawTarget::stderr());
            }
            take(item)
        };
        let (mut client, request) = match &self.from {
            From::File(path) => return files::read(path, &progress, &mut take),
            From::Store(store) => (**store).clone(),
        };
        let (end_us, mut first_us) =
            (if request.until_us == 0 { chrono::Utc::now().timestamp_micros() } else { request.until_us }, None);
        let each = |event: Audited| {
            let first_us =
                *first_us.get_or_insert_with(|| (event.at_us(), progress.set_length(end_us.abs_diff(event.at_us()))).0);
            progress.set_position(event.at_us().abs_diff(first_us));
            take(Item::Event(Box::new(event)))
        };
        audit::each(&mut client, request, each).await
    }

    /// Whether `event` was under another policy than the one selected.
    pub(super) fn is_foreign(&self, event: &Audited) -> bool {
        self.selection.policy.as_ref().zip(event.decision.as_ref()).is_some_and(|(policy, it)| *policy != it.policy)
    }

    pub(crate) fn selects(&self, event: &Audited) -> bool {
        let Selection { since, until, tenant, user, agent, tool, conversation, trace, .. } = &self.selection;
        let conversation = conversation.as_deref().map(|id| engine::conversation_id(id).into_owned());
        let is_whose = [tenant, user, agent, &conversation]
            .into_iter()
            .zip(event.whose())
            .all(|(wanted, own)| wanted.as_ref().is_none_or(|wanted| wanted == own));
        let is_wanted = is_whose && (since.unwrap_or(i64::MIN)..until.unwrap_or(i64::MAX)).contains(&event.at_us());
        let Some(it) = &event.decision else { return is_wanted };
        is_wanted
            && tool.as_ref().is_none_or(|tool| policy::glob_matches(tool, &it.tool))
            && trace.is_none_or(|trace| [it.trace(), &it.call_id].contains(&trace.as_bytes().as_slice()))
    }
}
