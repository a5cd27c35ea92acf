use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Results, Returns, Tool};

pub struct Audit {
    pub keep: Duration,
    pub(crate) results: Results,
    pub(crate) slow: Duration,
}

/// Which of one tool's results are recorded.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Sampling {
    Never,
    Always,
    /// Errors, and those that take this many microseconds.
    FailedOrSlow(i64),
}

impl Audit {
    /// A tool that is not listed is not trusted.
    pub fn sampling(&self, tool: Option<&Tool>) -> Sampling {
        match self.results {
            Results::None => Sampling::Never,
            Results::Notable if tool.is_some_and(|tool| tool.returns == Returns::Trusted) => {
                Sampling::FailedOrSlow(self.slow.as_micros() as i64)
            }
            Results::Notable | Results::All => Sampling::Always,
        }
    }
}

impl Sampling {
    pub fn keeps(self, is_error: bool, duration_us: i64) -> bool {
        match self {
            Self::Never => false,
            Self::Always => true,
            Self::FailedOrSlow(slow_us) => is_error || duration_us >= slow_us,
        }
    }
}
