//! The functions of the driver API that reserve addresses and map memory to them.

use std::mem::transmute;

use cuda_graph_sys::driver::{
    CUdevice_attribute as DeviceAttribute, CUdeviceptr_v2 as Address,
    CUmemAccessDesc_v1 as AccessDescription, CUmemAllocationGranularity_flags as Granularity,
    CUmemAllocationProp_v1 as Properties, CUmemGenericAllocationHandle_v1 as PhysicalHandle,
    CUmemLocation, CUresult,
};

use super::argument::{Argument, Out};
use super::driver::enter;
use super::memory::free_now;
use crate::model::Lock;
use crate::model::error::{Code, INVALID, Result, ensure, unmodelled};
use crate::model::mappings::{PAGE, Physical};
use crate::model::memory::{Source, already_freed};
use crate::model::thread::LAST_ERROR;
use crate::watch::observe;

/// The runtime's interception does not see the driver's calls, so this shows them to its observer.
fn observed(name: &'static str, call: impl FnOnce(&mut Lock) -> Result) -> CUresult {
    let pending = LAST_ERROR.get();
    let injected = observe(name);
    LAST_ERROR.set(pending);
    injected.map_or_else(|| enter(name, call), |code| CUresult(code.0))
}

fn supported(name: &'static str, call: impl FnOnce(&mut Lock) -> Result) -> CUresult {
    observed(name, |sim| {
        ensure(sim.config.virtual_memory, Code::cudaErrorNotSupported)?;
        call(sim)
    })
}

/// # Safety
///
/// `out` is valid for writes.
pub unsafe extern "C" fn device_attribute(
    out: *mut i32,
    attribute: DeviceAttribute,
    _device: i32,
) -> CUresult {
    observed("cuDeviceGetAttribute", |sim| {
        if attribute != DeviceAttribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED {
            return unmodelled(attribute);
        }
        // SAFETY: the caller's promise.
        unsafe { Out::receive(out) }.set(sim.config.virtual_memory.into())
    })
}

/// # Safety
///
/// `out` is valid for writes.
pub unsafe extern "C" fn granularity(
    out: *mut usize,
    _: *const Properties,
    _: Granularity,
) -> CUresult {
    // SAFETY: the caller's promise.
    let out = unsafe { Out::receive(out) };
    supported("cuMemGetAllocationGranularity", |_| out.set(PAGE))
}

/// # Safety
///
/// `out` is valid for writes.
pub unsafe extern "C" fn reserve(
    out: *mut Address,
    len: usize,
    _alignment: usize,
    _hint: Address,
    _flags: u64,
) -> CUresult {
    supported("cuMemAddressReserve", |sim| {
        ensure(len > 0 && len.is_multiple_of(PAGE), INVALID)?;
        ensure(len < 1 << 47, Code::cudaErrorMemoryAllocation)?;
        let left = sim.config.address_space - sim.reserved_addresses;
        ensure(len <= left, Code::cudaErrorMemoryAllocation)?;
        let device = sim.current_device()?;
        let address = sim.memory.allocate(len, device, Source::Reserved)?;
        sim.reserved_addresses += len;
        // SAFETY: the caller's promise.
        unsafe { Out::receive(out) }.set(address as Address)
    })
}

pub extern "C" fn free_addresses(address: Address, len: usize) -> CUresult {
    supported("cuMemAddressFree", |sim| {
        let block = sim.memory.block_to_free(address as usize)?;
        ensure(block.len == len && block.backed() == 0, INVALID)?;
        free_now(sim, address as usize, "cuMemAddressFree", |source| {
            source == Source::Reserved
        })?;
        sim.reserved_addresses -= len;
        Ok(())
    })
}

/// # Safety
///
/// `out` is valid for writes, and `properties` for reads.
pub unsafe extern "C" fn create(
    out: *mut PhysicalHandle,
    len: usize,
    properties: *const Properties,
    _flags: u64,
) -> CUresult {
    supported("cuMemCreate", |sim| {
        // SAFETY: the caller's promise. A location is a kind and an id, however the toolkit wraps the id.
        let (out, [_, device]) = unsafe {
            (
                Out::receive(out),
                transmute::<CUmemLocation, [i32; 2]>((*properties).location),
            )
        };
        let device = sim.ordinal(device)?;
        sim.check_device(device)?;
        ensure(len > 0 && len.is_multiple_of(PAGE), INVALID)?;
        sim.find_room(device, len)?;
        sim.devices[device].malloced += len;
        let physical = Physical {
            device,
            len,
            released: false,
            mapped: false,
        };
        out.set(sim.physical.insert(physical) as PhysicalHandle)
    })
}

pub extern "C" fn release(physical: PhysicalHandle) -> CUresult {
    supported("cuMemRelease", |sim| {
        let physical = physical as usize;
        if std::mem::replace(&mut sim.physical.get_mut(physical)?.released, true) {
            return Err(already_freed(physical).into());
        }
        sim.free_if_unused(physical)
    })
}

pub extern "C" fn map(
    address: Address,
    len: usize,
    offset: usize,
    physical: PhysicalHandle,
    _flags: u64,
) -> CUresult {
    supported("cuMemMap", |sim| {
        ensure(offset == 0, Code::cudaErrorNotSupported)?;
        sim.map_physical(address as usize, len, physical as usize)
    })
}

pub extern "C" fn set_access(
    address: Address,
    len: usize,
    _: *const AccessDescription,
    _count: usize,
) -> CUresult {
    supported("cuMemSetAccess", |sim| {
        sim.allow_access(address as usize, len)
    })
}

pub extern "C" fn unmap(address: Address, len: usize) -> CUresult {
    supported("cuMemUnmap", |sim| {
        sim.unmap_physical(address as usize, len)
    })
}
