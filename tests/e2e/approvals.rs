//! Promise 3.

use std::time::Duration;

use futures_util::future::join_all;
use serde_json::{Value, json};
use testbed::Pawlgate;

use crate::support::*;

async fn shop(tool: &str, rest: &str) -> (Upstream, String) {
    let upstream = Upstream::start(&["refund"]).await;
    let policy = upstream
        .policy(&format!("tools:\n  refund: {{upstream: shop, effect: write, returns: trusted, {tool}}}\n{rest}"));
    (upstream, policy)
}

const BRIEF: &str = "rules: [allow: {}]\napprovals: {hold: 0s}\n";
const PATIENT: &str = "rules: [allow: {}]\napprovals: {hold: 50s}\n";

async fn the_pending(pawlgate: &Pawlgate) -> String {
    eventually("a request is pending", async || pawlgate.column(&["approvals", "list"], "id")[0].is_string()).await;
    let ids = pawlgate.column(&["approvals", "list"], "id");
    assert_eq!(ids.as_array().unwrap().len(), 1);
    ids[0].as_str().unwrap().into()
}

fn call_later(agent: &Agent, arguments: Value) -> tokio::task::JoinHandle<String> {
    let agent = agent.clone();
    tokio::spawn(async move { agent.code("refund", arguments).await })
}

