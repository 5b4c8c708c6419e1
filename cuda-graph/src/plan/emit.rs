//! Turning planned nodes into CUDA's.

use std::{mem, ptr};

use cuda_graph_sys::{self as sys, CUgraph_st, cudaGraphEdgeData, cudaGraphNodeType};
use rustc_hash::{FxHashMap, FxHashSet};

use super::edges::{DealtPlan, LaneNode, Shape, deal_into_lanes};
use super::verify::debug_verify_lanes;
use super::{EdgeKind, Node, Plan, Vertex};
use crate::device::Event;
use crate::error::Result;
use crate::kernel::{Builtin, Kernel, LaunchConfig, as_attribute};
use crate::memory::Region;
use crate::op::{
    Action, ConditionalKind, InputWatch, NodeParams, Op, set_attribute, set_attributes, with_params,
};
use crate::raw::{RawNode, node_type};
use crate::runtime::{Owned, RawHandle, cuda, out};

/// Each of CUDA's own fills costs a launch about a microsecond, and a kernel nothing. So in a recording with this
/// many, they are kernels.
const MANY_FILLS: usize = 32;

/// How a recording is fitted to the driver: its shape, and those of the library's kernels that it needs and could load.
#[derive(Clone, Copy, Default)]
pub(super) struct Fitting {
    has_idle_kernel: bool,
    fill: Option<&'static Kernel>,
    shape: Shape,
}

/// What CUDA calls a plan's nodes and conditions.
#[derive(Default)]
pub(crate) struct NodeHandles {
    pub(crate) nodes: Vec<RawNode>,
    pub(crate) conditions: Vec<u64>,
    /// The kernel that the plan's fills were made as.
    fill: Option<&'static Kernel>,
    /// While the graph is being built, the scopes that are fitted to the driver.
    dealt: DealtPlan,
}

/// Events to record just before and just after a node.
pub(crate) type EventPair = [Event; 2];

impl Plan {
    /// Has the plan's graph fitted to the driver. This may load modules, which cannot wait for [`emit`], since that
    /// also runs under an exec's lock.
    pub(crate) fn fit_to_driver(&mut self) {
        let is_fill = |node: &&Node| {
            matches!(node.work.action, Action::Fill(None)) && !node.work.op().does_nothing()
        };
        let fills = self.nodes.iter().filter(is_fill).count();
        // The graph is right without them, as it must be where the driver may not compile PTX.
        let load =
            |kernel: Builtin, is_needed: bool| is_needed.then(|| kernel.on(self.device).ok())?;
        self.fitting = Some(Fitting {
            has_idle_kernel: load(Builtin::Idle, !self.joins.is_empty()).is_some(),
            fill: load(Builtin::Fill, fills >= MANY_FILLS),
            shape: Shape::Lanes,
        });
    }

    /// Chooses the shape of the plan's own nodes, if they are fitted to the driver at all.
    pub(crate) fn set_shape(&mut self, shape: Shape) {
        if let Some(fitting) = &mut self.fitting {
            fitting.shape = shape;
        }
    }

    /// How many edges lanes add to the plan's graph, and to those of its children that can be built again.
    pub(crate) fn lane_edges(&self) -> usize {
        let children = self
            .nodes
            .iter()
            .filter_map(|node| node.work.child.as_deref());
        let in_children: usize = children.map(Self::lane_edges).sum();
        match in_children + self.dealt().lane_edges {
            edges if edges > 0 && self.is_complete() => edges,
            _ => 0,
        }
    }

    /// The nodes of a scope, with exactly the plan's edges.
    fn as_planned(&self, scope: u32) -> Vec<LaneNode> {
        let with_sources = |index: u32| {
            let deps = self.deps(&self.nodes[index as usize]);
            LaneNode {
                vertex: Vertex::Node(index),
                sources: deps.into_iter().map(Vertex::Node).collect(),
            }
        };
        if scope != 0 {
            let members = self.scopes[scope as usize].members.iter();
            return members.copied().map(with_sources).collect();
        }
        let top_level = (0..).zip(&self.nodes).filter(|(_, node)| node.scope == 0);
        top_level.map(|(index, _)| with_sources(index)).collect()
    }

    fn dealt(&self) -> DealtPlan {
        self.fitting.map_or_else(DealtPlan::default, |fitting| {
            deal_into_lanes(self, fitting.shape, fitting.has_idle_kernel)
        })
    }
}

/// Builds the raw graph of a complete plan. `probes` is empty, or has an entry for each node.
pub(crate) fn emit(
    plan: &Plan,
    probes: &[Option<EventPair>],
) -> Result<(Owned<CUgraph_st>, NodeHandles)> {
    let mut handles = NodeHandles {
        fill: plan.fitting.and_then(|fitting| fitting.fill),
        dealt: plan.dealt(),
        ..NodeHandles::default()
    };
    debug_verify_lanes(plan, &handles.dealt);
    // SAFETY: the graph is new and ours alone.
    plan.device.run_relaxed(|| unsafe {
        let graph = Owned::create(|raw| cuda!(cudaGraphCreate(raw, 0)))?;
        handles.prepare(plan, graph.raw())?;
        handles.add_scope(plan, graph.raw(), 0, probes)?;
        Ok((graph, handles))
    })
}

