//! The driver's side of a pool: a `cudaMemPool_t`, or plain allocations on a device that has none.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use cuda_graph_sys::{
    self as sys, CUmemPoolHandle_st, cudaMemAllocationHandleType, cudaMemPoolAttr,
};

use super::{Allocator, FreeOnDrop, PoolOptions};
use crate::device::{Block, Device, Point, PoolId, ReleaseAfter, Spare, SpareHolder, Timeline};
use crate::error::{Result, bail};
use crate::runtime::{Owned, cuda, lock, next_id, out};
use crate::track::Span;

pub(super) struct DriverPool {
    pub(super) device: Device,
    /// The pool that it serves, whose last handle it may outlive.
    pub(super) pool: OnceLock<PoolId>,
    raw: Option<Owned<CUmemPoolHandle_st>>,
    /// The other devices that may use its memory.
    pub(super) peers: Mutex<Vec<Device>>,
    /// Bytes allocated and not yet freed.
    held: AtomicUsize,
    /// Evicted blocks whose unfinished work is all on one stream, and that are yet to be freed behind it.
    ///
    /// A host that runs far ahead of the GPU does not see that work end for a long time. But once a block is
    /// freed in stream order, the driver reuses its memory at once. That is done as soon as the stream can be
    /// reached, which for a borrowed one is at its next allocation.
    evicted: Mutex<BTreeMap<EvictionKey, FreeOnDrop>>,
}

/// The id of the stream's timeline, and a number that no other eviction has.
type EvictionKey = (u64, u64);

impl DriverPool {
    pub(super) fn new(device: Device, options: &PoolOptions) -> Result<Arc<Self>> {
        let mut properties = sys::cudaMemPoolProps {
            allocType: sys::cudaMemAllocationType::cudaMemAllocationTypePinned,
            location: sys::compat::device_location(device.raw()),
            ..Default::default()
        };
        if options.shareable {
            properties.handleTypes =
                cudaMemAllocationHandleType::cudaMemHandleTypePosixFileDescriptor;
            if device.properties().memoryPoolSupportedHandleTypes & properties.handleTypes.0 == 0 {
                bail!(
                    Unsupported,
                    "this device cannot share a pool through a file descriptor"
                );
            }
        }
        let create = || {
            let (mut threshold, mut off) = (options.release_threshold as u64, 0i32);
            // SAFETY: the output takes a new pool, and each value has its attribute's type.
            unsafe {
                let pool = Owned::create(|raw| cuda!(cudaMemPoolCreate(raw, &properties)))?;
                let set =
                    |attribute, value| cuda!(cudaMemPoolSetAttribute(pool.raw(), attribute, value));
                set(
                    cudaMemPoolAttr::cudaMemPoolAttrReleaseThreshold,
                    (&raw mut threshold).cast(),
                )?;
                // Otherwise the driver may make one stream wait for another in order to reuse memory.
                set(
                    cudaMemPoolAttr::cudaMemPoolReuseAllowInternalDependencies,
                    (&raw mut off).cast(),
                )?;
                Ok(pool)
            }
        };
        let raw = device.run_relaxed(|| {
            (device.properties().memoryPoolsSupported != 0 && !options.is_plain)
                .then(create)
                .transpose()
        })?;
        if raw.is_some() {
            // Frees need it, and cannot report a failure to create it.
            device.service()?;
        }
        Ok(Arc::new(Self {
            device,
            pool: OnceLock::new(),
            raw,
            peers: Mutex::default(),
            held: AtomicUsize::new(0),
            evicted: Mutex::default(),
        }))
    }

    pub(super) fn raw(&self) -> Option<sys::cudaMemPool_t> {
        self.raw.as_ref().map(Owned::raw)
    }

    pub(super) fn open_to(&self, peer: Device) -> Result<()> {
        if peer == self.device || lock(&self.peers).contains(&peer) {
            return Ok(());
        }
        let (Some(pool), true) = (self.raw(), peer.can_access(&self.device)?) else {
            bail!(
                Unsupported,
                "device {} cannot reach the pools of device {}; Stream::copy_between_devices still works",
                peer.ordinal(),
                self.device.ordinal()
            );
        };
        let access = sys::cudaMemAccessDesc {
            location: sys::compat::device_location(peer.raw()),
            flags: sys::cudaMemAccessFlags::cudaMemAccessFlagsProtReadWrite,
        };
        // SAFETY: the pool is ours, and the list has the one entry that is stated.
        let open = || unsafe { cuda!(cudaMemPoolSetAccess(pool, &access, 1)) };
        self.device.run_relaxed(open)?;
        lock(&self.peers).push(peer);
        Ok(())
    }

