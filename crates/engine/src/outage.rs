//! What a call may do while the ledger is away, or after it has lost writes.

use std::sync::Arc;

use ledger::Ledger;
use policy::{Effect, Returns};

use crate::{Engine, case::Case};

/// The rule that asks for approval after a loss.
pub(crate) const RULE: &str = "ledger";
pub(crate) const WHY: &str = "Redis has lost writes, so limits, taint and earlier tries of this call may be forgotten";

impl Engine {
    /// This node's own ledger, if `case` may count in it while the shared one does not answer.
    pub(crate) fn spare_for(&self, case: &Case) -> Option<&Ledger> {
        let is_harmless =
            |tool: &policy::Tool| tool.returns == Returns::Trusted && !tool.is_sensitive && !tool.kind.is_relayed();
        let may = case.revision.policy.reads_without_ledger
            && case.effect == Effect::Read
            && case.tool.is_some_and(is_harmless);
        may.then(|| self.spare.get_or_init(|| Ledger::scratch(None, Arc::new(api::now_ms))))
    }

    /// Asks the ledger, or in its place the spare one. Also returns the one that answered.
    pub(crate) async fn ask_ledger<'e, T, E, F: Future<Output = Result<T, E>>>(
        &'e self,
        case: &Case<'_>,
        mut ask: impl FnMut(&'e Ledger) -> F,
        is_outage: impl Fn(&E) -> bool,
    ) -> (Result<T, E>, &'e Ledger) {
        let spare = self.spare_for(case);
        let mut ledger = spare.filter(|_| !self.ledger.is_up()).unwrap_or(&self.ledger);
        loop {
            match (ask(ledger).await, spare.filter(|&spare| !std::ptr::eq(spare, ledger))) {
                (Err(error), Some(spare)) if is_outage(&error) => ledger = spare,
                (answer, _) => return (answer, ledger),
            }
        }
    }

    pub(crate) fn asks_after_loss(&self, case: &Case) -> bool {
        let is_tool = case.tool.is_some_and(|tool| !tool.kind.is_relayed());
        self.ledger.has_lost_writes() && is_tool && case.effect != Effect::Read && case.call.continues.is_none()
    }
}
