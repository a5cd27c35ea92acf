//! The upstream: an MCP server of either era, a model provider and an agent. It notes the number of each call.

use std::{
    io::{BufRead, Write},
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use memchr::memmem;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{
    io::AsyncWriteExt,
    net::{TcpSocket, TcpStream},
};

use crate::{http, workload};

pub(crate) struct Mock {
    pub(crate) port: u16,
    state: Arc<State>,
}

#[derive(Default)]
struct State {
    jwks: String,
    answers: Mutex<Arc<Answers>>,
    tools: AtomicU64,
    received: Mutex<Vec<u64>>,
    is_failing: AtomicBool,
    writes_json: AtomicBool,
    running: AtomicU64,
    peak: AtomicU64,
    busy_us: AtomicU64,
}

#[derive(Default)]
struct Answers {
    tool: String,
    model: String,
    list: String,
    delay: Duration,
}

impl Answers {
    fn new(text: &str, delay: Duration, tools: usize) -> Self {
        let choice = json!({"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"});
        let names = std::iter::once(workload::TOOL.into()).chain((1..tools).map(|tool| format!("tool{tool}")));
        Self {
            tool: json!({"resultType": "complete", "content": [{"type": "text", "text": text}], "isError": false}).to_string(),
            model: json!({"id": "c", "choices": [choice], "usage": {"prompt_tokens": 250, "completion_tokens": 200}}).to_string(),
            list: json!({"resultType": "complete", "ttlMs": 0, "cacheScope": "private", "tools": Value::from_iter(names.map(workload::definition))}).to_string(),
            delay,
        }
    }

    /// To a JSON-RPC message. `None` to a notification.
    fn rpc<'a>(&'a self, body: &'a [u8]) -> Option<[&'a [u8]; 5]> {
        const GREETING: &str = r#"{"resultType":"complete","supportedVersions":["2026-07-28"],"protocolVersion":"2025-11-25","capabilities":{"tools":{}},"serverInfo":{"name":"mock","version":"1"}}"#;
        let id = body.get(memmem::find(body, br#""id":"#)?..)?.split(|byte| matches!(byte, b',' | b'}')).next()?;
        let has = |method: &[u8]| memmem::find(body, method).is_some();
        let result = if has(b"tools/call") {
            &self.tool
        } else if has(b"tools/list") {
            &self.list
        } else {
            GREETING
        };
        Some([br#"{"jsonrpc":"2.0","#, id, br#","result":"#, result.as_bytes(), b"}"])
    }
}

impl Mock {
    /// On a thread of its own, so that it answers while the harness waits for a command.
    pub(crate) fn start(address: SocketAddr, jwks: String) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let listener = {
            let (_entered, socket) =
                (runtime.enter(), if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?);
            socket.set_reuseaddr(true)?;
            socket.bind(address).with_context(|| format!("the mock cannot listen on {address}"))?;
            socket.listen(4096)?
        };
        let mock = Self { port: listener.local_addr()?.port(), state: Arc::new(State { jwks, ..State::default() }) };
        let state = Arc::clone(&mock.state);
        mock.list(1);
        std::thread::spawn(move || {
            runtime.block_on(async {
                while let Ok((stream, _)) = listener.accept().await {
                    tokio::spawn(serve(stream, Arc::clone(&state)));
                }
            });
        });
        Ok(mock)
    }

    /// The size of its answers, and how long they take.
    pub(crate) fn answer_with(&self, bytes: usize, delay: Duration) {
        let write = if self.state.writes_json.load(Relaxed) { workload::rows } else { workload::prose };
        let (text, tools) = (write(bytes.saturating_sub(112)), self.state.tools.load(Relaxed) as usize);
        *self.state.answers.lock() = Arc::new(Answers::new(&text, delay, tools));
    }

    /// Whether later answers are JSON, and not prose.
    pub(crate) fn set_json(&self, is_json: bool) {
        self.state.writes_json.store(is_json, Relaxed);
    }

    /// So many tools, with answers of the usual size.
    pub(crate) fn list(&self, tools: u32) {
        self.state.tools.store(tools.into(), Relaxed);
        self.answer_with(1024, Duration::ZERO);
    }

    /// The least that the body of a whole answer has.
    pub(crate) fn result_bytes(&self) -> usize {
        self.state.answers.lock().tool.len() * 9 / 10
    }

    /// While it is failing, calls are answered with HTTP 500.
    pub(crate) fn set_failing(&self, is_failing: bool) {
        self.state.is_failing.store(is_failing, Relaxed);
    }

    /// Since this was last asked: the most delayed calls at once, and their time in all.
    pub(crate) fn take_use(&self) -> (u64, Duration) {
        (self.state.peak.swap(0, Relaxed), Duration::from_micros(self.state.busy_us.swap(0, Relaxed)))
    }

    /// The numbers of the calls since this was last asked.
    pub(crate) fn take_received(&self) -> Vec<u64> {
        std::mem::take(&mut self.state.received.lock())
    }
}

async fn serve(mut stream: TcpStream, state: Arc<State>) -> Result<()> {
    stream.set_nodelay(true)?;
    let (mut request, mut response) = (Vec::new(), Vec::new());
    while let Some(http::Message { head, body }) = http::read(&mut stream, &mut request).await? {
        let (answers, number) = (Arc::clone(&state.answers.lock()), workload::number_in(body));
        state.received.lock().extend(number);
        if number.is_some() && !answers.delay.is_zero() {
            let began = Instant::now();
            state.peak.fetch_max(state.running.fetch_add(1, Relaxed) + 1, Relaxed);
            tokio::time::sleep(answers.delay).await;
            state.running.fetch_sub(1, Relaxed);
            state.busy_us.fetch_add(began.elapsed().as_micros() as u64, Relaxed);
        }
        let rpc = answers.rpc(body);
        let (status, parts): (_, &[&[u8]]) = match &rpc {
            _ if number.is_some() && state.is_failing.load(Relaxed) => (500, &[]),
            _ if head.starts_with(b"GET /jwks") => (200, &[state.jwks.as_bytes()]),
            _ if !head.starts_with(b"POST") => (405, &[]),
            _ if head.starts_with(b"POST /v1") => (200, &[answers.model.as_bytes()]),
            _ if head.starts_with(b"POST /agent") => (200, &[answers.tool.as_bytes()]),
            Some(parts) => (200, parts),
            None => (202, &[]),
        };
        let length: usize = parts.iter().map(|part| part.len()).sum();
        response.clear();
        write!(response, "HTTP/1.1 {status} -\r\ncontent-type: application/json\r\ncontent-length: {length}\r\n\r\n")?;
        parts.iter().for_each(|part| response.extend_from_slice(part));
        stream.write_all(&response).await?;
    }
    Ok(())
}

/// As a command that an enforcer starts. A result has as many bytes as the call's `bytes` says.
pub(crate) fn serve_stdio() -> Result<()> {
    let (mut answers, mut size) = (Answers::new("", Duration::ZERO, 1), 0);
    for line in std::io::stdin().lock().lines() {
        let line = line?;
        let wanted = serde_json::from_str::<Value>(&line)?
            .pointer("/params/arguments/bytes")
            .and_then(Value::as_u64)
            .unwrap_or(size);
        if std::mem::replace(&mut size, wanted) != wanted {
            answers = Answers::new(&workload::prose(size as usize), Duration::ZERO, 1);
        }
        answers
            .rpc(line.as_bytes())
            .map(|parts| std::io::stdout().write_all(&[&parts.concat(), b"\n".as_slice()].concat()))
            .transpose()?;
    }
    Ok(())
}
