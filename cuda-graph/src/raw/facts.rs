//! What is known about a node that other code made.

use cuda_graph_sys::cudaMemcpyKind as Direction;
use rustc_hash::FxHashMap;

use super::{ForeignNode, ForeignWork, ReadNode, WORD, word_starts};
use crate::device::{Allocation, Resource};
use crate::error::Result;
use crate::track::{Access, Span, Usage};

/// No system maps memory below this, so smaller words are not worth a question to the driver.
pub(crate) const LOWEST_ADDRESS: usize = 1 << 16;

/// One thing that was true of a node when it was read. A node may have many.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fact {
    /// The node holds an address inside a live allocation, which may be one of the library's.
    PointsInto {
        address: usize,
        allocation: Allocation,
    },
    /// The node holds an address in a growing buffer, which has no memory there because it is short or asleep.
    PointsIntoUnmapped(usize),
    /// The node fills or copies into this address. Only the first and the last that it writes are listed.
    Writes(usize),
    /// The node copies from or to host memory that is not pinned.
    CopiesPageable { bytes: usize },
    /// The node copies or fills device memory that is not allocated.
    UsesUnallocated { bytes: usize },
    /// The node allocates these addresses on each launch.
    Allocates(Span),
    /// The node frees the allocation at this address.
    Frees(usize),
    /// The node came into a capture outside every call of the library's.
    Undeclared,
    /// The node runs code, which may use memory that its parameters do not name.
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

/// Works out the facts about the nodes of one graph.
#[derive(Default)]
pub(super) struct FactFinder {
    /// What the graph's own nodes allocate. The driver does not know those addresses until a launch.
    allocated: Usage,
}

impl FactFinder {
    pub(super) fn in_nodes(&mut self, nodes: &[ForeignNode]) -> Result<Vec<ReadNode>> {
        // A copy may come before its allocation in the list, though never in the graph.
        for node in nodes {
            if let ForeignWork::Allocate { bytes, .. } = node.work {
                self.allocated
                    .add(Span::new(node.word(0), bytes), Access::Write);
            }
        }
        nodes
            .iter()
            .map(|node| Ok((node.handle, self.in_node(node)?)))
            .collect()
    }

    fn in_node(&mut self, node: &ForeignNode) -> Result<Vec<Fact>> {
        let mut facts = Vec::new();
        match &node.work {
            ForeignWork::Kernel(_) => {
                let words = node
                    .argument_bytes()
                    .flat_map(word_starts)
                    .map(|at| node.word(at));
                let mut words: Vec<_> = words.filter(|&word| word >= LOWEST_ADDRESS).collect();
                words.sort_unstable();
                words.dedup();
                facts.push(Fact::RunsCode);
                for word in words.into_iter().filter(|&word| !self.is_allocated(word)) {
                    facts.extend(Fact::of_word(word)?);
                }
            }
            ForeignWork::Copy(copy) => {
                let bytes = copy.rows.width * copy.rows.height * copy.layers;
                let sides = [
                    (0, Access::Read, Direction::cudaMemcpyDeviceToHost),
                    (1, Access::Write, Direction::cudaMemcpyHostToDevice),
                ];
                for (side, access, with_host) in sides {
                    let is_on_device =
                        [with_host, Direction::cudaMemcpyDeviceToDevice].contains(&copy.direction);
                    let operand = Span::new(node.word(side * WORD), copy.extents[side]);
                    self.in_operand(operand, access, is_on_device, bytes, &mut facts)?;
                }
            }
            ForeignWork::Fill(rows) => {
                let bytes = rows.width * rows.height * rows.element as usize;
                let target = Span::new(node.word(0), node.extents()[0]);
                self.in_operand(target, Access::Write, true, bytes, &mut facts)?;
            }
            ForeignWork::Allocate { bytes, .. } => {
                facts.push(Fact::Allocates(Span::new(node.word(0), *bytes)))
            }
            ForeignWork::Free => facts.push(Fact::Frees(node.word(0))),
            ForeignWork::Child(nodes) => facts.extend(
                self.in_nodes(nodes)?
                    .into_iter()
                    .flat_map(|(_, facts)| facts),
            ),
            ForeignWork::Empty => {}
            ForeignWork::Other(_) => facts.push(Fact::RunsCode),
        }
        Ok(facts)
    }

    /// Adds the facts about both ends of what a copy or a fill of `bytes` uses. They may lie in different buffers.
    fn in_operand(
        &self,
        operand: Span,
        access: Access,
        is_on_device: bool,
        bytes: usize,
        facts: &mut Vec<Fact>,
    ) -> Result<()> {
        let (first, last) = (
            operand.start,
            operand.start + operand.len().saturating_sub(1),
        );
        if first == 0 {
            // It is an array, which has no address.
            facts.push(Fact::RunsCode);
        }
        if first == 0 || self.is_allocated(first) {
            return Ok(());
        }
        facts.push(match Fact::of_word(first)? {
            // The driver accepts such a copy, and crashes at the launch.
            Some(Fact::PointsIntoUnmapped(_)) => {
                Resource::exposed_at(first).map_or(Ok(()), |buffer| buffer.check_awake())?;
                Fact::UsesUnallocated { bytes }
            }
            Some(fact) => fact,
            None if is_on_device => Fact::UsesUnallocated { bytes },
            None => Fact::CopiesPageable { bytes },
        });
        facts.extend(Fact::of_word(last)?);
        if access == Access::Write {
            facts.extend([first, last].map(Fact::Writes));
        }
        Ok(())
    }

    fn is_allocated(&self, address: usize) -> bool {
        self.allocated.writes_byte(address)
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
        Fact::Allocates(span) => Some(span),
        _ => None,
    });
    Usage::writing(spans)
        .iter()
        .map(|(span, _)| span.len())
        .sum()
}
