//! Outside issuers, and what upstreams are told of the caller.

use jsonwebtoken::{Algorithm, DecodingKey, Validation, get_current_timestamp, jwk::JwkSet};
use serde_json::{Value, json};

use crate::support::*;

fn policy(issuer: &Issuer, jwks: &str) -> String {
    format!(
        "identity:
  issuers: [{{url: '{}', audience: gate{jwks}}}]
  claims: {{tenant: org, roles: realm.roles}}
  service_accounts: ['svc-*']
  workloads: [svc-nightly]
  max_delegation_depth: 1
tools: {{a: {{effect: read}}}}
rules: [allow: {{roles: [support], when: caller.tenant == 'acme'}}]",
        issuer.url
    )
}

/// Why the token is turned away; empty if it is not.
async fn rejection(solo: &Solo, token: &str) -> String {
    let answer = Agent::new(&solo.node, token).request("tools/list", json!({})).await;
    assert_eq!(answer.status == 200, answer.json["error"].is_null());
    answer.json["error"]["message"].as_str().unwrap_or_default().into()
}

#[tokio::test(flavor = "multi_thread")]
async fn only_complete_live_tokens_of_a_listed_issuer_count() {
    let keys = [Algorithm::RS256, Algorithm::ES256, Algorithm::EdDSA, Algorithm::HS256]
        .map(|algorithm| Key::new(algorithm, &format!("{algorithm:?}")));
    let issuer = Issuer::start(&keys.each_ref()).await;
    let solo = Solo::start(&policy(&issuer, ""));
    for key in &keys[..3] {
        let agent = Agent::new(
            &solo.node,
            &issuer.token(key, json!({"realm": {"roles": ["support"]}, "aud": ["other", "gate"]})),
        );
        crate::grpc::permit(agent.grpc().begin(crate::grpc::begin("a", json!({}))).await);
    }
    let now = get_current_timestamp();
    for (changes, reason) in [
        (json!({"iss": null}), "no `iss` claim"),
        (json!({"iss": "https://other.example"}), "not among `identity.issuers`"),
        (json!({"iss": "pawlgate", "aud": "pawlgate"}), "does not list"),
        (json!({"aud": null}), "no `aud` claim"),
        (json!({"aud": "other"}), "another audience"),
        (json!({"exp": null}), "no `exp` claim"),
        (json!({"exp": now - 2}), "expired"),
        (json!({"nbf": now + 300}), "not valid yet"),
        (json!({"sub": null}), "names no user"),
        (json!({"org": null}), "no `org` claim"),
        (json!({"sub": "svc-mailer"}), "must act for a user"),
        (json!({"act": {"sub": "a", "act": {"sub": "b"}}}), "delegated more than 1"),
    ] {
        assert_contains(&rejection(&solo, &issuer.token(&keys[2], changes)).await, reason);
    }
    for changes in [json!({"sub": "svc-nightly"}), json!({"act": {"sub": "svc-mailer"}})] {
        assert_eq!(rejection(&solo, &issuer.token(&keys[2], changes)).await, "");
    }
    assert_contains(&rejection(&solo, &issuer.token(&keys[3], json!({}))).await, "only RS256, ES256 and EdDSA");
    assert_contains(
        &rejection(&solo, &issuer.token(&Key::new(Algorithm::ES256, "ES256"), json!({}))).await,
        "signature is wrong",
    );
    assert_contains(&rejection(&solo, "").await, "send an agent token");

    let brief = issuer.token(&keys[2], json!({"exp": get_current_timestamp() + 3}));
    assert_eq!(rejection(&solo, &brief).await, "");
    eventually("the cached token expires", async || rejection(&solo, &brief).await.contains("expired")).await;
    assert_eq!(*issuer.fetches.lock(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_key_costs_one_fetch_and_an_outage_costs_no_key() {
    let [old, new] = ["old", "new"].map(|id| Key::new(Algorithm::ES256, id));
    let issuer = Issuer::start(&[&old]).await;
    let policy = policy(&issuer, &format!(", jwks_url: '{}/keys'", issuer.url));
    let solo = Solo::start(&policy);
    assert_eq!(rejection(&solo, &issuer.token(&old, json!({}))).await, "");

    issuer.publish(&[&new]);
    let racing =
        futures_util::future::join_all((0..10).map(async |_| rejection(&solo, &issuer.token(&new, json!({}))).await))
            .await;
    assert_eq!((racing, *issuer.fetches.lock()), (vec![String::new(); 10], 2));
    assert_contains(&rejection(&solo, &issuer.token(&old, json!({}))).await, "does not list");

    *issuer.keys.lock() = None;
    let stranger = async || {
        rejection(&solo, &issuer.token(&Key::new(Algorithm::ES256, &fastrand::u64(..).to_string()), json!({}))).await
    };
    let mut strangers = 0;
    eventually("it has tried to fetch again", async || {
        strangers += u32::from(stranger().await.contains("does not list"));
        *issuer.fetches.lock() == 3
    })
    .await;
    assert!(strangers > 5, "unknown key ids are fetched for without a pause");
    solo.pawlgate.apply(&format!("{policy}\nconversation: {{max_calls: 9}}")).unwrap();
    assert_eq!(rejection(&solo, &issuer.token(&new, json!({}))).await, "");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_upstream_gets_the_policys_credentials_and_a_statement_and_never_the_token() {
    let (upstream, mut pawlgate) = (Upstream::start(&["a"]).await, pawlgate());
    pawlgate.env.extend([
        ("PAWLGATE_SECRET_SHOP".into(), "shop-key".into()),
        ("PAWLGATE_SECRET_OWN_ANN".into(), "anns-key".into()),
    ]);
    std::fs::create_dir_all(pawlgate.path("secrets/own")).unwrap();
    std::fs::write(pawlgate.path("secrets/own/b.ob"), "bobs-key\r\n").unwrap();
    std::fs::write(pawlgate.path("secrets/other"), "not-yours").unwrap();
    let headers = "/mcp\n    headers: {Authorization: 'Bearer ${secret:shop}', X-Own: '${secret:own/{caller.user}}'}\n";
    let policy = upstream.open_policy("identity: {anonymous: {user: ann, tenant: guests}}").replace("/mcp\n", headers);
    let solo = Solo::start_with(pawlgate, &policy, &["--secrets", "secrets"]);

    let ann = solo.agent("ann", "--role support --agent bot");
    for agent in [&ann, &ann, &solo.agent("b.ob", ""), &Agent::new(&solo.node, "")] {
        assert_eq!(agent.code("a", json!({})).await, "ok");
    }
    for user in ["../other", "ANN"] {
        assert_eq!(solo.agent(user, "").code("a", json!({})).await, "upstream_failed");
    }
    assert_eq!(Agent::new(&solo.node, "forged").call("a", json!({})).await.status, 401);

    let calls = upstream.calls();
    let header = |name: &str| calls.iter().map(|call| call.headers[name].to_str().unwrap()).collect::<Vec<_>>();
    assert_eq!(
        (header("authorization"), header("x-own")),
        (vec!["Bearer shop-key"; 4], vec!["anns-key", "anns-key", "bobs-key", "anns-key"])
    );
    assert!(
        calls.iter().all(|call| { call.headers.values().all(|value| !value.to_str().unwrap().contains(&ann.token)) })
    );

    let keys: JwkSet =
        http().get(format!("{}/.well-known/jwks.json", solo.node.url)).send().await.unwrap().json().await.unwrap();
    let mut validation = Validation::new(Algorithm::EdDSA);
    validation.set_audience(&["shop"]);
    validation.set_issuer(&["pawlgate:default"]);
    let claims = |token| {
        jsonwebtoken::decode::<Value>(token, &DecodingKey::from_jwk(&keys.keys[0]).unwrap(), &validation)
            .unwrap()
            .claims
    };
    let statements = header("pawlgate-caller");
    let first = claims(statements[0]);
    assert_eq!(
        json!([first["sub"], first["tenant"], first["agent"], first["roles"]]),
        json!(["ann", "acme", "bot", ["support"]])
    );
    assert!(first["exp"].as_u64().unwrap() <= get_current_timestamp() + 900 && statements[0] == statements[1]);
    assert_eq!(claims(statements[3])["tenant"], "guests");
    assert_eq!(Agent::new(&solo.node, statements[0]).call("a", json!({})).await.status, 401);
    assert!(!solo.pawlgate.run(&["policy", "show"]).unwrap().contains("shop-key"));
}

#[tokio::test(flavor = "multi_thread")]
async fn run_finds_a_secret_that_is_put_in_its_folder_later() {
    let upstream = Upstream::start(&["a"]).await;
    let solo = Solo::start(&upstream.open_policy(""));
    solo.pawlgate.write(".pawlgate/secrets/key", "came-later");
    solo.pawlgate
        .apply(&upstream.open_policy("").replace("/mcp\n", "/mcp\n    headers: {x-key: '${secret:key}'}\n"))
        .unwrap();
    assert_eq!(solo.agent("ann", "").code("a", json!({})).await, "ok");
    assert_eq!(upstream.calls()[0].headers["x-key"], "came-later");
}
