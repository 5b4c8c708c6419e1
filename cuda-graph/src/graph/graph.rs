//! A finished graph: its plan, together with CUDA's copy of it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use cuda_graph_sys::CUgraph_st;

use super::GraphMemory;
use super::dropped_exec::DroppedExec;
use crate::device::Device;
use crate::error::Result;
use crate::plan::{NodeHandles, Plan, emit};
use crate::raw::{GraphSummary, RawGraph, allocated_bytes};
use crate::runtime::Owned;

/// A description of GPU work that can be launched many times, each time with one call. Its *nodes*
/// are operations such as kernels and copies, and its *edges* say which nodes wait for which.
///
/// Make one with [`record`](Self::record) or [`CaptureStream::capture`](crate::CaptureStream::capture). To run
/// it, [instantiate](Self::instantiate) it, which gives a [`GraphExec`](crate::GraphExec).
/// Instantiate it once more for each copy that you want to [patch](crate#terms) separately.
///
/// A graph keeps alive everything that its nodes point at. It never changes, so a clone is cheap
/// and refers to the same graph.
///
/// ```
/// # use cuda_graph::prelude::*;
/// # cuda_graph_sim::init();
/// # let device = Device::new(0)?;
/// # let stream = Stream::new(&device)?;
/// let (mut a, mut b) = (stream.alloc::<u32>(2)?, stream.alloc::<u32>(2)?);
/// let graph = Graph::record(&device, |q| {
///     q.fill(&mut a, 5)?;
///     q.copy(&a, &mut b)
/// })?;
/// drop(a); // the graph keeps its memory
/// graph.instantiate()?.launch(&stream)?;
/// assert_eq!(stream.download(&b)?, [5, 5]);
/// # Ok::<(), cuda_graph::Error>(())
/// ```
#[derive(Clone)]
#[doc(
    alias = "cudaGraph_t",
    alias = "cudaGraphClone",
    alias = "cudaGraphDestroy"
)]
pub struct Graph {
    pub(crate) built: Arc<BuiltGraph>,
    pub(crate) plan: Arc<Plan>,
}

/// The CUDA side of a graph. An exec keeps this, since only these handles address its nodes.
pub(crate) struct BuiltGraph {
    pub(crate) raw: Arc<RawGraph>,
    pub(crate) handles: NodeHandles,
    /// For a graph that CUDA allows one exec, whether it has it.
    pub(crate) instantiated: AtomicBool,
    pub(crate) dropped_exec: DroppedExec,
}

impl BuiltGraph {
    pub(crate) fn new(
        raw: Owned<CUgraph_st>,
        summary: GraphSummary,
        handles: NodeHandles,
    ) -> Arc<Self> {
        Arc::new(Self {
            raw: RawGraph::new(raw, summary),
            handles,
            instantiated: AtomicBool::new(false),
            dropped_exec: DroppedExec::default(),
        })
    }

    /// Builds a complete plan.
    pub(crate) fn of(plan: &Plan) -> Result<Arc<Self>> {
        let (raw, handles) = emit(plan, &[])?;
        Ok(Self::new(raw, plan.summary(), handles))
    }
}

impl Graph {
    pub(crate) fn of(plan: Plan) -> Result<Self> {
        Ok(Self {
            built: plan.device.with_room(|| BuiltGraph::of(&plan))?,
            plan: Arc::new(plan),
        })
    }

    /// The device that the graph's work runs on.
    pub fn device(&self) -> Device {
        self.plan.device
    }

    /// The number of nodes, those in conditionals' bodies included. A child counts as one.
    pub fn len(&self) -> usize {
        self.plan.nodes.len()
    }

    /// Whether the graph has no nodes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether [foreign](crate#terms) code allocated or freed memory inside the graph. Such a graph
    /// cannot be a child, can have only one exec at a time, and may need
    /// [`ExecOptions::auto_free`](crate::ExecOptions::auto_free).
    ///
    /// An allocation inside a child counts too. Instantiating such a graph, or handing it to other
    /// code, waits for the last launch of an earlier exec that was dropped while it ran. The same
    /// holds for a graph with conditionals.
    pub fn has_allocation_nodes(&self) -> bool {
        self.built.raw.summary.allocates
    }

    /// Returns how much memory the graph keeps alive.
    pub fn memory(&self) -> GraphMemory {
        let footprint = self.plan.footprint();
        let resources = footprint.iter().map(|(resource, _)| &**resource);
        GraphMemory::of(resources, allocated_bytes(&self.plan.facts))
    }
}

debug_as!(Graph, |this| device: this.device(), nodes: this.len());
