//! Redis that loses replies, freezes, dies or would evict.

use serde_json::json;
use testbed::Redis;

use crate::support::*;

const THREE_CALLS: &str = "limits:\n  cap: {calls: 3, window: 1h}\n";

/// Calls until the quota is spent, and returns how many calls the upstream has then had.
async fn spend_all(agent: &Agent, upstream: &Upstream) -> usize {
    for n in 100..110 {
        agent.code_with_retries("write", json!({"n": n})).await;
    }
    upstream.calls().len()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_step_whose_reply_is_lost_counts_once() {
    let (upstream, redis) = (Upstream::start(&["write"]).await, Redis::start(&[]).unwrap());
    let proxy = Proxy::start(redis.port).await;
    let solo = Solo::start_with(pawlgate(), &upstream.open_policy(THREE_CALLS), &["--redis", &proxy.url]);
    let agent = solo.agent("ann", "");

    proxy.lose_replies(1);
    assert_eq!(agent.code_with_retries("write", json!({"n": 1})).await, "ok");
    assert!(proxy.has_lost_them());
    assert_eq!(spend_all(&agent, &upstream).await, 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_step_that_was_applied_and_never_answered_is_refunded() {
    let (upstream, redis) = (Upstream::start(&["write"]).await, Redis::start(&[]).unwrap());
    let proxy = Proxy::start(redis.port).await;
    let solo = Solo::start_with(pawlgate(), &upstream.open_policy(THREE_CALLS), &["--redis", &proxy.url]);
    let agent = solo.agent("ann", "");

    // The step, its retry, and the first try of its undo.
    proxy.lose_replies(3);
    assert_eq!(agent.code("write", json!({"n": 1})).await, "unavailable");
    eventually("the undo is under way", async || proxy.has_lost_them()).await;
    assert_eq!(spend_all(&agent, &upstream).await, 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn calls_refused_while_redis_was_frozen_spend_nothing() {
    let (upstream, mut redis) = (Upstream::start(&["write"]).await, Redis::start(&[]).unwrap());
    let solo = Solo::start_with(pawlgate(), &upstream.open_policy(THREE_CALLS), &["--redis", &redis.url]);
    let agent = solo.agent("ann", "");
    assert_eq!(agent.code_with_retries("write", json!({})).await, "ok");

    redis.process.freeze();
    for n in 0..4 {
        let answer = agent.call("write", json!({"n": n})).await;
        assert_eq!((answer.code(), &answer.refusal()["retryable"]), ("unavailable", &json!(true)));
    }
    eventually("the node is unready", async || !solo.node.is_ready()).await;
    redis.process.thaw();
    eventually("the node is ready", async || solo.node.is_ready()).await;

    eventually("the undos have landed", async || {
        spend_all(&agent.in_conversation(&fastrand::u64(..).to_string()), &upstream).await >= 3
    })
    .await;
    assert_eq!(upstream.calls().len(), 3);
    assert_eq!(solo.node.process.log().matches("until the ledger is back").count(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_slow_redis_is_logged_once_and_with_allow_reads_trusted_reads_go_on() {
    let (upstream, redis) = (Upstream::start(&["look", "fetch", "write"]).await, Redis::start(&[]).unwrap());
    let policy = "tools:
  look: {upstream: shop, effect: read, returns: trusted}
  fetch: {upstream: shop, effect: read}
  write: {upstream: shop, effect: write, returns: trusted}
rules: [allow: {}]
limits: {cap: {tools: [look], calls: 3, window: 1h}, slots: {concurrent: 5}}
on_ledger_outage: allow_reads";
    let proxy = Proxy::start(redis.port).await;
    let solo = Solo::start_with(pawlgate(), &upstream.policy(policy), &["--redis", &proxy.url]);
    let (agent, lines) = (solo.agent("ann", ""), || solo.node.process.log().lines().count());
    assert_eq!(agent.code_with_retries("write", json!({})).await, "ok");

    let before = lines();
    proxy.set(Flow::Slow(std::time::Duration::from_millis(700)));
    let mut codes = Vec::new();
    for (n, tool) in ["look", "look", "look", "look"].into_iter().chain(["fetch", "write"].repeat(10)).enumerate() {
        codes.push(agent.code(tool, json!({"n": n})).await);
    }
    assert_eq!(codes, [["ok", "ok", "ok", "quota_exceeded"].as_slice(), &["unavailable"; 20]].concat());
    assert!(solo.node.is_ready());
    proxy.set(Flow::Open);
    eventually("writes run again", async || agent.code("write", json!({"n": "last"})).await == "ok").await;
    assert_eq!(upstream.calls().len(), 5);
    assert!(lines() - before <= 6, "{}", solo.node.process.log());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_full_redis_is_down_until_it_has_room() {
    let (upstream, redis) = (Upstream::start(&["write"]).await, Redis::start(&[]).unwrap());
    let solo = Solo::start_with(pawlgate(), &upstream.open_policy(THREE_CALLS), &["--redis", &redis.url]);
    let agent = solo.agent("ann", "");
    redis.query::<()>("CONFIG SET maxmemory 1").unwrap();
    for n in 0..10 {
        assert_eq!((agent.code("write", json!({"n": n})).await.as_str(), solo.node.is_ready()), ("unavailable", false));
        tokio::time::sleep(std::time::Duration::from_millis(100)).await;
    }
    assert_eq!(solo.node.process.log().matches("OOM").count(), 1);
    redis.query::<()>("CONFIG SET maxmemory 0").unwrap();
    assert_eq!(spend_all(&agent, &upstream).await, 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_window_runs_on_the_clock_of_redis() {
    let (upstream, redis) = (Upstream::start(&["write"]).await, Redis::start(&[]).unwrap());
    let policy = upstream.open_policy("limits:\n  cap: {calls: 1, window: 2s}\n");
    let solo = Solo::start_with(pawlgate(), &policy, &["--redis", &redis.url]);
    let (agent, began) = (solo.agent("ann", ""), std::time::Instant::now());
    assert_eq!(agent.code_with_retries("write", json!({})).await, "ok");
    eventually("the window has room", async || agent.code("write", json!({})).await == "ok").await;
    assert!(began.elapsed().as_secs() >= 2);
}

#[test]
fn an_enforcer_will_not_start_on_a_redis_that_evicts_or_refuses_it() {
    let pawlgate = pawlgate();
    std::fs::write(pawlgate.path("policy.yaml"), "tools: {a: {effect: read}}\nrules: []").unwrap();
    for (settings, cause) in [
        (["--maxmemory-policy", "allkeys-lru"], "set it to `noeviction`"),
        (["--requirepass", "x"], "refused the credentials"),
    ] {
        let redis = Redis::start(&settings).unwrap();
        assert_contains(
            &pawlgate.error(&[
                "run",
                "policy.yaml",
                "--listen=127.0.0.1:0",
                "--admin-listen=127.0.0.1:0",
                "--redis",
                &redis.url,
            ]),
            cause,
        );
    }
}
