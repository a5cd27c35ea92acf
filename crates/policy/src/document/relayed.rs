//! The keys of models and of agent routes.

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Breaker, Content, Names, Returns, Tool};
use crate::located::{At, Maybe};

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct Model {
    /// One that has `openai` or `anthropic`. Without it, agents call the model themselves, after `Reserve`.
    upstream: Maybe<String>,
    /// The provider's name for it, if that is another.
    upstream_name: Maybe<String>,
    /// The model to use instead when a budget with `on_exceed: downgrade_model` nears its end.
    pub(crate) downgrade_to: Maybe<String>,
    pub(crate) weights: Weights,
    /// The most output of one request. Under a budget, a request that names no cap gets this, or else 16384.
    pub(crate) max_output_tokens: Maybe<u32>,
    /// Where to put a cap that Chat Completions lacks. Some compatible servers know only `max_tokens`.
    pub(crate) cap_field: Maybe<CapField>,
    /// An instruction that goes before the agent's own.
    pub(crate) system: Maybe<String>,
    /// Past either limit, the oldest messages are left out.
    pub(crate) history: Maybe<History>,
    /// For the whole answer. Default: `10m`.
    timeout: Maybe<String>,
    breaker: Breaker,
}

/// What one token of each kind counts in budgets.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct Weights {
    /// Default: 1.
    pub(crate) input: Maybe<f64>,
    /// Default: a tenth of `input`.
    pub(crate) cached_input: Maybe<f64>,
    /// Default: 1.
    pub(crate) output: Maybe<f64>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum CapField {
    #[default]
    MaxCompletionTokens,
    MaxTokens,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct History {
    pub(crate) max_messages: Maybe<u32>,
    pub(crate) max_tokens: Maybe<u32>,
}

/// A reverse proxy in front of an agent.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Route {
    /// May hold `*`. The agent gets the same path.
    pub(crate) path: At<String>,
    /// One that has `http`.
    pub(crate) upstream: At<String>,
    /// The agent's name in the token that it is handed. Default: the upstream's name.
    #[serde(default)]
    pub(crate) agent: Maybe<String>,
    /// Default: `1MiB`.
    #[serde(default)]
    pub(crate) max_body: Maybe<String>,
    /// The addresses or networks that may call. Default: all.
    #[serde(default)]
    pub(crate) allow_from: Maybe<Names>,
    /// Those whose `X-Forwarded-For` is believed.
    #[serde(default)]
    pub(crate) proxies: Names,
    /// Headers to pass on besides the standard ones.
    #[serde(default)]
    pub(crate) pass_headers: Names,
    /// For the whole answer. Default: `10m`.
    #[serde(default)]
    timeout: Maybe<String>,
    /// `on_injection` and `block_patterns`, for requests.
    #[serde(default)]
    pub(crate) content: Content,
    #[serde(default)]
    breaker: Breaker,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum OnSpent {
    #[default]
    Refuse,
    /// From four fifths of `tokens` on, use each model's `downgrade_to`, until `hard_stop`.
    DowngradeModel,
}

fn entry(upstream: Maybe<String>, timeout: &mut Maybe<String>, breaker: &mut Breaker) -> Tool {
    let (timeout, breaker) = (std::mem::take(timeout), std::mem::take(breaker));
    Tool { upstream, timeout, breaker, returns: Returns::Trusted, poll: true, ..Tool::default() }
}

impl From<Model> for Tool {
    fn from(mut it: Model) -> Self {
        let entry = entry(it.upstream.clone(), &mut it.timeout, &mut it.breaker);
        Self { upstream_name: it.upstream_name.clone(), model: Some(it.into()), ..entry }
    }
}

impl From<Route> for Tool {
    fn from(mut it: Route) -> Self {
        let entry = entry(it.upstream.clone().into(), &mut it.timeout, &mut it.breaker);
        Self { content: std::mem::take(&mut it.content), route: Some(it.into()), ..entry }
    }
}
