//! The wall clock, in the units of the messages.

pub fn now_us() -> i64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as i64
}

pub fn now_ms() -> u64 {
    now_us().unsigned_abs() / 1000
}
