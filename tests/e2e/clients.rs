//! The official Python and TypeScript clients, through Pawlgate, to the official Python server and to a legacy one.

use std::{net::TcpStream, process::Command};

use serde_json::{Value, json};
use testbed::{Process, free_port};

use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn official_clients_list_call_and_show_a_refusal() {
    let (pawlgate, port, legacy) =
        (pawlgate(), free_port(), Upstream::start_at(Era::Legacy, free_port(), &["old"]).await);
    let mut command = python("server.py");
    command.arg(port.to_string());
    let mut server = Process::spawn(command, &pawlgate.path("server.log")).unwrap();
    server.wait_until(|_| TcpStream::connect(("127.0.0.1", port)).is_ok()).unwrap();
    let policy = format!(
        "  official: {{mcp: 'http://127.0.0.1:{port}/mcp'}}
tools:
  old: {{upstream: shop, effect: read, returns: trusted}}
  review: {{upstream: official, effect: read, content: {{redact: [email]}}}}
  rows: {{upstream: official, effect: read, content: {{max_result_tokens: 50}}}}
  refund: {{upstream: official, effect: write, timeout: 60s}}
  wipe: {{upstream: official, effect: irreversible}}
rules: [allow: {{tools: [old, refund, review, rows]}}, deny: {{tools: [refund], when: args.amount > 100}}]"
    );
    let solo = Solo::start_with(pawlgate, &legacy.policy(&policy), &[]);

    let node = || {
        let mut command = Command::new("node");
        command.arg(in_repository("target/clients/client.mjs"));
        command
    };
    let clients = [
        (python("client.py"), "auto"),
        (python("client.py"), "legacy"),
        (node(), "v1"),
        (node(), "v2"),
        (node(), "v2-modern"),
    ];
    for (n, (mut client, kind)) in clients.into_iter().enumerate() {
        let token = solo.pawlgate.token(&format!("user{n}"), "");
        let output = client
            .args([&format!("{}/mcp", solo.node.url), &token, kind])
            .env("NO_PROXY", "127.0.0.1")
            .output()
            .unwrap();
        assert!(output.status.success(), "{kind}: {}", String::from_utf8_lossy(&output.stderr));
        let expected = json!({
            "rows": "The call succeeded.", "review": "Ask [redacted by pawlgate: email]. [withheld by pawlgate: a passage that looks like injected instructions]",
            "tools": ["old", "refund", "review", "rows"], "old": "done", "paid": {"paid": 5}, "progress": [1], "is_error": true, "code": "not_allowed",
            "sentence": "This call to `refund` is not allowed; do not retry it, and tell the user.",
        });
        assert_eq!(serde_json::from_slice::<Value>(&output.stdout).unwrap(), expected, "{kind}");
    }
    assert_eq!(
        (legacy.calls().len(), server.log().matches("refunded 5\n").count(), server.log().matches("refunded").count()),
        (5, 5, 5)
    );
}
