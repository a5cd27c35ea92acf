use serde_json::{Value, json};

use crate::support::*;

async fn rule(agent: &Agent, tool: &str, arguments: Value) -> String {
    let answer = agent.call(tool, arguments).await;
    answer.refusal()["rule"].as_str().map_or(answer.code().into(), |rule| format!("{} by {rule}", answer.code()))
}

#[tokio::test(flavor = "multi_thread")]
async fn the_incident_is_stopped_until_an_operator_resumes_it() {
    let upstream = Upstream::start(&["refund", "query"]).await;
    let solo = Solo::start(&upstream.open_policy("conversation: {max_calls_per_tool: 5, max_refusals: 10}"));
    let agent = solo.agent("ann", "--conversation ticket");
    let mut codes = Vec::new();
    for order in 0..74 {
        // The id in the token goes before any that the caller picks.
        codes.push(agent.in_conversation(&order.to_string()).code("refund", json!({"order": order})).await);
    }
    assert_eq!(codes, [vec!["ok"; 5], vec!["quota_exceeded"; 10], vec!["conversation_stopped"; 59]].concat());
    assert_eq!(
        [agent.code("query", json!({})).await, agent.code("nothing", json!({})).await],
        ["conversation_stopped"; 2]
    );
    assert_eq!(upstream.calls().len(), 5);
    assert_eq!(solo.agent("bob", "--conversation ticket").code("query", json!({})).await, "ok");

    for filter in [["--user", "bob"], ["--since", "2200-01-01"], ["--conversation", "other"]] {
        assert_eq!(solo.pawlgate.json(&[["resume", "--stopped"], filter].concat())["resumed"], json!([]));
    }
    let resumed = solo.pawlgate.json(&["resume", "--stopped", "--since", "1h"]);
    assert_eq!(resumed["resumed"], json!([{"tenant": "acme", "user": "ann", "conversation": "ticket", "agent": null}]));
    assert_eq!(agent.code("refund", json!({"order": 1})).await, "ok");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_id_comes_from_the_first_place_that_has_one() {
    let upstream = Upstream::start(&["a"]).await;
    let solo = Solo::start(&upstream.open_policy("conversation: {max_calls: 1}"));
    let agent = solo.agent("ann", "--agent one");
    let call = async |agent: &Agent, meta: Value| {
        agent.request("tools/call", json!({"name": "a", "_meta": meta})).await.code().to_owned()
    };
    assert_eq!(call(&agent.in_conversation("header"), json!({"pawlgate/conversation": "x"})).await, "ok");
    for meta in [
        json!({"pawlgate/conversation": "meta", "threadId": "x"}),
        json!({"threadId": "thread", "sessionId": "x"}),
        json!({"baggage": "a=b, gen_ai.conversation.id=bag%20gage;p=1"}),
        json!({}),
    ] {
        assert_eq!(call(&agent, meta).await, "ok");
    }
    let ids: Vec<_> = solo.pawlgate.export().iter().map(|record| record["conversation"].clone()).collect();
    assert_eq!(json!(ids), json!(["header", "meta", "thread", "bag gage", null]));
    assert_eq!(call(&agent, json!({"threadId": "header"})).await, "conversation_stopped");
    assert_eq!(
        [call(&agent, json!({})).await, call(&solo.agent("ann", "--agent two"), json!({})).await],
        ["conversation_stopped", "ok"]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_tool_can_require_an_earlier_success_and_shun_a_sequence() {
    let upstream = Upstream::start(&["query", "refund", "mail"]).await;
    let policy = "tools:
  '*': {upstream: shop, effect: read, returns: trusted}
  refund: {upstream: shop, effect: write, returns: trusted, requires: [{tool: query, same: [id]}]}
rules: [allow: {}]
conversation: {forbid_sequences: [[refund, mail, refund]]}";
    let solo = Solo::start(&upstream.policy(policy));
    let (agent, missing) = (solo.agent("ann", ""), "not_allowed by tools.refund.requires");
    for (tool, arguments, expected) in [
        ("refund", json!({"id": 1}), missing),
        ("query", json!({"id": 1, "act": "error"}), "error"),
        ("refund", json!({"id": 1}), missing),
        ("query", json!({"id": 1.0}), "ok"),
        ("refund", json!({"id": "1"}), missing),
        ("refund", json!({"id": 1}), "ok"),
        ("mail", json!({}), "ok"),
        ("refund", json!({"id": 1}), "loop_detected by conversation.forbid_sequences"),
    ] {
        assert_eq!(rule(&agent, tool, arguments.clone()).await, expected, "{tool} {arguments}");
    }
    assert_eq!(rule(&agent.in_conversation("other"), "refund", json!({"id": 1})).await, missing);

    // Ids that are one number as doubles.
    let call = |tool, id| {
        format!(
            r#"{{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{{"name":"{tool}","arguments":{{"id":{id}}}}}}}"#
        )
    };
    agent.send(call("query", "100000000000000000000001"), &[]).await;
    assert_eq!(agent.send(call("refund", "100000000000000000000002"), &[]).await.code(), "not_allowed");
    assert_eq!(agent.send(call("refund", "100000000000000000000001"), &[]).await.code(), "ok");
}

#[tokio::test(flavor = "multi_thread")]
async fn loops_are_refused_by_default_and_polling_is_not() {
    let upstream = Upstream::start(&["a", "b", "status"]).await;
    let solo = Solo::start(&upstream.policy("tools:\n  '*': {upstream: shop, effect: read, returns: trusted}\n  status: {upstream: shop, effect: read, returns: trusted, poll: true}\nrules: [allow: {}]"));
    let agent = solo.agent("ann", "");

    let repeating = agent.in_conversation("repeats");
    for arguments in [r#"{"x":1,"y":"é"}"#, r#"{"y":"\u00e9", "x":1.0}"#].iter().cycle().take(5) {
        let body = format!(
            r#"{{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{{"name":"a","arguments":{arguments}}}}}"#
        );
        assert_eq!(repeating.send(body, &[]).await.code(), "ok");
    }
    assert_eq!(rule(&repeating, "a", json!({"x": 1, "y": "é"})).await, "loop_detected by conversation.loops.repeats");
    assert_eq!(rule(&repeating, "a", json!({"x": 2})).await, "ok");

    let (cycling, failing) = (agent.in_conversation("cycles"), agent.in_conversation("failures"));
    for (n, tool) in ["a", "b"].repeat(3).into_iter().enumerate() {
        assert_eq!([rule(&cycling, tool, json!({})).await, rule(&agent, tool, json!({"n": n})).await], ["ok"; 2]);
    }
    assert_eq!(rule(&cycling, "a", json!({})).await, "loop_detected by conversation.loops.cycles");
    assert_eq!(rule(&agent, "a", json!({"n": 7})).await, "ok");

    for (n, act) in [["error"; 4].as_slice(), &["ok"], &["error"; 5]].concat().into_iter().enumerate() {
        assert_eq!(rule(&failing, "a", json!({"n": n, "act": act})).await, act);
        assert_eq!(rule(&failing, "status", json!({"act": "error"})).await, "error");
    }
    assert_eq!(rule(&failing, "a", json!({})).await, "loop_detected by conversation.loops.failures");
    assert_eq!(rule(&failing, "b", json!({})).await, "ok");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_conversation_is_halted_and_revived_by_a_long_id_and_by_its_agent() {
    let upstream = Upstream::start(&["a"]).await;
    let (solo, id) = (Solo::start(&upstream.open_policy("conversation: {max_calls: 1}")), "c".repeat(300));
    let agent = solo.agent("ann", "--agent bot").in_conversation(&id);
    assert_eq!([agent.code("a", json!({})).await, agent.code("a", json!({})).await], ["ok", "conversation_stopped"]);
    let resumed = solo.pawlgate.json(&["resume", "--stopped", "--agent", "bot", "--conversation", &id]);
    assert_eq!(resumed["resumed"].as_array().unwrap().len(), 1);
    assert_contains(&solo.pawlgate.error(&["halt", "--conversation", &id, "--for", "5M"]), "such as `30s`");
    solo.pawlgate.run(&["halt", "--conversation", &id]).unwrap();
    assert_eq!(agent.code("a", json!({})).await, "halted");
}
