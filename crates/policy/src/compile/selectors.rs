//! Works out which tools a rule or limit can touch. One that can touch none is an error.

use foldhash::{HashMap, HashSet};

use super::arguments::Known;
use crate::{
    Diagnostics, Kind, Tool,
    condition::{Expression, Type},
    diagnostic::unknown,
    document::{self, Names, Selectors},
    glob,
    located::{At, Maybe, Place},
    resource::Pattern,
    rule::{Rule, Selector},
    template::Template,
    toolbox::Tools,
};

/// Indices into the tools, in order.
pub(super) type Selected = Vec<usize>;

pub(super) fn rules(
    written: &[At<document::Rule>],
    selecting: &Selecting,
    faults: &mut Diagnostics,
) -> Vec<(Rule, Selected)> {
    let (mut rules, mut names) = (Vec::new(), HashSet::default());
    for (index, rule) in written.iter().enumerate() {
        if let Some(name) = rule.name.get().filter(|name| !names.insert(name.as_str())) {
            faults.add(name.place, format!("there is already a rule named `{}`", name.value));
        }
        let (allows, selector) = match (rule.allow.get(), rule.deny.get(), rule.approve.get()) {
            (Some(allow), None, None) => (true, allow),
            (None, Some(deny), None) => (false, deny),
            (None, None, Some(_)) => continue,
            _ => {
                faults.add(rule.place, "a rule has exactly one of `allow`, `deny` and `approve`");
                continue;
            }
        };
        let Some(selectors) = &selector.value else {
            faults.add(rule.place, "this selects nothing; write `{}` to select every call");
            continue;
        };
        if allows {
            forbid_relayed(&selectors.selectors(), faults);
        }
        let (selector, selected) = selecting.compile(&selectors.selectors(), rule.place, faults);
        let selector = Selector { allows, ..selector };
        let name = rule.name.value().unwrap_or_else(|| format!("rules[{index}]"));
        rules.push((Rule { name, selector }, selected));
    }
    rules
}

fn forbid_relayed(written: &Selectors, faults: &mut Diagnostics) {
    for place in [written.models.place(), written.routes.place()].into_iter().flatten() {
        faults.add(
            place,
            "models and routes need no `allow` and take no `approve`; select them with `deny`, a limit or a budget",
        );
    }
}

pub(super) struct Selecting<'a> {
    tools: &'a Tools,
    known: &'a Known,
    by_action: HashMap<&'a str, Selected>,
    /// Conditions may read `risk`.
    pub(super) is_for_approval: bool,
}

impl<'a> Selecting<'a> {
    pub(super) fn new(tools: &'a Tools, known: &'a Known) -> Self {
        let mut by_action = HashMap::<_, Selected>::default();
        for (index, tool) in tools.list.iter().enumerate() {
            tool.action.iter().for_each(|action| by_action.entry(action.as_str()).or_default().push(index));
        }
        Self { tools, known, by_action, is_for_approval: false }
    }

    pub(super) fn compile(&self, written: &Selectors, place: Place, faults: &mut Diagnostics) -> (Selector, Selected) {
        if self.is_for_approval {
            forbid_relayed(written, faults);
        }
        self.select(written, false, place, faults)
    }

    pub(super) fn for_budget(
        &self,
        written: &Selectors,
        place: Place,
        faults: &mut Diagnostics,
    ) -> (Selector, Selected) {
        for place in of_tools(written).chain(written.routes.place()) {
            faults.add(place, "a budget counts the tokens of `models`; limit tools and routes under `limits`");
        }
        self.select(written, true, place, faults)
    }

    pub(super) fn can_downgrade(&self, index: usize) -> bool {
        self.tool(index).and_then(|tool| tool.model.as_ref()).is_some_and(|model| model.downgrade_to.is_some())
    }

    fn select(
        &self,
        written: &Selectors,
        is_budget: bool,
        place: Place,
        faults: &mut Diagnostics,
    ) -> (Selector, Selected) {
        let before = faults.0.len();
        let lists = [
            written.tools,
            written.actions,
            written.resources,
            written.models,
            written.routes,
            written.roles,
            written.scopes,
            written.agents,
        ];
        let empty = lists.iter().filter_map(|list| list.get()).filter(|list| list.is_empty()).map(|list| list.place);
        for place in empty.chain(written.effects.get().filter(|list| list.is_empty()).map(|list| list.place)) {
            faults.add(place, "an empty list can never match; leave the key out to match all");
        }

        let names = [written.roles, written.scopes, written.agents]
            .into_iter()
            .filter_map(Maybe::get)
            .flat_map(|list| list.iter());
        for name in names.filter(|name| name.contains("{caller.") || name.contains("{args.")) {
            faults.add(name.place, "only `resources` are templates; say this with `when`");
        }

        let by_name = union(written.tools, faults, |name| self.named(name));
        let by_action = union(written.actions, faults, |action| self.with_action(action));
        let mut selected = match (by_name, by_action) {
            (Some(by_name), Some(by_action)) => {
                by_name.into_iter().filter(|index| by_action.binary_search(index).is_ok()).collect()
            }
            (by_name, by_action) => by_name.or(by_action).unwrap_or_else(|| (0..self.tools.list.len()).collect()),
        };
        if let Some(effects) = written.effects.get() {
            selected.retain(|&index| {
                self.tool(index).is_some_and(|tool| tool.effects().any(|effect| effects.contains(&effect)))
            });
        }
        let resources = self.resources(written.resources, &mut selected, faults);
        let models = union(written.models, faults, |name| self.relayed(Kind::Model, name));
        let models = models.or_else(|| is_budget.then(|| self.relayed(Kind::Model, "*").ok())?);
        let routes = union(written.routes, faults, |path| self.relayed(Kind::Route, path));
        let has_tools = !is_budget && (models.is_none() && routes.is_none() || of_tools(written).next().is_some());
        selected.retain(|&index| has_tools && self.tool(index).is_some_and(|tool| !tool.kind.is_relayed()));
        selected.extend([models, routes].into_iter().flatten().flatten());
        if selected.is_empty() && faults.0.len() == before {
            faults.add(
                place,
                if is_budget {
                    "a budget needs an entry under `models`"
                } else {
                    "this can never match: no tool meets all of its selectors"
                },
            );
        }

        let names = |list: &Maybe<Names>| {
            list.get().iter().flat_map(|list| list.iter()).map(|name| name.value.clone()).collect()
        };
        let selector = Selector {
            allows: false,
            tools: names(written.tools),
            models: names(written.models),
            effects: written.effects.value().unwrap_or_default(),
            resources,
            roles: names(written.roles),
            scopes: names(written.scopes),
            agents: names(written.agents),
            when: written.when.get().and_then(|when| self.expression(when, when.place, Type::Bool, &selected, faults)),
        };
        (selector, selected)
    }

