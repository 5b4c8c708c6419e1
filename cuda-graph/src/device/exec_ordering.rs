//! Ordering an exec's launches without visiting its buffers.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::tracker::Requester;
use super::{Device, Point, Points, Resource, ResourceUse, SharedUse, Timeline};
use crate::error::Result;
use crate::runtime::{Relaxed, lock};
use crate::track::{HandOvers, Usage, count_steps};

/// The resources that a graph owns a share of, and how it uses each.
#[derive(Clone, Default)]
pub(crate) struct Footprint {
    by_slot: FxHashMap<u32, (Arc<Resource>, Usage)>,
    /// How many of them a host guard may wait for.
    pinned: usize,
    /// The slots of those that wrap memory which nothing keeps alive.
    unowned: FxHashSet<u32>,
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
        if entry.0.is_unowned() {
            self.unowned.insert(entry.0.slot);
        }
        self.by_slot.insert(entry.0.slot, entry);
    }

    /// Takes out `slots`, and puts in all of `new`, which has none of the slots that stay.
    pub(crate) fn replace(&mut self, slots: &[u32], new: Self) {
        for slot in slots {
            if let Some((resource, _)) = self.by_slot.remove(slot) {
                self.pinned -= usize::from(resource.kind.is_host_accessible());
                if resource.is_unowned() {
                    self.unowned.remove(slot);
                }
            }
        }
        for entry in new.by_slot.into_values() {
            self.insert(entry);
        }
    }

    /// Fails if any of it wraps memory that has been freed.
    #[inline]
    pub(crate) fn check_allocated(&self) -> Result<()> {
        for slot in &self.unowned {
            self.by_slot[slot].0.check_allocated()?;
        }
        Ok(())
    }

    fn uses(&self) -> impl Iterator<Item = ResourceUse<'_>> + Clone {
        self.iter().flat_map(|(resource, usage)| {
            usage.iter().map(|(span, access)| ResourceUse {
                resource,
                span,
                access,
            })
        })
    }

    /// The uses of memory on which the host can take a guard.
    pub(super) fn host_uses(&self) -> impl Iterator<Item = ResourceUse<'_>> {
        let all = (self.pinned > 0).then(|| self.uses()).into_iter().flatten();
        all.filter(|one| one.resource.kind.is_host_accessible())
    }

    pub(crate) fn slots(&self) -> impl Iterator<Item = u32> {
        self.by_slot.keys().copied()
    }

    pub(crate) fn get(&self, slot: u32) -> Option<&(Arc<Resource>, Usage)> {
        self.by_slot.get(&slot)
    }

    pub(crate) fn usage_mut(&mut self, slot: u32) -> Option<&mut Usage> {
        self.by_slot.get_mut(&slot).map(|(_, usage)| usage)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &(Arc<Resource>, Usage)> + Clone {
        self.by_slot.values()
    }
}

/// An exec as the tracker sees it: its latest launch, and what the next one must check.
///
/// Each of its slots points here, and says when it has become dirty or tied (`slot_execs.rs`). So a launch looks
/// only at the dirty slots, which are usually none, and on another stream at the tied ones too.
#[derive(Default)]
pub(crate) struct ExecOrdering {
    /// The stream on which every slot but the dirty ones is in order; 0 for none. It changes only under both the
    /// tracker's lock and that of the history.
    line: AtomicU64,
    history: Mutex<LaunchHistory>,
}

#[derive(Default)]
struct LaunchHistory {
    last: Option<Point>,
    dirty: Vec<u32>,
    tied: FxHashSet<u32>,
    /// Whether the exec has been on more than one stream, which its resources then know.
    has_moved: bool,
    hand_overs: HandOvers,
}

impl ExecOrdering {
    #[cfg(test)]
    pub(super) fn on(line: &Timeline) -> Self {
        Self {
            line: line.id().into(),
            ..Self::default()
        }
    }

    pub(crate) fn last(&self) -> Option<Point> {
        lock(&self.history).last.clone()
    }

    #[inline]
    pub(super) fn line(&self) -> u64 {
        self.line.load(Ordering::Relaxed)
    }

    /// Notes a conflicting use of `slot` from `line` or the host, which the next launch must follow. Returns the
    /// launch that the use must wait for.
    pub(super) fn note_dirty(&self, slot: u32, line: Option<&Timeline>) -> Option<Point> {
        let mut state = lock(&self.history);
        state.dirty.push(slot);
        let last = state.last.clone()?;
        if line.is_some_and(|line| line.must_wait_for(&last)) {
            state.hand_overs.crossed();
        }
        Some(last)
    }

