//! A bar chart in SVG. Its labels are HTML, so that they keep their size as it stretches.

use api::Activity;
use maud::{Markup, html};

use crate::text::{clock, number};

const HEIGHT: f64 = 100.0;
/// So that a single refusal beside a peak of thousands still shows.
const LOWEST_BAR: f64 = 1.5;

/// `format` is that of the times.
pub(crate) fn bars(name: &str, remark: &str, steps: &[Activity], format: &str, count: fn(&Activity) -> u64) -> Markup {
    let (total, peak) = (steps.iter().map(count).sum(), steps.iter().map(count).max().unwrap_or(0));
    let ticks = [steps.first(), steps.get(steps.len() / 2)].into_iter().flatten();
    html! {
        figure.panel.chart.(name.to_lowercase()) {
            figcaption { h2 { (name) } b { (number(total)) } span.faint { (remark) } }
            .axis { span { @if peak > 0 { (number(peak)) } @else { "none" } } }
            svg viewBox={"0 0 " (steps.len()) " " (HEIGHT)} preserveAspectRatio="none" role="img" aria-label={(name) " over time, at most " (peak) " in one step"} {
                @for (at, step) in steps.iter().enumerate().filter(|(_, step)| count(step) > 0) {
                    @let height = (HEIGHT * count(step) as f64 / peak as f64).max(LOWEST_BAR);
                    rect x={(at) ".1"} width="0.8" y=(format!("{:.1}", HEIGHT - height)) height=(format!("{height:.1}")) {
                        title { (clock(step.from_us, "%b %-d %H:%M UTC")) ": " (number(count(step))) }
                    }
                }
            }
            .axis { @for tick in ticks { span { (clock(tick.from_us, format)) } } span { "now" } }
        }
    }
}
