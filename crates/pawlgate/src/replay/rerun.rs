//! `replay --model`: has a live model go through recorded conversations again. No tool runs: a call is decided by the
//! policy, and answered from the recording.

use std::{fmt::Write, path::PathBuf, sync::Arc};

use anyhow::{Context, Result, anyhow};
use api::Audited;
use content::json;
use engine::{
    Call, Door, Question,
    replay::{Answer, Script, Verdict},
};
use identity::{Caller, KeyVersions, Root};
use indexmap::IndexMap;
use policy::{Kind, Policy, Tool, spelt};
use serde::Serialize;
use serde_json::{Value, json};
use upstream::{
    Outbound, Secrets, Upstreams,
    converse::{Offer, Turn},
};

use super::{Recording, Step};
use crate::{output::visible, policy_file};

const NO_RESULT: &str = "There is no recorded result for this call.";
/// Requests to the model for one conversation, besides two for each step of its recording.
const SPARE_TURNS: usize = 10;

#[derive(clap::Args)]
#[group(id = "live")]
#[command(next_help_heading = "Against a live model")]
pub(super) struct Args {
    /// Have this model of the policy go through the conversations again, and report how its calls change
    #[arg(long, value_name = "NAME")]
    pub(super) model: Option<String>,
    /// The tools to offer it: an MCP `tools/list`, or a list of either provider's [default: as the recordings used them]
    #[arg(long, value_name = "FILE", requires = "model")]
    tools: Option<PathBuf>,
    /// Its system prompt, after any that the policy pins
    #[arg(long, value_name = "FILE", requires = "model")]
    system: Option<PathBuf>,
    /// At most this many conversations, since each costs tokens
    #[arg(long, default_value_t = 20, value_name = "N", requires = "model")]
    pub(super) conversations: usize,
    /// A folder with a file for each `${secret:name}` that is not in the environment
    #[arg(long, value_name = "DIR", requires = "model")]
    secrets: Option<PathBuf>,
}

#[derive(Default, Serialize)]
pub(super) struct Report {
    id: Value,
    calls: Vec<Change>,
    /// It was still calling tools when it was stopped.
    unfinished: bool,
    tokens: u64,
}

#[derive(Serialize)]
struct Change {
    /// `same`, `changed`, `added` or `dropped`.
    change: &'static str,
    tool: String,
    was: Option<Value>,
    now: Option<Value>,
    /// What the policy makes of it now.
    verdict: Option<&'static str>,
}

pub(super) struct Rerun<'a> {
    policy: &'a Arc<Policy>,
    entry: &'a Tool,
    name: String,
    system: String,
    offers: Vec<Offer>,
    upstreams: Upstreams,
}

impl<'a> Rerun<'a> {
    pub(super) fn new(
        args: &Args,
        policy: &'a Arc<Policy>,
        recordings: &[Recording],
        limit: policy_file::Limit,
        roots: Vec<u8>,
    ) -> Result<Self> {
        let name = [Kind::Model.prefix(), args.model.as_deref().unwrap_or_default()].concat();
        let entry = policy
            .tool(&name)
            .filter(|entry| entry.upstream.is_some())
            .context("--model must be one of the policy's `models`, with an `upstream`")?;
        let read = |path: &Option<PathBuf>| path.as_ref().map(|path| policy_file::read(path, limit)).transpose();
        let system =
            Vec::from_iter(entry.model.iter().filter_map(|model| model.system.clone()).chain(read(&args.system)?))
                .join("\n\n");
        let offers = read(&args.tools)?.map_or_else(
            || Ok(used(recordings)),
            |text| listed(&text).context("--tools must be a JSON list of tools, each with a `name`"),
        )?;

        // Nothing that these keys sign is sent to a model.
        let keys = Arc::new(Root::new(&[b'r'; 32])?.keyring(&policy.name, &KeyVersions::default())?);
        let outbound = Outbound::new(Secrets::new(args.secrets.clone()), None, 64 << 20, roots)?;
        let own = policy.upstreams.iter().filter(|upstream| entry.upstream.as_ref() == Some(&upstream.name));
        let upstreams = Upstreams::of(own, &[], &keys, &outbound, None).map_err(anyhow::Error::msg)?;
        Ok(Self { policy, entry, name: entry.upstream_name(&name).into(), system, offers, upstreams })
    }

