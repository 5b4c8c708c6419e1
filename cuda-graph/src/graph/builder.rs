//! Recording a graph whose edges are inferred.

use std::fmt;

use super::{CaptureMode, Graph};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::memory::Arena;
use crate::plan::ShapeOptions;
use crate::queue::{Queue, Recorder};

/// How a graph is recorded or captured.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct GraphOptions {
    pub(crate) arena: Option<Arena>,
    pub(super) capture_mode: CaptureMode,
    pub(crate) shape: ShapeOptions,
}

impl GraphOptions {
    /// An arena of the graph's own, and thread-local capture.
    pub fn new() -> Self {
        Self::default()
    }

    /// Puts the graph's scratch in an arena that other graphs may share.
    pub fn arena(mut self, arena: &Arena) -> Self {
        self.arena = Some(arena.clone());
        self
    }

    /// Which of other code's calls a capture forbids. A recording forbids none.
    pub fn capture_mode(mut self, mode: CaptureMode) -> Self {
        self.capture_mode = mode;
        self
    }

    /// How much memory a recording's scratch may take. Past that, a temporary waits for an earlier one's memory.
    ///
    /// The default is twice the most that is live at once, and at least 4 MiB. A budget is exceeded where more is
    /// live, or where the wait would be for a host function or an event. If memory runs out, it becomes 0.
    pub fn scratch_budget(mut self, bytes: usize) -> Self {
        self.shape.scratch_budget = Some(bytes);
        self
    }

    /// Gives CUDA a recording's nodes and edges just as [`Graph::inspect`] shows them.
    ///
    /// Otherwise the library adds edges that make a wide graph faster, and keep its scratch within the
    /// [budget](Self::scratch_budget). Use this for code that reads the raw graph, or for more than 32 slow
    /// kernels that should all run at once.
    pub fn exact(mut self, on: bool) -> Self {
        self.shape.exact = on;
        self
    }
}

/// Builds a graph one node at a time. Edges are inferred, and added to those named with
/// [`Queue::after`].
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
    /// An empty graph.
    pub fn new(device: &Device) -> Result<Self> {
        Self::with_options(device, GraphOptions::default())
    }

    /// An empty graph, with options.
    pub fn with_options(device: &Device, options: GraphOptions) -> Result<Self> {
        Ok(Self(Box::new(Recorder::new(
            *device,
            options.arena,
            options.shape,
        )?)))
    }

    /// The queue whose operations become nodes.
    pub fn queue(&mut self) -> Queue<'_> {
        self.0.queue()
    }

    /// Infers the edges, places the scratch, and builds the graph.
    pub fn finish(mut self) -> Result<Graph> {
        Graph::of(self.0.finish()?)
    }
}

impl Graph {
    /// Records what `work` issues, as a graph that gives the same result. Nodes may run at once unless one writes
    /// bytes that the other uses, within the [limits](GraphOptions::exact) that keep it fast and small. Nothing runs.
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
    pub fn record<T>(
        device: &Device,
        work: impl FnOnce(&mut Queue<'_>) -> Result<T>,
    ) -> Result<Self> {
        Self::record_with(device, GraphOptions::default(), |q| work(q).map(drop))
            .map(|(graph, _)| graph)
    }

    /// [`record`](Self::record) with options, the closure's value, and its own error type.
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

impl fmt::Debug for GraphBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GraphBuilder")
            .field("nodes", &self.0.plan.nodes.len())
            .finish_non_exhaustive()
    }
}
