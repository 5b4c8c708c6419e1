//! Streams that other code owns.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::ops::Deref;
use std::thread;

use cuda_graph_sys as sys;

use super::stream::describe;
use super::{Device, Stream, Timeline};
use crate::error::Result;
use crate::runtime::cuda;

thread_local! {
    static OWN_STREAMS: OwnStreams = const { OwnStreams(RefCell::new(Vec::new())) };
}

/// The devices on which this thread has borrowed its default stream. The thread waits for those streams as it ends.
///
/// On driver 580 a thread never finishes its exit if that stream is still busy, and the thread has ever allocated
/// in the order of any stream. Rust's thread-local destructors run before the driver's.
struct OwnStreams(RefCell<Vec<Device>>);

impl OwnStreams {
    fn add(&self, device: Device) {
        let mut devices = self.0.borrow_mut();
        if !devices.contains(&device) {
            devices.push(device);
        }
    }
}

impl Drop for OwnStreams {
    fn drop(&mut self) {
        if !must_wait_at_exit() {
            return;
        }
        for device in self.0.take() {
            // SAFETY: the stream lives as long as the thread. A fault is noted, and later calls report it.
            let _ = device
                .run_relaxed(|| unsafe { cuda!(cudaStreamSynchronize(sys::cudaStreamPerThread)) });
        }
    }
}

/// The main thread ends with the process, which must not wait for the GPU.
#[cfg(target_os = "linux")]
fn must_wait_at_exit() -> bool {
    // SAFETY: the call takes no arguments.
    unsafe { libc::syscall(libc::SYS_gettid) != libc::c_long::from(std::process::id()) }
}

/// Windows runs thread-local destructors under the loader's lock, where waiting could itself hang.
#[cfg(not(target_os = "linux"))]
fn must_wait_at_exit() -> bool {
    false
}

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
        if thread.is_some() {
            // This fails only on a thread that is already ending.
            let _ = OWN_STREAMS.try_with(|streams| streams.add(device));
        }
        Ok(BorrowedStream(
            Self::on(Timeline::new(device, raw, None), priority, thread),
            PhantomData,
        ))
    }

    /// Borrows this thread's default stream on `device`. Using the result from another thread is a
    /// [`WrongContext`](crate::ErrorKind::WrongContext) error. On Linux, a thread other than the main one waits
    /// for this stream as it ends, since the driver could otherwise hang there.
    ///
    /// Any crate can put work on this stream with no `unsafe`, as candle does. So a capture of it fails
    /// if other code adds work outside [`Queue::foreign`](crate::Queue::foreign), except on the stream
    /// that [`CaptureSession::as_raw`](crate::CaptureSession::as_raw) gives. To vouch for all such work,
    /// pass `cudaStreamPerThread` to [`borrow_raw`](Self::borrow_raw) instead.
    ///
    /// If other code ends the library's capture of this stream and keeps the graph, the session
    /// fails, and leaks whatever its nodes point at. The library does not order the launches of
    /// that graph, and leaves alone any capture that the other code then begins.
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
