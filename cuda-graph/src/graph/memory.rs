//! Adding up the memory that graphs keep alive.

use crate::device::{MemoryKind, Resource};

/// The memory that graphs keep alive, in bytes. Memory counts even if something else also keeps it
/// alive.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct GraphMemory {
    /// The bytes in device, growing and managed buffers.
    pub buffers: usize,
    /// The bytes in [arenas](crate::Arena). All the pages of a shared arena count, even those that
    /// only a larger graph uses.
    pub scratch: usize,
    /// The bytes in pinned buffers, and in the snapshots that
    /// [`Queue::upload`](crate::Queue::upload) takes.
    pub pinned: usize,
    /// The bytes that [foreign](crate#terms) work allocates on each launch. Bytes that a graph
    /// reuses count once. The driver may share them between graphs; see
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
