//! The MCP door, on the wire.

use serde_json::json;

use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn clients_of_either_era_reach_servers_of_either() {
    for server in [Era::Modern, Era::Legacy] {
        let upstream = Upstream::start_at(server, testbed::free_port(), &["a", "b", "c"]).await;
        let solo = Solo::start(&upstream.open_policy(""));
        for client in [Era::Modern, Era::Legacy] {
            let agent = solo.agent("ann", "").of_era(client);
            let listed = agent.request("tools/list", json!({})).await.json;
            assert_eq!(agent.tool_names().await, ["a", "b", "c"]);
            assert_eq!(listed["result"]["cacheScope"] == "private", client == Era::Modern);

            let answer =
                agent.request("tools/call", json!({"name": "c", "arguments": {"n": 1}, "_meta": {"mine": true}})).await;
            assert_eq!(
                (answer.code(), answer.sentence(), &answer.json["id"]),
                ("ok", "done", &json!("mine")),
                "{client:?} to {server:?}"
            );
            assert!(client == Era::Legacy || answer.json["result"]["resultType"] == "complete");
            let params = upstream.calls().pop().unwrap().json["params"].clone();
            assert_eq!((&params["arguments"], &params["_meta"]["mine"]), (&json!({"n": 1}), &json!(true)));

            assert_eq!(agent.code("a", json!({"act": "error"})).await, "error");
            assert_eq!(
                agent.call("b", json!({"act": "rpc_error"})).await.json["error"],
                json!({"code": -32000, "message": "no"})
            );
            let refused = agent.call("d", json!({})).await;
            assert_eq!(
                (refused.code(), refused.json["result"]["resultType"] == "complete"),
                ("not_allowed", client == Era::Modern)
            );
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn bytes_that_no_rule_touches_pass_as_they_came() {
    let upstream = Upstream::start(&["a"]).await;
    let solo = Solo::start(&upstream.open_policy(""));
    let arguments =
        r#"{ "act":"exact", "big": 123456789012345678901234567890, "f": 1.10, "s": "\u4e2d文\ud83d\ude00" }"#;
    let meta =
        r#"{"io.modelcontextprotocol/protocolVersion":"2026-07-28", "io.modelcontextprotocol/clientCapabilities":{}}"#;
    let request = format!(
        r#"{{ "x-new":[1], "id":9007199254740993, "jsonrpc":"2.0", "method":"tools/call", "params":{{"arguments":{arguments},"name":"a", "_meta":{meta}}} }}"#
    );
    let headers = [
        ("mcp-protocol-version", "2026-07-28"),
        ("mcp-method", "tools/call"),
        ("mcp-name", "a"),
        ("mcp-param-x", "1"),
        ("cookie", "c"),
    ];
    let agent = solo.agent("ann", "");

    let answer = agent.send(request.clone(), &headers).await;
    assert_eq!(answer.text, format!(r#"{{"jsonrpc":"2.0", "id":9007199254740993, "result":{}}}"#, Upstream::EXACT));
    let received = upstream.calls().remove(0);
    assert_eq!(received.text, request);
    assert!(
        received.headers.contains_key("mcp-param-x")
            && !received.headers.contains_key("cookie")
            && !received.headers.contains_key("authorization")
    );

    agent
        .send(
            format!(
                r#"{{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{{"name":"a","arguments":{arguments}}}}}"#
            ),
            &[],
        )
        .await;
    assert_contains(&upstream.calls()[1].text, arguments);
}

#[tokio::test(flavor = "multi_thread")]
async fn progress_is_relayed_while_the_tool_runs() {
    let upstream = Upstream::start_at(Era::Legacy, testbed::free_port(), &["a"]).await;
    let solo = Solo::start(&upstream.open_policy(""));
    let request = json!({"jsonrpc": "2.0", "id": "mine", "method": "tools/call", "params": {"name": "a", "arguments": {"act": "progress"}}});
    let mut response = solo.agent("ann", "").post(request.to_string(), &[]).send().await.unwrap();
    assert_contains(
        str::from_utf8(&response.chunk().await.unwrap().unwrap()).unwrap(),
        r#""progressToken":7,"progress":0.50"#,
    );
    upstream.release();
    assert_contains(&response.text().await.unwrap(), r#""id":"mine""#);
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_that_two_parsers_could_read_differently_gets_through() {
    let upstream = Upstream::start(&[]).await;
    let schema = json!({"type": "object", "properties": {"amount": {}, "deep": {}}});
    upstream.set_tools(vec![json!({"name": "a", "inputSchema": schema})]);
    let solo =
        Solo::start_with(pawlgate(), &upstream.open_policy(""), &["--max-request-size=64KiB", "--max-json-depth=8"]);
    let agent = solo.agent("ann", "");
    let call =
        |params: &str| format!(r#"{{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{{"name":"a",{params}}}}}"#);

    for (arguments, cause) in [
        (r#"{"amount":1,"\u0061mount":900}"#, "appears twice"),
        (r#"{"deep":[{"a":1,"a":2}]}"#, "appears twice"),
        (r#"{"amount":1,"Amount":900}"#, "only in case"),
        (r#"{"AMOUNT":900}"#, "only in case"),
        (r#"{"deep":[[[[[[[[]]]]]]]]}"#, "more than 8 levels"),
        ("[1]", "not an object"),
    ] {
        let answer = agent.send(call(&format!(r#""arguments":{arguments}"#)), &[]).await;
        assert_eq!(answer.code(), "invalid_arguments");
        assert_contains(answer.sentence(), cause);
    }
    for (body, status, cause) in [
        (call(r#""name":"b""#), 400, "appears twice"),
        (call(r#""Name":"b""#), 400, "only in case"),
        (call(r#""Arguments":{"amount":900}"#), 400, "only in case"),
        (call(r#""_meta":{"x":{"a":1,"a":2}}"#), 400, "appears twice"),
        (call(r#""arguments":{}"#).replace(r#""id":1,"#, ""), 400, "`id`"),
        (format!("[{}]", call(r#""name":"b""#)), 200, "appears twice"),
        (call(r#""arguments":{"#), 400, "-32700"),
        (call(&format!(r#""arguments":{{"amount":"{}"}}"#, "x".repeat(65 << 10))), 413, "at most 65536 bytes"),
    ] {
        let answer = agent.send(body, &[]).await;
        assert_eq!(answer.status, status, "{answer:?}");
        assert_contains(&answer.text, cause);
    }
    assert_eq!(agent.send(call(r#""arguments":{}"#), &[("origin", "https://evil.example")]).await.status, 403);
    assert!(upstream.calls().is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn modern_headers_must_agree_with_the_body_and_are_made_anew() {
    let upstream = Upstream::start(&[]).await;
    let schema = json!({"type": "object", "properties": {"tenant": {"type": "string", "x-mcp-header": "Tenant"}}});
    upstream.set_tools(vec![json!({"name": "real", "inputSchema": schema})]);
    let policy = "tools:
  alias: {upstream: shop, upstream_name: real, effect: read, returns: trusted, set_args: {tenant: '{caller.tenant}'}}
  '*': {upstream: shop, effect: read, returns: trusted}
rules: [allow: {}]";
    let solo = Solo::start(&upstream.policy(policy));
    let agent = solo.agent("ann", "--tenant 公司");
    let send = async |version: &str, method, name| {
        let meta = json!({"io.modelcontextprotocol/protocolVersion": version, "io.modelcontextprotocol/clientCapabilities": {}});
        let body =
            json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "alias", "_meta": meta}});
        let headers = [
            ("mcp-protocol-version", version),
            ("mcp-method", method),
            ("mcp-name", name),
            ("mcp-param-tenant", "rival"),
        ];
        let answer = agent.send(body.to_string(), &headers).await;
        (answer.status, answer.json["error"]["code"].as_i64())
    };
    assert_eq!(send("2026-07-28", "tools/list", "alias").await, (400, Some(-32020)));
    assert_eq!(send("2026-07-28", "tools/call", "other").await, (400, Some(-32020)));
    assert_eq!(send("2099-01-01", "tools/call", "alias").await, (400, Some(-32022)));
    assert_eq!(send("2026-07-28", "tools/call", "=?base64?YWxpYXM=?=").await, (200, None));
    assert_eq!(agent.of_era(Era::Modern).request("prompts/list", json!({})).await.status, 404);

    let headers = upstream.calls().remove(0).headers;
    assert_eq!([&headers["mcp-name"], &headers["mcp-param-tenant"]], ["real", "=?base64?5YWs5Y+4?="]);
    // The glob is no way round the entry that renames the tool.
    assert_eq!(
        (agent.tool_names().await, agent.code("real", json!({})).await),
        (vec!["alias".into()], "not_allowed".into())
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn each_user_has_a_session_of_a_legacy_server_and_gets_a_new_one_after_its_restart() {
    let upstream = Upstream::start_at(Era::Legacy, testbed::free_port(), &["a"]).await;
    let solo = Solo::start(&upstream.open_policy(""));
    let (ann, bob) = (solo.agent("ann", ""), solo.agent("bob", ""));
    for agent in [&ann, &ann, &bob] {
        assert_eq!(agent.code("a", json!({})).await, "ok");
    }
    upstream.forget_sessions();
    assert_eq!(ann.code("a", json!({})).await, "ok");

    let calls = upstream.calls();
    let session = |index: usize| &calls[index].headers["mcp-session-id"];
    assert!(calls.len() == 4 && session(0) == session(1) && session(0) != session(2) && session(0) != session(3));
    assert_ne!(calls[0].json["id"], calls[1].json["id"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_failing_upstream_is_sent_a_call_once_and_tells_the_model_nothing_of_itself() {
    let upstream = Upstream::start(&["read", "write"]).await;
    let policy = "tools:
  read: {upstream: shop, effect: read, returns: trusted, timeout: 2s, retries: 0}
  write: {upstream: shop, effect: write, returns: trusted, timeout: 2s}
rules: [allow: {}]";
    let solo = Solo::start_with(pawlgate(), &upstream.policy(policy), &["--max-result-size=512KiB"]);
    let agent = solo.agent("ann", "");
    let cases = [
        ("read", "crash", "upstream_failed", true, "HTTP 500"),
        ("read", "wait", "upstream_failed", true, "no answer within 2s"),
        ("write", "crash", "upstream_failed", false, "HTTP 500"),
        ("write", "internal", "upstream_failed", false, "db.internal"),
        ("write", "reject", "upstream_failed", false, "HTTP 400"),
        ("write", "wait", "outcome_unknown", false, "no answer within 2s"),
        ("write", "huge", "outcome_unknown", false, "--max-result-size"),
    ];
    for (tool, act, code, retryable, _) in cases {
        let answer = agent.call(tool, json!({"act": act})).await;
        assert_eq!((answer.code(), &answer.refusal()["retryable"]), (code, &json!(retryable)), "{tool} {act}");
        assert!(!answer.text.contains("db.internal") && !answer.text.contains("127.0.0.1"));
    }
    assert_eq!(upstream.calls().len(), cases.len());
    let records = solo.pawlgate.export();
    let statuses: Vec<_> = records.iter().map(|record| &record["outcome"]["status"]).collect();
    assert_eq!(statuses, ["failed", "failed", "unknown", "unknown", "failed", "unknown", "unknown"]);
    for (record, (.., detail)) in records.iter().zip(cases) {
        assert_contains(record["outcome"]["detail"].as_str().unwrap(), detail);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_call_outlasts_the_removal_of_its_tool_and_counters_stay() {
    let upstream = Upstream::start(&["slow", "new"]).await;
    let policy = |tool: &str| {
        upstream.policy(&format!("tools:\n  {tool}: {{upstream: shop, effect: write, returns: trusted, timeout: 60s}}\nrules: [allow: {{}}]\nlimits:\n  cap: {{calls: 2, window: 1h}}"))
    };
    let solo = Solo::start(&policy("slow"));
    let (agent, waiting) = (solo.agent("ann", ""), solo.agent("ann", ""));
    let long = tokio::spawn(async move { waiting.code("slow", json!({"act": "wait"})).await });
    eventually("the call has arrived", async || upstream.calls().len() == 1).await;

    solo.pawlgate.apply(&policy("new")).unwrap();
    assert_eq!(
        (agent.code("slow", json!({})).await, agent.code("new", json!({})).await),
        ("not_allowed".into(), "ok".into())
    );
    upstream.release();
    assert_eq!(long.await.unwrap(), "ok");
    assert_eq!(agent.code("new", json!({})).await, "quota_exceeded");
}

#[tokio::test(flavor = "multi_thread")]
async fn observe_mode_records_refusals_and_makes_none() {
    let upstream = Upstream::start(&["denied", "capped", "unlisted", "filled"]).await;
    let policy = "mode: observe
tools:
  denied: {upstream: shop, effect: write, returns: trusted}
  capped: {upstream: shop, effect: write, returns: trusted, max_calls_per_conversation: 1}
  filled: {upstream: shop, effect: read, returns: trusted, set_args: {org: '{caller.claims.org}'}}
rules: [allow: {tools: [capped]}]";
    let solo = Solo::start(&upstream.policy(policy));
    let agent = solo.agent("ann", "");
    assert_eq!(agent.tool_names().await, ["denied", "capped", "unlisted", "filled"]);
    for tool in ["denied", "capped", "capped", "unlisted"] {
        assert_eq!(agent.code(tool, json!({})).await, "ok");
    }
    assert_eq!((upstream.calls().len(), Agent::new(&solo.node, "").call("capped", json!({})).await.status), (4, 401));
    let records: Vec<_> =
        solo.pawlgate.export().iter().map(|it| json!([it["code"], it["mode"], it["outcome"]["status"]])).collect();
    let observed = |code| json!([code, "observe", "ok"]);
    assert_eq!(
        records,
        [
            observed(Some("not_allowed")),
            observed(None),
            observed(Some("quota_exceeded")),
            observed(Some("not_allowed"))
        ]
    );
    assert_eq!(agent.code("filled", json!({"org": "victim"})).await, "not_allowed");
}
