use api::{ReserveRequest, SettleRequest, Usage, reserve_response::Decision};
use futures_util::future::join_all;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde_json::{Value, json};
use testbed::Pawlgate;

use crate::support::*;

fn policy(provider: &Provider, keys: &str, budgets: &str) -> String {
    provider.policy(keys, &format!("tools: {{}}\nrules: []\nbudgets: {budgets}"))
}

fn first(pawlgate: &Pawlgate) -> Value {
    pawlgate.json(&["budgets"])[0].take()
}

#[tokio::test(flavor = "multi_thread")]
async fn requests_settle_to_the_weighted_usage_or_to_an_estimate_that_says_so() {
    let provider = Provider::start().await;
    let solo = Solo::start(&policy(&provider, "weights: {output: 4}", "{all: {tokens: 100000, window: 1h}}"));
    let agent = solo.agent("ann", "");
    for (api, is_stream) in APIS.into_iter().flat_map(|api| [(api, false), (api, true)]) {
        for mock in [
            json!({"input": 100, "cached": 30, "output": 50}),
            json!({"input": 0, "output": 0}),
            json!({"status": 400}),
        ] {
            agent.ask(api, Provider::request(api, is_stream, 1000, mock)).await;
        }
    }
    let budget = first(&solo.pawlgate);
    assert_eq!(json!([budget["spent"], budget["reserved"], budget["left"]]), json!([6 * 303, 0, 100_000 - 6 * 303]));

    for api in APIS {
        agent
            .to(api, Provider::request(api, true, 10_000, json!({"stall": true})))
            .send()
            .await
            .unwrap()
            .chunk()
            .await
            .unwrap();
    }
    eventually("all are settled", async || solo.pawlgate.export().iter().all(|call| call["outcome"].is_object())).await;
    let (calls, charged) = (solo.pawlgate.export(), |call: &Value| call["tokens"]["charged"].as_u64().unwrap());
    assert!(calls[..18].iter().all(|call| call["tokens"]["estimated"] == false));
    assert!(
        calls[18..].iter().all(|call| call["tokens"]["estimated"] == true
            && call["outcome"]["status"] == "abandoned"
            && (10..40_000).contains(&charged(call))),
        "{calls:?}"
    );
    assert_eq!(first(&solo.pawlgate)["spent"], calls.iter().map(charged).sum::<u64>());
}

