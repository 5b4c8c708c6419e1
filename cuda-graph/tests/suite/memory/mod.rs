//! Pools, guards, arenas and each kind of buffer, with room to spare and under pressure.

mod arenas;
mod casts;
mod eviction;
mod fits;
mod growing;
mod guards;
mod managed;
pub mod pool;
mod pressure;
mod registered;
mod reuse;
mod scratch;
mod server;
#[cfg(unix)]
mod sharing;
mod sleep;
mod threads;

use cuda_graph::prelude::*;
use cuda_graph::{Arena, GraphOptions, ManagerOptions, PoolOptions, Result, Target};

use crate::rig::Rig;
use crate::support::MIB;

/// The `u32`s in a mebibyte.
const WORDS: usize = MIB / 4;

fn limited(rig: &Rig, mebibytes: usize) -> Result<MemoryPool> {
    MemoryPool::with_options(&rig.device, PoolOptions::new().limit(mebibytes * MIB))
}

/// Adds `value` to the one element of `out`, by way of the last of `len` elements of scratch.
fn add_by_scratch(
    rig: &Rig,
    q: &mut Queue<'_>,
    out: &mut impl Target<u32>,
    len: usize,
    value: u32,
) -> Result<NodeId> {
    let mut scratch = q.scratch(len)?;
    q.fill(&mut scratch, value)?;
    rig.mix(q, out, &scratch.view(len - 1..)?, 1, 0)
}

fn record_in<T>(arena: &Arena, work: impl FnOnce(&mut Queue<'_>) -> Result<T>) -> Result<Graph> {
    let options = GraphOptions::new().arena(arena);
    Ok(Graph::record_with(&arena.device(), options, work)?.0)
}

fn manager_in(arena: &Arena) -> Result<GraphManager<usize>> {
    GraphManager::with_options(&arena.device(), ManagerOptions::new().arena(arena))
}
