//! The official clients get the same from the official servers through Pawlgate as they do directly.

use std::{
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use axum::{Router, body::Body, extract::Request, response::Response};
use serde_json::{Value, json};

use crate::support::*;

/// Each request goes to the next of `urls`.
async fn balancer(urls: Vec<String>) -> String {
    let (next, client) = (Arc::new(AtomicUsize::new(0)), http());
    let forward = async move |request: Request| {
        let ((head, body), url) = (request.into_parts(), &urls[next.fetch_add(1, Ordering::SeqCst) % urls.len()]);
        let request = client
            .request(head.method, format!("{url}/mcp"))
            .headers(head.headers)
            .body(axum::body::to_bytes(body, 1 << 20).await.unwrap());
        Response::from(request.send().await.unwrap()).map(Body::new)
    };
    serve(Router::new().fallback(forward)).await
}

fn tour(language: &str, mode: &str, steps: &Value, target: &Value) -> Vec<Value> {
    let (program, script) = match language {
        "python" => (in_repository("target/clients/python/bin/python"), "tests/clients/tour.py"),
        _ => ("node".into(), "target/clients/tour.mjs"),
    };
    let output = Command::new(program)
        .arg(in_repository(script))
        .args([mode, &steps.to_string(), &target.to_string()])
        .env("NO_PROXY", "127.0.0.1")
        .output()
        .unwrap();
    assert!(output.status.success(), "{language}, {mode}: {}", String::from_utf8_lossy(&output.stderr));
    let mut results: Vec<Value> = serde_json::from_slice(&output.stdout).unwrap();
    for result in results.iter_mut().filter_map(Value::as_object_mut) {
        // What the modern era adds or drops; and the tools that the server lists only for clients with more capabilities.
        result.retain(|key, _| !["resultType", "ttlMs", "cacheScope"].contains(&key.as_str()));
        let is_extra =
            |tool: &Value| ["get-roots-list", "trigger-url-elicitation"].iter().any(|name| tool["name"] == *name);
        result.get_mut("tools").and_then(Value::as_array_mut).into_iter().for_each(|tools| {
            tools.retain_mut(|tool| (tool.as_object_mut().unwrap().remove("execution"), !is_extra(tool)).1)
        });
    }
    results
}

fn repository() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for words in [
        &["init", "-q"][..],
        &["-c", "user.name=T", "-c", "user.email=t@example.com", "commit", "-q", "--allow-empty", "-m", "The first"],
    ] {
        assert!(Command::new("git").args(words).current_dir(&folder).status().unwrap().success());
    }
    folder
}

#[tokio::test(flavor = "multi_thread")]
async fn in_both_eras_and_behind_a_balancer() {
    let (repository, call) =
        (repository(), |name: &str, arguments: Value| json!(["callTool", {"name": name, "arguments": arguments}]));
    let everything = json!([
        ["listTools", {}], ["listPrompts", {}], ["listResources", {}], ["listResourceTemplates", {}],
        call("echo", json!({"message": "你好 \"x\""})), call("get-tiny-image", json!({})), call("get-structured-content", json!({"location": "Chicago"})),
        call("get-annotated-message", json!({"messageType": "error", "includeImage": true})),
        call("trigger-long-running-operation", json!({"duration": 0.3, "steps": 3})),
        call("trigger-sampling-request", json!({"prompt": "hi"})), call("trigger-elicitation-request", json!({})),
        ["getPrompt", {"name": "args-prompt", "arguments": {"city": "Oslo"}}], ["readResource", {"uri": "demo://resource/static/document/architecture.md"}],
        ["complete", {"ref": {"type": "ref/prompt", "name": "completable-prompt"}, "argument": {"name": "department", "value": "E"}}],
    ]);
    let git = json!([
        ["listTools", {}],
        call("git_log", json!({"repo_path": repository.path()})),
        call("git_show", json!({"repo_path": repository.path(), "revision": "nosuch"}))
    ]);
    let modules = in_repository("target/clients/node_modules");
    for (command, read, steps) in [
        (
            json!(["node", modules.join("@modelcontextprotocol/server-everything/dist/index.js")]),
            modules.as_path(),
            everything,
        ),
        (json!([in_repository("target/clients/git/bin/mcp-server-git")]), repository.path(), git),
    ] {
        let entry = "{'*': {upstream: it, returns: trusted, poll: true}}";
        let policy = format!(
            "upstreams: {{it: {{command: {command}, sandbox: {{read: [{read:?}]}}}}}}\ntools: {{'*': {{upstream: it, effect: read, returns: trusted, poll: true, timeout: 60s}}}}\nprompts: {entry}\nresources: {entry}\nrules: [allow: {{}}]"
        );
        let cluster = commanding_cluster(&policy, 2);
        let url = balancer(cluster.enforcers.iter().map(|node| node.url.clone()).collect()).await;
        let proxied = json!({"url": format!("{url}/mcp"), "token": cluster.pawlgate.token("ann", "")});
        let direct = json!({"command": command[0], "args": command.as_array().unwrap()[1..]});
        for language in ["python", "typescript"] {
            let expected = tour(language, "legacy", &steps, &direct);
            for mode in ["legacy", "auto"] {
                let seen = tour(language, mode, &steps, &proxied);
                assert_eq!(seen.len(), expected.len());
                seen.iter()
                    .zip(&expected)
                    .for_each(|(seen, expected)| assert_eq!(seen, expected, "{language}, {mode}"));
            }
        }
    }
}

