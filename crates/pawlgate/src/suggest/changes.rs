//! What to change, and why. Every change tightens the policy.

use foldhash::HashMap;
use policy::{Policy, Tool};
use serde_json::Value;

use super::{
    baseline::{Baseline, Spread},
    draft::Draft,
};

/// Fewer calls, or conversations, than this say nothing of what is usual.
const LEAST: u64 = 3;

pub(super) struct Suggestion {
    pub(super) change: String,
    pub(super) evidence: String,
    /// What would refuse a call because of it, and for a tool's own setting, the tool's entry.
    pub(super) rule: (String, Option<String>),
    edit: Edit,
}

enum Edit {
    RemoveTool { name: String, action: Option<String> },
    Set(Vec<String>, Value),
}

/// `peaks` are the highest counts of the limits without the conversations that lie far outside.
pub(super) fn find(
    policy: &Policy,
    written: &Draft,
    baseline: &Baseline,
    peaks: &HashMap<String, u64>,
) -> Vec<Suggestion> {
    let (mut found, spreads) = (Vec::new(), baseline.calls_per_tool());
    for tool in policy.tools().iter().filter(|tool| !tool.kind.is_relayed()) {
        let Some(used) = baseline.tools.get(&tool.name) else {
            found.extend(unused(policy, tool, baseline));
            continue;
        };
        let allowed: Vec<_> =
            tool.allow_params().map_or_else(|| used.arguments.iter().collect(), |names| names.iter().collect());
        let is_read = |name: &str| policy.arguments_read(tool).any(|read| read == name);
        let (mut kept, dropped): (Vec<_>, Vec<_>) =
            allowed.into_iter().map(String::as_str).partition(|name| used.arguments.contains(*name) || is_read(name));
        if used.calls >= LEAST
            && !used.is_partial
            && !tool.name.contains('*')
            && (tool.allow_params().is_none() || !dropped.is_empty())
        {
            for name in policy.arguments_read(tool).filter(|name| {
                tool.allow_params().is_none() && written.get(&["tools", &tool.name, "set_args", name]).is_none()
            }) {
                kept.extend((!kept.contains(&name)).then_some(name));
            }
            let unused = if dropped.is_empty() { "any other".into() } else { format!("`{}`", dropped.join("` or `")) };
            let evidence = format!("None of its {} calls had {unused}.", used.calls);
            found.push(set(&["tools", &tool.name, "allow_params"], kept.into(), evidence));
        }
        let cap = spreads
            .get(tool.name.as_str())
            .filter(|_| !tool.poll)
            .and_then(|spread| fit(spread, tool.max_calls.as_ref().map(|&(max, _)| max)));
        found.extend(
            cap.map(|(cap, evidence)| set(&["tools", &tool.name, "max_calls_per_conversation"], cap.into(), evidence)),
        );
    }
    let cap = fit(&baseline.calls_per_conversation(), policy.conversation.max_calls);
    found.extend(cap.map(|(cap, evidence)| set(&["conversation", "max_calls"], cap.into(), evidence)));

    let mut peaks: Vec<_> = peaks.iter().filter(|_| baseline.conversations.len() as u64 >= LEAST).collect();
    peaks.sort();
    for (name, &peak) in peaks {
        for (key, peak) in [("calls", peak as f64), ("max", peak as f64 / policy::SUM_SCALE)] {
            let cap = with_room(peak.ceil() as u64);
            if written.get(&["limits", name, key]).and_then(Value::as_f64).is_some_and(|now| (cap as f64) < now) {
                let evidence = format!("Its fullest counter reached {peak}.");
                found.push(Suggestion {
                    rule: (name.clone(), None),
                    ..set(&["limits", name, key], cap.into(), evidence)
                });
            }
        }
    }
    found
}

