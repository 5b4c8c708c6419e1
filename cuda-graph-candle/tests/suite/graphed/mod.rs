//! `Graphed`.

mod calls;
mod examples;
mod kv_cache;
mod refusals;

#[cfg(feature = "cuda")]
mod fusion;
#[cfg(feature = "cuda")]
mod memory;
#[cfg(feature = "cuda")]
mod other_code;
#[cfg(feature = "cuda")]
mod programs;
#[cfg(feature = "cuda")]
mod stock_models;
#[cfg(feature = "cuda")]
mod threads;

use anyhow::Result;
use candle_core::{Device, Tensor};
use cuda_graph_candle::{Graphed, Options, Outputs};

/// The simulator cannot run generated kernels.
pub fn for_backend(device: &Device, options: Options) -> Options {
    if device.is_cuda() && cuda_graph_sim::is_simulated() {
        options.fuse(false)
    } else {
        options
    }
}

pub fn wrap<const N: usize, O: Outputs>(
    device: &Device,
    options: Options,
    function: impl FnMut([&Tensor; N]) -> candle_core::Result<O> + Send + 'static,
) -> Result<Graphed<N, O>> {
    // SAFETY: each test's function meets the contract, or breaks it in a way that frees no memory.
    Ok(unsafe { Graphed::with_options(device, for_backend(device, options), function) }?)
}

/// How many of `calls` with one set of shapes are launches of a graph. Three are traced first, and later a few more.
pub fn graph_calls(device: &Device, calls: u64) -> u64 {
    let later = calls.saturating_sub(3);
    let checks = (0..8)
        .filter(|&check| later > (8 << (2 * check)) + check)
        .count() as u64;
    if device.is_cuda() { later - checks } else { 0 }
}
