//! `rerecord_view`, `rerecord_buffer` and `rerecord_edge`: running a chain again, whose middle node reads other memory.

use std::ops::Range;

use anyhow::Result;
use cuda_graph::GraphManager;

use crate::Bench;
use crate::measure::{Contest, Schedule, timed};
use crate::model::{self, Start};
use crate::ours::{self, OURS, Ours};
use crate::raw::{self, RAW, Raw};
use crate::report::Figures;

/// What differs from one run to the next. The chain works on a lane's first buffer, and the weights are its second.
#[derive(Clone, Copy, PartialEq)]
enum Change {
    /// The view of the weights has another row.
    View,
    /// The weights are a fresh buffer.
    Buffer,
    /// The view is of each half in turn, and a node beside the chain writes the first half.
    Edge,
}

impl Change {
    /// The elements that the middle node reads, of so many.
    fn part(self, len: usize, run: usize) -> Range<usize> {
        match self {
            Self::View => 0..(run + 1) * (len / 8),
            Self::Buffer => 0..len,
            Self::Edge => run % 2 * (len / 2)..(run % 2 + 1) * (len / 2),
        }
    }

    fn expected(self, start: &Start, runs: usize, [before, after]: [usize; 2]) -> Vec<Vec<f32>> {
        let (mut x, mut weights) = (start.0[0].clone(), start.0[1].clone());
        let (len, steps) = (x.len(), |x: &mut [f32], count| {
            x.iter_mut().for_each(|x| *x = model::steps(*x, 1.0, count))
        });
        for run in 0..runs {
            steps(&mut weights[..len / 2], usize::from(self == Self::Edge));
            steps(&mut x, before);
            let fresh = fresh(len, run);
            let read = if self == Self::Buffer {
                &fresh
            } else {
                &weights
            };
            x.iter_mut()
                .zip(&read[self.part(len, run)])
                .for_each(|(x, &weight)| *x = model::step(*x, weight));
            steps(&mut x, after);
        }
        vec![x, weights]
    }
}

/// The contents of a run's fresh buffer.
fn fresh(len: usize, run: usize) -> Vec<f32> {
    vec![100.0 * (run + 1) as f32; len]
}

pub fn view(bench: &Bench) -> Result<Figures> {
    measure(bench, Change::View)
}

pub fn buffer(bench: &Bench) -> Result<Figures> {
    measure(bench, Change::Buffer)
}

pub fn edge(bench: &Bench) -> Result<Figures> {
    measure(bench, Change::Edge)
}

/// Making a fresh buffer is not timed.
fn measure(bench: &Bench, change: Change) -> Result<Figures> {
    let (len, before, after) = (bench.elements(), bench.chain() / 2, (bench.chain() - 1) / 2);
    let (start, schedule) = (Start::new(2, len), Schedule::new(bench, 30, 6));
    let (kernels, raw_kernels) = (ours::Kernels::load(bench)?, raw::Kernels::load()?);
    let graphs = GraphManager::<String>::new(&bench.device)?;
    let raw_fresh = (0..schedule.runs)
        .map(|_| raw::Buffer::device(len))
        .collect::<Result<Vec<_>>>()?;
    let capture = |lane: &Raw, run: usize| {
        let (stream, x) = (&lane.streams[0], &lane.x[0]);
        let weights = if change == Change::Buffer {
            &raw_fresh[run]
        } else {
            &lane.x[1]
        };
        // SAFETY: under a capture nothing runs.
        stream.capture(|| unsafe {
            stream.launch(
                raw_kernels.step_part(weights, len / 2),
                usize::from(change == Change::Edge),
            )?;
            stream.launch(raw_kernels.step(x, 1.0), before)?;
            stream.launch(raw_kernels.weigh_part(x, weights, change.part(len, run)), 1)?;
            stream.launch(raw_kernels.step(x, 1.0), after)
        })
    };
    let mut contest = Contest::new(schedule, &start);

    contest.side(OURS, Ours::new(bench, 1, &start)?, |lane, run| {
        let (stream, [x, weights]) = (&lane.streams[0], lane.x.get_disjoint_mut([0, 1])?);
        let mut own = (change == Change::Buffer)
            .then(|| stream.upload(&fresh(len, run)))
            .transpose()?;
        let weights = own.as_mut().unwrap_or(weights);
        stream.synchronize()?;
        timed(|| {
            graphs.run("chain", stream, |q| {
                if change == Change::Edge {
                    kernels.step_part(q, weights.view_mut(..len / 2)?)?;
                }
                kernels.steps(q, x, before)?;
                kernels.weigh_part(q, x, weights.view(change.part(len, run))?)?;
                kernels.steps(q, x, after)
            })
        })
    });

    let lane = Raw::new(1, &start)?;
    for (run, buffer) in raw_fresh.iter().enumerate() {
        buffer.write(&lane.streams[0], &fresh(len, run))?;
    }
    let exec = capture(&lane, 0)?.instantiate()?;
    contest.side(RAW, lane, move |lane, run| {
        timed(|| {
            exec.update(&capture(lane, run)?)?;
            // SAFETY: it uses the lane's buffers, `raw_fresh` and `raw_kernels`.
            unsafe { exec.launch(&lane.streams[0]) }
        })
    });
    Ok(contest
        .run(&change.expected(&start, schedule.runs, [before, after]))?
        .against(RAW))
}
