//! A closed loop: each connection sends its next call when the last one is answered.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use hdrhistogram::Histogram;
use tokio::{io::AsyncWriteExt, net::TcpStream, task::JoinSet, time::timeout};

use crate::{http, workload::Workload};

/// After the measurement, how long the last calls may take.
const PATIENCE: Duration = Duration::from_secs(30);

pub(crate) struct Load {
    /// In microseconds.
    pub(crate) latencies: Histogram<u64>,
    pub(crate) elapsed: Duration,
}

/// Fails unless every call is answered with the upstream's result.
pub(crate) async fn drive(port: u16, connections: u16, duration: Duration, workload: &Arc<Workload>) -> Result<Load> {
    let began = Instant::now();
    let mut tasks: JoinSet<_> =
        (0..connections).map(|_| call_until(port, began + duration, Arc::clone(workload))).collect();
    let mut latencies = Histogram::new(3)?;
    while let Some(ended) =
        timeout(duration + PATIENCE, tasks.join_next()).await.context("a call was never answered")?
    {
        ended??.into_iter().try_for_each(|latency| latencies.record(latency))?;
    }
    Ok(Load { latencies, elapsed: began.elapsed() })
}

async fn call_until(port: u16, end: Instant, workload: Arc<Workload>) -> Result<Vec<u64>> {
    let mut stream = TcpStream::connect(("127.0.0.1", port)).await?;
    stream.set_nodelay(true)?;
    let (mut request, mut buffer, mut latencies) = (Vec::new(), Vec::new(), Vec::new());
    while Instant::now() < end {
        workload.next_request(&mut request)?;
        let sent = Instant::now();
        stream.write_all(&request).await?;
        let http::Message { head, body } =
            http::read(&mut stream, &mut buffer).await?.context("the connection was closed")?;
        latencies.push(sent.elapsed().as_micros() as u64);
        let succeeded =
            head.starts_with(b"HTTP/1.1 200") && memchr::memmem::rfind(body, br#""isError":false"#).is_some();
        ensure!(succeeded, "a call failed: {:.600}", String::from_utf8_lossy(body));
    }
    Ok(latencies)
}
