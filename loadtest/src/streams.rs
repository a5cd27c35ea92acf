//! What the model route adds before the first token, and what a long stream costs.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use memchr::memmem;
use serde_json::json;
use testbed::{Cluster, Pawlgate, Postgres, Redis, free_port};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use crate::{
    http,
    report::{Report, percentile},
    usage, workload,
};

const TOKEN: &str = r#"data: {"id":"c","object":"chat.completion.chunk","model":"m","choices":[{"index":0,"delta":{"content":" token"},"finish_reason":null}]}"#;
const END: &str = r#"data: {"choices":[{"index":0,"delta":{},"finish_reason":"stop"}]}

data: {"choices":[],"usage":{"prompt_tokens":2500,"completion_tokens":20}}

data: [DONE]"#;
/// Between the first token and the rest, so that the first is timed alone.
const PAUSE: Duration = Duration::from_millis(2);

#[derive(clap::Args)]
#[group(id = "streams")]
pub(crate) struct Args {
    /// Requests of each size, one at a time
    #[arg(long, default_value_t = 1000)]
    requests: usize,
}

pub(crate) async fn measure(args: Args, binary: &Path) -> Result<Report> {
    let listener = TcpListener::bind(("127.0.0.1", 0)).await?;
    let provider = listener.local_addr()?.port();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(serve(stream));
        }
    });
    let policy = format!(
        "upstreams: {{llm: {{openai: 'http://127.0.0.1:{provider}/v1'}}}}\nmodels: {{m: {{upstream: llm}}}}\ntools: {{read: {{effect: read}}, send: {{effect: write, targets: [to]}}}}\n\
         rules: [allow: {{}}]\nlimits: {{rate: {{models: [m], per: [user], rate: 100000/s}}}}\n\
         budgets: {{own: {{per: [conversation], tokens: 1e12}}, fleet: {{tokens: 1e14, window: 24h}}}}\ncontent: {{redact: [secrets]}}"
    );
    let mut cluster =
        Cluster::start(Pawlgate::new(binary)?, Postgres::start(&[])?, Redis::start(&[])?, &[free_port()], &policy)?;
    cluster.add_enforcers(1)?;
    let (enforcer, token) = (
        cluster.enforcers.first().context("no enforcer")?,
        cluster.pawlgate.run(&["token", "--user=ann", "--tenant=acme"])?,
    );
    let (mut direct, mut through) = (connect(provider).await?, connect(enforcer.port).await?);

    let mut figures = Vec::new();
    for kilobytes in [10, 1000] {
        let mut times = [Vec::new(), Vec::new()];
        for number in 0..args.requests / (1 + kilobytes / 100) {
            let request = request(&token, number, kilobytes, 20);
            times[0].push(ask(&mut direct, &request).await?);
            times[1].push(ask(&mut through, &request).await?);
        }
        for percent in [50, 99] {
            let [direct, through] = times.each_mut().map(|times| percentile(times, percent).as_micros() as f64);
            figures.push((
                format!("Added before the first token of a {kilobytes} KB request, p{percent} µs"),
                through - direct,
            ));
        }
    }
    for tokens in [10_000, 2_000_000] {
        let (id, began) = (enforcer.process.id(), Instant::now());
        ask(&mut through, &request(&token, tokens, 10, tokens)).await?;
        figures.push((format!("A stream of {tokens} events, events/s"), tokens as f64 / began.elapsed().as_secs_f64()));
        figures.push((
            format!("The enforcer's peak after {tokens} events, MB"),
            usage::peak_megabytes(id).unwrap_or_default(),
        ));
    }
    let mut report = Report::of_figures("Model streams");
    figures.iter().for_each(|(what, figure)| report.figure(what, *figure));
    Ok(report)
}

async fn connect(port: u16) -> Result<TcpStream> {
    let stream = TcpStream::connect(("127.0.0.1", port)).await?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

/// A conversation of its own, of which most is the results of tools.
fn request(token: &str, number: usize, kilobytes: usize, tokens: usize) -> String {
    let exchange = |n: usize| {
        let call = json!({"id": n.to_string(), "type": "function", "function": {"name": "read", "arguments": "{}"}});
        [
            json!({"role": "assistant", "tool_calls": [call]}),
            json!({"role": "tool", "tool_call_id": n.to_string(), "content": workload::prose(1850)}),
        ]
    };
    let messages = [json!({"role": "user", "content": format!("Look into order {number}.")})]
        .into_iter()
        .chain((0..kilobytes / 2).flat_map(exchange));
    let tools = ["read", "send"]
        .map(|name| json!({"type": "function", "function": {"name": name, "parameters": {"type": "object"}}}));
    let body = json!({"model": "m", "stream": true, "max_completion_tokens": tokens, "tools": tools, "messages": Vec::from_iter(messages)}).to_string();
    format!(
        "POST /v1/chat/completions HTTP/1.1\r\nhost: 127.0.0.1\r\nauthorization: Bearer {token}\r\nx-conversation-id: c{number}\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    )
}

/// Reads the whole answer, and returns the time to its first token.
async fn ask(stream: &mut TcpStream, request: &str) -> Result<Duration> {
    let (began, mut seen, mut first) = (Instant::now(), Vec::with_capacity(1 << 16), None);
    stream.write_all(request.as_bytes()).await?;
    while !seen.ends_with(b"\r\n0\r\n\r\n") {
        seen.drain(..if first.is_some() { seen.len().saturating_sub(8) } else { 0 });
        ensure!(
            stream.read_buf(&mut seen).await? > 0 && (first.is_some() || seen.starts_with(b"HTTP/1.1 200")),
            "a request failed: {:.600}",
            String::from_utf8_lossy(&seen)
        );
        first = first.or_else(|| memmem::find(&seen, b" token").map(|_| began.elapsed()));
    }
    first.context("there was no token")
}

async fn serve(mut stream: TcpStream) -> Result<()> {
    stream.set_nodelay(true)?;
    let (chunk, mut request) = (
        |text: &str, times| format!("{:x}\r\n{}\r\n", (text.len() + 2) * times, format!("{text}\n\n").repeat(times)),
        Vec::new(),
    );
    while let Some(http::Message { body, .. }) = http::read(&mut stream, &mut request).await? {
        let cap = body.split(|byte| !byte.is_ascii_digit()).find(|digits| !digits.is_empty()).context("no cap")?;
        let tokens: usize = str::from_utf8(cap)?.parse()?;
        stream
            .write_all(
                [
                    "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n",
                    &chunk(TOKEN, 1),
                ]
                .concat()
                .as_bytes(),
            )
            .await?;
        tokio::time::sleep(PAUSE).await;
        let twenty = chunk(TOKEN, 20);
        for _ in 0..tokens / 20 {
            stream.write_all(twenty.as_bytes()).await?;
        }
        stream.write_all([&chunk(END, 1), "0\r\n\r\n"].concat().as_bytes()).await?;
    }
    Ok(())
}
