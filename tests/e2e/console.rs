//! The console, in a browser and over plain HTTP.

use std::collections::BTreeMap;

use jsonwebtoken::Algorithm;
use serde_json::json;

use crate::support::*;

const HOSTILE: &str = "<img src=x onerror=alert(1)>\u{202e}txt.exe\u{200b}";

/// Keeps cookies, and follows no redirect.
struct Visitor {
    base: String,
    cookies: BTreeMap<String, String>,
    /// Where the latest answer leads.
    location: String,
}

impl Visitor {
    /// Returns the link too, which is not used yet.
    fn of(solo: &Solo, flags: &[&str]) -> (Self, String) {
        let link = solo.pawlgate.run(&[&["console"], flags].concat()).unwrap();
        let (base, path) = link.split_at(link.find("/login").unwrap());
        (Self { base: base.into(), cookies: BTreeMap::new(), location: String::new() }, path.into())
    }

    async fn send(&mut self, path: &str, form: Option<&str>, site: &str) -> (u16, String) {
        let client = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none()).build().unwrap();
        let url = format!("{}{path}", self.base);
        let request = form.map_or_else(|| client.get(&url), |form| client.post(&url).body(form.to_owned()));
        let cookies = Vec::from_iter(self.cookies.iter().map(|(name, value)| format!("{name}={value}"))).join("; ");
        let response = request.header("cookie", cookies).header("sec-fetch-site", site).send().await.unwrap();
        let header = |name| response.headers().get_all(name).into_iter().map(|value| value.to_str().unwrap());
        assert_contains(&String::from_iter(header("content-security-policy")), "default-src 'none'");
        for cookie in header("set-cookie") {
            let (name, value) = cookie.split(';').next().unwrap().split_once('=').unwrap();
            assert!(cookie.contains("HttpOnly") && cookie.len() < 4096, "{cookie}");
            self.cookies.insert(name.into(), value.into());
        }
        self.cookies.retain(|_, value| !value.is_empty());
        self.location = header("location").collect();
        (response.status().as_u16(), response.text().await.unwrap())
    }

    async fn get(&mut self, path: &str) -> (u16, String) {
        self.send(path, None, "none").await
    }

    async fn csrf(&mut self) -> String {
        self.get("/").await.1.split_once(r#"name="csrf" value=""#).unwrap().1[..64].into()
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn in_a_browser_an_operator_approves_reads_rolls_back_and_halts() {
    let upstream = Upstream::start(&["refund", "look", "wipe"]).await;
    let first = upstream.open_policy("  - approve: {tools: [refund], by: any}\n");
    let solo = Solo::start(&first);
    solo.pawlgate.apply(&format!("{first}  - {{name: no-wipes, deny: {{tools: [wipe]}}}}\n")).unwrap();
    let agent = solo.agent("ann", "").in_conversation("ticket-1");
    agent.say("Please refund my order").await;
    assert_eq!(agent.code("wipe", json!({})).await, "not_allowed");

    let mut browser = python("console.py");
    browser.arg(solo.pawlgate.run(&["console"]).unwrap()).arg(solo.pawlgate.path("watching"));
    let browser = tokio::task::spawn_blocking(move || browser.output().unwrap());
    eventually("the inbox is open", async || solo.pawlgate.path("watching").exists() || browser.is_finished()).await;
    let refund = json!({"amount": 900, "note": HOSTILE});
    let mut code = String::new();
    eventually("the call has run", async || {
        code = agent.code("refund", refund.clone()).await;
        code != "approval_pending" || browser.is_finished()
    })
    .await;
    let output = browser.await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

    assert_eq!((code, upstream.arguments()), ("ok".into(), vec![refund]));
    assert_eq!([agent.code("wipe", json!({})).await, agent.code("look", json!({})).await], ["ok", "halted"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_link_serves_once_and_a_form_needs_its_session_and_role() {
    let solo = Solo::start("tools: {a: {effect: write}}\nrules: [allow: {}]");
    let (mut admin, link) = Visitor::of(&solo, &[]);
    assert_eq!(admin.get("/fleet").await.0, 401);
    assert_eq!((admin.get(&link).await.0, admin.location.as_str()), (303, "/fleet"));
    assert_contains(&Visitor::of(&solo, &[]).0.get(&link).await.1, "link has been used");

    let token = solo.pawlgate.run(&["operators", "add", "vic", "--role", "viewer", "--tenant", "other"]).unwrap();
    let (mut viewer, link) = Visitor::of(&solo, &["--control", &admin.base, "--admin-token", &token]);
    viewer.get(&link).await;
    let (own, others) = (format!("tool=a&csrf={}", admin.csrf().await), format!("tool=a&csrf={}", viewer.csrf().await));
    for (form, site) in [("tool=a", "same-origin"), (&others, "same-origin"), (&own, "same-site")] {
        assert_eq!(admin.send("/halt", Some(form), site).await.0, 403, "{form} from {site}");
    }
    assert_contains(&viewer.send("/halt", Some(&others), "same-origin").await.1, "needs the role");
    assert_eq!(solo.agent("ann", "").check("a").await, "ok");
    assert_eq!(admin.send("/halt", Some(&own), "same-origin").await.0, 303);

    let agent = solo.agent(HOSTILE, "").in_conversation("secret-plan");
    agent.say(HOSTILE).await;
    assert_eq!(agent.code("a", json!({HOSTILE: [HOSTILE]})).await, "halted");
    let found = admin.get("/conversations").await.1;
    let timeline =
        found.split('"').find(|part| part.starts_with("/conversations/timeline")).unwrap().replace("&amp;", "&");
    for page in [admin.get(&timeline).await.1, found] {
        assert!(page.contains("&lt;img") && page.contains("U+202E") && !page.contains("<img src=x"), "{page}");
    }
    assert!(!viewer.get("/conversations").await.1.contains("secret-plan"));
    assert_eq!([viewer.get(&timeline).await.0, viewer.get("/policies").await.0], [403, 403]);

    solo.pawlgate.run(&["operators", "revoke", "vic"]).unwrap();
    let kept = admin.cookies.clone();
    admin.send("/logout", Some(&own), "same-origin").await;
    admin.cookies = kept;
    assert_eq!([viewer.get("/").await.0, admin.get("/").await.0], [401, 401]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_notifications_link_leads_through_the_issuer_to_its_request() {
    let key = Key::new(Algorithm::RS256, "k");
    let issuer = Issuer::start(&[&key]).await;
    let flags = ["--oidc-issuer", &issuer.url, "--oidc-audience", "gate", "--oidc-client-secret", "s3"];
    let solo = Solo::start_with(
        pawlgate(),
        "tools: {a: {effect: write, approval: {by: any}}}\nrules: [allow: {}]\napprovals: {hold: 0s}",
        &flags,
    );
    let asked =
        solo.agent("ann", "").grpc().begin(api::BeginRequest { tool: "a".into(), ..Default::default() }).await.unwrap();
    let Some(api::begin_response::Decision::Refusal(asked)) = asked.into_inner().decision else {
        panic!("it has not been held")
    };
    let (mut visitor, wanted) = (Visitor::of(&solo, &[]).0, format!("/approvals/{}", asked.approval_id));

    let groups = Vec::from_iter((0..200).map(|n| format!("a-group-with-a-long-name-{n}")));
    for (has_its_state, has_its_nonce, status) in [(false, true, 401), (true, false, 401), (true, true, 303)] {
        visitor.get(&wanted).await;
        visitor.get(&visitor.location.clone()).await;
        let query = BTreeMap::from_iter(url::Url::parse(&visitor.location).unwrap().query_pairs().into_owned());
        assert_eq!(query["redirect_uri"], format!("{}/login/callback", visitor.base));
        let nonce = if has_its_nonce { &query["nonce"] } else { "another" };
        let token = issuer.token(
            &key,
            json!({"sub": "fay", "email": "fay@example.com", "pawlgate_roles": ["approver"], "groups": groups, "nonce": nonce}),
        );
        // This issuer's codes are its tokens, with the challenge that must be met.
        let state = if has_its_state { &query["state"] } else { "another" };
        let back = format!("/login/callback?code={}~{token}&state={state}", query["code_challenge"]);
        assert_eq!(visitor.get(&back).await.0, status);
    }
    assert_eq!(visitor.location, wanted);
    let form = format!("approve=true&csrf={}", visitor.csrf().await);
    assert_eq!(visitor.send(&wanted, Some(&form), "same-origin").await.0, 303);
    assert_contains(&solo.pawlgate.run(&["approvals", "show", &asked.approval_id]).unwrap(), "by oidc:fay");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_odd_conversation_is_halted_from_its_page_and_no_page_waits_for_a_shadow() {
    let upstream = Upstream::start(&["look"]).await;
    let solo = Solo::start(&upstream.open_policy(""));
    let (mut admin, link) = Visitor::of(&solo, &[]);
    admin.get(&link).await;
    let agent = solo.agent("ann", "");
    let call = async || {
        let params = json!({"name": "look", "arguments": {}, "_meta": {"pawlgate/conversation": " a\nb "}});
        agent.request("tools/call", params).await.code().to_owned()
    };
    solo.pawlgate.write("new.yaml", &upstream.open_policy("  - deny: {}"));
    solo.pawlgate.run(&["policy", "apply", "new.yaml", "--shadow"]).unwrap();
    assert_eq!(call().await, "ok");
    assert_contains(&admin.get("/policies").await.1, r#"report=true" data-lazy"#);
    assert_contains(&admin.get("/policies?report=true").await.1, "decided <b>1</b> differently");

    let form = format!(r#"csrf={}&conversation=+ab+&began=["","","","+a\nb+"]"#, admin.csrf().await);
    assert_eq!(admin.send("/halt", Some(&form), "same-origin").await.0, 303);
    assert_eq!(call().await, "halted");
}
