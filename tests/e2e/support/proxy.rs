use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    time::Duration,
};

use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::watch,
};

/// A TCP proxy to a server of the test's own.
#[derive(Clone)]
pub(crate) struct Proxy {
    pub(crate) port: u16,
    /// As that of a Redis.
    pub(crate) url: String,
    to_lose: Arc<AtomicU32>,
    flow: watch::Sender<Flow>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Flow {
    Open,
    /// Each piece takes this long, in either direction.
    Slow(Duration),
    /// All is held, and arrives once it is open again.
    Held,
    /// Nothing arrives, and when it is open again the old connections are gone.
    Parted,
    /// Connections are closed at once.
    Closed,
}

impl Proxy {
    pub(crate) async fn start(target: u16) -> Self {
        let port = testbed::free_port();
        let listener = TcpListener::bind(("127.0.0.1", port)).await.unwrap();
        let proxy = Self {
            port,
            url: format!("redis://127.0.0.1:{port}"),
            to_lose: Arc::default(),
            flow: watch::Sender::new(Flow::Open),
        };
        let (to_lose, flow) = (Arc::clone(&proxy.to_lose), proxy.flow.subscribe());
        tokio::spawn(async move {
            while let (Ok((client, _)), Ok(_)) = (listener.accept().await, flow.has_changed()) {
                tokio::spawn(relay(client, target, Arc::clone(&to_lose), flow.clone()));
            }
        });
        proxy
    }

    pub(crate) fn set(&self, flow: Flow) {
        self.flow.send_replace(flow);
    }

    /// The next `count` steps are applied by Redis, and the connection is cut in place of the reply.
    pub(crate) fn lose_replies(&self, count: u32) {
        self.to_lose.store(count, Ordering::SeqCst);
    }

    pub(crate) fn has_lost_them(&self) -> bool {
        self.to_lose.load(Ordering::SeqCst) == 0
    }
}

async fn relay(
    mut client: TcpStream,
    port: u16,
    to_lose: Arc<AtomicU32>,
    flow: watch::Receiver<Flow>,
) -> std::io::Result<()> {
    let mut server = TcpStream::connect(("127.0.0.1", port)).await?;
    [&client, &server].iter().try_for_each(|stream| stream.set_nodelay(true))?;
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    let loses = |reply: &[u8]| {
        memchr::memmem::find(reply, b"Applied").is_some()
            && to_lose.fetch_update(Ordering::SeqCst, Ordering::SeqCst, |left| left.checked_sub(1)).is_ok()
    };
    let ends = async {
        let mut flow = flow.clone();
        flow.wait_for(|flow| matches!(flow, Flow::Parted | Flow::Closed)).await.ok();
        flow.wait_for(|flow| *flow != Flow::Parted).await.ok();
    };
    tokio::select! {
        biased;
        () = ends => Ok(()),
        ended = pass(from_client, to_server, flow.clone(), |_| false) => ended,
        ended = pass(from_server, to_client, flow.clone(), loses) => ended,
    }
}

async fn pass(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    mut flow: watch::Receiver<Flow>,
    loses: impl Fn(&[u8]) -> bool,
) -> std::io::Result<()> {
    let mut buffer = vec![0; 1 << 16];
    loop {
        let length = from.read(&mut buffer).await?;
        let flow = flow.wait_for(|flow| matches!(flow, Flow::Open | Flow::Slow(_))).await.map(|flow| *flow);
        if length == 0 || loses(&buffer[..length]) {
            return Ok(());
        } else if let Ok(Flow::Slow(delay)) = flow {
            tokio::time::sleep(delay).await;
        }
        to.write_all(&buffer[..length]).await?;
    }
}
