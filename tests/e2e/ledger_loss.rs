//! Redis that comes back empty or behind, or fails over.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use serde_json::json;
use testbed::{Cluster, Redis, RedisCluster, Sentinel, free_port};

use crate::support::*;

const TOOLS: &str = "tools:
  look: {upstream: shop, effect: read, returns: trusted, poll: true}
  pay: {upstream: shop, effect: write, returns: trusted, poll: true, idempotency: {key: [order]}}
rules: [allow: {}]
approvals: {hold: 0s, max_pending_per_user: 1000, max_pending_per_conversation: 1000}
";

/// Two enforcers on the Redis at `url`.
fn two_on(url: &str, policy: &str) -> Cluster {
    let mut cluster =
        Cluster::start(pawlgate(), postgres(), Redis::start(&[]).unwrap(), &[free_port()], policy).unwrap();
    cluster.redis.url = url.into();
    cluster.add_enforcers(2).unwrap();
    cluster
}

/// The first answer that is not `unavailable`.
async fn settled(agent: &Agent, tool: &str, order: u32) -> String {
    let mut code = String::new();
    eventually("the ledger is back", async || {
        code = agent.code(tool, json!({"order": order})).await;
        code != "unavailable"
    })
    .await;
    code
}

#[tokio::test(flavor = "multi_thread")]
async fn after_a_loss_no_node_writes_unasked_until_an_operator_acknowledges_it() {
    let (upstream, mut redis) = (Upstream::start(&["look", "pay"]).await, Redis::start(&[]).unwrap());
    let mut cluster = two_on(&redis.url, &upstream.policy(TOOLS));
    let agents = agents(&cluster, "ann");
    let paid = |order: u32| upstream.arguments().iter().filter(|it| **it == json!({"order": order})).count();
    for (order, loss) in [(1, "empty"), (2, "behind"), (3, "while the enforcers are down")] {
        if loss != "empty" {
            redis.query::<()>("SAVE").unwrap();
        }
        assert_eq!(settled(&agents[0], "pay", order).await, "ok");
        if order == 3 {
            cluster.enforcers.iter_mut().for_each(|node| assert!(node.process.terminate().unwrap().success()));
        }
        redis.process.restart().unwrap();
        if order == 3 {
            cluster.enforcers.iter_mut().for_each(|node| node.restart().unwrap());
        }
        // The other node has lost nothing of its own.
        assert_eq!((settled(&agents[1], "pay", order).await.as_str(), paid(order)), ("approval_pending", 1), "{loss}");
        assert_eq!(settled(&agents[1], "look", 0).await, "ok");
        let id = cluster.pawlgate.column(&["approvals"], "id").as_array().unwrap().last().unwrap().clone();
        assert_contains(
            &cluster.pawlgate.run(&["approvals", "show", id.as_str().unwrap()]).unwrap(),
            "Redis has lost writes",
        );

        assert_eq!(cluster.pawlgate.json(&["acknowledge-loss"])["had_loss"], true);
        let fresh = AtomicU32::new(order * 10_000);
        for agent in &agents {
            eventually("writes run unasked", async || {
                settled(agent, "pay", fresh.fetch_add(1, Ordering::SeqCst)).await == "ok"
            })
            .await;
        }
    }
    let token = cluster.pawlgate.run(&["control", "admin-token", "--secret-file=secret"]).unwrap();
    let alerts = async || {
        http()
            .post(format!("{}/api/v1/list-alerts", cluster.controls[0].url))
            .bearer_auth(&token)
            .json(&json!({}))
            .send()
            .await
            .unwrap()
            .text()
            .await
            .unwrap()
    };
    eventually("the alert is raised", async || alerts().await.contains("Redis has lost writes")).await;
}

/// Pays orders twice over, at both nodes, before, during and after `fail`.
async fn fail_over(url: &str, fail: impl FnOnce()) {
    let upstream = Upstream::start(&["look", "pay"]).await;
    let cluster = two_on(url, &upstream.policy(TOOLS));
    let (users, is_over) =
        (Vec::from_iter((0..12).map(|user| agents(&cluster, &format!("user{user}")))), AtomicBool::new(false));
    let load = async {
        for (order, agents) in (0..).zip(users.iter().cycle()).take_while(|_| !is_over.load(Ordering::SeqCst)) {
            for agent in agents {
                agent.code("pay", json!({"order": order})).await;
            }
        }
    };
    let story = async {
        eventually("calls run", async || upstream.calls().len() > 30).await;
        fail();
        eventually("a node sees it", async || !cluster.enforcers[0].is_ready()).await;
        let before = upstream.calls().len();
        eventually("calls run again", async || {
            // Under load, the replica may well lack the last writes.
            cluster.pawlgate.run(&["acknowledge-loss"]).ok();
            upstream.calls().len() > before + 30
        })
        .await;
        is_over.store(true, Ordering::SeqCst);
    };
    tokio::join!(load, story);
    let orders = Vec::from_iter(upstream.arguments().iter().map(|it| it["order"].as_u64()));
    assert_eq!(std::collections::BTreeSet::from_iter(&orders).len(), orders.len());
}