#[tokio::test(flavor = "multi_thread")]
async fn an_approval_survives_its_client_and_restarts_and_ten_racing_retries_run_it_once() {
    let (upstream, policy) = shop("approval: true", &PATIENT.replace("50s", "2s")).await;
    let mut cluster = cluster(&policy, 3);
    let ann = agents(&cluster, "ann");
    let first = call_later(&ann[0], json!({"id": 1, "amount": 5}));
    let id = the_pending(&cluster.pawlgate).await;
    first.abort();
    cluster.controls[0].process.kill();
    eventually("it is refused", async || ann[1].code("refund", json!({"id": 2})).await == "unavailable").await;
    cluster.controls[0].restart().unwrap();
    cluster.enforcers[0].restart().unwrap();
    eventually("all are back", async || {
        cluster.pawlgate.column(&["nodes", "list"], "state") == json!(["live", "live", "live"])
    })
    .await;
    cluster.pawlgate.run(&["approvals", "approve", &id]).unwrap();
    tokio::time::sleep(Duration::from_millis(300)).await;
    assert!(upstream.calls().is_empty(), "it ran unattended");

    let ann = agents(&cluster, "ann");
    let codes =
        join_all(ann.iter().cycle().take(10).map(|agent| agent.code("refund", json!({"amount": 5.0, "id": 1})))).await;
    assert_eq!((codes.iter().filter(|code| *code == "ok").count(), upstream.calls().len()), (1, 1), "{codes:?}");
    assert!(cluster.pawlgate.export().iter().any(|call| call["approval_id"] == *id && call["code"].is_null()));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_held_call_gets_progress_and_is_checked_again_when_it_is_released() {
    let (upstream, policy) = shop("approval: {when: args.amount > 100}", PATIENT).await;
    let solo = Solo::start(&policy);
    let (ann, pawlgate) = (solo.agent("ann", "").in_conversation("c"), &solo.pawlgate);
    assert_eq!(ann.code("refund", json!({"amount": 100})).await, "ok");
    assert_eq!(ann.code("refund", json!({})).await, "not_allowed");
    let params = json!({"name": "refund", "arguments": {"amount": 101}, "_meta": {"progressToken": 7, "pawlgate/reason": "broken\nlamp"}});
    let held = tokio::spawn({
        let ann = ann.clone();
        async move { ann.request("tools/call", params).await.text }
    });
    let id = the_pending(pawlgate).await;
    let shown = pawlgate.run(&["approvals", "show", &id]).unwrap();
    for part in [r#"{"amount":101}"#, "ann of acme", r"broken\nlamp", "when args.amount > 100", r#"{"amount":100}"#] {
        assert_contains(&shown, part);
    }
    pawlgate.run(&["approvals", "approve", &id, "--reason", "fine"]).unwrap();
    let events = held.await.unwrap();
    assert!(events.contains("notifications/progress") && events.contains("done"), "{events}");
    assert_eq!(pawlgate.json(&["approvals", "show", &id])["votes"][0]["reason"], "fine");

    let held = call_later(&ann, json!({"amount": 101}));
    let (first, id) = (id, the_pending(pawlgate).await);
    assert_eq!(pawlgate.column(&["approvals", "list"], "repeats"), json!([first]));
    pawlgate.run(&["halt", "--tool", "refund"]).unwrap();
    pawlgate.run(&["approvals", "approve", &id]).unwrap();
    assert_eq!((held.await.unwrap().as_str(), upstream.calls().len()), ("halted", 2));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_approval_is_bound_and_only_the_right_people_decide_it() {
    let rest = "rules: [allow: {}, approve: {roles: [trainee], by: leads}]\napprovals: {hold: 0s}\nlimits: {one: {calls: 1, window: 1h}}\n";
    let (upstream, policy) = shop("approval: {by: finance}", rest).await;
    let solo = Solo::start(&policy);
    let (ann, pawlgate) = (solo.agent("ann", "--role trainee"), &solo.pawlgate);
    assert_eq!(ann.code("refund", json!({"id": 1})).await, "approval_pending");
    let id = the_pending(pawlgate).await;
    let add = |words: &str| pawlgate.run(&[vec!["operators", "add"], words.split(' ').collect()].concat()).unwrap();
    let refused = |token: &str| pawlgate.error(&["approvals", "approve", &id, "--admin-token", token]);
    assert_contains(&refused(&ann.token), "admin token");
    assert_contains(&refused(&add("ann --role admin")), "their own");
    assert_contains(&refused(&add("v --role operator --group finance")), "cannot decide");
    assert_contains(&refused(&add("w --role approver --group sales")), "cannot decide");
    assert_contains(&refused(&add("x --role admin --tenant other")), "no such request");
    for (approver, state) in
        [("f --role approver --group finance", "pending"), ("l --role approver --group leads", "approved")]
    {
        assert_eq!(pawlgate.json(&["approvals", "approve", &id, "--admin-token", &add(approver)])["state"], state);
    }
    for (agent, id) in [(solo.agent("bob", "--role trainee"), 1), (ann.in_conversation("other"), 1), (ann.clone(), 2)] {
        assert_eq!(agent.code("refund", json!({"id": id})).await, "approval_pending");
    }
    assert_eq!(ann.code("refund", json!({"id": 1})).await, "ok", "waiting must spend nothing");
    assert_eq!(upstream.arguments(), [json!({"id": 1})]);
}

#[tokio::test(flavor = "multi_thread")]
async fn denial_and_expiry_reach_the_model_and_pending_requests_are_capped() {
    let settings = "hold: 0s, max_pending_per_conversation: 2, max_pending_per_user: 3";
    let (upstream, policy) = shop("approval: true", &BRIEF.replace("hold: 0s", settings)).await;
    let solo = Solo::start(&policy);
    let ann = solo.agent("ann", "");
    let id = ann.call("refund", json!({})).await.refusal()["approval_id"].as_str().unwrap().to_owned();
    solo.pawlgate.run(&["approvals", "deny", &id, "--reason", "not our order"]).unwrap();
    let denied = ann.call("refund", json!({})).await;
    assert_eq!(denied.code(), "approval_denied");
    assert_contains(denied.sentence(), "not our order");
    assert_contains(&solo.pawlgate.error(&["approvals", "approve", &id]), "denied");
    for (conversation, pending) in [("a", 2), ("b", 1)] {
        let ann = ann.in_conversation(conversation);
        let codes = join_all((0..8).map(|id| ann.code("refund", json!({"id": id})))).await;
        assert_eq!(codes.iter().filter(|code| *code == "approval_pending").count(), pending, "{codes:?}");
    }
    let hasty = Solo::start(&policy.replace("hold: 0s", "hold: 50s, expire: 1s"));
    assert_eq!(hasty.agent("ann", "").code("refund", json!({})).await, "approval_denied");
    assert!(upstream.calls().is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn with_dispatch_on_approval_an_enforcer_sends_the_call_once_and_a_retry_gets_the_outcome() {
    let (upstream, policy) = shop("approval: {dispatch: on_approval}, max_calls_per_conversation: 1", BRIEF).await;
    let cluster = cluster_with(pawlgate(), 3, &policy, 3);
    let ann = agents(&cluster, "ann");
    assert_eq!(ann[0].code("refund", json!({"password": "hunter2"})).await, "approval_pending");
    let id = the_pending(&cluster.pawlgate).await;
    cluster.pawlgate.run(&["approvals", "approve", &id]).unwrap();
    eventually("it has run", async || cluster.pawlgate.json(&["approvals", "show", &id])["outcome"] == "ok").await;
    for agent in &ann {
        assert_eq!(agent.call("refund", json!({"password": "hunter2"})).await.sentence(), "done");
    }
    assert_eq!(upstream.arguments(), [json!({"password": "hunter2"})]);
    assert!(cluster.pawlgate.export().iter().any(|call| call["door"] == "approval" && call["user"] == "ann"));
}

#[tokio::test(flavor = "multi_thread")]
async fn with_by_self_the_user_confirms_through_elicitation_in_either_era() {
    let (upstream, policy) = shop("approval: {by: self}", BRIEF).await;
    let solo = Solo::start(&policy);
    let (ann, bob) = (solo.agent("ann", ""), solo.agent("bob", ""));
    let modern = async |agent: &Agent, id: u32, state: &Value, action: &str| {
        let meta = json!({"io.modelcontextprotocol/protocolVersion": "2026-07-28", "io.modelcontextprotocol/clientCapabilities": {"elicitation": {}}});
        let mut params = json!({"name": "refund", "arguments": {"id": id}, "_meta": meta});
        if state.is_string() {
            (params["requestState"], params["inputResponses"]) =
                (state.clone(), json!({"pawlgate-approval": {"action": action}}));
        }
        let headers = [("mcp-protocol-version", "2026-07-28"), ("mcp-method", "tools/call"), ("mcp-name", "refund")];
        agent
            .send(json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}).to_string(), &headers)
            .await
    };
    for (id, action, code) in [(1, "decline", "approval_denied"), (2, "accept", "ok")] {
        let state = modern(&ann, id, &Value::Null, "").await.json["result"]["requestState"].clone();
        assert_contains(
            &solo.pawlgate.error(&[
                "approvals",
                "approve",
                solo.pawlgate
                    .column(&["approvals", "list", "--all"], "id")
                    .as_array()
                    .unwrap()
                    .last()
                    .unwrap()
                    .as_str()
                    .unwrap(),
            ]),
            "the user who asked",
        );
        assert_eq!(modern(&bob, id, &state, "accept").await.json["error"]["code"], -32602);
        assert_eq!(modern(&ann, id, &state, action).await.code(), code);
    }
    assert!(!upstream.calls()[0].text.contains("requestState"));

    let message = |method: &str, params: Value| {
        json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).to_string()
    };
    let opened =
        ann.post(message("initialize", json!({"capabilities": {"elicitation": {}}})), &[]).send().await.unwrap();
    let session = [("mcp-session-id", opened.headers()["mcp-session-id"].to_str().unwrap())];
    let mut events = ann
        .post(message("tools/call", json!({"name": "refund", "arguments": {"id": 3}})), &session)
        .send()
        .await
        .unwrap();
    let event = String::from_utf8(events.chunk().await.unwrap().unwrap().into()).unwrap();
    let asked: Value = serde_json::from_str(event.split_once("data: ").unwrap().1).unwrap();
    assert_eq!(asked["method"], "elicitation/create");
    ann.send(json!({"jsonrpc": "2.0", "id": asked["id"], "result": {"action": "accept"}}).to_string(), &session).await;
    assert_contains(&events.text().await.unwrap(), "done");
    assert_eq!(upstream.arguments(), [json!({"id": 2}), json!({"id": 3})]);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_watch_tells_of_each_request_and_decision() {
    let (_upstream, policy) = shop("approval: true", BRIEF).await;
    let solo = Solo::start(&policy);
    let saved: Value =
        serde_json::from_slice(&std::fs::read(solo.pawlgate.path(".pawlgate/admin.json")).unwrap()).unwrap();
    let watch = http().post(format!("{}/api/v1/watch-approvals", saved["control"].as_str().unwrap()));
    let mut lines = watch.bearer_auth(saved["token"].as_str().unwrap()).send().await.unwrap();
    let mut next =
        async || serde_json::from_slice::<Value>(&lines.chunk().await.unwrap().unwrap()).unwrap()["approval"].clone();
    solo.agent("ann", "").call("refund", json!({})).await;
    solo.pawlgate.run(&["approvals", "deny", next().await["id"].as_str().unwrap()]).unwrap();
    assert_eq!(next().await["state"], "denied");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_held_call_runs_under_the_policy_of_its_release() {
    let (upstream, policy) = shop("approval: true", PATIENT).await;
    let cluster = cluster(&policy, 1);
    let held = call_later(&agents(&cluster, "ann")[0], json!({}));
    let id = the_pending(&cluster.pawlgate).await;
    cluster.pawlgate.apply(&policy.replace("allow: {}", "allow: {roles: [lead]}")).unwrap();
    cluster.pawlgate.run(&["approvals", "approve", &id]).unwrap();
    assert_eq!((held.await.unwrap().as_str(), upstream.calls().len()), ("not_allowed", 0));
}
