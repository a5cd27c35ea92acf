//! From text to a [`Policy`]. Every part goes on after a fault, so that one run reports them all.

mod approvals;
mod arguments;
mod breaker;
mod budgets;
mod conversation;
mod identity;
mod limits;
mod models;
mod names;
mod params;
mod recipes;
mod routes;
mod selectors;
mod tools;
mod trust;
mod upstreams;

use std::{thread, time::Duration};

use serde_saphyr::{Error as YamlError, UserMessageFormatter};

use crate::{
    Audit, Catalog, DEFAULT_NAME, Diagnostics, Kind, Policy,
    diagnostic::unknown,
    document::Document,
    located::{At, Maybe, Place},
};

/// The CEL parser recurses deeply before it gives up on a pathological expression.
const STACK: usize = 64 << 20;
const LONGEST_DURATION: Duration = Duration::from_secs(3660 * 86_400);

pub(crate) fn compile(source: &str, catalog: Option<&Catalog>) -> Result<Policy, Diagnostics> {
    thread::scope(|scope| {
        let worker = thread::Builder::new().stack_size(STACK).spawn_scoped(scope, || build(parse(source)?, catalog));
        worker
            .ok()
            .and_then(|worker| worker.join().ok())
            .unwrap_or_else(|| Err(one(Place::default(), "the policy compiler failed".into())))
    })
}

fn build(mut document: Document, catalog: Option<&Catalog>) -> Result<Policy, Diagnostics> {
    let faults = &mut Diagnostics::default();
    for name in document.tools.keys().filter(|name| Kind::of(name) != Kind::Tool) {
        faults.add(name.place, "list this under `resources`, `prompts`, `models` or `routes`");
    }
    let others = (document.resources.drain(..).map(|(name, entry)| (Kind::Resource, name, entry.into())))
        .chain(document.prompts.drain(..).map(|(name, entry)| (Kind::Prompt, name, entry.into())))
        .chain(document.models.drain(..).map(|(name, entry)| (Kind::Model, name, entry.into())))
        .chain(document.routes.drain(..).map(|route| (Kind::Route, route.path.clone(), route.into())));
    for (kind, At { value, place }, entry) in others {
        if document.tools.insert(At { value: [kind.prefix(), &value].concat(), place }, entry).is_some() {
            faults.add(place, format!("`{value}` is listed twice"));
        }
    }
    let document = &document;
    if let Some(name) = document.name.get() {
        check_name(name, "policy", faults);
    }
    let identity = identity::compile(&document.identity, faults);
    let upstreams = upstreams::compile(&document.upstreams, faults);
    let content = trust::content(&document.content, None, faults);
    let known_targets = trust::known_targets(&document.known_targets, faults);
    let mut tools = tools::compile(document, &content, faults);
    let assistant = models::link(document, &mut tools, faults);
    let mut pins = catalog.cloned();
    pins.iter_mut().for_each(|pins| {
        pins.retain(|name, _| upstreams.iter().any(|it| it.name == *name && it.is_pinned && it.speaks_mcp()))
    });
    names::check(&tools, pins.as_ref(), faults);
    let known = arguments::Known::new(&tools, pins.as_ref());
    tools::check_arguments(document, &tools, &known, faults);
    tools::add_read_when(document, &mut tools, &known, faults);
    let conversation = conversation::compile(document, &tools, faults);

    let mut selecting = selectors::Selecting::new(&tools, &known);
    let rules = selectors::rules(&document.rules, &selecting, faults);
    let limits = limits::compile(&document.limits, &selecting, faults);
    let budgets = budgets::compile(&document.budgets, &selecting, faults);
    selecting.is_for_approval = true;
    let asks = approvals::asks(document, &selecting, faults);
    let approvals = approvals::settings(&document.approvals, faults);
    let audit = Audit {
        keep: duration_or(&document.audit.keep, Duration::from_secs(90 * 86_400), faults),
        results: document.audit.results,
        slow: duration_or(&document.audit.slow, Duration::from_secs(2), faults),
    };
    if !faults.0.is_empty() {
        faults.0.sort_by_key(|fault| (fault.line, fault.column));
        faults.0.dedup();
        return Err(std::mem::take(faults));
    }

    let (rules, limits) = (
        tools.index_by_tool(rules, |tool| Some(&mut tool.rules)),
        tools.index_by_tool(limits, |tool| Some(&mut tool.limits)),
    );
    let asks = tools.index_by_tool(asks, |tool| Some(&mut tool.asks));
    let budgets = tools.index_by_tool(budgets, |tool| Some(&mut tool.model.as_mut()?.budgets));
    let name = document.name.value().unwrap_or_else(|| DEFAULT_NAME.into());
    Ok(Policy {
        name,
        mode: document.mode,
        reads_without_ledger: document.on_ledger_outage == crate::document::OnLedgerOutage::AllowReads,
        identity,
        upstreams,
        conversation,
        approvals,
        audit,
        content,
        known_targets,
        budgets,
        assistant,
        checks_intent: tools.list.iter().any(|tool| tool.checks_intent),
        serves_models: tools.list.iter().any(|tool| tool.kind == Kind::Model && tool.upstream.is_some()),
        checks_provenance: tools.list.iter().any(crate::Tool::is_scrutinised),
        tools,
        rules,
        asks,
        limits,
    })
}

