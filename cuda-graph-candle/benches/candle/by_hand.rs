//! What a careful user writes without this crate, with the same copies in and out and no checks.

use anyhow::{Context, Result};
use candle_core::cuda::cudarc::driver::CudaGraph;
use candle_core::cuda::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use candle_core::{CudaDevice, Tensor};

use crate::models::Model;

pub struct ByHand<const N: usize> {
    graph: CudaGraph,
    inputs: [Tensor; N],
    output: Tensor,
}

impl<const N: usize> ByHand<N> {
    pub fn new(model: &Model<N>, inputs: [Tensor; N]) -> Result<Self> {
        let device = inputs[0].device().as_cuda_device()?.clone();
        let _cache = device.enable_cuda_graph_htod_cache();
        let output = model(inputs.each_ref())?;
        let graph = capture(&device, || {
            output.slice_set(&model(inputs.each_ref())?, 0, 0)
        })?;
        Ok(Self {
            graph,
            inputs,
            output,
        })
    }

    pub fn call(&self, inputs: &[Tensor; N]) -> Result<Tensor> {
        for (fixed, input) in self.inputs.iter().zip(inputs) {
            fixed.slice_set(input, 0, 0)?;
        }
        self.graph.launch()?;
        Ok(self.output.copy()?)
    }
}

/// Captures `work` with cudarc, which also instantiates it.
pub fn capture(
    device: &CudaDevice,
    work: impl FnOnce() -> candle_core::Result<()>,
) -> Result<CudaGraph> {
    let stream = device.cuda_stream();
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    work()?;
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    stream.end_capture(flags)?.context("nothing was captured")
}
