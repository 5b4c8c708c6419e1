//! [`ReservedRange`]: memory that grows and shrinks at one address, and counts against a pool.

use std::sync::{Arc, Mutex};

use super::MemoryPool;
use super::pages::{Mapping, Reservation};
use crate::device::{Backing, BlockCache, MemoryKind, PoolId, Resource};
use crate::error::{Result, bail};
use crate::runtime::{lock, lock_unless_forked};

/// No mapping of an arena is larger than a page, or than what lies below it divided by this. So an arena that
/// shrinks keeps at most that share too much.
const ARENA_STEPS: usize = 8;

pub(super) struct ReservedRange {
    /// Declared first, so that the mappings are dropped before the reservation.
    state: Mutex<RangeState>,
    reservation: Reservation,
    pub(super) pool: MemoryPool,
    pub(super) page: usize,
    kind: MemoryKind,
}

struct RangeState {
    /// From the start of the range upwards, with no gap.
    mappings: Vec<Mapping>,
    /// The bytes that may be used.
    usable: usize,
    /// What the pool counts as in use for them.
    counted: usize,
    held_by_graphs: bool,
}

impl ReservedRange {
    /// A range with no memory yet, and the resource that stands for its first `bytes`.
    pub(super) fn reserve(
        pool: &MemoryPool,
        kind: MemoryKind,
        bytes: usize,
        page: usize,
    ) -> Result<(Arc<Self>, Arc<Resource>)> {
        let (device, size) = (pool.device(), bytes.max(1).next_multiple_of(page));
        let reservation = Reservation::new(device, size).map_err(|error| {
            error.advise(format_args!("{size} bytes of address space were asked for"))
        })?;
        let address = reservation.address;
        let state = RangeState {
            mappings: Vec::new(),
            usable: 0,
            counted: 0,
            held_by_graphs: kind == MemoryKind::Arena,
        };
        let range = Arc::new(Self {
            state: Mutex::new(state),
            reservation,
            pool: pool.clone(),
            page,
            kind,
        });
        let resource = Resource::of_range(device, kind, address, bytes, range.clone());
        Ok((range, resource))
    }

    /// Makes at least the first `bytes` usable. After an error nothing has changed.
    ///
    /// The pool counts whole pages, or many small buffers would hold far more than its limit. This looks for no
    /// memory elsewhere, so it may be called under a lock.
    pub(super) fn grow_to(&self, bytes: usize) -> Result<()> {
        self.grow_counting(bytes, bytes.next_multiple_of(self.page))
    }

    /// [`grow_to`](Self::grow_to), after which the pool counts at least `counted` bytes for the range.
    pub(super) fn grow_counting(&self, bytes: usize, counted: usize) -> Result<()> {
        let mut state = lock(&self.state);
        if bytes <= state.usable && counted <= state.counted {
            return Ok(());
        }
        let (bytes, more) = (
            bytes.max(state.usable),
            counted.saturating_sub(state.counted),
        );
        let pool = &self.pool.0;
        pool.claim(more)?;
        let before = self.mapped(&state);
        let mappings = self
            .map(before, bytes)
            .inspect_err(|_| pool.inventory.lock().in_use -= more)?;
        state.mappings.extend(mappings);
        (state.usable, state.counted) = (bytes, state.counted + more);
        let mut accounts = pool.inventory.lock();
        accounts.mapped += self.mapped(&state) - before;
        accounts.peak = accounts.peak.max(accounts.in_use);
        drop(accounts);
        self.count_held_by_graphs(&state, more as isize);
        drop(state);
        (self.pool.device()).note_grown(self.reservation.address, bytes);
        Ok(())
    }

    /// Puts pages behind the bytes from `start`, where the last mapping ends, up to `end`.
    fn map(&self, mut start: usize, end: usize) -> Result<Vec<Mapping>> {
        let (pool, end) = (&self.pool.0, end.next_multiple_of(self.page));
        if end > self.reservation.bytes {
            bail!(
                OutOfMemory,
                "{end} bytes were asked for, which is more than the device has"
            );
        }
        if start < end && pool.limit != usize::MAX {
            // Pages cannot be made out of what the driver keeps for the pool, so that must make way for them.
            let mapped = pool.inventory.lock().mapped + (end - start);
            pool.driver.trim_to(pool.limit.saturating_sub(mapped))?;
        }
        let mut mappings = Vec::new();
        while start < end {
            let most = match self.kind {
                MemoryKind::Arena => (start / ARENA_STEPS / self.page).max(1) * self.page,
                _ => usize::MAX,
            };
            let (address, bytes) = (self.reservation.address + start, most.min(end - start));
            // SAFETY: these are whole pages of our reservation, above the last mapping.
            mappings.push(unsafe { Mapping::new(self.pool.device(), address, bytes) }?);
            start += bytes;
        }
        Ok(mappings)
    }

    /// Gives back what it can of the memory above the first `bytes`, and has the pool count at most `counted`.
    ///
    /// # Safety
    /// No work uses that memory, and none will until it has grown again.
    pub(super) unsafe fn shrink_to(&self, bytes: usize, counted: usize) {
        let mut state = lock(&self.state);
        let (before, usable) = (self.mapped(&state), state.usable.min(bytes));
        let fewer = state.counted.saturating_sub(counted);
        let end = self.reservation.address + bytes;
        let kept = state
            .mappings
            .partition_point(|mapping| mapping.addresses.start < end);
        state.mappings.truncate(kept);
        (state.usable, state.counted) = (usable, state.counted - fewer);
        self.count_held_by_graphs(&state, -(fewer as isize));
        let mut accounts = self.pool.0.inventory.lock();
        accounts.mapped -= before - self.mapped(&state);
        accounts.in_use -= fewer;
    }

    /// Notes that the program has no handle on it from now on.
    pub(super) fn leave_to_graphs(&self) {
        let mut state = lock(&self.state);
        state.held_by_graphs = true;
        self.count_held_by_graphs(&state, state.counted as isize);
    }

    fn count_held_by_graphs(&self, state: &RangeState, change: isize) {
        if state.held_by_graphs {
            self.pool
                .0
                .inventory
                .count_held_by_graphs(self.kind, change);
        }
    }

    fn mapped(&self, state: &RangeState) -> usize {
        let last = state.mappings.last();
        last.map_or(0, |last| last.addresses.end - self.reservation.address)
    }
}

impl Backing for ReservedRange {
    fn pool(&self) -> PoolId {
        self.pool.id()
    }

    fn usable_and_mapped(&self) -> (usize, usize) {
        lock_unless_forked(&self.state).map_or((0, 0), |state| (state.usable, self.mapped(&state)))
    }
}

impl Drop for ReservedRange {
    fn drop(&mut self) {
        // SAFETY: its resource has a share of it, which is released only after the last use has finished.
        unsafe { self.shrink_to(0, 0) };
    }
}
