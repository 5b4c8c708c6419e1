//! Giving a recording's scratch addresses in an arena.
//!
//! What fits in none of the memory so far goes into an open segment of no fixed size. That gets memory only
//! when addresses are needed, so a whole recording usually grows the arena just once. If the memory is a new
//! block, the segment is closed at that size. If it is the arena's range, the segment can go on growing there.

use std::collections::{HashMap, HashSet};
use std::mem;
use std::sync::Arc;

use super::{ArenaPart, ArenaShare};
use crate::device::{Device, Resource};
use crate::error::{ErrorKind, Result, bail};
use crate::memory::{ALIGNMENT, Arena, ArenaRange, Eviction, Lease, ScratchNeed};
use crate::op::Arg;
use crate::plan::{Plan, ScratchLayout};
use crate::track::{Segment, SegmentRange, Span, count_steps};

/// The capacity of the open segment.
const OPEN: usize = isize::MAX as usize / 2;

/// A recording that has this many blocks, and goes on, takes ever larger ones.
const FEW_BLOCKS: usize = 8;

/// The range of each temporary, if it has one.
pub(crate) type Layout = Vec<Option<SegmentRange>>;

/// Where memory for scratch comes from.
pub(crate) trait ScratchMemory: Default {
    /// The blocks that the arena has.
    fn blocks(&self) -> Result<Vec<Arc<Resource>>>;
    /// How much more than its peak scratch may take by default, if memory is known to be short.
    fn slack(&self) -> Option<usize>;
    /// The arena's range, if `need` should go there and not into a new block.
    fn range_for(&mut self, device: Device, need: ScratchNeed) -> Result<Option<Arc<ArenaRange>>>;
    fn add_block(
        &mut self,
        device: Device,
        bytes: usize,
        eviction: Eviction,
    ) -> Result<Arc<Resource>>;
    /// Lets go of the blocks that growing has made useless.
    fn shed(&self);
}

/// With no arena, a graph gets one of its own when it first needs memory.
impl ScratchMemory for Option<Arena> {
    fn blocks(&self) -> Result<Vec<Arc<Resource>>> {
        self.as_ref().map_or(Ok(Vec::new()), Arena::blocks)
    }

    fn slack(&self) -> Option<usize> {
        self.as_ref()?.slack()
    }

    fn range_for(&mut self, device: Device, need: ScratchNeed) -> Result<Option<Arc<ArenaRange>>> {
        or_own(self, device)?.range_for(need)
    }

    fn add_block(
        &mut self,
        device: Device,
        bytes: usize,
        eviction: Eviction,
    ) -> Result<Arc<Resource>> {
        or_own(self, device)?.add_block(bytes, eviction)
    }

    fn shed(&self) {
        if let Some(arena) = self {
            arena.shed();
        }
    }
}

fn or_own(arena: &mut Option<Arena>, device: Device) -> Result<&Arena> {
    Ok(match arena {
        Some(arena) => arena,
        None => arena.insert(Arena::for_one_graph(device.pool()?)),
    })
}

/// How a planner asks for the memory of its layout.
#[derive(Clone, Copy)]
pub(crate) struct Claim {
    /// The most bytes that are live at once.
    pub(crate) peak: usize,
    /// Whether the user has asked for the memory beyond the peak, so that a pool's limit covers it.
    pub(crate) counts_gaps: bool,
    /// Whether the recording has ended.
    pub(crate) is_last: bool,
    pub(crate) eviction: Eviction,
}

/// The memory of one segment.
enum SegmentMemory {
    Block(Arc<Resource>),
    /// The arena's range, and the part of it that has been taken so far.
    Range(Arc<ArenaRange>, Option<Lease>),
    /// A block that was given back unused.
    Nothing,
}

/// Where each temporary lies.
#[derive(Default)]
pub(crate) struct AddressMap<M> {
    pub(crate) memory: M,
    grew: bool,
    /// The memory of each segment but the open one. At most one is a range.
    backing: Vec<SegmentMemory>,
    /// Empty until the first temporary is placed.
    segments: Vec<Segment>,
    /// By slot, where the bytes end that children use. Their scratch is not ours to overlap.
    avoided: HashMap<u32, usize>,
    ranges: Layout,
    /// Where an earlier planning put each temporary, in the same segments.
    earlier: Layout,
    /// The sum of the segments' tops.
    used: usize,
    /// The temporaries whose addresses have yet to be written into the plan.
    unassigned: Vec<(u32, SegmentRange)>,
}

