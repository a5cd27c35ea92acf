use std::fmt;

use serde::{Deserialize, Serialize};

/// A W3C `traceparent`.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Parent {
    pub(super) trace: u128,
    pub(super) span: u64,
    pub(super) is_sampled: bool,
}

impl Parent {
    /// `None` for a malformed one, which the standard says to ignore.
    pub fn parse(text: &str) -> Option<Self> {
        let mut fields = text.trim().split('-');
        let mut hex = |digits: usize| {
            let field = fields
                .next()
                .filter(|field| field.len() == digits && field.bytes().all(|byte| byte.is_ascii_hexdigit()));
            u128::from_str_radix(field?, 16).ok()
        };
        let (version, trace, span, flags) = (hex(2)?, hex(32)?, hex(16)? as u64, hex(2)?);
        (version != 0xff && trace != 0 && span != 0).then_some(Self { trace, span, is_sampled: flags & 1 == 1 })
    }

    pub(crate) fn trace_id(self) -> prost::bytes::Bytes {
        self.trace.to_be_bytes().to_vec().into()
    }
}

impl fmt::Display for Parent {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "00-{:032x}-{:016x}-{:02x}", self.trace, self.span, u8::from(self.is_sampled))
    }
}
