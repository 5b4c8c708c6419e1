//! Allocating device memory: from the free list first, and then from the driver's pool.

use std::sync::Arc;

use bytemuck::Pod;
use cuda_graph_sys as sys;
use once_cell::sync::OnceCell;

use super::driver_pool::DriverPool;
use super::free_list::capacity_for;
use super::pool_inventory::{InventoryState, PoolInventory};
use super::{DeviceBuffer, PoolOptions, PoolStats, byte_len, pinned_cache};
use crate::device::{
    Block, Device, IdleScratch, MemoryKind, MemoryRequest, PerDevice, PoolId, Resource, Spare,
    SpareHolder, Stream, Timeline, is_device_full,
};
use crate::error::{Error, ErrorKind, Result, bail};

/// How many blocks last used on other streams one allocation asks CUDA about.
const POLLS: usize = 2;

/// An allocator of device memory, whose allocations are operations on a stream. It is a
/// `cudaMemPool_t` of its own, with a *free list* in front: a cache, kept by the host, of the
/// blocks of dropped buffers.
///
/// A dropped buffer's block is reused at once on the stream that last used it, and on another
/// stream once its work is done, so reuse never makes unrelated streams wait. A clone refers to the
/// same pool, and the pool's buffers keep it alive. CUDA's default pool is never touched.
///
/// Before an allocation fails for lack of room, it empties the caches, waits for dropped memory to
/// become free, and has [managers](crate::GraphManager) evict the idle graphs that hold memory.
///
/// Memory that does not stay on the free list goes back to the driver. Other code in the process
/// can allocate it once the host has waited for the buffer's stream.
///
/// ```
/// # use cuda_graph::{prelude::*, PoolOptions};
/// # cuda_graph_sim::init();
/// # let device = Device::new(0)?;
/// # let stream = Stream::new(&device)?;
/// let pool = MemoryPool::with_options(&device, PoolOptions::new().limit(1000))?;
/// let first = pool.zeroed::<u8>(&stream, 600)?;
/// assert!(pool.alloc::<u8>(&stream, 600).is_err());
/// drop(first);
/// assert_eq!(pool.stats()?.in_use, 0);
/// # Ok::<(), cuda_graph::Error>(())
/// ```
#[derive(Clone)]
#[doc(alias = "cudaMemPool_t")]
pub struct MemoryPool(pub(super) Arc<PoolInner>);

pub(super) struct PoolInner {
    device: Device,
    pub(super) driver: Arc<DriverPool>,
    pub(super) limit: usize,
    caches: bool,
    /// What has been given to other processes, if the pool is shareable.
    #[cfg(unix)]
    pub(super) descriptor: Option<super::sharing::Sharing>,
    pub(super) inventory: &'static PoolInventory,
}

/// Whether graphs may be evicted to make room. They may not for memory that would only be nice to have.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Eviction {
    Allowed,
    Forbidden,
}

/// What a call wants of a pool.
#[derive(Clone, Copy)]
pub(super) struct Demand {
    pub(super) bytes: usize,
    pub(super) eviction: Eviction,
    /// If an arena's range is to grow to that size: its slot, and the bytes that it has.
    pub(super) growing: Option<(u32, usize)>,
}

impl Demand {
    fn of(bytes: usize, eviction: Eviction) -> Self {
        Self {
            bytes,
            eviction,
            growing: None,
        }
    }
}

impl MemoryPool {
    /// Creates a pool with the default options.
    #[doc(alias = "cudaMemPoolCreate")]
    pub fn new(device: &Device) -> Result<Self> {
        Self::with_options(device, PoolOptions::default())
    }

