//! In a planned fail-over the old primary goes on taking writes for ten seconds, and drops no connection. So each sentinel is watched.

use std::{sync::Arc, time::Duration};

use redis::{Client, RedisResult};
use tokio::time::sleep;

use super::{
    address::{Node, ask},
    connection::Link,
};

const ASK_EVERY: Duration = Duration::from_millis(100);
const RECONNECT_PAUSE: Duration = Duration::from_secs(1);

/// Returns at once if there are none.
pub(super) async fn watch(link: Arc<Link>) {
    let link = &*link;
    let watch_one = |(sentinel, name)| async move {
        let mut named = None;
        loop {
            follow(link, &sentinel, name, &mut named).await.ok();
            sleep(RECONNECT_PAUSE).await;
        }
    };
    futures_util::future::join_all(Vec::from_iter(link.address.sentinels().map(watch_one))).await;
}

async fn follow(link: &Link, sentinel: &Client, name: &str, named: &mut Option<Node>) -> RedisResult<()> {
    let mut connection = sentinel.get_multiplexed_async_connection().await?;
    loop {
        let primary = ask(&mut connection, name).await?;
        let before = named.replace(primary.clone()).or_else(|| link.address.named.lock().clone());
        if before.is_some_and(|before| before != primary) {
            link.loss.hear_of_fail_over();
            link.disconnect().await;
        }
        sleep(ASK_EVERY).await;
    }
}
