//! Recordings against captures of the same code: `shapes`, `shapes_launch`, `wide`, `wide_build` and `scratch_layers`.

use std::ops::Range;

use anyhow::{Context, Result};
use cuda_graph::prelude::*;

use super::Until;
use crate::Bench;
use crate::measure::{Contest, Lane, Schedule, check, timed};
use crate::model::{self, Start};
use crate::ours::{Kernels, OURS, Ours};
use crate::report::Figures;

const CAPTURED: &str = "captured";
/// The elements that a tiny kernel writes.
const CELL: usize = 32;

/// Tiny kernels over the cells of one buffer. Cell 0 is the input, and step `i` writes cell `i + 1`.
struct Shape(Vec<Step>);

/// The two runs of cells that a step combines. In place of the second it may read a temporary that it has zeroed.
type Step = (Range<usize>, Option<Range<usize>>);

fn one(cell: usize) -> Range<usize> {
    cell..cell + 1
}

fn elements(cells: &Range<usize>) -> Range<usize> {
    cells.start * CELL..cells.end * CELL
}

impl Shape {
    /// `step` is given the cell that each step writes.
    fn new(steps: usize, step: impl FnMut(usize) -> Step) -> Self {
        Self((1..=steps).map(step).collect())
    }

    fn independent(nodes: usize) -> Self {
        Self::new(nodes, |_| (one(0), Some(one(0))))
    }

    /// Layers of `width` nodes that read the last hub, each with a hub that reads them all.
    fn fork_join(nodes: usize, width: usize) -> Self {
        Self::new(nodes, |cell| match cell % (width + 1) {
            0 => (cell - width..cell, Some(cell - width..cell)),
            nth => (one(cell - nth), Some(one(0))),
        })
    }

    /// Layers of `width` nodes, each of which reads the last layer's up to `reach` to either side.
    fn layers(nodes: usize, width: usize, reach: usize) -> Self {
        Self::new(nodes, |cell| {
            let nth = (cell - 1) % width;
            let read = match (cell - nth).checked_sub(width).filter(|&first| first > 0) {
                Some(first) => {
                    first + nth.saturating_sub(reach)..first + width.min(nth + reach + 1)
                }
                None => one(0),
            };
            (read.clone(), Some(read))
        })
    }

    fn all(bench: &Bench) -> Vec<(&'static str, Self)> {
        let (nodes, mut random) = (bench.size(1000, 120), fastrand::Rng::with_seed(1));
        let side_input = |cell| {
            if cell % 2 == 1 {
                (one(0), Some(one(0)))
            } else {
                (one(cell - 2), Some(one(cell - 1)))
            }
        };
        let side_output = |cell: usize| (one(cell.saturating_sub(1 + cell % 2)), Some(one(0)));
        vec![
            ("independent", Self::independent(nodes)),
            ("side input", Self::new(nodes, side_input)),
            ("side output", Self::new(nodes, side_output)),
            (
                "zeroed temporary",
                Self::new(nodes / 2, |cell| (one(cell - 1), None)),
            ),
            ("fork-join 2", Self::fork_join(nodes, 2)),
            ("fork-join 8", Self::fork_join(nodes, 8)),
            ("fork-join 64", Self::fork_join(nodes, 64)),
            ("all-to-all 32", Self::layers(nodes, 32, 32)),
            (
                "all-to-all 250",
                Self::layers(nodes, bench.size(250, 50), 250),
            ),
            ("halo", Self::layers(nodes, 32, 1)),
            (
                "random",
                Self::new(nodes, |cell| {
                    (one(random.usize(..cell)), Some(one(random.usize(..cell))))
                }),
            ),
        ]
    }

    fn start(&self) -> Start {
        Start::new(1, (self.0.len() + 1) * CELL)
    }

    fn expected(&self, start: &Start) -> Vec<Vec<f32>> {
        let mut cells = start.0[0][..CELL].to_vec();
        for (a, b) in &self.0 {
            let b = b.as_ref().map_or(&[0.0; CELL][..], |b| &cells[elements(b)]);
            cells.extend(model::combine(CELL, &cells[elements(a)], b));
        }
        vec![cells]
    }

    fn issue(
        &self,
        kernels: &Kernels,
        q: &mut Queue<'_>,
        cells: &mut DeviceBuffer<f32>,
    ) -> cuda_graph::Result<()> {
        for ((a, b), cell) in self.0.iter().zip(1..) {
            let (done, mut rest) = cells.split_at_mut(cell * CELL)?;
            let (mut to, a) = (rest.view_mut(..CELL)?, done.view(elements(a))?);
            if let Some(b) = b {
                kernels.combine(q, &mut to, &a, &done.view(elements(b))?)?;
            } else {
                let mut zeroes = q.scratch(CELL)?;
                q.fill(&mut zeroes, 0.0)?;
                kernels.combine(q, &mut to, &a, &zeroes)?;
            }
        }
        Ok(())
    }