    /// Creates a pool with the given options.
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the pool is to be
    /// [shareable](PoolOptions::shareable), and the device cannot share pools.
    pub fn with_options(device: &Device, options: PoolOptions) -> Result<Self> {
        let is_allowed =
            || std::env::var_os("CUDA_GRAPH_FREE_LIST").is_none_or(|value| value != "0");
        let free_list = options.free_list.unwrap_or_else(is_allowed);
        let driver = DriverPool::new(*device, &options)?;
        let most_cached = if free_list {
            options.release_threshold
        } else {
            0
        };
        let pool = Arc::new(PoolInner {
            device: *device,
            #[cfg(unix)]
            descriptor: options.shareable.then(|| driver.export()).transpose()?,
            inventory: PoolInventory::open(driver.clone(), most_cached),
            driver,
            limit: options.limit,
            caches: most_cached > 0,
        });
        pool.driver.pool.get_or_init(|| pool.inventory.id());
        device.add_spare_holder(&pool.driver);
        device.add_spare_holder(&pool);
        Ok(Self(pool))
    }

    /// The device that the pool's memory is on.
    pub fn device(&self) -> Device {
        self.0.device
    }

    /// Lets another device use the pool's buffers, including those that already exist, for as long
    /// as the pool lives.
    ///
    /// Copies between the two devices then go directly, and the other device's eager launches,
    /// copies and fills accept these buffers like its own. Graphs, conditionals and foreign work
    /// are still limited to one device. Growing buffers are not opened to the other device.
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) unless `peer`
    /// [can access](Device::can_access) the pool's device.
    #[doc(alias = "cudaMemPoolSetAccess", alias = "cudaDeviceEnablePeerAccess")]
    pub fn open_to(&self, peer: &Device) -> Result<()> {
        self.0.device.usable()?;
        self.0.driver.open_to(*peer)
    }

    /// Allocates a buffer of `len` elements with unspecified contents. The allocation is an
    /// operation on `stream`, but the buffer can then be used on any stream.
    ///
    /// # Errors
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the device is full, or the pool has
    /// reached its limit.
    #[inline]
    #[doc(
        alias = "cudaMallocAsync",
        alias = "cudaMallocFromPoolAsync",
        alias = "cudaMalloc"
    )]
    pub fn alloc<T: Pod>(&self, stream: &Stream, len: usize) -> Result<DeviceBuffer<T>> {
        self.0.device.expect(stream.device(), "stream")?;
        self.allocate(stream.ready()?, byte_len::<T>(len)?)
            .map(DeviceBuffer::of)
    }

    /// Returns the pool's current statistics.
    #[doc(alias = "cudaMemPoolGetAttribute")]
    pub fn stats(&self) -> Result<PoolStats> {
        self.0.device.usable()?;
        let reserved = self.0.driver.reserved()?;
        let state = self.0.inventory.lock();
        Ok(PoolStats {
            in_use: state.in_use,
            peak: state.peak,
            reserved: reserved + state.mapped,
            free_blocks: state.free.blocks,
            free_bytes: state.free.bytes,
            hits: state.hits,
            misses: state.misses,
        })
    }

    /// Calls [`Device::collect`], and then gives back to the device all of this pool's memory that
    /// is neither in use nor still needed by running work. That includes memory in the pool's
    /// arenas that no graph uses.
    #[doc(alias = "cudaMemPoolTrimTo")]
    pub fn trim(&self) -> Result<()> {
        self.0.device.give_back(Some(self.id()), false)
    }

    /// Returns the raw handle, which the library still owns, or `None` on a device without memory
    /// pools.
    pub fn as_raw(&self) -> Option<sys::cudaMemPool_t> {
        self.0.driver.raw()
    }

    pub(super) fn id(&self) -> PoolId {
        self.0.inventory.id()
    }

    /// Allocates a block for an arena. It lives long, so rounding it up would gain nothing.
    pub(super) fn allocate_for_arena(
        &self,
        bytes: usize,
        eviction: Eviction,
    ) -> Result<Arc<Resource>> {
        let (line, demand) = (self.device().service()?, Demand::of(bytes, eviction));
        let block = self.0.allocate_slowly(line, demand, true)?;
        Ok(block.occupy(MemoryKind::Arena, bytes, self.0.inventory))
    }

    #[inline]
    pub(crate) fn allocate(&self, line: &Arc<Timeline>, bytes: usize) -> Result<Arc<Resource>> {
        let pool = &self.0;
        if bytes == 0 {
            let empty = Resource::of_owner(pool.device, MemoryKind::Device, 0, 0, ());
            return Ok(empty);
        }
        let cached = {
            let mut state = pool.inventory.lock();
            let room = bytes <= pool.limit - state.in_use;
            let block = if room {
                state
                    .free
                    .take_newest(bytes, |block| block.is_only_on(line))
            } else {
                None
            };
            if let Some(block) = &block {
                state.in_use += bytes;
                state.occupy(block, true);
            }
            block
        };
        let block = match cached {
            Some(block) => block,
            None => pool.allocate_slowly(line, Demand::of(bytes, Eviction::Allowed), false)?,
        };
        Ok(block.occupy(MemoryKind::Device, bytes, pool.inventory))
    }
}

