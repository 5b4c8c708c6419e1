//! `pool`: allocating and freeing 1 MiB.

use std::hint::black_box;

use anyhow::Result;

use crate::Bench;
use crate::measure::{Contest, Schedule, timed};
use crate::model::{self, Start};
use crate::ours::{self, OURS, Ours};
use crate::raw::{self, RAW, Raw};
use crate::report::Figures;
use crate::with_cudarc::{CUDARC, Cudarc};

const BLOCK: usize = (1 << 20) / size_of::<f32>();

/// After the timed pairs, each side passes its buffer through one more block, to show that what it
/// hands out is usable.
pub fn pool(bench: &Bench) -> Result<Figures> {
    let (start, schedule) = (Start::new(1, BLOCK), Schedule::new(bench, 30, 6));
    let (kernels, raw_kernels) = (ours::Kernels::load(bench)?, raw::Kernels::load()?);
    let pairs = bench.size(1000, 3);
    raw::keep_pool_memory()?;
    let mut contest = Contest::new(schedule, &start);

    contest.side(OURS, Ours::new(bench, 1, &start)?, |lane, _| {
        let (stream, x) = (&lane.streams[0], &mut lane.x[0]);
        let time = each(pairs, || Ok(stream.alloc::<f32>(BLOCK)?))?;
        let mut block = stream.alloc(BLOCK)?;
        kernels.heavy_into(&mut stream.queue(), &mut block, x, 1)?;
        kernels.heavy_into(&mut stream.queue(), x, &block, 1)?;
        Ok(time)
    });
    contest.side(RAW, Raw::new(1, &start)?, |lane, _| {
        let (stream, x) = (&lane.streams[0], lane.x[0].as_ptr());
        let time = each(pairs, || stream.with_block(BLOCK, |_| Ok(())))?;
        // SAFETY: both have `BLOCK` elements, and the block is freed after the kernels.
        stream.with_block(BLOCK, |block| unsafe {
            stream.launch(raw_kernels.heavy_into(block, x, 1, BLOCK), 1)?;
            stream.launch(raw_kernels.heavy_into(x, block, 1, BLOCK), 1)
        })?;
        Ok(time)
    });
    if bench.cudarc {
        contest.side(CUDARC, Cudarc::untracked(&start)?, |Cudarc { on, x }, _| {
            // SAFETY: no block is read before it is written.
            let alloc = || Ok(unsafe { on.stream.alloc::<f32>(BLOCK) }?);
            let time = each(pairs, alloc)?;
            let mut block = alloc()?;
            on.heavy_into(&mut block, &x[0], 1)?;
            on.heavy_into(&mut x[0], &block, 1)?;
            Ok(time)
        });
    }
    let expected = start.after(|_, x| model::heavy(x, 2 * schedule.runs as u32));
    Ok(contest.run(&expected)?.against(RAW))
}

/// The mean time to call `alloc` and drop what it gives. One pair is too short for the clock.
fn each<T>(pairs: usize, alloc: impl Fn() -> Result<T>) -> Result<f64> {
    let all = timed(|| (0..pairs).try_for_each(|_| alloc().map(|block| drop(black_box(block)))))?;
    Ok(all / pairs as f64)
}
