//! Stage 4: the one ledger step of a call, and what its verdict means.

use std::sync::Arc;

use ledger::{Digest, Digester, Key, Ledger, Op, Reason, Refused, Span, Step, Turn, Verdict};
use policy::{Charge, Limit, OnExceed, Period, Policy, Scope, Tool, Window};

use crate::{
    Code, Engine, Refusal,
    breakers::{self, Passage},
    canonical,
    case::Case,
    conversation::step_id,
    permit::Settlement,
    refusal::spoken,
};

/// The rule of a refusal that met a stop and did not cause it.
pub(crate) const ALREADY_STOPPED: &str = "conversation";
/// A quota that has room again within this long is worth waiting for.
const SHORT_WAIT_MS: u64 = 61_000;

pub(crate) struct Admission<'a> {
    /// The conversation's turn, then one operation for each of `limits`, then any for a breaker's probe.
    step: Arc<Step>,
    limits: Vec<&'a Limit>,
    policy: &'a Policy,
    tool: &'a Tool,
    name: &'a str,
    settlement: Settlement,
}

pub(crate) struct Admitted {
    pub(crate) step: Arc<Step>,
    pub(crate) settlement: Settlement,
    pub(crate) alerts: Vec<String>,
}

impl<'a> Admission<'a> {
    pub(crate) fn plan(case: &Case<'a>, tool: &'a Tool, passage: Passage) -> Result<Self, Refusal> {
        let (policy, name) = (&*case.revision.policy, case.call.tool);
        let turn = turn(case, tool);
        let provides = policy.conversation.required.get(name).into_iter().flatten();
        let settlement = Settlement {
            conversation: case.conversation.key,
            tool: turn.tool,
            facts: provides
                .map(|same| canonical::fact(case.revision.keys.fact_key(), name, &case.arguments, same))
                .collect(),
            was_failing: false,
            max_failures: (!tool.poll).then_some(policy.conversation.failures),
            passage,
        };
        let (mut ops, mut limits) = (Vec::with_capacity(4), Vec::new());
        ops.push((case.conversation.key, Op::Turn(turn)));
        let vars = case.vars(tool);
        for limit in policy.limits_of(tool) {
            let charge = limit.charge(&vars).map_err(|fault| {
                if fault.in_arguments {
                    Refusal::invalid(&limit.name, &fault.message)
                } else {
                    Refusal::unevaluable(&limit.name, &fault)
                }
            })?;
            if let Some(charge) = charge {
                ops.push(limit_op(case, limit, charge));
                limits.push(limit);
            }
        }
        ops.extend(passage.probe_ops(case));
        Ok(Self { step: Arc::new(Step { id: step_id(case.id, "admit"), ops }), limits, policy, tool, name, settlement })
    }

    pub(crate) async fn apply(self, engine: &Engine) -> Result<Admitted, Refusal> {
        let verdict = engine.ledger.apply(&self.step).await;
        // One call that is too large by itself is no surge, and must not let its caller pause the tool for all.
        if let Ok(Verdict::Refused(Refused { op, reason: Reason::Wait(_) })) = verdict
            && let Some(limit) = self.limit(op).filter(|limit| limit.on_exceed == OnExceed::OpenBreaker)
        {
            engine.breakers.trip(self.name, self.settlement.passage, &limit.name);
        }
        let readings = self.read(verdict)?;
        let charges = self.limits.iter().zip(self.step.ops.iter().zip(&readings).skip(1));
        let alerts = charges.filter_map(|(limit, ((_, op), &reading))| alert(limit, op, reading)).collect();
        let settlement = Settlement { was_failing: readings.first() != Some(&0), ..self.settlement };
        Ok(Admitted { step: self.step, settlement, alerts })
    }

    pub(crate) async fn peek(&self, ledger: &Ledger) -> Result<(), Refusal> {
        self.read(ledger.peek(&self.step).await).map(drop)
    }

    pub(crate) fn limit_names(&self) -> Vec<String> {
        self.limits.iter().map(|limit| limit.name.clone()).collect()
    }

