//! cudarc's streams as ours, and ours as cudarc's.

use std::sync::Arc;

use ::cudarc::driver::{CudaContext, CudaStream};
use cuda_graph_sys as sys;

use super::device_of;
use crate::device::{BorrowedStream, Device, Stream};
use crate::error::{Result, bail};
use crate::runtime::{Owned, cuda};

impl Stream {
    /// Borrows a cudarc stream, so that graphs are launched in order with cudarc's own work on it.
    /// Needs the feature `cudarc`.
    ///
    /// # Safety
    /// As for [`borrow_raw`](Self::borrow_raw): no other thread begins a capture on it during a call
    /// that names the result.
    pub unsafe fn borrow_cudarc(stream: &CudaStream) -> Result<BorrowedStream<'_>> {
        // SAFETY: the caller's promise. A default handle means that of the device made current here.
        device_of(stream.context())?.run(|| unsafe { Self::borrow_raw(stream.cu_stream().cast()) })
    }
}

/// The stream on which [`Queue::cudarc`](crate::Queue::cudarc) runs cudarc's work.
///
/// - An `Arc<CudaStream>` is for code that already holds that stream. It is forked from the queue's
///   stream and joined back, at the cost of two event waits when eager, and of nothing in a replay.
/// - An `Arc<CudaContext>` lends the queue's own stream to cudarc, for the length of the closure.
pub trait CudarcStream: sealed::CudarcStream {}

impl CudarcStream for Arc<CudaStream> {}
impl CudarcStream for Arc<CudaContext> {}

mod sealed {
    use super::{Arc, CudaContext, CudaStream};

    pub trait CudarcStream {
        fn parts(&self) -> (&Arc<CudaContext>, Option<&Arc<CudaStream>>);
    }

    impl CudarcStream for Arc<CudaStream> {
        fn parts(&self) -> (&Arc<CudaContext>, Option<&Arc<CudaStream>>) {
            (self.context(), Some(self))
        }
    }

    impl CudarcStream for Arc<CudaContext> {
        fn parts(&self) -> (&Arc<CudaContext>, Option<&Arc<CudaStream>>) {
            (self, None)
        }
    }
}

/// Refuses what could not be captured. Eager queues do too, so that a step works in all modes or none.
pub(super) fn check(device: Device, on: &impl CudarcStream) -> Result<()> {
    let (context, stream) = on.parts();
    device.expect(device_of(context)?, "cudarc context")?;
    if context.is_managing_stream_synchronization() {
        bail!(
            InvalidArgument,
            "cudarc's event tracking would break a capture; call CudaContext::disable_event_tracking first"
        );
    }
    let raw: Option<sys::cudaStream_t> = stream.map(|stream| stream.cu_stream().cast());
    if raw.is_some_and(|raw| raw.is_null() || raw == sys::cudaStreamLegacy) {
        bail!(
            InvalidArgument,
            "cudarc's default stream cannot be captured; use CudaContext::new_stream or per_thread_stream"
        );
    }
    Ok(())
}

/// Runs `work` with a cudarc stream whose work falls into place on `ours`.
///
/// # Safety
/// `ours` is a live stream of the current device, and `work` does not keep a stream lent to it.
pub(super) unsafe fn run_on(
    on: &impl CudarcStream,
    ours: sys::cudaStream_t,
    work: impl FnOnce(&Arc<CudaStream>) -> Result<()>,
) -> Result<()> {
    let stream = match on.parts() {
        (_, Some(stream)) => stream,
        // SAFETY: the caller's promise.
        (context, None) => &unsafe { context.wrap_borrowed_stream(ours.cast()) },
    };
    let theirs = stream.cu_stream().cast();
    if theirs == ours {
        return work(stream);
    }
    // SAFETY: both streams outlive the fork, and the output takes a new event.
    let mut fork = unsafe {
        let event = Owned::create(|event| {
            cuda!(cudaEventCreateWithFlags(event, sys::cudaEventDisableTiming))
        })?;
        hand_over(&event, ours, theirs)?;
        Fork {
            event: Some(event),
            ours,
            theirs,
        }
    };
    let result = work(stream);
    result.and(fork.join())
}

/// Joins on drop too, since work may have been issued before a panic.
struct Fork {
    event: Option<Owned<sys::CUevent_st>>,
    ours: sys::cudaStream_t,
    theirs: sys::cudaStream_t,
}

impl Fork {
    fn join(&mut self) -> Result<()> {
        // SAFETY: both streams outlive the fork.
        self.event.take().map_or(Ok(()), |event| unsafe {
            hand_over(&event, self.theirs, self.ours)
        })
    }
}

impl Drop for Fork {
    fn drop(&mut self) {
        let _ = self.join();
    }
}

/// # Safety
/// Both streams are live.
unsafe fn hand_over(
    event: &Owned<sys::CUevent_st>,
    from: sys::cudaStream_t,
    to: sys::cudaStream_t,
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        cuda!(cudaEventRecord(event.raw(), from))?;
        cuda!(cudaStreamWaitEvent(to, event.raw(), 0))
    }
}
