//! Anything whose uses are ordered: a buffer's memory, or a token that stands for shared state.

use std::mem;
use std::ops::Deref;
use std::sync::atomic::{AtomicBool, AtomicIsize, AtomicU64, Ordering, fence};
use std::sync::{Arc, Mutex, RwLock};

use super::exposed::EndedExposure;
use super::{Allocation, Device, MemoryKind, Point, Points, PoolId, ReleaseAfter, Timeline};
use crate::error::{Error, ErrorKind, Result, bail};
use crate::runtime::{forked, lock, lock_unless_forked};
use crate::track::{Access, Span};

/// In place of a timeline's id: more than one has used the resource.
const MANY: u64 = u64::MAX;

/// In place of a number of guards: the resource has given up its memory.
const ASLEEP: isize = isize::MIN;

static LEFT_TO_GRAPHS: AtomicU64 = AtomicU64::new(0);

/// Memory between two owners, with the ordering state that the next inherits.
///
/// It reuses the last owner's `Resource`, of which it is the only share. So passing it on moves a pointer
/// and allocates nothing.
pub(crate) struct Block(Arc<Resource>);

/// Where a block returns to. It may be called from a callback.
pub(crate) trait BlockCache: Send + Sync {
    fn take_back(&'static self, block: Block, bytes: usize);

    /// The pool that the cache belongs to, if it holds device memory.
    fn pool(&self) -> Option<PoolId> {
        None
    }

    /// Whether another device may use the cache's memory.
    fn is_open_to(&self, _device: Device) -> bool {
        false
    }

    /// Notes that more or fewer bytes of this kind are in use by graphs alone.
    fn count_held_by_graphs(&self, _kind: MemoryKind, _change: isize) {}
}

/// A reserved range of addresses, which has memory behind only its start.
pub(crate) trait Backing: Send + Sync {
    fn pool(&self) -> PoolId;

    /// The bytes that may be used now, and the size of the pages that hold them.
    fn usable_and_mapped(&self) -> (usize, usize);
}

/// What keeps other code's memory alive. The buffer that it was given for has a share, as does the resource.
pub(crate) type Owner = Arc<dyn Send + Sync>;

enum ResourceOrigin {
    /// A block that has had no owner yet.
    Fresh,
    Cache(&'static dyn BlockCache),
    Owner {
        _value: Box<dyn Send + Sync>,
    },
    /// Other code's memory, which may have been wrapped several times.
    Wrapped(Mutex<Vec<Owner>>),
    /// The lock is held for reading while the pages must stay; see `awake.rs`.
    Range(Arc<dyn Backing>, RwLock<()>),
}

pub(crate) struct Resource {
    pub(crate) device: Device,
    pub(crate) kind: MemoryKind,
    pub(crate) address: usize,
    pub(crate) bytes: usize,
    /// The size of the resource's block.
    pub(crate) capacity: usize,
    /// The resource's entry in the device's tracker.
    pub(crate) slot: u32,
    name: Mutex<Option<Box<str>>>,
    /// Host guards: the number of readers, -1 for a writer, or [`ASLEEP`]. It shuts out more work only under
    /// the tracker's lock.
    guards: AtomicIsize,
    /// The one timeline that may still have work on it: 0 for none, or [`MANY`].
    user: AtomicU64,
    /// Whether the resource is a [`Block`], and so has no cache to go to.
    spent: AtomicBool,
    named: AtomicBool,
    /// Whether the program has no handle on the resource, so that it lives only for graphs.
    held_by_graphs: AtomicBool,
    /// Whether the resource can be found by its address; see `exposed.rs`.
    pub(super) exposed: AtomicBool,
    /// For wrapped memory that was given no owner, the allocation that it lay in then.
    unowned: Option<Box<Allocation>>,
    origin: ResourceOrigin,
}

impl Block {
    /// A block that can be used once `ready` has passed.
    pub(crate) fn new(
        device: Device,
        address: usize,
        capacity: usize,
        ready: Option<Point>,
    ) -> Self {
        let user = ready.as_ref().map_or(0, |point| point.line.id());
        let slot = lock(&device.0.tracker).add_slot(ready.as_slice());
        Self::fresh(device, slot, address, capacity, user)
    }

    fn fresh(device: Device, slot: u32, address: usize, capacity: usize, user: u64) -> Self {
        Self(Arc::new(Resource {
            device,
            kind: MemoryKind::Token,
            address,
            bytes: 0,
            capacity,
            slot,
            name: Mutex::new(None),
            guards: AtomicIsize::new(0),
            user: AtomicU64::new(user),
            spent: AtomicBool::new(true),
            named: AtomicBool::new(false),
            held_by_graphs: AtomicBool::new(false),
            exposed: AtomicBool::new(false),
            unowned: None,
            origin: ResourceOrigin::Fresh,
        }))
    }

