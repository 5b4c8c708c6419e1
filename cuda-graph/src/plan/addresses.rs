//! Giving a recording's scratch addresses in an arena.
//!
//! What fits in none of the arena's blocks goes into an open segment of no fixed size. That becomes
//! a block only when addresses are needed, so a whole recording usually grows the arena just once.

use std::collections::HashSet;
use std::sync::Arc;

use super::Plan;
use crate::device::{Device, Resource};
use crate::error::{Result, bail};
use crate::memory::{ALIGNMENT, Arena};
use crate::op::Arg;
use crate::track::{FreeRanges, Segment, SegmentRange};

/// The capacity of the open segment.
const OPEN: usize = isize::MAX as usize;

/// Where blocks for scratch come from.
pub(crate) trait ScratchMemory: Default {
    /// The blocks that it has.
    fn blocks(&self) -> Vec<Arc<Resource>>;
    fn grow(&mut self, device: Device, bytes: usize) -> Result<Arc<Resource>>;
    /// Lets go of the blocks that growing has made useless.
    fn shed(&self);
}

/// With no arena, a graph gets one of its own when it first needs memory.
impl ScratchMemory for Option<Arena> {
    fn blocks(&self) -> Vec<Arc<Resource>> {
        self.as_ref().map(Arena::blocks).unwrap_or_default()
    }

    fn grow(&mut self, device: Device, bytes: usize) -> Result<Arc<Resource>> {
        let arena = match self {
            Some(arena) => arena,
            None => self.insert(Arena::new(device.pool()?)),
        };
        arena
            .grow(bytes)
            .map_err(|error| error.context("the graph's scratch"))
    }

    fn shed(&self) {
        if let Some(arena) = self {
            arena.shed();
        }
    }
}

/// Where each temporary lies.
#[derive(Default)]
pub(super) struct AddressMap<M> {
    memory: M,
    grew: bool,
    /// One for each segment but the open one.
    blocks: Vec<Arc<Resource>>,
    /// Empty until the first temporary is placed.
    segments: Vec<Segment>,
    /// The slots that children use. Their scratch is not ours to overlap.
    avoided: HashSet<u32>,
    ranges: Vec<Option<SegmentRange>>,
    /// The temporaries whose addresses have yet to be written into the plan.
    unassigned: Vec<(u32, SegmentRange)>,
}

impl<M: ScratchMemory> AddressMap<M> {
    /// The `preferred` blocks are tried before the others of `memory`.
    pub(super) fn new(memory: M, preferred: Vec<Arc<Resource>>) -> Self {
        Self {
            memory,
            blocks: preferred,
            ..Self::default()
        }
    }

    pub(super) fn range(&self, scratch: u32) -> Option<SegmentRange> {
        *self.ranges.get(scratch as usize)?
    }

    /// Keeps out of the blocks among a child's arguments.
    pub(super) fn avoid(&mut self, child: &[Arg<'_>]) -> Result<()> {
        let uses = child.iter().filter_map(Arg::as_use);
        self.avoided.extend(uses.map(|one| one.resource.slot));
        self.close_avoided()
    }

    fn close_avoided(&mut self) -> Result<()> {
        for (block, segment) in self.blocks.iter().zip(&mut self.segments) {
            if self.avoided.contains(&block.slot) {
                if segment.top > 0 {
                    bail!(
                        Unsupported,
                        "the child's scratch lies in an arena block that its parent already uses; give the child an arena of its own"
                    );
                }
                segment.capacity = 0;
            }
        }
        Ok(())
    }

    /// Places a temporary in a `free` range whose users are all over, or else in unused memory.
    pub(super) fn place(
        &mut self,
        scratch: u32,
        bytes: usize,
        free: &mut FreeRanges,
        is_over: impl Fn(u32) -> bool,
    ) -> Result<()> {
        let unused = |capacity| Segment { capacity, top: 0 };
        if self.segments.is_empty() {
            let known: HashSet<u32> = self.blocks.iter().map(|block| block.slot).collect();
            let others = self.memory.blocks().into_iter();
            self.blocks
                .extend(others.filter(|block| !known.contains(&block.slot)));
            self.segments
                .extend(self.blocks.iter().map(|block| unused(block.bytes)));
            self.close_avoided()?;
        }
        if self.segments.len() == self.blocks.len() {
            self.segments.push(unused(OPEN));
        }
        let bytes = bytes.next_multiple_of(ALIGNMENT);
        let Some(range) = free.take(&mut self.segments, bytes, is_over) else {
            bail!(OutOfMemory, "the size of the graph's scratch overflows");
        };
        self.ranges
            .resize(self.ranges.len().max(scratch as usize + 1), None);
        self.ranges[scratch as usize] = Some(range);
        self.unassigned.push((scratch, range));
        Ok(())
    }

    /// Backs the open segment with memory, and writes the new addresses into `plan`.
    pub(super) fn assign(&mut self, plan: &mut Plan) -> Result<()> {
        if let Some(open) = self.segments.get_mut(self.blocks.len())
            && open.top > 0
        {
            self.blocks.push(self.memory.grow(plan.device, open.top)?);
            (open.capacity, self.grew) = (open.top, true);
        }
        let addresses = &mut plan.layout.addresses;
        addresses.resize(plan.scratch.len(), 0);
        for (scratch, range) in self.unassigned.drain(..) {
            addresses[scratch as usize] = self.blocks[range.segment].address + range.span.start;
        }
        Ok(())
    }

    /// Hands over the blocks that hold some scratch, and lets go of the rest.
    pub(super) fn take_used_blocks(&mut self) -> Vec<Arc<Resource>> {
        let blocks = self.blocks.drain(..).zip(&self.segments);
        let used = blocks
            .filter_map(|(block, segment)| (segment.top > 0).then_some(block))
            .collect();
        if self.grew {
            self.memory.shed();
        }
        used
    }
}
