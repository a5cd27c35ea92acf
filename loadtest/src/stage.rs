//! The cluster under load, the mock behind it, and the checks that hold the two and the answers to one another.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use api::{Bearer, ExportAuditRequest, admin_service_client::AdminServiceClient};
use testbed::{Cluster, Pawlgate, Postgres, Redis, free_port};
use url::Url;

use crate::{
    client::{Door, OK, Target, Tls},
    driver::{self, Load, Pace, Plan, Users},
    issuer::{self, Issuer},
    mock::Mock,
    usage::Cores,
    workload::{self, Numbers, Shape},
};

#[derive(Default, clap::Args)]
#[group(id = "stage")]
#[command(next_help_heading = "Your own cluster")]
pub(crate) struct Args {
    /// Enforcers that have joined with `pawlgate nodes token --policy loadtest`. That policy is replaced
    #[arg(long, value_name = "URL", value_delimiter = ',', requires_all = ["control", "admin_token"])]
    enforcer: Vec<Url>,
    /// A control node
    #[arg(long, value_name = "URL", env = "PAWLGATE_CONTROL", value_delimiter = ',')]
    control: Vec<Url>,
    /// Of an admin
    #[arg(long, value_name = "TOKEN", env = "PAWLGATE_ADMIN_TOKEN", hide_env_values = true)]
    admin_token: Option<String>,
    /// Certificates in PEM, to trust besides the system's
    #[arg(long, value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// Where the mock upstream listens, and enforcers and peers reach it [default: a free port on loopback]
    #[arg(long, value_name = "IP:PORT")]
    mock: Option<SocketAddr>,
    /// A folder that keeps the issuer's key, and a jwks.json for peers [default: a new key]
    #[arg(long, value_name = "DIR")]
    keys: Option<PathBuf>,
}

enum Servers {
    Started(Box<Cluster>),
    Given(Pawlgate),
}

pub(crate) struct Stage {
    servers: Servers,
    pub(crate) mock: Mock,
    pub(crate) mock_url: String,
    /// The policy's section.
    identity: String,
    pub(crate) users: Arc<Users>,
    enforcers: Vec<Url>,
    pub(crate) tls: Arc<Tls>,
}

