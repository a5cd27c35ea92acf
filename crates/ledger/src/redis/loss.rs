//! What all nodes know of lost writes. Whoever notices a loss says so in Redis, where it stands until it is acknowledged.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use foldhash::HashMap;
use futures_util::future::try_join_all;
use indexmap::IndexSet;
use parking_lot::Mutex;
use redis::{Value, cluster_routing::Slot};

use super::{connection::Link, script};
use crate::{DAY_MS, Digest, Error, Key, Mode, Op, Step, digest::unique};

const LOOK_EVERY: Duration = Duration::from_millis(200);
/// After another server has taken over, nothing is spent for this long, in which every node looks at its marks.
const QUARANTINE: Duration = Duration::from_secs(1);
const LOST: &str = "lost";
const ACKNOWLEDGED: &str = "acknowledged";

#[derive(Default)]
pub(super) struct Loss {
    /// How many this node has noticed, and how many of those it has told Redis of.
    noticed: AtomicU64,
    told: AtomicU64,
    /// What Redis last said.
    stands: AtomicBool,
    has_looked: AtomicBool,
    must_look_at_all: AtomicBool,
    /// Steps that were made before this time spend nothing.
    distrusted_until: Mutex<Option<Instant>>,
    looking: tokio::sync::Mutex<()>,
}

impl Loss {
    pub(super) fn is_open(&self) -> bool {
        self.noticed.load(SeqCst) > self.told.load(SeqCst) || self.stands.load(SeqCst)
    }

    /// Whether a step that was made at `made` was made knowing of any loss.
    pub(super) fn trusts(&self, made: Instant) -> bool {
        self.has_looked.load(SeqCst) && self.distrusted_until.lock().is_none_or(|until| until <= made)
    }

    pub(super) fn notice(&self) {
        self.noticed.fetch_add(1, SeqCst);
        self.suspect(Duration::ZERO);
    }

    pub(super) fn meet_another_server(&self) {
        self.suspect(QUARANTINE);
    }

    /// Other sentinels may name the old primary for a little longer.
    pub(super) fn hear_of_fail_over(&self) {
        self.suspect(3 * QUARANTINE);
    }

    fn suspect(&self, pause: Duration) {
        self.must_look_at_all.store(true, SeqCst);
        let mut until = self.distrusted_until.lock();
        *until = (*until).max(Some(Instant::now() + pause));
    }
}

/// Also keeps readiness true on an idle link. Never returns.
pub(super) async fn look_forever(link: Arc<Link>) {
    loop {
        look(&link).await.ok();
        tokio::time::sleep(LOOK_EVERY).await;
    }
}

pub(super) async fn look(link: &Link) -> Result<(), Error> {
    let (Link { loss, witness, .. }, _alone) = (link, link.loss.looking.lock().await);
    let is_cluster = link.connect().await?;
    witness.mark(roster().tag, is_cluster);
    let primaries = if is_cluster { primaries(link).await? } else { HashMap::default() };
    let is_thorough = loss.must_look_at_all.swap(false, SeqCst);
    let marks = if is_thorough { witness.all() } else { witness.latest(&primaries) };
    for some in marks.chunks(64) {
        let looked = try_join_all(some.iter().map(|&mark| script::look_at(link, mark))).await;
        looked.inspect_err(|_| _ = loss.must_look_at_all.fetch_or(is_thorough, SeqCst))?;
    }
    let noticed = loss.noticed.load(SeqCst);
    if noticed > loss.told.load(SeqCst) {
        say(link, LOST).await?;
    }
    loss.stands.store(super::roster(link, &roster(), 0).await?.first().is_some_and(|latest| latest == LOST), SeqCst);
    loss.told.store(noticed, SeqCst);
    loss.has_looked.store(true, SeqCst);
    let marks = witness.latest(&primaries);
    // Marks that are saved before their loss is told would hide it from the next process.
    if noticed == loss.noticed.load(SeqCst) {
        witness.save(marks).await.ok();
    }
    Ok(())
}

/// For each slot, a number that stands for its primary.
async fn primaries(link: &Link) -> Result<HashMap<Slot, usize>, Error> {
    let ranges: Vec<Vec<Value>> = super::query(link, redis::cmd("CLUSTER").arg("SLOTS")).await?;
    let (mut known, mut primaries) = (IndexSet::new(), HashMap::default());
    for range in ranges {
        if let [Value::Int(first), Value::Int(last), primary, ..] = range.as_slice() {
            let (number, _) = known.insert_full(format!("{primary:?}"));
            primaries.extend((*first..=*last).filter_map(|slot| Some((Slot::new(slot.try_into().ok()?)?, number))));
        }
    }
    Ok(primaries)
}

pub(super) async fn acknowledge(link: &Link) -> Result<(), Error> {
    look(link).await?;
    // Of two words in one millisecond, the loss would stand.
    tokio::time::sleep(Duration::from_millis(2)).await;
    say(link, ACKNOWLEDGED).await?;
    look(link).await
}

async fn say(link: &Link, word: &str) -> Result<(), Error> {
    let step = Step { id: unique(), ops: vec![(roster(), Op::Enrol { member: word.into(), keep_ms: 3650 * DAY_MS })] };
    script::run(link, &[(Mode::Apply, &step)]).await.map(drop)
}

fn roster() -> Key {
    Key { tag: Digest::of(&[]), name: Digest::of(&["loss"]) }
}
