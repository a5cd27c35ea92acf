//! Joining, renewing and revoking enforcers, and rotating keys.

use serde_json::{Value, json};
use testbed::Node;

use crate::{
    grpc::{begin, permit},
    support::*,
};

const TOOLS: &str = "tools: {a: {effect: write, returns: trusted}}\nrules: [allow: {}]\n";

async fn key_ids(node: &Node) -> Vec<Value> {
    let keys: Value =
        http().get(format!("{}/.well-known/jwks.json", node.url)).send().await.unwrap().json().await.unwrap();
    keys["keys"].as_array().unwrap().iter().map(|key| key["kid"].clone()).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_credential_outlives_its_join_token_and_a_node_long_gone_is_forgotten() {
    let mut pawlgate = pawlgate();
    pawlgate.env.push(("PAWLGATE_FORGET_NODES_AFTER".into(), "6s".into()));
    let cluster = cluster_with(pawlgate, 1, TOOLS, 0);
    let token = cluster.pawlgate.run(&["nodes", "token", "--ttl", "4s"]).unwrap();
    let join = |name| ["enforcer", "--join-token", &token, "--redis", &cluster.redis.url, "--name", name];
    let mut group = ["stays", "goes"].map(|name| cluster.pawlgate.spawn(&join(name)).unwrap());
    group.iter_mut().for_each(|node| node.wait_ready().unwrap());
    let id = cluster.pawlgate.column(&["nodes", "list"], "id")[1].clone();

    group[1].process.kill();
    let lists = async |states: Value| cluster.pawlgate.column(&["nodes", "list"], "state") == states;
    eventually("one is gone", async || lists(json!(["gone", "live"])).await).await;
    eventually("it is forgotten", async || lists(json!(["live"])).await).await;
    assert_contains(
        &cluster.pawlgate.error(&[join("late").as_slice(), &["--listen=127.0.0.1:0"]].concat()),
        "the token has expired",
    );

    // By now its first credential has expired as well.
    group[0].restart().unwrap();
    assert_eq!(cluster.pawlgate.column(&["nodes", "list"], "id"), json!([id]));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_revoked_node_stops_cannot_return_and_its_keys_are_replaced() {
    let mut cluster = cluster(TOOLS, 0);
    let token = cluster.pawlgate.run(&["nodes", "token"]).unwrap();
    let redis = cluster.redis.url.clone();
    let join = |name| ["enforcer", "--join-token", &token, "--redis", &redis, "--name", name];
    let [mut good, mut bad, mut away] =
        ["good", "bad", "away"].map(|name| cluster.pawlgate.spawn(&join(name)).unwrap());
    [&mut good, &mut bad, &mut away].into_iter().for_each(|node| node.wait_ready().unwrap());
    let agent = Agent::new(&good, &cluster.pawlgate.token("ann", ""));
    let (in_progress, old_keys) =
        (permit(agent.grpc().begin(begin("a", json!({}))).await).permit, key_ids(&good).await);

    away.process.terminate().unwrap();
    cluster.pawlgate.run(&["nodes", "revoke", "away", "--keep-join-token"]).unwrap();
    cluster.enforcers.push(cluster.pawlgate.spawn(&join("new")).unwrap());
    cluster.enforcers[0].wait_ready().unwrap();
    assert_eq!(cluster.pawlgate.json(&["nodes", "revoke", "bad"])["acknowledged"], json!(["good", "new"]));

    away.process.restart().unwrap();
    for node in [&mut bad, &mut away] {
        eventually("the node has stopped", async || node.process.has_ended()).await;
        assert_contains(&node.process.log(), "it has been revoked");
    }
    assert_contains(
        &cluster.pawlgate.error(&[join("again").as_slice(), &["--listen=127.0.0.1:0"]].concat()),
        "join token was revoked",
    );
    assert_eq!(cluster.pawlgate.column(&["nodes", "list"], "state"), json!(["revoked", "revoked", "live", "live"]));
    assert!(!key_ids(&good).await.contains(&old_keys[0]));
    agent
        .at(&cluster.enforcers[0])
        .grpc()
        .finish(api::FinishRequest { permit: in_progress, ..Default::default() })
        .await
        .unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn keys_rotate_without_ending_a_token_or_a_permit_and_are_in_no_store() {
    let cluster = cluster(TOOLS, 2);
    let (old, old_keys) = (agents(&cluster, "ann"), key_ids(&cluster.enforcers[0]).await);
    let in_progress = permit(old[0].grpc().begin(begin("a", json!({}))).await).permit;

    assert_eq!(cluster.pawlgate.json(&["keys", "rotate"])["version"], 2);
    let (new, keys) = (agents(&cluster, "ann"), key_ids(&cluster.enforcers[1]).await);
    let key_id = |agent: &Agent| jsonwebtoken::decode_header(&agent.token).unwrap().kid;
    assert!(key_id(&old[0]) != key_id(&new[0]) && keys.len() == 2 && keys[1] == old_keys[0]);
    assert_eq!([old[1].check("a").await, new[1].check("a").await], ["ok", "ok"]);
    old[1].grpc().finish(api::FinishRequest { permit: in_progress, ..Default::default() }).await.unwrap();

    cluster.pawlgate.run(&["keys", "rotate", "--retire-after", "0s"]).unwrap();
    let newest = agents(&cluster, "ann");
    assert_eq!(
        [old[0].check("a").await, new[0].check("a").await, newest[0].check("a").await],
        ["Unauthenticated", "Unauthenticated", "ok"]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_revoked_token_ends_on_every_enforcer_whoever_issued_it() {
    let key = Key::new(jsonwebtoken::Algorithm::ES256, "k");
    let issuer = Issuer::start(&[&key]).await;
    let mut cluster = cluster(&format!("{TOOLS}identity: {{issuers: [{{url: '{}', audience: gate}}]}}", issuer.url), 2);
    let tokens = [cluster.pawlgate.token("ann", ""), issuer.token(&key, json!({})), cluster.pawlgate.token("ann", "")];
    let verdicts = async |node: &Node| {
        futures_util::future::join_all(tokens.iter().map(async |token| Agent::new(node, token).check("a").await)).await
    };
    assert_eq!(verdicts(&cluster.enforcers[0]).await, ["ok"; 3]);

    for token in &tokens[..2] {
        assert_eq!(cluster.pawlgate.json(&["token", "revoke", token])["acknowledged"].as_array().unwrap().len(), 2);
    }
    cluster.enforcers[1].restart().unwrap();
    for node in &cluster.enforcers {
        assert_eq!(verdicts(node).await, ["Unauthenticated", "Unauthenticated", "ok"]);
    }
    assert_contains(&cluster.pawlgate.error(&["token", "revoke", "pawl_operator_x"]), "not an agent token");

    let join = cluster.pawlgate.run(&["nodes", "token"]).unwrap();
    cluster.pawlgate.run(&["token", "revoke", &join]).unwrap();
    assert_contains(
        &cluster.pawlgate.error(&["enforcer", "--listen=127.0.0.1:0", "--join-token", &join]),
        "was revoked",
    );
}
