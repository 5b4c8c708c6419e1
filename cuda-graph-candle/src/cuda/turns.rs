//! Keeping calls in order on the GPU when they come from different threads.

use std::sync::Arc;
use std::thread::{self, ThreadId};

use candle_core::Result;
use candle_core::cuda::cudarc::driver::{CudaEvent, CudaStream};
use cuda_graph::{BorrowedStream, Stream};

use super::cuda_error;

/// candle's stream, which on its default device is a different one on each thread.
pub(super) struct Turns {
    /// The thread that called last, and its stream. Borrowing that anew for each call would cost more.
    current: Option<(ThreadId, BorrowedStream<'static>)>,
    /// Recorded after each call, since the thread may be gone when the next one needs to wait for it.
    call_ended: CudaEvent,
    theirs: Arc<CudaStream>,
}

// SAFETY: a borrowed stream stays on its thread for the sake of captures, and none is begun through this one.
// It is lent only to the thread that made it.
unsafe impl Send for Turns {}

impl Turns {
    pub(super) fn new(theirs: Arc<CudaStream>) -> Result<Self> {
        Ok(Self {
            current: None,
            call_ended: theirs.context().new_event(None).map_err(cuda_error)?,
            theirs,
        })
    }

    /// This thread's stream, on which later work follows all earlier calls.
    pub(super) fn stream(&mut self) -> Result<&Stream> {
        let thread = thread::current().id();
        if self
            .current
            .as_ref()
            .is_none_or(|current| current.0 != thread)
        {
            self.theirs.wait(&self.call_ended).map_err(cuda_error)?;
            // SAFETY: `theirs` outlives the borrow, and has made its device current. The stream is this
            // thread's own, or the wrapper's contract keeps other threads off it.
            let stream = unsafe { Stream::borrow_raw(self.theirs.cu_stream().cast()) };
            self.current = Some((thread, stream.map_err(cuda_error)?));
        }
        Ok(&self.current.as_ref().expect("set above").1)
    }

    pub(super) fn end_call(&self) -> Result<()> {
        self.call_ended.record(&self.theirs).map_err(cuda_error)
    }

    pub(super) fn wait_for_all_calls(&self) -> Result<()> {
        self.call_ended.synchronize().map_err(cuda_error)
    }
}
