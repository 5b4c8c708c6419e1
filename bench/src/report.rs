//! Rows, their figures, and the table and TSV that show them.

use std::fmt;

use anyhow::{Context, Result};

use crate::measure::{Times, median};
use crate::ours::OURS;
use crate::{Bench, ROWS};

/// One comparison.
pub struct Row {
    /// Its name on the command line and in reports.
    pub id: &'static str,
    /// What its ratio should be.
    pub target: Target,
    pub(crate) unit: Unit,
    /// Measures it. A wrong result on any side is an error.
    pub run: fn(&Bench) -> Result<Figures>,
}

/// A bound on a ratio.
#[derive(Clone, Copy, Debug)]
pub enum Target {
    /// On a cost: ours over the baseline.
    AtMost(f64),
    /// On a speed-up: the baseline over ours.
    AtLeast(f64),
}

impl Target {
    /// Whether `ratio` is within it.
    pub fn is_met(self, ratio: f64) -> bool {
        match self {
            Self::AtMost(bound) => ratio <= bound,
            Self::AtLeast(bound) => ratio >= bound,
        }
    }

    /// The bound itself.
    pub fn bound(self) -> f64 {
        let (Self::AtMost(bound) | Self::AtLeast(bound)) = self;
        bound
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&match self {
            Self::AtMost(bound) => format!("at most {bound:.2}"),
            Self::AtLeast(bound) => format!("at least {bound}"),
        })
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Unit {
    Microseconds,
    Bytes,
}

impl Unit {
    pub(crate) fn show(self, value: f64) -> String {
        match self {
            Self::Bytes => format!("{:.2} MiB", value / f64::from(1 << 20)),
            Self::Microseconds if value.abs() < 1.0 => format!("{:.1} ns", value * 1e3),
            Self::Microseconds if value.abs() < 1e3 => format!("{value:.2} us"),
            Self::Microseconds => format!("{:.3} ms", value / 1e3),
        }
    }
}

/// What a row measured.
pub struct Figures {
    pub(crate) ours: f64,
    /// No value if that side was left out.
    pub(crate) baseline: (&'static str, Option<f64>),
    pub(crate) extras: Vec<(&'static str, f64)>,
}

impl Times {
    /// The medians, with `baseline` as the side to compare with.
    pub(crate) fn against(self, baseline: &'static str) -> Figures {
        let mut figures = Figures {
            ours: f64::NAN,
            baseline: (baseline, None),
            extras: Vec::new(),
        };
        for (name, samples) in self.0 {
            match (name, median(samples)) {
                (OURS, time) => figures.ours = time,
                (_, time) if name == baseline => figures.baseline.1 = Some(time),
                extra => figures.extras.push(extra),
            }
        }
        figures
    }
}

/// The first line of the table.
pub fn heading() -> String {
    columns([
        "id", "ours", "baseline", "", "ratio", "target", "result", "also",
    ])
}

fn columns([id, ours, baseline, name, ratio, target, result, also]: [&str; 8]) -> String {
    let line = format!(
        "{id:<16} {ours:>11} {baseline:>11} {name:<12} {ratio:>7}  {target:<12}  {result:<7}  {also}"
    );
    line.trim_end().to_owned()
}

impl Row {
    /// The row with this id.
    pub fn find(id: &str) -> Result<&'static Self> {
        ROWS.iter().find(|row| row.id == id).with_context(|| {
            let ids: Vec<_> = ROWS.iter().map(|row| row.id).collect();
            format!("there is no row `{id}`; the rows are {}", ids.join(", "))
        })
    }

    /// None unless both figures are positive, which a difference of two noisy times need not be.
    fn ratio(&self, figures: &Figures) -> Option<f64> {
        let (ours, baseline) = (figures.ours, figures.baseline.1?);
        (ours > 0.0 && baseline > 0.0).then(|| match self.target {
            Target::AtMost(_) => ours / baseline,
            Target::AtLeast(_) => baseline / ours,
        })
    }

    /// Its line of the table.
    pub fn table_line(&self, figures: &Figures) -> String {
        let show = |value| self.unit.show(value);
        let ratio = self.ratio(figures);
        let extras = figures
            .extras
            .iter()
            .map(|&(name, value)| format!("{name} {}", show(value)));
        columns([
            self.id,
            &show(figures.ours),
            &figures.baseline.1.map_or("-".into(), show),
            figures.baseline.0,
            &ratio.map_or("-".into(), |ratio| format!("{ratio:.3}")),
            &self.target.to_string(),
            match ratio {
                Some(ratio) if self.target.is_met(ratio) => "met",
                Some(_) => "MISSED",
                None => "UNCLEAR",
            },
            &extras.collect::<Vec<_>>().join("; "),
        ])
    }

    /// Its id, ratio, our figure and the baseline's, in microseconds or bytes.
    pub fn tsv_line(&self, figures: &Figures) -> String {
        let ratio = self.ratio(figures).unwrap_or(f64::NAN);
        let baseline = figures.baseline.1.unwrap_or(f64::NAN);
        format!(
            "{}\t{ratio:.4}\t{:.4}\t{baseline:.4}",
            self.id, figures.ours
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(id: &str, ours: f64, raw: f64) -> (String, String) {
        let times = Times(vec![
            ("other", vec![2500.0]),
            ("raw", vec![raw]),
            (OURS, vec![ours]),
        ]);
        let (row, figures) = (Row::find(id).unwrap(), times.against("raw"));
        let words: Vec<_> = row
            .table_line(&figures)
            .split_whitespace()
            .map(String::from)
            .collect();
        (words.join(" "), row.tsv_line(&figures))
    }

    #[test]
    fn a_cost_is_ours_over_the_baseline() {
        let (table, tsv) = lines("replay", 3.0, 2.0);
        assert_eq!(
            table,
            "replay 3.00 us 2.00 us raw 1.500 at most 1.10 MISSED other 2.500 ms"
        );
        assert_eq!(tsv, "replay\t1.5000\t3.0000\t2.0000");
        assert!(lines("replay", 2.0, 2.0).0.contains(" met "));
    }

    #[test]
    fn a_speed_up_is_the_baseline_over_ours() {
        assert!(
            lines("pool", 0.05, 1.0)
                .0
                .contains("20.000 at least 10 met")
        );
        assert!(
            lines("pool", 0.5, 1.0)
                .0
                .contains("2.000 at least 10 MISSED")
        );
    }

    #[test]
    fn a_negative_share_meets_no_target() {
        let (table, tsv) = lines("build_growth", -1.0, 2.0);
        assert!(table.contains("UNCLEAR") && tsv.contains("\tNaN\t"));
    }
}
