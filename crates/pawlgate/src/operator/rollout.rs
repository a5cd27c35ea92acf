//! `policy status`.

use anyhow::Result;
use api::{Difference, Example, GetRolloutResponse, Tally};
use serde_json::{Value, json};

use crate::{
    output::{Output, some, some_time},
    replay,
};

pub(super) fn print(rollout: GetRolloutResponse, output: Output) -> Result<()> {
    let GetRolloutResponse { live, candidate, shadow, canary, rest, has_jumped } = rollout;
    let live = live.unwrap_or_default();
    let mut text = format!("Version {} of `{}` is in force.\n", live.version, live.policy);
    if let Some(it) = &candidate {
        text += &format!(
            "Version {} is {}, since {}.\n\n",
            it.version,
            it.stage().unwrap_or_default(),
            some_time(it.created_at_us).unwrap_or_default()
        );
        text.extend(shadow.as_ref().map(|report| replay::describe(report) + "\n"));
        for (name, Tally { calls, refused }) in ["canary", "the rest"].into_iter().zip(canary.into_iter().chain(rest)) {
            text += &format!(
                "{name:<10}{refused} of {calls} call(s) refused or held, {:.1}%\n",
                100.0 * refused as f64 / calls.max(1) as f64
            );
        }
        text += if has_jumped { "The canary's refusals have jumped.\n" } else { "" };
        text += "\n`pawlgate policy promote` puts it in force, and `pawlgate policy rollback` ends it.";
    }
    let tally = |tally: Option<Tally>| tally.map(|it| json!({"calls": it.calls, "refused": it.refused}));
    let example = |it: Example| json!({"call": it.call, "conversation": some(it.conversation), "user": it.user, "tool": it.tool, "arguments": it.arguments});
    let difference = |it: Difference| json!({"was": it.was, "now": it.now, "code": some(it.code), "rule": it.rule, "calls": it.calls, "examples": Value::from_iter(it.examples.into_iter().map(example))});
    let shadow = shadow.map(|it| {
        json!({"calls": it.calls, "changed": it.changed, "undecidable": it.undecidable, "differences": Value::from_iter(it.differences.into_iter().map(difference))})
    });
    let json = json!({
        "policy": live.policy, "version": live.version, "candidate": candidate.map(super::policy::row),
        "shadow": shadow, "canary": tally(canary), "rest": tally(rest), "has_jumped": has_jumped,
    });
    Ok(output.print(&json, text)?)
}
