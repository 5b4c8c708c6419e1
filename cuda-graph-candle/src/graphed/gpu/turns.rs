//! Keeping calls in order on the GPU when they come from different threads.

use std::sync::Arc;
use std::thread::{self, ThreadId};
use std::time::Instant;

use candle_core::Result;
use candle_core::cuda::cudarc::driver::{CudaEvent, CudaStream, sys};
use cuda_graph::{BorrowedStream, Stream};

use crate::cuda_error;

/// candle's stream, which on its default device is a different one on each thread.
pub(super) struct Turns {
    /// The thread that called last, and its stream. Borrowing that anew for each call would cost more.
    current: Option<(ThreadId, BorrowedStream<'static>)>,
    /// Recorded after each call, since the thread may be gone when the next one needs to wait for it.
    call_ended: CudaEvent,
    /// Whether calls have come from more than one thread.
    pub(super) is_shared: bool,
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
            is_shared: false,
            theirs,
        })
    }

    /// Makes later work on this thread's stream follow all earlier calls.
    pub(super) fn begin_call(&mut self) -> Result<()> {
        let thread = thread::current().id();
        if (self.current.as_ref()).is_none_or(|current| current.0 != thread) {
            self.theirs.wait(&self.call_ended).map_err(cuda_error)?;
            // SAFETY: `theirs` outlives the borrow, and has made its device current. The stream is this
            // thread's own, or the wrapper's contract keeps other threads off it.
            let stream = unsafe { Stream::borrow_raw(self.theirs.cu_stream().cast()) };
            self.is_shared |= self.current.is_some();
            self.current = Some((thread, stream.map_err(cuda_error)?));
        }
        Ok(())
    }

    /// The stream of the call that has begun.
    pub(super) fn stream(&self) -> &Stream {
        &self.current.as_ref().expect("a call has begun").1
    }

    pub(super) fn launched(&self, deadline: Instant) -> Launched {
        Launched {
            stream: self.theirs.clone(),
            deadline,
        }
    }

    pub(super) fn end_call(&self) -> Result<()> {
        self.call_ended.record(&self.theirs).map_err(cuda_error)
    }

    pub(super) fn wait_for_all_calls(&self) -> Result<()> {
        self.call_ended.synchronize().map_err(cuda_error)
    }
}

/// A graph that this thread has just launched.
pub(in crate::graphed) struct Launched {
    stream: Arc<CudaStream>,
    /// When plain candle would have issued the last of the same work.
    deadline: Instant,
}

impl Launched {
    /// Waits until the work is done or the deadline has passed.
    ///
    /// candle does not order one thread's work after another's. Programs that hand a result to another thread still work,
    /// because the host is so slow that the GPU has kept up. A launch returns before any of its work has run, so without
    /// this wait they would read junk. With it, a call is neither slower than plain candle's nor further ahead of the GPU.
    pub(in crate::graphed) fn wait(self) {
        // SAFETY: the stream is live.
        let is_busy = || unsafe { sys::cuStreamQuery(self.stream.cu_stream()) } == sys::CUresult::CUDA_ERROR_NOT_READY;
        while is_busy() && Instant::now() < self.deadline {
            thread::yield_now();
        }
    }
}
