//! The text of a policy for the servers that were found.

use std::collections::BTreeSet;

use content::json::quote;
use serde_json::json;

use super::{Found, plain};

pub(super) struct Parts {
    /// The whole section, or nothing.
    pub(super) upstreams: String,
    /// The lines under `tools:`.
    pub(super) tools: String,
    /// The sections for prompts and resources.
    pub(super) others: String,
    writes: bool,
}

impl Parts {
    pub(super) fn of(found: &mut [Found]) -> Self {
        let (mut tools, mut prompts, mut resources, mut taken, mut writes) =
            (String::new(), String::new(), String::new(), BTreeSet::new(), false);
        for it in found.iter_mut() {
            let Found { draft, tools: listing, has_prompts, .. } = it;
            let names = Vec::from_iter(
                listing.iter().map(|tool| tool.name.clone()).chain(has_prompts.then(|| "prompts".into())),
            );
            let prefix =
                if names.iter().any(|name| taken.contains(name)) { format!("{}_", draft.name) } else { String::new() };
            taken.extend(names.iter().map(|name| format!("{prefix}{name}")));
            draft.keys.extend((!prefix.is_empty()).then(|| ("prefix", json!(prefix))));
            let (entries, Found { draft, has_prompts, schemes, .. }) = (it.entries(&prefix), it);
            if entries.iter().any(|(_, writes)| *writes) {
                writes = true;
                let write = draft.keys.get_mut("sandbox").and_then(|sandbox| sandbox.get_mut("write")?.as_array_mut());
                write.into_iter().for_each(|write| write.extend(draft.folders.iter().map(|folder| json!(folder))));
            }
            tools.extend(entries.into_iter().map(|(line, _)| line));
            let entry = |pattern: &str| format!("  {}: {{upstream: {}}}\n", quote(pattern), plain(&draft.name));
            prompts.extend(has_prompts.then(|| entry(&format!("{prefix}*"))));
            resources
                .extend(schemes.iter().filter(|scheme| taken.insert((*scheme).clone())).map(|scheme| entry(scheme)));
        }
        let section = |name: &str, lines: String| if lines.is_empty() { lines } else { format!("\n{name}:\n{lines}") };

        let upstreams = String::from_iter(found.iter().map(|it| it.draft.yaml()));
        let remark = "# A command can touch only what its `sandbox` grants. Secrets are files in the data folder.";
        let upstreams = if found.is_empty() { upstreams } else { format!("{remark}\nupstreams:\n{upstreams}\n") };
        Self { upstreams, tools, others: section("prompts", prompts) + &section("resources", resources), writes }
    }

    pub(super) fn policy(&self) -> String {
        let Self { upstreams, tools, others, writes } = self;
        format!(
            "# Written by `pawlgate init`. `pawlgate run` publishes each change as you save.\n\
             # mode: observe   # for a first day: refuses nothing, and `pawlgate audit search` shows what would have been\n\n\
             {upstreams}\
             # Check each `effect`. Once a tool without `returns: trusted` has answered, a call that is not a `read` waits for\n\
             # `pawlgate approvals` unless something vouches for its `targets`. Trust the tools whose results only you can write.\n\
             tools:{}\n{tools}{others}\n\
             rules:\n  - allow: {{}}\n\n\
             content:\n  redact: [secrets]\n\n\
             # A client can start a fresh conversation, but not become another user, so both have caps.\n\
             conversation: {{max_calls: 2000, max_refusals: 50}}\nlimits:\n  user-calls: {{per: [user], calls: 600, window: 1m}}\n{}",
            if tools.is_empty() { " {}" } else { "" },
            if *writes {
                "  user-writes: {effects: [write, irreversible], per: [user], calls: 300, window: 1h}\n"
            } else {
                ""
            },
        )
    }
}
