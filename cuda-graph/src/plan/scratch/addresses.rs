//! Giving a recording's scratch addresses in an arena.
//!
//! What fits in none of the arena's blocks goes into an open segment of no fixed size. That gets memory only
//! when addresses are needed, so a whole recording usually grows the arena just once. If the memory is a new
//! block, the segment is closed at that size. If it is the arena's range, the segment stays open for good.

use std::collections::{HashMap, HashSet};
use std::mem;
use std::sync::Arc;

use crate::device::{Device, Resource, SharedUse};
use crate::error::{ErrorKind, Result, bail};
use crate::memory::{ALIGNMENT, Arena, ArenaRange, Lease};
use crate::op::Arg;
use crate::plan::{Plan, ScratchLayout};
use crate::track::{Segment, SegmentRange, Span};

/// The capacity of the open segment.
const OPEN: usize = isize::MAX as usize / 2;

/// Where memory for scratch comes from.
pub(crate) trait ScratchMemory: Default {
    /// The blocks that it has.
    fn blocks(&self) -> Result<Vec<Arc<Resource>>>;
    /// The arena's range, if `bytes` more should go there and not into a new block.
    fn range_for(&self, bytes: usize) -> Result<Option<Arc<ArenaRange>>>;
    fn add_block(&mut self, device: Device, bytes: usize) -> Result<Arc<Resource>>;
    /// Lets go of the blocks that growing has made useless.
    fn shed(&self);
}

/// With no arena, a graph gets one of its own when it first needs memory.
impl ScratchMemory for Option<Arena> {
    fn blocks(&self) -> Result<Vec<Arc<Resource>>> {
        self.as_ref().map_or(Ok(Vec::new()), Arena::blocks)
    }

    fn range_for(&self, bytes: usize) -> Result<Option<Arc<ArenaRange>>> {
        self.as_ref()
            .map_or(Ok(None), |arena| arena.range_for(bytes))
    }

    fn add_block(&mut self, device: Device, bytes: usize) -> Result<Arc<Resource>> {
        let arena = match self {
            Some(arena) => arena,
            None => self.insert(Arena::for_one_graph(device.pool()?)),
        };
        arena.add_block(bytes)
    }

    fn shed(&self) {
        if let Some(arena) = self {
            arena.shed();
        }
    }
}

/// The part of an arena that holds a plan's scratch.
#[derive(Clone, Default)]
pub(crate) struct ArenaShare {
    pub(crate) blocks: Vec<Arc<Resource>>,
    lease: Option<Arc<Lease>>,
}

impl ArenaShare {
    /// How each launch uses it.
    pub(crate) fn uses(&self) -> impl Iterator<Item = SharedUse<'_>> + Clone {
        let blocks = self.blocks.iter().map(SharedUse::writing);
        blocks.chain(self.lease.as_deref().map(Lease::as_use))
    }

    pub(crate) fn bytes(&self) -> usize {
        let in_blocks: usize = self.blocks.iter().map(|block| block.bytes).sum();
        in_blocks + self.lease.as_ref().map_or(0, |lease| lease.span.len())
    }

    pub(crate) fn overlaps(&self, slot: u32, span: Span) -> bool {
        self.uses()
            .any(|own| own.resource.slot == slot && own.span.overlaps(span))
    }

    /// Whether the share keeps memory behind these addresses.
    pub(crate) fn holds(&self, addresses: Span) -> bool {
        let blocks = self
            .blocks
            .iter()
            .map(|block| Span::new(block.address, block.bytes));
        let leased = self.lease.as_deref().map(Lease::addresses);
        blocks.chain(leased).any(|own| own.contains(addresses))
    }
}

