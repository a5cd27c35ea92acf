use std::collections::BTreeMap;

use api::{Audited, Difference, Example, ReplayReport};

use super::{Ruling, Verdict};

/// Sums rulings up by rule, in memory that does not grow with their number.
#[derive(Clone)]
pub struct Reporter {
    max_examples: usize,
    totals: ReplayReport,
    groups: BTreeMap<(Verdict, Verdict, String, String), Difference>,
}

impl Reporter {
    pub fn new(max_examples: usize) -> Self {
        Self { max_examples, totals: ReplayReport::default(), groups: BTreeMap::new() }
    }

    pub fn add(&mut self, was: &Ruling, now: &Ruling, example: impl FnOnce() -> Example) {
        self.totals.calls += 1;
        if !now.differs_from(was) {
            return;
        }
        *(if now.verdict == Verdict::Undecidable { &mut self.totals.undecidable } else { &mut self.totals.changed }) +=
            1;
        // A call that now goes through is news about the rule that stopped it.
        let Ruling { code, rule, .. } = if now.verdict == Verdict::Allow { was } else { now };
        let group =
            self.groups.entry((now.verdict, was.verdict, code.clone(), rule.clone())).or_insert_with(|| Difference {
                was: was.verdict.name().into(),
                now: now.verdict.name().into(),
                code: code.clone(),
                rule: rule.clone(),
                ..Difference::default()
            });
        group.calls += 1;
        if group.examples.len() < self.max_examples {
            let example = example();
            group.examples.push(Example { arguments: example.arguments.chars().take(200).collect(), ..example });
        }
    }

    pub fn add_recorded(&mut self, event: &Audited, now: &Ruling) {
        let Some(decision) = &event.decision else { return };
        self.add(&Ruling::recorded(decision, event.outcome.as_ref()), now, || Example {
            call: api::id(&decision.call_id).to_string(),
            conversation: decision.conversation.clone(),
            user: decision.user.clone(),
            tool: decision.tool.clone(),
            arguments: decision.arguments.clone(),
        });
    }

    pub fn finish(self) -> ReplayReport {
        let mut differences: Vec<_> = self.groups.into_values().collect();
        differences.sort_by_key(|difference| std::cmp::Reverse(difference.calls));
        ReplayReport { differences, ..self.totals }
    }
}
