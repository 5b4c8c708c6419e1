//! Contexts. The model has only each device's primary one, which is made when it is first needed.
//!
//! The library asks about them in nearly every call. No failure is injected into those calls, and they
//! are neither counted nor logged.

use std::sync::atomic::{AtomicU64, Ordering};

use cuda_graph_sys::driver::{CUcontext, CUresult, CUstream};

use super::argument::pointer;
use crate::model::{Lock, thread};

/// A context's handle is this plus its device.
const FIRST_HANDLE: usize = 0xc0_0000;

/// A bit for each of the first 64 devices.
static MADE: AtomicU64 = AtomicU64::new(0);

/// Lists the ordinals of the simulated devices on which this process has a context.
pub fn devices_with_a_context() -> Vec<usize> {
    (0..64)
        .filter(|device| MADE.load(Ordering::Relaxed) >> device & 1 == 1)
        .collect()
}

fn make(device: usize) -> CUcontext {
    MADE.fetch_or(
        1u64.checked_shl(device as u32).unwrap_or(0),
        Ordering::Relaxed,
    );
    pointer(FIRST_HANDLE + device)
}

/// Nearly every call of the runtime gives its thread a context, if that has none.
pub(super) fn bind_for(call: &str) {
    const NEED_NONE: [&str; 5] = [
        "cudaGetDevice",
        "cudaGetDeviceCount",
        "cudaGetDeviceProperties",
        "cudaGetDriverEntryPointByVersion",
        "cudaDeviceCanAccessPeer",
    ];
    if call.starts_with("cuda") && !NEED_NONE.contains(&call) {
        thread::HAS_CONTEXT.set(true);
        make(thread::DEVICE.get());
    }
}

/// # Safety
///
/// `out` is valid for writes.
pub unsafe extern "C" fn retain_primary(out: *mut CUcontext, device: i32) -> CUresult {
    // SAFETY: the caller's promise.
    unsafe { out.write(make(device as usize)) };
    CUresult::CUDA_SUCCESS
}

/// # Safety
///
/// `out` is valid for writes.
pub unsafe extern "C" fn current(out: *mut CUcontext) -> CUresult {
    let handle = if thread::HAS_CONTEXT.get() {
        FIRST_HANDLE + thread::DEVICE.get()
    } else {
        0
    };
    // SAFETY: the caller's promise.
    unsafe { out.write(pointer(handle)) };
    CUresult::CUDA_SUCCESS
}

pub extern "C" fn set_current(context: CUcontext) -> CUresult {
    thread::HAS_CONTEXT.set(!context.is_null());
    thread::DEVICE.set(context.addr().saturating_sub(FIRST_HANDLE));
    CUresult::CUDA_SUCCESS
}

/// # Safety
///
/// `out` is valid for writes.
pub unsafe extern "C" fn id(mut context: CUcontext, out: *mut u64) -> CUresult {
    if context.is_null() {
        // SAFETY: the output is a valid place.
        let _ = unsafe { current(&mut context) };
    }
    if context.is_null() {
        return CUresult::CUDA_ERROR_INVALID_CONTEXT;
    }
    // SAFETY: the caller's promise.
    unsafe { out.write(context.addr() as u64) };
    CUresult::CUDA_SUCCESS
}

/// # Safety
///
/// `out` is valid for writes.
pub unsafe extern "C" fn of_stream(stream: CUstream, out: *mut CUcontext) -> CUresult {
    match Lock::take().streams.get(stream.addr()) {
        Ok(stream) => {
            // SAFETY: the caller's promise.
            unsafe { out.write(make(stream.device)) };
            CUresult::CUDA_SUCCESS
        }
        Err(failure) => CUresult(failure.code.0),
    }
}
