//! The memory that graphs share for their scratch, and putting it to sleep.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use super::pages::page_size;
use super::{ArenaRange, Eviction, MemoryPool};
use crate::device::{Device, MemoryKind, Point, Points, PoolId, Resource, Spare, SpareHolder};
use crate::error::{Result, bail};
use crate::runtime::{lock, lock_unless_forked};

/// Where memory is short, scratch takes one part in this many of it to keep its parallelism, and no more.
const SLACK_SHARE: usize = 64;

/// One graph's arena takes blocks up to one part in this many of the device's memory, since those are quick to get.
const BLOCKS_SHARE: usize = 1024;

/// A shared arena begins with a block only below the first of these sizes. A page would then come on top of its
/// blocks, so it goes on with those up to the second.
const TINY: usize = 32 << 10;
const SMALL: usize = 256 << 10;

/// New memory that a graph's scratch needs.
#[derive(Clone, Copy)]
pub(crate) struct ScratchNeed {
    pub(crate) bytes: usize,
    /// The most bytes that the graph has had live at once so far, or `None` if it is finished.
    pub(crate) peak_so_far: Option<usize>,
}

/// The device memory that holds graphs' temporary buffers, their [scratch](crate::Queue::scratch).
/// Graphs that do not need to run at the same time can share one arena.
///
/// Graphs that share an arena use the same bytes, so their launches run one after another. The
/// arena holds about as much as the largest of them needs, in whatever order they are made, and
/// shrinks when that graph is gone. A clone refers to the same arena, and each graph keeps alive
/// the part that it uses.
///
/// ```
/// # use cuda_graph::{prelude::*, Arena, GraphOptions};
/// # cuda_graph_sim::init();
/// # let device = Device::new(0)?;
/// let (arena, mut graphs) = (Arena::new(device.pool()?), Vec::new());
/// for mebibytes in [8, 32, 16] {
///     graphs.push(Graph::record_with(&device, GraphOptions::new().arena(&arena), |q| {
///         let mut hidden = q.scratch::<u8>(mebibytes << 20)?;
///         q.fill(&mut hidden, 0)
///     })?);
/// }
/// assert_eq!(arena.bytes(), 32 << 20);
/// arena.sleep()?;
/// assert_eq!(arena.bytes(), 0);
/// arena.wake()?; // the graphs are still valid
/// # Ok::<(), cuda_graph::Error>(())
/// ```
///
/// An arena takes memory in pages of 2 MiB. One that begins with less than 32 KiB takes blocks from
/// its pool instead, up to 256 KiB in all. On a device without virtual memory it always takes
/// blocks, and then holds more if small graphs are made before large ones.
///
/// It also takes only blocks once arenas have reserved 32 TiB of addresses, and then cannot sleep.
/// Where addresses are short, as under `ulimit -v`, it goes on in blocks beyond those that it could
/// reserve.
///
/// Gaps between temporaries take device memory too. When memory is short, the library closes them
/// by laying the scratch out again. It cannot move a temporary whose address has been given to
/// foreign work or to a capture.
#[derive(Clone)]
pub struct Arena(Arc<ArenaInner>);

struct ArenaInner {
    pool: MemoryPool,
    is_for_one_graph: bool,
    /// Whether one of its graphs has been evicted for its scratch.
    is_short: AtomicBool,
    state: Mutex<ArenaState>,
}

#[derive(Default)]
struct ArenaState {
    blocks: Vec<Arc<Resource>>,
    range: Option<Arc<ArenaRange>>,
    /// Whether the arena must do without a range.
    only_blocks: bool,
    name: Option<Box<str>>,
    asleep: bool,
    /// How often it has been woken, so that a sleep can tell that a wake has overtaken it.
    wakes: u64,
}

impl Arena {
    /// Creates an empty arena, whose memory counts against the limit of `pool`.
    pub fn new(pool: &MemoryPool) -> Self {
        let arena = Self::of(pool, false);
        pool.device().add_spare_holder(&arena.0);
        arena
    }

    pub(crate) fn for_one_graph(pool: &MemoryPool) -> Self {
        Self::of(pool, true)
    }

