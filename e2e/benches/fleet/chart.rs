//! Renders the `headline` results of two control planes as an SVG bar chart.

use anyhow::{Context, Result};
use serde_json::Value;
use std::fmt::Write;

/// Each row's title, unit, and JSON pointers to its value and its floor in a result.
const ROWS: [(&str, &str, &str, &str); 8] = [
    ("create", "s", "/create/seconds", "/create/floorSeconds"),
    ("edit", "s", "/edit/seconds", "/edit/floorSeconds"),
    ("status back on the hub", "s", "/status/seconds", "/status/floorSeconds"),
    ("delete", "s", "/delete/seconds", "/delete/floorSeconds"),
    ("one create, median", "ms", "/single/medianMs", "/single/floorMs"),
    ("hub writes for each create", "", "/create/hubWritesPerTemplate", "/none"),
    ("own CPU for the creates", "s", "/create/ownCpuSeconds", "/none"),
    ("own memory, loaded", "MiB", "/status/memory/mib", "/none"),
];
const COLORS: [&str; 2] = ["#0b62a4", "#c9822b"];
const BAR_X: f64 = 190.0;
const MAX_BAR_WIDTH: f64 = 440.0;

/// Renders `results`, an array of two. Each row has its own scale, which starts at zero.
pub fn render_svg(results: &Value) -> Result<String> {
    let height = 50 + 46 * ROWS.len();
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 {height}" width="720" font-family="sans-serif" font-size="13">
<title>Two control planes side by side. Shorter bars are better.</title>
<rect width="720" height="{height}" fill="#fff"/>
<path d="M{} 12v16" stroke="#000" stroke-width="2"/><text x="{}" y="25">floor; shorter is better</text>
"##,
        BAR_X + 240.0,
        BAR_X + 248.0,
    );
    for (index, color) in COLORS.iter().enumerate() {
        let name = results[index]["product"].as_str().context("a result is not of `headline`")?;
        let x = BAR_X + 120.0 * index as f64;
        writeln!(
            svg,
            r#"<rect x="{x}" y="13" width="14" height="14" fill="{color}"/><text x="{}" y="25">{name}</text>"#,
            x + 20.0
        )?;
    }
    for (row, (title, unit, value_pointer, floor_pointer)) in ROWS.into_iter().enumerate() {
        let read_value = |index: usize, pointer| results[index].pointer(pointer)?.as_f64();
        let top = 46 + 46 * row;
        let values = [read_value(0, value_pointer), read_value(1, value_pointer)].map(Option::unwrap_or_default);
        let get_width = |value: f64| MAX_BAR_WIDTH * value / values[0].max(values[1]);
        writeln!(svg, r#"<text x="{}" y="{}" text-anchor="end">{title}</text>"#, BAR_X - 10.0, top + 22)?;
        for (index, (value, color)) in values.into_iter().zip(COLORS).enumerate() {
            let y = top + 18 * index;
            let floor_offset = read_value(index, floor_pointer).map(get_width);
            writeln!(svg, r#"<rect x="{BAR_X}" y="{y}" width="{:.1}" height="16" fill="{color}"/>"#, get_width(value))?;
            if let Some(floor_offset) = floor_offset {
                writeln!(svg, r##"<path d="M{:.1} {y}v16" stroke="#000" stroke-width="2"/>"##, BAR_X + floor_offset)?;
            }
            let x = BAR_X + get_width(value).max(floor_offset.unwrap_or(0.0)) + 6.0;
            let digits = usize::from(["s", ""].contains(&unit));
            writeln!(svg, r#"<text x="{x:.1}" y="{}">{value:.digits$} {unit}</text>"#, y + 13)?;
        }
    }
    Ok(svg + "</svg>\n")
}
