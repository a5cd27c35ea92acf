//! The format of `audit export`, which `replay` reads back.

use std::collections::BTreeMap;

use api::id;
use api::{Audited, Change, Decision, Entry, Outcome};
use chrono::{DateTime, SecondsFormat};
use console::account::{Tokens, arguments_sent};
use content::json;
use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json, value::RawValue};
use uuid::Uuid;

use crate::output::{some, timestamp};

/// Entries that wait for a call of their conversation. Past this many bytes the older half is let go.
const MAX_WAITING: usize = 256 << 20;

/// One call.
#[derive(Serialize, Deserialize)]
pub(crate) struct Line {
    id: Uuid,
    time: String,
    trace: Option<String>,
    tenant: String,
    user: String,
    agent: Option<String>,
    client: String,
    identity: Option<Box<RawValue>>,
    conversation: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    before: Vec<EntryLine>,
    tool: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    method: String,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    continues: bool,
    tool_call_id: Option<String>,
    origin: Option<String>,
    reason: Option<String>,
    arguments: Option<Box<RawValue>>,
    set_args: Option<Box<RawValue>>,
    #[serde(skip_deserializing, skip_serializing_if = "Option::is_none")]
    arguments_sent: Option<Box<RawValue>>,
    verdict: String,
    code: Option<String>,
    rule: String,
    message: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    repeats: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    approval_id: Option<String>,
    #[serde(default)]
    alerts: Vec<String>,
    #[serde(default)]
    tainted: bool,
    outcome: Option<Ended>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tokens: Option<Tokens>,
    mode: String,
    policy: String,
    policy_version: u64,
    door: String,
    node: String,
    #[serde(default)]
    replay: ForReplay,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Ended {
    status: String,
    duration_ms: f64,
    code: Option<String>,
    detail: Option<String>,
    result: Option<Box<RawValue>>,
    result_form: Option<String>,
    result_bytes: u64,
    result_tokens: u64,
    returns: Option<String>,
    cleaning: Vec<String>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct ForReplay {
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    intent_doubted: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    flagged: bool,
    ledger_ms: u64,
    order: u64,
    counted_order: u64,
    ended_order: u64,
    circumstantial: bool,
    #[serde(skip_serializing_if = "String::is_empty")]
    idempotency_key: String,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    hidden: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    vouched: BTreeMap<String, i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error_percent: Option<u32>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct EntryLine {
    kind: String,
    time: String,
    text: Option<String>,
    order: u64,
}

/// Makes lines of events. An entry goes with the next call of its conversation.
#[derive(Default)]
pub(crate) struct Lines {
    waiting: HashMap<[String; 4], Vec<Entry>>,
    bytes: usize,
}

impl Lines {
    pub(crate) fn take(&mut self, event: Audited) -> Option<Line> {
        let size = |entry: &Entry| entry.text.len() + 512;
        let key = (event.entry.is_some() || !self.waiting.is_empty()).then(|| event.conversation().map(String::from));
        if let Some(entry) = event.entry {
            let newest = entry.at_us;
            if entry.is_replayed() {
                self.bytes += size(&entry);
                self.waiting.entry(key?).or_default().push(entry);
            }
            if self.bytes > MAX_WAITING {
                let middle = self.waiting.values().flatten().map(|entry| entry.at_us).min()?.midpoint(newest);
                self.waiting.retain(|_, entries| entries.last().is_some_and(|last| last.at_us > middle));
                self.bytes = self.waiting.values().flatten().map(size).sum();
            }
            return None;
        }
        let before = key.and_then(|key| self.waiting.remove(&key)).unwrap_or_default();
        self.bytes -= before.iter().map(size).sum::<usize>();
        let line =
            |it: Entry| EntryLine { kind: it.kind, time: micros(it.at_us), text: some(it.text), order: it.order };
        Some(Line { before: before.into_iter().map(line).collect(), ..Line::new(event)? })
    }
}

impl Line {
    fn new(Audited { decision, outcome, node, .. }: Audited) -> Option<Self> {
        let it = decision?;
        let replay = ForReplay {
            intent_doubted: it.intent_doubted,
            flagged: it.flagged,
            ledger_ms: it.ledger_ms,
            order: it.order,
            counted_order: it.counted_order,
            ended_order: outcome.as_ref().map_or(0, |outcome| outcome.order),
            circumstantial: it.circumstantial,
            idempotency_key: it.idempotency_key.clone(),
            hidden: it.hidden.clone(),
            vouched: it.vouched.clone(),
            error_percent: it.error_percent,
        };
        let ended = |it: Outcome| Ended {
            status: it.status,
            duration_ms: it.duration_us as f64 / 1e3,
            code: some(it.code),
            detail: some(it.detail),
            result: match it.result_form.as_str() {
                "" => None,
                api::form::RESULT | api::form::ERROR => raw(&it.result),
                _ => raw(&json::quote(&it.result)),
            },
            result_form: some(it.result_form),
            result_bytes: it.result_bytes,
            result_tokens: it.result_tokens,
            returns: some(it.returns),
            cleaning: it.cleaning,
        };
        Some(Self {
            tokens: Tokens::of(&it, outcome.as_ref()),
            id: id(&it.call_id),
            time: micros(it.at_us),
            trace: Some(id(it.trace()).simple().to_string()),
            arguments: raw(&it.arguments),
            set_args: raw(&it.set_args),
            arguments_sent: arguments_sent(&it).and_then(|sent| raw(&sent)),
            identity: raw(&it.identity),
            verdict: if it.code.is_empty() { "allow" } else { "refuse" }.into(),
            tenant: it.tenant,
            user: it.user,
            agent: some(it.agent),
            client: it.client,
            conversation: some(it.conversation),
            before: Vec::new(),
            tool: it.tool,
            method: it.method,
            continues: it.continues,
            tool_call_id: some(it.tool_call_id),
            origin: Some(if it.by_person { "person" } else { "model" }.into()),
            reason: some(it.reason),
            code: some(it.code),
            rule: it.rule,
            message: some(it.message),
            approval_id: some(it.approval_id),
            repeats: (it.repeats > 0).then_some(it.repeats),
            alerts: it.alerts.into_iter().chain(outcome.iter().flat_map(|outcome| outcome.alerts.clone())).collect(),
            tainted: it.tainted,
            outcome: outcome.map(ended),
            mode: if it.observed { "observe" } else { "enforce" }.into(),
            policy: it.policy,
            policy_version: it.policy_version,
            door: it.door,
            node,
            replay,
        })
    }

    /// The events that it was made of, as far as a replay reads them.
    pub(crate) fn into_events(self) -> anyhow::Result<impl Iterator<Item = Audited>> {
        let time = |text: &str| {
            DateTime::parse_from_rfc3339(text)
                .map(|time| time.timestamp_micros())
                .map_err(|_| anyhow::anyhow!("`{text:.100}` is not a time"))
        };
        let text = |raw: Option<Box<RawValue>>| raw.map(|raw| Box::<str>::from(raw).into_string()).unwrap_or_default();
        let ForReplay {
            intent_doubted,
            flagged,
            ledger_ms,
            order,
            counted_order,
            ended_order,
            circumstantial,
            idempotency_key,
            hidden,
            vouched,
            error_percent,
        } = self.replay;
        let decision = Decision {
            call_id: self.id.as_bytes().to_vec().into(),
            at_us: time(&self.time)?,
            trace_id: self
                .trace
                .and_then(|trace| trace.parse::<Uuid>().ok())
                .map(|trace| trace.as_bytes().to_vec().into())
                .unwrap_or_default(),
            policy: self.policy,
            door: self.door,
            tenant: self.tenant,
            user: self.user,
            agent: self.agent.unwrap_or_default(),
            client: self.client,
            identity: text(self.identity),
            conversation: self.conversation.unwrap_or_default(),
            tool: self.tool,
            continues: self.continues,
            arguments: text(self.arguments),
            code: self.code.unwrap_or_default(),
            rule: self.rule,
            observed: self.mode == "observe",
            approval_id: self.approval_id.unwrap_or_default(),
            ledger_ms,
            order,
            counted_order,
            circumstantial,
            idempotency_key,
            hidden,
            vouched,
            error_percent,
            intent_doubted,
            flagged,
            ..Decision::default()
        };
        let outcome = self.outcome.map(|it| {
            let (result, result_form) = (text(it.result), it.result_form.unwrap_or_default());
            let result = json::string(&result).map(String::from).unwrap_or(result);
            Outcome {
                status: it.status,
                code: it.code.unwrap_or_default(),
                order: ended_order,
                usage: self.tokens.map(|Tokens { input, cached_input, output, estimated, .. }| api::Usage {
                    input,
                    cached_input,
                    output,
                    estimated,
                }),
                detail: it.detail.unwrap_or_default(),
                returns: it.returns.unwrap_or_default(),
                result_bytes: it.result_bytes,
                cleaning: it.cleaning,
                result,
                result_form,
                ..Outcome::default()
            }
        });
        let mut events = Vec::new();
        for it in self.before {
            let Decision { tenant, user, agent, conversation, .. } = decision.clone();
            let (at_us, text) = (time(&it.time)?, it.text.unwrap_or_default());
            let entry = Entry {
                kind: it.kind,
                at_us,
                text,
                order: it.order,
                tenant,
                user,
                agent,
                conversation,
                ..Entry::default()
            };
            events.push(Audited { entry: Some(entry), ..Audited::default() });
        }
        Ok(events.into_iter().chain([Audited { decision: Some(decision), outcome, ..Audited::default() }]))
    }
}

/// Any event as JSON: a call as its line, and anything else with a `kind`.
pub(crate) fn any_event(event: Audited) -> serde_json::Result<String> {
    let value: Value = match (event.entry, event.change) {
        (Some(it), _) => json!({
            "kind": it.kind, "id": id(&it.id), "time": micros(it.at_us), "trace": (!it.trace_id.is_empty()).then(|| id(&it.trace_id).simple().to_string()),
            "tenant": some(it.tenant), "user": some(it.user), "agent": some(it.agent), "conversation": some(it.conversation),
            "address": some(it.address), "text": some(it.text), "repeats": it.repeats, "door": some(it.door), "node": event.node,
        }),
        (_, Some(Change { id, at_us, by, action, detail, tenant })) => {
            json!({"kind": "change", "id": id, "time": micros(at_us), "by": by, "action": action, "detail": detail, "tenant": some(tenant)})
        }
        (entry, change) => return serde_json::to_string(&Line::new(Audited { entry, change, ..event })),
    };
    Ok(value.to_string())
}

fn micros(at_us: i64) -> String {
    timestamp(at_us, SecondsFormat::Micros)
}

/// In JSON a line break can only be space between tokens, and here it would end the line.
fn raw(text: &str) -> Option<Box<RawValue>> {
    RawValue::from_string(text.replace(['\n', '\r'], " ")).ok()
}
