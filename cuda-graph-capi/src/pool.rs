//! Memory pools.

use cuda_graph::{MemoryPool, PoolOptions};

use crate::handle::{create, destroy, device_of, get, put};
use crate::status::{Failure, boundary, cgr_status};

/// Stream-ordered device memory, which is kept for reuse.
pub struct cgr_pool(pub(crate) MemoryPool);

/// A figure that `cgr_pool_stat` reads.
pub type cgr_pool_figure = i32;
/// Bytes asked for by live buffers, and by those that graphs keep alive.
pub const CGR_POOL_IN_USE: cgr_pool_figure = 1;
/// The most that `CGR_POOL_IN_USE` has been.
pub const CGR_POOL_PEAK: cgr_pool_figure = 2;
/// Bytes that the pool holds of the device's memory.
pub const CGR_POOL_RESERVED: cgr_pool_figure = 3;

/// Makes a pool that refuses to have more than `limit` bytes in use. `SIZE_MAX` is no limit.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_pool_create(
    device: i32,
    limit: usize,
    out: *mut *mut cgr_pool,
) -> cgr_status {
    let options = PoolOptions::new().limit(limit);
    let make = || {
        Ok(cgr_pool(MemoryPool::with_options(
            &device_of(device)?,
            options,
        )?))
    };
    // SAFETY: the contract.
    unsafe { create(out, make) }
}

/// Reads one of the pool's figures.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_pool_stat(
    pool: *const cgr_pool,
    figure: cgr_pool_figure,
    out: *mut u64,
) -> cgr_status {
    boundary(|| {
        // SAFETY: the contract.
        let stats = unsafe { get(pool) }?.0.stats()?;
        let value = match figure {
            CGR_POOL_IN_USE => stats.in_use,
            CGR_POOL_PEAK => stats.peak,
            CGR_POOL_RESERVED => stats.reserved,
            _ => return Err(Failure::invalid(format!("a pool has no figure {figure}"))),
        };
        // SAFETY: the contract.
        unsafe { put(out, value as u64) }
    })
}

/// Does `cgr_collect`, and gives back to the device the pool's memory that nothing needs.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_pool_trim(pool: *const cgr_pool) -> cgr_status {
    // SAFETY: the contract.
    boundary(|| Ok(unsafe { get(pool) }?.0.trim()?))
}

/// Destroys the handle. The pool lives on while it has buffers.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_pool_destroy(pool: *mut cgr_pool) -> cgr_status {
    // SAFETY: the contract.
    unsafe { destroy(pool) }
}

/// Releases everything that was destroyed and that the device has finished with, and calls the
/// destructors that are due. Most of that also happens in passing. It may wait for the whole device.
#[unsafe(no_mangle)]
pub extern "C" fn cgr_collect(device: i32) -> cgr_status {
    boundary(|| Ok(device_of(device)?.collect()?))
}
