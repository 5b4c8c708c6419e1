//! What an import costs, in time and in memory.

use std::time::Instant;

use anyhow::Result;
use candle_core::{Device, Tensor};
use cuda_graph::{Arena, Graph, GraphOptions, ImportOptions, ImportReport};

use crate::models::{self, Model};
use crate::{by_hand, median};

const ROUNDS: usize = 15;

fn import(
    device: &Device,
    arena: &Arena,
    work: impl Fn() -> candle_core::Result<()>,
) -> Result<(Graph, ImportReport)> {
    let options = ImportOptions::new()
        .graph(GraphOptions::new().arena(arena))
        .overlap(true);
    let stream = device.as_cuda_device()?.cuda_stream();
    // SAFETY: the graph is never launched.
    Ok(unsafe { Graph::import_cudarc(options, &stream, (), |_, ()| Ok(work()?)) }?)
}

fn new_arena() -> Result<Arena> {
    Ok(Arena::new(cuda_graph::Device::new(0)?.pool()?))
}

/// The median microseconds to import and instantiate a call, and for cudarc to capture and instantiate it.
pub fn time<const N: usize>(model: &Model<N>, inputs: &[Tensor; N]) -> Result<[f64; 2]> {
    let device = inputs[0].device();
    let cuda = device.as_cuda_device()?;
    let _cache = cuda.enable_cuda_graph_htod_cache();
    let output = model(inputs.each_ref())?;
    let work = || output.slice_set(&model(inputs.each_ref())?, 0, 0);
    let mut times = [Vec::new(), Vec::new()];
    for round in 0..ROUNDS {
        device.synchronize()?;
        let start = Instant::now();
        let (graph, report) = import(device, &new_arena()?, work)?;
        let _exec = graph.instantiate()?;
        times[0].push(start.elapsed().as_secs_f64() * 1e6);
        let start = Instant::now();
        let _theirs = by_hand::capture(cuda, work)?;
        times[1].push(start.elapsed().as_secs_f64() * 1e6);
        if round == 0 {
            println!("# the decoder's step: {report}");
        }
    }
    Ok(times.map(|mut times| median(&mut times)))
}

/// The KiB of one arena after 32 shapes of MiniLM have been imported, smallest first, and the most that the
/// largest had allocated at once.
pub fn memory(minilm: &Model<3>, device: &Device) -> Result<[f64; 2]> {
    let mut shapes: Vec<_> = (1..=8)
        .flat_map(|batch| [16, 32, 48, 64].map(|len| (batch, len)))
        .collect();
    shapes.sort_by_key(|(batch, len)| batch * len);
    let (arena, _cache) = (
        new_arena()?,
        device.as_cuda_device()?.enable_cuda_graph_htod_cache(),
    );
    let (mut graphs, mut peak) = (Vec::new(), 0);
    for shape in shapes {
        let inputs = models::minilm_inputs(shape, device)?;
        let output = minilm(inputs.each_ref())?;
        let (graph, report) = import(device, &arena, || {
            output.slice_set(&minilm(inputs.each_ref())?, 0, 0)
        })?;
        if [(1, 16), (8, 64)].contains(&shape) {
            println!("# MiniLM at {shape:?}: {report}");
        }
        graphs.push(graph.instantiate()?);
        peak = report.peak_live_bytes;
    }
    Ok([arena.bytes(), peak].map(|bytes| bytes as f64 / 1024.0))
}
