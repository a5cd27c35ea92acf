use serde_json::json;

use crate::support::*;

/// How many of `tries` calls run.
async fn admitted(agent: &Agent, tool: &str, tries: u32) -> usize {
    let mut admitted = 0;
    for n in 0..tries {
        admitted += usize::from(agent.code(tool, json!({"n": n})).await == "ok");
    }
    admitted
}

#[tokio::test(flavor = "multi_thread")]
async fn a_team_cap_a_default_per_user_and_a_higher_cap_for_one_role() {
    let upstream = Upstream::start(&["a"]).await;
    let limits = r#"limits:
  team: {per: [tenant], calls: 9, window: 1h}
  each: {per: [user], calls: '"lead" in caller.roles ? 5 : 2', window: 1h}"#;
    let solo = Solo::start(&upstream.open_policy(limits));
    let mut counts = Vec::new();
    for (user, flags) in
        [("ann", ""), ("ann", "--role lead"), ("bob", ""), ("cat", "--role lead"), ("ann", "--tenant other")]
    {
        counts.push(admitted(&solo.agent(user, flags), "a", 7).await);
    }
    // Ann keeps what she spent when she is promoted, and Cat gets what is left of the team's.
    assert_eq!((counts, upstream.calls().len()), (vec![2, 3, 2, 2, 2], 11));
}

#[tokio::test(flavor = "multi_thread")]
async fn each_scope_has_its_own_counter() {
    let upstream = Upstream::start(&["agent", "client", "conversation", "tool1", "tool2"]).await;
    let limits = "limits:
  agent: {tools: [agent], per: [agent], calls: 1, period: day}
  client: {tools: [client], per: [client], calls: 1, window: 1h}
  conversation: {tools: [conversation], per: [conversation], calls: 1, window: 1h}
  tool: {tools: ['tool*'], per: [tool], calls: 1, window: 1h}";
    let solo = Solo::start(&upstream.open_policy(limits));
    for (tool, user, flags, expected) in [
        ("agent", "ann", "--agent x", 1),
        ("agent", "bob", "--agent x", 0),
        ("agent", "ann", "--agent y", 1),
        ("client", "ann", "", 1),
        ("client", "bob", "", 0),
        ("client", "bob", "--claim client_id=app", 1),
        ("conversation", "ann", "--conversation 1", 1),
        ("conversation", "bob", "--conversation 1", 1),
        ("conversation", "ann", "--conversation 2", 1),
        ("tool1", "ann", "", 1),
        ("tool2", "ann", "", 1),
    ] {
        assert_eq!(admitted(&solo.agent(user, flags), tool, 2).await, expected, "{tool} {user} {flags}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sum_is_exact_and_nothing_lowers_it() {
    let upstream = Upstream::start(&["pay"]).await;
    let solo = Solo::start(&upstream.open_policy("limits:\n  total: {sum: args.amount, max: 0.3, window: 24h}"));
    let agent = solo.agent("ann", "");
    for (amount, code) in [
        (json!(0.1), "ok"),
        (json!(-5), "invalid_arguments"),
        (json!("-5"), "invalid_arguments"),
        (json!(null), "invalid_arguments"),
        (json!([1]), "invalid_arguments"),
        (json!(1e300), "quota_exceeded"),
        (json!(u64::MAX), "quota_exceeded"),
        (json!(0.2), "ok"),
        (json!(1e-9), "quota_exceeded"),
    ] {
        assert_eq!(agent.code("pay", json!({"amount": amount})).await, code, "{amount}");
    }
    assert_eq!(agent.code("pay", json!({})).await, "invalid_arguments");
    assert_eq!(upstream.arguments(), [json!({"amount": 0.1}), json!({"amount": 0.2})]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rate_says_how_long_to_wait_and_its_refusals_stop_nobody() {
    let upstream = Upstream::start(&["a"]).await;
    let policy = "limits:\n  pace: {rate: 'caller.tenant == \"acme\" ? \"1/h\" : \"9/s\"', burst: 3}\nconversation: {max_refusals: 1}";
    let solo = Solo::start(&upstream.open_policy(policy));
    let agent = solo.agent("ann", "");
    assert_eq!(admitted(&agent, "a", 8).await, 3);
    let answer = agent.call("a", json!({})).await;
    assert_eq!(
        (answer.code(), &answer.refusal()["rule"], &answer.refusal()["retryable"]),
        ("rate_limited", &json!("pace"), &json!(true))
    );
    assert!((3_000_000..=3_600_000).contains(&answer.refusal()["retry_after_ms"].as_u64().unwrap()));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_limit_can_warn_alert_or_stop() {
    let upstream = Upstream::start(&["soft", "hard"]).await;
    let limits = "limits:
  watch: {tools: [soft], calls: 4, window: 1h, on_exceed: alert, warn_at: 0.5}
  wall: {tools: [hard], calls: 1, window: 1h, on_exceed: stop_conversation}";
    let solo = Solo::start(&upstream.open_policy(limits));
    let agent = solo.agent("ann", "");
    assert_eq!(admitted(&agent, "soft", 5).await, 5);
    let alerts: Vec<_> = solo.pawlgate.export().iter().map(|record| record["alerts"][0].clone()).collect();
    assert_eq!(
        json!(alerts),
        json!([null, "the limit `watch` is 50% used", null, null, "the limit `watch` is exceeded"])
    );
    assert_contains(&solo.node.process.log(), "the limit `watch` is exceeded");

    assert_eq!(admitted(&agent, "hard", 1).await, 1);
    assert_eq!(agent.call("hard", json!({})).await.refusal()["rule"], "wall");
    assert_eq!(agent.code("soft", json!({})).await, "conversation_stopped");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_kill_forgets_nothing_that_was_spent_in_process() {
    let upstream = Upstream::start(&["a"]).await;
    let mut solo = Solo::start(&upstream.open_policy("limits:\n  cap: {calls: 10, window: 1h}"));
    let agent = solo.agent("ann", "");
    for expected in [4, 4, 2, 0] {
        assert_eq!(admitted(&agent, "a", 4).await, expected);
        solo.node.restart().unwrap();
    }
    assert_eq!(solo.pawlgate.export().iter().filter(|record| record["verdict"] == "allow").count(), 10);
}
