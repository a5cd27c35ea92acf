use std::{fs, os::unix::fs::PermissionsExt, process::Stdio};

use serde_json::{Value, json};

use crate::support::*;

const FIRST: &str = "tools:\n  a: {effect: read}\nrules:\n  - allow: {roles: [first]}\n";

#[test]
fn the_demo_plays_the_incident() {
    let mut pawlgate = pawlgate();
    pawlgate.env.push(("PAWLGATE_POSTGRES".into(), "must not be used".into()));
    let acts: Vec<Value> =
        pawlgate.run(&["demo", "--json"]).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(
        json!(acts[..2].iter().map(|act| [&act["tried"], &act["refunds"]]).collect::<Vec<_>>()),
        json!([[74, 74], [74, 0]])
    );
    assert_eq!(acts[1]["answers"][0]["rule"], "provenance");
    assert_eq!(
        json!([acts[3]["under_it"]["code"], acts[3]["after"]["code"], acts[3]["restored_version"]]),
        json!(["not_allowed", null, 3])
    );
    assert_eq!(json!([acts[2]["answers"][0]["code"], acts[2]["refunds"]]), json!(["approval_pending", 1]));
    assert_eq!(acts[4]["calls"], 80);
    assert_eq!(json!([acts[5]["calls"], acts[5]["refunds"]]), json!([75, 0]));
    assert_contains(
        &pawlgate.run(&["demo", "--exit"]).unwrap(),
        "refused: conversation_stopped, by conversation.max_refusals",
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn run_publishes_each_change_to_its_file_and_nothing_else() {
    let mut solo = Solo::start(FIRST);
    let mut client = solo.agent("ann", "--role first").grpc();
    let mut state = async || {
        let checked =
            client.check(api::CheckRequest { tool: "a".into(), ..Default::default() }).await.ok()?.into_inner();
        Some((checked.policy_version, checked.allowed))
    };
    let file = solo.pawlgate.path("policy.yaml");

    fs::write(&file, FIRST.replace("roles", "rols")).unwrap();
    solo.node
        .process
        .wait_until(|process| process.log().contains("policy.yaml:4:13: no key named `rols`; closest is `roles`"))
        .unwrap();
    fs::write(&file, format!("{FIRST}upstreams: {{u: {{mcp: '${{secret:none}}'}}}}")).unwrap();
    solo.node.process.wait_until(|process| process.log().contains("there is no secret `none`")).unwrap();
    assert_eq!(state().await, Some((1, true)));
    solo.node.restart().unwrap();
    eventually("it serves the last good version", async || state().await == Some((1, true))).await;

    fs::write(&file, FIRST.replace("first", "second")).unwrap();
    eventually("the edit is in force", async || state().await == Some((2, false))).await;
    solo.pawlgate.run(&["policy", "rollback"]).unwrap();
    assert_eq!(state().await, Some((3, true)));
    solo.node.restart().unwrap();
    eventually("the rollback has outlasted the restart", async || state().await == Some((3, true))).await;

    for private in [".pawlgate", ".pawlgate/admin.json", ".pawlgate/secret"] {
        assert_eq!(solo.pawlgate.path(private).metadata().unwrap().permissions().mode() & 0o077, 0, "{private}");
    }
    assert!(solo.node.process.terminate().unwrap().success());
}

#[test]
fn versions_are_applied_compared_and_restored() {
    let solo = Solo::start(FIRST);
    let pawlgate = &solo.pawlgate;
    assert_contains(&pawlgate.error(&["policy", "rollback"]), "no earlier version");
    fs::write(pawlgate.path("second.yaml"), FIRST.replace("first", "second")).unwrap();
    let change = "-  - allow: {roles: [first]}\n+  - allow: {roles: [second]}";
    assert_contains(&pawlgate.run(&["policy", "diff", "second.yaml"]).unwrap(), change);

    assert_contains(
        &pawlgate.error(&["policy", "apply", "second.yaml", "--expected-version", "7"]),
        "is 1, not the expected 7",
    );
    assert_eq!(
        pawlgate.json(&["policy", "apply", "second.yaml", "--expected-version", "1", "-m", "a\x1b[2Jb"])["version"],
        2
    );
    let again = pawlgate.json(&["policy", "apply", "second.yaml"]);
    assert_eq!(json!([again["version"], again["unchanged"], again["acknowledged"]]), json!([2, true, ["run"]]));
    for sides in [[].as_slice(), &["1"], &["1", "2"], &["policy.yaml", "second.yaml"]] {
        assert_contains(&pawlgate.run(&[&["policy", "diff"], sides].concat()).unwrap(), change);
    }

    assert_contains(&pawlgate.error(&["policy", "rollback", "--to", "9"]), "has no version 9");
    assert_eq!(pawlgate.json(&["policy", "rollback", "--to", "1"])["version"], 3);
    assert_eq!(pawlgate.json(&["policy", "show"])["source"], FIRST);
    assert_contains(&pawlgate.run(&["policy", "history"]).unwrap(), r"a\u{1b}[2Jb");

    let racing: Vec<_> = (0..4)
        .map(|n| {
            fs::write(pawlgate.path(&format!("{n}.yaml")), FIRST.replace("first", &format!("r{n}"))).unwrap();
            pawlgate
                .command(&["policy", "apply", &format!("{n}.yaml"), "--expected-version=3", "--json"])
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()
                .unwrap()
        })
        .collect();
    assert_eq!(
        racing.into_iter().filter_map(|mut child| child.wait().ok()).filter(|status| status.success()).count(),
        1
    );
}

#[test]
fn files_are_read_as_people_save_them() {
    let pawlgate = pawlgate();
    let text = format!("# 客服\r\n{}", FIRST.replace('\n', "\r\n"));
    let utf16: Vec<u8> = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let json = json!({"tools": {"a": {"effect": "read"}}, "rules": [{"allow": {}}]});
    for bytes in [format!("\u{feff}{text}").into_bytes(), utf16, format!("{json:#}").replace("  ", "\t").into_bytes()] {
        fs::write(pawlgate.path("p"), bytes).unwrap();
        assert_eq!(pawlgate.json(&["policy", "check", "p"])["rules"], 1);
    }
    fs::write(pawlgate.path("p"), [FIRST.as_bytes(), b"# caf\xe9"].concat()).unwrap();
    assert_contains(&pawlgate.error(&["policy", "check", "p"]), "p:5: this is not UTF-8");
    assert_contains(
        &pawlgate.error(&["policy", "check", "p", "--max-policy-size=10B"]),
        "larger than --max-policy-size",
    );
}

#[test]
fn a_start_that_cannot_work_says_why() {
    let solo = Solo::start(FIRST);
    let pawlgate = &solo.pawlgate;
    let run = |flags: &[&str]| pawlgate.error(&[&["run", "--admin-listen=127.0.0.1:0"], flags].concat());
    assert_contains(&run(&["policy.yaml", "--listen=127.0.0.1:0"]), "another pawlgate is using .pawlgate");
    assert_contains(&run(&["policy.yaml", "--listen", &solo.node.url[7..]]), "cannot listen on");
    assert_contains(&run(&["policy.yaml", "--listen=0.0.0.0:0"]), "--mesh");
    assert_contains(&run(&["none.yaml", "--listen=127.0.0.1:0", "--data=other"]), "cannot read none.yaml");
    fs::write(pawlgate.path("needy.yaml"), format!("{FIRST}upstreams: {{u: {{mcp: '${{secret:url}}'}}}}")).unwrap();
    assert_contains(&run(&["needy.yaml", "--listen=127.0.0.1:0", "--data=other"]), "set PAWLGATE_SECRET_URL");

    fs::write(pawlgate.path("short"), "abc").unwrap();
    assert_contains(&pawlgate.error(&["control", "admin-token", "--secret-file", "short"]), "needs at least 32");
    assert_contains(&pawlgate.error(&["nodes", "list", "--data", "nowhere"]), "no control plane is known in nowhere");
    assert_contains(
        &pawlgate.error(&["token", "--user=a", "--tenant=b", "--claim=sub=root"]),
        "`sub` is a claim that Pawlgate sets itself",
    );
}
