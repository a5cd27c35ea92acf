//! What `replay --json` prints: one line a conversation, one decision a step.

use std::io::{self, BufWriter, Stdout, Write};

use api::Audited;
use engine::replay::Ruling;
use indexmap::IndexMap;
use serde::Serialize;
use serde_json::Value;
use uuid::Uuid;

use crate::output::some;

/// A recorded conversation has no end. Once this many decisions wait, the conversations that began first are printed.
const MAX_WAITING: usize = 200_000;

#[derive(Serialize)]
struct Line<'a> {
    id: &'a Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    tenant: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    user: Option<&'a str>,
    decisions: &'a [Step],
}

#[derive(Serialize)]
pub(super) struct Step {
    verdict: &'static str,
    code: Option<String>,
    rule: String,
    tool: String,
    #[serde(flatten)]
    recorded: Option<Recorded>,
}

#[derive(Serialize)]
struct Recorded {
    call: Uuid,
    was: &'static str,
    changed: bool,
}

pub(super) struct Lines {
    out: BufWriter<Stdout>,
    waiting: IndexMap<[String; 4], Vec<Step>, foldhash::fast::RandomState>,
    steps: usize,
    /// The first failure to write. Rulings come where it cannot be returned.
    failure: io::Result<()>,
}

impl Step {
    pub(super) fn new(tool: &str, ruling: Ruling) -> Self {
        Self {
            verdict: ruling.verdict.name(),
            code: some(ruling.code),
            rule: ruling.rule,
            tool: tool.into(),
            recorded: None,
        }
    }
}

impl Lines {
    pub(super) fn new() -> Self {
        Self {
            out: BufWriter::with_capacity(1 << 16, io::stdout()),
            waiting: IndexMap::default(),
            steps: 0,
            failure: Ok(()),
        }
    }

    pub(super) fn recording(&mut self, id: &Value, decisions: &[Step]) {
        self.write(&Line { id, tenant: None, user: None, decisions });
    }

    pub(super) fn call(&mut self, event: &Audited, ruling: Ruling) {
        let Some(decision) = &event.decision else { return };
        let was = Ruling::recorded(decision, event.outcome.as_ref());
        let recorded =
            Recorded { call: api::id(&decision.call_id), was: was.verdict.name(), changed: ruling.differs_from(&was) };
        let step = Step { recorded: Some(recorded), ..Step::new(&decision.tool, ruling) };
        self.waiting.entry(event.conversation().map(String::from)).or_default().push(step);
        self.steps += 1;
        if self.steps > MAX_WAITING {
            self.print(self.waiting.len().div_ceil(2));
        }
    }

    pub(super) fn finish(mut self) -> io::Result<()> {
        self.print(self.waiting.len());
        self.failure.and_then(|()| self.out.flush())
    }

    fn print(&mut self, conversations: usize) {
        for ([tenant, user, _, id], decisions) in Vec::from_iter(self.waiting.drain(..conversations)) {
            self.steps -= decisions.len();
            self.write(&Line { id: &some(id).into(), tenant: Some(&tenant), user: Some(&user), decisions: &decisions });
        }
    }

    fn write(&mut self, line: &Line) {
        if self.failure.is_ok() {
            self.failure = serde_json::to_writer(&mut self.out, line)
                .map_err(io::Error::from)
                .and_then(|()| self.out.write_all(b"\n"));
        }
    }
}
