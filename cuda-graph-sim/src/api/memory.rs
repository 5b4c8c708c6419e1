//! Allocating and freeing.

use std::ffi::c_void;
use std::ptr::NonNull;

use cuda_graph_sys::{
    cudaInvalidDeviceId, cudaMemAttachGlobal, cudaMemLocation, cudaMemoryAdvise, cudaMemoryType,
    cudaPointerAttributes,
};

use super::argument::{Out, pointer};
use crate::model::Lock;
use crate::model::error::{Code, INVALID, Result, ensure};
use crate::model::handle::Handle;
use crate::model::history::{Actor, Label};
use crate::model::memory::{Source, Space};
use crate::model::work::Work;

pub fn malloc(sim: &mut Lock, out: Out<*mut c_void>, len: usize) -> Result {
    let device = sim.current_device()?;
    sim.forbidden_in_capture()?;
    sim.find_room(device, len)?;
    sim.devices[device].malloced += len;
    out.set_pointer(if len == 0 {
        0
    } else {
        sim.memory
            .reuse_or_allocate(len, device, Source::Malloc, None)?
    })
}

pub fn host_alloc(sim: &mut Lock, out: Out<*mut c_void>, len: usize, _flags: u32) -> Result {
    let device = sim.current_device()?;
    sim.forbidden_in_capture()?;
    out.set_pointer(if len == 0 {
        0
    } else {
        sim.memory
            .reuse_or_allocate(len, device, Source::Pinned, None)?
    })
}

pub fn malloc_managed(sim: &mut Lock, out: Out<*mut c_void>, len: usize, flags: u32) -> Result {
    let device = sim.current_device()?;
    sim.forbidden_in_capture()?;
    ensure(len > 0 && flags == cudaMemAttachGlobal, INVALID)?;
    out.set_pointer(sim.memory.allocate(len, device, Source::Managed)?)
}

pub fn advise(
    sim: &mut Lock,
    address: usize,
    len: usize,
    _: cudaMemoryAdvise,
    _: cudaMemLocation,
) -> Result {
    sim.current_device()?;
    ensure(
        len > 0 && sim.memory.space(address, len)? == Space::Managed,
        INVALID,
    )
}

pub fn prefetch(
    sim: &mut Lock,
    address: usize,
    len: usize,
    _: cudaMemLocation,
    _flags: u32,
    stream: Handle,
) -> Result {
    let stream = sim.usable(stream)?;
    sim.refuse_capture(stream)?;
    ensure(
        sim.config.concurrent_managed_access,
        Code::cudaErrorInvalidDevice,
    )?;
    ensure(
        len > 0 && sim.memory.space(address, len)? == Space::Managed,
        INVALID,
    )?;
    sim.submit(stream, Work::Nothing)
}

/// # Safety
///
/// The memory is valid until it is unregistered.
pub unsafe fn register(sim: &mut Lock, start: *mut c_void, len: usize, _flags: u32) -> Result {
    let device = sim.current_device()?;
    sim.forbidden_in_capture()?;
    let start = NonNull::new(start.cast())
        .filter(|_| len > 0)
        .ok_or(INVALID)?;
    // SAFETY: the caller's promise.
    unsafe { sim.memory.register(start, len, device) }
}

pub fn free(sim: &mut Lock, address: usize) -> Result {
    let frees = |source| {
        !matches!(
            source,
            Source::Pinned | Source::Registered | Source::Reserved
        )
    };
    free_now(sim, address, "cudaFree", frees)
}

pub fn free_host(sim: &mut Lock, address: usize) -> Result {
    free_now(sim, address, "cudaFreeHost", |source| {
        source == Source::Pinned
    })
}

pub fn unregister(sim: &mut Lock, address: usize) -> Result {
    free_now(sim, address, "cudaHostUnregister", |source| {
        source == Source::Registered
    })
}

