//! Working out how much memory arenas would give back if managers evicted every graph that they can.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};

use super::{PoolId, Resource};

/// For each size in bytes, how many holds on one arena's memory have it. The arena keeps as much as the largest.
#[derive(Clone, Default)]
pub(crate) struct Holds(BTreeMap<usize, usize>);

impl Holds {
    pub(crate) fn add(&mut self, bytes: usize) {
        *self.0.entry(bytes).or_default() += 1;
    }

    pub(crate) fn remove(&mut self, bytes: usize) {
        match self.0.get_mut(&bytes) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(self.0.remove(&bytes)),
        }
    }

    pub(crate) fn largest(&self) -> usize {
        self.0.last_key_value().map_or(0, |(&bytes, _)| bytes)
    }
}

/// The scratch that only idle graphs hold. Where it cannot tell, it takes scratch to be idle.
#[derive(Default)]
pub(crate) struct IdleScratch {
    except: Option<u32>,
    /// By the slot of a block or a range: its pool, its bytes now, and the holds that would stay.
    arenas: FxHashMap<u32, (Option<PoolId>, usize, Holds)>,
    /// The addresses of the holds so far, since several graphs may have one child.
    seen: FxHashSet<usize>,
}

impl IdleScratch {
    /// Leaves out the memory in this slot.
    pub(super) fn except(slot: Option<u32>) -> Self {
        Self {
            except: slot,
            ..Self::default()
        }
    }

    /// Adds a `hold` on so many `bytes` of `memory`, on which `all` gives every hold.
    pub(crate) fn add<T>(
        &mut self,
        hold: &T,
        memory: &Resource,
        bytes: usize,
        all: impl FnOnce() -> Holds,
    ) {
        let is_new = self.seen.insert(std::ptr::from_ref(hold).addr());
        if is_new && !memory.is_asleep() && Some(memory.slot) != self.except {
            let (.., staying) = self.arenas.entry(memory.slot).or_insert_with(|| {
                let all = all();
                (memory.pool(), all.largest(), all)
            });
            staying.remove(bytes);
        }
    }

    /// The bytes that `pool`, or else all pools, would get back.
    pub(crate) fn bytes(&self, pool: Option<PoolId>) -> usize {
        let in_pool = self
            .arenas
            .values()
            .filter(|one| pool.is_none() || one.0 == pool);
        in_pool
            .map(|(_, now, staying)| now - staying.largest())
            .sum()
    }
}
