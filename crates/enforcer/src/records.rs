//! Records on their way to the control plane.

use std::{io, pin::Pin};

use api::now_us;
use api::{Decision, Milestone, Notice, Record, record::Event};
use foldhash::HashMap;
use parking_lot::Mutex;
use prost::Message;
use spool::{Room, Run};

pub(crate) struct Spooled {
    pub(crate) run: Run,
    /// Past this backlog refusals are only counted, so that no caller can fill the spool with them.
    crowded: u64,
    /// The first of each kind, under its tenant, user and code.
    counted: Mutex<HashMap<[String; 3], Decision>>,
}

impl Spooled {
    pub(crate) fn new(run: Run, capacity: u64) -> Self {
        let spooled = Self { run, crowded: capacity / 4, counted: Mutex::default() };
        spooled.mark(false);
        spooled
    }

    /// Records the beginning of the run, or its end.
    pub(crate) fn mark(&self, is_closing: bool) {
        let milestone = Event::Milestone(Milestone { at_us: now_us(), is_closing, follows: self.run.follows });
        self.push(Room::Reserved, milestone).and_then(|end| self.run.spool.write(end)).ok();
    }

    /// An alert that concerns no call.
    pub(crate) fn raise(&self, text: &str) {
        tracing::error!("{text}");
        self.push(Room::Reserved, Event::Notice(Notice { at_us: now_us(), text: text.into(), ..Notice::default() }))
            .ok();
    }

    /// Those that would take the room of calls that run go on counting.
    pub(crate) fn record_counts(&self) {
        self.counted.lock().retain(|_, first| {
            self.run.spool.backlog() > 2 * self.crowded
                || self.push(Room::Ordinary, Event::Decision(first.clone())).is_err()
        });
    }

    fn is_crowded(&self) -> bool {
        self.run.spool.backlog() > self.crowded
    }

    fn push(&self, room: Room, event: Event) -> io::Result<u64> {
        let mut record = Record { event: Some(event), run: self.run.id, serial: 0 };
        let encode = |serial, buffer: &mut Vec<u8>| {
            record.serial = serial;
            record.encode_raw(buffer);
        };
        self.run.push(room, encode).map_err(io::Error::other)
    }
}

impl engine::Records for Spooled {
    fn keep(&self, event: Event) -> io::Result<u64> {
        match event {
            Event::Decision(refusal) if !refusal.was_let_through() && self.is_crowded() => {
                let kind = [&refusal.tenant, &refusal.user, &refusal.code].map(String::clone);
                // Without its arguments, a replay can only take it as it was.
                let first = || Decision { arguments: String::new(), circumstantial: true, ..refusal };
                self.counted.lock().entry(kind).and_modify(|first| first.repeats += 1).or_insert_with(first);
                Ok(0)
            }
            Event::Entry(entry) if entry.kind != "resume" && self.is_crowded() => Err(io::Error::other(spool::Full)),
            Event::Outcome(mut outcome) => {
                // The room that is kept for outcomes is not for their results.
                if !outcome.result.is_empty()
                    && self.run.spool.backlog() + outcome.result.len() as u64 > 3 * self.crowded
                {
                    (outcome.result, outcome.result_form) = Default::default();
                }
                self.push(Room::Reserved, Event::Outcome(outcome))
            }
            event => self.push(Room::Ordinary, event),
        }
    }

    fn write(&self, position: u64) -> io::Result<()> {
        self.run.spool.write(position)
    }

    fn sync(&self, position: u64) -> Pin<Box<dyn Future<Output = io::Result<()>> + Send + '_>> {
        Box::pin(self.run.spool.synced(position))
    }
}
