//! The files of a spool. Each segment is named after the position of its first byte, and is deleted
//! once all of it is acknowledged. The file `cursor` holds the format and the acknowledged position.

use std::{
    collections::VecDeque,
    fs::{self, File, OpenOptions, TryLockError},
    io::{self, Read},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use bytes::Bytes;

use crate::Position;

const FORMAT: &[u8; 8] = b"pgspool1";
const SEGMENT_BYTES: u64 = 16 << 20;

struct Segment {
    start: Position,
    len: u64,
    file: Arc<File>,
}

impl Segment {
    fn end(&self) -> Position {
        self.start + self.len
    }
}

pub(crate) struct Segments {
    path: PathBuf,
    folder: Arc<File>,
    cursor: File,
    acknowledged: Position,
    end: Position,
    list: VecDeque<Segment>,
    /// False after opening: the last segment may end in half a frame, so it takes no more.
    appendable: bool,
}

/// The bytes of one segment from some position on.
pub(crate) struct Stretch {
    pub(crate) start: Position,
    pub(crate) len: u64,
    offset: u64,
    file: Arc<File>,
}

impl Stretch {
    pub(crate) fn read(&self, max_bytes: usize) -> io::Result<Bytes> {
        let mut bytes = vec![0; self.len.min(max_bytes as u64) as usize];
        self.file.read_exact_at(&mut bytes, self.offset)?;
        Ok(bytes.into())
    }
}

impl Segments {
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        fs::create_dir_all(path)?;
        let (cursor, acknowledged) = open_cursor(path)?;
        let mut list = Vec::new();
        for entry in fs::read_dir(path)? {
            let entry = entry?;
            let name = entry.file_name();
            let start = name.to_str().and_then(|name| name.strip_suffix(".segment")?.parse().ok());
            if let Some(start) = start {
                let file = File::open(entry.path())?;
                // A killed process may have left it written and not synced.
                file.sync_data()?;
                list.push(Segment { start, len: file.metadata()?.len(), file: Arc::new(file) });
            }
        }
        list.sort_by_key(|segment| segment.start);
        Ok(Self {
            path: path.to_owned(),
            folder: Arc::new(File::open(path)?),
            cursor,
            acknowledged,
            end: list.last().map_or(0, Segment::end).max(acknowledged),
            list: list.into(),
            appendable: false,
        })
    }

    pub(crate) fn end(&self) -> Position {
        self.end
    }

    pub(crate) fn acknowledged(&self) -> Position {
        self.acknowledged
    }

    pub(crate) fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        if !self.appendable || self.list.back().is_none_or(|last| last.len >= SEGMENT_BYTES) {
            self.list.pop_back_if(|last| last.start == self.end);
            let file =
                OpenOptions::new().read(true).write(true).create(true).truncate(true).open(self.file(self.end))?;
            self.list.push_back(Segment { start: self.end, len: 0, file: Arc::new(file) });
            self.appendable = true;
        }
        if let Some(last) = self.list.back_mut() {
            last.file.write_all_at(bytes, last.len)?;
            last.len += bytes.len() as u64;
            self.end = last.end();
        }
        Ok(())
    }

    /// The files to sync for everything after `synced` to be on disk, with the folder if one is new.
    pub(crate) fn dirty_since(&self, synced: Position) -> Vec<Arc<File>> {
        let dirty = self.list.iter().filter(|segment| segment.end() > synced);
        let folder = dirty.clone().any(|segment| segment.start >= synced).then_some(&self.folder);
        dirty.map(|segment| &segment.file).chain(folder).cloned().collect()
    }

    pub(crate) fn stretch(&self, from: Position) -> Option<Stretch> {
        let segment = self.list.iter().find(|segment| segment.len > 0 && segment.end() > from)?;
        let start = from.max(segment.start);
        Some(Stretch {
            start,
            len: segment.end() - start,
            offset: start - segment.start,
            file: Arc::clone(&segment.file),
        })
    }

    pub(crate) fn acknowledge(&mut self, position: Position) -> io::Result<()> {
        self.acknowledged = position.clamp(self.acknowledged, self.end);
        self.cursor.write_all_at(&self.acknowledged.to_le_bytes(), FORMAT.len() as u64)
    }

    /// A segment that is all acknowledged, for the caller to delete. The last one stays: it carries the end position
    /// over a crash that loses the cursor.
    pub(crate) fn take_spent(&mut self) -> Option<PathBuf> {
        let has_more = self.list.len() > 1;
        let spent = self.list.pop_front_if(|first| has_more && first.end() <= self.acknowledged)?;
        Some(self.file(spent.start))
    }

    fn file(&self, start: Position) -> PathBuf {
        self.path.join(format!("{start:020}.segment"))
    }
}

fn open_cursor(folder: &Path) -> io::Result<(File, Position)> {
    let mut cursor =
        OpenOptions::new().read(true).write(true).create(true).truncate(false).open(folder.join("cursor"))?;
    cursor.try_lock().map_err(|error| match error {
        TryLockError::WouldBlock => io::Error::other(format!("another process is using {}", folder.display())),
        TryLockError::Error(error) => error,
    })?;
    let mut held = Vec::new();
    cursor.read_to_end(&mut held)?;
    if held.is_empty() {
        cursor.write_all_at(&[*FORMAT, [0; 8]].concat(), 0)?;
        cursor.sync_data()?;
        return Ok((cursor, 0));
    }
    match held.strip_prefix(FORMAT).and_then(|rest| rest.try_into().ok()) {
        Some(position) => Ok((cursor, Position::from_le_bytes(position))),
        None => Err(io::Error::other(format!("{} is in a format that this version cannot read", folder.display()))),
    }
}
