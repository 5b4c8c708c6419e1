//! [`GraphManager`], and what it keeps.

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::fmt;
use std::hash::Hash;
use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard};

use lru::LruCache;

use super::ManagerOptions;
use super::kept::{KeptExecs, Origin};
use super::stats::ManagerTotals;
use crate::device::Device;
use crate::error::{Result, bail};
use crate::exec::{ExecOptions, GraphExec};
use crate::graph::{Graph, GraphOptions};
use crate::memory::{Arena, MemoryPool, PoolOptions};
use crate::queue::Recorder;
use crate::runtime::{forked, lock};

/// How many keys that have no graph yet are remembered, for each graph that there is room for.
const SIGHTINGS_PER_GRAPH: usize = 16;

/// A cache of graphs by key, which keeps each graph up to date with the code that describes it.
///
/// Use it for work that repeats with different values, buffers or sizes. Call [`run`](Self::run) on
/// every step, with a closure that issues the step's work. If nothing has changed since the last
/// run under that key, the manager launches the same [exec](crate#terms) again. If some nodes have
/// changed, it *patches* them in place first. Only if the structure has changed does it *rebuild*,
/// which means instantiating a new exec.
///
/// A manager is `Sync`, and holds no lock while a closure runs.
///
/// ```
/// # use cuda_graph::{prelude::*, Outcome};
/// # cuda_graph_sim::init();
/// # let device = Device::new(0)?;
/// # let stream = Stream::new(&device)?;
/// let graphs = GraphManager::<String>::new(&device)?;
/// let mut out = stream.alloc::<u32>(1)?;
/// let mut step = |position| graphs.run("step", &stream, |q| q.fill(&mut out, position));
/// assert_eq!(step(1)?, Outcome::Built);
/// assert_eq!(step(1)?, Outcome::Unchanged);
/// assert!(matches!(step(2)?, Outcome::Patched { nodes: 1, .. }));
/// assert_eq!(stream.download(&out)?, [2]);
/// println!("{}", graphs.stats()?);
/// # Ok::<(), cuda_graph::Error>(())
/// ```
pub struct GraphManager<K = String> {
    pub(super) device: Device,
    pub(super) arena: Arena,
    pub(super) graph_options: GraphOptions,
    pub(super) exec_options: ExecOptions,
    pub(super) eager_runs: u32,
    capacity: usize,
    eager: AtomicBool,
    store: Mutex<ManagerStore<K>>,
}

pub(super) struct ManagerStore<K> {
    pub(super) graphs: KeptExecs<K>,
    /// By hash, how often each recent key without a graph has run.
    pub(super) sightings: LruCache<u64, u32>,
    pub(super) hasher: std::hash::RandomState,
    /// One for each thread that has been in `run` at once. They keep their memory.
    #[expect(
        clippy::vec_box,
        reason = "a recorder is large, and moves in and out on every run"
    )]
    pub(super) recorders: Vec<Box<Recorder>>,
    pub(super) totals: ManagerTotals,
    pools: BTreeMap<String, MemoryPool>,
}

impl<K: Hash + Eq> GraphManager<K> {
    /// Creates an empty manager with the default options.
    pub fn new(device: &Device) -> Result<Self> {
        Self::with_options(device, ManagerOptions::default())
    }

    /// Creates an empty manager with the given options.
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the capacity is 0.
    pub fn with_options(device: &Device, options: ManagerOptions) -> Result<Self> {
        let Some(sightings) =
            NonZeroUsize::new(options.capacity.saturating_mul(SIGHTINGS_PER_GRAPH))
        else {
            bail!(
                InvalidArgument,
                "a manager needs a capacity of at least one graph"
            );
        };
        let arena = match options.arena {
            Some(arena) => device.expect(arena.device(), "arena").map(|()| arena)?,
            None => Arena::new(device.pool()?),
        };
        let mut store = ManagerStore {
            graphs: KeptExecs::new(*device),
            sightings: LruCache::unbounded(),
            hasher: std::hash::RandomState::new(),
            recorders: Vec::new(),
            totals: ManagerTotals::default(),
            pools: BTreeMap::new(),
        };
        store.sightings.resize(sightings);
        Ok(Self {
            device: *device,
            graph_options: options.graph.arena(&arena),
            arena,
            exec_options: options.exec,
            eager_runs: options.eager_runs,
            capacity: options.capacity,
            eager: AtomicBool::new(
                std::env::var_os("CUDA_GRAPH_EAGER").is_some_and(|value| value == "1"),
            ),
            store: Mutex::new(store),
        })
    }

    /// The device that the manager's graphs run on.
    pub fn device(&self) -> Device {
        self.device
    }

    /// The arena that the manager's graphs share for their scratch.
    pub fn arena(&self) -> &Arena {
        &self.arena
    }

    /// Makes [`run`](Self::run) issue each operation directly on the stream, with no graph, for
    /// debugging. With `CUDA_GRAPH_EAGER=1`, a manager starts in this mode.
    pub fn set_eager(&self, on: bool) {
        self.eager.store(on, Ordering::Relaxed);
    }

