//! The one clock: a stream's operations, numbered, and the events that stand for them.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use cuda_graph_sys::{self as sys, CUevent_st, CUstream_st};
use smallvec::SmallVec;

use super::Device;
use super::event::{create_event, query_event};
use crate::error::{Result, bail};
use crate::runtime::{Owned, RawHandle, cuda, lock, next_id, retry_once};
use crate::track::{Stamp, Stamps};

/// At every multiple of this many marks, look for some that have passed.
const MARKS_BETWEEN_POLLS: usize = 32;
/// Past this many unfinished marks the oldest is reused, and its waiters take the next.
const MOST_MARKS: usize = 4096;
const MOST_AWAITED: usize = 64;

type SharedEvent = Arc<Owned<CUevent_st>>;
pub(crate) type Points = SmallVec<[Point; 4]>;

/// A stream's history. It outlives the stream for as long as anything refers to its work.
pub(crate) struct Timeline {
    id: u64,
    device: Device,
    raw: RawHandle<CUstream_st>,
    /// A borrowed stream cannot be reached later, so each operation is marked at once.
    borrowed: bool,
    /// An operation takes its number after it is enqueued, so an event recorded after reading
    /// this covers all operations up to what was read.
    issued: AtomicU64,
    done: AtomicU64,
    marks: Mutex<TimelineEvents>,
}

#[derive(Default)]
struct TimelineEvents {
    state: StreamPhase,
    stream: Option<Owned<CUstream_st>>,
    /// Each covers all operations up to its number. Ascending.
    recorded: VecDeque<(u64, SharedEvent)>,
    spare: Vec<SharedEvent>,
    awaited: Vec<AwaitedTimeline>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum StreamPhase {
    #[default]
    Open,
    /// The stream is being captured. The last mark covers all its real work.
    Fenced,
    /// The stream has been dropped. The last mark covers all its work.
    Closed,
}

/// How far along another timeline this one has waited.
struct AwaitedTimeline {
    id: u64,
    surely: u64,
    /// How far the stream has got if the user's own events count too, which other code may have recorded again.
    probably: u64,
}

/// The moment when a timeline has finished its operations up to `seq`.
#[derive(Clone)]
pub(crate) struct Point {
    pub(crate) line: Arc<Timeline>,
    pub(crate) seq: u64,
}

impl Timeline {
    pub(crate) fn create(device: Device, priority: i32) -> Result<Arc<Self>> {
        let stream = device.run_relaxed(|| {
            // SAFETY: the output is a valid place, and takes a new stream.
            unsafe {
                Owned::create(|raw| {
                    cuda!(cudaStreamCreateWithPriority(
                        raw,
                        sys::cudaStreamNonBlocking,
                        priority
                    ))
                })
            }
        })?;
        Ok(Self::new(device, stream.raw(), Some(stream)))
    }

    pub(super) fn new(
        device: Device,
        raw: sys::cudaStream_t,
        stream: Option<Owned<CUstream_st>>,
    ) -> Arc<Self> {
        let this = Arc::new(Self {
            id: next_id(),
            device,
            raw: RawHandle(raw),
            borrowed: stream.is_none(),
            issued: AtomicU64::new(0),
            done: AtomicU64::new(0),
            marks: Mutex::new(TimelineEvents {
                stream,
                ..TimelineEvents::default()
            }),
        });
        device.register(this.clone());
        this
    }

    pub(crate) fn id(&self) -> u64 {
        self.id
    }

    pub(crate) fn device(&self) -> Device {
        self.device
    }

    /// The stream's handle. It is sure to be valid only during a call that was given the stream.
    pub(crate) fn raw(&self) -> sys::cudaStream_t {
        self.raw.0
    }

    pub(crate) fn is_borrowed(&self) -> bool {
        self.borrowed
    }

    #[inline]
    pub(crate) fn issued(&self) -> u64 {
        self.issued.load(Ordering::SeqCst)
    }

    pub(crate) fn latest(self: &Arc<Self>) -> Point {
        self.point(self.issued())
    }

    pub(crate) fn point(self: &Arc<Self>, seq: u64) -> Point {
        let line = self.clone();
        Point { line, seq }
    }

    pub(super) fn reached(&self, seq: u64) {
        self.done.fetch_max(seq, Ordering::SeqCst);
    }

    /// Numbers the operation that was just enqueued, with an event of its own if `mark`.
    #[inline]
    pub(crate) fn advance(&self, mark: bool) -> u64 {
        if mark || self.borrowed {
            return self.advance_marked();
        }
        self.issued.fetch_add(1, Ordering::SeqCst) + 1
    }

    fn advance_marked(&self) -> u64 {
        let mut marks = lock(&self.marks);
        let seq = self.issued.fetch_add(1, Ordering::SeqCst) + 1;
        // The work is already enqueued, so failing is no option. An owned stream can still be
        // marked on demand; a borrowed one cannot, so its work must end now.
        if retry_once(|| self.record(&mut marks)).is_err() && self.borrowed {
            drop(marks);
            if let Err(error) = self.synchronize() {
                self.device.lose(error);
            }
        }
        seq
    }

