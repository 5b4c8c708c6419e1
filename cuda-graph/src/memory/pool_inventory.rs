//! A pool's free list and accounts, which its buffers return to.
//!
//! An inventory is never deallocated, so that a buffer can reach its own with no reference count. Once
//! its pool and all the pool's buffers are gone, the next new pool takes it over.

use std::mem;
use std::sync::{Arc, Mutex, MutexGuard};

use super::driver_pool::DriverPool;
use super::free_list::FreeList;
use crate::device::{Block, BlockCache, Device, MemoryKind, PoolId};
use crate::runtime::lock;

/// The free list may always hold this much, however low the pool's peak use.
const ALWAYS_CACHED: usize = 16 << 20;

/// The free list never holds more than one part in this many of the device's memory. Other code cannot get at what it
/// holds, and for a large block the driver's own pool is fast enough.
const DEVICE_SHARE: usize = 256;

static ALL: Mutex<Vec<&'static PoolInventory>> = Mutex::new(Vec::new());
static VACANT: Mutex<Vec<&'static PoolInventory>> = Mutex::new(Vec::new());

#[derive(Default)]
pub(super) struct PoolInventory(Mutex<InventoryState>);

#[derive(Default)]
pub(super) struct InventoryState {
    /// The driver's pool, or `None` while the inventory is vacant.
    driver: Option<Arc<DriverPool>>,
    /// Whether the pool has a handle left, and so can still allocate.
    open: bool,
    /// The most that the free list may hold.
    most_cached: usize,
    /// If more than this returns with no allocation in between, the program is giving memory up rather than
    /// reusing it. The list is then emptied, since each block left would keep the driver from reusing the
    /// pages around it.
    most_returned: usize,
    /// What has returned since the last allocation.
    returned: usize,
    pub(super) free: FreeList,
    pub(super) in_use: usize,
    pub(super) peak: usize,
    /// The parts of `in_use` that are arenas, and buffers that live only for graphs.
    pub(super) in_arenas: usize,
    pub(super) in_dropped_buffers: usize,
    /// The pages behind the pool's reserved ranges.
    pub(super) mapped: usize,
    /// The rounded size of the blocks in use, and its peak.
    pub(super) occupied: usize,
    most_occupied: usize,
    pub(super) hits: u64,
    pub(super) misses: u64,
}

impl InventoryState {
    /// The bytes that would be in use if there were no graphs.
    pub(super) fn live_bytes(&self) -> usize {
        self.in_use
            .saturating_sub(self.in_arenas + self.in_dropped_buffers)
    }

    #[inline]
    pub(super) fn occupy(&mut self, block: &Block, hit: bool) {
        self.peak = self.peak.max(self.in_use);
        self.returned = 0;
        self.occupied += block.capacity;
        self.most_occupied = self.most_occupied.max(self.occupied);
        self.hits += u64::from(hit);
        self.misses += u64::from(!hit);
    }
}

impl PoolInventory {
    pub(super) fn open(driver: Arc<DriverPool>, most_cached: usize) -> &'static Self {
        let vacant = lock(&VACANT).pop();
        let inventory = vacant.unwrap_or_else(|| {
            let inventory = &*Box::leak(Box::default());
            lock(&ALL).push(inventory);
            inventory
        });
        let share = driver.device.properties().totalGlobalMem / DEVICE_SHARE;
        *inventory.lock() = InventoryState {
            driver: Some(driver),
            open: true,
            most_cached: most_cached.min(share),
            most_returned: share,
            ..InventoryState::default()
        };
        inventory
    }

    /// Frees what is cached, and from now on whatever returns.
    pub(super) fn close(&'static self) {
        let mut state = self.lock();
        (state.open, state.most_cached) = (false, 0);
        self.evict(state, 0);
    }

    pub(super) fn id(&self) -> PoolId {
        PoolId(std::ptr::from_ref(self).addr())
    }

    /// The sum of a figure over all the pools of a device.
    pub(super) fn sum_on(device: Device, figure: fn(&InventoryState) -> usize) -> usize {
        let of_device = |inventory: &Self| {
            let state = inventory.lock();
            (state.driver.as_ref()?.device == device).then(|| figure(&state))
        };
        let all = lock(&ALL).clone();
        all.into_iter().filter_map(of_device).sum()
    }

    #[inline]
    pub(super) fn lock(&self) -> MutexGuard<'_, InventoryState> {
        lock(&self.0)
    }

    pub(super) fn empty_free_list(&'static self) {
        self.evict(self.lock(), 0);
    }

    /// Evicts what would otherwise make the pool grow much past its peak use, or past `limit`, when it gets
    /// a new block of this `capacity`. The driver can then make that block out of the evicted ones.
    pub(super) fn make_room(&'static self, capacity: usize, limit: usize) {
        let state = self.lock();
        let occupied = state.occupied.saturating_add(capacity);
        let peak = state.most_occupied.max(occupied);
        let slack = (peak / 4).max(ALWAYS_CACHED);
        // A large block needs one free stretch, which any cached block in the middle would split.
        let most = if capacity > slack {
            occupied
        } else {
            peak.saturating_add(slack)
        };
        self.evict(state, most.min(limit).saturating_sub(occupied));
    }

    #[cold]
    fn evict(&'static self, mut state: MutexGuard<'_, InventoryState>, bytes: usize) {
        let Some(driver) = state.driver.clone() else {
            return;
        };
        let evicted = state.free.shrink_to(bytes);
        let over = (!state.open && state.occupied == 0).then(|| mem::take(&mut *state));
        drop(state);
        if over.is_some() {
            lock(&VACANT).push(self);
        }
        for block in evicted {
            driver.free(block);
        }
    }
}

impl BlockCache for PoolInventory {
    fn take_back(&'static self, block: Block, bytes: usize) {
        let mut state = self.lock();
        state.in_use -= bytes;
        state.occupied -= block.capacity;
        let wanted = state.most_occupied.max(ALWAYS_CACHED);
        state.returned += block.capacity;
        let most = if state.returned > state.most_returned {
            0
        } else {
            wanted.min(state.most_cached)
        };
        state.free.put(block);
        if state.free.bytes > most {
            self.evict(state, most);
        }
    }

    fn pool(&self) -> Option<PoolId> {
        Some(self.id())
    }

    fn is_open_to(&self, device: Device) -> bool {
        self.lock()
            .driver
            .as_ref()
            .is_some_and(|driver| lock(&driver.peers).contains(&device))
    }

    fn count_held_by_graphs(&self, kind: MemoryKind, change: isize) {
        let mut state = self.lock();
        let count = match kind {
            MemoryKind::Arena => &mut state.in_arenas,
            _ => &mut state.in_dropped_buffers,
        };
        *count = count.saturating_add_signed(change);
    }
}
