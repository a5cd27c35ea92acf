//! Moves records from the spool to a control node. They leave the spool only once that has them on
//! disk, so after a break some are sent twice; the store keeps one.

use std::{convert::Infallible, sync::Arc, time::Duration};

use api::{RecordBatch, sync_request::Message};
use spool::{Position, Spool};
use tokio::sync::watch;
use tonic::Status;

use super::{Outbox, send};

const BATCH_BYTES: usize = 512 << 10;
/// How much may be on its way and not yet acknowledged.
const WINDOW_BYTES: u64 = 4 << 20;
/// Lets records gather, so that they share a message and the control node's sync.
const LINGER: Duration = Duration::from_millis(10);

pub(super) struct Shipper {
    pub(super) spool: Arc<Spool>,
    stored: watch::Sender<Position>,
}

impl Shipper {
    pub(super) fn new(spool: Arc<Spool>) -> Self {
        Self { stored: watch::Sender::new(spool.acknowledged()), spool }
    }

    pub(super) async fn ship(&self, outbox: &Outbox) -> Result<Infallible, Status> {
        let mut next = self.spool.acknowledged();
        loop {
            self.spool.readable(next).await;
            if self.spool.end() - next < BATCH_BYTES as u64 {
                tokio::time::sleep(LINGER).await;
            }
            self.wait_for(next.saturating_sub(WINDOW_BYTES)).await;
            let batch = self
                .spool
                .read(next, BATCH_BYTES)
                .map_err(|error| Status::internal(format!("cannot read the spool: {error}")))?;
            next = batch.end;
            send(outbox, Message::Records(RecordBatch { records: batch.records, end: batch.end })).await?;
        }
    }

    pub(super) fn acknowledge(&self, position: Position) {
        if let Err(error) = self.spool.acknowledge(position) {
            tracing::error!(%error, "cannot note what has left the spool");
        }
        self.stored.send_replace(position);
    }

    /// Waits until the control plane has all that has been recorded so far.
    pub(super) async fn flushed(&self) {
        self.wait_for(self.spool.end()).await;
    }

    async fn wait_for(&self, position: Position) {
        self.stored.subscribe().wait_for(|&stored| stored >= position).await.ok();
    }
}