impl NodeHandles {
    /// Makes room for the plan's nodes so far, and creates its conditions.
    ///
    /// # Safety
    /// `root` is live, and no other thread uses it.
    pub(crate) unsafe fn prepare(&mut self, plan: &Plan, root: sys::cudaGraph_t) -> Result<()> {
        self.nodes
            .resize(plan.nodes.len(), RawHandle(ptr::null_mut()));
        let flags = sys::cudaGraphConditionalHandleFlags::cudaGraphCondAssignDefault.0 as _;
        while self.conditions.len() < plan.conditions as usize {
            // SAFETY: the caller's promise; the output is a valid place.
            self.conditions.push(out(|handle| unsafe {
                cuda!(cudaGraphConditionalHandleCreate(handle, root, 0, flags))
            })?);
        }
        Ok(())
    }

    /// Lends `call` the parameters that make a node of this graph do `op`. With `is_watched` the node is a child
    /// that also checks the inputs of `op`.
    #[inline]
    pub(crate) fn with_params<T>(
        &self,
        plan: &Plan,
        op: Op<'_>,
        is_watched: bool,
        call: impl FnOnce(NodeParams<'_>) -> Result<T>,
    ) -> Result<T> {
        let _awake = plan.keep_args_awake(op.args)?;
        let address = |region: &Region<'_>| plan.address(region, &self.conditions);
        if is_watched {
            let child = Action::Child(InputWatch::graph_around(plan.device, op, &address)?);
            return with_params(Op::new(&child, &[]), &address, call);
        }
        let fill = matches!(op.action, Action::Fill(None)).then(|| Action::Fill(self.fill));
        let op = Op::new(fill.as_ref().unwrap_or(op.action), op.args);
        with_params(op, &address, call)
    }

    /// Adds the nodes of one scope, each after its sources.
    ///
    /// # Safety
    /// `graph` is live and empty, and no other thread uses it.
    unsafe fn add_scope(
        &mut self,
        plan: &Plan,
        graph: sys::cudaGraph_t,
        scope: u32,
        probes: &[Option<EventPair>],
    ) -> Result<()> {
        let dealt = self.dealt.scopes.get_mut(scope as usize).map(mem::take);
        let nodes = dealt.filter(|dealt| !dealt.is_empty());
        let nodes = nodes.unwrap_or_else(|| plan.as_planned(scope));
        // What followers wait for, where that is no node of the plan's: an idle kernel, or the event after a node.
        let (mut ends, mut deps) = (FxHashMap::default(), Vec::new());
        let end_of = |handles: &Self, ends: &FxHashMap<_, _>, vertex: &Vertex| match *vertex {
            Vertex::Node(node) if probes.is_empty() => handles.nodes[node as usize],
            _ => ends[vertex],
        };
        let idle = || {
            Ok(Builtin::Idle
                .on(plan.device)?
                .action(LaunchConfig::new(1, 1)))
        };
        // SAFETY: the caller's promise. The idle kernel takes no arguments and stays loaded, and whoever asked for
        // probes keeps their events.
        unsafe {
            let record = |event: &Event, deps: &[RawNode]| {
                add_plain_node(graph, &Action::Record(event.clone()), deps)
            };
            for LaneNode { vertex, sources } in &nodes {
                deps.clear();
                deps.extend(sources.iter().map(|source| end_of(self, &ends, source)));
                let end = match *vertex {
                    Vertex::Join(_) => add_plain_node(graph, &idle()?, &deps)?,
                    Vertex::Node(node) => match probes.get(node as usize) {
                        Some(Some([start, end])) => {
                            let start = record(start, &deps)?;
                            record(end, &[self.add(plan, graph, node as usize, &[start], &[])?])?
                        }
                        _ => self.add_with_edges(plan, graph, node as usize, &deps)?,
                    },
                };
                if !probes.is_empty() || matches!(vertex, Vertex::Join(_)) {
                    ends.insert(*vertex, end);
                }
            }
            // On driver 580, a loop in which one node both begins and ends a turn faults the device when another
            // conditional runs beside it. So an idle kernel follows any such node.
            let is_loop = |owner: u32| {
                let action = &plan.nodes[owner as usize].work.action;
                matches!(action, Action::Conditional(ConditionalKind::While, _))
            };
            if scope != 0 && is_loop(plan.scopes[scope as usize].owner) {
                deps.clear();
                deps.extend(lone_nodes(plan, &nodes).map(|lone| end_of(self, &ends, lone)));
                if !deps.is_empty() {
                    add_plain_node(graph, &idle()?, &deps)?;
                }
            }
        }
        Ok(())
    }

    /// Adds one planned node, with edges of its own kind from `deps`.
    ///
    /// # Safety
    /// As for [`add`](Self::add).
    #[inline]
    unsafe fn add_with_edges(
        &mut self,
        plan: &Plan,
        graph: sys::cudaGraph_t,
        index: usize,
        deps: &[RawNode],
    ) -> Result<RawNode> {
        let node = &plan.nodes[index];
        let is_programmatic = |dep| {
            let mut sources = node.imported_early_sources();
            node.work.edge_kind() == EdgeKind::Programmatic
                || sources.any(|source| self.nodes[source as usize] == dep)
        };
        // SAFETY: the caller's promise.
        unsafe {
            let data = if node.starts_early() {
                edge_data(deps, is_programmatic)?
            } else {
                Vec::new()
            };
            self.add(plan, graph, index, deps, &data)
        }
    }

    /// Adds one planned node, with its bodies.
    ///
    /// # Safety
    /// `graph` is live and no other thread uses it, `deps` are its nodes, and `data` is empty or as
    /// long as `deps`.
    pub(crate) unsafe fn add(
        &mut self,
        plan: &Plan,
        graph: sys::cudaGraph_t,
        index: usize,
        deps: &[RawNode],
        data: &[cudaGraphEdgeData],
    ) -> Result<RawNode> {
        let op = plan.nodes[index].work.op();
        let (mut bodies, is_watched) = (ptr::null_mut(), InputWatch::applies_to(op));
        // SAFETY: the caller's promise. The plan keeps alive what the parameters point at, and CUDA
        // owns the array of bodies, which has one graph for each.
        unsafe {
            let add = |mut params: NodeParams<'_>| {
                let node = params.add_node(graph, deps, data)?;
                if let (Action::Conditional(..), NodeParams::Other(params)) = (op.action, params) {
                    bodies = params.__bindgen_anon_1.conditional.phGraph_out;
                }
                if !is_watched {
                    if let (Action::Kernel(..), Some(window)) = (op.action, &plan.stream_window) {
                        set_attribute(node, as_attribute(window))?;
                    }
                    set_attributes(node, op, &|region| plan.address(region, &self.conditions))?;
                }
                Ok(node)
            };
            self.nodes[index] = self
                .with_params(plan, op, is_watched, add)
                .map_err(|error| error.at(plan.id_of(index)))?;
            for (case, &scope) in plan.nodes[index].bodies().iter().enumerate() {
                self.add_scope(plan, *bodies.add(case), scope, &[])?;
            }
        }
        Ok(self.nodes[index])
    }
}

