//! What a pool is told, and what it tells.

/// Options for a [`MemoryPool`](crate::MemoryPool).
#[derive(Clone, Debug)]
#[must_use]
pub struct PoolOptions {
    pub(super) limit: usize,
    pub(super) release_threshold: usize,
    pub(super) free_list: Option<bool>,
    pub(super) shareable: bool,
    /// Whether to do without a pool of the driver's.
    pub(super) is_plain: bool,
}

impl Default for PoolOptions {
    fn default() -> Self {
        Self {
            limit: usize::MAX,
            release_threshold: usize::MAX,
            free_list: None,
            shareable: false,
            is_plain: false,
        }
    }
}

impl PoolOptions {
    /// Returns the defaults: the pool has no limit, keeps unused memory for reuse, and has its free
    /// list on.
    pub fn new() -> Self {
        Self::default()
    }

    /// Limits the memory in use to exactly this many bytes. An allocation that would exceed the
    /// limit fails with [`OutOfMemory`](crate::ErrorKind::OutOfMemory).
    ///
    /// What the pool [holds](crate::PoolStats::reserved) of the device can be more, since the driver takes memory in
    /// blocks of tens of MiB, and freed buffers are cached.
    ///
    /// A graph's scratch counts as it would eagerly: with the most bytes that are in use at one time. As between
    /// buffers, the gaps between temporaries do not count. Buffers that are not scratch count for as long as a
    /// graph uses them.
    pub fn limit(mut self, bytes: usize) -> Self {
        self.limit = bytes;
        self
    }

    /// Keeps at most this many unused bytes in the free list, and lets the driver's pool shrink to
    /// this size at each synchronization.
    ///
    /// The free list is also bounded by the pool's peak use, or by 16 MiB if that is more. A new
    /// block evicts old ones from the list, so that all blocks together exceed the peak by at most
    /// a quarter, or 16 MiB. A new block that is larger than that margin evicts them all.
    ///
    /// So that other code can have the memory, the list never holds more than 1/256 of the device's
    /// memory. Dropping more than that with no allocation in between empties the list.
    #[doc(alias = "cudaMemPoolAttrReleaseThreshold")]
    pub fn release_threshold(mut self, bytes: usize) -> Self {
        self.release_threshold = bytes;
        self
    }

    /// Turns the free list, the pool's cache of dropped blocks, on or off. Without it each buffer
    /// is one driver allocation of its exact size, which is what compute-sanitizer needs.
    /// `CUDA_GRAPH_FREE_LIST=0` turns it off for every pool that does not set this option.
    pub fn free_list(mut self, on: bool) -> Self {
        self.free_list = Some(on);
        self
    }

    /// Lets another process map the pool's buffers; see [`MemoryPool::export`](crate::MemoryPool::export).
    ///
    /// Arenas and growing buffers cannot be shared. [Trimming](crate::MemoryPool::trim) frees such a pool's spare
    /// memory on driver 580, but NVIDIA does not promise that.
    #[cfg(unix)]
    pub fn shareable(mut self, on: bool) -> Self {
        self.shareable = on;
        self
    }
}

/// A snapshot of a pool's statistics.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct PoolStats {
    /// The bytes requested by live buffers, by dropped buffers that graphs keep alive, and by
    /// arenas.
    pub in_use: usize,
    /// The most that `in_use` has been.
    pub peak: usize,
    /// The bytes of device memory that the pool holds, including the pages of its arenas and
    /// growing buffers.
    pub reserved: usize,
    /// The number of blocks in the free list.
    pub free_blocks: usize,
    /// The total size of the blocks in the free list.
    pub free_bytes: usize,
    /// The number of allocations that were served from the free list.
    pub hits: u64,
    /// The number of allocations that went to the driver.
    pub misses: u64,
}
