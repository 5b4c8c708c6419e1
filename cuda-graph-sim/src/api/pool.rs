//! Memory pools, and the memory of allocation nodes.

use std::ffi::c_void;

use cuda_graph_sys::{
    compat, cudaGraphMemAttributeType as GraphAttribute, cudaMemAllocationType,
    cudaMemLocationType, cudaMemPool_t, cudaMemPoolAttr as Attribute, cudaMemPoolProps,
};

use super::argument::{Argument, Out, array};
use crate::model::Lock;
use crate::model::error::{Code, INVALID, Result, ensure, unmodelled};
use crate::model::handle::Handle;
use crate::model::pool::Pool;
use crate::{Violation, ViolationKind};

fn supported(sim: &Lock, device: usize) -> Result<usize> {
    sim.check_device(device)?;
    ensure(sim.config.pools, Code::cudaErrorNotSupported).map(|()| device)
}

/// The pool, if the program may still use it.
pub fn live(sim: &mut Lock, pool: Handle) -> Result<&mut Pool> {
    supported(sim, sim.pools.get(pool)?.device)?;
    match &mut sim.pools[pool] {
        pool if pool.destroyed => {
            Err(Violation::new(ViolationKind::UseAfterFree, "the pool is destroyed").into())
        }
        pool => Ok(pool),
    }
}

pub fn create(
    sim: &mut Lock,
    out: Out<cudaMemPool_t>,
    properties: Option<&cudaMemPoolProps>,
) -> Result {
    let properties = properties.ok_or(INVALID)?;
    ensure(
        properties.allocType == cudaMemAllocationType::cudaMemAllocationTypePinned,
        INVALID,
    )?;
    if properties.location.type_ != cudaMemLocationType::cudaMemLocationTypeDevice {
        return unmodelled(properties.location.type_);
    }
    let mut pool = Pool::on(supported(
        sim,
        sim.ordinal(compat::location_id(&properties.location))?,
    )?);
    sim.forbidden_in_capture()?;
    (pool.created, pool.limit) = (true, properties.maxSize);
    pool.shareable = properties.handleTypes.0 != 0;
    out.set_pointer(sim.pools.insert(pool))
}

pub fn destroy(sim: &mut Lock, pool: Handle) -> Result {
    if sim.pools.get_to_release(pool)?.destroyed {
        return Err(
            Violation::new(ViolationKind::DoubleFree, "the pool is already destroyed").into(),
        );
    }
    ensure(live(sim, pool)?.created, INVALID)?;
    sim.forbidden_in_capture()?;
    (sim.pools[pool].destroyed, sim.pools[pool].release_threshold) = (true, 0);
    sim.trim(pool, 0);
    Ok(())
}

pub fn default(sim: &mut Lock, out: Out<cudaMemPool_t>, device: i32) -> Result {
    out.set_pointer(sim.devices[supported(sim, sim.ordinal(device)?)?].default_pool)
}

pub fn trim(sim: &mut Lock, pool: Handle, keep: usize) -> Result {
    live(sim, pool)?;
    sim.forbidden_in_capture()?;
    sim.trim(pool, keep);
    Ok(())
}

/// # Safety
///
/// `value` is null, or points at a value of the attribute's type.
pub unsafe fn set_attribute(
    sim: &mut Lock,
    pool: Handle,
    attribute: Attribute,
    value: *mut c_void,
) -> Result {
    sim.forbidden_in_capture()?;
    let pool = live(sim, pool)?;
    let (field, only_reset) = match attribute {
        // The model's reuse never makes one stream wait for another.
        Attribute::cudaMemPoolReuseAllowInternalDependencies => return Ok(()),
        Attribute::cudaMemPoolAttrReleaseThreshold => (&mut pool.release_threshold, None),
        Attribute::cudaMemPoolAttrUsedMemHigh => (&mut pool.used.peak, Some(pool.used.now)),
        Attribute::cudaMemPoolAttrReservedMemHigh => {
            (&mut pool.reserved.peak, Some(pool.reserved.now))
        }
        _ => return unmodelled(attribute),
    };
    // SAFETY: these three attributes are 64-bit counts.
    let value = unsafe { array(value.cast::<u64>(), 1) }?[0];
    ensure(only_reset.is_none() || value == 0, INVALID)?;
    *field = only_reset.unwrap_or(value as usize);
    Ok(())
}

/// # Safety
///
/// `out` is null, or valid for writing a value of the attribute's type.
pub unsafe fn attribute(
    sim: &mut Lock,
    pool: Handle,
    attribute: Attribute,
    out: *mut c_void,
) -> Result {
    let pool = live(sim, pool)?;
    let bytes = match attribute {
        Attribute::cudaMemPoolAttrReleaseThreshold => pool.release_threshold,
        Attribute::cudaMemPoolAttrUsedMemCurrent => pool.used.now,
        Attribute::cudaMemPoolAttrUsedMemHigh => pool.used.peak,
        Attribute::cudaMemPoolAttrReservedMemCurrent => pool.reserved.now,
        Attribute::cudaMemPoolAttrReservedMemHigh => pool.reserved.peak,
        _ => return unmodelled(attribute),
    };
    // SAFETY: these attributes are 64-bit counts.
    unsafe { Out::receive(out.cast::<u64>()) }.set(bytes as u64)
}

/// # Safety
///
/// `out` is null, or valid for writing 64 bits.
pub unsafe fn graph_attribute(
    sim: &mut Lock,
    device: i32,
    which: GraphAttribute,
    out: *mut c_void,
) -> Result {
    let pool = sim.devices[sim.ordinal(device)?].graph_pool;
    let same = match which {
        GraphAttribute::cudaGraphMemAttrUsedMemCurrent => Attribute::cudaMemPoolAttrUsedMemCurrent,
        GraphAttribute::cudaGraphMemAttrUsedMemHigh => Attribute::cudaMemPoolAttrUsedMemHigh,
        GraphAttribute::cudaGraphMemAttrReservedMemCurrent => {
            Attribute::cudaMemPoolAttrReservedMemCurrent
        }
        GraphAttribute::cudaGraphMemAttrReservedMemHigh => {
            Attribute::cudaMemPoolAttrReservedMemHigh
        }
        _ => return Err(INVALID.into()),
    };
    // SAFETY: the caller's promise.
    unsafe { attribute(sim, pool, same, out) }
}

pub fn trim_graph_memory(sim: &mut Lock, device: i32) -> Result {
    let pool = sim.devices[sim.ordinal(device)?].graph_pool;
    trim(sim, pool, 0)
}

/// # Safety
///
/// `list` holds `count` entries.
pub unsafe fn set_access(
    sim: &mut Lock,
    pool: Handle,
    list: *const cuda_graph_sys::cudaMemAccessDesc,
    count: usize,
) -> Result {
    sim.pools.get(pool)?;
    ensure(sim.config.peer_access, Code::cudaErrorInvalidDevice)?;
    // SAFETY: the caller's promise.
    for access in unsafe { super::argument::array(list, count) }? {
        let peer = sim.ordinal(cuda_graph_sys::compat::location_id(&access.location))?;
        sim.memory.opened.push((pool, peer));
    }
    Ok(())
}
