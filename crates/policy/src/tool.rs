use std::time::Duration;

use content::json::Object;
use foldhash::HashMap;
use jsonschema::Validator;
use serde_json::{Map, Value};

use crate::{
    Content, Definition, Effect, Kind, Provenance, Recipe, Returns, Target, glob,
    resource::Resource,
    template::ValueTemplate,
    vars::{Fault, Vars},
};

/// One entry under `tools`.
pub struct Tool {
    /// May be a glob.
    pub name: String,
    pub kind: Kind,
    /// Its upstream's.
    pub(crate) prefix: String,
    pub recipe: Option<Recipe>,
    pub model: Option<Box<crate::Model>>,
    pub route: Option<Box<crate::Route>>,
    pub checks_intent: bool,
    pub effect: Effect,
    pub(crate) read_when: Option<crate::condition::Expression>,
    pub returns: Returns,
    pub targets: Vec<Target>,
    pub provenance: Provenance,
    pub is_sensitive: bool,
    pub content: Content,
    /// The arguments that `set_args` fills with nothing of the model's.
    pub fixed_args: Vec<String>,
    pub description: Option<String>,
    pub(crate) place: crate::located::Place,
    pub upstream: Option<String>,
    pub timeout: Duration,
    pub breaker: breaker::Settings,
    pub retries: u32,
    pub fallback: Option<String>,
    /// The arguments that make the key. Empty if the caller's own key counts.
    pub idempotency_key: Vec<String>,
    pub keep_keys: Duration,
    /// `dispatch: on_approval`.
    pub runs_on_approval: bool,
    pub poll: bool,
    /// The cap on its calls in a conversation, and the setting that it comes from.
    pub max_calls: Option<(u64, String)>,
    pub max_depth: Option<usize>,
    pub requires: Vec<Requirement>,
    pub is_glob: bool,
    pub(crate) upstream_name: Option<String>,
    pub action: Option<String>,
    pub(crate) resource: Option<Resource>,
    pub(crate) allow_params: Option<Vec<String>>,
    pub(crate) set_args: Vec<(String, ValueTemplate)>,
    pub(crate) params: Map<String, Value>,
    pub(crate) params_validator: Option<Validator>,
    /// Indices of the rules and limits that can touch it.
    pub(crate) rules: Vec<usize>,
    pub(crate) asks: Vec<usize>,
    pub(crate) limits: Vec<usize>,
}

pub struct Requirement {
    pub tool: String,
    pub same: Vec<String>,
}

impl Tool {
    /// What its upstream calls the tool that callers know as `name`. Empty if that lacks the upstream's prefix.
    pub fn upstream_name<'a>(&'a self, name: &'a str) -> &'a str {
        let name = name.strip_prefix(self.kind.prefix()).unwrap_or(name);
        self.upstream_name.as_deref().or(name.strip_prefix(&self.prefix)).unwrap_or_default()
    }

    /// The arguments that `set_args` gives this call.
    pub fn set_args(&self, vars: &Vars) -> impl Iterator<Item = Result<(&str, Value), Fault>> {
        self.set_args.iter().map(|(name, template)| Ok((name.as_str(), template.value(vars)?)))
    }

    /// The effect of this very call.
    pub fn effect_of(&self, vars: &Vars) -> Result<Effect, Fault> {
        Ok(if self.read_when.as_ref().map_or(Ok(false), |when| when.holds(vars))? { Effect::Read } else { self.effect })
    }

    /// All that its calls can have.
    pub(crate) fn effects(&self) -> impl Iterator<Item = Effect> {
        std::iter::once(self.effect).chain(self.read_when.as_ref().map(|_| Effect::Read))
    }

    /// Whether its calls can be in doubt.
    pub fn is_scrutinised(&self) -> bool {
        self.effect != Effect::Read && self.provenance != Provenance::Off
    }

    pub fn sets(&self, argument: &str) -> bool {
        self.set_args.iter().any(|(name, _)| name == argument)
    }

    pub fn allow_params(&self) -> Option<&[String]> {
        self.allow_params.as_deref()
    }

    /// Fails if `params` bound a value that is unknown.
    pub fn require_known(&self, vars: &Vars) -> Result<(), Fault> {
        let mut bounded = self.params.keys().filter(|_| !vars.unknown.is_empty());
        bounded.try_for_each(|name| vars.require_known(&format!("args.{name}")))
    }

    /// Checks arguments against `params`.
    pub fn check_params(&self, args: &Value) -> Result<(), String> {
        self.params_validator.as_ref().map_or(Ok(()), |validator| crate::catalog::validate(validator, args))
    }

    /// The definition to show a model: under `name`, without what `set_args` fills in, and if
    /// `narrow`, held to `allow_params` and `params`. All else keeps its bytes.
    pub fn present(&self, name: &str, definition: &Definition, narrow: bool) -> serde_json::Result<String> {
        let mut tool = Object::parse(&definition.json)?;
        if let Some(schema) = tool.borrow("inputSchema") {
            tool.set("inputSchema", self.present_schema(schema, narrow)?);
        }
        if narrow {
            self.description.iter().for_each(|text| tool.set("description", content::json::quote(text)));
            tool.retain(|key| key != "outputSchema" || definition.promises_output(&self.content));
        }
        if name != definition.name {
            tool.set("name", content::json::quote(name));
        }
        Ok(tool.text().into_owned())
    }

