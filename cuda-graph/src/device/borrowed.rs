//! Streams that other code owns.

use std::marker::PhantomData;
use std::ops::Deref;
use std::thread;

use cuda_graph_sys as sys;

use super::stream::describe;
use super::{Device, Stream, Timeline};
use crate::error::Result;

/// A stream that other code owns, usable wherever a [`&Stream`](Stream) is. To capture it, use the
/// trait [`CaptureStream`](crate::CaptureStream), which is in the prelude.
///
/// The library touches the stream only during calls that are given it, and records an event after
/// each such call. While other code is capturing the stream, those calls fail.
///
/// Keep one borrow rather than making one per call: each borrow counts as a different stream, and
/// an [exec](crate#terms) that is launched on a different stream checks all its buffers again.
#[derive(Debug)]
pub struct BorrowedStream<'a>(pub(crate) Stream, PhantomData<(&'a (), *const ())>);

impl Stream {
    /// Borrows a raw stream. A null or default handle means that default stream of the current
    /// device. As with [`from_raw`](Self::from_raw), the stream must belong to a device's primary
    /// context.
    ///
    /// # Safety
    /// `raw` is a stream that is live during every call that names
    /// the result, and at its drop if a capture session was forgotten. No other thread begins a
    /// capture on it during such a call. If a `Stream` owns it, no capture is begun through the result.
    /// Work that other code puts on it during a capture meets the contract of
    /// [`Queue::foreign`](crate::Queue::foreign).
    pub unsafe fn borrow_raw<'a>(raw: sys::cudaStream_t) -> Result<BorrowedStream<'a>> {
        // SAFETY: the caller's promise.
        let (device, priority) = unsafe { describe(raw) }?;
        let thread = (raw == sys::cudaStreamPerThread).then(|| thread::current().id());
        Ok(BorrowedStream(
            Self::on(Timeline::new(device, raw, None), priority, thread),
            PhantomData,
        ))
    }

    /// Borrows this thread's default stream on `device`. Using the result from another thread is a
    /// [`WrongContext`](crate::ErrorKind::WrongContext) error.
    ///
    /// Any crate can put work on this stream with no `unsafe`, as candle does. So a capture of it fails
    /// if other code adds work outside [`Queue::foreign`](crate::Queue::foreign), except on the stream
    /// that [`CaptureSession::as_raw`](crate::CaptureSession::as_raw) gives. To vouch for all such work,
    /// pass `cudaStreamPerThread` to [`borrow_raw`](Self::borrow_raw) instead.
    #[doc(alias = "cudaStreamPerThread")]
    pub fn per_thread(device: &Device) -> Result<BorrowedStream<'static>> {
        // SAFETY: the per-thread stream lives as long as the thread, which alone can reach it.
        let mut stream = device.run(|| unsafe { Self::borrow_raw(sys::cudaStreamPerThread) })?;
        stream.0.open_to_safe_code = true;
        Ok(stream)
    }
}

impl Deref for BorrowedStream<'_> {
    type Target = Stream;

    fn deref(&self) -> &Stream {
        &self.0
    }
}

impl AsRef<Stream> for BorrowedStream<'_> {
    fn as_ref(&self) -> &Stream {
        self
    }
}

/// Makes the borrow last until the drop, which ends a forgotten capture on the stream.
impl Drop for BorrowedStream<'_> {
    fn drop(&mut self) {}
}
