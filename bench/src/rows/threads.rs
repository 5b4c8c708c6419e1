//! `threads` and `threads_shared`: several threads, each with its own stream.

use std::iter::once;
use std::panic::resume_unwind;
use std::sync::{Barrier, Mutex};
use std::thread;
use std::time::Instant;

use anyhow::Result;
use cuda_graph::{Graph, Stream};

use crate::Bench;
use crate::measure::{Contest, Schedule, micros};
use crate::model::{self, Start};
use crate::ours::{self, OURS, Ours};
use crate::raw::{self, RAW, Raw};
use crate::report::Figures;

const THREADS: usize = 8;

/// Each replays its own graph.
pub fn threads(bench: &Bench) -> Result<Figures> {
    let launches = bench.size(200, 3);
    let (start, schedule) = (
        Start::new(THREADS, bench.elements()),
        Schedule::new(bench, 30, 5),
    );
    let (kernels, raw_kernels) = (ours::Kernels::load(bench)?, raw::Kernels::load()?);
    let (mut lane, raw_lane) = (
        Ours::new(bench, THREADS, &start)?,
        Raw::new(THREADS, &start)?,
    );
    let (mut execs, mut raw_execs) = (Vec::new(), Vec::new());
    for (x, raw_x) in lane.x.iter_mut().zip(&raw_lane.x) {
        execs.push(Graph::record(&bench.device, |q| kernels.step(q, x, 1.0))?.instantiate()?);
        raw_execs.push(raw::Graph::of(once(raw_kernels.step(raw_x, 1.0)))?.instantiate()?);
    }

    let mut contest = Contest::new(schedule, &start);
    contest.side(OURS, lane, |lane, _| {
        together(launches, |i| Ok(execs[i].launch(&lane.streams[i])?))
    });
    contest.side(RAW, raw_lane, |lane, _| {
        // SAFETY: each uses one of the lane's buffers, and `raw_kernels`.
        together(launches, |i| unsafe {
            raw_execs[i].launch(&lane.streams[i])
        })
    });
    let expected = start.after(|_, x| model::steps(x, 1.0, schedule.runs * (1 + launches)));
    Ok(contest.run(&expected)?.against(RAW))
}

/// Each launches eagerly. They all read weights that another stream has loaded, and that the host never waited for.
pub fn shared(bench: &Bench) -> Result<Figures> {
    let (launches, len) = (bench.size(200, 3), bench.elements());
    let (start, schedule) = (Start::new(THREADS, len), Schedule::new(bench, 30, 5));
    let (kernels, raw_kernels) = (ours::Kernels::load(bench)?, raw::Kernels::load()?);
    let (loader, raw_lane, raw_weights) = (
        Stream::new(&bench.device)?,
        Raw::new(THREADS, &start)?,
        raw::Buffer::device(len)?,
    );
    let mut weights = loader.alloc(len)?;
    loader.queue().fill(&mut weights, 1.0)?;
    raw_weights.write(&raw_lane.streams[0], &vec![1.0; len])?;

    let mut contest = Contest::new(schedule, &start);
    contest.side(OURS, Ours::new(bench, THREADS, &start)?, |lane, _| {
        // Each thread takes only its own lock.
        let (streams, x) = (
            &lane.streams,
            Vec::from_iter(lane.x.iter_mut().map(Mutex::new)),
        );
        together(launches, |i| {
            let mut x = x[i].lock().expect("no thread panics");
            Ok(kernels
                .weigh(&mut streams[i].queue(), &mut x, &weights)
                .map(drop)?)
        })
    });
    contest.side(RAW, raw_lane, |lane, _| {
        // SAFETY: each uses one of the lane's buffers, `raw_weights` and `raw_kernels`.
        together(launches, |i| unsafe {
            lane.streams[i].launch(raw_kernels.weigh(&lane.x[i], &raw_weights), 1)
        })
    });
    let expected = start.after(|_, x| model::steps(x, 1.0, schedule.runs * (1 + launches)));
    Ok(contest.run(&expected)?.against(RAW))
}

/// The time from the first thread's start to the last one's end. Each launches once beforehand,
/// since a thread's first CUDA call sets it up.
fn together(launches: usize, launch: impl Fn(usize) -> Result<()> + Sync) -> Result<f64> {
    let ready = Barrier::new(THREADS);
    let work = |thread| -> Result<(Instant, Instant)> {
        let first = launch(thread);
        ready.wait();
        first?;
        let begin = Instant::now();
        (0..launches).try_for_each(|_| launch(thread))?;
        let end = Instant::now();
        Ok((begin, end))
    };
    let spans = thread::scope(|scope| {
        let threads: [_; THREADS] = std::array::from_fn(|i| scope.spawn(move || work(i)));
        threads.map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic)))
    });
    let spans = spans.into_iter().collect::<Result<Vec<_>>>()?;
    let (begin, end) =
        (spans.iter()).fold(spans[0], |all, one| (all.0.min(one.0), all.1.max(one.1)));
    Ok(micros(end - begin))
}
