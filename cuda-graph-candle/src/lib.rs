//! Runs [candle](candle_core) code as CUDA graphs, unchanged.
//!
//! A small model spends most of its time starting hundreds of short kernels one by one. A CUDA graph
//! remembers that sequence and starts it all at once. There are two wrappers.
//!
//! [`Traced`] takes any code, such as a stock decoder or a training step: `traced.call(|| model.forward(&x))`.
//!
//! [`Graphed`] takes a function of its input tensors alone, and then skips its Rust code too:
//!
//! ```
//! use candle_core::{DType, Device, Module, Tensor};
//! use cuda_graph_candle::Graphed;
//!
//! let device = Device::cuda_if_available(0)?;
//! let layer = candle_nn::Linear::new(Tensor::ones((2, 3), DType::F32, &device)?, None);
//! // SAFETY: the function issues only candle's operations, and its weights never change.
//! let model = unsafe { Graphed::new(&device, move |[x]| layer.forward(x)?.relu()) }?;
//! for value in [1f32, 2.0, 3.0, 4.0] {
//!     let y = model.call([&Tensor::full(value, (1, 3), &device)?.contiguous()?])?;
//!     assert_eq!(y.to_vec2::<f32>()?, [[3.0 * value; 2]]);
//! }
//! println!("{}", model.stats());
//! # Ok::<(), candle_core::Error>(())
//! ```
//!
//! Such a graph works on a contiguous copy of each input, so its bits are those that plain candle gives for
//! that copy.
//!
//! Graphs need this crate's feature `cuda`. Without it, or on a device that is not a CUDA GPU, the
//! function is simply called.
//!
//! # Other code in the process
//!
//! Both wrappers work by defining some of CUDA's symbols in your program, which needs no flag and affects no
//! other shared library. That needs Linux, and a CUDA runtime that is not linked statically. Otherwise calls
//! run as plain candle, and `stats()` says why.
//!
//! A call of a [`Traced`] keeps candle's stream in a capture, during which CUDA [forbids a few
//! things](Traced::call). So does the third call of a [`Graphed`] with each shape. If one of those things
//! breaks that capture, `Graphed` makes the call again without one. It is an error only if the function may
//! already have changed an older tensor.
//!
//! Another thread's first `randn` after a seed waits for the whole GPU, and so for the calls that are running
//! to reach their next operation. If a closure is itself waiting for that thread, the `randn` fails after
//! five seconds. That can also happen if the closure calls `randn` on the same `Device` at that very moment,
//! at a point where no earlier call did.
//!
//! On a device from `Device::new_cuda_with_stream`, both wrappers need its `disable_event_tracking` to have
//! been called.

#[cfg(feature = "cuda")]
mod frozen;
#[cfg(feature = "cuda")]
mod fusion;
mod graphed;
#[cfg(feature = "cuda")]
mod hooks;
mod kv_cache;
#[cfg(feature = "cuda")]
mod program;
mod traced;

pub use graphed::{Graphed, Key, NotGraphable, Options, Outputs, Stats};
pub use kv_cache::{KvCache, KvStep};
pub use traced::{Traced, TracedStats};

/// Carries an error of cuda-graph or cudarc as candle's.
#[cfg(feature = "cuda")]
fn cuda_error(error: impl std::error::Error + Send + Sync + 'static) -> candle_core::Error {
    candle_core::Error::Cuda(Box::new(error))
}

/// A panic in a wrapped function leaves nothing of ours half changed, so poison is ignored.
fn lock<T: ?Sized>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner)
}

#[cfg(doctest)]
#[doc = include_str!("../../docs/candle.md")]
mod manual {}

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
mod readme {}

/// Why a wrapper for `device` can make no graph, if candle was built for CUDA and this crate was not.
fn missing_feature(device: &candle_core::Device) -> Option<&'static str> {
    const REASON: &str = "cuda-graph-candle was built without its feature `cuda`";
    let is_missing = device.is_cuda() && !cfg!(feature = "cuda");
    is_missing
        .then_some(REASON)
        .inspect(|reason| log::warn!("{reason}"))
}
