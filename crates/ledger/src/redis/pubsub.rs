//! The nodes' inboxes, as Redis channels.

use std::{sync::Arc, time::Duration};

use futures_util::StreamExt;
use tokio::{
    sync::mpsc,
    time::{sleep, timeout},
};

use super::{connection::Link, query};
use crate::mail::Inbox;

const RECONNECT_PAUSE: Duration = Duration::from_millis(200);

pub(super) fn channel(node: &str) -> String {
    format!("pg1:inbox:{node}")
}

/// Carries messages from Redis to the inbox, and subscribes again whenever it must.
pub(super) async fn listen(link: Arc<Link>, inbox: Arc<Inbox>) {
    const QUIET: Duration = Duration::from_secs(5);
    let subscribe = || async {
        let mut subscription = link.address.client().await.ok()?.get_async_pubsub().await.ok()?;
        subscription.subscribe(&[inbox.node.as_str(), crate::mail::EVERYONE].map(channel)).await.ok()?;
        Some(subscription.split())
    };
    loop {
        if let Ok(Some((mut sink, mut messages))) = timeout(QUIET, subscribe()).await {
            loop {
                match timeout(QUIET, messages.next()).await {
                    Ok(Some(message)) => inbox.deliver(str::from_utf8(message.get_payload_bytes()).unwrap_or_default()),
                    Err(_) if matches!(timeout(QUIET, sink.ping::<redis::Value>()).await, Ok(Ok(_))) => {}
                    _ => break,
                }
            }
        }
        sleep(RECONNECT_PAUSE).await;
    }
}

/// Publishes each channel's message that it is sent, in order.
pub(super) fn publisher(link: Arc<Link>) -> mpsc::Sender<(String, String)> {
    let (outbox, mut unsent) = mpsc::channel(10_000);
    tokio::spawn(async move {
        while let Some((channel, message)) = unsent.recv().await {
            query::<u64>(&link, redis::cmd("PUBLISH").arg::<String>(channel).arg::<String>(message)).await.ok();
        }
    });
    outbox
}
