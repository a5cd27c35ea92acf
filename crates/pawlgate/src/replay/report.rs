//! What a replay found, in words.

use crate::output::visible;
use api::{Difference, Example, ReplayReport};
use std::fmt::Write;

pub(crate) fn describe(ReplayReport { calls, changed, undecidable, differences }: &ReplayReport) -> String {
    let mut text = String::new();
    for Difference { was, now, code, rule, calls, examples } in differences {
        let state = |verdict: &str| {
            if verdict == "refuse" {
                format!("refused as {code}")
            } else {
                verdict.replace("allow", "allowed").replace("approve", "held for approval")
            }
        };
        let was = if was == "refuse" && now != "allow" { "refused otherwise".into() } else { state(was) };
        writeln!(text, "{}: {calls} call(s) were {was}, and would be {}", visible(rule, &[]), state(now)).ok();
        for Example { call, conversation, user, tool, arguments } in examples {
            let parts = [call, user, conversation, tool, arguments].into_iter().filter(|part| !part.is_empty());
            writeln!(text, "  {}", visible(&Vec::from_iter(parts.map(String::as_str)).join("  "), &[])).ok();
        }
        let more = calls - examples.len() as u64;
        text += &if more > 0 && !examples.is_empty() { format!("  and {more} more\n\n") } else { "\n".into() };
    }
    let undecidable = (*undecidable > 0)
        .then(|| format!(", and {undecidable} are undecidable: the record lacks a value that a rule reads"));
    text + &format!("Of {calls} call(s), {changed} would be decided differently{}.", undecidable.unwrap_or_default())
}
