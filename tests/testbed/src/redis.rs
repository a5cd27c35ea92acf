use std::{collections::HashMap, process::Command};

use anyhow::{Context, Result};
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

    /// `settings` are the server's own flags. The variable `REDIS_SERVER` names another program, such as Valkey.
    pub fn start(settings: &[&str]) -> Result<Self> {
        let (folder, port) = (tempfile::Builder::new().prefix("pawlgate-redis-").tempdir()?, free_port());
        // A sentinel needs a file that it can write.
        std::fs::write(folder.path().join("redis.conf"), "")?;
        let mut server =
            Command::new(find_program(std::env::var("REDIS_SERVER").as_deref().unwrap_or("redis-server"))?);
        server
            .current_dir(folder.path())
            .arg("redis.conf")
            .args(["--bind", "127.0.0.1", "--port", &port.to_string(), "--save", "", "--repl-diskless-sync-delay", "0"])
            .args(settings);
        let mut process = Process::spawn(server, &folder.path().join("log"))?;
        process.wait_until(|process| {
            ["ready to accept connections", "sentinel id is"]
                .iter()
                .any(|line| process.log().to_lowercase().contains(line))
        })?;
        Ok(Self { url: format!("redis://127.0.0.1:{port}"), port, process, _folder: folder })
    }

    fn wait_for_copy(&self) -> Result<()> {
        wait_for("a replica", || {
            Ok(self.query::<String>("INFO replication")?.contains("master_link_status:up").then_some(()))
        })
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
    fn node(bus: &str) -> Result<Redis> {
        Redis::start(&["--cluster-enabled", "yes", "--cluster-port", bus, "--cluster-node-timeout", "3000"])
    }

    /// Adds a replica of the first node, which takes over if that dies.
    pub fn add_replica(&mut self) -> Result<()> {
        let (bus, id) =
            (free_port().to_string(), self.nodes.first().context("no node")?.query::<String>("CLUSTER MYID")?);
        let replica = Self::node(&bus)?;
        self.nodes
            .iter()
            .try_for_each(|node| node.query::<()>(&format!("CLUSTER MEET 127.0.0.1 {} {bus}", replica.port)))?;
        wait_for("the replica to know its primary", || {
            Ok(replica.query::<()>(&format!("CLUSTER REPLICATE {id}")).ok())
        })?;
        replica.wait_for_copy()?;
        for node in &self.nodes {
            wait_for("all to know the replica", || {
                Ok(node.query::<String>("CLUSTER NODES")?.contains("slave").then_some(()))
            })?;
        }
        self.nodes.push(replica);
        Ok(())
    }

    pub fn start() -> Result<Self> {
        let (mut nodes, mut meet) = (Vec::new(), None::<String>);
        for slots in ["0 5000", "5001 11000", "11001 16383"] {
            let bus = free_port().to_string();
            let node = Self::node(&bus)?;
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

/// A primary, its replica, and one sentinel.
pub struct Sentinel {
    pub url: String,
    pub primary: Redis,
    pub replica: Redis,
    pub sentinel: Redis,
}

impl Sentinel {
    pub fn start() -> Result<Self> {
        let primary = Redis::start(&[])?;
        let replica = Redis::start(&["--replicaof", "127.0.0.1", &primary.port.to_string()])?;
        replica.wait_for_copy()?;
        let sentinel = Redis::start(&["--sentinel"])?;
        sentinel.query::<()>(&format!("SENTINEL MONITOR main 127.0.0.1 {} 1", primary.port))?;
        sentinel.query::<()>("SENTINEL SET main down-after-milliseconds 3000 failover-timeout 5000")?;
        // The first is dead, as any may be.
        let url = format!("redis+sentinel://127.0.0.1:{},127.0.0.1:{}/main", free_port(), sentinel.port);
        let all = Self { url, primary, replica, sentinel };
        all.wait_for_replicas(1).map(|()| all)
    }

    /// Until the sentinel has heard from `count` of them.
    pub fn wait_for_replicas(&self, count: usize) -> Result<()> {
        wait_for("the sentinel", || {
            let replicas: Vec<HashMap<String, String>> = self.sentinel.query("SENTINEL REPLICAS main")?;
            let linked = replicas.iter().filter(|it| it.get("master-link-status").is_some_and(|status| status == "ok"));
            Ok((linked.count() == count).then_some(()))
        })
    }
}
