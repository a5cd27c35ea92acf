//! Brings what upstreams say unasked to the clients that listen, at any node.

use std::time::Duration;

use content::json::Object;
use foldhash::HashSet;
use ledger::{Address, Digest, Digester};
use parking_lot::Mutex;
use tokio::sync::{Notify, broadcast::error::RecvError};
use upstream::mcp::{News, wire};

use crate::{Gateway, Live};

pub(super) const TOOLS_CHANGED: &str = "notifications/tools/list_changed";
/// However often a server says that its tools have changed.
const RELIST_EVERY: Duration = Duration::from_millis(200);

pub(super) fn topic(live: &Live, parts: &[&str]) -> Digest {
    let mut digester = Digester::default();
    parts.iter().for_each(|part| digester.part(part.as_bytes()));
    digester.finish_keyed(live.revision.keys.fact_key())
}

/// Mail passes through Redis, which sees no text.
pub(super) fn wrap(live: &Live, text: &[u8]) -> String {
    live.revision.keys.cipher().encrypt("mail", text.into()).unwrap_or_default()
}

pub(super) fn unwrap(live: &Live, mail: &str) -> String {
    live.revision.keys.cipher().decrypt("mail", mail).and_then(|text| String::from_utf8(text).ok()).unwrap_or_default()
}

/// Each is mailed as its upstream's name, a space and the message. Never returns.
pub(crate) async fn spread_news(gateway: &Gateway) {
    let (mut news, ledger, stale, has_stale) = (
        gateway.active.outbound.news.subscribe(),
        gateway.engine.ledger(),
        Mutex::new(HashSet::default()),
        Notify::new(),
    );
    let mail = |live: &Live, upstream: &str, message: &[u8]| wrap(live, &[upstream.as_bytes(), b" ", message].concat());
    let spread = async {
        while let heard @ (Ok(_) | Err(RecvError::Lagged(_))) = news.recv().await {
            let (Ok(News { upstream, user, message }), Some(live)) = (heard, gateway.active.live()) else { continue };
            let method =
                str::from_utf8(&message).ok().and_then(|message| Object::parse(message).ok()?.string("method"));
            match (method.as_deref(), user) {
                (Some(TOOLS_CHANGED), _) => (stale.lock().insert(upstream), has_stale.notify_one()).1,
                (_, Some((tenant, user))) => ledger.send(
                    Address::everywhere(topic(&live, &[&tenant, &user, "news"])),
                    &mail(&live, &upstream, &message),
                ),
                // Every node hears that for itself.
                (_, None) => ledger.send_here(topic(&live, &["news"]), &mail(&live, &upstream, &message)),
            }
        }
    };
    let relist = async {
        loop {
            has_stale.notified().await;
            let (upstreams, Some(live)) = (std::mem::take(&mut *stale.lock()), gateway.active.live()) else { continue };
            let relist = async |upstream: &String| {
                if gateway.active.list(&live, upstream, None).await && !gateway.active.is_pinned(upstream) {
                    ledger.send_here(
                        topic(&live, &["news"]),
                        &mail(&live, upstream, wire::notification(TOOLS_CHANGED, "{}").as_bytes()),
                    );
                }
            };
            tokio::join!(
                futures_util::future::join_all(upstreams.iter().map(relist)),
                tokio::time::sleep(RELIST_EVERY)
            );
        }
    };
    tokio::join!(spread, relist);
}