fn unused(policy: &Policy, tool: &Tool, baseline: &Baseline) -> Option<Suggestion> {
    let others = || policy.tools().iter().filter(|other| other.name != tool.name);
    let needs_it = |other: &Tool| {
        other.fallback.as_ref() == Some(&tool.name) || other.requires.iter().any(|it| it.tool == tool.name)
    };
    // Without its own entry, a tool would fall under a glob, which may allow more.
    if others().any(|other| {
        other.name.contains('*') && policy::globs_overlap(&other.name, &tool.name)
            || needs_it(other) && baseline.tools.contains_key(&other.name)
    }) {
        return None;
    }
    Some(Suggestion {
        change: format!("Remove the tool `{}`.", tool.name),
        evidence: format!("None of the {} calls was to it.", baseline.calls),
        rule: ("tools".into(), Some(tool.name.clone())),
        edit: Edit::RemoveTool { name: tool.name.clone(), action: tool.action.clone() },
    })
}

fn fit(spread: &Spread, now: Option<u64>) -> Option<(u64, String)> {
    let (Spread { conversations, median, most, .. }, cap) = (spread, with_room(spread.most));
    let evidence = format!(
        "In {conversations} conversations the median was {median}, and the most, but for those far outside, {most}."
    );
    (*conversations as u64 >= LEAST && now.is_none_or(|now| cap < now)).then_some((cap, evidence))
}

fn with_room(most: u64) -> u64 {
    most + most.div_ceil(2).max(1)
}

fn set(path: &[&str], value: Value, evidence: String) -> Suggestion {
    let (setting, edit) = (path.join("."), Edit::Set(path.iter().map(|&key| key.into()).collect(), value.clone()));
    Suggestion { change: format!("Set `{setting}` to {value}."), evidence, rule: (setting, None), edit }
}

impl Suggestion {
    pub(super) fn apply(&self, draft: &mut Draft) -> Option<()> {
        let (name, action) = match &self.edit {
            Edit::Set(path, value) => {
                return draft.set(&Vec::from_iter(path.iter().map(String::as_str)), value.clone());
            }
            Edit::RemoveTool { name, action } => (name, action),
        };
        draft.remove(&["tools", name])?;
        let tools = draft.get(&["tools"])?.as_object()?;
        let actions: Vec<_> =
            tools.values().filter_map(|tool| Some(tool.get("action")?.as_str()?.to_owned())).collect();
        let names: Vec<_> = tools.keys().cloned().collect();
        // A pattern goes if it named this tool, and now names none.
        let is_dead = |pattern: &str, own: Option<&String>, left: &[String]| {
            own.is_some_and(|own| policy::globs_overlap(pattern, own))
                && !left.iter().any(|other| policy::globs_overlap(pattern, other))
        };
        let count = |draft: &Draft, path: &[&str]| draft.get(path).and_then(Value::as_array).map_or(0, Vec::len);
        let rules = (0..count(draft, &["rules"])).rev().flat_map(|index| {
            ["allow", "deny", "approve"].map(|verb| vec!["rules".into(), index.to_string(), verb.into()])
        });
        let limits = draft
            .get(&["limits"])
            .and_then(Value::as_object)
            .into_iter()
            .flatten()
            .map(|(name, _)| vec!["limits".into(), name.clone()]);
        for selector in Vec::<Vec<String>>::from_iter(rules.chain(limits)) {
            for (key, own, left) in [("tools", Some(name), &names), ("actions", action.as_ref(), &actions)] {
                let list = Vec::from_iter(selector.iter().map(String::as_str).chain([key]));
                for index in (0..count(draft, &list)).rev() {
                    let place = index.to_string();
                    let item = [list.as_slice(), &[&place]].concat();
                    if is_dead(draft.get(&item)?.as_str()?, own, left) {
                        draft.remove(if count(draft, &list) == 1 { list.get(..2)? } else { &item })?;
                    }
                }
            }
        }
        for index in (0..count(draft, &["conversation", "forbid_sequences"])).rev() {
            let sequence = ["conversation", "forbid_sequences", &index.to_string()];
            if draft.get(&sequence)?.as_array()?.contains(&name.as_str().into()) {
                draft.remove(&sequence)?;
            }
        }
        for section in [["limits"].as_slice(), &["conversation", "forbid_sequences"], &["conversation"]] {
            if draft.get(section).is_some_and(|left| {
                left.as_object().is_some_and(|it| it.is_empty()) || left.as_array().is_some_and(Vec::is_empty)
            }) {
                draft.remove(section)?;
            }
        }
        Some(())
    }
}