impl<M: ScratchMemory> AddressMap<M> {
    /// The memory of the `previous` layout is tried before the rest of `memory`.
    pub(crate) fn new(memory: M, previous: &ScratchLayout) -> Self {
        let backing = previous.memory.0.iter().map(|part| match part {
            ArenaPart::Block(block) => SegmentMemory::Block(block.clone()),
            ArenaPart::Lease(lease) => SegmentMemory::Range(lease.range.clone(), None),
        });
        Self {
            memory,
            backing: backing.collect(),
            earlier: previous.ranges.clone(),
            ..Self::default()
        }
    }

    pub(crate) fn leased_range(&self) -> Option<Arc<Resource>> {
        self.backing.iter().find_map(|memory| match memory {
            SegmentMemory::Range(range, Some(_)) => Some(range.resource.clone()),
            _ => None,
        })
    }

    fn has_range(&self) -> bool {
        (self.backing.iter()).any(|memory| matches!(memory, SegmentMemory::Range(..)))
    }

    pub(crate) fn ranges(&self) -> &Layout {
        &self.ranges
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

    fn close_avoided(&mut self) -> Result<()> {
        let mut clash = false;
        for (memory, segment) in self.backing.iter().zip(&mut self.segments) {
            match memory {
                SegmentMemory::Block(block) if self.avoided.contains_key(&block.slot) => {
                    clash |= segment.top > 0;
                    segment.capacity = segment.top;
                }
                SegmentMemory::Range(range, lease) => {
                    let room = room_in(range, &self.avoided);
                    clash |= lease
                        .as_ref()
                        .is_some_and(|own| room.start > own.span.start);
                    segment.capacity = room.len();
                }
                _ => {}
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
            // A block that came before a preferred range could take a temporary that lay in the range.
            let mut others = self.memory.blocks()?;
            let known: HashSet<_> = self.blocks().map(|block| block.slot).collect();
            others.retain(|block| !self.has_range() && !known.contains(&block.slot));
            self.backing
                .extend(others.into_iter().map(SegmentMemory::Block));
            self.segments
                .extend(self.backing.iter().map(|memory| match memory {
                    SegmentMemory::Block(block) => unused(block.bytes),
                    _ => unused(0),
                }));
            self.close_avoided()?;
        }
        if self.segments.len() == self.backing.len() {
            self.segments.push(unused(OPEN));
        }
        Ok(())
    }

    fn blocks(&self) -> impl Iterator<Item = &Arc<Resource>> {
        self.backing.iter().filter_map(|memory| match memory {
            SegmentMemory::Block(block) => Some(block),
            _ => None,
        })
    }

    /// The bytes that `layout` needs beyond the blocks that there are.
    pub(crate) fn beyond_blocks(&self, layout: &Layout) -> usize {
        let mut tops = vec![0; self.segments.len()];
        for range in layout.iter().flatten() {
            if !matches!(
                self.backing.get(range.segment),
                Some(SegmentMemory::Block(_))
            ) {
                tops[range.segment] = range.span.end.max(tops[range.segment]);
            }
        }
        tops.into_iter().sum()
    }

    /// The bytes of `peak` that the blocks cannot hold.
    pub(crate) fn not_in_blocks(&self, peak: usize) -> usize {
        peak.saturating_sub(self.blocks().map(|block| block.bytes).sum())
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

    /// Returns the gap that this leaves below `range`, which nothing has used.
    pub(crate) fn set_range(&mut self, scratch: u32, range: SegmentRange) -> Option<SegmentRange> {
        let (growth, top) = (
            range.growth(&self.segments),
            self.segments[range.segment].top,
        );
        self.segments[range.segment].top += growth;
        self.used += growth;
        self.ranges
            .resize(self.ranges.len().max(scratch as usize + 1), None);
        self.ranges[scratch as usize] = Some(range);
        self.unassigned.push((scratch, range));
        let span = Span::new(top, range.span.start.checked_sub(top)?);
        (!span.is_empty()).then_some(SegmentRange { span, ..range })
    }

    /// Makes all the memory unused again. `layout` becomes the earlier one.
    pub(crate) fn start_again(&mut self, layout: Layout) {
        (self.earlier, self.used) = (layout, 0);
        self.ranges.clear();
        self.unassigned.clear();
        for segment in &mut self.segments {
            segment.top = 0;
        }
    }

    /// Puts memory behind all temporaries so far, and writes the new addresses into `plan`. After an error it can
    /// be called again.
    pub(crate) fn assign(&mut self, plan: &mut Plan, claim: Claim) -> Result<()> {
        match self.back_segments(plan.device, claim) {
            Err(error)
                if error.kind() == ErrorKind::OutOfMemory
                    && claim.eviction == Eviction::Allowed
                    && self.give_back_unused_blocks() =>
            {
                self.back_segments(plan.device, claim)
            }
            result => result,
        }
        .map_err(|error| error.context("the graph's scratch"))?;
        let addresses = &mut plan.layout.addresses;
        addresses.resize(plan.scratch.len(), 0);
        for (scratch, range) in self.unassigned.drain(..) {
            let start = match &self.backing[range.segment] {
                SegmentMemory::Block(block) => block.address,
                SegmentMemory::Range(_, Some(lease)) => lease.addresses().start,
                _ => unreachable!("a segment in use has memory"),
            };
            addresses[scratch as usize] = start + range.span.start;
        }
        plan.layout.leased_range = self.leased_range();
        Ok(())
    }

    fn back_segments(&mut self, device: Device, claim: Claim) -> Result<()> {
        count_steps(self.segments.len());
        if self
            .segments
            .get(self.backing.len())
            .is_some_and(|open| open.top > 0)
        {
            self.back_open_segment(device, claim)?;
        }
        let live = if claim.counts_gaps {
            usize::MAX
        } else {
            self.not_in_blocks(claim.peak)
        };
        for (memory, segment) in self.backing.iter_mut().zip(&self.segments) {
            if let SegmentMemory::Range(range, lease) = memory {
                // No child that comes later may reach higher, so a longer lease starts where the last one did.
                let span = Span::new(room_in(range, &self.avoided).start, segment.top);
                if span.is_empty() {
                    *lease = None;
                } else if !lease.as_ref().is_some_and(|lease| lease.is(span, live)) {
                    *lease = Some(range.lease(span, live, claim.eviction)?);
                    self.grew = true;
                }
            }
        }
        Ok(())
    }

    /// Makes the open segment a range or a block.
    fn back_open_segment(&mut self, device: Device, claim: Claim) -> Result<()> {
        let open = self.backing.len();
        let bytes = self.segments[open].top;
        let peak_so_far = (!claim.is_last).then_some(claim.peak);
        if !self.has_range()
            && let Some(range) = self
                .memory
                .range_for(device, ScratchNeed { bytes, peak_so_far })?
            && let room = room_in(&range, &self.avoided).len()
            && bytes <= room
        {
            self.segments[open].capacity = room;
            self.backing.push(SegmentMemory::Range(range, None));
            return Ok(());
        }
        let roomy = (self.used / 2).next_multiple_of(ALIGNMENT);
        let is_roomy = !claim.is_last && open >= FEW_BLOCKS && roomy > bytes;
        let block = is_roomy.then(|| self.memory.add_block(device, roomy, Eviction::Forbidden));
        let block = match block {
            Some(Err(error)) if error.kind() != ErrorKind::OutOfMemory => return Err(error),
            Some(Ok(block)) => block,
            _ => self.memory.add_block(device, bytes, claim.eviction)?,
        };
        (self.segments[open].capacity, self.grew) = (block.bytes, true);
        self.backing.push(SegmentMemory::Block(block));
        Ok(())
    }

    /// Stops holding the blocks that have no scratch of ours, and says whether there were any.
    fn give_back_unused_blocks(&mut self) -> bool {
        let mut any = false;
        for (memory, segment) in self.backing.iter_mut().zip(&mut self.segments) {
            if segment.top == 0 && matches!(memory, SegmentMemory::Block(_)) {
                (*memory, segment.capacity, any) = (SegmentMemory::Nothing, 0, true);
            }
        }
        any
    }

    /// Gives `layout` the memory that holds some scratch, and lets go of the rest.
    pub(crate) fn hand_over(&mut self, layout: &mut ScratchLayout) {
        let (mut parts, mut renumbered) = (Vec::new(), Vec::new());
        for (memory, segment) in self.backing.drain(..).zip(&self.segments) {
            renumbered.push(parts.len());
            match memory {
                SegmentMemory::Block(block) if segment.top > 0 => {
                    parts.push(ArenaPart::Block(block))
                }
                SegmentMemory::Range(_, Some(lease)) => parts.push(ArenaPart::Lease(lease.into())),
                _ => {}
            }
        }
        layout.ranges = mem::take(&mut self.ranges);
        for range in layout.ranges.iter_mut().flatten() {
            range.segment = renumbered[range.segment];
        }
        if self.grew {
            self.memory.shed();
        }
        layout.memory = ArenaShare(parts);
    }
}

/// The bytes of `range` above those that children use.
fn room_in(range: &ArenaRange, avoided: &HashMap<u32, usize>) -> Span {
    let (start, end) = (avoided.get(&range.resource.slot), range.resource.bytes);
    Span {
        start: start.copied().unwrap_or(0),
        end,
    }
}
