use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;

const QUIET: Duration = Duration::from_secs(60);

/// Logs each kind of alert at most once a minute. The records have every one.
#[derive(Default)]
pub(crate) struct Alerts {
    logged: Mutex<HashMap<String, Instant>>,
    /// In a replay.
    pub(crate) is_muted: bool,
}

impl Alerts {
    pub(crate) fn raise(&self, alert: &str, call: uuid::Uuid) {
        let mut logged = self.logged.lock();
        logged.retain(|_, at| at.elapsed() < QUIET);
        if !self.is_muted && !logged.contains_key(alert) {
            logged.insert(alert.into(), Instant::now());
            tracing::warn!(%call, "{alert}");
        }
    }
}