/// The nodes of a body that have no edge to or from a node that is sure to do some work.
fn lone_nodes<'a>(plan: &'a Plan, nodes: &'a [LaneNode]) -> impl Iterator<Item = &'a Vertex> {
    let op = |vertex: &Vertex| match *vertex {
        Vertex::Node(index) => Some(plan.nodes[index as usize].work.op()),
        Vertex::Join(_) => None,
    };
    // The driver leaves out empty nodes, and a child may hold nothing else.
    let has_work = move |vertex: &Vertex| {
        op(vertex).is_none_or(|op| {
            matches!(
                op.action,
                Action::Kernel(..) | Action::Copy(_) | Action::Fill(_)
            ) && !op.does_nothing()
        })
    };
    let working = nodes.iter().filter(|node| has_work(&node.vertex));
    let followed: FxHashSet<&Vertex> = working.flat_map(|node| &node.sources).collect();
    nodes
        .iter()
        .filter_map(move |LaneNode { vertex, sources }| {
            let is_empty = op(vertex).is_some_and(|op| op.does_nothing());
            (!is_empty && !followed.contains(vertex) && !sources.iter().any(has_work))
                .then_some(vertex)
        })
}

/// Adds a node that has no arguments, and is no part of a plan.
///
/// # Safety
/// `graph` is live, no other thread uses it, `deps` are its nodes, and it keeps alive what `action` names.
pub(crate) unsafe fn add_plain_node(
    graph: sys::cudaGraph_t,
    action: &Action<'_>,
    deps: &[RawNode],
) -> Result<RawNode> {
    // SAFETY: the caller's promise.
    with_params(Op::new(action, &[]), &|_| 0, |mut params| unsafe {
        params.add_node(graph, deps, &[])
    })
}

/// CUDA's description of edges from `deps`. It is empty if all are full edges, as one from any node but a kernel is.
///
/// # Safety
/// The nodes are live, and no other thread uses their graph.
pub(crate) unsafe fn edge_data(
    deps: &[RawNode],
    is_programmatic: impl Fn(RawNode) -> bool,
) -> Result<Vec<cudaGraphEdgeData>> {
    let mut data = Vec::new();
    for (at, &dep) in deps.iter().enumerate() {
        // SAFETY: the caller's promise.
        let kind = is_programmatic(dep).then(|| unsafe { node_type(dep) });
        if kind.transpose()? == Some(cudaGraphNodeType::cudaGraphNodeTypeKernel) {
            data.resize(deps.len(), cudaGraphEdgeData::default());
            data[at].from_port = sys::cudaGraphKernelNodePortProgrammatic as u8;
            data[at].type_ =
                sys::cudaGraphDependencyType::cudaGraphDependencyTypeProgrammatic.0 as u8;
        }
    }
    Ok(data)
}