    pub(super) fn note_tied(&self, slot: u32) {
        lock(&self.history).tied.insert(slot);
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
        line.device().check_steps(footprint.uses())?;
        let mut state = lock(&self.history);
        let (mut _relaxed, is_steady) = (None, self.line() == line.id() && state.dirty.is_empty());
        if !is_steady {
            if self.line() != line.id() {
                // The first launch on a stream may allocate inside the driver.
                _relaxed = Some(Relaxed::enter()?);
            }
            drop(state);
            state = self.reorder(line, footprint)?;
        }
        // A fault is noted now, or the event that follows would fail too and be reported as the cause.
        let result = line.device().note(enqueue());
        // A failed launch still counts if the stream has waited for it, since the next relies on those waits.
        if result.is_err() && is_steady {
            return result;
        }
        let mark = state.hand_overs.used() || footprint.pinned > 0;
        let seq = line.advance(mark);
        match &mut state.last {
            Some(last) if last.line.id() == line.id() => last.seq = seq,
            last => *last = Some(line.point(seq)),
        }
        result
    }

    /// Makes `line` wait for whatever has touched the exec's resources since its last launch.
    fn reorder<'a>(
        self: &'a Arc<Self>,
        line: &Arc<Timeline>,
        footprint: &Footprint,
    ) -> Result<std::sync::MutexGuard<'a, LaunchHistory>> {
        let device = line.device();
        let mut tracker = lock(&device.0.tracker);
        let (is_first, moves) = (self.line() == 0, self.line() != line.id());
        let mut state = loop {
            let mut state = lock(&self.history);
            let LaunchHistory {
                dirty,
                tied,
                has_moved,
                ..
            } = &mut *state;
            match (moves, *has_moved) {
                (true, false) => dirty.extend(footprint.slots()),
                (true, true) => dirty.extend(tied.iter()),
                (false, _) => {}
            }
            dirty.sort_unstable();
            dirty.dedup();
            count_steps(dirty.len());
            let mut entries = state.dirty.iter().filter_map(|&slot| footprint.get(slot));
            if !entries.any(|(resource, usage)| tracker.slot(resource.slot).is_held(usage.access()))
            {
                break state;
            }
            drop(state);
            tracker = device.wait_for_turn(tracker)?;
        };

        let LaunchHistory {
            last,
            dirty,
            tied,
            has_moved,
            hand_overs,
        } = &mut *state;
        let entries = dirty.iter().filter_map(|&slot| footprint.get(slot));
        for (resource, usage) in entries.clone() {
            resource.check_guards(usage.access())?;
        }
        let requester = Requester {
            line: Some(line),
            exclusive: false,
        };
        let mut points = Points::from_iter(last.clone().filter(|_| moves));
        if points.iter().any(|last| line.must_wait_for(last)) {
            hand_overs.crossed();
        }
        for (resource, usage) in entries.clone() {
            let slot = tracker.slot(resource.slot);
            slot.withdraw(self, last.as_ref());
            for (span, access) in usage.iter() {
                slot.conflicts(resource.slot, span, access, requester, &mut points);
            }
        }
        for point in &points {
            line.wait_for(point)?;
        }
        *has_moved |= moves && !is_first;
        if moves {
            tied.clear();
        }
        for (resource, usage) in entries {
            if tracker.slot(resource.slot).add_exec(self, usage, line.id()) {
                tied.insert(resource.slot);
            }
            if *has_moved {
                resource.note_many_users()
            } else {
                resource.note_user(line)
            }
        }
        dirty.clear();
        self.line.store(line.id(), Ordering::Relaxed);
        Ok(state)
    }

    /// Leaves `slots`, whose use by this exec is about to change or end. Launches so far stay on
    /// record there, and the next one enters again those that are then in the footprint.
    pub(crate) fn withdraw(self: &Arc<Self>, device: Device, slots: impl Iterator<Item = u32>) {
        let mut tracker = lock(&device.0.tracker);
        let state = &mut *lock(&self.history);
        for slot in slots {
            tracker.slot(slot).withdraw(self, state.last.as_ref());
            state.tied.remove(&slot);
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
