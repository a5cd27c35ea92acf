//! Finds the entry for a name.

use foldhash::HashMap;

use crate::{Kind, Tool, glob};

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