    fn read(&self, verdict: Result<Verdict, ledger::Error>) -> Result<ledger::Readings, Refusal> {
        match verdict {
            Ok(Verdict::Applied(readings)) => Ok(readings),
            Ok(Verdict::Refused(refused)) => Err(self.explain(refused)),
            Ok(Verdict::Void) | Err(_) => Err(Refusal::unavailable("ledger")),
        }
    }

    fn explain(&self, Refused { op, reason }: Refused) -> Refusal {
        let (name, rules) = (self.name, &self.policy.conversation);
        let looping =
            |rule: &str, message: String| Refusal::new(Code::LoopDetected, format!("conversation.{rule}"), message);
        match reason {
            Reason::Wait(ms) => self.over_limit(op, Some(ms)),
            Reason::TooLarge => self.over_limit(op, None),
            Reason::Stopped => Refusal::stopped(ALREADY_STOPPED),
            Reason::Calls => Refusal::stopped("conversation.max_calls"),
            Reason::ToolCalls => {
                let rule = self.tool.max_calls.as_ref().map_or("conversation", |(_, setting)| setting);
                Refusal::new(
                    Code::QuotaExceeded,
                    rule,
                    format!("`{name}` may not be called again in this conversation; do not retry, and tell the user."),
                )
            }
            Reason::Missing(index) => {
                let (tool, same) = self.tool.requires.get(index).map_or(("", [].as_slice()), |it| (&it.tool, &it.same));
                let same =
                    if same.is_empty() { String::new() } else { format!(" with the same `{}`", same.join("` and `")) };
                let message =
                    format!("`{name}` needs an earlier, successful call to `{tool}`{same}; make that call first.");
                Refusal::new(Code::NotAllowed, format!("tools.{}.requires", self.tool.name), message)
            }
            Reason::Repeats => looping(
                "loops.repeats",
                format!(
                    "You have made this very call {} times in a row; use the answer that you have, or try something else.",
                    rules.repeats
                ),
            ),
            Reason::Cycles => looping(
                "loops.cycles",
                "You are going round the same calls again; stop, and tell the user what is missing.".into(),
            ),
            Reason::Failing(ms) => {
                let message = format!(
                    "`{name}` failed {} times in a row and is paused for {}; stop calling it, and tell the user.",
                    rules.failures,
                    spoken(ms)
                );
                Refusal { retry_after_ms: Some(ms), ..looping("loops.failures", message) }
            }
            Reason::Sequence(index) => {
                let before =
                    rules.forbidden_before.get(name).and_then(|runs| runs.get(index)).map(|run| run.join("`, `"));
                looping(
                    "forbid_sequences",
                    format!(
                        "`{name}` may not come right after `{}`; do not retry, and tell the user.",
                        before.unwrap_or_default()
                    ),
                )
            }
        }
    }

    fn limit(&self, op: usize) -> Option<&Limit> {
        self.limits.get(op.checked_sub(1)?).copied()
    }

    fn over_limit(&self, op: usize, wait_ms: Option<u64>) -> Refusal {
        let Some(limit) = self.limit(op) else {
            // The probes are taken, and their outcome is due soon.
            return breakers::open(self.name, Some(1000));
        };
        let (rule, is_rate) = (limit.name.as_str(), matches!(self.step.ops.get(op), Some((_, Op::Rate { .. }))));
        let code = if is_rate { Code::RateLimited } else { Code::QuotaExceeded };
        match wait_ms {
            _ if limit.on_exceed == OnExceed::StopConversation => Refusal::stopped(rule),
            Some(ms) if is_rate || ms <= SHORT_WAIT_MS => Refusal::new(
                code,
                rule,
                format!("The limit `{rule}` is reached; wait {} before you call again.", spoken(ms)),
            )
            .retry_after(ms),
            Some(ms) => {
                let message = format!(
                    "The limit `{rule}` has no room for this call for another {}; do not retry, and tell the user.",
                    spoken(ms)
                );
                Refusal { retry_after_ms: Some(ms), ..Refusal::new(code, rule, message) }
            }
            None => Refusal::new(
                Code::QuotaExceeded,
                rule,
                format!("This call alone is more than the limit `{rule}` allows; do not retry it, and tell the user."),
            ),
        }
    }
}

