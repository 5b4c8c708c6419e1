//! [`ExecOptions`].

use crate::runtime::check_mode;

/// How a graph is instantiated.
#[derive(Clone, Debug, Default)]
#[must_use]
#[doc(alias = "cudaGraphInstantiateFlags")]
pub struct ExecOptions {
    pub(super) auto_free: bool,
    pub(super) node_priorities: Option<bool>,
    pub(super) timed: bool,
    pub(super) caller_frees: Option<bool>,
    check_allocations: Option<bool>,
}

impl ExecOptions {
    /// No auto-free, node priorities if any node has one, no timing, and no checks.
    pub fn new() -> Self {
        Self::default()
    }

    /// Frees what the graph's allocation nodes left allocated, before each launch and when the exec
    /// is dropped. The code that made those allocations must then not free them, unless
    /// [`caller_frees`](Self::caller_frees) says that it does.
    #[doc(alias = "cudaGraphInstantiateFlagAutoFreeOnLaunch")]
    pub fn auto_free(mut self, on: bool) -> Self {
        self.auto_free = on;
        self
    }

    /// Names the owner of what the last launch leaves allocated.
    ///
    /// With `true` it is the code that made those allocations, as when a tensor is returned from the
    /// capture. With `false` it is the exec, under [`auto_free`](Self::auto_free). That is also what
    /// happens if the owner is not named, but `CUDA_GRAPH_CHECK=1` then refuses the graph.
    pub fn caller_frees(mut self, on: bool) -> Self {
        self.caller_frees = Some(on);
        self
    }

    /// Checks before each launch that the memory which foreign work points at, and which the graph
    /// does not own, is still allocated. If it is not, the launch is an
    /// [`Audit`](crate::ErrorKind::Audit) error, even if something else has since been allocated there.
    ///
    /// It costs about 0.1 µs for each allocation. It sees what [`Graph::audit`](crate::Graph::audit)
    /// sees, and no free that comes after the launch call. `CUDA_GRAPH_CHECK=1` turns it on for every
    /// exec that leaves this alone.
    pub fn check_allocations(mut self, on: bool) -> Self {
        self.check_allocations = Some(on);
        self
    }

    pub(super) fn checks_allocations(&self) -> bool {
        self.check_allocations.unwrap_or_else(check_mode)
    }

    /// Runs each kernel at its own priority rather than at that of the stream it is launched on.
    #[doc(alias = "cudaGraphInstantiateFlagUseNodePriority")]
    pub fn node_priorities(mut self, on: bool) -> Self {
        self.node_priorities = Some(on);
        self
    }

    /// Times launches for [`GraphExec::stats`](crate::GraphExec::stats), at the cost of two event
    /// records each. A launch never waits for a timing.
    pub fn timed(mut self, on: bool) -> Self {
        self.timed = on;
        self
    }
}
