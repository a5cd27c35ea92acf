use std::{fmt::Debug, io, ops::RangeBounds};

use openraft::{
    LogState, RaftLogReader, RaftTypeConfig,
    storage::{IOFlushed, RaftLogStorage},
    type_config::alias::{LogIdOf, VoteOf},
};
use redb::ReadableTable;

use super::{
    Types,
    disk::{Disk, LOG, put},
};

type Entry = <Types as RaftTypeConfig>::Entry;

impl RaftLogReader<Types> for Disk {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<Entry>> {
        self.read(|transaction| {
            let (log, range) =
                (transaction.open_table(LOG)?, (range.start_bound().cloned(), range.end_bound().cloned()));
            log.range(range)?.map(|row| Ok(serde_json::from_slice(row?.1.value())?)).collect()
        })
    }

    async fn read_vote(&mut self) -> io::Result<Option<VoteOf<Types>>> {
        self.get("vote")
    }
}

impl RaftLogStorage<Types> for Disk {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let last: Option<Entry> = self.read(|transaction| {
            Ok(transaction.open_table(LOG)?.last()?.map(|row| serde_json::from_slice(row.1.value())).transpose()?)
        })?;
        let last_purged_log_id = self.get("purged")?;
        Ok(LogState { last_purged_log_id, last_log_id: last.map(|entry| entry.log_id).or(last_purged_log_id) })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &VoteOf<Types>) -> io::Result<()> {
        self.set("vote", vote).await
    }

    /// Kept so that a node which restarts without a quorum still knows every halt that it knew.
    async fn save_committed(&mut self, committed: Option<LogIdOf<Types>>) -> io::Result<()> {
        self.set("committed", &committed).await
    }

    async fn read_committed(&mut self) -> io::Result<Option<LogIdOf<Types>>> {
        self.get("committed").map(Option::flatten)
    }

    async fn append<I: IntoIterator<Item = Entry> + Send>(
        &mut self,
        entries: I,
        flushed: IOFlushed<Types>,
    ) -> io::Result<()> {
        let rows = entries
            .into_iter()
            .map(|entry| Ok((entry.log_id.index, serde_json::to_vec(&entry)?)))
            .collect::<io::Result<Vec<_>>>()?;
        let written = self.write(move |transaction| {
            let mut log = transaction.open_table(LOG)?;
            Ok(rows.iter().try_for_each(|(index, json)| log.insert(index, json.as_slice()).map(drop))?)
        });
        written.await.map(|()| flushed.io_completed(Ok(())))
    }

    async fn truncate_after(&mut self, last: Option<LogIdOf<Types>>) -> io::Result<()> {
        let from = last.map_or(0, |last| last.index + 1);
        self.write(move |transaction| Ok(transaction.open_table(LOG)?.retain_in(from.., |_, _| false)?)).await
    }

    async fn purge(&mut self, last: LogIdOf<Types>) -> io::Result<()> {
        self.write(move |transaction| {
            put(transaction, "purged", &serde_json::to_vec(&last)?)?;
            Ok(transaction.open_table(LOG)?.retain_in(..=last.index, |_, _| false)?)
        })
        .await
    }
}
