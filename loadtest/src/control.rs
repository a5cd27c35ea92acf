//! How fast the control plane acts on a fleet. Every enforcer is a process of its own.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use api::{admin_service_client::AdminServiceClient, enforcer_service_client::EnforcerServiceClient, *};
use futures_util::future::try_join_all;
use serde_json::json;
use testbed::{Cluster, Node, Pawlgate, Postgres, Redis, free_port};
use tokio::time::sleep;
use tonic::{service::interceptor::InterceptedService, transport::Channel};

use crate::{
    mock::Mock,
    report::{Report, percentile},
    workload::{self, Shape, TOOL, USUAL},
};

/// The default of a breaker's `min_calls`.
const FAILURES: usize = 20;
/// Lets what one measurement set off die down before the next.
const PAUSE: Duration = Duration::from_millis(100);
/// A call with this note needs approval.
const ASKS: &str = "ask";
const PATIENCE: Duration = Duration::from_secs(30);

type Connection = InterceptedService<Channel, Bearer>;

#[derive(clap::Args)]
#[group(id = "fleet")]
pub(crate) struct Args {
    /// Enforcers, spread over three control nodes
    #[arg(long, default_value_t = 50, value_parser = clap::value_parser!(u16).range(2..=500))]
    enforcers: u16,
    /// Measurements of each kind; the leader is killed a tenth as often
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Rules in the policy, and as many tools
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u32).range(10..))]
    rules: u32,
}

struct Fleet {
    cluster: Cluster,
    mock: Mock,
    admins: Vec<AdminServiceClient<Connection>>,
    agents: Vec<EnforcerServiceClient<Connection>>,
    policy: String,
}

pub(crate) async fn measure(args: Args, binary: &Path) -> Result<Report> {
    let mut fleet = Fleet::start(&args, binary)?;
    let [mut publish, mut rollback, mut halt, mut breaker, mut release, mut failover] = [const { Vec::new() }; 6];
    for round in 0..usize::from(args.rounds) {
        eprint!("round {}\r", round + 1);
        let (published, rolled_back) = fleet.publish_and_roll_back(round).await?;
        publish.push(published);
        rollback.push(rolled_back);
        halt.push(fleet.halt(round).await?);
        breaker.push(fleet.open_breaker(round).await?);
        release.push(fleet.approve(round).await?);
        // Enforcers list their upstreams anew, half a second after a new version.
        sleep(5 * PAUSE).await;
    }
    for _ in 0..args.rounds.div_ceil(10) {
        failover.push(fleet.kill_leader().await?);
    }
    let rows = [
        ("A publish is in force everywhere", publish),
        ("A rollback is in force everywhere", rollback),
        ("A halt is in force everywhere", halt),
        ("A breaker is open everywhere", breaker),
        ("An approved call is answered", release),
        ("A halt works after the leader is killed", failover),
    ];
    let mut report = Report::new("The control plane", &["Until", "Samples", "p50 ms", "p99 ms", "Max ms"]);
    for (what, mut times) in rows {
        let [p50, p99, max] = [50, 99, 100].map(|percent| percentile(&mut times, percent).as_millis() as u64);
        report.add(json!([what, times.len(), p50, p99, max]));
    }
    Ok(report)
}

impl Fleet {
    fn start(args: &Args, binary: &Path) -> Result<Self> {
        let mock = Mock::start(([127, 0, 0, 1], 0).into(), String::new())?;
        let asks = format!("  - approve: {{tools: [{TOOL}], when: args.note == \"{ASKS}\"}}\n");
        let policy =
            Shape { rules: args.rules, more_rules: &asks, ..USUAL }.policy(&format!("http://127.0.0.1:{}", mock.port));
        // These calls come with no message of a user's.
        let policy = policy.replacen("\nprovenance: refuse", "\nprovenance: 'off'", 1);
        let ports = [(); 3].map(|()| free_port());
        let mut cluster =
            Cluster::start(Pawlgate::new(binary)?, Postgres::start(&[])?, Redis::start(&[])?, &ports, &policy)?;
        cluster.add_enforcers(args.enforcers.into())?;
        let admin = cluster.pawlgate.run(&["control", "admin-token", "--secret-file=secret"])?;
        let token = |user| {
            cluster.pawlgate.run(&[
                "token",
                "--user",
                user,
                "--tenant=t",
                "--role=support",
                "--claim=region=eu",
                "--ttl=24h",
            ])
        };
        let users = [token("ann")?, token("bob")?];
        let connect = |node: &Node, token| {
            anyhow::Ok(InterceptedService::new(
                Channel::from_shared(node.url.clone())?.connect_lazy(),
                Bearer::new(token)?,
            ))
        };
        let admins = cluster
            .controls
            .iter()
            .map(|node| connect(node, &admin).map(AdminServiceClient::new))
            .collect::<Result<_>>()?;
        let agents = cluster
            .enforcers
            .iter()
            .zip(users.iter().cycle())
            .map(|(node, token)| connect(node, token).map(EnforcerServiceClient::new))
            .collect::<Result<_>>()?;
        Ok(Self { cluster, mock, admins, agents, policy })
    }

    /// Each control node in turn, so that most requests go to a follower.
    fn admin(&self, turn: usize) -> Result<AdminServiceClient<Connection>> {
        self.admins.iter().cycle().nth(turn).cloned().context("no control node")
    }

