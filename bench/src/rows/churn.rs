//! `churn`: the memory that is reserved when the host runs far ahead of the GPU.

use anyhow::{Result, ensure};
use cuda_graph::MemoryPool;

use crate::Bench;
use crate::measure::Lane;
use crate::model::{self, Start};
use crate::ours::{self, Ours};
use crate::raw::{self, RAW, Raw};
use crate::report::Figures;

/// Each side allocates one buffer at a time, passes a value through it with a slow kernel, and frees it.
/// Neither pool gives memory back, so what it holds at the end is the most that it held.
pub fn churn(bench: &Bench) -> Result<Figures> {
    let (count, rounds) = (bench.size(300, 5), bench.size(500_000, 2) as u32);
    let unit = bench.size(1 << 20, 1 << 10) / size_of::<f32>();
    let mut random = fastrand::Rng::with_seed(1);
    let lengths: Vec<_> = (0..count).map(|_| random.usize(1..=64) * unit).collect();
    let start = Start::new(1, 1);
    let expected = start.after(|_, x| model::heavy(x, count as u32 * (rounds + 1)));

    let (kernels, pool) = (ours::Kernels::load(bench)?, MemoryPool::new(&bench.device)?);
    let mut lane = Ours::new(bench, 1, &start)?;
    lane.reset(&start)?;
    let (stream, x) = (&lane.streams[0], &mut lane.x[0]);
    for &len in &lengths {
        let mut block = pool.alloc(stream, len)?;
        kernels.heavy_into(&mut stream.queue(), &mut block, x, rounds)?;
        kernels.heavy_into(&mut stream.queue(), x, &block, 1)?;
    }
    let ours = pool.stats()?.reserved;
    ensure!(lane.read()? == expected, "our result is wrong");

    let (kernels, mut lane) = (raw::Kernels::load()?, Raw::new(1, &start)?);
    lane.reset(&start)?;
    raw::keep_pool_memory()?;
    raw::trim_pool()?;
    let (stream, x) = (&lane.streams[0], lane.x[0].as_ptr());
    for &len in &lengths {
        // SAFETY: both have an element, and the block is freed after the kernels.
        stream.with_block(len, |block| unsafe {
            stream.launch(kernels.heavy_into(block, x, rounds, 1), 1)?;
            stream.launch(kernels.heavy_into(x, block, 1, 1), 1)
        })?;
    }
    let theirs = raw::pool_reserved()?;
    ensure!(lane.read()? == expected, "the raw result is wrong");
    Ok(Figures {
        ours: ours as f64,
        baseline: (RAW, Some(theirs as f64)),
        extras: Vec::new(),
    })
}
