//! Devices and their properties.

use std::ffi::c_char;

use cuda_graph_sys::{CUDART_VERSION, cudaDeviceAttr as Attribute, cudaDeviceProp, cudaUUID_t};

use super::argument::{Argument, Out};
use crate::model::error::{Code, Result, unmodelled};
use crate::model::transfer::Operand;
use crate::model::{Lock, limits, thread};

const NAME: &str = "cuda-graph simulator (not a GPU)";

/// # Safety
///
/// `out` is null or valid for writes.
pub unsafe fn driver_version(out: *mut i32) -> Code {
    // SAFETY: the caller's promise.
    version(unsafe { Out::receive(out) }, Lock::take().config.driver)
}

/// # Safety
///
/// `out` is null or valid for writes.
pub unsafe fn runtime_version(out: *mut i32) -> Code {
    // SAFETY: the caller's promise.
    version(unsafe { Out::receive(out) }, CUDART_VERSION)
}

fn version(out: Out<i32>, version: u32) -> Code {
    out.set(version as i32)
        .map_or_else(|failure| failure.code, |()| Code::cudaSuccess)
}

pub fn count(sim: &mut Lock, out: Out<i32>) -> Result {
    out.set(sim.devices.len() as i32)
}

pub fn current(_: &mut Lock, out: Out<i32>) -> Result {
    out.set(thread::DEVICE.get() as i32)
}

pub fn set_current(sim: &mut Lock, device: i32) -> Result {
    thread::DEVICE.set(sim.ordinal(device)?);
    Ok(())
}

pub fn can_access(sim: &mut Lock, out: Out<i32>, device: i32, peer: i32) -> Result {
    out.set((sim.ordinal(device)? != sim.ordinal(peer)? && sim.config.peer_access).into())
}

pub fn synchronize(sim: &mut Lock) -> Result {
    let device = sim.current_device()?;
    let on_device = sim
        .captures
        .iter()
        .filter(|(_, capture)| sim.streams[capture.streams[0]].device == device);
    let captures: Vec<_> = on_device.map(|(capture, _)| capture).collect();
    sim.invalidate(&captures, Code::cudaErrorStreamCaptureUnsupported)?;
    sim.wait_for_device(device)
}

pub fn priority_range(_: &mut Lock, least: Out<i32>, greatest: Out<i32>) -> Result {
    least.offer(0);
    greatest.offer(limits::GREATEST_PRIORITY);
    Ok(())
}

fn describe(sim: &Lock, device: i32) -> Result<cudaDeviceProp> {
    sim.ordinal(device)?;
    Ok(cudaDeviceProp {
        name: std::array::from_fn(|index| {
            NAME.as_bytes().get(index).map_or(0, |&byte| byte as c_char)
        }),
        major: limits::COMPUTE_CAPABILITY as i32 / 10,
        minor: limits::COMPUTE_CAPABILITY as i32 % 10,
        totalGlobalMem: sim.config.memory,
        multiProcessorCount: limits::MULTIPROCESSORS as i32,
        warpSize: limits::WARP as i32,
        maxThreadsPerBlock: limits::THREADS_PER_BLOCK as i32,
        maxThreadsPerMultiProcessor: limits::THREADS_PER_MULTIPROCESSOR as i32,
        maxBlocksPerMultiProcessor: limits::BLOCKS_PER_MULTIPROCESSOR as i32,
        maxThreadsDim: limits::BLOCK.map(|limit| limit as i32),
        maxGridSize: limits::GRID.map(|limit| limit as i32),
        sharedMemPerBlock: limits::SHARED,
        sharedMemPerBlockOptin: limits::SHARED_OPT_IN,
        sharedMemPerMultiprocessor: limits::SHARED_PER_MULTIPROCESSOR,
        reservedSharedMemPerBlock: limits::SHARED_RESERVED,
        regsPerMultiprocessor: limits::REGISTERS,
        l2CacheSize: limits::L2,
        accessPolicyMaxWindowSize: limits::L2_WINDOW,
        uuid: cudaUUID_t {
            bytes: [device as c_char; 16],
        },
        pciBusID: device + 1,
        memPitch: Operand::LARGEST_PITCH,
        memoryPoolsSupported: sim.config.pools.into(),
        memoryPoolSupportedHandleTypes: sim.config.pools.into(),
        managedMemory: 1,
        concurrentManagedAccess: sim.config.concurrent_managed_access.into(),
        pageableMemoryAccess: sim.config.pageable_memory_access.into(),
        hostRegisterSupported: 1,
        hostRegisterReadOnlySupported: 1,
        canUseHostPointerForRegisteredMem: 1,
        cooperativeLaunch: 1,
        clusterLaunch: 1,
        unifiedAddressing: 1,
        streamPrioritiesSupported: 1,
        ..Default::default()
    })
}

pub fn properties(sim: &mut Lock, out: Out<cudaDeviceProp>, device: i32) -> Result {
    out.set(describe(sim, device)?)
}

pub fn attribute(sim: &mut Lock, out: Out<i32>, attribute: Attribute, device: i32) -> Result {
    let device = describe(sim, device)?;
    out.set(match attribute {
        Attribute::cudaDevAttrComputeCapabilityMajor => device.major,
        Attribute::cudaDevAttrComputeCapabilityMinor => device.minor,
        Attribute::cudaDevAttrMultiProcessorCount => device.multiProcessorCount,
        Attribute::cudaDevAttrWarpSize => device.warpSize,
        Attribute::cudaDevAttrMaxThreadsPerBlock => device.maxThreadsPerBlock,
        Attribute::cudaDevAttrMaxThreadsPerMultiProcessor => device.maxThreadsPerMultiProcessor,
        Attribute::cudaDevAttrMaxBlocksPerMultiprocessor => device.maxBlocksPerMultiProcessor,
        Attribute::cudaDevAttrMaxBlockDimX => device.maxThreadsDim[0],
        Attribute::cudaDevAttrMaxBlockDimY => device.maxThreadsDim[1],
        Attribute::cudaDevAttrMaxBlockDimZ => device.maxThreadsDim[2],
        Attribute::cudaDevAttrMaxGridDimX => device.maxGridSize[0],
        Attribute::cudaDevAttrMaxGridDimY => device.maxGridSize[1],
        Attribute::cudaDevAttrMaxGridDimZ => device.maxGridSize[2],
        Attribute::cudaDevAttrMaxSharedMemoryPerBlock => device.sharedMemPerBlock as i32,
        Attribute::cudaDevAttrMaxSharedMemoryPerBlockOptin => device.sharedMemPerBlockOptin as i32,
        Attribute::cudaDevAttrMaxSharedMemoryPerMultiprocessor => {
            device.sharedMemPerMultiprocessor as i32
        }
        Attribute::cudaDevAttrMaxPitch => device.memPitch as i32,
        Attribute::cudaDevAttrMemoryPoolsSupported => device.memoryPoolsSupported,
        Attribute::cudaDevAttrCooperativeLaunch => device.cooperativeLaunch,
        Attribute::cudaDevAttrClusterLaunch => device.clusterLaunch,
        Attribute::cudaDevAttrUnifiedAddressing => device.unifiedAddressing,
        Attribute::cudaDevAttrStreamPrioritiesSupported => device.streamPrioritiesSupported,
        _ => return unmodelled(attribute),
    })
}
