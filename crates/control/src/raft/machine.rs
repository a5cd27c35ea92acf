//! The state lives in memory. A start loads the latest snapshot, and Raft applies the log after it.

use std::{io, sync::Arc};

use futures_util::{Stream, TryStreamExt};
use openraft::{
    EntryPayload, RaftSnapshotBuilder,
    storage::{EntryResponder, RaftStateMachine},
    type_config::alias::{LogIdOf, SnapshotMetaOf, SnapshotOf, StoredMembershipOf},
};
use tokio::sync::{Mutex, watch};

use super::{Types, disk::Disk};
use crate::state::State;

type Meta = SnapshotMetaOf<Types>;
type Snapshot = SnapshotOf<Types, Arc<State>>;

#[derive(Clone)]
pub(super) struct Machine {
    disk: Disk,
    /// What has been applied.
    meta: Meta,
    state: watch::Sender<Arc<State>>,
    /// Held while a snapshot is saved: one that was being built must not replace a later one that was installed.
    saving: Arc<Mutex<()>>,
}

pub(super) struct Builder(Machine, Arc<State>);

impl Machine {
    pub(super) async fn open(disk: Disk) -> io::Result<Self> {
        let (meta, state) = disk.get("snapshot")?.unwrap_or_default();
        Ok(Self { disk, meta, state: watch::Sender::new(state), saving: Arc::default() })
    }

    pub(super) fn state(&self) -> watch::Receiver<Arc<State>> {
        self.state.subscribe()
    }

    async fn save(&self, state: &Arc<State>) -> io::Result<()> {
        let _saving = self.saving.lock().await;
        match self.disk.get::<(Meta, serde::de::IgnoredAny)>("snapshot")? {
            Some((saved, _)) if saved.last_log_id > self.meta.last_log_id => Ok(()),
            _ => self.disk.set("snapshot", &(&self.meta, state)).await,
        }
    }
}

impl RaftStateMachine<Types> for Machine {
    type SnapshotData = Arc<State>;
    type SnapshotBuilder = Builder;

    async fn applied_state(&mut self) -> io::Result<(Option<LogIdOf<Types>>, StoredMembershipOf<Types>)> {
        Ok((self.meta.last_log_id, self.meta.last_membership.clone()))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        while let Some((entry, responder)) = entries.try_next().await? {
            let mut outcome = Ok(Vec::new());
            self.meta.last_log_id = Some(entry.log_id);
            match entry.payload {
                EntryPayload::Blank => {}
                EntryPayload::Membership(members) => {
                    self.meta.last_membership = StoredMembershipOf::<Types>::new(Some(entry.log_id), members)
                }
                EntryPayload::Normal(proposal) => {
                    self.state.send_modify(|state| outcome = Arc::make_mut(state).apply(entry.log_id.index, proposal))
                }
            }
            if let Some(responder) = responder {
                responder.send(outcome);
            }
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Builder {
        Builder(self.clone(), Arc::clone(&self.state.borrow()))
    }

    async fn install_snapshot(&mut self, meta: &Meta, state: Arc<State>) -> io::Result<()> {
        self.meta = meta.clone();
        self.save(&state).await?;
        self.state.send_replace(state);
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        Ok(self.disk.get("snapshot")?.map(|(meta, snapshot)| Snapshot { meta, snapshot }))
    }
}

impl RaftSnapshotBuilder<Types> for Builder {
    type SnapshotData = Arc<State>;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        let Self(machine, state) = self;
        machine.save(state).await?;
        Ok(Snapshot { meta: machine.meta.clone(), snapshot: Arc::clone(state) })
    }
}