    pub(super) async fn play(&self, recording: &Recording, caller: &Caller) -> Result<Report> {
        let (mut script, talk) =
            (Script::new(Arc::clone(self.policy))?, Call::new(caller, "replay", Door::Grpc, "", ""));
        script.restart(chrono::Utc::now().timestamp_micros());
        let mut words =
            recording.user.iter().chain(recording.steps.iter().filter_map(|step| step.user_before.as_ref()));
        let first =
            words.next().with_context(|| format!("the conversation {} has no message of its user", recording.id))?;
        script.say(&talk, first);
        let cap = self.entry.model.as_ref().and_then(|model| model.max_output_tokens).unwrap_or(4096);
        let question = Question { caller, entry: self.entry, name: &self.name, system: &self.system, text: first, cap };
        let (mut turns, mut unused) = (Vec::new(), Vec::from_iter(&recording.steps));
        let mut report = Report { id: recording.id.clone(), unfinished: true, ..Report::default() };

        for _ in 0..2 * recording.steps.len() + SPARE_TURNS {
            let said =
                tokio::time::timeout(self.entry.timeout, self.upstreams.converse(&question, &turns, &self.offers))
                    .await
                    .context("the model did not answer in time")?;
            let said = said
                .map_err(|failure| anyhow!("the model failed: {}", content::Masker::default().text(&failure.detail)))?;
            report.tokens += said.usage.map_or(0, |usage| usage.input + usage.cached_input + usage.output);
            let results = Vec::from_iter(said.calls.iter().map(|[id, name, arguments]| {
                let (tool, now) = (self.policy.known_to_model(name), value(arguments));
                let is_same = |step: &Step| spelt(&step.tool) == *name && value(&step.arguments()) == now;
                let found = unused
                    .iter()
                    .position(|step| is_same(step))
                    .or_else(|| unused.iter().position(|step| spelt(&step.tool) == *name));
                let step = found.map(|index| unused.remove(index));
                let text = step
                    .or_else(|| recording.steps.iter().find(|step| is_same(step)))
                    .map_or(NO_RESULT.into(), Step::text);
                script.wait(super::player::PACE);
                let ruling = script.call(
                    &Call { tool, arguments, ..talk },
                    Answer::Text { text: &text, is_error: step.is_some_and(|step| step.error == Some(true)) },
                    true,
                );
                let change = step.map_or("added", |step| if is_same(step) { "same" } else { "changed" });
                report.calls.push(Change {
                    change,
                    tool: tool.into(),
                    was: step.map(|step| value(&step.arguments())),
                    now: Some(now.clone()),
                    verdict: Some(ruling.verdict.name()),
                });
                (id.clone(), if ruling.verdict == Verdict::Refuse { ruling.message } else { script.shown(tool, &text) })
            }));
            turns.push(Turn::Model(said));
            if !results.is_empty() {
                turns.push(Turn::Results(results));
            } else if let Some(next) = words.next() {
                script.say(&talk, next);
                turns.push(Turn::User(next.clone()));
            } else {
                report.unfinished = false;
                break;
            }
        }
        report.calls.extend(unused.into_iter().map(|step| Change {
            change: "dropped",
            tool: step.tool.clone(),
            was: Some(value(&step.arguments())),
            now: None,
            verdict: None,
        }));
        Ok(report)
    }
}

impl Report {
    pub(super) fn differs(&self) -> bool {
        self.unfinished || self.calls.iter().any(|call| call.change != "same")
    }

