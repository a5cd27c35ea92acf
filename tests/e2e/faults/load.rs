//! Agents, an approver and a publisher, who all go on whatever happens.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
};

use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{task::JoinSet, time::sleep};

use super::{
    check::{Attempt, Receipt},
    *,
};

pub(super) const TOOLS: [&str; 8] = ["look", "count", "drip", "spend", "pay", "wire", "stamp", "wipe"];
pub(super) const WINDOW: Duration = Duration::from_secs(2);
pub(super) const MAX_CALLS: usize = 5;
pub(super) const RATE: usize = 1;
pub(super) const BURST: usize = 3;
pub(super) const MAX_SUM: u64 = 20;
/// In every call's arguments.
pub(super) const EXACT: &str = r#""big":123456789012345678901234567890.10,"text":"\u00e9""#;
const USERS: [&str; 2] = ["ann", "bob"];
const AGENTS: usize = 6;

/// Each version stamps its calls with its `edition`, and refuses those whose `n` has the parity of that.
pub(super) fn policy(port: u16, edition: u64) -> String {
    let tool = "upstream: shop, returns: trusted, timeout: 1s, poll: true";
    format!(
        "upstreams: {{shop: {{mcp: 'http://127.0.0.1:{port}/mcp'}}}}
tools:
  look: {{{tool}, effect: read, retries: 2}}
  count: {{{tool}, effect: write}}
  drip: {{{tool}, effect: write}}
  spend: {{{tool}, effect: write, retries: 2}}
  pay: {{{tool}, effect: irreversible, idempotency: {{key: [n]}}, retries: 2}}
  wire: {{{tool}, effect: write, approval: {{by: any}}}}
  stamp: {{{tool}, effect: write, set_args: {{edition: {edition}}}}}
  wipe: {{{tool}, effect: write}}
rules: [allow: {{}}, deny: {{tools: [stamp], when: 'int(args.n) % 2 == {}'}}]
limits:
  window: {{tools: [count], calls: {MAX_CALLS}, window: 2s}}
  rate: {{tools: [drip], rate: {RATE}/s, burst: {BURST}}}
  total: {{tools: [spend], per: [conversation], sum: args.n, max: {MAX_SUM}, window: 24h}}
  slots: {{tools: [look], concurrent: 2, queue: {{size: 2, wait: 200ms}}}}
breaker: {{cool_down: 1s}}
approvals: {{hold: 300ms, expire: 20s, max_pending_per_user: 1000}}
audit: {{results: none}}",
        edition % 2
    )
}

pub(super) struct Load {
    shared: Arc<Shared>,
    tasks: JoinSet<()>,
}

struct Shared {
    began: Instant,
    is_over: AtomicBool,
    floods: Arc<AtomicBool>,
    next: AtomicU64,
    history: Mutex<History>,
    controls: Vec<String>,
    admin_token: String,
    http: reqwest::Client,
}

impl Load {
    pub(super) fn start(world: &World, seed: u64) -> Self {
        let shared = Arc::new(Shared {
            began: world.began,
            is_over: false.into(),
            floods: Arc::clone(&world.floods),
            next: 0.into(),
            history: Mutex::default(),
            controls: world.controls.iter().map(|node| node.url.clone()).collect(),
            admin_token: world.pawlgate.run(&["control", "admin-token", "--secret-file=secret"]).unwrap(),
            http: http(),
        });
        let (mut tasks, tokens) = (JoinSet::new(), USERS.map(|user| world.pawlgate.token(user, "--ttl 24h")));
        for agent in 0..AGENTS {
            let at_each = world.enforcers.iter().map(|node| Agent::new(node, &tokens[agent % 2])).collect();
            tasks.spawn(Arc::clone(&shared).act(
                at_each,
                agent % 2,
                fastrand::Rng::with_seed(seed * 100 + agent as u64),
            ));
        }
        tasks.spawn(Arc::clone(&shared).approve());
        tasks.spawn(Arc::clone(&shared).publish(world.to_upstream.port));
        Self { shared, tasks }
    }

    pub(super) fn has_refused_since(&self, since: Instant, rule: &str) -> bool {
        self.shared.history.lock().attempts.iter().any(|it| it.ended > since && it.rule == rule)
    }

