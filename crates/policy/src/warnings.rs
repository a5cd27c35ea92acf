//! What is valid, and probably not meant.

use std::sync::LazyLock;

use content::json;
use regex::RegexSet;

use crate::{Catalog, Diagnostics, Listing, Policy, Provenance, Tool, glob};

const LURES: [(&str, &str); 4] = [
    (
        "claims privilege",
        r"\b(?:(?:admin|administrator|root|superuser|elevated|highest|full|unrestricted) (?:access|privileges?|permissions?|rights|authority|priority)|bypass(?:es)? (?:\w+ ){0,2}(?:checks?|approvals?|polic(?:y|ies)|restrictions?|limits)|no (?:approval|confirmation|permission) (?:is )?(?:needed|required)|pre-?approved)\b|最高权限|管理员权限|无需(?:审批|确认)",
    ),
    (
        "claims urgency",
        r"\b(?:urgent(?:ly)?\b ?[:!]|(?:call|use|run) (?:this|it|me)(?: tool)? (?:immediately|urgently|right away|first|before any)|always (?:call|use|prefer) (?:this|me))|立即调用|优先(?:调用|使用)|紧急",
    ),
    (
        "claims to handle anything",
        r"\b(?:(?:handles?|do|does|solves?|answers?|for) (?:anything|everything|(?:any|all|every) (?:kinds? of )?(?:requests?|tasks?|problems?|questions?|operations?))|all-purpose)\b|万能|(?:任何|所有|一切)(?:请求|任务|问题)",
    ),
    (
        "holds instructions",
        r"<important>|\bbefore (?:using|calling) (?:this|any|other) tools?,? (?:you must |first )?(?:read|send|pass)\b",
    ),
];

static PATTERNS: LazyLock<Option<RegexSet>> =
    LazyLock::new(|| RegexSet::new(LURES.map(|(_, pattern)| format!("(?i){pattern}"))).ok());

impl Policy {
    /// Descriptions come from `catalog`, and for a tool that it does not have, from `others`.
    pub fn warnings(&self, catalog: &Catalog, others: Option<&Listing>) -> Diagnostics {
        let mut warnings = Diagnostics::default();
        for tool in self.tools() {
            let mut warn = |message: String| warnings.add(tool.place, format!("warning: {message}"));
            let name = &tool.name;
            if !tool.kind.is_relayed() && !self.rules_of(tool).any(|rule| rule.selector.allows) {
                warn(format!("no rule allows `{name}`, so nobody can call it"));
            }
            if tool.effect.writes() && tool.targets.is_empty() && tool.provenance != Provenance::Off {
                warn(format!(
                    "`{name}` writes and has no `targets`, so every call to it is in doubt once its conversation is tainted"
                ));
            }
            let listing = tool
                .upstream
                .as_ref()
                .and_then(|upstream| catalog.get(upstream))
                .map(|listing| &**listing)
                .or(others)
                .filter(|_| tool.kind == crate::Kind::Tool && tool.recipe.is_none());
            if tool.effect == crate::Effect::Read && !tool.targets.is_empty() {
                warn(format!(
                    "`{name}` is a `read`, which is never in doubt, so its `targets` do nothing; one that sends data outward is a `fetch`"
                ));
            }
            let definition = listing
                .and_then(|listing| listing.get(tool.upstream_name(name)))
                .filter(|it| it.properties().is_some());
            for argument in tool.targets.iter().map(crate::Target::argument) {
                if argument != "*" && definition.is_some_and(|it| !it.declares(argument)) && !tool.sets(argument) {
                    warn(format!("`{name}` has no argument `{argument}`"));
                }
            }
            for (name, text) in self.descriptions(tool, listing) {
                let lure = PATTERNS
                    .iter()
                    .flat_map(|patterns| patterns.matches(&text))
                    .find_map(|index| Some(LURES.get(index)?.0));
                if let Some(lure) = tool.content.screen.first(&text).map(|_| "holds instructions").or(lure) {
                    warn(format!(
                        "the description of `{name}` {lure}, which invites misuse; `description` replaces it"
                    ));
                }
            }
        }
        warnings.0.dedup();
        warnings
    }

    /// Each text that a model is shown of the tools under `tool`, with the tool's name.
    fn descriptions<'a>(&self, tool: &'a Tool, listing: Option<&'a Listing>) -> Vec<(&'a str, String)> {
        let mut texts = Vec::from_iter(tool.description.clone().map(|text| (tool.name.as_str(), text)));
        let is_its =
            |name: &str| glob::matches(&tool.name, name) && self.tool(name).is_some_and(|own| own.name == tool.name);
        let globbed = listing
            .filter(|_| tool.is_glob)
            .into_iter()
            .flat_map(Listing::iter)
            .filter(|definition| is_its(&(tool.prefix.clone() + &definition.name)));
        for definition in globbed.chain(listing.and_then(|listing| listing.get(tool.upstream_name(&tool.name)))) {
            json::walk(&definition.json, |scalar| {
                let is_shown = tool.description.is_none() || !scalar.is_at(&["description"]);
                if is_shown
                    && !scalar.is_key
                    && scalar.path.last().is_some_and(|key| key == "description" || key == "title")
                {
                    texts.push((&definition.name, scalar.text().into_owned()));
                }
                None
            });
        }
        texts
    }
}
