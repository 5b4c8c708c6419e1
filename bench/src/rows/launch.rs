//! The cost of starting work: `replay`, `replay_buffers`, `alternate`, `eager` and `early_launch`.

use std::iter::repeat_n;

use anyhow::{Result, ensure};
use cuda_graph::{DeviceBuffer, Graph, GraphExec};

use super::Until;
use crate::measure::{Contest, Schedule, timed};
use crate::model::{self, Start};
use crate::ours::{self, OURS, Ours};
use crate::raw::{self, Call, RAW, Raw};
use crate::report::Figures;
use crate::with_cudarc::{CUDARC, Cudarc};
use crate::{Bench, EARLY_PTX};

/// Launches a graph of one node.
pub fn replay(bench: &Bench) -> Result<Figures> {
    let (start, schedule) = (
        Start::new(1, bench.elements()),
        Schedule::new(bench, 300, 41),
    );
    let (kernels, raw_kernels) = (ours::Kernels::load(bench)?, raw::Kernels::load()?);
    let mut contest = Contest::new(schedule, &start);

    let mut lane = Ours::new(bench, 1, &start)?;
    let graph = Graph::record(&bench.device, |q| kernels.step(q, &mut lane.x[0], 1.0))?;
    contest.replay(OURS, Until::Returned, lane, graph.instantiate()?);

    let lane = Raw::new(1, &start)?;
    let graph = raw::Graph::of(repeat_n(raw_kernels.step(&lane.x[0], 1.0), 1))?;
    // SAFETY: it uses the lane's buffer and `raw_kernels`.
    unsafe { contest.replay_raw(RAW, Until::Returned, lane, graph.instantiate()?) };

    if bench.cudarc {
        let mut lane = Cudarc::untracked(&start)?;
        let graph = lane.on.capture(|| lane.on.steps(&mut lane.x[0], 1.0, 1))?;
        contest.side(CUDARC, lane, move |_, _| timed(|| graph.launch()));
    }
    let expected = start.after(|_, x| model::steps(x, 1.0, schedule.runs));
    Ok(contest.run(&expected)?.against(RAW))
}

/// A buffer of weights for each node of a chain, on both sides.
struct Weights {
    ours: Vec<DeviceBuffer<f32>>,
    raw: Vec<raw::Buffer<f32>>,
}

impl Weights {
    /// One buffer for each of `values`, filled with it, and as long as the lanes' first.
    fn upload(lane: &Ours, raw_lane: &Raw, values: impl Iterator<Item = f32>) -> Result<Self> {
        let (len, mut ours, mut raw) = (lane.x[0].len(), Vec::new(), Vec::new());
        for (node, value) in values.enumerate() {
            let data = vec![value; len];
            ours.push(lane.streams[0].upload(&data)?);
            raw.push(raw::Buffer::device(len)?);
            raw[node].write(&raw_lane.streams[0], &data)?;
        }
        Ok(Self { ours, raw })
    }

    /// Each side's chain, which applies them all to its lane's first buffer.
    fn chains(
        &self,
        kernels: &ours::Kernels,
        lane: &mut Ours,
        raw_kernels: &raw::Kernels,
        raw_lane: &Raw,
    ) -> Result<(GraphExec, raw::Exec)> {
        let exec = Graph::record(&lane.streams[0].device(), |q| {
            (self.ours.iter())
                .try_for_each(|weights| kernels.weigh(q, &mut lane.x[0], weights).map(drop))
        })?
        .instantiate()?;
        let calls = (self.raw.iter()).map(|weights| raw_kernels.weigh(&raw_lane.x[0], weights));
        Ok((exec, raw::Graph::of(calls)?.instantiate()?))
    }
}

/// Launches a chain in which each node reads weights of its own. Before each launch, a kernel on a
/// second stream reads some of them too.
pub fn replay_buffers(bench: &Bench) -> Result<Figures> {
    let (len, nodes) = (bench.elements(), bench.chain());
    let (start, schedule) = (Start::new(2, len), Schedule::new(bench, 100, 7));
    let (kernels, raw_kernels) = (ours::Kernels::load(bench)?, raw::Kernels::load()?);
    let weight = |node: usize| (node % 13) as f32 - 6.0;
    let read_aside = move |run: usize| (run * 331) % nodes;

    let (mut lane, raw_lane) = (Ours::new(bench, 2, &start)?, Raw::new(2, &start)?);
    let weights = Weights::upload(&lane, &raw_lane, (0..nodes).map(weight))?;
    // Every buffer of weights has been on both streams before the first launch.
    for weights in &weights.ours {
        kernels.weigh(&mut lane.streams[1].queue(), &mut lane.x[1], weights)?;
    }
    let (exec, raw_exec) = weights.chains(&kernels, &mut lane, &raw_kernels, &raw_lane)?;

    let mut contest = Contest::new(schedule, &start);
    contest.side(OURS, lane, |lane, run| {
        kernels.weigh(
            &mut lane.streams[1].queue(),
            &mut lane.x[1],
            &weights.ours[read_aside(run)],
        )?;
        timed(|| exec.launch(&lane.streams[0]))
    });
    contest.side(RAW, raw_lane, |lane, run| {
        let aside = raw_kernels.weigh(&lane.x[1], &weights.raw[read_aside(run)]);
        // SAFETY: both use the lane's buffers, `weights` and `raw_kernels`.
        unsafe {
            lane.streams[1].launch(aside, 1)?;
            timed(|| raw_exec.launch(&lane.streams[0]))
        }
    });
    let expected = start.after(|buffer, x| match buffer {
        0 => (0..schedule.runs * nodes).fold(x, |x, i| model::step(x, weight(i % nodes))),
        _ => (0..schedule.runs).fold(x, |x, run| model::step(x, weight(read_aside(run)))),
    });
    Ok(contest.run(&expected)?.against(RAW))
}

