//! What a [`Traced`](super::Traced) has done.

use std::fmt;

/// What a [`Traced`](crate::Traced) has done so far. A call's work is cut into *chunks* of up to 128 operations,
/// and each chunk that has come before is launched as a graph. A wrapper's first call records nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TracedStats {
    /// The number of calls.
    pub calls: u64,
    /// The number of kernels that were recorded.
    pub kernels: u64,
    /// How many of those were launched one by one, because their chunk was new or short.
    pub kernels_outside_graphs: u64,
    /// How many of the recorded kernels were faster ones in place of candle's norms and softmax.
    /// One that keeps its size for eight calls gets such a kernel, which gives the same bits, if NVRTC is installed.
    pub kernels_replaced: u64,
    /// The number of times that a graph was launched.
    pub graph_launches: u64,
    /// The number of kernels in a graph that were changed, because an address, a size or a value differed.
    pub patches: u64,
    /// The number of graphs that were built. It stops rising once the model has run at all its sizes.
    pub builds: u64,
    /// The number of chunks that were cut short by something that cannot be recorded, such as a download, random
    /// numbers, cuDNN, or a new allocation from the driver.
    pub flushes: u64,
    /// The number of matrix products whose arguments were new, so that cuBLAS had to choose their kernels.
    pub products_captured: u64,
    /// How often work was found that another library had issued by itself. Such work is slower to record.
    pub unhooked_operations: u64,
    /// The GPU memory that the wrapper holds for tensors of up to 32 MiB, including the ones that are in use.
    /// Calls that are running are not counted.
    ///
    /// The wrapper gives back large pieces that 32 calls in a row have not needed. It gives back all that is spare when
    /// it is dropped, and when candle finds the GPU full.
    pub bytes: usize,
    /// Why a call on a GPU used no graphs, the last time that one did not.
    pub without_graphs: Option<&'static str>,
}

impl TracedStats {
    /// Adds the counts of one call.
    #[cfg(feature = "cuda")]
    pub(super) fn add(&mut self, call: &Self) {
        self.kernels += call.kernels;
        self.kernels_outside_graphs += call.kernels_outside_graphs;
        self.kernels_replaced += call.kernels_replaced;
        self.graph_launches += call.graph_launches;
        self.patches += call.patches;
        self.builds += call.builds;
        self.flushes += call.flushes;
        self.products_captured += call.products_captured;
        self.unhooked_operations += call.unhooked_operations;
    }
}

impl fmt::Display for TracedStats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} calls; kernels: {} recorded, {} outside graphs, {} replaced, {} patched; graphs: {} built, {} launched; \
             {} flushes, {} products captured, {} unhooked operations; {:.1} MiB held",
            self.calls,
            self.kernels,
            self.kernels_outside_graphs,
            self.kernels_replaced,
            self.patches,
            self.builds,
            self.graph_launches,
            self.flushes,
            self.products_captured,
            self.unhooked_operations,
            self.bytes as f64 / f64::from(1 << 20)
        )?;
        match self.without_graphs {
            Some(reason) => write!(f, "\nno graphs, because {reason}"),
            None => Ok(()),
        }
    }
}