    /// Whether work on `line` is known, with no lock or call, to need no wait for this block.
    #[inline]
    pub(crate) fn is_only_on(&self, line: &Timeline) -> bool {
        [line.id(), 0].contains(&self.user.load(Ordering::Relaxed))
    }

    /// Asks CUDA whether all its work has finished, leaving aside that on `line`.
    pub(crate) fn is_free_for(&mut self, line: Option<&Timeline>) -> bool {
        let id = line.map_or(0, Timeline::id);
        let points = self.device.unfinished_work(self.slot, Span::ALL);
        let free = points
            .iter()
            .all(|point| point.line.id() == id || matches!(point.poll(), Ok(true)));
        if free {
            self.user.store(id, Ordering::Relaxed);
        }
        free
    }

    /// Gives the block an owner, after whom it returns to `cache`. A block never changes its cache.
    #[inline]
    pub(crate) fn occupy(
        self,
        kind: MemoryKind,
        bytes: usize,
        cache: &'static dyn BlockCache,
    ) -> Arc<Resource> {
        // A fresh block is of the kind `Token`, so it always takes this branch and learns its cache.
        if (self.kind, self.bytes) != (kind, bytes) || self.named.load(Ordering::Relaxed) {
            return self.refit(kind, bytes, ResourceOrigin::Cache(cache));
        }
        self.spent.store(false, Ordering::Relaxed);
        self.0
    }

    fn resource_mut(&mut self) -> &mut Resource {
        Arc::get_mut(&mut self.0).expect("a block is the only share")
    }

    fn refit(mut self, kind: MemoryKind, bytes: usize, origin: ResourceOrigin) -> Arc<Resource> {
        let resource = self.resource_mut();
        (resource.kind, resource.bytes, resource.origin) = (kind, bytes, origin);
        (resource.name, resource.named, resource.spent) = Default::default();
        self.0
    }
}

impl Deref for Block {
    type Target = Resource;

    fn deref(&self) -> &Resource {
        &self.0
    }
}

impl Resource {
    /// Memory that `owner` keeps alive. The owner is dropped after the last use has finished.
    pub(crate) fn of_owner(
        device: Device,
        kind: MemoryKind,
        address: usize,
        bytes: usize,
        owner: impl Send + 'static,
    ) -> Arc<Self> {
        let origin = ResourceOrigin::Owner {
            _value: Box::new(Mutex::new(owner)),
        };
        Block::new(device, address, bytes, None).refit(kind, bytes, origin)
    }

    /// The first `bytes` of a reserved range, which is released after the last use has finished.
    pub(crate) fn of_range(
        device: Device,
        kind: MemoryKind,
        address: usize,
        bytes: usize,
        range: Arc<dyn Backing>,
    ) -> Arc<Self> {
        let origin = ResourceOrigin::Range(range, RwLock::new(()));
        Block::new(device, address, bytes, None).refit(kind, bytes, origin)
    }

    /// Other code's device memory, whose first use follows `work`. If it has an `unowned` allocation, every use
    /// checks that this has not been freed.
    pub(crate) fn wrapping(
        device: Device,
        addresses: Span,
        unowned: Option<Allocation>,
        work: Points,
    ) -> Arc<Self> {
        let slot = lock(&device.0.tracker).add_slot(&work);
        let mut block = Block::fresh(device, slot, addresses.start, addresses.len(), MANY);
        block.resource_mut().unowned = unowned.map(Box::new);
        let origin = ResourceOrigin::Wrapped(Mutex::default());
        block.refit(MemoryKind::Device, addresses.len(), origin)
    }

    pub(crate) fn is_wrapped(&self) -> bool {
        matches!(self.origin, ResourceOrigin::Wrapped(_))
    }

    /// Notes another buffer that wraps the memory. Its owner takes over from those whose buffers are gone, or a
    /// program that wraps its memory anew for each step would pile them up.
    pub(crate) fn add_owner(&self, owner: Option<Owner>) {
        self.held_by_graphs.store(false, Ordering::Relaxed);
        if let (ResourceOrigin::Wrapped(owners), Some(owner)) = (&self.origin, owner) {
            let mut owners = lock(owners);
            let has_no_buffer = |old: &mut Owner| Arc::strong_count(old) == 1;
            let replaced: Vec<_> = owners.extract_if(.., has_no_buffer).collect();
            owners.push(owner);
            drop(owners);
            if !replaced.is_empty() {
                (self.device).retire(ReleaseAfter::Uses(self.slot, Span::ALL), replaced);
            }
        }
    }

