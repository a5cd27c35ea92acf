//! Numbers the records of one process, so that a reader can tell a repeat and a gap. Positions would
//! not do: a machine that crashes gives out again those that it had not synced.

use std::{fs, io, path::Path, sync::Arc};

use parking_lot::Mutex;

use crate::{Full, Position, Room, Spool};

pub struct Run {
    pub spool: Arc<Spool>,
    /// Random, and never 0.
    pub id: u64,
    /// The run before this on the same spool, or 0.
    pub follows: u64,
    serial: Mutex<u64>,
}

impl Run {
    /// Opens the spool in `folder`, as [`Spool::open`] does.
    pub fn open(folder: &Path, capacity: u64) -> io::Result<Self> {
        let (spool, file) = (Spool::open(folder, capacity)?, folder.join("run"));
        let follows = fs::read_to_string(&file).ok().and_then(|id| id.parse().ok()).unwrap_or_default();
        let id = uuid::Uuid::now_v7().as_u64_pair().1;
        fs::write(file, id.to_string())?;
        Ok(Self { spool, id, follows, serial: Mutex::new(0) })
    }

    /// [`Spool::push`]. `encode` is given the record's number.
    pub fn push(&self, room: Room, encode: impl FnOnce(u64, &mut Vec<u8>)) -> Result<Position, Full> {
        let mut serial = self.serial.lock();
        self.spool.push(room, |buffer| encode(*serial, buffer)).inspect(|_| *serial += 1)
    }
}
