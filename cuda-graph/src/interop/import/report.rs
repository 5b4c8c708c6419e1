//! What an import found, and what it gained.

use std::fmt;

/// What [`Graph::import`](crate::Graph::import) did. It prints as one line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ImportReport {
    /// The number of nodes in the capture, allocations and frees included.
    pub nodes_before: usize,
    /// The number of nodes in the imported graph.
    pub nodes_after: usize,
    /// The number of nodes on the capture's longest path.
    pub depth_before: usize,
    /// The number of nodes on the imported graph's longest path, as
    /// [`Topology::depth`](crate::Topology::depth) counts them.
    pub depth_after: usize,
    /// The number of allocations that became [scratch](crate#terms).
    pub temporaries: usize,
    /// The number of addresses in the nodes that are now tied to a temporary or a declared buffer,
    /// and change when it moves.
    pub pointers_moved: usize,
    /// The bytes of its arena that the graph uses.
    pub scratch_bytes: usize,
    /// The most bytes that the closure had allocated at once.
    pub peak_live_bytes: usize,
}

impl fmt::Display for ImportReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "nodes: {} to {}; depth: {} to {}; pointers moved: {}; temporaries: {} in {} KiB, of which {} KiB were live at once",
            self.nodes_before,
            self.nodes_after,
            self.depth_before,
            self.depth_after,
            self.pointers_moved,
            self.temporaries,
            self.scratch_bytes.div_ceil(1024),
            self.peak_live_bytes.div_ceil(1024),
        )
    }
}
