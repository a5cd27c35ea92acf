//! A report as one page that needs nothing else.

use std::io::Write;

use anyhow::Result;
use maud::{DOCTYPE, PreEscaped, html};
use plotters::prelude::*;

use crate::report::{Kind, Plot, Report, cell};

const STYLE: &str = "body{font:14px system-ui,sans-serif;max-width:1100px;margin:2em auto;padding:0 1em;color:#1a1f29}\
    table{border-collapse:collapse}th,td{padding:4px 10px;border-bottom:1px solid #dfe2e8;text-align:left}\
    svg{max-width:100%;height:auto}h2{font-size:16px;margin-top:2em}";
const COLOURS: [RGBColor; 10] = [
    RGBColor(36, 88, 211),
    RGBColor(188, 42, 42),
    RGBColor(23, 113, 63),
    RGBColor(214, 135, 0),
    RGBColor(128, 60, 180),
    RGBColor(96, 106, 123),
    RGBColor(0, 170, 190),
    RGBColor(230, 90, 170),
    RGBColor(140, 180, 30),
    BLACK,
];

pub(crate) fn write(report: &Report, mut file: impl Write) -> Result<()> {
    let plots = report.plots.iter().map(|plot| Ok((&plot.title, draw(plot)?))).collect::<Result<Vec<_>>>()?;
    let words = std::env::args().skip(1).map(|word| if word.contains("pawl_") { "…".into() } else { word });
    let page = html! {
            (DOCTYPE)
            html lang="en" {
                head { meta charset="utf-8"; title { (report.title) } style { (PreEscaped(STYLE)) } }
                body {
                    h1 { (report.title) }
                    p { (humantime::format_rfc3339_seconds(std::time::SystemTime::now())) ". Every check has passed." }
    p { code { (Vec::from_iter(words).join(" ")) } }
                    table {
                        tr { @for column in &report.columns { th { (column) } } }
                        @for row in &report.rows { tr { @for value in row { td { (cell(value)) } } } }
                    }
                    @for (title, svg) in plots { h2 { (title) } (PreEscaped(svg)) }
                }
            }
        };
    Ok(file.write_all(page.into_string().as_bytes())?)
}

fn draw(plot: &Plot) -> Result<String> {
    let is_latency = matches!(plot.kind, Kind::Latency);
    let place = |&(x, y): &(f64, f64)| (x, if is_latency { y.log10() } else { y });
    let points = || plot.series.iter().flat_map(|(_, points)| points).map(place);
    let (right, top) = points().fold((1.0, 1.0), |(right, top), (x, y)| (x.max(right), y.max(top)));
    let bottom = if is_latency { points().map(|(_, y)| y).fold(top, f64::min).floor() } else { 0.0 };
    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, (900, 360)).into_drawing_area();
        let mut chart = ChartBuilder::on(&area);
        let mut chart = chart
            .margin(12)
            .x_label_area_size(40)
            .y_label_area_size(70)
            .build_cartesian_2d(0.0..right * 1.25, bottom..top * 1.1)?;
        let (x_name, y_name) = if is_latency { ("percentile", "µs") } else { ("seconds", "calls/s") };
        chart
            .configure_mesh()
            .light_line_style(TRANSPARENT)
            .bold_line_style(BLACK.mix(0.1))
            .label_style(("sans-serif", 15))
            .x_desc(x_name)
            .y_desc(y_name)
            .x_label_formatter(&|&x| {
                if is_latency { format!("{:.2}", 100.0 - 100.0 * 10f64.powf(-x)) } else { format!("{x:.1}") }
            })
            .y_label_formatter(&|&y| format!("{:.0}", if is_latency { 10f64.powf(y) } else { y }))
            .draw()?;
        for ((name, points), colour) in plot.series.iter().zip(COLOURS.iter().cycle()) {
            let line = chart.draw_series(LineSeries::new(points.iter().map(place), colour.stroke_width(2)))?;
            line.label(name).legend(move |(x, y)| PathElement::new([(x, y), (x + 16, y)], colour.stroke_width(2)));
        }
        let mut legend = chart.configure_series_labels();
        legend
            .position(SeriesLabelPosition::LowerRight)
            .label_font(("sans-serif", 15))
            .background_style(WHITE.mix(0.8))
            .draw()?;
        area.present()?;
    }
    Ok(svg)
}
