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
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Device, Resource, ResourceUse};
use crate::error::{Result, bail};
use crate::runtime::{forked, lock, next_id};
use crate::track::{Access, Span, Usage, count_steps};

/// The state of every recorder's step, whether or not it is running, by its address.
static STEPS: Mutex<Option<FxHashMap<usize, Arc<StepState>>>> = Mutex::new(None);

thread_local! {
    static THREAD_ID: Cell<u64> = const { Cell::new(0) };
    /// At least the number of steps that run on this thread. It is too high after a builder has moved away.
    static RUNNING_HERE: Cell<usize> = const { Cell::new(0) };
}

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

/// Which work a step shuts out.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum StepKind {
    /// Its graph is launched later, if at all. It shuts out conflicting work of its own thread.
    #[default]
    Graph,
    /// The same, except that the program has said that it knows what runs first. It shuts out nothing.
    GraphBesideEagerWork,
    /// Its graph is launched as soon as it ends, and stands for eager work. It also shuts out other threads'
    /// guards, which eager work would have made wait.
    Run,
}

/// One recorder's operations so far, as the work that acts at once sees them.
pub(crate) struct Step(Arc<StepState>);

struct StepState {
    device: Device,
    /// The thread that it runs on, or 0 if it is not running.
    thread: AtomicU64,
    /// How many operations it has.
    count: AtomicUsize,
    gave_null_address: AtomicBool,
    uses: Mutex<StepUses>,
}

#[derive(Default)]
struct StepUses {
    kind: StepKind,
    /// The id that its scratch buffers carry.
    recording: u64,
    /// The recording that it is compared with, whose operations it has unless they are `replaced`.
    earlier: Option<Arc<dyn RecordedUses>>,
    replaced: FxHashSet<usize>,
    /// How many of the earlier recording's operations have been added to `by_slot`.
    indexed: usize,
    /// The uses that have yet to be added to `by_slot`.
    pending: Vec<(u32, Span, Access)>,
    by_slot: FxHashMap<u32, Usage>,
}

impl Step {
    pub(crate) fn new(device: Device) -> Self {
        let state = Arc::new(StepState {
            device,
            thread: AtomicU64::new(0),
            count: AtomicUsize::new(0),
            gave_null_address: AtomicBool::new(false),
            uses: Mutex::default(),
        });
        let key = Arc::as_ptr(&state).addr();
        lock(&STEPS)
            .get_or_insert_default()
            .insert(key, state.clone());
        Self(state)
    }

    /// Starts to run on this thread, with no operations.
    pub(crate) fn begin(
        &self,
        kind: StepKind,
        recording: u64,
        earlier: Option<Arc<dyn RecordedUses>>,
    ) {
        self.end();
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

    /// Stops shutting out work, and lets go of the earlier recording.
    pub(crate) fn end(&self) {
        match self.0.thread.swap(0, Relaxed) {
            0 => return,
            thread if thread == thread_id() => {
                RUNNING_HERE.set(RUNNING_HERE.get().saturating_sub(1));
            }
            _ => {}
        }
        let mut uses = lock(&self.0.uses);
        uses.replaced.clear();
        uses.pending.clear();
        uses.by_slot.clear();
        uses.indexed = 0;
        // Dropping a recording can run users' destructors, so that waits until the lock is given up.
        let earlier = uses.earlier.take();
        drop(uses);
        drop(earlier);
    }

    #[inline]
    pub(crate) fn set_count(&self, count: usize) {
        self.0.count.store(count, Relaxed);
    }

    /// Notes uses of the operation at `index`, which is not the same as the earlier recording's.
    pub(crate) fn add<'a>(&self, index: usize, new: impl Iterator<Item = ResourceUse<'a>>) {
        let mut uses = lock(&self.0.uses);
        if uses.earlier.is_some() {
            uses.replaced.insert(index);
        }
        uses.pending.extend(new.filter_map(entry));
    }

    /// Notes that the program was given null for the address of scratch of this recording.
    #[cold]
    pub(crate) fn note_null_address(recording: u64) {
        if forked() {
            return;
        }
        for step in lock(&STEPS).iter().flat_map(|steps| steps.values()) {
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
            let key = Arc::as_ptr(&self.0).addr();
            lock(&STEPS).as_mut().and_then(|steps| steps.remove(&key));
        }
    }
}

/// Tokens are left out: a library may be warmed up eagerly in the middle of a step, on buffers of its own.
fn entry(one: ResourceUse<'_>) -> Option<(u32, Span, Access)> {
    let is_memory = one.resource.kind.is_memory();
    is_memory.then_some((one.resource.slot, one.span, one.access))
}

impl StepUses {
    /// Brings `by_slot` up to date with a step of `count` operations.
    fn index(&mut self, count: usize) {
        if let Some(earlier) = &self.earlier {
            for index in self.indexed..count {
                if !self.replaced.contains(&index) {
                    earlier.visit_uses(index, &mut |one| self.pending.extend(entry(one)));
                }
            }
            self.indexed = count;
        }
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
        let what = one.resource.describe();
        let verb = if usage.conflicts(one.span, Access::Read) {
            "writes"
        } else {
            "reads"
        };
        let option = match self.kind {
            StepKind::Run => "",
            _ => " If this call is meant to come first, set GraphOptions::allow_eager_work.",
        };
        bail!(
            Busy,
            "a step that is still being recorded {verb} {what}, and none of its work has run yet, so this call \
             would overtake that work. Make the call before or after the step, or issue it through the step's \
             queue, as Queue::upload and Queue::host do for the host's data.{option}"
        )
    }
}

impl Device {
    /// Fails if work that acts at once conflicts with a step that this thread is recording.
    #[inline]
    pub(super) fn check_steps<'a>(
        &self,
        uses: impl Iterator<Item = ResourceUse<'a>> + Clone,
    ) -> Result<()> {
        if may_be_recording() {
            return self.ask_steps(uses, false);
        }
        Ok(())
    }

    /// Fails if the host's use of all of `resource` conflicts with a step of this thread, or with a run on any.
    pub(super) fn check_steps_for_host(&self, resource: &Resource, access: Access) -> Result<()> {
        let whole = ResourceUse {
            resource,
            span: Span::ALL,
            access,
        };
        self.ask_steps([whole].into_iter(), true)
    }

    #[cold]
    fn ask_steps<'a>(
        &self,
        uses: impl Iterator<Item = ResourceUse<'a>> + Clone,
        asks_other_threads: bool,
    ) -> Result<()> {
        let (steps, mut running_here) = (lock(&STEPS), 0);
        for step in steps.iter().flat_map(|steps| steps.values()) {
            let thread = step.thread.load(Relaxed);
            let is_here = thread == thread_id();
            running_here += usize::from(is_here);
            if thread == 0 || step.device != *self || !(is_here || asks_other_threads) {
                continue;
            }
            let mut recorded = lock(&step.uses);
            if recorded.kind == StepKind::Run || (is_here && recorded.kind == StepKind::Graph) {
                recorded.index(step.count.load(Relaxed));
                for one in uses.clone() {
                    recorded.check(one)?;
                }
            }
        }
        RUNNING_HERE.set(running_here);
        Ok(())
    }
}
