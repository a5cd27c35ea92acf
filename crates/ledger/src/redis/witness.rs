//! Notices that Redis has lost what it acknowledged.
//!
//! Each run of the script that writes also counts up a *mark*, which belongs to this node alone and lies in the same
//! slot. A mark that is lower than it was heard to be shows a loss, and no other node's writes can hide that.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use foldhash::HashMap;
use parking_lot::Mutex;
use redis::cluster_routing::Slot;
use serde::{Deserialize, Serialize};

use crate::{DAY_MS, Digest, Key, digest::unique, now_ms};

const FORMAT: &[u8] = b"pgmarks1";
/// A mark lasts this long in Redis, and is relied on for a day less.
pub(super) const MARK_MS: u64 = 3 * DAY_MS;
/// For each primary, since replies that come together may have run in any order.
const LATEST: usize = 3;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Mark {
    pub(super) key: Key,
    count: u64,
    at_ms: u64,
}

pub(super) struct Witness {
    name: Digest,
    /// Under no slot for a single Redis.
    marks: Mutex<HashMap<Option<Slot>, Mark>>,
    /// Those of the last process, which this one takes over as soon as it knows their slots.
    inherited: Mutex<Vec<Mark>>,
    /// With what it holds.
    file: Option<(PathBuf, Mutex<Vec<Mark>>)>,
}

impl Mark {
    /// What Redis must have, at least. 0 has the script write it anew.
    pub(super) fn heard(&self) -> u64 {
        if now_ms() < self.at_ms + MARK_MS - DAY_MS { self.count } else { 0 }
    }
}

impl Witness {
    pub(super) fn open(file: Option<&Path>) -> io::Result<Self> {
        let inherited = match file.map(|file| (file, fs::read(file))) {
            Some((file, Ok(bytes))) if !bytes.is_empty() => {
                let marks = bytes.strip_prefix(FORMAT).and_then(|body| rmp_serde::from_slice(body).ok());
                marks.ok_or_else(|| {
                    io::Error::other(format!("{} is in a format that this version cannot read", file.display()))
                })?
            }
            Some((_, Err(error))) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => Vec::new(),
        };
        let file = file.map(|file| (file.to_owned(), Mutex::default()));
        Ok(Self { name: unique(), marks: Mutex::default(), inherited: Mutex::new(inherited), file })
    }

    /// The one for a script on `tag`.
    pub(super) fn mark(&self, tag: Digest, is_cluster: bool) -> Mark {
        let new = || Mark { key: Key { tag, name: self.name }, count: 0, at_ms: 0 };
        let mut marks = self.marks.lock();
        marks.extend(self.inherited.lock().drain(..).map(|mark| (slot(mark.key.tag, is_cluster), mark)));
        *marks.entry(slot(tag, is_cluster)).or_insert_with(new)
    }

    /// Redis has answered that `mark` stands at `count`. Returns whether that is a loss.
    pub(super) fn hear(&self, mark: Mark, count: u64, is_cluster: bool) -> bool {
        let is_lost = count < mark.heard();
        let mut marks = self.marks.lock();
        let own = marks.get_mut(&slot(mark.key.tag, is_cluster)).filter(|own| own.key == mark.key);
        if let Some(own) = own.filter(|own| is_lost || count > own.heard()) {
            (own.count, own.at_ms) = (count, now_ms());
        }
        is_lost
    }

    pub(super) fn all(&self) -> Vec<Mark> {
        self.marks.lock().values().copied().collect()
    }

    /// For each primary, those that were last written there: if it has lost anything, it has lost one of these.
    pub(super) fn latest(&self, primaries: &HashMap<Slot, usize>) -> Vec<Mark> {
        let mut latest = HashMap::<_, Vec<Mark>>::default();
        for (slot, mark) in self.marks.lock().iter() {
            let own = latest.entry(slot.and_then(|slot| primaries.get(&slot))).or_default();
            own.insert(own.partition_point(|other| other.at_ms > mark.at_ms), *mark);
            own.truncate(LATEST);
        }
        latest.into_values().flatten().collect()
    }

    /// Leaves `marks` for the next process.
    pub(super) async fn save(&self, mut marks: Vec<Mark>) -> io::Result<()> {
        marks.sort_unstable_by_key(|mark| (mark.at_ms, mark.count));
        let Some((file, saved)) = self.file.as_ref().filter(|(_, saved)| *saved.lock() != marks) else { return Ok(()) };
        let (file, bytes) = (file.clone(), [FORMAT, &rmp_serde::to_vec(&marks).map_err(io::Error::other)?].concat());
        let write = move || {
            let draft = file.with_extension("new");
            fs::write(&draft, bytes)?;
            fs::File::open(&draft)?.sync_data()?;
            fs::rename(draft, file)
        };
        tokio::task::spawn_blocking(write).await?.map(|()| *saved.lock() = marks)
    }
}

fn slot(tag: Digest, is_cluster: bool) -> Option<Slot> {
    is_cluster.then(|| Slot::for_key(tag.as_str()))
}