#[tokio::test(flavor = "multi_thread")]
async fn sentinels_fail_over_under_load() {
    let mut sentinel = Sentinel::start().unwrap();
    fail_over(&sentinel.url, || sentinel.primary.process.kill()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cluster_fails_over_under_load_and_one_tenants_keys_lie_on_every_node() {
    let mut cluster = RedisCluster::start().unwrap();
    cluster.add_replica().unwrap();
    // The one in the URL.
    fail_over(&cluster.url, || cluster.nodes[0].process.kill()).await;
    assert!(cluster.nodes[1..].iter().all(|node| node.query::<u64>("DBSIZE").unwrap() > 10));
}

#[tokio::test(flavor = "multi_thread")]
async fn in_a_planned_fail_over_an_enforcer_leaves_the_old_primary_while_that_still_takes_writes() {
    let (upstream, sentinel) = (Upstream::start(&["look", "pay"]).await, Sentinel::start().unwrap());
    // A replica that will not follow the new primary keeps the fail-over from ending.
    let port = sentinel.primary.port.to_string();
    let laggard = Redis::start(&["--replicaof", "127.0.0.1", &port, "--replica-priority", "0"]).unwrap();
    laggard.query::<()>("ACL SETUSER default -replicaof -slaveof").unwrap();
    sentinel.sentinel.query::<()>("SENTINEL SET main failover-timeout 300000").unwrap();
    sentinel.wait_for_replicas(2).unwrap();
    let cluster = two_on(&sentinel.url, &upstream.policy(TOOLS));
    let agent = agents(&cluster, "ann").remove(0);
    assert_eq!(settled(&agent, "pay", 1).await, "ok");
    // So that the sentinel can neither demote it nor drop its clients.
    sentinel.primary.query::<()>("ACL SETUSER default -replicaof -slaveof -client").unwrap();
    eventually("it begins", async || sentinel.sentinel.query::<()>("SENTINEL FAILOVER main").is_ok()).await;
    // The sentinel drops the clients of the one that it promotes.
    let keys = |redis: &Redis| redis.query::<u64>("DBSIZE").ok();
    let order = AtomicU32::new(2);
    eventually("it writes to the new primary", async || {
        settled(&agent, "look", order.fetch_add(1, Ordering::SeqCst)).await;
        keys(&sentinel.replica).zip(keys(&sentinel.primary)).is_some_and(|(new, old)| new > old + 10)
    })
    .await;
    assert_contains(&sentinel.primary.query::<String>("INFO replication").unwrap(), "role:master");
}

#[tokio::test(flavor = "multi_thread")]
async fn one_shards_loss_is_noticed_after_writes_elsewhere_and_a_restart() {
    let (upstream, redis) = (Upstream::start(&["look", "pay"]).await, RedisCluster::start().unwrap());
    let mut cluster = two_on(&redis.url, &upstream.policy(TOOLS));
    for user in 0..40 {
        assert_eq!(settled(&agents(&cluster, &format!("user{user}"))[0], "look", 0).await, "ok");
    }
    let agent = agents(&cluster, "ann").remove(1);
    assert!(cluster.enforcers[0].process.terminate().unwrap().success());
    cluster.enforcers[0].restart().unwrap();
    for node in &redis.nodes {
        node.query::<()>("FLUSHALL").unwrap();
        // It only looks, so the first enforcer alone can notice.
        let asks = async || crate::grpc::check(&mut agent.grpc(), "pay", &json!({"order": 1})).await.refusal;
        eventually("the loss is noticed", async || {
            asks().await.is_some_and(|it| it.rule == "ledger" && it.code == "approval_pending")
        })
        .await;
        eventually("it is acknowledged", async || {
            cluster.pawlgate.run(&["acknowledge-loss"]).is_ok() && asks().await.is_none()
        })
        .await;
    }
}
