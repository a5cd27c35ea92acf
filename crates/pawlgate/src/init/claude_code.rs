//! `init --claude-code`: a policy for the built-in tools, and the hooks that bring their calls here.

use std::{fs, io::Write, path::Path};

use anyhow::{Context, Result};
use content::json::quote;
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Parts;
use crate::{data, policy_file};

const TEMPLATE: &str = include_str!("claude-code.yaml");
const FILE: &str = ".claude/settings.local.json";
const EVENTS: [&str; 4] = ["UserPromptSubmit", "PreToolUse", "PostToolUse", "PostToolUseFailure"];
/// Longer than a call waits for a slot, by default.
const TIMEOUT_SECONDS: u64 = 60;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Settings {
    #[serde(flatten)]
    others: IndexMap<String, Value>,
    #[serde(default)]
    hooks: IndexMap<String, Vec<Group>>,
}

#[derive(Serialize, Deserialize)]
struct Group {
    #[serde(flatten)]
    others: IndexMap<String, Value>,
    hooks: Vec<Value>,
}

/// For the working folder.
pub(super) fn policy(parts: &Parts, file: &Path, data: &Path) -> Result<String> {
    let folder = std::env::current_dir()?;
    let file = folder
        .join(file.parent().unwrap_or(file))
        .canonicalize()
        .map(|parent| parent.join(file.file_name().unwrap_or_default()));
    let own =
        std::env::var_os("CLAUDE_CONFIG_DIR").map(Into::into).or(std::env::home_dir().map(|home| home.join(".claude")));
    let mut text = TEMPLATE.to_owned();
    for (stand_in, path) in [
        ("project/.pawlgate", data.canonicalize()?),
        ("project/policy.yaml", file.context("cannot find the policy's folder")?),
        ("project", folder),
        (".claude", own.context("cannot find your home folder")?),
    ] {
        let path = path.to_str().with_context(|| format!("the path {} is not UTF-8", path.display()))?;
        text = text.replace(&format!("\"/home/me/{stand_in}\""), &quote(path));
    }
    let Parts { upstreams, tools, others, .. } = parts;
    Ok(text.replacen("\ntools:\n", &format!("\n{upstreams}tools:\n{tools}"), 1) + others)
}

impl Settings {
    pub(super) fn read(limit: policy_file::Limit) -> Result<Self> {
        let text = if Path::new(FILE).exists() { policy_file::read(FILE.as_ref(), limit)? } else { String::new() };
        if text.trim().is_empty() {
            return Ok(Self::default());
        }
        serde_json::from_str(&text).with_context(|| format!("cannot add hooks to {FILE}"))
    }

    /// Keeps all but Pawlgate's earlier hooks. Returns the file's name.
    pub(super) fn write(mut self, url: &str, headers: &Value) -> Result<&'static str> {
        let is_ours = |hook: &Value| {
            hook.get("url").and_then(Value::as_str).is_some_and(|url| url.contains("/hooks/claude-code"))
        };
        let hook =
            json!({"type": "http", "url": url, "headers": headers, "timeout": TIMEOUT_SECONDS, "onFailure": "block"});
        for event in EVENTS {
            let groups = self.hooks.entry(event.into()).or_default();
            groups.iter_mut().for_each(|group| group.hooks.retain(|hook| !is_ours(hook)));
            groups.retain(|group| !group.hooks.is_empty());
            groups.push(Group { others: IndexMap::new(), hooks: vec![hook.clone()] });
        }
        let save = || {
            fs::create_dir_all(".claude")?;
            // The file holds a token.
            let mut ignored = fs::OpenOptions::new().read(true).append(true).create(true).open(".claude/.gitignore")?;
            if !std::io::read_to_string(&ignored)?.lines().any(|line| line == "settings.local.json") {
                writeln!(ignored, "\nsettings.local.json")?;
            }
            data::write_private(FILE.as_ref(), &serde_json::to_string_pretty(&self)?)
        };
        save().with_context(|| format!("cannot write {FILE}")).map(|()| FILE)
    }
}
