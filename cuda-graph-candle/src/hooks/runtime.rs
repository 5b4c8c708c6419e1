//! The hooks on the runtime, which candle's quantized and mixture-of-experts kernels call, as does other CUDA C++
//! that is linked into the program.
//!
//! nvcc adds `_ptsz` or `_ptds` to a name where stream 0 means the thread's own stream.

use std::cell::Cell;

use cuda_graph::LaunchConfig;
use cuda_graph::sys::{cudaMemcpyKind, dim3};

use super::current::{
    after_flush, allocate, allocate_now, free, free_now, record_quietly, unrepeatable,
};
use super::functions::Function;
use super::operation::Operation;
use super::stream::PER_THREAD;
use super::symbols::{Forward, hooks};
use super::{Address, CAPTURE_UNSUPPORTED, Handle, Status, gate};

type Arguments = *const *const u8;

hooks! {
    // CUDA 13 launches a kernel by its handle, and CUDA 12 by its symbol.
    fn __cudaLaunchKernel(kernel: Handle, grid: dim3, block: dim3, arguments: Arguments, shared: usize, stream: Handle) =>
        |forward| launch(Function::Kernel(kernel), [grid, block], arguments, shared, stream, forward);
    fn __cudaLaunchKernel_ptsz(kernel: Handle, grid: dim3, block: dim3, arguments: Arguments, shared: usize, stream: Handle) =>
        |forward| launch(Function::Kernel(kernel), [grid, block], arguments, shared, own(stream), forward);
    fn cudaLaunchKernel(symbol: Handle, grid: dim3, block: dim3, arguments: Arguments, shared: usize, stream: Handle) =>
        |forward| launch(Function::Symbol(symbol), [grid, block], arguments, shared, stream, forward);
    fn cudaLaunchKernel_ptsz(symbol: Handle, grid: dim3, block: dim3, arguments: Arguments, shared: usize, stream: Handle) =>
        |forward| launch(Function::Symbol(symbol), [grid, block], arguments, shared, own(stream), forward);

    fn cudaMemsetAsync(target: Address, value: i32, bytes: usize, stream: Handle) =>
        |forward| record_quietly(stream, forward, Operation::Fill { target, value: value as u8, bytes });
    fn cudaMemsetAsync_ptsz(target: Address, value: i32, bytes: usize, stream: Handle) =>
        |forward| record_quietly(own(stream), forward, Operation::Fill { target, value: value as u8, bytes });

    fn cudaMemcpyAsync(target: Address, source: Address, bytes: usize, kind: u32, stream: Handle) =>
        |forward| copy([target, source], bytes, kind, stream, forward);
    fn cudaMemcpyAsync_ptsz(target: Address, source: Address, bytes: usize, kind: u32, stream: Handle) =>
        |forward| copy([target, source], bytes, kind, own(stream), forward);

    fn cudaMallocAsync(address: *mut Address, bytes: usize, stream: Handle) =>
        |forward| allocate(address, bytes, stream, &clearing_errors(forward));
    fn cudaMallocAsync_ptsz(address: *mut Address, bytes: usize, stream: Handle) =>
        |forward| allocate(address, bytes, own(stream), &clearing_errors(forward));
    fn cudaMalloc(address: *mut Address, bytes: usize) => |forward| allocate_now(&clearing_errors(forward));
    fn cudaFreeAsync(address: Address, stream: Handle) => |forward| free(address, stream, forward);
    fn cudaFreeAsync_ptsz(address: Address, stream: Handle) => |forward| free(address, own(stream), forward);
    fn cudaFree(address: Address) => |forward| free_now(address, forward);

    fn cudaDeviceSynchronize() =>
        |forward| unrepeatable(&|| gate::without_guards(forward).unwrap_or(CAPTURE_UNSUPPORTED));

    fn cudaEventQuery(event: Handle) => unrepeatable;
    fn cudaEventRecord(event: Handle, stream: Handle) => unrepeatable;
    fn cudaEventRecord_ptsz(event: Handle, stream: Handle) => unrepeatable;
    fn cudaEventSynchronize(event: Handle) => unrepeatable;
    fn cudaFreeHost(pointer: Handle) => unrepeatable;
    fn cudaFuncSetAttribute(symbol: Handle, attribute: u32, value: i32) => after_flush;
    fn cudaHostAlloc(pointer: *mut Handle, bytes: usize, flags: u32) => unrepeatable;
    fn cudaMallocHost(pointer: *mut Handle, bytes: usize) => unrepeatable;
    fn cudaMallocManaged(address: *mut Address, bytes: usize, flags: u32) => unrepeatable;
    fn cudaMemcpy(target: Handle, source: Handle, bytes: usize, kind: u32) => unrepeatable;
    fn cudaMemcpy_ptds(target: Handle, source: Handle, bytes: usize, kind: u32) => unrepeatable;
    fn cudaMemset(target: Address, value: i32, bytes: usize) => unrepeatable;
    fn cudaMemset_ptds(target: Address, value: i32, bytes: usize) => unrepeatable;
    fn cudaStreamQuery(stream: Handle) => unrepeatable;
    fn cudaStreamQuery_ptsz(stream: Handle) => unrepeatable;
    fn cudaStreamSynchronize(stream: Handle) => unrepeatable;
    fn cudaStreamSynchronize_ptsz(stream: Handle) => unrepeatable;
    fn cudaStreamWaitEvent(stream: Handle, event: Handle, flags: u32) => unrepeatable;
    fn cudaStreamWaitEvent_ptsz(stream: Handle, event: Handle, flags: u32) => unrepeatable;
}

