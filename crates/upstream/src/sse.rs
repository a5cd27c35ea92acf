//! Server-sent events, as far as MCP and models use them: the `data` of each event, and its lines.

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
    /// The lines of the current event, if they are wanted.
    lines: Option<BytesMut>,
}

pub struct Event {
    /// As it came, but that each line ends in LF.
    pub whole: Bytes,
    /// Empty for a comment.
    pub data: Bytes,
}

impl Events {
    pub(crate) fn of_lines() -> Self {
        Self { is_bare: true, ..Self::default() }
    }

    /// The bytes that belong to no complete event yet.
    pub fn unfinished(&self) -> usize {
        self.unread.len() + self.lines.as_ref().map_or(0, BytesMut::len) + self.data.as_ref().map_or(0, BytesMut::len)
    }

    pub fn feed(&mut self, chunk: &[u8]) {
        self.unread.extend_from_slice(chunk);
    }

    /// The next complete event that has data.
    pub fn take(&mut self) -> Option<Bytes> {
        std::iter::from_fn(|| self.next_data()).find(|data| !data.trim_ascii().is_empty())
    }

    /// The next complete event of any kind.
    pub fn take_whole(&mut self) -> Option<Event> {
        self.lines.get_or_insert_default();
        let data = self.next_data()?;
        Some(Event { whole: self.lines.as_mut()?.split().freeze(), data })
    }

    fn next_data(&mut self) -> Option<Bytes> {
        while let Some(mut line) = self.line() {
            self.lines
                .iter_mut()
                .for_each(|lines| [line.as_ref(), b"\n"].iter().for_each(|part| lines.extend_from_slice(part)));
            if self.is_bare && !line.is_empty() {
                return Some(line.freeze());
            } else if line.is_empty() {
                return Some(self.data.take().unwrap_or_default().freeze());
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
