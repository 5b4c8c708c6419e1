//! Recording a graph whose edges are inferred.

use super::Graph;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::memory::Arena;
use crate::plan::PlanOptions;
use crate::queue::Queue;
use crate::record::{CaptureMode, CaptureRules, Recorder};

/// Options for [recording or capturing](crate#terms) a graph.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct GraphOptions {
    pub(crate) arena: Option<Arena>,
    pub(crate) rules: CaptureRules,
    pub(crate) planning: PlanOptions,
}

impl GraphOptions {
    /// Returns the defaults: the graph has an arena of its own, and a capture is
    /// [thread-local](CaptureMode::ThreadLocal).
    pub fn new() -> Self {
        Self::default()
    }

    /// Puts the graph's [scratch](Queue::scratch) in an arena that other graphs may share.
    pub fn arena(mut self, arena: &Arena) -> Self {
        self.arena = Some(arena.clone());
        self
    }

    /// Sets which calls of other code are forbidden during a capture, and while the
    /// [foreign](crate#terms) work of a recording or an import is being captured.
    pub fn capture_mode(mut self, mode: CaptureMode) -> Self {
        self.rules.mode = mode;
        self
    }

    /// Allows work on stream 0, CUDA's default stream, while other code's work is being captured.
    ///
    /// Such work runs at once and is missing from every replay, as a forgotten `cudaMemset` would
    /// be. So by default the library makes CUDA refuse it, and the graph fails with
    /// [`Capture`](crate::ErrorKind::Capture). CUDA can refuse it only on all threads at once, so
    /// set this if other threads of the program use stream 0.
    ///
    /// Other code's work is being captured for as long as a [foreign](crate#terms) closure runs,
    /// and during the whole capture of a stream whose raw handle other code has.
    pub fn allow_default_stream(mut self, on: bool) -> Self {
        self.rules.allows_default_stream = on;
        self
    }

    /// Allows this thread to use the graph's buffers at once while the graph is still being made.
    ///
    /// A guard, a download, eager work or a launch comes before all of the graph's work, even the
    /// operations that were written earlier. So by default it fails with
    /// [`Busy`](crate::ErrorKind::Busy) if it conflicts with one of those. Set this if that order
    /// is what you mean, as when you build the next graph between launches of the last.
    ///
    /// By default, a wait for one of the graph's host functions or events fails in the same way.
    /// Other threads are free to use the buffers, except for guards during a manager's `run`.
    pub fn allow_eager_work(mut self, on: bool) -> Self {
        self.rules.allows_eager_work = on;
        self
    }

    /// Sets how much memory a recording's temporary buffers, its [scratch](Queue::scratch), may
    /// take. Once the budget is spent, a new temporary waits until it can reuse the memory of an
    /// earlier one.
    ///
    /// The default is twice the most scratch that is live at once, and at least 4 MiB. In a pool with a
    /// limit, it exceeds what is live by at most 1/64 of that limit. The budget is exceeded if more than
    /// that is live at once, or if reusing memory would mean waiting for a host function or an event. If
    /// memory runs out, the budget becomes 0.
    ///
    /// In a manager that has had to evict a graph for scratch, the default is little more than what
    /// is live.
    pub fn scratch_budget(mut self, bytes: usize) -> Self {
        self.planning.scratch_budget = Some(bytes);
        self
    }

    /// Gives CUDA a recording's nodes and edges exactly as [`Graph::inspect`] shows them.
    ///
    /// Otherwise the library adds edges that keep the scratch within its [budget](Self::scratch_budget), and
    /// that deal a wide graph into *lanes*: 32 chains, which the driver launches faster. An exec leaves the
    /// lanes out again if they slow it down, so this option is for code that reads the raw graph. Node ids
    /// and [`Graph::to_dot`] show your own nodes and edges either way.
    ///
    /// Without this option, the library also turns 32 or more fills into kernels, and puts a kernel
    /// that does nothing between two wide groups of nodes that depend on each other.
    ///
    /// The added edges never make work wait for a host function or an event wait that it did not
    /// depend on. There are two exceptions: when memory is too short for the scratch otherwise, and
    /// when scratch must keep an address that foreign work has captured.
    pub fn exact(mut self, on: bool) -> Self {
        self.planning.exact = on;
        self
    }

