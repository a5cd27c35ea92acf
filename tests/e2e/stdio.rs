use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

use crate::support::*;

const POLICY: &str = "tools: {'*': {upstream: probe, effect: read, returns: trusted, timeout: 60s, retries: 0, poll: true}}\nrules: [allow: {}]";

fn is_alive(pid: &u32) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

#[tokio::test(flavor = "multi_thread")]
async fn a_command_reaches_only_what_it_is_granted() {
    let (outside, listener) = (tempfile::tempdir().unwrap(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let (file, port) = (outside.path().join("file"), listener.local_addr().unwrap().port());
    std::fs::write(&file, "private").unwrap();
    for (sandbox, expected) in [
        ("", [false; 8]),
        ("sandbox: {read: [.], write: [out]}", [true, true, false, false, false, false, false, false]),
        ("sandbox: {network: true}", [false, false, false, false, false, true, false, false]),
        ("sandbox: none", [true; 8]),
    ] {
        let mut pawlgate = pawlgate();
        pawlgate.env.push(("PAWLGATE_SECRET_KEY".into(), "k3y-0f-the-server".into()));
        std::fs::create_dir(pawlgate.path("out")).unwrap();
        pawlgate.write("note", "open");
        let socket = std::os::unix::net::UnixDatagram::bind(pawlgate.path("socket")).unwrap();
        let solo = Solo::start_with(
            pawlgate,
            &probe_policy(&format!("env: {{KEY: '${{secret:key}}'}}, {sandbox}"), POLICY),
            &[],
        );
        let agent = solo.agent("ann", "");
        let attempts = [
            ("read", json!("note")),
            ("write", json!("out/new")),
            ("read", json!(".pawlgate/secret")),
            ("read", json!(file)),
            ("write", json!(file)),
            ("connect", json!(port)),
            ("read", json!("policy.yaml")),
            ("datagram", json!(socket.local_addr().unwrap().as_pathname())),
        ];
        for ((tool, with), is_granted) in attempts.into_iter().zip(expected) {
            let answer = agent.call(tool, json!({"with": with})).await;
            assert_eq!(
                (answer.code(), !answer.sentence().starts_with("denied")),
                ("ok", is_granted),
                "{sandbox}: {tool} {with}: {}",
                solo.node.process.log()
            );
        }
        assert_eq!(std::fs::read_to_string(&file).unwrap() == "private", !expected[4]);
        let env: Value = serde_json::from_str(agent.call("env", json!({})).await.sentence()).unwrap();
        assert_eq!(Vec::from_iter(env.as_object().unwrap().keys().map(String::as_str)), ["KEY", "LANG", "PATH"]);
        assert_eq!(env["KEY"], "[redacted by pawlgate: credential]");
        if sandbox.is_empty() {
            assert_contains(agent.call("chmod", json!({"with": file})).await.sentence(), "denied");
            assert_eq!(
                [agent.code("crash", json!({})).await, agent.code("env", json!({})).await],
                ["upstream_failed", "ok"]
            );
            assert_contains(
                solo.pawlgate.lines(&["audit", "export", "--tool", "crash"])[0]["outcome"]["detail"].as_str().unwrap(),
                "gave up with [masked]",
            );
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn abandoned_clients_leave_a_bounded_number_of_processes_and_then_none() {
    let solo = Solo::start(&probe_policy("max_processes: 4, idle: 3s", POLICY));
    let users = Vec::from_iter((0..10).map(|n| solo.agent(&format!("user{n}"), "")));
    let abandon = async |n: usize| {
        let client = users[n / 50].initialized().await;
        let answer = client.call(if n.is_multiple_of(50) { "pids" } else { "cancelled" }, json!({})).await;
        assert_eq!(answer.code(), "ok");
        serde_json::from_str::<Vec<u32>>(answer.sentence()).unwrap_or_default()
    };
    let pids: Vec<u32> = stream::iter(0..500).map(abandon).buffered(10).concat().await;
    assert_eq!(pids.iter().collect::<std::collections::HashSet<_>>().len(), 20, "no two users share a process");
    assert!(pids.iter().filter(|pid| is_alive(pid)).count() <= 8);
    eventually("all are reaped", async || !pids.iter().any(is_alive)).await;
}

#[test]
fn a_cluster_enforcer_starts_no_command_unless_it_is_allowed_to() {
    let cluster = cluster("tools: {}\nrules: []", 1);
    cluster.pawlgate.write("command.yaml", &probe_policy("", POLICY));
    assert_contains(&cluster.pawlgate.error(&["policy", "apply", "command.yaml"]), "--allow-commands");
}

#[test]
fn a_folder_that_holds_the_policy_or_the_data_cannot_be_granted_for_writing() {
    let cluster = commanding_cluster("tools: {}\nrules: []", 1);
    cluster.pawlgate.write("command.yaml", &probe_policy("sandbox: {write: [.]}", POLICY));
    assert_contains(&cluster.pawlgate.error(&["policy", "apply", "command.yaml"]), "which holds the enforcer's");
}

#[test]
fn the_data_folder_cannot_be_granted_for_reading() {
    let solo = Solo::start("tools: {}\nrules: []");
    for grant in [".pawlgate", ".pawlgate/secret", "policy.yaml"] {
        solo.pawlgate.write("command.yaml", &probe_policy(&format!("sandbox: {{read: [{grant}]}}"), POLICY));
        assert_contains(&solo.pawlgate.error(&["policy", "apply", "command.yaml"]), "is the enforcer's own");
    }
}
