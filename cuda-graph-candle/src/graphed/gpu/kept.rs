//! One function's graphs, which stay within a number and a number of bytes.

use std::hash::Hash;
use std::time::Duration;

use cuda_graph::{Arena, Device};
use lru::LruCache;

use super::build::Built;
use super::tensors::Signature;
use super::writes::Writes;
use crate::hooks::Needs;
use crate::{Options, Stats};

/// A graph's function is traced again after so many launches, and from then on after four times as many each time.
const FIRST_RECHECK: u64 = 8;

/// What is known of the calls that a graph replays.
pub(super) struct Facts {
    /// A number that no other graph of the wrapper's ever has.
    pub(super) number: u64,
    pub(super) digest: u64,
    pub(super) needs: Needs,
    pub(super) outputs: Signature,
    pub(super) writes: Writes,
    /// The least time that the host has taken to issue this work kernel by kernel.
    pub(super) host_time: Duration,
    /// How many graphs these shapes have lost before this one.
    pub(super) losses: u32,
}

/// A graph, with what is known of its calls and how it has been used.
pub(super) struct Kept {
    pub(super) built: Built,
    pub(super) facts: Facts,
    pub(super) launches: u64,
    next_recheck: u64,
    /// The number of the wrapper's call that last used the graph.
    last_call: u64,
}

impl Kept {
    /// Whether this call is to run the function, to see that it still does the same.
    pub(super) fn take_recheck(&mut self) -> bool {
        let is_due = self.launches >= self.next_recheck;
        if is_due {
            self.next_recheck *= 4;
        }
        is_due
    }
}

/// How often shapes with no graph have come lately.
#[derive(Clone, Copy, Default)]
pub(super) struct Demand {
    since_call: u64,
    calls: u32,
}

pub(super) struct KeptGraphs<K> {
    graphs: LruCache<K, Kept>,
    /// The temporaries of all the graphs.
    pub(super) arena: Arena,
    capacity: usize,
    memory_limit: usize,
    /// The sum of the graphs' own bytes.
    own_bytes: usize,
    /// Whether the last graph fitted only by evicting another.
    is_out_of_bytes: bool,
    /// The number of graphs that threads are making.
    pub(super) building: usize,
    calls: u64,
}

impl<K: Hash + Eq> KeptGraphs<K> {
    pub(super) fn new(device: Device, options: &Options) -> cuda_graph::Result<Self> {
        Ok(Self {
            graphs: LruCache::unbounded(),
            arena: Arena::new(device.pool()?),
            capacity: options.capacity,
            memory_limit: options.memory_limit,
            own_bytes: 0,
            is_out_of_bytes: false,
            building: 0,
            calls: 0,
        })
    }

    pub(super) fn len(&self) -> usize {
        self.graphs.len()
    }

    pub(super) fn bytes(&self) -> usize {
        self.own_bytes + self.arena.bytes()
    }

    /// Counts a call, and gives its graph.
    pub(super) fn for_call(&mut self, key: &K) -> Option<&mut Kept> {
        self.calls += 1;
        let kept = self.graphs.get_mut(key)?;
        kept.last_call = self.calls;
        Some(kept)
    }

    pub(super) fn peek(&mut self, key: &K) -> Option<&mut Kept> {
        self.graphs.peek_mut(key)
    }

    /// Whether shapes that are ready for a graph should get one.
    ///
    /// Making a graph costs many calls' time. So when there is no room, the shapes must first come often while the graph
    /// that they would evict is not used at all. Traffic with more shapes than room then evicts next to nothing.
    pub(super) fn admits(&self, demand: &mut Demand) -> bool {
        const CALLS_TO_EVICT: u32 = 16;
        if self.len() + self.building < self.capacity && !self.is_out_of_bytes {
            return true;
        }
        let Some((_, oldest)) = self.graphs.peek_lru() else {
            return self.building == 0;
        };
        if oldest.last_call >= demand.since_call {
            *demand = Demand {
                since_call: self.calls,
                calls: 0,
            };
        }
        demand.calls += 1;
        demand.calls >= CALLS_TO_EVICT
    }

    /// Evicts others to make room. If the graph would not fit even alone, the error is the bytes that it needs.
    pub(super) fn insert(
        &mut self,
        key: K,
        built: Built,
        facts: Facts,
        stats: &mut Stats,
    ) -> Result<(), usize> {
        // The arena was within the limit before, so only this graph can have made it too large.
        let alone = built.frozen.own_bytes() + self.arena.bytes();
        if alone > self.memory_limit {
            drop(built);
            self.give_back();
            return Err(alone);
        }
        self.own_bytes += built.frozen.own_bytes();
        let kept = Kept {
            built,
            facts,
            launches: 0,
            next_recheck: FIRST_RECHECK,
            last_call: self.calls,
        };
        self.graphs.put(key, kept);
        stats.captures += 1;
        self.is_out_of_bytes = self.bytes() > self.memory_limit;
        while self.len() > self.capacity || self.bytes() > self.memory_limit {
            let Some((_, evicted)) = self.graphs.pop_lru() else {
                break;
            };
            self.own_bytes -= evicted.built.frozen.own_bytes();
            stats.evictions += 1;
        }
        Ok(())
    }

    /// Puts a better graph in the place of the one with this `number`, if that is still kept and the better one fits.
    pub(super) fn replace(&mut self, key: &K, number: u64, built: Built) {
        let arena_bytes = self.arena.bytes();
        let Some(kept) = self
            .graphs
            .peek_mut(key)
            .filter(|kept| kept.facts.number == number)
        else {
            return;
        };
        let own_bytes = self.own_bytes - kept.built.frozen.own_bytes() + built.frozen.own_bytes();
        if own_bytes + arena_bytes <= self.memory_limit {
            self.own_bytes = own_bytes;
            kept.built = built;
        }
    }

    pub(super) fn remove(&mut self, key: &K) {
        if let Some(kept) = self.graphs.pop(key) {
            self.own_bytes -= kept.built.frozen.own_bytes();
            self.is_out_of_bytes = false;
        }
    }

    /// The graphs, from the most recently used on.
    pub(super) fn iter(&self) -> impl Iterator<Item = (&K, &Kept)> {
        self.graphs.iter()
    }

    /// Drops every graph. The caller has waited for their launches.
    pub(super) fn clear(&mut self) {
        if self.graphs.is_empty() && self.bytes() == 0 {
            return;
        }
        self.graphs.clear();
        self.own_bytes = 0;
        self.is_out_of_bytes = false;
        self.give_back();
    }

    /// Frees the memory of the graphs that have gone, which the arena and the core's pool would otherwise keep.
    pub(super) fn give_back(&self) {
        if let Err(error) = self.arena.device().trim() {
            log::warn!("the memory of a candle function's graphs could not be given back: {error}");
        }
    }
}
