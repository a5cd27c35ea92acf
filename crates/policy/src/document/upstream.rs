//! The keys that say where calls go.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use super::{Content, Named, Names, OrName, Returns, Shorthand, Tool};
use crate::located::{At, Maybe};

/// One of `mcp`, `command`, `http`, `postgres`, `openai` and `anthropic`. In each, `${secret:name}` is filled in on the enforcer.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct Upstream {
    /// The URL of an MCP server's Streamable HTTP endpoint.
    pub(crate) mcp: Maybe<String>,
    /// An MCP server that speaks on standard input and output: the program, then its arguments.
    pub(crate) command: Maybe<Names>,
    /// The base URL of an API, for tools that have a `request`, or of an agent, for `routes`.
    pub(crate) http: Maybe<String>,
    /// The URL of a database, for tools that have `sql`.
    pub(crate) postgres: Maybe<String>,
    /// The base URL of an OpenAI-compatible API, such as `https://api.openai.com/v1`.
    pub(crate) openai: Maybe<String>,
    /// The base URL of Anthropic's API, such as `https://api.anthropic.com`.
    pub(crate) anthropic: Maybe<String>,
    /// Sent with every request.
    pub(crate) headers: Maybe<Named<At<String>>>,
    /// Put before the names of the server's tools and prompts.
    pub(crate) prefix: Maybe<String>,
    /// `false` follows the server's tools as they change, with no `policy accept`.
    pub(crate) pin: Maybe<bool>,
    /// The command's environment, besides `PATH` and `LANG`.
    pub(crate) env: Maybe<Named<At<String>>>,
    /// The folder in which the command starts. Default: the enforcer's.
    pub(crate) cwd: Maybe<String>,
    /// What the command may touch, or `none` to run it unconfined. Default: nothing.
    pub(crate) sandbox: Maybe<OrName<Sandbox>>,
    /// Each user has a process of their own. The most at one enforcer; default: 32.
    pub(crate) max_processes: Maybe<u32>,
    /// A process that is unused for this long is ended. Default: `10m`.
    pub(crate) idle: Maybe<String>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct Sandbox {
    /// Files and folders to read and run, besides the system's and the program's own.
    pub(crate) read: Vec<String>,
    /// Those to write too.
    pub(crate) write: Vec<String>,
    pub(crate) network: bool,
    #[serde(skip)]
    pub(crate) name: Option<String>,
}

impl Shorthand for Sandbox {
    const FORMS: &str = "`none`, or `{read, write, network}`";

    fn named(name: String) -> Self {
        Self { name: Some(name), ..Self::default() }
    }
}

/// An HTTP request, with `{args.…}` and `{caller.…}` in it.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Request {
    /// Default: `GET`.
    #[serde(default)]
    pub(crate) method: Maybe<String>,
    /// After the upstream's URL.
    pub(crate) path: At<String>,
    #[serde(default)]
    pub(crate) query: Named<At<Value>>,
    /// Sent as JSON.
    #[serde(default)]
    pub(crate) body: Maybe<Value>,
}

/// A resource or a prompt. Its keys mean what a tool's do.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Offered {
    upstream: At<String>,
    #[serde(default)]
    returns: Returns,
    #[serde(default)]
    sensitive: bool,
    #[serde(default)]
    poll: bool,
    #[serde(default)]
    action: Maybe<String>,
    #[serde(default)]
    timeout: Maybe<String>,
    #[serde(default)]
    content: Content,
}

impl From<Offered> for Tool {
    fn from(Offered { upstream, returns, sensitive, poll, action, timeout, content }: Offered) -> Self {
        Self { upstream: upstream.into(), returns, sensitive, poll, action, timeout, content, ..Self::default() }
    }
}