    /// The same for the schema of its arguments alone.
    pub fn present_schema<'a>(&self, json: &'a str, narrow: bool) -> serde_json::Result<std::borrow::Cow<'a, str>> {
        let is_shown = |argument: &str| {
            self.allow_params.as_ref().is_none_or(|allowed| !narrow || allowed.iter().any(|name| name == argument))
                && !self.sets(argument)
        };
        let mut schema = Object::parse(json)?;
        if let Some(properties) = schema.borrow("properties") {
            let mut properties = Object::parse(properties)?;
            properties.retain(is_shown);
            properties.edit(|argument, own| {
                let (mut own, bounds) = (
                    Object::parse(own).ok()?,
                    self.params.get(argument).filter(|_| narrow && self.recipe.is_none())?.as_object()?,
                );
                bounds.iter().for_each(|(keyword, bound)| own.set(keyword, bound.to_string()));
                Some(own.text().into_owned())
            });
            schema.set("properties", properties.text());
        }
        if let Some(Ok(required)) = schema.borrow("required").map(serde_json::from_str::<Vec<String>>)
            && !required.iter().all(|argument| is_shown(argument))
        {
            schema.set(
                "required",
                Value::from_iter(required.into_iter().filter(|argument| is_shown(argument))).to_string(),
            );
        }
        Ok(schema.text())
    }
}

/// A tool's name as models' APIs take it.
pub fn spelt(name: &str) -> String {
    name.replace(|char: char| !char.is_ascii_alphanumeric() && char != '-', "_")
}

/// The entries under `tools`, indexed by name.
pub(crate) struct Tools {
    pub(crate) list: Vec<Tool>,
    exact: HashMap<String, usize>,
    /// The one with the most fixed text first.
    globs: Vec<usize>,
    /// The entries that have an `upstream_name`, under that name.
    renamed: HashMap<String, Vec<usize>>,
    /// The tools whose names models' APIs do not take, under the names that clients make of them.
    respelt: HashMap<String, usize>,
}

impl Tools {
    pub(crate) fn new(list: Vec<Tool>) -> Self {
        let (mut exact, mut globs, mut renamed) = (HashMap::default(), Vec::new(), HashMap::<_, Vec<_>>::default());
        for (index, tool) in list.iter().enumerate() {
            if tool.is_glob {
                globs.push((std::cmp::Reverse(tool.name.replace('*', "").len()), index));
            }
            // A read of a resource, or a request to a route, goes by the name of its entry.
            if !tool.is_glob || matches!(tool.kind, Kind::Resource | Kind::Route) {
                exact.insert(tool.name.clone(), index);
            }
            if let Some(name) =
                tool.upstream_name.clone().filter(|name| tool.name.strip_prefix(&tool.prefix) != Some(name))
            {
                renamed.entry(name).or_default().push(index);
            }
        }
        globs.sort_unstable();
        let respelt = list
            .iter()
            .enumerate()
            .filter(|(_, tool)| tool.kind == Kind::Tool && !tool.is_glob)
            .filter_map(|(index, tool)| Some((spelt(&tool.name), index)).filter(|(name, _)| *name != tool.name));
        Self {
            respelt: respelt.collect(),
            list,
            exact,
            globs: globs.into_iter().map(|(_, index)| index).collect(),
            renamed,
        }
    }

    pub(crate) fn index(&self, name: &str) -> Option<usize> {
        self.exact.get(name).copied().or_else(|| {
            let (index, tool) =
                self.globs().find(|(_, tool)| tool.kind == Kind::of(name) && glob::matches(&tool.name, name))?;
            // Otherwise a renamed tool could be reached round its own entry.
            let is_renamed = self.renames(tool.upstream.as_deref(), tool.upstream_name(name)).next().is_some();
            (!is_renamed).then_some(index)
        })
    }

    pub(crate) fn known_to_model<'a>(&'a self, shown: &'a str) -> &'a str {
        let entry = |name: &str| self.list.get(*self.exact.get(name).or(self.respelt.get(name))?);
        let served = |name: &'a str| match entry(name) {
            Some(tool) => tool.upstream.as_ref().map(|_| tool.name.as_str()),
            None => self.find(name)?.upstream.as_ref().map(|_| name),
        };
        let own = shown.strip_prefix("mcp__").and_then(|rest| served(rest.split_once("__")?.1));
        // One that the client reaches by itself. A name with a capital is that of one of the client's own.
        let direct = || {
            let (server, name) = shown.strip_prefix("mcp__")?.split_once("__")?;
            let found =
                entry(&format!("{server}_{name}")).or(entry(name).filter(|_| !name.starts_with(char::is_uppercase)));
            found.map(|tool| tool.name.as_str())
        };
        entry(shown).map(|tool| tool.name.as_str()).or(own).or_else(direct).unwrap_or(shown)
    }

    pub(crate) fn find(&self, name: &str) -> Option<&Tool> {
        self.list.get(self.index(name)?)
    }

    pub(crate) fn names_of<'a>(
        &'a self,
        upstream: &'a str,
        prefix: &str,
        name: &str,
    ) -> impl Iterator<Item = (String, &'a Tool)> + use<'a> {
        let shown = [prefix, name].concat();
        let is_its = |tool: &&Tool| {
            tool.kind == Kind::Tool && tool.upstream.as_deref() == Some(upstream) && tool.upstream_name(&shown) == name
        };
        let own = self.find(&shown).filter(is_its);
        own.map(|tool| (shown, tool))
            .into_iter()
            .chain(self.renames(Some(upstream), name).map(|tool| (tool.name.clone(), tool)))
    }

    fn globs(&self) -> impl Iterator<Item = (usize, &Tool)> {
        self.globs.iter().filter_map(|&index| Some((index, self.list.get(index)?)))
    }

    fn renames<'a>(&'a self, upstream: Option<&'a str>, name: &str) -> impl Iterator<Item = &'a Tool> + use<'a> {
        let entries = self.renamed.get(name).into_iter().flatten().filter_map(|&index| self.list.get(index));
        entries.filter(move |tool| tool.upstream.as_deref() == upstream)
    }
}
