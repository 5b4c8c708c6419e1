//! Deferred release: things wait here until the GPU is done with them.

use std::cell::Cell;
use std::collections::VecDeque;
use std::mem;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use smallvec::SmallVec;

use super::{Device, Point, Points, Timeline};
use crate::error::Result;
use crate::runtime::{
    Relaxed, ThreadFlag, catch, forked, in_callback, lock, release_orphans, retry_once,
};
use crate::track::Span;

/// Releases that block are made at the next module load, pinned allocation or conditional once this many, or
/// this many bytes, are waiting.
const MOST_BLOCKING: usize = 64;
const MOST_BLOCKING_BYTES: usize = 256 << 20;

/// A thread that waits for all releases so far ends a *round*. It waits for the items of that round and of earlier
/// ones, whichever thread is releasing them, and is not held up for ever by threads that go on dropping things.
static ROUND: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static DEFERRING: Cell<bool> = const { Cell::new(false) };
    /// The round of the item that this thread is releasing. What that retires in turn is of the same round.
    static RELEASING: Cell<Option<u64>> = const { Cell::new(None) };
}

/// Whether this thread holds a lock under which nothing may be released, or is making a release.
pub(super) fn is_deferring_releases() -> bool {
    DEFERRING.get()
}

/// When something may be dropped.
pub(crate) enum ReleaseAfter {
    Now,
    Points(Points),
    /// After the uses of this slot have finished. The slot is given up.
    Slot(u32),
    /// After the uses so far of these bytes of a slot have finished.
    Uses(u32, Span),
    /// After all work issued on the device so far.
    Everything,
}

impl ReleaseAfter {
    /// The work issued on `line` so far.
    pub(crate) fn latest(line: &Arc<Timeline>) -> Self {
        Self::Points([line.latest()].into_iter().collect())
    }
}

struct PendingRelease {
    after: ReleaseAfter,
    /// The bytes that the value holds, if dropping it waits for the whole device.
    blocking: Option<usize>,
    round: u64,
    _value: Box<dyn Send>,
}

#[derive(Default)]
pub(super) struct ReleaseQueue {
    lists: Mutex<ReleaseLists>,
    /// Signalled when an item is released or put on a list.
    changed: Condvar,
}

impl ReleaseQueue {
    fn signal(&self, lists: MutexGuard<'_, ReleaseLists>) {
        if lists.waiters > 0 {
            self.changed.notify_all();
        }
    }

    /// Waits while other threads hold all the items up to `round` that are left. Says whether any are.
    fn has_items_up_to(&self, round: u64) -> bool {
        let has_any = |lists: &ReleaseLists| lists.unreleased.iter().any(|one| one.0 <= round);
        let others_hold_all = |lists: &mut ReleaseLists| {
            let mut listed = lists
                .new
                .iter()
                .chain(&lists.waiting)
                .chain(&lists.blocking);
            has_any(lists) && !listed.any(|item| item.round <= round)
        };
        let mut lists = lock(&self.lists);
        lists.waiters += 1;
        let lists = self.changed.wait_while(lists, others_hold_all);
        let mut lists = lists.unwrap_or_else(PoisonError::into_inner);
        lists.waiters -= 1;
        has_any(&lists)
    }
}

#[derive(Default)]
struct ReleaseLists {
    new: VecDeque<PendingRelease>,
    waiting: VecDeque<PendingRelease>,
    blocking: VecDeque<PendingRelease>,
    blocking_bytes: usize,
    /// For each round that has any, how many of its items are on a list or in some thread's hands.
    unreleased: SmallVec<[(u64, usize); 2]>,
    /// How many threads wait for the queue to change.
    waiters: usize,
}

impl ReleaseLists {
    fn count_unreleased(&mut self, round: u64, change: isize) {
        match self.unreleased.iter_mut().find(|one| one.0 == round) {
            Some((_, count)) => *count = count.wrapping_add_signed(change),
            None => self.unreleased.push((round, 1)),
        }
        self.unreleased.retain(|one| one.1 > 0);
    }
}

/// A guard under which what this thread retires is only queued. It is for code that holds a lock.
pub(crate) struct ReleaseDeferral(Device, Option<ThreadFlag>);

impl Drop for ReleaseDeferral {
    #[inline]
    fn drop(&mut self) {
        if self.1.take().is_some_and(|flag| flag.is_outermost()) {
            self.0.release_in_passing();
        }
    }
}

