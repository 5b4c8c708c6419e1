//! A manager's execs by key, some of which give way when memory runs out.
//!
//! An allocation on any thread may evict an exec. But keys are of the user's type, which need not be `Send`. So
//! the execs are kept apart under numbers, and the key of an evicted one is removed at the manager's next call.

use std::borrow::Borrow;
use std::hash::Hash;
use std::mem;
use std::sync::{Arc, Mutex};

use lru::LruCache;

use crate::device::{Device, PoolId, Spare, SpareHolder};
use crate::error::Result;
use crate::exec::GraphExec;
use crate::measure::ExecStats;
use crate::runtime::{lock, next_id};

pub(super) struct KeptExecs<K> {
    numbers: LruCache<K, u64>,
    execs: Arc<NumberedExecs>,
}

struct NumberedExecs(Mutex<NumberedState>);

struct NumberedState {
    by_number: LruCache<u64, (GraphExec, Origin)>,
    /// The last figures of the execs that have given way, and whose keys are still there.
    gave_way: Vec<Option<[ExecStats; 2]>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Origin {
    /// `run` made it, and would make it again.
    Run,
    /// The user did, and expects to find it.
    User,
}

impl<K: Hash + Eq> KeptExecs<K> {
    pub(super) fn new(device: Device) -> Self {
        let state = NumberedState {
            by_number: LruCache::unbounded(),
            gave_way: Vec::new(),
        };
        let execs = Arc::new(NumberedExecs(Mutex::new(state)));
        device.add_spare_holder(&execs);
        Self {
            numbers: LruCache::unbounded(),
            execs,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.numbers.len()
    }

    /// The exec then counts as just used.
    pub(super) fn get<Q: Hash + Eq + ?Sized>(&mut self, key: &Q) -> Option<GraphExec>
    where
        K: Borrow<Q>,
    {
        let number = self.numbers.get(key)?;
        Some(lock(&self.execs.0).by_number.get(number)?.0.clone())
    }

    /// Notes that `run` would not make the exec under `key` as it now is.
    pub(super) fn keep_for_user<Q: Hash + Eq + ?Sized>(&self, key: &Q)
    where
        K: Borrow<Q>,
    {
        let by_number = &mut lock(&self.execs.0).by_number;
        if let Some(kept) = self
            .numbers
            .peek(key)
            .and_then(|number| by_number.peek_mut(number))
        {
            kept.1 = Origin::User;
        }
    }

    pub(super) fn has<Q: Hash + Eq + ?Sized>(&self, key: &Q, exec: &GraphExec) -> bool
    where
        K: Borrow<Q>,
    {
        let is_it = |number| {
            lock(&self.execs.0)
                .by_number
                .peek(number)
                .is_some_and(|kept| kept.0.is(exec))
        };
        self.numbers.peek(key).is_some_and(is_it)
    }

    /// From the most recently used to the least.
    pub(super) fn all(&self) -> Vec<(K, GraphExec)>
    where
        K: Clone,
    {
        let exec = |number| Some(lock(&self.execs.0).by_number.peek(number)?.0.clone());
        let with_exec = |(key, number): (&K, _)| Some((key.clone(), exec(number)?));
        self.numbers.iter().filter_map(with_exec).collect()
    }

    /// Returns what the key had before.
    pub(super) fn push(
        &mut self,
        key: K,
        exec: GraphExec,
        origin: Origin,
    ) -> Option<(K, Option<GraphExec>)> {
        let number = next_id();
        lock(&self.execs.0).by_number.push(number, (exec, origin));
        let (key, old) = self.numbers.push(key, number)?;
        Some((key, self.take(old)))
    }

    pub(super) fn pop<Q: Hash + Eq + ?Sized>(&mut self, key: &Q) -> Option<(K, Option<GraphExec>)>
    where
        K: Borrow<Q>,
    {
        let (key, number) = self.numbers.pop_entry(key)?;
        Some((key, self.take(number)))
    }

    pub(super) fn pop_oldest(&mut self) -> Option<(K, Option<GraphExec>)> {
        let (key, number) = self.numbers.pop_lru()?;
        Some((key, self.take(number)))
    }

    fn take(&self, number: u64) -> Option<GraphExec> {
        Some(lock(&self.execs.0).by_number.pop(&number)?.0)
    }

    /// Takes out the keys of the execs that have given way, with the last figures of those.
    #[inline]
    pub(super) fn take_evicted(&mut self) -> (Vec<K>, Vec<Option<[ExecStats; 2]>>) {
        let figures = mem::take(&mut lock(&self.execs.0).gave_way);
        let mut keys = Vec::new();
        if !figures.is_empty() {
            for _ in 0..self.numbers.len() {
                let Some((key, number)) = self.numbers.pop_lru() else {
                    break;
                };
                let is_kept = lock(&self.execs.0).by_number.contains(&number);
                match is_kept {
                    true => drop(self.numbers.push(key, number)),
                    false => keys.push(key),
                }
            }
        }
        (keys, figures)
    }
}

impl SpareHolder for NumberedExecs {
    fn give_up(&self, spare: Spare, pool: Option<PoolId>) -> Result<bool> {
        let most = match spare {
            Spare::GraphWithDroppedBuffers => 1,
            Spare::GraphsWithScratch => usize::MAX,
            Spare::ArenaBlocks | Spare::FreeList | Spare::Reservation => return Ok(false),
        };
        let mut state = lock(&self.0);
        let oldest_first = state.by_number.iter().rev();
        let made_by_run = oldest_first.filter(|(_, kept)| kept.1 == Origin::Run);
        let holders = made_by_run.filter(|(_, kept)| kept.0.holds_spare(spare, pool));
        let numbers: Vec<u64> = holders.map(|(&number, _)| number).take(most).collect();
        let gone: Vec<_> = numbers
            .iter()
            .filter_map(|number| state.by_number.pop(number))
            .collect();
        state
            .gave_way
            .extend(gone.iter().map(|(exec, _)| exec.hand_over_stats().ok()));
        // Dropping the execs can run users' destructors.
        drop(state);
        Ok(!gone.is_empty())
    }
}
