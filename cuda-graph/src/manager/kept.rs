//! What a manager keeps under its lock, and how its execs give way when memory runs out.
//!
//! Nothing that is kept here may be dropped under the lock, since that can run users' destructors.

use std::collections::BTreeMap;
use std::hash::{Hash, RandomState};
use std::sync::Mutex;

use lru::LruCache;

use super::stats::ManagerStats;
use crate::device::{PoolId, Spare, SpareHolder};
use crate::error::Result;
use crate::exec::GraphExec;
use crate::memory::MemoryPool;
use crate::record::Recorder;
use crate::runtime::lock;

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
}

pub(super) struct KeptExec {
    pub(super) exec: GraphExec,
    pub(super) origin: Origin,
    /// Whether the last run under its key was eager, and so has left the exec with an older run's values.
    pub(super) is_outdated: bool,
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
        let most = match spare {
            Spare::GraphWithDroppedBuffers => 1,
            Spare::GraphsWithScratch => usize::MAX,
            Spare::ArenaBlocks | Spare::FreeList | Spare::Reservation => return Ok(false),
        };
        let helps =
            |kept: &KeptExec| kept.origin == Origin::Run && kept.exec.holds_spare(spare, pool);
        let (mut evicted, mut store) = (Vec::new(), lock(self));
        if !store.graphs.iter().any(|(_, kept)| helps(kept)) {
            return Ok(false);
        }
        // Taking out each entry and putting it back keeps their order, and needs no copy of a key.
        for _ in 0..store.graphs.len() {
            let (key, kept) = store.graphs.pop_lru().expect("there are so many");
            if evicted.len() < most && helps(&kept) {
                store.totals.evictions += 1;
                if let Ok(stats) = kept.exec.hand_over_stats() {
                    store.totals.add(stats.each_ref());
                }
                evicted.push((key, kept));
            } else {
                store.graphs.push(key, kept);
            }
        }
        drop(store);
        Ok(!evicted.is_empty())
    }
}
