//! Parses, checks and compiles a policy. No I/O.
//!
//! All that can be worked out without a call is worked out once: each tool carries the rules and
//! limits that can touch it, so a decision costs the same in a policy of any size.

mod approval;
mod audit;
mod catalog;
mod compile;
mod condition;
mod diagnostic;
pub mod diff;
mod document;
mod glob;
mod limit;
mod located;
mod model;
mod recipe;
mod resource;
mod route;
mod rule;
pub mod scenario;
mod secret;
mod template;
#[cfg(test)]
mod tests;
mod tool;
mod toolbox;
mod trust;
mod upstream;
mod vars;
mod warnings;

use std::sync::Arc;

pub use approval::{Approvals, Ask, Webhook};
pub use audit::{Audit, Sampling};
pub use catalog::{Catalog, Definition, Listing};
pub use diagnostic::{Diagnostic, Diagnostics};
pub use document::{
    CapField, Effect, Format, Mode, OnExceed, OnInjection, OnOversize, Period, Provenance, Results, Returns, Scope,
};
use foldhash::HashMap;
pub use glob::{matches as glob_matches, overlap as globs_overlap};
use identity::{Caller, Trust};
pub use limit::{Charge, Limit, Queue, SUM_SCALE, Window};
pub use model::{Allowance, Budget, Model, Weights};
pub use recipe::{Prepared, Recipe};
pub use route::Route;
pub use rule::Denied;
use rule::Rule;
pub use secret::{NamePart, SecretText};
pub use tool::{Requirement, Tool};
use toolbox::Tools;
pub use toolbox::spelt;
pub use trust::{Content, KnownTargets, Risk, Target};
pub use upstream::{Command, Endpoint, Kind, Provider, Sandbox, Upstream};
pub use vars::{Fault, Vars};

/// The name of a policy that gives none.
pub const DEFAULT_NAME: &str = "default";
/// The longest name of a tool, in bytes.
pub const MAX_TOOL_NAME: usize = 256;

pub struct Policy {
    pub name: String,
    pub mode: Mode,
    pub reads_without_ledger: bool,
    pub identity: Identity,
    pub upstreams: Vec<Upstream>,
    pub conversation: Conversation,
    pub approvals: Approvals,
    pub audit: Audit,
    /// For a tool that is not listed.
    pub content: Content,
    pub known_targets: KnownTargets,
    /// Whether any call can be in doubt. If not, nobody needs to know what vouches.
    pub checks_provenance: bool,
    pub checks_intent: bool,
    pub serves_models: bool,
    /// As `model:NAME`.
    pub assistant: Option<String>,
    pub budgets: Vec<Budget>,
    tools: Tools,
    asks: Vec<Ask>,
    rules: Vec<Rule>,
    limits: Vec<Limit>,
}

pub struct Identity {
    pub trust: Trust,
    /// Who a request without a token is.
    pub anonymous: Option<Arc<Caller>>,
    service_accounts: Vec<String>,
    workloads: Vec<String>,
    pub max_delegation_depth: u32,
}

pub struct Conversation {
    pub max_calls: Option<u64>,
    pub max_refusals: Option<u64>,
    pub repeats: u32,
    pub cycles: u32,
    pub failures: u64,
    /// Each forbidden sequence without its last tool, under the name of that tool.
    pub forbidden_before: HashMap<String, Vec<Vec<String>>>,
    pub longest_forbidden: u32,
    /// For each tool that others require, the lists of arguments that they compare.
    pub required: HashMap<String, Vec<Vec<String>>>,
}

impl Policy {
    /// Compiles YAML or JSON. With a `catalog`, names of arguments are checked against its schemas too.
    pub fn compile(source: &str, catalog: Option<&Catalog>) -> Result<Self, Diagnostics> {
        compile::compile(source, catalog)
    }

    /// The entry that governs calls to `name`.
    pub fn tool(&self, name: &str) -> Option<&Tool> {
        self.tools.find(name)
    }

    pub fn tools(&self) -> &[Tool] {
        &self.tools.list
    }

