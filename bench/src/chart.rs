//! Draws the ratios of a TSV against their targets.

use std::fmt::{self, Write};

use anyhow::Result;

use crate::report::Target;
use crate::saved::{SavedRow, SavedRun};

// Mid tones on no background, which can be read on a light page and on a dark one.
const INK: &str = "#737d8a";
const MET: &str = "#3d8bd9";
const MISSED: &str = "#d9652b";

const WIDTH: f64 = 760.0;
const BARS_FROM: f64 = 140.0;
const BARS_TO: f64 = 530.0;
const LINE: f64 = 24.0;

/// An SVG bar chart of what `--tsv` wrote.
pub fn svg(tsv: &str) -> Result<String> {
    let SavedRun { machine, rows } = SavedRun::parse(tsv)?;
    let (costs, gains): (Vec<SavedRow>, Vec<SavedRow>) = rows
        .iter()
        .partition(|bar| matches!(bar.row.target, Target::AtMost(_)));

    let mut chart = Chart::default();
    chart.panel(
        "Cost relative to the baseline",
        "shorter is better",
        &costs,
        |ratio| ratio,
    )?;
    let logarithmic = |ratio: f64| ratio.ln().max(0.0);
    chart.panel(
        "Speed-up over the baseline",
        "longer is better, log scale from 1×",
        &gains,
        logarithmic,
    )?;
    chart.y += LINE;
    let caption = machine.map_or(String::new(), |text| format!(" Measured on {text}."));
    chart.text(
        8.0,
        r#"font-size="12""#,
        &format!("A tick marks each target.{caption}"),
    )?;
    let (height, body) = (chart.y + LINE / 2.0, chart.body);
    Ok(format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" role="img" font-family="Helvetica, Arial, sans-serif" font-size="13" fill="{INK}">
<title>Each benchmark's ratio against its target</title>
{body}</svg>
"#
    ))
}

#[derive(Default)]
struct Chart {
    body: String,
    /// The baseline of the current line.
    y: f64,
}

impl Chart {
    /// `scale` gives a ratio's length, in any unit.
    fn panel(
        &mut self,
        title: &str,
        hint: &str,
        bars: &[SavedRow],
        scale: fn(f64) -> f64,
    ) -> fmt::Result {
        if bars.is_empty() {
            return Ok(());
        }
        let longest = bars
            .iter()
            .map(|bar| scale(bar.ratio.max(bar.row.target.bound())));
        let unit = (BARS_TO - BARS_FROM) / longest.fold(0.0, f64::max);
        self.y += LINE;
        self.text(
            8.0,
            r#"font-weight="bold" font-size="14""#,
            &format!("{title} ({hint})"),
        )?;
        for &SavedRow { row, ratio, .. } in bars {
            self.y += LINE;
            let (color, verdict) = match row.target.is_met(ratio) {
                true => (MET, ""),
                false if ratio.is_nan() => (MISSED, ", unclear"),
                false => (MISSED, ", missed"),
            };
            self.text(BARS_FROM - 10.0, r#"text-anchor="end""#, row.id)?;
            if !ratio.is_nan() {
                self.rect(BARS_FROM, scale(ratio) * unit, 12.0, color)?;
                let style = format!(r#"text-anchor="end" font-weight="bold" fill="{color}""#);
                self.text(BARS_TO + 62.0, &style, &format!("{ratio:.2}×"))?;
            }
            self.rect(
                BARS_FROM + scale(row.target.bound()) * unit - 1.5,
                3.0,
                21.0,
                INK,
            )?;
            self.text(BARS_TO + 76.0, "", &format!("{}{verdict}", row.target))?;
        }
        self.y += LINE / 2.0;
        Ok(())
    }

    fn rect(&mut self, x: f64, width: f64, height: f64, fill: &str) -> fmt::Result {
        let y = self.y - 4.5 - height / 2.0;
        writeln!(
            self.body,
            r#"<rect x="{x:.1}" y="{y}" width="{width:.1}" height="{height}" fill="{fill}"/>"#
        )
    }

    fn text(&mut self, x: f64, style: &str, text: &str) -> fmt::Result {
        let text = text.replace('&', "&amp;").replace('<', "&lt;");
        writeln!(
            self.body,
            r#"<text x="{x}" y="{}" {style}>{text}</text>"#,
            self.y
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bars_are_to_scale_and_a_miss_is_named() {
        let svg = svg("# A <card> & co\nreplay\t1.0\t1\t1\neager\t2.0\t2\t1\n").unwrap();
        assert!(svg.contains(&format!(r#"width="195.0" height="12" fill="{MET}""#)));
        assert!(svg.contains(&format!(r#"width="390.0" height="12" fill="{MISSED}""#)));
        assert!(svg.contains(">at most 1.10<") && svg.contains(">at most 1.05, missed<"));
        assert!(svg.contains("A &lt;card> &amp; co"));
    }

    #[test]
    fn the_manuals_chart_is_that_of_its_figures() {
        let drawn = svg(include_str!("../../docs/benchmarks.tsv")).unwrap();
        assert!(
            drawn == include_str!("../../docs/benchmarks.svg"),
            "draw docs/benchmarks.svg again with --chart"
        );
    }

    #[test]
    fn a_row_without_a_ratio_has_no_bar() {
        let svg = svg("build_growth\tNaN\t-1\t1\n").unwrap();
        assert!(svg.contains("unclear") && !svg.contains("NaN") && !svg.contains(r#"height="12""#));
    }

    #[test]
    fn bad_input_is_named() {
        for (tsv, cause) in [
            ("# only a comment\n", "no rows"),
            ("#\nreplay 1 1 1\n", "line 2: expected id"),
            ("replay\tfast\t1\t1\n", "`fast` is not a ratio"),
            ("replay\t-1\t1\t1\n", "`-1` is not a ratio"),
            ("reply\t1\t1\t1\n", "no row `reply`"),
        ] {
            let error = format!("{:#}", svg(tsv).unwrap_err());
            assert!(error.contains(cause), "{error}");
        }
    }
}
