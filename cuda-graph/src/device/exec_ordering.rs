//! Ordering an exec's launches without visiting its buffers.

use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::tracker::Requester;
use super::{Device, Point, Points, Resource, SharedUse, Timeline};
use crate::error::Result;
use crate::runtime::{Relaxed, lock};
use crate::track::{HandOvers, Usage};

/// The resources that a graph owns a share of, and how it uses each.
#[derive(Clone, Default)]
pub(crate) struct Footprint {
    by_slot: FxHashMap<u32, (Arc<Resource>, Usage)>,
    /// How many of them a host guard may wait for.
    pinned: usize,
}

impl Footprint {
    pub(crate) fn of<'a>(uses: impl Iterator<Item = SharedUse<'a>>) -> Self {
        let mut by_slot = FxHashMap::<u32, (_, SmallVec<[_; 2]>)>::default();
        uses.for_each(|one| {
            let new = || (one.resource, SmallVec::new());
            let (_, spans) = by_slot.entry(one.resource.slot).or_insert_with(new);
            // Most uses repeat one of the last two, and dropping those keeps the lists short.
            if !spans[spans.len().saturating_sub(2)..].contains(&(one.span, one.access)) {
                spans.push((one.span, one.access));
            }
        });
        let mut footprint = Self::default();
        for (resource, spans) in by_slot.into_values() {
            footprint.insert((resource.clone(), Usage::of(spans)));
        }
        footprint
    }

    fn insert(&mut self, entry: (Arc<Resource>, Usage)) {
        self.pinned += usize::from(entry.0.kind.is_host_accessible());
        self.by_slot.insert(entry.0.slot, entry);
    }

    /// Takes out `slots`, and puts in all of `new`, which has none of the slots that stay.
    pub(crate) fn replace(&mut self, slots: &[u32], new: Self) {
        for slot in slots {
            if let Some((resource, _)) = self.by_slot.remove(slot) {
                self.pinned -= usize::from(resource.kind.is_host_accessible());
            }
        }
        new.by_slot
            .into_values()
            .for_each(|entry| self.insert(entry));
    }

    /// Fails if any of it is asleep.
    pub(crate) fn check_awake(&self) -> Result<()> {
        self.iter()
            .try_for_each(|(resource, _)| resource.check_awake())
    }

    pub(crate) fn slots(&self) -> impl Iterator<Item = u32> {
        self.by_slot.keys().copied()
    }

    pub(crate) fn get(&self, slot: u32) -> Option<&(Arc<Resource>, Usage)> {
        self.by_slot.get(&slot)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &(Arc<Resource>, Usage)> + Clone {
        self.by_slot.values()
    }
}

/// An exec as the tracker sees it: its latest launch, and what the next one must check.
///
/// Each of its slots points here. Whoever else uses such a slot in a conflicting way marks it *dirty*, so a
/// launch looks only at the dirty slots, which are usually none.
#[derive(Default)]
pub(crate) struct ExecOrdering(Mutex<LaunchHistory>);

#[derive(Default)]
struct LaunchHistory {
    last: Option<Point>,
    /// The stream on which every slot but the dirty ones is in order; 0 for none.
    line: u64,
    dirty: Vec<u32>,
    hand_overs: HandOvers,
}

impl ExecOrdering {
    pub(crate) fn last(&self) -> Option<Point> {
        lock(&self.0).last.clone()
    }

    /// Notes a conflicting use from the stream `line`, or from the host if that is 0, which the next launch
    /// must follow. Returns the launch that the use must wait for.
    pub(super) fn conflict(&self, newly_dirty: Option<u32>, line: u64) -> Option<Point> {
        let mut state = lock(&self.0);
        state.dirty.extend(newly_dirty);
        let last = state.last.clone().filter(|last| last.line.id() != line)?;
        if line != 0 && !last.is_known_past() {
            state.hand_overs.crossed();
        }
        Some(last)
    }

    /// Runs `enqueue`, which launches the exec, in its place in program order.
    ///
    /// The caller keeps `footprint` from changing, and other launches of this exec out.
    #[inline]
    pub(crate) fn launch(
        self: &Arc<Self>,
        line: &Arc<Timeline>,
        footprint: &Footprint,
        enqueue: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let mut state = lock(&self.0);
        let mut _relaxed = None;
        if state.line != line.id() || !state.dirty.is_empty() {
            if state.line != line.id() {
                // The first launch on a stream may allocate inside the driver.
                _relaxed = Some(Relaxed::enter()?);
            }
            drop(state);
            state = self.reorder(line, footprint)?;
        }
        enqueue()?;
        let mark = state.hand_overs.used() || footprint.pinned > 0;
        let seq = line.advance(mark);
        match &mut state.last {
            Some(last) if last.line.id() == line.id() => last.seq = seq,
            last => *last = Some(line.point(seq)),
        }
        Ok(())
    }

    /// Makes `line` wait for whatever has touched the exec's resources since its last launch.
    fn reorder<'a>(
        self: &'a Arc<Self>,
        line: &Arc<Timeline>,
        footprint: &Footprint,
    ) -> Result<std::sync::MutexGuard<'a, LaunchHistory>> {
        let device = line.device();
        let mut tracker = lock(&device.0.tracker);
        let mut state = loop {
            let mut state = lock(&self.0);
            if state.line != line.id() {
                state.dirty.clear();
                state.dirty.extend(footprint.by_slot.keys());
            }
            let mut entries = state.dirty.iter().filter_map(|&slot| footprint.get(slot));
            if !entries.any(|(resource, usage)| tracker.slot(resource.slot).is_held(usage.access()))
            {
                break state;
            }
            drop(state);
            tracker = device.wait_for_turn(tracker)?;
        };

        let entries = state.dirty.iter().filter_map(|&slot| footprint.get(slot));
        entries
            .clone()
            .try_for_each(|(resource, usage)| resource.check_guards(usage.access()))?;
        let requester = Requester {
            line: line.id(),
            exclusive: false,
            exec: Some(self),
        };
        let mut points = Points::new();
        if state.line != line.id() {
            points.extend(state.last.clone());
        }
        for (resource, usage) in entries.clone() {
            for (span, access) in usage.iter() {
                let slot = tracker.slot(resource.slot);
                slot.conflicts(resource.slot, span, access, requester, &mut points);
            }
        }
        points.iter().try_for_each(|point| line.wait_for(point))?;
        for (resource, usage) in entries {
            tracker.slot(resource.slot).add_exec(self, usage, line.id());
            resource.note_user(line);
        }
        state.dirty.clear();
        state.line = line.id();
        Ok(state)
    }

    /// Leaves `slots`, whose use by this exec is about to change or end. Launches so far stay on
    /// record there, and the next one enters again those that are then in the footprint.
    pub(crate) fn withdraw(self: &Arc<Self>, device: Device, slots: impl Iterator<Item = u32>) {
        let mut tracker = lock(&device.0.tracker);
        let state = &mut *lock(&self.0);
        for slot in slots {
            tracker.slot(slot).withdraw(self, state.last.as_ref());
            // Keeps the list bounded however many patches come between two launches.
            if state.dirty.len() == state.dirty.capacity() && state.dirty.len() >= 1024 {
                state.dirty.sort_unstable();
                state.dirty.dedup();
                state.dirty.reserve(state.dirty.len());
            }
            state.dirty.push(slot);
        }
    }
}
