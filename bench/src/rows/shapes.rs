//! Recordings against other graphs of the same code: `shapes`, `shapes_launch`, `shapes_mixed`, `wide`, `wide_body` and
//! `wide_build`.

use std::ops::Range;

use anyhow::{Context, Result};
use cuda_graph::GraphOptions;
use cuda_graph::prelude::*;

use super::Until;
use crate::Bench;
use crate::measure::{Contest, Lane, Schedule, timed};
use crate::model::{self, Start};
use crate::ours::{Kernels, OURS, Ours};
use crate::report::Figures;

const CAPTURED: &str = "captured";
const EXACT: &str = "exact";
const CHILD: &str = "as a child";
/// The elements that a tiny kernel writes.
pub(super) const CELL: usize = 32;

/// Tiny kernels over the cells of one buffer. Cell 0 is the input, and step `i` writes cell `i + 1`.
struct Shape {
    steps: Vec<Step>,
    /// The steps that are slow, and how many microseconds each of them takes.
    slow: (Vec<usize>, u32),
}

/// The two runs of cells that a step combines. In place of the second it may read a temporary that it has zeroed.
type Step = (Range<usize>, Option<Range<usize>>);

pub(super) fn one(cell: usize) -> Range<usize> {
    cell..cell + 1
}

pub(super) fn elements(cells: &Range<usize>) -> Range<usize> {
    cells.start * CELL..cells.end * CELL
}

impl Shape {
    /// `step` is given the cell that each step writes.
    fn new(steps: usize, step: impl FnMut(usize) -> Step) -> Self {
        Self {
            steps: (1..=steps).map(step).collect(),
            slow: (Vec::new(), 0),
        }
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
        Start::new(1, (self.steps.len() + 1) * CELL)
    }

    fn expected(&self, start: &Start) -> Vec<Vec<f32>> {
        let mut cells = start.0[0][..CELL].to_vec();
        for (a, b) in &self.steps {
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
        for ((a, b), cell) in self.steps.iter().zip(1..) {
            let (done, mut rest) = cells.split_at_mut(cell * CELL)?;
            let (mut to, a) = (rest.view_mut(..CELL)?, done.view(elements(a))?);
            let (slow, micros) = &self.slow;
            let micros = if slow.contains(&(cell - 1)) {
                *micros
            } else {
                0
            };
            if let Some(b) = b {
                kernels.combine_in(q, &mut to, &a, &done.view(elements(b))?, micros)?;
            } else {
                let mut zeroes = q.scratch(CELL)?;
                q.fill(&mut zeroes, 0.0)?;
                kernels.combine_in(q, &mut to, &a, &zeroes, micros)?;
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
        let options = GraphOptions::new().exact(side == EXACT);
        let (graph, ()) = if side == CAPTURED {
            stream.capture_with(options, issue)
        } else {
            Graph::record_with(&stream.device(), options, issue)
        }?;
        graph.instantiate()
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

    /// Steady launches, against the faster of the exact graph and the capture.
    fn against_the_better(&self, bench: &Bench) -> Result<Figures> {
        let (start, kernels) = (self.start(), Kernels::load(bench)?);
        let mut contest = Contest::new(Schedule::new(bench, 3, 5), &start);
        for side in [OURS, EXACT, CAPTURED] {
            let mut lane = Ours::new(bench, 1, &start)?;
            let exec = self.exec(side, &kernels, &mut lane)?;
            for _ in 0..if side == OURS { bench.size(32, 2) } else { 0 } {
                exec.launch(&lane.streams[0])?;
                lane.synchronize()?;
            }
            contest.replay(side, Until::Done, lane, exec);
        }
        let mut figures = contest.run(&self.expected(&start))?.against(EXACT);
        let (name, captured) = figures.extras.remove(0);
        if Some(captured) < figures.baseline.1 {
            figures.baseline = (name, Some(captured));
        }
        Ok(figures)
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

/// The worst of the shapes with 16 slow kernels, and beside it both times of the worst case of each.
pub fn mixed(bench: &Bench) -> Result<Figures> {
    let (count, mut random) = (bench.size(16, 2), fastrand::Rng::with_seed(2));
    let ratio = |figures: &Figures| figures.ours / figures.baseline.1.unwrap_or(f64::NAN);
    let (mut all, mut extras) = (Vec::new(), Vec::new());
    for (name, mut shape) in Shape::all(bench) {
        let steps = shape.steps.len();
        let mut placings = vec![
            Vec::from_iter((0..count).map(|nth| 32 * nth)),
            random.choose_multiple(0..steps, count),
        ];
        // In both shapes that have side nodes, those are the even steps.
        if name.starts_with("side") {
            placings.push(Vec::from_iter(
                (0..count).map(|nth| (nth * steps / count) & !1),
            ));
        }
        let mut cases = Vec::new();
        for slow in placings {
            shape.slow = (slow, bench.size(500, 1) as u32);
            cases.push(shape.against_the_better(bench).context(name)?);
        }
        let worst = cases
            .into_iter()
            .max_by(|a, b| ratio(a).total_cmp(&ratio(b)));
        let worst = worst.context("there are no cases")?;
        extras.push((name, worst.ours));
        extras.extend(worst.baseline.1.map(|time| (worst.baseline.0, time)));
        all.push(worst);
    }
    let worst = all.into_iter().max_by(|a, b| ratio(a).total_cmp(&ratio(b)));
    Ok(Figures {
        extras,
        ..worst.context("there are no shapes")?
    })
}

/// Four wide phases in a loop, written straight into its body or wrapped in a child.
pub fn wide_body(bench: &Bench) -> Result<Figures> {
    let (width, turns) = (bench.size(250, 40), bench.size(10, 2) as u32);
    let (shape, kernels) = (
        Shape::layers(4 * width, width, width),
        Kernels::load(bench)?,
    );
    let start = shape.start();
    let mut contest = Contest::new(Schedule::new(bench, 8, 6), &start);
    for side in [OURS, CHILD] {
        let mut lane = Ours::new(bench, 1, &start)?;
        let mut issue = |q: &mut Queue<'_>| shape.issue(&kernels, q, &mut lane.x[0]);
        let child = (side == CHILD).then(|| Graph::record(&bench.device, &mut issue));
        let child = child.transpose()?;
        let graph = Graph::record(&bench.device, |q| {
            q.repeat(turns, |q, _| match &child {
                Some(child) => q.child(child).map(drop),
                None => issue(q),
            })
        })?;
        contest.replay(side, Until::Done, lane, graph.instantiate()?);
    }
    Ok(contest.run(&shape.expected(&start))?.against(CHILD))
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
