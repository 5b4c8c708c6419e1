//! The risks in other code's nodes, as the audit lists them and as errors name them.

use std::fmt;

use super::{Fact, left_allocated};
use crate::error::{Error, ErrorKind, Result};
use crate::node_id::NodeId;

/// One kind of risk in a graph. When printed, it gives the cause and how to fix it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// What the risk is.
    pub kind: FindingKind,
    /// How many copies, allocations or nodes the finding concerns.
    pub count: usize,
    /// The size of those copies or allocations.
    pub bytes: usize,
    /// The nodes concerned, in order of id. A foreign call or a child graph stands for all its
    /// nodes, and an allocation is listed under the first node that points at it.
    pub nodes: Vec<NodeId>,
}

/// The kinds of [`Finding`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FindingKind {
    /// The graph points at memory that has been freed. A launch would read junk or corrupt other data.
    FreedAllocation,
    /// The graph copies from or to host memory that is not pinned, such as a `Vec`. Every launch
    /// uses the same address again, even if that memory has been freed or reused. A graph has such
    /// copies only if they were [vouched for](crate::ForeignOptions::allow_pageable).
    PageableCopy,
    /// Other code put nodes into the capture outside every [`foreign`](crate::Queue::foreign) call. Each
    /// of the library's buffers that they point at counts as written by the graph.
    UndeclaredNode,
    /// A launch leaves memory allocated, which exactly one owner must free; see
    /// [`ExecOptions::caller_frees`](crate::ExecOptions::caller_frees).
    UnfreedAllocation,
    /// The graph points at live memory that is not one of its declared buffers, such as a model's
    /// weights. That is correct for as long as the memory stays allocated.
    OutsideAllocation,
    /// The graph runs other code's kernels, host functions or conditionals, which may use memory
    /// that their parameters do not show.
    Unseen,
}

/// A node and a size for each case of `kind` that the facts show without asking the driver.
pub(crate) fn cases_of(kind: FindingKind, facts: &[(NodeId, Fact)]) -> Vec<(NodeId, usize)> {
    if kind == FindingKind::UnfreedAllocation {
        let left = left_allocated(facts).into_iter();
        return left.map(|(node, span)| (node, span.len())).collect();
    }
    let case = |&(node, fact): &(NodeId, Fact)| match (kind, fact) {
        (FindingKind::FreedAllocation, Fact::UsesUnallocated { bytes })
        | (FindingKind::PageableCopy, Fact::CopiesPageable { bytes }) => Some((node, bytes)),
        (FindingKind::UndeclaredNode, Fact::Undeclared) | (FindingKind::Unseen, Fact::RunsCode) => {
            Some((node, 0))
        }
        _ => None,
    };
    facts.iter().filter_map(case).collect()
}

impl Finding {
    /// Sums up cases, each a node and a size. `None` if there are none.
    pub(crate) fn of(kind: FindingKind, cases: Vec<(NodeId, usize)>) -> Option<Self> {
        let mut nodes: Vec<_> = cases.iter().map(|&(node, _)| node).collect();
        nodes.sort_unstable();
        nodes.dedup();
        (!cases.is_empty()).then(|| Self {
            kind,
            count: cases.len(),
            bytes: cases.iter().map(|&(_, bytes)| bytes).sum(),
            nodes,
        })
    }

    pub(crate) fn in_facts(kind: FindingKind, facts: &[(NodeId, Fact)]) -> Option<Self> {
        Self::of(kind, cases_of(kind, facts))
    }

    pub(crate) fn into_error(self) -> Error {
        Error::new(ErrorKind::Check, self.to_string()).with_node(self.nodes[0])
    }
}

/// Refuses nodes that have just been read, if they copy or fill memory that may be gone by the launch.
pub(crate) fn refuse_unsafe_copies(facts: &[(NodeId, Fact)], allows_pageable: bool) -> Result<()> {
    let mut finding = Finding::in_facts(FindingKind::FreedAllocation, facts);
    if finding.is_none() && !allows_pageable {
        finding = Finding::in_facts(FindingKind::PageableCopy, facts);
    }
    finding.map_or(Ok(()), |finding| Err(finding.into_error()))
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const ALLOCATIONS: [&str; 2] = ["allocation", "allocations"];
        const NODES: [&str; 2] = ["node", "nodes"];
        let (before, nouns, after, advice) = match self.kind {
            FindingKind::FreedAllocation => (
                "points at",
                ["freed allocation", "freed allocations"],
                "",
                "A launch would read junk or corrupt other data. Keep that memory alive for as long \
                 as the graph, for example with Queue::keep_alive, and capture again. If the work never uses \
                 that address, or the memory is mapped there again, turn ExecOptions::check_allocations off.",
            ),
            FindingKind::PageableCopy => (
                "makes",
                ["copy", "copies"],
                " from or to pageable host memory",
                "Every launch uses the same host address again, even after that memory is freed. Copy \
                 before the capture, or through pinned memory such as a PinnedBuffer. If the memory \
                 outlives every launch, say so with ForeignOptions::allow_pageable.",
            ),
            FindingKind::UndeclaredNode => (
                "has",
                NODES,
                " that no call declared",
                "Each of the library's buffers that such a node points at counts as written by the \
                 graph. To declare how it is used, issue the work inside Queue::foreign or Queue::cudarc.",
            ),
            FindingKind::UnfreedAllocation => (
                "leaves",
                ALLOCATIONS,
                " behind after a launch",
                "If a tensor or a slice from the capture owns that memory, auto_free would free it a \
                 second time. Free it inside the capture, or say who frees it with ExecOptions::caller_frees.",
            ),
            FindingKind::OutsideAllocation => (
                "points at",
                ALLOCATIONS,
                " that it does not own",
                "That memory must outlive every launch. A launch after it is freed is refused.",
            ),
            FindingKind::Unseen => (
                "runs other code in",
                NODES,
                "",
                "The audit cannot see addresses that are stored in device memory or in a module's \
                 variables, what a host function or a conditional's body does, work that went to another \
                 stream, a kernel's module being unloaded, a kernel's argument that was already freed \
                 when it was read, or frees within a block that a framework such as PyTorch divides \
                 for itself.",
            ),
        };
        let noun = nouns[usize::from(self.count != 1)];
        write!(f, "The graph {before} {} {noun}{after} (", self.count)?;
        if self.bytes > 0 {
            write!(f, "{} bytes, ", self.bytes)?;
        }
        if let Some(first) = self.nodes.first() {
            write!(f, "first at {first}")?;
        }
        write!(f, "). {advice}")
    }
}