/// `frees` says whether the function of this `name` is the one for a kind of memory.
pub(super) fn free_now(
    sim: &mut Lock,
    address: usize,
    name: &'static str,
    frees: fn(Source) -> bool,
) -> Result {
    sim.current_device()?;
    sim.forbidden_in_capture()?;
    if address == 0 {
        return Ok(());
    }
    let block = sim.memory.block_to_free(address)?;
    let (source, device) = (block.source, block.device);
    ensure(frees(source), INVALID)?;
    if std::mem::take(&mut block.imported) {
        return Ok(());
    }
    // Stream-ordered memory is freed on the caller's word that its uses are over.
    if source == Source::Malloc || source.is_on_host() {
        sim.wait_for_device(device)?;
    }
    sim.disown(address)?;
    sim.retire(address);
    sim.memory.vacate(address, None);
    sim.schedule.chains.host_step(None);
    let label = Label { name, stream: None };
    let moment = sim.schedule.chains.host.clone();
    let race = sim.memory.unmap(
        address,
        Actor {
            label,
            moment: &moment,
        },
    );
    sim.violations.extend(race);
    Ok(())
}

pub fn malloc_async(sim: &mut Lock, out: Out<*mut c_void>, len: usize, stream: Handle) -> Result {
    let resolved = sim.resolve(stream)?;
    let pool = sim.devices[sim.streams[resolved].device].default_pool;
    malloc_from_pool(sim, out, len, pool, stream)
}

pub fn malloc_from_pool(
    sim: &mut Lock,
    out: Out<*mut c_void>,
    len: usize,
    pool: Handle,
    stream: Handle,
) -> Result {
    let stream = sim.usable(stream)?;
    let device = super::pool::live(sim, pool)?.device;
    let capturing = sim.capturing(stream)?;
    if !capturing {
        sim.forbidden_in_capture()?;
    }
    if len == 0 {
        return out.set_pointer(0);
    }
    let source = if capturing {
        ensure(len <= sim.config.memory, Code::cudaErrorMemoryAllocation)?;
        Source::Graph
    } else {
        sim.draw(pool, len)?;
        Source::Pool(pool)
    };
    let address = sim
        .memory
        .reuse_or_allocate(len, device, source, Some(stream))?;
    if let Some(capture) = sim.capture_of(stream) {
        let graph = sim.captures[capture].graph;
        sim.take_addresses(graph, address, len)?;
    }
    sim.submit(stream, Work::Allocate(address))?;
    out.set_pointer(address)
}

pub fn free_async(sim: &mut Lock, address: usize, stream: Handle) -> Result {
    let stream = sim.usable(stream)?;
    ensure(sim.config.pools, Code::cudaErrorNotSupported)?;
    if address == 0 {
        return Ok(());
    }
    let source = sim.memory.block_to_free(address)?.source;
    if sim.capturing(stream)? {
        ensure(source == Source::Graph, INVALID)?;
        let capture = sim.frontier(stream)?.capture;
        let graph = sim.captures[capture].graph;
        sim.leave_addresses(graph, address)?;
    } else {
        sim.forbidden_in_capture()?;
        ensure(!source.is_on_host() && source != Source::Reserved, INVALID)?;
        sim.disown(address)?;
        sim.memory.vacate(address, Some(stream));
    }
    sim.submit(stream, Work::Free(address))
}

pub fn info(sim: &mut Lock, free: Out<usize>, total: Out<usize>) -> Result {
    free.offer(sim.free_memory(sim.current_device()?));
    total.offer(sim.config.memory);
    Ok(())
}

pub fn pointer_attributes(
    sim: &mut Lock,
    out: Out<cudaPointerAttributes>,
    address: usize,
) -> Result {
    let mut attributes = cudaPointerAttributes {
        device: cudaInvalidDeviceId,
        ..Default::default()
    };
    if let Some((_, block)) = sim.memory.live_block(address)
        && sim.memory.id_at(address).is_some()
    {
        (attributes.device, attributes.devicePointer) = (block.device as i32, pointer(address));
        (attributes.type_, attributes.hostPointer) = match block.source {
            Source::Pinned | Source::Registered => {
                (cudaMemoryType::cudaMemoryTypeHost, pointer(address))
            }
            Source::Managed => (cudaMemoryType::cudaMemoryTypeManaged, pointer(address)),
            _ => (cudaMemoryType::cudaMemoryTypeDevice, pointer(0)),
        };
    }
    out.set(attributes)
}