    /// Compiles CEL that will be evaluated for calls to `selected`.
    pub(super) fn expression(
        &self,
        source: &str,
        place: Place,
        wanted: Type,
        selected: &[usize],
        faults: &mut Diagnostics,
    ) -> Option<Expression> {
        let expression = faults.ok(place, Expression::compile(source, wanted))?;
        if expression.uses.risk && !self.is_for_approval {
            faults.add(place, crate::vars::ONLY_FOR_APPROVAL);
        }
        for argument in &expression.uses.arguments {
            faults.check(place, self.known.check(argument, selected));
        }
        for name in &expression.uses.tools {
            faults.check(place, self.tools.one(name));
        }
        Some(expression)
    }

    fn tool(&self, index: usize) -> Option<&'a Tool> {
        self.tools.list.get(index)
    }

    fn named(&self, name: &str) -> Result<Selected, String> {
        let selected: Selected = if glob::is_glob(name) {
            (0..)
                .zip(&self.tools.list)
                .filter(|(_, tool)| glob::overlap(name, &tool.name))
                .map(|(index, _)| index)
                .collect()
        } else {
            self.tools.index(name).into_iter().collect()
        };
        if selected.is_empty() { Err(self.tools.no_such(name)) } else { Ok(selected) }
    }

    fn relayed(&self, kind: Kind, name: &str) -> Result<Selected, String> {
        let mut selected = self.named(&[kind.prefix(), name].concat()).unwrap_or_default();
        selected.retain(|&index| self.tool(index).is_some_and(|tool| tool.kind == kind));
        if selected.is_empty() { Err(self.tools.no_such_of(kind, name)) } else { Ok(selected) }
    }

    fn with_action(&self, action: &str) -> Result<Selected, String> {
        let selected: Selected = if glob::is_glob(action) {
            self.by_action
                .iter()
                .filter(|(name, _)| glob::matches(action, name))
                .flat_map(|(_, tools)| tools)
                .copied()
                .collect()
        } else {
            self.by_action.get(action).cloned().unwrap_or_default()
        };
        let known = || std::collections::BTreeSet::from_iter(self.by_action.keys().copied());
        if selected.is_empty() { Err(unknown("action", action, known())) } else { Ok(selected) }
    }

    /// Compiles the patterns, and narrows `selected` to the tools whose resource one can match.
    fn resources(&self, written: &Maybe<Names>, selected: &mut Selected, faults: &mut Diagnostics) -> Vec<Pattern> {
        let Some(written) = written.get() else { return Vec::new() };
        let may_match = |pattern: &Pattern, index: usize| {
            self.tool(index)
                .and_then(|tool| tool.resource.as_ref())
                .is_some_and(|resource| pattern.may_match(resource, None))
        };
        let mut patterns = Vec::new();
        for text in written.iter() {
            let Some(pattern) = faults.ok(text.place, Template::parse(text)).map(Pattern) else {
                continue;
            };
            if !selected.is_empty() && !selected.iter().any(|&index| may_match(&pattern, index)) {
                let message = "this can never match the `resource` of a tool that it selects; a value fills one segment between \
                               two `/`, and only a final `*` spans several";
                faults.add(text.place, message);
            }
            pattern.0.arguments().for_each(|argument| faults.check(text.place, self.known.check(argument, selected)));
            patterns.push(pattern);
        }
        selected.retain(|&index| patterns.iter().any(|pattern| may_match(pattern, index)));
        patterns
    }
}

/// Where the selectors stand that only tools can meet.
fn of_tools(written: &Selectors) -> impl Iterator<Item = Place> {
    [written.tools.place(), written.effects.place(), written.actions.place(), written.resources.place()]
        .into_iter()
        .flatten()
}

/// All that the entries of a list select. `None` if there is no list.
fn union(
    list: &Maybe<Names>,
    faults: &mut Diagnostics,
    select: impl Fn(&str) -> Result<Selected, String>,
) -> Option<Selected> {
    // Each suggestion compares with every name, and only the first few faults are shown.
    let entries = list.get()?.iter().take(if faults.0.len() > 100 { 0 } else { usize::MAX });
    let mut selected: Selected = entries.filter_map(|entry| faults.ok(entry.place, select(entry))).flatten().collect();
    selected.sort_unstable();
    selected.dedup();
    Some(selected)
}
