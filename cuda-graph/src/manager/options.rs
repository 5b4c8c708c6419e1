//! How many graphs a manager keeps, and how it makes them.

use crate::exec::ExecOptions;
use crate::graph::GraphOptions;
use crate::memory::Arena;

/// Options for a [`GraphManager`](crate::GraphManager).
#[derive(Clone, Debug)]
#[must_use]
pub struct ManagerOptions {
    pub(super) capacity: usize,
    pub(super) eager_runs: u32,
    pub(super) graph: GraphOptions,
    pub(super) exec: ExecOptions,
}

impl Default for ManagerOptions {
    fn default() -> Self {
        Self {
            capacity: 256,
            eager_runs: 0,
            graph: GraphOptions::default(),
            exec: ExecOptions::default(),
        }
    }
}

impl ManagerOptions {
    /// Returns the defaults: the manager keeps up to 256 graphs, builds each on its first run, and
    /// has an arena of its own.
    pub fn new() -> Self {
        Self::default()
    }

    /// Keeps at most this many graphs, and evicts the least recently used to make room.
    pub fn capacity(mut self, graphs: usize) -> Self {
        self.capacity = graphs;
        self
    }

    /// [Runs](crate::GraphManager::run) a key's work this many times without a graph before
    /// building one, so that keys which never repeat cost no instantiation and evict nothing.
    pub fn eager_runs(mut self, runs: u32) -> Self {
        self.eager_runs = runs;
        self
    }

    /// Sets the arena that holds the graphs' [scratch](crate#terms). Graphs that use scratch from
    /// one arena never run at the same time.
    pub fn arena(mut self, arena: &Arena) -> Self {
        self.graph = self.graph.arena(arena);
        self
    }

    /// Sets how the manager's graphs are recorded and captured. Their scratch lies in the arena
    /// that `options` names, or else in one of the manager's own.
    ///
    /// Even if they are [exact](GraphOptions::exact), an exec may keep edges that an earlier run needed.
    pub fn graph(mut self, mut options: GraphOptions) -> Self {
        options.arena = options.arena.or(self.graph.arena);
        self.graph = options;
        self
    }

    /// Sets how the manager's graphs are instantiated, and whether they are
    /// [timed](ExecOptions::timed).
    pub fn exec(mut self, options: ExecOptions) -> Self {
        self.exec = options;
        self
    }
}
