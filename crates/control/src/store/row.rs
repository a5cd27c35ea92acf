//! A row of `records`.

use std::borrow::Cow;

use api::Audited;
use uuid::Uuid;

const DAY_US: i64 = 86_400_000_000;
const POLICY_BITS: u32 = 40;

/// One day of one policy: the day in its high bits, and a hash of the policy's name in the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Part(pub i64);

#[derive(Clone, Default, sqlx::FromRow)]
pub struct Row {
    pub part: i64,
    pub batch: i64,
    pub at_us: i64,
    pub thread: i64,
    pub id: Uuid,
    pub trace: Option<Uuid>,
    /// `call`, `outcome`, `entry` or `change`.
    pub kind: String,
    pub tenant: String,
    pub user_id: String,
    pub agent: String,
    pub conversation: String,
    pub tool: String,
    /// A refusal's code, an entry's kind or a change's action.
    pub code: String,
    pub body: Vec<u8>,
}

impl Part {
    pub(super) const POLICY_MASK: i64 = (1 << POLICY_BITS) - 1;

    pub fn of(policy: &str, at_us: i64) -> Self {
        Self((at_us.max(0) / DAY_US).min((1 << 22) - 1) << POLICY_BITS | hash(&[policy]) & Self::POLICY_MASK)
    }

    /// The lowest and the highest id that it can hold.
    pub(super) fn ids(self) -> (Uuid, Uuid) {
        (first_id(self.from_us()), first_id(self.to_us()))
    }

    pub fn from_us(self) -> i64 {
        (self.0 >> POLICY_BITS) * DAY_US
    }

    pub fn to_us(self) -> i64 {
        self.from_us() + DAY_US
    }
}

impl Row {
    /// For `event`, whose encoding is `body`, from a node that follows `policy`.
    pub fn new(policy: &str, event: &Audited, body: Vec<u8>) -> Self {
        let uuid = |bytes: &[u8]| Uuid::from_slice(bytes).ok();
        let (kind, id, trace, tool, code) = match event {
            Audited { decision: Some(it), .. } => {
                ("call", uuid(&it.call_id), uuid(&it.trace_id), it.tool.as_str(), it.code.as_str())
            }
            Audited { entry: Some(it), .. } => ("entry", uuid(&it.id), uuid(&it.trace_id), "", it.kind.as_str()),
            Audited { change: Some(it), .. } => ("change", it.id.parse().ok(), None, "", it.action.as_str()),
            Audited { outcome, .. } => (
                "outcome",
                outcome.as_ref().and_then(|it| uuid(&it.call_id)),
                None,
                "",
                outcome.as_ref().map_or("", |it| &it.code),
            ),
        };
        let (id, [tenant, user_id, agent, conversation]) =
            (id.unwrap_or_default(), event.whose().map(|text| column(text).into_owned()));
        Self {
            // By its id, so that an outcome lies with its call.
            part: Part::of(policy, id_time_us(id)).0,
            batch: 0,
            at_us: event.at_us(),
            // Changes share one, and so are found without reading any call.
            thread: match kind {
                "change" => thread([""; 4]),
                "call" | "entry" if event.whose() != [""; 4] => thread(event.whose()),
                _ => 0,
            },
            id,
            trace,
            kind: kind.into(),
            tenant,
            user_id,
            agent,
            conversation,
            tool: column(tool).into(),
            code: column(code).into(),
            body,
        }
    }

    /// Gives `field` each column in turn, as Postgres's binary format has it. `None` is null.
    pub fn fields(&self, mut field: impl FnMut(Option<&[u8]>)) {
        [self.part, self.batch, self.at_us, self.thread].iter().for_each(|number| field(Some(&number.to_be_bytes())));
        field(Some(self.id.as_bytes()));
        field(self.trace.as_ref().map(|trace| trace.as_bytes().as_slice()));
        self.texts().iter().for_each(|text| field(Some(text.as_bytes())));
        field(Some(&self.body));
    }

    pub(super) fn texts(&self) -> [&String; 7] {
        [&self.kind, &self.tenant, &self.user_id, &self.agent, &self.conversation, &self.tool, &self.code]
    }
}

/// A text as a column holds it. The body has it whole.
pub(crate) fn column(text: &str) -> Cow<'_, str> {
    super::text(content::head(text, 1024))
}

/// The same for all events under one conversation id, and for those without one, for all of one caller.
pub(super) fn thread([tenant, user, agent, conversation]: [&str; 4]) -> i64 {
    if conversation.is_empty() { hash(&[tenant, user, agent]) } else { hash(&[conversation]) }
}

pub(super) fn first_id(at_us: i64) -> Uuid {
    Uuid::from_u128(u128::from((at_us / 1000).clamp(0, (1 << 48) - 1).cast_unsigned()) << 80)
}

pub(super) fn id_time_us(id: Uuid) -> i64 {
    (id.as_u128() >> 80) as i64 * 1000
}

fn hash(parts: &[&str]) -> i64 {
    blake3::hash(parts.join("\0").as_bytes()).as_bytes().first_chunk().copied().map_or(0, i64::from_le_bytes)
}
