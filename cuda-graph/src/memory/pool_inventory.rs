//! A pool's free list and accounts, which its buffers return to.
//!
//! An inventory is never deallocated, so that a buffer can reach its own with no reference count. Once
//! its pool and all the pool's buffers are gone, the next new pool takes it over.

use std::mem;
use std::sync::{Arc, Mutex, MutexGuard};

use super::driver_pool::DriverPool;
use super::free_list::FreeList;
use crate::device::{Block, BlockCache, Device};
use crate::runtime::lock;

/// The free list may always hold this much, however low the pool's peak use.
const ALWAYS_CACHED: usize = 16 << 20;

static ALL: Mutex<Vec<&'static PoolInventory>> = Mutex::new(Vec::new());
static VACANT: Mutex<Vec<&'static PoolInventory>> = Mutex::new(Vec::new());

#[derive(Default)]
pub(super) struct PoolInventory(Mutex<InventoryState>);

#[derive(Default)]
pub(super) struct InventoryState {
    /// None while it is vacant.
    driver: Option<Arc<DriverPool>>,
    /// Whether the pool has a handle left, and so can still allocate.
    open: bool,
    /// The most that the free list may hold.
    most_cached: usize,
    pub(super) free: FreeList,
    pub(super) in_use: usize,
    pub(super) peak: usize,
    /// The rounded size of the blocks in use, and its peak.
    pub(super) occupied: usize,
    most_occupied: usize,
    pub(super) hits: u64,
    pub(super) misses: u64,
}

impl InventoryState {
    #[inline]
    pub(super) fn occupy(&mut self, block: &Block, hit: bool) {
        self.peak = self.peak.max(self.in_use);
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
        *inventory.lock() = InventoryState {
            driver: Some(driver),
            open: true,
            most_cached,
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

    /// The inventories in use on a device, each with its driver's pool.
    pub(super) fn all_on(device: Device) -> Vec<(&'static Self, Arc<DriverPool>)> {
        let all = lock(&ALL).clone();
        let mut used: Vec<_> = all
            .into_iter()
            .filter_map(|inventory| Some((inventory, inventory.lock().driver.clone()?)))
            .collect();
        used.retain(|(_, driver)| driver.device == device);
        used
    }

    #[inline]
    pub(super) fn lock(&self) -> MutexGuard<'_, InventoryState> {
        lock(&self.0)
    }

    pub(super) fn shrink_to(&'static self, bytes: usize) {
        self.evict(self.lock(), bytes);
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
        evicted.into_iter().for_each(|block| driver.free(block));
    }
}

impl BlockCache for PoolInventory {
    fn take_back(&'static self, block: Block, bytes: usize) {
        let mut state = self.lock();
        state.in_use -= bytes;
        state.occupied -= block.capacity;
        let wanted = state.most_occupied.max(ALWAYS_CACHED);
        let most = wanted.min(state.most_cached);
        state.free.put(block);
        if state.free.bytes > most {
            self.evict(state, most);
        }
    }
}