    fn of(pool: &MemoryPool, is_for_one_graph: bool) -> Self {
        Self(Arc::new(ArenaInner {
            pool: pool.clone(),
            is_for_one_graph,
            is_short: AtomicBool::new(false),
            state: Mutex::default(),
        }))
    }

    /// Gives the arena a name for error messages.
    pub fn named(self, name: &str) -> Self {
        self.peek(|state| {
            state.name = Some(name.into());
            for resource in state.resources() {
                resource.set_name(name);
            }
        });
        self
    }

    /// The device that the arena's memory is on.
    pub fn device(&self) -> Device {
        self.pool().device()
    }

    /// The bytes of device memory that the arena holds.
    pub fn bytes(&self) -> usize {
        self.peek(|state| state.resources().map(|one| one.usable_and_held().1).sum())
    }

    /// Puts the arena to sleep: waits for the launches of its graphs, and gives its pages back to
    /// the device. It keeps any blocks that it took from its pool.
    ///
    /// Until the arena is [woken](Self::wake), launching or making a graph that has scratch in it
    /// fails with [`Asleep`](crate::ErrorKind::Asleep). The library does not see launches of a raw
    /// handle, and those would fault.
    ///
    /// NCCL registers the buffers of a captured collective. If those are scratch, do not put their
    /// arena to sleep while that graph exists.
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) on a device without virtual memory. After any
    /// error the arena is awake.
    pub fn sleep(&self) -> Result<()> {
        let device = self.device();
        let has_pages = page_size(device)?.is_some();
        let mut state = self.state()?;
        if !has_pages || state.only_blocks {
            bail!(
                Unsupported,
                "the arena cannot sleep: the device has no virtual memory, or other arenas have taken the address space"
            );
        }
        // If it is asleep already, another thread may still be waiting to give the pages back, so go on.
        state.asleep = true;
        let work: Result<Vec<Points>> = state
            .resources()
            .map(|one| device.begin_sleep(one))
            .collect();
        let wakes = state.wakes;
        drop(state);
        let waited =
            work.and_then(|work| device.run(|| work.iter().flatten().try_for_each(Point::wait)));
        let mut state = lock(&self.0.state);
        match (&waited, &state.range) {
            _ if state.wakes != wakes => {}
            (Err(_), _) => drop(state.wake()),
            // SAFETY: it has been asleep since before the wait, which covered all earlier work.
            (Ok(()), Some(range)) => unsafe { range.unmap() },
            (Ok(()), None) => {}
        }
        waited
    }

    /// Takes memory again after [`sleep`](Self::sleep), at the same addresses, so that every graph
    /// works as before. If the arena is awake, this does nothing.
    ///
    /// # Errors
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if there is no room. The arena is then still
    /// asleep, and the call can be repeated.
    pub fn wake(&self) -> Result<()> {
        let needed = self
            .state()?
            .range
            .as_ref()
            .map_or(0, |range| range.needed());
        self.pool().0.with_room(needed, || self.state()?.wake())
    }

    /// Whether the arena is [asleep](Self::sleep).
    pub fn is_asleep(&self) -> bool {
        self.peek(|state| state.asleep)
    }

    pub(crate) fn pool(&self) -> &MemoryPool {
        &self.0.pool
    }

    /// The blocks that a new graph may use.
    pub(crate) fn blocks(&self) -> Result<Vec<Arc<Resource>>> {
        let state = self.state()?;
        state.check_awake().map(|()| state.blocks.clone())
    }

    /// How much more than its peak a graph's scratch may take by default, if memory is known to be short.
    pub(crate) fn slack(&self) -> Option<usize> {
        let pool = &self.pool().0;
        let is_short = pool.limit != usize::MAX || self.0.is_short.load(Ordering::Relaxed);
        is_short.then(|| pool.capacity() / SLACK_SHARE)
    }

    /// Makes later graphs take little more than they need, so that they are not evicted in their turn.
    pub(crate) fn note_eviction(&self) {
        self.0.is_short.store(true, Ordering::Relaxed);
    }

    /// The range, if that is a better place for `need` than a new block.
    pub(crate) fn range_for(&self, need: ScratchNeed) -> Result<Option<Arc<ArenaRange>>> {
        let mut state = self.state()?;
        state.check_awake()?;
        if state.only_blocks || state.range.is_some() {
            return Ok(state.range.clone());
        }
        let Some(page) = page_size(self.device())? else {
            return Ok(None);
        };
        let in_blocks = need.bytes + state.blocks.iter().map(|block| block.bytes).sum::<usize>();
        let takes_block = if self.0.is_for_one_graph {
            // Larger temporaries cannot lie across the blocks of smaller ones, so those may come to be wasted.
            let most = self.device().properties().totalGlobalMem / BLOCKS_SHARE;
            (need.peak_so_far).is_none_or(|peak| in_blocks <= page + peak.min(most))
        } else {
            // A limit would count the blocks of all its graphs together.
            let most = if state.blocks.is_empty() { TINY } else { SMALL };
            in_blocks < most && self.pool().0.limit == usize::MAX
        };
        if takes_block {
            return Ok(None);
        }
        // Nothing could hold more, and a request that is bound to fail must not cost the arena its range.
        if need.bytes <= ArenaRange::most_bytes(self.pool()) {
            state.range =
                ArenaRange::reserve(self.pool(), page, need.bytes, self.0.is_for_one_graph)?;
            state.only_blocks = state.range.is_none();
            if let (Some(range), Some(name)) = (&state.range, &state.name) {
                range.resource.set_name(name);
            }
        }
        Ok(state.range.clone())
    }

    pub(crate) fn add_block(&self, bytes: usize, eviction: Eviction) -> Result<Arc<Resource>> {
        let block = self.pool().allocate_for_arena(bytes, eviction)?;
        block.leave_to_graphs();
        let mut state = self.state()?;
        state.check_awake()?;
        if let Some(name) = &state.name {
            block.set_name(name);
        }
        state.blocks.push(block.clone());
        Ok(block)
    }

    /// Lets go of the blocks that no graph uses, except the largest while the range is empty.
    pub(crate) fn shed(&self) {
        let in_range = self.peek(|state| state.uses_range());
        let largest = self.peek(|state| state.blocks.iter().map(|block| block.bytes).max());
        self.0.drop_unused_blocks(largest.filter(|_| !in_range));
    }

    fn state(&self) -> Result<MutexGuard<'_, ArenaState>> {
        self.device().usable().map(|()| lock(&self.0.state))
    }

    /// For what works even on a lost device. A forked child sees an empty arena.
    fn peek<T: Default>(&self, look: impl FnOnce(&mut ArenaState) -> T) -> T {
        lock_unless_forked(&self.0.state).map_or_else(T::default, |mut state| look(&mut state))
    }
}

