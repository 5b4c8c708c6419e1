//! The wrapper that runs any candle code as graphs.

#[cfg(feature = "cuda")]
mod gpu;
mod stats;

use std::sync::Mutex;

use candle_core::{Device, Result};

use crate::lock;
pub use stats::TracedStats;

/// Runs any candle code as CUDA graphs, with the same results bit for bit.
///
/// The Rust code runs on every call, but its GPU work is recorded instead of launched. The wrapper
/// compares that work with the last call's, changes what differs in its graphs, and launches those.
/// So no value can be frozen: positions, shapes, caches and weights may all change from call to call.
///
/// ```
/// use candle_core::{DType, Device, Tensor};
/// use cuda_graph_candle::Traced;
///
/// let device = Device::cuda_if_available(0)?;
/// let traced = Traced::new(&device)?;
/// let mut cache = Tensor::zeros(0, DType::F32, &device)?;
/// for position in 0..4 {
///     cache = traced.call(|| {
///         let new = Tensor::new(&[1f32], &device)?.affine(position as f64, 0.5)?;
///         Tensor::cat(&[&cache, &new], 0)
///     })?;
/// }
/// assert_eq!(cache.to_vec1::<f32>()?, [0.5, 1.5, 2.5, 3.5]);
/// println!("{}", traced.stats());
/// # Ok::<(), candle_core::Error>(())
/// ```
///
/// Wrap one step, and not the loop around it: graphs are reused from one call to the next. Give each model a
/// wrapper of its own. Any number of threads may call one wrapper at once. A call inside another wrapper's
/// call becomes part of that one.
///
/// As in plain candle, call `device.synchronize()` before another thread uses a tensor. That holds inside the
/// closure too, where the tensor's work may not even have been issued yet.
///
/// On a CPU, or without this crate's feature `cuda`, a call just runs the closure.
pub struct Traced {
    #[cfg(feature = "cuda")]
    gpu: Option<gpu::Gpu>,
    stats: Mutex<TracedStats>,
}

/// When a wrapper may use graphs.
#[derive(Clone, Copy, PartialEq)]
enum UseGraphs {
    OnThreadsOwnStream,
    OnAnyStream,
    Never,
}

impl Traced {
    /// Makes a wrapper for work on `device`.
    ///
    /// While a call runs, CUDA refuses work on its default stream, stream 0, from every thread. candle does not
    /// use that stream. If other code in the program does, use [`without_graphs`](Self::without_graphs).
    ///
    /// All threads share the stream of a device from `Device::new_cuda_with_stream`, so such a device gets graphs
    /// only from [`with_exclusive_stream`](Self::with_exclusive_stream).
    pub fn new(device: &Device) -> Result<Self> {
        Self::of(device, UseGraphs::OnThreadsOwnStream)
    }

    /// Makes a wrapper that also uses graphs on a device from `Device::new_cuda_with_stream`, once that
    /// device's `disable_event_tracking` has been called.
    ///
    /// # Safety
    ///
    /// No other thread uses the device, or drops one of its tensors, during a call.
    pub unsafe fn with_exclusive_stream(device: &Device) -> Result<Self> {
        Self::of(device, UseGraphs::OnAnyStream)
    }

    /// Makes a wrapper that launches each kernel at once, and so forbids nothing. It gains less, by making
    /// candle's allocations cheaper.
    ///
    /// Inside another wrapper's call, it turns graphs off for the length of its own. Use that for a custom
    /// operation that cannot be recorded.
    pub fn without_graphs(device: &Device) -> Result<Self> {
        Self::of(device, UseGraphs::Never)
    }

    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    fn of(device: &Device, graphs: UseGraphs) -> Result<Self> {
        let stats = Mutex::new(TracedStats {
            without_graphs: crate::missing_feature(device),
            ..TracedStats::default()
        });
        Ok(Self {
            #[cfg(feature = "cuda")]
            gpu: gpu::Gpu::new(device, graphs, &stats)?,
            stats,
        })
    }

    /// Runs `work`, and returns its result. As after candle's own operations, the GPU work has then been issued,
    /// and may still be running. That is also so if `work` fails or panics.
    ///
    /// # Errors
    ///
    /// The error of `work`. It is also an error if a custom operation in another shared library waits for the GPU,
    /// calls `cudaMalloc` or `cudaFree`, or copies pageable memory, or if a thread uses stream 0. Only a part of the
    /// call's work has then run, so do not use what it has changed.
    pub fn call<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        lock(&self.stats).calls += 1;
        #[cfg(feature = "cuda")]
        if let Some(gpu) = &self.gpu {
            return gpu.call(&self.stats, work);
        }
        work()
    }

    /// Returns what the calls that have ended did.
    pub fn stats(&self) -> TracedStats {
        let stats = lock(&self.stats).clone();
        #[cfg(feature = "cuda")]
        let stats = TracedStats {
            bytes: self.gpu.as_ref().map_or(0, gpu::Gpu::bytes),
            ..stats
        };
        stats
    }
}

impl std::fmt::Debug for Traced {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Traced").finish_non_exhaustive()
    }
}
