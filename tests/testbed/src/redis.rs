use std::process::Command;

use anyhow::Result;
use redis::{Connection, FromRedisValue};
use tempfile::TempDir;

use crate::{Process, find_program, free_port, wait_for};

pub struct Redis {
    pub url: String,
    pub port: u16,
    pub process: Process,
    _folder: TempDir,
}

impl Redis {
    /// Every key, and every value that is a string.
    pub fn everything(&self) -> anyhow::Result<String> {
        let script = "local all = redis.call('KEYS', '*') return {all, redis.call('MGET', unpack(all))}";
        let output = std::process::Command::new("redis-cli").args(["-u", &self.url, "EVAL", script, "0"]).output()?;
        Ok(String::from_utf8_lossy(&output.stdout).into())
    }

    /// `settings` are `redis-server`'s own flags.
    pub fn start(settings: &[&str]) -> Result<Self> {
        let (folder, port) = (tempfile::Builder::new().prefix("pawlgate-redis-").tempdir()?, free_port());
        let mut server = Command::new(find_program("redis-server")?);
        server
            .current_dir(folder.path())
            .args(["--bind", "127.0.0.1", "--port", &port.to_string(), "--save", ""])
            .args(settings);
        let mut process = Process::spawn(server, &folder.path().join("log"))?;
        process.wait_until(|process| process.log().to_lowercase().contains("ready to accept connections"))?;
        Ok(Self { url: format!("redis://127.0.0.1:{port}"), port, process, _folder: folder })
    }

    pub fn connect(&self) -> Result<Connection> {
        Ok(redis::Client::open(self.url.as_str())?.get_connection()?)
    }

    /// Runs a command whose words are parted by spaces.
    pub fn query<T: FromRedisValue>(&self, command: &str) -> Result<T> {
        Ok(redis::Cmd::new().arg(command.split(' ').collect::<Vec<_>>()).query(&mut self.connect()?)?)
    }
}

/// Three primaries.
pub struct RedisCluster {
    pub url: String,
    pub nodes: Vec<Redis>,
}

impl RedisCluster {
    pub fn start() -> Result<Self> {
        let (mut nodes, mut meet) = (Vec::new(), None::<String>);
        for slots in ["0 5000", "5001 11000", "11001 16383"] {
            let bus = free_port().to_string();
            let node = Redis::start(&["--cluster-enabled", "yes", "--cluster-port", &bus])?;
            node.query::<()>(&format!("CLUSTER ADDSLOTSRANGE {slots}"))?;
            match &meet {
                Some(first) => node.query::<()>(first)?,
                None => meet = Some(format!("CLUSTER MEET 127.0.0.1 {} {bus}", node.port)),
            }
            nodes.push(node);
        }
        for node in &nodes {
            wait_for("the Redis cluster", || {
                Ok(node.query::<String>("CLUSTER INFO")?.contains("cluster_state:ok").then_some(()))
            })?;
        }
        Ok(Self { url: nodes.first().map(|node| node.url.clone()).unwrap_or_default(), nodes })
    }
}
