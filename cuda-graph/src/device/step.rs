//! Refusing work that would overtake the operations of a step that is still being recorded.
//!
//! A recorded operation runs only when its graph is launched. A guard, a download, eager work or a launch acts at
//! once, and so comes before it, although the program wrote it afterwards. If the two conflict, the graph gives
//! another result than the same code does eagerly. So each recorder has a [`Step`], which knows the memory that
//! has been used so far, and whatever acts at once asks the running steps first.
//!
//! A thread that is recording nothing pays for one read of a thread-local. A step that repeats an earlier
//! recording only counts its operations, and their uses are looked up when somebody asks.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Device, Footprint, Resource, ResourceUse};
use crate::error::{Result, bail};
use crate::runtime::{forked, lock, next_id};
use crate::track::{Access, Span, Usage, count_steps};

/// The state of every recorder's step, whether or not it is running, by its address.
static STEPS: Mutex<BTreeMap<usize, Arc<StepState>>> = Mutex::new(BTreeMap::new());

thread_local! {
    static THREAD_ID: Cell<u64> = const { Cell::new(0) };
    /// At least the number of steps that run on this thread. It is too high after a builder has moved away.
    static RUNNING_HERE: Cell<usize> = const { Cell::new(0) };
}

/// Stands for the thread of a step that is not running.
const NOT_RUNNING: u64 = 0;
/// Stands for the thread of a run that has been recorded in full, and is being launched.
const LAUNCHING: u64 = u64::MAX;

fn thread_id() -> u64 {
    if THREAD_ID.get() == 0 {
        THREAD_ID.set(next_id());
    }
    THREAD_ID.get()
}

/// Whether this thread may be recording a step.
#[inline]
pub(crate) fn may_be_recording() -> bool {
    RUNNING_HERE.get() > 0
}

/// The operations of an earlier recording.
pub(crate) trait RecordedUses: Send + Sync {
    /// Visits the uses of the operation at `index`.
    fn visit_uses(&self, index: usize, visit: &mut dyn FnMut(ResourceUse<'_>));
}

/// Something that the host or a stream can wait for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Awaitable {
    Device,
    /// A stream, by the id of its timeline.
    Stream(u64),
    /// An event, by the address of its handle.
    Event(usize),
}

/// Which work a step shuts out.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum StepKind {
    /// The graph is launched later, if at all. The step shuts out conflicting work of its own thread.
    #[default]
    Graph,
    /// The graph is launched later, and the program knows what runs first. The step shuts out nothing.
    GraphBesideEagerWork,
    /// The graph is launched at once, and stands for eager work. The step also shuts out other threads'
    /// guards until the launch, since eager work would have made them wait. The number is the id of the stream's
    /// timeline.
    Run(u64),
}

/// One recorder's operations so far, as the work that acts at once sees them.
pub(crate) struct Step(Arc<StepState>);

struct StepState {
    device: Device,
    /// The id of the thread that the step runs on, or [`NOT_RUNNING`], or [`LAUNCHING`].
    thread: AtomicU64,
    /// How many operations the step has.
    count: AtomicUsize,
    gave_null_address: AtomicBool,
    uses: Mutex<StepUses>,
}

#[derive(Default)]
struct StepUses {
    kind: StepKind,
    /// The id that the step's scratch buffers carry.
    recording: u64,
    /// The recording that the step is compared with, whose operations it has unless they are `replaced`.
    earlier: Option<Arc<dyn RecordedUses>>,
    replaced: FxHashSet<usize>,
    /// How many of the earlier recording's operations have been added to `by_slot`.
    indexed: usize,
    /// The uses that have yet to be added to `by_slot`.
    pending: Vec<(u32, Span, Access)>,
    by_slot: FxHashMap<u32, Usage>,
    /// The waits that would cover one of the step's host functions or events, if its operations had run.
    awaitable: FxHashSet<Awaitable>,
    /// Exposed buffers that were dropped during the step. Other code's nodes that have yet to be read may use them.
    dropped: Vec<Arc<Resource>>,
}

impl Step {
    pub(crate) fn new(device: Device) -> Self {
        let state = Arc::new(StepState {
            device,
            thread: AtomicU64::new(NOT_RUNNING),
            count: AtomicUsize::new(0),
            gave_null_address: AtomicBool::new(false),
            uses: Mutex::default(),
        });
        let key = Arc::as_ptr(&state).addr();
        lock(&STEPS).insert(key, state.clone());
        Self(state)
    }

