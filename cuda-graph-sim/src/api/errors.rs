//! The names of the error codes that the simulator gives, or that tests are likely to inject.

use std::ffi::CStr;

use crate::model::error::Code;

macro_rules! descriptions {
    ($($name:ident: $text:literal,)*) => {
        /// The name and the meaning of `code`.
        pub fn describe(code: Code) -> (&'static CStr, &'static CStr) {
            match code {
                $(Code::$name => (const { terminated(concat!(stringify!($name), "\0")) }, $text),)*
                _ => (c"unrecognized error code", c"unrecognized error code"),
            }
        }
    };
}

const fn terminated(text: &str) -> &CStr {
    match CStr::from_bytes_with_nul(text.as_bytes()) {
        Ok(text) => text,
        Err(_) => panic!("not a C string"),
    }
}

descriptions! {
    cudaSuccess: c"no error",
    cudaErrorInvalidValue: c"invalid argument",
    cudaErrorMemoryAllocation: c"out of memory",
    cudaErrorInitializationError: c"initialization error",
    cudaErrorCudartUnloading: c"the runtime is shutting down",
    cudaErrorInvalidConfiguration: c"invalid launch configuration",
    cudaErrorInvalidPitchValue: c"invalid pitch",
    cudaErrorInvalidMemcpyDirection: c"invalid copy direction",
    cudaErrorInsufficientDriver: c"the driver is missing, or older than the runtime",
    cudaErrorInvalidDeviceFunction: c"invalid device function",
    cudaErrorNoDevice: c"no device was found",
    cudaErrorInvalidDevice: c"invalid device ordinal",
    cudaErrorInvalidKernelImage: c"invalid kernel image",
    cudaErrorNoKernelImageForDevice: c"no kernel image suits the device",
    cudaErrorInvalidPtx: c"the PTX does not compile",
    cudaErrorUnsupportedPtxVersion: c"the PTX is newer than the driver",
    cudaErrorSharedObjectSymbolNotFound: c"a symbol of a shared object is missing",
    cudaErrorSharedObjectInitFailed: c"a shared object could not be initialized",
    cudaErrorInvalidResourceHandle: c"invalid resource handle",
    cudaErrorIllegalState: c"the operation is not possible in this state",
    cudaErrorLossyQuery: c"the query would leave out information",
    cudaErrorSymbolNotFound: c"named symbol not found",
    cudaErrorNotReady: c"device not ready",
    cudaErrorIllegalAddress: c"illegal memory access",
    cudaErrorLaunchOutOfResources: c"the launch needs too many resources",
    cudaErrorAssert: c"an assertion failed on the device",
    cudaErrorLaunchFailure: c"unspecified launch failure",
    cudaErrorCooperativeLaunchTooLarge: c"the cooperative launch has too many blocks",
    cudaErrorNotPermitted: c"operation not permitted",
    cudaErrorNotSupported: c"operation not supported",
    cudaErrorStreamCaptureUnsupported: c"the operation is not allowed during a capture",
    cudaErrorStreamCaptureInvalidated: c"an earlier error ruined the capture",
    cudaErrorStreamCaptureMerge: c"the operation would merge two captures",
    cudaErrorStreamCaptureUnmatched: c"the capture began on another stream",
    cudaErrorStreamCaptureUnjoined: c"the capture has a fork that was not joined",
    cudaErrorStreamCaptureIsolation: c"the dependency crosses the capture's boundary",
    cudaErrorStreamCaptureImplicit: c"the legacy stream would depend on a capture",
    cudaErrorCapturedEvent: c"the event was last recorded in a capture",
    cudaErrorStreamCaptureWrongThread: c"the capture began on another thread",
    cudaErrorGraphExecUpdateFailure: c"the exec cannot be updated in this way",
    cudaErrorInvalidClusterSize: c"invalid cluster size",
    cudaErrorUnknown: c"unknown error",
}
