//! Which addresses each tensor gets. This is plain data, with no CUDA call.
//!
//! A step should get the same addresses as the step before it, since every address that moves costs a patch, and a
//! matrix product must then be captured anew. Three rules see to that:
//!
//! - A block takes the lowest address that fits.
//! - Small blocks are rounded up to a power of two, and each size has a *pool* of its own. So a tensor that grows a
//!   little with each token seldom moves, and then moves only others of its size.
//! - Blocks that will outlive the call, such as a decoder's cache, are kept apart from its temporaries.

use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::hooks::Address;

/// The size of the smallest blocks. It is also every block's alignment, as it is for the driver's allocations.
pub(in crate::hooks) const SMALLEST: usize = 256;

/// Larger blocks share one pool, in which neighbours that are free merge.
const LARGEST_POWER: usize = 1 << 20;

/// A pool grows by a quarter of its size, within these bounds, or else by the block that it needs.
const SEGMENT_BYTES: Range<usize> = 128 << 10..128 << 20;

/// A segment goes back to the driver once so many calls in a row have left it empty, unless its pool is small.
const IDLE_CALLS: u64 = 32;
const SMALL_POOL: usize = 2 << 20;

/// How long a block is expected to live.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::hooks) enum Life {
    Call,
    Longer,
    /// Memory that a call lends to a library. It has pools of its own, so that it comes back at the same address.
    Library,
}

/// What is asked of the heap for one tensor.
#[derive(Clone, Copy, Debug)]
pub(in crate::hooks) struct Request {
    pool: PoolKey,
    /// It includes a gap, so that a pointer to the end of one tensor is never the start of another.
    bytes: usize,
    /// The size that was asked for.
    len: usize,
}

/// The size of a pool's blocks, or 0 if they vary.
type PoolKey = (usize, Life);

impl Request {
    pub(in crate::hooks) fn new(bytes: usize, life: Life) -> Self {
        let power = bytes.max(SMALLEST).next_power_of_two();
        let (pool, rounded) = if power <= LARGEST_POWER {
            (power, power)
        } else {
            (0, bytes.next_multiple_of(power / 16))
        };
        Self {
            pool: (pool, life),
            bytes: rounded + SMALLEST,
            len: bytes,
        }
    }
}

/// One allocation from the driver, which a pool cuts into blocks.
struct Segment {
    addresses: Range<Address>,
    /// The free ranges, from the highest to the lowest, since the lowest come and go the most.
    holes: Vec<Range<Address>>,
    blocks: usize,
    /// The last call during or after which a block was taken from it or given back.
    last_call: u64,
}

#[derive(Default)]
pub(super) struct Blocks {
    pools: FxHashMap<PoolKey, Vec<Segment>>,
    live: FxHashMap<Address, Request>,
    call: u64,
    /// The size of all the segments.
    pub(super) bytes: usize,
}

impl Blocks {
    pub(super) fn begin_call(&mut self) {
        self.call += 1;
    }

    /// Gives `None` if the request's pool needs another segment.
    pub(super) fn allocate(&mut self, request: Request) -> Option<Address> {
        let mut segments = self.pools.get_mut(&request.pool)?.iter_mut();
        let address = segments.find_map(|segment| segment.take(request.bytes, self.call))?;
        self.live.insert(address, request);
        Some(address)
    }

    /// Whether `address` is the start of a block, and if so whether that is one of the [`SMALLEST`].
    pub(super) fn is_smallest(&self, address: Address) -> Option<bool> {
        Some(self.live.get(&address)?.pool.0 == SMALLEST)
    }

    /// The tensor that `address` lies in, or at the end of.
    pub(super) fn around(&self, address: Address) -> Option<Range<Address>> {
        let range = |(&start, request): (&Address, &Request)| start..start + request.len as Address;
        let at_start = self.live.get_key_value(&address).map(range);
        at_start.or_else(|| {
            self.live
                .iter()
                .map(range)
                .find(|block| (block.start..=block.end).contains(&address))
        })
    }

    /// The size of the segments that hold no block.
    pub(super) fn spare_bytes(&self) -> usize {
        let segments = self.pools.values().flatten();
        segments
            .filter(|segment| segment.blocks == 0)
            .map(Segment::len)
            .sum()
    }

    pub(super) fn free(&mut self, address: Address) {
        if let Some(request) = self.live.remove(&address)
            && let Some(pool) = self.pools.get_mut(&request.pool)
            && let Some(segment) = pool.iter_mut().find(|one| one.addresses.contains(&address))
        {
            segment.give_back(address, request.bytes);
            segment.last_call = self.call;
        }
    }

    /// The size that the next segment of the request's pool should have, and the size that would do.
    pub(super) fn segment_sizes(&self, request: Request) -> [usize; 2] {
        let quarter = self
            .pools
            .get(&request.pool)
            .map_or(0, |pool| bytes_of(pool) / 4);
        let blocks = quarter.clamp(SEGMENT_BYTES.start, SEGMENT_BYTES.end) / request.bytes;
        [blocks.max(1) * request.bytes, request.bytes]
    }

    pub(super) fn add_segment(&mut self, request: Request, start: Address, bytes: usize) {
        let addresses = start..start + bytes as Address;
        self.bytes += bytes;
        self.pools.entry(request.pool).or_default().push(Segment {
            holes: vec![addresses.clone()],
            addresses,
            blocks: 0,
            last_call: self.call,
        });
    }

