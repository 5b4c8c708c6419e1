//! The ordering state of every resource on one device, behind the device's lock.

use std::mem;
use std::sync::Arc;

use super::{ExecOrdering, Point, Points, Timeline};
use crate::track::{Access, HandOvers, Hazards, Span, Usage};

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
    /// The latest run of uses of one range on one stream, not yet in `hazards`. While it lasts,
    /// another such use costs a comparison.
    repeated: Option<RepeatedUse>,
    /// The execs that read only, and those that write. Each stands for its latest launch, so that a
    /// launch need not visit its buffers.
    execs: [Vec<ExecUse>; 2],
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

struct ExecUse {
    ordering: Arc<ExecOrdering>,
    usage: Usage,
    /// The stream that the exec was last ordered on.
    line: u64,
    /// Whether the exec already knows that it must check this slot again.
    dirty: bool,
}

impl Tracker {
    pub(super) fn add_slot(&mut self, ready: Option<Point>) -> u32 {
        let index = self.vacant.pop().unwrap_or_else(|| {
            self.slots.push(Slot::default());
            self.slots.len() as u32 - 1
        });
        if let Some(point) = ready {
            self.slot(index)
                .hazards
                .record(Span::ALL, Access::Write, &point);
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
    /// Its stream's id; 0 for the host.
    pub(super) line: u64,
    /// Whether the use is several CUDA calls. Even an exec on the same stream must then not launch between them.
    pub(super) exclusive: bool,
    pub(super) exec: Option<&'a ExecOrdering>,
}

impl Requester<'_> {
    pub(super) const HOST: Self = Self {
        line: 0,
        exclusive: true,
        exec: None,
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
        self.repeated.as_ref().is_some_and(|repeated| {
            repeated.line.id() == line
                && repeated.span == span
                && (access == Access::Read || repeated.last[Access::Write as usize] > 0)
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
        self.end_repeats();
        let mut crossed = false;
        self.hazards.conflicts(span, access, |point| {
            if point.line.id() != requester.line {
                crossed |= !point.is_known_past();
                point.join(points);
            }
        });
        let rivals = &mut self.execs[usize::from(access == Access::Read)..];
        for exec_use in rivals.iter_mut().flatten() {
            let same_stream = exec_use.line == requester.line;
            let itself = requester
                .exec
                .is_some_and(|exec| std::ptr::eq(exec, &*exec_use.ordering));
            if itself
                || (same_stream && !requester.exclusive)
                || !exec_use.usage.conflicts(span, access)
            {
                continue;
            }
            let newly_dirty = !mem::replace(&mut exec_use.dirty, true);
            if let Some(point) = exec_use
                .ordering
                .conflict(newly_dirty.then_some(index), requester.line)
            {
                crossed |= !point.is_known_past();
                point.join(points);
            }
        }
        if crossed && requester.line != 0 {
            self.hand_overs.crossed();
        }
    }

    /// Counts a use, and says whether it deserves an event of its own.
    #[inline]
    pub(super) fn wants_mark(&mut self) -> bool {
        self.hand_overs.used()
    }

    #[inline]
    pub(super) fn stamp(&mut self, line: &Arc<Timeline>, seq: u64, span: Span, access: Access) {
        match &mut self.repeated {
            Some(repeated) if repeated.line.id() == line.id() && repeated.span == span => {
                repeated.last[access as usize] = seq
            }
            _ => self.begin_repeats(line, seq, span, access),
        }
    }

    #[inline(never)]
    fn begin_repeats(&mut self, line: &Arc<Timeline>, seq: u64, span: Span, access: Access) {
        self.end_repeats();
        let mut last = [0; 2];
        last[access as usize] = seq;
        self.repeated = Some(RepeatedUse {
            line: line.clone(),
            span,
            last,
        });
    }

    /// Enters an exec that has just been ordered on `line`.
    pub(super) fn add_exec(&mut self, ordering: &Arc<ExecOrdering>, usage: &Usage, line: u64) {
        let execs = &mut self.execs[usage.access() as usize];
        match execs
            .iter_mut()
            .find(|exec_use| Arc::ptr_eq(&exec_use.ordering, ordering))
        {
            Some(exec_use) => (exec_use.line, exec_use.dirty) = (line, false),
            None => execs.push(ExecUse {
                ordering: ordering.clone(),
                usage: usage.clone(),
                line,
                dirty: false,
            }),
        }
    }

    /// Removes an exec, and keeps its `last` launch as an ordinary use.
    pub(super) fn withdraw(&mut self, ordering: &Arc<ExecOrdering>, last: Option<&Point>) {
        self.end_repeats();
        for execs in &mut self.execs {
            if let Some(at) = execs
                .iter()
                .position(|exec_use| Arc::ptr_eq(&exec_use.ordering, ordering))
            {
                let usage = execs.swap_remove(at).usage;
                for ((span, access), point) in usage.iter().zip(last.into_iter().cycle()) {
                    self.hazards.merge(span, access, point);
                }
            }
        }
    }

    fn end_repeats(&mut self) {
        let Some(RepeatedUse {
            line,
            span,
            last: [read, write],
        }) = self.repeated.take()
        else {
            return;
        };
        let mut point = Point { line, seq: write };
        if write > 0 {
            self.hazards.record(span, Access::Write, &point);
        }
        if read > write {
            point.seq = read;
            self.hazards.record(span, Access::Read, &point);
        }
        if self.hazards.ranges() > self.prune_at.max(64) {
            self.hazards.retain(|point| !point.is_known_past());
            self.prune_at = 2 * self.hazards.ranges();
        }
    }
}
