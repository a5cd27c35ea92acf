//! The keys that say whose words a call may act on.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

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
