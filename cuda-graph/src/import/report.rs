//! [`ImportReport`].

use std::fmt;

/// What [`Graph::import`](crate::Graph::import) did. It prints as one line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ImportReport {
    /// The nodes of the capture, allocations and frees included.
    pub nodes_before: usize,
    /// The nodes of the imported graph.
    pub nodes_after: usize,
    /// The nodes on the capture's longest path.
    pub depth_before: usize,
    /// The same for the imported graph, as [`Topology::depth`](crate::Topology::depth) counts them.
    pub depth_after: usize,
    /// The allocations that became scratch.
    pub temporaries: usize,
    /// The addresses in the nodes that now follow a temporary or a declared buffer.
    pub pointers_moved: usize,
    /// The part of its arena that the graph uses.
    pub scratch_bytes: usize,
    /// The most that the closure had allocated at once.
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