/// Launches a chain in which each node reads weights of its own, on two streams in turn. The time is for each launch.
pub fn alternate(bench: &Bench) -> Result<Figures> {
    const LAUNCHES: usize = 4;
    let (len, nodes) = (bench.elements(), bench.chain());
    let (start, schedule) = (Start::huge(1, len), Schedule::new(bench, 30, 4));
    let (kernels, raw_kernels) = (ours::Kernels::load(bench)?, raw::Kernels::load()?);
    let (mut lane, raw_lane, launched) = (
        Ours::new(bench, 2, &start)?,
        Raw::new(2, &start)?,
        raw::Event::new()?,
    );
    let weights = Weights::upload(&lane, &raw_lane, repeat_n(1.0, nodes))?;
    let (exec, raw_exec) = weights.chains(&kernels, &mut lane, &raw_kernels, &raw_lane)?;

    let mut contest = Contest::new(schedule, &start);
    contest.side(OURS, lane, |lane, _| {
        let mut streams = lane.streams.iter().cycle().take(LAUNCHES);
        Ok(timed(|| streams.try_for_each(|stream| exec.launch(stream)))? / LAUNCHES as f64)
    });
    contest.side(RAW, raw_lane, |lane, _| {
        let launch = |stream: &raw::Stream| {
            stream.wait(&launched)?;
            // SAFETY: it uses the lane's buffer, `weights` and `raw_kernels`.
            unsafe { raw_exec.launch(stream) }?;
            stream.record(&launched)
        };
        Ok(timed(|| {
            lane.streams
                .iter()
                .cycle()
                .take(LAUNCHES)
                .try_for_each(launch)
        })? / LAUNCHES as f64)
    });
    let expected = start.after(|_, x| model::steps(x, 1.0, schedule.runs * LAUNCHES * nodes));
    Ok(contest.run(&expected)?.against(RAW))
}

/// Launches a chain of kernels one by one.
pub fn eager(bench: &Bench) -> Result<Figures> {
    let count = bench.chain();
    // Many short turns, since the host's speed drifts by far more than the sides differ.
    let (start, schedule) = (
        Start::new(1, bench.elements()),
        Schedule::new(bench, 300, 2),
    );
    let (kernels, raw_kernels) = (ours::Kernels::load(bench)?, raw::Kernels::load()?);
    let mut contest = Contest::new(schedule, &start);
    contest.side(OURS, Ours::new(bench, 1, &start)?, |lane, _| {
        timed(|| kernels.steps(&mut lane.streams[0].queue(), &mut lane.x[0], count))
    });
    contest.side(RAW, Raw::new(1, &start)?, |lane, _| {
        // SAFETY: it uses the lane's buffer and `raw_kernels`.
        timed(|| unsafe { lane.streams[0].launch(raw_kernels.step(&lane.x[0], 1.0), count) })
    });
    if bench.cudarc {
        contest.side(CUDARC, Cudarc::as_it_comes(&start)?, |lane, _| {
            timed(|| lane.on.steps(&mut lane.x[0], 1.0, count))
        });
    }
    let expected = start.after(|_, x| model::steps(x, 1.0, schedule.runs * count));
    Ok(contest.run(&expected)?.against(RAW))
}

/// Replays a chain of kernels that may each start before the last has ended.
pub fn early_launch(bench: &Bench) -> Result<Figures> {
    const PLAIN: &str = "plain replay";
    ensure!(
        bench.device.compute_capability() >= (9, 0),
        "programmatic launch needs compute capability 9.0"
    );
    let count = bench.chain();
    let (start, schedule) = (Start::new(1, bench.elements()), Schedule::new(bench, 30, 5));
    let (raw_kernels, raw_early) = (raw::Kernels::load()?, raw::Library::load(EARLY_PTX)?);
    let mut contest = Contest::new(schedule, &start);

    let mut lane = Ours::new(bench, 1, &start)?;
    let kernel = ours::load(bench, EARLY_PTX)?.kernel("step_early")?;
    let (config, n) = ours::shape(bench.elements());
    let graph = Graph::record(&bench.device, |q| {
        for _ in 0..count {
            // SAFETY: every thread waits for the kernel before, and then writes its element of `x`.
            unsafe {
                q.launch(
                    &kernel,
                    config.programmatic(true),
                    (&mut lane.x[0], 1f32, n),
                )
            }?;
        }
        Ok(())
    })?;
    contest.replay(OURS, Until::Done, lane, graph.instantiate()?);

    let lane = Raw::new(1, &start)?;
    let graph = raw::Graph::of(repeat_n(raw_kernels.step(&lane.x[0], 1.0), count))?;
    // SAFETY: it uses the lane's buffer and `raw_kernels`.
    unsafe { contest.replay_raw(PLAIN, Until::Done, lane, graph.instantiate()?) };

    let (lane, graph) = (Raw::new(1, &start)?, raw::Graph::new()?);
    let call = Call::step(raw_early.kernel(c"step_early")?, &lane.x[0], 1.0);
    graph.add_programmatic_chain(repeat_n(call, count))?;
    // SAFETY: it uses the lane's buffer and `raw_early`.
    unsafe {
        contest.replay_raw(
            "raw programmatic edges",
            Until::Done,
            lane,
            graph.instantiate()?,
        )
    };

    let expected = start.after(|_, x| model::steps(x, 1.0, schedule.runs * count));
    Ok(contest.run(&expected)?.against(PLAIN))
}
