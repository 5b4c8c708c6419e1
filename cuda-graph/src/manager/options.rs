//! [`ManagerOptions`].

use crate::exec::ExecOptions;
use crate::graph::GraphOptions;
use crate::memory::Arena;
use crate::record::CaptureMode;

/// Options for a [`GraphManager`](crate::GraphManager).
#[derive(Clone, Debug)]
#[must_use]
pub struct ManagerOptions {
    pub(super) capacity: usize,
    pub(super) eager_runs: u32,
    pub(super) arena: Option<Arena>,
    pub(super) graph: GraphOptions,
    pub(super) exec: ExecOptions,
}

impl Default for ManagerOptions {
    fn default() -> Self {
        Self {
            capacity: 256,
            eager_runs: 0,
            arena: None,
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
        self.arena = Some(arena.clone());
        self
    }

    /// Sets how the manager's graphs are recorded and captured. Their scratch lies in the arena
    /// that `options` names, or else in one of the manager's own.
    pub fn graph(mut self, options: GraphOptions) -> Self {
        self.arena = options.arena.clone().or(self.arena);
        self.graph = options;
        self
    }

    /// Sets the mode of the manager's captures.
    pub fn capture_mode(mut self, mode: CaptureMode) -> Self {
        self.graph = self.graph.capture_mode(mode);
        self
    }

    /// Sets the [scratch budget](GraphOptions::scratch_budget) of each graph that the manager
    /// records.
    pub fn scratch_budget(mut self, bytes: usize) -> Self {
        self.graph = self.graph.scratch_budget(bytes);
        self
    }

    /// Makes the manager's recordings [exact](GraphOptions::exact). An exec may still keep edges
    /// that an earlier run needed.
    pub fn exact(mut self, on: bool) -> Self {
        self.graph = self.graph.exact(on);
        self
    }

    /// Sets how the manager's graphs are instantiated, and whether they are
    /// [timed](ExecOptions::timed).
    pub fn exec(mut self, options: ExecOptions) -> Self {
        self.exec = options;
        self
    }
}
