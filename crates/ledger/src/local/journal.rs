//! What lets the local ledger survive a kill: a snapshot, and the steps since it in a spool.
//! A step is handed to the operating system before it is answered.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    sync::Arc,
};

use parking_lot::Mutex;
use spool::{Position, Room, Spool};

use super::state::State;
use crate::{Mode, Step};

const FORMAT: &[u8] = b"pgledger1";
/// The journal is folded into the snapshot once it is longer than this and than the snapshot.
const COMPACT_BYTES: u64 = 4 << 20;

pub(super) struct Journal {
    spool: Arc<Spool>,
    folder: PathBuf,
}

impl Journal {
    pub(super) fn open(folder: &Path) -> io::Result<(Self, State)> {
        let journal = Self { spool: Spool::open(folder, u64::MAX)?, folder: folder.to_owned() };
        let (mut position, mut state): (Position, State) = match fs::read(journal.snapshot()) {
            Ok(bytes) => {
                let unreadable = || format!("{} is in a format that this version cannot read", folder.display());
                let body = bytes.strip_prefix(FORMAT).ok_or_else(|| io::Error::other(unreadable()))?;
                rmp_serde::from_slice(body).map_err(io::Error::other)?
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => Default::default(),
            Err(error) => return Err(error),
        };
        while position < journal.spool.end() {
            let batch = journal.spool.read(position, 1 << 20)?;
            for record in batch.records {
                let (mode, step, now): (Mode, Step, u64) = rmp_serde::from_slice(&record).map_err(io::Error::other)?;
                state.run(mode, &step, now);
            }
            position = batch.end;
        }
        journal.save(position, &state)?;
        Ok((journal, state))
    }

    pub(super) fn append(&self, mode: Mode, step: &Step, now: u64) -> io::Result<()> {
        let entry = rmp_serde::to_vec(&(mode, step, now)).map_err(io::Error::other)?;
        self.spool.write(self.spool.push(Room::Reserved, |buffer| buffer.extend(entry)).map_err(io::Error::other)?)
    }

    pub(super) fn compact_if_long(&self, state: &Mutex<State>) -> io::Result<()> {
        let length = self.spool.backlog();
        if length < COMPACT_BYTES || length < fs::metadata(self.snapshot())?.len() {
            return Ok(());
        }
        // Steps are appended under this lock, so the position and the copy agree.
        let (position, copy) = {
            let state = state.lock();
            (self.spool.end(), state.clone())
        };
        self.save(position, &copy)
    }

    fn save(&self, position: Position, state: &State) -> io::Result<()> {
        self.spool.sync(position)?;
        let draft = self.folder.join("snapshot.new");
        let mut file = File::create(&draft)?;
        file.write_all(FORMAT)?;
        file.write_all(&rmp_serde::to_vec(&(position, state)).map_err(io::Error::other)?)?;
        file.sync_all()?;
        fs::rename(draft, self.snapshot())?;
        File::open(&self.folder)?.sync_all()?;
        self.spool.acknowledge(position)
    }

    fn snapshot(&self) -> PathBuf {
        self.folder.join("snapshot")
    }
}
