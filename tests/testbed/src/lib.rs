//! Throw-away Postgres, Redis and Pawlgate processes on loopback, for the tests and the load harness.
//! Each is killed, and its files removed, when its value is dropped.

mod cluster;
mod feeder;
mod postgres;
mod process;
mod redis;

use std::{
    net::TcpListener,
    sync::atomic::{AtomicU32, Ordering},
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
pub use cluster::{Cluster, Node, Pawlgate};
pub use feeder::{Feeder, id_at};
pub use postgres::Postgres;
pub use process::{Process, find_program};
pub use redis::{Redis, RedisCluster, Sentinel};

/// Generous, since tests run side by side on few cores. Nothing that works waits for it.
const PATIENCE: Duration = Duration::from_secs(60);

/// A port that is free now. It lies below the range from which the system picks ports for outgoing
/// connections, so it stays free while its server restarts.
pub fn free_port() -> u16 {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    loop {
        let port = 10_000
            + (std::process::id().wrapping_mul(1009).wrapping_add(TAKEN.fetch_add(1, Ordering::Relaxed)) % 20_000)
                as u16;
        if TcpListener::bind(("127.0.0.1", port)).is_ok() {
            return port;
        }
    }
}

/// Tries until `attempt` gives something.
pub fn wait_for<T>(what: &str, mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let began = Instant::now();
    while began.elapsed() < PATIENCE {
        if let Some(found) = attempt()? {
            return Ok(found);
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    bail!("gave up waiting for {what}")
}
