//! What a manager keeps under its lock, and how its execs give way when memory runs out.
//!
//! Nothing that is kept here may be dropped under the lock, since that can run users' destructors.

use std::collections::BTreeMap;
use std::hash::{Hash, RandomState};
use std::sync::Mutex;

use lru::LruCache;

use super::stats::ManagerStats;
use crate::device::{IdleScratch, PoolId, Spare, SpareHolder};
use crate::error::Result;
use crate::exec::GraphExec;
use crate::memory::{Arena, MemoryPool};
use crate::record::Recorder;
use crate::runtime::lock;
use crate::track::count_steps;

/// A search among more graphs than this must find enough of them to be worth its time.
const FEW_GRAPHS: usize = 32;

pub(super) struct ManagerStore<K> {
    pub(super) graphs: LruCache<K, KeptExec>,
    /// By hash, how often each recent key without a graph has run.
    pub(super) sightings: LruCache<u64, u32>,
    pub(super) hasher: RandomState,
    /// A recorder for each thread that has been in `run` at once. They keep their memory.
    #[expect(
        clippy::vec_box,
        reason = "a recorder is large, and moves in and out on every run"
    )]
    pub(super) recorders: Vec<Box<Recorder>>,
    /// The manager's own counts, and those of the execs that have left it. Its lists stay empty.
    pub(super) totals: ManagerStats<K>,
    pub(super) pools: BTreeMap<String, MemoryPool>,
    pub(super) arena: Arena,
}

pub(super) struct KeptExec {
    pub(super) exec: GraphExec,
    pub(super) origin: Origin,
    pub(super) freshness: Freshness,
}

/// Whether a manager's exec does what was last asked for under its key.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Freshness {
    Current,
    /// The last run was eager, and so has left the exec with an older run's values.
    Outdated,
    /// A run has taken the dropped buffers from the exec, and has not given it others. It counts as evicted.
    Emptied,
}

impl KeptExec {
    /// A handle for the user, unless the exec counts as evicted.
    pub(super) fn launchable(&self) -> Option<GraphExec> {
        (self.freshness != Freshness::Emptied).then(|| self.exec.clone())
    }
}

/// Who made a manager's exec.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Origin {
    /// `run` made it, and would make it again.
    Run,
    /// The user made it, and expects to find it.
    User,
}

impl<K: Hash + Eq + Send> SpareHolder for Mutex<ManagerStore<K>> {
    fn give_up(&self, spare: Spare, pool: Option<PoolId>) -> Result<bool> {
        if !matches!(
            spare,
            Spare::GraphWithDroppedBuffers | Spare::GraphsWithScratch(_)
        ) {
            return Ok(false);
        }
        let helps =
            |kept: &KeptExec| kept.origin == Origin::Run && kept.exec.holds_spare(spare, pool);
        // The execs are queued for release under the lock, so a thread that finds them gone can wait for that.
        let device = lock(self).arena.device();
        let _later = device.defer_releases();
        let mut store = lock(self);
        let evicted = match spare {
            Spare::GraphWithDroppedBuffers => take_some(&mut store.graphs, helps),
            _ => take_oldest(&mut store.graphs, usize::MAX, helps),
        };
        let mut keys = Vec::new();
        for (key, kept) in evicted {
            store.totals.evictions += 1;
            if let Ok(stats) = kept.exec.hand_over_stats() {
                store.totals.add(stats.each_ref());
            }
            if spare != Spare::GraphWithDroppedBuffers {
                store.arena.note_eviction();
            }
            keys.push(key);
        }
        drop(store);
        Ok(!keys.is_empty())
    }

    fn list_idle_scratch(&self, idle: &mut IdleScratch) {
        for (_, kept) in lock(self).graphs.iter() {
            if kept.origin == Origin::Run {
                kept.exec.list_idle_scratch(idle);
            }
        }
    }
}

/// Takes out at least one `wanted` entry if there is any. Among few entries that is just the oldest. Among many, one
/// at either end is found at once, and a search through all takes enough to pay for itself.
fn take_some<K: Hash + Eq, V>(
    all: &mut LruCache<K, V>,
    wanted: impl Fn(&V) -> bool,
) -> Vec<(K, V)> {
    count_steps(1);
    if all.peek_lru().is_some_and(|(_, oldest)| wanted(oldest)) {
        return Vec::from_iter(all.pop_lru());
    }
    let mut newest = all.iter().take(FEW_GRAPHS).inspect(|_| count_steps(1));
    if all.len() > FEW_GRAPHS
        && newest.any(|(_, value)| wanted(value))
        && all.find_and_promote(|(_, value)| wanted(value)).is_some()
    {
        return Vec::from_iter(all.pop_mru());
    }
    take_oldest(all, all.len().div_ceil(FEW_GRAPHS), wanted)
}

/// Takes out up to `most` of the `wanted` entries, oldest first.
fn take_oldest<K: Hash + Eq, V>(
    all: &mut LruCache<K, V>,
    most: usize,
    wanted: impl Fn(&V) -> bool,
) -> Vec<(K, V)> {
    count_steps(all.len());
    let mut taken = Vec::new();
    if all.iter().any(|(_, value)| wanted(value)) {
        // Taking out each entry and putting it back keeps their order, and needs no copy of a key.
        for _ in 0..all.len() {
            let (key, value) = all.pop_lru().expect("there are so many");
            if taken.len() < most && wanted(&value) {
                taken.push((key, value));
            } else {
                all.push(key, value);
            }
        }
    }
    taken
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::track::assert_linear;

    #[test]
    fn evicting_graphs_one_by_one_is_linear_wherever_they_lie() {
        for [older, newer] in [[0, 0], [1, 0], [0, 1], [1, 1]] {
            assert_linear(|size| {
                let mut all = LruCache::unbounded();
                for key in 0..(older + 1 + newer) * size {
                    all.push(key, key / size == older);
                }
                while !take_some(&mut all, |&is_wanted| is_wanted).is_empty() {}
                assert_eq!(all.len(), (older + newer) * size);
            });
        }
    }

    #[test]
    fn so_is_evicting_each_new_graph_among_many_that_stay() {
        assert_linear(|size| {
            let mut all = LruCache::unbounded();
            for key in 0..size {
                all.push(2 * key, false);
                all.push(2 * key + 1, true);
                assert_eq!(
                    take_some(&mut all, |&is_wanted| is_wanted),
                    [(2 * key + 1, true)]
                );
            }
        });
    }
}
