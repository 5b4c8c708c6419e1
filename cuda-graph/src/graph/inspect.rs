//! Looking at a graph's nodes and edges.

use std::fmt;

use cuda_graph_sys::{self as sys, cudaGraphNodeType as Type};

use super::Graph;
use crate::error::{Error, ErrorKind, Result};
use crate::kernel::readable_name;
use crate::node_id::NodeId;
use crate::op::{Action, ConditionalKind};
use crate::plan::PlanOrigin;
use crate::raw::{RawGraph, RawNode, kernel_name, node_type};
use crate::runtime::{cuda, out};

/// What a node does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "cudaGraphNodeType")]
pub enum NodeKind {
    /// Launches a kernel.
    Kernel,
    /// Copies memory.
    Copy,
    /// Fills memory.
    Fill,
    /// Runs a host function.
    Host,
    /// Runs another graph.
    Child,
    /// Stands for a [`foreign`](crate::Queue::foreign) call. In a capture it is that call's last node.
    Foreign,
    /// Does nothing, and only connects edges.
    Empty,
    /// Records an event.
    EventRecord,
    /// Waits for an event.
    EventWait,
    /// Branches or loops on the device: an if, a while or a switch.
    Conditional,
    /// Allocates memory.
    Alloc,
    /// Frees memory.
    Free,
    /// A type of node that this release has no name for, with CUDA's number for it. A later release
    /// may give it a variant.
    Unknown(u32),
}

/// One node of a [`Topology`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NodeInfo {
    /// The node's id.
    pub id: NodeId,
    /// What the node does.
    pub kind: NodeKind,
    /// The node's [label](crate::Queue::label), if it was given one.
    pub label: Option<String>,
    /// The name of the node's kernel, if CUDA reports one.
    pub kernel: Option<String>,
    /// For a node inside a conditional: that conditional, and the number of the body that holds the
    /// node.
    pub body_of: Option<(NodeId, usize)>,
    /// The nodes that this node directly waits for, in order of id.
    pub dependencies: Vec<NodeId>,
}

/// A graph's nodes and edges, from [`Graph::inspect`]. It is available however the graph was made.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    nodes: Vec<NodeInfo>,
    /// How many nodes outside bodies lie at each distance from the roots.
    levels: Vec<usize>,
}

impl Topology {
    /// Every node: the library's in the order of issue, then those that other code added.
    #[doc(alias = "cudaGraphGetNodes")]
    pub fn nodes(&self) -> &[NodeInfo] {
        &self.nodes
    }

    /// Every edge, as `(from, to)`.
    #[doc(alias = "cudaGraphGetEdges")]
    pub fn edges(&self) -> Vec<(NodeId, NodeId)> {
        self.nodes
            .iter()
            .flat_map(|node| node.dependencies.iter().map(|&from| (from, node.id)))
            .collect()
    }

    /// The nodes that wait for no other node, leaving out those in conditionals' bodies.
    #[doc(alias = "cudaGraphGetRootNodes")]
    pub fn roots(&self) -> Vec<NodeId> {
        let is_root = |node: &&NodeInfo| node.body_of.is_none() && node.dependencies.is_empty();
        let roots = self.nodes.iter().filter(is_root);
        roots.map(|node| node.id).collect()
    }

    /// The number of nodes on the longest path. A child or a conditional counts as one.
    pub fn depth(&self) -> usize {
        self.levels.len()
    }

    /// The most nodes that would run at once if each took the same time and started as soon as it could.
    pub fn width(&self) -> usize {
        self.levels.iter().copied().max().unwrap_or(0)
    }
}

