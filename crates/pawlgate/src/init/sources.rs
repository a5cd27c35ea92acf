//! The servers that `init` is told of, as a policy's upstreams.

use std::{
    collections::BTreeMap,
    env,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, bail};
use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::{Map, Value, json};

/// What a package's runner needs of the environment, besides its home.
const PASSED_ON: [&str; 9] = [
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "NO_PROXY",
    "UV_DEFAULT_INDEX",
    "UV_INDEX_URL",
    "UV_NATIVE_TLS",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "NODE_EXTRA_CA_CERTS",
];
/// Beside the data folder, since nothing in that may be granted.
const HOMES: &str = ".pawlgate-homes";

/// One entry of a client's configuration.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Server {
    #[serde(alias = "serverUrl", alias = "httpUrl")]
    pub(super) url: Option<String>,
    #[serde(rename = "type")]
    kind: Option<String>,
    pub(super) headers: IndexMap<String, String>,
    pub(super) command: Option<String>,
    pub(super) args: Vec<String>,
    env: IndexMap<String, Value>,
    cwd: Option<PathBuf>,
    disabled: bool,
    #[serde(rename = "disabledTools", alias = "excludeTools")]
    disabled_tools: Vec<String>,
    #[serde(rename = "envFile")]
    env_file: Option<String>,
}

#[derive(Deserialize)]
struct Configuration {
    #[serde(rename = "mcpServers", alias = "servers")]
    servers: IndexMap<String, Server>,
}

/// An upstream of the policy, and the values of the secrets that it names.
pub(super) struct Draft {
    pub(super) name: String,
    pub(super) keys: IndexMap<&'static str, Value>,
    pub(super) secrets: BTreeMap<String, String>,
    pub(super) disabled: Vec<String>,
    /// The folders that its arguments name, and the files that its options do, which a server that writes needs to write.
    pub(super) folders: Vec<PathBuf>,
}

pub(super) fn read(path: &Path, limit: crate::policy_file::Limit) -> Result<IndexMap<String, Server>> {
    let text = crate::policy_file::read(path, limit)?;
    // Editors allow comments and trailing commas.
    let Configuration { mut servers } = json5::from_str(&text)
        .with_context(|| format!("{} is not a client's configuration, with `mcpServers`", path.display()))?;
    servers.retain(|_, server| !server.disabled);
    Ok(servers)
}

impl Server {
    /// From its host, or its package.
    pub(super) fn name(&self) -> String {
        let host = self.url.as_ref().and_then(|url| {
            url::Url::parse(url)
                .ok()?
                .domain()?
                .split('.')
                .find(|part| !["mcp", "api", "www", "localhost"].contains(part))
                .map(String::from)
        });
        let words =
            self.args.iter().filter(|_| self.is_runner()).chain(&self.command).find(|word| !word.starts_with('-'));
        let package = words
            .and_then(|word| word.rsplit('/').next()?.split(['@', '=', '.']).next())
            .map(|name| name.trim_start_matches("mcp-").trim_start_matches("server-").to_owned());
        host.or(package).unwrap_or("server".into())
    }

    fn is_runner(&self) -> bool {
        self.command.as_ref().is_some_and(|program| {
            ["npx", "uvx", "bunx", "pipx"].iter().any(|runner| Path::new(program).ends_with(runner))
        })
    }

    pub(super) fn draft(self, name: String) -> Result<Draft> {
        let mut draft = Draft {
            name,
            keys: IndexMap::new(),
            secrets: BTreeMap::new(),
            folders: Vec::new(),
            disabled: self.disabled_tools.clone(),
        };
        match (&self.url, &self.command) {
            _ if self.kind.as_deref() == Some("sse") => {
                bail!("it speaks the old HTTP+SSE transport; give the URL of its Streamable HTTP endpoint")
            }
            _ if let Some(file) = &self.env_file => bail!(
                "it has an `envFile`; put the variables of {file} under `env`, as `${{NAME}}` if they are set here"
            ),
            (Some(url), _) => {
                let url = draft.text("url", url, url.contains(['?', '@']))?;
                let headers =
                    self.headers.iter().map(|(name, value)| Ok((name.clone(), draft.text(name, value, true)?)));
                let headers = headers.collect::<Result<Map<_, _>>>()?;
                draft.keys.extend(
                    [("mcp", url)].into_iter().chain((!headers.is_empty()).then(|| ("headers", headers.into()))),
                );
            }
            (None, Some(program)) => self.draft_command(program, &mut draft)?,
            (None, None) => bail!("it has neither `url` nor `command`"),
        }
        Ok(draft)
    }

