use futures_util::future::join_all;
use serde_json::json;
use testbed::Cluster;

use crate::support::*;

/// Each call in a conversation of its own, so that loop detection stays out of it.
async fn call(agent: &Agent, tool: &str, act: &str) -> String {
    agent.in_conversation(&fastrand::u64(..).to_string()).code_with_retries(tool, json!({"act": act})).await
}

/// Until the breaker refuses. Returns how many calls that took.
async fn fail_until_open(agents: &[Agent], tool: &str, act: &str) -> usize {
    for (calls, agent) in agents.iter().cycle().take(2000).enumerate() {
        if call(agent, tool, act).await == "breaker_open" {
            return calls;
        }
    }
    panic!("the breaker of {tool} never opened")
}

async fn all_see(agents: &[Agent], tool: &str, expected: &str) {
    join_all(agents.iter().map(|agent| agent.sees(tool, expected))).await;
}

async fn reaches(cluster: &Cluster, state: &str) {
    eventually(&format!("the breaker is {state}"), async || {
        cluster.pawlgate.column(&["breakers"], "state") == json!([state])
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_breaker_opens_on_the_sum_of_all_nodes_and_is_probed_fleet_wide() {
    let upstream = Upstream::start(&["a", "b"]).await;
    let cluster = cluster_with(pawlgate(), 3, &upstream.open_policy("breaker: {min_calls: 9, cool_down: 2s}"), 3);
    let users: Vec<_> = ["ann", "bob", "cat"].iter().flat_map(|user| agents(&cluster, user)).collect();
    // No node sees enough to open it alone.
    for agent in &users {
        assert_eq!(call(agent, "a", "crash").await, "upstream_failed");
    }
    all_see(&users, "a", "breaker_open").await;
    assert_eq!(
        (call(&users[0], "b", "ok").await, cluster.pawlgate.column(&["breakers"], "cause")),
        ("ok".into(), json!(["9 of 9 calls failed"]))
    );

    // Two users' failed probes open it again.
    reaches(&cluster, "half_open").await;
    all_see(&users, "a", "ok").await;
    for user in [&users[0], &users[3]] {
        assert_eq!(call(user, "a", "crash").await, "upstream_failed");
    }
    all_see(&users, "a", "breaker_open").await;
    all_see(&users, "a", "ok").await;

    let before = upstream.calls().len();
    let mut probing: tokio::task::JoinSet<_> =
        users.iter().cloned().map(|agent| async move { call(&agent, "a", "wait").await }).collect();
    for _ in 0..6 {
        assert_eq!(probing.join_next().await.unwrap().unwrap(), "breaker_open");
    }
    upstream.release();
    assert_eq!((probing.join_all().await, upstream.calls().len() - before), (vec!["ok".to_owned(); 3], 3));
    reaches(&cluster, "closed").await;
    all_see(&users, "a", "ok").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn error_results_and_one_users_failures_leave_it_closed() {
    let upstream = Upstream::start(&["lookup", "strict", "provoked", "broken"]).await;
    let policy = "tools:
  '*': {upstream: shop, effect: read}
  strict: {upstream: shop, effect: read, breaker: {count_errors: true}}
rules: [allow: {}]";
    let solo = Solo::start(&upstream.policy(policy));
    let users = ["ann", "bob", "cat"].map(|user| solo.agent(user, ""));
    for round in 0..60 {
        let act = ["ok", "error"][round % 2];
        assert_eq!(call(&users[round % 3], "lookup", act).await, act);
        assert_eq!(call(&users[0], "strict", "error").await, "error");
    }
    assert!(fail_until_open(&users, "broken", "error").await >= 20);
    assert_eq!(solo.pawlgate.column(&["breakers"], "tool"), json!(["broken"]));
    fail_until_open(&users[1..], "strict", "error").await;

    fail_until_open(&users[..1], "provoked", "crash").await;
    assert_eq!(call(&users[1], "provoked", "ok").await, "ok");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_limit_or_an_operator_can_open_it() {
    let upstream = Upstream::start(&["a", "b"]).await;
    let cluster = cluster(
        &upstream
            .open_policy("limits: {storm: {tools: [a], per: [user], calls: 2, window: 1h, on_exceed: open_breaker}}"),
        2,
    );
    let (ann, bob, pawlgate) = (agents(&cluster, "ann"), agents(&cluster, "bob"), &cluster.pawlgate);
    assert_eq!(
        [call(&ann[0], "a", "").await, call(&ann[0], "a", "").await, call(&ann[0], "a", "").await],
        ["ok", "ok", "quota_exceeded"]
    );
    all_see(&bob, "a", "breaker_open").await;
    let answer = bob[1].call("a", json!({})).await;
    assert!(answer.refusal()["retryable"] == true && answer.refusal()["retry_after_ms"].as_u64().unwrap() > 200_000);

    pawlgate.run(&["breakers", "open", "b", "--reason", "maintenance"]).unwrap();
    assert_eq!(
        pawlgate.column(&["breakers"], "cause"),
        json!(["the limit `storm` was exceeded", "opened by admin: maintenance"])
    );
    pawlgate.run(&["breakers", "reset", "a"]).unwrap();
    for agent in &bob {
        assert_eq!([call(agent, "a", "").await, call(agent, "b", "").await], ["ok", "breaker_open"]);
    }
    assert_contains(
        &pawlgate.run(&["audit", "changes"]).unwrap(),
        "`a` of `default` is open: the limit `storm` was exceeded",
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn an_enforcer_that_is_cut_off_trips_and_probes_by_itself() {
    let upstream = Upstream::start(&["a", "b", "held"]).await;
    let mut cluster = cluster(
        &upstream
            .open_policy("breaker: {min_calls: 5}")
            .replace("tools:\n", "tools:\n  a: {upstream: shop, effect: write, breaker: {cool_down: 1s}}\n"),
        1,
    );
    let agent = [agents(&cluster, "ann"), agents(&cluster, "bob")].concat();
    cluster.pawlgate.run(&["breakers", "open", "held"]).unwrap();
    cluster.controls[0].process.kill();

    assert!(fail_until_open(&agent, "a", "crash").await >= 5);
    // Far more calls than probes get through once it has closed.
    let mut passed = 0;
    eventually("it has closed", async || {
        passed += u32::from(call(&agent[0], "a", "ok").await == "ok");
        passed == 10
    })
    .await;
    assert_eq!(agent[0].check("held").await, "breaker_open");

    // Back in touch, it follows the cluster, where operators can see and reset what it does.
    fail_until_open(&agent, "b", "crash").await;
    cluster.controls[0].restart().unwrap();
    agent[0].sees("b", "ok").await;
}
