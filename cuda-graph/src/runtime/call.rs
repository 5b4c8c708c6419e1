//! The one path from a CUDA status to a `Result`.

use std::ffi::{CStr, c_char};
use std::ptr;

use cuda_graph_sys::{self as sys, cudaError_t as Code};

use crate::error::{Error, ErrorKind, Result};

/// Calls a runtime function and checks its status. The caller supplies the `unsafe`.
macro_rules! cuda {
    (compat::$name:ident($($arg:expr),* $(,)?)) => {
        $crate::runtime::status_to_result(stringify!($name), cuda_graph_sys::compat::$name($($arg),*))
    };
    ($name:ident($($arg:expr),* $(,)?)) => {
        $crate::runtime::status_to_result(stringify!($name), cuda_graph_sys::$name($($arg),*))
    };
}
pub(crate) use cuda;

#[inline]
pub(crate) fn status_to_result(call: &'static str, code: Code) -> Result<()> {
    if code == Code::cudaSuccess {
        Ok(())
    } else {
        Err(handled(call, code))
    }
}

/// Gives a call its output parameter and returns what it stored there.
#[inline]
pub(crate) fn out<T: Default>(call: impl FnOnce(&mut T) -> Result<()>) -> Result<T> {
    let mut value = T::default();
    call(&mut value)?;
    Ok(value)
}

/// Runs a count-then-fill call.
pub(crate) fn list<T: Default + Clone>(
    mut call: impl FnMut(*mut T, &mut usize) -> Result<()>,
) -> Result<Vec<T>> {
    let mut count = 0;
    call(ptr::null_mut(), &mut count)?;
    let mut items = vec![T::default(); count];
    if count > 0 {
        call(items.as_mut_ptr(), &mut count)?;
    }
    items.truncate(count);
    Ok(items)
}

/// The start of a list as CUDA takes it, which for an empty one is null.
pub(crate) fn first_or_null<T>(list: &[T]) -> *const T {
    list.first().map_or(ptr::null(), |_| list.as_ptr())
}

/// Gives a call a second try, where nobody could be told of its failure or do better. A failed call has
/// changed nothing, and a lost device stays lost.
#[inline(always)]
pub(crate) fn retry_once<T>(mut call: impl FnMut() -> Result<T>) -> Result<T> {
    match call() {
        Err(error) if error.kind() != ErrorKind::DeviceLost => call(),
        result => result,
    }
}

/// Takes the error that other code's last call left on this thread.
pub(crate) fn pending_error() -> Option<Error> {
    // SAFETY: takes no arguments.
    let code = unsafe { sys::cudaGetLastError() };
    (code != Code::cudaSuccess).then(|| Error::from_cuda("a foreign CUDA call", code.0))
}

#[cold]
fn handled(call: &'static str, code: Code) -> Error {
    // Left in place, the error would surface in the next `cudaGetLastError` of unrelated code.
    // SAFETY: takes no arguments.
    let _ = unsafe { sys::cudaGetLastError() };
    Error::from_cuda(call, code.0)
}

impl Error {
    pub(crate) fn is(&self, code: Code) -> bool {
        self.code() == Some(code.0 as _)
    }

    /// Turns the `cudaError_t` from a CUDA call that you made yourself into a result. `call` is the
    /// function's name, for the message.
    pub fn check_cuda(call: &'static str, code: u32) -> Result<()> {
        match code {
            0 => Ok(()),
            _ => Err(Self::from_cuda(call, code)),
        }
    }

    /// Turns the status from a library such as cuBLAS, cuDNN or NCCL into a result. A status of 0
    /// is success. Any other gives an error of the kind [`Other`](crate::ErrorKind::Other), which
    /// names the call and the status.
    pub fn check_status(call: &str, status: impl Into<i64>) -> Result<()> {
        match status.into() {
            0 => Ok(()),
            status => Err(Self::other(format!("{call} failed with status {status}"))),
        }
    }

    /// Makes an error from the `cudaError_t` of a CUDA call that you made yourself. `call` is the
    /// function's name, for the message.
    pub fn from_cuda(call: &'static str, code: u32) -> Self {
        let status = Code(code as _);
        // SAFETY: both accept any number, and return a static C string.
        let (name, meaning) = unsafe {
            (
                text(sys::cudaGetErrorName(status)),
                text(sys::cudaGetErrorString(status)),
            )
        };
        let (kind, advice) = classify(status);
        let error = Self::new(
            kind,
            format!("{call} failed with {name} ({code}): {meaning}"),
        )
        .with_call(call, code);
        match advice {
            Some(advice) => error.advise(advice),
            None => error,
        }
    }
}

/// # Safety
/// `text` is null or a C string.
unsafe fn text(text: *const c_char) -> String {
    if text.is_null() {
        return "an unknown error".into();
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(text) }
        .to_string_lossy()
        .into_owned()
}

