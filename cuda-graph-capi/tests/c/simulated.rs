//! The C library with the simulator inside, and the hooks that `check.h` declares for it.

use std::ffi::c_void;

use cuda_graph::sys;
use cuda_graph_capi::{CGR_OK, cgr_collect};

/// Must come before any other call.
#[unsafe(no_mangle)]
pub extern "C" fn cgr_simulator_start() {
    cuda_graph_sim::init();
}

/// Runs all pending work, then prints and counts the races and uses after free so far, and the
/// graphs, execs, modules and captures that are still live.
#[unsafe(no_mangle)]
pub extern "C" fn cgr_simulator_complaints() -> usize {
    let mut violations = cuda_graph_sim::take_violations();
    // A module is unloaded only once every stream is past it, the library's own included.
    assert_eq!(cgr_collect(0), CGR_OK);
    violations.extend(cuda_graph_sim::take_violations());
    violations.iter().for_each(|one| eprintln!("{one}"));
    let live = cuda_graph_sim::live().unwrap_or_default();
    let leaks = live.graphs + live.execs + live.modules + live.captures;
    if leaks > 0 {
        eprintln!("{live:?}");
    }
    violations.len() + leaks
}

/// `cudaMemsetAsync`, since the simulator does not see the calls that C makes.
///
/// # Safety
/// As for that function.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_simulator_memset(
    address: *mut c_void,
    value: i32,
    bytes: usize,
    stream: sys::cudaStream_t,
) -> i32 {
    // SAFETY: the caller's promise.
    unsafe { sys::cudaMemsetAsync(address, value, bytes, stream) }.0 as i32
}

/// Whether a panic can still be caught once the library has been relinked for installing.
#[unsafe(no_mangle)]
pub extern "C" fn cgr_simulator_catches_a_panic() -> bool {
    std::panic::catch_unwind(|| std::panic::resume_unwind(Box::new(()))).is_err()
}

/// Foreign work that allocates, copies twice and frees.
///
/// # Safety
/// As for `cudaMemcpyAsync`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_simulator_copy_through_a_temporary(
    target: *mut c_void,
    source: *const c_void,
    bytes: usize,
    stream: sys::cudaStream_t,
) -> i32 {
    let (mut temporary, kind) = (std::ptr::null_mut(), sys::cudaMemcpyKind::cudaMemcpyDefault);
    // SAFETY: the caller's promise, and the temporary is as long as the copies.
    let statuses = unsafe {
        [
            sys::cudaMallocAsync(&mut temporary, bytes, stream),
            sys::cudaMemcpyAsync(temporary, source, bytes, kind, stream),
            sys::cudaMemcpyAsync(target, temporary, bytes, kind, stream),
            sys::cudaFreeAsync(temporary, stream),
        ]
    };
    statuses.iter().any(|status| status.0 != 0).into()
}
