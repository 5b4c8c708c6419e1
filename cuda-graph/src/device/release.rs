//! Deferred release: things wait here until the GPU is done with them.

use std::cell::Cell;
use std::collections::VecDeque;
use std::mem;
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use super::{Device, Point, Points, Timeline};
use crate::error::Result;
use crate::runtime::{
    Relaxed, ThreadFlag, catch, forked, in_callback, lock, release_orphans, retry_once,
};
use crate::track::Span;

/// Releases that block are made at the next module load, pinned allocation or conditional once this many, or
/// this many bytes, are waiting.
const MOST_BLOCKING: (usize, usize) = (64, 256 << 20);

thread_local! {
    static DEFERRING: Cell<bool> = const { Cell::new(false) };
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
    _value: Box<dyn Send>,
}

#[derive(Default)]
pub(super) struct ReleaseQueue {
    lists: Mutex<ReleaseLists>,
    /// Signalled when a thread stops collecting.
    collected: Condvar,
}

#[derive(Default)]
struct ReleaseLists {
    new: VecDeque<PendingRelease>,
    waiting: VecDeque<PendingRelease>,
    blocking: VecDeque<PendingRelease>,
    blocking_bytes: usize,
    /// How many threads are collecting, and so may have taken items off the lists that they have yet to release.
    collectors: usize,
}

/// While it lives, what this thread retires is only queued. For code that holds a lock.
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
            lists.blocking.len() >= MOST_BLOCKING.0 || lists.blocking_bytes >= MOST_BLOCKING.1;
        drop(lists);
        if due { self.collect() } else { Ok(()) }
    }

    /// Collects, and if `wait` also what the GPU has yet to finish with, or another thread is releasing.
    pub(crate) fn release_all(&self, wait: bool) -> Result<()> {
        let queue = &self.0.retired;
        self.run_relaxed(|| {
            let deferring = ThreadFlag::raise(&DEFERRING);
            let wait_for_others = || {
                if wait && deferring.is_outermost() {
                    let lists = queue
                        .collected
                        .wait_while(lock(&queue.lists), |lists| lists.collectors > 0);
                    drop(lists.unwrap_or_else(PoisonError::into_inner));
                }
            };
            // A release may retire more, as an exec does its buffers.
            loop {
                wait_for_others();
                lock(&queue.lists).collectors += 1;
                let released = self.release_listed(wait);
                lock(&queue.lists).collectors -= 1;
                queue.collected.notify_all();
                if !released? {
                    break;
                }
            }
            wait_for_others();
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
        let item = PendingRelease {
            after,
            blocking,
            _value,
        };
        if forked() {
            return mem::forget(item);
        }
        lock(&self.0.retired.lists).new.push_back(item);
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
        if release {
            if let Err(message) = catch(|| drop(item)) {
                log::error!("a destructor panicked during a release: {message}");
            }
        } else if self.is_lost() {
            // The device is lost, so there is no way to learn that the GPU has finished with it.
            mem::forget(item);
        } else {
            let mut lists = lock(&self.0.retired.lists);
            lists.blocking_bytes += item.blocking.unwrap_or(0);
            if item.blocking.is_some() {
                &mut lists.blocking
            } else {
                &mut lists.waiting
            }
            .push_back(item);
        }
    }
}

impl PendingRelease {
    fn has_passed(&self, wait: bool) -> Result<bool> {
        let ReleaseAfter::Points(points) = &self.after else {
            return Ok(true);
        };
        if wait {
            points.iter().try_for_each(Point::wait)?;
        }
        Point::poll_all(points)
    }
}