    /// Whether each use of the resource must check that its memory is still allocated.
    #[inline]
    pub(crate) fn is_unowned(&self) -> bool {
        self.unowned.is_some()
    }

    /// Fails if the resource wraps memory that nothing keeps alive, and that has been freed.
    #[inline]
    pub(crate) fn check_allocated(&self) -> Result<()> {
        match &self.unowned {
            Some(allocation) => self.check_is_live(allocation),
            None => Ok(()),
        }
    }

    #[inline(never)]
    fn check_is_live(&self, allocation: &Allocation) -> Result<()> {
        if !self.device.run(|| allocation.is_live())? {
            bail!(
                Check,
                "{} wraps memory at {:#x} that has been freed, so this work would read junk or corrupt other \
                 data. Wrap the memory with an owner that keeps it allocated, or free it only after its graphs",
                self.describe(),
                self.address
            );
        }
        Ok(())
    }

    pub(crate) fn addresses(&self) -> Span {
        Span::new(self.address, self.bytes)
    }

    /// What an error message calls the resource.
    pub(crate) fn describe(&self) -> String {
        self.kind.describe(self.name().as_deref())
    }

    #[inline]
    pub(super) fn pages_lock(&self) -> Option<&RwLock<()>> {
        match &self.origin {
            ResourceOrigin::Range(_, pages) => Some(pages),
            _ => None,
        }
    }

    pub(crate) fn token(device: Device) -> Arc<Self> {
        Self::of_owner(device, MemoryKind::Token, 0, 1, ())
    }

    /// Drops a share of device memory. The last one returns to its cache as the block.
    #[inline]
    pub(crate) fn release(self: Arc<Self>) {
        if Arc::strong_count(&self) > 1 {
            return self.leave_to_graphs();
        }
        fence(Ordering::Acquire);
        // Only an exposed resource has a weak reference, through which a count of one could rise. Its drop
        // makes a new block.
        if !self.exposed.load(Ordering::Relaxed)
            && let Some(cache) = self.cache()
        {
            self.spent.store(true, Ordering::Relaxed);
            let bytes = self.bytes;
            cache.take_back(Block(self), bytes);
        }
    }

    /// Notes that the program has no handle on the resource from now on.
    #[cold]
    pub(crate) fn leave_to_graphs(&self) {
        self.held_by_graphs.store(true, Ordering::Relaxed);
        if let Some(cache) = self.cache() {
            cache.count_held_by_graphs(self.kind, self.bytes as isize);
            LEFT_TO_GRAPHS.fetch_add(1, Ordering::Release);
        }
    }

    /// How often a block has been [left to graphs](Self::leave_to_graphs), in the whole process.
    pub(crate) fn left_to_graphs() -> u64 {
        LEFT_TO_GRAPHS.load(Ordering::Acquire)
    }

    /// Whether the resource is a block of a pool's device memory.
    pub(crate) fn is_from_a_pool(&self) -> bool {
        self.cache().is_some_and(|cache| cache.pool().is_some())
    }

    pub(crate) fn is_held_by_graphs(&self) -> bool {
        self.held_by_graphs.load(Ordering::Relaxed)
    }

    pub(crate) fn is_open_to(&self, device: Device) -> bool {
        self.cache().is_some_and(|cache| cache.is_open_to(device))
    }

    /// The pool that counts the resource's memory.
    pub(crate) fn pool(&self) -> Option<PoolId> {
        match &self.origin {
            ResourceOrigin::Cache(cache) => cache.pool(),
            ResourceOrigin::Range(range, _) => Some(range.pool()),
            _ => None,
        }
    }

    /// How many of its bytes may be used now, and how much memory it holds for them. Both are its size,
    /// unless it is a reserved range.
    pub(crate) fn usable_and_held(&self) -> (usize, usize) {
        match &self.origin {
            ResourceOrigin::Range(range, _) => range.usable_and_mapped(),
            _ => (self.bytes, self.bytes),
        }
    }

    #[inline]
    fn cache(&self) -> Option<&'static dyn BlockCache> {
        let ResourceOrigin::Cache(cache) = self.origin else {
            return None;
        };
        (!forked() && !self.spent.load(Ordering::Relaxed)).then_some(cache)
    }

