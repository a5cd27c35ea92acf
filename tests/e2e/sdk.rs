//! The Rust client.

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    time::Duration,
};

use client::{Begun, Call, Client, Conversation, Delegation, Error, GuardLayer, Output, Settings, ToolRequest, Usage};
use serde_json::json;
use tower::{Layer, ServiceExt};

use crate::support::*;

const POLICY: &str = "
upstreams: {provider: {openai: 'http://127.0.0.1:1/v1'}}
models: {big: {upstream: provider}}
budgets: {daily: {per: [user], tokens: 1000, period: day}}
tools:
  look: {effect: read, returns: trusted, poll: true, set_args: {tenant: '{caller.tenant}'}}
  slow: {effect: write, returns: trusted, timeout: 3s}
  pay: {effect: write, returns: trusted, approval: {by: any}}
  paced: {effect: read, returns: trusted, poll: true}
  wipe: {effect: write}
rules: [{deny: {tools: [wipe]}}, {allow: {}}]
limits: {pace: {tools: [paced], per: [user], calls: 1, window: 1s}}
content: {redact: [email]}
";

fn connect(urls: &[&str], token: &str, settings: Settings) -> (Client, Conversation) {
    let client = Client::new(urls, settings).unwrap();
    (client.clone(), client.conversation(token, "c1"))
}

fn patient() -> Settings {
    Settings { patience: Duration::from_secs(60), ..Settings::default() }
}

/// The tool answers with its arguments.
async fn echo(conversation: &Conversation, tool: &str, runs: &AtomicU32) -> Result<Output, Error> {
    let run = async |arguments| (runs.fetch_add(1, Ordering::SeqCst), Ok::<_, Infallible>(arguments)).1;
    conversation.run(Call::new(tool, json!({})), run).await
}

fn code<T>(result: Result<T, Error>) -> String {
    match result {
        Ok(_) => "ok".into(),
        Err(Error::Refused(refusal)) => refusal.code,
        Err(other) => other.to_string(),
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_layer_runs_only_permitted_calls_and_returns_cleaned_results() {
    let (solo, runs) = (Solo::start(POLICY), Arc::new(AtomicU32::new(0)));
    let (_, conversation) = connect(&[&solo.node.url], &solo.pawlgate.token("ann", ""), patient());
    let counted = Arc::clone(&runs);
    let tools = GuardLayer.layer(tower::service_fn(move |request: ToolRequest| {
        counted.fetch_add(1, Ordering::SeqCst);
        std::future::ready(Ok::<_, Infallible>(format!("bob@example.com has {}", request.call.arguments)))
    }));
    let call =
        |tool| tools.clone().oneshot(ToolRequest { conversation: conversation.clone(), call: Call::new(tool, "{}") });

    let text = call("look").await.unwrap().text;
    assert!(text.ends_with(r#"has {"tenant":"acme"}"#) && !text.contains("bob@"), "{text}");
    assert_contains(call("wipe").await.unwrap_err().sentence().unwrap(), "not allowed");
    // The second waits for its `retry_after_ms`.
    assert_eq!([code(call("paced").await), code(call("paced").await)], ["ok", "ok"]);
    assert_eq!(runs.load(Ordering::SeqCst), 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_guard_outlasts_its_timeout_and_reports_when_it_is_dropped() {
    let solo = Solo::start(POLICY);
    let (client, conversation) = connect(&[&solo.node.url], &solo.pawlgate.token("ann", ""), patient());
    let begin = async |n| match conversation.begin(Call::new("slow", json!({"n": n}))).await.unwrap() {
        Begun::Run(guard) => guard,
        Begun::Repeat(_) => panic!("it is no repeat"),
    };
    let guard = begin(1).await;
    tokio::time::sleep(Duration::from_secs(7)).await;
    assert_eq!(guard.finish("done".into(), false).await.unwrap().text, "done");
    drop(begin(2).await);
    client.flush().await;
    assert_eq!(
        Vec::from_iter(solo.pawlgate.export().iter().map(|call| call["outcome"]["status"].clone())),
        ["ok", "unknown"]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_call_waits_for_its_approval_and_runs_once() {
    let (solo, runs) = (Solo::start(&format!("{POLICY}approvals: {{hold: 200ms}}")), AtomicU32::new(0));
    let token = solo.pawlgate.token("ann", "");
    let (_, hasty) = connect(&[&solo.node.url], &token, Settings { approval_wait: Duration::ZERO, ..patient() });
    assert_eq!(code(echo(&hasty, "pay", &runs).await), "approval_pending");
    let (_, conversation) = connect(&[&solo.node.url], &token, patient());
    let approve = async {
        tokio::time::sleep(Duration::from_secs(1)).await;
        assert_eq!(runs.load(Ordering::SeqCst), 0);
        let id = solo.pawlgate.column(&["approvals"], "id")[0].clone();
        solo.pawlgate.run(&["approvals", "approve", id.as_str().unwrap()]).unwrap();
    };
    assert_eq!(code(tokio::join!(echo(&conversation, "pay", &runs), approve).0), "ok");
    assert_eq!(runs.load(Ordering::SeqCst), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn it_fails_over_and_with_no_enforcer_nothing_runs() {
    let (mut cluster, runs) = (cluster(POLICY, 2), AtomicU32::new(0));
    let (urls, token) =
        (Vec::from_iter(cluster.enforcers.iter().map(|node| node.url.clone())), cluster.pawlgate.token("ann", ""));
    let (_, conversation) = connect(&[&urls[0], &urls[1]], &token, patient());
    for node in [0, 1] {
        let Begun::Run(guard) = conversation.begin(Call::new("look", "{}")).await.unwrap() else {
            panic!("it is no repeat")
        };
        cluster.enforcers[node].process.kill();
        assert_eq!(guard.finish("seen".into(), false).await.unwrap().text, "seen");
        assert_eq!(code(echo(&conversation, "look", &runs).await), "ok");
        cluster.enforcers[node].restart().unwrap();
        cluster.enforcers[node].wait_ready().unwrap();
    }
    let (_, stranger) = connect(&[&urls[0]], "forged", patient());
    assert!(matches!(echo(&stranger, "look", &runs).await, Err(Error::Unauthenticated(_))));

    cluster.enforcers.iter_mut().for_each(|node| node.process.kill());
    let (_, conversation) =
        connect(&[&urls[0], &urls[1]], &token, Settings { patience: Duration::from_millis(300), ..patient() });
    assert!(matches!(echo(&conversation, "look", &runs).await, Err(Error::Unavailable(_))));
    assert_eq!(runs.load(Ordering::SeqCst), 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn budgets_are_reserved_and_a_sub_agent_gets_no_more_than_it_is_given() {
    let (solo, runs) = (Solo::start(POLICY), AtomicU32::new(0));
    let (_, conversation) = connect(&[&solo.node.url], &solo.pawlgate.token("ann", ""), patient());
    let reservation = conversation.reserve("big", 100, Some(5000)).await.unwrap();
    assert_eq!(reservation.max_output_tokens, 900);
    assert_eq!(reservation.settle(Usage { input: 100, output: 850, ..Usage::default() }, false).await.unwrap(), 950);
    assert_eq!(code(conversation.reserve("big", 100, None).await), "budget_exceeded");

    let share = Delegation { actor: "reader".into(), tools: Some(vec!["look".into()]), ..Delegation::default() };
    let reader = conversation.delegate(share).await.unwrap();
    assert_eq!(
        [code(echo(&reader, "look", &runs).await), code(echo(&reader, "slow", &runs).await)],
        ["ok", "not_allowed"]
    );
}
