use std::time::Duration;

use breaker::Settings;

use super::arguments::Known;
use crate::{
    Content, Diagnostics, Requirement, Tool,
    diagnostic::unknown,
    document::{self, Document},
    glob,
    located::At,
    resource::Resource,
    template::ValueTemplate,
    toolbox::Tools,
};

const UPSTREAM_TIMEOUT: Duration = Duration::from_secs(10);
const KEEP_KEYS: Duration = Duration::from_secs(24 * 3600);
const MAX_RETRIES: u32 = 10;
const IN_AGENT_TIMEOUT: Duration = Duration::from_secs(600);

pub(super) fn compile(document: &Document, content: &Content, faults: &mut Diagnostics) -> Tools {
    let breaker = super::breaker::compile(&document.breaker, Settings::default(), faults);
    Tools::new(
        document
            .tools
            .iter()
            .map(|(name, tool)| compile_one(document, name, tool, (breaker, content), faults))
            .collect(),
    )
}

fn compile_one(
    document: &Document,
    name: &At<String>,
    written: &document::Tool,
    (breaker, content): (Settings, &Content),
    faults: &mut Diagnostics,
) -> Tool {
    let is_glob = glob::is_glob(name);
    if name.is_empty() || name.len() > crate::MAX_TOOL_NAME {
        faults.add(name.place, format!("a tool's name has 1 to {} bytes", crate::MAX_TOOL_NAME));
    }
    if let Some(upstream) = written.upstream.get().filter(|upstream| !document.upstreams.contains_key(*upstream)) {
        faults.add(upstream.place, unknown("upstream", upstream, document.upstreams.keys().map(|name| name.as_str())));
    }
    if let Some(place) = written.upstream_name.place().filter(|_| is_glob || written.upstream.get().is_none()) {
        faults.add(place, "`upstream_name` is for a tool that has an `upstream` and no `*` in its name");
    }
    let kind = crate::Kind::of(name);
    let max_depth = written.content.max_depth.get().or(document.content.max_depth.get()).filter(|_| !kind.is_relayed());
    if let Some(depth) = max_depth.filter(|depth| depth.value == 0) {
        faults.add(depth.place, "`max_depth` is at least 1: the arguments are themselves an object");
    }
    let own_cap = written
        .max_calls_per_conversation
        .value()
        .map(|max| (max, format!("tools.{}.max_calls_per_conversation", name.value)));
    let cap = own_cap.or(document
        .conversation
        .max_calls_per_tool
        .value()
        .map(|max| (max, "conversation.max_calls_per_tool".into())));
    let usual_timeout =
        if written.upstream.get().is_some() && !kind.is_relayed() { UPSTREAM_TIMEOUT } else { IN_AGENT_TIMEOUT };
    let timeout = super::duration_or(&written.timeout, usual_timeout, faults);
    let description = written.description.place().filter(|_| written.check_intent.value() != Some(true));
    for place in [written.retries.place(), written.fallback.place(), description].into_iter().flatten() {
        if written.upstream.get().is_none() {
            faults.add(place, "this is for a tool that has an `upstream`");
        }
    }
    if let Some(retries) = written.retries.get().filter(|retries| retries.value > MAX_RETRIES) {
        faults.add(retries.place, format!("`retries` is at most {MAX_RETRIES}"));
    }
    if let Some(place) = written.idempotency.place().filter(|_| !written.effect.writes()) {
        faults.add(place, "`idempotency` is for a tool whose `effect` is `write` or `irreversible`");
    }
    let idempotency = written.idempotency.get();
    let key = idempotency.and_then(|idempotency| idempotency.key.get());
    if let Some(key) = key.filter(|key| key.is_empty()) {
        faults.add(key.place, "name the arguments that make the key, such as `[order_id]`");
    }
    let names = |names: &[At<String>]| names.iter().map(|name| name.value.clone()).collect::<Vec<_>>();
    let mut fixed_args = Vec::new();
    let set_args = written.set_args.iter().filter_map(|(name, value)| {
        let mut is_fixed = true;
        let template = ValueTemplate::parse(value, &mut |template| is_fixed &= template.arguments().next().is_none());
        fixed_args.extend(is_fixed.then(|| name.value.clone()));
        Some((name.value.clone(), faults.ok(value.place, template)?))
    });
    let set_args = set_args.collect();
    let (params, params_validator) = super::params::compile(&written.params, faults);
    Tool {
        name: name.value.clone(),
        kind,
        model: super::models::compile(document, written, faults),
        route: super::routes::compile(document, written, faults),
        checks_intent: written.check_intent.value().unwrap_or_default(),
        prefix: written
            .upstream
            .get()
            .and_then(|upstream| document.upstreams.get(upstream)?.prefix.value())
            .unwrap_or_default(),
        recipe: if kind.is_relayed() { None } else { super::recipes::compile(document, name, written, faults) },
        effect: written.effect,
        read_when: None,
        returns: written.returns,
        targets: super::trust::targets(written, faults),
        provenance: written.provenance.value().unwrap_or(document.provenance),
        is_sensitive: written.sensitive,
        content: super::trust::content(&written.content, Some(content), faults),
        description: written.description.value(),
        place: name.place,
        fixed_args,
        upstream: written.upstream.value(),
        timeout,
        breaker: super::breaker::compile(&written.breaker, breaker.for_timeout(timeout), faults),
        retries: written.retries.value().unwrap_or(2),
        fallback: written.fallback.value(),
        idempotency_key: key.map(|key| names(key)).unwrap_or_default(),
        keep_keys: idempotency.map_or(KEEP_KEYS, |it| super::duration_or(&it.keep, KEEP_KEYS, faults)),
        runs_on_approval: written.approval.get().and_then(|it| it.0.as_ref()?.dispatch.get()).is_some(),
        asks: Vec::new(),
        poll: written.poll,
        max_calls: cap.map(|(max, setting)| (max.into(), setting)),
        max_depth: max_depth.map(|depth| depth.value as usize),
        requires: written
            .requires
            .iter()
            .map(|it| Requirement { tool: it.0.tool.clone(), same: names(&it.0.same) })
            .collect(),
        is_glob,
        upstream_name: written.upstream_name.value(),
        action: written.action.value(),
        resource: written.resource.get().and_then(|text| faults.ok(text.place, Resource::parse(text))),
        allow_params: written.allow_params.get().map(|allowed| names(allowed)),
        set_args,
        params,
        params_validator,
        rules: Vec::new(),
        limits: Vec::new(),
    }
}

