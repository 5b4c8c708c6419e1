//! Telling contexts and streams apart.

use std::cell::Cell;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};

use candle_core::cuda::cudarc::driver::sys as driver;
use cuda_graph::{Result, sys};

use super::{Handle, cuda};

/// The handle that means the calling thread's own stream in its current context. candle's default device uses it.
pub(crate) const PER_THREAD: Handle = 2;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Context(pub(super) Handle);

impl Context {
    /// Null on a thread that has bound none.
    pub(super) fn current() -> Self {
        let mut context = ptr::null_mut();
        // SAFETY: the output is a valid place. It stays null if the call fails.
        let _ = unsafe { driver::cuCtxGetCurrent(&mut context) };
        Self(context as Handle)
    }

    /// Runs `calls` with this context bound. cudarc binds none before it frees memory.
    pub(super) fn run<T>(self, calls: impl FnOnce() -> T) -> T {
        let before = Self::current();
        if before == self {
            return calls();
        }
        // SAFETY: the driver checks the handle. If it is refused, so are the calls.
        let bind = |context: Self| unsafe { driver::cuCtxSetCurrent(context.0 as _) };
        let _ = bind(self);
        let result = calls();
        let _ = bind(before);
        result
    }
}

/// A stream of one context, in a form that means the same on every thread.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct StreamName {
    pub(super) handle: Handle,
    /// A number for the thread, if the handle is [`PER_THREAD`].
    thread: u64,
}

impl StreamName {
    pub(super) fn of(handle: Handle) -> Self {
        // The standard library's ids cannot be had while a thread ends, when it may still drop tensors.
        thread_local! {
            static THREAD: Cell<u64> = const { Cell::new(0) };
        }
        static LAST_THREAD: AtomicU64 = AtomicU64::new(0);
        if THREAD.get() == 0 {
            THREAD.set(LAST_THREAD.fetch_add(1, Ordering::Relaxed) + 1);
        }
        let thread = if handle == PER_THREAD {
            THREAD.get()
        } else {
            0
        };
        Self { handle, thread }
    }

    pub(super) fn raw(self) -> sys::cudaStream_t {
        self.handle as _
    }

    /// Waits for the stream's work, unless it is being captured.
    pub(super) fn wait(self) {
        if self.is_capturing().is_ok_and(|is| !is) {
            // SAFETY: as below.
            let _ = unsafe { cuda!(cudaStreamSynchronize(self.raw())) };
        }
    }

    pub(super) fn is_capturing(self) -> Result<bool> {
        let mut status = sys::cudaStreamCaptureStatus::cudaStreamCaptureStatusNone;
        // SAFETY: a name is made from a live stream, for the length of a hook or a call. The output is a valid place.
        unsafe { cuda!(cudaStreamIsCapturing(self.raw(), &mut status)) }?;
        Ok(status != sys::cudaStreamCaptureStatus::cudaStreamCaptureStatusNone)
    }
}
