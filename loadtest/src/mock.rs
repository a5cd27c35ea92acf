//! A modern MCP server that answers every call with the same result, and counts them.

use std::{
    io::Write,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use memchr::memmem;
use serde_json::json;
use tokio::{
    io::AsyncWriteExt,
    net::{TcpSocket, TcpStream},
};

use crate::{http, workload};

pub(crate) struct Mock {
    pub(crate) port: u16,
    results: Arc<Results>,
}

struct Results {
    call: String,
    list: String,
    discover: String,
    calls: AtomicU64,
    is_failing: AtomicBool,
    delay: Duration,
    running: AtomicU64,
    peak: AtomicU64,
    busy_us: AtomicU64,
}

impl Mock {
    /// On a thread of its own, so that it answers while the harness waits for a command.
    pub(crate) fn start(result_bytes: usize, delay: Duration) -> Result<Self> {
        let text = workload::prose(result_bytes.saturating_sub(112));
        let results = Arc::new(Results {
            call: json!({"resultType": "complete", "content": [{"type": "text", "text": text}], "isError": false}).to_string(),
            list: json!({"resultType": "complete", "ttlMs": 0, "cacheScope": "private", "tools": [workload::definition()]}).to_string(),
            discover: json!({"resultType": "complete", "supportedVersions": [workload::VERSION], "capabilities": {"tools": {}}}).to_string(),
            calls: AtomicU64::new(0), is_failing: AtomicBool::new(false),
            delay, running: AtomicU64::new(0), peak: AtomicU64::new(0), busy_us: AtomicU64::new(0),
        });
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let listener = {
            let (_entered, socket) = (runtime.enter(), TcpSocket::new_v4()?);
            socket.bind(([127, 0, 0, 1], 0).into())?;
            socket.listen(4096)?
        };
        let (port, shared) = (listener.local_addr()?.port(), Arc::clone(&results));
        std::thread::spawn(move || {
            runtime.block_on(async {
                while let Ok((stream, _)) = listener.accept().await {
                    tokio::spawn(serve(stream, Arc::clone(&shared)));
                }
            });
        });
        Ok(Self { port, results })
    }

    /// While it is failing, calls are answered with HTTP 500.
    pub(crate) fn set_failing(&self, is_failing: bool) {
        self.results.is_failing.store(is_failing, Ordering::Relaxed);
    }

    /// Since this was last asked: the most delayed calls at once, and their time in all.
    pub(crate) fn take_use(&self) -> (u64, Duration) {
        let take = |counter: &AtomicU64| counter.swap(0, Ordering::Relaxed);
        (take(&self.results.peak), Duration::from_micros(take(&self.results.busy_us)))
    }

    pub(crate) fn calls(&self) -> u64 {
        self.results.calls.load(Ordering::Relaxed)
    }
}

async fn serve(mut stream: TcpStream, results: Arc<Results>) -> Result<()> {
    stream.set_nodelay(true)?;
    let (mut request, mut response) = (Vec::new(), Vec::new());
    while let Some(http::Message { body, .. }) = http::read(&mut stream, &mut request).await? {
        // Every request here begins {"jsonrpc":"2.0","id":N,"method":"…
        let id = body.split(|&byte| byte == b',').nth(1).context("no id")?;
        let is = |method: &str| memmem::find(body.get(..80).unwrap_or(body), method.as_bytes()).is_some();
        let result = if is("tools/call") {
            results.calls.fetch_add(1, Ordering::Relaxed);
            if results.is_failing.load(Ordering::Relaxed) {
                stream.write_all(b"HTTP/1.1 500 Failing\r\ncontent-length: 0\r\n\r\n").await?;
                continue;
            }
            if !results.delay.is_zero() {
                let began = Instant::now();
                results.peak.fetch_max(results.running.fetch_add(1, Ordering::Relaxed) + 1, Ordering::Relaxed);
                tokio::time::sleep(results.delay).await;
                results.running.fetch_sub(1, Ordering::Relaxed);
                results.busy_us.fetch_add(began.elapsed().as_micros() as u64, Ordering::Relaxed);
            }
            &results.call
        } else if is("tools/list") {
            &results.list
        } else {
            &results.discover
        };
        let parts = [br#"{"jsonrpc":"2.0","#.as_slice(), id, br#","result":"#, result.as_bytes(), b"}"];
        let length: usize = parts.iter().map(|part| part.len()).sum();
        response.clear();
        write!(response, "HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: {length}\r\n\r\n")?;
        parts.iter().for_each(|part| response.extend_from_slice(part));
        stream.write_all(&response).await?;
    }
    Ok(())
}
