use std::cell::OnceCell;

use crate::{
    Kind,
    condition::Expression,
    glob,
    resource::{Pattern, Rendered},
    vars::{Fault, Vars},
};

pub(crate) struct Rule {
    pub(crate) name: String,
    pub(crate) selector: Selector,
}

/// What is left of a rule's or limit's selectors once each tool knows which can touch it.
/// An empty list matches all.
#[derive(Default)]
pub(crate) struct Selector {
    /// It is that of an `allow` rule.
    pub(crate) allows: bool,
    /// These two are still needed for an entry whose own name is a glob.
    pub(crate) tools: Vec<String>,
    pub(crate) models: Vec<String>,
    /// And this for one with `read_when`.
    pub(crate) effects: Vec<crate::Effect>,
    pub(crate) resources: Vec<Pattern>,
    pub(crate) roles: Vec<String>,
    pub(crate) scopes: Vec<String>,
    pub(crate) agents: Vec<String>,
    pub(crate) when: Option<Expression>,
}

#[derive(Debug, PartialEq)]
pub enum Denied<'a> {
    ByRule(&'a str),
    NoAllow,
    /// A rule that cannot be evaluated refuses the call, whether it allows or denies.
    Unevaluable(&'a str, Fault),
}

/// Every rule is evaluated, so that their order cannot matter.
pub(crate) fn authorize<'a>(rules: impl Iterator<Item = &'a Rule>, vars: &Vars) -> Result<&'a str, Denied<'a>> {
    let resource = OnceCell::new();
    let mut verdict = match vars.tool.kind {
        _ if !is_delegated(vars) => return Err(Denied::ByRule("delegation")),
        Kind::Model => Ok("models"),
        Kind::Route => Ok("routes"),
        _ => Err(Denied::NoAllow),
    };
    for rule in rules {
        match rule.selector.matches(vars, &resource) {
            Ok(true) if !rule.selector.allows => return Err(Denied::ByRule(&rule.name)),
            Ok(true) if matches!(verdict, Err(Denied::NoAllow)) => verdict = Ok(rule.name.as_str()),
            Err(fault) if !matches!(verdict, Err(Denied::Unevaluable(..))) => {
                verdict = Err(Denied::Unevaluable(&rule.name, fault))
            }
            _ => {}
        }
    }
    verdict
}

pub(crate) fn may_allow<'a>(mut rules: impl Iterator<Item = &'a Rule> + Clone, vars: &Vars) -> bool {
    let refuses_all = |rule: &Rule| match rule.selector.foresee(vars) {
        Foreseen::Always => !rule.selector.allows,
        Foreseen::Fails => true,
        Foreseen::Never | Foreseen::Sometimes => false,
    };
    is_delegated(vars)
        && !rules.clone().any(refuses_all)
        && (vars.tool.kind.is_relayed()
            || rules.any(|rule| rule.selector.allows && rule.selector.foresee(vars) != Foreseen::Never))
}

/// Whether each delegation has left the caller this tool.
fn is_delegated(vars: &Vars) -> bool {
    vars.tool.kind.is_relayed() || vars.caller.inherited.tools.iter().all(|patterns| glob::any(patterns, vars.name))
}

/// Whether a selector matches, as far as that can be told without arguments.
#[derive(PartialEq)]
enum Foreseen {
    Never,
    Sometimes,
    Always,
    Fails,
}

impl Selector {
    pub(crate) fn matches(&self, vars: &Vars, rendered: &OnceCell<Result<Rendered, Fault>>) -> Result<bool, Fault> {
        if !self.matches_names(vars) {
            return Ok(false);
        }
        if let (Some(resource), false) = (&vars.tool.resource, self.resources.is_empty()) {
            let rendered = rendered.get_or_init(|| resource.render(vars)).as_ref().map_err(Clone::clone)?;
            let mut results = self.resources.iter().map(|pattern| pattern.matches(resource, rendered, vars));
            if !results.try_fold(false, |any, matches| matches.map(|matches| any || matches))? {
                return Ok(false);
            }
        }
        self.when.as_ref().map_or(Ok(true), |when| when.holds(vars))
    }

    fn foresee(&self, vars: &Vars) -> Foreseen {
        let resource = vars.tool.resource.as_ref().filter(|_| !self.resources.is_empty());
        let may_match = |resource| self.resources.iter().any(|pattern| pattern.may_match(resource, Some(vars)));
        if !self.matches_names(vars) || !resource.is_none_or(may_match) {
            return Foreseen::Never;
        }
        match self.when.as_ref().map_or(Ok(true), |when| when.holds(vars)) {
            Ok(false) => Foreseen::Never,
            Ok(true) if resource.is_none() => Foreseen::Always,
            Err(fault) if !fault.in_arguments && resource.is_none() => Foreseen::Fails,
            _ => Foreseen::Sometimes,
        }
    }

    fn matches_names(&self, vars: &Vars) -> bool {
        let one_of = |patterns: &[String], held: &[String]| {
            patterns.is_empty() || held.iter().any(|name| glob::any(patterns, name))
        };
        (vars.tool.read_when.is_none() || self.effects.is_empty() || self.effects.contains(&vars.effect))
            && one_of(&self.roles, &vars.caller.roles)
            && (one_of(&self.scopes, &vars.caller.scopes)
                || !self.allows && one_of(&self.scopes, &vars.caller.inherited.scopes))
            && one_of(&self.agents, std::slice::from_ref(&vars.caller.agent))
            && (!vars.tool.is_glob
                || match vars.name.strip_prefix(Kind::Model.prefix()) {
                    Some(model) => self.models.is_empty() || glob::any(&self.models, model),
                    None => self.tools.is_empty() || vars.tool.kind == Kind::Route || glob::any(&self.tools, vars.name),
                })
    }
}
