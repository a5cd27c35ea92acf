//! One call on its way through the stages that need no I/O.

use std::borrow::Cow;

use content::Masker;
use policy::{Definition, Denied, Effect, Kind, Mode, Tool, Vars};
use uuid::Uuid;

use crate::{
    Call, Code, Engine, Journey, Refusal, Revision, admission::Admission, arguments::Arguments,
    conversation::Conversation, refusal::Cause, replay::Given,
};

const MAX_REASON: usize = 4096;

pub(crate) struct Case<'a> {
    pub(crate) id: Uuid,
    pub(crate) at_us: i64,
    pub(crate) revision: &'a Revision,
    pub(crate) call: &'a Call<'a>,
    pub(crate) conversation: Conversation<'a>,
    pub(crate) tool: Option<&'a Tool>,
    /// Its tool's, unless `read_when` holds.
    pub(crate) effect: Effect,
    pub(crate) arguments: Arguments<'a>,
    pub(crate) allowed_by: &'a str,
    /// Whether `set_args` has been applied, if the tool has any.
    is_filled: bool,
    /// It is refused even under `mode: observe`.
    pub(crate) is_always_refused: bool,
    /// The pattern that screening found in its arguments.
    pub(crate) injection: Option<&'a str>,
    /// `None` for a live call.
    pub(crate) given: Option<Given<'a>>,
    /// A replay cannot decide it, and charges it what it can.
    pub(crate) is_presumed: bool,
}

/// Where a call goes.
#[derive(Clone, Copy)]
pub(crate) struct Route<'a> {
    pub(crate) upstream: &'a str,
    /// The upstream's own.
    pub(crate) name: &'a str,
    pub(crate) definition: Option<&'a Definition>,
}

impl<'a> Case<'a> {
    pub(crate) fn open(
        revision: &'a Revision,
        call: &'a Call<'a>,
        max_json_depth: usize,
        given: Option<Given<'a>>,
    ) -> Self {
        let masker = given.is_none().then_some(&*revision.masker);
        Self::of(revision, call, Arguments::read(call.arguments, max_json_depth, masker), given)
    }

    /// For a live call, whose arguments may have been read on its `journey`.
    pub(crate) fn resume(
        revision: &'a Revision,
        call: &'a Call<'a>,
        max_json_depth: usize,
        journey: &mut Journey,
    ) -> Self {
        match journey.parsed.take() {
            Some(parsed) => {
                Self::of(revision, call, Arguments::from_parsed(call.arguments, parsed, &revision.masker), None)
            }
            None => Self::open(revision, call, max_json_depth, None),
        }
    }

    fn of(revision: &'a Revision, call: &'a Call<'a>, arguments: Arguments<'a>, given: Option<Given<'a>>) -> Self {
        let tool = revision.policy.tool(call.tool).filter(|_| call.tool.len() <= policy::MAX_TOOL_NAME);
        Self {
            id: Uuid::now_v7(),
            at_us: given.map_or_else(crate::records::now_us, |given| given.at_us),
            revision,
            call,
            conversation: Conversation::of(&revision.policy.name, call),
            tool,
            effect: tool.map_or(Effect::Write, |tool| tool.effect),
            arguments,
            allowed_by: "",
            is_filled: false,
            is_always_refused: false,
            injection: None,
            given,
            is_presumed: false,
        }
    }

