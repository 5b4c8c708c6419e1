//! How much of a device's memory is taken, and by which pool.

use super::Sim;
use super::error::{Code, Result, ensure};
use super::handle::Handle;
use super::memory::{Source, already_freed};
use crate::{Violation, ViolationKind};

/// A count of bytes, and the most it has been.
#[derive(Clone, Copy, Default)]
pub struct Gauge {
    pub now: usize,
    pub peak: usize,
}

impl Gauge {
    fn set(&mut self, bytes: usize) {
        *self = Self {
            now: bytes,
            peak: self.peak.max(bytes),
        };
    }
}

#[derive(Default)]
pub struct Pool {
    pub device: usize,
    /// Made by `cudaMemPoolCreate`.
    pub created: bool,
    /// A destroyed pool lingers until its last allocation is freed.
    pub destroyed: bool,
    pub shareable: bool,
    /// Until it is, none of its allocations can be.
    pub exported: bool,
    /// Zero for no limit.
    pub limit: usize,
    pub release_threshold: usize,
    pub used: Gauge,
    pub reserved: Gauge,
    /// Freed by work that has yet to run: reusable, but not releasable.
    retiring: usize,
}

impl Pool {
    pub fn on(device: usize) -> Self {
        Self {
            device,
            ..Self::default()
        }
    }
}

impl Sim {
    /// Pools grow in these steps: 32 MiB, or less on a small device.
    fn granule(&self) -> usize {
        (self.config.memory / 256).clamp(512, 32 << 20)
    }

    pub fn free_memory(&self, device: usize) -> usize {
        let pooled = self
            .pools
            .values()
            .filter(|pool| pool.device == device)
            .map(|pool| pool.reserved.now);
        self.config.memory - self.devices[device].malloced - pooled.sum::<usize>()
    }

    /// Fails unless `len` bytes are free, if need be once pools have given up what they have freed.
    pub fn find_room(&mut self, device: usize, len: usize) -> Result {
        if len > self.free_memory(device) {
            let granule = self.granule();
            let pools = self.pools.values_mut().filter(|pool| pool.device == device);
            for pool in pools {
                pool.shrink(0, granule);
            }
        }
        ensure(
            len <= self.free_memory(device),
            Code::cudaErrorMemoryAllocation,
        )
    }

    /// Counts `len` more bytes as used in a pool, which grows if it must.
    pub fn draw(&mut self, pool: Handle, len: usize) -> Result {
        ensure(len <= self.config.memory, Code::cudaErrorMemoryAllocation)?;
        let (granule, free) = (self.granule(), self.free_memory(self.pools[pool].device));
        let pool = &mut self.pools[pool];
        let reserved = (pool.used.now + len)
            .next_multiple_of(granule)
            .max(pool.reserved.now);
        let within_limit =
            pool.limit == 0 || reserved.div_ceil(granule) <= pool.limit.div_ceil(granule);
        ensure(
            within_limit && reserved - pool.reserved.now <= free,
            Code::cudaErrorMemoryAllocation,
        )?;
        pool.reserved.set(reserved);
        pool.used.set(pool.used.now + len);
        Ok(())
    }

    fn pool_of(&mut self, address: usize) -> Option<Handle> {
        let block = self.memory.block(address);
        match block.source {
            Source::Pool(pool) => Some(pool),
            Source::Graph => Some(self.devices[block.device].graph_pool),
            _ => None,
        }
    }

    /// The accounting for the launch of an allocation node.
    pub fn own(&mut self, address: usize) -> Result {
        let (pool, len) = (self.pool_of(address), self.memory.block(address).len);
        pool.map_or(Ok(()), |pool| self.draw(pool, len))?;
        let id = self.memory.new_id();
        let block = self.memory.block(address);
        (block.id, block.owned) = (id, true);
        Ok(())
    }

    /// The accounting for a free, when it is issued.
    pub fn disown(&mut self, address: usize) -> Result {
        let block = self.memory.block_to_free(address)?;
        if !std::mem::take(&mut block.owned) {
            return Err(already_freed(address).into());
        }
        if block.imported {
            let message =
                format!("the memory at {address:#x} is freed before its importer has freed it");
            return Err(Violation::new(ViolationKind::UseAfterFree, message).into());
        }
        let len = block.len;
        if let Some(pool) = self.pool_of(address) {
            self.pools[pool].used.now -= len;
            self.pools[pool].retiring += len;
        }
        Ok(())
    }

    /// The accounting for a free, when it runs.
    pub fn retire(&mut self, address: usize) {
        let pool = self.pool_of(address);
        let block = self.memory.block(address);
        match pool {
            Some(pool) => self.pools[pool].retiring -= block.len,
            None if block.source == Source::Malloc => {
                self.devices[block.device].malloced -= block.len
            }
            None => {}
        }
    }

    pub fn trim(&mut self, pool: Handle, keep: usize) {
        let granule = self.granule();
        self.pools[pool].shrink(keep, granule);
    }

    /// What every synchronisation does: pools give back what exceeds their threshold.
    pub fn release_spare_memory(&mut self) {
        let granule = self.granule();
        for pool in self.pools.values_mut() {
            pool.shrink(pool.release_threshold, granule);
        }
        let spent = self
            .pools
            .iter()
            .filter(|(_, pool)| pool.destroyed && pool.reserved.now == 0);
        for handle in spent.map(|(handle, _)| handle).collect::<Vec<_>>() {
            drop(self.pools.remove(handle));
        }
    }
}

impl Pool {
    fn shrink(&mut self, keep: usize, granule: usize) {
        let needed = keep.max(self.used.now + self.retiring);
        self.reserved.now = needed.min(self.reserved.now).next_multiple_of(granule);
    }
}
