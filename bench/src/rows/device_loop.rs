//! `device_loop`: three steps and a countdown, repeated until the count is zero.

use anyhow::Result;
use cuda_graph::Condition;
use cuda_graph::prelude::*;
use cuda_graph_sys::cudaMemcpyKind;

use crate::measure::{Contest, Schedule, timed, timed_until_done};
use crate::model::{self, Start};
use crate::ours::{self, OURS, Ours};
use crate::raw::{self, Buffer, Call, Raw};
use crate::report::Figures;
use crate::{Bench, TURNS_PTX};

const STEPS: usize = 3;
const HOST_LOOP: &str = "host loop";

/// Every side's time includes uploading the count.
pub fn device_loop(bench: &Bench) -> Result<Figures> {
    let turns = bench.size(1000, 4);
    let (start, schedule) = (
        Start::huge(1, bench.elements()),
        Schedule::new(bench, 10, 4),
    );
    let raw_loops = RawLoops::new(turns as u32)?;
    let mut contest = Contest::new(schedule, &start);
    for (name, kernel_sets) in [(OURS, false), ("ours with a kernel-set condition", true)] {
        let mut lane = Ours::new(bench, 1, &start)?;
        let count = PinnedBuffer::from_slice(&bench.device, &[turns as u32])?;
        let mut left = lane.streams[0].alloc(1)?;
        let exec = record(bench, &mut lane.x[0], &mut left, kernel_sets)?.instantiate()?;
        contest.side(name, lane, move |lane, _| {
            timed_until_done(lane, || {
                lane.streams[0].queue().copy(&count, &mut left)?;
                exec.launch(&lane.streams[0])
            })
        });
    }
    raw_loops.on_host(&mut contest, Raw::new(1, &start)?)?;
    raw_loops.on_device(&mut contest, Raw::new(1, &start)?)?;
    let expected = start.after(|_, x| model::steps(x, 1.0, schedule.runs * turns * STEPS));
    Ok(contest.run(&expected)?.against(HOST_LOOP))
}

/// A loop that tests `left`, or else a condition that its countdown sets.
fn record(
    bench: &Bench,
    x: &mut DeviceBuffer<f32>,
    left: &mut DeviceBuffer<u32>,
    kernel_sets: bool,
) -> cuda_graph::Result<Graph> {
    let kernels = ours::Kernels::load(bench)?;
    if !kernel_sets {
        return Graph::record(&bench.device, |q| {
            q.while_loop(Condition::from(&*left), None, |q| {
                kernels.steps(q, x, STEPS)?;
                kernels.decrement(q, left)
            })
        });
    }
    let kernel = ours::load(bench, TURNS_PTX)?.kernel("subtract_and_test")?;
    Graph::record(&bench.device, |q| {
        q.with_condition(|q, again| {
            let mut subtract = |q: &mut Queue<'_>, by: u32| {
                // SAFETY: one thread writes the one element of `left`, and sets the condition.
                unsafe { q.launch(&kernel, LaunchConfig::new(1, 1), (&mut *left, by, again)) }
            };
            subtract(q, 0)?;
            q.while_loop(again, None, |q| {
                kernels.steps(q, x, STEPS)?;
                subtract(q, 1)
            })
        })
    })
}

/// What the two raw sides share.
struct RawLoops {
    turns: u32,
    left: Buffer<u32>,
    on_host: Buffer<u32>,
    kernels: raw::Kernels,
    library: raw::Library,
}

impl RawLoops {
    fn new(turns: u32) -> Result<Self> {
        Ok(Self {
            turns,
            left: Buffer::device(1)?,
            on_host: Buffer::pinned(1)?,
            kernels: raw::Kernels::load()?,
            library: raw::Library::load(TURNS_PTX)?,
        })
    }

    /// # Safety
    ///
    /// No work that uses the count is running.
    unsafe fn upload_count(&self, stream: &raw::Stream) -> Result<()> {
        let kind = cudaMemcpyKind::cudaMemcpyHostToDevice;
        // SAFETY: each buffer has one element, and `on_host` is pinned and idle.
        unsafe {
            self.on_host.as_ptr().write(self.turns);
            stream.copy(self.left.as_ptr(), self.on_host.as_ptr(), 1, kind)
        }
    }

    /// Launches the body as a graph, and reads the count back after each turn.
    fn on_host<'a>(&'a self, contest: &mut Contest<'a>, lane: Raw) -> Result<()> {
        let (stream, kind) = (&lane.streams[0], cudaMemcpyKind::cudaMemcpyDeviceToHost);
        // SAFETY: under a capture nothing runs.
        let body = stream.capture(|| unsafe {
            stream.launch(self.kernels.step(&lane.x[0], 1.0), STEPS)?;
            stream.launch(self.kernels.decrement(&self.left), 1)?;
            stream.copy(self.on_host.as_ptr(), self.left.as_ptr(), 1, kind)
        })?;
        let exec = body.instantiate()?;
        contest.side(HOST_LOOP, lane, move |lane, _| {
            let stream = &lane.streams[0];
            // SAFETY: the exec uses the lane's buffer and `self`. The stream is idle at the start,
            // and whenever the count is read.
            timed(|| unsafe {
                self.upload_count(stream)?;
                loop {
                    exec.launch(stream)?;
                    stream.synchronize()?;
                    if self.on_host.as_ptr().read() == 0 {
                        return anyhow::Ok(());
                    }
                }
            })
        });
        Ok(())
    }

    fn on_device<'a>(&'a self, contest: &mut Contest<'a>, lane: Raw) -> Result<()> {
        let (stream, graph) = (&lane.streams[0], raw::Graph::new()?);
        let kernel = self.library.kernel(c"subtract_and_test")?;
        // SAFETY: under a capture nothing runs.
        graph.add_while(stream, |again| unsafe {
            stream.launch(self.kernels.step(&lane.x[0], 1.0), STEPS)?;
            stream.launch(
                Call::new(kernel, 1, [self.left.as_ptr() as u64, 1, again, 0]),
                1,
            )
        })?;
        let exec = graph.instantiate()?;
        contest.side("raw while node", lane, move |lane, _| {
            // The graph owns the condition's handle, so it stays for as long as the exec.
            let _ = &graph;
            // SAFETY: the exec uses the lane's buffer and `self`, and the stream is idle.
            timed_until_done(lane, || unsafe {
                self.upload_count(&lane.streams[0])?;
                exec.launch(&lane.streams[0])
            })
        });
        Ok(())
    }
}
