//! The ordering state of every resource on one device, behind the device's lock.

use std::sync::Arc;

use smallvec::SmallVec;

use super::slot_execs::{ExecUse, SlotExecs};
use super::{ExecOrdering, Point, Points, Timeline};
use crate::track::{Access, HandOvers, Hazards, Span, Usage};

/// How many streams can each be repeating a read of one slot.
const MOST_READERS: usize = 32;

#[derive(Default)]
pub(super) struct Tracker {
    slots: Vec<Slot>,
    vacant: Vec<u32>,
    /// Threads waiting for a hold to end.
    pub(super) waiting: usize,
}

#[derive(Default)]
pub(super) struct Slot {
    hazards: Hazards<Point>,
    prune_at: usize,
    /// The latest runs of uses of one range on one stream, not yet in `hazards`. While one lasts, another such
    /// use costs a comparison. There are several only if all of them are reads.
    repeated: SmallVec<[RepeatedUse; 1]>,
    /// The execs that read only, and those that write. Most slots never have any.
    execs: Option<Box<[SlotExecs; 2]>>,
    /// Operations that have been ordered and are being enqueued, by access.
    holds: [u32; 2],
    hand_overs: HandOvers,
}

struct RepeatedUse {
    line: Arc<Timeline>,
    span: Span,
    /// The numbers of the last read and the last write; 0 for none.
    last: [u64; 2],
}

impl RepeatedUse {
    #[inline]
    fn has_written(&self) -> bool {
        self.last[Access::Write as usize] > 0
    }
}

impl Tracker {
    pub(super) fn add_slot(&mut self, ready: &[Point]) -> u32 {
        let index = self.vacant.pop().unwrap_or_else(|| {
            self.slots.push(Slot::default());
            self.slots.len() as u32 - 1
        });
        for point in ready {
            self.slot(index)
                .hazards
                .merge(Span::ALL, Access::Write, point, |_| false);
        }
        index
    }

    /// Gives up a slot, and returns what its memory must still wait for.
    pub(super) fn remove_slot(&mut self, index: u32) -> Points {
        let points = self.outstanding(index, Span::ALL);
        *self.slot(index) = Slot::default();
        self.vacant.push(index);
        points
    }

    /// The unfinished work on some bytes of a slot.
    pub(super) fn outstanding(&mut self, index: u32, span: Span) -> Points {
        let mut points = Points::new();
        self.slot(index)
            .conflicts(index, span, Access::Write, Requester::HOST, &mut points);
        points.retain(|point| !point.is_known_past());
        points
    }

    pub(super) fn slot(&mut self, index: u32) -> &mut Slot {
        &mut self.slots[index as usize]
    }
}

/// Who wants to use a slot.
#[derive(Clone, Copy)]
pub(super) struct Requester<'a> {
    /// The stream of the new use, or `None` for the host.
    pub(super) line: Option<&'a Timeline>,
    /// Whether the use is several CUDA calls. Even an exec on the same stream must then not launch between them.
    pub(super) exclusive: bool,
}

impl Requester<'_> {
    pub(super) const HOST: Self = Self {
        line: None,
        exclusive: true,
    };
}

impl Slot {
    #[inline]
    pub(super) fn is_held(&self, access: Access) -> bool {
        self.holds[Access::Write as usize] > 0
            || (access == Access::Write && self.holds[Access::Read as usize] > 0)
    }

    pub(super) fn hold(&mut self, access: Access) {
        self.holds[access as usize] += 1;
    }

    pub(super) fn let_go(&mut self, access: Access) {
        self.holds[access as usize] -= 1;
    }

    /// Whether a use only repeats the latest ones, and so is already in order.
    #[inline]
    pub(super) fn continues(&self, line: u64, span: Span, access: Access) -> bool {
        self.repeated.iter().any(|repeated| {
            repeated.line.id() == line
                && repeated.span == span
                && (access == Access::Read || repeated.has_written())
        })
    }

    /// Adds what a use must wait for to `points`, and tells the execs that it conflicts with.
    pub(super) fn conflicts(
        &mut self,
        index: u32,
        span: Span,
        access: Access,
        requester: Requester<'_>,
        points: &mut Points,
    ) {
        if !self.has_only_reads_with(access) {
            self.end_repeats();
        }
        let line = requester.line.map(Timeline::id);
        let rivals = self
            .execs
            .iter_mut()
            .flat_map(|execs| &mut execs[usize::from(access == Access::Read)..]);
        for rivals in rivals.filter(|rivals| !rivals.is_empty()) {
            let in_order = line.filter(|_| !requester.exclusive);
            for exec in rivals.tell(index, in_order, span, access) {
                let last = exec.ordering.note_dirty(index, requester.line);
                note_launch(&mut self.hazards, &exec.usage, last.as_ref());
            }
        }
        let mut crossed = false;
        let reduce = |all: &mut Vec<Point>| {
            let mut latest = Points::new();
            for point in all.drain(..) {
                point.join(&mut latest);
            }
            all.extend(latest);
        };
        self.hazards
            .latest_conflicts(span, access, reduce, |point| {
                if Some(point.line.id()) != line {
                    crossed =
                        crossed || requester.line.is_some_and(|line| line.must_wait_for(point));
                    point.join(points);
                }
            });
        if crossed {
            self.hand_overs.crossed();
        }
    }