    fn exec(
        &self,
        side: &str,
        kernels: &Kernels,
        lane: &mut Ours,
    ) -> cuda_graph::Result<GraphExec> {
        let (stream, issue) = (&mut lane.streams[0], |q: &mut Queue<'_>| {
            self.issue(kernels, q, &mut lane.x[0])
        });
        let graph = if side == OURS {
            Graph::record(&stream.device(), issue)
        } else {
            stream.capture(issue)
        };
        graph?.instantiate()
    }

    /// The capture's time is always until it is done.
    fn replay(&self, bench: &Bench, recorded_until: Until) -> Result<Figures> {
        let (start, kernels) = (self.start(), Kernels::load(bench)?);
        let mut contest = Contest::new(Schedule::new(bench, 8, 6), &start);
        for (side, until) in [(OURS, recorded_until), (CAPTURED, Until::Done)] {
            let mut lane = Ours::new(bench, 1, &start)?;
            let exec = self.exec(side, &kernels, &mut lane)?;
            contest.replay(side, until, lane, exec);
        }
        Ok(contest.run(&self.expected(&start))?.against(CAPTURED))
    }
}

/// The figures of the shape with the highest ratio, and beside them both times of each.
fn worst(bench: &Bench, until: Until) -> Result<Figures> {
    let (mut all, mut extras) = (Vec::new(), Vec::new());
    for (name, shape) in Shape::all(bench) {
        let figures = shape.replay(bench, until).context(name)?;
        let captured = figures.baseline.1.context("the capture was not measured")?;
        extras.extend([(name, figures.ours), (CAPTURED, captured)]);
        all.push((figures.ours / captured, figures));
    }
    let (_, figures) = all
        .into_iter()
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .context("there are no shapes")?;
    Ok(Figures { extras, ..figures })
}

pub fn shapes(bench: &Bench) -> Result<Figures> {
    worst(bench, Until::Done)
}

pub fn launch(bench: &Bench) -> Result<Figures> {
    worst(bench, Until::Returned)
}

pub fn wide(bench: &Bench) -> Result<Figures> {
    Shape::independent(bench.size(10_000, 40)).replay(bench, Until::Done)
}

/// Launching each graph to check it, and destroying it, are not timed.
pub fn wide_build(bench: &Bench) -> Result<Figures> {
    let (shape, kernels) = (
        &Shape::independent(bench.size(40_000, 40)),
        &Kernels::load(bench)?,
    );
    let start = shape.start();
    let mut contest = Contest::new(Schedule::new(bench, 3, 1), &start);
    for side in [OURS, CAPTURED] {
        contest.side(side, Ours::new(bench, 1, &start)?, move |lane, _| {
            let mut execs = Vec::new();
            let time = timed(|| shape.exec(side, kernels, lane).map(|exec| execs.push(exec)))?;
            execs[0].launch(&lane.streams[0])?;
            lane.synchronize()?;
            Ok(time)
        });
    }
    Ok(contest.run(&shape.expected(&start))?.against(CAPTURED))
}

/// Each layer expands its weights into a temporary, and combines that with the last layer's output.
pub fn scratch_layers(bench: &Bench) -> Result<Figures> {
    let (layers, len, kernels) = (
        bench.size(80, 5),
        bench.size(4 << 20, 64),
        Kernels::load(bench)?,
    );
    let (stream, start) = (Stream::new(&bench.device)?, Start::new(layers + 1, CELL));
    let (weights, mut outputs) = (
        stream.upload(&start.0.concat())?,
        stream.upload(&start.0.concat())?,
    );
    let graph = Graph::record(&bench.device, |q| {
        (1..=layers).try_for_each(|layer| {
            let (mut expanded, weights) = (q.scratch(len)?, weights.view(elements(&one(layer)))?);
            kernels.combine(q, &mut expanded, &weights, &weights)?;
            let (done, mut rest) = outputs.split_at_mut(layer * CELL)?;
            kernels
                .combine(
                    q,
                    &mut rest.view_mut(..CELL)?,
                    &done.view(elements(&one(layer - 1)))?,
                    &expanded,
                )
                .map(drop)
        })
    })?;
    graph.instantiate()?.launch(&stream)?;
    let mut expected = start.0[0].clone();
    for weights in &start.0[1..] {
        // The temporary repeats after one cell.
        let expanded = model::combine(CELL, weights, weights);
        expected.extend(model::combine(
            CELL,
            &expected[expected.len() - CELL..],
            &expanded,
        ));
    }
    check(&[stream.download(&outputs)?], &[expected])?;
    Ok(Figures {
        ours: graph.memory().scratch as f64,
        baseline: ("peak live", Some((len * size_of::<f32>()) as f64)),
        extras: Vec::new(),
    })
}
