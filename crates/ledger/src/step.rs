//! What can be asked of the ledger. These types are also the script's arguments and the journal's
//! entries, as MessagePack with fields by position: new fields and variants go last.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::{Digest, Key, Words};

/// The largest amount or maximum: Lua's numbers are exact up to here.
pub const MAX_AMOUNT: u64 = (1 << 53) - 1;

/// A conversation's distinct tools; a call to one more is refused as [`Reason::ToolCalls`].
pub(crate) const MAX_TOOLS: usize = 1024;
/// A conversation's facts; past this the oldest is forgotten.
pub(crate) const MAX_FACTS: usize = 16_384;

/// The words of a conversation's results, and those of its user. Past this the oldest are forgotten.
pub const MAX_WORDS: [usize; 2] = [32_768, 8192];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Step {
    pub id: Digest,
    /// Of those that can refuse, no two have one key. Of several refusals, the first is reported.
    pub ops: Vec<(Key, Op)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Op {
    /// Adds `amount` to a counter, refusing to pass `max` unless `soft`. Reads the new total.
    Count { span: Span, max: u64, amount: u64, soft: bool },
    /// Takes one token from a bucket of `burst` that gains `per_ms`. If there is none it refuses, or
    /// when `soft` takes nothing and reads 1.
    Rate { per_ms: f64, burst: u64, soft: bool },
    /// Admits a call to a conversation. Reads a [`Past`].
    Turn(Turn),
    /// Counts a refusal, and stops the conversation past `max_refusals` or if `stop`.
    /// Reads a [`Standing`].
    Refusal { idle_ms: Option<u64>, max_refusals: Option<u64>, stop: bool },
    /// Ends a tool's run of failures, and keeps `facts`.
    Success { tool: Digest, facts: Vec<Digest> },
    /// Counts a failure; at `max_failures` in a row the tool is refused for `cool_down_ms`.
    Failure { tool: Digest, max_failures: u64, cool_down_ms: u64 },
    /// Revives a conversation stopped at or after `since_ms`, with fresh caps. Reads 1 if it did.
    Resume { since_ms: u64 },
    /// Puts `member` on a roster.
    Enrol { member: String, keep_ms: u64 },
    /// Takes an idempotency key for `owner`, whose write counts as running for `lease_ms` and as
    /// unknown after that. `request` tells a repeat from a conflict.
    Claim { owner: Digest, request: Digest, lease_ms: u64, keep_ms: u64, over_unknown: bool },
    /// Says what became of the write, if `owner` still has the key.
    Conclude { owner: Digest, keep_ms: u64, end: End },
    /// Takes a slot, joins its queue, or keeps a place in either. Reads a [`Place`].
    Enter { holder: String, max: u64, queue_size: u32, priority: u64 },
    /// Keeps a slot that was taken, for `lease_ms` from now.
    Hold { holder: String, lease_ms: u64 },
    /// Gives up a slot or a place in the queue, and hands free slots on.
    Leave { holder: String, max: u64 },
    /// Adds to a conversation's [`Past::marks`], and to the words that vouch in it.
    Learn { marks: u8, words: Words, by_user: bool },
    /// Takes back the taint of a [`Turn`] that brought no result.
    Untaint {},
    /// Takes `back` off what a counter was charged at `at_ms`, and adds `more` now. Reads the new total.
    Amend { span: Span, at_ms: u64, back: u64, more: u64 },
    /// Reads the time in milliseconds. On Redis Cluster each tag has a clock of its own.
    Now {},
    /// Keeps `text` for [`crate::Ledger::result`], for `keep_ms` at least.
    Keep { text: String, keep_ms: u64 },
}

impl Op {
    /// Whether an undo has anything to give back.
    pub(crate) fn spends(&self) -> bool {
        matches!(self, Self::Count { .. } | Self::Rate { .. } | Self::Turn(_) | Self::Claim { .. })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Span {
    /// A sliding window of this many milliseconds. Charges within a sixtieth of it share a bucket,
    /// which lasts as long as its latest one: room returns that much late at most, and never early.
    Sliding(u64),
    Calendar(Period),
    /// All charges, until there has been none for this many milliseconds.
    Total([u64; 1]),
}

/// In UTC.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Period {
    Day,
    Month,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Turn {
    pub tool: Digest,
    /// The tool with its arguments. `None` keeps the call out of loop detection.
    pub call: Option<Digest>,
    /// After this long without a call, the caps start afresh.
    pub idle_ms: Option<u64>,
    pub max_calls: Option<u64>,
    pub max_tool_calls: Option<u64>,
    pub repeats: u32,
    pub cycles: u32,
    /// How many of the latest tools `forbidden_after` can need, in this call or a later one.
    pub remember_tools: u32,
    /// Runs of tools that may not come right before this one.
    pub forbidden_after: Vec<Vec<Digest>>,
    /// Facts that an earlier [`Op::Success`] must have kept.
    pub requires: Vec<Digest>,
    /// A fact that refuses the call as [`Reason::Unknown`].
    pub unless: Option<Digest>,
    /// Its result will taint the conversation.
    pub taints: bool,
    pub is_sensitive: bool,
    pub scrutiny: Option<Scrutiny>,
    /// It goes on with a call that has been counted. Only a stop refuses it, and only its taint counts.
    pub continues: bool,
}

/// What is asked of a call's values, if its conversation is tainted.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Scrutiny {
    pub gate: Gate,
    /// For each value: whether only the user's words count, and the forms of which one must be among the words.
    pub values: Vec<(bool, Vec<String>)>,
}

/// When a call in a tainted conversation is refused as [`Reason::Doubt`].
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Gate {
    Never,
    IfUnvouched,
    Always,
}

/// What a conversation was like before a [`Turn`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Past {
    /// Of the tool, in a row.
    pub failures: u8,
    /// The ledger gives meaning to [`Self::TAINTED`] and [`Self::FORGOT`] alone.
    pub marks: u8,
    pub sensitive_calls: u8,
    /// A bit for each value of the [`Scrutiny`] that is not vouched for.
    pub unvouched: u32,
}

impl Past {
    pub const TAINTED: u8 = 1;
    /// Words had to make room for others.
    pub const FORGOT: u8 = 2;
    /// The values from this one on share a bit.
    pub const LAST_BIT: usize = 27;

    pub fn has(self, mark: u8) -> bool {
        self.marks & mark != 0
    }
}

impl From<u64> for Past {
    fn from(reading: u64) -> Self {
        let [failures, marks, sensitive_calls, ..] = reading.to_le_bytes();
        Self { failures, marks, sensitive_calls, unvouched: (reading >> 24) as u32 }
    }
}

impl From<Past> for u64 {
    fn from(past: Past) -> Self {
        Self::from(past.unvouched) << 24
            | Self::from_le_bytes([past.failures, past.marks, past.sensitive_calls, 0, 0, 0, 0, 0])
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum End {
    /// With what [`crate::Ledger::result`] will give.
    Done(String),
    Unknown,
    /// It never happened, and the key is as it was before.
    Released,
    /// It counts as running for this many milliseconds more.
    Running(u64),
}

/// What [`Op::Enter`] reads.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place {
    Held = 0,
    Queued = 1,
    Full = 2,
}

/// What [`Op::Refusal`] reads.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Standing {
    Live = 0,
    JustStopped = 1,
    Stopped = 2,
}

/// When the ledger judged a step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stamp {
    /// Grows from step to step, and lies close to the time in microseconds.
    pub order: u64,
    /// The very time that it judged by, in milliseconds.
    pub ms: u64,
}

/// One number for each operation of a step.
pub type Readings = SmallVec<[u64; 6]>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Verdict {
    Applied(Readings),
    Refused(Refused),
    /// The step came after its own undo, or too late to be told from one that did.
    Void,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Refused {
    /// Which of the step's operations.
    pub op: usize,
    pub reason: Reason,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reason {
    /// A counter or bucket has no room; it will after this many milliseconds.
    Wait(u64),
    /// The amount alone is above the maximum.
    TooLarge,
    Stopped,
    Calls,
    ToolCalls,
    /// The tool kept failing, and is refused for this many milliseconds more.
    Failing(u64),
    /// This one of `requires` is not known.
    Missing(usize),
    Repeats,
    Cycles,
    /// This one of `forbidden_after` came right before.
    Sequence(usize),
    /// The key belongs to another request.
    Conflict,
    /// The write under this key is on its way, has ended, or may have happened.
    Running,
    Done,
    Unknown,
    /// See [`Gate`].
    Doubt,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Mode {
    Apply,
    Peek,
    Undo,
}