impl Graph {
    /// Returns the graph's nodes and edges, without any that the library
    /// [adds](crate::GraphOptions::exact) to a recording for speed or memory.
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if a graph that was adopted from a
    /// raw handle has a cycle. The error names a node on the cycle.
    pub fn inspect(&self) -> Result<Topology> {
        let plan = &self.plan;
        let body_of = |scope: u32| {
            let owner = plan.scopes[scope as usize].owner as usize;
            let case = plan.nodes[owner].bodies().binary_search(&scope).ok()?;
            Some((plan.id_of(owner), case))
        };
        let handles = &self.built.handles.nodes;
        // SAFETY: the graph is live and locked, and the handles are its nodes.
        let (deps, kernels) = self.with_raw(|raw| unsafe {
            // CUDA's graph of a recording may have other edges, and other code may have added some to a capture.
            let asks_cuda = plan.origin == PlanOrigin::Stream;
            let mut deps = if asks_cuda {
                dependencies(raw, handles)?
            } else {
                vec![Vec::new(); plan.nodes.len()]
            };
            let mut kernels = Vec::new();
            for (index, node) in plan.nodes.iter().enumerate() {
                if !asks_cuda || node.scope != 0 {
                    deps[index].extend(plan.shown_deps(node).into_iter().map(|dep| dep as usize));
                }
                kernels.push(match &node.work.action {
                    Action::Kernel(function, _) => Some(function.name.to_string()),
                    action if NodeKind::of(action) == NodeKind::Kernel => {
                        kernel_name(handles[index])
                    }
                    _ => None,
                });
            }
            Ok((deps, kernels))
        })?;
        let distances = levels_of(&deps).map_err(|at| cycle().at(plan.id_of(at)))?;
        let (mut nodes, mut levels) = (Vec::new(), Vec::new());
        for (index, (node, kernel)) in plan.nodes.iter().zip(kernels).enumerate() {
            nodes.push(NodeInfo {
                id: plan.id_of(index),
                kind: NodeKind::of(&node.work.action),
                label: node.label.as_deref().map(Into::into),
                kernel,
                body_of: body_of(node.scope),
                dependencies: deps[index].iter().map(|&dep| plan.id_of(dep)).collect(),
            });
            let level = distances[index];
            if node.scope == 0 {
                levels.resize(levels.len().max(level + 1), 0);
                levels[level] += 1;
            }
        }
        Ok(Topology { nodes, levels })
    }

    pub(crate) fn check_acyclic(&self) -> Result<()> {
        let handles = &self.built.handles.nodes;
        // SAFETY: as in `inspect`.
        match self.with_raw(|raw| unsafe { find_cycle(raw, handles) })? {
            Some(index) => Err(cycle().at(self.plan.id_of(index))),
            None => Ok(()),
        }
    }

    fn with_raw<T>(&self, calls: impl FnOnce(sys::cudaGraph_t) -> Result<T>) -> Result<T> {
        self.device().run_relaxed(|| self.built.raw.with(calls))
    }
}

fn cycle() -> Error {
    Error::new(
        ErrorKind::InvalidArgument,
        "it lies on a cycle of edges, or its child graph has one",
    )
}

/// For each of `nodes`, the positions of those that it follows in `graph`, sorted.
///
/// # Safety
/// `graph` is live, and no other thread uses it.
unsafe fn dependencies(graph: sys::cudaGraph_t, nodes: &[RawNode]) -> Result<Vec<Vec<usize>>> {
    let mut deps = vec![Vec::new(); nodes.len()];
    // SAFETY: the caller's promise.
    for (from, to, _) in unsafe { RawGraph::edges_among(graph, nodes) }? {
        deps[to].push(from);
    }
    for deps in &mut deps {
        deps.sort_unstable();
    }
    Ok(deps)
}