    /// The names under which callers know the tool that `upstream` calls `name`.
    pub fn names_of<'a>(
        &'a self,
        upstream: &'a Upstream,
        name: &str,
    ) -> impl Iterator<Item = (String, &'a Tool)> + use<'a> {
        self.tools.names_of(&upstream.name, &upstream.prefix, name)
    }

    /// The entry that governs the resource at `uri`.
    pub fn resource(&self, uri: &str) -> Option<&Tool> {
        self.at(Kind::Resource, uri)
    }

    /// The same for the path of a request to an agent.
    pub fn route(&self, path: &str) -> Option<&Tool> {
        self.at(Kind::Route, path)
    }

    /// The policy's name for the tool that a model knows as `shown`. Clients put `_` for what models' APIs do not take in
    /// a name, and some put `mcp__SERVER__` before the names of a server's tools.
    pub fn known_to_model<'a>(&'a self, shown: &'a str) -> &'a str {
        self.tools.known_to_model(shown)
    }

    pub fn budgets_of<'a>(&'a self, model: &'a Model) -> impl Iterator<Item = &'a Budget> {
        model.budgets.iter().filter_map(|&index| self.budgets.get(index))
    }

    /// A URI has no entry if it steps out of its folder, or if a server could take it for one that has a narrower entry.
    fn at(&self, kind: Kind, uri: &str) -> Option<&Tool> {
        let (entry, decoded) =
            (self.tool(&[kind.prefix(), uri].concat())?, percent_encoding::percent_decode_str(uri).decode_utf8_lossy());
        let (scheme, path) = decoded.split_at(decoded.find("://").map_or(0, |at| at + 3));
        let segments = path.split(['?', '#']).next().unwrap_or_default().split(['/', '\\']);
        let plain = |segments: &mut dyn Iterator<Item = &str>| {
            let kept = segments.enumerate().filter(|(index, segment)| *index == 0 || !segment.is_empty());
            [scheme, &Vec::from_iter(kept.map(|(_, segment)| segment)).join("/")].concat()
        };
        // Some servers drop what follows a `;`.
        let bare = plain(&mut segments.clone().map(|segment| segment.split(';').next().unwrap_or_default()));
        let plain = plain(&mut segments.into_iter());
        let is_plain = |spelling: &str| {
            let name = [kind.prefix(), spelling].concat();
            !glob::matches(&entry.name, &name) || self.tool(&name).is_none_or(|other| other.name == entry.name)
        };
        let spellings = [&*decoded, &plain, &plain.to_lowercase(), &bare, &bare.to_lowercase()];
        (!has_dot_segment(&decoded) && spellings.into_iter().all(is_plain)).then_some(entry)
    }

    pub fn upstream(&self, name: &str) -> Option<&Upstream> {
        self.upstreams.iter().find(|upstream| upstream.name == name)
    }

    /// The name of an allow rule that lets this call through, or why there is none.
    pub fn authorize(&self, vars: &Vars) -> Result<&str, Denied<'_>> {
        rule::authorize(self.rules_of(vars.tool), vars)
    }

    /// What makes an allowed call wait for a person. One that cannot be evaluated refuses it.
    /// Those that read `risk` count only if `vars` has it.
    pub fn asks(&self, vars: &Vars) -> Result<Vec<&Ask>, (&str, Fault)> {
        let (resource, mut asks) = (std::cell::OnceCell::new(), Vec::new());
        for ask in self.asks_of(vars.tool).filter(|ask| vars.risk.is_some() || !ask.reads_risk()) {
            if ask.selector.matches(vars, &resource).map_err(|fault| (ask.name.as_str(), fault))? {
                asks.push(ask);
            }
        }
        Ok(asks)
    }

    pub fn weighs_risk(&self, tool: &Tool) -> bool {
        self.asks_of(tool).any(Ask::reads_risk)
    }

    /// Whether some arguments could be allowed. `vars` holds none.
    pub fn may_show(&self, vars: &Vars) -> bool {
        vars.tool.effects().any(|effect| rule::may_allow(self.rules_of(vars.tool), &Vars { effect, ..*vars }))
    }

    /// The limits that may count calls to `tool`; [`Limit::charge`] says whether one does.
    pub fn limits_of<'a>(&'a self, tool: &'a Tool) -> impl Iterator<Item = &'a Limit> {
        tool.limits.iter().filter_map(|&index| self.limits.get(index))
    }

    /// Says which tools, named in full, their upstream does not offer.
    pub fn unoffered(&self, catalog: &Catalog) -> impl Iterator<Item = String> {
        self.tools.list.iter().filter(|tool| !tool.is_glob && tool.kind == Kind::Tool).filter_map(|tool| {
            let (upstream, listing) = catalog.get_key_value(tool.upstream.as_ref()?)?;
            let (name, known) =
                (tool.upstream_name(&tool.name), listing.iter().map(|definition| definition.name.as_str()));
            listing
                .get(name)
                .is_none()
                .then(|| format!("the upstream `{upstream}` has {}", diagnostic::unknown("pinned tool", name, known)))
        })
    }

    /// The top-level arguments that the policy reads of a call to `tool`.
    pub fn arguments_read<'a>(&'a self, tool: &'a Tool) -> impl Iterator<Item = &'a str> {
        let conditions =
            self.rules_of(tool).map(|rule| &rule.selector).chain(self.limits_of(tool).map(|limit| &limit.selector));
        let expressions = conditions
            .chain(self.asks_of(tool).map(|ask| &ask.selector))
            .filter_map(|selector| selector.when.as_ref())
            .chain(self.limits_of(tool).filter_map(Limit::summand))
            .chain(&tool.read_when);
        let named = expressions
            .flat_map(|expression| &expression.uses.arguments)
            .chain(tool.params.keys())
            .chain(&tool.idempotency_key);
        let named = named
            .chain(tool.requires.iter().flat_map(|requirement| &requirement.same))
            .chain(tool.set_args.iter().map(|(name, _)| name));
        named
            .map(String::as_str)
            .chain(tool.targets.iter().map(Target::argument).filter(|name| *name != "*"))
            .chain(tool.resource.iter().flat_map(|resource| resource.template.arguments()))
    }

    /// How many rules and limits there are.
    pub fn size(&self) -> (usize, usize) {
        (self.rules.len() + self.asks.len(), self.limits.len())
    }

    fn asks_of<'a>(&'a self, tool: &Tool) -> impl Iterator<Item = &'a Ask> {
        tool.asks.iter().filter_map(|&index| self.asks.get(index))
    }

    fn rules_of<'a>(&'a self, tool: &Tool) -> impl Iterator<Item = &'a Rule> + Clone {
        tool.rules.iter().filter_map(|&index| self.rules.get(index))
    }
}

