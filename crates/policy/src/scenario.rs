//! Scenarios: calls, and what a policy should make of them.

use std::time::Duration;

use chrono::DateTime;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::{
    Diagnostics, Policy,
    compile::{duration, parse},
    diagnostic::unknown,
    located::{At, Maybe},
};

const MAX_TIMES: u32 = 1_000_000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default)]
    caller: Who,
    scenarios: At<Vec<WrittenScenario>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenScenario {
    name: At<String>,
    #[serde(default)]
    caller: Who,
    #[serde(default)]
    at: Maybe<String>,
    steps: Vec<At<WrittenStep>>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
struct WrittenStep {
    user: Maybe<String>,
    wait: Maybe<String>,
    call: Maybe<String>,
    caller: Who,
    args: Maybe<Map<String, Value>>,
    key: Maybe<String>,
    times: Maybe<u32>,
    result: Maybe<Value>,
    error: Maybe<String>,
    fails: Maybe<Failure>,
    approved: Maybe<bool>,
    expect: Maybe<String>,
    rule: Maybe<String>,
}

/// A caller. What it leaves out comes from the scenario's, then from the file's.
#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Who {
    pub user: Option<String>,
    pub tenant: Option<String>,
    pub agent: Option<String>,
    pub client: Option<String>,
    pub conversation: Option<String>,
    pub roles: Option<Vec<String>>,
    pub scopes: Option<Vec<String>>,
    pub claims: Option<Map<String, Value>>,
    pub delegation_depth: Option<u32>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Failure {
    /// The call was sent, and no answer came.
    Timeout,
    /// It could not be sent.
    Unreachable,
}

pub struct Scenario {
    pub name: String,
    /// When it begins, in microseconds since the Unix epoch.
    pub at_us: Option<i64>,
    pub steps: Vec<Step>,
}

pub struct Step {
    pub line: usize,
    pub caller: Who,
    pub act: Act,
}

pub enum Act {
    Say(String),
    Wait(Duration),
    Call(Box<Attempt>),
}

pub struct Attempt {
    pub tool: String,
    /// JSON text. Here and in `key`, `{n}` stands for which of the `times` it is.
    pub arguments: String,
    pub key: Option<String>,
    pub times: u32,
    /// The tool's answer, and whether it is an error.
    pub answer: Result<(String, bool), Failure>,
    /// Whether a person approves it, if one is asked.
    pub is_approved: bool,
    /// A verdict, `repeat`, or a refusal's code.
    pub expect: String,
    pub rule: Option<String>,
}

/// `codes` are those that a refusal can have.
pub fn read(source: &str, policy: &Policy, codes: &[&str]) -> Result<Vec<Scenario>, Diagnostics> {
    let (file, mut faults) = (parse::<File>(source)?, Diagnostics::default());
    let expectable = [&["allow", "approve", "refuse", "repeat"], codes].concat();
    if file.scenarios.is_empty() {
        faults.add(file.scenarios.place, "there is no scenario, so nothing would be tested");
    }
    let mut scenarios = Vec::new();
    for written in file.scenarios.value {
        if written.steps.iter().all(|step| step.call.get().is_none()) {
            faults.add(written.name.place, "this scenario has no `call`, so it would test nothing");
        }
        let time = |text: &str| {
            DateTime::parse_from_rfc3339(text).map_err(|_| "write a time such as `2027-01-31T09:00:00Z`".into())
        };
        let at_us = written.at.get().and_then(|at| faults.ok(at.place, time(at))).map(|at| at.timestamp_micros());
        // A misspelt tool is refused too, and would pass for a rule that works.
        let to_listed = written.steps.iter().filter(|step| step.rule.get().is_none_or(|rule| rule.value != "tools"));
        for tool in to_listed.filter_map(|step| step.call.get()).filter(|tool| policy.tool(tool).is_none()) {
            faults.add(tool.place, format!("{}; if that is the test, add `rule: tools`", policy.tools.no_such(tool)));
        }
        let caller = written.caller.or(&file.caller);
        let steps = written.steps.iter().filter_map(|step| {
            Some(Step {
                line: step.place.line,
                caller: step.caller.or(&caller),
                act: act(step, &expectable, &mut faults)?,
            })
        });
        scenarios.push(Scenario { name: written.name.value, at_us, steps: steps.collect() });
    }
    if faults.0.is_empty() { Ok(scenarios) } else { Err(faults) }
}

fn act(step: &At<WrittenStep>, expectable: &[&str], faults: &mut Diagnostics) -> Option<Act> {
    let answers = [step.result.place(), step.error.place(), step.fails.place()];
    let others = [
        step.args.place(),
        step.key.place(),
        step.times.place(),
        step.approved.place(),
        step.expect.place(),
        step.rule.place(),
    ];
    if let Some(place) = others.into_iter().chain(answers).flatten().next().filter(|_| step.call.get().is_none()) {
        faults.add(place, "this is for a step with `call`");
    }
    if let Some(place) = answers.into_iter().flatten().nth(1) {
        faults.add(place, "a call has at most one of `result`, `error` and `fails`");
    }
    if let Some(expect) = step.expect.get().filter(|expect| !expectable.contains(&expect.as_str())) {
        faults.add(expect.place, unknown("verdict or code", expect, expectable.iter().copied()));
    }
    if let Some(times) = step.times.get().filter(|times| !(1..=MAX_TIMES).contains(&times.value)) {
        faults.add(times.place, "`times` lies between 1 and a million");
    }
    match (step.user.value(), step.wait.get(), step.call.value()) {
        (Some(words), None, None) => Some(Act::Say(words)),
        (None, Some(wait), None) => faults.ok(wait.place, duration(wait)).map(Act::Wait),
        (None, None, Some(tool)) => Some(Act::Call(Box::new(Attempt {
            tool,
            arguments: Value::Object(step.args.value().unwrap_or_default()).to_string(),
            key: step.key.value(),
            times: step.times.value().unwrap_or(1),
            answer: match (step.fails.value(), step.error.value(), step.result.value()) {
                (Some(failure), ..) => Err(failure),
                (_, Some(error), _) => Ok((error, true)),
                (.., Some(Value::String(text))) => Ok((text, false)),
                (.., data) => Ok((data.map(|data| data.to_string()).unwrap_or_default(), false)),
            },
            is_approved: step.approved.value().unwrap_or(true),
            expect: step.expect.value().unwrap_or_else(|| "allow".into()),
            rule: step.rule.value(),
        }))),
        _ => faults.ok(step.place, Err("a step has exactly one of `user`, `wait` and `call`".into())),
    }
}

impl Who {
    fn or(&self, usual: &Self) -> Self {
        let (own, usual) = (self.clone(), usual.clone());
        Self {
            user: own.user.or(usual.user),
            tenant: own.tenant.or(usual.tenant),
            agent: own.agent.or(usual.agent),
            client: own.client.or(usual.client),
            conversation: own.conversation.or(usual.conversation),
            roles: own.roles.or(usual.roles),
            scopes: own.scopes.or(usual.scopes),
            claims: own.claims.or(usual.claims),
            delegation_depth: own.delegation_depth.or(usual.delegation_depth),
        }
    }

    pub fn caller(&self) -> identity::Caller {
        let own = self.clone();
        identity::Caller {
            agent: own.agent.unwrap_or_default(),
            client: own.client,
            roles: own.roles.unwrap_or_default(),
            scopes: own.scopes.unwrap_or_default(),
            delegation_depth: own.delegation_depth.unwrap_or_default(),
            claims: own.claims.unwrap_or_default().into(),
            ..identity::Caller::anonymous(
                own.user.as_deref().unwrap_or("user"),
                own.tenant.as_deref().unwrap_or("default"),
            )
        }
    }
}
