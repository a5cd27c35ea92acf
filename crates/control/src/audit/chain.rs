//! What makes the store show tampering. The records that are stored together are a batch, whose link signs their digest
//! and the link before it. A part's head signs its last link. An old head that is put back is still signed, so each
//! control node also keeps, on its own disk, how many links it has added.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use identity::{Root, Sealed};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::store::{Link, Part, Row};

/// How many links a control node has added to each part.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Anchors {
    pub(super) writer: String,
    pub(super) links: BTreeMap<i64, u64>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Head {
    part: i64,
    /// The number and the signature of the last link.
    pub(super) last: (i64, Vec<u8>),
    /// The same of the last that retention has dropped.
    pub(super) expired: (i64, Vec<u8>),
    /// How many links each control node has added.
    pub(super) writers: BTreeMap<String, u64>,
    /// A node found the head forged or put back, and went on from it. No later link makes that good.
    pub(super) was_cut: bool,
}

impl Sealed for Head {
    const KIND: &str = "head";
}

/// A hash of rows that does not depend on their order. Without the key, nobody can tell what a row adds to it.
#[derive(Clone, Copy)]
pub(super) struct Sum {
    pub(super) records: i64,
    pub(super) from_us: i64,
    pub(super) to_us: i64,
    lanes: [u128; 2],
}

pub(crate) struct Chains {
    root: Arc<Root>,
    key: [u8; 32],
    file: PathBuf,
    anchors: Mutex<Anchors>,
    /// The parts that are known to be ready for records.
    pub(super) open: Mutex<BTreeSet<Part>>,
}

impl Default for Sum {
    fn default() -> Self {
        Self { records: 0, from_us: i64::MAX, to_us: i64::MIN, lanes: [0; 2] }
    }
}

impl Sum {
    pub(super) fn digest(&self) -> Vec<u8> {
        blake3::hash(self.lanes.map(u128::to_le_bytes).as_flattened()).as_bytes().into()
    }
}

impl Chains {
    pub(super) fn open(data: &Path, root: Arc<Root>) -> Self {
        let file = data.join("audit-anchors.json");
        let saved = fs::read(&file).ok().and_then(|json| serde_json::from_slice(&json).ok());
        let anchors =
            saved.unwrap_or_else(|| Anchors { writer: format!("{:016x}", fastrand::u64(..)), links: BTreeMap::new() });
        Self { key: root.audit_key(), root, file, anchors: Mutex::new(anchors), open: Mutex::default() }
    }

    pub(crate) fn anchors(&self) -> Anchors {
        self.anchors.lock().clone()
    }

    /// `scratch` saves allocating for each row.
    pub(super) fn add(&self, sum: &mut Sum, row: &Row, scratch: &mut Vec<u8>) {
        scratch.clear();
        row.fields(|field| {
            scratch.extend(field.map_or(u32::MAX, |bytes| bytes.len() as u32).to_le_bytes());
            scratch.extend_from_slice(field.unwrap_or_default());
        });
        let hash = blake3::keyed_hash(&self.key, scratch);
        for (lane, bytes) in sum.lanes.iter_mut().zip(hash.as_bytes().as_chunks().0) {
            *lane = lane.wrapping_add(u128::from_le_bytes(*bytes));
        }
        (sum.records, sum.from_us, sum.to_us) = (sum.records + 1, sum.from_us.min(row.at_us), sum.to_us.max(row.at_us));
    }

    pub(super) fn first_head(&self, part: Part) -> String {
        self.root.seal(&Head { part: part.0, ..Head::default() })
    }

    /// `None` unless Pawlgate signed it for this part.
    pub(super) fn read_head(&self, part: Part, head: &str) -> Option<Head> {
        self.root.open::<Head>(head.as_bytes()).filter(|head| head.part == part.0)
    }

    /// The next link and head of `part`, and this node's count of its links with that one.
    pub(super) fn extend(&self, part: Part, head: &str, batch: i64, sum: &Sum) -> (Link, String, u64) {
        let (mut head, anchors) = (self.read_or_mend(part, head), self.anchors.lock());
        let (own, anchored) = (
            head.writers.entry(anchors.writer.clone()).or_default(),
            anchors.links.get(&part.0).copied().unwrap_or_default(),
        );
        head.was_cut |= *own < anchored;
        *own = anchored.max(*own) + 1;
        let (own, Sum { records, from_us, to_us, .. }) = (*own, *sum);
        let mut link = Link {
            number: head.last.0 + 1,
            batch,
            records,
            from_us,
            to_us,
            digest: sum.digest(),
            signature: Vec::new(),
        };
        link.signature = self.sign(part, &link, &head.last.1);
        head.last = (link.number, link.signature.clone());
        (link, self.root.seal(&head), own)
    }

    pub(super) fn expire(&self, part: Part, head: &str) -> String {
        let head = self.read_or_mend(part, head);
        self.root.seal(&Head { expired: head.last.clone(), was_cut: false, ..head })
    }

    pub(super) fn sign(&self, part: Part, link: &Link, previous: &[u8]) -> Vec<u8> {
        let numbers = [part.0, link.number, link.batch, link.records, link.from_us, link.to_us].map(i64::to_le_bytes);
        let mut hasher = blake3::Hasher::new_keyed(&self.key);
        hasher
            .update(b"link")
            .update(numbers.as_flattened())
            .update(blake3::hash(&link.digest).as_bytes())
            .update(previous);
        hasher.finalize().as_bytes().into()
    }

    /// Saves the anchors as `change` leaves them. They need no sync: one that lags only proves less.
    pub(super) fn anchor(&self, change: impl FnOnce(&mut BTreeMap<i64, u64>)) {
        let (mut anchors, draft) = (self.anchors.lock(), self.file.with_extension("new"));
        change(&mut anchors.links);
        let saved = fs::write(&draft, serde_json::to_vec(&*anchors).unwrap_or_default())
            .and_then(|()| fs::rename(draft, &self.file));
        saved.unwrap_or_else(|error| tracing::error!(%error, "cannot save the anchors of the audit chain"));
    }

    pub(super) fn forget_open_parts(&self) {
        self.open.lock().clear();
    }

    /// Records must go on being stored, whatever was done to the head.
    fn read_or_mend(&self, part: Part, head: &str) -> Head {
        self.read_head(part, head).unwrap_or_else(|| Head { part: part.0, was_cut: true, ..Head::default() })
    }
}
