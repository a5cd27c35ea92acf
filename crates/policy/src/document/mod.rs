//! The policy as it is written. The doc comments here are what editors show.

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

pub(crate) use self::audit::Audit;
pub(crate) use self::identity::{Identity, Issuer};
pub(crate) use self::relayed::{Model, OnSpent, Route};
pub(crate) use self::risk::{Approval, Approvals, Idempotency, Queue};
pub(crate) use self::selectors::{Amount, Budget, Limit, Rule, Selectors};
pub use self::selectors::{OnExceed, Period, Scope};
use self::shorthand::{OrName, Shorthand};
pub(crate) use self::trust::{Content, Pattern};
pub(crate) use self::upstream::{Offered, Request, Upstream};
pub use self::{
    audit::Results,
    relayed::CapField,
    risk::Format,
    trust::{OnInjection, OnOversize, Provenance, Returns},
};
use crate::located::{At, Maybe};

mod audit;
mod identity;
mod relayed;
mod risk;
mod selectors;
mod shorthand;
mod trust;
mod upstream;

pub(crate) type Named<T> = IndexMap<At<String>, T>;
pub(crate) type Names = Vec<At<String>>;

/// A Pawlgate policy.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(title = "Pawlgate policy")]
pub(crate) struct Document {
    /// Enforcers follow one policy by its name. Default: `default`.
    #[serde(default)]
    pub(crate) name: Maybe<String>,
    #[serde(default)]
    pub(crate) mode: Mode,
    #[serde(default)]
    pub(crate) identity: Identity,
    /// The servers that run tools.
    #[serde(default)]
    pub(crate) upstreams: Named<Upstream>,
    /// What is not listed is neither shown nor callable. A name may hold `*`.
    pub(crate) tools: Named<Tool>,
    /// MCP resources, by URI. What is not listed is hidden. Rules know each entry as the tool `resource:URI`.
    #[serde(default)]
    pub(crate) resources: Named<Offered>,
    /// MCP prompts, by name. Rules know each as the tool `prompt:NAME`.
    #[serde(default)]
    pub(crate) prompts: Named<Offered>,
    /// The models that are served. A name may hold `*`. Halts and records know each as the tool `model:NAME`.
    #[serde(default)]
    pub(crate) models: Named<Model>,
    /// The model that judges intent and summarises long results.
    #[serde(default)]
    pub(crate) assistant_model: Maybe<String>,
    /// Halts and records know each as the tool `route:PATH`.
    #[serde(default)]
    pub(crate) routes: Vec<Route>,
    /// Tokens that models may use, counted by all enforcers together.
    #[serde(default)]
    pub(crate) budgets: Named<Budget>,
    /// A call needs one `allow` and no `deny`. Order does not matter.
    pub(crate) rules: Vec<At<Rule>>,
    /// Counters shared by all enforcers.
    #[serde(default)]
    pub(crate) limits: Named<Limit>,
    #[serde(default)]
    pub(crate) conversation: Conversation,
    #[serde(default)]
    pub(crate) provenance: Provenance,
    /// Targets and links that need nothing to vouch for them, such as `*@example.com`.
    #[serde(default)]
    pub(crate) known_targets: Names,
    #[serde(default)]
    pub(crate) content: Content,
    #[serde(default)]
    pub(crate) breaker: Breaker,
    #[serde(default)]
    pub(crate) approvals: Approvals,
    #[serde(default)]
    pub(crate) audit: Audit,
    #[serde(default)]
    pub(crate) on_ledger_outage: OnLedgerOutage,
}

