//! What a record says, in words. The pages and `audit show` tell it alike.

use api::{Audited, Decision, Outcome};
use content::json::Object;
use serde::{Deserialize, Serialize};

/// Of a model request.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Tokens {
    pub input: u64,
    pub cached_input: u64,
    pub output: u64,
    reserved: u64,
    charged: u64,
    pub estimated: bool,
}

impl Tokens {
    /// One that has not been seen to end stays charged in full.
    pub fn of(decision: &Decision, outcome: Option<&Outcome>) -> Option<Self> {
        let (reserved, is_model) = (decision.reserved_tokens, policy::Kind::of(&decision.tool) == policy::Kind::Model);
        let Some(outcome) = outcome else {
            return (is_model && decision.was_let_through()).then(|| Self {
                reserved,
                charged: reserved,
                estimated: true,
                ..Self::default()
            });
        };
        let api::Usage { input, cached_input, output, estimated } = outcome.usage?;
        Some(Self { input, cached_input, output, reserved, charged: outcome.charged_tokens, estimated })
    }

    fn describe(&self) -> String {
        let Self { input, cached_input, output, reserved, charged, estimated } = self;
        format!(
            "{charged} charged of {reserved} reserved{}; {input} in, {cached_input} cached, {output} out",
            if *estimated { ", by estimate" } else { "" }
        )
    }
}

/// `None` where they are the arguments as received, or were never sent.
pub fn arguments_sent(decision: &Decision) -> Option<String> {
    let set = Object::parse(&decision.set_args).ok().filter(|_| decision.was_let_through())?;
    let mut arguments = Object::parse(&decision.arguments).ok()?;
    set.iter().for_each(|(name, value)| arguments.set(name, value));
    Some(arguments.text().into_owned())
}

/// What happened, and to what.
pub fn headline(event: &Audited) -> (&str, String) {
    match (&event.decision, &event.entry, &event.change) {
        (Some(it), ..) => {
            let verb = match policy::Kind::of(&it.tool) {
                policy::Kind::Model => "agent asks",
                policy::Kind::Route => "user sends",
                _ if it.by_person => "person calls",
                _ => "model calls",
            };
            (verb, format!("{} {}", it.tool, it.arguments))
        }
        (_, Some(entry), _) if entry.kind == "message" => ("user says", entry.text.clone()),
        (_, Some(entry), _) if entry.kind == "delegation" => ("delegates", entry.text.clone()),
        (_, Some(entry), _) if entry.kind == "resume" => ("resumed", "by an operator".into()),
        (_, Some(entry), _) => ("turned away", format!("{}: {}", entry.address, entry.text)),
        (.., Some(change)) => (&change.action, format!("by {}: {}", change.by, change.detail)),
        _ => ("", String::new()),
    }
}

/// What is known of a call besides its arguments, reason, verdict and alerts, with labels.
pub fn facts<'a>(it: &Decision, event: &'a Audited) -> Vec<(&'a str, String)> {
    let mut facts = vec![
        ("method", it.method.clone()),
        ("continues", if it.continues { "an earlier call, with the input that it asked for" } else { "" }.into()),
        ("delegated to", Vec::from_iter(it.standing().delegation.into_iter().rev()).join(", then ")),
        ("sent as", arguments_sent(it).unwrap_or_default()),
        ("tokens", Tokens::of(it, event.outcome.as_ref()).map(|tokens| tokens.describe()).unwrap_or_default()),
    ];
    match &event.outcome {
        Some(outcome) => {
            let size = (outcome.result_bytes > 0)
                .then(|| format!(", {} bytes, about {} tokens", outcome.result_bytes, outcome.result_tokens));
            facts.extend([
                (
                    outcome.status.as_str(),
                    format!("after {:.1} ms{}", outcome.duration_us as f64 / 1e3, size.unwrap_or_default()),
                ),
                ("detail", outcome.detail.clone()),
                ("result", outcome.result.clone()),
                ("cleaning", outcome.cleaning.join(", ")),
                ("model got", outcome.code.clone()),
            ]);
        }
        None if it.was_let_through() => facts.push(("unfinished", "it has not been seen to end".into())),
        None => {}
    }
    let trace = (!it.trace_id.is_empty()).then(|| format!(", trace {}", api::id(&it.trace_id).simple()));
    let tool_call = (!it.tool_call_id.is_empty()).then(|| format!(", tool call {}", it.tool_call_id));
    let others = String::from_iter(trace.into_iter().chain(tool_call));
    facts.push(("id", format!("{}{others}, {} at {}", api::id(&it.call_id), it.door, event.node)));
    facts.retain(|(_, text)| !text.is_empty());
    facts
}
