use serde_json::json;

use crate::support::*;

async fn exchange(parent: &Agent, more: &[(&str, &str)]) -> Answer {
    let usual = [
        ("grant_type", "urn:ietf:params:oauth:grant-type:token-exchange"),
        ("subject_token", &parent.token),
        ("subject_token_type", "urn:ietf:params:oauth:token-type:jwt"),
    ];
    let form = url::form_urlencoded::Serializer::new(String::new()).extend_pairs(usual.iter().chain(more)).finish();
    Answer::of(http().post(format!("{}/oauth/token", parent.url)).body(form)).await
}

async fn child(parent: &Agent, more: &[(&str, &str)]) -> Agent {
    let (answer, mut child) = (exchange(parent, more).await, parent.clone());
    child.token = answer.json["access_token"].as_str().unwrap_or_else(|| panic!("{answer:?}")).into();
    child
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sub_agent_keeps_its_user_and_can_only_do_less() {
    let cluster = cluster(
        "identity: {max_delegation_depth: 2}
tools: {a: {effect: read}, b: {effect: read}, c: {effect: read}, d: {effect: read}}
rules: [allow: {tools: [a, b, d], agents: [planner]}, allow: {tools: [c], scopes: [admin]}, deny: {tools: [d], scopes: [trial]}]",
        2,
    );
    let parent = Agent::new(
        &cluster.enforcers[0],
        &cluster.pawlgate.token("ann", "--agent planner --scope admin --scope trial --scope read --conversation c1"),
    );
    let codes = async |agent: &Agent| {
        futures_util::future::join_all(["a", "b", "c", "d"].map(|tool| agent.check(tool)))
            .await
            .iter()
            .map(|code| code == "ok")
            .collect::<Vec<_>>()
    };
    let first = child(&parent, &[("actor", "searcher"), ("scope", "read")]).await.at(&cluster.enforcers[1]);
    assert_eq!(codes(&first).await, [true, true, false, false]);
    let narrow = child(&parent, &[("tools", "a c")]).await;
    let second =
        child(&narrow, &[("tools", "*"), ("actor_token", &cluster.pawlgate.token("svc", "--agent reader"))]).await;
    assert_eq!(codes(&second).await, [true, false, true, false]);

    for (agent, more, error) in [
        (&first, ("scope", "admin"), "invalid_scope"),
        (&second, ("actor", "x"), "2 times"),
        (&parent, ("tool", "a"), "no parameter"),
        (&parent, ("tools", "e"), "no tool"),
        (&parent, ("budget", "5%"), "no budget"),
    ] {
        let answer = exchange(agent, &[more]).await;
        assert!(answer.status == 400 && answer.text.contains(error), "{answer:?}");
    }
    second
        .grpc()
        .begin(api::BeginRequest { tool: "a".into(), conversation: "fresh".into(), ..Default::default() })
        .await
        .unwrap();
    let call = cluster.pawlgate.export().remove(0);
    assert_eq!(
        json!([call["user"], call["conversation"], call["identity"]["delegation"]]),
        json!(["ann", "c1", ["reader", "sub-agent"]])
    );
    assert_contains(
        &cluster.pawlgate.run(&["audit", "show", "c1"]).unwrap(),
        r#"to "searcher", with the scopes [read]"#,
    );

    cluster.pawlgate.run(&["token", "revoke", &parent.token]).unwrap();
    assert_eq!(second.check("a").await, "Unauthenticated");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_share_of_a_budget_counts_against_both_and_a_parent_is_no_user() {
    let provider = Provider::start().await;
    let solo = Solo::start(&provider.policy("", "tools: {}\nrules: []\nbudgets: {own: {per: [agent], tokens: 4000}}"));
    let parent = solo.agent("ann", "--agent planner");
    let (sub, request) = (
        child(&parent, &[("actor", "searcher"), ("budget", "25%")]).await,
        Provider::request(CHAT, false, 5000, json!({"output": 5000})),
    );
    let grandchild = child(&sub, &[("budget", "999999")]).await;
    assert_eq!(grandchild.ask(CHAT, request.clone()).await.status, 200);
    let spent = *provider.total.lock();
    assert!((900..=1000).contains(&spent) && solo.pawlgate.json(&["budgets"])[0]["spent"] == spent);
    assert_eq!(sub.ask(CHAT, request.clone()).await.json["error"]["pawlgate/refusal"]["rule"], "delegation");
    sub.say("Hello").await;
    assert!(!solo.pawlgate.run(&["audit", "export", "--events"]).unwrap().contains("Hello"));
    assert_eq!(parent.ask(CHAT, request).await.status, 200);
}