    /// Whether [`run`](Self::run) uses no graphs.
    pub fn is_eager(&self) -> bool {
        self.eager.load(Ordering::Relaxed)
    }

    /// Instantiates `graph` and stores the exec under `key`, replacing any that was there.
    pub fn insert<Q: ToOwned<Owned = K> + ?Sized>(
        &self,
        key: &Q,
        graph: &Graph,
    ) -> Result<GraphExec> {
        self.insert_owned(key.to_owned(), graph)
    }

    /// Returns the exec under `key`, and marks it as the most recently used.
    pub fn get<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Option<GraphExec>
    where
        K: Borrow<Q>,
    {
        self.peek(|store| store.graphs.get(key))
    }

    /// Removes the exec under `key`, and returns it. Launches that were already issued still run.
    pub fn remove<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Option<GraphExec>
    where
        K: Borrow<Q>,
    {
        let (_, exec) = self.peek(|store| store.graphs.pop(key))?;
        exec.inspect(|exec| self.count_departure(exec))
    }

    /// Removes every graph.
    pub fn clear(&self) {
        while let Some((_, exec)) = self.peek(|store| store.graphs.pop_oldest()) {
            exec.inspect(|exec| self.count_departure(exec));
        }
    }

    /// The keys, from the most recently used to the least.
    pub fn keys(&self) -> Vec<K>
    where
        K: Clone,
    {
        let all = self.peek(|store| store.graphs.all());
        all.into_iter().map(|(key, _)| key).collect()
    }

    /// The number of graphs.
    pub fn len(&self) -> usize {
        self.peek(|store| store.graphs.len())
    }

    /// Whether the manager has no graphs.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Creates a memory pool, and stores it under `name`.
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the manager already has a pool of
    /// that name.
    pub fn create_pool(&self, name: &str, options: PoolOptions) -> Result<MemoryPool> {
        let pool = MemoryPool::with_options(&self.device, options)?;
        let mut store = self.store()?;
        if store.pools.contains_key(name) {
            drop(store);
            bail!(InvalidArgument, "there is already a pool named {name:?}");
        }
        store.pools.insert(name.into(), pool.clone());
        Ok(pool)
    }

    /// Returns the pool that is stored under `name`.
    pub fn pool(&self, name: &str) -> Option<MemoryPool> {
        self.peek(|store| store.pools.get(name).cloned())
    }

    /// Removes the pool of this name from the manager, and returns it. The pool lives on while it
    /// has buffers.
    pub fn remove_pool(&self, name: &str) -> Option<MemoryPool> {
        self.peek(|store| store.pools.remove(name))
    }

    pub(super) fn pools(&self) -> BTreeMap<String, MemoryPool> {
        self.peek(|store| store.pools.clone())
    }

    pub(super) fn insert_owned(&self, key: K, graph: &Graph) -> Result<GraphExec> {
        self.device.expect(graph.device(), "graph")?;
        let exec = graph.instantiate_with(self.exec_options.clone())?;
        self.keep(key, exec.clone(), Origin::User).map(|()| exec)
    }

    pub(super) fn keep(&self, key: K, exec: GraphExec, origin: Origin) -> Result<()> {
        let mut store = self.store()?;
        store.totals.builds += 1;
        let mut gone = store.graphs.push(key, exec, origin);
        if store.graphs.len() > self.capacity {
            store.totals.evictions += 1;
            gone = store.graphs.pop_oldest();
        }
        drop(store);
        if let Some((_, Some(exec))) = gone {
            self.count_departure(&exec);
        }
        Ok(())
    }

    /// Nothing that the store owns may be dropped under this lock, since that can run users' destructors.
    #[inline]
    pub(super) fn store(&self) -> Result<MutexGuard<'_, ManagerStore<K>>> {
        self.device.usable().map(|()| self.lock_store())
    }

    /// Takes the lock, having caught up with the evictions that a want of memory has made.
    #[inline]
    fn lock_store(&self) -> MutexGuard<'_, ManagerStore<K>> {
        loop {
            let mut store = lock(&self.store);
            let (_keys, figures) = store.graphs.take_evicted();
            if figures.is_empty() {
                return store;
            }
            store.totals.evictions += figures.len() as u64;
            for stats in figures.iter().flatten() {
                store.totals.add(stats.each_ref());
            }
            drop(store);
        }
    }

    /// For what works even on a lost device. A forked child sees an empty manager.
    pub(super) fn peek<T: Default>(&self, look: impl FnOnce(&mut ManagerStore<K>) -> T) -> T {
        if forked() {
            T::default()
        } else {
            look(&mut self.lock_store())
        }
    }
}

impl<K> fmt::Debug for GraphManager<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GraphManager")
            .field("device", &self.device)
            .field("capacity", &self.capacity)
            .finish_non_exhaustive()
    }
}