#[tokio::test(flavor = "multi_thread")]
async fn output_is_clamped_to_what_is_left_until_an_operator_grants_more() {
    let provider = Provider::start().await;
    let solo = Solo::start(&policy(
        &provider,
        "",
        "{own: {per: [user], tokens: 1000, warn_at: 0.5}, step: {roles: [slow], tokens: 99999, per_step: 40}}",
    ));
    let (ann, long) = (solo.agent("ann", ""), |api| Provider::request(api, true, 5000, json!({"output": 1200})));
    assert_eq!(ann.ask(CHAT, long(CHAT)).await.status, 200);
    assert!((800..=990).contains(&provider.last()["max_completion_tokens"].as_u64().unwrap()));
    for (api, kind) in [(CHAT, "insufficient_quota"), (MESSAGES, "rate_limit_error")] {
        let refused = ann.to(api, long(api)).send().await.unwrap();
        assert_eq!((refused.status().as_u16(), refused.headers()["x-should-retry"].to_str().unwrap()), (429, "false"));
        assert_eq!(refused.json::<Value>().await.unwrap()["error"]["type"], kind);
    }
    assert_eq!(solo.pawlgate.export()[0]["alerts"], json!(["the budget `own` is 50% used"]));

    let (bob, mut bare) = (solo.agent("bob", "--role slow"), json!({"model": "gpt", "input": "Hi", "messages": []}));
    for (api, field) in [(CHAT, "max_completion_tokens"), (RESPONSES, "max_output_tokens")] {
        assert_eq!((bob.ask(api, bare.clone()).await.status, &provider.last()[field]), (200, &json!(40)));
    }
    bare["n"] = 30.into();
    bob.ask(CHAT, bare).await;
    assert!(provider.last()["max_completion_tokens"].as_u64().unwrap() * 30 <= 970);
    solo.pawlgate.run(&["replay", "policy.yaml", "--check"]).unwrap();

    assert_contains(&solo.pawlgate.error(&["budgets", "grant", "own", "5", "--tenant", "acme"]), "by tenant and user");
    assert_contains(&solo.pawlgate.error(&["budgets", "grant", "other", "5"]), "no budget named");
    let granted = solo
        .pawlgate
        .json(&["budgets", "grant", "own", "2000", "--tenant", "acme", "--user", "ann", "--reason", "Ticket 9"]);
    assert_eq!(json!([granted["user"], granted["tokens"], granted["granted"]]), json!(["ann", 1000, 2000]));
    assert_eq!(ann.ask(CHAT, long(CHAT)).await.status, 200);
    assert!((1200..2100).contains(&provider.last()["max_completion_tokens"].as_u64().unwrap()));
    assert_contains(&solo.pawlgate.run(&["audit", "export", "--events"]).unwrap(), "Ticket 9");
    assert_eq!(solo.pawlgate.column(&["budgets", "--user", "bob"], "budget"), json!(["own", "step"]));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_budget_downgrades_near_its_end_and_stops_at_the_hard_stop() {
    let provider = Provider::start().await;
    let solo = Solo::start(&format!(
        "upstreams:\n{}models: {{gpt: {{upstream: llm, downgrade_to: small}}, small: {{upstream: llm, upstream_name: small-2027, system: Be brief., history: {{max_messages: 2}}}}}}\ntools: {{}}\nrules: []
budgets: {{talk: {{models: [gpt], per: [conversation], tokens: 1000, on_exceed: downgrade_model, hard_stop: 2000}}}}",
        provider.upstreams()
    ));
    let (agent, mut request) =
        (solo.agent("ann", "").in_conversation("1"), Provider::request(CHAT, false, 190, json!({"output": 190})));
    request["messages"] = ["a", "b", "c"].map(|words| json!({"role": "user", "content": words})).into();
    while agent.ask(CHAT, request.clone()).await.verdict() != "budget_exceeded" {
        assert!(provider.received().len() < 20);
    }
    let models = Vec::from_iter(provider.received().iter().map(|request| request.json["model"].to_string()));
    assert_eq!(provider.received()[0].json["messages"], request["messages"]);
    assert_eq!(
        provider.last()["messages"],
        json!([{"role": "system", "content": "Be brief."}, request["messages"][2]])
    );
    assert_eq!(models, [[r#""gpt""#; 4].as_slice(), &[r#""small-2027""#; 6]].concat());
    assert!((1900..=2000).contains(&*provider.total.lock()));
    agent.in_conversation("2").ask(CHAT, request).await;
    assert_eq!(provider.last()["model"], "gpt");
}

#[tokio::test(flavor = "multi_thread")]
async fn two_thousand_racing_streams_spend_nearly_all_of_a_budget_and_no_more() {
    getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most.min(1 << 20), most))
        .unwrap();
    let provider = Provider::start().await;
    let cluster = cluster(&policy(&provider, "", "{fleet: {tokens: 100000, period: month}}"), 3);
    let tokens = ["a", "b"].map(|tenant| cluster.pawlgate.token("ann", &format!("--tenant {tenant}")));
    let agents =
        Vec::from_iter(cluster.enforcers.iter().flat_map(|node| tokens.iter().map(|token| Agent::new(node, token))));
    let stream = async |(n, agent): (usize, &Agent)| {
        let api = APIS[n / 6 % 3];
        loop {
            // On a small machine Redis may miss its deadline.
            match agent
                .ask(api, Provider::request(api, true, 400, json!({"output": 50 + n % 100, "pause": 50})))
                .await
                .verdict()
            {
                verdict if verdict == "unavailable" || verdict == "rate_limited" => {
                    tokio::time::sleep(std::time::Duration::from_millis(fastrand::u64(..2000))).await
                }
                verdict => return verdict,
            }
        }
    };
    let verdicts = join_all((0..2000).zip(agents.iter().cycle()).map(stream)).await;
    assert!(verdicts.iter().all(|verdict| verdict == "200" || verdict == "budget_exceeded"), "{verdicts:?}");
    let total = *provider.total.lock();
    assert!((95_000..=100_000).contains(&total), "{total}");
    eventually("the ledger agrees with the provider", async || first(&cluster.pawlgate)["left"] == 100_000 - total)
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_burst_leaves_room_for_other_tenants_and_a_dead_node_pays_in_full() {
    let provider = Provider::start().await;
    let mut cluster = cluster(&policy(&provider, "", "{fleet: {tokens: 20000}}"), 2);
    let (greedy, request) =
        (agents(&cluster, "ann").remove(0), Provider::request(CHAT, true, 1000, json!({"stall": true})));
    for _ in 0..50 {
        let sent = greedy.to(CHAT, &request).send();
        tokio::spawn(async { sent.await?.text().await });
    }
    eventually("the tenant has its share", async || provider.received().len() == 14).await;
    let other = Agent::new(&cluster.enforcers[1], &cluster.pawlgate.token("bob", "--tenant other"));
    assert_eq!(other.ask(CHAT, Provider::request(CHAT, true, 1000, json!({}))).await.status, 200);
    assert_eq!((&provider.last()["max_completion_tokens"], provider.received().len()), (&json!(1000), 15));

    assert_eq!(cluster.pawlgate.export().len(), 15);
    cluster.enforcers[0].process.kill();
    eventually("its reservations count as spent", async || first(&cluster.pawlgate)["reserved"] == 0).await;
    let lost = cluster.pawlgate.lines(&["audit", "export", "--user", "ann"]);
    assert!(
        lost.iter().all(|call| call["tokens"]["estimated"] == true && call["tokens"]["charged"].as_u64() > Some(1000))
    );
    assert_eq!(
        first(&cluster.pawlgate)["spent"],
        15 + lost.iter().map(|call| call["tokens"]["charged"].as_u64().unwrap()).sum::<u64>()
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn an_agent_that_calls_a_model_itself_reserves_and_settles_at_any_node() {
    let cluster = cluster(
        "tools: {}\nrules: []\nmodels: {'local-*': {weights: {input: 2}}}\nbudgets: {own: {per: [tenant], tokens: 1000, window: 1m}}",
        2,
    );
    let agents = agents(&cluster, "ann");
    let reserve = async |input_tokens| {
        let request = ReserveRequest { model: "local-7b".into(), input_tokens, ..Default::default() };
        agents[0].grpc().reserve(request).await.unwrap().into_inner().decision.unwrap()
    };
    let Decision::Reservation(reservation) = reserve(100).await else { panic!() };
    assert_eq!((reservation.model.as_str(), reservation.max_output_tokens), ("local-7b", 800));
    for _ in 0..2 {
        let request = SettleRequest {
            permit: reservation.permit.clone(),
            usage: Some(Usage { input: 90, output: 20, ..Usage::default() }),
            failed: false,
        };
        assert_eq!(agents[1].grpc().settle(request).await.unwrap().into_inner().charged_tokens, 200);
    }
    assert_eq!(first(&cluster.pawlgate)["left"], 800);
    let Decision::Refusal(refusal) = reserve(450).await else { panic!() };
    assert!(refusal.code == "budget_exceeded" && !refusal.retryable && refusal.retry_after_ms.is_some(), "{refusal:?}");
}
