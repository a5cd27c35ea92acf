//! `init`: a first policy, from servers as they really answer.

mod claude_code;
mod parts;
mod sources;
mod tools;

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use content::json::quote;
use identity::{AgentToken, Caller, KeyVersions, Keyring};
use parts::Parts;
use policy::{Listing, Policy};
use serde_json::{Value, json};
use sources::{Draft, Server};
use upstream::{
    Outbound, Secrets, Upstreams,
    mcp::{Abilities, List},
    sandbox::held,
};

use crate::{data, output::Output, policy_file};

const PATIENCE: Duration = Duration::from_secs(150);
const TOKEN_DAYS: u64 = 90;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The URL of an MCP server, or a client's configuration such as `mcp.json`
    #[arg(value_name = "SOURCE", required_unless_present_any = ["command", "claude_code"])]
    sources: Vec<String>,
    /// A server's command, such as `-- uvx mcp-server-git`
    #[arg(last = true)]
    command: Vec<String>,
    /// Govern Claude Code's own tools in this folder, through hooks in .claude/settings.local.json
    #[arg(long)]
    claude_code: bool,
    /// A header for the servers given by URL, such as 'Authorization: Bearer …'; repeat for several
    #[arg(long, value_name = "NAME: VALUE")]
    header: Vec<String>,
    /// Where to write the policy
    #[arg(long, short, value_name = "FILE", default_value = "policy.yaml")]
    output: PathBuf,
    /// Replace that file if it exists
    #[arg(long)]
    force: bool,
    /// Where the client will find the enforcer, if `run` is given another --listen
    #[arg(long, value_name = "URL", default_value = "http://127.0.0.1:7400")]
    enforcer_url: url::Url,
    /// Begin with `mode: observe`, which refuses nothing
    #[arg(long)]
    observe: bool,
    /// Run commands without a sandbox, as on a system that has none
    #[arg(long)]
    no_sandbox: bool,
    /// The data folder of `run`, which gets the secrets
    #[arg(long, value_name = "DIR", default_value = data::DEFAULT)]
    data: PathBuf,
    /// Certificates in PEM, to trust besides the system's
    #[arg(long, value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    #[command(flatten)]
    limit: policy_file::Limit,
}

/// What a server offers.
struct Found {
    draft: Draft,
    tools: Listing,
    has_prompts: bool,
    /// How the URIs of its resources begin.
    schemes: BTreeSet<String>,
}

impl Found {
    fn entries(&self, prefix: &str) -> Vec<(String, bool)> {
        let usable =
            self.tools.iter().filter(|tool| !self.draft.disabled.contains(&tool.name) && !tools::needs_task(tool));
        usable.map(|tool| tools::entry(tool, &self.draft.name, prefix)).collect()
    }

    /// Lets it write nowhere that `private` lies, and says what its grants put at risk.
    fn keep_from(&mut self, private: &[PathBuf], sources: &[String]) {
        let (writes, Draft { name, folders, .. }) =
            (self.entries("").iter().any(|(_, writes)| *writes), &mut self.draft);
        let sources = Vec::from_iter(sources.iter().map(PathBuf::from).filter(|source| source.is_file()));
        for source in folders.iter().filter_map(|folder| held(folder, &sources)) {
            eprintln!(
                "warning: `{name}` can read {}; take the credentials out of that once your client uses Pawlgate",
                source.display()
            );
        }
        folders.retain(|folder| {
            let own = held(folder, private).filter(|_| writes);
            own.inspect(|own| eprintln!("warning: `{name}` may only read {}, since {} lies there; for it to write, run `init` and `run` in another folder", folder.display(), own.display())).is_none()
        });
    }
}

