use std::time::{Duration, UNIX_EPOCH};

use api::Decision;
use opentelemetry::{
    InstrumentationScope, KeyValue,
    trace::{Link, SpanContext, SpanKind, Status, TraceFlags, TraceState},
};
use opentelemetry_sdk::trace::{SpanData, SpanLinks};
use policy::Kind;
use serde::{Deserialize, Serialize};

use super::{Parent, Watched};
use crate::{Door, case::Case};

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Traced {
    /// The span of the call at the door. That of its upstream has the next id.
    own: Parent,
    parent: Option<Parent>,
    link: Option<Parent>,
    state: String,
    tool: String,
    /// Empty for a tool call.
    verb: String,
    /// Those of both spans, then those of the door's alone. They come from the record, and so are masked.
    shared: Vec<(String, String)>,
    at_door: Vec<(String, String)>,
}

impl Traced {
    pub(super) fn new(case: &Case, decision: &Decision, share: f64) -> Self {
        let (about, is_mcp) = (case.call.about, case.call.door == Door::Mcp);
        let own = Parent {
            trace: about.parent.map_or(case.id.as_u128(), |parent| parent.trace),
            span: fastrand::u64(1..u64::MAX),
            is_sampled: about.parent.map_or_else(|| fastrand::f64() < share, |parent| parent.is_sampled),
        };
        let present = |pairs: &[(&str, &str)]| {
            let pairs = pairs.iter().filter(|(_, value)| own.is_sampled && !value.is_empty());
            pairs.map(|&(key, value)| (key.into(), value.into())).collect()
        };
        let (kind, name) = (Kind::of(&decision.tool), decision.tool.split_once(':').map_or("", |(_, name)| name));
        let subject = match kind {
            Kind::Model => [("gen_ai.operation.name", "chat"), ("gen_ai.request.model", name)],
            Kind::Route => [("gen_ai.operation.name", "invoke_agent"), ("http.route", name)],
            _ => [("gen_ai.operation.name", "execute_tool"), ("gen_ai.tool.name", decision.tool.as_str())],
        };
        let shared = present(&[
            subject[0],
            subject[1],
            ("gen_ai.tool.call.id", &decision.tool_call_id),
            ("gen_ai.conversation.id", &decision.conversation),
        ]);
        let at_door = present(&[
            ("mcp.method.name", if is_mcp && about.method.is_empty() { "tools/call" } else { about.method }),
            ("mcp.protocol.version", content::head(about.protocol_version, 32)),
            ("jsonrpc.request.id", &case.masker().excerpt(about.request_id, 256).0),
            ("client.address", case.call.address),
            ("user.id", &decision.user),
            ("gen_ai.agent.id", &decision.agent),
            ("pawlgate.tenant", &decision.tenant),
            ("pawlgate.call.id", &case.id.to_string()),
            ("pawlgate.policy", &decision.policy),
            ("pawlgate.policy.version", &decision.policy_version.to_string()),
            ("pawlgate.rule", &decision.rule),
            ("pawlgate.code", &decision.code),
            ("pawlgate.approval.id", &decision.approval_id),
        ]);
        let (state, tool) = (content::head(about.trace_state, 512).into(), subject[1].1.into());
        let verb = if kind.is_relayed() { subject[0].1 } else { about.method }.into();
        Self { verb, own, parent: about.parent, link: about.link, state, tool, shared, at_door }
    }

    pub(super) fn outgoing(&self) -> Parent {
        Parent { span: self.own.span + 1, ..self.own }
    }

    pub(super) fn spans(self, watched: &Watched, ended_us: i64, error: Option<&str>) -> impl Iterator<Item = SpanData> {
        let time = |micros: i64| UNIX_EPOCH + Duration::from_micros(micros.unsigned_abs());
        let state: TraceState = self.state.parse().unwrap_or_default();
        let context = |it: Parent, is_remote| {
            SpanContext::new(
                it.trace.into(),
                it.span.into(),
                TraceFlags::default().with_sampled(it.is_sampled),
                is_remote,
                state.clone(),
            )
        };
        let span = |own, parent: Option<Parent>, (verb, span_kind), began_us, more: &[(String, String)]| SpanData {
            span_context: context(own, false),
            parent_span_id: parent.map_or(0, |parent| parent.span).into(),
            parent_span_is_remote: parent.is_some() && parent == self.parent,
            span_kind,
            name: format!("{} {}", if self.verb.is_empty() { verb } else { self.verb.as_str() }, self.tool).into(),
            start_time: time(began_us),
            end_time: time(ended_us.max(began_us)),
            attributes: (self.shared.iter().chain(more).cloned())
                .chain(error.map(|error| ("error.type".into(), error.into())))
                .map(|(key, value)| KeyValue::new(key, value))
                .collect(),
            dropped_attributes_count: 0,
            events: Default::default(),
            links: SpanLinks::default(),
            status: error.map_or(Status::Unset, |error| Status::error(error.to_owned())),
            instrumentation_scope: InstrumentationScope::builder("pawlgate").build(),
        };
        let kind = if watched.door == Door::Mcp || Kind::of(&watched.label).is_relayed() {
            ("tools/call", SpanKind::Server)
        } else {
            ("execute_tool", SpanKind::Internal)
        };
        let at_door = self.own.is_sampled.then(|| {
            let mut span = span(self.own, self.parent, kind, watched.began_us, &self.at_door);
            span.links.links.extend(self.link.map(|link| Link::with_context(context(link, true))));
            span
        });
        let method =
            Vec::from_iter((!Kind::of(&watched.label).is_relayed()).then(|| {
                ("mcp.method.name".into(), if self.verb.is_empty() { "tools/call" } else { &self.verb }.into())
            }));
        let sent_us = watched.sent_us.filter(|_| self.own.is_sampled);
        let outgoing = sent_us
            .map(|at_us| span(self.outgoing(), Some(self.own), ("tools/call", SpanKind::Client), at_us, &method));
        at_door.into_iter().chain(outgoing)
    }
}
