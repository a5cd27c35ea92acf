//! What some text fields of the messages hold.

use prost::bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::{Decision, KeptResult};

/// The values of a kept result's `form`, and of an outcome's `result_form`. Without one, nothing was kept.
pub mod form {
    /// That member of an MCP response.
    pub const RESULT: &str = "result";
    pub const ERROR: &str = "error";
    /// Any text.
    pub const RAW: &str = "raw";
    /// Only the beginning.
    pub const CUT: &str = "cut";
}

impl KeptResult {
    pub fn raw(payload: impl Into<Bytes>, is_error: bool) -> Self {
        Self { payload: payload.into(), is_error, form: form::RAW.into() }
    }
}

/// A decision's `identity`.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Standing {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub roles: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub scopes: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub delegation: Vec<String>,
    pub claims: Option<Box<RawValue>>,
}

impl Decision {
    pub fn standing(&self) -> Standing {
        serde_json::from_str(&self.identity).unwrap_or_default()
    }
}