pub(crate) async fn execute(args: Args, output: Output) -> Result<()> {
    ensure!(
        args.force || !args.output.exists(),
        "{} exists; give --force to replace it, or another --output",
        args.output.display()
    );
    ensure!(args.enforcer_url.scheme().starts_with("http"), "--enforcer-url must begin with http:// or https://");
    let (servers, settings) =
        (servers(&args)?, args.claude_code.then(|| claude_code::Settings::read(args.limit)).transpose()?);
    let folder = data::Folder::open(&args.data)?;
    let (root, secrets) = (folder.root()?, folder.part(data::SECRETS)?);
    let keys = Arc::new(root.keyring(policy::DEFAULT_NAME, &KeyVersions::default())?);
    let roots = crate::tls::Roots::read(args.tls_ca.as_deref())?.0;
    let private = [args.data.clone(), args.output.clone()];
    let outbound = Outbound::new(
        Secrets::new(Some(secrets.clone())),
        Some(crate::server::launcher(private.clone())?),
        64 << 20,
        roots,
    )?;
    let visit = async |(name, server): (String, Server)| {
        eprintln!("Asking `{name}` what it offers…");
        let visited = async {
            tokio::time::timeout(PATIENCE, visit(server.draft(name.clone())?, &args, &secrets, &keys, &outbound))
                .await?
        };
        visited
            .await
            .inspect_err(|error| {
                eprintln!("`{name}` is left out: {}", crate::output::visible(&format!("{error:#}"), &['\n']))
            })
            .map_err(|_| name)
    };
    let (mut found, mut left_out) = (Vec::new(), Vec::new());
    for visited in futures_util::future::join_all(servers.into_iter().map(visit)).await {
        visited.map_or_else(|name| left_out.push(name), |server| found.push(server));
    }
    ensure!(
        !found.is_empty() || args.claude_code && left_out.is_empty(),
        "no server could be used, so no policy is written"
    );

    found.iter_mut().filter(|_| !args.no_sandbox).for_each(|it| it.keep_from(&private, &args.sources));
    let (parts, has_servers) = (Parts::of(&mut found), !found.is_empty());
    let text = if args.claude_code { claude_code::policy(&parts, &args.output, &args.data)? } else { parts.policy() };
    let text = if args.observe { text.replacen("\n# mode: observe", "\nmode: observe", 1) } else { text };
    let catalog = found.into_iter().map(|it| (it.draft.name, Arc::new(it.tools))).collect();
    let (file, policy) = (args.output.display().to_string(), Policy::compile(&text, Some(&catalog)));
    std::fs::write(&args.output, &text).with_context(|| format!("cannot write {file}"))?;
    let policy = policy.map_err(|faults| anyhow!(faults.render(&file, &text)))?;
    policy
        .warnings(&catalog, None)
        .render(&file, "")
        .lines()
        .for_each(|warning| eprintln!("{}", crate::output::visible(warning, &[])));

    let user = std::env::var("USER").ok().filter(|user| !user.is_empty()).unwrap_or("me".into());
    let token = AgentToken {
        id: uuid::Uuid::now_v7().simple().to_string(),
        user,
        tenant: "local".into(),
        expires: identity::unix_seconds() + TOKEN_DAYS * 86_400,
        ..AgentToken::default()
    };
    let headers = json!({"Authorization": format!("Bearer {}", root.mint(token, 1)?)});
    let url = args.enforcer_url.as_str().trim_end_matches('/');
    let hooks = settings.map(|settings| settings.write(&format!("{url}/hooks/claude-code"), &headers)).transpose()?;
    let client = has_servers.then(
        || json!({"mcpServers": {"pawlgate": {"type": "http", "url": format!("{url}/mcp"), "headers": headers}}}),
    );
    let data =
        if args.data == Path::new(data::DEFAULT) { String::new() } else { format!(" --data {}", args.data.display()) };
    eprintln!(
        "\nWrote {file}, with {} entries. Read it, then start:\n\n  pawlgate run {file}{data}\n",
        policy.tools().len()
    );
    if let Some(hooks) = hooks {
        eprintln!("Wrote hooks to {hooks}. Claude Code does nothing in this folder while Pawlgate is not running.\n");
    }
    eprintln!("The token lasts {TOKEN_DAYS} days; `pawlgate token` makes others.");
    if has_servers {
        eprintln!(
            "Put this in your client, in place of those servers. One that speaks only stdio runs `pawlgate connect`, with the token in PAWLGATE_TOKEN.\n"
        );
    }
    let text = client.as_ref().map(|client| format!("{client:#}")).unwrap_or_default();
    Ok(output.print(&json!({"policy": file, "left_out": left_out, "client": client, "hooks": hooks}), text)?)
}