    /// Allocates as an operation on `line`.
    pub(super) fn allocate(&self, line: &Arc<Timeline>, capacity: usize) -> Result<Block> {
        self.device.run_relaxed(|| {
            self.free_evicted_on(line, |free| {
                free();
                line.advance(false);
            });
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

    /// Frees a block behind its work.
    pub(super) fn free(self: &Arc<Self>, block: Block) {
        if self.raw.is_some() {
            // How it is freed is decided as soon as CUDA may be called.
            let pool = self.clone();
            let free = move || pool.free_stream_ordered(block);
            return self.device.run_after(ReleaseAfter::Now, free);
        }
        let after = ReleaseAfter::Slot(block.slot);
        FreeOnDrop::of(block, Allocator::Device, Some(self.clone())).drop_after(after);
    }

    fn free_stream_ordered(self: &Arc<Self>, block: Block) {
        let after = ReleaseAfter::Slot(block.slot);
        let mut work = self.device.unfinished_work(block.slot, Span::ALL);
        work.retain(|point| !matches!(point.poll(), Ok(true)));
        let block = FreeOnDrop::of(block, Allocator::StreamOrdered, Some(self.clone()));
        let [Point { line, .. }] = &work[..] else {
            return block.drop_after(after);
        };
        let key = (line.id(), next_id());
        lock(&self.evicted).insert(key, block);
        // Once its work has finished, the block is freed if that is still to do.
        let pool = self.clone();
        self.device.run_after(after, move || {
            let block = lock(&pool.evicted).remove(&key);
            drop(block);
        });
        // If this fails, the block waits for its work instead.
        let _ = self.device.run_relaxed(|| {
            self.free_evicted_on(line, |free| line.issue_if_reachable(free));
            Ok(())
        });
    }

    /// Frees the blocks that were evicted from `line`. `issue` makes that an operation on it, if it can.
    fn free_evicted_on(&self, line: &Arc<Timeline>, issue: impl FnOnce(&mut dyn FnMut())) {
        let own = (line.id(), 0)..=(line.id(), u64::MAX);
        if lock(&self.evicted).range(own.clone()).next().is_none() {
            return;
        }
        let mut failed = None;
        issue(&mut || {
            let mut evicted = lock(&self.evicted);
            let keys: Vec<_> = evicted.range(own.clone()).map(|(&key, _)| key).collect();
            let blocks = keys.iter().filter_map(|key| evicted.remove(key));
            // SAFETY: each was filed under the only stream that has work on it, and `issue` has that stream.
            let free = |block: FreeOnDrop| unsafe { block.free_on(line) };
            failed = Some(Vec::from_iter(blocks.filter_map(free)));
        });
        if let Some(failed) = failed {
            // This also makes whoever waits for all releases wait for these frees.
            self.device.retire(ReleaseAfter::latest(line), failed);
        }
    }

    pub(super) fn note_freed(&self, bytes: usize) {
        self.held.fetch_sub(bytes, Ordering::Relaxed);
    }

    /// Gives back to the device what has been freed, until the pool holds only `keep` bytes.
    pub(super) fn trim_to(&self, keep: usize) -> Result<()> {
        let Some(pool) = self.raw() else {
            return Ok(());
        };
        // The driver only trims frees that the host has seen finish.
        self.device.service()?.synchronize()?;
        // SAFETY: the pool is ours.
        self.device
            .run_relaxed(|| unsafe { cuda!(cudaMemPoolTrimTo(pool, keep)) })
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

impl SpareHolder for DriverPool {
    fn give_up(&self, spare: Spare, pool: Option<PoolId>) -> Result<bool> {
        if spare == Spare::Reservation && pool.is_none_or(|pool| self.pool.get() == Some(&pool)) {
            self.trim_to(0)?;
        }
        Ok(false)
    }
}
