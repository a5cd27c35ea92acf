//! Rules, limits and budgets, which all select calls in the same way.

use crate::located::Maybe;
use schemars::JsonSchema;
use serde::Deserialize;

use super::*;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct Rule {
    /// Shown in refusals and records. Default: `rules[N]`, counted from 0.
    pub(crate) name: Maybe<String>,
    pub(crate) allow: Maybe<Option<Selector>>,
    pub(crate) deny: Maybe<Option<Selector>>,
    /// A call that is allowed must also wait for a person.
    pub(crate) approve: Maybe<Option<Approve>>,
}

/// Serde's `flatten` loses both places and the check for unknown keys, so the selectors' fields are
/// spelt into each struct that has them.
macro_rules! with_selectors {
    ($(#[$doc:meta])* struct $name:ident { $($(#[$field_doc:meta])* $field:ident: $type:ty,)* }) => {
        $(#[$doc])*
        #[derive(Default, Deserialize, JsonSchema)]
        #[serde(deny_unknown_fields, default)]
        pub(crate) struct $name {
            /// Tools by name; `*` stands for any text.
            tools: Maybe<Names>,
            effects: Maybe<Vec<Effect>>,
            /// The tools' `action` labels; `*` stands for any text.
            actions: Maybe<Names>,
            /// Patterns for the tools' `resource`, such as `order/{caller.tenant}/*`.
            resources: Maybe<Names>,
            /// Models by name. Without this, only a budget selects any.
            models: Maybe<Names>,
            /// Agent routes by path. Without this, none is selected.
            routes: Maybe<Names>,
            /// The caller has one of these roles.
            roles: Maybe<Names>,
            /// The caller has one of these scopes.
            scopes: Maybe<Names>,
            /// The caller is one of these agents.
            agents: Maybe<Names>,
            /// A CEL condition over `caller`, `tool`, `args` and `now`.
            when: Maybe<String>,
            $($(#[$field_doc])* pub(crate) $field: $type,)*
        }

        impl $name {
            pub(crate) fn selectors(&self) -> Selectors<'_> {
                let Self { tools, effects, actions, resources, models, routes, roles, scopes, agents, when, .. } = self;
                Selectors { tools, effects, actions, resources, models, routes, roles, scopes, agents, when }
            }
        }
    };
}

pub(crate) struct Selectors<'a> {
    pub(crate) tools: &'a Maybe<Names>,
    pub(crate) effects: &'a Maybe<Vec<Effect>>,
    pub(crate) actions: &'a Maybe<Names>,
    pub(crate) resources: &'a Maybe<Names>,
    pub(crate) models: &'a Maybe<Names>,
    pub(crate) routes: &'a Maybe<Names>,
    pub(crate) roles: &'a Maybe<Names>,
    pub(crate) scopes: &'a Maybe<Names>,
    pub(crate) agents: &'a Maybe<Names>,
    pub(crate) when: &'a Maybe<String>,
}

with_selectors! {
    /// Matches a call that meets every key given.
    struct Selector {}
}

with_selectors! {
    /// Matches a call that meets every key given.
    struct Approve {
        /// A group of operators, or `self`. Default: any approver or admin.
        by: Maybe<String>,
    }
}

with_selectors! {
    /// One of `rate`, `calls`, `sum` and `concurrent`, for the calls that the selectors match.
    struct Limit {
        /// What gets a counter of its own. Default: `[]`, one for all.
        per: Vec<Scope>,
        /// Such as `50/s` or `10/5m`, or CEL that gives such a string.
        rate: Maybe<String>,
        /// How many calls of a `rate` may come at once. Default: the rate's own number.
        burst: Maybe<Amount>,
        /// The most calls in a `window` or `period`.
        calls: Maybe<Amount>,
        /// CEL for what each call adds, such as `args.amount`.
        sum: Maybe<String>,
        /// The most that `sum` may reach in a `window` or `period`.
        max: Maybe<Amount>,
        /// The most calls that may run at once.
        concurrent: Maybe<Amount>,
        /// Lets calls wait for a `concurrent` slot. Without it they are refused.
        queue: Maybe<Queue>,
        /// A sliding window, such as `1m` or `24h`.
        window: Maybe<String>,
        period: Maybe<Period>,
        /// Count together with the limits of other policies that give this name.
        shared: Maybe<String>,
        on_exceed: OnExceed,
        /// Raise an alert at this share of the maximum, such as `0.8`.
        warn_at: Maybe<f64>,
    }
}

with_selectors! {
    /// Weighted tokens, for the model requests that the selectors match.
    struct Budget {
        /// What gets a budget of its own. Default: `[]`, one for all.
        per: Vec<Scope>,
        /// In a `window`, in a `period`, or with neither, in total.
        tokens: Maybe<Amount>,
        /// A sliding window, such as `24h`.
        window: Maybe<String>,
        period: Maybe<Period>,
        /// The most output of one request.
        per_step: Maybe<Amount>,
        on_exceed: OnSpent,
        /// Where downgraded requests stop. Default: `tokens`.
        hard_stop: Maybe<Amount>,
        /// Count together with the budgets of other policies that give this name.
        shared: Maybe<String>,
        /// Raise an alert at this share of `tokens`, such as `0.8`.
        warn_at: Maybe<f64>,
    }
}

/// A number, or CEL that gives one.
#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a number, or a CEL expression that gives one")]
pub(crate) enum Amount {
    Number(f64),
    Expression(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    Tenant,
    /// A user of one tenant.
    User,
    /// A conversation of one user.
    Conversation,
    Agent,
    /// The token's client id, else the source address.
    Client,
    Tool,
}

/// A calendar period in UTC.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Period {
    Day,
    Month,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum OnExceed {
    #[default]
    Refuse,
    /// Refuse, and stop the conversation until an operator resumes it.
    StopConversation,
    /// Refuse, and open the tool's breaker for all callers.
    OpenBreaker,
    /// Let the call run, and raise an alert.
    Alert,
}
