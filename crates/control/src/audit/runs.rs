//! Which records of each run of each node are in the store. This keeps a repeat out, and shows a gap.

use api::{Finding, Milestone};
use foldhash::HashSet;
use identity::Sealed;
use rangemap::RangeSet;
use serde::{Deserialize, Serialize};

#[derive(Default, Serialize, Deserialize)]
pub(super) struct RunState {
    pub(super) run: u64,
    pub(super) node: String,
    /// Empty for a control node.
    pub(super) policy: String,
    pub(super) last_us: i64,
    stored: RangeSet<u64>,
    is_closed: bool,
    pub(super) follows: u64,
}

impl Sealed for RunState {
    const KIND: &str = "run";
}

impl RunState {
    pub(super) fn new(run: u64, node: &str, policy: &str) -> Self {
        Self { run, node: node.into(), policy: policy.into(), ..Self::default() }
    }

    /// Returns false for a record that it has already.
    pub(super) fn take(&mut self, serial: u64, at_us: i64, milestone: Option<&Milestone>) -> bool {
        if serial == u64::MAX || self.stored.contains(&serial) {
            return false;
        }
        self.stored.insert(serial..serial + 1);
        self.last_us = self.last_us.max(at_us);
        if let Some(milestone) = milestone {
            (self.is_closed, self.follows) = (self.is_closed || milestone.is_closing, milestone.follows);
        }
        true
    }

    /// `live` are the runs that go on, and `followed` those whose spool a later run has taken over.
    pub(super) fn findings(&self, live: &HashSet<u64>, followed: &HashSet<u64>) -> impl Iterator<Item = Finding> {
        let who =
            format!("{} `{}`", if self.policy.is_empty() { "The control node" } else { "The enforcer" }, self.node);
        let end = self.stored.last().map_or(0, |range| range.end);
        let missing: u64 = self.stored.gaps(&(0..end.max(1))).map(|gap| gap.end - gap.start).sum();
        let missing = (missing > 0).then(|| {
            ("missing", format!("{who} made {missing} record(s) that have not reached the store. They are lost, or wait at a control node."))
        });
        let ending = match () {
            () if self.is_closed || live.contains(&self.run) => None,
            () if followed.contains(&self.run) => {
                Some(("restarted", format!("{who} was killed, and came back with its spool.")))
            }
            () => Some((
                "vanished",
                format!(
                    "{who} is gone without a closing record. What it had not yet sent is lost, unless it comes back with its data folder."
                ),
            )),
        };
        let finding = |(kind, text): (&str, _)| Finding {
            kind: kind.into(),
            text,
            node: self.node.clone(),
            from_us: 0,
            to_us: self.last_us,
        };
        missing.into_iter().chain(ending).map(finding)
    }
}
