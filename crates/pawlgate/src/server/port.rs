//! One port for HTTP/1.1 and HTTP/2, and so for gRPC.

use std::{convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use axum::body::Body;
use http::{Request, Response};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::{conn::auto::Builder, graceful::GracefulShutdown},
};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::{
    net::{TcpListener, TcpSocket},
    task::JoinHandle,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

/// Longer than the idle time of common clients and balancers, so that they close first.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
const PING_EVERY: Duration = Duration::from_secs(5);
const PING_TIMEOUT: Duration = Duration::from_secs(10);
const BACKLOG: u32 = 4096;

pub(crate) struct Port {
    listener: TcpListener,
    pub(crate) address: SocketAddr,
}

pub(crate) struct Serving {
    stop: CancellationToken,
    task: JoinHandle<()>,
}

impl Port {
    pub(crate) fn bind(address: SocketAddr, mesh: bool) -> Result<Self> {
        ensure!(
            address.ip().is_loopback() || mesh,
            "{address} is not loopback, and tokens would cross the network in the clear; put TLS in front and pass --mesh"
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
        Ok(Self { address: listener.local_addr()?, listener })
    }

    /// How this machine reaches it.
    pub(crate) fn url(&self) -> String {
        match self.address {
            SocketAddr::V4(any) if any.ip().is_unspecified() => {
                format!("http://127.0.0.1:{}", any.port())
            }
            SocketAddr::V6(any) if any.ip().is_unspecified() => {
                format!("http://[::1]:{}", any.port())
            }
            address => format!("http://{address}"),
        }
    }

    /// `handle` gets each request, and the address that it came from.
    pub(crate) fn serve<H, F>(self, handle: H) -> Serving
    where
        H: Fn(Request<Incoming>, Arc<str>) -> F + Clone + Send + Sync + 'static,
        F: Future<Output = Response<Body>> + Send + 'static,
    {
        let mut builder = Builder::new(TokioExecutor::new());
        builder.http1().timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT);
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
                let (handle, address) = (handle.clone(), Arc::<str>::from(peer.ip().to_canonical().to_string()));
                let service = service_fn(move |request| {
                    let response = handle(request, Arc::clone(&address));
                    async { Ok::<_, Infallible>(response.await) }
                });
                tokio::spawn(connections.watch(builder.serve_connection(TokioIo::new(stream), service).into_owned()));
            }
            drop(self.listener);
            connections.shutdown().await;
        });
        Serving { stop, task }
    }
}

impl Serving {
    /// Takes no more connections, and gives the requests in progress `grace` to end.
    pub(crate) async fn stop(self, grace: Duration) {
        self.stop.cancel();
        timeout(grace, self.task).await.ok();
    }
}