/// Where each temporary lies.
#[derive(Default)]
pub(crate) struct AddressMap<M> {
    memory: M,
    grew: bool,
    /// A block for each segment but the open one, or `None` if it was given back unused.
    blocks: Vec<Option<Arc<Resource>>>,
    /// Where the open segment lies or will lie, once that is known to be no block.
    range: Option<Arc<ArenaRange>>,
    lease: Option<Lease>,
    /// Empty until the first temporary is placed.
    segments: Vec<Segment>,
    /// By slot, where the bytes end that children use. Their scratch is not ours to overlap.
    avoided: HashMap<u32, usize>,
    ranges: Vec<Option<SegmentRange>>,
    /// Where an earlier planning put each temporary, in the same segments.
    earlier: Vec<Option<SegmentRange>>,
    /// The sum of the segments' tops.
    used: usize,
    /// The temporaries whose addresses have yet to be written into the plan.
    unassigned: Vec<(u32, SegmentRange)>,
}

impl<M: ScratchMemory> AddressMap<M> {
    /// The memory of the `previous` layout is tried before the rest of `memory`.
    pub(crate) fn new(memory: M, previous: &ScratchLayout) -> Self {
        Self {
            memory,
            blocks: previous.memory.blocks.iter().cloned().map(Some).collect(),
            range: previous
                .memory
                .lease
                .as_ref()
                .map(|lease| lease.range.clone()),
            earlier: previous.ranges.clone(),
            ..Self::default()
        }
    }

    pub(crate) fn leased_range(&self) -> Option<Arc<Resource>> {
        (self.lease.as_ref()).map(|lease| lease.range.resource.clone())
    }

    pub(crate) fn range(&self, scratch: u32) -> Option<SegmentRange> {
        *self.ranges.get(scratch as usize)?
    }