    /// Starts to run on this thread. The step is new or has ended, so it has no operations.
    pub(crate) fn begin(
        &self,
        kind: StepKind,
        recording: u64,
        earlier: Option<Arc<dyn RecordedUses>>,
    ) {
        let mut uses = lock(&self.0.uses);
        (uses.kind, uses.recording, uses.earlier) = (kind, recording, earlier);
        self.0.count.store(0, Relaxed);
        self.0.gave_null_address.store(false, Relaxed);
        self.move_to_this_thread();
    }

    pub(crate) fn move_to_this_thread(&self) {
        if self.0.thread.swap(thread_id(), Relaxed) != thread_id() {
            RUNNING_HERE.set(RUNNING_HERE.get() + 1);
        }
    }

    /// Hands the step over to `thread`, which is [`NOT_RUNNING`] or [`LAUNCHING`].
    fn leave_this_thread(&self, thread: u64) {
        if self.0.thread.swap(thread, Relaxed) == thread_id() {
            RUNNING_HERE.set(RUNNING_HERE.get().saturating_sub(1));
        }
    }

    /// Notes that all operations have been recorded, and lets go of the earlier recording, so that an exec can
    /// patch that in place. `earlier_uses` is its footprint, if the caller has that at hand.
    pub(crate) fn close(&self, earlier_uses: Option<&Footprint>) {
        let mut uses = lock(&self.0.uses);
        let is_run = matches!(uses.kind, StepKind::Run(_));
        self.leave_this_thread(if is_run { LAUNCHING } else { NOT_RUNNING });
        match earlier_uses {
            Some(footprint) => uses.pending.extend(footprint.host_uses().map(entry)),
            None => uses.list_earlier_uses(self.0.count.load(Relaxed)),
        }
        // Dropping a recording can run users' destructors, so that waits until the lock is given up.
        let earlier = uses.earlier.take();
        drop(uses);
        drop(earlier);
    }

    /// Stops shutting out work, and lets go of all that the step owns.
    pub(crate) fn end(&self) {
        self.leave_this_thread(NOT_RUNNING);
        let mut uses = lock(&self.0.uses);
        uses.replaced.clear();
        uses.pending.clear();
        uses.by_slot.clear();
        uses.awaitable.clear();
        uses.indexed = 0;
        let owned = (uses.earlier.take(), std::mem::take(&mut uses.dropped));
        drop(uses);
        drop(owned);
    }

    #[inline]
    pub(crate) fn set_count(&self, count: usize) {
        self.0.count.store(count, Relaxed);
    }

    /// Notes uses of an operation. `replaced` is its index, if the earlier recording has another operation there.
    pub(crate) fn add<'a>(
        &self,
        replaced: Option<usize>,
        new: impl Iterator<Item = ResourceUse<'a>>,
    ) {
        let mut uses = lock(&self.0.uses);
        if uses.earlier.is_some() {
            uses.replaced.extend(replaced);
        }
        uses.pending.extend(new.map(entry));
    }

    /// Notes a host function, whose effects the program may look at after waiting for the stream or the device.
    pub(crate) fn add_host_function(&self) {
        let mut uses = lock(&self.0.uses);
        uses.awaitable.insert(Awaitable::Device);
        if let StepKind::Run(stream) = uses.kind {
            uses.awaitable.insert(Awaitable::Stream(stream));
        }
    }

    pub(crate) fn add_event(&self, event: Awaitable) {
        lock(&self.0.uses).awaitable.insert(event);
    }

    /// Notes that the program was given null for the address of scratch of this recording.
    #[cold]
    pub(crate) fn note_null_address(recording: u64) {
        if forked() {
            return;
        }
        for step in lock(&STEPS).values() {
            if lock(&step.uses).recording == recording {
                step.gave_null_address.store(true, Relaxed);
            }
        }
    }

    #[inline]
    pub(crate) fn gave_null_address(&self) -> bool {
        self.0.gave_null_address.load(Relaxed)
    }
}

impl Drop for Step {
    fn drop(&mut self) {
        if !forked() {
            self.end();
            lock(&STEPS).remove(&Arc::as_ptr(&self.0).addr());
        }
    }
}

fn entry(one: ResourceUse<'_>) -> (u32, Span, Access) {
    (one.resource.slot, one.span, one.access)
}

