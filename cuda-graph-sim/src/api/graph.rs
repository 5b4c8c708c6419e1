//! Building graphs.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use cuda_graph_sys::{
    cudaConditionalNodeParams, cudaGraph_t, cudaGraphConditionalHandleFlags as Flags,
    cudaGraphConditionalNodeType as Control, cudaGraphEdgeData, cudaGraphNode_t,
    cudaGraphNodeParams, cudaGraphNodeType as Type, cudaLaunchAttributeID,
    cudaLaunchAttributeValue,
};

use super::argument::{Out, array, pointer};
use super::{launch, node};
use crate::model::Lock;
use crate::model::error::{Code, INVALID, Result, ensure};
use crate::model::graph::{Edge, Graph, Kind, is_plain, node_handle};
use crate::model::handle::Handle;
use crate::model::kernel::{Attributes, KernelLaunch};
use crate::model::work::{Branch, Condition, Work};

pub fn create(sim: &mut Lock, out: Out<cudaGraph_t>, flags: u32) -> Result {
    ensure(flags == 0, INVALID)?;
    out.set_pointer(sim.graphs.insert(Graph::default()))
}

pub fn clone(sim: &mut Lock, out: Out<cudaGraph_t>, graph: Handle) -> Result {
    out.set_pointer(sim.clone_graph(graph, None)?)
}

pub fn destroy(sim: &mut Lock, graph: Handle) -> Result {
    ensure(sim.graphs.get_to_release(graph)?.parent.is_none(), INVALID)?;
    ensure(
        sim.captures.values().all(|capture| capture.graph != graph),
        Code::cudaErrorIllegalState,
    )?;
    sim.destroy_graph(graph)
}

/// Edges from `nodes`, which must belong to `graph`.
///
/// # Safety
///
/// `nodes`, and `data` unless it is null, hold `count` elements.
pub unsafe fn dependencies(
    sim: &mut Lock,
    graph: Handle,
    nodes: *const cudaGraphNode_t,
    data: *const cudaGraphEdgeData,
    count: usize,
) -> Result<Vec<Edge>> {
    sim.graphs.get(graph)?;
    // SAFETY: the caller's promise.
    let (nodes, data) = unsafe { (array(nodes, count)?, array(data, count).unwrap_or_default()) };
    let data = data
        .iter()
        .copied()
        .chain(std::iter::repeat(cudaGraphEdgeData::default()));
    nodes
        .iter()
        .zip(data)
        .map(|(node, data)| {
            Ok(Edge {
                from: sim.index_in(graph, node.addr())?,
                data,
            })
        })
        .collect()
}

/// No edge may be there twice, and only one between kernels may carry data.
fn check_edges(graph: &Graph, edges: &[Edge], to_kernel: bool) -> Result {
    let mut seen = HashSet::new();
    let allowed = |edge: &Edge| {
        is_plain(&edge.data) || (to_kernel && graph.nodes[edge.from].kind.is_kernel())
    };
    ensure(
        edges
            .iter()
            .all(|edge| seen.insert(edge.from) && allowed(edge)),
        INVALID,
    )
}

/// # Safety
///
/// As for [`dependencies`] and [`node::read`].
pub unsafe fn add_node(
    sim: &mut Lock,
    out: Out<cudaGraphNode_t>,
    graph: Handle,
    after: *const cudaGraphNode_t,
    data: *const cudaGraphEdgeData,
    count: usize,
    params: Option<&mut cudaGraphNodeParams>,
) -> Result {
    let params = params.ok_or(INVALID)?;
    // SAFETY: the caller's promise.
    let edges = unsafe { dependencies(sim, graph, after, data, count) }?;
    check_edges(
        &sim.graphs[graph],
        &edges,
        params.type_ == Type::cudaGraphNodeTypeKernel,
    )?;
    // SAFETY: each arm reads the member that the type names.
    let kind = unsafe {
        match params.type_ {
            Type::cudaGraphNodeTypeGraph => Kind::Child(
                sim.clone_graph(params.__bindgen_anon_1.graph.graph.addr(), Some(graph))?,
            ),
            Type::cudaGraphNodeTypeConditional => {
                branch(sim, graph, &mut params.__bindgen_anon_1.conditional)?
            }
            _ => node::read(sim, params, Attributes::default())?,
        }
    };
    out.set_pointer(node_handle(graph, sim.graphs[graph].push(kind, edges)))
}