    pub(crate) fn recorder(self, device: Device) -> Result<Recorder> {
        Recorder::new(device, self.arena, self.planning, self.rules)
    }
}

/// Records a graph one node at a time, without the closure that [`Graph::record`] takes.
///
/// The library infers the edges from the buffers that each operation reads and writes.
/// [`Queue::after`] adds more.
///
/// ```
/// # use cuda_graph::{prelude::*, GraphBuilder};
/// # cuda_graph_sim::init();
/// # let device = Device::new(0)?;
/// # let stream = Stream::new(&device)?;
/// let (mut a, mut b) = (stream.alloc::<u8>(8)?, stream.alloc::<u8>(8)?);
/// let mut builder = GraphBuilder::new(&device)?;
/// let first = builder.queue().fill(&mut a, 1)?;
/// let second = builder.queue().after(&[first]).fill(&mut b, 2)?;
/// assert_eq!(builder.finish()?.inspect()?.edges(), [(first, second)]);
/// # Ok::<(), cuda_graph::Error>(())
/// ```
#[doc(alias = "cudaGraphCreate", alias = "cudaGraphAddNode")]
pub struct GraphBuilder(Box<Recorder>);

impl GraphBuilder {
    /// Starts an empty graph.
    pub fn new(device: &Device) -> Result<Self> {
        Self::with_options(device, GraphOptions::default())
    }

    /// Starts an empty graph, with options.
    pub fn with_options(device: &Device, options: GraphOptions) -> Result<Self> {
        Ok(Self(Box::new(options.recorder(*device)?)))
    }

    /// Returns the queue whose operations become the graph's nodes.
    pub fn queue(&mut self) -> Queue<'_> {
        self.0.step.move_to_this_thread();
        self.0.queue()
    }

    /// Infers the edges, gives the scratch its memory, and builds the graph.
    ///
    /// # Errors
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if there is no room for the scratch.
    pub fn finish(mut self) -> Result<Graph> {
        Graph::of(self.0.finish()?)
    }
}

impl Graph {
    /// Makes a graph of the operations that `work` issues, without running them.
    ///
    /// Launching the graph gives the same result as running the operations in order. Two nodes may
    /// run at the same time unless one writes bytes that the other uses. The library may also
    /// [add edges](GraphOptions::exact) that keep the graph fast and its scratch small.
    ///
    /// ```
    /// # use cuda_graph::prelude::*;
    /// # cuda_graph_sim::init();
    /// # let device = Device::new(0)?;
    /// # let stream = Stream::new(&device)?;
    /// let mut both = stream.alloc::<u32>(2)?;
    /// let graph = Graph::record(&device, |q| {
    ///     q.fill(&mut both.view_mut(..1)?, 1)?;
    ///     q.fill(&mut both.view_mut(1..)?, 2)
    /// })?;
    /// assert_eq!(graph.inspect()?.width(), 2); // the fills share no bytes, so they may run at once
    /// graph.instantiate()?.launch(&stream)?;
    /// assert_eq!(stream.download(&both)?, [1, 2]);
    /// # Ok::<(), cuda_graph::Error>(())
    /// ```
    ///
    /// # Errors
    /// The error that `work` returns. [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if a
    /// scratch buffer outlives the closure, and [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if
    /// there is no room for the scratch.
    pub fn record<T>(
        device: &Device,
        work: impl FnOnce(&mut Queue<'_>) -> Result<T>,
    ) -> Result<Self> {
        Self::record_with(device, GraphOptions::default(), |q| work(q).map(drop))
            .map(|(graph, _)| graph)
    }

    /// [Records](Self::record) a graph with options. It also returns the closure's value, and lets
    /// the closure use your own error type.
    pub fn record_with<T, E: From<Error>>(
        device: &Device,
        options: GraphOptions,
        work: impl FnOnce(&mut Queue<'_>) -> Result<T, E>,
    ) -> Result<(Self, T), E> {
        let mut builder = GraphBuilder::with_options(device, options)?;
        let value = work(&mut builder.queue())?;
        builder.0.check_nothing_escaped()?;
        Ok((builder.finish()?, value))
    }
}

debug_as!(GraphBuilder, |this| nodes: this.0.plan.nodes.len());
