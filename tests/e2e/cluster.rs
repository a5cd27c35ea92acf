//! A control node and several enforcers, on Postgres and Redis.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use futures_util::{StreamExt, future::join_all, stream};
use serde_json::{Value, json};

use crate::support::*;

fn tally(codes: impl IntoIterator<Item = String>) -> Value {
    let mut counts = BTreeMap::<_, u32>::new();
    codes.into_iter().for_each(|code| *counts.entry(code).or_default() += 1);
    json!(counts)
}

#[tokio::test(flavor = "multi_thread")]
async fn three_enforcers_share_their_limits_exactly() {
    let upstream = Upstream::start(&["race", "buy", "alternate"]).await;
    let limits = "limits:
  cap: {tools: [race], per: [tenant], calls: 100, window: 1h}
  budget: {tools: [buy], per: [user], sum: args.cost, max: 100, window: 1h}
  ten: {tools: [alternate], per: [user], calls: 10, period: month}";
    let cluster = cluster(&upstream.open_policy(limits), 3);
    let agent = Agent::new(&cluster.enforcers[0], &cluster.pawlgate.token("ann", ""));
    let at = |n: usize| agent.at(&cluster.enforcers[n % 3]);
    let received = |tool: &str| upstream.calls().iter().filter(|call| call.json["params"]["name"] == tool).count();

    let racing = stream::iter(0..1000).map(async |n| at(n).code_with_retries("race", json!({"n": n})).await);
    assert_eq!(
        tally(racing.buffer_unordered(200).collect::<Vec<_>>().await),
        json!({"ok": 100, "quota_exceeded": 900})
    );
    assert_eq!(received("race"), 100);

    let buying =
        join_all((0..20).map(async |n| at(n).code_with_retries("buy", json!({"cost": 30, "n": n})).await)).await;
    assert_eq!((tally(buying), received("buy")), (json!({"ok": 3, "quota_exceeded": 17}), 3));

    for n in 0..20 {
        assert_eq!(
            at(n % 2).code_with_retries("alternate", json!({"n": n})).await,
            if n < 10 { "ok" } else { "quota_exceeded" }
        );
    }
    let records = cluster.pawlgate.export();
    let count = |code: Value| records.iter().filter(|record| record["code"] == code).count();
    assert_eq!((count(Value::Null), count("quota_exceeded".into())), (113, 927));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_apply_and_a_rollback_under_load_fail_no_call() {
    let upstream = Upstream::start(&["steady", "probe"]).await;
    let first = upstream.open_policy("");
    let cluster = cluster(&first, 3);
    let agent = Agent::new(&cluster.enforcers[0], &cluster.pawlgate.token("ann", ""));
    let agents: Vec<_> = cluster.enforcers.iter().map(|node| agent.at(node)).collect();
    let done = Arc::new(AtomicBool::new(false));
    let load = agents.iter().cloned().enumerate().map(|(node, agent)| {
        let done = Arc::clone(&done);
        tokio::spawn(async move {
            let mut calls = 0;
            while calls < 100_000 && !done.load(Ordering::SeqCst) {
                assert_eq!(agent.code("steady", json!({"node": node, "n": calls})).await, "ok");
                calls += 1;
            }
            calls
        })
    });
    let load: Vec<_> = load.collect();
    let probe =
        async |round| tally(join_all(agents.iter().map(|agent| agent.code("probe", json!({"round": round})))).await);

    assert_eq!(probe(1).await, json!({"ok": 3}));
    assert_contains(
        &cluster.pawlgate.apply(&format!("{first}  - deny: {{tools: [probe]}}")).unwrap(),
        "in force on 3 of 3",
    );
    assert_eq!(probe(2).await, json!({"not_allowed": 3}));
    let rollback = cluster.pawlgate.json(&["policy", "rollback", "-m", "too strict"]);
    assert_eq!((&rollback["version"], rollback["acknowledged"].as_array().unwrap().len()), (&json!(3), 3));
    assert_eq!(probe(3).await, json!({"ok": 3}));

    done.store(true, Ordering::SeqCst);
    let steady: usize = join_all(load).await.into_iter().map(Result::unwrap).sum();
    assert_eq!(upstream.calls().len(), steady + 6);
    let history = cluster.pawlgate.json(&["policy", "history"]);
    assert_eq!(
        (&history[2]["restores"], &history[2]["author"], &history[2]["message"]),
        (&json!(1), &json!("admin"), &json!("too strict"))
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn any_node_serves_any_part_of_a_conversation() {
    let upstream = Upstream::start_at(Era::Legacy, testbed::free_port(), &["refund"]).await;
    let policy = "tools:
  query: {effect: read, returns: trusted}
  refund: {upstream: shop, effect: write, returns: trusted, requires: [query]}
rules: [allow: {}]
conversation: {max_calls: 2}";
    let cluster = cluster(&upstream.policy(policy), 2);
    let one = Agent::new(&cluster.enforcers[0], &cluster.pawlgate.token("ann", "--conversation c"));
    let other = one.at(&cluster.enforcers[1]);

    let hello = one.request("initialize", json!({"protocolVersion": "2025-06-18", "capabilities": {}})).await;
    assert_eq!(hello.json["result"]["protocolVersion"], "2025-06-18");
    let permit = crate::grpc::permit(one.grpc().begin(crate::grpc::begin("query", json!({}))).await);
    let renewed = other.grpc().renew(api::RenewRequest { permit: permit.permit }).await.unwrap().into_inner();
    other.grpc().finish(api::FinishRequest { permit: renewed.permit, ..Default::default() }).await.unwrap();
    assert_eq!(other.code("refund", json!({"n": 1})).await, "ok");

    assert_eq!(one.code("refund", json!({"n": 2})).await, "conversation_stopped");
    assert_eq!(cluster.pawlgate.json(&["resume", "--conversation", "c"])["resumed"].as_array().unwrap().len(), 1);
    assert_eq!(other.code("refund", json!({"n": 3})).await, "ok");
    assert_eq!(upstream.arguments(), [json!({"n": 1}), json!({"n": 3})]);
    assert_eq!(cluster.pawlgate.export()[0]["outcome"]["status"], "ok");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_publish_names_the_nodes_that_did_not_take_it() {
    let upstream = Upstream::start(&["a"]).await;
    let mut cluster = cluster(&upstream.open_policy(""), 0);
    std::fs::create_dir(cluster.pawlgate.path("secrets")).unwrap();
    cluster.pawlgate.env.push(("PAWLGATE_SECRETS".into(), "secrets".into()));
    cluster.add_enforcers(2).unwrap();
    let agent = Agent::new(&cluster.enforcers[0], &cluster.pawlgate.token("ann", ""));

    cluster.enforcers[1].process.freeze();
    let next = upstream.open_policy("").replace("/mcp\n", "/mcp\n    headers: {X-Key: '${secret:shop}'}\n");
    std::fs::write(cluster.pawlgate.path("next.yaml"), next).unwrap();
    let output = cluster.pawlgate.attempt(&["policy", "apply", "next.yaml", "--wait", "3s"]).unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert_eq!(output.status.code(), Some(3));
    assert_contains(
        &text,
        &format!(
            ":{}: upstream `shop`: there is no secret `shop`; set PAWLGATE_SECRET_SHOP",
            cluster.enforcers[0].port
        ),
    );
    assert_contains(&text, &format!(":{}: no answer in time", cluster.enforcers[1].port));
    assert_eq!(agent.code("a", json!({})).await, "ok");
    assert!(
        cluster.pawlgate.json(&["nodes", "list"]).as_array().unwrap().iter().all(|node| node["applied_version"] == 1)
    );

    cluster.enforcers[1].process.thaw();
    std::fs::write(cluster.pawlgate.path("secrets/shop"), "arrived-late\n").unwrap();
    let all_run_it = async || {
        cluster.pawlgate.json(&["nodes", "list"]).as_array().unwrap().iter().all(|node| node["applied_version"] == 2)
    };
    eventually("both nodes run version 2", all_run_it).await;
    agent.call("a", json!({})).await;
    assert_eq!(upstream.calls()[1].headers["x-key"], "arrived-late");
}

#[tokio::test(flavor = "multi_thread")]
async fn every_call_is_recorded_once_through_outages_of_each_part() {
    let upstream = Upstream::start(&["write"]).await;
    let mut cluster = cluster(&upstream.open_policy(""), 1);
    let agent = Agent::new(&cluster.enforcers[0], &cluster.pawlgate.token("ann", ""));
    let call_some = async |from: u32| {
        for n in from..from + 20 {
            assert_eq!(agent.code_with_retries("write", json!({"n": n})).await, "ok");
        }
    };

    cluster.postgres.process.kill();
    call_some(0).await;
    assert_contains(
        &cluster.pawlgate.apply(&upstream.open_policy("mode: observe")).unwrap_err().to_string(),
        "the store cannot be reached",
    );
    cluster.controls[0].process.kill();
    call_some(20).await;
    cluster.enforcers[0].process.restart().unwrap();
    cluster.postgres.restart().unwrap();
    cluster.controls[0].restart().unwrap();
    cluster.enforcers[0].wait_ready().unwrap();
    call_some(40).await;
    assert!(cluster.enforcers[0].process.terminate().unwrap().success());

    let records = cluster.pawlgate.export();
    let recorded: Vec<_> = records
        .iter()
        .filter(|record| record["verdict"] == "allow")
        .map(|record| record["arguments"].clone())
        .collect();
    assert_eq!((recorded.len(), recorded), (60, upstream.arguments()));
    let nodes = cluster.pawlgate.json(&["nodes", "list"]);
    assert_eq!((nodes.as_array().unwrap().len(), &nodes[0]["state"]), (1, &json!("gone")));
}

#[tokio::test(flavor = "multi_thread")]
async fn policies_are_apart_but_for_shared_limits() {
    let upstream = Upstream::start(&["a", "b"]).await;
    let limits = "limits:\n  own: {tools: [a], calls: 1, window: 1h}\n  ours: {tools: [b], calls: 1, window: 1h, shared: company}\n";
    let cluster = cluster(&upstream.open_policy(limits), 1);
    let pawlgate = &cluster.pawlgate;
    pawlgate.apply(&upstream.open_policy(&format!("{limits}name: billing"))).unwrap();
    assert_contains(&pawlgate.error(&["policy", "history"]), "say which policy with --policy: `billing`, `default`");
    let join = pawlgate.run(&["nodes", "token", "--policy", "billing"]).unwrap();
    let mut billing = pawlgate.spawn(&["enforcer", "--join-token", &join, "--redis", &cluster.redis.url]).unwrap();
    billing.wait_ready().unwrap();

    let one = Agent::new(&cluster.enforcers[0], &pawlgate.token("ann", ""));
    let other = one.at(&billing);
    let codes = [
        one.code("a", json!({})).await,
        other.code("a", json!({})).await,
        one.code("b", json!({})).await,
        other.code("b", json!({})).await,
    ];
    assert_eq!(codes, ["ok", "ok", "ok", "quota_exceeded"]);

    // A node that counts alone would let the fleet overshoot.
    let mut alone = pawlgate.spawn(&["enforcer", "--join-token", &join]).unwrap();
    alone.process.wait_until(|process| process.log().contains("give both --redis")).unwrap();
    assert!(!alone.is_ready());
}

#[tokio::test(flavor = "multi_thread")]
async fn no_token_is_accepted_in_anothers_place() {
    let cluster = cluster("tools: {a: {effect: read, returns: trusted}}\nrules: [allow: {}]", 1);
    let pawlgate = &cluster.pawlgate;
    let agent = Agent::new(&cluster.enforcers[0], &pawlgate.token("ann", ""));
    let admin = pawlgate.run(&["control", "admin-token", "--secret-file", "secret"]).unwrap();
    let join = pawlgate.run(&["nodes", "token"]).unwrap();
    let permit = crate::grpc::permit(agent.grpc().begin(crate::grpc::begin("a", json!({}))).await).permit;
    std::fs::write(pawlgate.path("other"), "another secret, long enough to be one").unwrap();
    let foreign = pawlgate.run(&["control", "admin-token", "--secret-file", "other"]).unwrap();

    for token in [&agent.token, &join, &permit, &foreign] {
        assert_contains(&pawlgate.error(&["policy", "history", "--admin-token", token]), "this needs an admin token");
    }
    for token in [&agent.token, &admin, &permit] {
        assert_contains(
            &pawlgate.error(&["enforcer", "--listen=127.0.0.1:0", "--join-token", token]),
            "this needs a live join token",
        );
    }
    for token in [&admin, &join, &permit] {
        assert_eq!(Agent::new(&cluster.enforcers[0], token).call("a", json!({})).await.status, 401);
    }
    let finished = agent.grpc().finish(api::FinishRequest { permit: admin, ..Default::default() }).await;
    assert_eq!(finished.unwrap_err().code(), tonic::Code::Unauthenticated);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_with_redis_does_not_join_one_without_at_another_control_node() {
    let cluster = cluster_with(pawlgate(), 3, "tools: {a: {effect: read}}\nrules: []", 0);
    let join = cluster.pawlgate.run(&["nodes", "token"]).unwrap();
    let spawn = |control: usize, flags: &[&str]| {
        cluster
            .pawlgate
            .spawn(&[&["enforcer", "--join-token", &join, "--control", &cluster.controls[control].url], flags].concat())
            .unwrap()
    };
    let mut alone = spawn(0, &[]);
    alone.wait_ready().unwrap();
    // A control node learns of the others' enforcers twice a second, so one can slip in before.
    eventually("one is turned away", async || {
        let mut shared = spawn(1, &["--redis", &cluster.redis.url]);
        shared
            .process
            .wait_until(|it| ["give both --redis", "enforcing version"].iter().any(|line| it.log().contains(line)))
            .unwrap();
        shared.process.log().contains("give both --redis")
    })
    .await;
}
