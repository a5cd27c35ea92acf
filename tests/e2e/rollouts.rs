//! Shadows and canaries.

use std::sync::Arc;

use futures_util::future::join_all;
use parking_lot::Mutex;
use serde_json::json;

use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn a_shadow_counts_apart_changes_no_call_and_is_promoted() {
    let upstream = Upstream::start(&["a"]).await;
    let policy = |calls| upstream.open_policy(&format!("limits: {{cap: {{calls: {calls}, window: 1h}}}}"));
    let mut cluster = cluster(&policy(8), 2);
    cluster.pawlgate.write("new.yaml", &policy(3));
    assert_contains(&cluster.pawlgate.error(&["policy", "promote"]), "has no version in shadow or on canary");
    let ann = agents(&cluster, "ann");
    assert_eq!(ann[0].code("a", json!({"before": true})).await, "ok");
    assert_eq!(cluster.pawlgate.json(&["policy", "apply", "new.yaml", "--shadow"])["version"], 2);
    cluster.enforcers[1].restart().unwrap();
    for n in 0..6 {
        assert_eq!(ann[n % 2].code_with_retries("a", json!({"n": n})).await, "ok");
    }

    let pawlgate = &cluster.pawlgate;
    for _ in 0..2 {
        let status = pawlgate.json(&["policy", "status"]);
        let (shadow, first) = (&status["shadow"], &status["shadow"]["differences"][0]);
        assert_eq!(
            json!([
                status["version"],
                status["candidate"]["stage"],
                shadow["changed"],
                first["rule"],
                first["now"],
                first["examples"][0]["arguments"]
            ]),
            json!([1, "shadow", 4, "cap", "refuse", r#"{"n":2}"#])
        );
    }
    assert!(pawlgate.export().iter().all(|call| call["policy_version"] == 1));
    assert_eq!(pawlgate.json(&["policy", "show"])["version"], 1);
    assert_eq!(pawlgate.json(&["policy", "promote"])["version"], 3);
    assert_eq!((ann[1].code("a", json!({})).await.as_str(), upstream.calls().len()), ("quota_exceeded", 7));
    pawlgate.run(&["policy", "rollback"]).unwrap();
    assert_eq!(ann[0].code("a", json!({})).await, "ok");
    assert_eq!(pawlgate.column(&["policy", "history"], "stage"), json!([null, "shadow", null, null]));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_canary_holds_a_stable_share_and_raises_an_alert_when_its_refusals_jump() {
    let notices = Arc::new(Mutex::new(String::new()));
    let hook = axum::routing::post({
        let notices = Arc::clone(&notices);
        async move |body: String| notices.lock().push_str(&body)
    });
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let notify =
        format!("approvals: {{notify: [{{format: json, url: 'http://{}/'}}]}}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(hook)).into_future());
    let upstream = Upstream::start(&["a"]).await;
    let cluster = cluster(&upstream.open_policy(&notify), 2);
    let (pawlgate, ann) = (&cluster.pawlgate, agents(&cluster, "ann"));
    pawlgate.write("new.yaml", &upstream.open_policy(&format!("  - deny: {{}}\n{notify}")));
    let refused = async |node: usize| {
        let codes = join_all((0..200).map(async |n| {
            ann[node].in_conversation(&format!("c{n}")).code_with_retries("a", json!({"n": fastrand::u64(..)})).await
        }));
        Vec::from_iter(codes.await.into_iter().enumerate().filter(|(_, code)| code != "ok").map(|(n, _)| n))
    };

    pawlgate.run(&["policy", "apply", "new.yaml", "--canary", "20"]).unwrap();
    let fifth = refused(0).await;
    assert!((25..55).contains(&fifth.len()), "{}", fifth.len());
    assert_eq!((refused(1).await, upstream.calls().len()), (fifth.clone(), 400 - 2 * fifth.len()));
    assert_eq!(ann[0].in_conversation(&format!("c{}", fifth[0])).tool_names().await, [""; 0]);
    let status = pawlgate.json(&["policy", "status"]);
    assert_eq!(
        json!([status["canary"]["refused"], status["rest"]["refused"], status["has_jumped"]]),
        json!([2 * fifth.len(), 0, true])
    );
    eventually("the alert is sent", async || notices.lock().contains("on canary, refuses")).await;

    pawlgate.run(&["policy", "apply", "new.yaml", "--canary", "60%"]).unwrap();
    let wider = refused(0).await;
    assert!(wider.len() > 90 && fifth.iter().all(|n| wider.contains(n)));
    pawlgate.run(&["policy", "rollback"]).unwrap();
    assert_eq!((refused(1).await, pawlgate.json(&["policy", "status"])["candidate"].is_null()), (vec![], true));

    pawlgate.write("new.yaml", &upstream.open_policy("identity: {anonymous: {user: a, tenant: b}}"));
    assert_contains(&pawlgate.error(&["policy", "apply", "new.yaml", "--canary", "5"]), "cannot change `identity`");
    assert_contains(&pawlgate.error(&["policy", "apply", "new.yaml", "--canary", "100"]), "from 1 to 99");
}
