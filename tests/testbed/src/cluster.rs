//! Pawlgate's own processes, started and steered through its command line, as a user would.

use std::{
    ffi::OsString,
    fs,
    io::{Read, Write},
    net::TcpStream,
    path::{Path, PathBuf},
    process::{Command, Output},
    time::Duration,
};

use anyhow::{Result, ensure};
use tempfile::TempDir;

use crate::{Postgres, Process, Redis, free_port};

/// The `pawlgate` binary, in a scratch folder of its own.
pub struct Pawlgate {
    binary: PathBuf,
    folder: TempDir,
    /// Given to every command. The caller's own `PAWLGATE_*` variables are not.
    pub env: Vec<(String, String)>,
    /// A program, such as `taskset`, and its arguments, to run the next commands under.
    pub wrapper: Vec<OsString>,
}

/// A process that serves a port.
pub struct Node {
    pub url: String,
    pub port: u16,
    pub process: Process,
}

impl Pawlgate {
    pub fn new(binary: &Path) -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("pawlgate-").tempdir()?;
        Ok(Self { binary: std::path::absolute(binary)?, folder, env: Vec::new(), wrapper: Vec::new() })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let mut words = self.wrapper.iter().map(OsString::as_os_str).chain([self.binary.as_os_str()]);
        let mut command = Command::new(words.next().unwrap_or_default());
        for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"PAWLGATE_")) {
            command.env_remove(name);
        }
        command.args(words).args(args).current_dir(self.folder.path()).envs(self.env.iter().cloned());
        command
    }

    pub fn attempt(&self, args: &[&str]) -> Result<Output> {
        Ok(self.command(args).output()?)
    }

    /// What a command that must succeed prints.
    pub fn run(&self, args: &[&str]) -> Result<String> {
        let Output { status, stdout, stderr } = self.attempt(args)?;
        let (stdout, stderr) = (String::from_utf8(stdout)?, String::from_utf8_lossy(&stderr));
        ensure!(status.success(), "`pawlgate {}` ended with {status}: {stdout}{stderr}", args.join(" "));
        Ok(stdout.trim_end().into())
    }

    pub fn apply(&self, policy: &str) -> Result<String> {
        fs::write(self.path("applied.yaml"), policy)?;
        self.run(&["policy", "apply", "applied.yaml"])
    }

    /// Starts a command that takes `--listen`, without waiting for it.
    pub fn spawn(&self, args: &[&str]) -> Result<Node> {
        self.spawn_at(free_port(), args)
    }

    pub fn spawn_at(&self, port: u16, args: &[&str]) -> Result<Node> {
        let mut command = self.command(args);
        command.args(["--listen", &format!("127.0.0.1:{port}")]);
        Ok(Node {
            url: format!("http://127.0.0.1:{port}"),
            port,
            process: Process::spawn(command, &self.path(&format!("{port}.log")))?,
        })
    }
}

impl Node {
    pub fn is_ready(&self) -> bool {
        is_ready(self.port)
    }

    pub fn wait_ready(&mut self) -> Result<()> {
        let port = self.port;
        self.process.wait_until(|_| is_ready(port))
    }

    /// Kills it, and starts it again.
    pub fn restart(&mut self) -> Result<()> {
        self.process.restart()?;
        self.wait_ready()
    }
}

fn is_ready(port: u16) -> bool {
    let ask = || {
        let (mut stream, mut status) = (TcpStream::connect(("127.0.0.1", port))?, [0; 12]);
        stream.set_read_timeout(Some(Duration::from_secs(5)))?;
        stream.write_all(b"GET /readyz HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n\r\n")?;
        stream.read_exact(&mut status).map(|()| status.ends_with(b"200"))
    };
    ask().unwrap_or(false)
}

/// Control nodes on Postgres, and enforcers on Redis.
pub struct Cluster {
    pub enforcers: Vec<Node>,
    pub controls: Vec<Node>,
    pub redis: Redis,
    pub postgres: Postgres,
    /// Set up to reach the control nodes as an admin.
    pub pawlgate: Pawlgate,
}

impl Cluster {
    /// With a control node on each of `ports`, `policy` published, and no enforcer yet.
    pub fn start(
        mut pawlgate: Pawlgate,
        postgres: Postgres,
        redis: Redis,
        ports: &[u16],
        policy: &str,
    ) -> Result<Self> {
        if !pawlgate.path("secret").exists() {
            let mut secret = [0; 48];
            fs::File::open("/dev/urandom")?.read_exact(&mut secret)?;
            fs::write(pawlgate.path("secret"), secret)?;
        }
        let urls = ports.iter().map(|port| format!("http://127.0.0.1:{port}")).collect::<Vec<_>>().join(",");
        let token = pawlgate.run(&["control", "admin-token", "--secret-file", "secret"])?;
        pawlgate.env.extend([
            ("PAWLGATE_CONTROL".into(), urls.clone()),
            ("PAWLGATE_PEERS".into(), urls),
            ("PAWLGATE_ADMIN_TOKEN".into(), token),
        ]);

        let mut cluster = Self { enforcers: Vec::new(), controls: Vec::new(), redis, postgres, pawlgate };
        cluster.controls = ports.iter().map(|&port| cluster.spawn_control(port)).collect::<Result<_>>()?;
        cluster.controls.iter_mut().try_for_each(Node::wait_ready)?;
        cluster.pawlgate.apply(policy)?;
        Ok(cluster)
    }

    pub fn spawn_control(&self, port: u16) -> Result<Node> {
        self.pawlgate.spawn_at(port, &["control", "--postgres", &self.postgres.url, "--secret-file", "secret"])
    }

    /// Starts `count` more enforcers, and waits until they are ready.
    pub fn add_enforcers(&mut self, count: usize) -> Result<()> {
        self.add_enforcers_at(&(0..count).map(|_| free_port()).collect::<Vec<_>>(), &[])
    }

    pub fn add_enforcers_at(&mut self, ports: &[u16], flags: &[&str]) -> Result<()> {
        let token = self.pawlgate.run(&["nodes", "token"])?;
        for &port in ports {
            let args = [&["enforcer", "--join-token", &token, "--redis", &self.redis.url], flags].concat();
            self.enforcers.push(self.pawlgate.spawn_at(port, &args)?);
        }
        self.enforcers.iter_mut().try_for_each(Node::wait_ready)
    }

    /// Which of `controls` leads a quorum, once one does.
    pub fn leader(&self) -> Result<usize> {
        crate::wait_for("a leader", || {
            let status = self.pawlgate.run(&["cluster", "status", "--json"]).unwrap_or_default();
            let members: Vec<serde_json::Value> = serde_json::from_str(&status).unwrap_or_default();
            let leader = members.iter().find(|member| member["state"] == "leader" && member["has_quorum"] == true);
            Ok(leader.and_then(|leader| self.controls.iter().position(|control| leader["url"] == control.url)))
        })
    }
}
