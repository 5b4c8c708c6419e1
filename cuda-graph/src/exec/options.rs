//! How a graph is instantiated, and what its launches check.

/// Options for [`Graph::instantiate_with`](crate::Graph::instantiate_with).
#[derive(Clone, Debug, Default)]
#[must_use]
#[doc(alias = "cudaGraphInstantiateFlags")]
pub struct ExecOptions {
    pub(super) auto_free: bool,
    pub(super) node_priorities: Option<bool>,
    pub(super) timed: bool,
    pub(super) caller_frees: Option<bool>,
    pub(super) trusts_allocations: bool,
}

impl ExecOptions {
    /// Returns the defaults: no auto-free and no timing. Allocations are checked, and node
    /// priorities are used if any node has one.
    pub fn new() -> Self {
        Self::default()
    }

    /// Before each launch, frees the memory that the graph's allocation nodes left allocated. Those
    /// nodes come from [foreign](crate#terms) code that allocated while it was captured. If they
    /// leave any, you must also say [who frees](Self::caller_frees) what the last launch leaves.
    #[doc(alias = "cudaGraphInstantiateFlagAutoFreeOnLaunch")]
    pub fn auto_free(mut self, on: bool) -> Self {
        self.auto_free = on;
        self
    }

    /// Says who frees the memory that the last launch leaves allocated.
    ///
    /// With `true`, the code that made those allocations frees them, as when a tensor is returned
    /// from the capture. With `false`, the exec does when it is dropped. The library cannot tell
    /// which is right, so [`auto_free`](Self::auto_free) refuses such a graph until this is set.
    pub fn caller_frees(mut self, on: bool) -> Self {
        self.caller_frees = Some(on);
        self
    }

    /// With `false`, a launch does not check that the memory which the graph uses, and cannot keep
    /// alive, is still allocated.
    ///
    /// That is the memory that [foreign](crate#terms) work points at, as far as
    /// [`Graph::audit`](crate::Graph::audit) can see it, and that of buffers which were
    /// [wrapped](crate::DeviceBuffer::from_raw) with no owner. If any has been freed, the launch
    /// fails with [`Check`](crate::ErrorKind::Check), even if something else now has its address.
    /// The check costs about 0.1 µs for each such allocation.
    ///
    /// Turn it off if other code unmaps memory and maps it again at the same address, or if a
    /// kernel's arguments hold a stale address that it never uses.
    pub fn check_allocations(mut self, on: bool) -> Self {
        self.trusts_allocations = !on;
        self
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
