//! `concurrent` limits, their queues, and shedding.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use ledger::{Digest, Key, Ledger, NoSlot, Wanted};
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::sleep;

use crate::support::*;

fn wanted(user: &str, priority: u64) -> Wanted {
    let key = Key { tag: Digest::of(&["t"]), name: Digest::of(&["slots"]) };
    Wanted { key, max: 1, queue_size: 5, wait: Duration::from_secs(60), priority, user: Digest::of(&[user]) }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_queue_goes_by_priority_then_in_turns_and_a_cancelled_call_leaves_nothing() {
    let redis = testbed::Redis::start(&[]).unwrap();
    for ledger in [Ledger::local(None, None).unwrap(), Ledger::redis(&redis.url, &[], None, None).unwrap()] {
        eventually("it is up", async || ledger.check().await.is_ok()).await;
        for micros in 0..100 {
            drop(tokio::time::timeout(Duration::from_micros(micros * 10), ledger.slot(wanted("ann", 0))).await);
        }
        let (first, order) = (ledger.slot(wanted("ann", 0)).await.unwrap(), Arc::new(Mutex::new(String::new())));
        let hasty = Wanted { wait: Duration::from_millis(50), ..wanted("ann", 0) };
        assert_eq!(ledger.slot(hasty).await.err(), Some(NoSlot::TimedOut));
        let mut waiters = Vec::new();
        for (user, priority) in [("a", 0), ("a", 0), ("a", 0), ("a", 0), ("a", 0), ("a", 0), ("b", 0), ("v", 1)] {
            let (ledger, order) = (ledger.clone(), Arc::clone(&order));
            waiters.push(tokio::spawn(async move {
                ledger.slot(wanted(user, priority)).await.map(|_slot| order.lock().push_str(user))
            }));
            sleep(Duration::from_millis(150)).await;
        }
        drop(first);
        let full = join_all(waiters).await.into_iter().filter(|ended| matches!(ended, Ok(Err(NoSlot::Full)))).count();
        assert_eq!((order.lock().as_str(), full), ("vaaba", 3));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn slots_hold_across_nodes_and_a_dead_nodes_come_back() {
    let upstream = Upstream::start(&["t"]).await;
    let limits =
        r#"limits: {two: {concurrent: 2, queue: {size: 6, wait: 50s, priority: '"vip" in caller.roles ? 1 : 0'}}}"#;
    let mut cluster = cluster(&upstream.open_policy(limits), 3);
    let ann = agents(&cluster, "ann");
    let doomed = [1, 2].map(|n| {
        let body = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "t", "arguments": {"act": "wait", "n": n}}});
        tokio::spawn(ann[0].post(body.to_string(), &[]).send())
    });
    eventually("both slots are taken", async || upstream.calls().len() == 2).await;
    let waiting = join_all((3..11).map(|n| ann[1 + n % 2].code("t", json!({"n": n}))));
    let kill = async {
        sleep(Duration::from_secs(2)).await;
        assert_eq!(upstream.calls().len(), 2);
        cluster.enforcers[0].process.kill();
    };
    let mut codes = tokio::join!(waiting, kill).0;
    codes.sort();
    assert_eq!(codes, [["ok"; 6].as_slice(), &["rate_limited"; 2]].concat());
    drop(doomed);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_wait_ends_in_time_spends_nothing_and_a_permit_holds_its_slot_until_it_is_finished() {
    let upstream = Upstream::start(&["t"]).await;
    let solo = Solo::start(
        &upstream.open_policy("limits: {one: {concurrent: 1, queue: {wait: 200ms}}, two: {calls: 2, window: 1h}}\n"),
    );
    let ann = solo.agent("ann", "");
    let begun =
        ann.grpc().begin(api::BeginRequest { tool: "t".into(), ..Default::default() }).await.unwrap().into_inner();
    let Some(api::begin_response::Decision::Permit(api::Permit { permit, .. })) = begun.decision else { panic!() };
    let late = ann.call("t", json!({})).await;
    assert_eq!((late.code(), &late.refusal()["retryable"]), ("queue_timeout", &json!(true)));
    ann.grpc().finish(api::FinishRequest { permit, ..Default::default() }).await.unwrap();
    assert_eq!(ann.code("t", json!({})).await, "ok");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_flood_is_shed_and_leaves_room_for_others() {
    let upstream = Upstream::start(&["t"]).await;
    let solo = Solo::start_with(pawlgate(), &upstream.open_policy(""), &["--max-calls=8"]);
    let (ann, bob) = (solo.agent("ann", ""), solo.agent("bob", ""));
    let flood = join_all((0..20).map(|n| ann.call("t", json!({"act": "wait", "n": n}))));
    let other = async {
        eventually("the flood is in", async || solo.pawlgate.export().len() == 20).await;
        (bob.code("t", json!({})).await, upstream.release()).0
    };
    let (flood, other) = tokio::join!(flood, other);
    let pauses: Vec<_> = flood.iter().filter_map(|answer| answer.refusal()["retry_after_ms"].as_u64()).collect();
    assert_eq!((other.as_str(), pauses.len()), ("ok", 16));
    assert!(pauses.iter().any(|&pause| pause != pauses[0]));
}
