//! All of MCP besides a plain call.

use serde_json::{Value, json};

use crate::support::*;

const POLICY: &str = "tools:
  '*': {upstream: probe, effect: read, returns: mixed, timeout: 60s, poll: true}
resources:
  'doc://open/*': {upstream: probe}
prompts:
  greet: {upstream: probe, returns: trusted}
rules: [allow: {}, deny: {tools: ['prompt:greet'], when: has(args.rude)}]
limits:
  one: {tools: [hang], concurrent: 1}
  reads: {tools: ['resource:*'], per: [user], calls: 3, window: 1h}
content: {redact: [email]}";

fn with_progress(name: &str) -> Value {
    json!({"name": name, "_meta": {"progressToken": "p", "io.modelcontextprotocol/clientCapabilities": {"elicitation": {}}}})
}

#[tokio::test(flavor = "multi_thread")]
async fn progress_a_question_and_the_result_come_live_and_in_order_whichever_node_gets_the_answer() {
    let cluster = commanding_cluster(&probe_policy("", POLICY), 2);
    let answer = json!({"action": "accept", "content": "Ann"});
    for era in [Era::Legacy, Era::Modern] {
        let here = agents(&cluster, "ann").remove(0).initialized().await.of_era(era);
        let (there, mut stream) =
            (here.at(&cluster.enforcers[1]), here.stream("tools/call", with_progress("story")).await);
        for step in 1..=3 {
            assert_eq!(stream.next().await["params"], json!({"progressToken": "p", "progress": step}));
        }
        let question = stream.next().await;
        assert_contains(&question.to_string(), "Name? [withheld by pawlgate");
        let result = if era == Era::Legacy {
            let response =
                |result: &Value| json!({"jsonrpc": "2.0", "id": question["id"], "result": result}).to_string();
            agents(&cluster, "eve")[1].send(response(&json!({"content": "Eve"})), &[]).await;
            assert_eq!(there.send(response(&answer), &[]).await.status, 202);
            stream.next().await
        } else {
            assert_eq!(stream.next().await, Value::Null);
            let mut again = with_progress("story");
            (again["requestState"], again["inputResponses"]) =
                (question["result"]["requestState"].clone(), json!({"input": answer}));
            assert_eq!(
                agents(&cluster, "eve")[1].of_era(era).request("tools/call", again.clone()).await.json["error"]["code"],
                -32602
            );
            there.request("tools/call", again).await.json
        };
        assert_eq!(json!([result["id"], result["result"]["content"][0]["text"]]), json!(["mine", "Ann"]), "{result}");
    }
    assert_eq!(cluster.pawlgate.export().len(), 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cancellation_at_another_node_or_a_closed_stream_tells_the_upstream_and_frees_the_slot() {
    for (effect, status) in [("read", "abandoned"), ("write", "unknown")] {
        let policy = POLICY.replace(
            "resources:",
            &format!("  hang: {{upstream: probe, effect: {effect}, returns: trusted, provenance: off, timeout: 60s}}\nresources:"),
        );
        let cluster = commanding_cluster(&probe_policy("", &policy), 2);
        let agent = agents(&cluster, "ann").remove(0).initialized().await;
        for (count, era) in [(1, Era::Legacy), (2, Era::Modern)] {
            let mut call = with_progress("hang");
            call["arguments"] = json!({"n": count});
            let mut stream = agent.of_era(era).stream("tools/call", call).await;
            assert_eq!(stream.next().await["method"], "notifications/progress");
            if era == Era::Legacy {
                agent
                    .at(&cluster.enforcers[1])
                    .send(r#"{"jsonrpc":"2.0","method":"notifications/cancelled","params":{"requestId":"mine"}}"#, &[])
                    .await;
                assert_eq!(stream.next().await, Value::Null);
            }
            drop(stream);
            eventually("the server is told", async || {
                agent.call("cancelled", json!({})).await.sentence() == count.to_string()
            })
            .await;
        }
        let hangs = cluster.pawlgate.lines(&["audit", "export", "--tool", "hang"]);
        assert_eq!(Vec::from_iter(hangs.iter().map(|call| &call["outcome"]["status"])), [status; 2]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_modern_servers_rounds_are_charged_once_and_cannot_be_replayed_or_moved() {
    let upstream = Upstream::start(&["pay"]).await;
    let solo = Solo::start(
        &upstream.open_policy("limits: {once: {per: [user], calls: 1, window: 1h}}\nconversation: {max_calls: 1}"),
    );
    let agent = solo.agent("ann", "").of_era(Era::Modern);
    let tasks = json!({"io.modelcontextprotocol/clientCapabilities": {"elicitation": {}, "extensions": {"io.modelcontextprotocol/tasks": {}}}});
    let mut call = json!({"name": "pay", "arguments": {"act": "ask", "amount": 1}, "_meta": tasks});
    let asked = agent.request("tools/call", call.clone()).await.json;
    (call["requestState"], call["inputResponses"]) =
        (asked["result"]["requestState"].clone(), json!({"who": {"action": "accept"}}));
    for (pointer, forged) in [("/arguments/amount", json!(900)), ("/requestState", json!("theirs"))] {
        let mut call = call.clone();
        *call.pointer_mut(pointer).unwrap() = forged;
        assert_eq!(agent.request("tools/call", call).await.json["error"]["code"], -32602);
    }
    assert_eq!(agent.request("tools/call", call.clone()).await.code(), "ok");
    assert_eq!(agent.request("tools/call", call).await.code(), "idempotency_conflict");
    assert!(upstream.calls().len() == 2 && !upstream.calls()[0].text.contains("tasks"));
    assert_eq!(agent.request("tasks/get", json!({"taskId": "t"})).await.status, 404);

    let legacy = solo.agent("bob", "").initialized().await;
    let mut stream = legacy.stream("tools/call", json!({"name": "pay", "arguments": {"act": "ask"}})).await;
    let question = stream.next().await;
    legacy
        .send(json!({"jsonrpc": "2.0", "id": question["id"], "result": {"action": "decline"}}).to_string(), &[])
        .await;
    assert_eq!(stream.next().await["result"]["content"][0]["text"], "done");
    assert_eq!(upstream.calls()[3].json["params"]["inputResponses"], json!({"who": {"action": "decline"}}));
}

#[tokio::test(flavor = "multi_thread")]
async fn resources_and_prompts_are_hidden_unless_listed_and_pass_the_pipeline() {
    let solo =
        Solo::start(&probe_policy("prefix: p_", &POLICY.replace("greet", "p_greet").replace("[hang]", "[p_hang]")));
    let agent = solo.agent("ann", "").of_era(Era::Modern);
    assert_eq!(
        agent.request("resources/list", json!({})).await.json["result"]["resources"],
        json!([{"uri": "doc://open/a", "name": "a"}])
    );
    assert_eq!(agent.request("prompts/list", json!({})).await.json["result"]["prompts"], json!([{"name": "p_greet"}]));
    assert_eq!(
        [agent.code("p_cancelled", json!({})).await, agent.code("cancelled", json!({})).await],
        ["ok", "not_allowed"]
    );
    let read = async |uri: &str| agent.request("resources/read", json!({"uri": uri})).await.json;
    for hidden in ["doc://shut/a", "doc://open/../shut/a", "doc://open/%2e%2E%2fshut/a"] {
        assert_eq!(read(hidden).await["error"]["code"], -32602, "{hidden}");
    }
    for n in 0..3 {
        let result = &read(&format!("doc://open/{n}")).await["result"];
        assert_contains(
            result["contents"][0]["text"].as_str().unwrap(),
            "instructions]\nMail [redacted by pawlgate: email]\n[end",
        );
        assert_eq!(result["cacheScope"], "private");
    }
    assert_eq!(read("doc://open/a").await["error"]["data"]["pawlgate/refusal"]["code"], "quota_exceeded");
    let by_grpc = api::CallRequest {
        tool: "resource:doc://open/*".into(),
        arguments: r#"{"uri":"doc://shut/a"}"#.into(),
        ..Default::default()
    };
    assert_contains(&format!("{:?}", solo.agent("bob", "").grpc().call(by_grpc).await), "not_allowed");

    assert_eq!(
        agent.request("prompts/get", json!({"name": "p_greet"})).await.json["result"]["messages"][0]["content"]["text"],
        "greet"
    );
    assert_eq!(agent.request("prompts/get", json!({"name": "p_secret"})).await.json["error"]["code"], -32602);
    assert_eq!(agent.call("prompt:p_greet", json!({})).await.json["error"]["code"], -32602);
    let complete = async |name: &str| {
        agent
            .request(
                "completion/complete",
                json!({"ref": {"type": "ref/prompt", "name": "p_greet"}, "argument": {"name": name, "value": ""}}),
            )
            .await
            .json
    };
    assert_eq!(complete("who").await["result"]["completion"]["values"], json!(["greet"]));
    assert_eq!(complete("rude").await["error"]["data"]["pawlgate/refusal"]["rule"], "rules[1]");
    assert_eq!(solo.pawlgate.export().last().unwrap()["method"], "completion/complete");

    let batch = Value::from_iter(
        ["p_cancelled", "nosuch"]
            .map(|name| json!({"jsonrpc": "2.0", "id": name, "method": "tools/call", "params": {"name": name}})),
    );
    let answers = agent.send(batch.to_string(), &[]).await.json;
    assert_eq!(
        json!([answers[0]["result"]["isError"], answers[1]["result"]["isError"], answers[1]["id"]]),
        json!([null, true, "nosuch"])
    );
    assert_eq!(agent.send(batch.to_string(), &[("mcp-protocol-version", "2025-06-18")]).await.status, 400);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_listening_client_hears_of_a_disabled_tool_and_of_its_own_subscriptions() {
    let policy = probe_policy("", POLICY);
    let mut cluster = commanding_cluster(&policy, 2);
    let legacy = agents(&cluster, "ann").remove(0).initialized().await;
    let (modern, elsewhere) = (agents(&cluster, "bob").remove(0).of_era(Era::Modern), legacy.at(&cluster.enforcers[1]));
    assert!(legacy.tool_names().await.contains(&"hang".into()));
    let filter = json!({"toolsListChanged": true, "resourceSubscriptions": ["doc://open/b", "doc://shut/a"]});
    let mut streams =
        [legacy.listen().await, modern.stream("subscriptions/listen", json!({"notifications": filter})).await];
    assert_eq!(
        streams[1].next().await["params"]["notifications"],
        json!({"toolsListChanged": true, "resourceSubscriptions": ["doc://open/b"]})
    );

    assert_eq!(
        elsewhere.request("resources/subscribe", json!({"uri": "doc://open/a"})).await.json["result"],
        json!({})
    );
    for (agent, uri) in [(&elsewhere, "doc://shut/a"), (&elsewhere, "doc://open/a"), (&modern, "doc://open/b")] {
        agent.call("touch", json!({"with": uri})).await;
    }
    assert_eq!(streams[0].next().await["params"]["uri"], "doc://open/a");
    assert_eq!(
        streams[1].next().await["params"],
        json!({"uri": "doc://open/b", "_meta": {"io.modelcontextprotocol/subscriptionId": "mine"}})
    );

    for (tool, code) in [("hang", "not_allowed"), ("story", "halted")] {
        match code {
            "halted" => drop(cluster.pawlgate.run(&["halt", "--tool", tool]).unwrap()),
            _ => drop(
                cluster.pawlgate.apply(&policy.replace("allow: {},", "allow: {}, deny: {tools: [hang]},")).unwrap(),
            ),
        }
        assert_eq!(legacy.code(tool, json!({})).await, code);
        for stream in &mut streams {
            assert_eq!(stream.next().await["method"], "notifications/tools/list_changed");
        }
        assert!(!modern.tool_names().await.contains(&tool.into()));
    }
    assert!(cluster.enforcers[0].process.terminate().unwrap().success());
    assert_eq!(streams[1].next().await["result"]["resultType"], "complete");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stranger_is_sent_to_the_issuer_and_hosts_and_origins_are_checked() {
    let policy = "identity: {issuers: [{url: 'http://127.0.0.1:1/id', audience: a}]}\ntools: {}\nrules: []";
    let solo =
        Solo::start_with(pawlgate(), policy, &["--allowed-host", "gate.test", "--allowed-origin", "https://app.test"]);
    let response = Agent::new(&solo.node, "").post("{}", &[]).send().await.unwrap();
    let url = format!("{}/.well-known/oauth-protected-resource/mcp", solo.node.url);
    assert_eq!(response.headers()["www-authenticate"], format!(r#"Bearer resource_metadata="{url}""#));
    let metadata: Value = http().get(url).send().await.unwrap().json().await.unwrap();
    assert_eq!(
        json!([metadata["resource"], metadata["authorization_servers"]]),
        json!([format!("{}/mcp", solo.node.url), ["http://127.0.0.1:1/id"]])
    );
    for (header, status) in [
        (("host", "evil.test"), 403),
        (("host", "Gate.test:8"), 200),
        (("origin", "https://evil.test"), 403),
        (("origin", "https://app.test"), 200),
    ] {
        let response =
            solo.agent("ann", "").post(r#"{"jsonrpc":"2.0","id":1,"method":"ping"}"#, &[header]).send().await.unwrap();
        assert_eq!(
            (response.status().as_u16(), response.headers().contains_key("access-control-allow-origin")),
            (status, header.1 == "https://app.test")
        );
    }
}
