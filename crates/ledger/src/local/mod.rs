//! The ledger in this process.

mod bucket;
mod claim;
mod conversation;
mod counter;
mod journal;
mod pool;
mod state;

use std::{
    io,
    path::Path,
    sync::{Arc, Weak},
    thread,
    time::Duration,
};

use journal::Journal;
use parking_lot::Mutex;
use state::State;

use crate::{Answer, Clock, Error, Key, Mode, Step, mail::Inbox};

pub(crate) struct Local {
    state: Mutex<State>,
    journal: Option<Journal>,
    clock: Clock,
    inbox: Arc<Inbox>,
}

impl Local {
    pub(crate) fn open(folder: Option<&Path>, clock: Option<Clock>, inbox: Arc<Inbox>) -> io::Result<Arc<Self>> {
        let (journal, state) = folder.map(Journal::open).transpose()?.unzip();
        let clock = clock.unwrap_or_else(|| Arc::new(crate::now_ms));
        let local = Arc::new(Self { state: Mutex::new(state.unwrap_or_default()), journal, clock, inbox });
        if local.journal.is_some() {
            let weak = Arc::downgrade(&local);
            thread::Builder::new().name("ledger-compact".into()).spawn(move || keep_compact(&weak))?;
        }
        Ok(local)
    }

    pub(crate) fn scratch(earlier: Option<&Self>, clock: Clock, inbox: Arc<Inbox>) -> Self {
        let state = earlier.map(|earlier| earlier.state.lock().clone()).unwrap_or_default();
        Self { state: Mutex::new(state), journal: None, clock, inbox }
    }

    pub(crate) fn run(&self, mode: Mode, step: &Step) -> Answer {
        let mut state = self.state.lock();
        let now = (self.clock)();
        let (verdict, changed) = state.run(mode, step, now);
        state.mail.drain(..).for_each(|message| self.inbox.deliver(&message));
        if let Some(journal) = self.journal.as_ref().filter(|_| changed)
            && let Err(error) = journal.append(mode, step, now)
        {
            // The entry may still reach the disk later, so its undo follows it there.
            state.run(Mode::Undo, step, now);
            journal.append(Mode::Undo, step, now).ok();
            return Err(Error::Unavailable(format!("cannot write the ledger's journal: {error}")));
        }
        Ok((verdict, state.stamp(now)))
    }

    pub(crate) fn result(&self, key: &Key) -> Option<String> {
        self.state.lock().result(key)
    }

    pub(crate) fn roster(&self, key: &Key, since_ms: u64) -> Vec<String> {
        self.state.lock().roster(key, since_ms)
    }
}

fn keep_compact(local: &Weak<Local>) {
    loop {
        thread::sleep(Duration::from_secs(1));
        let Some(local) = local.upgrade() else { return };
        if let Some(Err(error)) = local.journal.as_ref().map(|journal| journal.compact_if_long(&local.state)) {
            tracing::error!(%error, "cannot compact the ledger's journal");
        }
    }
}
