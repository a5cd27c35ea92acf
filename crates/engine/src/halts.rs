//! The emergency stop, indexed so that a call pays the same under one halt as under thousands.

use api::{Halt, Scope};
use foldhash::HashMap;
use identity::Caller;

use crate::{Code, Refusal, case::Case};

#[derive(Default)]
pub(crate) struct Halts {
    /// Under the narrowest value that each names, whichever field that is.
    by_value: HashMap<String, Vec<Halt>>,
    /// Those of everything, or of a glob of tools.
    broad: Vec<Halt>,
}

impl Halts {
    pub(crate) fn new(all: Vec<Halt>) -> Self {
        let mut halts = Self::default();
        for halt in all {
            let Scope { tool, agent, tenant, user, conversation, .. } = halt.scope.clone().unwrap_or_default();
            let tool = if tool.contains('*') { String::new() } else { tool };
            match [conversation, user, agent, tenant, tool].into_iter().find(|value| !value.is_empty()) {
                Some(value) => halts.by_value.entry(value).or_default().push(halt),
                None => halts.broad.push(halt),
            }
        }
        halts
    }

    /// The halt in force that covers such a call. With `names_tool`, only one that names a tool counts.
    pub(crate) fn find(
        &self,
        caller: &Caller,
        conversation: &str,
        tool: &str,
        at_us: i64,
        names_tool: bool,
    ) -> Option<&Halt> {
        let values = [conversation, &caller.user, &caller.agent, &caller.tenant];
        let covers = |scope: &Scope| {
            let wanted = [&scope.conversation, &scope.user, &scope.agent, &scope.tenant];
            wanted.into_iter().zip(values).all(|(wanted, own)| wanted.is_empty() || wanted == own)
                && if scope.tool.is_empty() { !names_tool } else { policy::glob_matches(&scope.tool, tool) }
        };
        let indexed = values.into_iter().chain([tool]).filter_map(|value| self.by_value.get(value)).flatten();
        let mut in_force =
            indexed.chain(&self.broad).filter(|halt| halt.expires_at_us == 0 || at_us < halt.expires_at_us);
        in_force.find(|halt| halt.scope.as_ref().map_or(!names_tool, covers))
    }

    pub(crate) fn check(&self, case: &Case) -> Result<(), Refusal> {
        let Some(halt) = self.find(case.call.caller, &case.conversation.name.id, case.call.tool, case.at_us, false)
        else {
            return Ok(());
        };
        let message = "An operator has halted calls such as this one; do not retry, and tell the user.";
        let retry_after_ms =
            (halt.expires_at_us > 0).then(|| (halt.expires_at_us - case.at_us).unsigned_abs().div_ceil(1000));
        Err(Refusal { retry_after_ms, ..Refusal::new(Code::Halted, format!("halt {}", halt.id), message) })
    }
}