impl Stage {
    /// Unless `args` name a cluster, starts one with so many enforcers, on the measured core of `cores`.
    pub(crate) async fn open(args: &Args, binary: &Path, enforcers: usize, cores: Option<&Cores>) -> Result<Self> {
        crate::usage::allow_many_sockets()?;
        ensure!(
            args.enforcer.iter().all(|url| url.scheme().starts_with("http")),
            "an --enforcer begins with http:// or https://"
        );
        let mut pawlgate = Pawlgate::new(binary)?;
        let issuer = Issuer::open(args.keys.as_ref().unwrap_or(&pawlgate.path("keys")))?;
        let address = args.mock.unwrap_or(([127, 0, 0, 1], 0).into());
        ensure!(!address.ip().is_unspecified(), "give --mock the address at which enforcers reach this machine");
        let mock = Mock::start(address, issuer.jwks.clone())?;
        mock.list(workload::USUAL.rules);
        let mock_url = format!("http://{}", SocketAddr::new(address.ip(), mock.port));
        // Enforcers take an issuer's keys over plain HTTP only from loopback. Elsewhere the control plane makes the tokens.
        let has_issuer = address.ip().is_loopback();
        let trusted = format!(
            "identity: {{issuers: [{{url: '{}', audience: {}, jwks_url: '{mock_url}/jwks?{}'}}]}}\n",
            issuer::URL,
            issuer::AUDIENCE,
            issuer.id
        );
        let identity = if has_issuer { trusted } else { String::new() };
        let policy = workload::USUAL.policy(&mock_url) + &identity;

        let (servers, enforcers) = if args.enforcer.is_empty() {
            let mut cluster =
                Cluster::start(pawlgate, Postgres::start(&[])?, Redis::start(&[])?, &[free_port()], &policy)?;
            cluster.pawlgate.wrapper = cores.map(Cores::measured).unwrap_or_default();
            cluster.add_enforcers(enforcers)?;
            cluster.pawlgate.wrapper.clear();
            let urls = cluster.enforcers.iter().map(|node| node.url.parse()).collect::<Result<_, _>>()?;
            (Servers::Started(cluster.into()), urls)
        } else {
            let control = Vec::from_iter(args.control.iter().map(Url::as_str)).join(",");
            pawlgate.env.extend([
                ("PAWLGATE_CONTROL".into(), control),
                ("PAWLGATE_ADMIN_TOKEN".into(), args.admin_token.clone().unwrap_or_default()),
            ]);
            pawlgate.env.extend(
                args.tls_ca
                    .as_ref()
                    .map(std::path::absolute)
                    .transpose()?
                    .map(|file| ("PAWLGATE_TLS_CA".into(), file.display().to_string())),
            );
            pawlgate.apply(&policy)?;
            (Servers::Given(pawlgate), args.enforcer.clone())
        };
        let authorities = args.tls_ca.as_ref().map(std::fs::read).transpose().context("cannot read --tls-ca")?;
        let users = Arc::new(Users { tokens: Vec::new(), numbers: Numbers::new() });
        let mut stage = Self {
            servers,
            mock,
            mock_url,
            identity,
            users,
            enforcers,
            tls: Arc::new(Tls::new(authorities.unwrap_or_default())?),
        };
        let token = |user| {
            let (name, tenant) = (format!("user{user}"), format!("loadtest{}", user % workload::TENANTS));
            let claims = ["--agent=support-bot", "--role=support", "--claim=region=eu", "--ttl=24h"];
            match has_issuer {
                true => issuer.token(&name, &tenant),
                false => stage
                    .pawlgate()
                    .run(&[["token", "--user", &name, "--tenant", &tenant].as_slice(), &claims].concat()),
            }
        };
        stage.users = Arc::new(Users {
            tokens: (0..workload::USERS).map(token).collect::<Result<_>>()?,
            numbers: Numbers::new(),
        });

        let trial =
            Plan::new(Pace { duration: Duration::from_millis(100), rate: Some(100) }, stage.enforcers.len() as u16);
        let tried = stage.run("a first call", Door::Mcp, &trial).await.and_then(|load| load.require_no_refusal());
        tried.context("each enforcer must follow the policy `loadtest`, and reach --mock")?;
        Ok(stage)
    }

    pub(crate) fn pawlgate(&self) -> &Pawlgate {
        match &self.servers {
            Servers::Started(cluster) => &cluster.pawlgate,
            Servers::Given(pawlgate) => pawlgate,
        }
    }

    /// `None` for the user's own.
    pub(crate) fn cluster(&self) -> Option<&Cluster> {
        if let Servers::Started(cluster) = &self.servers { Some(cluster) } else { None }
    }

    /// Whose CPU time counts. The first is the enforcer.
    pub(crate) fn processes(&self) -> Vec<(String, u32)> {
        let Some(cluster) = self.cluster() else { return Vec::new() };
        let nodes = [("enforcer", &cluster.enforcers), ("control", &cluster.controls)];
        let nodes = nodes.into_iter().filter_map(|(name, nodes)| Some((name, &nodes.first()?.process)));
        let all = nodes.chain([("Redis", &cluster.redis.process), ("Postgres", &cluster.postgres.process)]);
        all.map(|(name, process)| (name.into(), process.id())).collect()
    }

    pub(crate) fn policy(&self, shape: Shape) -> String {
        shape.policy(&self.mock_url) + &self.identity
    }

    pub(crate) fn apply(&self, shape: Shape) -> Result<()> {
        self.pawlgate().apply(&self.policy(shape)).map(drop)
    }

