//! [`Worker`].

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::mpsc;
use std::thread::{self, JoinHandle};

use candle_core::{CudaDevice, Result};

use super::cuda_error;

/// As much as a program's main thread usually has, since the model was written for that.
const STACK_BYTES: usize = 8 << 20;

type Job = Box<dyn FnOnce() + Send>;

thread_local! {
    static PREPARING: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is inside a wrapped function that is on its way to becoming a graph. Another
/// wrapped function that it calls then just runs, and so becomes part of that graph.
pub(crate) fn is_preparing() -> bool {
    PREPARING.get()
}

/// Makes [`is_preparing`] true until it is dropped.
pub(super) struct Preparing(());

impl Preparing {
    pub(super) fn begin() -> Self {
        PREPARING.set(true);
        Self(())
    }
}

impl Drop for Preparing {
    fn drop(&mut self) {
        PREPARING.set(false);
    }
}

/// A thread with candle's upload cache on. What it has cached lives until it is dropped.
pub(super) struct Worker {
    device: CudaDevice,
    /// `None` only while it is being dropped.
    running: Option<(mpsc::Sender<Job>, JoinHandle<()>)>,
}

impl Worker {
    pub(super) fn spawn(device: &CudaDevice) -> Result<Self> {
        let (jobs, inbox) = mpsc::channel::<Job>();
        let its_device = device.clone();
        let serve = move || {
            let _guards = (
                Preparing::begin(),
                its_device.enable_cuda_graph_htod_cache(),
            );
            inbox.into_iter().for_each(|job| job());
        };
        let builder = thread::Builder::new().name("cuda-graph-candle".into());
        Ok(Self {
            device: device.clone(),
            running: Some((jobs, builder.stack_size(STACK_BYTES).spawn(serve)?)),
        })
    }

    /// Runs `job` there, in order with the calling thread's work on the GPU. A panic comes back here.
    pub(super) fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        // candle's default device has a stream for each thread, so each side finishes before the other.
        let stream = self.device.cuda_stream();
        stream.synchronize().map_err(cuda_error)?;
        let (reply, answer) = mpsc::channel();
        let job = move || {
            let result = catch_unwind(AssertUnwindSafe(job));
            let _ = reply.send((result, stream.synchronize()));
        };
        let (jobs, _) = self.running.as_ref().expect("present until dropped");
        jobs.send(Box::new(job))
            .expect("the thread runs until it is dropped");
        let (result, finished) = answer.recv().expect("every job replies");
        let value = result.unwrap_or_else(|panic| resume_unwind(panic))?;
        finished.map(|()| value).map_err(cuda_error)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if let Some((jobs, thread)) = self.running.take() {
            drop(jobs);
            let _ = thread.join();
        }
    }
}
