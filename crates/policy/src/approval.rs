use std::time::Duration;

use crate::{Format, SecretText, rule::Selector};

/// An `approve` rule, or a tool's `approval`.
pub struct Ask {
    pub name: String,
    /// A group of operators, `self`, or empty for any approver.
    pub by: String,
    /// The condition as it is written, for the approver.
    pub condition: Option<String>,
    pub(crate) selector: Selector,
}

impl Ask {
    pub fn reads_risk(&self) -> bool {
        self.selector.when.as_ref().is_some_and(|when| when.uses.risk)
    }
}

pub struct Approvals {
    pub expire: Duration,
    pub hold: Duration,
    pub max_pending_per_conversation: u32,
    pub max_pending_per_user: u32,
    pub notify: Vec<Webhook>,
}

#[derive(Clone)]
pub struct Webhook {
    pub format: Format,
    pub url: SecretText,
    pub secret: Option<SecretText>,
}
