//! `patch` and `rerecord`: launching a chain in which one argument has changed.

use std::iter::repeat_n;

use anyhow::Result;
use cuda_graph::{Graph, GraphManager, GraphOptions, Queue};

use crate::Bench;
use crate::measure::{Contest, Schedule, timed};
use crate::model::{self, Start};
use crate::ours::{self, OURS, Ours};
use crate::raw::{self, RAW, Raw};
use crate::report::Figures;
use crate::with_cudarc::{CUDARC, Cudarc};

/// A chain of steps that add 1, but for one in the middle.
#[derive(Clone, Copy)]
struct Chain {
    before: usize,
    after: usize,
}

/// What the middle step adds. It differs from one run to the next, across rounds too.
fn argument(run: usize) -> f32 {
    100.0 * (run + 1) as f32
}

impl Chain {
    fn new(bench: &Bench) -> Self {
        let before = bench.chain() / 2;
        Self {
            before,
            after: bench.chain() - before - 1,
        }
    }

    /// Returns the middle node.
    fn issue(
        self,
        kernels: &ours::Kernels,
        q: &mut Queue<'_>,
        x: &mut cuda_graph::DeviceBuffer<f32>,
        a: f32,
    ) -> cuda_graph::Result<cuda_graph::NodeId> {
        kernels.steps(q, x, self.before)?;
        let middle = kernels.step(q, x, a)?;
        kernels.steps(q, x, self.after)?;
        Ok(middle)
    }

    /// What to add, and how many times.
    fn parts(self, a: f32) -> [(f32, usize); 3] {
        [(1.0, self.before), (a, 1), (1.0, self.after)]
    }

    fn expected(self, start: &Start, schedule: Schedule) -> Vec<Vec<f32>> {
        start.after(|_, x| {
            let parts = (0..schedule.runs).flat_map(|run| self.parts(argument(run)));
            parts.fold(x, |x, (a, count)| model::steps(x, a, count))
        })
    }
}

/// Sets the node by its id.
pub fn patch(bench: &Bench) -> Result<Figures> {
    let chain = Chain::new(bench);
    let (start, schedule) = (
        Start::new(1, bench.elements()),
        Schedule::new(bench, 100, 7),
    );
    let (kernels, raw_kernels) = (ours::Kernels::load(bench)?, raw::Kernels::load()?);
    let raw_graph = raw::Graph::new()?;
    let mut contest = Contest::new(schedule, &start);

    let mut lane = Ours::new(bench, 1, &start)?;
    let (graph, node) = Graph::record_with(&bench.device, GraphOptions::new(), |q| {
        chain.issue(&kernels, q, &mut lane.x[0], 1.0)
    })?;
    let exec = graph.instantiate()?;
    contest.side(OURS, lane, move |lane, run| {
        timed(|| {
            // SAFETY: the kernel stays within its buffer whatever it adds.
            unsafe { exec.set_arg(node, 1, argument(run)) }?;
            exec.launch(&lane.streams[0])
        })
    });

    let (lane, raw_kernels) = (Raw::new(1, &start)?, &raw_kernels);
    let node = raw_graph.add_chain(repeat_n(raw_kernels.step(&lane.x[0], 1.0), bench.chain()))?
        [chain.before];
    let exec = raw_graph.instantiate()?;
    contest.side(RAW, lane, move |lane, run| {
        // SAFETY: the node is of `raw_graph`. The exec uses the lane's buffer and `raw_kernels`.
        timed(|| unsafe {
            exec.set(node, raw_kernels.step(&lane.x[0], argument(run)))?;
            exec.launch(&lane.streams[0])
        })
    });
    Ok(contest.run(&chain.expected(&start, schedule))?.against(RAW))
}

/// Runs the code that issues the whole chain again.
pub fn rerecord(bench: &Bench) -> Result<Figures> {
    let chain = Chain::new(bench);
    let (start, schedule) = (Start::new(1, bench.elements()), Schedule::new(bench, 30, 6));
    let (kernels, raw_kernels) = (ours::Kernels::load(bench)?, raw::Kernels::load()?);
    let graphs = GraphManager::<String>::new(&bench.device)?;
    let capture = |lane: &Raw, a| {
        lane.streams[0].capture(|| {
            chain.parts(a).into_iter().try_for_each(|(a, count)| {
                // SAFETY: under a capture nothing runs.
                unsafe { lane.streams[0].launch(raw_kernels.step(&lane.x[0], a), count) }
            })
        })
    };
    let mut contest = Contest::new(schedule, &start);

    contest.side(OURS, Ours::new(bench, 1, &start)?, |lane, run| {
        timed(|| {
            graphs.run("chain", &lane.streams[0], |q| {
                chain.issue(&kernels, q, &mut lane.x[0], argument(run))
            })
        })
    });

    let lane = Raw::new(1, &start)?;
    let exec = capture(&lane, 1.0)?.instantiate()?;
    contest.side(RAW, lane, move |lane, run| {
        timed(|| {
            let graph = capture(lane, argument(run))?;
            exec.update(&graph)?;
            // SAFETY: it uses the lane's buffer and `raw_kernels`.
            unsafe { exec.launch(&lane.streams[0]) }
        })
    });

    if bench.cudarc {
        // cudarc cannot update a graph, so each run replaces the last one's.
        let mut current = None;
        contest.side(CUDARC, Cudarc::untracked(&start)?, move |lane, run| {
            timed(|| {
                let graph = lane.on.capture(|| {
                    (chain.parts(argument(run)).into_iter())
                        .try_for_each(|(a, count)| lane.on.steps(&mut lane.x[0], a, count))
                })?;
                anyhow::Ok(current.insert(graph).launch()?)
            })
        });
    }
    Ok(contest.run(&chain.expected(&start, schedule))?.against(RAW))
}