#[test]
fn init_then_run_gives_a_governed_client_with_no_edit() {
    let (pawlgate, repository, token) = (pawlgate(), repository(), "t0ken-of-the-server");
    let servers = json!({
        "everything": {"command": "npx", "args": ["-y", "@modelcontextprotocol/server-everything@2026.8.31"], "env": {"API_TOKEN": token}},
        "git": {"command": in_repository("target/clients/git/bin/mcp-server-git"), "args": ["--repository", repository.path()]},
        "broken": {"command": "no-such-program"},
    });
    pawlgate.write("mcp.json", &format!("\u{feff}// As an editor saves it\r\n{}", json!({"mcpServers": servers})));
    let made = pawlgate.json(&["init", "mcp.json"]);
    let policy = std::fs::read_to_string(pawlgate.path("policy.yaml")).unwrap();
    assert_eq!(made["left_out"], json!(["broken"]));
    assert!(!policy.contains(token) && policy.contains("git_status: {upstream: git, effect: read}"), "{policy}");
    assert_contains(&pawlgate.error(&["init", "mcp.json"]), "--force");

    let solo = Solo::start_with(pawlgate, &policy, &[]);
    let token =
        made["client"]["mcpServers"]["pawlgate"]["headers"]["Authorization"].as_str().unwrap().replace("Bearer ", "");
    let bridge = json!({"command": env!("CARGO_BIN_EXE_pawlgate"), "args": ["connect", solo.node.url], "env": {"PAWLGATE_TOKEN": token}});
    let call = |name: &str, arguments: Value| json!(["callTool", {"name": name, "arguments": arguments}]);
    let steps = json!([
        call("get-env", json!({})),
        call("git_log", json!({"repo_path": repository.path()})),
        call("git_reset", json!({"repo_path": repository.path()})),
        ["listPrompts", {}]
    ]);
    for mode in ["legacy", "auto"] {
        let seen = tour("python", mode, &steps, &bridge);
        for (seen, wanted) in seen.iter().filter(|it| it.is_object()).zip([
            r#"API_TOKEN\": \"[redacted"#,
            "The first",
            "approval_pending",
            "args-prompt",
        ]) {
            assert_contains(&seen.to_string(), wanted);
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn init_grants_a_script_its_modules_and_keeps_every_kind_of_credential_out_of_the_policy() {
    let (pawlgate, upstream) = (pawlgate(), Upstream::start(&["get_order"]).await);
    let script = in_repository("target/clients/node_modules/@modelcontextprotocol/server-everything/dist/index.js");
    let servers = json!({
        "own": {"command": "node", "args": [script, "stdio", "--dsn", "hunter2", "DB_PAT=hunter2"], "env": {"REPORT_TO": "http://hunter2@127.0.0.1/1", "CHAT_WEBHOOK": "http://127.0.0.1/hunter2"}},
        "near": {"command": "node", "args": ["app/dist/index.js"]},
        "shop": {"url": format!("http://127.0.0.1:{}/${{SHOP_TOKEN}}", upstream.port)},
    });
    std::fs::create_dir_all(pawlgate.path("app/dist")).unwrap();
    pawlgate.write("app/package.json", "{}");
    pawlgate.write("app/.env", "");
    pawlgate.write("app/dist/index.js", "require('./more.js')");
    let more = r"try { require('fs').readFileSync(__dirname + '/../.env'); console.error('read it') } catch { console.error('kept out') }";
    pawlgate.write("app/dist/more.js", more);
    pawlgate.write("mcp.json", &format!(r#"{{"mcpServers": {servers},}}"#));
    let mut init = pawlgate.command(&["init", "mcp.json", "--json", "--enforcer-url", "http://127.0.0.1:7500/"]);
    let output = init.env("SHOP_TOKEN", "mcp").output().unwrap();
    assert_contains(&String::from_utf8_lossy(&output.stderr), "kept out");
    let made: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(
        json!([made["left_out"], made["client"]["mcpServers"]["pawlgate"]["url"]]),
        json!([["near"], "http://127.0.0.1:7500/mcp"])
    );
    let policy = std::fs::read_to_string(pawlgate.path("policy.yaml")).unwrap();
    assert!(policy.contains("${secret:shop_url}") && !policy.contains("hunter2"), "{policy}");
}