/// Each under a name of its own.
fn servers(args: &Args) -> Result<Vec<(String, Server)>> {
    anyhow::ensure!(
        args.header.is_empty() || args.sources.iter().any(|it| it.contains("://")),
        "--header is for servers that are given by URL"
    );
    let header = |header: &String| {
        header
            .split_once(':')
            .map(|(name, value)| (name.trim().into(), value.trim().into()))
            .context("write --header as 'Name: value'")
    };
    let (mut given, mut servers) = (Vec::new(), Vec::<(String, Server)>::new());
    for source in &args.sources {
        if source.starts_with("http://") || source.starts_with("https://") {
            let mut server = Server::default();
            (server.url, server.headers) =
                (Some(source.clone()), args.header.iter().map(header).collect::<Result<_>>()?);
            given.push((server.name(), server));
        } else {
            given.extend(sources::read(source.as_ref(), args.limit)?);
        }
    }
    if let Some((program, arguments)) = args.command.split_first() {
        let mut server = Server::default();
        (server.command, server.args) = (Some(program.clone()), arguments.into());
        given.push((server.name(), server));
    }
    for (name, server) in given {
        let name = format!("{name:.24}").replace(|char: char| !char.is_ascii_alphanumeric() && char != '-', "_");
        let is_free = |name: &String| {
            !name.is_empty()
                && servers
                    .iter()
                    .all(|(taken, _)| !taken.replace('-', "_").eq_ignore_ascii_case(&name.replace('-', "_")))
        };
        servers.push((
            std::iter::once(name.clone()).chain((2..).map(|n| format!("{name}{n}"))).find(is_free).unwrap_or_default(),
            server,
        ));
    }
    Ok(servers)
}

/// Reaches it just as `run` will, so what works here works there.
async fn visit(
    mut draft: Draft,
    args: &Args,
    secrets: &Path,
    keys: &Arc<Keyring>,
    outbound: &Outbound,
) -> Result<Found> {
    draft
        .keys
        .entry("sandbox")
        .and_modify(|sandbox| *sandbox = if args.no_sandbox { "none".into() } else { sandbox.take() });
    for (name, value) in &draft.secrets {
        let is_free =
            std::fs::read_to_string(secrets.join(name)).ok().is_none_or(|held| held.trim_end() == value.trim_end());
        ensure!(
            is_free || args.force,
            "the secret `{name}` has another value already; give --force to replace it, or another --data"
        );
        data::write_private(&secrets.join(name), value)?;
    }
    let policy = Policy::compile(&format!("upstreams:\n{}tools: {{}}\nrules: []", draft.yaml()), None);
    let policy =
        policy.map_err(|faults| anyhow!(Vec::from_iter(faults.0.into_iter().map(|fault| fault.message)).join("; ")))?;
    let (upstreams, nobody) =
        (Upstreams::new(&policy, keys, outbound, None).map_err(anyhow::Error::msg)?, Caller::anonymous("", ""));
    let server = upstreams.get(&draft.name).context("it is no MCP server")?;
    let tools = Listing::parse(
        server.list(&nobody, List::TOOLS, Abilities::ALL).await.map_err(|failure| anyhow!(failure.detail))?,
    )?;
    let list = async |list| {
        server
            .list(&nobody, list, Abilities::ALL)
            .await
            .ok()
            .and_then(|json| serde_json::from_str::<Vec<Value>>(&json).ok())
            .unwrap_or_default()
    };
    let scheme = |it: Value| {
        it.get("uri").or(it.get("uriTemplate"))?.as_str()?.split_once(':').map(|(scheme, _)| format!("{scheme}:*"))
    };
    let schemes =
        list(List::RESOURCES).await.into_iter().chain(list(List::TEMPLATES).await).filter_map(scheme).collect();
    let has_prompts = !list(List::PROMPTS).await.is_empty();
    upstreams.sweep(true);
    Ok(Found { draft, tools, has_prompts, schemes })
}

/// As YAML, in quotes only where it needs them.
fn plain(text: &str) -> String {
    let is_word = text.starts_with(|char: char| char.is_ascii_alphabetic())
        && text.chars().all(|char| char.is_ascii_alphanumeric() || "_-.".contains(char));
    if is_word && !["true", "false", "null"].contains(&text.to_lowercase().as_str()) {
        text.into()
    } else {
        quote(text)
    }
}
