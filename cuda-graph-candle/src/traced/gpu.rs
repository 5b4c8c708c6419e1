//! A traced call on a GPU.

use std::panic::resume_unwind;
use std::sync::{Arc, Mutex};

use candle_core::cuda::cudarc::driver::CudaStream;
use candle_core::{Device, Result};

use super::{TracedStats, UseGraphs};
use crate::hooks::{self, Call, PER_THREAD, Tracer};
use crate::{cuda_error, lock};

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
        if let Some(reason) = hooks::obstacle(cuda)? {
            note_no_graphs(stats, reason);
            return Ok(None);
        }
        Ok(Some(Self {
            idle: Mutex::default(),
            stream: cuda.cuda_stream(),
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
        if hooks::is_in_call() || hooks::is_captured(&self.stream)? {
            return work();
        }
        let (result, ended) = hooks::run(self.begin(stats)?, work);
        lock(&self.idle).push(ended.tracer);
        lock(stats).add(&ended.stats);
        let result = result.unwrap_or_else(|panic| resume_unwind(panic));
        ended.failure.map_or(result, |failure| {
            Err(cuda_error(failure).context(
                "only a part of this call's GPU work has run, because some of it could not be recorded. A custom \
                 operation may have waited for the GPU, called cudaMalloc or cudaFree, or copied pageable memory, or \
                 a thread may have used stream 0. Run that operation, or the whole call, inside Traced::without_graphs",
            ))
        })
    }

    fn begin(&self, stats: &Mutex<TracedStats>) -> Result<Call> {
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
        Call::begin(tracer, stream, obstacle.is_none()).map_err(cuda_error)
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