impl ArenaState {
    fn resources(&self) -> impl Iterator<Item = &Arc<Resource>> {
        self.blocks
            .iter()
            .chain(self.range.iter().map(|range| &range.resource))
    }

    /// Whether some graph has scratch in the range.
    fn uses_range(&self) -> bool {
        self.range.as_ref().is_some_and(|range| range.needed() > 0)
    }

    fn check_awake(&self) -> Result<()> {
        if self.asleep {
            return Err(MemoryKind::Arena.asleep_error(self.name.as_deref()));
        }
        Ok(())
    }

    fn wake(&mut self) -> Result<()> {
        if let Some(range) = &self.range {
            range.wake()?;
        }
        for block in &self.blocks {
            block.set_asleep(false);
        }
        (self.asleep, self.wakes) = (false, self.wakes + 1);
        Ok(())
    }
}

impl ArenaInner {
    fn drop_unused_blocks(&self, except_of_size: Option<usize>) {
        let is_unused = |block: &mut Arc<Resource>| {
            Arc::strong_count(block) == 1 && Some(block.bytes) != except_of_size
        };
        // They are dropped once the lock is given up, since that can run users' destructors.
        let unused: Vec<_> = lock(&self.state).blocks.extract_if(.., is_unused).collect();
        drop(unused);
    }
}

impl SpareHolder for ArenaInner {
    fn give_up(&self, spare: Spare, pool: Option<PoolId>) -> Result<bool> {
        if spare == Spare::ArenaBlocks && pool.is_none_or(|pool| pool == self.pool.id()) {
            self.drop_unused_blocks(None);
        }
        Ok(false)
    }
}

debug_as!(Arena, |this| device: this.device(), bytes: this.bytes(), asleep: this.is_asleep());
