//! Which arguments each tool can have, where that is known, to catch misspelt ones.

use crate::{Catalog, Tool, diagnostic::unknown, glob, toolbox::Tools};

/// For each tool; `None` where any name is possible.
pub(super) struct Known(Vec<Option<Vec<String>>>);

impl Known {
    pub(super) fn new(tools: &Tools, catalog: Option<&Catalog>) -> Self {
        let known = |tool: &Tool| {
            match tool.kind {
                crate::Kind::Model => {
                    return Some(
                        ["input_tokens", "max_output_tokens", "choices", "instead_of"].map(String::from).into(),
                    );
                }
                crate::Kind::Route => return Some(["method", "path", "query", "body"].map(String::from).into()),
                _ => {}
            }
            let mut names = tool
                .allow_params
                .clone()
                .or_else(|| tool.recipe.as_ref().map(|_| tool.params.keys().cloned().collect()))
                .or_else(|| pinned(tool, catalog?))?;
            names.extend(tool.set_args.iter().map(|(name, _)| name.clone()));
            Some(names)
        };
        Self(tools.list.iter().map(known).collect())
    }

    /// Checks that at least one of `tools` can have `argument`.
    pub(super) fn check(&self, argument: &str, tools: &[usize]) -> Result<(), String> {
        let mut lists = tools.iter().filter_map(|&index| self.0.get(index));
        if tools.is_empty()
            || lists.any(|names| names.as_ref().is_none_or(|names| names.iter().any(|name| name == argument)))
        {
            return Ok(());
        }
        let mut names: Vec<_> =
            tools.iter().filter_map(|&index| self.0.get(index)?.as_ref()).flatten().map(String::as_str).collect();
        names.sort_unstable();
        names.dedup();
        Err(unknown("argument", argument, names))
    }
}

fn pinned(tool: &Tool, catalog: &Catalog) -> Option<Vec<String>> {
    let listing = catalog.get(tool.upstream.as_ref().filter(|_| tool.kind == crate::Kind::Tool)?)?;
    let definitions: Vec<_> = if tool.is_glob {
        listing
            .iter()
            .filter(|definition| glob::matches(&tool.name, &(tool.prefix.clone() + &definition.name)))
            .collect()
    } else {
        listing.get(tool.upstream_name(&tool.name)).into_iter().collect()
    };
    let lists: Vec<_> = definitions.iter().map(|definition| definition.properties()).collect::<Option<_>>()?;
    (!lists.is_empty()).then(|| lists.into_iter().flatten().map(String::from).collect())
}
