//! [`ExecOptions`].

use crate::runtime::check_mode;

/// Options for [`Graph::instantiate_with`](crate::Graph::instantiate_with).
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
    /// Returns the defaults: no auto-free, no timing and no checks. Node priorities are used if any
    /// node has one.
    pub fn new() -> Self {
        Self::default()
    }

    /// Frees the memory that the graph's allocation nodes left allocated, before each launch and
    /// when the exec is dropped. Those nodes come from [foreign](crate#terms) code that allocated
    /// while it was captured. That code must then not free the memory, unless
    /// [`caller_frees`](Self::caller_frees) says that it does.
    #[doc(alias = "cudaGraphInstantiateFlagAutoFreeOnLaunch")]
    pub fn auto_free(mut self, on: bool) -> Self {
        self.auto_free = on;
        self
    }

    /// Says who frees the memory that the last launch leaves allocated.
    ///
    /// With `true`, the code that made those allocations frees them, as when a tensor is returned
    /// from the capture. With `false`, the exec does, under [`auto_free`](Self::auto_free). Leaving
    /// this option unset acts as `false`, except that `CUDA_GRAPH_CHECK=1` then refuses the graph.
    pub fn caller_frees(mut self, on: bool) -> Self {
        self.caller_frees = Some(on);
        self
    }

    /// Checks before each launch that the memory which [foreign](crate#terms) work points at, and
    /// which the graph does not own, is still allocated. If it is not, the launch fails with
    /// [`Check`](crate::ErrorKind::Check), even if something else has since been allocated at that
    /// address.
    ///
    /// The check costs about 0.1 µs for each allocation. It covers the memory that
    /// [`Graph::audit`](crate::Graph::audit) can see, and cannot notice a free that comes after the
    /// launch call. `CUDA_GRAPH_CHECK=1` turns it on for every exec that does not set this option.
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
