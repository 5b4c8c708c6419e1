//! `Traced` on a CUDA device.

mod calls;
mod copies;
mod memory;
mod models;
mod other_code;
mod programs;
mod threads;

use candle_core::{Device, Result, Tensor};
use cuda_graph_candle::Traced;

/// Adds `steps` to each element, in as many kernels.
fn count_up(x: &Tensor, steps: usize) -> Result<Tensor> {
    (0..steps).try_fold(x.clone(), |x, _| x + 1.0)
}

/// A wrapper that has had its first call, which records nothing.
fn recording(device: &Device) -> Result<Traced> {
    let traced = Traced::new(device)?;
    traced.call(|| Ok(()))?;
    Ok(traced)
}
