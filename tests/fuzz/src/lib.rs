//! What must hold of each parser for any input. cargo-fuzz and a seeded test both call these.
#![expect(clippy::unwrap_used, reason = "here a panic is how to fail")]

use std::{fs, path::Path, sync::Arc};

use content::json::{self, Object};
use ledger::{Digest, Key, Ledger, Op, Span, Step, Verdict};
use serde_json::{Value, json};
use spool::{Room, Spool};
use upstream::Events;

/// A name, its check, and a good input to start from.
pub type Parser = (&'static str, fn(&[u8]), &'static str);

pub const PARSERS: [Parser; 5] = [
    (
        "json-rpc",
        json_rpc,
        r#"{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"a","arguments":{"b":[1,{"c":"\"}\\"}],"\u00e9":-1.5e3},"_meta":{"d":{"e":null}}}}"#,
    ),
    ("sse", sse, "\u{feff}: hello\r\nid: 1\r\ndata: {\"a\":\r\ndata: 1}\r\n\r\nevent: x\rdata:b\r\rdata\n\n"),
    ("templates", templates, "/a/{args.b}/{{c}}/{caller.tenant}?d=':args.b' $$ :args.b $$ -- :caller.user\n"),
    ("spool", spool, "\u{1}\u{0}x\u{0}\u{7f}y\u{3}\u{21}z"),
    ("journal", journal, "\u{1}\u{0}x\u{0}\u{7f}y\u{3}\u{21}z"),
];

/// A request that is taken means to Pawlgate what it means to another parser.
fn json_rpc(input: &[u8]) {
    let Some(request) = gateway::parse_request(input, 64) else { return };
    for object in [&request.envelope, &request.params, &request.meta] {
        let text = object.text();
        assert!(Object::parse(&text).unwrap().iter().eq(object.iter()));
        json::walk(&text, |_| None);
    }
    let arguments = request.params.get("arguments").and_then(|text| json::parse(text, 64).ok());
    if let (Some(own), Ok(theirs)) = (arguments, serde_json::from_slice::<Value>(input)) {
        assert_eq!(Some(&own), theirs.pointer("/params/arguments"));
    }
}

/// Where a stream is cut into chunks makes no difference.
fn sse(input: &[u8]) {
    let read = |size: usize| {
        let (mut events, mut all) = (Events::default(), Vec::new());
        for chunk in input.chunks(size) {
            events.feed(chunk);
            all.extend(std::iter::from_fn(|| events.take()));
            assert!(events.unfinished() <= input.len());
        }
        all
    };
    let whole = read(input.len().max(1));
    assert!([1, 2, 7].into_iter().all(|size| read(size) == whole));
}

/// A policy compiles, or says where it is wrong.
fn templates(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let params = json!({"b": {"type": "string"}});
    let tools = json!({
        "a": {"effect": "read", "resource": text, "set_args": {"c": text}},
        "b": {"effect": "read", "upstream": "api", "description": "d", "params": params, "request": {"method": "GET", "path": text}},
        "c": {"effect": "read", "upstream": "db", "description": "d", "params": params, "sql": text},
    });
    let upstreams = json!({"api": {"http": "http://127.0.0.1:1", "headers": {"a": text}}, "db": {"postgres": "postgres://127.0.0.1:1"}});
    let source =
        json!({"upstreams": upstreams, "tools": tools, "rules": [{"allow": {"resources": [text]}}]}).to_string();
    if let Err(faults) = policy::Policy::compile(&source, None) {
        assert!(faults.render("file", &source).starts_with("file:"));
    }
}

/// After any damage, what is read was written, once and in order.
fn spool(input: &[u8]) {
    let (folder, written) =
        (tempfile::tempdir().unwrap(), Vec::from_iter((0..20u8).map(|n| vec![n; 3 * usize::from(n) + 1])));
    let spool = Spool::open(folder.path(), u64::MAX).unwrap();
    written.iter().for_each(|record| _ = spool.push(Room::Ordinary, |buffer| buffer.extend(record)).unwrap());
    drop(spool);
    damage(folder.path(), "segment", input);

    let (spool, mut position, mut left) = (reopen(|| Spool::open(folder.path(), u64::MAX)).unwrap(), 0, written.iter());
    while position < spool.end() {
        let batch = spool.read(position, input.len()).unwrap();
        assert!(batch.end > position && batch.records.iter().all(|record| left.any(|own| own == record)));
        position = batch.end;
    }
}

/// A damaged journal opens or is refused, and never counts more than was charged.
fn journal(input: &[u8]) {
    let (folder, key) = (tempfile::tempdir().unwrap(), Key { tag: Digest::of(&[]), name: Digest::of(&[]) });
    let ops = vec![(key, Op::Count { span: Span::Sliding(1000), max: 100, amount: 1, soft: false })];
    let step = |n: u8| Arc::new(Step { id: Digest::of(&[&n.to_string()]), ops: ops.clone() });
    let open = || Ledger::local(Some(folder.path()), Some(Arc::new(|| 5000)));
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
        let ledger = open().unwrap();
        for n in 0..10 {
            ledger.apply(&step(n)).await.unwrap();
        }
        drop(ledger);
        damage(folder.path(), if input.len().is_multiple_of(2) { "segment" } else { "snapshot" }, input);
        if let Ok(ledger) = reopen(open) {
            assert!(matches!(ledger.peek(&step(10)).await, Ok(Verdict::Applied(readings)) if readings.iter().all(|&used| used <= 10)));
        }
    });
}

/// A background thread may hold the folder for a moment longer.
fn reopen<T>(open: impl Fn() -> std::io::Result<T>) -> std::io::Result<T> {
    loop {
        match open() {
            Err(error) if error.to_string().contains("another process") => std::thread::yield_now(),
            opened => return opened,
        }
    }
}

/// Each three bytes of `edits` are a place and a byte to put there. The byte 0 cuts the file.
fn damage(folder: &Path, ending: &str, edits: &[u8]) {
    let mut files = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let file = files.find(|path| path.to_string_lossy().ends_with(ending)).unwrap();
    let mut bytes = fs::read(&file).unwrap();
    for &[high, low, byte] in edits.as_chunks().0 {
        let place = usize::from(u16::from_be_bytes([high, low])) % bytes.len().max(1);
        if byte == 0 { bytes.truncate(place) } else { bytes.get_mut(place).into_iter().for_each(|held| *held = byte) }
    }
    fs::write(file, bytes).unwrap();
}
