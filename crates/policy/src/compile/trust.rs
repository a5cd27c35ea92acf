use std::sync::Arc;

use content::{Detector, Redactor, Screen, Strict};

use crate::{
    Content, Diagnostics, KnownTargets, Target,
    diagnostic::unknown,
    document::{self, Names, Pattern},
    trust::keys,
};

/// The note on a cut result takes about this many.
const FEWEST_TOKENS: u32 = 10;

/// `inherited`, or else the defaults, with what is written in its place.
pub(super) fn content(written: &document::Content, inherited: Option<&Content>, faults: &mut Diagnostics) -> Content {
    let mut content = inherited.cloned().unwrap_or_else(|| Content {
        max_result_tokens: 25_000,
        on_oversize: Default::default(),
        on_injection: Default::default(),
        screen: Arc::default(),
        redactor: None,
        has_boundary: true,
    });
    if let Some(max) = written.max_result_tokens.get() {
        content.max_result_tokens = max.value.into();
        if max.value < FEWEST_TOKENS {
            faults.add(max.place, format!("`max_result_tokens` is at least {FEWEST_TOKENS}"));
        }
    }
    content.on_injection = written.on_injection.value().unwrap_or(content.on_injection);
    content.on_oversize = written.on_oversize.value().unwrap_or(content.on_oversize);
    content.has_boundary = written.boundary.value().unwrap_or(content.has_boundary);
    if let Some(patterns) = written.block_patterns.get() {
        let mut screen = Screen::default();
        patterns.iter().for_each(|pattern| faults.check(pattern.place, block(&pattern.0, &mut screen)));
        content.screen = screen.into();
    }
    if let Some(patterns) = written.redact.get() {
        let mut redactor = Redactor::default();
        patterns.iter().for_each(|pattern| faults.check(pattern.place, redact(&pattern.0, &mut redactor)));
        content.redactor = (!patterns.is_empty()).then(|| redactor.into());
    }
    content
}

fn block(written: &Pattern, screen: &mut Screen) -> Result<(), String> {
    match (written.name.as_deref(), &written.pattern, &written.path) {
        (name, Some(pattern), None) => screen.add_own(name.unwrap_or("block_patterns"), pattern)?,
        (Some(name), None, None) if Strict::NAMES.contains(&name) => screen.add_strict(name),
        (Some(name), None, None) => {
            return Err(unknown("built-in pattern", name, Strict::NAMES) + "; write your own as `{name, pattern}`");
        }
        _ => return Err("write a built-in pattern's name, or `{name, pattern}`".into()),
    }
    Ok(())
}

fn redact(written: &Pattern, redactor: &mut Redactor) -> Result<(), String> {
    match (written.name.as_deref(), &written.pattern, &written.path) {
        (name, Some(pattern), None) => redactor.add_pattern(name.unwrap_or("pattern"), pattern)?,
        (name, None, Some(path)) => redactor.add_field(name.unwrap_or(path), keys(path)?),
        (Some(name), None, None) => {
            let detector = Detector::ALL.into_iter().find(|detector| detector.name() == name);
            redactor
                .add_detector(detector.ok_or_else(|| unknown("detector", name, Detector::ALL.map(Detector::name)))?);
        }
        _ => return Err("write a detector's name, `{name, pattern}` or `{name, path}`".into()),
    }
    Ok(())
}

pub(super) fn targets(written: &document::Tool, faults: &mut Diagnostics) -> Vec<Target> {
    let target = |path: &crate::located::At<String>| {
        Some(Target { name: path.value.clone(), keys: faults.ok(path.place, keys(path))? })
    };
    written.targets.iter().filter_map(target).collect()
}

pub(super) fn known_targets(written: &Names, faults: &mut Diagnostics) -> KnownTargets {
    let patterns =
        Vec::from_iter(written.iter().filter_map(|pattern| faults.ok(pattern.place, KnownTargets::regex(pattern))));
    let set = regex::RegexSetBuilder::new(patterns)
        .size_limit(256 << 20)
        .build()
        .map_err(|_| "there are too many of these".into());
    written.first().and_then(|first| faults.ok(first.place, set)).map(KnownTargets).unwrap_or_default()
}
