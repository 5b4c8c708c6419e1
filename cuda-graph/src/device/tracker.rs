//! The ordering state of every resource on one device, behind the device's lock.

use std::mem;
use std::sync::Arc;

use super::{Point, Points, Runs, Timeline};
use crate::track::{Access, Crossing, Hazards, Span, Usage};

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
    streak: Option<Streak>,
    /// The execs that read only, and those that write. Each stands for its latest launch, so that a
    /// launch need not visit its buffers.
    execs: [Vec<Member>; 2],
    /// Operations that have been ordered and are being enqueued, by access.
    holds: [u32; 2],
    crossing: Crossing,
}

struct Streak {
    line: Arc<Timeline>,
    span: Span,
    /// The numbers of the last read and the last write; 0 for none.
    last: [u64; 2],
}

struct Member {
    runs: Arc<Runs>,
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
        let points = self.outstanding(index);
        *self.slot(index) = Slot::default();
        self.vacant.push(index);
        points
    }

    /// The unfinished work on a slot that has no owner, and so no exec.
    pub(super) fn outstanding(&mut self, index: u32) -> Points {
        let mut points = Points::new();
        self.slot(index)
            .conflicts(index, Span::ALL, Access::Write, Asker::HOST, &mut points);
        points.retain(|point| !point.is_known_past());
        points
    }

    #[inline]
    pub(super) fn slot(&mut self, index: u32) -> &mut Slot {
        &mut self.slots[index as usize]
    }
}

/// Who wants to use a slot.
#[derive(Clone, Copy)]
pub(super) struct Asker<'a> {
    /// Its stream's id; 0 for the host.
    pub(super) line: u64,
    /// It is several CUDA calls, between which even its own stream's execs must not launch.
    pub(super) exclusive: bool,
    pub(super) exec: Option<&'a Runs>,
}

impl Asker<'_> {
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

    #[inline]
    pub(super) fn hold(&mut self, access: Access) {
        self.holds[access as usize] += 1;
    }

    #[inline]
    pub(super) fn let_go(&mut self, access: Access) {
        self.holds[access as usize] -= 1;
    }

    /// Whether a use was already ordered by the streak that it would continue.
    #[inline]
    pub(super) fn continues(&self, line: u64, span: Span, access: Access) -> bool {
        self.streak.as_ref().is_some_and(|streak| {
            streak.line.id() == line
                && streak.span == span
                && (access == Access::Read || streak.last[Access::Write as usize] > 0)
        })
    }

    /// Adds what a use must wait for to `points`, and tells the execs that it conflicts with.
    pub(super) fn conflicts(
        &mut self,
        index: u32,
        span: Span,
        access: Access,
        asker: Asker<'_>,
        points: &mut Points,
    ) {
        self.end_streak();
        let mut crossed = false;
        self.hazards.conflicts(span, access, |point| {
            if point.line.id() != asker.line {
                crossed |= !point.is_known_past();
                point.join(points);
            }
        });
        let rivals = &mut self.execs[usize::from(access == Access::Read)..];
        for member in rivals.iter_mut().flatten() {
            let same_stream = member.line == asker.line;
            let itself = asker
                .exec
                .is_some_and(|exec| std::ptr::eq(exec, &*member.runs));
            if itself || (same_stream && !asker.exclusive) || !member.usage.conflicts(span, access)
            {
                continue;
            }
            let newly_dirty = !mem::replace(&mut member.dirty, true);
            if let Some(point) = member
                .runs
                .conflict(newly_dirty.then_some(index), asker.line)
            {
                crossed |= !point.is_known_past();
                point.join(points);
            }
        }
        if crossed && asker.line != 0 {
            self.crossing.crossed();
        }
    }

    /// Counts a use, and says whether it deserves an event of its own.
    #[inline]
    pub(super) fn wants_mark(&mut self) -> bool {
        self.crossing.used()
    }

    #[inline]
    pub(super) fn stamp(&mut self, line: &Arc<Timeline>, seq: u64, span: Span, access: Access) {
        match &mut self.streak {
            Some(streak) if streak.line.id() == line.id() && streak.span == span => {
                streak.last[access as usize] = seq
            }
            _ => self.begin_streak(line, seq, span, access),
        }
    }

    #[inline(never)]
    fn begin_streak(&mut self, line: &Arc<Timeline>, seq: u64, span: Span, access: Access) {
        self.end_streak();
        let mut last = [0; 2];
        last[access as usize] = seq;
        self.streak = Some(Streak {
            line: line.clone(),
            span,
            last,
        });
    }

    /// Enters an exec that has just been ordered on `line`.
    pub(super) fn enrol(&mut self, runs: &Arc<Runs>, usage: &Usage, line: u64) {
        let members = &mut self.execs[usage.access() as usize];
        match members
            .iter_mut()
            .find(|member| Arc::ptr_eq(&member.runs, runs))
        {
            Some(member) => (member.line, member.dirty) = (line, false),
            None => members.push(Member {
                runs: runs.clone(),
                usage: usage.clone(),
                line,
                dirty: false,
            }),
        }
    }

    /// Removes an exec, and keeps its `last` launch as an ordinary use.
    pub(super) fn withdraw(&mut self, runs: &Arc<Runs>, last: Option<&Point>) {
        self.end_streak();
        for members in &mut self.execs {
            if let Some(at) = members
                .iter()
                .position(|member| Arc::ptr_eq(&member.runs, runs))
            {
                let usage = members.swap_remove(at).usage;
                for ((span, access), point) in usage.iter().zip(last.into_iter().cycle()) {
                    self.hazards.merge(span, access, point);
                }
            }
        }
    }

    fn end_streak(&mut self) {
        let Some(Streak {
            line,
            span,
            last: [read, write],
        }) = self.streak.take()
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
