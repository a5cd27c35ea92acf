//! Records on their way from enforcers to the store. They wait in this node's spool, so an outage
//! of the store costs the enforcers nothing.

mod chain;
mod ingest;
mod retention;
mod runs;
mod verify;

use std::{io, path::Path, sync::Arc, time::Duration};

use api::{Change, Milestone, Record, RecordBatch, SpooledBatch, record::Event};
pub(crate) use chain::Anchors;
use chain::Chains;
use engine::Strangers;
use identity::Root;
use prost::Message;
use spool::{Position, Room, Run};
use tokio::{
    sync::{Notify, watch},
    time::{sleep, timeout},
};
use tonic::Status;

use crate::{Control, now_us, outbox};

const BATCH_BYTES: usize = 4 << 20;
/// Lets records gather, so that they share a transaction and a link of the chain.
const LINGER: Duration = Duration::from_millis(250);
const RETRY: Duration = Duration::from_millis(500);
/// How often failures of authentication that have only been counted get a record.
const COUNT_FOR: Duration = Duration::from_secs(10);
/// How long an export, or a stop, waits for the records in hand to be stored.
pub(crate) const PATIENCE: Duration = Duration::from_secs(5);

pub(crate) struct Audit {
    pub(crate) run: Run,
    /// What this node's own records are filed under.
    name: String,
    pub(crate) chains: Chains,
    strangers: Strangers,
    stored: watch::Sender<Position>,
    /// Rung when somebody waits for the records in hand.
    hurry: Notify,
}

impl Audit {
    pub(crate) fn open(data: &Path, capacity: u64, name: String, root: Arc<Root>) -> io::Result<Self> {
        let (run, chains) = (Run::open(&data.join("spool"), capacity)?, Chains::open(data, root));
        let (stored, (strangers, hurry)) = (watch::Sender::new(run.spool.acknowledged()), Default::default());
        let audit = Self { run, name, chains, strangers, stored, hurry };
        audit.mark(false);
        Ok(audit)
    }

    /// Returns once the batches are on disk. While the spool is full it waits, and the enforcer's own fills.
    pub(crate) async fn take(
        &self,
        node: &str,
        policy: &str,
        batches: impl Iterator<Item = RecordBatch>,
    ) -> Result<(), Status> {
        let (spool, mut end) = (&self.run.spool, 0);
        for RecordBatch { records, .. } in batches {
            let batch = SpooledBatch { node: node.into(), policy: policy.into(), records };
            end = loop {
                match spool.push(Room::Ordinary, |buffer| batch.encode_raw(buffer)) {
                    Ok(end) => break end,
                    Err(spool::Full) => sleep(RETRY).await,
                }
            };
        }
        spool.synced(end).await.map_err(|error| Status::unavailable(format!("it cannot write its spool: {error}")))
    }

    /// Records who changed what. It never fails or waits: a halt must not depend on it.
    pub(crate) fn note(&self, by: &str, action: &str, detail: String, tenant: &str) {
        let detail = content::Masker::default().text(&detail).into_owned();
        tracing::info!(by, detail, "{action}");
        let (id, at_us) = (uuid::Uuid::now_v7().to_string(), now_us());
        let change = Change { id, at_us, by: by.into(), action: action.into(), detail, tenant: tenant.into() };
        self.keep(Room::Reserved, Event::Change(change));
    }

    pub(crate) fn note_stranger(&self, address: &str, why: &str) {
        self.strangers
            .note("control", address, why)
            .into_iter()
            .for_each(|entry| self.keep(Room::Ordinary, Event::Entry(entry)));
    }

    /// Tells the webhooks of `policy`, once the store can be reached.
    pub(crate) fn alert(&self, policy: &str, text: String) {
        self.keep(Room::Reserved, Event::Notice(outbox::alert(policy, &text.clone(), text, now_us())));
        self.hurry.notify_one();
    }

    /// Records the beginning of the run, or its end.
    pub(crate) fn mark(&self, is_closing: bool) {
        self.record_counts();
        self.keep(
            Room::Reserved,
            Event::Milestone(Milestone { at_us: now_us(), is_closing, follows: self.run.follows }),
        );
    }

    pub(crate) async fn record_counts_forever(&self) {
        loop {
            sleep(COUNT_FOR).await;
            self.record_counts();
        }
    }

    /// Waits a little for all that was taken so far to be in the store.
    pub(crate) async fn stored(&self) {
        let end = self.run.spool.end();
        self.hurry.notify_one();
        timeout(PATIENCE, self.stored.subscribe().wait_for(|&stored| stored >= end)).await.ok();
    }

    fn record_counts(&self) {
        self.strangers.take_counts().for_each(|entry| self.keep(Room::Ordinary, Event::Entry(entry)));
    }

    fn keep(&self, room: Room, event: Event) {
        let pushed = self.run.push(room, |serial, buffer| {
            let records = vec![Record { event: Some(event), run: self.run.id, serial }.encode_to_vec().into()];
            SpooledBatch { node: self.name.clone(), policy: String::new(), records }.encode_raw(buffer);
        });
        if let Err(error) = pushed.map_err(io::Error::other).and_then(|end| self.run.spool.write(end)) {
            tracing::error!(%error, "a record of this node's own is lost");
        }
    }
}

impl Control {
    /// Never returns.
    pub(crate) async fn store_records_forever(&self) {
        let (Audit { run: Run { spool, .. }, hurry, stored, .. }, mut failing) = (&self.audit, false);
        loop {
            let from = spool.acknowledged();
            spool.readable(from).await;
            // While one waits, the end of a segment must not hold up what lies in the next.
            if spool.end() - from < BATCH_BYTES as u64 && stored.receiver_count() == 0 {
                timeout(LINGER, hurry.notified()).await.ok();
            }
            let result = async {
                let read = spool.read(from, BATCH_BYTES)?;
                self.ingest(read.records).await?;
                spool.acknowledge(read.end)?;
                anyhow::Ok(stored.send_replace(read.end))
            };
            let result = result.await;
            match &result {
                Err(error) if !failing => {
                    tracing::error!("records wait in the spool until the store takes them: {error}")
                }
                Ok(_) if failing => tracing::info!("the store takes records again"),
                _ => {}
            }
            failing = result.is_err();
            if failing {
                self.audit.chains.forget_open_parts();
                sleep(RETRY).await;
            }
        }
    }
}
