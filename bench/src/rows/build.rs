//! `build` and `build_growth`: recording and instantiating a long chain.

use std::iter::repeat_n;
use std::time::Instant;

use anyhow::{Result, ensure};
use cuda_graph::Graph;

use crate::Bench;
use crate::measure::{Contest, Lane, Schedule, Times, median, micros};
use crate::model::{self, Start};
use crate::ours::{self, OURS, Ours};
use crate::raw::{self, RAW, Raw};
use crate::report::Figures;

pub fn build(bench: &Bench) -> Result<Figures> {
    let built = measure(bench, bench.size(10_000, 10), Schedule::new(bench, 15, 1))?;
    let mut figures = built.whole.against(RAW);
    let [ours, raw] = built.uninstantiated.map(median);
    figures.extras = vec![
        ("ours before instantiating", ours),
        ("raw before instantiating", raw),
    ];
    Ok(figures)
}

/// Our share is what we take beyond raw. Most of both times, and most of their noise, is the
/// driver's instantiation, so the share before that is given too.
pub fn growth(bench: &Bench) -> Result<Figures> {
    let shares = |nodes, rounds| {
        let mut schedule = Schedule::new(bench, rounds, 1);
        // A difference needs many more samples than a ratio.
        schedule.patience *= 5;
        let Built {
            whole,
            uninstantiated: [ours, raw],
        } = measure(bench, nodes, schedule)?;
        anyhow::Ok((
            share(&whole.0[0].1, &whole.0[1].1, nodes),
            share(&ours, &raw, nodes),
        ))
    };
    let small = shares(bench.size(10_000, 10), 60)?;
    let large = shares(bench.size(100_000, 100), 15)?;
    Ok(Figures {
        ours: large.0,
        baseline: ("at 10,000", Some(small.0)),
        extras: vec![
            ("before instantiating", large.1),
            ("the same at 10,000", small.1),
        ],
    })
}

/// The median difference for each node. Samples of one round are paired, so that drift cancels.
fn share(ours: &[f64], raw: &[f64], nodes: usize) -> f64 {
    median(ours.iter().zip(raw).map(|(ours, raw)| ours - raw)) / nodes as f64
}

/// The times of ours and then of raw.
struct Built {
    whole: Times,
    uninstantiated: [Vec<f64>; 2],
}

/// Launching each graph to check it, and destroying it, are not timed.
fn measure(bench: &Bench, nodes: usize, schedule: Schedule) -> Result<Built> {
    let start = Start::huge(1, bench.elements());
    let (kernels, raw_kernels) = (ours::Kernels::load(bench)?, raw::Kernels::load()?);
    let (mut recorded, mut added) = (Vec::new(), Vec::new());
    let mut contest = Contest::new(schedule, &start);
    contest.side(OURS, Ours::new(bench, 1, &start)?, |lane, _| {
        let begin = Instant::now();
        let graph = Graph::record(&bench.device, |q| kernels.steps(q, &mut lane.x[0], nodes))?;
        recorded.push(micros(begin.elapsed()));
        let exec = graph.instantiate()?;
        let time = micros(begin.elapsed());
        // The longest chain reaches its fixed point, so its result does not show its length.
        ensure!(
            graph.len() == nodes,
            "the graph has {} nodes, not {nodes}",
            graph.len()
        );
        exec.launch(&lane.streams[0])?;
        lane.synchronize()?;
        drop((exec, graph));
        bench.device.collect()?;
        Ok(time)
    });
    contest.side(RAW, Raw::new(1, &start)?, |lane, _| {
        let begin = Instant::now();
        let graph = raw::Graph::of(repeat_n(raw_kernels.step(&lane.x[0], 1.0), nodes))?;
        added.push(micros(begin.elapsed()));
        let exec = graph.instantiate()?;
        let time = micros(begin.elapsed());
        // SAFETY: it uses the lane's buffer and `raw_kernels`.
        unsafe { exec.launch(&lane.streams[0]) }?;
        lane.synchronize()?;
        Ok(time)
    });
    Ok(Built {
        whole: contest.run(&start.after(|_, x| model::steps(x, 1.0, nodes)))?,
        // The first round only warms up.
        uninstantiated: [recorded.split_off(1), added.split_off(1)],
    })
}