/// What becomes of calls while Redis does not answer.
#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum OnLedgerOutage {
    /// They get `unavailable`.
    #[default]
    Refuse,
    /// Reads that are `trusted` and not `sensitive` go on, under limits that each enforcer counts by itself.
    AllowReads,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// Refuse what the policy refuses.
    #[default]
    Enforce,
    /// Record what would be refused, and let it run.
    Observe,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Tool {
    pub(crate) effect: Effect,
    /// A condition that makes a call a `read`.
    #[serde(default)]
    pub(crate) read_when: Maybe<String>,
    #[serde(default)]
    pub(crate) returns: Returns,
    /// The arguments that say to whom or to what, such as `recipient` or `items.sku`.
    #[serde(default)]
    pub(crate) targets: Names,
    #[serde(default)]
    pub(crate) provenance: Maybe<Provenance>,
    /// It returns private data. Its calls raise a conversation's `risk.score`.
    #[serde(default)]
    pub(crate) sensitive: bool,
    /// Shown to the model in place of the upstream's own.
    #[serde(default)]
    pub(crate) description: Maybe<String>,
    /// Without one, the tool runs inside the agent and is governed over gRPC.
    #[serde(default)]
    pub(crate) upstream: Maybe<String>,
    /// What to send, for an `http` upstream.
    #[serde(default)]
    pub(crate) request: Maybe<Request>,
    /// One statement, for a `postgres` upstream. `:args.name` and `:caller.name` are bound.
    #[serde(default)]
    pub(crate) sql: Maybe<String>,
    /// The most rows that `sql` returns. Default: 1000.
    #[serde(default)]
    pub(crate) max_rows: Maybe<u32>,
    /// The upstream's name for the tool, if it is another.
    #[serde(default)]
    pub(crate) upstream_name: Maybe<String>,
    /// A label for rules to select, such as `order:refund`.
    #[serde(default)]
    pub(crate) action: Maybe<String>,
    /// What a call touches, such as `order/{caller.tenant}/{args.order_id}`.
    #[serde(default)]
    pub(crate) resource: Maybe<String>,
    /// Any other argument refuses the call.
    #[serde(default)]
    pub(crate) allow_params: Maybe<Names>,
    /// Arguments that Pawlgate fills in and hides from the model.
    #[serde(default)]
    pub(crate) set_args: Named<At<Value>>,
    /// JSON Schema for each argument, on top of the tool's own.
    #[serde(default)]
    pub(crate) params: Named<At<Value>>,
    /// Tools that must have succeeded earlier in the conversation.
    #[serde(default)]
    pub(crate) requires: Vec<At<OrName<FullRequirement>>>,
    #[serde(default)]
    pub(crate) max_calls_per_conversation: Maybe<u32>,
    /// Exempts the tool from loop detection.
    #[serde(default)]
    pub(crate) poll: bool,
    /// Default: `10s` with an upstream, `10m` without.
    #[serde(default)]
    pub(crate) timeout: Maybe<String>,
    /// More tries within the `timeout`, for a read or for a write that never left. Default: 2.
    #[serde(default)]
    pub(crate) retries: Maybe<u32>,
    /// A read tool to call with the same arguments when this one fails or its breaker is open.
    #[serde(default)]
    pub(crate) fallback: Maybe<String>,
    #[serde(default)]
    pub(crate) approval: Maybe<Approval>,
    #[serde(default)]
    pub(crate) idempotency: Maybe<Idempotency>,
    /// Asks the `assistant_model` whether a call is what the user asked for. If it is unsure, a person decides.
    #[serde(default)]
    pub(crate) check_intent: Maybe<bool>,
    #[serde(skip)]
    pub(crate) model: Option<Box<Model>>,
    #[serde(skip)]
    pub(crate) route: Option<Box<Route>>,
    #[serde(default)]
    pub(crate) content: Content,
    #[serde(default)]
    pub(crate) breaker: Breaker,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Effect {
    #[default]
    Read,
    /// A read that sends data outward.
    Fetch,
    Write,
    /// A write that cannot be taken back. Its record is on disk before it runs.
    Irreversible,
}

impl Effect {
    pub(crate) const NAMES: [&str; 4] = ["read", "fetch", "write", "irreversible"];

    pub fn name(self) -> &'static str {
        Self::NAMES.get(self as usize).copied().unwrap_or_default()
    }

    pub fn writes(self) -> bool {
        matches!(self, Self::Write | Self::Irreversible)
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct FullRequirement {
    pub(crate) tool: String,
    /// Arguments that must have had the same values.
    #[serde(default)]
    pub(crate) same: Names,
}

impl Shorthand for FullRequirement {
    const FORMS: &str = "a tool's name, or `{tool, same}`";

    fn named(tool: String) -> Self {
        Self { tool, same: Vec::new() }
    }
}

/// Rules for each conversation.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct Conversation {
    /// One more stops the conversation.
    pub(crate) max_calls: Maybe<u32>,
    pub(crate) max_calls_per_tool: Maybe<u32>,
    /// One more stops the conversation. Retryable refusals do not count.
    pub(crate) max_refusals: Maybe<u32>,
    pub(crate) loops: Loops,
    /// Runs of tools that may not be called one right after another.
    pub(crate) forbid_sequences: Vec<At<Names>>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct Loops {
    /// How often the same call with the same arguments may come in a row. Default: 5.
    pub(crate) repeats: Maybe<u32>,
    /// How often a cycle of 2 to 4 calls may go round. Default: 3.
    pub(crate) cycles: Maybe<u32>,
    /// After this many errors in a row a tool is refused for a while. Default: 5.
    pub(crate) failures: Maybe<u32>,
}

/// When a tool that keeps failing is paused for all callers. A tool's own keys override the policy's.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct Breaker {
    /// The share of failed calls that opens it. Default: 0.2.
    pub(crate) failure_rate: Maybe<f64>,
    /// Fewer calls in the window never open it. Default: 20.
    pub(crate) min_calls: Maybe<u32>,
    /// Default: `2m`.
    pub(crate) window: Maybe<String>,
    /// How long it stays open before a few calls probe the tool. Default: `5m`.
    pub(crate) cool_down: Maybe<String>,
    /// Hold the tool's own error results to `failure_rate` too. By default they open it at 90%.
    pub(crate) count_errors: Maybe<bool>,
}
