//! Ordering one operation: wait for its conflicts, enqueue it, stamp its resources.
//!
//! The enqueueing runs outside the device's lock, since it may block or be user code. Meanwhile the
//! operation holds its resources, and conflicting operations on other threads wait their turn.

use std::cell::Cell;
use std::sync::{Arc, MutexGuard, PoisonError};

use super::tracker::{Requester, Tracker};
use super::{Device, Points, Resource, Timeline};
use crate::error::{Result, bail};
use crate::runtime::{ThreadFlag, forked, lock};
use crate::track::{Access, Span};

/// A stream records an event at least this often, so that the tracker can learn that old work has finished
/// and forget it.
const MARK_EVERY: u64 = 4096;

thread_local! {
    static IN_FOREIGN: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is in a foreign closure that holds resources, and so must wait for no one.
#[inline]
pub(crate) fn in_foreign() -> bool {
    IN_FOREIGN.get()
}

/// How an operation uses some bytes of a resource.
#[derive(Clone, Copy)]
pub(crate) struct UseOf<R> {
    pub(crate) resource: R,
    pub(crate) span: Span,
    pub(crate) access: Access,
}

pub(crate) type ResourceUse<'a> = UseOf<&'a Resource>;
/// A use from which a share of the resource can be taken.
pub(crate) type SharedUse<'a> = UseOf<&'a Arc<Resource>>;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum EnqueueKind {
    /// One CUDA call.
    Single,
    /// User code, which may make any number.
    Foreign,
}

impl ResourceUse<'_> {
    pub(crate) fn address(&self) -> usize {
        self.resource.address + self.span.start
    }

    pub(crate) fn addresses(&self) -> Span {
        Span::new(self.address(), self.span.len())
    }
}

impl<'a> SharedUse<'a> {
    /// A write of all of `resource`.
    pub(crate) fn writing(resource: &'a Arc<Resource>) -> Self {
        Self {
            resource,
            span: Span::new(0, resource.bytes),
            access: Access::Write,
        }
    }

    /// What two uses that are the same have in common.
    pub(crate) fn identity(self) -> (u32, Span, Access) {
        (self.resource.slot, self.span, self.access)
    }
}

impl Device {
    /// Runs `enqueue` in its place in program order. `uses` are this device's; `line` may be
    /// another's.
    #[inline]
    pub(crate) fn issue<T>(
        &self,
        line: &Arc<Timeline>,
        uses: &[ResourceUse<'_>],
        mode: EnqueueKind,
        enqueue: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        self.check_steps(nonempty(uses).copied())?;
        for one in uses {
            one.resource.check_allocated()?;
        }
        let mut tracker = lock(&self.0.tracker);
        let (mut points, mut mark) = (None, false);
        let steady = |one: &ResourceUse<'_>| {
            let slot = tracker.slot(one.resource.slot);
            one.resource.kind.is_on_device()
                && !slot.is_held(one.access)
                && slot.continues(line.id(), one.span, one.access)
        };
        if mode == EnqueueKind::Foreign || !uses.iter().all(steady) {
            tracker =
                self.find_conflicts(tracker, line, uses, mode, points.insert(Points::new()))?;
            // The host will want to know when it can have its memory back.
            mark = nonempty(uses).any(|one| one.resource.kind.is_on_host());
        }
        let issued = line.issued();
        mark |= issued.is_multiple_of(MARK_EVERY) && issued > 0;
        for one in nonempty(uses) {
            let slot = tracker.slot(one.resource.slot);
            slot.hold(one.access);
            mark |= slot.wants_mark();
        }
        drop(tracker);

        let mut holding = HeldResources {
            device: *self,
            line,
            uses,
            mark,
            ordered: false,
        };
        if let Some(points) = points {
            // If the device has faulted, note that now. Dropping `holding` records an event, which would
            // fail too and be reported as the cause.
            line.device()
                .note(points.iter().try_for_each(|point| line.wait_for(point)))?;
        }
        holding.ordered = true;
        let _inside = (mode == EnqueueKind::Foreign).then(|| ThreadFlag::raise(&IN_FOREIGN));
        line.device().note(enqueue())
    }

    /// Adds to `points` what the uses must wait for.
    #[inline(never)]
    fn find_conflicts(
        &self,
        tracker: MutexGuard<'static, Tracker>,
        line: &Timeline,
        uses: &[ResourceUse<'_>],
        mode: EnqueueKind,
        points: &mut Points,
    ) -> Result<MutexGuard<'static, Tracker>> {
        let accesses = nonempty(uses).map(|one| (one.resource, one.access));
        let mut tracker = self.wait_until_unheld(tracker, accesses)?;
        let requester = Requester {
            line: Some(line),
            exclusive: mode == EnqueueKind::Foreign,
        };
        for one in nonempty(uses) {
            let (resource, span, access) = (one.resource, one.span, one.access);
            resource.check_guards(access)?;
            let slot = tracker.slot(resource.slot);
            if requester.exclusive || !slot.continues(line.id(), span, access) {
                slot.conflicts(resource.slot, span, access, requester, points);
                resource.note_user(line);
            }
        }
        Ok(tracker)
    }