/// The position of a node that lies on a cycle, or whose child has one.
///
/// # Safety
/// As for [`dependencies`], and `nodes` are live.
unsafe fn find_cycle(graph: sys::cudaGraph_t, nodes: &[RawNode]) -> Result<Option<usize>> {
    // SAFETY: the caller's promise, which covers children too.
    unsafe {
        if let Err(at) = levels_of(&dependencies(graph, nodes)?) {
            return Ok(Some(at));
        }
        for (at, &node) in nodes.iter().enumerate() {
            if node_type(node)? == Type::cudaGraphNodeTypeGraph {
                let child = out(|child| cuda!(cudaGraphChildGraphNodeGetGraph(node.0, child)))?;
                if find_cycle(child, &RawGraph::nodes_of(child)?)?.is_some() {
                    return Ok(Some(at));
                }
            }
        }
    }
    Ok(None)
}

/// Each node's longest distance from a root, or a node on a cycle.
fn levels_of(deps: &[Vec<usize>]) -> Result<Vec<usize>, usize> {
    const UNSEEN: usize = usize::MAX;
    const OPEN: usize = usize::MAX - 1;
    let mut levels = vec![UNSEEN; deps.len()];
    for start in 0..deps.len() {
        let mut path = vec![(start, 0)];
        while let Some((node, next)) = path.pop() {
            if next == 0 && levels[node] < OPEN {
                continue;
            }
            levels[node] = OPEN;
            match deps[node].get(next) {
                Some(&dep) if levels[dep] == OPEN => return Err(dep),
                Some(&dep) => path.extend([(node, next + 1), (dep, 0)]),
                None => {
                    let distances = deps[node].iter().map(|&dep| levels[dep] + 1);
                    levels[node] = distances.max().unwrap_or(0)
                }
            }
        }
    }
    Ok(levels)
}

impl NodeKind {
    pub(crate) fn of(action: &Action<'_>) -> Self {
        match action {
            Action::Kernel(..) => Self::Kernel,
            Action::Copy(_) => Self::Copy,
            Action::Fill(_) => Self::Fill,
            Action::Host(_) => Self::Host,
            Action::Child(_) => Self::Child,
            Action::Foreign(_) => Self::Foreign,
            Action::Empty => Self::Empty,
            Action::Record(_) => Self::EventRecord,
            Action::Wait(_) => Self::EventWait,
            Action::Conditional(..) => Self::Conditional,
            &Action::Opaque(code) => match Type(code as _) {
                Type::cudaGraphNodeTypeKernel => Self::Kernel,
                Type::cudaGraphNodeTypeMemcpy => Self::Copy,
                Type::cudaGraphNodeTypeMemset => Self::Fill,
                Type::cudaGraphNodeTypeHost => Self::Host,
                Type::cudaGraphNodeTypeGraph => Self::Child,
                Type::cudaGraphNodeTypeEmpty => Self::Empty,
                Type::cudaGraphNodeTypeEventRecord => Self::EventRecord,
                Type::cudaGraphNodeTypeWaitEvent => Self::EventWait,
                Type::cudaGraphNodeTypeConditional => Self::Conditional,
                Type::cudaGraphNodeTypeMemAlloc => Self::Alloc,
                Type::cudaGraphNodeTypeMemFree => Self::Free,
                _ => Self::Unknown(code),
            },
        }
    }
}

/// What a person would call the action.
pub(crate) fn title(action: &Action<'_>) -> String {
    match action {
        Action::Kernel(function, _) => readable_name(&function.name).into(),
        Action::Conditional(ConditionalKind::If, _) => "if".into(),
        Action::Conditional(ConditionalKind::While, _) => "while".into(),
        Action::Conditional(ConditionalKind::Switch, _) => "switch".into(),
        action => NodeKind::of(action).to_string(),
    }
}

impl fmt::Display for NodeKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Kernel => "kernel",
            Self::Copy => "copy",
            Self::Fill => "fill",
            Self::Host => "host",
            Self::Child => "child",
            Self::Foreign => "foreign",
            Self::Empty => "empty",
            Self::EventRecord => "record event",
            Self::EventWait => "wait for event",
            Self::Conditional => "conditional",
            Self::Alloc => "allocate",
            Self::Free => "free",
            Self::Unknown(code) => return write!(f, "node type {code}"),
        })
    }
}
