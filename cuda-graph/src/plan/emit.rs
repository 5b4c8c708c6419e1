//! Turning planned nodes into CUDA's.

use std::collections::HashSet;
use std::ptr;

use cuda_graph_sys::{self as sys, CUgraph_st, cudaGraphEdgeData, cudaGraphNodeType};
use smallvec::SmallVec;

use super::edges::{LaneNode, deal_into_lanes, saves_edges};
use super::verify::debug_verify_lanes;
use super::{EdgeKind, Node, Plan, Vertex};
use crate::device::Event;
use crate::error::Result;
use crate::kernel::{Builtin, Kernel, LaunchConfig, as_attribute};
use crate::memory::Region;
use crate::op::{Action, ConditionalKind, InputWatch, NodeParams, Op, set_attributes, with_params};
use crate::raw::{RawNode, node_type};
use crate::runtime::{Owned, RawHandle, cuda, out};

/// Each of CUDA's own fills costs a launch about a microsecond, and a kernel nothing. So in a recording with this
/// many, they are kernels.
const MANY_FILLS: usize = 32;

/// The library's kernels with which a recording is fitted to the driver, if it needs them.
#[derive(Clone, Copy, Default)]
pub(super) struct Fitting {
    idle: Option<&'static Kernel>,
    fill: Option<&'static Kernel>,
}

/// What CUDA calls a plan's nodes and conditions.
#[derive(Default)]
pub(crate) struct NodeHandles {
    pub(crate) nodes: Vec<RawNode>,
    pub(crate) conditions: Vec<u64>,
    /// The kernel that the plan's fills were made as.
    fill: Option<&'static Kernel>,
}

/// Events to record just before and just after a node.
pub(crate) type EventPair = [Event; 2];

impl Plan {
    /// Has its graph fitted to the driver. This may load modules, which cannot wait for [`emit`], since that
    /// also runs under an exec's lock.
    pub(crate) fn fit_to_driver(&mut self) {
        let (mut fills, mut followers) = (0, vec![0; self.joins.len()]);
        for Node { work, edges, .. } in &self.nodes {
            fills +=
                usize::from(matches!(work.action, Action::Fill(None)) && !work.op().does_nothing());
            for edge in edges {
                if let Vertex::Join(join) = edge.from {
                    followers[join as usize] += 1;
                }
            }
        }
        let has_wide_join = self
            .joins
            .iter()
            .zip(followers)
            .any(|(sources, followers)| saves_edges(sources.len(), followers));
        // The graph is right without them, as it must be where the driver may not compile PTX.
        let load =
            |kernel: Builtin, is_needed: bool| is_needed.then(|| kernel.on(self.device).ok())?;
        self.fitting = Some(Fitting {
            idle: load(Builtin::Idle, has_wide_join),
            fill: load(Builtin::Fill, fills >= MANY_FILLS),
        });
    }
}

