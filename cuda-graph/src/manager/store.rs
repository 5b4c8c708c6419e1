//! [`GraphManager`], and what it keeps.

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::hash::Hash;
use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use lru::LruCache;

use super::ManagerOptions;
use super::kept::{Freshness, KeptExec, ManagerStore, Origin};
use super::stats::ManagerStats;
use crate::device::Device;
use crate::error::{Result, bail};
use crate::exec::{ExecOptions, GraphExec};
use crate::graph::{Graph, GraphOptions};
use crate::memory::{Arena, MemoryPool, PoolOptions};
use crate::runtime::{lock, lock_unless_forked};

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
    store: Arc<Mutex<ManagerStore<K>>>,
}

impl<K: Hash + Eq + Send + 'static> GraphManager<K> {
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
        let arena = match options.graph.arena.clone() {
            Some(arena) => device.expect(arena.device(), "arena").map(|()| arena)?,
            None => Arena::new(device.pool()?),
        };
        let mut store = ManagerStore {
            graphs: LruCache::unbounded(),
            sightings: LruCache::unbounded(),
            hasher: std::hash::RandomState::new(),
            recorders: Vec::new(),
            totals: ManagerStats::empty(),
            pools: BTreeMap::new(),
            arena: arena.clone(),
        };
        store.sightings.resize(sightings);
        let store = Arc::new(Mutex::new(store));
        device.add_spare_holder(&store);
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
            store,
        })
    }
}

impl<K: Hash + Eq> GraphManager<K> {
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
        self.peek(|store| store.graphs.get(key)?.launchable())
    }

    /// Removes the exec under `key`, and returns it. Launches that were already issued still run.
    pub fn remove<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Option<GraphExec>
    where
        K: Borrow<Q>,
    {
        let (_, kept) = self.peek(|store| store.graphs.pop_entry(key))?;
        self.count_departure(&kept.exec);
        kept.launchable()
    }

    /// Removes every graph.
    pub fn clear(&self) {
        while let Some((_, kept)) = self.peek(|store| store.graphs.pop_lru()) {
            self.count_departure(&kept.exec);
        }
    }

    /// The keys, from the most recently used to the least.
    pub fn keys(&self) -> Vec<K>
    where
        K: Clone,
    {
        self.peek(|store| store.graphs.iter().map(|(key, _)| key.clone()).collect())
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

    pub(super) fn insert_owned(&self, key: K, graph: &Graph) -> Result<GraphExec> {
        self.device.expect(graph.device(), "graph")?;
        let exec = graph.instantiate_with(self.exec_options.clone())?;
        self.keep(key, exec.clone(), Origin::User).map(|()| exec)
    }

    pub(super) fn keep(&self, key: K, exec: GraphExec, origin: Origin) -> Result<()> {
        let mut store = self.store()?;
        store.totals.builds += 1;
        let kept = KeptExec {
            exec,
            origin,
            freshness: Freshness::Current,
        };
        let mut gone = store.graphs.push(key, kept);
        if store.graphs.len() > self.capacity {
            store.totals.evictions += 1;
            gone = store.graphs.pop_lru();
        }
        drop(store);
        if let Some((_, kept)) = gone {
            self.count_departure(&kept.exec);
        }
        Ok(())
    }

    /// Notes that `exec`, which was found under `key`, has been used, and lets `update` change its entry. If another
    /// thread has evicted or replaced it meanwhile, that came too early to count this use.
    pub(super) fn note_used<Q: Hash + Eq + ?Sized>(
        &self,
        key: &Q,
        exec: &GraphExec,
        update: impl FnOnce(&mut KeptExec),
    ) where
        K: Borrow<Q>,
    {
        let is_kept = self.peek(|store| {
            let kept = store.graphs.peek_mut(key);
            kept.filter(|kept| kept.exec.is(exec)).map(update).is_some()
        });
        if !is_kept {
            self.count_departure(exec);
        }
    }

    #[inline]
    pub(super) fn store(&self) -> Result<MutexGuard<'_, ManagerStore<K>>> {
        self.device.usable().map(|()| lock(&self.store))
    }

    /// For what works even on a lost device. A forked child sees an empty manager.
    pub(super) fn peek<T: Default>(&self, look: impl FnOnce(&mut ManagerStore<K>) -> T) -> T {
        lock_unless_forked(&self.store).map_or_else(T::default, |mut store| look(&mut store))
    }
}

debug_as!(<K> GraphManager<K>, |this| device: this.device, capacity: this.capacity);
