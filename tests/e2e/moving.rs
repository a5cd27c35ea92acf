//! Backing up, restoring, moving from `run` to a cluster, and meeting newer formats, as docs/operations.md has them.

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
