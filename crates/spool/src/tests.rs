use std::{fs, path::PathBuf};

use super::*;

fn push(spool: &Spool, record: &[u8]) -> Position {
    spool.push(Room::Ordinary, |buffer| buffer.extend(record)).unwrap()
}

fn drain(spool: &Spool, max_bytes: usize) -> Vec<Bytes> {
    let (mut records, mut from) = (Vec::new(), spool.acknowledged());
    while from < spool.end() {
        let batch = spool.read(from, max_bytes).unwrap();
        records.extend(batch.records);
        from = batch.end;
    }
    records
}

fn segments(folder: &Path) -> Vec<PathBuf> {
    let files = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    files.filter(|path| path.extension().is_some()).collect()
}

#[test]
fn unacknowledged_records_come_back_after_reopening() {
    let folder = tempfile::tempdir().unwrap();
    let spool = Spool::open(folder.path(), 1 << 20).unwrap();
    let first = push(&spool, b"one");
    spool.write(push(&spool, b"two")).unwrap();
    spool.acknowledge(first).unwrap();
    drop(spool);

    let spool = Spool::open(folder.path(), 1 << 20).unwrap();
    push(&spool, b"three");
    assert_eq!(drain(&spool, 1), ["two", "three"]);
}

#[test]
fn damage_anywhere_costs_only_the_record_it_hits() {
    let records: [&[u8]; 3] = [b"first", b"the second", b"third"];
    let original = tempfile::tempdir().unwrap();
    let spool = Spool::open(original.path(), 1 << 20).unwrap();
    let ends = records.map(|record| push(&spool, record));
    drop(spool);
    let segment = segments(original.path()).remove(0);
    let whole = fs::read(&segment).unwrap();

    for at in 0..whole.len() {
        let hit = ends.iter().position(|&end| (at as u64) < end).unwrap();
        let mut flipped = whole.clone();
        flipped[at] ^= 0x55;
        fs::write(&segment, flipped).unwrap();
        let mut expected = records.to_vec();
        expected.remove(hit);
        for max_bytes in [1, 20, 1000] {
            assert_eq!(drain(&Spool::open(original.path(), 1 << 20).unwrap(), max_bytes), expected, "byte {at}");
        }
        fs::write(&segment, &whole[..at]).unwrap();
        assert_eq!(drain(&Spool::open(original.path(), 1 << 20).unwrap(), 1000), records[..hit], "cut at {at}");
    }
}

#[test]
fn a_full_spool_keeps_room_for_reserved_records_and_recovers() {
    let folder = tempfile::tempdir().unwrap();
    let spool = Spool::open(folder.path(), 1600).unwrap();
    let record = |buffer: &mut Vec<u8>| buffer.extend([7; 88]);
    let taken = (0..100).take_while(|_| spool.push(Room::Ordinary, record).is_ok()).count();
    assert_eq!(taken, 15);
    assert!(spool.push(Room::Reserved, record).is_ok());
    assert!(spool.push(Room::Reserved, record).is_err());

    spool.acknowledge(spool.read(0, 200).unwrap().end).unwrap();
    assert!(spool.push(Room::Ordinary, record).is_ok());
}

#[test]
fn acknowledged_segments_are_deleted() {
    let folder = tempfile::tempdir().unwrap();
    let spool = Spool::open(folder.path(), 1 << 30).unwrap();
    for _ in 0..5 {
        spool.write(push(&spool, &vec![1; 9 << 20])).unwrap();
    }
    assert_eq!(segments(folder.path()).len(), 3);
    assert_eq!(drain(&spool, 1 << 20).len(), 5);
    spool.acknowledge(spool.end()).unwrap();
    assert!((0..1000).any(|_| (std::thread::sleep(SYNC_EVERY), segments(folder.path()).len() == 1).1));
}

#[test]
fn a_second_user_and_a_newer_format_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let spool = Spool::open(folder.path(), 1000).unwrap();
    assert!(Spool::open(folder.path(), 1000).err().unwrap().to_string().contains("another process"));
    drop(spool);
    fs::write(folder.path().join("cursor"), b"pgspool2\0\0\0\0\0\0\0\0").unwrap();
    assert!(Spool::open(folder.path(), 1000).err().unwrap().to_string().contains("format"));
}
