use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering},
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

/// A TCP proxy to a Redis of the test's own, which can lose replies.
pub(crate) struct Proxy {
    pub(crate) url: String,
    to_lose: Arc<AtomicU32>,
}

impl Proxy {
    pub(crate) async fn start(port: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let proxy = Self { url: format!("redis://{}", listener.local_addr().unwrap()), to_lose: Arc::default() };
        let to_lose = Arc::clone(&proxy.to_lose);
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(relay(client, port, Arc::clone(&to_lose)));
            }
        });
        proxy
    }

    /// The next `count` steps are applied, and the connection is cut in place of the reply.
    pub(crate) fn lose_replies(&self, count: u32) {
        self.to_lose.store(count, Ordering::SeqCst);
    }

    pub(crate) fn has_lost_them(&self) -> bool {
        self.to_lose.load(Ordering::SeqCst) == 0
    }
}

async fn relay(mut client: TcpStream, port: u16, to_lose: Arc<AtomicU32>) -> std::io::Result<()> {
    let mut server = TcpStream::connect(("127.0.0.1", port)).await?;
    let ((mut from_client, mut to_client), (mut from_server, mut to_server)) = (client.split(), server.split());
    let replies = async {
        let mut buffer = vec![0; 1 << 16];
        loop {
            let length = from_server.read(&mut buffer).await?;
            let is_verdict = buffer[..length].windows(7).any(|window| window == b"Applied");
            if length == 0
                || is_verdict
                    && to_lose.fetch_update(Ordering::SeqCst, Ordering::SeqCst, |left| left.checked_sub(1)).is_ok()
            {
                return Ok(());
            }
            to_client.write_all(&buffer[..length]).await?;
        }
    };
    tokio::select! {
        ended = tokio::io::copy(&mut from_client, &mut to_server) => ended.map(drop),
        ended = replies => ended,
    }
}