fn turn(case: &Case, tool: &Tool) -> Turn {
    let (rules, name, key) = (&case.revision.policy.conversation, case.call.tool, case.revision.keys.fact_key());
    let digests = |run: &Vec<String>| run.iter().map(|name| Digest::of(&[name])).collect();
    Turn {
        tool: Digest::of(&[name]),
        call: (!tool.poll).then(|| canonical::call(key, name, &case.arguments)),
        idle_ms: case.conversation.idle_ms(),
        max_calls: rules.max_calls,
        max_tool_calls: tool.max_calls.as_ref().map(|&(max, _)| max),
        repeats: rules.repeats,
        cycles: rules.cycles,
        remember_tools: rules.longest_forbidden,
        forbidden_after: rules.forbidden_before.get(name).into_iter().flatten().map(digests).collect(),
        requires: tool.requires.iter().map(|it| canonical::fact(key, &it.tool, &case.arguments, &it.same)).collect(),
    }
}

/// The key depends on the policy, the limit's name and kind, and its scope, and not on its amounts:
/// what was spent survives an edit.
fn limit_op(case: &Case, limit: &Limit, charge: Charge) -> (Key, Op) {
    let soft = limit.on_exceed == OnExceed::Alert;
    let (kind, op) = match charge {
        Charge::Rate { per_ms, burst } => ("rate", Op::Rate { per_ms, burst, soft }),
        Charge::Calls { window, max } => ("calls", Op::Count { span: span(window), max, amount: 1, soft }),
        Charge::Sum { window, max, amount } => ("sum", Op::Count { span: span(window), max, amount, soft }),
    };
    let owner = limit.shared.as_ref().map_or([case.revision.policy.name.as_str(), &limit.name], |shared| ["", shared]);
    let mut name = Digester::default();
    let mut add = |parts: &[&str]| parts.iter().for_each(|part| name.part(part.as_bytes()));
    add(&[kind]);
    add(&owner);
    for scope in &limit.per {
        match scope {
            Scope::Tenant => add(&["tenant", &case.call.caller.tenant]),
            Scope::User => add(&["user", &case.call.caller.user]),
            Scope::Conversation => add(&[["conversation"].as_slice(), &case.conversation.parts()].concat()),
            Scope::Agent => add(&["agent", &case.call.caller.agent]),
            Scope::Client => add(&["client", case.call.client()]),
            Scope::Tool => add(&["tool", case.call.tool]),
        }
    }
    let name = name.finish();
    // What belongs to one user lies with that user's conversations. Anything wider is spread out.
    let tag = if limit.per.contains(&Scope::User) { case.conversation.key.tag } else { name };
    (Key { tag, name }, op)
}

fn span(window: Window) -> Span {
    match window {
        Window::Sliding(length) => Span::Sliding(length.as_millis() as u64),
        Window::Calendar(Period::Day) => Span::Calendar(ledger::Period::Day),
        Window::Calendar(Period::Month) => Span::Calendar(ledger::Period::Month),
    }
}

fn alert(limit: &Limit, op: &Op, reading: u64) -> Option<String> {
    let exceeded = || format!("the limit `{}` is exceeded", limit.name);
    match *op {
        Op::Count { max, .. } if reading > max => Some(exceeded()),
        Op::Count { max, amount, .. } => {
            let share = limit.warn_at?;
            let reaches = |used: u64| used as f64 / max as f64 >= share;
            let crossed = reaches(reading) && !reaches(reading.saturating_sub(amount));
            crossed.then(|| format!("the limit `{}` is {:.0}% used", limit.name, share * 100.0))
        }
        _ => (reading == 1).then(exceeded),
    }
}
