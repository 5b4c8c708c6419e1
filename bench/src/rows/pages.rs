//! Memory that changes under a graph: `grow` and `wake`.

use anyhow::Result;
use cuda_graph::{Contents, Graph, GrowingBuffer};
use cuda_graph_sys::cudaMemcpyKind;

use crate::Bench;
use crate::measure::{Contest, Lane, Schedule, timed, timed_until_done};
use crate::model::{self, Start};
use crate::ours::{self, OURS, Ours};
use crate::raw::{self, Pages, RAW, Raw};
use crate::report::Figures;

const PAGE: usize = 2 << 20;
const FLOAT: usize = size_of::<f32>();

/// Grows a buffer by a page, and launches a graph that writes to its start. After the timed part, each side
/// passes that value through the new page.
pub fn grow(bench: &Bench) -> Result<Figures> {
    const CAPACITY: usize = 4 << 30;
    let (start, schedule) = (Start::new(1, 1), Schedule::new(bench, 30, 11));
    let (kernels, raw_kernels) = (ours::Kernels::load(bench)?, raw::Kernels::load()?);
    let mut contest = Contest::new(schedule, &start);

    let lane = Ours::new(bench, 1, &start)?;
    let mut cache = GrowingBuffer::new(bench.device.pool()?, CAPACITY / FLOAT)?;
    cache.grow_to(PAGE / FLOAT)?;
    let graph = Graph::record(&bench.device, |q| {
        kernels.heavy_into(q, &mut cache, &lane.x[0], 1)
    })?;
    let (exec, kernels) = (graph.instantiate()?, &kernels);
    contest.side(OURS, lane, move |lane, _| {
        let stream = &lane.streams[0];
        let time = timed(|| {
            cache
                .grow_to(cache.len() + PAGE / FLOAT)
                .and_then(|()| exec.launch(stream))
        })?;
        let (first, mut last) = cache.split_at_mut(cache.len() - 1)?;
        kernels.heavy_into(&mut stream.queue(), &mut last, &first, 1)?;
        kernels.heavy_into(&mut stream.queue(), &mut lane.x[0], &last, 1)?;
        Ok(time)
    });

    let (lane, mut cache) = (Raw::new(1, &start)?, Pages::reserve(CAPACITY)?);
    cache.grow_by(PAGE)?;
    let (x, raw_kernels) = (lane.x[0].as_ptr(), &raw_kernels);
    let exec = raw::Graph::of([raw_kernels.heavy_into(cache.as_ptr(), x, 1, 1)].into_iter())?
        .instantiate()?;
    // SAFETY: each kernel uses one element of the lane's buffer or of mapped memory.
    contest.side(RAW, lane, move |lane, _| unsafe {
        let stream = &lane.streams[0];
        let time = timed(|| cache.grow_by(PAGE).and_then(|()| exec.launch(stream)))?;
        stream.launch(
            raw_kernels.heavy_into(cache.last(), cache.as_ptr(), 1, 1),
            1,
        )?;
        stream.launch(raw_kernels.heavy_into(x, cache.last(), 1, 1), 1)?;
        Ok(time)
    });
    let expected = start.after(|_, x| model::heavy(x, 3 * schedule.runs as u32));
    Ok(contest.run(&expected)?.against(RAW))
}

/// Brings back a buffer that slept in pinned memory, and launches a graph that reads its last element.
pub fn wake(bench: &Bench) -> Result<Figures> {
    let (bytes, start, schedule) = (
        bench.size(1 << 30, PAGE),
        Start::new(1, 1),
        Schedule::new(bench, 5, 3),
    );
    let (kernels, raw_kernels) = (ours::Kernels::load(bench)?, raw::Kernels::load()?);
    let len = bytes / FLOAT;
    let mut contest = Contest::new(schedule, &start);

    let (mut lane, mut cache) = (
        Ours::new(bench, 1, &start)?,
        GrowingBuffer::new(bench.device.pool()?, len)?,
    );
    cache.grow_to(len)?;
    let graph = Graph::record(&bench.device, |q| {
        kernels.heavy_into(q, &mut lane.x[0], &cache.view(len - 1..)?, 1)
    })?;
    let (exec, kernels) = (graph.instantiate()?, &kernels);
    contest.side(OURS, lane, move |lane, _| {
        let stream = &lane.streams[0];
        kernels.heavy_into(
            &mut stream.queue(),
            &mut cache.view_mut(len - 1..)?,
            &lane.x[0],
            1,
        )?;
        cache.sleep(Contents::Keep)?;
        timed_until_done(lane, || cache.wake().and_then(|()| exec.launch(stream)))
    });

    let (lane, mut cache, on_host) = (
        Raw::new(1, &start)?,
        Pages::reserve(bytes)?,
        raw::Buffer::<f32>::pinned(len)?,
    );
    cache.grow_by(bytes)?;
    let (x, raw_kernels) = (lane.x[0].as_ptr(), &raw_kernels);
    let exec = raw::Graph::of([raw_kernels.heavy_into(x, cache.last(), 1, 1)].into_iter())?
        .instantiate()?;
    // SAFETY: the buffer has memory whenever work on it is issued, and is unmapped only when the lane is idle.
    contest.side(RAW, lane, move |lane, _| unsafe {
        let (stream, direction) = (&lane.streams[0], cudaMemcpyKind::cudaMemcpyDefault);
        stream.launch(raw_kernels.heavy_into(cache.last(), x, 1, 1), 1)?;
        stream.copy(on_host.as_ptr(), cache.as_ptr(), len, direction)?;
        lane.synchronize()?;
        cache.unmap()?;
        timed_until_done(lane, || {
            cache.grow_by(bytes)?;
            stream.copy(cache.as_ptr(), on_host.as_ptr(), len, direction)?;
            exec.launch(stream)
        })
    });
    let expected = start.after(|_, x| model::heavy(x, 2 * schedule.runs as u32));
    Ok(contest.run(&expected)?.against(RAW))
}
