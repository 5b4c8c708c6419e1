//! What a pool is told, and what it tells.

/// How a [`MemoryPool`](crate::MemoryPool) behaves.
#[derive(Clone, Debug)]
#[must_use]
pub struct PoolOptions {
    pub(super) limit: usize,
    pub(super) release_threshold: usize,
    pub(super) free_list: Option<bool>,
    pub(super) shareable: bool,
}

impl Default for PoolOptions {
    fn default() -> Self {
        Self {
            limit: usize::MAX,
            release_threshold: usize::MAX,
            free_list: None,
            shareable: false,
        }
    }
}

impl PoolOptions {
    /// No limit, memory kept for reuse, and the free list on.
    pub fn new() -> Self {
        Self::default()
    }

    /// Refuses to have more than exactly this many bytes in use.
    pub fn limit(mut self, bytes: usize) -> Self {
        self.limit = bytes;
        self
    }

    /// Keeps at most this many unused bytes in the free list, and lets the driver's pool shrink to
    /// this size at each synchronization.
    ///
    /// The free list is also bounded by the pool's peak use, or 16 MiB if that is more. And a new block
    /// evicts old ones, so that all together exceed the peak by at most a quarter, or 16 MiB. One that is
    /// larger than that margin evicts them all.
    ///
    /// So that other code can have the memory, the list never holds more than 1/256 of the device. Dropping
    /// more than that with no allocation in between empties it.
    #[doc(alias = "cudaMemPoolAttrReleaseThreshold")]
    pub fn release_threshold(mut self, bytes: usize) -> Self {
        self.release_threshold = bytes;
        self
    }

    /// Without the free list each buffer is one driver allocation of its exact size, which is what
    /// compute-sanitizer needs. `CUDA_GRAPH_FREE_LIST=0` and `CUDA_GRAPH_CHECK=1` turn it off for
    /// every pool that leaves this alone.
    pub fn free_list(mut self, on: bool) -> Self {
        self.free_list = Some(on);
        self
    }

    /// Lets another process map the pool's buffers; see [`MemoryPool::export`](crate::MemoryPool::export).
    #[cfg(unix)]
    pub fn shareable(mut self, on: bool) -> Self {
        self.shareable = on;
        self
    }
}

/// A pool's figures at one moment.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct PoolStats {
    /// Bytes asked for by live buffers, by those that graphs keep alive, and by arenas.
    pub in_use: usize,
    /// The most that `in_use` has been.
    pub peak: usize,
    /// Bytes that the pool holds of the device's memory, with the pages of its arenas and growing buffers.
    pub reserved: usize,
    /// Blocks in the free list.
    pub free_blocks: usize,
    /// Their size.
    pub free_bytes: usize,
    /// Allocations served from the free list.
    pub hits: u64,
    /// Allocations that went to the driver.
    pub misses: u64,
}
