//! The driver's side of a pool: a `cudaMemPool_t`, or plain allocations on a device that has none.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use cuda_graph_sys::{self as sys, CUmemPoolHandle_st, cudaMemPoolAttr};

use super::{Allocator, FreeOnDrop};
use crate::device::{Block, Device, Timeline};
use crate::error::Result;
use crate::runtime::{Owned, cuda, out};

pub(super) struct DriverPool {
    pub(super) device: Device,
    raw: Option<Owned<CUmemPoolHandle_st>>,
    /// Bytes allocated and not yet freed.
    held: AtomicUsize,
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
        }))
    }

    pub(super) fn raw(&self) -> Option<sys::cudaMemPool_t> {
        self.raw.as_ref().map(Owned::raw)
    }

    /// Allocates as an operation on `line`.
    pub(super) fn allocate(&self, line: &Arc<Timeline>, capacity: usize) -> Result<Block> {
        self.device.run_relaxed(|| {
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

    /// Frees a block once its work has finished.
    pub(super) fn free(self: &Arc<Self>, block: Block) {
        let allocator = match self.raw {
            Some(_) => Allocator::StreamOrdered,
            None => Allocator::Device,
        };
        FreeOnDrop::retire(&block, allocator, Some(self.clone()));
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
