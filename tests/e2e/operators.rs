//! Roles, tenants, OIDC, and the admin API as JSON.

use serde_json::{Value, json};

use crate::support::*;

const TOOLS: &str = "tools: {a: {effect: write}}\nrules: [allow: {}]\n";

/// The admin API of `run`, as JSON.
struct Api {
    url: String,
    admin: String,
}

impl Api {
    fn of(solo: &Solo) -> Self {
        let saved: Value =
            serde_json::from_slice(&std::fs::read(solo.pawlgate.path(".pawlgate/admin.json")).unwrap()).unwrap();
        Self { url: saved["control"].as_str().unwrap().into(), admin: saved["token"].as_str().unwrap().into() }
    }

    async fn post(&self, token: &str, method: &str, body: Value) -> (u16, Value) {
        let response =
            http().post(format!("{}/api/v1/{method}", self.url)).bearer_auth(token).json(&body).send().await.unwrap();
        let status = response.status().as_u16();
        let text =
            if method.starts_with("watch") && status == 200 { String::new() } else { response.text().await.unwrap() };
        (status, serde_json::from_str(text.lines().next().unwrap_or("null")).unwrap())
    }

    /// The methods of the OpenAPI document at which `token` gets past the checks of who it is.
    async fn open_to(&self, token: &str) -> Vec<String> {
        let document: Value =
            http().get(format!("{}/openapi.json", self.url)).send().await.unwrap().json().await.unwrap();
        let mut open = Vec::new();
        for method in document["paths"].as_object().unwrap().keys().map(|path| path.strip_prefix("/api/v1/").unwrap()) {
            let (status, answer) = self.post(token, method, json!({})).await;
            assert!(status < 500 && !answer.to_string().contains("no such path"), "{method}: {answer}");
            open.extend((!matches!(status, 401 | 403)).then(|| method.to_owned()));
        }
        open
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn each_role_can_do_what_it_should_and_no_more() {
    let solo = Solo::start(TOOLS);
    let api = Api::of(&solo);
    let add = |name: &str, flags: &str| {
        solo.pawlgate.run(&[vec!["operators", "add", name], flags.split(' ').collect()].concat()).unwrap()
    };
    let sorted = |lists: &[&str]| {
        Vec::from_iter(std::collections::BTreeSet::from_iter(
            lists.iter().flat_map(|list| list.split(' ').map(String::from)),
        ))
    };
    let (own, fleet) = (
        "export-audit list-breakers list-budgets list-changes list-halts who-am-i list-approvals get-approval decide-approval watch-approvals \
         create-login open-session close-session get-activity",
        "get-cluster get-version list-nodes list-versions get-rollout verify-audit list-policies check-call list-alerts",
    );
    let (stop, change) = (
        "add-halt resume revoke-token grant-budget",
        "accept-tools apply-policy rollback-policy promote-policy set-breaker acknowledge-loss",
    );

    assert_eq!(api.open_to(&add("v", "--role viewer")).await, sorted(&[own, fleet]));
    assert_eq!(api.open_to(&add("a", "--role approver --group finance")).await, sorted(&[own, fleet]));
    assert_eq!(api.open_to(&add("o", "--role operator")).await, sorted(&[own, fleet, stop, change]));
    assert_eq!(api.open_to(&add("t", "--role admin --tenant acme")).await, sorted(&[own, stop, "mint-token"]));
    assert_eq!(api.open_to(&add("root", "--role admin")).await.len(), 42);
    assert_eq!(api.open_to(&solo.pawlgate.token("ann", "--role admin")).await, Vec::<String>::new());
    assert_eq!(solo.pawlgate.column(&["operators", "list"], "groups"), json!([["finance"], [], [], [], []]));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_admin_token_is_stored_hashed_and_ends_when_revoked_or_expired() {
    let solo = Solo::start(TOOLS);
    let (pawlgate, api) = (&solo.pawlgate, Api::of(&solo));
    let ann = pawlgate.run(&["operators", "add", "ann", "--role", "operator"]).unwrap();
    let brief = pawlgate.run(&["operators", "add", "brief", "--role", "viewer", "--ttl", "3s"]).unwrap();
    let from_secret =
        || pawlgate.run(&["control", "admin-token", "--secret-file", ".pawlgate/secret", "--name", "ann"]).unwrap();
    let status = async |token: &str| api.post(token, "who-am-i", json!({})).await.0;
    assert_contains(&pawlgate.error(&["operators", "add", "ann", "--role", "admin"]), "has a token already");
    assert!(
        !String::from_utf8_lossy(&std::fs::read(pawlgate.path(".pawlgate/control/raft.redb")).unwrap())
            .contains(&ann[14..])
    );
    assert_eq!(Agent::new(&solo.node, &ann).check("a").await, "Unauthenticated");

    pawlgate.run(&["halt", "--tool", "a", "--reason", "why", "--admin-token", &ann]).unwrap();
    let last = pawlgate.json(&["audit", "changes", "--limit", "1"]);
    assert_eq!(json!([last[0]["by"], last[0]["action"], last[0]["detail"]]), json!(["ann", "halt", "tool `a`: why"]));

    assert_contains(&pawlgate.error(&["operators", "revoke", "anne"]), "no operator is named `anne`");
    let sealed = from_secret();
    pawlgate.run(&["operators", "revoke", "ann"]).unwrap();
    assert_eq!([status(&ann).await, status(&sealed).await, status(&from_secret()).await], [401, 401, 200]);
    eventually("the brief token has expired", async || status(&brief).await == 401).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_limit_to_tenants_holds_for_all_that_an_operator_sees_and_does() {
    let solo = Solo::start(&format!("{TOOLS}conversation: {{max_calls: 0}}"));
    let pawlgate = &solo.pawlgate;
    let token = pawlgate.run(&["operators", "add", "partner", "--role", "admin", "--tenant", "acme"]).unwrap();
    let limited = |line: &'static str| [line.split(' ').collect(), vec!["--admin-token", token.as_str()]].concat();
    let (ours, theirs) = (solo.agent("ann", ""), solo.agent("ann", "--tenant rival"));
    for agent in [&ours, &theirs] {
        agent.grpc().begin(crate::grpc::begin("a", json!({}))).await.unwrap();
    }
    pawlgate.run(&["halt", "--tenant", "rival", "--user", "secret-name"]).unwrap();
    pawlgate.run(&["halt", "--tool", "*b", "--reason", "rival leaked"]).unwrap();

    assert_eq!(pawlgate.json(&limited("resume --stopped"))["resumed"].as_array().unwrap().len(), 1);
    assert_eq!(pawlgate.json(&limited("halt --user ann"))["tenant"], "acme");
    assert_eq!([ours.check("a").await, theirs.check("a").await], ["halted", "conversation_stopped"]);
    assert_eq!(pawlgate.json(&limited("resume --tool *b"))["lifted"], json!([]));
    pawlgate.run(&["halt", "--tenant", "acme"]).unwrap();
    pawlgate.run(&["halt", "--agent", "rival-bot"]).unwrap();
    assert_eq!(pawlgate.json(&limited("resume --all"))["lifted"], json!([]));
    assert_eq!(pawlgate.json(&limited("resume --user ann"))["lifted"][0]["by"], "partner");
    for view in ["halts", "audit export", "audit changes"] {
        let shown = pawlgate.run(&limited(view)).unwrap();
        assert!(shown.contains("acme") && !shown.contains("rival"), "{shown}");
    }
    for refused in [
        "halt --tenant rival",
        "resume --tenant rival --user secret-name",
        "audit export --tenant rival",
        "token --user a --tenant rival",
    ] {
        assert_contains(&pawlgate.error(&limited(refused)), "limited to the tenants `acme`");
    }
    assert_contains(
        &pawlgate.error(&[limited("token revoke"), vec![&theirs.token]].concat()),
        "limited to the tenants `acme`",
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn operators_can_come_from_oidc_and_agents_cannot() {
    let key = Key::new(jsonwebtoken::Algorithm::ES256, "k");
    let issuer = Issuer::start(&[&key]).await;
    let policy = |audience| format!("{TOOLS}identity: {{issuers: [{{url: '{}', audience: {audience}}}]}}", issuer.url);
    let solo = Solo::start_with(
        pawlgate(),
        &policy("gate"),
        &["--oidc-issuer", &issuer.url, "--oidc-audience=console", "--oidc-role=sre=operator"],
    );
    let api = Api::of(&solo);
    let login = |mut claims: Value| {
        claims["aud"] = claims.get("aud").cloned().unwrap_or("console".into());
        issuer.token(&key, claims)
    };
    for (claims, status) in [
        (json!({"groups": ["sre"]}), 200),
        (json!({"pawlgate_roles": ["admin"], "pawlgate_tenants": ["acme"]}), 200),
        (json!({"pawlgate_roles": ["admin"], "pawlgate_tenants": ["rival"]}), 403),
        (json!({"pawlgate_roles": ["admin"], "pawlgate_tenants": []}), 403),
        (json!({"roles": ["admin"]}), 403),
        (json!({"groups": ["sre"], "aud": "gate"}), 401),
        (json!({"groups": ["sre"], "aud": ["gate", "console"]}), 401),
        (json!({"groups": ["sre"], "act": {"sub": "bot"}}), 401),
    ] {
        assert_eq!(
            api.post(&login(claims.clone()), "add-halt", json!({"scope": {"tenant": "acme"}})).await.0,
            status,
            "{claims}"
        );
    }
    assert_eq!(solo.pawlgate.column(&["halts"], "by"), json!(["oidc:ann", "oidc:ann"]));
    assert_eq!(Agent::new(&solo.node, &login(json!({"groups": ["sre"]}))).check("a").await, "Unauthenticated");
    assert_contains(
        &solo.pawlgate.apply(&policy("console")).unwrap_err().to_string(),
        "cannot share an issuer and an audience",
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn the_json_api_fits_its_openapi_document() {
    let solo = Solo::start(TOOLS);
    let api = Api::of(&solo);
    let saved = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/openapi.json")).unwrap();
    assert!(saved == api::openapi(), "save /openapi.json of a control node as docs/openapi.json");
    solo.agent("ann", "").grpc().begin(crate::grpc::begin("a", json!({}))).await.unwrap();

    for (method, response, body) in [
        ("apply-policy", "ApplyPolicyResponse", json!({"source": format!("{TOOLS}# 2"), "expected_version": 1})),
        ("add-halt", "AddHaltResponse", json!({"scope": {"tool": "a"}, "ttl_seconds": "60"})),
        ("mint-token", "MintTokenResponse", json!({"user": "a", "tenant": "b", "claims": {"level": "3"}})),
        ("get-cluster", "GetClusterResponse", json!({})),
        ("export-audit", "ExportAuditResponse", json!({})),
    ] {
        let (status, answer) = api.post(&api.admin, method, body).await;
        let mut schema: Value = serde_json::from_str(&saved).unwrap();
        schema["$ref"] = format!("#/components/schemas/{response}").into();
        assert_eq!(
            (status, jsonschema::validate(&schema, &answer).map_err(|error| error.to_string())),
            (200, Ok(())),
            "{method}"
        );
    }
    assert_eq!(solo.agent("ann", "").check("a").await, "halted");

    for (method, body, status, cause) in [
        ("add-halt", json!({"scope": {"tol": "a"}}), 400, "unknown field `tol`"),
        ("add-halt", json!({"scope": {"user": ""}}), 400, "give either `all`"),
        ("apply-policy", json!({"source": TOOLS, "expected_version": 1}), 409, "is 2"),
        ("get-version", json!({"version": 9}), 404, "no version 9"),
    ] {
        let (found, answer) = api.post(&api.admin, method, body).await;
        assert_eq!(found, status);
        assert_contains(answer["message"].as_str().unwrap(), cause);
    }
}
