//! Joins a control node as an enforcer would, and sends it records that are made up.

use anyhow::{Context, Result};
use api::{node_service_client::NodeServiceClient, sync_request::Message as Up, sync_response::Message as Down, *};
use prost::bytes::Bytes;
use tokio::sync::mpsc;
use tokio_stream::{StreamExt, wrappers::ReceiverStream};
use tonic::{Streaming, transport::Channel};

use crate::Pawlgate;

pub struct Feeder {
    outbox: mpsc::Sender<Up>,
    inbox: Streaming<SyncResponse>,
    sent: u64,
}

/// A record's id for that time.
pub fn id_at(at_us: i64) -> Bytes {
    let time = uuid::Timestamp::from_unix(
        uuid::NoContext,
        (at_us / 1_000_000).unsigned_abs(),
        (at_us % 1_000_000 * 1000) as u32,
    );
    uuid::Uuid::new_v7(time).as_bytes().to_vec().into()
}

impl Feeder {
    pub async fn join(pawlgate: &Pawlgate, control: &str, name: &str) -> Result<Self> {
        let channel = Channel::from_shared(control.to_owned())?.connect().await?;
        let client =
            |token: &str| anyhow::Ok(NodeServiceClient::with_interceptor(channel.clone(), Bearer::new(token)?));
        let credential =
            client(&pawlgate.run(&["nodes", "token"])?)?.register(RegisterRequest {}).await?.into_inner().credential;
        let (outbox, requests) = mpsc::channel(4);
        outbox.send(Up::Hello(Hello { name: name.into(), shared_ledger: true, ..Hello::default() })).await?;
        let requests = ReceiverStream::new(requests).map(|message| SyncRequest { message: Some(message) });
        Ok(Self { outbox, inbox: client(&credential)?.sync(requests).await?.into_inner(), sent: 0 })
    }

    /// Each an encoded `Record`. Returns once the control node has them on disk.
    pub async fn send(&mut self, records: Vec<Bytes>) -> Result<()> {
        self.sent += 1;
        self.outbox.send(Up::Records(RecordBatch { records, end: self.sent })).await?;
        while self.inbox.message().await?.context("the stream ended")?.message != Some(Down::RecordsStored(self.sent)) {
        }
        Ok(())
    }
}
