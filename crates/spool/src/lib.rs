//! A bounded, acknowledged queue on disk.
//!
//! A record passes three marks. *Pushed*, it is in memory. *Written*, it survives a kill of the
//! process. *Synced*, it survives the machine. A background thread moves everything to the last mark
//! every [`SYNC_EVERY`]; a caller that cannot wait so long asks for the mark it needs, and shares
//! the system call with whoever pushed before it.
//!
//! Delivery is at least once: after a crash, records may be read again that were acknowledged.

mod frame;
mod run;
mod segments;
#[cfg(test)]
mod tests;

use std::{
    io,
    path::Path,
    sync::{Arc, Weak},
    thread,
    time::Duration,
};

use bytes::Bytes;
use parking_lot::Mutex;
pub use run::Run;
use segments::Segments;
use tokio::sync::Notify;

/// Half of the 100 ms within which a record is promised to be on disk.
pub const SYNC_EVERY: Duration = Duration::from_millis(50);

/// A place in the queue: the number of bytes ever pushed before it.
pub type Position = u64;

#[derive(Debug, thiserror::Error)]
#[error("the spool is full")]
pub struct Full;

/// How much of the capacity a record may use.
#[derive(Clone, Copy)]
pub enum Room {
    /// Fifteen sixteenths.
    Ordinary,
    /// All of it: for records that complete earlier ones.
    Reserved,
}

pub struct Batch {
    pub records: Vec<Bytes>,
    /// Where to read next, and what to acknowledge.
    pub end: Position,
}

pub struct Spool {
    capacity: u64,
    state: Mutex<State>,
    /// Held for the length of a sync, so that concurrent callers share one.
    synced: Mutex<Position>,
    pushed: Notify,
}

struct State {
    segments: Segments,
    unwritten: Vec<u8>,
}

impl State {
    fn end(&self) -> Position {
        self.segments.end() + self.unwritten.len() as u64
    }
}

impl Spool {
    /// Opens or creates the spool in `folder`. It holds at most `capacity` unacknowledged bytes.
    pub fn open(folder: &Path, capacity: u64) -> io::Result<Arc<Self>> {
        let segments = Segments::open(folder)?;
        let spool = Arc::new(Self {
            capacity,
            synced: Mutex::new(segments.end()),
            state: Mutex::new(State { segments, unwritten: Vec::new() }),
            pushed: Notify::new(),
        });
        let weak = Arc::downgrade(&spool);
        thread::Builder::new().name("spool-sync".into()).spawn(move || keep_synced(&weak))?;
        Ok(spool)
    }

    /// Appends the record that `encode` writes, and returns the position after it.
    pub fn push(&self, room: Room, encode: impl FnOnce(&mut Vec<u8>)) -> Result<Position, Full> {
        let limit = match room {
            Room::Ordinary => self.capacity - self.capacity / 16,
            Room::Reserved => self.capacity,
        };
        let mut state = self.state.lock();
        let before = state.unwritten.len();
        frame::append(&mut state.unwritten, encode);
        let end = state.end();
        if end - state.segments.acknowledged() > limit {
            state.unwritten.truncate(before);
            return Err(Full);
        }
        drop(state);
        self.pushed.notify_one();
        Ok(end)
    }

    /// Hands everything before `position` to the operating system. After an error the records stay
    /// in memory, and the next write tries them again.
    pub fn write(&self, position: Position) -> io::Result<()> {
        let state = &mut *self.state.lock();
        if state.segments.end() < position {
            state.segments.append(&state.unwritten)?;
            state.unwritten.clear();
            state.unwritten.shrink_to(1 << 20);
        }
        Ok(())
    }

    /// Blocks until everything before `position` is on disk.
    pub fn sync(&self, position: Position) -> io::Result<()> {
        let mut synced = self.synced.lock();
        if *synced < position {
            self.write(self.end())?;
            let (dirty, end) = {
                let state = self.state.lock();
                (state.segments.dirty_since(*synced), state.segments.end())
            };
            dirty.iter().try_for_each(|file| file.sync_data())?;
            *synced = end;
        }
        Ok(())
    }

    /// [`Self::sync`], off the async workers.
    pub async fn synced(self: &Arc<Self>, position: Position) -> io::Result<()> {
        let spool = Arc::clone(self);
        tokio::task::spawn_blocking(move || spool.sync(position)).await?
    }

    /// Reads records from `from` on: about `max_bytes` of them, and at least one if there is one.
    /// Damaged stretches are logged and passed over.
    pub fn read(&self, from: Position, max_bytes: usize) -> io::Result<Batch> {
        self.write(self.end())?;
        let Some(stretch) = self.state.lock().segments.stretch(from) else {
            return Ok(Batch { records: Vec::new(), end: from });
        };
        let mut wanted = max_bytes.max(frame::HEADER);
        loop {
            let bytes = stretch.read(wanted)?;
            let is_all = bytes.len() as u64 == stretch.len;
            let scan = frame::scan(&bytes, is_all);
            if scan.damaged > 0 {
                tracing::error!(bytes = scan.damaged, "passed over a damaged stretch of the spool");
            }
            if scan.consumed > 0 {
                return Ok(Batch { records: scan.records, end: stretch.start + scan.consumed as u64 });
            }
            wanted = wanted.saturating_mul(2);
        }
    }

    /// Waits until there is something to read at `position`. For one reader at a time.
    pub async fn readable(&self, position: Position) {
        while self.end() <= position {
            self.pushed.notified().await;
        }
    }

    /// Gives up everything before `position`.
    pub fn acknowledge(&self, position: Position) -> io::Result<()> {
        self.state.lock().segments.acknowledge(position)
    }

    /// Deletes what is acknowledged. That can take a disk long, so no caller waits for it, and no lock is held.
    fn trim(&self) -> io::Result<()> {
        std::iter::from_fn(|| self.state.lock().segments.take_spent()).try_for_each(std::fs::remove_file)
    }

    pub fn acknowledged(&self) -> Position {
        self.state.lock().segments.acknowledged()
    }

    pub fn capacity(&self) -> u64 {
        self.capacity
    }

    /// How many bytes are not yet acknowledged.
    pub fn backlog(&self) -> u64 {
        let state = self.state.lock();
        state.end() - state.segments.acknowledged()
    }

    /// The position after the last record pushed.
    pub fn end(&self) -> Position {
        self.state.lock().end()
    }
}

impl Drop for Spool {
    fn drop(&mut self) {
        if let Err(error) = self.sync(self.end()).and(self.trim()) {
            tracing::error!(%error, "could not sync the spool as it closed");
        }
    }
}

fn keep_synced(spool: &Weak<Spool>) {
    let mut failing = false;
    loop {
        thread::sleep(SYNC_EVERY);
        let Some(spool) = spool.upgrade() else { return };
        // Even if the sync has failed, which may be for want of room.
        let result = spool.sync(spool.end()).and(spool.trim());
        match &result {
            Err(error) if !failing => tracing::error!(%error, "cannot write the spool"),
            Ok(()) if failing => tracing::info!("the spool can be written again"),
            _ => {}
        }
        failing = result.is_err();
    }
}