impl StepUses {
    /// Adds to `pending` what the first `count` operations have in common with the earlier recording.
    fn list_earlier_uses(&mut self, count: usize) {
        let Some(earlier) = &self.earlier else { return };
        for index in self.indexed..count {
            if !self.replaced.contains(&index) {
                earlier.visit_uses(index, &mut |one| self.pending.push(entry(one)));
            }
        }
        self.indexed = count;
    }

    /// Brings `by_slot` up to date with a step of `count` operations.
    fn index(&mut self, count: usize) {
        self.list_earlier_uses(count);
        count_steps(self.pending.len());
        for (slot, span, access) in self.pending.drain(..) {
            self.by_slot.entry(slot).or_default().add(span, access);
        }
    }

    fn check(&self, one: ResourceUse<'_>) -> Result<()> {
        let usage = self.by_slot.get(&one.resource.slot);
        let Some(usage) = usage.filter(|usage| usage.conflicts(one.span, one.access)) else {
            return Ok(());
        };
        if !one.resource.kind.is_memory() {
            return self.refuse(
                "has foreign work or a host function that this call must follow (for foreign work that shares \
                 nothing with it, set ForeignOptions::unordered)",
            );
        }
        let verb = if usage.conflicts(one.span, Access::Read) {
            "writes"
        } else {
            "reads"
        };
        self.refuse(&format!("{verb} {}", one.resource.describe()))
    }

    fn refuse(&self, conflict: &str) -> Result<()> {
        let option = match self.kind {
            StepKind::Run(_) => "",
            _ => " If this call is meant to come first, set GraphOptions::allow_eager_work.",
        };
        bail!(
            Busy,
            "a step that is still being recorded {conflict}, and none of its work has run yet, so this call \
             would overtake that work. Make the call before or after the step, or issue it through the step's \
             queue, as Queue::upload and Queue::host do for the host's data.{option}"
        )
    }
}

impl Resource {
    /// Keeps a buffer whose handle is being dropped until this thread's steps have ended, if other code may have
    /// captured its address.
    #[inline]
    pub(crate) fn outlive_steps(self: &Arc<Self>) {
        if self.exposed.load(Relaxed) && may_be_recording() && !forked() {
            for step in lock(&STEPS).values() {
                if step.thread.load(Relaxed) == thread_id() {
                    lock(&step.uses).dropped.push(self.clone());
                }
            }
        }
    }
}

impl Device {
    /// Fails if work that acts at once conflicts with a step that this thread is recording.
    #[inline]
    pub(super) fn check_steps<'a>(
        &self,
        uses: impl Iterator<Item = ResourceUse<'a>> + Clone,
    ) -> Result<()> {
        if !may_be_recording() {
            return Ok(());
        }
        self.ask_steps(false, &|step| {
            uses.clone().try_for_each(|one| step.check(one))
        })
    }

    /// Fails if the host's use of all of `resource` conflicts with a step of this thread. If the host can
    /// take a guard on it, runs on other threads count too.
    pub(super) fn check_steps_for_host(&self, resource: &Resource, access: Access) -> Result<()> {
        let whole = ResourceUse {
            resource,
            span: Span::ALL,
            access,
        };
        let asks_other_threads = resource.kind.is_host_accessible();
        self.ask_steps(asks_other_threads, &|step| step.check(whole))
    }

    /// Fails if a wait would miss a host function or an event that this thread has only recorded.
    #[inline]
    pub(super) fn check_steps_for_wait(&self, awaited: Awaitable) -> Result<()> {
        if !may_be_recording() {
            return Ok(());
        }
        self.ask_steps(false, &|step| {
            if step.awaitable.contains(&awaited) {
                return step.refuse("has a host function or an event that this call waits for");
            }
            Ok(())
        })
    }

    #[cold]
    fn ask_steps(
        &self,
        asks_other_threads: bool,
        ask: &dyn Fn(&StepUses) -> Result<()>,
    ) -> Result<()> {
        let (steps, mut running_here) = (lock(&STEPS), 0);
        for step in steps.values() {
            let thread = step.thread.load(Relaxed);
            let is_here = thread == thread_id();
            running_here += usize::from(is_here);
            if thread == NOT_RUNNING || step.device != *self || !(is_here || asks_other_threads) {
                continue;
            }
            let mut recorded = lock(&step.uses);
            if matches!(
                (recorded.kind, is_here),
                (StepKind::Run(_), _) | (StepKind::Graph, true)
            ) {
                recorded.index(step.count.load(Relaxed));
                ask(&recorded)?;
            }
        }
        RUNNING_HERE.set(running_here);
        Ok(())
    }
}
