use std::time::Duration;

use similar::TextDiff;

/// Compares lines, whatever they end in.
pub fn unified(from: &str, old: &str, to: &str, new: &str) -> String {
    let [old, new] = [old, new].map(|text| text.lines().flat_map(|line| [line, "\n"]).collect::<String>());
    TextDiff::configure()
        .timeout(Duration::from_secs(2))
        .diff_lines(&old, &new)
        .unified_diff()
        .header(from, to)
        .to_string()
}

/// Of two JSON lists of an upstream's tools.
pub fn of_tools(upstream: &str, pinned: &str, listed: &str) -> String {
    let spread = |tools: &str| {
        serde_json::from_str(tools).map_or_else(|_| tools.into(), |tools: serde_json::Value| format!("{tools:#}"))
    };
    unified(&format!("{upstream}, as pinned"), &spread(pinned), &format!("{upstream}, as listed now"), &spread(listed))
}
