mod agent;
mod issuer;
mod provider;
mod proxy;
mod solo;
mod upstream;

use std::{
    path::Path,
    time::{Duration, Instant},
};

pub(crate) use agent::{Agent, Answer, Grpc, http};
pub(crate) use issuer::{Issuer, Key};
pub(crate) use provider::{APIS, CHAT, MESSAGES, Provider, RESPONSES};
pub(crate) use proxy::{Flow, Proxy};
use serde_json::Value;
pub(crate) use solo::Solo;
use testbed::{Cluster, Pawlgate, Postgres, Redis};
pub(crate) use upstream::{Era, Received, Upstream};

pub(crate) fn pawlgate() -> Pawlgate {
    Pawlgate::new(std::env::var("PAWLGATE_BINARY").as_deref().unwrap_or(env!("CARGO_BIN_EXE_pawlgate")).as_ref())
        .unwrap()
}

pub(crate) fn postgres() -> Postgres {
    Postgres::start(&["fsync=off", "shared_buffers=16MB"]).unwrap()
}

/// With one control node.
pub(crate) fn cluster(policy: &str, enforcers: usize) -> Cluster {
    cluster_with(pawlgate(), 1, policy, enforcers)
}

pub(crate) fn cluster_with(pawlgate: Pawlgate, controls: usize, policy: &str, enforcers: usize) -> Cluster {
    let ports: Vec<_> = (0..controls).map(|_| testbed::free_port()).collect();
    let mut cluster = Cluster::start(pawlgate, postgres(), Redis::start(&[]).unwrap(), &ports, policy).unwrap();
    cluster.add_enforcers(enforcers).unwrap();
    cluster
}

/// One user, at each of the cluster's enforcers.
pub(crate) fn agents(cluster: &Cluster, user: &str) -> Vec<Agent> {
    let token = cluster.pawlgate.token(user, "");
    cluster.enforcers.iter().map(|node| Agent::new(node, &token)).collect()
}

/// What tests ask of the command line.
pub(crate) trait Commands {
    /// `flags` are parted by spaces.
    fn token(&self, user: &str, flags: &str) -> String;
    fn json(&self, args: &[&str]) -> Value;
    /// What a command that must fail says.
    fn error(&self, args: &[&str]) -> String;
    fn export(&self) -> Vec<Value>;
    /// What a command prints, one JSON value a line.
    fn lines(&self, args: &[&str]) -> Vec<Value>;
    fn write(&self, name: &str, text: &str);
    /// One member of each row that a listing prints.
    fn column(&self, args: &[&str], member: &str) -> Value;
}

impl Commands for Pawlgate {
    fn token(&self, user: &str, flags: &str) -> String {
        let tenant = if flags.contains("--tenant") { vec![] } else { vec!["--tenant", "acme"] };
        self.run(&[vec!["token", "--user", user], tenant, flags.split_whitespace().collect()].concat()).unwrap()
    }

    fn json(&self, args: &[&str]) -> Value {
        serde_json::from_str(&self.run(&[args, &["--json"]].concat()).unwrap()).unwrap()
    }

    fn error(&self, args: &[&str]) -> String {
        let output = self.attempt(args).unwrap();
        assert!(!output.status.success(), "`{}` succeeded", args.join(" "));
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    }

    fn column(&self, args: &[&str], member: &str) -> Value {
        self.json(args).as_array().unwrap().iter().map(|row| row[member].clone()).collect()
    }

    fn export(&self) -> Vec<Value> {
        self.lines(&["audit", "export"])
    }

    fn lines(&self, args: &[&str]) -> Vec<Value> {
        self.run(args).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    fn write(&self, name: &str, text: &str) {
        std::fs::write(self.path(name), text).unwrap();
    }
}

pub(crate) async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let began = Instant::now();
    while !holds().await {
        assert!(began.elapsed() < Duration::from_secs(60), "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(25)).await;
    }
}

#[track_caller]
pub(crate) fn assert_contains(text: &str, wanted: &str) {
    assert!(text.contains(wanted), "no {wanted:?} in:\n{text}");
}

/// All that the files under `folder` hold.
pub(crate) fn all_text(folder: &Path) -> String {
    let text = |path: &Path| {
        if path.is_dir() {
            all_text(path)
        } else {
            String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into()
        }
    };
    std::fs::read_dir(folder).unwrap().map(|entry| text(&entry.unwrap().path())).collect()
}

pub(crate) fn in_repository(path: &str) -> std::path::PathBuf {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap().join(path);
    assert!(path.exists(), "{} is missing; `tests/run` fetches it", path.display());
    path
}

/// With enforcers that start commands.
pub(crate) fn commanding_cluster(policy: &str, enforcers: usize) -> Cluster {
    let mut pawlgate = pawlgate();
    pawlgate.env.extend([
        ("PAWLGATE_ALLOW_COMMANDS".into(), "1".into()),
        ("PAWLGATE_SECRET_KEY".into(), "k3y-0f-the-server".into()),
    ]);
    cluster_with(pawlgate, 1, policy, enforcers)
}

/// An upstream `probe` that is `tests/clients/probe.py`, with `keys`, then `rest`.
pub(crate) fn probe_policy(keys: &str, rest: &str) -> String {
    let command = serde_json::json!([
        in_repository("target/clients/python/bin/python"),
        "-B",
        in_repository("tests/clients/probe.py")
    ]);
    format!("upstreams:\n  probe: {{command: {command}, {keys}}}\n{rest}")
}

/// Serves `router` on a free port, and returns its URL.
pub(crate) async fn serve(router: axum::Router) -> String {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(
        axum::serve(axum::serve::ListenerExt::tap_io(listener, |stream| stream.set_nodelay(true).unwrap()), router)
            .into_future(),
    );
    url
}

pub(crate) fn python(script: &str) -> std::process::Command {
    let mut command = std::process::Command::new(in_repository("target/clients/python/bin/python"));
    command.arg("-B").arg(in_repository(&format!("tests/clients/{script}")));
    command
}
