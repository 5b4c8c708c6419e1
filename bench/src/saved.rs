//! A run as `--tsv` saved it, and the table of one in this folder's README.

use anyhow::{Context, Result, bail, ensure};

use crate::report::Row;

/// One row's figures. The ratio is NaN if it was unclear.
#[derive(Clone, Copy)]
pub(crate) struct SavedRow {
    pub(crate) row: &'static Row,
    pub(crate) ratio: f64,
    ours: f64,
    baseline: f64,
}

pub(crate) struct SavedRun<'a> {
    /// The card, the driver and the toolkit.
    pub(crate) machine: Option<&'a str>,
    pub(crate) rows: Vec<SavedRow>,
}

impl<'a> SavedRun<'a> {
    pub(crate) fn parse(tsv: &'a str) -> Result<Self> {
        let (mut machine, mut rows) = (None, Vec::new());
        for (index, line) in tsv.lines().enumerate() {
            if let Some(comment) = line.strip_prefix('#') {
                machine.get_or_insert(comment.trim());
            } else if !line.trim().is_empty() {
                rows.push(parse_row(line).with_context(|| format!("line {}", index + 1))?);
            }
        }
        ensure!(!rows.is_empty(), "there are no rows");
        Ok(Self { machine, rows })
    }
}

fn parse_row(line: &str) -> Result<SavedRow> {
    let [id, ratio, ours, baseline] = line.split('\t').collect::<Vec<_>>()[..] else {
        bail!("expected id, ratio, ours and baseline, with tabs between them");
    };
    let figure = |text: &str| {
        text.parse()
            .with_context(|| format!("`{text}` is not a number"))
    };
    match ratio.parse::<f64>() {
        Ok(ratio) if ratio.is_nan() || (ratio.is_finite() && ratio > 0.0) => Ok(SavedRow {
            row: Row::find(id)?,
            ratio,
            ours: figure(ours)?,
            baseline: figure(baseline)?,
        }),
        _ => bail!("`{ratio}` is not a ratio"),
    }
}

/// A Markdown table of what `--tsv` wrote.
pub fn markdown(tsv: &str) -> Result<String> {
    let mut table =
        String::from("| Row | Ours | Baseline | Ratio | Target |\n|---|---|---|---|---|\n");
    for SavedRow {
        row,
        ratio,
        ours,
        baseline,
    } in SavedRun::parse(tsv)?.rows
    {
        let [ours, baseline] =
            [ours, baseline].map(|figure| row.unit.show(figure).replace(" us", " µs"));
        let verdict = if row.target.is_met(ratio) {
            ""
        } else {
            ": **missed**"
        };
        table += &format!(
            "| `{}` | {ours} | {baseline} | {ratio:.2} | {}{verdict} |\n",
            row.id, row.target
        );
    }
    Ok(table)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_has_its_unit_and_a_miss_is_named() {
        let table = markdown("replay\t1.5\t3\t2\narena\t1\t1048576\t1048576\n").unwrap();
        assert!(
            table.contains("| `replay` | 3.00 µs | 2.00 µs | 1.50 | at most 1.10: **missed** |\n")
        );
        assert!(table.contains("| `arena` | 1.00 MiB | 1.00 MiB | 1.00 | at most 1.25 |\n"));
    }

    #[test]
    fn the_readmes_table_is_that_of_its_figures() {
        let table = markdown(include_str!("../benchmarks.tsv")).unwrap();
        assert!(
            include_str!("../README.md").contains(&table),
            "put the output of --table in bench/README.md:\n{table}"
        );
    }
}