    /// Keeps out of the memory among a child's arguments.
    pub(crate) fn avoid(&mut self, child: &[Arg<'_>]) -> Result<()> {
        for one in child.iter().filter_map(Arg::as_use) {
            let end = self.avoided.entry(one.resource.slot).or_default();
            *end = one.span.end.max(*end);
        }
        self.close_avoided()
    }

    /// Where the bytes of `resource` end that children use.
    fn avoided_end(&self, resource: &Resource) -> usize {
        self.avoided.get(&resource.slot).copied().unwrap_or(0)
    }

    fn close_avoided(&mut self) -> Result<()> {
        let mut clash = (self.lease.as_ref())
            .is_some_and(|own| self.avoided_end(&own.range.resource) > own.span.start);
        for (block, segment) in self.blocks.iter().zip(&mut self.segments) {
            if block
                .as_ref()
                .is_some_and(|block| self.avoided.contains_key(&block.slot))
            {
                clash |= segment.top > 0;
                segment.capacity = segment.top;
            }
        }
        if clash {
            bail!(
                Unsupported,
                "the child's scratch lies in a part of the arena that its parent already uses; give the child an arena of its own"
            );
        }
        Ok(())
    }

    /// Makes sure that there are segments, of which the last is open.
    pub(crate) fn open(&mut self) -> Result<()> {
        let unused = |capacity| Segment { capacity, top: 0 };
        if self.segments.is_empty() {
            let known: HashSet<_> = self
                .blocks
                .iter()
                .flatten()
                .map(|block| block.slot)
                .collect();
            let mut others = self.memory.blocks()?;
            // A block that came before a preferred range could take a temporary that lay in the range.
            others.retain(|block| self.range.is_none() && !known.contains(&block.slot));
            self.blocks.extend(others.into_iter().map(Some));
            let sizes = self.blocks.iter().flatten().map(|block| block.bytes);
            self.segments.extend(sizes.map(unused));
            self.close_avoided()?;
        }
        if self.segments.len() == self.blocks.len() {
            self.segments.push(unused(OPEN));
        }
        Ok(())
    }

    pub(crate) fn segments(&self) -> &[Segment] {
        &self.segments
    }

    pub(crate) fn used(&self) -> usize {
        self.used
    }

    /// The size of the range for a temporary of so many `bytes`. One that has grown a little since the earlier
    /// planning is likely to go on. If `generous`, it gets an eighth more, so that patches will do for a while.
    pub(crate) fn room_for(&self, scratch: u32, bytes: usize, generous: bool) -> usize {
        let [least, most] = [bytes, bytes + bytes / 8].map(|size| size.next_multiple_of(ALIGNMENT));
        let earlier = self.earlier.get(scratch as usize).copied().flatten();
        match earlier.filter(|_| generous).map(|range| range.span.len()) {
            Some(room) if (least..=most).contains(&room) => room,
            Some(room) if (least / 2..least).contains(&room) => most,
            _ => least,
        }
    }

    pub(crate) fn earlier_range(&mut self, scratch: u32) -> Result<Option<SegmentRange>> {
        self.open()?;
        Ok(self.earlier.get(scratch as usize).copied().flatten())
    }

    pub(crate) fn set_range(&mut self, scratch: u32, range: SegmentRange) {
        let growth = range.growth(&self.segments);
        self.segments[range.segment].top += growth;
        self.used += growth;
        self.ranges
            .resize(self.ranges.len().max(scratch as usize + 1), None);
        self.ranges[scratch as usize] = Some(range);
        self.unassigned.push((scratch, range));
    }

    /// Makes all its memory unused again. The ranges so far become the earlier ones.
    pub(crate) fn start_again(&mut self) {
        (self.earlier, self.used) = (mem::take(&mut self.ranges), 0);
        self.unassigned.clear();
        for segment in &mut self.segments {
            segment.top = 0;
        }
    }

    /// Backs the open segment with memory, and writes the new addresses into `plan`. After an error it can
    /// be called again.
    pub(crate) fn assign(&mut self, plan: &mut Plan) -> Result<()> {
        match self.back_open_segment(plan.device) {
            Err(error)
                if error.kind() == ErrorKind::OutOfMemory && self.give_back_unused_blocks() =>
            {
                self.back_open_segment(plan.device)
            }
            result => result,
        }
        .map_err(|error| error.context("the graph's scratch"))?;
        let addresses = &mut plan.layout.addresses;
        addresses.resize(plan.scratch.len(), 0);
        for (scratch, range) in self.unassigned.drain(..) {
            let start = match self.blocks.get(range.segment) {
                Some(block) => block.as_ref().map(|block| block.address),
                None => self.lease.as_ref().map(|lease| lease.addresses().start),
            };
            addresses[scratch as usize] =
                start.expect("a segment in use has memory") + range.span.start;
        }
        Ok(())
    }

    fn back_open_segment(&mut self, device: Device) -> Result<()> {
        let open = self.blocks.len();
        let bytes = self.segments.get(open).map_or(0, |segment| segment.top);
        if bytes <= self.lease.as_ref().map_or(0, |lease| lease.span.len()) {
            return Ok(());
        }
        if self.range.is_none() {
            self.range = self.memory.range_for(bytes)?;
        }
        if let Some(range) = &self.range {
            // No child that comes later may reach higher, so a longer lease starts where the last one did.
            let start = self.avoided_end(&range.resource);
            self.lease = Some(range.lease(Span::new(start, bytes))?);
        } else {
            self.blocks
                .push(Some(self.memory.add_block(device, bytes)?));
            self.segments[open].capacity = bytes;
        }
        self.grew = true;
        Ok(())
    }

    /// Stops holding the blocks that have no scratch of ours, and says whether there were any.
    fn give_back_unused_blocks(&mut self) -> bool {
        let mut any = false;
        for (block, segment) in self.blocks.iter_mut().zip(&mut self.segments) {
            if segment.top == 0 {
                any |= block.take().is_some();
                segment.capacity = 0;
            }
        }
        any
    }

    /// Gives `layout` the memory that holds some scratch, and lets go of the rest.
    pub(crate) fn hand_over(&mut self, layout: &mut ScratchLayout) {
        let (mut blocks, mut renumbered) = (Vec::new(), Vec::new());
        for (block, segment) in self.blocks.drain(..).zip(&self.segments) {
            renumbered.push(blocks.len());
            blocks.extend(block.filter(|_| segment.top > 0));
        }
        renumbered.push(blocks.len());
        layout.ranges = mem::take(&mut self.ranges);
        for range in layout.ranges.iter_mut().flatten() {
            range.segment = renumbered[range.segment];
        }
        if self.grew {
            self.memory.shed();
        }
        layout.memory = ArenaShare {
            blocks,
            lease: self.lease.take().map(Arc::new),
        };
    }
}