pub(super) fn add_read_when(document: &Document, tools: &mut Tools, known: &Known, faults: &mut Diagnostics) {
    let selecting = super::selectors::Selecting::new(tools, known);
    let compile = |(index, written): (usize, &document::Tool)| {
        let when = written.read_when.get()?;
        if written.effect == crate::Effect::Read {
            faults.add(when.place, "every call of this tool is a `read` already");
        }
        selecting.expression(when, when.place, crate::condition::Type::Bool, &[index], faults)
    };
    let compiled = Vec::from_iter(document.tools.values().enumerate().map(compile));
    tools.list.iter_mut().zip(compiled).for_each(|(tool, when)| tool.read_when = when);
}

/// Checks the names of arguments and of other tools that each tool's own settings use.
pub(super) fn check_arguments(document: &Document, tools: &Tools, known: &Known, faults: &mut Diagnostics) {
    for (index, (written, tool)) in document.tools.values().zip(&tools.list).enumerate() {
        let mut check = |place, argument: &str, index| faults.check(place, known.check(argument, &[index]));
        written.params.keys().for_each(|name| check(name.place, name, index));
        for (target, path) in tool.targets.iter().zip(&written.targets).filter(|(target, _)| target.argument() != "*") {
            check(path.place, target.argument(), index);
        }
        let key = written.idempotency.get().and_then(|idempotency| idempotency.key.get());
        key.iter().flat_map(|key| key.iter()).for_each(|name| check(name.place, name, index));
        for (resource, place) in tool.resource.iter().zip(written.resource.place()) {
            resource.template.arguments().for_each(|argument| check(place, argument, index));
        }
        for value in written.set_args.values() {
            ValueTemplate::parse(value, &mut |template| {
                template.arguments().for_each(|argument| check(value.place, argument, index))
            })
            .ok();
        }
        if let Some(fallback) = written.fallback.get()
            && let Some(other) = faults.ok(fallback.place, tools.one(fallback)).and_then(|index| tools.list.get(index))
            && (other.effect != crate::Effect::Read || other.upstream.is_none() || fallback.value == tool.name)
        {
            faults.add(fallback.place, "a `fallback` is another tool, with `effect: read` and an `upstream`");
        }
        for requirement in &written.requires {
            let required = faults.ok(requirement.place, tools.one(&requirement.0.tool));
            if required.is_some_and(|required| tools.leads_to(required, &tool.name)) {
                faults.add(
                    requirement.place,
                    "a tool that requires itself, directly or through others, can never be called",
                );
            }
            for (name, index) in requirement
                .0
                .same
                .iter()
                .flat_map(|name| required.into_iter().chain([index]).map(move |index| (name, index)))
            {
                faults.check(name.place, known.check(name, &[index]));
            }
        }
    }
}

impl Tools {
    /// The entry of a tool that must be named in full.
    pub(super) fn one(&self, name: &str) -> Result<usize, String> {
        if glob::is_glob(name) {
            return Err(format!("`{name}` must name one tool, without `*`"));
        }
        self.index(name).ok_or_else(|| self.no_such(name))
    }

    /// Whether the entry at `from` is `name`, or needs it to have succeeded.
    fn leads_to(&self, from: usize, name: &str) -> bool {
        let (mut seen, mut next) = (foldhash::HashSet::default(), vec![from]);
        while let Some(index) = next.pop() {
            match self.list.get(index).filter(|_| seen.insert(index)) {
                Some(tool) if tool.name == name => return true,
                Some(tool) => next.extend(tool.requires.iter().filter_map(|requirement| self.index(&requirement.tool))),
                None => {}
            }
        }
        false
    }

    pub(crate) fn no_such(&self, name: &str) -> String {
        unknown("tool", name, self.list.iter().map(|tool| tool.name.as_str()))
    }

    /// Tells each tool which of `items` select it, and returns the items.
    pub(super) fn index_by_tool<T>(
        &mut self,
        items: Vec<(T, Vec<usize>)>,
        list: fn(&mut Tool) -> Option<&mut Vec<usize>>,
    ) -> Vec<T> {
        let (items, selections): (Vec<T>, Vec<_>) = items.into_iter().unzip();
        for (item, selected) in selections.into_iter().enumerate() {
            for index in selected {
                self.list.get_mut(index).and_then(list).into_iter().for_each(|list| list.push(item));
            }
        }
        items
    }
}