impl PoolInner {
    /// The most that it could ever have in use.
    pub(super) fn capacity(&self) -> usize {
        self.limit.min(self.device.properties().totalGlobalMem)
    }

    /// Runs `attempt`, which wants `bytes` of this pool, and again while memory can be found for it.
    pub(super) fn with_room<T>(
        &self,
        bytes: usize,
        attempt: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        self.with_room_for(Demand::of(bytes, Eviction::Allowed), attempt)
    }

    pub(super) fn with_room_for<T>(
        &self,
        demand: Demand,
        mut attempt: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        let (bytes, id) = (demand.bytes, self.inventory.id());
        let could_fit = |idle: Option<&IdleScratch>| {
            let (figure, held): (fn(&InventoryState) -> usize, _) = match idle {
                Some(_) => (|state| state.in_use, demand.growing.map_or(0, |one| one.1)),
                None => (InventoryState::live_bytes, 0),
            };
            let fits = |in_use: usize, pool, most: usize| {
                let freed = held + idle.map_or(0, |idle| idle.bytes(pool));
                in_use.saturating_sub(freed) + bytes <= most
            };
            let own = figure(&self.inventory.lock());
            let all = PoolInventory::sum_on(self.device, figure);
            demand.eviction == Eviction::Allowed
                && fits(own, Some(id), self.limit)
                && fits(all, None, self.device.properties().totalGlobalMem)
        };
        let request = MemoryRequest {
            pool: Some(id),
            growing: demand.growing.map(|one| one.0),
            could_fit: &could_fit,
        };
        let result = if bytes <= self.capacity() {
            self.device.with_room_for(request, attempt)
        } else {
            attempt()
        };
        result.map_err(|error| self.explain(error, bytes))
    }

    #[cold]
    fn allocate_slowly(&self, line: &Arc<Timeline>, demand: Demand, exact: bool) -> Result<Block> {
        let (bytes, mut exact) = (demand.bytes, exact || !self.caches);
        self.with_room_for(demand, || {
            self.claim(bytes)?;
            let found = match self.idle_block(line, bytes) {
                Some(block) => Ok((block, true)),
                None => {
                    // If there is no room for the rounded size, there may yet be for the exact one.
                    let is_exact = std::mem::replace(&mut exact, true);
                    let capacity = if is_exact { bytes } else { capacity_for(bytes) };
                    self.inventory.make_room(capacity, self.limit);
                    self.driver
                        .allocate(line, capacity)
                        .map(|block| (block, false))
                }
            };
            let mut state = self.inventory.lock();
            let (block, hit) = found.inspect_err(|_| state.in_use -= bytes)?;
            state.occupy(&block, hit);
            Ok(block)
        })
    }

