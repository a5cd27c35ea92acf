//! Many upstreams behind one endpoint.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use axum::{Json, Router, routing::post};
use serde_json::{Value, json};

use crate::support::*;

/// A modern server with the one tool `odd`. Once `is_stuck`, it never lists; with `cursor`, its list never ends.
async fn odd(is_stuck: Arc<AtomicBool>, cursor: Option<&'static str>) -> String {
    let answer = async move |Json(request): Json<Value>| {
        if request["method"] == "tools/list" && is_stuck.load(Ordering::SeqCst) {
            std::future::pending::<()>().await;
        }
        Json(
            json!({"jsonrpc": "2.0", "id": request["id"], "result": {"supportedVersions": ["2026-07-28"], "tools": [{"name": "odd", "inputSchema": {"type": "object", "properties": {"amount": {}}}}], "nextCursor": cursor}}),
        )
    };
    serve(Router::new().route("/", post(answer))).await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stuck_dead_or_endless_member_costs_only_its_own_tools() {
    let (upstream, is_stuck, dead) =
        (Upstream::start(&["a", "b", "c"]).await, Arc::new(AtomicBool::new(false)), testbed::free_port());
    let urls = [
        odd(is_stuck.clone(), None).await,
        odd(Arc::default(), Some("same")).await,
        format!("http://127.0.0.1:{dead}/mcp"),
    ];
    let urls =
        Vec::from_iter(urls.into_iter().chain((3..19).map(|_| format!("http://127.0.0.1:{}/mcp", upstream.port))));
    let lines =
        |line: &dyn Fn(usize, &str) -> String| String::from_iter(urls.iter().enumerate().map(|(n, url)| line(n, url)));
    let upstreams = lines(&|n, url| format!("  u{n}: {{mcp: '{url}', prefix: u{n}_}}\n"));
    let tools = lines(&|n, _| format!("  'u{n}_*': {{upstream: u{n}, effect: read}}\n"));
    let policy = format!("upstreams:\n{upstreams}tools:\n{tools}rules:\n  - allow: {{}}\n");
    let mut solo = Solo::start(&policy);
    eventually("the endless list is given up", async || {
        solo.node.process.log().contains("`u1`: its list of tools never ends")
    })
    .await;
    solo.wait_for_pin(&policy, "u0_odd").await;
    is_stuck.store(true, Ordering::SeqCst);
    solo.node.restart().unwrap();
    solo.node.wait_ready().unwrap();

    let agent = solo.agent("ann", "");
    let names = agent.tool_names().await;
    assert_eq!((names.len(), &names[..3]), (49, &["u0_odd", "u3_a", "u3_b"].map(String::from)[..]));
    assert_eq!([agent.code("u18_c", json!({})).await, agent.code("u2_x", json!({})).await], ["ok", "upstream_failed"]);
    assert_eq!(upstream.calls()[0].json["params"]["name"], "c");
    Upstream::start_at(Era::Legacy, dead, &["x"]).await;
    assert_eq!(agent.code("u2_x", json!({})).await, "ok");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_name_that_clashes_or_is_too_long_is_an_error_that_shows_how_to_rename() {
    let long = "l".repeat(65);
    let (one, other) = (Upstream::start(&["search", &long]).await, Upstream::start(&["search"]).await);
    let policy = |tools: &str| {
        one.policy(&format!("  other: {{mcp: 'http://127.0.0.1:{}/mcp'}}\ntools:\n{tools}\nrules: []", other.port))
    };
    let solo = Solo::start(&policy("  search: {upstream: other, effect: read}"));
    let globbed = "  search: {upstream: other, effect: read}\n  '*': {upstream: shop, effect: read}";
    let error = solo.pawlgate.apply(&policy(globbed)).unwrap_err().to_string();
    for hint in [
        "`shop` and `other` both offer `search`; give one of them a `prefix`",
        "shop_search: {upstream: shop, upstream_name: search,",
        "more than 64 characters",
    ] {
        assert_contains(&error, hint);
    }
    let renamed = format!(
        "{globbed}\n  shop_search: {{upstream: shop, upstream_name: search, effect: read}}\n  short: {{upstream: shop, upstream_name: {long}, effect: read}}"
    );
    solo.pawlgate.apply(&policy(&renamed)).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_change_behind_a_pin_raises_an_alert_and_an_unpinned_server_is_followed() {
    let (upstream, (sender, mut notices)) = (Upstream::start(&["a"]).await, tokio::sync::mpsc::unbounded_channel());
    let webhook = serve(Router::new().route("/", post(async move |body: String| sender.send(body).unwrap()))).await;
    let policy = upstream.policy(&format!(
        "  free: {{mcp: 'http://127.0.0.1:{}/mcp', prefix: free_, pin: false}}
tools:
  '*': {{upstream: shop, effect: read, description: Ours.}}
  'free_*': {{upstream: free, effect: read}}
rules: [allow: {{}}]
approvals: {{notify: [{{format: json, url: '{webhook}/'}}]}}",
        upstream.port
    ));
    let solo = Solo::start(&policy);
    let agent = solo.agent("ann", "");
    assert_eq!(agent.tools().await[0]["description"], "Ours.");
    upstream.set_tools(vec![json!({"name": "a"}), json!({"name": "b"})]);
    solo.pawlgate.apply(&format!("{policy}\naudit: {{slow: 1s}}")).unwrap();
    assert_contains(&notices.recv().await.unwrap(), "the tools of the upstream `shop` have changed");
    eventually("the unpinned one is followed", async || agent.tool_names().await == ["a", "free_a", "free_b"]).await;
}
