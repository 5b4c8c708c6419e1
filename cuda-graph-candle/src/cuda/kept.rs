//! [`KeptGraphs`].

use cuda_graph::{Arena, Device};
use lru::LruCache;

use super::Signature;
use super::replay::Replay;
use crate::{Options, Stats};

/// One function's graphs, which stay within a number and a number of bytes.
pub(super) struct KeptGraphs {
    device: Device,
    graphs: LruCache<Signature, Replay>,
    /// The temporaries of all the graphs, if those are imported.
    pub(super) arena: Option<Arena>,
    capacity: usize,
    memory_limit: usize,
}

impl KeptGraphs {
    pub(super) fn new(device: Device, options: &Options) -> cuda_graph::Result<Self> {
        Ok(Self {
            device,
            graphs: LruCache::unbounded(),
            arena: options
                .import
                .then(|| device.pool().map(Arena::new))
                .transpose()?,
            capacity: options.capacity,
            memory_limit: options.memory_limit,
        })
    }

    pub(super) fn get(&mut self, key: &Signature) -> Option<&Replay> {
        self.graphs.get(key)
    }

    /// Evicts others to make room for `replay`. If it would not fit even alone, the error is the bytes that it needs.
    pub(super) fn insert(
        &mut self,
        key: Signature,
        replay: Replay,
        stats: &mut Stats,
    ) -> Result<(), usize> {
        let alone = replay.own_bytes() + replay.arena_bytes;
        if alone > self.memory_limit {
            drop(replay);
            self.give_back(stats);
            return Err(alone);
        }
        self.graphs.put(key, replay);
        if self.graphs.len() > self.capacity {
            self.graphs.pop_lru();
            stats.evictions += 1;
        }
        self.count(stats);
        while stats.bytes > self.memory_limit {
            let needed = stats.bytes;
            self.graphs.pop_lru();
            self.give_back(stats);
            // An arena takes whole pages, so the new graph may prove too large only now.
            if self.graphs.is_empty() {
                return Err(needed);
            }
            stats.evictions += 1;
        }
        stats.captures += 1;
        Ok(())
    }

    pub(super) fn remove(&mut self, key: &Signature, stats: &mut Stats) {
        self.graphs.pop(key);
        self.count(stats);
    }

    /// Evicts every graph but that of `key`, and says whether there were any.
    pub(super) fn evict_all_but(&mut self, key: &Signature, stats: &mut Stats) -> bool {
        let spared = self.graphs.pop_entry(key);
        let evicted = self.graphs.len();
        stats.evictions += evicted as u64;
        self.graphs.clear();
        if let Some((key, replay)) = spared {
            self.graphs.put(key, replay);
        }
        self.give_back(stats);
        evicted > 0
    }

    pub(super) fn clear(&mut self, stats: &mut Stats) {
        if !self.graphs.is_empty() {
            self.graphs.clear();
            self.give_back(stats);
        }
    }

    /// CUDA and the arena would otherwise keep the temporaries' memory of the graphs that have gone.
    fn give_back(&self, stats: &mut Stats) {
        if let Err(error) = self.device.trim() {
            log::warn!("the memory of a candle function's graphs could not be given back: {error}");
        }
        self.count(stats);
    }

    fn count(&self, stats: &mut Stats) {
        let own: usize = self
            .graphs
            .iter()
            .map(|(_, replay)| replay.own_bytes())
            .sum();
        stats.bytes = own + self.arena.as_ref().map_or(0, Arena::bytes);
        stats.graphs = self.graphs.len();
    }
}
