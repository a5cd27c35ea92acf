//! Deadlines, retries and fallbacks.

use futures_util::future::join_all;
use serde_json::json;

use crate::support::*;

const REST: &str = "rules: [allow: {}]\nbreaker: {min_calls: 100000}\n";

#[tokio::test(flavor = "multi_thread")]
async fn reads_are_retried_within_a_budget_and_writes_that_left_are_not() {
    let upstream = Upstream::start(&["read", "once", "write"]).await;
    let tools = "tools:
  read: {upstream: shop, effect: read, returns: trusted, poll: true}
  once: {upstream: shop, effect: read, returns: trusted, retries: 0}
  write: {upstream: shop, effect: write, returns: trusted}\n";
    let solo = Solo::start(&upstream.policy(&format!("{tools}{REST}")));
    let ann = solo.agent("ann", "");
    for (tool, in_all) in [("read", 3), ("once", 4), ("write", 5)] {
        let answer = ann.call(tool, json!({"act": "crash"})).await;
        assert_eq!((answer.code(), upstream.calls().len()), ("upstream_failed", in_all));
        assert!(!answer.text.contains("db.internal") && !answer.text.contains("127.0.0.1"));
    }
    join_all((0..200).map(|_| ann.code("read", json!({"act": "crash"})))).await;
    assert!(upstream.calls().len() < 450, "200 calls became {}", upstream.calls().len());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_write_that_never_left_is_tried_until_its_server_is_back() {
    let upstream = Upstream::start(&["write"]).await;
    let tools = "tools: {write: {upstream: shop, effect: write, returns: trusted, retries: 10, timeout: 60s}}\n";
    let cluster = cluster(&upstream.policy(&format!("{tools}{REST}")), 1);
    let (ann, port) = (agents(&cluster, "ann").remove(0), testbed::free_port());
    assert_eq!(ann.code("write", json!({})).await, "ok");
    cluster
        .pawlgate
        .apply(&upstream.policy(&format!("{tools}{REST}")).replace(&upstream.port.to_string(), &port.to_string()))
        .unwrap();
    let late = async {
        tokio::time::sleep(std::time::Duration::from_millis(500)).await;
        Upstream::start_at(Era::Modern, port, &["write"]).await
    };
    let (code, late) = tokio::join!(ann.code("write", json!({})), late);
    assert_eq!((code.as_str(), late.calls().len()), ("ok", 1));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_fallback_answers_for_a_tool_that_fails_or_is_paused_and_passes_the_pipeline() {
    let upstream = Upstream::start(&["live", "cached"]).await;
    let tools = "tools:
  live: {upstream: shop, effect: read, returns: trusted, retries: 0, fallback: cached}
  cached: {upstream: shop, effect: read, returns: trusted, set_args: {act: fine}, max_calls_per_conversation: 2}\n";
    let solo = Solo::start(&upstream.policy(&format!("{tools}{REST}")));
    let ann = solo.agent("ann", "");
    let answer = ann.call("live", json!({"act": "crash"})).await;
    assert_eq!((answer.code(), &answer.json["result"]["content"][1]["text"]), ("ok", &json!("done")));
    assert_contains(answer.sentence(), "the answer of `cached`");
    solo.pawlgate.run(&["breakers", "open", "live"]).unwrap();
    assert_eq!(ann.code("live", json!({})).await, "ok");
    assert_eq!(ann.code("live", json!({})).await, "breaker_open");
    assert_eq!(
        Vec::from_iter(upstream.calls().iter().map(|call| call.json["params"]["name"].clone())),
        ["live", "cached", "cached"]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_forty_second_tool_completes_and_keeps_its_slot_throughout() {
    let upstream = Upstream::start(&["slow"]).await;
    let cluster = cluster(&upstream.open_policy("limits: {one: {concurrent: 1}}\n"), 1);
    let ann = agents(&cluster, "ann").remove(0);
    let meanwhile = async {
        tokio::time::sleep(std::time::Duration::from_secs(40)).await;
        (ann.code("slow", json!({})).await, upstream.release()).0
    };
    assert_eq!(tokio::join!(ann.code("slow", json!({"act": "wait"})), meanwhile), ("ok".into(), "rate_limited".into()));
}