/// Builds the raw graph of a complete plan. `probes` is empty, or has an entry for each node.
pub(crate) fn emit(
    plan: &Plan,
    probes: &[Option<EventPair>],
) -> Result<(Owned<CUgraph_st>, NodeHandles)> {
    let Fitting { idle, fill } = plan.fitting.unwrap_or_default();
    let dealt = plan
        .fitting
        .and_then(|_| deal_into_lanes(plan, idle.is_some()))
        .inspect(|dealt| debug_verify_lanes(plan, dealt));
    // SAFETY: the graph is new and ours alone, and each node is added after its dependencies. The idle kernel
    // takes no arguments, and stays loaded.
    plan.device.run_relaxed(|| unsafe {
        let graph = Owned::create(|raw| cuda!(cudaGraphCreate(raw, 0)))?;
        let mut handles = NodeHandles {
            fill,
            ..NodeHandles::default()
        };
        handles.prepare(plan, graph.raw())?;
        // For each node and join, the one that its followers wait for: itself, or the event after it.
        let (mut ends, mut deps) = (handles.nodes.clone(), Vec::new());
        let mut joins = vec![RawHandle(ptr::null_mut()); plan.joins.len()];
        let record = |event: &Event, deps: &[RawNode]| {
            add_plain_node(graph.raw(), &Action::Record(event.clone()), deps)
        };
        let mut add = |index: usize, deps: &[RawNode]| match probes.get(index) {
            Some(Some([start, end])) => {
                let timed = handles.add(plan, graph.raw(), index, &[record(start, deps)?], &[])?;
                record(end, &[timed])
            }
            _ => handles.add_with_edges(plan, graph.raw(), index, deps),
        };
        if dealt.is_none() {
            for (index, node) in plan
                .nodes
                .iter()
                .enumerate()
                .filter(|(_, node)| node.scope == 0)
            {
                deps.clear();
                deps.extend(plan.deps(node).iter().map(|&dep| ends[dep as usize]));
                ends[index] = add(index, &deps)?;
            }
        }
        for LaneNode { vertex, sources } in dealt.iter().flatten() {
            deps.clear();
            deps.extend(sources.iter().map(|source| match *source {
                Vertex::Node(node) => ends[node as usize],
                Vertex::Join(join) => joins[join as usize],
            }));
            match *vertex {
                Vertex::Node(node) => ends[node as usize] = add(node as usize, &deps)?,
                Vertex::Join(join) => {
                    let idle = idle.expect("a join is a node only if there is a kernel for it");
                    joins[join as usize] =
                        add_plain_node(graph.raw(), &idle.action(LaunchConfig::new(1, 1)), &deps)?;
                }
            }
        }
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
                if let (Action::Conditional(..), NodeParams::Runtime(params)) = (op.action, params)
                {
                    bodies = params.__bindgen_anon_1.conditional.phGraph_out;
                }
                if !is_watched {
                    if let (Action::Kernel(..), Some(window)) = (op.action, &plan.stream_window) {
                        let window = as_attribute(window);
                        cuda!(cudaGraphKernelNodeSetAttribute(
                            node.0,
                            window.id,
                            &window.val
                        ))?;
                    }
                    set_attributes(node, op, &|region| plan.address(region, &self.conditions))?;
                }
                Ok(node)
            };
            self.nodes[index] = self
                .with_params(plan, op, is_watched, add)
                .map_err(|error| error.at(plan.id_of(index)))?;
            for (case, &scope) in plan.nodes[index].bodies().iter().enumerate() {
                let body = *bodies.add(case);
                for &member in &plan.scopes[scope as usize].members {
                    let deps = plan.deps(&plan.nodes[member as usize]).into_iter();
                    let deps: SmallVec<[RawNode; 8]> =
                        deps.map(|dep| self.nodes[dep as usize]).collect();
                    self.add_with_edges(plan, body, member as usize, &deps)?;
                }
                if matches!(op.action, Action::Conditional(ConditionalKind::While, _)) {
                    self.add_idle_kernel(plan, scope, body)?;
                }
            }
        }
        Ok(self.nodes[index])
    }

    /// On driver 580, a loop in which one node both begins and ends a turn faults the device when
    /// another conditional runs beside it. So an idle kernel follows any such node.
    ///
    /// # Safety
    /// `body` is the graph of `scope`, with all its nodes, and no other thread uses it.
    unsafe fn add_idle_kernel(
        &self,
        plan: &Plan,
        scope: u32,
        body: sys::cudaGraph_t,
    ) -> Result<()> {
        let members = &plan.scopes[scope as usize].members;
        let node = |index: u32| &plan.nodes[index as usize];
        // The driver leaves out empty nodes, and a child may hold nothing else.
        let has_work = |index| {
            let op = node(index).work.op();
            matches!(
                op.action,
                Action::Kernel(..) | Action::Copy(_) | Action::Fill(_)
            ) && !op.does_nothing()
        };
        let working = members.iter().filter(|&&index| has_work(index));
        let followed: HashSet<u32> = working.flat_map(|&index| plan.deps(node(index))).collect();
        let lone: Vec<RawNode> = members
            .iter()
            .filter(|&&index| !node(index).work.op().does_nothing())
            .filter(|&&index| {
                !followed.contains(&index) && !plan.deps(node(index)).into_iter().any(has_work)
            })
            .map(|&index| self.nodes[index as usize])
            .collect();
        if lone.is_empty() {
            return Ok(());
        }
        let idle = Builtin::Idle
            .on(plan.device)?
            .action(LaunchConfig::new(1, 1));
        // SAFETY: the caller's promise; the kernel takes no arguments, and stays loaded.
        unsafe { add_plain_node(body, &idle, &lone) }.map(drop)
    }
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
