//! Records on their way to the control plane.

use std::{io, pin::Pin, sync::Arc, time::Duration};

use api::{Decision, Record, record::Event};
use foldhash::HashMap;
use parking_lot::Mutex;
use prost::Message;
use spool::{Room, Spool};

/// While the spool is backed up, this is the rate at which one caller's refusals get records.
const COUNT_FOR: Duration = Duration::from_secs(10);

pub(crate) struct Spooled {
    spool: Arc<Spool>,
    /// Past this backlog refusals are only counted, so that no caller can fill the spool with them.
    crowded: u64,
    /// The first of each kind, under its tenant, user and code.
    counted: Mutex<HashMap<[String; 3], Decision>>,
}

impl Spooled {
    pub(crate) fn new(spool: Arc<Spool>, capacity: u64) -> Self {
        Self { spool, crowded: capacity / 4, counted: Mutex::default() }
    }

    /// Never returns.
    pub(crate) async fn record_counts_forever(&self) {
        loop {
            tokio::time::sleep(COUNT_FOR).await;
            self.record_counts();
        }
    }

    /// Those that would take the room of calls that run go on counting.
    pub(crate) fn record_counts(&self) {
        self.counted.lock().retain(|_, first| {
            self.spool.backlog() > 2 * self.crowded
                || self.push(Room::Ordinary, &Record { event: Some(Event::Decision(first.clone())) }).is_err()
        });
    }

    fn push(&self, room: Room, record: &Record) -> io::Result<u64> {
        self.spool.push(room, |buffer| record.encode_raw(buffer)).map_err(io::Error::other)
    }
}

impl engine::Records for Spooled {
    fn keep(&self, record: &Record) -> io::Result<u64> {
        match &record.event {
            Some(Event::Decision(refusal))
                if !refusal.code.is_empty() && !refusal.observed && self.spool.backlog() > self.crowded =>
            {
                let kind = [&refusal.tenant, &refusal.user, &refusal.code].map(String::clone);
                let first = || Decision { arguments: String::new(), ..refusal.clone() };
                self.counted.lock().entry(kind).and_modify(|first| first.repeats += 1).or_insert_with(first);
                Ok(0)
            }
            Some(Event::Outcome(_)) => self.push(Room::Reserved, record),
            _ => self.push(Room::Ordinary, record),
        }
    }

    fn write(&self, position: u64) -> io::Result<()> {
        self.spool.write(position)
    }

    fn sync(&self, position: u64) -> Pin<Box<dyn Future<Output = io::Result<()>> + Send + '_>> {
        Box::pin(self.spool.synced(position))
    }
}
