use std::{fs, path::Path};

use serde_json::json;

use crate::support::*;

fn all_bytes(folder: &Path) -> Vec<u8> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { all_bytes(&path) } else { fs::read(path).unwrap_or_default() }).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn secrets_reach_the_tool_and_no_file_record_or_log() {
    let (upstream, mut pawlgate) = (Upstream::start(&["a"]).await, pawlgate());
    pawlgate
        .env
        .extend([("PAWLGATE_SECRET_SHOP".into(), "shop-key-1234".into()), ("PAWLGATE_LOG".into(), "debug".into())]);
    let policy = upstream.open_policy("").replace("/mcp\n", "/mcp\n    headers: {X-Key: '${secret:shop}'}\n");
    let solo = Solo::start_with(pawlgate, &policy, &[]);
    let (agent, github) = (solo.agent("ann", ""), format!("ghp_{}", "x1".repeat(18)));
    let arguments =
        json!({"login": {"password": "hunter2!"}, "note": format!("shop-key-1234 {github} {}", agent.token), "id": 7});

    assert_eq!(agent.code("a", arguments.clone()).await, "ok");
    assert_eq!(agent.in_conversation(&github).code("shop-key-1234", arguments.clone()).await, "not_allowed");
    let repeated = r#"{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"a","arguments":{"pwd":"hunter2!","pwd":1}}}"#;
    assert_eq!(agent.send(repeated, &[]).await.code(), "invalid_arguments");
    assert_eq!(upstream.arguments(), [arguments]);

    let records = solo.pawlgate.export();
    assert_eq!(
        records[0]["arguments"],
        json!({"login": {"password": "[masked]"}, "note": "[masked] [masked] [masked]", "id": 7})
    );
    let everything = String::from_utf8_lossy(&all_bytes(&solo.pawlgate.path(""))).into_owned();
    assert_contains(&everything, "[masked]");
    for secret in ["hunter2!", "shop-key-1234", &github, &agent.token] {
        assert!(!everything.contains(secret), "{secret} was written down");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn odd_and_huge_values_are_recorded_and_block_nothing() {
    let (upstream, postgres) = (Upstream::start(&["a"]).await, postgres());
    let solo = Solo::start_with(pawlgate(), &upstream.open_policy(""), &["--postgres", &postgres.url]);
    let agent = solo.agent("ann", "--agent bot");
    agent.request("tools/call", json!({"name": "nul\0'; --", "_meta": {"threadId": "\0".repeat(9000)}})).await;
    agent.call("a", json!({"text": "中".repeat(1 << 20)})).await;
    let pretty = "{\"jsonrpc\":\"2.0\",\"id\":1,\"method\":\"tools/call\",\"params\":{\"name\":\"a\",\"arguments\":{\r\n\"n\":\n\"\\u0000\"}}}";
    agent.in_conversation("c").send(pretty, &[]).await;

    let mut records = solo.pawlgate.export();
    assert_eq!((records.len(), &records[0]["tool"]), (3, &json!("nul␀'; --")));
    assert!(records[1]["arguments"].as_str().unwrap().ends_with("中[cut; 3145739 bytes in all]"));
    let last = records[2].as_object_mut().unwrap();
    assert!(
        last.remove("id").is_some()
            && last.remove("time").is_some()
            && last.remove("outcome").unwrap()["status"] == "ok"
    );
    let expected = json!({
        "tenant": "acme", "user": "ann", "agent": "bot", "client": "127.0.0.1", "conversation": "c", "tool": "a", "arguments": {"n": "\0"},
        "set_args": null, "verdict": "allow", "code": null, "rule": "rules[0]", "message": null, "alerts": [], "mode": "enforce",
        "policy": "default", "policy_version": 1, "door": "mcp", "node": "run",
    });
    assert_eq!(records[2], expected);
    assert_eq!(
        solo.pawlgate
            .run(&["audit", "export", "--tool", "a", "--conversation", "c", "--since", "1h"])
            .unwrap()
            .lines()
            .count(),
        1
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_write_in_flight_has_its_record_when_its_caller_leaves_or_its_node_is_killed() {
    let upstream = Upstream::start(&["a"]).await;
    let mut solo = Solo::start(&upstream.open_policy(""));
    let start_call = async |agent: Agent, n: usize| {
        let body = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "a", "arguments": {"act": "wait", "n": n}}});
        let call = tokio::spawn(agent.post(body.to_string(), &[]).send());
        eventually("the call has arrived", async || upstream.calls().len() == n).await;
        call.abort_handle()
    };
    start_call(solo.agent("ann", ""), 1).await.abort();
    solo.node.restart().unwrap();
    let records = solo.pawlgate.export();
    assert_eq!((records.len(), &records[0]["arguments"]["n"], records[0]["outcome"].is_null()), (1, &json!(1), true));

    start_call(solo.agent("ann", ""), 2).await.abort();
    tokio::time::sleep(std::time::Duration::from_millis(200)).await;
    upstream.release();
    eventually("it is seen through", async || solo.pawlgate.export()[1]["outcome"]["status"] == "ok").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn with_a_full_spool_no_call_runs_and_none_is_charged() {
    let upstream = Upstream::start(&["a"]).await;
    let mut cluster = cluster(&upstream.open_policy("limits: {cap: {calls: 40, window: 1h}}"), 0);
    cluster.pawlgate.env.push(("PAWLGATE_MAX_SPOOL_SIZE".into(), "16KiB".into()));
    cluster.add_enforcers(1).unwrap();
    let agent = Agent::new(&cluster.enforcers[0], &cluster.pawlgate.token("ann", ""));
    let call = async || agent.call("a", json!({"n": fastrand::u64(..), "text": "x".repeat(1000)})).await;

    cluster.controls[0].process.kill();
    for _ in 0..50 {
        call().await;
    }
    let (answer, ran) = (call().await, upstream.calls().len());
    assert!((5..16).contains(&ran), "{ran}");
    assert_eq!((answer.code(), &answer.refusal()["rule"]), ("unavailable", &json!("audit")));

    cluster.controls[0].restart().unwrap();
    eventually("the quota is spent", async || call().await.code() == "quota_exceeded").await;
    let records = cluster.pawlgate.export();
    assert_eq!(
        (upstream.calls().len(), records.iter().filter(|record| record["outcome"]["status"] == "ok").count()),
        (40, 40)
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn no_caller_can_fill_the_spool_with_refusals() {
    let upstream = Upstream::start(&["a"]).await;
    let mut cluster = cluster(&upstream.open_policy(""), 0);
    cluster.pawlgate.env.push(("PAWLGATE_MAX_SPOOL_SIZE".into(), "64KiB".into()));
    cluster.add_enforcers(1).unwrap();
    let [flooder, other] =
        ["ann", "bob"].map(|user| Agent::new(&cluster.enforcers[0], &cluster.pawlgate.token(user, "")));

    cluster.controls[0].process.kill();
    for _ in 0..100 {
        assert_eq!(flooder.code("none", json!({"text": "x".repeat(2000)})).await, "not_allowed");
    }
    assert_eq!(other.code_with_retries("a", json!({})).await, "ok");

    cluster.controls[0].restart().unwrap();
    assert!(cluster.enforcers[0].process.terminate().unwrap().success());
    let refusals = cluster.pawlgate.export().into_iter().filter(|record| record["code"] == "not_allowed");
    assert_eq!(refusals.map(|record| 1 + record["repeats"].as_u64().unwrap_or(0)).sum::<u64>(), 100);
}