fn branch(sim: &mut Lock, graph: Handle, params: &mut cudaConditionalNodeParams) -> Result<Kind> {
    let most = match params.type_ {
        Control::cudaGraphCondTypeWhile => 1,
        Control::cudaGraphCondTypeIf => 2,
        Control::cudaGraphCondTypeSwitch => u32::MAX,
        _ => 0,
    };
    ensure((1..=most).contains(&params.size), INVALID)?;
    let owner = std::iter::successors(Some(graph), |&graph| sim.graphs[graph].parent)
        .find(|&graph| sim.graphs[graph].conditions.contains_key(&params.handle));
    let (condition, taken) = sim.graphs[owner.ok_or(INVALID)?]
        .conditions
        .get_mut(&params.handle)
        .ok_or(INVALID)?;
    ensure(!std::mem::replace(taken, true), INVALID)?;
    let condition = condition.clone();
    let body = |_| {
        sim.graphs.insert(Graph {
            parent: Some(graph),
            ..Graph::default()
        })
    };
    let bodies: Arc<[Handle]> = (0..params.size).map(body).collect();
    params.phGraph_out = pointer(bodies.as_ptr().expose_provenance());
    Ok(Work::Branch(Branch {
        kind: params.type_,
        condition,
        bodies,
    })
    .into())
}

pub fn create_condition(
    sim: &mut Lock,
    out: Out<u64>,
    graph: Handle,
    default: u32,
    flags: u32,
) -> Result {
    static NEXT: AtomicU64 = AtomicU64::new(0x5a << 56);
    ensure(flags <= Flags::cudaGraphCondAssignDefault.0, INVALID)?;
    let handle = NEXT.fetch_add(1, Ordering::Relaxed);
    let condition = Condition::new(
        (flags != 0).then_some(default),
        sim.memory.junk.below(4) as u32,
    );
    sim.graphs
        .get_mut(graph)?
        .conditions
        .insert(handle, (Arc::new(condition), false));
    out.set(handle)
}

/// # Safety
///
/// `from`, `to`, and `data` unless it is null, hold `count` elements.
pub unsafe fn add_edges(
    sim: &mut Lock,
    graph: Handle,
    from: *const cudaGraphNode_t,
    to: *const cudaGraphNode_t,
    data: *const cudaGraphEdgeData,
    count: usize,
) -> Result {
    // SAFETY: the caller's promise.
    let (edges, to) = unsafe {
        (
            dependencies(sim, graph, from, data, count)?,
            array(to, count)?,
        )
    };
    for (edge, to) in edges.into_iter().zip(to) {
        let index = sim.index_in(graph, to.addr())?;
        let graph = &mut sim.graphs[graph];
        check_edges(graph, &[edge], graph.nodes[index].kind.is_kernel())?;
        let edges = &mut graph.nodes[index].edges;
        ensure(
            edge.from != index && edges.iter().all(|old| old.from != edge.from),
            INVALID,
        )?;
        edges.push(edge);
    }
    Ok(())
}

pub fn kernel_of(sim: &mut Lock, node: Handle) -> Result<Arc<KernelLaunch>> {
    match &sim.node(node)?.kind {
        Kind::Work(Work::Kernel(launch)) => Ok(launch.clone()),
        _ => Err(INVALID.into()),
    }
}

/// # Safety
///
/// As for [`launch::apply`].
pub unsafe fn set_kernel_attribute(
    sim: &mut Lock,
    node: Handle,
    id: cudaLaunchAttributeID,
    value: Option<&cudaLaunchAttributeValue>,
) -> Result {
    let mut launch = Arc::unwrap_or_clone(kernel_of(sim, node)?);
    // SAFETY: the caller's promise.
    unsafe { launch::apply(&mut launch.attributes, id, value.ok_or(INVALID)?) }?;
    sim.check_launch(&launch)?;
    sim.node(node)?.kind = Work::Kernel(Arc::new(launch)).into();
    Ok(())
}
