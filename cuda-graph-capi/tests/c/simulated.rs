//! The C library with the simulator inside, and the hooks that the C and C++ tests declare for it.

use std::ffi::{CStr, c_char, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use cuda_graph::{Device, Module, Stream, sys};
use cuda_graph_capi::{CGR_OK, cgr_collect};

/// The kernels that the tests launch for themselves.
static OTHER_CODE: OnceLock<Module> = OnceLock::new();

/// Must come before any other call.
#[unsafe(no_mangle)]
pub extern "C" fn cgr_simulator_start() {
    cuda_graph_sim::init();
    // The first stream loads the library's own kernels, which are kept for good.
    let device = Device::new(0).unwrap();
    drop(Stream::new(&device));
    // SAFETY: the image is PTX that NVRTC wrote.
    OTHER_CODE
        .get_or_init(|| unsafe { Module::load(&device, cuda_graph_sim::kernels::BASIC) }.unwrap());
    complaints(false);
}

/// Runs all pending work, then prints and counts the races and uses after free so far, and the
/// graphs, execs, modules and captures that are still live.
#[unsafe(no_mangle)]
pub extern "C" fn cgr_simulator_complaints() -> usize {
    complaints(true)
}

/// The same, but the modules that are live now are accepted from here on. The library loads its own
/// kernels once, and keeps them.
#[unsafe(no_mangle)]
pub extern "C" fn cgr_simulator_complaints_after_warm_up() -> usize {
    complaints(false)
}

fn complaints(count_new_modules: bool) -> usize {
    static ACCEPTED_MODULES: AtomicUsize = AtomicUsize::new(0);
    let mut violations = cuda_graph_sim::take_violations();
    // A module is unloaded only once every stream is past it, the library's own included. The first
    // round may only put an event on each, and the second finds those done.
    for _ in 0..2 {
        assert_eq!(cgr_collect(0), CGR_OK);
        violations.extend(cuda_graph_sim::take_violations());
    }
    violations.iter().for_each(|one| eprintln!("{one}"));
    let live = cuda_graph_sim::live().unwrap_or_default();
    if !count_new_modules {
        ACCEPTED_MODULES.store(live.modules, Relaxed);
    }
    let modules = live.modules.saturating_sub(ACCEPTED_MODULES.load(Relaxed));
    let leaks = live.graphs + live.execs + modules + live.captures;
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

/// Whether the stream was made with `cudaStreamNonBlocking`.
///
/// # Safety
/// The stream is live.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_simulator_is_non_blocking(stream: sys::cudaStream_t) -> bool {
    let mut flags = 0;
    // SAFETY: the caller's promise; the output is a valid place.
    let _ = unsafe { sys::cudaStreamGetFlags(stream, &mut flags) };
    flags == sys::cudaStreamNonBlocking
}

/// Makes a call that fails, and leaves its error pending.
#[unsafe(no_mangle)]
pub extern "C" fn cgr_simulator_leave_an_error() {
    let mode = sys::cudaStreamCaptureMode::cudaStreamCaptureModeRelaxed;
    // SAFETY: CUDA refuses to capture stream 0.
    let _ = unsafe { sys::cudaStreamBeginCapture(std::ptr::null_mut(), mode) };
}

/// `cudaMalloc`, which gives null if it fails.
#[unsafe(no_mangle)]
pub extern "C" fn cgr_simulator_malloc(bytes: usize) -> *mut c_void {
    let mut address = std::ptr::null_mut();
    // SAFETY: the output is a valid place.
    let _ = unsafe { sys::cudaMalloc(&mut address, bytes) };
    address
}

/// `cudaFree`.
///
/// # Safety
/// As for that call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_simulator_free(address: *mut c_void) -> i32 {
    // SAFETY: the caller's promise.
    unsafe { sys::cudaFree(address) }.0 as i32
}

/// `cudaMallocAsync` of memory that is never used.
///
/// # Safety
/// The stream is live.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_simulator_malloc_async(
    bytes: usize,
    stream: sys::cudaStream_t,
) -> i32 {
    // SAFETY: the caller's promise; the output is a valid place.
    unsafe { sys::cudaMallocAsync(&mut std::ptr::null_mut(), bytes, stream) }.0 as i32
}

/// `cudaMemcpyAsync`.
///
/// # Safety
/// As for that call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_simulator_memcpy(
    to: *mut c_void,
    from: *const c_void,
    bytes: usize,
    stream: sys::cudaStream_t,
) -> i32 {
    let kind = sys::cudaMemcpyKind::cudaMemcpyDefault;
    // SAFETY: the caller's promise.
    unsafe { sys::cudaMemcpyAsync(to, from, bytes, kind, stream) }.0 as i32
}

/// `cudaLaunchKernel` of one block of a module's kernel. The error is taken, as it would stay in the program's own copy
/// of the runtime.
///
/// # Safety
/// As for that call. `kernel` names one of the simulator's basic kernels.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_simulator_launch(
    kernel: *const c_char,
    threads: u32,
    arguments: *mut *mut c_void,
    stream: sys::cudaStream_t,
) -> i32 {
    let along_x = |x| sys::dim3 { x, y: 1, z: 1 };
    let module = OTHER_CODE.get().expect("the simulator has started");
    // SAFETY: the caller's promise.
    unsafe {
        let kernel = module
            .kernel(CStr::from_ptr(kernel).to_str().unwrap())
            .unwrap();
        let _ = sys::cudaLaunchKernel(
            kernel.as_raw(),
            along_x(1),
            along_x(threads),
            arguments,
            0,
            stream,
        );
        sys::cudaGetLastError().0 as i32
    }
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