    /// From the request until its answer, which comes once every enforcer has acknowledged.
    async fn timed(&self, change: impl Future<Output = Result<Option<Reach>>>) -> Result<Duration> {
        sleep(PAUSE).await;
        let began = Instant::now();
        let (reach, took) = (change.await?.unwrap_or_default(), began.elapsed());
        ensure!(reach.acknowledged.len() == self.agents.len(), "not every enforcer acknowledged: {reach:?}");
        Ok(took)
    }

    async fn publish_and_roll_back(&self, round: usize) -> Result<(Duration, Duration)> {
        let (mut admin, source) = (self.admin(round)?, format!("{}# {round}\n", self.policy));
        let reach = |rollout: Option<Rollout>| rollout.and_then(|rollout| rollout.reach);
        let apply = async {
            Ok(reach(
                admin.apply_policy(ApplyPolicyRequest { source, ..Default::default() }).await?.into_inner().rollout,
            ))
        };
        let published = self.timed(apply).await?;
        let rollback =
            async { Ok(reach(admin.rollback_policy(RollbackPolicyRequest::default()).await?.into_inner().rollout)) };
        Ok((published, self.timed(rollback).await?))
    }

    async fn halt(&self, round: usize) -> Result<Duration> {
        let mut admin = self.admin(round)?;
        let took = self
            .timed(async {
                Ok(admin.add_halt(AddHaltRequest { all: true, ..Default::default() }).await?.into_inner().reach)
            })
            .await?;
        ensure!(self.all_refuse("halted").await?, "an enforcer acknowledged a halt and does not obey it");
        admin.resume(ResumeRequest { all: true, ..Default::default() }).await?;
        Ok(took)
    }

    /// From the answer to the failing call that crosses the threshold, until every enforcer has been seen to refuse.
    async fn open_breaker(&self, round: usize) -> Result<Duration> {
        sleep(PAUSE).await;
        self.mock.set_failing(true);
        for (call, agent) in self.agents.iter().cycle().skip(round).take(FAILURES).enumerate() {
            let request = CallRequest {
                tool: TOOL.into(),
                arguments: workload::arguments(0, 0, "").into(),
                conversation: format!("{round} {call}"),
                ..Default::default()
            };
            let outcome = agent.clone().call(request).await?.into_inner().outcome;
            ensure!(
                matches!(&outcome, Some(call_response::Outcome::Refusal(it)) if it.code == "upstream_failed"),
                "{outcome:?}"
            );
        }
        let took = self.until_all_refuse("breaker_open", Instant::now()).await?;
        self.mock.set_failing(false);
        self.admin(round)?.set_breaker(SetBreakerRequest { tool: TOOL.into(), ..Default::default() }).await?;
        Ok(took)
    }

    /// From the request to approve until the call that was held has run and is answered.
    async fn approve(&self, round: usize) -> Result<Duration> {
        let (mut admin, mut agent) =
            (self.admin(round)?, self.agents.iter().cycle().nth(round).cloned().context("no enforcer")?);
        let arguments = workload::arguments(round as u64, 0, ASKS).into();
        let request =
            CallRequest { tool: TOOL.into(), arguments, conversation: format!("{round}"), ..Default::default() };
        let held = tokio::spawn(async move { agent.call(request).await });
        sleep(2 * PAUSE).await;
        let pending = admin.list_approvals(ListApprovalsRequest::default()).await?.into_inner().approvals.pop();
        let (id, began) = (pending.context("the call filed no request")?.id, Instant::now());
        admin.decide_approval(DecideApprovalRequest { id, approve: true, reason: String::new() }).await?;
        let outcome = held.await??.into_inner().outcome;
        ensure!(matches!(outcome, Some(call_response::Outcome::Result(_))), "{outcome:?}");
        Ok(began.elapsed())
    }

    /// From the kill until a halt that is given to another node at once is committed and obeyed everywhere.
    async fn kill_leader(&mut self) -> Result<Duration> {
        let leader = self.cluster.leader()?;
        let (mut admin, began) = (self.admin(leader + 1)?, Instant::now());
        self.cluster.controls.get_mut(leader).context("no leader")?.process.kill();
        let halt = admin.add_halt(AddHaltRequest { all: true, ..Default::default() }).await?.into_inner().halt;
        ensure!(halt.is_some_and(|halt| !halt.provisional), "no new leader stood in time");
        let took = self.until_all_refuse("halted", began).await?;
        admin.resume(ResumeRequest { all: true, ..Default::default() }).await?;
        self.cluster.controls.get_mut(leader).context("no leader")?.restart()?;
        sleep(10 * PAUSE).await;
        Ok(took)
    }

    async fn until_all_refuse(&self, code: &str, began: Instant) -> Result<Duration> {
        while !self.all_refuse(code).await? {
            ensure!(began.elapsed() < PATIENCE, "not every enforcer came to refuse with {code}");
            sleep(Duration::from_millis(10)).await;
        }
        Ok(began.elapsed())
    }

    async fn all_refuse(&self, code: &str) -> Result<bool> {
        let request = CheckRequest {
            tool: TOOL.into(),
            arguments: workload::arguments(0, 0, "").into(),
            conversation: String::new(),
        };
        let answers =
            try_join_all(self.agents.iter().map(async |agent| agent.clone().check(request.clone()).await)).await?;
        Ok(answers.iter().all(|answer| answer.get_ref().refusal.as_ref().is_some_and(|refusal| refusal.code == code)))
    }
}
