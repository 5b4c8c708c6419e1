//! The driver and the program's own runtime, as the simulated calls of the same meaning.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::null_mut;

use cuda_graph::sys::{self, cudaEvent_t as Event, cudaStream_t as Stream, dim3};

use super::{bodies, give};

type Pointer = *mut c_void;

const ANY_WAY: sys::cudaMemcpyKind = sys::cudaMemcpyKind::cudaMemcpyDefault;

/// Calls one of the driver's functions that the simulator has.
///
/// # Safety
/// The function takes up to four words, and these are right for it.
unsafe fn driver(name: &CStr, [a, b, c, d]: [usize; 4]) -> u32 {
    type Function = unsafe extern "C" fn(usize, usize, usize, usize) -> u32;
    let mut function = null_mut();
    // SAFETY: the caller's promise.
    unsafe {
        let _ = sys::cudaGetDriverEntryPointByVersion(
            name.as_ptr(),
            &mut function,
            12000,
            0,
            null_mut(),
        );
        let function = std::mem::transmute::<Pointer, Option<Function>>(function);
        function.expect("the simulator has it")(a, b, c, d)
    }
}

bodies! {
    cuInit() => 0;
    cuGetErrorName(code: sys::cudaError_t, name: *mut *const c_char) => give(name, sys::cudaGetErrorName(code));
    cuGetErrorString(code: sys::cudaError_t, text: *mut *const c_char) => give(text, sys::cudaGetErrorString(code));
    cuDeviceGet(device: *mut i32, ordinal: i32) => give(device, ordinal);
    cuDeviceGetAttribute(value: *mut i32, attribute: sys::cudaDeviceAttr, device: i32) =>
        sys::cudaDeviceGetAttribute(value, attribute, device).0;
    cuDevicePrimaryCtxRetain(context: usize, device: i32) =>
        driver(c"cuDevicePrimaryCtxRetain", [context, device as usize, 0, 0]);
    cuDevicePrimaryCtxRelease_v2() => 0;
    cuCtxGetCurrent(context: usize) => driver(c"cuCtxGetCurrent", [context, 0, 0, 0]);
    cuCtxSetCurrent(context: usize) => driver(c"cuCtxSetCurrent", [context, 0, 0, 0]);
    cuCtxSynchronize() => sys::cudaDeviceSynchronize().0;

    cuStreamCreate(stream: *mut Stream, flags: u32) => sys::cudaStreamCreateWithFlags(stream, flags).0;
    cuStreamDestroy_v2(stream: Stream) => sys::cudaStreamDestroy(stream).0;
    cuStreamIsCapturing(stream: Stream, status: *mut sys::cudaStreamCaptureStatus) =>
        sys::cudaStreamIsCapturing(stream, status).0;
    cuStreamQuery(stream: Stream) => sys::cudaStreamQuery(stream).0;
    cuStreamSynchronize(stream: Stream) => sys::cudaStreamSynchronize(stream).0;
    cuStreamWaitEvent(stream: Stream, event: Event, flags: u32) => sys::cudaStreamWaitEvent(stream, event, flags).0;
    cuEventCreate(event: *mut Event, flags: u32) => sys::cudaEventCreateWithFlags(event, flags).0;
    cuEventDestroy_v2(event: Event) => sys::cudaEventDestroy(event).0;
    cuEventRecord(event: Event, stream: Stream) => sys::cudaEventRecord(event, stream).0;
    cuEventSynchronize(event: Event) => sys::cudaEventSynchronize(event).0;

    cuMemAllocAsync(address: *mut Pointer, bytes: usize, stream: Stream) => sys::cudaMallocAsync(address, bytes, stream).0;
    cuMemFreeAsync(address: Pointer, stream: Stream) => sys::cudaFreeAsync(address, stream).0;
    cuMemHostAlloc(address: *mut Pointer, bytes: usize) => sys::cudaMallocHost(address, bytes).0;
    cuMemFreeHost(address: Pointer) => sys::cudaFreeHost(address).0;
    cuMemcpyHtoDAsync_v2(to: Pointer, from: Pointer, bytes: usize, stream: Stream) =>
        sys::cudaMemcpyAsync(to, from, bytes, ANY_WAY, stream).0;
    cuMemcpyDtoHAsync_v2(to: Pointer, from: Pointer, bytes: usize, stream: Stream) =>
        sys::cudaMemcpyAsync(to, from, bytes, ANY_WAY, stream).0;
    cuMemcpyDtoDAsync_v2(to: Pointer, from: Pointer, bytes: usize, stream: Stream) =>
        sys::cudaMemcpyAsync(to, from, bytes, ANY_WAY, stream).0;
    cuMemsetD8Async(to: Pointer, value: u8, bytes: usize, stream: Stream) =>
        sys::cudaMemsetAsync(to, value.into(), bytes, stream).0;
    cuPointerGetAttributes(count: u32, attributes: usize, outputs: usize, address: usize) =>
        driver(c"cuPointerGetAttributes", [count as usize, attributes, outputs, address]);
    cuDeviceGetMemPool(pool: *mut sys::cudaMemPool_t, device: i32) => sys::cudaDeviceGetDefaultMemPool(pool, device).0;
    cuMemPoolGetAttribute(pool: sys::cudaMemPool_t, attribute: sys::cudaMemPoolAttr, value: Pointer) =>
        sys::cudaMemPoolGetAttribute(pool, attribute, value).0;

    cuModuleLoadData(module: *mut sys::cudaLibrary_t, image: Pointer) =>
        sys::cudaLibraryLoadData(module, image, null_mut(), null_mut(), 0, null_mut(), null_mut(), 0).0;
    cuModuleUnload(module: sys::cudaLibrary_t) => sys::cudaLibraryUnload(module).0;
    cuModuleGetFunction(function: *mut sys::cudaKernel_t, module: sys::cudaLibrary_t, name: *const c_char) =>
        sys::cudaLibraryGetKernel(function, module, name).0;
    cuKernelGetFunction(function: *mut Pointer, kernel: Pointer) => give(function, kernel);
    // The hooks ask only for the most threads, which is attribute 0, and the most dynamic shared memory.
    cuFuncGetAttribute(value: *mut i32, attribute: u32) => give(value, if attribute == 0 { 1024 } else { 48 << 10 });
    cuLaunchKernel(
        function: Pointer, grid_x: u32, grid_y: u32, grid_z: u32, x: u32, y: u32, z: u32,
        shared: u32, stream: Stream, arguments: *mut Pointer
    ) => {
        let grid = dim3 { x: grid_x, y: grid_y, z: grid_z };
        sys::cudaLaunchKernel(function, grid, dim3 { x, y, z }, arguments, shared as usize, stream).0
    };

    __cudaLaunchKernel(kernel: Pointer, grid: dim3, block: dim3, arguments: *mut Pointer, shared: usize, stream: Stream) =>
        sys::cudaLaunchKernel(kernel, grid, block, arguments, shared, stream).0;
    cudaMalloc(address: *mut Pointer, bytes: usize) => sys::cudaMalloc(address, bytes).0;
    cudaGetLastError() => sys::cudaGetLastError().0;
    cudaFree(address: Pointer) => sys::cudaFree(address).0;
    cudaMemcpyAsync(to: Pointer, from: Pointer, bytes: usize, kind: sys::cudaMemcpyKind, stream: Stream) =>
        sys::cudaMemcpyAsync(to, from, bytes, kind, stream).0;
    cudaMemsetAsync(to: Pointer, value: i32, bytes: usize, stream: Stream) => sys::cudaMemsetAsync(to, value, bytes, stream).0;
    cudaStreamSynchronize(stream: Stream) => sys::cudaStreamSynchronize(stream).0;
}
