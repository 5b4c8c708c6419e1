//! [`ArenaShare`]: the memory that a finished plan's scratch lies in.

use std::sync::Arc;

use crate::device::{Holds, IdleScratch, Resource, SharedUse};
use crate::memory::Lease;
use crate::plan::Plan;
use crate::track::Span;

/// The parts of an arena that hold a plan's scratch, one for each segment.
#[derive(Clone, Default)]
pub(crate) struct ArenaShare(pub(crate) Vec<ArenaPart>);

#[derive(Clone)]
pub(crate) enum ArenaPart {
    Block(Arc<Resource>),
    Lease(Arc<Lease>),
}

impl ArenaPart {
    /// How each launch uses the part.
    pub(crate) fn as_use(&self) -> SharedUse<'_> {
        match self {
            Self::Block(block) => SharedUse::writing(block),
            Self::Lease(lease) => lease.as_use(),
        }
    }

    fn addresses(&self) -> Span {
        match self {
            Self::Block(block) => block.addresses(),
            Self::Lease(lease) => lease.addresses(),
        }
    }

    /// Whether the arena would shrink without this part and those like it. An arena does not while it sleeps.
    pub(crate) fn keeps_arena_large(&self) -> bool {
        !self.as_use().resource.is_asleep()
            && match self {
                Self::Block(_) => true,
                Self::Lease(lease) => lease.is_largest(),
            }
    }

    pub(crate) fn add_to(&self, idle: &mut IdleScratch) {
        match self {
            Self::Block(block) => idle.add(&**block, block, block.bytes, || {
                let mut all = Holds::default();
                all.add(block.bytes);
                all
            }),
            Self::Lease(lease) => lease.add_to(idle),
        }
    }
}

impl ArenaShare {
    pub(crate) fn uses(&self) -> impl Iterator<Item = SharedUse<'_>> + Clone {
        self.0.iter().map(ArenaPart::as_use)
    }

    pub(crate) fn bytes(&self) -> usize {
        self.0.iter().map(|part| part.addresses().len()).sum()
    }

    pub(crate) fn overlaps(&self, slot: u32, span: Span) -> bool {
        self.uses()
            .any(|own| own.resource.slot == slot && own.span.overlaps(span))
    }

    /// Whether the share keeps memory behind these addresses.
    pub(crate) fn holds(&self, addresses: Span) -> bool {
        self.0
            .iter()
            .any(|part| part.addresses().contains(addresses))
    }
}

impl Plan {
    /// Visits the memory of the plan's own scratch, and of its children's.
    pub(crate) fn visit_scratch(&self, visit: &mut dyn FnMut(&ArenaPart)) {
        for part in &self.layout.memory.0 {
            visit(part);
        }
        for child in self
            .nodes
            .iter()
            .filter_map(|node| node.work.child.as_ref())
        {
            child.visit_scratch(visit);
        }
    }
}