fn classify(code: Code) -> (ErrorKind, Option<&'static str>) {
    let (kind, advice) = match code {
        Code::cudaErrorIllegalAddress
        | Code::cudaErrorLaunchTimeout
        | Code::cudaErrorAssert
        | Code::cudaErrorHardwareStackError
        | Code::cudaErrorIllegalInstruction
        | Code::cudaErrorMisalignedAddress
        | Code::cudaErrorInvalidAddressSpace
        | Code::cudaErrorInvalidPc
        | Code::cudaErrorLaunchFailure
        | Code::cudaErrorECCUncorrectable
        | Code::cudaErrorNvlinkUncorrectable
        | Code::cudaErrorContained
        | Code::cudaErrorTensorMemoryLeak
        | Code::cudaErrorExternalDevice => (
            ErrorKind::DeviceLost,
            "the device is lost until the process restarts, and compute-sanitizer finds the kernel at fault",
        ),
        Code::cudaErrorMpsClientTerminated => (
            ErrorKind::DeviceLost,
            "the MPS server has ended this process's use of the device, which is lost until the process restarts",
        ),
        Code::cudaErrorStubLibrary => (
            ErrorKind::Unavailable,
            "the toolkit's stub of libcuda was loaded in place of the driver; take its `stubs` folder off the library path",
        ),
        Code::cudaErrorInitializationError => (
            ErrorKind::Unavailable,
            "if this process was forked after any code had started CUDA, that is the cause; fork first, or exec",
        ),
        Code::cudaErrorJitCompilerNotFound => (
            ErrorKind::Module,
            "the driver's compiler for PTX, libnvidia-ptxjitcompiler, is missing; install all of the driver, or load a cubin",
        ),
        Code::cudaErrorJitCompilationDisabled => (
            ErrorKind::Module,
            "compiling PTX is turned off; unset CUDA_DISABLE_PTX_JIT, or load a cubin",
        ),
        Code::cudaErrorInsufficientDriver
        | Code::cudaErrorCallRequiresNewerDriver
        | Code::cudaErrorSystemDriverMismatch
        | Code::cudaErrorCompatNotSupportedOnDevice => (
            ErrorKind::Unavailable,
            "install or update the NVIDIA driver",
        ),
        Code::cudaErrorNoDevice | Code::cudaErrorDevicesUnavailable => (
            ErrorKind::Unavailable,
            "check nvidia-smi and CUDA_VISIBLE_DEVICES",
        ),
        Code::cudaErrorCudartUnloading
        | Code::cudaErrorSystemNotReady
        | Code::cudaErrorSharedObjectInitFailed
        | Code::cudaErrorSharedObjectSymbolNotFound => return (ErrorKind::Unavailable, None),
        Code::cudaErrorMemoryAllocation => return (ErrorKind::OutOfMemory, None),
        Code::cudaErrorUnsupportedPtxVersion => (
            ErrorKind::Module,
            "compile the PTX with an older toolkit, or update the driver",
        ),
        Code::cudaErrorNoKernelImageForDevice => (
            ErrorKind::Module,
            "compile for this device's compute capability, or include PTX",
        ),
        Code::cudaErrorInvalidPtx
        | Code::cudaErrorInvalidKernelImage
        | Code::cudaErrorInvalidSource => {
            return (ErrorKind::Module, None);
        }
        Code::cudaErrorStreamCaptureUnjoined => (
            ErrorKind::Capture,
            "make the captured stream wait for every stream that waited for it",
        ),
        Code::cudaErrorStreamCaptureUnsupported => (
            ErrorKind::Capture,
            "a capture cannot hold that call, so make it before or between launches. Captured code \
             must not synchronize, call cudaMalloc, prefetch managed memory, make a batched copy or \
             launch a graph",
        ),
        Code::cudaErrorStreamCaptureImplicit => (
            ErrorKind::Capture,
            "stream 0, the default stream, was used during a capture; give that work the captured stream. If \
             the capture is of another thread's work, give that graph GraphOptions::allow_default_stream",
        ),
        Code::cudaErrorStreamCaptureMerge => (
            ErrorKind::Capture,
            "a library's own stream stays in a capture from its first use there to the end, so it cannot \
             also serve a conditional's body or a recording made meanwhile; let the library use the \
             stream that the closure is given, or make the whole graph with Graph::record",
        ),
        Code::cudaErrorStreamCaptureIsolation | Code::cudaErrorCapturedEvent => (
            ErrorKind::Capture,
            "an event was recorded on one side of the capture and used on the other",
        ),
        Code::cudaErrorStreamCaptureInvalidated => (
            ErrorKind::Capture,
            "an earlier call broke the capture. Captured code must not synchronize, call cudaMalloc, \
             use the default stream or make a launch that fails",
        ),
        Code::cudaErrorStreamCaptureUnmatched | Code::cudaErrorStreamCaptureWrongThread => (
            ErrorKind::Capture,
            "a capture must end on the stream and the thread that began it",
        ),
        Code::cudaErrorNotSupported => return (ErrorKind::Unsupported, None),
        _ => return (ErrorKind::Cuda, None),
    };
    (kind, Some(advice))
}
