//! What a function returns when there is no runtime to call.

use core::any::Any;
use core::ffi::c_char;

use crate::cudaError_t;

/// The result of calling `$name` with the given arguments when it fails with `$status`.
macro_rules! fallback {
    (cudaGetErrorName($error:ident), $status:expr) => {{
        let _ = $status;
        $crate::fallback::error_name($error)
    }};
    (cudaGetErrorString($error:ident), $status:expr) => {{
        let _ = $status;
        $crate::fallback::error_string($error)
    }};
    ($name:ident($($argument:ident),*), $status:expr) => {
        $crate::fallback::status_as($status).unwrap_or_default()
    };
}

/// `status`, if `R` is `cudaError_t`. The test is resolved at compile time.
#[inline]
pub(crate) fn status_as<R: Copy + 'static>(status: cudaError_t) -> Option<R> {
    (&status as &dyn Any).downcast_ref().copied()
}

/// Knows the codes that this crate itself returns.
pub(crate) fn error_name(error: cudaError_t) -> *const c_char {
    match error {
        cudaError_t::cudaSuccess => c"cudaSuccess",
        cudaError_t::cudaErrorSharedObjectInitFailed => c"cudaErrorSharedObjectInitFailed",
        cudaError_t::cudaErrorSharedObjectSymbolNotFound => c"cudaErrorSharedObjectSymbolNotFound",
        cudaError_t::cudaErrorNotSupported => c"cudaErrorNotSupported",
        _ => c"unrecognized error code",
    }
    .as_ptr()
}

/// Knows the codes that this crate itself returns.
pub(crate) fn error_string(error: cudaError_t) -> *const c_char {
    match error {
        cudaError_t::cudaSuccess => c"no error",
        cudaError_t::cudaErrorSharedObjectInitFailed => c"the CUDA runtime could not be loaded",
        cudaError_t::cudaErrorSharedObjectSymbolNotFound => c"the CUDA runtime lacks this function",
        cudaError_t::cudaErrorNotSupported => c"operation not supported",
        _ => c"unrecognized error code",
    }
    .as_ptr()
}
