//! What CUDA keeps for each thread. It has no destructor, so it works inside other destructors.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering};

use cuda_graph_sys::cudaStreamCaptureMode;

use super::error::Code;

thread_local! {
    pub static DEVICE: Cell<usize> = const { Cell::new(0) };
    /// Whether the context of `DEVICE` is current.
    pub static HAS_CONTEXT: Cell<bool> = const { Cell::new(false) };
    pub static LAST_ERROR: Cell<Code> = const { Cell::new(Code::cudaSuccess) };
    pub static CAPTURE_MODE: Cell<cudaStreamCaptureMode> =
        const { Cell::new(cudaStreamCaptureMode::cudaStreamCaptureModeGlobal) };
    /// Set on the thread that runs host functions, which may not call CUDA.
    pub static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
    static ID: Cell<u64> = const { Cell::new(0) };
}

/// A number that no other thread has or will have.
pub fn id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    if ID.get() == 0 {
        ID.set(NEXT.fetch_add(1, Ordering::Relaxed));
    }
    ID.get()
}
