//! One port for HTTP/1.1 and HTTP/2, and so for gRPC.

use std::{convert::Infallible, net::SocketAddr, pin::Pin, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use axum::body::Body;
use futures_util::{FutureExt, future::Either};
use http::{Request, Response};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::{conn::auto::Builder, graceful::GracefulShutdown},
};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::{
    io::{self, AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpSocket, TcpStream},
    runtime::Handle,
    task::JoinHandle,
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use super::Exporters;
use crate::tls;

/// Longer than the idle time of common clients and balancers, so that they close first.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
const PING_EVERY: Duration = Duration::from_secs(5);
const PING_TIMEOUT: Duration = Duration::from_secs(10);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const BACKLOG: u32 = 4096;
const LINGER: Duration = Duration::from_secs(5);
const LINGER_BYTES: u64 = 64 << 20;

pub(crate) struct Port {
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    pub(crate) address: SocketAddr,
}

pub(crate) struct Serving {
    stop: CancellationToken,
    task: JoinHandle<()>,
}

impl Port {
    pub(crate) fn bind(address: SocketAddr, settings: &tls::Args) -> Result<Self> {
        let tls = settings.acceptor()?;
        ensure!(
            address.ip().is_loopback() || tls.is_some() || settings.mesh,
            "{address} is not loopback, and tokens would cross the network in the clear; give --tls-cert and --tls-key, \
             or --mesh if something in front provides TLS"
        );
        // A call holds two sockets, and the usual soft limit is 1,024.
        getrlimit(Resource::RLIMIT_NOFILE)
            .and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard.min(1 << 20), hard))
            .ok();
        let listen = || {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            socket.listen(BACKLOG)
        };
        let listener = listen().with_context(|| format!("cannot listen on {address}"))?;
        Ok(Self { address: listener.local_addr()?, listener, tls })
    }

    /// How this machine reaches it.
    pub(crate) fn url(&self) -> String {
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        match self.address {
            SocketAddr::V4(any) if any.ip().is_unspecified() => format!("{scheme}://127.0.0.1:{}", any.port()),
            SocketAddr::V6(any) if any.ip().is_unspecified() => format!("{scheme}://[::1]:{}", any.port()),
            address => format!("{scheme}://{address}"),
        }
    }

    /// `handle` gets each request but those for metrics, and the address that it came from.
    pub(crate) fn serve<H, F>(self, exporters: Exporters, handle: H) -> Serving
    where
        H: Fn(Request<Incoming>, Arc<str>) -> F + Clone + Send + Sync + 'static,
        F: Future<Output = Response<Body>> + Send + 'static,
    {
        let mut builder = Builder::new(TokioExecutor::new());
        builder.http1().timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT).writev(false);
        builder
            .http2()
            .timer(TokioTimer::new())
            .keep_alive_interval(PING_EVERY)
            .keep_alive_timeout(PING_TIMEOUT)
            .max_concurrent_streams(4096);
        let stop = CancellationToken::new();
        let stopped = stop.clone();
        let task = tokio::spawn(async move {
            let connections = GracefulShutdown::new();
            while let Some(accepted) = stopped.run_until_cancelled(self.listener.accept()).await {
                let Ok((stream, peer)) =
                    accepted.inspect_err(|error| tracing::warn!(%error, "cannot accept a connection"))
                else {
                    sleep(Duration::from_millis(100)).await;
                    continue;
                };
                stream.set_nodelay(true).ok();
                let stream = Pin::new(scopeguard::guard(stream, linger));
                let (handle, address) = (handle.clone(), Arc::<str>::from(peer.ip().to_canonical().to_string()));
                let exporters = exporters.clone();
                let service = service_fn(move |request: Request<Incoming>| {
                    let response = match request.uri().path() {
                        "/metrics" => Either::Left(std::future::ready(exporters.scrape(request.headers()))),
                        _ => Either::Right(handle(request, Arc::clone(&address))),
                    };
                    response.map(Ok::<_, Infallible>)
                });
                let (builder, tls, watcher) = (builder.clone(), self.tls.clone(), connections.watcher());
                tokio::spawn(async move {
                    let Some(tls) = tls else {
                        return watcher.watch(builder.serve_connection(TokioIo::new(stream), service)).await;
                    };
                    let stream = timeout(HANDSHAKE_TIMEOUT, tls.accept(stream)).await??;
                    Box::pin(watcher.watch(builder.serve_connection(TokioIo::new(stream), service))).await
                });
            }
            drop(self.listener);
            connections.shutdown().await;
        });
        Serving { stop, task }
    }
}

/// Closing on unread bytes resets the connection, and a client that is still sending would never read why it was refused.
fn linger(mut stream: TcpStream) {
    let Ok(runtime) = Handle::try_current() else { return };
    runtime.spawn(async move {
        stream.shutdown().await.ok();
        timeout(LINGER, io::copy(&mut stream.take(LINGER_BYTES), &mut io::sink())).await.ok();
    });
}

impl Serving {
    /// Takes no more connections, and gives the requests in progress `grace` to end.
    pub(crate) async fn stop(self, grace: Duration) {
        self.stop.cancel();
        timeout(grace, self.task).await.ok();
    }
}