    pub(super) fn describe(&self) -> String {
        let same = self.calls.iter().filter(|call| call.change == "same").count();
        let mut text = format!(
            "{}: {same} call(s) the same, in {} tokens{}",
            self.id,
            self.tokens,
            if self.unfinished { "; stopped while it was still calling" } else { "" }
        );
        for Change { change, tool, was, now, verdict } in self.calls.iter().filter(|call| call.change != "same") {
            let arguments =
                Vec::from_iter(was.iter().chain(now).map(|it| format!("{:.300}", it.to_string()))).join(" to ");
            let verdict = verdict
                .filter(|&verdict| verdict != "allow")
                .map(|verdict| format!("  ({verdict})"))
                .unwrap_or_default();
            write!(text, "\n  {change:<8} {tool} {arguments}{verdict}").ok();
        }
        visible(&text, &['\n'])
    }
}

/// Makes recordings of an audit's conversations.
#[derive(Default)]
pub(super) struct Gathered(IndexMap<[String; 4], (Recording, Vec<String>)>);

impl Gathered {
    pub(super) fn add(&mut self, event: Audited, most: usize) {
        let (key, said) = (event.conversation().map(String::from), event.entry.filter(|entry| entry.kind == "message"));
        if said.is_some() && self.0.len() < most {
            let id = json!(Vec::from_iter(key.iter().filter(|part| !part.is_empty()).cloned()).join("/"));
            self.0.entry(key.clone()).or_insert_with(|| (Recording { id, user: None, steps: Vec::new() }, Vec::new()));
        }
        let Some((recording, words)) = self.0.get_mut(&key) else { return };
        words.extend(said.map(|entry| entry.text));
        if let Some(decision) = event.decision.filter(|it| Kind::of(&it.tool) == Kind::Tool) {
            let outcome = event.outcome.unwrap_or_default();
            let result = content::summary::source(&outcome.result, outcome.result_form != api::form::RESULT)
                .filter(|text| !text.is_empty());
            recording.steps.push(Step {
                tool: decision.tool,
                args: serde_json::value::RawValue::from_string(decision.arguments).ok(),
                result: result.as_deref().map_or(NO_RESULT, str::trim_end).into(),
                error: Some(outcome.status == "error"),
                user_before: Some(std::mem::take(words).join("\n")).filter(|words| !words.is_empty()),
            });
        }
    }

    pub(super) fn into_recordings(self) -> impl Iterator<Item = Recording> {
        self.0.into_values().map(|(recording, words)| Recording {
            user: recording.steps.is_empty().then(|| words.join("\n")),
            ..recording
        })
    }
}

fn value(json: &str) -> Value {
    serde_json::from_str(json).unwrap_or_else(|_| json.into())
}

fn listed(text: &str) -> Option<Vec<Offer>> {
    let list = json::parse(text, 64).ok()?;
    let offer = |tool: &Value| {
        let tool = tool.get("function").unwrap_or(tool);
        let schema = ["inputSchema", "input_schema", "parameters"].into_iter().find_map(|key| tool.get(key).cloned());
        let description = tool.get("description").and_then(Value::as_str).unwrap_or_default().into();
        Some(Offer {
            name: spelt(tool.get("name")?.as_str()?),
            description,
            schema: schema.unwrap_or(json!({"type": "object"})),
        })
    };
    list.pointer("/result/tools").or(list.get("tools")).unwrap_or(&list).as_array()?.iter().map(offer).collect()
}

/// Each with the arguments that it was seen with.
fn used(recordings: &[Recording]) -> Vec<Offer> {
    let mut tools = IndexMap::<String, serde_json::Map<String, Value>>::new();
    for step in recordings.iter().flat_map(|recording| &recording.steps) {
        let schema = |value: &Value| match value {
            Value::String(_) => json!({"type": "string"}),
            Value::Number(_) => json!({"type": "number"}),
            Value::Bool(_) => json!({"type": "boolean"}),
            Value::Array(_) => json!({"type": "array", "items": {}}),
            _ => json!({}),
        };
        tools.entry(spelt(&step.tool)).or_default().extend(
            value(&step.arguments())
                .as_object()
                .into_iter()
                .flatten()
                .map(|(name, value)| (name.clone(), schema(value))),
        );
    }
    tools
        .into_iter()
        .map(|(name, properties)| Offer {
            name,
            description: String::new(),
            schema: json!({"type": "object", "properties": properties}),
        })
        .collect()
}
