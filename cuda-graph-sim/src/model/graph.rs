//! Graphs as they are built.

use std::sync::Arc;

use cuda_graph_sys::{cudaGraphEdgeData, cudaGraphNodeType as Type};

use super::Sim;
use super::error::{Code, INVALID, Result, ensure};
use super::graph_addresses::GraphAddresses;
use super::handle::{Handle, INDEX_BITS};
use super::host::UserObject;
use super::work::{Condition, Work};

pub const PROGRAMMATIC: cudaGraphEdgeData = cudaGraphEdgeData {
    from_port: 1,
    to_port: 0,
    type_: 1,
    reserved: [0; 5],
};

pub fn is_plain(data: &cudaGraphEdgeData) -> bool {
    (data.from_port, data.to_port, data.type_) == (0, 0, 0)
}

pub fn node_handle(graph: Handle, index: usize) -> Handle {
    graph + index + 1
}

/// The graph of a node, and its index there.
pub fn split_node(node: Handle) -> (Handle, usize) {
    let graph = node >> INDEX_BITS << INDEX_BITS;
    (graph, (node - graph).wrapping_sub(1))
}

#[derive(Clone)]
pub enum Kind {
    Work(Work),
    Child(Handle),
    Record(Handle),
    Wait(Handle),
}

impl From<Work> for Kind {
    fn from(work: Work) -> Self {
        Self::Work(work)
    }
}

impl Kind {
    pub fn node_type(&self) -> Type {
        match self {
            Self::Child(_) => Type::cudaGraphNodeTypeGraph,
            Self::Record(_) => Type::cudaGraphNodeTypeEventRecord,
            Self::Wait(_) => Type::cudaGraphNodeTypeWaitEvent,
            Self::Work(Work::Kernel(_)) => Type::cudaGraphNodeTypeKernel,
            Self::Work(Work::Copy(_)) => Type::cudaGraphNodeTypeMemcpy,
            Self::Work(Work::Fill(_)) => Type::cudaGraphNodeTypeMemset,
            Self::Work(Work::Host(_) | Work::Callback(_)) => Type::cudaGraphNodeTypeHost,
            Self::Work(Work::Allocate(_)) => Type::cudaGraphNodeTypeMemAlloc,
            Self::Work(Work::Free(_)) => Type::cudaGraphNodeTypeMemFree,
            Self::Work(Work::Branch(_)) => Type::cudaGraphNodeTypeConditional,
            Self::Work(Work::Nothing | Work::ResetConditions) => Type::cudaGraphNodeTypeEmpty,
        }
    }

    pub fn is_kernel(&self) -> bool {
        matches!(self, Self::Work(Work::Kernel(_)))
    }

    /// The graphs that the node owns.
    pub fn graphs(&self) -> &[Handle] {
        match self {
            Self::Child(graph) => std::slice::from_ref(graph),
            Self::Work(Work::Branch(branch)) => &branch.bodies,
            _ => &[],
        }
    }
}

#[derive(Clone, Copy)]
pub struct Edge {
    pub from: usize,
    pub data: cudaGraphEdgeData,
}

#[derive(Clone)]
pub struct Node {
    pub kind: Kind,
    pub edges: Vec<Edge>,
}

#[derive(Clone, Default)]
pub struct Graph {
    pub nodes: Vec<Node>,
    /// The graph with the child or conditional node that owns this one.
    pub parent: Option<Handle>,
    /// Each handle made on this graph, and whether a node has taken it.
    pub conditions: std::collections::BTreeMap<u64, (Arc<Condition>, bool)>,
    pub objects: Vec<Arc<UserObject>>,
    pub latest_exec: Option<Handle>,
    pub addresses: GraphAddresses,
}

impl Graph {
    pub fn push(&mut self, kind: Kind, edges: Vec<Edge>) -> usize {
        self.nodes.push(Node { kind, edges });
        self.nodes.len() - 1
    }

    /// Whether it has nodes that forbid a clone, a parent and a second exec.
    pub fn is_unique(&self) -> bool {
        self.nodes.iter().any(|node| {
            matches!(
                node.kind,
                Kind::Work(Work::Allocate(_) | Work::Free(_) | Work::Branch(_))
            )
        })
    }

    /// For each node, whether it is in `stack` or leads to one that is.
    pub fn ancestors(&self, mut stack: Vec<usize>) -> Vec<bool> {
        let mut found = vec![false; self.nodes.len()];
        while let Some(index) = stack.pop() {
            if !std::mem::replace(&mut found[index], true) {
                stack.extend(self.nodes[index].edges.iter().map(|edge| edge.from));
            }
        }
        found
    }

    /// The nodes, each after its dependencies, unless there is a cycle.
    pub fn sorted(&self) -> Option<Vec<usize>> {
        let mut dependents = vec![0_usize; self.nodes.len()];
        for edge in self.nodes.iter().flat_map(|node| &node.edges) {
            dependents[edge.from] += 1;
        }
        let mut stack: Vec<_> = (0..self.nodes.len())
            .filter(|&index| dependents[index] == 0)
            .collect();
        let mut order = Vec::new();
        while let Some(index) = stack.pop() {
            order.push(index);
            for edge in &self.nodes[index].edges {
                dependents[edge.from] -= 1;
                stack.extend((dependents[edge.from] == 0).then_some(edge.from));
            }
        }
        order.reverse();
        (order.len() == self.nodes.len()).then_some(order)
    }
}

impl Sim {
    pub fn node(&mut self, node: Handle) -> Result<&mut Node> {
        let (graph, index) = split_node(node);
        Ok(self
            .graphs
            .get_mut(graph)?
            .nodes
            .get_mut(index)
            .ok_or(INVALID)?)
    }

    /// The index of `node`, which must belong to `graph`.
    pub fn index_in(&mut self, graph: Handle, node: Handle) -> Result<usize> {
        self.node(node)?;
        ensure(split_node(node).0 == graph, INVALID)?;
        Ok(split_node(node).1)
    }

    pub fn clone_graph(&mut self, original: Handle, parent: Option<Handle>) -> Result<Handle> {
        let mut graph = self.graphs.get(original)?.clone();
        ensure(!graph.is_unique(), Code::cudaErrorNotSupported)?;
        (graph.parent, graph.latest_exec) = (parent, None);
        let handle = self.graphs.insert(Graph::default());
        for node in &mut graph.nodes {
            if let Kind::Child(child) = &mut node.kind {
                *child = self.clone_graph(*child, Some(handle))?;
            }
        }
        self.graphs[handle] = graph;
        Ok(handle)
    }

    pub fn destroy_graph(&mut self, graph: Handle) -> Result {
        let mut stack = vec![graph];
        while let Some(graph) = stack.pop() {
            stack.extend(
                self.graphs
                    .remove(graph)?
                    .nodes
                    .iter()
                    .flat_map(|node| node.kind.graphs()),
            );
        }
        Ok(())
    }
}
