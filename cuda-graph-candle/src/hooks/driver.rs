//! The hooks on the driver: the calls of cudarc's that are worth recording, or that a guard would not allow.

use std::ffi::{c_char, c_void};

use cuda_graph::LaunchConfig;

use super::current::{
    after_flush, allocate, allocate_now, download, free, free_now, record, taking_memory,
    unrepeatable, wait,
};
use super::functions::{Function, forget_functions, note_module};
use super::operation::Operation;
use super::symbols::hooks;
use super::{Address, CAPTURE_UNSUPPORTED, Handle, SUCCESS, Status, current, gate};

hooks! {
    fn cuMemAllocAsync(address: *mut Address, bytes: usize, stream: Handle) =>
        |forward| allocate(address, bytes, stream, forward);
    fn cuMemFreeAsync(address: Address, stream: Handle) => |forward| free(address, stream, forward);
    fn cuMemFree_v2(address: Address) => |forward| free_now(address, forward);

    fn cuLaunchKernel(
        function: Handle, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32,
        shared_bytes: u32, stream: Handle, arguments: *const *const u8, extra: *mut *mut c_void,
    ) => |forward| {
        if !extra.is_null() {
            return unrepeatable(forward);
        }
        let config = LaunchConfig::new([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
        record(stream, forward, Operation::Launch { function: Function::Driver(function), config, shared_bytes, arguments })
    };
    fn cuMemcpyHtoDAsync_v2(target: Address, source: *const u8, bytes: usize, stream: Handle) =>
        |forward| record(stream, forward, Operation::Upload { target, source, bytes });
    fn cuMemcpyDtoDAsync_v2(target: Address, source: Address, bytes: usize, stream: Handle) =>
        |forward| record(stream, forward, Operation::Copy { target, source, bytes });
    fn cuMemsetD8Async(target: Address, value: u8, bytes: usize, stream: Handle) =>
        |forward| record(stream, forward, Operation::Fill { target, value, bytes });

    fn cuEventCreate(event: *mut Handle, flags: u32) => |forward| current::create_event(event, flags, forward);
    fn cuEventDestroy_v2(event: Handle) => |forward| current::destroy_event(event, forward);
    fn cuModuleGetFunction(function: *mut Handle, module: Handle, name: *const c_char) =>
        |forward| current::find_function(function, module, name, forward);

    fn cuMemcpyDtoHAsync_v2(target: *mut u8, source: Address, bytes: usize, stream: Handle) => download;
    fn cuMemcpyDtoH_v2(target: *mut u8, source: Address, bytes: usize) => download;
    fn cuStreamSynchronize(stream: Handle) => wait;
    fn cuEventSynchronize(event: Handle) => wait;
    fn cuCtxSynchronize() => |forward| wait(&|| gate::without_guards(forward).unwrap_or(CAPTURE_UNSUPPORTED));

    fn cuFuncSetAttribute(function: Handle, attribute: u32, value: i32) => after_flush;
    fn cuStreamIsCapturing(stream: Handle, status: *mut u32) => after_flush;
    fn cuModuleLoad(module: *mut Handle, path: Handle) => taking_memory;
    fn cuModuleLoadData(module: *mut Handle, image: *const c_char) => |forward| {
        let status = taking_memory(forward);
        if status == SUCCESS {
            note_module(*module, image);
        }
        status
    };
    fn cuModuleUnload(module: Handle) => |_| current::destroy(move || {
        forget_functions(module);
        real::cuModuleUnload(module)
    });
    // The libraries' handles that use the stream may still be waiting to be destroyed.
    fn cuStreamDestroy_v2(stream: Handle) => |_| current::destroy(move || real::cuStreamDestroy_v2(stream));

    fn cuEventQuery(event: Handle) => unrepeatable;
    fn cuEventRecord(event: Handle, stream: Handle) => unrepeatable;
    fn cuGraphLaunch(exec: Handle, stream: Handle) => unrepeatable;
    fn cuLaunchHostFunc(stream: Handle, function: Handle, data: Handle) => unrepeatable;
    fn cuMemAllocFromPoolAsync(address: *mut Address, bytes: usize, pool: Handle, stream: Handle) => allocate_now;
    fn cuMemAllocManaged(address: *mut Address, bytes: usize, flags: u32) => unrepeatable;
    fn cuMemAlloc_v2(address: *mut Address, bytes: usize) => allocate_now;
    fn cuMemFreeHost(pointer: Handle) => unrepeatable;
    fn cuMemHostAlloc(pointer: *mut Handle, bytes: usize, flags: u32) => unrepeatable;
    fn cuMemcpyDtoD_v2(target: Address, source: Address, bytes: usize) => unrepeatable;
    fn cuMemcpyHtoD_v2(target: Address, source: *const u8, bytes: usize) => unrepeatable;
    fn cuMemcpyPeerAsync(target: Address, to: Handle, source: Address, from: Handle, bytes: usize, stream: Handle) => unrepeatable;
    fn cuMemsetD8_v2(target: Address, value: u8, bytes: usize) => unrepeatable;
    fn cuStreamBeginCapture_v2(stream: Handle, mode: u32) => unrepeatable;
    fn cuStreamQuery(stream: Handle) => unrepeatable;
    fn cuStreamWaitEvent(stream: Handle, event: Handle, flags: u32) => unrepeatable;
}