    /// Makes `enqueue` an operation on the stream, in a call that was not given the stream. It is not run
    /// if the stream is borrowed, being captured or dropped.
    pub(crate) fn issue_if_reachable(&self, enqueue: impl FnOnce()) {
        let marks = lock(&self.marks);
        if !self.borrowed && marks.state == StreamPhase::Open {
            enqueue();
            self.issued.fetch_add(1, Ordering::SeqCst);
        }
    }

    pub(crate) fn synchronize(&self) -> Result<u64> {
        let seq = self.issued();
        self.device
            // SAFETY: callers name the stream, so it is live.
            .run_relaxed(|| unsafe { cuda!(cudaStreamSynchronize(self.raw())) })?;
        self.reached(seq);
        Ok(seq)
    }

    fn has_awaited(&self, point: &Point) -> bool {
        let covers =
            |awaited: &AwaitedTimeline| awaited.id == point.line.id && awaited.surely >= point.seq;
        point.line.id == self.id || lock(&self.marks).awaited.iter().any(covers)
    }

    /// Whether later work on this stream is not yet known to follow `point`.
    pub(super) fn must_wait_for(&self, point: &Point) -> bool {
        !point.is_known_past() && !self.has_awaited(point)
    }

    /// Makes later work on this stream wait for `point`.
    pub(crate) fn wait_for(&self, point: &Point) -> Result<()> {
        if self.has_awaited(point) {
            return Ok(());
        }
        let mut seq = point.seq;
        if let Some((covered, mark)) = point.line.mark_for(point.seq)? {
            // SAFETY: callers name the stream, and `mark` keeps the event.
            unsafe { cuda!(cudaStreamWaitEvent(self.raw(), mark.raw(), 0)) }?;
            seq = covered;
        }
        self.note_awaited(point, seq);
        Ok(())
    }

    pub(super) fn note_awaited(&self, point: &Point, surely: u64) {
        let awaited = &mut lock(&self.marks).awaited;
        if let Some(known) = awaited.iter_mut().find(|known| known.id == point.line.id) {
            known.surely = known.surely.max(surely);
            known.probably = known.probably.max(point.seq);
            return;
        }
        if awaited.len() == MOST_AWAITED {
            awaited.remove(0);
        }
        awaited.push(AwaitedTimeline {
            id: point.line.id,
            surely,
            probably: point.seq,
        });
    }

    /// The other timelines that this one has waited for, and how far.
    pub(super) fn awaited(&self) -> Vec<(u64, u64)> {
        let awaited = &lock(&self.marks).awaited;
        awaited.iter().map(|one| (one.id, one.probably)).collect()
    }

    /// Covers all work so far with an event, since one recorded inside a capture is useless
    /// outside it. The stream is left alone until [`reopen`](Self::reopen).
    pub(crate) fn fence(&self) -> Result<()> {
        self.cover_all(&mut lock(&self.marks), StreamPhase::Fenced)
    }

    /// Whether the stream has not been dropped, and is not being captured by the library.
    pub(crate) fn is_open(&self) -> bool {
        lock(&self.marks).state == StreamPhase::Open
    }

    pub(crate) fn reopen(&self) {
        lock(&self.marks).state = StreamPhase::Open;
    }

    /// Covers all work with a last event, as the stream is dropped. Returns the stream if it is ours.
    pub(super) fn close(&self) -> Result<Option<Owned<CUstream_st>>> {
        let mut marks = lock(&self.marks);
        self.cover_all(&mut marks, StreamPhase::Closed)?;
        Ok(marks.stream.take())
    }

    /// How many of its operations have yet to finish. It may overstate by those since the last time it was asked.
    pub(super) fn backlog(self: &Arc<Self>) -> Result<u64> {
        let latest = self.latest();
        // This also leaves an event, by which a later call learns how far the stream has come.
        if !latest.poll()? {
            let mut marks = lock(&self.marks);
            let passed = marks
                .recorded
                .partition_point(|mark| matches!(query_event(self.device, &mark.1), Ok(true)));
            self.reached(
                passed
                    .checked_sub(1)
                    .map_or(0, |last| marks.recorded[last].0),
            );
            self.recycle(&mut marks);
        }
        Ok(latest.seq.saturating_sub(self.done.load(Ordering::SeqCst)))
    }

    /// Frees the events that have passed, and says whether the timeline is over.
    pub(super) fn tidy(&self) -> bool {
        let mut marks = lock(&self.marks);
        self.poll_mark(&marks, marks.recorded.len().saturating_sub(1));
        self.recycle(&mut marks);
        marks.spare.clear();
        marks.state == StreamPhase::Closed && marks.recorded.is_empty()
    }

    fn cover_all(&self, marks: &mut TimelineEvents, state: StreamPhase) -> Result<()> {
        let marked = marks.recorded.back().map_or(0, |mark| mark.0);
        let covered = marked.max(self.done.load(Ordering::SeqCst));
        if covered < self.issued() && !self.borrowed {
            self.record(marks)?;
        }
        marks.state = state;
        Ok(())
    }

