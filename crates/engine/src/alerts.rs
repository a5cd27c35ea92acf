use std::time::{Duration, Instant};

use foldhash::HashMap;
use identity::Caller;
use parking_lot::Mutex;

const QUIET: Duration = Duration::from_secs(60);

/// Logs each kind of alert at most once a minute. The records have every one.
#[derive(Default)]
pub(crate) struct Alerts(Mutex<HashMap<String, Instant>>);

impl Alerts {
    pub(crate) fn raise(&self, alert: &str, caller: &Caller) {
        let mut logged = self.0.lock();
        logged.retain(|_, at| at.elapsed() < QUIET);
        if !logged.contains_key(alert) {
            logged.insert(alert.into(), Instant::now());
            tracing::warn!(tenant = caller.tenant.as_str(), user = caller.user.as_str(), "{alert}");
        }
    }
}
