use std::{path::PathBuf, time::Duration};

use serde::{Deserialize, Serialize};

use crate::SecretText;

#[derive(Clone, PartialEq)]
pub struct Upstream {
    pub name: String,
    pub endpoint: Endpoint,
    pub headers: Vec<(http::HeaderName, SecretText)>,
    pub prefix: String,
    pub is_pinned: bool,
}

#[derive(Clone, PartialEq)]
pub enum Endpoint {
    /// An MCP server's Streamable HTTP endpoint.
    Mcp(SecretText),
    Command(Command),
    Http(SecretText),
    Postgres(SecretText),
    Model(Provider, SecretText),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Provider {
    OpenAi,
    Anthropic,
}

#[derive(Clone, PartialEq)]
pub struct Command {
    /// The program first.
    pub words: Vec<SecretText>,
    pub env: Vec<(String, SecretText)>,
    pub cwd: Option<PathBuf>,
    pub sandbox: Option<Sandbox>,
    pub max_processes: usize,
    pub idle: Duration,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Sandbox {
    pub read: Vec<PathBuf>,
    pub write: Vec<PathBuf>,
    pub network: bool,
}

impl Upstream {
    pub fn speaks_mcp(&self) -> bool {
        matches!(self.endpoint, Endpoint::Mcp(_) | Endpoint::Command(_))
    }

    /// Every text that may name a secret.
    pub fn texts(&self) -> Vec<&SecretText> {
        let own = match &self.endpoint {
            Endpoint::Mcp(url) | Endpoint::Http(url) | Endpoint::Postgres(url) | Endpoint::Model(_, url) => vec![url],
            Endpoint::Command(command) => {
                command.words.iter().chain(command.env.iter().map(|(_, value)| value)).collect()
            }
        };
        own.into_iter().chain(self.headers.iter().map(|(_, value)| value)).collect()
    }
}

/// What an entry of the policy stands for. Its name says which, so that rules, limits and records need not know.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Tool,
    Resource,
    Prompt,
    Model,
    Route,
}

impl Kind {
    pub fn prefix(self) -> &'static str {
        match self {
            Self::Tool => "",
            Self::Resource => "resource:",
            Self::Prompt => "prompt:",
            Self::Model => "model:",
            Self::Route => "route:",
        }
    }

    /// Its requests are no tool calls: they need no `allow`, and count only toward what selects them.
    pub fn is_relayed(self) -> bool {
        matches!(self, Self::Model | Self::Route)
    }

    pub fn of(name: &str) -> Self {
        [Self::Resource, Self::Prompt, Self::Model, Self::Route]
            .into_iter()
            .find(|kind| name.starts_with(kind.prefix()))
            .unwrap_or(Self::Tool)
    }
}
