//! Failed authentication, which anybody can cause, and so must not be able to fill a spool with.

use crate::{Door, Engine};
use api::{Entry, record::Event};
use foldhash::HashMap;
use parking_lot::Mutex;

use crate::entries::new;

/// Between two takings of the counts: how many failures get records, and how many addresses get counts.
const MAX_RECORDED: usize = 20;
const MAX_ADDRESSES: usize = 20;

#[derive(Default)]
pub struct Strangers(Mutex<(usize, HashMap<String, Entry>)>);

impl Strangers {
    /// Returns an entry to record now, unless this failure was only counted.
    pub fn note(&self, door: &str, address: &str, why: &str) -> Option<Entry> {
        let entry = |address: &str| {
            let text = content::Masker::default().excerpt(why, 500).0.into_owned();
            Entry { door: door.into(), address: address.into(), text, ..new("unauthenticated") }
        };
        let (recorded, counted) = &mut *self.0.lock();
        if *recorded < MAX_RECORDED {
            *recorded += 1;
            return Some(entry(address));
        }
        let address = if counted.len() < MAX_ADDRESSES || counted.contains_key(address) { address } else { "others" };
        counted.entry(address.into()).and_modify(|first| first.repeats += 1).or_insert_with(|| entry(address));
        None
    }

    pub fn take_counts(&self) -> impl Iterator<Item = Entry> + use<> {
        std::mem::take(&mut *self.0.lock()).1.into_values()
    }
}

impl Engine {
    /// Records a request that is turned away before it has a caller.
    pub fn turn_away(&self, door: Door, address: &str, why: &str) {
        self.telemetry.unidentified(door);
        self.strangers.note(door.name(), address, why).map(|entry| self.records.keep(Event::Entry(entry)));
    }

    /// Records the failures of authentication that have only been counted.
    pub fn record_counts(&self) {
        self.strangers.take_counts().for_each(|entry| _ = self.records.keep(Event::Entry(entry)));
    }
}
