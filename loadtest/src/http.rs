//! Just enough HTTP/1.1 to be far cheaper than what is measured: bodies always have a `Content-Length`.

use anyhow::{Context, Result};
use httparse::{EMPTY_HEADER, Status, parse_headers};
use tokio::{io::AsyncReadExt, net::TcpStream};

pub(crate) struct Message<'a> {
    pub(crate) head: &'a [u8],
    pub(crate) body: &'a [u8],
}

/// Reads one request or response into `buffer`. `None` if the peer has closed the connection.
pub(crate) async fn read<'a>(stream: &mut TcpStream, buffer: &'a mut Vec<u8>) -> Result<Option<Message<'a>>> {
    buffer.clear();
    let mut lengths = None;
    while lengths.is_none_or(|(head, body)| buffer.len() < head + body) {
        buffer.reserve(16 << 10);
        if stream.read_buf(buffer).await? == 0 {
            return Ok(None);
        }
        if lengths.is_none() {
            lengths = measure(buffer)?;
        }
    }
    let (head, body) = buffer.split_at(lengths.unwrap_or_default().0);
    Ok(Some(Message { head, body }))
}

/// The lengths of the head and of the body, once the head is whole.
fn measure(bytes: &[u8]) -> Result<Option<(usize, usize)>> {
    let Some(first_line) = memchr::memchr(b'\n', bytes).map(|end| end + 1) else { return Ok(None) };
    let mut headers = [EMPTY_HEADER; 32];
    let Status::Complete((length, headers)) = parse_headers(bytes.split_at(first_line).1, &mut headers)? else {
        return Ok(None);
    };
    let body = headers
        .iter()
        .find(|header| header.name.eq_ignore_ascii_case("content-length"))
        .context("no Content-Length")?;
    Ok(Some((first_line + length, str::from_utf8(body.value)?.parse()?)))
}