impl PartialEq for Identity {
    fn eq(&self, other: &Self) -> bool {
        let anonymous = |it: &Self| it.anonymous.as_ref().map(|caller| caller.fingerprint);
        (&self.trust, &self.service_accounts, &self.workloads, self.max_delegation_depth, anonymous(self))
            == (&other.trust, &other.service_accounts, &other.workloads, other.max_delegation_depth, anonymous(other))
    }
}

impl Identity {
    /// Whether a caller with a good token may call at all. A workload becomes its own user.
    pub fn admit(&self, mut caller: Arc<Caller>) -> Result<Arc<Caller>, String> {
        if caller.user.is_empty() {
            let subject = caller.subject().to_owned();
            if subject.is_empty() || !glob::any(&self.workloads, &subject) {
                return Err("the token names no user".into());
            }
            Arc::make_mut(&mut caller).user = subject;
        }
        if glob::any(&self.service_accounts, &caller.user) && !glob::any(&self.workloads, &caller.user) {
            return Err(format!("`{}` is a service account, and must act for a user", caller.user));
        }
        if caller.delegation_depth > self.max_delegation_depth {
            return Err(format!("the token was delegated more than {} times", self.max_delegation_depth));
        }
        Ok(caller)
    }
}

/// A policy's text as plain data.
pub fn to_value(source: &str) -> Result<serde_json::Value, Diagnostics> {
    compile::parse(source)
}

/// The JSON Schema of the policy format, for editors.
pub fn json_schema() -> String {
    let settings = schemars::generate::SchemaSettings::draft07();
    format!("{:#}\n", settings.into_generator().into_root_schema_for::<document::Document>().as_value())
}

/// Whether `name` can be the name of a policy or an upstream.
pub fn is_valid_name(name: &str) -> bool {
    (1..=64).contains(&name.chars().count()) && name.chars().all(|char| char.is_alphanumeric() || "-_.".contains(char))
}

fn has_dot_segment(path: &str) -> bool {
    path.split(['/', '\\', '?', '#', ';']).any(|segment| matches!(segment.trim(), "." | ".."))
}