pub(crate) fn parse<T: serde::de::DeserializeOwned>(source: &str) -> Result<T, Diagnostics> {
    // Enough for any text of this length, and for aliases that multiply it a little.
    let events = source.len() + 200_000;
    let options = serde_saphyr::options! {
        strict_booleans: true,
        with_snippet: false,
        budget: serde_saphyr::budget! {
            max_events: events, max_nodes: events, max_aliases: events, max_merge_keys: events, enforce_alias_anchor_ratio: false,
        },
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: events },
    };
    serde_saphyr::from_str_with_options(source, options).map_err(|error| {
        let place = error.locations().map(|both| both.defined_location).or(error.location()).map(Place::from);
        let message = match error.original_error() {
            YamlError::SerdeUnknownField { field, expected, .. } => unknown("key", field, expected.iter().copied()),
            YamlError::SerdeUnknownVariant { variant, expected, .. } => {
                unknown("choice", variant, expected.iter().copied())
            }
            YamlError::SerdeMissingField { field, .. } => format!("`{field}` is required here"),
            YamlError::Unexpected { expected: "sequence start", .. } => {
                "a list must stand here, such as `[a, b]`".into()
            }
            YamlError::Unexpected { expected: "mapping start", .. } => {
                "keys and values must stand here, such as `{key: value}`".into()
            }
            YamlError::InvalidScalar { ty: "u32", .. } => {
                "a whole number, 0 or more, must stand here without quotes".into()
            }
            YamlError::UnknownAnchor { .. } => "no anchor of this name, such as `&name`, stands above it".into(),
            other => serde_saphyr::MessageFormatter::format_message(&UserMessageFormatter, other).into_owned(),
        };
        one(place.unwrap_or_default(), message)
    })
}

fn one(place: Place, message: String) -> Diagnostics {
    let mut faults = Diagnostics::default();
    faults.add(place, message);
    faults
}

pub(crate) fn duration(text: &str) -> Result<Duration, String> {
    // `1M` is a month to the library, and a slip for `1m` to most people.
    match humantime::parse_duration(text).ok().filter(|_| !text.contains('M')) {
        Some(duration) if (Duration::from_millis(1)..=LONGEST_DURATION).contains(&duration) => Ok(duration),
        Some(_) => Err(format!("`{text}` must lie between a millisecond and ten years")),
        None => Err(format!("`{text}` is not a duration; write one such as `250ms`, `3s`, `1h30m` or `90d`")),
    }
}

fn duration_or(written: &Maybe<String>, usual: Duration, faults: &mut Diagnostics) -> Duration {
    written.get().and_then(|text| faults.ok(text.place, duration(text))).unwrap_or(usual)
}

/// For names that end up in URLs, tokens and file names.
fn check_name(name: &At<String>, kind: &str, faults: &mut Diagnostics) {
    if !crate::is_valid_name(name) {
        faults.add(name.place, format!("the name of a {kind} is 1 to 64 letters, digits, `-`, `_` and `.`"));
    }
}
