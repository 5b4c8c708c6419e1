//! Free blocks, filed by size.

use std::collections::VecDeque;

use crate::device::Block;

const SMALLEST: usize = 512;
/// Sizes are rounded to one of this many steps between powers of two, wasting at most an eighth.
const STEPS: usize = 8;
/// Large sizes are rounded no further than the driver does.
const PAGE: usize = 2 << 20;
/// How many blocks of a size one request looks at.
const LOOKS: usize = 8;

/// The size of the block that serves `bytes`.
pub(super) fn capacity_for(bytes: usize) -> usize {
    let step = (1 << bytes.max(1).ilog2()) / STEPS;
    bytes.next_multiple_of(step.clamp(SMALLEST, PAGE))
}

#[inline]
fn bin_of(bytes: usize) -> usize {
    let last = bytes.saturating_sub(1);
    let shift = (last | (SMALLEST * STEPS)).ilog2() - STEPS.ilog2();
    (shift - SMALLEST.ilog2()) as usize * STEPS + (last >> shift)
}

#[derive(Default)]
pub(super) struct FreeList {
    /// Each from oldest to newest.
    bins: Vec<VecDeque<(u64, Block)>>,
    clock: u64,
    pub(super) blocks: usize,
    pub(super) bytes: usize,
}

impl FreeList {
    #[inline]
    pub(super) fn put(&mut self, block: Block) {
        let bin = bin_of(block.capacity);
        if self.bins.len() <= bin {
            self.bins.resize_with(bin + 1, VecDeque::new);
        }
        self.clock += 1;
        self.blocks += 1;
        self.bytes += block.capacity;
        self.bins[bin].push_back((self.clock, block));
    }

    /// A recently freed block for `bytes` that `suits`.
    #[inline]
    pub(super) fn take_newest(
        &mut self,
        bytes: usize,
        suits: impl Fn(&Block) -> bool,
    ) -> Option<Block> {
        let bin = bin_of(bytes);
        let blocks = self.bins.get(bin)?;
        let at = (blocks.len().saturating_sub(LOOKS)..blocks.len())
            .rfind(|&at| blocks[at].1.capacity >= bytes && suits(&blocks[at].1))?;
        self.remove(bin, at)
    }

    /// The block for `bytes` whose work is likeliest to have finished.
    pub(super) fn take_oldest(&mut self, bytes: usize) -> Option<Block> {
        let bin = bin_of(bytes);
        let mut nearest = self.bins.get(bin)?.iter().take(LOOKS);
        let at = nearest.position(|(_, block)| block.capacity >= bytes)?;
        self.remove(bin, at)
    }

    /// Takes out the blocks unused for longest until at most `bytes` are left.
    #[inline]
    pub(super) fn shrink_to(&mut self, bytes: usize) -> Vec<Block> {
        let mut evicted = Vec::new();
        while self.bytes > bytes {
            let bins = self.bins.iter().enumerate();
            let fronts = bins.filter_map(|(bin, blocks)| Some((blocks.front()?.0, bin)));
            let Some((_, bin)) = fronts.min() else { break };
            evicted.extend(self.remove(bin, 0));
        }
        evicted
    }

    #[inline]
    fn remove(&mut self, bin: usize, at: usize) -> Option<Block> {
        let blocks = &mut self.bins[bin];
        let (_, block) = if at + 1 == blocks.len() {
            blocks.pop_back()
        } else {
            blocks.remove(at)
        }?;
        self.blocks -= 1;
        self.bytes -= block.capacity;
        Some(block)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_block_is_filed_where_its_request_looks(bits in 0..45u32, seed in any::<usize>()) {
            let bytes = seed % (1 << bits) + 1;
            let capacity = capacity_for(bytes);
            prop_assert!(capacity >= bytes && capacity - bytes < (bytes / STEPS).clamp(SMALLEST, PAGE));
            prop_assert_eq!(bin_of(capacity), bin_of(bytes));
            prop_assert!(bin_of(2 * capacity) > bin_of(capacity));
        }
    }

    #[test]
    fn each_step_in_size_has_the_next_bin() {
        let capacities = std::iter::successors(Some(SMALLEST), |last| Some(capacity_for(last + 1)));
        for (bin, capacity) in capacities
            .take_while(|&capacity| capacity <= STEPS * PAGE)
            .enumerate()
        {
            assert_eq!(bin_of(capacity), bin, "{capacity}");
        }
    }
}
