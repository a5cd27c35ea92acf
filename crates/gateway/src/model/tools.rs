//! Takes out of a request the tools that its caller may not use.

use std::borrow::Cow;

use content::json::{self, Object};
use engine::{Call, Engine, Revision};
use policy::{Mode, Returns, Tool};

use super::{
    asked::nested,
    request::{Request, object},
};
use crate::fault::Fault;

/// Keys that switch on a tool of the provider's, and the name under which a policy lists it.
const SWITCHES: [(&str, &str); 2] = [("web_search_options", "web_search"), ("mcp_servers", "mcp_toolset")];
/// The kinds of tool that the agent runs. A kind's name may go on with a version.
const OWN: [&str; 10] = [
    "function",
    "custom",
    "bash",
    "text_editor",
    "computer",
    "memory",
    "shell",
    "local_shell",
    "apply_patch",
    "tool_search",
];

const MAX_NAMED: usize = 20;

struct Narrowing<'a> {
    engine: &'a Engine,
    revision: &'a Revision,
    call: &'a Call<'a>,
    removed: Vec<String>,
    taints: bool,
}

/// Returns the first names of those that went, and whether one that stays is run by the provider, which shows the model
/// results that nobody has seen.
pub(super) fn narrow(
    request: &mut Request,
    engine: &Engine,
    revision: &Revision,
    call: &Call,
) -> Result<(Vec<String>, bool), Fault> {
    let (body, mut narrowing) =
        (&mut request.body, Narrowing { engine, revision, call, removed: Vec::new(), taints: false });
    let switches = Vec::from_iter(
        SWITCHES.into_iter().filter(|(key, name)| body.get(key).is_some() && narrowing.keep(name, true).is_none()),
    );
    body.retain(|key| switches.iter().all(|(switch, _)| *switch != key));

    match body.borrow("tools").map(|tools| narrowing.list(tools, true)).transpose()?.flatten() {
        Some(tools) if tools == "[]" => {
            body.retain(|key| !matches!(key, "tools" | "tool_choice" | "parallel_tool_calls"))
        }
        Some(tools) => body.set("tools", tools),
        None => {}
    }
    let (mut is_dangling, gone) = (false, foldhash::HashSet::from_iter(narrowing.removed.iter().map(String::as_str)));
    json::walk(body.get("tool_choice").unwrap_or_default(), |scalar| {
        (is_dangling |= !scalar.is_key && gone.contains(&*scalar.text()), None).1
    });
    body.retain(|key| key != "tool_choice" || !is_dangling);
    let removed = narrowing.removed.iter().map(String::as_str).chain(switches.iter().map(|(_, name)| *name));
    Ok((
        removed.take(MAX_NAMED).map(|name| content::head(name, policy::MAX_TOOL_NAME).into()).collect(),
        narrowing.taints,
    ))
}

impl<'a> Narrowing<'a> {
    /// `None` if it stays as it is.
    fn list(&mut self, json: &str, is_outermost: bool) -> Result<Option<String>, Fault> {
        let items = json::items(json);
        let kept =
            items.iter().filter_map(|item| self.one(item, is_outermost).transpose()).collect::<Result<Vec<_>, _>>()?;
        Ok((kept.len() < items.len() || kept.iter().any(|item| matches!(item, Cow::Owned(_))))
            .then(|| json::list(kept)))
    }

    fn one<'j>(&mut self, json: &'j str, may_nest: bool) -> Result<Option<Cow<'j, str>>, Fault> {
        let mut item = object(json, "a tool")?;
        let kind = item.string("type").unwrap_or("function".into());
        if kind == "namespace" && may_nest {
            let tools = self.list(item.get("tools").unwrap_or_default(), false)?;
            tools.into_iter().for_each(|tools| item.set("tools", tools));
            return Ok((item.get("tools") != Some("[]")).then(|| item.text()));
        }
        let (key, mut inner) = nested(&item).map_or((None, item.clone()), |(key, inner)| (Some(key), inner));
        let name = inner
            .string("name")
            .unwrap_or_else(|| kind.trim_end_matches("_preview").trim_end_matches("_use").to_owned().into());
        let Some(entry) = self.keep(&name, !OWN.iter().any(|own| kind.starts_with(own))) else {
            self.removed.push(name.into());
            return Ok(None);
        };
        // A tool with an upstream was narrowed when it was listed.
        let own = entry.filter(|entry| entry.upstream.is_none());
        for (entry, field) in own.into_iter().flat_map(|entry| [(entry, "parameters"), (entry, "input_schema")]) {
            let narrowed = inner
                .borrow(field)
                .and_then(|schema| entry.present_schema(schema, self.revision.policy.mode != Mode::Observe).ok());
            narrowed.into_iter().for_each(|schema| inner.set(field, schema));
        }
        let Some(key) = key else { return Ok(Some(inner.text())) };
        item.set(key, inner.text());
        Ok(Some(Object::text(&item)))
    }

    /// `None` if it must go. Otherwise its entry, which under `mode: observe` it need not have.
    fn keep(&mut self, shown: &str, is_hosted: bool) -> Option<Option<&'a Tool>> {
        let (Self { engine, revision, call, .. }, policy) = (&*self, &self.revision.policy);
        let name = policy.known_to_model(shown);
        let entry = policy.tool(name).filter(|entry| entry.kind == policy::Kind::Tool);
        let is_kept =
            entry.map_or(policy.mode == Mode::Observe, |entry| revision.shows(call.caller, call.address, name, entry));
        (is_kept && !engine.is_halted(call.caller, name)).then_some(())?;
        self.taints |= is_hosted && entry.is_none_or(|entry| entry.returns != Returns::Trusted);
        Some(entry)
    }
}
