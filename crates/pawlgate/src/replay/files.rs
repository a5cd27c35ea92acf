//! Reads a file of JSON values, gzipped or not, in memory that does not grow with the file. The first value says
//! what the file is.

use std::{
    fs::File,
    io::{BufRead, BufReader, Read},
    path::Path,
    sync::mpsc,
};

use anyhow::{Context, Result, bail, ensure};
use api::Audited;
use content::json::Object;
use indicatif::ProgressBar;
use serde_json::value::RawValue;

use super::recording::{Message, Recording};
use crate::export::Line;

const CHUNK: u64 = 1 << 20;
const MAX_VALUE: usize = 1 << 30;

pub(super) enum Item {
    Event(Box<Audited>),
    Recording(Recording),
}

#[derive(Clone, Copy)]
enum Kind {
    Export,
    Recordings,
    Transcripts,
    /// Those of one array, or of the whole file, are one transcript.
    Messages,
}

#[derive(Default)]
struct Reader {
    kind: Option<Kind>,
    messages: Vec<Message>,
    transcripts: usize,
    /// Parsed, and not yet handed over.
    items: Vec<Item>,
}

/// Another thread parses a chunk ahead of `take`, which gets all that comes before a fault in the file.
pub(super) fn read(path: &Path, progress: &ProgressBar, take: &mut dyn FnMut(Item) -> Result<()>) -> Result<()> {
    let ((sender, chunks), path, progress) = (mpsc::sync_channel(1), path.to_owned(), progress.clone());
    // Not scoped: if `take` fails, nobody should wait for standard input to end.
    let parser = std::thread::Builder::new().spawn(move || {
        let mut reader = Reader::default();
        let ended = parse_file(&path, &progress, &mut reader, &sender);
        sender.send(reader.items).ok();
        ended
    })?;
    chunks.into_iter().flatten().try_for_each(take)?;
    parser.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn parse_file(
    path: &Path,
    progress: &ProgressBar,
    reader: &mut Reader,
    chunks: &mpsc::SyncSender<Vec<Item>>,
) -> Result<()> {
    let unreadable = || format!("cannot read {}", path.display());
    let file = File::open(if path == "-" { Path::new("/dev/stdin") } else { path }).with_context(unreadable)?;
    progress.set_length(file.metadata()?.len());
    let mut bytes = BufReader::with_capacity(1 << 16, progress.wrap_read(file));
    let is_gzipped = bytes.fill_buf().with_context(unreadable)?.starts_with(b"\x1f\x8b");
    let bytes: Box<dyn Read> =
        if is_gzipped { Box::new(flate2::bufread::MultiGzDecoder::new(bytes)) } else { Box::new(bytes) };
    let mut text = encoding_rs_io::DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);

    let (mut buffer, mut line) = (Vec::new(), 1);
    loop {
        // At least as much again, so that a long value is not parsed over and over.
        let has_ended =
            text.by_ref().take(CHUNK.max(buffer.len() as u64)).read_to_end(&mut buffer).with_context(unreadable)? == 0;
        let lines_before =
            |offset: usize| line + memchr::memchr_iter(b'\n', buffer.get(..offset).unwrap_or_default()).count();
        let mut values = serde_json::Deserializer::from_slice(&buffer).into_iter::<&RawValue>();
        while let Some(value) = values.next() {
            match value {
                Ok(value) => reader.value(value.get()).with_context(|| {
                    format!("{}:{}", path.display(), lines_before(values.byte_offset() - value.get().len()))
                })?,
                Err(error) if !has_ended && (error.is_eof() || is_at_the_end(&error, &buffer)) => break,
                Err(error) => {
                    bail!("{}:{}: this is not JSON: {}", path.display(), line + error.line() - 1, without_place(&error))
                }
            }
        }
        let done = values.byte_offset();
        line = lines_before(done);
        buffer.drain(..done);
        ensure!(buffer.len() <= MAX_VALUE, "{}:{line}: one value is larger than 1 GiB", path.display());
        if has_ended {
            reader.end_transcript(None);
        }
        if has_ended || chunks.send(std::mem::take(&mut reader.items)).is_err() {
            return Ok(());
        }
    }
}

