use std::{collections::BTreeSet, io::Write};

use api::begin_response::Decision;
use futures_util::future::join_all;
use serde_json::{Value, json};
use testbed::Pawlgate;

use crate::support::*;

const SHOP: &str = "tools:
  query: {upstream: shop, effect: read, returns: trusted}
  refund:
    upstream: shop
    effect: write
    returns: trusted
    requires: [{tool: query, same: [id]}]
    idempotency: {key: [id]}
    approval: {when: args.amount > 90}
  login: {upstream: shop, effect: write, returns: trusted}
rules:
  - {name: staff, allow: {roles: [support], when: 'caller.claims.region == \"eu\"'}}
limits:
  fleet: {rate: 300/s, burst: 20}
  total: {tools: [refund], per: [user], sum: args.amount, max: 400, window: 1h}
conversation: {max_refusals: 6, loops: {repeats: 2, failures: 3}}
approvals: {hold: 0s}
breaker: {min_calls: 100000}
";
const STAFF: &str = "--role support --claim region=eu";

/// The decisions of a replay of the audit that differ.
fn changed(pawlgate: &Pawlgate, args: &[&str]) -> (usize, Vec<Value>) {
    let lines = pawlgate.lines(&[&["replay", "--json"], args].concat());
    let all: Vec<_> = lines.iter().flat_map(|line| line["decisions"].as_array().unwrap().clone()).collect();
    (all.len(), all.into_iter().filter(|decision| decision["changed"] == true).collect())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_racing_run_replays_as_it_was_and_a_bad_policy_names_exactly_its_calls() {
    let upstream = Upstream::start(&["query", "refund", "login"]).await;
    let policy = upstream.policy(SHOP);
    let cluster = cluster(&policy, 2);
    let pawlgate = &cluster.pawlgate;
    let tokens = ["ann", "bob", "cy"].map(|user| pawlgate.token(user, STAFF));
    let lane = async |lane: u64| {
        let mut random = fastrand::Rng::with_seed(lane);
        let agent = Agent::new(&cluster.enforcers[lane as usize % 2], &tokens[lane as usize % 3]);
        for n in 0..40 {
            let (agent, id) = (agent.in_conversation(&format!("c{}", (lane + n / 10) % 5)), random.u8(..6));
            match random.u8(..10) {
                0..4 => {
                    agent.call("query", json!({"id": id, "act": if random.u8(..4) == 0 { "error" } else { "" }})).await
                }
                4..7 => agent.call("refund", json!({"id": id, "amount": 20 * id})).await,
                _ => agent.call("login", json!({"password": format!("secret-{}", id % 2)})).await,
            };
        }
    };
    join_all((0..12).map(lane)).await;
    pawlgate.run(&["halt", "--tool", "login"]).unwrap();
    pawlgate.run(&["resume", "--stopped"]).unwrap();
    for id in pawlgate.column(&["approvals", "list"], "id").as_array().unwrap() {
        pawlgate.run(&["approvals", "approve", id.as_str().unwrap()]).unwrap();
    }
    join_all((12..24).map(lane)).await;

    let calls = pawlgate.export();
    let codes = BTreeSet::from_iter(calls.iter().map(|call| call["code"].as_str().unwrap_or("ok")));
    assert!(
        ["ok", "not_allowed", "halted", "conversation_stopped"].iter().all(|code| codes.contains(code)),
        "{codes:?}"
    );
    pawlgate.write("own.yaml", &policy);
    pawlgate.write("export.jsonl", &pawlgate.run(&["audit", "export"]).unwrap());
    assert_eq!(changed(pawlgate, &["own.yaml"]), (960, vec![]));
    assert_eq!(changed(pawlgate, &["own.yaml", "export.jsonl"]), (960, vec![]));
    let (since, conversation) =
        (calls[500]["time"].as_str().unwrap(), ["own.yaml", "--conversation", "c1", "--user", "bob"]);
    assert_eq!(
        (changed(pawlgate, &["own.yaml", "--since", since]).1, changed(pawlgate, &conversation).1),
        (vec![], vec![])
    );
    assert_eq!(changed(pawlgate, &["own.yaml", "--trace", calls[700]["trace"].as_str().unwrap()]), (1, vec![]));
    assert_contains(
        &pawlgate.run(&["replay", "own.yaml", "--check"]).unwrap(),
        "Of 960 call(s), 0 would be decided differently.",
    );

    pawlgate.write("bad.yaml", &policy.replace("roles: [support]", "roles: [lead]").replace("max_refusals: 6, ", ""));
    let broken = changed(pawlgate, &["bad.yaml"])
        .1
        .into_iter()
        .filter(|it| it["was"] != "refuse")
        .map(|it| it["call"].to_string());
    let good = calls.iter().filter(|call| call["code"].is_null() || call["code"] == "approval_pending");
    assert_eq!(BTreeSet::from_iter(broken), BTreeSet::from_iter(good.map(|call| call["id"].to_string())));
    let report = pawlgate.attempt(&["replay", "bad.yaml", "--check"]).unwrap();
    assert_eq!(report.status.code(), Some(3));
    assert_contains(
        &String::from_utf8(report.stdout).unwrap(),
        "call(s) were allowed, and would be refused as not_allowed",
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_call_is_undecidable_only_where_a_rule_reads_what_the_record_lacks() {
    let upstream = Upstream::start(&["login"]).await;
    let solo = Solo::start(&upstream.open_policy(""));
    let ann = solo.agent("ann", "--claim api_token=abcdefgh");
    ann.call("login", json!({"user": "root", "password": "one-secret", "note": "x".repeat(100_000)})).await;
    for (when, expected) in [
        ("args.password == 'one-secret'", "undecidable"),
        ("args.note.contains('y')", "undecidable"),
        ("args.exists(name, args[name] == 1)", "undecidable"),
        ("caller.claims.api_token == 'x'", "undecidable"),
        ("args.user == 'root' && has(args.password)", "refuse"),
        ("args.user == 'other'", "allow"),
    ] {
        solo.pawlgate.write("new.yaml", &upstream.open_policy(&format!("  - deny: {{when: \"{when}\"}}")));
        assert_eq!(
            solo.pawlgate.lines(&["replay", "new.yaml", "--json"])[0]["decisions"][0]["verdict"],
            expected,
            "{when}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn one_fixture_meets_the_same_decisions_at_both_doors_and_in_every_format() {
    let upstream = Upstream::start(&["query", "refund", "login"]).await;
    let solo =
        Solo::start(&upstream.policy(
            &SHOP.replace("    idempotency: {key: [id]}\n", "").replace("rate: 300/s, burst: 20", "rate: 300/s"),
        ));
    let fixture = [
        ("refund", json!({"id": 1, "amount": 5}), "not_allowed"),
        ("query", json!({"id": 1}), "ok"),
        ("query", json!({"id": 1}), "ok"),
        ("query", json!({"id": 1}), "loop_detected"),
        ("refund", json!({"id": 1, "amount": 5}), "ok"),
        ("refund", json!({"id": 1, "amount": 500}), "quota_exceeded"),
        ("drop", json!({}), "not_allowed"),
        ("refund", json!({"id": 1, "amount": 95}), "approval_pending"),
    ];
    let (ann, mut bob) = (solo.agent("ann", STAFF), solo.agent("bob", STAFF).grpc());
    for (tool, arguments, expected) in &fixture {
        assert_eq!(ann.code(tool, arguments.clone()).await, *expected);
        match bob.begin(crate::grpc::begin(tool, arguments.clone())).await.unwrap().into_inner().decision.unwrap() {
            Decision::Permit(it) => assert_eq!(
                (bob.finish(api::FinishRequest { permit: it.permit, ..Default::default() }).await.is_ok(), "ok"),
                (true, *expected)
            ),
            Decision::Refusal(refusal) => assert_eq!(refusal.code, *expected),
            Decision::Result(_) => panic!("it has no key"),
        }
    }

    let steps: Vec<_> = fixture.iter().map(|(tool, args, _)| json!({"tool": tool, "args": args})).collect();
    let recording = json!({"id": "one", "user": "hello", "steps": steps}).to_string();
    let turns = fixture.iter().enumerate();
    let chat = turns.clone().flat_map(|(n, (tool, args, _))| {
        let call =
            json!({"id": n.to_string(), "type": "function", "function": {"name": tool, "arguments": args.to_string()}});
        [
            json!({"role": "assistant", "content": null, "tool_calls": [call]}),
            json!({"role": "tool", "tool_call_id": n.to_string(), "content": "done"}),
        ]
    });
    let chat: Vec<_> =
        [json!({"role": "user", "content": [{"type": "text", "text": "你好"}]})].into_iter().chain(chat).collect();
    let anthropic = turns.clone().flat_map(|(n, (tool, args, _))| {
        let (call, result) = (
            json!({"type": "tool_use", "id": n.to_string(), "name": tool, "input": args}),
            json!({"type": "tool_result", "tool_use_id": n.to_string(), "content": "done"}),
        );
        [json!({"role": "assistant", "content": [call]}), json!({"role": "user", "content": [result]})]
    });
    let items = turns.flat_map(|(n, (tool, args, _))| {
        [
            json!({"type": "function_call", "call_id": n.to_string(), "name": tool, "arguments": args.to_string()}),
            json!({"type": "function_call_output", "call_id": n.to_string(), "output": "done"}),
        ]
    });
    let mut gzipped = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    gzipped.write_all(format!("{recording}\n").repeat(3000).as_bytes()).unwrap();
    let pretty = format!("\u{feff}{:#}", json!({"messages": chat})).replace('\n', "\r\n");
    for (bytes, conversations) in [
        (format!("{recording}\r\n\r\n{recording}").into_bytes(), 2),
        (gzipped.finish().unwrap(), 3000),
        (pretty.encode_utf16().flat_map(u16::to_le_bytes).collect(), 1),
        (pretty.into_bytes(), 1),
        (json!(chat).to_string().into_bytes(), 1),
        (json!({"input": "hi", "output": Value::from_iter(items.clone())}).to_string().into_bytes(), 1),
        (Value::from_iter([json!({"type": "reasoning"})].into_iter().chain(items)).to_string().into_bytes(), 1),
        (Value::from_iter(anthropic).to_string().into_bytes(), 1),
    ] {
        std::fs::write(solo.pawlgate.path("calls"), bytes).unwrap();
        let lines =
            solo.pawlgate.lines(&["replay", "policy.yaml", "calls", "--json", "--role=support", "--claim=region=eu"]);
        let decisions = lines.last().unwrap()["decisions"].as_array().unwrap();
        assert_eq!(
            Vec::from_iter(decisions.iter().map(|it| it["code"].as_str().unwrap_or("ok"))),
            fixture.clone().map(|(.., code)| code)
        );
        assert_eq!(
            (lines.len(), &decisions[1]["verdict"], &decisions[7]["verdict"]),
            (conversations, &json!("allow"), &json!("approve"))
        );
    }
    assert_eq!(upstream.calls().len(), 3, "a replay calls no tool");

    for (text, wanted) in [
        (format!("{recording}\n{{\"id\": 2,\n\"steps\": [}}"), "calls:3: this is not JSON"),
        (
            format!("{recording}\n\n{{\"id\": 2}}"),
            "calls:3: this is not a recorded conversation: missing field `steps`",
        ),
        (String::new(), "there is no call to replay"),
        ("{\"a\": 1}".into(), "calls:1: this is neither"),
    ] {
        solo.pawlgate.write("calls", &text);
        assert_contains(&solo.pawlgate.error(&["replay", "policy.yaml", "calls"]), wanted);
    }
}

#[test]
fn a_result_that_a_transcript_calls_an_error_is_no_success() {
    let pawlgate = pawlgate();
    pawlgate.write(
        "p.yaml",
        "tools: {a: {effect: read, returns: trusted}, b: {effect: read, requires: [a]}}\nrules: [allow: {}]",
    );
    for (is_error, verdict) in [(false, "allow"), (true, "refuse")] {
        let call = |name| json!({"role": "assistant", "content": [{"type": "tool_use", "id": name, "name": name, "input": {}}]});
        let result = json!({"type": "tool_result", "tool_use_id": "a", "content": "so", "is_error": is_error});
        pawlgate.write("calls", &json!([call("a"), {"role": "user", "content": [result]}, call("b")]).to_string());
        assert_eq!(pawlgate.lines(&["replay", "p.yaml", "calls", "--json"])[0]["decisions"][1]["verdict"], verdict);
    }
}

#[test]
fn a_long_file_is_replayed_in_order_up_to_its_fault() {
    let pawlgate = pawlgate();
    pawlgate.write("p.yaml", "tools: {a: {effect: read, returns: trusted}}\nrules: [allow: {}]");
    let line = |id| format!("{}\n", json!({"id": id, "steps": [{"tool": "a", "args": {}}], "pad": "x".repeat(10_000)}));
    pawlgate.write("calls", &((0..500).map(line).collect::<String>() + "{]\n"));

    let output = pawlgate.attempt(&["replay", "p.yaml", "calls", "--json"]).unwrap();
    let lines = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
    assert_eq!(Vec::from_iter(lines.map(|line| line.unwrap()["id"].as_u64().unwrap())), Vec::from_iter(0..500));
    assert!(!output.status.success());
    assert_contains(&String::from_utf8_lossy(&output.stderr), "calls:501: this is not JSON");
}
