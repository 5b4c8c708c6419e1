//! Giving a recording's scratch addresses in an arena.
//!
//! What fits in none of the arena's blocks goes into an open segment of no fixed size. That becomes
//! a block only when addresses are needed, so a whole recording usually grows the arena just once.

use std::collections::HashSet;
use std::sync::Arc;

use super::plan::Layout;
use crate::device::{Device, Resource};
use crate::error::{Result, bail};
use crate::memory::{ALIGNMENT, Arena, Arg};
use crate::track::{Holes, Segment, Spot};

const OPEN: usize = isize::MAX as usize;

pub(super) struct Placement {
    device: Device,
    arena: Option<Arena>,
    /// Whether the arena's blocks have been added.
    started: bool,
    grew: bool,
    /// One for each segment but the open one.
    blocks: Vec<Arc<Resource>>,
    segments: Vec<Segment>,
    /// The slots that children use. Their scratch is not ours to overlap.
    avoided: HashSet<u32>,
    spots: Vec<Option<Spot>>,
    unsettled: Vec<(u32, Spot)>,
}

impl Placement {
    /// `first` are tried before the arena's other blocks.
    pub(super) fn new(device: Device, arena: Option<Arena>, first: Vec<Arc<Resource>>) -> Self {
        Self {
            device,
            arena,
            started: false,
            grew: false,
            blocks: first,
            segments: Vec::new(),
            avoided: HashSet::new(),
            spots: Vec::new(),
            unsettled: Vec::new(),
        }
    }

    pub(super) fn spot(&self, index: u32) -> Option<Spot> {
        *self.spots.get(index as usize)?
    }

    pub(super) fn avoid(&mut self, child: &[Arg<'_>]) -> Result<()> {
        self.avoided.extend(
            child
                .iter()
                .filter_map(Arg::as_use)
                .map(|one| one.resource.slot),
        );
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

    /// Finds a spot for scratch that has none, in holes whose users are all `over` or in new memory.
    pub(super) fn place(
        &mut self,
        index: u32,
        bytes: usize,
        holes: &mut Holes,
        over: impl Fn(u32) -> bool,
    ) -> Result<()> {
        if bytes == 0 || self.spot(index).is_some() {
            return Ok(());
        }
        if !std::mem::replace(&mut self.started, true) {
            let known: HashSet<u32> = self.blocks.iter().map(|block| block.slot).collect();
            self.blocks.extend(
                self.arena
                    .iter()
                    .flat_map(Arena::blocks)
                    .filter(|block| !known.contains(&block.slot)),
            );
            self.segments
                .extend(self.blocks.iter().map(|block| Segment {
                    capacity: block.bytes,
                    top: 0,
                }));
            self.close_avoided()?;
        }
        if self.segments.len() == self.blocks.len() {
            self.segments.push(Segment {
                capacity: OPEN,
                top: 0,
            });
        }
        let Some(spot) = holes.take(&mut self.segments, bytes.next_multiple_of(ALIGNMENT), over)
        else {
            bail!(OutOfMemory, "the size of the graph's scratch overflows");
        };
        self.spots
            .resize(self.spots.len().max(index as usize + 1), None);
        self.spots[index as usize] = Some(spot);
        self.unsettled.push((index, spot));
        Ok(())
    }

    /// Backs the open segment with memory, and writes down the addresses of new spots.
    pub(super) fn settle(&mut self, layout: &mut Layout, count: usize) -> Result<()> {
        layout.addresses.resize(count, 0);
        if self.unsettled.is_empty() {
            return Ok(());
        }
        if let Some(open) = self
            .segments
            .get_mut(self.blocks.len())
            .filter(|open| open.top > 0)
        {
            let arena = match &self.arena {
                Some(arena) => arena,
                None => self.arena.insert(Arena::new(self.device.pool()?)),
            };
            self.blocks.push(
                arena
                    .grow(open.top)
                    .map_err(|error| error.context("the graph's scratch"))?,
            );
            open.capacity = open.top;
            self.grew = true;
        }
        for (index, spot) in self.unsettled.drain(..) {
            layout.addresses[index as usize] = self.blocks[spot.segment].address + spot.span.start;
        }
        Ok(())
    }

    /// The blocks that hold some scratch.
    pub(super) fn into_used_blocks(self) -> Vec<Arc<Resource>> {
        let used = self
            .blocks
            .into_iter()
            .zip(self.segments)
            .filter(|(_, segment)| segment.top > 0)
            .map(|(block, _)| block)
            .collect();
        self.arena
            .iter()
            .filter(|_| self.grew)
            .for_each(Arena::shed);
        used
    }
}
