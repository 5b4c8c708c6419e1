//! What a wrapped function is told.

/// Options for a [`Graphed`](crate::Graphed).
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(crate) capacity: usize,
    pub(crate) memory_limit: usize,
    pub(crate) eager_fallback: bool,
    pub(crate) import: bool,
    pub(crate) fuse: bool,
    pub(crate) small_products: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            capacity: 64,
            memory_limit: usize::MAX,
            eager_fallback: true,
            import: true,
            fuse: true,
            small_products: false,
        }
    }
}

impl Options {
    /// Returns the defaults: up to 64 graphs are kept, and a function that cannot be a graph runs without one.
    pub fn new() -> Self {
        Self::default()
    }

    /// Keeps at most this many graphs, one for each combination of input shapes and types.
    ///
    /// When that many are kept, other shapes run without a graph. They evict the least recently used one only once they
    /// have come 16 times since its last use.
    pub fn capacity(mut self, graphs: usize) -> Self {
        self.capacity = graphs;
        self
    }

    /// Keeps the wrapper's device memory between calls, which is [`Stats::bytes`](crate::Stats::bytes), within this
    /// many bytes. Shapes whose graph would not fit by itself are [refused](crate::NotGraphable::TooLarge).
    ///
    /// The limit does not cover the weights, the results, or the temporaries of a call that runs without a graph.
    pub fn memory_limit(mut self, bytes: usize) -> Self {
        self.memory_limit = bytes;
        self
    }

    /// With `false`, once some shapes are known [not to get a graph](crate::NotGraphable), each later call with them
    /// is an error, and none of its work runs.
    pub fn eager_fallback(mut self, on: bool) -> Self {
        self.eager_fallback = on;
        self
    }

    /// With `false`, a graph is candle's own kernels in one chain, for debugging.
    ///
    /// By default, operations of candle's, cuBLAS's and cuDNN's that share no tensor run at the same time. All other
    /// kernels keep their order.
    pub fn import(mut self, on: bool) -> Self {
        self.import = on;
        self
    }

    /// With `false`, a graph keeps candle's own kernels, and nothing is compiled.
    ///
    /// By default they are replaced with fused kernels that are generated for the graph's exact sizes, and give the same bits.
    /// Fusion covers element-wise operations, casts, copies, indexing, rotary embeddings, norms, softmax and reductions, in
    /// f32, f16 and bf16. If there is no NVRTC, or a later candle changes one of its kernels, that only costs speed.
    pub fn fuse(mut self, on: bool) -> Self {
        self.fuse = on;
        self
    }

    /// Lets fusion replace matrix products of up to 16 rows too, such as a decoder's, where its kernel is faster than cuBLAS's.
    ///
    /// Those kernels add in another order, so the last bits of the results differ from plain candle's. They also differ
    /// between the calls before and after a graph has been fused, and may differ from one process to the next.
    pub fn small_products(mut self, on: bool) -> Self {
        self.small_products = on;
        self
    }
}