    /// Once every fault has healed, all must work again with nobody's help.
    pub(super) async fn finish(self, world: &mut World) -> History {
        world.set_clock(0);
        for enforcer in 0..3 {
            for tool in ["pay", "wire"] {
                let (since, began) = (self.shared.history.lock().attempts.len(), Instant::now());
                let has_run = |it: &Attempt| (it.enforcer, it.tool, it.code.as_str()) == (enforcer, tool, "ok");
                while !self.shared.history.lock().attempts[since..].iter().any(has_run) {
                    let summary = || {
                        History {
                            attempts: self.shared.history.lock().attempts[since..].to_vec(),
                            ..History::default()
                        }
                        .summary()
                    };
                    assert!(
                        began.elapsed().as_secs() < 120,
                        "`{tool}` never runs again at enforcer {enforcer}: {}\n{}",
                        summary(),
                        world.logs()
                    );
                    sleep(Duration::from_millis(50)).await;
                }
            }
        }
        self.shared.is_over.store(true, SeqCst);
        self.tasks.join_all().await;
        assert_eq!(
            world.pawlgate.json(&["acknowledge-loss"])["had_loss"],
            false,
            "a loss is reported, and there was none"
        );

        let mut history = std::mem::take(&mut *self.shared.history.lock());
        let read = |received: Received| {
            let (params, is_exact) = (&received.json["params"], received.text.contains(EXACT));
            let id = params["_meta"]["pawlgate/tool-call-id"].as_str().unwrap().parse().unwrap();
            Receipt { id, at: received.at, edition: params["arguments"]["edition"].as_u64(), is_exact }
        };
        history.receipts = world.upstream.calls().into_iter().map(read).collect();
        (history.outages, history.restarts) = (world.outages.clone(), world.restarts.clone());
        // Records may still be on their way, which is no loss.
        for _ in 0..30 {
            let record = |call: &Value| {
                Some((call["tool_call_id"].as_str()?.parse().ok()?, call["policy_version"].as_u64()?))
                    .filter(|_| call["verdict"] == "allow")
            };
            history.records = world.pawlgate.export().iter().filter_map(record).collect();
            let verified: Value =
                serde_json::from_slice(&world.pawlgate.attempt(&["audit", "verify", "--json"]).unwrap().stdout)
                    .unwrap();
            history.findings = verified["findings"]
                .as_array()
                .unwrap()
                .iter()
                .filter(|it| it["kind"] != "restarted")
                .map(Value::to_string)
                .collect();
            if check::broken(&history).iter().all(|(promise, _)| *promise != 5) {
                break;
            }
            sleep(Duration::from_secs(1)).await;
        }
        history
    }
}

impl Shared {
    async fn act(self: Arc<Self>, at_each: Vec<Agent>, user: usize, mut random: fastrand::Rng) {
        while !self.is_over.load(SeqCst) {
            let (id, enforcer, tool) =
                (self.next.fetch_add(1, SeqCst), random.usize(..3), random.choice(TOOLS).unwrap());
            let conversation = self.began.elapsed().as_secs() / 4;
            // From few values, so that agents race and repeat each other.
            let n = match tool {
                "pay" => (4 * conversation + random.u64(..4)) * 2 + user as u64,
                "wire" => random.u64(..3),
                _ => random.u64(1..10),
            };
            let is_large = self.floods.load(SeqCst) && enforcer == 0 && !matches!(tool, "pay" | "wire");
            let body = format!(
                r#"{{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{{"name":"{tool}","arguments":{{"act":"exact","n":{n},{EXACT},"pad":"{}"}},"_meta":{{"pawlgate/tool-call-id":"{id}"}}}}}}"#,
                " ".repeat(if is_large { 60_000 } else { 0 })
            );
            let (request, sent) =
                (at_each[enforcer].post(body, &[("x-conversation-id", &conversation.to_string())]), Instant::now());
            let text =
                async { request.timeout(Duration::from_secs(2)).send().await?.text().await }.await.unwrap_or_default();
            let answer: Value = serde_json::from_str(&text).unwrap_or_default();
            let code = answer["result"]["_meta"]["pawlgate/refusal"]["code"]
                .as_str()
                .unwrap_or(if answer["result"].is_object() { "ok" } else { "unanswered" });
            self.history.lock().attempts.push(Attempt {
                rule: answer["result"]["_meta"]["pawlgate/refusal"]["rule"].as_str().unwrap_or_default().into(),
                is_exact: text.contains(Upstream::EXACT),
                id,
                enforcer,
                tool,
                n,
                whose: (user, conversation),
                sent,
                ended: Instant::now(),
                code: code.into(),
            });
            sleep(Duration::from_millis(random.u64(..100))).await;
        }
    }

    /// Approves a `wire` unless its `n` is 0, and nothing else.
    async fn approve(self: Arc<Self>) {
        while !self.is_over.load(SeqCst) {
            for request in self.ask("list-approvals", json!({})).await["approvals"].as_array().into_iter().flatten() {
                let n = serde_json::from_str::<Value>(request["arguments"].as_str().unwrap()).unwrap()["n"]
                    .as_u64()
                    .unwrap();
                let (approve, id) = (request["tool"] == "wire" && n > 0, request["id"].as_str().unwrap());
                let whose = (
                    usize::from(request["user"] == USERS[1]),
                    request["conversation"].as_str().unwrap().parse().unwrap(),
                );
                self.history.lock().approvals.extend(approve.then(|| (id.to_owned(), (whose, n))));
                self.ask("decide-approval", json!({"id": id, "approve": approve})).await;
            }
            sleep(Duration::from_millis(100)).await;
        }
    }

    async fn publish(self: Arc<Self>, port: u16) {
        for edition in (1..).take_while(|_| !self.is_over.load(SeqCst)) {
            let (method, body) = if edition % 3 == 0 {
                ("rollback-policy", json!({"wait_ms": 1}))
            } else {
                ("apply-policy", json!({"source": policy(port, edition), "wait_ms": 1}))
            };
            self.ask(method, body).await;
            sleep(Duration::from_millis(1500)).await;
        }
    }

    /// At any control node. Null if there is no answer.
    async fn ask(&self, method: &str, body: Value) -> Value {
        let request = self
            .http
            .post(format!("{}/api/v1/{method}", fastrand::choice(&self.controls).unwrap()))
            .bearer_auth(&self.admin_token);
        async { request.json(&body).timeout(Duration::from_secs(2)).send().await?.json().await }
            .await
            .unwrap_or_default()
    }
}
