//! A record on disk: a marker, its length, its CRC-32, then its bytes.

use bytes::Bytes;

/// Where a reader finds its footing after damage. No UTF-8 text holds these bytes, so a caller's
/// arguments cannot pass for a frame.
const MARKER: [u8; 4] = [0xFF, 0xC0, b'p', b'g'];
pub(crate) const HEADER: usize = 12;

pub(crate) fn append(buffer: &mut Vec<u8>, encode: impl FnOnce(&mut Vec<u8>)) {
    let start = buffer.len();
    buffer.extend([0; HEADER]);
    encode(buffer);
    if let Some((header, record)) = buffer.get_mut(start..).and_then(<[u8]>::split_first_chunk_mut::<HEADER>) {
        let fields = [MARKER, (record.len() as u32).to_le_bytes(), crc32fast::hash(record).to_le_bytes()];
        header.copy_from_slice(fields.as_flattened());
    }
}

#[derive(Default)]
pub(crate) struct Scan {
    pub(crate) records: Vec<Bytes>,
    pub(crate) consumed: usize,
    pub(crate) damaged: usize,
}

/// Splits `bytes` into records. Unless they are all that their segment has, a frame that runs past
/// their end is left for the next read.
pub(crate) fn scan(bytes: &Bytes, is_all: bool) -> Scan {
    let mut scan = Scan::default();
    while let Some(rest) = bytes.get(scan.consumed..).filter(|rest| !rest.is_empty()) {
        match first(rest) {
            Frame::Whole(record) => {
                scan.records.push(bytes.slice_ref(record));
                scan.consumed += HEADER + record.len();
            }
            Frame::Cut if !is_all => break,
            Frame::Cut | Frame::Damaged => {
                // The end of a partial read may hold the first bytes of the next marker.
                let end = if is_all { rest.len() } else { rest.len() - MARKER.len() };
                let skipped = memchr::memmem::find_iter(rest, &MARKER).find(|&at| at > 0).unwrap_or(end);
                scan.consumed += skipped;
                scan.damaged += skipped;
            }
        }
    }
    scan
}

enum Frame<'a> {
    Whole(&'a [u8]),
    Cut,
    Damaged,
}

fn first(bytes: &[u8]) -> Frame<'_> {
    let Some(([marker, len, crc], _)) = bytes.as_chunks::<4>().0.split_first_chunk() else {
        return Frame::Cut;
    };
    if *marker != MARKER {
        return Frame::Damaged;
    }
    match bytes.get(HEADER..HEADER + u32::from_le_bytes(*len) as usize) {
        None => Frame::Cut,
        Some(record) if crc32fast::hash(record) == u32::from_le_bytes(*crc) => Frame::Whole(record),
        Some(_) => Frame::Damaged,
    }
}
