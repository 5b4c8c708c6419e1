//! [`ManagerOptions`].

use crate::exec::ExecOptions;
use crate::graph::{CaptureMode, GraphOptions};
use crate::memory::Arena;

/// How a [`GraphManager`](crate::GraphManager) behaves.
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
    /// Room for 256 graphs, each built on its first run, in an arena of the manager's own.
    pub fn new() -> Self {
        Self::default()
    }

    /// Keeps at most this many graphs, and evicts the one used longest ago to make room.
    pub fn capacity(mut self, graphs: usize) -> Self {
        self.capacity = graphs;
        self
    }

    /// [Runs](crate::GraphManager::run) a key eagerly this many times before building a graph for
    /// it, so that keys which never repeat cost no instantiation and evict nothing.
    pub fn eager_runs(mut self, runs: u32) -> Self {
        self.eager_runs = runs;
        self
    }

    /// The arena for its graphs' scratch. Graphs that use scratch from one arena never overlap.
    pub fn arena(mut self, arena: &Arena) -> Self {
        self.arena = Some(arena.clone());
        self
    }

    /// The mode of its captures.
    pub fn capture_mode(mut self, mode: CaptureMode) -> Self {
        self.graph = self.graph.capture_mode(mode);
        self
    }

    /// The [scratch budget](GraphOptions::scratch_budget) of each of its recordings.
    pub fn scratch_budget(mut self, bytes: usize) -> Self {
        self.graph = self.graph.scratch_budget(bytes);
        self
    }

    /// Makes its recordings [exact](GraphOptions::exact). An exec may still keep edges that an earlier run needed.
    pub fn exact(mut self, on: bool) -> Self {
        self.graph = self.graph.exact(on);
        self
    }

    /// How its graphs are instantiated, and whether they are [timed](ExecOptions::timed).
    pub fn exec(mut self, options: ExecOptions) -> Self {
        self.exec = options;
        self
    }
}