    /// Whether the runs of uses, and one more with this access, are all reads.
    #[inline]
    fn has_only_reads_with(&self, access: Access) -> bool {
        access == Access::Read && !self.repeated.first().is_some_and(RepeatedUse::has_written)
    }

    /// Counts a use, and says whether it deserves an event of its own.
    #[inline]
    pub(super) fn wants_mark(&mut self) -> bool {
        self.hand_overs.used()
    }

    #[inline]
    pub(super) fn stamp(&mut self, line: &Arc<Timeline>, seq: u64, span: Span, access: Access) {
        let is_same =
            |repeated: &&mut RepeatedUse| repeated.line.id() == line.id() && repeated.span == span;
        match self.repeated.iter_mut().find(is_same) {
            Some(repeated) => repeated.last[access as usize] = seq,
            None => self.begin_repeats(line, seq, span, access),
        }
    }

    #[inline(never)]
    fn begin_repeats(&mut self, line: &Arc<Timeline>, seq: u64, span: Span, access: Access) {
        if !self.has_only_reads_with(access) || self.repeated.len() == MOST_READERS {
            self.end_repeats();
        } else if let Some(own) = self
            .repeated
            .iter()
            .position(|repeated| repeated.line.id() == line.id())
        {
            let ended = self.repeated.swap_remove(own);
            self.note_repeats(ended);
        }
        let mut last = [0; 2];
        last[access as usize] = seq;
        self.repeated.push(RepeatedUse {
            line: line.clone(),
            span,
            last,
        });
    }

    /// Enters an exec that has just been ordered on `line`. Says whether the slot is tied to that stream for it,
    /// which it is if other execs there may conflict with it, since their steady launches tell nobody.
    pub(super) fn add_exec(
        &mut self,
        ordering: &Arc<ExecOrdering>,
        usage: &Usage,
        line: u64,
    ) -> bool {
        let execs = self.execs.get_or_insert_default();
        let rivals = &execs[usize::from(usage.access() == Access::Read)..];
        let is_tied = rivals.iter().any(|rivals| rivals.has_any_tied_to(line));
        let exec = ExecUse {
            ordering: ordering.clone(),
            usage: usage.clone(),
        };
        execs[usage.access() as usize].insert(exec, is_tied.then_some(line));
        is_tied
    }

    /// Removes an exec, and keeps its `last` launch as an ordinary use.
    pub(super) fn withdraw(&mut self, ordering: &Arc<ExecOrdering>, last: Option<&Point>) {
        let mut all = self.execs.iter_mut().flat_map(|execs| execs.iter_mut());
        if let Some(exec) = all.find_map(|execs| execs.remove(ordering)) {
            // A run that was noted after the launch would hide it.
            self.end_repeats();
            note_launch(&mut self.hazards, &exec.usage, last);
            self.forget_finished_uses();
        }
    }

    fn end_repeats(&mut self) {
        while let Some(ended) = self.repeated.pop() {
            self.note_repeats(ended);
        }
    }

    fn note_repeats(
        &mut self,
        RepeatedUse {
            line,
            span,
            last: [read, write],
        }: RepeatedUse,
    ) {
        let mut point = Point { line, seq: write };
        if write > 0 {
            self.hazards.record(span, Access::Write, &point, |_| false);
        }
        if read > write {
            point.seq = read;
            self.hazards.record(span, Access::Read, &point, |earlier| {
                is_in_order(earlier, &point)
            });
        }
        self.forget_finished_uses();
    }

    fn forget_finished_uses(&mut self) {
        if self.hazards.ranges() > self.prune_at.max(64) {
            self.hazards.retain(|point| !point.is_known_past());
            self.prune_at = 2 * self.hazards.ranges();
        }
    }
}

/// Keeps the `last` launch of an exec that has left a slot as an ordinary use.
fn note_launch(hazards: &mut Hazards<Point>, usage: &Usage, last: Option<&Point>) {
    for ((span, access), point) in usage.iter().zip(last.into_iter().cycle()) {
        hazards.merge(span, access, point, |earlier| is_in_order(earlier, point));
    }
}

fn is_in_order(earlier: &Point, later: &Point) -> bool {
    earlier.line.id() == later.line.id() && earlier.seq <= later.seq
}
