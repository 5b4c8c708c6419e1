//! The driver's side of a pool: a `cudaMemPool_t`, or plain allocations on a device that has none.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use cuda_graph_sys::{self as sys, CUmemPoolHandle_st, cudaMemPoolAttr};

use super::{Allocator, FreeOnDrop};
use crate::device::{Block, Device, ReleaseAfter, Timeline};
use crate::error::Result;
use crate::runtime::{Owned, cuda, lock, next_id, out};

pub(super) struct DriverPool {
    pub(super) device: Device,
    raw: Option<Owned<CUmemPoolHandle_st>>,
    /// Bytes allocated and not yet freed.
    held: AtomicUsize,
    /// Evicted blocks whose unfinished work is all on one stream.
    ///
    /// A host that runs far ahead of the GPU does not see that work end for a long time. But the stream's
    /// next allocation can free them in stream order, and the driver then reuses their memory at once.
    evicted: Mutex<BTreeMap<EvictionKey, FreeOnDrop>>,
}

/// The id of the stream's timeline, and a number that no other eviction has.
type EvictionKey = (u64, u64);

/// Is dropped when an evicted block's work has finished, and frees the block if that is still to do.
struct Eviction(Arc<DriverPool>, EvictionKey);

impl Drop for Eviction {
    fn drop(&mut self) {
        let block = lock(&self.0.evicted).remove(&self.1);
        drop(block);
    }
}

impl DriverPool {
    pub(super) fn new(device: Device, release_threshold: usize) -> Result<Arc<Self>> {
        let create = || {
            let properties = sys::cudaMemPoolProps {
                allocType: sys::cudaMemAllocationType::cudaMemAllocationTypePinned,
                location: sys::compat::device_location(device.raw()),
                ..Default::default()
            };
            let mut threshold = release_threshold as u64;
            // SAFETY: the output takes a new pool, and the attribute is a `u64`.
            unsafe {
                let pool = Owned::create(|raw| cuda!(cudaMemPoolCreate(raw, &properties)))?;
                cuda!(cudaMemPoolSetAttribute(
                    pool.raw(),
                    cudaMemPoolAttr::cudaMemPoolAttrReleaseThreshold,
                    (&raw mut threshold).cast()
                ))?;
                Ok(pool)
            }
        };
        let raw = device.run_relaxed(|| {
            (device.properties().memoryPoolsSupported != 0)
                .then(create)
                .transpose()
        })?;
        if raw.is_some() {
            // Frees need it, and cannot report a failure to create it.
            device.service()?;
        }
        Ok(Arc::new(Self {
            device,
            raw,
            held: AtomicUsize::new(0),
            evicted: Mutex::default(),
        }))
    }

    pub(super) fn raw(&self) -> Option<sys::cudaMemPool_t> {
        self.raw.as_ref().map(Owned::raw)
    }

    /// Allocates as an operation on `line`.
    pub(super) fn allocate(&self, line: &Arc<Timeline>, capacity: usize) -> Result<Block> {
        self.device.run_relaxed(|| {
            self.free_evicted_on(line);
            // SAFETY: the output is a valid place, the pool is ours, and the caller names the stream.
            let address: *mut c_void = out(|address| unsafe {
                match self.raw() {
                    Some(pool) => {
                        cuda!(cudaMallocFromPoolAsync(address, capacity, pool, line.raw()))
                    }
                    None => cuda!(cudaMalloc(address, capacity)),
                }
            })?;
            self.held.fetch_add(capacity, Ordering::Relaxed);
            let ready = self.raw.as_ref().map(|_| line.point(line.advance(true)));
            Ok(Block::new(self.device, address as usize, capacity, ready))
        })
    }

    /// Frees a block once its work has finished, or sooner if its stream allocates again.
    pub(super) fn free(self: &Arc<Self>, block: Block) {
        let (after, user) = (ReleaseAfter::Slot(block.slot), block.only_user());
        let own = |allocator| FreeOnDrop::of(block, allocator, Some(self.clone()));
        match (&self.raw, user) {
            (None, _) => own(Allocator::Device).drop_after(after),
            (Some(_), None) => own(Allocator::StreamOrdered).drop_after(after),
            (Some(_), Some(line)) => {
                let key = (line, next_id());
                lock(&self.evicted).insert(key, own(Allocator::StreamOrdered));
                self.device.retire(after, Eviction(self.clone(), key));
            }
        }
    }

    fn free_evicted_on(&self, line: &Arc<Timeline>) {
        let mut evicted = lock(&self.evicted);
        let own = evicted.range((line.id(), 0)..=(line.id(), u64::MAX));
        let keys: Vec<_> = own.map(|(&key, _)| key).collect();
        let blocks: Vec<_> = keys.iter().filter_map(|key| evicted.remove(key)).collect();
        drop(evicted);
        if blocks.is_empty() {
            return;
        }
        // SAFETY: each was filed under the only stream that has work on it, which the caller names.
        let free = |block: FreeOnDrop| unsafe { block.free_on(line) };
        let failed: Vec<_> = blocks.into_iter().filter_map(free).collect();
        // This also makes whoever waits for all releases wait for these frees.
        line.advance(false);
        self.device.retire(ReleaseAfter::latest(line), failed);
    }

    pub(super) fn note_freed(&self, bytes: usize) {
        self.held.fetch_sub(bytes, Ordering::Relaxed);
    }

    /// Gives back to the device what has been freed.
    pub(super) fn trim(&self) -> Result<()> {
        let Some(pool) = self.raw() else {
            return Ok(());
        };
        // The driver only trims frees that the host has seen finish.
        self.device.service()?.synchronize()?;
        // SAFETY: the pool is ours.
        self.device
            .run_relaxed(|| unsafe { cuda!(cudaMemPoolTrimTo(pool, 0)) })
    }

    pub(super) fn reserved(&self) -> Result<usize> {
        let Some(pool) = self.raw() else {
            return Ok(self.held.load(Ordering::Relaxed));
        };
        let attribute = cudaMemPoolAttr::cudaMemPoolAttrReservedMemCurrent;
        // SAFETY: the pool is ours, and the attribute is a `u64`.
        let read = |bytes: &mut u64| unsafe {
            cuda!(cudaMemPoolGetAttribute(
                pool,
                attribute,
                std::ptr::from_mut(bytes).cast()
            ))
        };
        self.device
            .run_relaxed(|| out(read))
            .map(|bytes| bytes as usize)
    }
}
