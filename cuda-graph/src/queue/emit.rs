//! Turning planned nodes into CUDA's.

use std::collections::HashSet;
use std::ptr;

use cuda_graph_sys::{self as sys, CUgraph_st, cudaGraphEdgeData, cudaGraphNodeType};
use smallvec::SmallVec;

use super::Plan;
use crate::device::Event;
use crate::error::Result;
use crate::foreign::{RawNode, node_type};
use crate::kernel::{Builtin, LaunchConfig};
use crate::memory::Held;
use crate::op::{Action, Branching, Op, add_node, set_attributes, with_params};
use crate::runtime::{Handle, Owned, cuda, out};

/// What CUDA calls a plan's nodes and conditions.
#[derive(Default)]
pub(crate) struct Handles {
    pub(crate) nodes: Vec<RawNode>,
    pub(crate) conditions: Vec<u64>,
}

/// Events to record just before and just after a node.
pub(crate) type Probe = [Event; 2];

/// Builds the raw graph of a complete plan. `probes` is empty, or has an entry for each node.
pub(crate) fn emit(plan: &Plan, probes: &[Option<Probe>]) -> Result<(Owned<CUgraph_st>, Handles)> {
    // SAFETY: the graph is new and ours alone, and each node is added after its dependencies.
    plan.device.run_relaxed(|| unsafe {
        let graph = Owned::create(|raw| cuda!(cudaGraphCreate(raw, 0)))?;
        let mut handles = Handles::default();
        handles.prepare(plan, graph.raw())?;
        let (mut ends, mut deps) = (handles.nodes.clone(), Vec::new());
        for (index, node) in plan
            .nodes
            .iter()
            .enumerate()
            .filter(|(_, node)| node.scope == 0)
        {
            deps.clear();
            deps.extend(node.deps.iter().map(|&dep| ends[dep as usize]));
            let record = |event: &Event, deps: &[RawNode]| {
                let op = Op {
                    action: &Action::Record(event.clone()),
                    args: &[],
                };
                with_params(op, &|_| 0, |params| {
                    add_node(graph.raw(), deps, &[], params)
                })
            };
            ends[index] = match probes.get(index) {
                Some(Some([start, end])) => record(
                    end,
                    &[handles.add(plan, graph.raw(), index, &[record(start, &deps)?], &[])?],
                )?,
                _ => handles.add(plan, graph.raw(), index, &deps, &[])?,
            };
        }
        Ok((graph, handles))
    })
}

impl Handles {
    /// Makes room for the plan's nodes so far, and creates its conditions.
    ///
    /// # Safety
    /// `root` is live, and no other thread uses it.
    pub(super) unsafe fn prepare(&mut self, plan: &Plan, root: sys::cudaGraph_t) -> Result<()> {
        self.nodes.resize(plan.nodes.len(), Handle(ptr::null_mut()));
        let flags = sys::cudaGraphConditionalHandleFlags::cudaGraphCondAssignDefault.0 as _;
        while self.conditions.len() < plan.conditions as usize {
            // SAFETY: the caller's promise; the output is a valid place.
            self.conditions.push(out(|handle| unsafe {
                cuda!(cudaGraphConditionalHandleCreate(handle, root, 0, flags))
            })?);
        }
        Ok(())
    }

