//! Server-sent events, as far as MCP uses them: the `data` of each event.

use bytes::{Buf, Bytes, BytesMut};

#[derive(Default)]
pub struct Events {
    /// Each line is a message, with no fields around it.
    is_bare: bool,
    unread: BytesMut,
    /// So much of `unread` is known to hold no end of line.
    searched: usize,
    /// The last line ended in CR, so an LF now belongs to it.
    after_return: bool,
    data: Option<BytesMut>,
}

impl Events {
    pub(crate) fn of_lines() -> Self {
        Self { is_bare: true, ..Self::default() }
    }

    /// The bytes that belong to no complete event yet.
    pub(crate) fn unfinished(&self) -> usize {
        self.unread.len() + self.data.as_ref().map_or(0, BytesMut::len)
    }

    pub fn feed(&mut self, chunk: &[u8]) {
        self.unread.extend_from_slice(chunk);
    }

    /// The next complete event that has data.
    pub fn take(&mut self) -> Option<Bytes> {
        while let Some(mut line) = self.line() {
            if self.is_bare && !line.is_empty() {
                return Some(line.freeze());
            } else if line.is_empty() {
                if let Some(data) = self.data.take().filter(|data| !data.trim_ascii().is_empty()) {
                    return Some(data.freeze());
                }
            } else if let Some(value) = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).strip_prefix(b"data:")
            {
                let start = line.len() - value.strip_prefix(b" ").unwrap_or(value).len();
                line.advance(start);
                match &mut self.data {
                    Some(data) => data.extend(std::iter::once(&b'\n').chain(line.as_ref())),
                    None => self.data = Some(line),
                }
            }
        }
        None
    }

    fn line(&mut self) -> Option<BytesMut> {
        if !self.unread.is_empty() && std::mem::take(&mut self.after_return) && self.unread.starts_with(b"\n") {
            self.unread.advance(1);
        }
        let Some(offset) = memchr::memchr2(b'\n', b'\r', self.unread.get(self.searched..)?) else {
            self.searched = self.unread.len();
            return None;
        };
        let line = self.unread.split_to(std::mem::take(&mut self.searched) + offset);
        self.after_return = self.unread.get_u8() == b'\r';
        Some(line)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_are_the_same_wherever_the_stream_is_cut() {
        let stream = "\u{feff}data:一\n\n: note\r\nid: 1\r\ndata:\r\n\r\nevent: message\rdata: a\r\ndata:  b\r\rdata: unfinished\n".as_bytes();
        for size in 1..=stream.len() {
            let (mut events, mut found) = (Events::default(), Vec::new());
            for chunk in stream.chunks(size) {
                events.feed(chunk);
                found.extend(std::iter::from_fn(|| events.take()));
            }
            assert_eq!(found, ["一", "a\n b"], "chunks of {size}");
        }
    }
}
