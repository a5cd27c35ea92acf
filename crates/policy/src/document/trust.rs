//! The keys that say whose words a call may act on.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{OrName, Shorthand};
use crate::located::{At, Maybe};

/// Who can have written a tool's results.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Returns {
    /// Only your own systems.
    Trusted,
    /// Your own systems fill the fields, but others may have written the free text in them.
    Mixed,
    /// Anybody.
    #[default]
    Untrusted,
}

impl Returns {
    pub fn name(self) -> &'static str {
        match self {
            Self::Trusted => "trusted",
            Self::Mixed => "mixed",
            Self::Untrusted => "untrusted",
        }
    }
}

/// What happens to a call that is in doubt: its conversation has read untrusted content, and nothing vouches for where it goes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Provenance {
    /// It waits for a person.
    #[default]
    Approve,
    Refuse,
    /// It runs, and raises an alert.
    Alert,
    Off,
}

/// What is done to arguments and results. A tool's own keys replace the policy's.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct Content {
    /// How deeply arguments may nest; a flat object is 1.
    pub(crate) max_depth: Maybe<u32>,
    /// A longer result is cut. Default: 25000.
    pub(crate) max_result_tokens: Maybe<u32>,
    pub(crate) on_oversize: Maybe<OnOversize>,
    pub(crate) on_injection: Maybe<OnInjection>,
    /// More to screen for: `ignore_previous_instructions`, `system_role_override`, or `{name, pattern}`.
    pub(crate) block_patterns: Maybe<Vec<At<OrName<Pattern>>>>,
    /// What to mask in results: `secrets`, `card_number`, `iban`, `chinese_resident_id`, `email`, `phone`, `{name, pattern}` or `{name, path}`.
    pub(crate) redact: Maybe<Vec<At<OrName<Pattern>>>>,
    /// Whether the text of an `untrusted` result is wrapped in a boundary. Default: true.
    pub(crate) boundary: Maybe<bool>,
}

/// What happens to a result of over `max_result_tokens`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum OnOversize {
    #[default]
    Truncate,
    /// The `assistant_model` sums it up. If that fails, it is cut.
    Summarise,
}

/// What happens when screening finds something.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum OnInjection {
    /// The passage is taken out of a result. A call with one in its arguments is refused.
    #[default]
    Withhold,
    /// The passage is marked in a result. A call passes.
    Mark,
    /// A person decides.
    Approve,
    Refuse,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Pattern {
    /// Shown in masks and alerts.
    #[serde(default)]
    pub(crate) name: Option<String>,
    /// A regular expression.
    #[serde(default)]
    pub(crate) pattern: Option<String>,
    /// A field of a JSON result, such as `customer.ssn`. `*` stands for any key.
    #[serde(default)]
    pub(crate) path: Option<String>,
}

impl Shorthand for Pattern {
    const FORMS: &str = "a name, or `{name, pattern}`";

    fn named(name: String) -> Self {
        Self { name: Some(name), pattern: None, path: None }
    }
}