/// A user's value. Its destructor runs as a release does: under no lock, in no callback, unable
/// to break a capture, and with its panic caught.
pub(crate) struct UserValue<T: Send + 'static>(Device, Option<T>);

impl<T: Send + 'static> UserValue<T> {
    pub(crate) fn new(device: Device, value: T) -> Self {
        Self(device, Some(value))
    }

    #[inline]
    pub(crate) fn get(&self) -> &T {
        self.1.as_ref().expect("present until dropped")
    }

    pub(crate) fn get_mut(&mut self) -> &mut T {
        self.1.as_mut().expect("present until dropped")
    }
}

impl<T: Send + 'static> Drop for UserValue<T> {
    fn drop(&mut self) {
        self.0.retire(ReleaseAfter::Now, self.1.take());
    }
}

impl Device {
    /// Drops `value` when that is safe. Callable anywhere but under the tracker's lock.
    pub(crate) fn retire(&self, after: ReleaseAfter, value: impl Send + 'static) {
        self.enqueue(after, None, Box::new(value));
    }

    /// Calls `release` at the time when a [retired](Self::retire) value would be dropped.
    pub(crate) fn run_after(&self, after: ReleaseAfter, release: impl FnOnce() + Send + 'static) {
        self.retire(after, scopeguard::guard((), |()| release()));
    }

    /// [Retires](Self::retire) a value whose destructor waits for the whole device.
    pub(crate) fn retire_blocking(
        &self,
        after: ReleaseAfter,
        bytes: usize,
        value: impl Send + 'static,
    ) {
        self.enqueue(after, Some(bytes), Box::new(value));
    }

    #[inline]
    pub(crate) fn defer_releases(&self) -> ReleaseDeferral {
        ReleaseDeferral(*self, Some(ThreadFlag::raise(&DEFERRING)))
    }

    /// Frees everything that was dropped and that the GPU has finished with. This call may wait for
    /// the GPU.
    ///
    /// Most dropped objects are freed in the course of other calls. Freeing a module, pinned
    /// memory or an exec with conditionals makes CUDA wait for the whole device, so the library puts that off until this call, a
    /// [trim](Self::trim), or an allocation that runs out of memory. Once 64 such objects or 256
    /// MiB are waiting, the next module load, pinned allocation or conditional frees them too.
    ///
    /// Registered and managed memory count as pinned memory here.
    ///
    /// A buffer that was dropped while in use on several streams or on a borrowed stream, and the
    /// pages of an arena whose largest graph was dropped while it ran, go back to the driver only
    /// after that work. The library checks on them when it next frees something, when memory runs
    /// out, and in this call.
    ///
    /// Some things are never freed:
    ///
    /// - a device's default pool, and the library's own stream and kernels;
    /// - a value given to `mem::forget`, or a closure that owns its own exec;
    /// - anything that may still be in use on a device that was lost to a fault;
    /// - anything that CUDA fails twice to free. A warning then goes to `log`.
    pub fn collect(&self) -> Result<()> {
        self.release_all(false)
    }

    /// Makes a call that releases `what`, from the destructor of something retired.
    pub(crate) fn release(&self, what: &str, call: impl Fn() -> Result<()>) {
        if let Err(error) = retry_once(|| self.run(&call))
            && !self.is_lost()
        {
            log::warn!("{what} was not released: {error}");
        }
    }

    /// The work on these bytes of a slot that is not known to have finished.
    pub(crate) fn unfinished_work(&self, slot: u32, span: Span) -> Points {
        lock(&self.0.tracker).outstanding(slot, span)
    }

    pub(crate) fn collect_if_due(&self) -> Result<()> {
        let lists = lock(&self.0.retired.lists);
        let due =
            lists.blocking.len() >= MOST_BLOCKING || lists.blocking_bytes >= MOST_BLOCKING_BYTES;
        drop(lists);
        if due { self.collect() } else { Ok(()) }
    }

    /// Collects, and if `wait` also what the GPU has yet to finish with, or another thread is releasing.
    pub(crate) fn release_all(&self, wait: bool) -> Result<()> {
        let queue = &self.0.retired;
        self.run_relaxed(|| {
            let deferring = ThreadFlag::raise(&DEFERRING);
            if wait && deferring.is_outermost() {
                let round = ROUND.fetch_add(1, Ordering::SeqCst);
                while queue.has_items_up_to(round) {
                    self.release_listed(true)?;
                }
            } else {
                // A release may retire more, as an exec does its buffers.
                while self.release_listed(wait)? {}
            }
            release_orphans();
            self.forget_finished_timelines();
            Ok(())
        })
    }