    pub(crate) fn name(&self) -> Option<Box<str>> {
        lock_unless_forked(&self.name)?.clone()
    }

    pub(crate) fn set_name(&self, name: &str) {
        if !forked() {
            *lock(&self.name) = Some(name.into());
            self.named.store(true, Ordering::Relaxed);
        }
    }

    /// Called under the tracker's lock.
    #[inline]
    pub(super) fn note_user(&self, line: &Timeline) {
        match self.user.load(Ordering::Relaxed) {
            0 => self.user.store(line.id(), Ordering::Relaxed),
            user if user != line.id() => self.user.store(MANY, Ordering::Relaxed),
            _ => {}
        }
    }

    /// Called under the tracker's lock, for a user that may go to any stream without saying so.
    pub(super) fn note_many_users(&self) {
        self.user.store(MANY, Ordering::Relaxed);
    }

    #[inline]
    pub(super) fn check_guards(&self, access: Access) -> Result<()> {
        let guards = self.guards.load(Ordering::Acquire);
        if guards < 0 || (guards > 0 && access == Access::Write) {
            return Err(match guards {
                ASLEEP => self.asleep_error(),
                _ => self.refusal(),
            });
        }
        Ok(())
    }

    /// Refuses a use that no guard's end would allow.
    #[inline]
    pub(crate) fn check_allowed(&self, access: Access) -> Result<()> {
        if access == Access::Write && self.kind == MemoryKind::PinnedReadOnly {
            return Err(self.refusal());
        }
        self.check_awake()
    }

    #[inline]
    pub(crate) fn check_awake(&self) -> Result<()> {
        if self.is_asleep() {
            return Err(self.asleep_error());
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn is_asleep(&self) -> bool {
        self.guards.load(Ordering::Acquire) == ASLEEP
    }

    /// Only device memory sleeps, and that has no guards. `Device::begin_sleep` is what puts it to sleep.
    pub(crate) fn set_asleep(&self, asleep: bool) {
        self.guards
            .store(if asleep { ASLEEP } else { 0 }, Ordering::Release);
    }

    #[cold]
    pub(super) fn asleep_error(&self) -> Error {
        self.kind.asleep_error(self.name().as_deref())
    }

    /// Says why work may not use the resource, although it is awake.
    #[cold]
    fn refusal(&self) -> Error {
        let what = self.describe();
        let (kind, message) = match self.kind {
            MemoryKind::PinnedReadOnly => (
                ErrorKind::InvalidArgument,
                format!("{what} was registered as read-only, and cannot be written"),
            ),
            _ => (
                ErrorKind::Busy,
                format!("a host guard holds {what} that this work uses; drop the guard first"),
            ),
        };
        Error::new(kind, message)
    }

    /// The borrow checker keeps guards from conflicting with each other, so any that seem to were
    /// forgotten, and are written off.
    pub(crate) fn add_guard(&self, access: Access) {
        let _ = self
            .guards
            .fetch_update(Ordering::AcqRel, Ordering::Acquire, |guards| {
                Some(if access == Access::Write {
                    -1
                } else {
                    guards.max(0).saturating_add(1)
                })
            });
    }

    pub(crate) fn drop_guard(&self, access: Access) {
        let change = if access == Access::Write { 1 } else { -1 };
        self.guards.fetch_add(change, Ordering::Release);
    }
}

impl Drop for Resource {
    #[inline]
    fn drop(&mut self) {
        let exposure = EndedExposure::of(self);
        if let Some(cache) = self.cache() {
            drop(exposure);
            if self.is_held_by_graphs() {
                cache.count_held_by_graphs(self.kind, -(self.bytes as isize));
            }
            let user = *self.user.get_mut();
            let block = Block::fresh(self.device, self.slot, self.address, self.capacity, user);
            cache.take_back(block, self.bytes);
            return;
        }
        match mem::replace(&mut self.origin, ResourceOrigin::Fresh) {
            ResourceOrigin::Fresh | ResourceOrigin::Cache(_) => {}
            // The same bytes may be wrapped again, and must then find the work that is still in this slot.
            origin @ ResourceOrigin::Wrapped(_) => {
                let (device, slot) = (self.device, self.slot);
                device.run_after(ReleaseAfter::Uses(slot, Span::ALL), move || {
                    drop(exposure);
                    device.retire(ReleaseAfter::Slot(slot), ());
                    drop(origin);
                });
            }
            origin => {
                drop(exposure);
                self.device.retire(ReleaseAfter::Slot(self.slot), origin);
            }
        }
    }
}