    /// Removes the segments that hold no block and that none of the last so many `calls` has used. Gives their starts.
    pub(super) fn remove_idle(&mut self, calls: u64) -> Vec<Address> {
        let now = self.call;
        self.remove_empty(|_, segment| now - segment.last_call >= calls)
    }

    /// The same at the end of a call. A small pool stays whole, since its blocks would come back at other addresses.
    pub(super) fn remove_long_idle(&mut self) -> Vec<Address> {
        let is_large = |(_, pool): &(_, &Vec<Segment>)| bytes_of(pool) > SMALL_POOL;
        let large = Vec::from_iter(self.pools.iter().filter(is_large).map(|(&key, _)| key));
        let now = self.call;
        self.remove_empty(|pool, segment| {
            now - segment.last_call >= IDLE_CALLS && large.contains(&pool)
        })
    }

    /// The same before the pool of large blocks grows for `request`. The new segment replaces that pool's empty ones,
    /// which are too small, and the other pool's idle ones.
    pub(super) fn remove_outgrown(&mut self, request: Request) -> Vec<Address> {
        let now = self.call;
        self.remove_empty(|pool, segment| {
            let are_large = pool.0 == 0 && request.pool.0 == 0;
            are_large && (pool == request.pool || now - segment.last_call >= 2)
        })
    }

    fn remove_empty(&mut self, is_chosen: impl Fn(PoolKey, &Segment) -> bool) -> Vec<Address> {
        let mut starts = Vec::new();
        for (&pool, segments) in &mut self.pools {
            for segment in segments.extract_if(.., |one| one.blocks == 0 && is_chosen(pool, one)) {
                self.bytes -= segment.len();
                starts.push(segment.addresses.start);
            }
        }
        starts
    }
}

fn bytes_of(pool: &[Segment]) -> usize {
    pool.iter().map(Segment::len).sum()
}

impl Segment {
    fn len(&self) -> usize {
        (self.addresses.end - self.addresses.start) as usize
    }

    fn take(&mut self, bytes: usize, call: u64) -> Option<Address> {
        let fits = |hole: &Range<Address>| hole.end - hole.start >= bytes as Address;
        let at = self.holes.iter().rposition(fits)?;
        let start = self.holes[at].start;
        self.holes[at].start += bytes as Address;
        if self.holes[at].is_empty() {
            self.holes.remove(at);
        }
        self.blocks += 1;
        self.last_call = call;
        Some(start)
    }

    fn give_back(&mut self, start: Address, bytes: usize) {
        let mut freed = start..start + bytes as Address;
        let at = self.holes.partition_point(|hole| hole.start > freed.end);
        if self
            .holes
            .get(at)
            .is_some_and(|above| above.start == freed.end)
        {
            freed.end = self.holes.remove(at).end;
        }
        match self.holes.get_mut(at) {
            Some(below) if below.end == start => below.end = freed.end,
            _ => self.holes.insert(at, freed),
        }
        self.blocks -= 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Blocks whose segments lie at rising addresses that are never used again.
    #[derive(Default)]
    struct Model {
        blocks: Blocks,
        top: Address,
    }

    impl Model {
        fn allocate(&mut self, bytes: usize, life: Life) -> Address {
            let request = Request::new(bytes, life);
            self.blocks.allocate(request).unwrap_or_else(|| {
                self.blocks.remove_outgrown(request);
                let [bytes, _] = self.blocks.segment_sizes(request);
                self.blocks.add_segment(request, self.top, bytes);
                self.top += bytes as Address;
                self.blocks.allocate(request).unwrap()
            })
        }
    }

    #[test]
    fn live_blocks_never_touch_and_all_memory_comes_back() {
        let (mut random, mut model) = (fastrand::Rng::with_seed(1), Model::default());
        let mut live: Vec<Range<Address>> = Vec::new();
        for _ in 0..20_000 {
            if live.len() > random.usize(..200) {
                let block = live.swap_remove(random.usize(..live.len()));
                model.blocks.free(block.start);
                continue;
            }
            let most = 1 << random.u32(..26);
            let bytes = random.usize(..=most);
            let start = model.allocate(bytes, random.choice([Life::Call, Life::Longer]).unwrap());
            let end = start + bytes as Address;
            assert_eq!(start % SMALLEST as Address, 0);
            assert!(
                live.iter()
                    .all(|other| end < other.start || other.end < start)
            );
            live.push(start..end);
        }
        for block in live {
            model.blocks.free(block.start);
        }
        let mut segments = model.blocks.pools.values().flatten();
        assert!(segments.all(|segment| segment.holes.len() == 1));
        model.blocks.remove_idle(0);
        assert_eq!(model.blocks.bytes, 0);
    }

    #[test]
    fn a_growing_cache_holds_little_more_than_it_needs_and_moves_no_temporary() {
        let (mut model, mut cache) = (Model::default(), [None; 56]);
        let mut temporaries = std::collections::BTreeSet::new();
        for tokens in 1..=8192 {
            model.blocks.begin_call();
            for layer in &mut cache {
                let temporary = model.allocate(4096, Life::Call);
                if let Some(old) = layer.replace(model.allocate(2048 * tokens, Life::Longer)) {
                    model.blocks.free(old);
                }
                model.blocks.free(temporary);
                temporaries.insert(temporary);
            }
            model.blocks.remove_long_idle();
            let needed = 56 * 2048 * tokens;
            let held = model.blocks.bytes;
            assert!(tokens < 600 || held < needed * 8 / 5, "{held} for {needed}");
        }
        assert_eq!(temporaries.len(), 1);
    }
}
