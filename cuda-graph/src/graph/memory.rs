//! [`GraphMemory`].

use crate::device::{MemoryKind, Resource};

/// The bytes that graphs keep alive, whether or not anything else does too.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct GraphMemory {
    /// In device, growing and managed buffers.
    pub buffers: usize,
    /// In arenas. That counts all the pages of a shared one, also those that only a larger graph uses.
    pub scratch: usize,
    /// In pinned buffers and snapshots.
    pub pinned: usize,
    /// In the allocations that foreign work makes on each launch. Bytes that a graph uses again count
    /// once. The driver may share them between graphs; see
    /// [`Device::allocation_node_bytes`](crate::Device::allocation_node_bytes).
    pub allocation_nodes: usize,
}

impl GraphMemory {
    pub(crate) fn of<'a>(
        resources: impl Iterator<Item = &'a Resource>,
        allocation_nodes: usize,
    ) -> Self {
        let mut memory = Self {
            allocation_nodes,
            ..Self::default()
        };
        for resource in resources {
            let (_, held) = resource.usable_and_held();
            match resource.kind {
                MemoryKind::Device | MemoryKind::Managed => memory.buffers += held,
                MemoryKind::Arena => memory.scratch += held,
                MemoryKind::Pinned | MemoryKind::PinnedReadOnly | MemoryKind::Snapshot => {
                    memory.pinned += held
                }
                MemoryKind::Token => {}
            }
        }
        memory
    }
}
