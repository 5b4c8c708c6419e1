//! Turning calls into graphs.
//!
//! Each set of input shapes and types goes through the same [`Stage`]s, one call for each, and every
//! call does its work exactly once:
//!
//! 1. **Watch.** The function runs as plain candle, and we measure whether it keeps memory. One that
//!    grows a cache must be found now: a capture would stop half-way through it, with the cache changed.
//! 2. **Warm up.** It runs again with candle's upload cache on, so that the capture needs no upload.
//! 3. **Capture**, and launch the graph. Later calls only launch.
//!
//! Part of candle's upload cache belongs to the thread that fills it, and graphs read from it. So stages 2
//! and 3 run on a [`Worker`] thread that lives as long as the graphs do.

mod capture;
mod growth;
mod kept;
mod replay;
mod runner;
mod tensors;
mod turns;
mod worker;

pub(crate) use runner::Runner;
pub(crate) use worker::is_preparing;

use growth::Growth;
use tensors::Signature;
#[cfg(doc)]
use worker::Worker;

use crate::NotGraphable;

/// What the next call does with a set of input shapes that has no graph.
enum Stage {
    Watch(Growth),
    WarmUp,
    Capture {
        outputs: Signature,
        /// Whether a capture has already failed for a reason that has no name.
        is_last_try: bool,
    },
    Refuse(NotGraphable),
}

/// Whether the user has turned the wrappers off.
pub(crate) fn is_eager() -> bool {
    std::env::var_os("CUDA_GRAPH_EAGER").is_some_and(|value| value == "1")
}

/// Carries an error of cuda-graph or cudarc as candle's.
pub(crate) fn cuda_error(
    error: impl std::error::Error + Send + Sync + 'static,
) -> candle_core::Error {
    candle_core::Error::Cuda(Box::new(error))
}
