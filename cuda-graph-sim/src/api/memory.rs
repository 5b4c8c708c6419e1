//! Allocating and freeing.

use std::ffi::c_void;

use cuda_graph_sys::{cudaInvalidDeviceId, cudaMemoryType, cudaPointerAttributes};

use super::argument::{Out, pointer};
use crate::model::Lock;
use crate::model::error::{Code, INVALID, Result, ensure};
use crate::model::handle::Handle;
use crate::model::history::{Actor, Label};
use crate::model::memory::Source;
use crate::model::work::Work;

pub fn malloc(sim: &mut Lock, out: Out<*mut c_void>, len: usize) -> Result {
    let device = sim.current_device()?;
    sim.forbidden_in_capture()?;
    ensure(
        len <= sim.free_memory(device),
        Code::cudaErrorMemoryAllocation,
    )?;
    sim.devices[device].malloced += len;
    out.set_pointer(if len == 0 {
        0
    } else {
        sim.memory.allocate(len, device, Source::Malloc)?
    })
}

pub fn host_alloc(sim: &mut Lock, out: Out<*mut c_void>, len: usize, _flags: u32) -> Result {
    let device = sim.current_device()?;
    sim.forbidden_in_capture()?;
    out.set_pointer(if len == 0 {
        0
    } else {
        sim.memory.allocate(len, device, Source::Pinned)?
    })
}

pub fn free(sim: &mut Lock, address: usize) -> Result {
    free_now(sim, address, false)
}

pub fn free_host(sim: &mut Lock, address: usize) -> Result {
    free_now(sim, address, true)
}

fn free_now(sim: &mut Lock, address: usize, pinned: bool) -> Result {
    sim.current_device()?;
    sim.forbidden_in_capture()?;
    if address == 0 {
        return Ok(());
    }
    let block = sim.memory.block_to_free(address)?;
    let (source, device) = (block.source, block.device);
    ensure(pinned == (source == Source::Pinned), INVALID)?;
    // Stream-ordered memory is freed on the caller's word that its uses are over.
    if matches!(source, Source::Malloc | Source::Pinned) {
        sim.wait_for_device(device)?;
    }
    sim.disown(address)?;
    sim.retire(address);
    sim.schedule.chains.host_step(None);
    let label = Label {
        name: if pinned { "cudaFreeHost" } else { "cudaFree" },
        stream: None,
    };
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
    let address = sim.memory.allocate(len, device, source)?;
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
    } else {
        sim.forbidden_in_capture()?;
        ensure(source != Source::Pinned, INVALID)?;
        sim.disown(address)?;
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
    if let Some((_, block)) = sim.memory.live_block(address) {
        (attributes.device, attributes.devicePointer) = (block.device as i32, pointer(address));
        (attributes.type_, attributes.hostPointer) = match block.source {
            Source::Pinned => (cudaMemoryType::cudaMemoryTypeHost, pointer(address)),
            _ => (cudaMemoryType::cudaMemoryTypeDevice, pointer(0)),
        };
    }
    out.set(attributes)
}
