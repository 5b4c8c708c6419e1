//! [`FreeOnDrop`], which gives an allocation back to CUDA.

use std::ffi::c_void;
use std::sync::Arc;

use super::driver_pool::DriverPool;
use crate::device::{Allocation, Block, Device, ReleaseAfter, Timeline};
use crate::error::Result;
use crate::runtime::cuda;

/// Who made an allocation, which decides the call that frees it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Allocator {
    /// `cudaMallocAsync`, or a memory pool.
    StreamOrdered,
    /// An allocation node of other code's, which may have freed it as well.
    GraphNode,
    /// `cudaMalloc` or `cudaMallocManaged`.
    Device,
    /// `cudaHostAlloc`.
    Host,
}

/// Owns an allocation. Whoever holds this drops it only when no work uses the memory any more.
pub(crate) struct FreeOnDrop {
    device: Device,
    allocator: Allocator,
    address: usize,
    bytes: usize,
    /// The pool that counts these bytes, and that must outlive them.
    pool: Option<Arc<DriverPool>>,
    /// Whether the call that frees it waits for the whole device, and it is not yet queued as such.
    must_defer: bool,
}

impl FreeOnDrop {
    /// # Safety
    /// `address` is null, or the start of an allocation from `allocator` that nothing else will free.
    pub(crate) unsafe fn new(
        device: Device,
        allocator: Allocator,
        address: usize,
        bytes: usize,
    ) -> Self {
        let must_defer = matches!(allocator, Allocator::Device | Allocator::Host);
        Self {
            device,
            allocator,
            address,
            bytes,
            pool: None,
            must_defer,
        }
    }

    /// Takes over a block that came from `allocator`.
    pub(super) fn of(block: Block, allocator: Allocator, pool: Option<Arc<DriverPool>>) -> Self {
        // SAFETY: a block is the only share of its memory.
        let mut this = unsafe { Self::new(block.device, allocator, block.address, block.capacity) };
        this.pool = pool;
        this
    }

    /// Frees it as an operation on `line`, without waiting. If that fails, it is returned.
    ///
    /// # Safety
    /// It is stream-ordered memory, all work on it was issued on `line`, and the caller names that stream.
    pub(super) unsafe fn free_on(mut self, line: &Timeline) -> Option<Self> {
        // SAFETY: the caller's promise.
        if unsafe { cuda!(cudaFreeAsync(self.address as *mut c_void, line.raw())) }.is_err() {
            return Some(self);
        }
        self.address = 0;
        None
    }

    /// Frees it once `after` has passed.
    pub(super) fn drop_after(mut self, after: ReleaseAfter) {
        let device = self.device;
        if std::mem::take(&mut self.must_defer) {
            device.retire_blocking(after, self.bytes, self)
        } else {
            device.retire(after, self)
        }
    }

    fn free(&self) -> Result<()> {
        let address = self.address as *mut c_void;
        // SAFETY: the memory is ours and idle, and the service stream lives for ever.
        unsafe {
            match self.allocator {
                Allocator::Device => cuda!(cudaFree(address)),
                Allocator::Host => cuda!(cudaFreeHost(address)),
                Allocator::GraphNode if Allocation::at(self.address)?.is_none() => {
                    log::warn!(
                        "other code freed memory that auto_free also frees; \
                         name its owner with ExecOptions::caller_frees"
                    );
                    Ok(())
                }
                Allocator::StreamOrdered | Allocator::GraphNode => {
                    let line = self.device.service()?;
                    cuda!(cudaFreeAsync(address, line.raw()))?;
                    line.advance(false);
                    Ok(())
                }
            }
        }
    }
}

impl Drop for FreeOnDrop {
    fn drop(&mut self) {
        if self.address != 0 && self.must_defer {
            return Self {
                pool: self.pool.take(),
                ..*self
            }
            .drop_after(ReleaseAfter::Now);
        }
        if self.address != 0 {
            self.device.release("memory", || self.free());
            if self.allocator == Allocator::StreamOrdered {
                // The driver lets other code have a pool's memory only once the host has seen it freed. The
                // service stream never waits for other work, so neither does this.
                let observe = || self.device.service()?.synchronize().map(drop);
                self.device.release("memory", observe);
            }
        }
        if let Some(pool) = &self.pool {
            pool.note_freed(self.bytes);
        }
    }
}
