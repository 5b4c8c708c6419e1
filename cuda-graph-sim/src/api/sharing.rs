//! Pools that another process can map. The one simulated process plays both parts.

use std::ffi::c_void;

use cuda_graph_sys::{
    cudaMemAllocationHandleType as HandleType, cudaMemPool_t,
    cudaMemPoolPtrExportData as ExportData,
};

use super::argument::Out;
use super::pool::live;
use crate::model::Lock;
use crate::model::error::{INVALID, Result, ensure};
use crate::model::handle::Handle;
use crate::model::memory::Source;
use crate::model::pool::Pool;

/// The descriptor is a real one, and says nothing.
///
/// # Safety
///
/// `out` is valid for writing an `int`.
pub unsafe fn export_pool(
    sim: &mut Lock,
    #[cfg_attr(not(unix), expect(unused_variables))] out: *mut c_void,
    pool: Handle,
    kind: HandleType,
    _flags: u32,
) -> Result {
    let is_descriptor = kind == HandleType::cudaMemHandleTypePosixFileDescriptor;
    ensure(
        live(sim, pool)?.shareable && is_descriptor && cfg!(unix),
        INVALID,
    )?;
    sim.pools[pool].exported = true;
    #[cfg(unix)]
    {
        let file = std::fs::File::open("/dev/null").map_err(|_| INVALID)?;
        // SAFETY: the caller's promise.
        unsafe {
            out.cast::<i32>()
                .write(std::os::fd::IntoRawFd::into_raw_fd(file))
        };
    }
    Ok(())
}

pub fn import_pool(
    sim: &mut Lock,
    out: Out<cudaMemPool_t>,
    descriptor: usize,
    _: HandleType,
    _flags: u32,
) -> Result {
    ensure(descriptor != 0, INVALID)?;
    let mut pool = Pool::on(sim.current_device()?);
    pool.created = true;
    out.set_pointer(sim.pools.insert(pool))
}

pub fn export_pointer(sim: &mut Lock, out: Out<ExportData>, address: usize) -> Result {
    let Source::Pool(pool) = sim.memory.block_to_free(address)?.source else {
        return Err(INVALID.into());
    };
    sim.check_device(sim.pools[pool].device)?;
    ensure(sim.pools[pool].exported, INVALID)?;
    let mut data = ExportData::default();
    *data.reserved.first_chunk_mut().ok_or(INVALID)? = address.to_le_bytes();
    out.set(data)
}

/// As on a GPU, importing it again gives the same address, and one free ends both.
pub fn import_pointer(
    sim: &mut Lock,
    out: Out<*mut c_void>,
    pool: Handle,
    data: Option<&mut ExportData>,
) -> Result {
    live(sim, pool)?;
    let address = data.and_then(|data| data.reserved.first_chunk());
    let address = usize::from_le_bytes(*address.ok_or(INVALID)?);
    sim.memory.block_to_free(address)?.imported = true;
    out.set_pointer(address)
}