/// A number that is cut short is reported as malformed, and not as unfinished.
fn is_at_the_end(error: &serde_json::Error, buffer: &[u8]) -> bool {
    error.line() > memchr::memchr_iter(b'\n', buffer).count()
        && error.column() >= buffer.rsplit(|&byte| byte == b'\n').next().map_or(0, <[u8]>::len)
}

fn without_place(error: &serde_json::Error) -> String {
    let text = error.to_string();
    text.rsplit_once(" at line ").map_or(text.clone(), |(cause, _)| format!("{cause:.300}"))
}

fn parse<'a, T: serde::Deserialize<'a>>(json: &'a str, what: &str) -> Result<T> {
    serde_json::from_str(json).map_err(|error| anyhow::anyhow!("this is not {what}: {}", without_place(&error)))
}

impl Reader {
    fn value(&mut self, json: &str) -> Result<()> {
        if !json.starts_with('[') {
            return self.object(json);
        }
        parse::<Vec<&RawValue>>(json, "a list")?.into_iter().try_for_each(|item| self.object(item.get()))?;
        self.end_transcript(None);
        Ok(())
    }

    fn object(&mut self, json: &str) -> Result<()> {
        let kind = match self.kind {
            Some(kind) => kind,
            None => *self.kind.insert(kind_of(json)?),
        };
        match kind {
            Kind::Export => {
                let line: Line = parse(json, "a call as `audit export` writes it")?;
                self.items.extend(line.into_events()?.map(|event| Item::Event(Box::new(event))));
            }
            Kind::Recordings => self.items.push(Item::Recording(parse(json, "a recorded conversation")?)),
            Kind::Transcripts => {
                #[derive(serde::Deserialize)]
                struct Transcript {
                    id: Option<serde_json::Value>,
                    #[serde(default)]
                    messages: Vec<Message>,
                    input: Option<Box<RawValue>>,
                    #[serde(default)]
                    output: Vec<Message>,
                }
                let Transcript { id, messages, input, output } = parse(json, "a transcript")?;
                let input = match input.as_deref().map(RawValue::get) {
                    Some(words) if words.starts_with('"') => {
                        vec![parse(&format!(r#"{{"role":"user","content":{words}}}"#), "a message")?]
                    }
                    items => parse(items.unwrap_or("[]"), "a list of items")?,
                };
                self.messages = [messages, input, output].into_iter().flatten().collect();
                self.end_transcript(id);
            }
            Kind::Messages => self.messages.push(parse(json, "a message")?),
        }
        Ok(())
    }

    fn end_transcript(&mut self, id: Option<serde_json::Value>) {
        if self.messages.is_empty() {
            return;
        }
        self.transcripts += 1;
        let id = id.unwrap_or_else(|| self.transcripts.to_string().into());
        self.items.push(Item::Recording(Recording::from_messages(id, std::mem::take(&mut self.messages))));
    }
}

fn kind_of(json: &str) -> Result<Kind> {
    let object = Object::parse(json).unwrap_or_default();
    ensure!(
        object.get("kind").is_none() || object.get("steps").is_some(),
        "`replay` reads what `audit export` writes without --events"
    );
    let kinds = [
        ("steps", Kind::Recordings),
        ("verdict", Kind::Export),
        ("messages", Kind::Transcripts),
        ("input", Kind::Transcripts),
        ("role", Kind::Messages),
        ("type", Kind::Messages),
        ("output", Kind::Transcripts),
        ("call_id", Kind::Messages),
    ];
    kinds
        .into_iter()
        .find_map(|(key, kind)| object.get(key).map(|_| kind))
        .context("this is neither a line of `audit export`, a recording with `steps`, nor a transcript with `messages`")
}