    /// Starts a host guard on `resource`, and returns what the host must wait for first.
    pub(crate) fn add_guard(&self, resource: &Resource, access: Access) -> Result<Points> {
        self.shut_out_work(resource, access, || resource.add_guard(access))
    }

    /// What the host must wait for before it uses `resource`. Unlike a guard, this keeps no later work out.
    pub(crate) fn work_before_host(&self, resource: &Resource, access: Access) -> Result<Points> {
        self.shut_out_work(resource, access, || {})
    }

    /// Refuses all work on `resource` until it is woken, and returns the work that came before.
    pub(crate) fn begin_sleep(&self, resource: &Resource) -> Result<Points> {
        let was_asleep = resource.is_asleep();
        let work = self.shut_out_work(resource, Access::Write, || resource.set_asleep(true))?;
        resource
            .wait_until_not_kept_awake()
            .inspect_err(|_| resource.set_asleep(was_asleep))?;
        Ok(work)
    }

    /// Once `mark` has run, work that conflicts with `access` is refused. That holds for a steady launch too,
    /// since asking for the conflicts makes each exec look at the resource again.
    fn shut_out_work(
        &self,
        resource: &Resource,
        access: Access,
        mark: impl FnOnce(),
    ) -> Result<Points> {
        self.check_steps_for_host(resource, access)?;
        let mut tracker =
            self.wait_until_unheld(lock(&self.0.tracker), [(resource, access)].into_iter())?;
        mark();
        let mut points = Points::new();
        tracker.slot(resource.slot).conflicts(
            resource.slot,
            Span::ALL,
            access,
            Requester::HOST,
            &mut points,
        );
        Ok(points)
    }

    /// Waits until no conflicting operation is being enqueued.
    fn wait_until_unheld<'a>(
        &self,
        mut tracker: MutexGuard<'static, Tracker>,
        wanted: impl Iterator<Item = (&'a Resource, Access)> + Clone,
    ) -> Result<MutexGuard<'static, Tracker>> {
        while wanted
            .clone()
            .any(|(resource, access)| tracker.slot(resource.slot).is_held(access))
        {
            tracker = self.wait_for_turn(tracker)?;
        }
        Ok(tracker)
    }

    #[cold]
    pub(super) fn wait_for_turn(
        &self,
        mut tracker: MutexGuard<'static, Tracker>,
    ) -> Result<MutexGuard<'static, Tracker>> {
        if in_foreign() {
            bail!(
                Busy,
                "a foreign closure issued work that must follow foreign work still being issued; issue it after the closure returns"
            );
        }
        tracker.waiting += 1;
        let woken = self.0.issued.wait(tracker);
        tracker = woken.unwrap_or_else(PoisonError::into_inner);
        tracker.waiting -= 1;
        Ok(tracker)
    }
}

#[inline]
fn nonempty<'a, 'b>(
    uses: &'a [ResourceUse<'b>],
) -> impl Iterator<Item = &'a ResourceUse<'b>> + Clone {
    uses.iter().filter(|one| !one.span.is_empty())
}

/// The resources of an operation that is being enqueued. Dropping this writes the operation into their
/// slots and lets go of them, even after an error or a panic, since some work may have been enqueued.
struct HeldResources<'a> {
    device: Device,
    line: &'a Arc<Timeline>,
    uses: &'a [ResourceUse<'a>],
    mark: bool,
    /// Whether the stream waits for every conflict. Until it does, the operation must not be written into a
    /// slot, where it would hide the earlier uses that it was meant to follow.
    ordered: bool,
}

impl Drop for HeldResources<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if forked() {
            return;
        }
        // Outside the lock, since recording an event can block.
        self.line.advance(self.mark);
        let mut tracker = lock(&self.device.0.tracker);
        // Read under the lock, so that the stamp stands for any that other threads made meanwhile.
        let seq = self.line.issued();
        for &ResourceUse {
            resource,
            span,
            access,
        } in nonempty(self.uses)
        {
            let slot = tracker.slot(resource.slot);
            slot.let_go(access);
            if self.ordered {
                slot.stamp(self.line, seq, span, access);
            }
        }
        if tracker.waiting > 0 {
            self.device.0.issued.notify_all();
        }
    }
}
