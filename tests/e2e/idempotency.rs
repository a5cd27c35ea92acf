//! Promise 2.

use api::{BeginRequest, FinishRequest, begin_response::Decision};
use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::support::*;

async fn shop() -> (Upstream, String) {
    let upstream = Upstream::start(&["refund", "order", "hasty"]).await;
    let policy = upstream.policy(
        "tools:
  refund: {upstream: shop, effect: write, returns: trusted, timeout: 60s, idempotency: {key: [id]}}
  order: {upstream: shop, effect: write, returns: trusted, timeout: 60s, idempotency: {keep: 3s}}
  hasty: {upstream: shop, effect: write, returns: trusted, timeout: 300ms}
  local: {effect: write, returns: trusted}
rules: [allow: {}]
approvals: {hold: 0s}
",
    );
    (upstream, policy)
}

async fn keyed(agent: &Agent, tool: &str, key: &str, arguments: Value) -> String {
    let params = json!({"name": tool, "arguments": arguments, "_meta": {"pawlgate/idempotency-key": key}});
    agent.request("tools/call", params).await.code().into()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_write_outlives_its_client_and_repeats_at_any_node_get_its_result() {
    let (upstream, policy) = shop().await;
    let cluster = cluster(&policy, 2);
    let (ann, arguments) = (agents(&cluster, "ann"), json!({"id": 7, "act": "wait"}));
    tokio::select! {
        _ = ann[0].call("refund", arguments.clone()) => panic!("it did not wait"),
        () = eventually("it is sent", async || upstream.calls().len() == 1) => {}
    }
    let repeats = join_all(ann.iter().cycle().take(10).map(|agent| agent.call("refund", arguments.clone())));
    let release = async {
        tokio::time::sleep(std::time::Duration::from_millis(500)).await;
        upstream.release();
    };
    assert!(
        tokio::join!(repeats, release)
            .0
            .iter()
            .all(|answer| answer.sentence() == "done" && answer.json["id"] == "mine")
    );
    assert_eq!(
        ann[1].of_era(Era::Modern).call("refund", arguments.clone()).await.json["result"]["resultType"],
        "complete"
    );
    assert_eq!(agents(&cluster, "bob")[0].code("refund", arguments.clone()).await, "idempotency_conflict");
    assert_eq!(ann[0].code("refund", json!({"id": "7"})).await, "idempotency_conflict");
    assert_eq!(ann[0].code("refund", json!({})).await, "invalid_arguments");
    assert_eq!(upstream.calls().len(), 1);
    let other = Agent::new(&cluster.enforcers[0], &cluster.pawlgate.token("ann", "--tenant other"));
    assert_eq!((other.code("refund", arguments).await.as_str(), upstream.calls().len()), ("ok", 2));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_callers_key_is_their_own_and_is_passed_on_and_kept_for_a_while() {
    let (upstream, policy) = shop().await;
    let solo = Solo::start(&policy);
    let (ann, bob) = (solo.agent("ann", ""), solo.agent("bob", ""));
    for agent in [&ann, &ann.in_conversation("later"), &bob] {
        assert_eq!(keyed(agent, "hasty", "k1", json!({"n": 1})).await, "ok");
    }
    let sent: Vec<_> =
        upstream.calls().iter().map(|call| call.headers["idempotency-key"].to_str().unwrap().to_owned()).collect();
    assert!(sent.len() == 2 && sent[0] != sent[1] && sent[0].starts_with("k1."), "{sent:?}");
    let body = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "hasty"}}).to_string();
    assert_eq!(ann.send(body, &[("idempotency-key", "k1")]).await.code(), "idempotency_conflict");
    assert_eq!(keyed(&ann, "order", "k1", json!({"act": "reject"})).await, "upstream_failed");
    assert_eq!(keyed(&ann, "order", "k1", json!({})).await, "ok", "a write that was turned away frees its key");
    eventually("the key is forgotten", async || keyed(&ann, "order", "k1", json!({"n": 2})).await == "ok").await;

    let begin = BeginRequest { tool: "local".into(), idempotency_key: "k".into(), ..Default::default() };
    let Some(Decision::Permit(permit)) = ann.grpc().begin(begin.clone()).await.unwrap().into_inner().decision else {
        panic!()
    };
    ann.grpc()
        .finish(FinishRequest { abandoned: false, permit: permit.permit, result: "paid".into(), is_error: false })
        .await
        .unwrap();
    let repeat = ann.grpc().begin(begin).await.unwrap().into_inner().decision;
    assert!(matches!(&repeat, Some(Decision::Result(result)) if result.json == "paid"), "{repeat:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_write_whose_reply_was_lost_is_sent_again_only_with_approval() {
    let (upstream, policy) = shop().await;
    let cluster = cluster(&policy, 1);
    let solo = Solo::start(&policy);
    for (pawlgate, ann) in
        [(&cluster.pawlgate, agents(&cluster, "ann").remove(0)), (&solo.pawlgate, solo.agent("ann", ""))]
    {
        for (key, retry_key) in [("k", "k"), ("", ""), ("a", ""), ("", "b"), ("c", "d")] {
            let (before, arguments) = (upstream.calls().len(), json!({"act": "wait"}));
            let ann = ann.in_conversation(&format!("{key} to {retry_key}."));
            assert_eq!(keyed(&ann, "hasty", key, arguments.clone()).await, "outcome_unknown");
            assert_eq!(keyed(&ann, "hasty", retry_key, arguments.clone()).await, "approval_pending");
            let request = &pawlgate.json(&["approvals", "list"])[0];
            assert_contains(&request["why"].to_string(), "may have taken effect");
            assert_eq!(upstream.calls().len(), before + 1);
            pawlgate.run(&["approvals", "approve", request["id"].as_str().unwrap()]).unwrap();
            keyed(&ann, "hasty", retry_key, arguments).await;
            assert_eq!(upstream.calls().len(), before + 2);
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn keys_and_slots_work_on_a_redis_cluster() {
    let (upstream, policy) = shop().await;
    let redis = testbed::RedisCluster::start().unwrap();
    let policy =
        format!("{policy}limits: {{one: {{concurrent: 1, queue: {{wait: 50s}}}}, all: {{calls: 100, window: 1h}}}}\n");
    let solo = Solo::start_with(pawlgate(), &policy, &["--redis", &redis.url]);
    let ann = solo.agent("ann", "");
    let calls = (0..12)
        .map(async |n| ann.in_conversation(&n.to_string()).code_with_retries("refund", json!({"id": n % 3})).await);
    assert_eq!(join_all(calls).await, ["ok"; 12]);
    // Without slots, a repeat is first refused by the ledger, and then asks it again.
    solo.pawlgate.apply(&policy.replace("one: {concurrent: 1, queue: {wait: 50s}}, ", "")).unwrap();
    assert_eq!(ann.code_with_retries("refund", json!({"id": 1})).await, "ok");
    assert_eq!(upstream.calls().len(), 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_write_that_became_a_task_keeps_its_key() {
    let (upstream, policy) = shop().await;
    let solo = Solo::start(&policy);
    let ann = solo.agent("ann", "").of_era(Era::Modern);
    for _ in 0..2 {
        assert_eq!(ann.call("refund", json!({"id": 1, "act": "task"})).await.json["result"]["taskId"], "t1");
    }
    assert_eq!(upstream.calls().len(), 1);
}
