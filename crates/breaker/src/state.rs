use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};

/// Under each tool's name. A tool that is not there is closed, at epoch 0.
pub type Standings = BTreeMap<String, Standing>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Standing {
    pub state: State,
    /// Grows with every committed change of state.
    pub epoch: u64,
    pub since_ms: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum State {
    #[default]
    Closed,
    /// Without `until_ms`, until an operator resets it.
    Open {
        cause: Cause,
        until_ms: Option<u64>,
    },
    HalfOpen {
        cause: Cause,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Cause {
    Faults {
        failed: u64,
        calls: u64,
    },
    Errors {
        failed: u64,
        calls: u64,
    },
    /// The faults are those of the user with this hash, and it is open for that user alone.
    OneUser {
        user: u64,
        failed: u64,
    },
    Limit(String),
    Operator {
        by: String,
        reason: String,
    },
}

impl State {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Closed => "closed",
            Self::Open { cause: Cause::OneUser { .. }, .. } => "open_for_one_user",
            Self::Open { .. } => "open",
            Self::HalfOpen { .. } => "half_open",
        }
    }

    /// What it means for the user with this hash.
    pub fn for_user(&self, caller: u64) -> &Self {
        if matches!(self.cause(), Some(Cause::OneUser { user, .. }) if *user != caller) { &Self::Closed } else { self }
    }

    pub fn cause(&self) -> Option<&Cause> {
        match self {
            Self::Closed => None,
            Self::Open { cause, .. } | Self::HalfOpen { cause } => Some(cause),
        }
    }
}

impl fmt::Display for State {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.name())?;
        self.cause().map_or(Ok(()), |cause| write!(formatter, ": {cause}"))
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Faults { failed, calls } => write!(formatter, "{failed} of {calls} calls failed"),
            Self::Errors { failed, calls } => write!(formatter, "{failed} of {calls} calls ended in an error"),
            Self::OneUser { failed, .. } => write!(formatter, "{failed} calls of one user failed"),
            Self::Limit(name) => write!(formatter, "the limit `{name}` was exceeded"),
            Self::Operator { by, reason } if reason.is_empty() => write!(formatter, "opened by {by}"),
            Self::Operator { by, reason } => write!(formatter, "opened by {by}: {reason}"),
        }
    }
}