// These are the program's own runtime, which need not be the copy that the core has loaded. Calling them also keeps
// that library linked in a program that otherwise uses only its hooked functions.
unsafe extern "C" {
    fn cudaGetFuncBySymbol(function: *mut Handle, symbol: Handle) -> Status;
    safe fn cudaGetLastError() -> Status;
}

/// For a call that may be made twice. Thrust would take the first try's error for one of its next launch.
fn clearing_errors(forward: Forward<'_>) -> impl Fn() -> Status {
    let is_retry = Cell::new(false);
    move || {
        if is_retry.replace(true) {
            cudaGetLastError();
        }
        forward()
    }
}

fn own(stream: Handle) -> Handle {
    if stream == 0 { PER_THREAD } else { stream }
}

/// # Safety
/// As for `cudaLaunchKernel`.
unsafe fn launch(
    function: Function,
    sizes: [dim3; 2],
    arguments: Arguments,
    shared: usize,
    stream: Handle,
    forward: Forward<'_>,
) -> Status {
    let [grid, block] = sizes.map(|dim3 { x, y, z }| [x, y, z]);
    let (config, shared_bytes) = (
        LaunchConfig::new(grid, block),
        shared.try_into().unwrap_or(u32::MAX),
    );
    // SAFETY: the caller's promise.
    unsafe {
        record_quietly(
            stream,
            forward,
            Operation::Launch {
                function,
                config,
                shared_bytes,
                arguments,
            },
        )
    }
}

/// # Safety
/// As for `cudaMemcpyAsync`.
unsafe fn copy(
    [target, source]: [Address; 2],
    bytes: usize,
    kind: u32,
    stream: Handle,
    forward: Forward<'_>,
) -> Status {
    let operation = match cudaMemcpyKind(kind as _) {
        cudaMemcpyKind::cudaMemcpyDeviceToDevice => Operation::Copy {
            target,
            source,
            bytes,
        },
        cudaMemcpyKind::cudaMemcpyHostToDevice => Operation::Upload {
            target,
            source: source as _,
            bytes,
        },
        _ => return unrepeatable(forward),
    };
    // SAFETY: the caller's promise.
    unsafe { record_quietly(stream, forward, operation) }
}

/// The driver's function for a `__global__` symbol.
pub(super) fn function_of(symbol: Handle) -> Option<Handle> {
    let mut function = 0;
    // SAFETY: the output is a valid place, and the runtime only looks the symbol up.
    let status = unsafe { cudaGetFuncBySymbol(&mut function, symbol) };
    if status != super::SUCCESS {
        cudaGetLastError();
        return None;
    }
    Some(function)
}
