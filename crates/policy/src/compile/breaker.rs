use breaker::Settings;

use crate::{Diagnostics, document, located::Maybe};

/// `inherited`, with what is written in its place.
pub(super) fn compile(written: &document::Breaker, inherited: Settings, faults: &mut Diagnostics) -> Settings {
    if let Some(rate) = written.failure_rate.get().filter(|rate| !(rate.value > 0.0 && rate.value <= 1.0)) {
        faults.add(rate.place, "`failure_rate` is a share above 0 and at most 1, such as `0.2`");
    }
    if let Some(calls) = written.min_calls.get().filter(|calls| calls.value == 0) {
        faults.add(calls.place, "`min_calls` is at least 1");
    }
    let mut ms = |text: &Maybe<String>| {
        let text = text.get()?;
        faults.ok(text.place, super::duration(text)).map(|duration| duration.as_millis() as u64)
    };
    Settings {
        failure_rate: written.failure_rate.value().unwrap_or(inherited.failure_rate),
        min_calls: written.min_calls.value().map_or(inherited.min_calls, u64::from),
        window_ms: ms(&written.window).unwrap_or(inherited.window_ms),
        cool_down_ms: ms(&written.cool_down).unwrap_or(inherited.cool_down_ms),
        count_errors: written.count_errors.value().unwrap_or(inherited.count_errors),
        ..inherited
    }
}
