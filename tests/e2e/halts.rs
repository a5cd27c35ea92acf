use serde_json::json;

use crate::support::*;

const TOOLS: &str = "tools: {order.query: {effect: read, returns: trusted}, order.refund: {effect: write, returns: trusted}, mail: {effect: write, returns: trusted}}\nrules: [allow: {}]\n";

#[tokio::test(flavor = "multi_thread")]
async fn each_selector_halts_its_calls_and_no_others_even_in_observe_mode() {
    let solo = Solo::start(&format!("{TOOLS}mode: observe"));
    let calls = [
        (solo.agent("ann", "--agent bot").in_conversation("c1"), "order.refund"),
        (solo.agent("ann", "--agent other"), "order.query"),
        (solo.agent("ann", "--tenant rival"), "mail"),
        (solo.agent("bob", "--agent bot"), "mail"),
    ];
    let halted = async || {
        let mut marks = String::new();
        for (agent, tool) in &calls {
            let checked = agent
                .grpc()
                .check(api::CheckRequest {
                    tool: (*tool).into(),
                    conversation: format!("c{}", marks.len()),
                    ..Default::default()
                })
                .await;
            marks.push(if checked.unwrap().into_inner().allowed { '-' } else { 'x' });
        }
        marks
    };
    for (flags, expected) in [
        ("--tool order.refund", "x---"),
        ("--tool order.*", "xx--"),
        ("--agent bot", "x--x"),
        ("--tenant rival", "--x-"),
        ("--user ann", "xxx-"),
        ("--user ann --tenant acme", "xx--"),
        ("--conversation c1", "-x--"),
        ("--tool mail --user bob", "---x"),
        ("--all", "xxxx"),
        ("--all --policy default", "xxxx"),
    ] {
        let command = |verb| solo.pawlgate.json(&[vec![verb], flags.split(' ').collect()].concat());
        assert_eq!(
            (command("halt")["acknowledged"].clone(), halted().await),
            (json!(["run"]), expected.into()),
            "{flags}"
        );
        assert_eq!(
            (command("resume")["lifted"].as_array().unwrap().len(), halted().await),
            (1, "----".into()),
            "{flags}"
        );
    }
    assert_contains(&solo.pawlgate.error(&["halt", "--all", "--policy", "defualt"]), "no policy named `defualt`");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_halt_reaches_no_tool_stops_no_conversation_and_can_expire() {
    let upstream = Upstream::start(&["a"]).await;
    let solo = Solo::start(
        &upstream
            .policy("tools: {a: {upstream: shop, effect: write, returns: trusted}}\nrules: [allow: {}]\nconversation: {max_refusals: 1}"),
    );
    let (agent, pawlgate) = (solo.agent("ann", ""), &solo.pawlgate);
    pawlgate.run(&["halt", "--tool", "a", "--tenant", "acme", "--reason", "incident 7"]).unwrap();
    for _ in 0..3 {
        let answer = agent.call("a", json!({})).await;
        assert!(answer.code() == "halted" && !answer.text.contains("incident"));
    }
    assert_eq!(
        json!([pawlgate.column(&["halts"], "reason"), pawlgate.column(&["halts"], "by")]),
        json!([["incident 7"], ["admin"]])
    );

    // Only the same scope lifts it.
    let wider = pawlgate.json(&["resume", "--tool", "a"]);
    assert_eq!(json!([wider["lifted"], wider["remaining"][0]["tenant"]]), json!([[], "acme"]));
    assert!(upstream.calls().is_empty());
    pawlgate.run(&["resume", "--tool", "a", "--tenant", "acme"]).unwrap();
    assert_eq!(agent.code("a", json!({})).await, "ok");

    pawlgate.run(&["halt", "--user", "ann", "--expire", "3s"]).unwrap();
    assert_eq!(agent.check("a").await, "halted");
    agent.sees("a", "ok").await;
    assert_eq!(pawlgate.json(&["halts"]), json!([]));
    assert_contains(
        str::from_utf8(&pawlgate.attempt(&["halt", "--tool", "b"]).unwrap().stderr).unwrap(),
        "no policy has such a tool",
    );
    assert_contains(&pawlgate.error(&["halt", "--user", ""]), "a value is required");
}

#[tokio::test(flavor = "multi_thread")]
async fn halts_and_their_authentication_need_neither_postgres_nor_redis() {
    let mut cluster = cluster_with(pawlgate(), 3, TOOLS, 2);
    let (agents, oncall) =
        (agents(&cluster, "ann"), cluster.pawlgate.run(&["operators", "add", "oncall", "--role", "operator"]).unwrap());
    cluster.postgres.process.kill();
    cluster.redis.process.kill();
    cluster.controls.iter_mut().for_each(|control| control.restart().unwrap());
    let all_live = async || cluster.pawlgate.column(&["nodes", "list"], "state") == json!(["live", "live"]);
    eventually("the enforcers are back", all_live).await;

    let as_oncall = |args: &[&str]| cluster.pawlgate.json(&[args, &["--admin-token", &oncall]].concat());
    assert_eq!(as_oncall(&["halt", "--conversation", "c"])["acknowledged"].as_array().unwrap().len(), 2);
    as_oncall(&["breakers", "open", "order.query"]);
    for agent in &agents {
        assert_eq!(
            [agent.in_conversation("c").check("mail").await, agent.check("order.query").await],
            ["halted", "breaker_open"]
        );
    }
    assert_eq!(as_oncall(&["resume", "--conversation", "c"])["lifted"].as_array().unwrap().len(), 1);
    assert_eq!(agents[0].in_conversation("c").check("mail").await, "unavailable");

    cluster.postgres.restart().unwrap();
    let by_oncall = async || {
        let changes = cluster.pawlgate.run(&["audit", "changes"]).unwrap_or_default();
        changes.lines().filter(|line| line.contains(" oncall ")).count() == 3
    };
    eventually("the changes are on record", by_oncall).await;
}
