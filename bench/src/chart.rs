//! Draws the ratios of a TSV against their targets.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::coord::ranged1d::{AsRangedCoord, ValueFormatter};
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::report::Target;
use crate::saved::{SavedRow, SavedRun};

// These are mid tones on no background, so that they can be read on a light page and on a dark one.
const INK: RGBColor = RGBColor(0x73, 0x7d, 0x8a);
const MET: RGBColor = RGBColor(0x3d, 0x8b, 0xd9);
const MISSED: RGBColor = RGBColor(0xd9, 0x65, 0x2b);

const WIDTH: u32 = 760;
const LINE: u32 = 24;

/// An SVG bar chart of what `--tsv` wrote.
pub fn svg(tsv: &str) -> Result<String> {
    let SavedRun { machine, rows } = SavedRun::parse(tsv)?;
    let (costs, gains): (Vec<SavedRow>, Vec<SavedRow>) = rows
        .iter()
        .partition(|bar| matches!(bar.row.target, Target::AtMost(_)));
    let mut caption = String::from("A tick marks each target.");
    if let Some(machine) = machine {
        caption += &format!(" Measured on {machine}.");
    }

    let mut svg = String::new();
    {
        let size = (WIDTH, panel_height(&costs) + panel_height(&gains) + LINE);
        let page = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        let (top, rest) = page.split_vertically(panel_height(&costs));
        let (middle, bottom) = rest.split_vertically(panel_height(&gains));
        let title = "Cost relative to the baseline (shorter is better)";
        draw_panel(&top, title, &costs, 0.0..axis_end(&costs))?;
        let title = "Speed-up over the baseline (longer is better, log scale)";
        draw_panel(&middle, title, &gains, (1.0..axis_end(&gains)).log_scale())?;
        bottom.draw_text(&caption, &font(&INK, HPos::Left), (8, 10))?;
        page.present()?;
    }
    Ok(svg)
}

/// A panel has a line for each bar, and three for its title and its axis.
fn panel_height(bars: &[SavedRow]) -> u32 {
    match bars.len() as u32 {
        0 => 0,
        count => (count + 3) * LINE,
    }
}

/// The ratio at which an axis ends, a little beyond every bar and target.
fn axis_end(bars: &[SavedRow]) -> f64 {
    let ends = bars.iter().map(|bar| bar.ratio.max(bar.row.target.bound()));
    1.05 * ends.fold(1.0, f64::max)
}

fn font(color: &'static RGBColor, anchor: HPos) -> TextStyle<'static> {
    let style = ("sans-serif", 16).into_font().color(color);
    style.pos(Pos::new(anchor, VPos::Center))
}

fn draw_panel(
    area: &DrawingArea<SVGBackend<'_>, Shift>,
    title: &str,
    bars: &[SavedRow],
    axis: impl AsRangedCoord<Value = f64, CoordDescType: ValueFormatter<f64>>,
) -> Result<()> {
    if bars.is_empty() {
        return Ok(());
    }
    let bold = ("sans-serif", 18, FontStyle::Bold).into_font().color(&INK);
    area.draw_text(title, &bold, (8, 12))?;
    // Bar `n` is centred on `n`, and the first is at the top.
    let mut chart = ChartBuilder::on(area)
        .margin_top(LINE * 3 / 2)
        .margin_left(140)
        .margin_right(230)
        .x_label_area_size(LINE * 3 / 2)
        .build_cartesian_2d(axis, bars.len() as f64 - 0.5..-0.5)?;
    chart
        .configure_mesh()
        .disable_mesh()
        .axis_style(INK)
        .label_style(font(&INK, HPos::Center))
        .x_labels(6)
        // Rounding keeps a label such as 0.6 from showing the error of its last digit.
        .x_label_formatter(&|ratio| format!("{}×", (ratio * 100.0).round() / 100.0))
        .draw()?;

    let (plot, ratios) = (chart.plotting_area(), chart.x_range());
    for (index, &SavedRow { row, ratio, .. }) in bars.iter().enumerate() {
        let y = index as f64;
        let (color, verdict) = if row.target.is_met(ratio) {
            (&MET, "")
        } else if ratio.is_nan() {
            (&MISSED, ", unclear")
        } else {
            (&MISSED, ", missed")
        };
        let label = |ratio, offset, text: String, style| {
            plot.draw(&(EmptyElement::at((ratio, y)) + Text::new(text, (offset, 0), style)))
        };
        label(ratios.start, -10, row.id.into(), font(&INK, HPos::Right))?;
        if !ratio.is_nan() {
            let corners = [(ratios.start, y - 0.25), (ratio, y + 0.25)];
            plot.draw(&Rectangle::new(corners, color.filled()))?;
            let figure = format!("{ratio:.2}×");
            label(ratios.end, 62, figure, font(color, HPos::Right))?;
        }
        let tick = [y - 0.42, y + 0.42].map(|end| (row.target.bound(), end));
        plot.draw(&PathElement::new(tick, INK.stroke_width(3)))?;
        let target = format!("{}{verdict}", row.target);
        label(ratios.end, 76, target, font(&INK, HPos::Left))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The width in pixels of each bar of this colour.
    fn bar_widths(svg: &str, RGBColor(red, green, blue): RGBColor) -> Vec<u32> {
        let fill = format!("fill=\"#{red:02X}{green:02X}{blue:02X}\"");
        svg.lines()
            .filter(|line| line.starts_with("<rect") && line.contains(&fill))
            .map(|line| line.split_once(" width=\"").unwrap().1)
            .map(|rest| rest.split_once('"').unwrap().0.parse().unwrap())
            .collect()
    }

    fn has_label(svg: &str, text: &str) -> bool {
        svg.lines().any(|line| line == text)
    }

    #[test]
    fn bars_are_to_scale_and_a_miss_is_named() {
        let svg = svg("# A <card> & co\nreplay\t1.0\t1\t1\neager\t2.0\t2\t1\n").unwrap();
        assert_eq!(bar_widths(&svg, MET), [185]);
        assert_eq!(bar_widths(&svg, MISSED), [370]);
        assert!(has_label(&svg, "at most 1.10") && has_label(&svg, "at most 1.05, missed"));
        assert!(svg.contains("A &lt;card&gt; &amp; co"));
    }

    #[test]
    fn speed_ups_are_on_a_log_scale_and_a_slow_down_has_no_length() {
        let svg = svg("branches\t10\t1\t10\nwide\t100\t1\t100\npool\t0.5\t2\t1\n").unwrap();
        assert_eq!(bar_widths(&svg, MET), [192, 384]);
        assert_eq!(bar_widths(&svg, MISSED), [0]);
    }

    #[test]
    fn axis_labels_are_round() {
        let svg = svg("shapes_launch\t0.05\t1\t20\n").unwrap();
        assert!(has_label(&svg, "0.6×"), "{svg}");
    }

    #[test]
    fn the_manuals_chart_is_that_of_its_figures() {
        let drawn = svg(include_str!("../benchmarks.tsv")).unwrap();
        assert!(
            drawn == include_str!("../benchmarks.svg"),
            "draw bench/benchmarks.svg again with --chart"
        );
    }

    #[test]
    fn a_row_without_a_ratio_has_no_bar() {
        let svg = svg("build_growth\tNaN\t-1\t1\n").unwrap();
        assert!(svg.contains("unclear") && !svg.contains("NaN"));
        assert!(bar_widths(&svg, MET).is_empty() && bar_widths(&svg, MISSED).is_empty());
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
