use serde_json::json;

use crate::support::*;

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
    let everything = all_text(&solo.pawlgate.path(""));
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
    assert_eq!((records.len(), &records[0]["tool"]), (3, &json!("nul\0'; --")));
    assert!(records[1]["arguments"]["text"].as_str().unwrap().ends_with("中[cut; 3145730 bytes in all]"));
    let last = records[2].as_object_mut().unwrap();
    assert!(["id", "time", "trace", "identity", "outcome", "replay"].iter().all(|key| last.remove(*key).is_some()));
    let expected = json!({
        "tenant": "acme", "user": "ann", "agent": "bot", "client": "127.0.0.1", "conversation": "c", "tool": "a", "arguments": {"n": "\0"},
        "set_args": null, "verdict": "allow", "code": null, "rule": "rules[0]", "message": null, "alerts": [], "tainted": false, "mode": "enforce",
        "policy": "default", "policy_version": 1, "door": "mcp", "node": "run", "tool_call_id": null, "origin": "model", "reason": null,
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

#[tokio::test(flavor = "multi_thread")]
async fn one_id_gives_the_whole_chain() {
    let upstream = Upstream::start(&["a", "b"]).await;
    let solo = Solo::start(&upstream.policy(
        "tools: {a: {upstream: shop, effect: read, set_args: {t: '{caller.tenant}'}}}\nrules: [{name: all, allow: {}}]",
    ));
    let (pawlgate, trace) = (&solo.pawlgate, "0af7651916cd43dd8448eb211c80319c");
    let ann =
        solo.agent("ann", r#"--role lead --claim act:={"sub":"helper","act":{"sub":"planner"}}"#).in_conversation("c1");
    ann.say("Where is order 7?\x1b[2J").await;
    let meta = json!({
        "pawlgate/reason": "the user asked", "pawlgate/origin": "person", "claudecode/toolUseId": "toolu_1",
        "traceparent": format!("00-{trace}-b7ad6b7169203331-01"),
    });
    ann.request("tools/call", json!({"name": "a", "arguments": {"id": 7}, "_meta": meta})).await;
    ann.call("b", json!({})).await;
    ann.in_conversation("c2").call("a", json!({})).await;

    let first = &pawlgate.export()[0];
    assert_eq!(
        json!([
            first["trace"],
            first["reason"],
            first["origin"],
            first["tool_call_id"],
            first["arguments"],
            first["arguments_sent"]
        ]),
        json!([trace, "the user asked", "person", "toolu_1", {"id": 7}, upstream.arguments()[0]])
    );
    assert_eq!(
        json!([
            first["identity"]["delegation"],
            first["identity"]["roles"],
            first["before"][0]["text"],
            first["outcome"]["result"]["content"][0]["text"]
        ]),
        json!([["helper", "planner"], ["lead"], "Where is order 7?\x1b[2J", "done"])
    );
    for id in ["c1", first["id"].as_str().unwrap()] {
        let timeline = pawlgate.run(&["audit", "show", id]).unwrap();
        for wanted in [
            r"Where is order 7?\u{1b}[2J",
            "person calls  a",
            "planner, then helper",
            "by all, version 1",
            "not_allowed, by tools",
        ] {
            assert_contains(&timeline, wanted);
        }
        assert!(!timeline.contains(" c2"));
    }
    assert_eq!(pawlgate.column(&["audit", "show", trace], "tool"), json!(["a"]));
    assert_contains(
        &pawlgate.error(&["audit", "show", "c3"]),
        "no conversation, trace, call or approval has the id `c3`",
    );
    let long = "x".repeat(300);
    ann.in_conversation(&long).call("a", json!({"act": "reject"})).await;
    assert_eq!(
        pawlgate
            .column(&["audit", "search", "--code", "upstream_failed", "--conversation", &long, "--tool", "*a"], "tool"),
        json!(["a"])
    );
    ann.in_conversation("c2").call("c", json!({})).await;
    let search =
        |flags: &str| pawlgate.column(&[vec!["audit", "search"], flags.split(' ').collect()].concat(), "conversation");
    assert_eq!(
        json!([
            search("--tool a --limit 3")[1],
            search("--verdict refuse"),
            search("--code halted"),
            search("--limit 1"),
            search("--user bob"),
            search("--until 1h")
        ]),
        json!(["c2", ["c1", "c2"], [], ["c2"], [], []])
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn results_are_kept_as_the_policy_says() {
    let upstream = Upstream::start(&["own", "web"]).await;
    let policy = |audit: &str| {
        upstream.policy(&format!(
            "tools: {{own: {{upstream: shop, effect: read, returns: trusted}}, web: {{upstream: shop, effect: read}}}}\nrules: [allow: {{}}]\naudit: {audit}"
        ))
    };
    let solo = Solo::start(&policy("{}"));
    for (audit, expected) in
        [("{slow: 50s}", [false, true, true]), ("{results: all}", [true; 3]), ("{results: none}", [false; 3])]
    {
        solo.pawlgate.apply(&policy(audit)).unwrap();
        let ann = solo.agent("ann", "").in_conversation(audit);
        for (tool, act) in [("own", ""), ("own", "error"), ("web", "")] {
            ann.call(tool, json!({"act": act})).await;
        }
        let calls = solo.pawlgate.lines(&["audit", "export", "--conversation", audit]);
        assert!(calls.iter().all(|call| call["outcome"]["result_tokens"].as_u64() > Some(0)));
        assert_eq!(Vec::from_iter(calls.iter().map(|call| call["outcome"]["result"].is_object())), expected, "{audit}");
    }
    solo.pawlgate.apply(&policy("{slow: 100ms}")).unwrap();
    let (ann, slowly) = (solo.agent("ann", ""), async {
        eventually("it has arrived", async || upstream.calls().len() == 10).await;
        tokio::time::sleep(std::time::Duration::from_millis(150)).await;
        upstream.release();
    });
    tokio::join!(ann.call("own", json!({"act": "wait"})), slowly);
    ann.call("web", json!({"act": "huge"})).await;
    let calls = solo.pawlgate.export();
    assert_eq!(
        json!([calls[9]["outcome"]["result_form"], calls[10]["outcome"]["result_form"]]),
        json!(["result", "cut"])
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_flood_of_bad_tokens_is_counted_in_a_few_records() {
    let mut solo = Solo::start("tools: {a: {effect: read}}\nrules: [allow: {}]");
    let stranger = Agent::new(&solo.node, "not-a-token");
    for _ in 0..300 {
        assert_eq!(stranger.call("a", json!({})).await.status, 401);
    }
    solo.pawlgate.error(&["halts", "--admin-token", "wrong"]);
    assert!(solo.node.process.terminate().unwrap().success());
    solo.node.restart().unwrap();
    let found = solo.pawlgate.lines(&["audit", "export", "--code", "unauthenticated"]);
    let count =
        |door| found.iter().filter(|it| it["door"] == door).map(|it| 1 + it["repeats"].as_u64().unwrap()).sum::<u64>();
    assert!(found.len() < 100 && found.iter().all(|it| it["address"] == "127.0.0.1"), "{found:?}");
    assert_eq!((count("mcp"), count("control"), solo.pawlgate.export().len()), (300, 1, 0));
    assert_eq!(solo.pawlgate.json(&["audit", "verify"])["findings"], json!([]));
}

#[tokio::test(flavor = "multi_thread")]
async fn each_write_has_one_record_through_kills_of_its_enforcer_and_a_minute_without_postgres() {
    let upstream = Upstream::start(&["a"]).await;
    let mut cluster = cluster(&upstream.open_policy(""), 2);
    let (stop, agents) = (tokio_util::sync::CancellationToken::new(), agents(&cluster, "ann"));
    let load = (0..8).map(|lane| {
        let agent = agents[lane % 2].clone();
        tokio::spawn(stop.clone().run_until_cancelled_owned(async move {
            for n in 0u64.. {
                let call = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "a", "arguments": {"n": format!("{lane} {n}")}}});
                agent.post(call.to_string(), &[]).send().await.ok();
                tokio::time::sleep(std::time::Duration::from_millis(50)).await;
            }
        }))
    });
    let load: Vec<_> = load.collect();
    eventually("calls flow", async || upstream.calls().len() > 100).await;
    cluster.postgres.process.kill();
    for round in 0..6 {
        tokio::time::sleep(std::time::Duration::from_secs(10)).await;
        cluster.enforcers[round % 2].restart().unwrap();
    }
    cluster.postgres.restart().unwrap();
    cluster.controls[0].restart().unwrap();
    stop.cancel();
    futures_util::future::join_all(load).await;

    let counts = || {
        let mut counts = std::collections::HashMap::<_, u32>::new();
        cluster
            .pawlgate
            .export()
            .into_iter()
            .for_each(|call| *counts.entry(call["arguments"].clone()).or_default() += 1);
        counts
    };
    eventually("all are stored", async || {
        let (sent, counts) = (upstream.arguments(), counts());
        sent.iter().all(|it| counts.contains_key(it))
    })
    .await;
    assert!(upstream.calls().len() > 1000 && counts().values().all(|&count| count == 1));
    eventually("all nodes are back", async || cluster.pawlgate.attempt(&["audit", "verify"]).unwrap().status.success())
        .await;
    let findings = cluster.pawlgate.json(&["audit", "verify"])["findings"].clone();
    assert_eq!(Vec::from_iter(findings.as_array().unwrap().iter().map(|it| it["kind"].clone())), ["restarted"; 7]);
}
