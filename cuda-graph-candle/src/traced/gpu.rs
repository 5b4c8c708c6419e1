//! A traced call on a GPU.

use std::sync::{Arc, Mutex};

use candle_core::cuda::cudarc::driver::CudaStream;
use candle_core::cuda::cudarc::driver::sys::CUstreamCaptureStatus;
use candle_core::{DType, Device, Result, Tensor};

use super::{TracedStats, UseGraphs};
use crate::cuda::{cuda_error, is_eager, is_preparing};
use crate::hooks::{self, Call, PER_THREAD, Tracer};
use crate::lock;

pub(super) struct Gpu {
    /// Each call takes one, so there are as many as there have been calls at once.
    idle: Mutex<Vec<Box<Tracer>>>,
    stream: Arc<CudaStream>,
    graphs: UseGraphs,
}

impl Gpu {
    /// Gives `None` where calls are to run as plain candle.
    pub(super) fn new(
        device: &Device,
        graphs: UseGraphs,
        stats: &Mutex<TracedStats>,
    ) -> Result<Option<Self>> {
        let Device::Cuda(cuda) = device else {
            return Ok(None);
        };
        let stream = cuda.cuda_stream();
        let obstacle = if is_eager() {
            Some("CUDA_GRAPH_EAGER is set")
        } else if !stream.context().has_async_alloc() {
            Some("this GPU cannot allocate in a stream's order")
        } else if !hooks::are_linked() {
            Some("the wrapper needs Linux, and a CUDA runtime that is not linked statically")
        } else if !hooks::see(|| Tensor::zeros(1, DType::U8, device))? {
            Some(
                "candle's calls do not reach the wrapper, which is in another shared library or another version",
            )
        } else {
            None
        };
        if let Some(reason) = obstacle {
            note_no_graphs(stats, reason);
            return Ok(None);
        }
        Ok(Some(Self {
            idle: Mutex::default(),
            stream,
            graphs,
        }))
    }

    pub(super) fn call<T>(
        &self,
        stats: &Mutex<TracedStats>,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        if hooks::is_in_call() && self.graphs == UseGraphs::Never {
            return hooks::without_recording(work);
        }
        if hooks::is_in_call() || is_preparing() || self.is_captured()? {
            return work();
        }
        let running = self.begin(stats)?;
        let result = work();
        running.end().map_or(result, |failure| {
            Err(cuda_error(failure).context(
                "only a part of this call's GPU work has run, because some of it could not be recorded. A custom \
                 operation may have waited for the GPU, called cudaMalloc or cudaFree, or copied pageable memory, or \
                 a thread may have used stream 0. Run that operation, or the whole call, inside Traced::without_graphs",
            ))
        })
    }

    /// This also binds the context.
    fn is_captured(&self) -> Result<bool> {
        let status = self.stream.capture_status().map_err(cuda_error)?;
        Ok(status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
    }

    fn begin<'a>(&'a self, stats: &'a Mutex<TracedStats>) -> Result<Running<'a>> {
        let (context, stream) = (self.stream.context(), self.stream.cu_stream() as usize);
        let obstacle = match self.graphs {
            UseGraphs::Never => Some("the wrapper is from Traced::without_graphs"),
            UseGraphs::OnThreadsOwnStream if stream != PER_THREAD => Some(
                "other threads may share the device's stream; see Traced::with_exclusive_stream",
            ),
            _ if context.is_managing_stream_synchronization() => Some(
                "cudarc records an event after each kernel; call CudaDevice::disable_event_tracking",
            ),
            _ => None,
        };
        if let Some(reason) = obstacle {
            note_no_graphs(stats, reason);
        }
        let mut idle = lock(&self.idle);
        let own = idle.iter().position(|tracer| tracer.was_last_on(stream));
        let tracer = own.map(|at| idle.remove(at)).or_else(|| idle.pop());
        drop(idle);
        let tracer = tracer.unwrap_or_else(|| Tracer::new(context));
        let call = Call::begin(tracer, stream, obstacle.is_none()).map_err(cuda_error)?;
        hooks::replace_call(Some(call));
        Ok(Running { gpu: self, stats })
    }

    pub(super) fn bytes(&self) -> usize {
        lock(&self.idle).iter().map(|tracer| tracer.bytes()).sum()
    }
}

fn note_no_graphs(stats: &Mutex<TracedStats>, reason: &'static str) {
    if lock(stats).without_graphs.replace(reason).is_none() {
        log::info!("a traced call uses no graphs, because {reason}");
    }
}

/// Ends this thread's call, even after a panic.
struct Running<'a> {
    gpu: &'a Gpu,
    stats: &'a Mutex<TracedStats>,
}

impl Running<'_> {
    /// Gives the reason if work was lost.
    fn end(&self) -> Option<cuda_graph::Error> {
        let (tracer, counts, failure) = hooks::replace_call(None)?.end();
        lock(&self.gpu.idle).push(tracer);
        lock(self.stats).add(&counts);
        failure
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.end();
    }
}
