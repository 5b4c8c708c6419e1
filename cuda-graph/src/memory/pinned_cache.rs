//! Pinned blocks, kept for reuse because allocating one is slow and freeing one waits for the device.

use std::ffi::c_void;
use std::sync::{Arc, Mutex};

use cuda_graph_sys as sys;

use super::free_list::{FreeList, capacity_for};
use super::{Allocator, FreeOnDrop};
use crate::device::{Block, BlockCache, Device, MemoryKind, PerDevice, ReleaseAfter, Resource};
use crate::error::{ErrorKind, Result};
use crate::runtime::{cuda, lock, out};

const MOST_CACHED: usize = 256 << 20;
const POLLS: usize = 4;

struct PinnedCache {
    device: Device,
    free: Mutex<FreeList>,
}

fn cache(device: Device) -> &'static PinnedCache {
    static CACHES: PerDevice<PinnedCache> = PerDevice::new();
    CACHES.get(device, |device| PinnedCache {
        device,
        free: Mutex::default(),
    })
}

/// Pinned memory with unspecified contents, which no device work uses.
pub(crate) fn allocate_pinned(
    device: Device,
    kind: MemoryKind,
    bytes: usize,
) -> Result<Arc<Resource>> {
    device.context()?;
    if bytes == 0 {
        return Ok(Resource::of_owner(device, kind, 0, 0, ()));
    }
    let cache = cache(device);
    let block = match cache.idle_block(bytes) {
        Some(block) => block,
        None => cache.new_block(bytes)?,
    };
    Ok(block.occupy(kind, bytes, cache))
}

/// A pinned copy of `data` that never changes.
pub(crate) fn snapshot(device: Device, data: &[u8]) -> Result<Arc<Resource>> {
    let resource = allocate_pinned(device, MemoryKind::Snapshot, data.len())?;
    if !data.is_empty() {
        // SAFETY: the block is large enough, idle, and ours alone.
        unsafe {
            std::ptr::copy_nonoverlapping(data.as_ptr(), resource.address as *mut u8, data.len())
        };
    }
    Ok(resource)
}

pub(super) fn flush(device: Device) {
    cache(device).shrink_to(0);
}

impl PinnedCache {
    fn idle_block(&self, bytes: usize) -> Option<Block> {
        (0..POLLS).find_map(|_| {
            let mut block = lock(&self.free).take_oldest(bytes)?;
            if block.is_free_for(None) {
                return Some(block);
            }
            lock(&self.free).put(block);
            None
        })
    }

    fn new_block(&self, bytes: usize) -> Result<Block> {
        self.device.collect_if_due()?;
        let capacity = capacity_for(bytes);
        let allocate = || -> Result<*mut c_void> {
            self.device.run_relaxed(|| {
                // SAFETY: the output is a valid place.
                out(|address| unsafe {
                    cuda!(cudaHostAlloc(address, capacity, sys::cudaHostAllocPortable))
                })
            })
        };
        let address = match allocate() {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                self.device.release_all(true)?;
                self.shrink_to(0);
                self.device.release_all(true)?;
                allocate().map_err(|error| {
                    error.advise(format_args!(
                        "{bytes} bytes of pinned host memory were asked for"
                    ))
                })
            }
            first => first,
        }?;
        Ok(Block::new(self.device, address as usize, capacity, None))
    }

    fn shrink_to(&self, bytes: usize) {
        let evicted = lock(&self.free).shrink_to(bytes);
        for block in evicted {
            free(block);
        }
    }
}

impl BlockCache for PinnedCache {
    fn take_back(&'static self, block: Block, _: usize) {
        if block.capacity > MOST_CACHED {
            return free(block);
        }
        lock(&self.free).put(block);
        self.shrink_to(MOST_CACHED);
    }
}

fn free(block: Block) {
    let after = ReleaseAfter::Slot(block.slot);
    FreeOnDrop::of(block, Allocator::Host, None).drop_after(after);
}
