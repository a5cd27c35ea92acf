//! Metrics and spans, by OpenTelemetry's conventions for MCP and GenAI. Both are made when a call ends, from
//! what its permit carries, so a call may end at another node than it began at.

mod parent;
mod spans;

use std::sync::Arc;

use api::{Decision, Outcome};
use opentelemetry::{
    KeyValue,
    metrics::{Counter, Histogram, Meter},
};
use opentelemetry_sdk::trace::SpanProcessor;
pub use parent::Parent;
use serde::{Deserialize, Serialize};
use spans::Traced;

use crate::{Door, case::Case, records::now_us};

/// In seconds. The conventions' own, after a few for calls that take less than 10 ms.
const BUCKETS: [f64; 17] =
    [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1., 2., 5., 10., 30., 60., 120., 300.];

/// The default reports nothing, and costs nothing.
#[derive(Clone, Default)]
pub struct Telemetry {
    instruments: Option<Instruments>,
    /// Where spans go, and the share of the traces that begin here which are sampled.
    spans: Option<(Arc<dyn SpanProcessor>, f64)>,
}

#[derive(Clone)]
struct Instruments {
    calls: Counter<u64>,
    strangers: Counter<u64>,
    result_tokens: Counter<u64>,
    /// Of input, and of output.
    model_tokens: [Counter<u64>; 2],
    inferred: Histogram<f64>,
    served: Histogram<f64>,
    sent: Histogram<f64>,
    executed: Histogram<f64>,
}

/// What is kept of a call until it ends.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Watched {
    door: Door,
    /// The name of the tool's entry. Callers choose the names of other tools, which would make labels without end.
    label: String,
    began_us: i64,
    pub(crate) sent_us: Option<i64>,
    traced: Option<Box<Traced>>,
}

/// Has `meter` read a number off `node` whenever it is asked.
pub fn gauge<T: Send + Sync + 'static>(
    meter: &Meter,
    name: &'static str,
    what: &'static str,
    node: &Arc<T>,
    read: fn(&T) -> u64,
) {
    let node = Arc::clone(node);
    meter
        .u64_observable_gauge(name)
        .with_description(what)
        .with_callback(move |it| it.observe(read(&node), &[]))
        .build();
}

impl Watched {
    fn model(&self) -> Option<&str> {
        self.label.strip_prefix(policy::Kind::Model.prefix())
    }

    /// The context to give the upstream.
    pub(crate) fn outgoing(&self) -> Option<Parent> {
        self.traced.as_ref().map(|traced| traced.outgoing())
    }
}

impl Telemetry {
    pub fn new(meter: Option<&Meter>, spans: Option<(Arc<dyn SpanProcessor>, f64)>) -> Self {
        let instruments = meter.map(|meter| {
            let counter = |name, what: &'static str| meter.u64_counter(name).with_description(what).build();
            let duration = |name, what: &'static str| {
                meter.f64_histogram(name).with_unit("s").with_description(what).with_boundaries(BUCKETS.into()).build()
            };
            Instruments {
                calls: counter("pawlgate.calls", "Tool calls that were decided"),
                strangers: counter("pawlgate.unauthenticated", "Requests without a good token"),
                result_tokens: counter("pawlgate.result.tokens", "Estimated tokens in tools' results"),
                model_tokens: [
                    counter("gen_ai.client.inference.usage.input_tokens", "Tokens that models read"),
                    counter("gen_ai.client.inference.usage.output_tokens", "Tokens that models wrote"),
                ],
                inferred: duration("gen_ai.client.operation.duration", "From a model request's decision to its end"),
                served: duration("mcp.server.operation.duration", "From an MCP call's decision to its answer"),
                sent: duration("mcp.client.operation.duration", "How long upstreams took"),
                executed: duration("gen_ai.execute_tool.duration", "From a gRPC call's decision to its end"),
            }
        });
        Self { instruments, spans }
    }

    pub(crate) fn unidentified(&self, door: Door) {
        self.instruments.iter().for_each(|it| it.strangers.add(1, &[KeyValue::new("pawlgate.door", door.name())]));
    }

    /// Returns what [`Self::ended`] needs, for a call that is let through.
    pub(crate) fn decided(&self, case: &Case, decision: &Decision) -> Option<Watched> {
        if self.instruments.is_none() && self.spans.is_none() {
            return None;
        }
        let watched = Watched {
            door: case.call.door,
            label: case.tool.map_or("_OTHER", |tool| &tool.name).into(),
            began_us: case.at_us,
            sent_us: None,
            traced: self.spans.as_ref().map(|&(_, share)| Box::new(Traced::new(case, decision, share))),
        };
        if let Some(instruments) = &self.instruments {
            let verdict = if decision.was_let_through() { "allow" } else { "refuse" };
            let labels = [
                KeyValue::new("gen_ai.tool.name", watched.label.clone()),
                KeyValue::new("pawlgate.verdict", verdict),
                KeyValue::new("pawlgate.code", decision.code.clone()),
            ];
            instruments.calls.add(1, &labels);
        }
        if decision.was_let_through() {
            return Some(watched);
        }
        self.report(watched, now_us(), Some(&decision.code), 0);
        None
    }

    pub(crate) fn ended(&self, watched: Option<Watched>, outcome: &Outcome) {
        let error = match outcome.status.as_str() {
            "error" => Some("tool_error"),
            "abandoned" => Some("cancelled"),
            _ => Some(outcome.code.as_str()).filter(|code| !code.is_empty()),
        };
        if let (Some(instruments), Some(watched), Some(usage)) = (&self.instruments, &watched, outcome.usage) {
            let labels = [KeyValue::new("gen_ai.request.model", watched.model().unwrap_or_default().to_owned())];
            instruments
                .model_tokens
                .iter()
                .zip([usage.input.saturating_add(usage.cached_input), usage.output])
                .for_each(|(counter, tokens)| counter.add(tokens, &labels));
        }
        watched.into_iter().for_each(|watched| self.report(watched, outcome.at_us, error, outcome.result_tokens));
    }

    fn report(&self, mut watched: Watched, ended_us: i64, error: Option<&str>, tokens: u64) {
        if let (Some((processor, _)), Some(traced)) = (&self.spans, watched.traced.take()) {
            traced.spans(&watched, ended_us, error).for_each(|span| processor.on_end(span));
        }
        let Some(instruments) = &self.instruments else { return };
        let seconds = |since_us: i64| (ended_us - since_us).max(0) as f64 / 1e6;
        if let Some(model) = watched.model() {
            let labels = [KeyValue::new("gen_ai.request.model", model.to_owned())]
                .into_iter()
                .chain(error.map(|error| KeyValue::new("error.type", error.to_owned())));
            return instruments.inferred.record(seconds(watched.began_us), &Vec::from_iter(labels));
        } else if watched.door == Door::Route {
            return;
        }
        let mut labels = vec![KeyValue::new("gen_ai.tool.name", watched.label)];
        if tokens > 0 {
            instruments.result_tokens.add(tokens, &labels);
        }
        labels.extend(error.map(|error| KeyValue::new("error.type", error.to_owned())));
        if watched.door != Door::Mcp {
            instruments.executed.record(seconds(watched.began_us), &labels);
        }
        labels.push(KeyValue::new("mcp.method.name", "tools/call"));
        if watched.door == Door::Mcp {
            instruments.served.record(seconds(watched.began_us), &labels);
        }
        watched.sent_us.into_iter().for_each(|sent_us| instruments.sent.record(seconds(sent_us), &labels));
    }
}
