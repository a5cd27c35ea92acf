use foldhash::HashMap;

use crate::{Conversation, Diagnostics, document::Document, located::Maybe, toolbox::Tools};

/// The ledger reads and writes a conversation's latest calls at every call, so their number is bounded.
const MAX_REPEATS: u32 = 1000;
const MAX_CYCLES: u32 = 250;
const MAX_SEQUENCE: usize = 32;

pub(super) fn compile(document: &Document, tools: &Tools, faults: &mut Diagnostics) -> Conversation {
    let written = &document.conversation;
    let mut forbidden_before = HashMap::<_, Vec<_>>::default();
    for sequence in &written.forbid_sequences {
        if !(2..=MAX_SEQUENCE).contains(&sequence.len()) {
            faults.add(sequence.place, format!("a sequence has 2 to {MAX_SEQUENCE} tools"));
        }
        sequence.iter().for_each(|name| faults.check(name.place, tools.one(name)));
        if let Some((last, before)) = sequence.split_last() {
            forbidden_before
                .entry(last.value.clone())
                .or_default()
                .push(before.iter().map(|name| name.value.clone()).collect());
        }
    }
    let mut required = HashMap::<_, Vec<_>>::default();
    for requirement in tools.list.iter().flat_map(|tool| &tool.requires) {
        let lists = required.entry(requirement.tool.clone()).or_default();
        if !lists.contains(&requirement.same) {
            lists.push(requirement.same.clone());
        }
    }
    let mut bounded = |setting: &Maybe<u32>, default, max| {
        if let Some(setting) = setting.get().filter(|setting| !(1..=max).contains(&setting.value)) {
            faults.add(
                setting.place,
                format!("this must lie between 1 and {max}; `poll: true` exempts a tool from loop detection"),
            );
        }
        setting.value().unwrap_or(default)
    };
    Conversation {
        max_calls: written.max_calls.value().map(u64::from),
        max_refusals: written.max_refusals.value().map(u64::from),
        repeats: bounded(&written.loops.repeats, 5, MAX_REPEATS),
        cycles: bounded(&written.loops.cycles, 3, MAX_CYCLES),
        failures: bounded(&written.loops.failures, 5, u32::MAX).into(),
        longest_forbidden: forbidden_before.values().flatten().map(Vec::len).max().unwrap_or(0) as u32,
        forbidden_before,
        required,
    }
}
