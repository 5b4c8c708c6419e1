//! [`Arena`].

use std::fmt;
use std::sync::{Arc, Mutex};

use super::MemoryPool;
use crate::device::{Device, MemoryKind, Resource};
use crate::error::Result;
use crate::runtime::{forked, lock};

/// Memory for the [scratch](crate::Queue::scratch) of graphs that do not need to run at once.
///
/// Graphs that share an arena share its bytes, so their launches are ordered one after another. It
/// grows by blocks and never moves; record the largest graph first, and the rest fit inside its
/// block. Clones are the same arena, and each graph keeps the blocks that it uses. When it grows, it
/// lets go of smaller blocks that no graph uses.
///
/// ```
/// # use cuda_graph::{prelude::*, Arena, GraphOptions};
/// # cuda_graph_sim::init();
/// # let device = Device::new(0)?;
/// let arena = Arena::new(device.pool()?);
/// for batch in [64, 8, 1] {
///     Graph::record_with(&device, GraphOptions::new().arena(&arena), |q| {
///         let mut hidden = q.scratch::<f32>(batch * 1024)?;
///         q.fill(&mut hidden, 0.0)
///     })?;
/// }
/// assert_eq!(arena.bytes(), 64 * 1024 * 4);
/// # Ok::<(), cuda_graph::Error>(())
/// ```
#[derive(Clone)]
pub struct Arena(Arc<(MemoryPool, Mutex<Vec<Arc<Resource>>>)>);

impl Arena {
    /// An empty arena that takes its blocks from `pool`.
    pub fn new(pool: &MemoryPool) -> Self {
        Self(Arc::new((pool.clone(), Mutex::default())))
    }

    /// Its device.
    pub fn device(&self) -> Device {
        self.pool().device()
    }

    /// The size of all its blocks.
    pub fn bytes(&self) -> usize {
        if forked() {
            0
        } else {
            lock(&self.0.1).iter().map(|block| block.bytes).sum()
        }
    }

    pub(crate) fn pool(&self) -> &MemoryPool {
        &self.0.0
    }

    pub(crate) fn blocks(&self) -> Vec<Arc<Resource>> {
        lock(&self.0.1).clone()
    }

    pub(crate) fn grow(&self, bytes: usize) -> Result<Arc<Resource>> {
        let block = self
            .pool()
            .allocate(self.device().service()?, bytes, MemoryKind::Arena)?;
        block.set_name("scratch arena");
        lock(&self.0.1).push(block.clone());
        Ok(block)
    }

    /// Lets go of the blocks that no graph uses, except the largest.
    pub(crate) fn shed(&self) {
        let mut blocks = lock(&self.0.1);
        let largest = blocks.iter().map(|block| block.bytes).max().unwrap_or(0);
        let unused: Vec<_> = blocks
            .extract_if(.., |block| {
                Arc::strong_count(block) == 1 && block.bytes < largest
            })
            .collect();
        drop(blocks);
        drop(unused);
    }
}

impl fmt::Debug for Arena {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Arena")
            .field("device", &self.device())
            .field("bytes", &self.bytes())
            .finish()
    }
}
