//! What happens when memory runs out: whatever holds some that it can spare gives it up, and the call is
//! tried again.
//!
//! The steps go from cheap to dear, with a new try after each:
//!
//! 1. Release what the GPU has finished with, and empty the caches.
//! 2. Do the same after waiting for the GPU.
//! 3. Evict, a few at a time, the graphs that a manager can make again, if that could be enough.

use std::sync::{Arc, Mutex, Weak};

use super::release::is_deferring_releases;
use super::{Device, IdleScratch};
use crate::error::{Error, ErrorKind, Result};
use crate::runtime::{cuda, forked, lock};

/// How often a call at a pool's limit tries again although it has found nothing to evict. Between its try and its
/// search, other threads may have evicted what there was, or have begun to use it and given up something else.
const TRIES_IN_VAIN: usize = 4;

/// Tells a pool from the others that are alive.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct PoolId(pub(crate) usize);

/// Memory that is held only for the sake of speed.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Spare {
    /// A graph that a manager can make again, and that keeps alive buffers which the program has dropped. No later
    /// run can be given those, so it is the first to go.
    GraphWithDroppedBuffers,
    /// The graphs that a manager can make again, and without which their arena would shrink. The arena in this slot
    /// is the one that wants to grow, so its graphs stay.
    GraphsWithScratch(Option<u32>),
    /// An arena's blocks that no graph uses.
    ArenaBlocks,
    /// The blocks on a pool's free list.
    FreeList,
    /// What the driver keeps for a pool's later allocations.
    Reservation,
}

/// An arena, a pool or a manager.
pub(crate) trait SpareHolder: Send + Sync {
    /// Gives up what it has of this kind, in `pool` or else in any. Says whether it has evicted a graph.
    fn give_up(&self, spare: Spare, pool: Option<PoolId>) -> Result<bool>;

    /// Adds the scratch of all the graphs that it could evict.
    fn list_idle_scratch(&self, _idle: &mut IdleScratch) {}
}

#[derive(Default)]
pub(super) struct SpareHolders(Mutex<Vec<Weak<dyn SpareHolder>>>);

/// A call that wants a known amount of memory.
#[derive(Clone, Copy)]
pub(crate) struct MemoryRequest<'a> {
    /// The pool whose limit it may meet.
    pub(crate) pool: Option<PoolId>,
    /// The slot of the arena's range, if the memory is for that.
    pub(crate) growing: Option<u32>,
    /// Whether the request would fit without this scratch, or with `None` if no graph kept anything alive. If
    /// not, no graph is evicted for it.
    pub(crate) could_fit: &'a dyn Fn(Option<&IdleScratch>) -> bool,
}

impl Device {
    /// Asks `holder` for memory whenever that runs out, for as long as it lives.
    pub(crate) fn add_spare_holder(&self, holder: &Arc<impl SpareHolder + 'static>) {
        if forked() {
            return;
        }
        let mut holders = lock(&self.0.spare_holders.0);
        if holders.len() == holders.capacity() {
            holders.retain(|holder| holder.strong_count() > 0);
            let live = holders.len();
            holders.reserve(live);
        }
        holders.push(Arc::downgrade(holder) as _);
    }

    /// Runs `attempt`, and again while the device is full and memory can be found for it.
    ///
    /// Finding it runs users' destructors. So under an exec's lock this tries only once, and leaves the
    /// rest to whoever took the lock.
    #[inline(always)]
    pub(crate) fn with_room<T>(&self, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        match attempt() {
            Err(error) if is_device_full(&error) && !is_deferring_releases() => {
                self.retry(error, None, &mut attempt)
            }
            result => result,
        }
    }

    /// [`with_room`](Self::with_room) for an attempt that wants a known amount.
    pub(crate) fn with_room_for<T>(
        &self,
        request: MemoryRequest<'_>,
        mut attempt: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        match attempt() {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                self.retry(error, Some(request), &mut attempt)
            }
            result => result,
        }
    }

    #[cold]
    fn retry<T>(
        &self,
        mut error: Error,
        request: Option<MemoryRequest<'_>>,
        attempt: &mut dyn FnMut() -> Result<T>,
    ) -> Result<T> {
        let mut tries_in_vain = 0;
        for step in 1.. {
            // At a pool's limit only that pool's memory helps, and its caches do not count.
            let pool = request
                .filter(|_| !is_device_full(&error))
                .and_then(|one| one.pool);
            if step > 2 {
                let has_evicted = self.evict_graphs(request, pool)?;
                tries_in_vain = if has_evicted { 0 } else { tries_in_vain + 1 };
                if tries_in_vain > if pool.is_some() { TRIES_IN_VAIN } else { 1 } {
                    break;
                }
            }
            match pool {
                Some(_) => self.release_unused(pool, step > 1)?,
                None => self.give_back(None, step > 1)?,
            }
            match attempt() {
                Err(again) if again.kind() == ErrorKind::OutOfMemory => error = again,
                result => return result,
            }
        }
        Err(error)
    }

    /// Gives the device all the memory that `pool`, or else every pool, holds and nothing uses. With
    /// `wait`, that includes what was dropped while running work still uses it.
    pub(crate) fn give_back(&self, pool: Option<PoolId>, wait: bool) -> Result<()> {
        self.release_unused(pool, wait)?;
        self.ask_for(Spare::FreeList, pool)?;
        self.release_all(wait)?;
        self.ask_for(Spare::Reservation, pool)?;
        if pool.is_none() && self.properties().memoryPoolsSupported != 0 {
            // CUDA keeps the memory of allocation nodes until it is asked to give it back.
            // SAFETY: takes no pointers.
            self.run_relaxed(|| unsafe { cuda!(cudaDeviceGraphMemTrim(self.raw())) })?;
        }
        Ok(())
    }

    /// Returns to their pools the buffers and blocks that nothing uses.
    fn release_unused(&self, pool: Option<PoolId>, wait: bool) -> Result<()> {
        self.release_all(wait)?;
        self.ask_for(Spare::ArenaBlocks, pool).map(drop)
    }

    /// Evicts some graphs, and says whether there were any whose eviction could help.
    fn evict_graphs(
        &self,
        request: Option<MemoryRequest<'_>>,
        pool: Option<PoolId>,
    ) -> Result<bool> {
        let could_fit = |idle: Option<&_>| request.is_none_or(|request| (request.could_fit)(idle));
        if !could_fit(None) {
            return Ok(false);
        }
        if self.ask_for(Spare::GraphWithDroppedBuffers, pool)? {
            return Ok(true);
        }
        let growing = request.and_then(|request| request.growing);
        let mut idle = IdleScratch::except(growing);
        for holder in self.spare_holders() {
            holder.list_idle_scratch(&mut idle);
        }
        Ok(could_fit(Some(&idle)) && self.ask_for(Spare::GraphsWithScratch(growing), pool)?)
    }

    fn spare_holders(&self) -> impl Iterator<Item = Arc<dyn SpareHolder>> {
        let holders = lock(&self.0.spare_holders.0).clone();
        holders.into_iter().filter_map(|holder| holder.upgrade())
    }

    /// Asks each holder, until one has evicted a graph.
    fn ask_for(&self, spare: Spare, pool: Option<PoolId>) -> Result<bool> {
        for holder in self.spare_holders() {
            if holder.give_up(spare, pool)? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// Whether CUDA found no memory. A pool's limit gives the same kind of error, with no code.
#[inline]
pub(crate) fn is_device_full(error: &Error) -> bool {
    error.kind() == ErrorKind::OutOfMemory && error.code().is_some()
}
