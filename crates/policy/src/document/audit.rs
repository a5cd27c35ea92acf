use schemars::JsonSchema;
use serde::Deserialize;

use crate::located::Maybe;

/// What is recorded, and for how long.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct Audit {
    /// Records go a whole day at a time, once all of it is this old. Default: `90d`.
    pub(crate) keep: Maybe<String>,
    pub(crate) results: Results,
    /// A call that takes this long is notable. Default: `2s`.
    pub(crate) slow: Maybe<String>,
}

/// Which results are recorded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Results {
    /// Those that are errors, are slow, or come from a tool that is not `trusted`.
    #[default]
    Notable,
    All,
    None,
}