    fn draft_command(&self, program: &str, draft: &mut Draft) -> Result<()> {
        let (mut words, mut follows_secret) = (vec![json!(program)], false);
        let mut packages = Vec::new();
        for (index, word) in self.args.iter().enumerate() {
            let is_secret = std::mem::replace(
                &mut follows_secret,
                word.starts_with('-') && !word.contains('=') && takes_secret(word),
            ) || word.split_once('=').is_some_and(|(name, _)| takes_secret(name));
            words.push(draft.text(&format!("argument{}", index + 1), word, is_secret)?);
            let path = self
                .cwd
                .clone()
                .unwrap_or_default()
                .join(word.split_once('=').map_or(word.as_str(), |(_, value)| value))
                .canonicalize()
                .ok();
            let is_option = word.starts_with("--")
                || index.checked_sub(1).and_then(|last| self.args.get(last)).is_some_and(|last| last.starts_with("--"));
            let script = path.as_deref().filter(|path| {
                path.extension().is_some_and(|kind| ["js", "mjs", "cjs", "ts", "py"].iter().any(|it| kind == *it))
            });
            packages.extend(script.map(code_around).unwrap_or_default());
            draft.folders.extend(path.filter(|path| (path.is_dir() || is_option) && !word.is_empty()));
        }
        let mut env = Map::new();
        let (mut read, mut write) = ([draft.folders.clone(), packages].concat(), Vec::new());
        read.extend(self.cwd.iter().filter_map(|folder| folder.canonicalize().ok()));
        if self.is_runner() {
            let home = std::path::absolute(HOMES)?.join(&draft.name);
            std::fs::create_dir_all(&home).and_then(|()| std::fs::write(home.with_file_name(".gitignore"), "*\n"))?;
            env.extend(["HOME", "TMPDIR"].map(|name| (name.into(), json!(home))));
            write.push(home);
            let registry = Path::new(program)
                .ends_with("npx")
                .then(|| Command::new("npm").args(["config", "get", "registry"]).output().ok())
                .flatten();
            let registry = registry
                .and_then(|output| String::from_utf8(output.stdout).ok())
                .filter(|url| url.starts_with("http") && !url.contains("registry.npmjs.org"));
            for (name, value) in PASSED_ON
                .into_iter()
                .filter_map(|name| Some((name, env::var(name).ok()?)))
                .chain(registry.map(|url| ("NPM_CONFIG_REGISTRY", url)))
            {
                read.extend(
                    Some(PathBuf::from(&value))
                        .filter(|path| path.is_absolute() && !path.starts_with("/etc/ssl/certs")),
                );
                env.insert(name.into(), draft.text(name, value.trim(), false)?);
            }
        }
        for (name, value) in &self.env {
            let value = value.as_str().map_or_else(|| value.to_string(), String::from);
            env.insert(name.clone(), draft.text(name, &value, is_secret_variable(name))?);
        }
        // Without its user's home, Git would not know whose commits it makes.
        for (key, ending) in [("user.name", "NAME"), ("user.email", "EMAIL")]
            .into_iter()
            .filter(|_| read.iter().any(|folder| folder.join(".git").exists()))
        {
            let value = Command::new("git")
                .args(["config", "--global", key])
                .output()
                .map(|output| String::from_utf8_lossy(&output.stdout).trim().to_owned());
            for (value, who) in value
                .iter()
                .filter(|value| !value.is_empty())
                .flat_map(|value| [(value, "AUTHOR"), (value, "COMMITTER")])
            {
                env.entry(format!("GIT_{who}_{ending}")).or_insert(json!(value));
            }
        }
        // A server that is given a credential or a URL has somewhere to go.
        let has_url = self
            .args
            .iter()
            .map(String::as_str)
            .chain(self.env.values().filter_map(Value::as_str))
            .any(|word| word.contains("://"));
        let network = self.is_runner() || has_url || !draft.secrets.is_empty();
        draft.keys.insert("command", words.into());
        draft.keys.extend(
            (!env.is_empty())
                .then(|| ("env", env.into()))
                .into_iter()
                .chain(self.cwd.as_ref().map(|folder| ("cwd", json!(folder)))),
        );
        draft.keys.insert("sandbox", json!({"read": read, "write": write, "network": network}));
        Ok(())
    }
}

