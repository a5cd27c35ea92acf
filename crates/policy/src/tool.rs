use std::time::Duration;

use content::json::Object;
use jsonschema::Validator;
use serde_json::{Map, Value};

use crate::{
    Content, Definition, Effect, Kind, Provenance, Recipe, Returns, Target,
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
