//! Arguments, and the schemas that they are held to.

use serde_json::{Value, json};

use crate::support::*;

fn refund(maximum: u32) -> Value {
    let properties = json!({"order_id": {"type": "string"}, "amount": {"type": "number", "maximum": maximum}, "tenant_id": {}, "force": {}, "notes": {}});
    json!({"name": "refund", "x-new": 1, "inputSchema": {"type": "object", "properties": properties, "required": ["order_id", "tenant_id"]}})
}

#[tokio::test(flavor = "multi_thread")]
async fn arguments_are_held_to_the_policy_and_to_the_tools_own_schema() {
    let upstream = Upstream::start(&[]).await;
    upstream.set_tools(vec![refund(1000), json!({"name": "hidden"}), json!({"name": "unlisted"})]);
    let policy = "tools:
  refund:
    upstream: shop
    effect: write
    allow_params: [order_id, amount, notes]
    set_args: {tenant_id: '{caller.tenant}'}
    params: {amount: {exclusiveMinimum: 0}}
  hidden: {upstream: shop, effect: read}
rules: [allow: {tools: [refund]}, allow: {roles: [lead]}]
content: {max_depth: 2}";
    let solo = Solo::start(&upstream.policy(policy));
    let agent = solo.agent("ann", "");

    let properties = json!({"order_id": {"type": "string"}, "amount": {"type": "number", "maximum": 1000, "exclusiveMinimum": 0}, "notes": {}});
    let schema = json!({"type": "object", "properties": properties, "required": ["order_id"]});
    assert_eq!(agent.tools().await, [json!({"name": "refund", "x-new": 1, "inputSchema": schema})]);
    assert_eq!(solo.agent("bob", "--role lead").tool_names().await, ["refund", "hidden"]);

    for (arguments, rule, cause) in [
        (json!({"order_id": "1", "force": true}), "tools.refund.allow_params", "`force` is not allowed"),
        (json!({"order_id": "1", "tenant_id": "rival"}), "tools.refund.allow_params", "`tenant_id` is not allowed"),
        (
            json!({"order_id": "1", "amount": 0}),
            "tools.refund.params",
            "`amount` is less than or equal to the minimum of 0",
        ),
        (json!({"order_id": "1", "amount": "900"}), "schema", "`amount` is not of type"),
        (json!({"amount": 1}), "schema", "\"order_id\" is a required property"),
        (json!({"order_id": "1", "notes": [[]]}), "content.max_depth", "more than 2 levels"),
    ] {
        let answer = agent.call("refund", arguments).await;
        assert_eq!((answer.code(), answer.refusal()["rule"].as_str().unwrap()), ("invalid_arguments", rule));
        assert_contains(answer.sentence(), cause);
    }
    assert_eq!(agent.code("refund", json!({"order_id": "{caller.user}", "notes": []})).await, "ok");
    assert_eq!(upstream.arguments(), [json!({"order_id": "{caller.user}", "notes": [], "tenant_id": "acme"})]);

    let misspelt =
        upstream.policy("tools: {refund: {upstream: shop, effect: write}}\nrules:\n  - deny: {when: args.amout > 5}");
    eventually("the tools are pinned", async || solo.pawlgate.apply(&misspelt).is_err()).await;
    assert_contains(
        &solo.pawlgate.apply(&misspelt).unwrap_err().to_string(),
        "applied.yaml:6:18: no argument named `amout`; closest is `amount`",
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pin_outlasts_a_change_of_the_server_until_it_is_accepted() {
    let upstream = Upstream::start(&[]).await;
    upstream.set_tools(vec![refund(10)]);
    let mut solo = Solo::start(&upstream.open_policy(""));
    let (agent, large) = (solo.agent("ann", ""), json!({"order_id": "1", "tenant_id": "t", "amount": 50}));
    solo.wait_for_pin(&upstream.open_policy(""), "refund").await;

    upstream.set_tools(vec![refund(100), json!({"name": "new"})]);
    solo.node.restart().unwrap();
    eventually("the change is seen", async || {
        solo.pawlgate.run(&["policy", "accept", "--dry-run"]).unwrap().contains("+    \"name\": \"new\"")
    })
    .await;
    assert_eq!(agent.tools().await, [refund(10)]);
    assert_eq!(
        [agent.code("refund", large.clone()).await, agent.code("new", json!({})).await],
        ["invalid_arguments", "not_allowed"]
    );

    assert_contains(&solo.pawlgate.run(&["policy", "accept"]).unwrap(), "+          \"maximum\": 100,");
    eventually("the new tool is listed", async || agent.tool_names().await == ["refund", "new"]).await;
    assert_eq!(agent.code("refund", large).await, "ok");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_upstream_that_starts_late_blocks_nothing_and_serves_its_first_call() {
    let port = testbed::free_port();
    let policy = format!(
        "upstreams: {{shop: {{mcp: 'http://127.0.0.1:{port}/mcp'}}}}\ntools: {{a: {{upstream: shop, effect: write}}}}\nrules: [allow: {{}}]"
    );
    let solo = Solo::start(&format!("{policy}\nlimits: {{cap: {{calls: 1, window: 1h}}}}"));
    let agent = solo.agent("ann", "");
    let answer = agent.call("a", json!({})).await;
    assert_eq!(
        (answer.code(), &answer.refusal()["retryable"], agent.tools().await.len()),
        ("upstream_failed", &json!(true), 0)
    );

    let upstream = Upstream::start_at(Era::Modern, port, &["a"]).await;
    assert_eq!((agent.code("a", json!({})).await, upstream.calls().len()), ("ok".into(), 1));
}

#[tokio::test(flavor = "multi_thread")]
async fn guards_hold_on_a_tool_whose_schema_says_nothing() {
    let upstream = Upstream::start(&["a"]).await;
    let policy = "tools: {a: {upstream: shop, effect: write, params: {n: {maximum: 5}, all: {items: {properties: {n: {maximum: 5}}}}}}}
rules: [allow: {}, deny: {when: has(args.amount) && args.amount > 500}]";
    let solo = Solo::start(&upstream.policy(policy));
    let agent = solo.agent("ann", "");
    for arguments in [
        json!({"Amount": 900}),
        json!({"N": 900}),
        json!({"n": "900"}),
        json!({"all": [{"n": "900"}]}),
        json!({"all": ["900"]}),
    ] {
        assert_eq!(agent.code("a", arguments.clone()).await, "invalid_arguments", "{arguments}");
    }
    assert_eq!(agent.code("a", json!({"Other": 1, "n": 5, "all": [{"n": 5}]})).await, "ok");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_first_version_is_checked_as_soon_as_its_tools_are_known() {
    let (upstream, pawlgate) = (Upstream::start(&[]).await, pawlgate());
    upstream.set_tools(vec![refund(10)]);
    let policy = "tools: {refund: {upstream: shop, effect: write}, refnd2: {upstream: shop, effect: read}}
rules: [deny: {tools: [refund], when: has(args.ammount)}]";
    std::fs::write(pawlgate.path("policy.yaml"), upstream.policy(policy)).unwrap();
    let said = pawlgate.error(&["run", "policy.yaml", "--listen=127.0.0.1:0", "--admin-listen=127.0.0.1:0"]);
    assert_contains(&said, "error: version 1:5:39: no argument named `ammount`; closest is `amount`");
    assert_contains(&said, "the upstream `shop` has no pinned tool named `refnd2`; closest is `refund`");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_server_that_fails_its_first_request_is_not_taken_for_a_legacy_one() {
    let upstream = Upstream::start(&["a"]).await;
    upstream.stumble();
    let solo = Solo::start(&upstream.open_policy(""));
    let agent = solo.agent("ann", "");
    eventually("its tools are listed", async || agent.tool_names().await == ["a"]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_schema_that_cannot_be_read_costs_only_its_own_tool() {
    let upstream = Upstream::start(&[]).await;
    let deep = (0..200).fold(json!({}), |inner, _| json!({"not": inner}));
    upstream.set_tools(vec![json!({"name": "a", "inputSchema": deep}), json!({"name": "b", "inputSchema": {}})]);
    let solo = Solo::start(&upstream.open_policy(""));
    let agent = solo.agent("ann", "");
    assert_eq!([agent.code("a", json!({})).await, agent.code("b", json!({})).await], ["upstream_failed", "ok"]);
    assert_eq!(upstream.calls().len(), 1);
}