    /// Goes through every list once, and says whether it released anything that had been waiting.
    fn release_listed(&self, wait: bool) -> Result<bool> {
        self.release_new();
        let mut lists = lock(&self.0.retired.lists);
        let mut items = mem::take(&mut lists.waiting);
        items.append(&mut lists.blocking);
        lists.blocking_bytes = 0;
        drop(lists);
        let mut result = Ok(false);
        for item in items {
            let passed = item.has_passed(wait);
            self.release_or_requeue(item, matches!(passed, Ok(true)));
            result = result.and_then(|any| Ok(any | passed?));
        }
        result
    }

    fn enqueue(&self, after: ReleaseAfter, blocking: Option<usize>, _value: Box<dyn Send>) {
        let round = RELEASING
            .get()
            .unwrap_or_else(|| ROUND.load(Ordering::SeqCst));
        let item = PendingRelease {
            after,
            blocking,
            round,
            _value,
        };
        if forked() {
            return mem::forget(item);
        }
        let mut lists = lock(&self.0.retired.lists);
        lists.count_unreleased(round, 1);
        lists.new.push_back(item);
        self.0.retired.signal(lists);
        if !DEFERRING.get() {
            self.release_in_passing();
        }
    }

    /// Does a bounded amount of work for each item retired, and never waits for the GPU.
    fn release_in_passing(&self) {
        if forked() || in_callback() || lock(&self.0.retired.lists).new.is_empty() {
            return;
        }
        let _deferring = ThreadFlag::raise(&DEFERRING);
        // What holds no CUDA object is still released when the context is gone.
        let _selected = self.select();
        let Ok(_relaxed) = Relaxed::insist() else {
            return;
        };
        let mut misses = 0;
        while misses < 2 {
            self.release_new();
            let Some(item) = lock(&self.0.retired.lists).waiting.pop_front() else {
                break;
            };
            let passed = matches!(item.has_passed(false), Ok(true));
            misses += usize::from(!passed);
            self.release_or_requeue(item, passed);
        }
        release_orphans();
    }

    fn release_new(&self) {
        loop {
            let Some(mut item) = lock(&self.0.retired.lists).new.pop_front() else {
                break;
            };
            item.after = match item.after {
                ReleaseAfter::Slot(slot) => {
                    ReleaseAfter::Points(lock(&self.0.tracker).remove_slot(slot))
                }
                ReleaseAfter::Uses(slot, span) => {
                    ReleaseAfter::Points(self.unfinished_work(slot, span))
                }
                ReleaseAfter::Everything => ReleaseAfter::Points(self.latest_points()),
                settled => settled,
            };
            // Polling also marks the stream now, before later work could delay the release.
            let passed = matches!(item.has_passed(false), Ok(true)) && item.blocking.is_none();
            self.release_or_requeue(item, passed);
        }
    }

    fn release_or_requeue(&self, item: PendingRelease, release: bool) {
        let (queue, round) = (&self.0.retired, item.round);
        if release {
            let outer = RELEASING.replace(Some(round));
            let released = catch(|| drop(item));
            RELEASING.set(outer);
            if let Err(message) = released {
                log::error!("a destructor panicked during a release: {message}");
            }
        } else if self.is_lost() {
            // The device is lost, so there is no way to learn that the GPU has finished with it.
            mem::forget(item);
        } else {
            let mut lists = lock(&queue.lists);
            lists.blocking_bytes += item.blocking.unwrap_or(0);
            if item.blocking.is_some() {
                lists.blocking.push_back(item);
            } else {
                lists.waiting.push_back(item);
            }
            return queue.signal(lists);
        }
        let mut lists = lock(&queue.lists);
        lists.count_unreleased(round, -1);
        queue.signal(lists);
    }
}

impl PendingRelease {
    fn has_passed(&self, wait: bool) -> Result<bool> {
        let ReleaseAfter::Points(points) = &self.after else {
            return Ok(true);
        };
        if wait {
            Point::wait_all(points)?;
        }
        Point::poll_all(points)
    }
}
