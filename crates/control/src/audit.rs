//! Records on their way from enforcers to the store. They wait in this node's spool, so an outage
//! of the store costs the enforcers nothing.

use std::{io, path::Path, sync::Arc, time::Duration};

use api::{Change, Decision, Outcome, Record, RecordBatch, SpooledBatch, record::Event};
use identity::Root;
use prost::Message;
use spool::{Position, Room, Spool};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use tonic::Status;

use crate::{outbox, store::Store};

const BATCH_BYTES: usize = 4 << 20;
/// Lets records gather, so that they share a statement and a commit.
const LINGER: Duration = Duration::from_millis(50);
const RETRY: Duration = Duration::from_millis(500);
/// How long an export, or a stop, waits for the records in hand to be stored.
pub(crate) const PATIENCE: Duration = Duration::from_secs(5);

pub(crate) struct Audit {
    spool: Arc<Spool>,
    stored: watch::Sender<Position>,
}

impl Audit {
    pub(crate) fn open(folder: &Path, capacity: u64) -> io::Result<Self> {
        let spool = Spool::open(folder, capacity)?;
        Ok(Self { stored: watch::Sender::new(spool.acknowledged()), spool })
    }

    /// Returns once the batches are on disk. While the spool is full it waits, and the enforcer's own fills.
    pub(crate) async fn take(&self, node: &str, batches: impl Iterator<Item = RecordBatch>) -> Result<(), Status> {
        let mut end = 0;
        for RecordBatch { records, .. } in batches {
            let batch = SpooledBatch { node: node.into(), records };
            end = loop {
                match self.spool.push(Room::Ordinary, |buffer| batch.encode_raw(buffer)) {
                    Ok(end) => break end,
                    Err(spool::Full) => sleep(RETRY).await,
                }
            };
        }
        self.spool.synced(end).await.map_err(|error| Status::unavailable(format!("it cannot write its spool: {error}")))
    }

    /// Records who changed what. It never fails or waits: a halt must not depend on it.
    pub(crate) fn note(&self, by: &str, action: &str, detail: String, tenant: &str) {
        tracing::info!(by = ?by, detail = ?detail, "{action}");
        let (id, at_us) = (uuid::Uuid::now_v7().to_string(), crate::now_us());
        let change = Change { id, at_us, by: by.into(), action: action.into(), detail, tenant: tenant.into() };
        self.keep(Event::Change(change));
    }

    /// Tells the webhooks of `policy`, once the store can be reached.
    pub(crate) fn alert(&self, policy: &str, text: String) {
        self.keep(Event::Notice(outbox::alert(policy, &text.clone(), text, crate::now_us())));
    }

    fn keep(&self, event: Event) {
        let batch =
            SpooledBatch { node: String::new(), records: vec![Record { event: Some(event) }.encode_to_vec().into()] };
        let pushed = self.spool.push(Room::Reserved, |buffer| batch.encode_raw(buffer)).map_err(io::Error::other);
        if let Err(error) = pushed.and_then(|end| self.spool.write(end)) {
            tracing::error!(%error, "that change is in this log only");
        }
    }

    /// Waits a little for all that was taken so far to be in the store. Returns whether it is.
    pub(crate) async fn stored(&self) -> bool {
        let end = self.spool.end();
        timeout(PATIENCE, self.stored.subscribe().wait_for(|&stored| stored >= end)).await.is_ok()
    }

    pub(crate) async fn store_forever(&self, store: &Store, root: &Root) {
        let mut failing = false;
        loop {
            let from = self.spool.acknowledged();
            self.spool.readable(from).await;
            if self.spool.end() - from < BATCH_BYTES as u64 {
                sleep(LINGER).await;
            }
            let result = self.store_some(store, root, from).await;
            match &result {
                Err(error) if !failing => {
                    tracing::error!("records wait in the spool until the store takes them: {error}")
                }
                Ok(()) if failing => tracing::info!("the store takes records again"),
                _ => {}
            }
            failing = result.is_err();
            if failing {
                sleep(RETRY).await;
            }
        }
    }

    async fn store_some(&self, store: &Store, root: &Root, from: Position) -> anyhow::Result<()> {
        let read = self.spool.read(from, BATCH_BYTES)?;
        let (mut decisions, mut outcomes): (Vec<(Arc<str>, Decision)>, Vec<Outcome>) = Default::default();
        let (mut changes, mut notices) = (Vec::new(), Vec::new());
        for batch in read.records {
            let SpooledBatch { node, records } = SpooledBatch::decode(batch)?;
            let node: Arc<str> = node.into();
            for record in records {
                match Record::decode(record).map(|record| record.event) {
                    Ok(Some(Event::Decision(decision))) => decisions.push((Arc::clone(&node), decision)),
                    Ok(Some(Event::Outcome(outcome))) => outcomes.push(outcome),
                    Ok(Some(Event::Change(change))) if node.is_empty() => changes.push(change),
                    Ok(Some(Event::Notice(notice))) if node.is_empty() => notices.push(notice),
                    _ => tracing::error!(node = ?node, "passed over a record that cannot be read"),
                }
            }
        }
        store.save_records(&decisions, &outcomes).await?;
        store.save_changes(&changes).await?;
        notices.extend(decisions.iter().flat_map(|(_, decision)| outbox::alerts_of(decision)));
        let mut seen = foldhash::HashSet::default();
        for notice in notices.iter().filter(|notice| seen.insert(notice.id.clone())) {
            store.add_notice(&notice.id, &notice.policy, &outbox::pack(root, notice)).await?;
        }
        self.spool.acknowledge(read.end)?;
        self.stored.send_replace(read.end);
        Ok(())
    }
}