    /// Has the mock list so many tools, and the enforcers take them.
    pub(crate) fn pin(&self, tools: u32) -> Result<()> {
        if tools <= workload::USUAL.rules {
            return Ok(());
        }
        self.mock.list(tools);
        self.apply(Shape { rules: tools, ..workload::USUAL })?;
        // Enforcers list their upstreams anew, half a second after a new version.
        std::thread::sleep(Duration::from_secs(3));
        self.pawlgate().run(&["policy", "accept", "--policy", workload::NAME]).map(drop)
    }

    pub(crate) fn target(&self, door: Door) -> Target {
        Target {
            door,
            urls: self.enforcers.clone(),
            is_pawlgate: true,
            body: None,
            result_bytes: 0,
            tls: Arc::clone(&self.tls),
        }
    }

    /// Loads the enforcers, and makes both checks.
    pub(crate) async fn run(&self, label: &str, door: Door, plan: &Plan) -> Result<Load> {
        let load = self.drive(label, &self.target(door), plan).await?;
        self.check_record(&load, door).await.map(|()| load)
    }

    /// Fails unless the upstream received each call that was answered with a result, once, and no other.
    pub(crate) async fn drive(&self, label: &str, target: &Target, plan: &Plan) -> Result<Load> {
        let load = driver::drive(
            label,
            &Target { result_bytes: self.mock.result_bytes(), ..target.clone() },
            plan,
            &self.users,
        )
        .await?;
        let reaches = target.door.reaches_upstream() && target.body.is_none();
        let mut both =
            [Vec::from_iter(load.with(OK).filter(|_| reaches).map(|call| call.number)), self.mock.take_received()];
        both.iter_mut().for_each(|numbers| numbers.sort_unstable());
        let [answered, received] = both;
        ensure!(
            answered == received,
            "{label}: {} calls got a result, but the upstream received {}, or other ones",
            answered.len(),
            received.len()
        );
        Ok(load)
    }

    /// Returns once all that enforcers have recorded is in the store.
    pub(crate) fn settle(&self) -> Result<()> {
        self.pawlgate().run(&["audit", "export", "--since", "2200-01-01"]).map(drop)
    }

    /// Fails unless the audit log has each call of `load` once, with the answer that it got.
    pub(crate) async fn check_record(&self, load: &Load, door: Door) -> Result<()> {
        let variable =
            |name: &str| self.pawlgate().env.iter().find(|(own, _)| own == name).map_or("", |(_, value)| value);
        let control = variable("PAWLGATE_CONTROL").split(',').next().unwrap_or_default().parse()?;
        let admin = AdminServiceClient::with_interceptor(
            self.tls.channel(&control).await?,
            Bearer::new(variable("PAWLGATE_ADMIN_TOKEN"))?,
        );
        // The clock of a cluster elsewhere may differ, so calls are told from earlier ones by their conversations.
        let slack = if self.cluster().is_some() { Duration::from_millis(100) } else { Duration::from_secs(60) };
        let since_us = (std::time::UNIX_EPOCH.elapsed()? - load.began.elapsed() - slack).as_micros() as i64;
        let filter = ExportAuditRequest { policy: workload::NAME.into(), since_us, ..Default::default() };
        let mut pages =
            admin.max_decoding_message_size(api::MAX_CONTROL_MESSAGE).export_audit(filter).await?.into_inner();
        let mut recorded = BTreeMap::<String, u64>::new();
        while let Some(page) = pages.message().await? {
            for event in page.events {
                let Some(it) = event.decision else { continue };
                let conversation = it.conversation.strip_prefix('c').and_then(|number| number.parse().ok());
                let code = match event.outcome {
                    _ if !conversation.is_some_and(|number| load.conversations.contains(&number)) => continue,
                    _ if !it.code.is_empty() => it.code,
                    Some(outcome) => outcome.status,
                    None => if door.reaches_upstream() { "unfinished" } else { OK }.into(),
                };
                *recorded.entry(code).or_default() += 1 + it.repeats;
            }
        }
        let recorded = BTreeMap::from_iter(recorded.iter().map(|(code, count)| (code.as_str(), *count)));
        ensure!(recorded == load.codes(), "the answers were {:?}, but the audit log has {recorded:?}", load.codes());
        Ok(())
    }
}