    /// The earliest event that covers `seq`, and how far it covers. None if `seq` has passed.
    fn mark_for(&self, seq: u64) -> Result<Option<(u64, SharedEvent)>> {
        let mut marks = lock(&self.marks);
        if self.done.load(Ordering::SeqCst) >= seq {
            return Ok(None);
        }
        let at = marks.recorded.partition_point(|mark| mark.0 < seq);
        if at < marks.recorded.len() {
            return Ok(Some(marks.recorded[at].clone()));
        }
        if self.borrowed || marks.state != StreamPhase::Open {
            bail!(
                Cuda,
                "no event could be recorded after work on a stream that is now out of reach"
            );
        }
        self.record(&mut marks)?;
        Ok(marks.recorded.back().cloned())
    }

    fn record(&self, marks: &mut TimelineEvents) -> Result<()> {
        let count = marks.recorded.len();
        if count > 0 && count.is_multiple_of(MARKS_BETWEEN_POLLS) {
            self.poll_mark(marks, count / 2);
        }
        self.recycle(marks);
        let mark = match marks.spare.pop() {
            Some(mark) => mark,
            None => Arc::new(create_event(self.device, sys::cudaEventDisableTiming)?),
        };
        let seq = self.issued();
        self.device
            // SAFETY: the stream is open and ours, or the caller names it.
            .run_even_if_lost(|| unsafe { cuda!(cudaEventRecord(mark.raw(), self.raw())) })?;
        marks.recorded.push_back((seq, mark));
        Ok(())
    }

    fn poll_mark(&self, marks: &TimelineEvents, at: usize) {
        if let Some((seq, mark)) = marks.recorded.get(at)
            && matches!(query_event(self.device, mark), Ok(true))
        {
            self.reached(*seq);
        }
    }

    fn recycle(&self, marks: &mut TimelineEvents) {
        let done = self.done.load(Ordering::SeqCst);
        while marks
            .recorded
            .front()
            .is_some_and(|mark| mark.0 <= done || marks.recorded.len() >= MOST_MARKS)
        {
            // An event that a thread still waits on must not be recorded again.
            let oldest = marks.recorded.pop_front().map(|mark| mark.1);
            let unused = oldest.filter(|mark| Arc::strong_count(mark) == 1);
            marks.spare.extend(unused);
        }
    }
}

impl Point {
    /// Whether the point is already known to have passed. Makes no CUDA call.
    #[inline]
    pub(crate) fn is_known_past(&self) -> bool {
        self.line.done.load(Ordering::SeqCst) >= self.seq
    }

    /// Asks CUDA whether it has passed.
    pub(crate) fn poll(&self) -> Result<bool> {
        let Some((seq, mark)) = self.line.mark_for(self.seq)? else {
            return Ok(true);
        };
        let passed = query_event(self.line.device, &mark)?;
        if passed {
            self.line.reached(seq);
        }
        Ok(passed)
    }

    /// Polls every point, so that each is marked now rather than after later work.
    pub(crate) fn poll_all(points: &[Self]) -> Result<bool> {
        points
            .iter()
            .try_fold(true, |all, point| Ok(point.poll()? && all))
    }

    /// Blocks until every point has passed.
    pub(crate) fn wait_all(points: &[Self]) -> Result<()> {
        points.iter().try_for_each(Self::wait)
    }

    /// Blocks until the point has passed.
    pub(crate) fn wait(&self) -> Result<()> {
        let Some((seq, mark)) = self.line.mark_for(self.seq)? else {
            return Ok(());
        };
        let _relaxed = self.line.device.relax()?;
        self.line
            .device
            // SAFETY: `mark` keeps the event.
            .note(unsafe { cuda!(cudaEventSynchronize(mark.raw())) })?;
        self.line.reached(seq);
        Ok(())
    }

    /// Makes a stream that has no timeline wait for it.
    pub(super) fn make_stream_wait(&self, stream: &Owned<CUstream_st>) -> Result<()> {
        let Some((_, mark)) = self.line.mark_for(self.seq)? else {
            return Ok(());
        };
        // SAFETY: both handles are kept.
        unsafe { cuda!(cudaStreamWaitEvent(stream.raw(), mark.raw(), 0)) }
    }

    /// Adds this to a list that keeps the latest point of each timeline.
    pub(crate) fn join<A: smallvec::Array<Item = Self>>(&self, points: &mut SmallVec<A>) {
        match points
            .iter_mut()
            .find(|known| known.line.id == self.line.id)
        {
            Some(known) => known.seq = known.seq.max(self.seq),
            None => points.push(self.clone()),
        }
    }
}

impl Stamp for Point {
    fn add_to(&self, stamps: &mut Stamps<Self>) {
        if stamps.len() >= 8 {
            stamps.retain(|stamp| !stamp.is_known_past());
        }
        self.join(stamps);
    }
}
