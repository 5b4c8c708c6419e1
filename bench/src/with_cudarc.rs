//! The sides that use cudarc.

use std::sync::Arc;

use anyhow::{Context, Result};
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{
    CudaContext, CudaFunction, CudaGraph, CudaSlice, CudaStream, LaunchConfig, PushKernelArg,
};
use cudarc::nvrtc::Ptx;

use crate::WORK_PTX;
use crate::measure::Lane;
use crate::model::Start;

pub const CUDARC: &str = "cudarc";

type Floats = CudaSlice<f32>;

pub struct Cudarc {
    pub on: Launcher,
    pub x: Vec<Floats>,
}

/// A stream, and the kernels to launch on it.
pub struct Launcher {
    pub stream: Arc<CudaStream>,
    step: CudaFunction,
    heavy: CudaFunction,
    heavy_into: CudaFunction,
}

impl Cudarc {
    /// With its default of tracking buffers by events.
    pub fn as_it_comes(start: &Start) -> Result<Self> {
        Self::new(&CudaContext::new(0)?, start)
    }

    /// Without event tracking, which breaks a capture.
    pub fn untracked(start: &Start) -> Result<Self> {
        let context = CudaContext::new(0)?;
        // SAFETY: all of this context's buffers are used on one stream.
        unsafe { context.disable_event_tracking() };
        Self::new(&context, start)
    }

    fn new(context: &Arc<CudaContext>, start: &Start) -> Result<Self> {
        let module = context.load_module(Ptx::from_src(WORK_PTX))?;
        let on = Launcher {
            stream: context.new_stream()?,
            step: module.load_function("step")?,
            heavy: module.load_function("heavy")?,
            heavy_into: module.load_function("heavy_into")?,
        };
        let x = start.0.iter().map(|data| on.stream.alloc_zeros(data.len()));
        Ok(Self {
            x: x.collect::<Result<_, _>>()?,
            on,
        })
    }
}

impl Lane for Cudarc {
    fn reset(&mut self, start: &Start) -> Result<()> {
        for (x, data) in self.x.iter_mut().zip(&start.0) {
            self.on.stream.memcpy_htod(data, x)?;
        }
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        Ok(self.on.stream.synchronize()?)
    }

    fn read(&self) -> Result<Vec<Vec<f32>>> {
        let found = self.x.iter().map(|x| self.on.stream.clone_dtoh(x));
        let found = found.collect::<Result<_, _>>()?;
        self.synchronize()?;
        Ok(found)
    }
}

/// Blocks of 256, as the other sides have, rather than cudarc's 1,024.
fn shape(len: usize) -> (LaunchConfig, u32) {
    let config = LaunchConfig {
        grid_dim: (len.div_ceil(256) as u32, 1, 1),
        block_dim: (256, 1, 1),
        shared_mem_bytes: 0,
    };
    (config, len as u32)
}

impl Launcher {
    /// Captures and instantiates, which cudarc does in one call.
    pub fn capture(&self, work: impl FnOnce() -> Result<()>) -> Result<CudaGraph> {
        self.stream
            .begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        let issued = work();
        let graph = self.stream.end_capture(CUgraphInstantiate_flags(0));
        issued?;
        graph?.context("the capture gave no graph")
    }

    pub fn steps(&self, x: &mut Floats, a: f32, count: usize) -> Result<()> {
        let (config, n) = shape(x.len());
        for _ in 0..count {
            let mut launch = self.stream.launch_builder(&self.step);
            // SAFETY: it writes the `n` elements of `x`.
            unsafe { launch.arg(&mut *x).arg(&a).arg(&n).launch(config) }?;
        }
        Ok(())
    }

    pub fn heavy(&self, x: &mut Floats, rounds: u32) -> Result<()> {
        let (config, n) = shape(x.len());
        let mut launch = self.stream.launch_builder(&self.heavy);
        // SAFETY: it writes the `n` elements of `x`.
        unsafe { launch.arg(x).arg(&rounds).arg(&n).launch(config) }?;
        Ok(())
    }

    pub fn heavy_into(&self, to: &mut Floats, from: &Floats, rounds: u32) -> Result<()> {
        let (config, n) = shape(to.len().min(from.len()));
        let mut launch = self.stream.launch_builder(&self.heavy_into);
        // SAFETY: it writes `n` elements of `to`, and reads as many of `from`.
        unsafe { launch.arg(to).arg(from).arg(&rounds).arg(&n).launch(config) }?;
        Ok(())
    }
}
