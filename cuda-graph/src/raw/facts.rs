//! What is known about a node that other code made.

use rustc_hash::FxHashMap;

use crate::device::{Allocation, Resource};
use crate::error::Result;
use crate::track::{Access, Span, Usage};

/// One thing that was true of a node when it was read. A node may have many.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fact {
    /// It holds an address inside a live allocation, which may be one of the library's.
    PointsInto {
        address: usize,
        allocation: Allocation,
    },
    /// It holds an address in a growing buffer, which has no memory there because it is short or asleep.
    PointsIntoUnmapped(usize),
    /// It fills or copies into this address. Only the first and the last that it writes are listed.
    Writes(usize),
    /// It copies from or to host memory that is not pinned.
    CopiesPageable { bytes: usize },
    /// It copies or fills device memory that is not allocated.
    UsesUnallocated { bytes: usize },
    /// It allocates these addresses on each launch.
    Allocates(Span),
    /// It frees the allocation at this address.
    Frees(usize),
    /// It came into a capture outside every call of the library's.
    Undeclared,
    /// It runs code, which may use memory that its parameters do not name.
    RunsCode,
}

impl Fact {
    /// The address that the node holds, if the fact is about one.
    pub(crate) fn address(&self) -> Option<usize> {
        match *self {
            Self::PointsInto { address, .. } | Self::PointsIntoUnmapped(address) => Some(address),
            _ => None,
        }
    }

    /// What it means that a node holds `address`, which may be any number.
    pub(crate) fn of_word(address: usize) -> Result<Option<Self>> {
        Ok(match Allocation::at(address)? {
            Some(allocation) => Some(Self::PointsInto {
                address,
                allocation,
            }),
            None => Resource::exposed_at(address).map(|_| Self::PointsIntoUnmapped(address)),
        })
    }

    /// Whether a node with these facts is a risk if nobody vouches for it. An empty node is not, and
    /// nor is dropping a slice that an earlier call allocated.
    pub(crate) fn need_declaring(facts: &[Self]) -> bool {
        facts.iter().any(|fact| !matches!(fact, Self::Frees(_)))
    }
}

/// The allocations that are still there when a launch ends, each with the last node that made it.
pub(crate) fn left_allocated<N: Copy>(facts: &[(N, Fact)]) -> Vec<(N, Span)> {
    // One address can be allocated and freed several times in a graph.
    let mut unfreed = FxHashMap::<usize, isize>::default();
    for (_, fact) in facts {
        match *fact {
            Fact::Allocates(span) => *unfreed.entry(span.start).or_default() += 1,
            Fact::Frees(address) => *unfreed.entry(address).or_default() -= 1,
            _ => {}
        }
    }
    let left = facts.iter().rev().filter_map(|&(node, fact)| match fact {
        Fact::Allocates(span) if unfreed.remove(&span.start)? > 0 => Some((node, span)),
        _ => None,
    });
    left.collect()
}

/// The bytes that allocation nodes take. Those that CUDA uses again within the graph count once.
pub(crate) fn allocated_bytes<N>(facts: &[(N, Fact)]) -> usize {
    let spans = facts.iter().filter_map(|(_, fact)| match *fact {
        Fact::Allocates(span) => Some((span, Access::Write)),
        _ => None,
    });
    Usage::of(spans).iter().map(|(span, _)| span.len()).sum()
}
