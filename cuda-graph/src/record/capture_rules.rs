//! What other code may do while its work is being captured, and the trap that notices work on stream 0.

use cuda_graph_sys::{self as sys, CUstream_st, cudaStreamCaptureMode as Raw};

use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::runtime::{Owned, cuda, forked, new_stream, retry_once, unlinking};

/// Which threads may not make calls that are unsafe during a capture, such as `cudaMalloc`. This
/// concerns only other code: the library's own calls are harmless in every mode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "cudaStreamCaptureMode")]
pub enum CaptureMode {
    /// Such calls are forbidden on every thread.
    Global,
    /// Such calls are forbidden on the capturing thread.
    #[default]
    ThreadLocal,
    /// Such calls are allowed on every thread. They take effect at once and are no part of the
    /// graph, so memory from `cudaMalloc` must stay allocated for as long as the graph uses it.
    Relaxed,
}

impl CaptureMode {
    pub(super) fn raw(self) -> Raw {
        match self {
            Self::Global => Raw::cudaStreamCaptureModeGlobal,
            Self::ThreadLocal => Raw::cudaStreamCaptureModeThreadLocal,
            Self::Relaxed => Raw::cudaStreamCaptureModeRelaxed,
        }
    }
}

/// The checks on the program while a graph is being made, as `GraphOptions` has relaxed them.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct CaptureRules {
    pub(crate) mode: CaptureMode,
    pub(crate) allows_default_stream: bool,
    pub(crate) allows_eager_work: bool,
}

/// A blocking stream that is being captured. While there is one, CUDA refuses work on stream 0 from
/// every thread, and breaks that capture. The library's own streams do not block, so it refuses nothing.
pub(super) struct DefaultStreamTrap(Device, Owned<CUstream_st>);

impl DefaultStreamTrap {
    /// Sets a trap, unless the rules allow stream 0.
    pub(super) fn set(device: Device, rules: CaptureRules) -> Result<Option<Self>> {
        if rules.allows_default_stream {
            return Ok(None);
        }
        device.run_relaxed(|| {
            let stream = new_stream(sys::cudaStreamDefault)?;
            let mode = CaptureMode::Relaxed.raw();
            // SAFETY: the stream is ours.
            unsafe { cuda!(cudaStreamBeginCapture(stream.raw(), mode)) }?;
            Ok(Some(Self(device, stream)))
        })
    }

    /// Fails if anything has used stream 0. Whatever breaks every capture springs the trap too.
    pub(super) fn check(&self) -> Result<()> {
        let mut status = sys::cudaStreamCaptureStatus::default();
        // SAFETY: the stream is ours, and the output is a valid place.
        let ask = || unsafe { cuda!(cudaStreamIsCapturing(self.1.raw(), &mut status)) };
        self.0.run(ask)?;
        if status != sys::cudaStreamCaptureStatus::cudaStreamCaptureStatusInvalidated {
            return Ok(());
        }
        Err(Error::new(
            ErrorKind::Capture,
            "work was issued on stream 0, the default stream, while other code's work was being captured. No \
             replay would do that work, so issue all of it on the captured stream: cudaMemset and cudaMemcpy use \
             stream 0, and their Async forms take a stream. If the work came from another thread, and is meant to \
             run only once, set GraphOptions::allow_default_stream",
        ))
    }
}

impl Drop for DefaultStreamTrap {
    fn drop(&mut self) {
        if forked() {
            return;
        }
        // SAFETY: the stream is ours, and the output takes a new graph.
        let end = || unsafe {
            Owned::create(|graph| unlinking(|| cuda!(cudaStreamEndCapture(self.1.raw(), graph))))
        };
        // Ending a broken capture fails, but ends it; the second try then finds nothing to end.
        let _ = retry_once(|| self.0.run_even_if_lost(|| end().map(drop)));
    }
}
