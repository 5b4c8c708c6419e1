//! What holds for every toolkit and link mode, with or without a driver.

use std::ffi::CStr;

use cuda_graph_sys::*;

#[test]
fn the_runtime_is_of_the_bindings_major_version_or_says_why_it_is_missing() {
    let mut version = 0;
    // SAFETY: `version` is valid for writes.
    let status = unsafe { cudaRuntimeGetVersion(&mut version) };
    if load_error().is_some() {
        assert_eq!(build_info::LINK, "load");
        assert_eq!(status, cudaError_t::cudaErrorSharedObjectInitFailed);
    } else {
        assert_eq!(status, cudaError_t::cudaSuccess);
        assert_eq!(version.unsigned_abs() / 1000, CUDART_VERSION / 1000);
    }
}

#[test]
fn a_machine_that_cannot_run_cuda_gives_a_code_that_says_why() {
    let (mut driver, mut count) = (0, 0);
    // SAFETY: both pointers are valid for writes.
    let status = unsafe {
        cudaDriverGetVersion(&mut driver);
        cudaGetDeviceCount(&mut count)
    };
    if load_error().is_some() {
        assert_eq!(status, cudaError_t::cudaErrorSharedObjectInitFailed);
    } else if driver.unsigned_abs() / 1000 < CUDART_VERSION / 1000 {
        assert_eq!(status, cudaError_t::cudaErrorInsufficientDriver);
    } else {
        assert_eq!(count > 0, status == cudaError_t::cudaSuccess);
    }
}

#[test]
fn any_code_has_a_name() {
    // SAFETY: the function takes any code and returns a static C string.
    let name = |code| unsafe { CStr::from_ptr(cudaGetErrorName(code)) };
    assert_eq!(
        name(cudaError_t::cudaErrorSharedObjectInitFailed),
        c"cudaErrorSharedObjectInitFailed"
    );
    assert_eq!(name(cudaError_t(123_456)), c"unrecognized error code");
}

/// Compiles only if each `compat` function takes these arguments, which are CUDA 13's.
macro_rules! signatures {
    ($($(#[$since:meta])? $name:ident($($argument:ident: $type:ty),*);)*) => {$(
        $(#[$since])?
        const _: unsafe fn($($type),*) -> cudaError_t =
            // SAFETY: never called.
            |$($argument),*| unsafe { compat::$name($($argument),*) };
    )*};
}

#[allow(
    unused,
    clippy::type_complexity,
    reason = "old toolkits use few of the aliases"
)]
mod cuda_13_signatures {
    use std::ffi::{c_int, c_uint, c_ulonglong, c_void};

    #[cfg(cuda_12_3)]
    use cuda_graph_sys::cudaGraphEdgeData as Edge;
    use cuda_graph_sys::{
        cudaGraph_t as Graph, cudaGraphNode_t as Node, cudaStream_t as Stream, *,
    };

    signatures! {
        cudaGetDeviceProperties(properties: *mut cudaDeviceProp, device: c_int);
        cudaSignalExternalSemaphoresAsync(
            semaphores: *const cudaExternalSemaphore_t,
            params: *const cudaExternalSemaphoreSignalParams, count: c_uint, stream: Stream);
        cudaWaitExternalSemaphoresAsync(
            semaphores: *const cudaExternalSemaphore_t,
            params: *const cudaExternalSemaphoreWaitParams, count: c_uint, stream: Stream);
        #[cfg(cuda_12_2)] cudaMemAdvise(
            memory: *const c_void, size: usize, advice: cudaMemoryAdvise, at: cudaMemLocation);
        #[cfg(cuda_12_2)] cudaMemPrefetchAsync(
            memory: *const c_void, size: usize, to: cudaMemLocation, flags: c_uint, stream: Stream);
        #[cfg(cuda_12_3)] cudaGraphAddDependencies(
            graph: Graph, from: *const Node, to: *const Node, edges: *const Edge, count: usize);
        #[cfg(cuda_12_3)] cudaGraphRemoveDependencies(
            graph: Graph, from: *const Node, to: *const Node, edges: *const Edge, count: usize);
        #[cfg(cuda_12_3)] cudaGraphAddNode(
            node: *mut Node, graph: Graph, after: *const Node, edges: *const Edge, count: usize,
            params: *mut cudaGraphNodeParams);
        #[cfg(cuda_12_3)] cudaGraphGetEdges(
            graph: Graph, from: *mut Node, to: *mut Node, edges: *mut Edge, count: *mut usize);
        #[cfg(cuda_12_3)] cudaGraphNodeGetDependencies(
            node: Node, nodes: *mut Node, edges: *mut Edge, count: *mut usize);
        #[cfg(cuda_12_3)] cudaGraphNodeGetDependentNodes(
            node: Node, nodes: *mut Node, edges: *mut Edge, count: *mut usize);
        #[cfg(cuda_12_3)] cudaStreamGetCaptureInfo(
            stream: Stream, status: *mut cudaStreamCaptureStatus, id: *mut c_ulonglong,
            graph: *mut Graph, nodes: *mut *const Node, edges: *mut *const Edge, count: *mut usize);
        #[cfg(cuda_12_3)] cudaStreamUpdateCaptureDependencies(
            stream: Stream, nodes: *mut Node, edges: *const Edge, count: usize, flags: c_uint);
        #[cfg(cuda_12_8)] cudaEventElapsedTime(ms: *mut f32, start: cudaEvent_t, end: cudaEvent_t);
        #[cfg(cuda_12_8)] cudaMemcpyBatchAsync(
            to: *const *mut c_void, from: *const *const c_void, sizes: *const usize, count: usize,
            attrs: *mut cudaMemcpyAttributes, starts: *mut usize, kinds: usize, stream: Stream);
        #[cfg(cuda_12_8)] cudaMemcpy3DBatchAsync(
            count: usize, ops: *mut cudaMemcpy3DBatchOp, flags: c_ulonglong, stream: Stream);
    }
}
