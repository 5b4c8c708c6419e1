//! Why other code's work could not be captured. CUDA's own codes for that say little.

use cuda_graph_sys::cudaError_t as Code;

use crate::error::{Error, ErrorKind};
use crate::runtime::pending_error;

const FORBIDDEN_CALL: &str = "a graph cannot hold a wait, a cudaMalloc or a cudaFree. Allocate \
    beforehand or with cudaMallocAsync, and run code that allocates on its first call once before capturing it. \
    If what it allocates outlives the graph, you can instead set GraphOptions::capture_mode to relaxed";

const BAD_LAUNCH: &str = "a launch is refused if its grid is empty, its block has more than 1,024 threads or than \
    its kernel allows, or it asks for more shared memory than its kernel may have";

const OLDER_MEMORY: &str = "if the work freed memory that was allocated before the capture, that is the cause: keep \
    that memory until the capture has ended";

/// Adds the likely cause to the error of a call that was being captured.
pub(super) fn explain(error: Error, is_intact: bool) -> Error {
    let is_invalid = error.is(Code::cudaErrorInvalidValue);
    let is_of_device = matches!(error.kind(), ErrorKind::DeviceLost | ErrorKind::OutOfMemory);
    let names_its_cause = [
        Code::cudaErrorStreamCaptureImplicit,
        Code::cudaErrorStreamCaptureIsolation,
        Code::cudaErrorStreamCaptureMerge,
        Code::cudaErrorCapturedEvent,
    ];
    if error.is(Code::cudaErrorStreamCaptureUnsupported) {
        error.advise(FORBIDDEN_CALL)
    } else if error.is(Code::cudaErrorInvalidConfiguration) || (is_invalid && !is_intact) {
        error.advise(BAD_LAUNCH)
    } else if is_invalid || error.to_string().contains("CUDA_ERROR_INVALID_VALUE") {
        // CUDA gives only "invalid argument" for freeing older memory. cudarc reports a failed drop at its
        // next call, and candle keeps only the text of that, so the call that is named proves nothing.
        error.advise(OLDER_MEMORY)
    } else if is_intact || is_of_device || names_its_cause.iter().any(|&code| error.is(code)) {
        error
    } else {
        with_all_causes(error)
    }
}

/// The error for a capture that is found to be broken.
pub(super) fn broken() -> Error {
    match pending_error() {
        Some(cause) => {
            explain(cause.with_kind(ErrorKind::Capture), false).context("the capture was broken")
        }
        // A C program's errors stay in its own copy of the runtime.
        None => with_all_causes(Error::new(
            ErrorKind::Capture,
            "the capture was broken by a call whose error the work did not return, or that another thread made, \
             as cudaDeviceSynchronize can on any thread",
        )),
    }
}

/// A library's status does not say what CUDA has refused, and nor do the calls that follow the refusal.
fn with_all_causes(error: Error) -> Error {
    error.advise(format_args!(
        "the first CUDA call that failed has broken the capture, and its error gives the cause. There are three \
         usual ones. One: {BAD_LAUNCH}. Two: no work may go to stream 0. Three: {FORBIDDEN_CALL}"
    ))
}