fn is_secret_variable(name: &str) -> bool {
    let words = ["KEY", "TOKEN", "SECRET", "PAT", "PASS", "AUTH", "DSN", "WEBHOOK"];
    content::is_secret_name(name) || name.to_uppercase().split(['_', '-']).any(|word| words.contains(&word))
}

/// Whether an option or an assignment of that name takes a credential.
fn takes_secret(name: &str) -> bool {
    match name.strip_prefix("--") {
        Some(option) => ["key", "dsn", "pass", "pat"].contains(&option) || content::is_secret_name(name),
        None => is_secret_variable(name),
    }
}

/// The code that a script may load. The top of its project is left out, since that is where `.env` lies.
fn code_around(script: &Path) -> Vec<PathBuf> {
    if let Some(modules) = script.ancestors().filter(|folder| folder.ends_with("node_modules")).last() {
        return vec![modules.into()];
    }
    let is_project = |folder: &&Path| ["package.json", "pyproject.toml"].iter().any(|file| folder.join(file).exists());
    let home = env::home_dir().unwrap_or_default();
    let Some(project) = script.ancestors().find(is_project).filter(|folder| !home.starts_with(folder)) else {
        return Vec::new();
    };
    let own = script.ancestors().skip(1).find(|folder| folder.parent() == Some(project)).map(Path::to_owned);
    ["node_modules", "package.json"]
        .map(|name| project.join(name))
        .into_iter()
        .chain(own)
        .filter(|it| it.exists())
        .collect()
}

impl Draft {
    /// `text` with the environment's variables filled in, or the name of the secret that it has become.
    fn text(&mut self, what: &str, text: &str, mut is_secret: bool) -> Result<Value> {
        let (mut filled, mut rest) = (String::new(), text);
        while let Some((before, (variable, after))) =
            rest.split_once("${").and_then(|(before, after)| Some((before, after.split_once('}')?)))
        {
            let (variable, default) = variable
                .trim_start_matches("env:")
                .split_once(":-")
                .map_or((variable.trim_start_matches("env:"), None), |(name, default)| (name, Some(default.into())));
            let value = if variable == "workspaceFolder" {
                env::current_dir()?.to_str().map(Into::into)
            } else {
                env::var(variable).ok().or(default)
            };
            is_secret |= is_secret_variable(variable);
            filled.extend([
                before,
                &value.with_context(|| format!("it needs the variable `{variable}`, which is not set"))?,
            ]);
            rest = after;
        }
        filled += rest;
        is_secret |= url::Url::parse(&filled).is_ok_and(|url| !url.username().is_empty());
        if filled.trim().is_empty()
            || !is_secret && !filled.contains("${") && content::Masker::default().text(&filled) == filled
        {
            return Ok(filled.into());
        }
        let name =
            format!("{}_{what}", self.name).to_lowercase().replace(|char: char| !char.is_ascii_alphanumeric(), "_");
        let (scheme, secret) = filled.strip_prefix("Bearer ").map_or(("", filled.as_str()), |token| ("Bearer ", token));
        self.secrets.insert(name.clone(), secret.into());
        Ok(format!("{scheme}${{secret:{name}}}").into())
    }

    pub(super) fn yaml(&self) -> String {
        let keys = self.keys.iter().map(|(key, value)| match value.as_object() {
            Some(members) => format!(
                "    {key}:\n{}",
                String::from_iter(members.iter().map(|(key, value)| format!("      {}: {value}\n", super::plain(key))))
            ),
            None => format!("    {key}: {value}\n"),
        });
        format!("  {}:\n{}", super::plain(&self.name), String::from_iter(keys))
    }
}
