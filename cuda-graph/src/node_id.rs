//! The name of one operation.

use std::fmt;

/// Identifies one node, which is one operation, of one graph.
///
/// Every [`Queue`](crate::Queue) operation returns an id, which you can later use to
/// [patch](crate#terms) that node. An id is checked against its graph wherever it is used. The ids
/// that an eager queue returns belong to no graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[doc(alias = "cudaGraphNode_t")]
pub struct NodeId {
    pub(crate) graph: u64,
    pub(crate) index: u32,
}

impl NodeId {
    pub(crate) const EAGER: Self = Self { graph: 0, index: 0 };

    /// The node's position in [`Topology::nodes`](crate::Topology::nodes).
    pub fn index(self) -> usize {
        self.index as usize
    }
}

impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "node {}", self.index)
    }
}
