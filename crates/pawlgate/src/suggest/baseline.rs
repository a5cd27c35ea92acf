//! How tools have been used.

use std::collections::{BTreeMap, BTreeSet};

use api::Audited;
use content::json::Object;
use foldhash::HashMap;
use policy::Policy;

#[derive(Default)]
pub(super) struct Baseline {
    pub(super) calls: u64,
    pub(super) conversations: HashMap<[String; 4], Conversation>,
    /// Under the names of their entries.
    pub(super) tools: HashMap<String, Use>,
}

#[derive(Default)]
pub(super) struct Conversation {
    /// Those that were let through.
    pub(super) calls: u64,
    refusals: u64,
    /// Under the name of the entry, and the name that was called.
    tools: BTreeMap<(String, String), u64>,
}

#[derive(Default)]
pub(super) struct Use {
    /// Refused ones too: a tool that is asked for is not unused.
    pub(super) attempts: u64,
    pub(super) calls: u64,
    pub(super) arguments: BTreeSet<String>,
    /// The arguments of one call were too long to be recorded by name.
    pub(super) is_partial: bool,
}

/// The usual range of a count over conversations.
pub(super) struct Spread {
    pub(super) conversations: usize,
    pub(super) median: u64,
    /// The highest that is not far outside.
    pub(super) most: u64,
    fence: u64,
}

impl Spread {
    /// Far outside is past Tukey's outer fence, three times the median, and five above it.
    fn of(mut counts: Vec<u64>) -> Self {
        counts.sort_unstable();
        let [lower, median, upper] = [1, 2, 3]
            .map(|quarter| counts.get(counts.len().saturating_sub(1) * quarter / 4).copied().unwrap_or_default());
        let fence = (upper + 3 * (upper - lower)).max(3 * median).max(median + 5);
        Self {
            conversations: counts.len(),
            median,
            most: counts.iter().copied().rfind(|&count| count <= fence).unwrap_or_default(),
            fence,
        }
    }
}

impl Baseline {
    pub(super) fn add(&mut self, policy: &Policy, event: &Audited) {
        let Some(decision) = &event.decision else { return };
        self.calls += 1;
        let conversation = self.conversations.entry(event.conversation().map(String::from)).or_default();
        conversation.refusals +=
            u64::from(!decision.was_let_through() && !decision.circumstantial && decision.approval_id.is_empty());
        let Some(entry) = policy.tool(&decision.tool) else { return };
        let used = self.tools.entry(entry.name.clone()).or_default();
        used.attempts += 1;
        if decision.was_let_through() {
            used.calls += 1;
            conversation.calls += 1;
            *conversation.tools.entry((entry.name.clone(), decision.tool.clone())).or_default() += 1;
            match Object::parse(&decision.arguments) {
                Ok(arguments) => used.arguments.extend(arguments.iter().map(|(name, _)| name.into())),
                Err(_) => used.is_partial = true,
            }
        }
    }

    pub(super) fn calls_per_conversation(&self) -> Spread {
        Spread::of(self.conversations.values().map(|it| it.calls).filter(|&calls| calls > 0).collect())
    }

    /// For each entry, over the conversations that use it.
    pub(super) fn calls_per_tool(&self) -> HashMap<&str, Spread> {
        let mut counts = HashMap::<_, Vec<_>>::default();
        for ((entry, _), &calls) in self.conversations.values().flat_map(|it| &it.tools) {
            counts.entry(entry.as_str()).or_default().push(calls);
        }
        counts.into_iter().map(|(entry, counts)| (entry, Spread::of(counts))).collect()
    }

    /// The conversations that lie far outside, each with why.
    pub(super) fn outliers(&self) -> BTreeMap<&[String; 4], Vec<String>> {
        let (calls, tools) = (self.calls_per_conversation(), self.calls_per_tool());
        let refusals = Spread::of(self.conversations.values().map(|it| it.refusals).collect());
        let why = |it: &Conversation| {
            let of_tools = it.tools.iter().filter_map(|((entry, name), &count)| {
                Some((count, tools.get(entry.as_str())?, format!("calls to `{name}`")))
            });
            let counts = [(it.calls, &calls, "calls".into()), (it.refusals, &refusals, "refusals".into())]
                .into_iter()
                .chain(of_tools);
            let far = counts.filter(|(count, spread, _)| *count > spread.fence);
            far.map(|(count, spread, what)| format!("{count} {what}, where the median is {}", spread.median))
                .collect::<Vec<_>>()
        };
        self.conversations.iter().map(|(key, it)| (key, why(it))).filter(|(_, why)| !why.is_empty()).collect()
    }
}