    /// Stages 2 and 3, and what stage 4 must ask of the ledger.
    pub(crate) fn examine(&mut self, engine: &Engine) -> Result<Admission<'a>, Refusal> {
        engine.halts.load().check(self).inspect_err(|_| self.is_always_refused = true)?;
        // It may have been revoked while the call waited.
        if engine.is_revoked(self.call.caller) {
            self.is_always_refused = true;
            return Err(Refusal::new(
                Code::NotAllowed,
                "identity",
                "Your token has been revoked; do not retry, and tell the user.",
            )
            .because_of(Cause::Accident));
        }
        let tool = self.tool.ok_or_else(|| Refusal::no_such_tool(self.call.tool))?;
        self.arguments.require_readable()?;
        if tool.kind == Kind::Resource && !self.lacks("args.uri") {
            let entry = self.arguments.value.get("uri").and_then(|uri| self.revision.policy.resource(uri.as_str()?));
            entry.filter(|entry| entry.name == tool.name).ok_or_else(|| Refusal::no_such_tool(self.call.tool))?;
        }
        // Before the rules, so that they see what the tool will see.
        let defaults = tool.recipe.iter().flat_map(|recipe| recipe.defaults(&self.arguments.value));
        let filled = defaults.map(Ok).chain(tool.set_args(&self.vars(tool))).collect::<Result<_, _>>();
        let filled = filled.map_err(|fault| Refusal::unevaluable(&format!("tools.{}.set_args", tool.name), &fault))?;
        self.arguments.fill(filled, &self.revision.masker);
        self.is_filled = true;
        self.effect = tool
            .effect_of(&self.vars(tool))
            .map_err(|fault| Refusal::unevaluable(&format!("tools.{}.read_when", tool.name), &fault))?;
        self.allowed_by = self.authorize(tool)?;
        tool.require_known(&self.vars(tool))
            .map_err(|fault| Refusal::unevaluable(&format!("tools.{}.params", tool.name), &fault))?;
        self.arguments.validate(&self.revision.policy, tool, self.definition(tool), self.given.is_none())?;
        self.screen(tool)?;
        if let Some(Err(fault)) =
            tool.recipe.as_ref().filter(|_| !self.lacks("args")).map(|recipe| recipe.prepare(&self.vars(tool)))
        {
            let rule = format!("tools.{}", tool.name);
            return Err(if fault.in_arguments {
                Refusal::invalid(rule, &fault.message)
            } else {
                Refusal::unevaluable(&rule, &fault)
            });
        }
        Admission::plan(self, tool, engine.breakers.pass(self, tool)?)
    }

    /// Whether a refusal is only recorded. A halt never is. Arguments that cannot be read, or that lack what `set_args`
    /// must put in, are not fit to be passed on.
    pub(crate) fn is_observed(&self) -> bool {
        self.revision.policy.mode == Mode::Observe
            && !self.is_always_refused
            && self.arguments.require_readable().is_ok()
            && (self.is_filled || self.tool.is_none())
    }

    pub(crate) fn route(&self) -> Result<Route<'a>, Refusal> {
        let name = self.call.tool;
        if Kind::of(name).is_relayed() {
            return Err(Refusal::not_a_tool(name));
        }
        let Some(tool) = self.tool else {
            let offered = self.revision.unlisted(name).map(|(upstream, definition)| Route {
                upstream,
                name: &definition.name,
                definition: Some(definition),
            });
            return offered.ok_or_else(|| Refusal::no_such_tool(name));
        };
        let rule = || format!("tools.{}.upstream", tool.name);
        let Some(upstream) = tool.upstream.as_deref() else {
            let message = format!("`{name}` runs inside the agent and cannot be called here; do not retry.");
            return Err(Refusal::new(Code::NotAllowed, rule(), message));
        };
        let own = tool.upstream_name(name);
        let is_unchecked =
            || tool.kind != Kind::Tool || self.revision.policy.upstream(upstream).is_some_and(|it| !it.is_pinned);
        match self.definition(tool) {
            None if own.is_empty() && tool.kind != Kind::Resource => Err(Refusal::no_such_tool(name)),
            definition if definition.is_some() || is_unchecked() => Ok(Route { upstream, name: own, definition }),
            _ if self.revision.catalog.contains_key(upstream) => {
                let message =
                    format!("`{name}` is not among the accepted tools of its server; do not retry, and tell the user.");
                Err(Refusal::new(Code::NotAllowed, rule(), message))
            }
            _ => Err(Refusal::unreachable(name)),
        }
    }

    pub(crate) fn vars<'s>(&'s self, tool: &'s Tool) -> Vars<'s> {
        let (caller, client, name) = (self.call.caller, self.call.client(), self.call.tool);
        Vars {
            caller,
            client,
            name,
            tool,
            effect: self.effect,
            args: Some(&self.arguments.value),
            now_us: self.at_us,
            unknown: self.given.map_or(&[], |given| given.unknown),
            risk: None,
        }
    }

    /// Whether a replay's record lacks any of the value at `path`.
    pub(crate) fn lacks(&self, path: &str) -> bool {
        self.given.is_some() && self.tool.is_some_and(|tool| self.vars(tool).require_known(path).is_err())
    }

    /// It also knows the secrets among the call's own arguments.
    pub(crate) fn masker(&self) -> Cow<'_, Masker> {
        self.revision.masker.and(&self.arguments.secrets)
    }

    /// The model's reason, masked and bounded.
    pub(crate) fn reason(&self) -> String {
        self.masker().excerpt(self.call.about.reason, MAX_REASON).0.into_owned()
    }

    fn authorize(&self, tool: &'a Tool) -> Result<&'a str, Refusal> {
        let forbid = |rule: &str| {
            let message =
                format!("This call to `{}` is not allowed; do not retry it, and tell the user.", self.call.tool);
            Refusal::new(Code::NotAllowed, rule, message)
        };
        self.revision.policy.authorize(&self.vars(tool)).map_err(|denied| match denied {
            Denied::ByRule(rule) => forbid(rule),
            Denied::NoAllow => forbid("rules"),
            Denied::Unevaluable(rule, fault) => Refusal::unevaluable(rule, &fault),
        })
    }

    fn definition(&self, tool: &'a Tool) -> Option<&'a Definition> {
        self.revision.definition(tool, self.call.tool)
    }
}
