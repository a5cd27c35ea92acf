//! Has a server say when its resources and lists change. What it says goes to [`crate::Outbound::news`].

use std::{sync::Arc, time::Duration};

use content::json;
use engine::Failure;
use http::HeaderMap;
use identity::Caller;
use quick_cache::sync::Cache;
use tokio::{task::JoinSet, time::timeout};

use super::{Asker, Era, News, Server, exchange::parse, session::Session, wire};

const MAX_WATCHES: usize = 4096;
const LONGEST: Duration = Duration::from_secs(24 * 3600);

/// The streams from a modern server, under the tenant, the user and the filter. One that is dropped ends.
pub(super) struct Watches(Cache<[String; 3], Arc<(JoinSet<()>, tokio::task::AbortHandle)>>);

impl Default for Watches {
    fn default() -> Self {
        Self(Cache::new(MAX_WATCHES))
    }
}

impl Server {
    /// Follows the changes of its lists, where it is a modern server that tells of them. A legacy one does in its sessions.
    pub fn watch_lists(&self, nobody: &Caller) {
        let tells = self
            .peer
            .known
            .read()
            .modern
            .clone()
            .flatten()
            .is_some_and(|capabilities| capabilities.replace(' ', "").contains(r#""listChanged":true"#));
        if tells && !self.needs_caller() {
            self.watch(
                nobody,
                None,
                r#"{"toolsListChanged":true,"promptsListChanged":true,"resourcesListChanged":true}"#.into(),
            )
            .ok();
        }
    }

    /// Returns false if that is for a legacy request to do.
    pub(super) async fn subscribe(
        &self,
        caller: &Caller,
        asker: &Asker<'_>,
        uri: &str,
        is_wanted: bool,
    ) -> Result<bool, Failure> {
        let own = self.credentials.headers(caller).map_err(Failure::rejected)?;
        let filter = format!(r#"{{"resourceSubscriptions":[{}]}}"#, json::quote(uri));
        match self.peer.link(caller, asker, &self.credentials, &own).await? {
            Some(session) if session.era() == Era::Legacy => return Ok((session.listen().await, false).1),
            link if is_wanted => self.watch(caller, link, filter)?,
            _ => _ = self.watches.0.remove(&[caller.tenant.clone(), caller.user.clone(), filter]),
        }
        Ok(true)
    }

    fn watch(&self, caller: &Caller, process: Option<Arc<Session>>, filter: String) -> Result<(), Failure> {
        let params = format!(r#"{{"_meta":{},"notifications":{filter}}}"#, wire::own_meta());
        let (key, mut headers) = (
            [caller.tenant.clone(), caller.user.clone(), filter],
            HeaderMap::clone(&*self.credentials.headers(caller).map_err(Failure::rejected)?),
        );
        if self.watches.0.get(&key).is_some_and(|watch| !watch.1.is_finished()) {
            return Ok(());
        }
        wire::set_modern_headers(&mut headers, "subscriptions/listen");
        let user = (!caller.user.is_empty()).then(|| (caller.tenant.clone(), caller.user.clone()));
        let (channel, news, upstream) =
            (self.peer.channel.clone(), self.peer.outbound.news.clone(), self.credentials.written.name.clone());
        let follow = async move {
            let id = process.as_ref().and_then(|session| session.next_id());
            let request = wire::request(id.as_deref().unwrap_or("0"), "subscriptions/listen", &params).into();
            if let Some(session) = process {
                return session.exchange(id.as_deref(), headers, request, &Asker::nobody()).await.ok().map(drop);
            }
            let (channel, tell) = (channel?, |message: bytes::Bytes| {
                parse(&message).filter(|it| it.get("method").is_some()).map(|_| {
                    news.send(News { upstream: upstream.clone(), user: user.clone(), message: message.clone() })
                });
                std::future::ready(())
            });
            channel.follow(channel.post(headers, request).await.ok()?, tell).await;
            Some(())
        };
        let mut task = JoinSet::new();
        let handle = task.spawn(async { _ = timeout(LONGEST, follow).await });
        self.watches.0.insert(key, Arc::new((task, handle)));
        Ok(())
    }
}
