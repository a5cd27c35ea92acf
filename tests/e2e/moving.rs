//! Stopping, backing up, restoring, moving from `run` to a cluster, and meeting newer formats, as docs/operations.md has them.

use std::{fs, process::Command};

use serde_json::json;
use sqlx::Connection;
use testbed::{Cluster, Redis, find_program, free_port};

use crate::support::*;

fn must(program: &str, args: &[&str]) {
    let output = Command::new(find_program(program).unwrap()).args(args).output().unwrap();
    assert!(output.status.success(), "{program}: {}", String::from_utf8_lossy(&output.stderr));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cluster_is_restored_from_its_dump_its_secret_and_a_control_nodes_folder() {
    let upstream = Upstream::start(&["pay", "wipe"]).await;
    let mut cluster = cluster(&upstream.open_policy(""), 1);
    let agent = agents(&cluster, "ann").remove(0);
    assert_eq!(agent.code_with_retries("pay", json!({})).await, "ok");
    cluster.pawlgate.run(&["halt", "--tool", "wipe"]).unwrap();
    let (calls, port) = (cluster.pawlgate.export(), cluster.controls[0].port);
    let [dump, data, copy] = ["dump", &format!(".pawlgate/control-{port}"), "copy"]
        .map(|name| cluster.pawlgate.path(name).display().to_string());
    cluster.enforcers.remove(0).process.terminate().unwrap();
    cluster.controls[0].process.terminate().unwrap();
    must("cp", &["-a", &data, &copy]);
    must("pg_dump", &["--format=custom", "--file", &dump, &cluster.postgres.url]);

    fs::remove_dir_all(cluster.pawlgate.path(".pawlgate")).unwrap();
    cluster.postgres = postgres();
    must("pg_restore", &["--exit-on-error", "--dbname", &cluster.postgres.url, &dump]);
    fs::create_dir(cluster.pawlgate.path(".pawlgate")).unwrap();
    fs::rename(copy, data).unwrap();
    cluster.controls[0] = cluster.spawn_control(port).unwrap();
    cluster.controls[0].wait_ready().unwrap();
    cluster.add_enforcers(1).unwrap();

    assert_eq!(cluster.pawlgate.export(), calls);
    let agent = agent.at(&cluster.enforcers[0]);
    assert_eq!(
        [agent.code_with_retries("pay", json!({"n": 2})).await, agent.code("wipe", json!({})).await],
        ["ok", "halted"]
    );
    cluster.pawlgate.run(&["audit", "verify"]).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn an_enforcer_that_has_run_through_a_restore_heeds_new_halts_and_policies() {
    let upstream = Upstream::start(&["pay", "wipe"]).await;
    let mut cluster = cluster(&upstream.open_policy(""), 1);
    let (agent, port) = (agents(&cluster, "ann").remove(0), cluster.controls[0].port);
    let [dump, data, copy] = ["dump", &format!(".pawlgate/control-{port}"), "copy"]
        .map(|name| cluster.pawlgate.path(name).display().to_string());
    cluster.controls[0].process.terminate().unwrap();
    must("cp", &["-a", &data, &copy]);
    must("pg_dump", &["--format=custom", "--file", &dump, &cluster.postgres.url]);
    cluster.controls[0].restart().unwrap();
    for n in 0..10 {
        cluster.pawlgate.run(&["halt", "--user", &n.to_string()]).unwrap();
        cluster.pawlgate.apply(&upstream.open_policy(&format!("# {n}"))).unwrap();
    }
    cluster.pawlgate.run(&["halt", "--tool", "pay"]).unwrap();
    agent.sees("pay", "halted").await;
    let version = async |cluster: &Cluster| cluster.pawlgate.json(&["nodes", "list"])[0].to_string();
    eventually("it runs the latest", async || version(&cluster).await.contains(":11")).await;

    cluster.controls[0].process.terminate().unwrap();
    cluster.postgres = postgres();
    must("pg_restore", &["--exit-on-error", "--dbname", &cluster.postgres.url, &dump]);
    fs::remove_dir_all(&data).unwrap();
    fs::rename(copy, data).unwrap();
    cluster.controls[0] = cluster.spawn_control(port).unwrap();
    agent.sees("pay", "ok").await;
    cluster.pawlgate.run(&["halt", "--tool", "wipe"]).unwrap();
    agent.sees("wipe", "halted").await;
    assert_contains(&cluster.pawlgate.apply(&upstream.open_policy("  - deny: {tools: [pay]}")).unwrap(), "ersion 12");
    agent.sees("pay", "not_allowed").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stopping_enforcer_lets_its_calls_end_and_hands_over_their_records() {
    let upstream = Upstream::start(&["pay"]).await;
    let mut cluster = cluster(&upstream.open_policy(""), 1);
    let (agent, mut node) = (agents(&cluster, "ann").remove(0), cluster.enforcers.remove(0));
    let (port, call) =
        (node.port, tokio::spawn(async move { agent.code_with_retries("pay", json!({"act": "wait"})).await }));
    eventually("the call is under way", async || upstream.calls().len() == 1).await;
    let stopping = tokio::task::spawn_blocking(move || node.process.terminate().unwrap());
    eventually("it takes no more", async || std::net::TcpStream::connect(("127.0.0.1", port)).is_err()).await;
    upstream.release();
    assert_eq!((call.await.unwrap().as_str(), stopping.await.unwrap().success()), ("ok", true));
    assert_eq!(cluster.pawlgate.export().last().unwrap()["outcome"]["status"], "ok");
    cluster.pawlgate.run(&["audit", "verify"]).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn without_postgres_calls_run_and_none_is_held_for_approval() {
    let upstream = Upstream::start(&["pay", "wire"]).await;
    let tools = "tools: {pay: {upstream: shop, effect: write, returns: trusted}, wire: {upstream: shop, effect: write, approval: {by: any}}}";
    let mut cluster = cluster(&upstream.policy(&format!("{tools}\nrules: [allow: {{}}]\napprovals: {{hold: 0s}}")), 1);
    let agent = agents(&cluster, "ann").remove(0);
    cluster.postgres.process.kill();
    assert_eq!(
        [agent.code_with_retries("pay", json!({})).await, agent.code("wire", json!({})).await],
        ["ok", "unavailable"]
    );
    cluster.postgres.restart().unwrap();
    eventually("it is held", async || agent.code("wire", json!({})).await == "approval_pending").await;
    assert_eq!(upstream.calls().len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn run_on_postgres_and_redis_becomes_a_cluster_and_loses_nothing() {
    let (upstream, postgres, redis) = (Upstream::start(&["pay", "wipe"]).await, postgres(), Redis::start(&[]).unwrap());
    let policy = upstream.open_policy("limits: {once: {calls: 1, window: 1h}}");
    let mut solo = Solo::start_with(pawlgate(), &policy, &["--postgres", &postgres.url, "--redis", &redis.url]);
    let agent = solo.agent("ann", "");
    assert_eq!(agent.code_with_retries("pay", json!({})).await, "ok");
    solo.pawlgate.run(&["halt", "--tool", "wipe"]).unwrap();
    solo.node.process.terminate().unwrap();

    let (mut pawlgate, admin) = (solo.pawlgate, |name: &str, file: &str| {
        serde_json::from_str::<serde_json::Value>(file).unwrap()[name].as_str().unwrap().to_owned()
    });
    let url = admin("control", &fs::read_to_string(pawlgate.path(".pawlgate/admin.json")).unwrap());
    let flags = ["control", "--postgres", &postgres.url, "--secret-file=.pawlgate/secret", "--data=.pawlgate"];
    let mut control = pawlgate.spawn_at(url::Url::parse(&url).unwrap().port().unwrap(), &flags).unwrap();
    control.wait_ready().unwrap();
    let token = pawlgate.run(&["control", "admin-token", "--secret-file=.pawlgate/secret"]).unwrap();
    pawlgate.env.extend([("PAWLGATE_CONTROL".into(), url), ("PAWLGATE_ADMIN_TOKEN".into(), token)]);
    let mut cluster = Cluster { enforcers: Vec::new(), controls: vec![control], redis, postgres, pawlgate };
    cluster.add_enforcers(2).unwrap();

    let agent = agent.at(&cluster.enforcers[1]);
    assert_eq!(
        [agent.code_with_retries("pay", json!({"n": 2})).await, agent.code("wipe", json!({})).await],
        ["quota_exceeded", "halted"]
    );
    assert_eq!(cluster.pawlgate.export()[0]["verdict"], "allow");
    cluster.pawlgate.run(&["audit", "verify"]).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn run_on_sqlite_is_copied_whole_and_hands_a_cluster_its_policy_and_tokens() {
    let upstream = Upstream::start(&["pay"]).await;
    let mut solo = Solo::start(&upstream.open_policy("limits: {once: {calls: 1, window: 1h}}"));
    let agent = solo.agent("ann", "");
    assert_eq!(agent.code("pay", json!({})).await, "ok");
    let policy = solo.pawlgate.run(&["policy", "show"]).unwrap();
    solo.node.process.terminate().unwrap();

    let other = pawlgate();
    must("cp", &["-a", solo.pawlgate.path(".pawlgate").to_str().unwrap(), other.path("").to_str().unwrap()]);
    let copy = Solo::start_with(other, &policy, &[]);
    assert_eq!(
        (agent.at(&copy.node).code("pay", json!({"n": 2})).await.as_str(), copy.pawlgate.export().len()),
        ("quota_exceeded", 2)
    );

    let pawlgate = pawlgate();
    fs::copy(solo.pawlgate.path(".pawlgate/secret"), pawlgate.path("secret")).unwrap();
    let mut cluster =
        Cluster::start(pawlgate, postgres(), Redis::start(&[]).unwrap(), &[free_port()], &policy).unwrap();
    cluster.add_enforcers(1).unwrap();
    assert_eq!(agent.at(&cluster.enforcers[0]).code_with_retries("pay", json!({})).await, "ok");
}

/// The spool and the Raft log have this test in their own crates.
#[tokio::test(flavor = "multi_thread")]
async fn a_newer_store_journal_or_file_of_marks_is_refused_and_left_alone() {
    let mut solo = Solo::start("tools: {a: {effect: read}}\nrules: []");
    solo.node.process.terminate().unwrap();
    let run = |flags: &[&str]| {
        solo.pawlgate
            .error(&[&["run", "policy.yaml", "--listen=127.0.0.1:0", "--admin-listen=127.0.0.1:0"], flags].concat())
    };
    let redis = Redis::start(&[]).unwrap();
    for (file, text, flags) in [
        (".pawlgate/enforcer/ledger/snapshot", "pgledger2", [].as_slice()),
        (".pawlgate/enforcer/marks", "pgmarks2", &["--redis", &redis.url]),
    ] {
        solo.pawlgate.write(file, text);
        assert_contains(&run(flags), "in a format that this version cannot read");
        assert_eq!(fs::read_to_string(solo.pawlgate.path(file)).unwrap(), text);
    }
    let mut store =
        sqlx::SqliteConnection::connect(solo.pawlgate.path(".pawlgate/control/store.sqlite").to_str().unwrap())
            .await
            .unwrap();
    sqlx::query("INSERT INTO _sqlx_migrations VALUES (999, 'later', current_timestamp, true, x'00', 0)")
        .execute(&mut store)
        .await
        .unwrap();
    assert_contains(&run(&[]), "from a newer Pawlgate");
}