    /// Counts `bytes` as in use, if the limit allows.
    pub(super) fn claim(&self, bytes: usize) -> Result<()> {
        let mut state = self.inventory.lock();
        let (in_use, limit) = (state.in_use, self.limit);
        if bytes > limit - in_use {
            bail!(
                OutOfMemory,
                "{bytes} bytes were asked for, but {in_use} are in use and {} are free of the pool's limit of {limit}",
                limit - in_use
            );
        }
        state.in_use += bytes;
        Ok(())
    }

    fn idle_block(&self, line: &Timeline, bytes: usize) -> Option<Block> {
        (0..POLLS).find_map(|_| {
            let mut block = self.inventory.lock().free.take_oldest(bytes)?;
            if block.is_free_for(Some(line)) {
                return Some(block);
            }
            self.inventory.lock().free.put(block);
            None
        })
    }

    /// Says what holds the memory.
    fn explain(&self, mut error: Error, bytes: usize) -> Error {
        if error.kind() != ErrorKind::OutOfMemory {
            return error;
        }
        let InventoryState {
            in_use,
            in_arenas,
            in_dropped_buffers,
            ..
        } = *self.inventory.lock();
        if is_device_full(&error) {
            let free = self.device.memory().map(|memory| memory.free);
            let free = free.map_or("an unknown number".into(), |free| free.to_string());
            error = error.advise(format_args!(
                "{bytes} bytes were asked for, with {in_use} in use in this pool and {free} free on the device"
            ));
        }
        if in_arenas + in_dropped_buffers == 0 {
            return error;
        }
        error.advise(format_args!(
            "of the bytes in use, {in_dropped_buffers} are in dropped buffers that graphs keep alive or that are \
             exported until end_export, and {in_arenas} are scratch in arenas"
        ))
    }
}

impl SpareHolder for PoolInner {
    fn give_up(&self, spare: Spare, pool: Option<PoolId>) -> Result<bool> {
        if spare == Spare::FreeList && pool.is_none_or(|pool| pool == self.inventory.id()) {
            self.inventory.empty_free_list();
        }
        Ok(false)
    }
}

impl Drop for PoolInner {
    fn drop(&mut self) {
        if !crate::runtime::forked() {
            self.inventory.close();
        }
    }
}

impl Device {
    /// Returns the pool that [`Stream::alloc`], an eager queue's scratch and default arenas take
    /// their memory from. It is the library's own pool, not CUDA's default one.
    #[inline]
    pub fn pool(&self) -> Result<&'static MemoryPool> {
        static DEFAULTS: PerDevice<OnceCell<MemoryPool>> = PerDevice::new();
        self.usable()?;
        DEFAULTS
            .get(*self, |_| OnceCell::new())
            .get_or_try_init(|| MemoryPool::new(self))
    }

    /// A pool whose blocks come from `cudaMalloc`, for the few things that must lie in such memory.
    pub(crate) fn plain_pool(&self) -> Result<&'static MemoryPool> {
        static PLAIN: PerDevice<OnceCell<MemoryPool>> = PerDevice::new();
        let mut options = PoolOptions::new();
        options.is_plain = true;
        PLAIN
            .get(*self, |_| OnceCell::new())
            .get_or_try_init(|| MemoryPool::with_options(self, options))
    }

    /// The bytes that buffers and arenas hold, over all the library's pools on this device.
    pub fn allocated(&self) -> Result<usize> {
        self.usable()?;
        Ok(PoolInventory::sum_on(*self, |state| state.in_use))
    }

    /// [Trims](MemoryPool::trim) every pool of this device, and frees cached pinned memory and the unused
    /// [memory for allocation nodes](Self::allocation_node_bytes).
    #[doc(alias = "cudaDeviceGraphMemTrim")]
    pub fn trim(&self) -> Result<()> {
        self.collect()?;
        // What a dropped exec left allocated is freed on this stream.
        self.service()?.synchronize()?;
        pinned_cache::flush(*self);
        self.give_back(None, false)
    }
}

debug_as!(MemoryPool, |this| device: this.0.device);
