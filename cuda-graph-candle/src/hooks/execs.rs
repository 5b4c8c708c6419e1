//! Issuing chunks, as graphs where that pays.

use std::hash::{Hash, Hasher};

use cuda_graph::{Graph, GraphExec, GraphOptions, NodeId, Queue, Result, Stream};
use lru::LruCache;
use rustc_hash::{FxBuildHasher, FxHasher};

use super::chunk::Chunk;
use crate::TracedStats;

/// A shorter chunk is quicker to launch kernel by kernel.
const SHORTEST_GRAPH: usize = 4;

/// The most launches in all the chunks that are remembered. One step of a large model has a few thousand.
const MOST_LAUNCHES: usize = 1 << 16;

/// Where in its call a chunk starts, its length, and a hash of its kernels. Chunks that collide are still right, since
/// each launch is compared.
type Key = (usize, usize, u64);

struct Kept {
    exec: GraphExec,
    nodes: Vec<NodeId>,
    /// What the exec does now.
    chunk: Chunk,
}

pub(super) struct Execs {
    /// A chunk that has come only once has `None`, so that shapes which never return cost no graph.
    known: LruCache<Key, Option<Kept>, FxBuildHasher>,
    launches: usize,
}

impl Execs {
    pub(super) fn new() -> Self {
        Self {
            known: LruCache::unbounded_with_hasher(FxBuildHasher),
            launches: 0,
        }
    }

    /// Issues `chunk`, which starts at this `position` in its call, and leaves other contents in it.
    ///
    /// # Safety
    /// Each launch is one that the program has asked for, and its kernel is still loaded.
    pub(super) unsafe fn issue(
        &mut self,
        position: usize,
        chunk: &mut Chunk,
        stream: &Stream,
        stats: &mut TracedStats,
    ) -> Result<()> {
        stats.kernels += chunk.len() as u64;
        if chunk.len() >= SHORTEST_GRAPH {
            // SAFETY: the caller's promise.
            match unsafe { self.launch_as_graph(position, chunk, stream, stats) } {
                Ok(true) => return Ok(()),
                Ok(false) => {}
                // The GPU may be too full for a graph. Any fault of a launch's own shows again below.
                Err(error) => log::debug!("a chunk runs without a graph: {error}"),
            }
        }
        stats.kernels_outside_graphs += chunk.len() as u64;
        // SAFETY: the caller's promise.
        unsafe { launch_in_order(chunk, &mut stream.queue()) }.map(drop)
    }

    /// Says whether it did.
    ///
    /// # Safety
    /// As for [`issue`](Self::issue).
    unsafe fn launch_as_graph(
        &mut self,
        position: usize,
        chunk: &mut Chunk,
        stream: &Stream,
        stats: &mut TracedStats,
    ) -> Result<bool> {
        let mut kernels = FxHasher::default();
        for launch in chunk.iter() {
            launch.kernel.as_raw().hash(&mut kernels);
        }
        let key = (position, chunk.len(), kernels.finish());
        let Some(place) = self.known.get_mut(&key) else {
            self.remember(key);
            return Ok(false);
        };
        // SAFETY: the caller's promise.
        let mut kept = unsafe {
            let mut patch = |kept: &Kept| kept.patch(chunk, stats).is_ok();
            match place.take().filter(&mut patch) {
                Some(kept) => kept,
                None => Kept::build(chunk, stream).inspect(|_| stats.builds += 1)?,
            }
        };
        kept.exec.launch(stream)?;
        stats.graph_launches += 1;
        std::mem::swap(&mut kept.chunk, chunk);
        *place = Some(kept);
        Ok(true)
    }

    fn remember(&mut self, key @ (_, len, _): Key) {
        self.known.put(key, None);
        self.launches += len;
        while self.launches > MOST_LAUNCHES
            && let Some(((_, len, _), _)) = self.known.pop_lru()
        {
            self.launches -= len;
        }
    }
}

impl Kept {
    /// # Safety
    /// As for [`Execs::issue`].
    unsafe fn build(chunk: &Chunk, stream: &Stream) -> Result<Self> {
        let options = GraphOptions::new().exact(true);
        // SAFETY: the caller's promise.
        let record = |q: &mut Queue<'_>| unsafe { launch_in_order(chunk, q) };
        let (graph, nodes) = Graph::record_with(&stream.device(), options, record)?;
        Ok(Self {
            exec: graph.instantiate()?,
            nodes,
            chunk: Chunk::default(),
        })
    }

    /// Sets the nodes whose launches differ from those of `chunk`, which is as long.
    ///
    /// # Safety
    /// As for [`Execs::issue`].
    unsafe fn patch(&self, chunk: &Chunk, stats: &mut TracedStats) -> Result<()> {
        let mut changes = Vec::with_capacity(chunk.len());
        for ((old, new), &node) in self.chunk.iter().zip(chunk.iter()).zip(&self.nodes) {
            if old != new {
                changes.push((node, new.kernel, *new.config, new.arguments()));
            }
        }
        stats.patches += changes.len() as u64;
        // SAFETY: the caller's promise.
        unsafe { self.exec.set_launches(&changes) }
    }
}

/// # Safety
/// As for [`Execs::issue`].
unsafe fn launch_in_order(chunk: &Chunk, q: &mut Queue<'_>) -> Result<Vec<NodeId>> {
    let mut nodes: Vec<NodeId> = Vec::with_capacity(chunk.len());
    for launch in chunk.iter() {
        let q = q.after(nodes.last().copied().as_slice());
        // SAFETY: the caller's promise.
        nodes.push(unsafe { q.launch(launch.kernel, *launch.config, launch.arguments()) }?);
    }
    Ok(nodes)
}
