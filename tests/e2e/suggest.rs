use serde_json::json;

use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn suggestions_fit_the_usual_use_keep_comments_and_would_stop_only_the_outlier() {
    let upstream = Upstream::start(&["query", "wipe"]).await;
    let solo = Solo::start(&upstream.policy(
        "tools:
  query:   # looks an order up
    upstream: shop
    effect: read
    allow_params: [id, debug]
  wipe: {upstream: shop, effect: write, action: admin}
rules:
  - allow: {tools: [query, wipe]}
  - deny: {actions: [admin], roles: [trainee]}
limits:
  each: {per: [user], calls: 1000, window: 1h}
",
    ));
    assert_contains(&solo.pawlgate.error(&["policy", "suggest"]), "there is no baseline");
    for (user, calls) in [("a", 2), ("b", 3), ("c", 4), ("d", 2), ("e", 3), ("wild", 30)] {
        let agent = solo.agent(user, "").in_conversation(user);
        for id in 0..calls {
            assert_eq!(agent.code("query", json!({"id": id})).await, "ok");
        }
    }
    let found = solo.pawlgate.json(&["policy", "suggest"]);
    let expected = upstream.policy(
        "tools:
  query:   # looks an order up
    upstream: shop
    effect: read
    allow_params: [id]
    max_calls_per_conversation: 6
rules:
  - allow: {tools: [query]}
limits:
  each: {per: [user], calls: 6, window: 1h}
conversation: {max_calls: 6}
",
    );
    assert_eq!(found["source"], expected);
    assert_eq!(
        json!([found["outliers"].as_array().unwrap().len(), found["outliers"][0]["conversation"], found["changed"]]),
        json!([1, "wild", 24])
    );
    let refused = found["suggestions"].as_array().unwrap().iter().map(|it| it["refuses"].as_u64().unwrap());
    assert!(refused.clone().count() == 5 && refused.sum::<u64>() == 24, "{found}");
    assert_contains(
        &solo.pawlgate.run(&["policy", "suggest", "policy.yaml"]).unwrap(),
        "-    allow_params: [id, debug]\n",
    );
}
