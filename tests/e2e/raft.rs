//! Three control nodes. Nodes that are frozen while others act stand for the far side of a partition.

use std::{
    fs,
    process::Stdio,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use serde_json::{Value, json};
use testbed::{Cluster, Node, free_port};

use crate::support::*;

const TOOLS: &str = "tools: {'*': {effect: write}}\nrules: [allow: {}]\n";

/// A command, at one control node.
fn at<'a>(node: &'a Node, args: &[&'a str]) -> Vec<&'a str> {
    [args, &["--control", &node.url]].concat()
}

fn halted_tools(cluster: &Cluster, node: usize) -> Value {
    cluster.pawlgate.column(&at(&cluster.controls[node], &["halts"]), "tool")
}

async fn live_enforcers(cluster: &Cluster, count: usize) {
    let live = async || cluster.pawlgate.run(&["nodes", "list"]).unwrap_or_default().matches(" live ").count() == count;
    eventually("the enforcers are connected", live).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn killing_the_leader_under_load_fails_no_call() {
    let upstream = Upstream::start(&["steady"]).await;
    let mut cluster = cluster_with(pawlgate(), 3, &upstream.open_policy(""), 0);
    let leader = cluster.leader().unwrap();
    let urls: Vec<_> = cluster.controls.iter().map(|control| control.url.clone()).collect();
    cluster.add_enforcers(3).unwrap();
    let (agents, done) = (agents(&cluster, "ann"), Arc::new(AtomicBool::new(false)));
    let load = agents.iter().cloned().map(|agent| {
        let done = Arc::clone(&done);
        tokio::spawn(async move {
            let mut calls = 0;
            while calls < 100_000 && !done.load(Ordering::SeqCst) {
                assert_eq!(agent.code("steady", json!({"n": fastrand::u64(..)})).await, "ok");
                calls += 1;
            }
            calls
        })
    });
    let load: Vec<_> = load.collect();

    cluster.controls[leader].process.kill();
    let halt = cluster.pawlgate.json(&["halt", "--tool", "other"]);
    assert_eq!(json!([halt["partial"], halt["unreachable"]]), json!([false, [urls[leader]]]));
    for agent in &agents {
        agent.sees("other", "halted").await;
    }
    cluster.controls[leader].restart().unwrap();
    eventually("the old leader has caught up", async || halted_tools(&cluster, leader) == json!(["other"])).await;

    done.store(true, Ordering::SeqCst);
    let calls: usize = futures_util::future::join_all(load).await.into_iter().map(Result::unwrap).sum();
    live_enforcers(&cluster, 3).await;
    assert_eq!((upstream.calls().len(), cluster.pawlgate.export().len()), (calls, calls));
}

#[tokio::test(flavor = "multi_thread")]
async fn killing_every_node_at_any_moment_loses_no_halt_and_no_open_breaker() {
    let mut pawlgate = pawlgate();
    pawlgate.env.push(("PAWLGATE_SNAPSHOT_EVERY".into(), "8".into()));
    let mut cluster = cluster_with(pawlgate, 3, TOOLS, 1);
    cluster.pawlgate.run(&["breakers", "open", "broken"]).unwrap();
    let mut confirmed = Vec::new();
    for round in 0..3 {
        // Killed in the midst of writing: those halts that were confirmed must be there afterwards.
        let start = |tool: String| {
            let mut command = cluster.pawlgate.command(&["halt", "--tool", &tool]);
            (tool, command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap())
        };
        let mut halts: Vec<_> = (0..10).map(|n| start(format!("t{round}{n}"))).collect();
        halts[3].1.wait().unwrap();
        cluster.controls.iter_mut().for_each(|control| control.process.kill());
        confirmed
            .extend(halts.into_iter().filter_map(|(tool, mut child)| child.wait().unwrap().success().then_some(tool)));
        cluster.controls.iter_mut().for_each(|control| control.restart().unwrap());
        cluster.leader().unwrap();
    }
    cluster.enforcers[0].restart().unwrap();

    let agent = agents(&cluster, "ann").remove(0);
    assert!(confirmed.len() >= 3);
    for tool in &confirmed {
        agent.sees(tool, "halted").await;
    }
    assert_eq!([agent.check("broken").await, agent.check("fine").await], ["breaker_open", "ok"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dead_node_is_replaced_and_its_successor_catches_up_from_a_snapshot() {
    let mut pawlgate = pawlgate();
    pawlgate.env.push(("PAWLGATE_SNAPSHOT_EVERY".into(), "4".into()));
    let mut cluster = cluster_with(pawlgate, 3, TOOLS, 0);
    let tools: Vec<_> = (0..12).map(|n| n.to_string()).collect();
    tools.iter().for_each(|tool| drop(cluster.pawlgate.run(&["halt", "--tool", tool]).unwrap()));
    let compacted = async || {
        cluster
            .pawlgate
            .column(&["cluster", "status"], "compacted_index")
            .as_array()
            .unwrap()
            .iter()
            .all(|index| index.as_u64() > Some(4))
    };
    eventually("the logs are compacted", compacted).await;

    // One comes back at its old address with an empty disk, and is a stranger until it is added.
    let (port, url) = (cluster.controls[0].port, cluster.controls[0].url.clone());
    cluster.controls[0].process.kill();
    fs::remove_dir_all(cluster.pawlgate.path(&format!(".pawlgate/control-{port}"))).unwrap();
    cluster.controls[0].process.restart().unwrap();
    cluster.controls[0].process.wait_until(|process| process.log().contains("pawlgate cluster add")).unwrap();
    cluster.leader().unwrap();
    assert!(!cluster.controls[0].is_ready());
    assert_eq!(cluster.pawlgate.json(&["cluster", "add", &url]).as_array().unwrap().len(), 3);
    eventually("it has caught up", async || halted_tools(&cluster, 0) == json!(tools)).await;

    // Another, the leader, is replaced by a node at a new address.
    let dead = cluster.controls.remove(cluster.leader().unwrap()).url;
    let mut fresh = cluster.spawn_control(free_port()).unwrap();
    fresh.process.wait_until(|process| process.log().contains("pawlgate cluster add")).unwrap();
    cluster.leader().unwrap();
    assert_contains(
        &cluster.pawlgate.error(&["cluster", "remove", &cluster.controls[0].url]),
        "too few of the others answer",
    );
    cluster.pawlgate.run(&["cluster", "remove", &dead]).unwrap();
    cluster.pawlgate.run(&["cluster", "add", &fresh.url]).unwrap();
    cluster.controls.push(fresh);

    // The successor has a vote: with it, the group outlives one more death.
    cluster.controls[0].process.kill();
    eventually("a halt is lifted", async || {
        cluster.pawlgate.run(&at(&cluster.controls[2], &["resume", "--tool", "0"])).is_ok()
    })
    .await;
    assert_eq!(halted_tools(&cluster, 2), json!(tools[1..]));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_minority_can_halt_and_publish_but_not_lift_or_close() {
    let mut cluster = cluster_with(pawlgate(), 3, TOOLS, 0);
    let alone = cluster.leader().unwrap();
    let (others, url) = ([(alone + 1) % 3, (alone + 2) % 3], cluster.controls[alone].url.clone());
    cluster.add_enforcers_at(&[free_port()], &["--control", &url]).unwrap();
    cluster.add_enforcers_at(&[free_port()], &["--control", &cluster.controls[others[0]].url.clone()]).unwrap();
    let [near, far] = <[Agent; 2]>::try_from(agents(&cluster, "ann")).ok().unwrap();
    cluster.pawlgate.run(&at(&cluster.controls[alone], &["nodes", "list"])).unwrap();
    cluster.pawlgate.run(&["halt", "--tool", "old"]).unwrap();
    cluster.pawlgate.run(&["breakers", "open", "broken"]).unwrap();

    others.iter().for_each(|&other| cluster.controls[other].process.freeze());
    for refused in [["resume", "--tool", "old"], ["breakers", "reset", "broken"]] {
        assert_contains(&cluster.pawlgate.error(&at(&cluster.controls[alone], &refused)), "cannot reach a quorum");
    }
    let partial = cluster.pawlgate.attempt(&at(&cluster.controls[alone], &["halt", "--tool", "new"])).unwrap();
    assert_eq!(partial.status.code(), Some(3));
    assert_contains(str::from_utf8(&partial.stdout).unwrap(), "Partial halt of tool `new`");
    assert_eq!([near.check("new").await, far.check("new").await], ["halted", "ok"]);
    fs::write(cluster.pawlgate.path("next.yaml"), format!("{TOOLS}mode: enforce")).unwrap();
    let published = cluster
        .pawlgate
        .attempt(&at(&cluster.controls[alone], &["policy", "apply", "next.yaml", "--wait=2s", "--json"]))
        .unwrap();
    let published: Value = serde_json::from_slice(&published.stdout).unwrap();
    assert_eq!(
        [&published["acknowledged"], &published["unreachable"]].map(|nodes| nodes.as_array().unwrap().len()),
        [1, 2]
    );

    assert_contains(published["unacknowledged"][0]["reason"].as_str().unwrap(), "its control node");

    // The partial halt outlasts a restart, and is committed when the partition heals. What was refused stays refused.
    cluster.controls[alone].restart().unwrap();
    assert_eq!(halted_tools(&cluster, alone), json!(["old", "new"]));
    others.iter().for_each(|&other| cluster.controls[other].process.thaw());
    far.sees("new", "halted").await;
    for agent in [&near, &far] {
        assert_eq!([agent.check("old").await, agent.check("broken").await], ["halted", "breaker_open"]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_enforcer_leaves_a_lost_node_and_never_goes_back_to_older_state() {
    let mut cluster = cluster_with(pawlgate(), 3, TOOLS, 1);
    let agent = agents(&cluster, "ann").remove(0);
    let holder = |cluster: &Cluster| {
        let url = cluster.pawlgate.column(&["nodes", "list"], "control")[0].clone();
        cluster.controls.iter().position(|control| url == control.url)
    };
    let stale = holder(&cluster).unwrap();
    cluster.controls[stale].process.freeze();
    eventually("a halt is committed", async || cluster.pawlgate.run(&["halt", "--tool", "a"]).is_ok()).await;
    cluster.pawlgate.run(&["breakers", "open", "b"]).unwrap();
    agent.sees("b", "breaker_open").await;

    // Now only the node that missed all that is left, and a halt given to it shows that the enforcer is with it.
    cluster.controls.iter_mut().for_each(|control| control.process.kill());
    cluster.controls[stale].restart().unwrap();
    cluster.pawlgate.attempt(&["halt", "--tool", "c"]).unwrap();
    agent.sees("c", "halted").await;
    assert_eq!(halted_tools(&cluster, stale), json!(["c"]));
    assert_eq!([agent.check("a").await, agent.check("b").await], ["halted", "breaker_open"]);

    // That node dies for good. The enforcer carries its partial halt to the others.
    cluster.controls.remove(stale);
    cluster.controls.iter_mut().for_each(|control| control.restart().unwrap());
    let is_committed = async || {
        cluster
            .pawlgate
            .json(&["halts"])
            .as_array()
            .unwrap()
            .iter()
            .any(|halt| halt["tool"] == "c" && halt["partial"] == false)
    };
    eventually("the halt is committed", is_committed).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_removed_node_stops_and_its_enforcers_move() {
    let mut cluster = cluster_with(pawlgate(), 3, TOOLS, 1);
    let holder = cluster.pawlgate.column(&["nodes", "list"], "control")[0].clone();
    let other = cluster.controls.iter().find(|control| holder != control.url).unwrap();
    cluster.pawlgate.run(&at(other, &["cluster", "remove", holder.as_str().unwrap()])).unwrap();
    eventually("a halt is committed", async || cluster.pawlgate.run(&at(other, &["halt", "--all"])).is_ok()).await;
    let removed = cluster.controls.iter_mut().find(|control| holder == control.url).unwrap();
    eventually("the removed node has stopped", async || removed.process.has_ended()).await;
    assert_contains(&removed.process.log(), "has been removed from its cluster");
    agents(&cluster, "ann")[0].sees("a", "halted").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn applies_that_race_at_different_nodes_are_ordered_or_conflict() {
    let cluster = cluster_with(pawlgate(), 3, TOOLS, 2);
    let race = |round: u32, flags: &[&str]| {
        let start = |(n, control): (usize, &Node)| {
            fs::write(cluster.pawlgate.path(&format!("{n}.yaml")), format!("{TOOLS}# {round} {n}")).unwrap();
            let mut command =
                cluster.pawlgate.command(&at(control, &["policy", "apply", &format!("{n}.yaml"), "--json"]));
            command.args(flags).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
        };
        let children: Vec<_> = cluster.controls.iter().enumerate().map(start).collect();
        let outcome = |output: std::process::Output| match serde_json::from_slice::<Value>(&output.stdout) {
            Ok(rollout) => format!("{} on {}", rollout["version"], rollout["acknowledged"].as_array().unwrap().len()),
            Err(_) => String::from_utf8(output.stderr).unwrap(),
        };
        let mut outcomes: Vec<_> =
            children.into_iter().map(|child| outcome(child.wait_with_output().unwrap())).collect();
        outcomes.sort();
        outcomes
    };
    assert_eq!(race(1, &[]), ["2 on 2", "3 on 2", "4 on 2"]);
    let conflict = "error: the latest version of `default` is 5, not the expected 4\n";
    assert_eq!(race(2, &["--expected-version=4"]), ["5 on 2", conflict, conflict]);
}

#[tokio::test(flavor = "multi_thread")]
async fn one_node_grows_into_a_cluster_but_only_with_those_that_hold_its_secret() {
    let cluster = cluster(TOOLS, 0);
    cluster.pawlgate.run(&["halt", "--tool", "a"]).unwrap();
    fs::write(cluster.pawlgate.path("other"), "another secret, long enough to be one").unwrap();
    let mut stranger =
        cluster.pawlgate.spawn(&["control", "--postgres", &cluster.postgres.url, "--secret-file", "other"]).unwrap();
    stranger.process.wait_until(|process| process.log().contains("the same --secret-file")).unwrap();
    assert_contains(&cluster.pawlgate.error(&["cluster", "add", &stranger.url]), "the same --secret-file");

    let mut second = cluster.spawn_control(free_port()).unwrap();
    second.process.wait_until(|process| process.log().contains("pawlgate cluster add")).unwrap();
    assert_eq!(cluster.pawlgate.column(&["cluster", "add", &second.url], "state").as_array().unwrap().len(), 2);
    second.wait_ready().unwrap();
    assert_eq!(cluster.pawlgate.json(&at(&second, &["resume", "--tool", "a"]))["lifted"][0]["tool"], "a");
}
