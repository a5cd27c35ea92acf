//! The names under which clients see tools.

use crate::{Catalog, Diagnostics, Kind, glob, toolbox::Tools};

/// What models' APIs allow.
const LONGEST: usize = 64;

pub(super) fn check(tools: &Tools, catalog: Option<&Catalog>, faults: &mut Diagnostics) {
    let served = || {
        tools
            .list
            .iter()
            .filter(|tool| tool.kind == Kind::Tool)
            .filter_map(|tool| Some((tool, tool.upstream.as_deref()?)))
    };
    let too_long = |name: &str, upstream: &str, own: &str| {
        format!(
            "`{name}` has more than {LONGEST} characters, which models do not take; rename it with an entry such as `short_name: {{upstream: {upstream}, upstream_name: {own}, effect: …}}`"
        )
    };
    for (tool, upstream) in served() {
        if !tool.is_glob && tool.name.chars().count() > LONGEST {
            faults.add(tool.place, too_long(&tool.name, upstream, tool.upstream_name(&tool.name)));
        }
        if tool.upstream_name.is_none() && !glob::overlap(&tool.name, &format!("{}*", tool.prefix)) {
            faults.add(
                tool.place,
                format!("the tools of `{upstream}` are named with its prefix; write `{}{}`", tool.prefix, tool.name),
            );
        }
        let definitions = catalog
            .and_then(|catalog| catalog.get(upstream))
            .filter(|_| tool.is_glob)
            .into_iter()
            .flat_map(|listing| listing.iter());
        for (own, name) in definitions
            .map(|it| (&it.name, tool.prefix.clone() + &it.name))
            .filter(|(_, name)| glob::matches(&tool.name, name))
        {
            match tools.find(&name) {
                Some(entry) if entry.name == tool.name && name.chars().count() > LONGEST => {
                    faults.add(tool.place, too_long(&name, upstream, own))
                }
                Some(entry)
                    if let Some(other) = entry.upstream.as_ref().filter(|other| *other != upstream)
                        && catalog
                            .and_then(|catalog| catalog.get(other)?.get(entry.upstream_name(&name)))
                            .is_some()
                        && tools.names_of(upstream, &tool.prefix, own).next().is_none() =>
                {
                    faults.add(tool.place, format!(
                        "`{upstream}` and `{other}` both offer `{name}`; give one of them a `prefix`, such as `prefix: {upstream}_`, or rename the tool with an entry such as `{upstream}_{own}: {{upstream: {upstream}, upstream_name: {own}, effect: …}}`"
                    ));
                }
                _ => {}
            }
        }
    }
}
