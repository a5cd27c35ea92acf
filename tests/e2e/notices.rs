//! Webhooks.

use std::sync::Arc;

use axum::{Router, extract::Request, http::StatusCode, routing::post};
use jsonwebtoken::{Algorithm, DecodingKey, Validation, decode, jwk::JwkSet};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn each_webhook_gets_each_notice_once_after_failures_and_a_restart_with_the_callers_text_inert() {
    let (taken, is_up) =
        (Arc::new(Mutex::new(Vec::<(String, Option<String>, String)>::new())), Arc::new(Mutex::new(false)));
    let hook = post({
        let (taken, is_up) = (Arc::clone(&taken), Arc::clone(&is_up));
        async move |request: Request| {
            let path = request.uri().to_string();
            let signature = request.headers().get("pawlgate-signature").map(|value| value.to_str().unwrap().to_owned());
            let body =
                String::from_utf8(axum::body::to_bytes(request.into_body(), 1 << 20).await.unwrap().into()).unwrap();
            match (path.as_str(), *is_up.lock()) {
                ("/slack", false) => (StatusCode::BAD_GATEWAY, ""),
                ("/feishu", false) => (StatusCode::OK, r#"{"code":9499}"#),
                _ => (taken.lock().push((path, signature, body)), (StatusCode::OK, "ok")).1,
            }
        }
    });
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let base = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, Router::new().fallback(hook)).into_future());

    let upstream = Upstream::start(&["t"]).await;
    let hooks =
        ["slack", "feishu", "json"].map(|format| format!("{{format: {format}, url: '{base}/{format}'}}")).join(", ");
    let policy = upstream.open_policy(&format!(
        "  - approve: {{}}\nconversation: {{max_refusals: 0}}\napprovals:\n  hold: 0s\n  notify: [{hooks}, {{format: dingtalk, url: '{base}/dingtalk', secret: '${{secret:bot}}'}}]\n"
    ));
    let mut pawlgate = pawlgate();
    pawlgate.env.push(("PAWLGATE_SECRET_BOT".into(), "SEC0123456789".into()));
    let mut solo = Solo::start_with(pawlgate, &policy, &["--public-url=https://gate.example"]);
    let (ann, note) = (solo.agent("ann", ""), "<!channel> <at user_id=all> @all [x](https://evil.test)");
    let id = ann.call("t", json!({"note": note})).await.refusal()["approval_id"].as_str().unwrap().to_owned();
    eventually("two have it", async || taken.lock().len() == 2).await;
    tokio::time::sleep(std::time::Duration::from_millis(500)).await;
    solo.node.restart().unwrap();
    *is_up.lock() = true;
    eventually("all have it", async || taken.lock().len() == 4).await;
    let keys: JwkSet =
        http().get(format!("{}/.well-known/jwks.json", solo.node.url)).send().await.unwrap().json().await.unwrap();
    for (path, signature, body) in std::mem::take(&mut *taken.lock()) {
        let is_signed = signature.is_some();
        if let Some(signature) = signature {
            let mut validation = Validation::new(Algorithm::EdDSA);
            validation.set_audience(&["pawlgate:webhook"]);
            let claims = decode::<Value>(&signature, &DecodingKey::from_jwk(&keys.keys[0]).unwrap(), &validation)
                .unwrap()
                .claims;
            let hash = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, body.as_bytes());
            assert_eq!(claims["sha256"], hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect::<String>());
        }
        assert_contains(&body, &format!("https://gate.example/approvals/{id}"));
        assert_eq!((is_signed, path.contains("sign=")), (path == "/json", path.starts_with("/dingtalk")));
        assert!(
            is_signed || !["<", "@", "](", "evil.test", "https://evil"].iter().any(|part| body.contains(part)),
            "{body}"
        );
    }

    assert_eq!(solo.agent("bob", "").code("t", json!([])).await, "conversation_stopped");
    eventually("all have the alert", async || taken.lock().len() == 4).await;
    assert!(taken.lock().iter().all(|(.., body)| body.contains("stopped a conversation")));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_breaker_that_opens_is_told() {
    let taken = Arc::new(Mutex::new(String::new()));
    let hook = post({
        let taken = Arc::clone(&taken);
        async move |body: String| taken.lock().push_str(&body)
    });
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let rest = format!(
        "breaker: {{min_calls: 2}}\napprovals: {{notify: [{{format: slack, url: 'http://{}'}}]}}\n",
        listener.local_addr().unwrap()
    );
    tokio::spawn(axum::serve(listener, Router::new().fallback(hook)).into_future());
    let upstream = Upstream::start(&["t"]).await;
    let solo = Solo::start(&upstream.open_policy(&rest));
    for user in ["ann", "bob"] {
        solo.agent(user, "").call("t", json!({"act": "crash"})).await;
    }
    eventually("it is told", async || taken.lock().contains("the breaker of `t` is open")).await;
}
