//! Lending a capturing stream to other code, and noticing the work that CUDA leaves out of the graph.

use cuda_graph_sys::{self as sys, CUgraph_st, CUstream_st, cudaError_t, cudaStreamCaptureMode};

use super::StreamCapture;
use crate::device::{Device, Stream};
use crate::error::{Error, ErrorKind, Result, bail};
use crate::runtime::{Owned, check_mode, cuda, new_stream, pending_error, retry_once, unlinking};

impl StreamCapture {
    /// Captures other code's work as a graph of its own, on a stream that nothing else uses.
    pub(crate) fn of_foreign(
        stream: &Stream,
        work: impl FnOnce(sys::cudaStream_t) -> Result<()>,
    ) -> Result<Owned<CUgraph_st>> {
        // Relaxed, because libraries often allocate on their first call.
        let mode = cudaStreamCaptureMode::cudaStreamCaptureModeRelaxed;
        let capture = Self::begin(stream.ready()?, mode)?;
        capture.lend(stream.device(), work)?;
        capture.end()
    }

    /// Lets other code issue work, and fails if some of that work is known to be missing.
    pub(super) fn lend(
        &self,
        device: Device,
        work: impl FnOnce(sys::cudaStream_t) -> Result<()>,
    ) -> Result<()> {
        if let Some(earlier) = take_refusal() {
            log::warn!("an error that nobody had taken was cleared before a capture: {earlier}");
        }
        let trap = check_mode()
            .then(|| device.run_relaxed(DefaultStreamTrap::set))
            .transpose()?;
        let result = work(self.raw());
        // Whatever breaks every capture springs the trap too, and has a better explanation.
        if trap.is_some_and(|trap| trap.is_sprung()) && self.check().is_ok() {
            bail!(
                Capture,
                "work was issued on stream 0, the default stream, while a foreign closure was being \
                 captured. No replay would do that work; issue all of it on the stream that the \
                 closure is given"
            );
        }
        result.map_err(explain)?;
        match take_refusal() {
            Some(cause) => Err(cause
                .with_kind(ErrorKind::Capture)
                .context("a launch was left out of the capture")),
            None => Ok(()),
        }
    }
}

/// Takes this thread's pending error, if it is one after which CUDA goes on capturing without the call.
///
/// CUDA 12 does that with a launch of a bad shape. Every release does it with a batched copy, but a
/// right program may have tried one and then fallen back on plain copies.
fn take_refusal() -> Option<Error> {
    // SAFETY: takes no arguments.
    match unsafe { sys::cudaPeekAtLastError() } {
        cudaError_t::cudaErrorInvalidConfiguration => pending_error(),
        cudaError_t::cudaErrorStreamCaptureUnsupported if check_mode() => pending_error(),
        _ => None,
    }
}

/// CUDA gives only "invalid argument" for freeing older memory. cudarc reports a failed drop at its
/// next call, and candle keeps only the text of that, so the call that is named proves nothing.
fn explain(error: Error) -> Error {
    if error.is(cudaError_t::cudaErrorInvalidValue)
        || error.to_string().contains("CUDA_ERROR_INVALID_VALUE")
    {
        return error.advise(
            "if the closure freed memory that was allocated before the capture, as dropping an older \
             slice or tensor does, that is the cause: keep it until the capture has ended",
        );
    }
    error
}

/// A blocking stream that is being captured. While there is one, CUDA refuses work on stream 0 from
/// every thread, and breaks that capture. The library's own streams do not block, so it refuses nothing.
struct DefaultStreamTrap(Owned<CUstream_st>);

impl DefaultStreamTrap {
    fn set() -> Result<Self> {
        let stream = new_stream(sys::cudaStreamDefault)?;
        let mode = cudaStreamCaptureMode::cudaStreamCaptureModeRelaxed;
        // SAFETY: the stream is ours.
        unsafe { cuda!(cudaStreamBeginCapture(stream.raw(), mode)) }.map(|()| Self(stream))
    }

    fn is_sprung(&self) -> bool {
        let mut status = sys::cudaStreamCaptureStatus::default();
        // SAFETY: the stream is ours, and the output is a valid place.
        let asked = unsafe { cuda!(cudaStreamIsCapturing(self.0.raw(), &mut status)) };
        asked.is_ok() && status == sys::cudaStreamCaptureStatus::cudaStreamCaptureStatusInvalidated
    }
}

impl Drop for DefaultStreamTrap {
    fn drop(&mut self) {
        // SAFETY: the stream is ours, and the output takes a new graph.
        let _ = retry_once(|| unsafe {
            Owned::create(|graph| unlinking(|| cuda!(cudaStreamEndCapture(self.0.raw(), graph))))
                .map(drop)
        });
    }
}
