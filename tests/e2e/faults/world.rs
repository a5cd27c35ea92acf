//! The cluster, with a proxy on each of its links, and what can be done to it.

use std::{
    fs,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use testbed::{Node, Pawlgate, Postgres, Process, Redis, free_port};

use super::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Part {
    Enforcer,
    Leader,
    /// A control node that does not lead.
    Minority,
    Redis,
    Postgres,
    Upstream,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Harm {
    Kill,
    Freeze,
    Part,
    Slow,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Fault {
    Of(Part, Harm),
    FullSpool,
    /// Of one enforcer's clock and one control node's, by up to ten minutes.
    Skew,
    RestartAll,
}

/// A fault, and which of its part's nodes it has hit.
pub(super) struct Harmed(Fault, usize, Instant);

pub(super) struct World {
    pub(super) enforcers: Vec<Node>,
    pub(super) controls: Vec<Node>,
    redis: Redis,
    postgres: Postgres,
    pub(super) upstream: Upstream,
    pub(super) pawlgate: Pawlgate,
    /// For each enforcer: to Redis, then to each control node.
    from_enforcers: Vec<Vec<Proxy>>,
    /// By these the control nodes reach each other.
    to_controls: Vec<Proxy>,
    to_postgres: Proxy,
    pub(super) to_upstream: Proxy,
    /// Calls to the first enforcer, whose spool is small, are to be large.
    pub(super) floods: Arc<AtomicBool>,
    pub(super) began: Instant,
    /// When an enforcer could not reach Redis.
    pub(super) outages: Vec<(usize, Instant, Instant)>,
    pub(super) restarts: Vec<(usize, Instant)>,
}

impl Harmed {
    pub(super) fn fills_spool(&self) -> bool {
        matches!(self.0, Fault::FullSpool)
    }
}

impl Part {
    pub(super) const ALL: [Self; 6] =
        [Self::Enforcer, Self::Leader, Self::Minority, Self::Postgres, Self::Redis, Self::Upstream];
}

impl Harm {
    pub(super) const ALL: [Self; 4] = [Self::Kill, Self::Freeze, Self::Part, Self::Slow];
}

impl Fault {
    pub(super) fn stream(seed: u64) -> impl Iterator<Item = Self> {
        let pairs = Part::ALL.into_iter().flat_map(|part| Harm::ALL.map(|harm| Self::Of(part, harm)));
        let (all, mut random) = (
            Vec::from_iter(pairs.chain([Self::FullSpool, Self::Skew, Self::Skew, Self::RestartAll])),
            fastrand::Rng::with_seed(seed),
        );
        std::iter::from_fn(move || random.choice(&all).copied())
    }
}

impl World {
    pub(super) async fn start() -> Self {
        // Every write reaches the file before it is acknowledged, and so outlasts a kill.
        let (redis, postgres) = (Redis::start(&["--appendonly", "yes", "--appendfsync", "no"]).unwrap(), postgres());
        let (mut pawlgate, upstream, ports) =
            (pawlgate(), Upstream::start(&load::TOOLS).await, [(); 3].map(|()| free_port()));
        let proxies =
            async |ports: &[u16]| futures_util::future::join_all(ports.iter().copied().map(Proxy::start)).await;
        let urls =
            |ports: &mut dyn Iterator<Item = u16>| Vec::from_iter(ports.map(|port| format!("http://127.0.0.1:{port}")));
        let postgres_port = url::Url::parse(&postgres.url).unwrap().port().unwrap();
        let (to_controls, to_postgres, to_upstream) =
            (proxies(&ports).await, Proxy::start(postgres_port).await, Proxy::start(upstream.port).await);
        let (peers, store) = (
            urls(&mut to_controls.iter().map(|it| it.port)),
            postgres.url.replace(&postgres_port.to_string(), &to_postgres.port.to_string()),
        );
        pawlgate.write("secret", &"s".repeat(32));
        pawlgate.write("clock", "+0");
        let token = pawlgate.run(&["control", "admin-token", "--secret-file=secret"]).unwrap();
        pawlgate.env.extend([
            ("PAWLGATE_CONTROL".into(), urls(&mut ports.into_iter()).join(",")),
            ("PAWLGATE_ADMIN_TOKEN".into(), token),
        ]);

        let mut controls = Vec::new();
        for (index, own) in peers.iter().enumerate() {
            let flags = [
                "control",
                "--postgres",
                &store,
                "--secret-file=secret",
                "--peers",
                &peers.join(","),
                "--advertise",
                own,
            ];
            controls.push(spawn(&mut pawlgate, index, ports[index], &flags));
        }
        controls.iter_mut().for_each(|node| node.wait_ready().unwrap());
        pawlgate.apply(&load::policy(to_upstream.port, 0)).unwrap();
        pawlgate.run(&["halt", "--tool", "wipe"]).unwrap();
        let (join, mut enforcers, mut from_enforcers) =
            (pawlgate.run(&["nodes", "token"]).unwrap(), Vec::new(), Vec::new());
        for (index, spool) in ["512KiB", "1GiB", "1GiB"].into_iter().enumerate() {
            let links = proxies(&[[redis.port].as_slice(), &ports].concat()).await;
            let control = urls(&mut links[1..].iter().map(|it| it.port)).join(",");
            let flags = [
                "enforcer",
                "--join-token",
                &join,
                "--redis",
                &links[0].url,
                "--control",
                &control,
                "--max-spool-size",
                spool,
                "--grace=3s",
            ];
            enforcers.push(spawn(&mut pawlgate, index, free_port(), &flags));
            from_enforcers.push(links);
        }
        enforcers.iter_mut().for_each(|node| node.wait_ready().unwrap());
        let (floods, began, outages, restarts) = (Arc::default(), Instant::now(), Vec::new(), Vec::new());
        Self {
            enforcers,
            controls,
            redis,
            postgres,
            upstream,
            pawlgate,
            from_enforcers,
            to_controls,
            to_postgres,
            to_upstream,
            floods,
            began,
            outages,
            restarts,
        }
    }

    pub(super) fn harm(&mut self, fault: Fault, random: &mut fastrand::Rng) -> Harmed {
        let mut node = random.usize(..3);
        match fault {
            Fault::Of(part, harm) => {
                if matches!(part, Part::Leader | Part::Minority) {
                    node = (self.leader().unwrap_or(node) + if part == Part::Leader { 0 } else { 1 + node % 2 }) % 3;
                }
                let flow = match harm {
                    Harm::Kill => Flow::Closed,
                    Harm::Freeze => Flow::Held,
                    Harm::Part => Flow::Parted,
                    Harm::Slow => Flow::Slow(Duration::from_millis(random.u64(20..300))),
                };
                match (self.process(part, harm, node), harm) {
                    (Some(process), Harm::Kill) => process.kill(),
                    (Some(process), _) => process.freeze(),
                    (None, _) => self.links(part, node).for_each(|link| link.set(flow)),
                }
            }
            Fault::FullSpool => {
                self.from_enforcers[0][1..].iter().for_each(|link| link.set(Flow::Parted));
                self.floods.store(true, Ordering::SeqCst);
            }
            Fault::Skew => self.set_clock(random.i32(-600..=600)),
            Fault::RestartAll => self.restart_all(),
        }
        Harmed(fault, node, Instant::now())
    }

    /// A skew stays until the next one.
    pub(super) fn heal(&mut self, Harmed(fault, node, since): Harmed) {
        match fault {
            Fault::Of(part, harm) => {
                let is_cut_off = |enforcer: &usize| {
                    harm != Harm::Slow && part == Part::Redis
                        || (part, harm, node) == (Part::Enforcer, Harm::Part, *enforcer)
                };
                self.outages.extend((0..3).filter(is_cut_off).map(|enforcer| (enforcer, since, Instant::now())));
                self.restarts.extend(((part, harm) == (Part::Enforcer, Harm::Kill)).then(|| (node, Instant::now())));
                match (self.process(part, harm, node), harm) {
                    (Some(process), Harm::Kill) => process.restart().unwrap(),
                    (Some(process), _) => process.thaw(),
                    (None, _) => self.links(part, node).for_each(|link| link.set(Flow::Open)),
                }
            }
            Fault::FullSpool => {
                self.floods.store(false, Ordering::SeqCst);
                self.from_enforcers[0][1..].iter().for_each(|link| link.set(Flow::Open));
            }
            Fault::Skew | Fault::RestartAll => {}
        }
    }

    pub(super) fn set_clock(&self, seconds: i32) {
        self.pawlgate.write("clock.new", &format!("{seconds:+}"));
        fs::rename(self.pawlgate.path("clock.new"), self.pawlgate.path("clock")).unwrap();
    }

    /// The latest lines of each node.
    pub(super) fn logs(&self) -> String {
        let tail = |node: &Node| {
            Vec::from_iter(Vec::from_iter(node.process.log().lines().rev().take(25)).into_iter().rev()).join("\n")
        };
        self.controls.iter().chain(&self.enforcers).map(|node| format!("--- {}\n{}\n", node.url, tail(node))).collect()
    }

    fn restart_all(&mut self) {
        for index in 0..3 {
            for node in [&mut self.controls[index], &mut self.enforcers[index]] {
                node.process.thaw();
                node.process.terminate().unwrap();
                node.process.restart().unwrap();
            }
            self.restarts.push((index, Instant::now()));
            std::thread::sleep(Duration::from_millis(700));
        }
        [&mut self.postgres.process, &mut self.redis.process]
            .into_iter()
            .for_each(|process| process.restart().unwrap());
    }

    fn leader(&self) -> Option<usize> {
        let members: Vec<serde_json::Value> =
            serde_json::from_str(&self.pawlgate.run(&["cluster", "status", "--json"]).ok()?).ok()?;
        let url = members.iter().find(|member| member["state"] == "leader")?["url"].as_str()?;
        self.to_controls.iter().position(|link| url.ends_with(&link.port.to_string()))
    }

    /// `None` where the harm is done to its links. Postgres is many processes, and the upstream is this one.
    fn process(&mut self, part: Part, harm: Harm, node: usize) -> Option<&mut Process> {
        match (part, harm) {
            (_, Harm::Part | Harm::Slow) | (Part::Upstream, _) | (Part::Postgres, Harm::Freeze) => None,
            (Part::Enforcer, _) => Some(&mut self.enforcers[node].process),
            (Part::Leader | Part::Minority, _) => Some(&mut self.controls[node].process),
            (Part::Redis, _) => Some(&mut self.redis.process),
            (Part::Postgres, _) => Some(&mut self.postgres.process),
        }
    }

    /// A control node that is parted can still call out, which is the harder case.
    fn links(&self, part: Part, node: usize) -> impl Iterator<Item = &Proxy> {
        let of_each = |index: usize| self.from_enforcers.iter().map(move |links| &links[index]);
        let links: Vec<_> = match part {
            Part::Enforcer => self.from_enforcers[node].iter().collect(),
            Part::Leader | Part::Minority => of_each(1 + node).chain([&self.to_controls[node]]).collect(),
            Part::Redis => of_each(0).collect(),
            Part::Postgres => vec![&self.to_postgres],
            Part::Upstream => vec![&self.to_upstream],
        };
        links.into_iter()
    }
}

/// The last node of each kind reads its clock's offset from a file.
fn spawn(pawlgate: &mut Pawlgate, index: usize, port: u16, flags: &[&str]) -> Node {
    let usual = pawlgate.env.len();
    if index == 2 && cfg!(target_os = "linux") {
        let mut folders = fs::read_dir("/usr/lib")
            .unwrap()
            .map(|entry| entry.unwrap().path())
            .chain(["/usr/lib".into(), "/usr/lib64".into()]);
        let library = folders
            .find_map(|folder| Some(folder.join("faketime/libfaketimeMT.so.1")).filter(|file| file.exists()))
            .unwrap();
        let files = [("LD_PRELOAD", library), ("FAKETIME_TIMESTAMP_FILE", pawlgate.path("clock"))]
            .map(|(name, path)| (name.into(), path.display().to_string()));
        let settings =
            ["FAKETIME_CACHE_DURATION", "FAKETIME_DONT_FAKE_MONOTONIC", "FAKETIME_DISABLE_SHM", "NO_FAKE_STAT"]
                .map(|name| (name.into(), "1".into()));
        pawlgate.env.extend(files.into_iter().chain(settings));
    }
    let node = pawlgate.spawn_at(port, flags).unwrap();
    pawlgate.env.truncate(usual);
    node
}
