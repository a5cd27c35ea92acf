//! Just enough HTTP/1.1 to be far cheaper than what is measured.

use anyhow::{Context, Result, anyhow};
use httparse::{EMPTY_HEADER, Status, parse_chunk_size, parse_headers};
use tokio::io::{AsyncRead, AsyncReadExt};

pub(crate) struct Message<'a> {
    pub(crate) head: &'a [u8],
    pub(crate) body: &'a [u8],
}

impl Message<'_> {
    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        let lines = str::from_utf8(self.head).ok()?.lines();
        lines
            .filter_map(|line| line.split_once(':'))
            .find(|(own, _)| own.eq_ignore_ascii_case(name))
            .map(|(_, value)| value.trim())
    }
}

/// Reads one request or response into `buffer`. `None` if the peer has closed the connection.
pub(crate) async fn read<'a>(
    stream: &mut (impl AsyncRead + Unpin),
    buffer: &'a mut Vec<u8>,
) -> Result<Option<Message<'a>>> {
    buffer.clear();
    let (head, length) = loop {
        if !more(stream, buffer).await? {
            return Ok(None);
        } else if let Some(lengths) = measure(buffer)? {
            break lengths;
        }
    };
    // Chunks are moved together, and end at `end`.
    let (mut next, mut end) = (head, head + length.unwrap_or(0));
    let mut is_whole = length.is_some() && buffer.len() >= end;
    while !is_whole {
        let rest = buffer.get(next..).filter(|_| length.is_none()).unwrap_or_default();
        match parse_chunk_size(rest).map_err(|_| anyhow!("a malformed chunk"))? {
            Status::Complete((start, size)) if rest.len() >= start + size as usize + 2 => {
                buffer.copy_within(next + start..next + start + size as usize, end);
                (next, end, is_whole) = (next + start + size as usize + 2, end + size as usize, size == 0);
            }
            _ if !more(stream, buffer).await? => return Ok(None),
            _ => is_whole = length.is_some() && buffer.len() >= end,
        }
    }
    let (head, body) = buffer.split_at(end).0.split_at(head);
    Ok(Some(Message { head, body }))
}

async fn more(stream: &mut (impl AsyncRead + Unpin), buffer: &mut Vec<u8>) -> Result<bool> {
    buffer.reserve(16 << 10);
    Ok(stream.read_buf(buffer).await? > 0)
}

/// The lengths of the head and, unless it comes in chunks, of the body, once the head is whole.
fn measure(bytes: &[u8]) -> Result<Option<(usize, Option<usize>)>> {
    let Some(first_line) = memchr::memchr(b'\n', bytes).map(|end| end + 1) else { return Ok(None) };
    let mut headers = [EMPTY_HEADER; 32];
    let Status::Complete((length, headers)) = parse_headers(bytes.split_at(first_line).1, &mut headers)? else {
        return Ok(None);
    };
    let find = |name| headers.iter().find(|header| header.name.eq_ignore_ascii_case(name));
    let body = find("content-length")
        .map_or(Ok("0"), |header| str::from_utf8(header.value))?
        .parse()
        .context("a bad Content-Length")?;
    Ok(Some((first_line + length, find("transfer-encoding").is_none().then_some(body))))
}
