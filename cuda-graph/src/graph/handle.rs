//! [`Graph`].

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use cuda_graph_sys::CUgraph_st;

use super::GraphMemory;
use super::lingering::Lingering;
use crate::device::Device;
use crate::error::Result;
use crate::foreign::{RawGraph, Traits, allocated_bytes};
use crate::queue::{Handles, Plan, emit};
use crate::runtime::Owned;

/// A finished graph of work, which keeps alive everything that its nodes point at.
///
/// It never changes, so a clone is cheap and is the same graph. [Instantiate](Self::instantiate)
/// it to run it, and once more for each copy that is to be patched apart.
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
    pub(super) source: Arc<Source>,
    pub(super) plan: Arc<Plan>,
}

/// The CUDA side of a graph. An exec keeps this, since only these handles address its nodes.
pub(super) struct Source {
    pub(super) raw: Arc<RawGraph>,
    pub(super) handles: Handles,
    /// For a graph that CUDA allows one exec, whether it has it.
    pub(super) instantiated: AtomicBool,
    pub(super) lingering: Lingering,
}

impl Source {
    pub(super) fn new(raw: Owned<CUgraph_st>, traits: Traits, handles: Handles) -> Arc<Self> {
        Arc::new(Self {
            raw: RawGraph::new(raw, traits),
            handles,
            instantiated: AtomicBool::new(false),
            lingering: Lingering::default(),
        })
    }

    /// Builds a complete plan.
    pub(super) fn of(plan: &Plan) -> Result<Arc<Self>> {
        let (raw, handles) = emit(plan, &[])?;
        Ok(Self::new(raw, plan.traits(), handles))
    }
}

impl Graph {
    pub(crate) fn of(plan: Plan) -> Result<Self> {
        Ok(Self {
            source: Source::of(&plan)?,
            plan: Arc::new(plan),
        })
    }

    /// Its device.
    pub fn device(&self) -> Device {
        self.plan.device
    }

    /// The number of nodes, those in conditionals' bodies included. A child counts as one.
    pub fn len(&self) -> usize {
        self.plan.nodes.len()
    }

    /// Whether it has no nodes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether foreign code allocated or freed memory inside it. Such a graph cannot be a child, has
    /// one exec at a time, and may need [`ExecOptions::auto_free`](crate::ExecOptions::auto_free).
    pub fn has_allocation_nodes(&self) -> bool {
        self.source.raw.traits.allocates
    }

    /// The memory that it keeps alive.
    pub fn memory(&self) -> GraphMemory {
        GraphMemory::of(
            self.plan
                .footprint()
                .iter()
                .map(|(resource, _)| &**resource),
            allocated_bytes(&self.plan.facts),
        )
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph")
            .field("device", &self.device())
            .field("nodes", &self.len())
            .finish()
    }
}