    /// Adds one planned node, with its bodies.
    ///
    /// # Safety
    /// `graph` is live and no other thread uses it, `deps` are its nodes, and `data` is empty or as
    /// long as `deps`.
    pub(super) unsafe fn add(
        &mut self,
        plan: &Plan,
        graph: sys::cudaGraph_t,
        index: usize,
        deps: &[RawNode],
        data: &[cudaGraphEdgeData],
    ) -> Result<RawNode> {
        let op = plan.nodes[index].work.op();
        let mut bodies = ptr::null_mut();
        // SAFETY: the caller's promise. The plan keeps alive what the parameters point at, and CUDA
        // owns the array of bodies, which has one graph for each.
        unsafe {
            let mut add = || {
                let early = matches!(op.action, Action::Kernel(_, config) if config.attributes.programmatic);
                let early = if early {
                    programmatic_edges(deps)?
                } else {
                    Vec::new()
                };
                let node = with_params(
                    op,
                    &|region| plan.address(region, &self.conditions),
                    |params| {
                        let node = add_node(
                            graph,
                            deps,
                            if early.is_empty() { data } else { &early },
                            params,
                        )?;
                        if matches!(op.action, Action::Conditional(..)) {
                            bodies = params.__bindgen_anon_1.conditional.phGraph_out;
                        }
                        Ok(node)
                    },
                )?;
                set_attributes(node, op.action).map(|()| node)
            };
            self.nodes[index] = add().map_err(|error| error.at(plan.id_of(index)))?;
            if let Action::Conditional(branching, scopes) = op.action {
                for (&scope, &body) in scopes
                    .iter()
                    .zip(std::slice::from_raw_parts(bodies, scopes.len()))
                {
                    for &member in &plan.scopes[scope as usize].members {
                        let deps: SmallVec<[RawNode; 8]> = plan.nodes[member as usize]
                            .deps
                            .iter()
                            .map(|&dep| self.nodes[dep as usize])
                            .collect();
                        self.add(plan, body, member as usize, &deps, &[])?;
                    }
                    if *branching == Branching::While {
                        self.follow_lone_nodes(plan, scope, body)?;
                    }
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
    unsafe fn follow_lone_nodes(
        &self,
        plan: &Plan,
        scope: u32,
        body: sys::cudaGraph_t,
    ) -> Result<()> {
        let members = &plan.scopes[scope as usize].members;
        let node = |index: u32| &plan.nodes[index as usize];
        // The driver leaves out empty nodes, and a child may hold nothing else.
        let solid = |index| {
            let op = node(index).work.op();
            matches!(
                op.action,
                Action::Kernel(..) | Action::Copy(_) | Action::Fill(_)
            ) && !op.does_nothing()
        };
        let followed: HashSet<u32> = members
            .iter()
            .filter(|&&index| solid(index))
            .flat_map(|&index| node(index).deps.iter().copied())
            .collect();
        let lone: Vec<RawNode> = members
            .iter()
            .filter(|&&index| !node(index).work.op().does_nothing())
            .filter(|&&index| {
                !followed.contains(&index) && !node(index).deps.iter().any(|&dep| solid(dep))
            })
            .map(|&index| self.nodes[index as usize])
            .collect();
        if lone.is_empty() {
            return Ok(());
        }
        let idle = Action::Kernel(
            Held::Borrowed(&Builtin::Idle.on(plan.device)?.0),
            LaunchConfig::new(1, 1),
        );
        // SAFETY: the caller's promise; the kernel takes no arguments, and stays loaded.
        with_params(
            Op {
                action: &idle,
                args: &[],
            },
            &|_| 0,
            |params| unsafe { add_node(body, &lone, &[], params) },
        )
        .map(drop)
    }
}

/// Only an edge between two kernels can be programmatic.
///
/// # Safety
/// The nodes are live, and no other thread uses their graph.
unsafe fn programmatic_edges(deps: &[RawNode]) -> Result<Vec<cudaGraphEdgeData>> {
    let edge = |&dep: &RawNode| {
        let mut edge = cudaGraphEdgeData::default();
        // SAFETY: the caller's promise.
        if unsafe { node_type(dep) }? == cudaGraphNodeType::cudaGraphNodeTypeKernel {
            edge.from_port = sys::cudaGraphKernelNodePortProgrammatic as u8;
            edge.type_ = sys::cudaGraphDependencyType::cudaGraphDependencyTypeProgrammatic.0 as u8;
        }
        Ok(edge)
    };
    deps.iter().map(edge).collect()
}
