//! [`GraphExec`], and launching it.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError};

use cuda_graph_sys::{self as sys, cudaError_t};

use super::ExecOptions;
use super::description::ExecDescription;
use super::instance::Instance;
use super::measure::{ExecCounters, ExecStats};
use super::uses::ExecUses;
use crate::device::{Device, Resource, Stream, Timeline, UserValue, in_foreign};
use crate::error::{Error, Result, bail};
use crate::graph::{Graph, GraphMemory};
use crate::plan::{NodeChanges, Plan};
use crate::raw::allocated_bytes;
use crate::runtime::{cuda, lock};

/// An *exec*: the executable form of a [`Graph`], made by [`Graph::instantiate`] and ready to
/// launch.
///
/// An exec keeps alive everything that it uses. Its launches are ordered with all other work on its
/// buffers, as if everything ran in the order issued. Launches of one exec never overlap; to run a
/// graph twice at the same time, instantiate it twice. A clone refers to the same exec, and any
/// thread may launch or change it.
///
/// # Changing an exec
/// To *patch* an exec is to change it in place, which is cheaper than instantiating a new one. The
/// `set_` methods patch one node, named by the [`NodeId`](crate::NodeId) that its operation
/// returned. [`rebind`](Self::rebind) replaces one buffer everywhere, and [`update`](Self::update)
/// takes everything from another graph of the same shape. Launches that were already issued keep
/// the old values.
///
/// A change that cannot be made in place fails with [`Refused`](crate::ErrorKind::Refused), and
/// leaves the exec as it was. [`Error::refusal`](crate::Error::refusal) gives the reason. A node id
/// from another graph is an [`InvalidArgument`](crate::ErrorKind::InvalidArgument).
///
/// After you patch one view of a buffer that more than 32 nodes use, other streams may for a while
/// still wait for the exec on the view's old bytes.
#[derive(Clone)]
#[doc(alias = "cudaGraphExec_t", alias = "cudaGraphExecDestroy")]
pub struct GraphExec(Arc<ExecInner>);

struct ExecInner {
    device: Device,
    launches: AtomicU64,
    /// Dropping the state takes the device's lock, which a callback must not.
    state: UserValue<Mutex<ExecState>>,
}

/// What an exec's lock guards. `ExecState::apply` keeps the first three in step with each other.
pub(super) struct ExecState {
    pub(super) instance: Instance,
    pub(super) description: ExecDescription,
    pub(super) uses: ExecUses,
    pub(super) counters: ExecCounters,
    pub(super) options: ExecOptions,
    /// An empty list, which is kept for its memory.
    pub(super) spare_changes: NodeChanges,
    /// How many buffers had been left to graphs when it last looked for those among its own.
    pub(super) drops_seen: u64,
}

impl Graph {
    /// Prepares the graph for launching, and returns the result as an [exec](crate#terms). The exec
    /// stays valid if the graph is dropped.
    ///
    /// A graph with conditional or allocation nodes can have only one exec at a time. If its last
    /// exec was dropped but is still running, this call waits for it.
    ///
    /// CUDA also allows only one exec, and no copy, of an adopted graph that has device-updatable
    /// nodes. The library passes CUDA's error on.
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the graph can have only one exec, and that
    /// exec has not been dropped.
    #[doc(alias = "cudaGraphInstantiate")]
    pub fn instantiate(&self) -> Result<GraphExec> {
        self.instantiate_with(ExecOptions::default())
    }

    /// [Instantiates](Self::instantiate) the graph with options.
    #[doc(
        alias = "cudaGraphInstantiateWithFlags",
        alias = "cudaGraphInstantiateWithParams"
    )]
    pub fn instantiate_with(&self, options: ExecOptions) -> Result<GraphExec> {
        // First, since instantiating pushes the plan out of the processor's caches.
        let uses = ExecUses::new(&self.plan, !options.trusts_allocations);
        let device = self.device();
        let state = ExecState {
            instance: device.with_room(|| self.instance(&options))?,
            description: ExecDescription::new(self.plan.clone()),
            uses,
            counters: ExecCounters::new(options.timed),
            options,
            spare_changes: NodeChanges::default(),
            drops_seen: 0,
        };
        Ok(GraphExec(Arc::new(ExecInner {
            device,
            launches: AtomicU64::new(0),
            state: UserValue::new(device, Mutex::new(state)),
        })))
    }

    /// Checks that the graph can be instantiated. If it cannot, the error names the node at fault.
    pub fn validate(&self) -> Result<()> {
        self.check_acyclic()?;
        if self.built.raw.summary.is_unique() && self.built.instantiated.load(Ordering::Acquire) {
            // It has its one exec, so it could be instantiated.
            return Ok(());
        }
        self.device()
            .with_room(|| self.instance(&ExecOptions::default()))
            .map(drop)
    }

    pub(super) fn instance(&self, options: &ExecOptions) -> Result<Instance> {
        match Instance::new(&self.built, &self.plan, options) {
            // CUDA says no more than this of a cycle.
            Err(error) if error.is(cudaError_t::cudaErrorInvalidValue) => {
                self.check_acyclic().and(Err(error))
            }
            result => result,
        }
    }
}

impl GraphExec {
    /// Launches the whole graph on `stream`. It runs after any earlier work that it shares data
    /// with.
    ///
    /// When an exec is launched repeatedly on one stream, this call is one `cudaGraphLaunch`, with
    /// no allocation and no work for each buffer. If the exec uses pinned buffers, or other streams
    /// keep waiting for it, the call also records an event. It creates that event if all of the
    /// stream's events are still pending.
    ///
    /// A recording with more than 32 parallel branches also has a few of its launches timed: the second
    /// to the fourth, and later about three in a thousand. If its [lanes](crate::GraphOptions::exact)
    /// may be making slow kernels take turns, a launch instantiates it again without them, and the
    /// exec keeps the faster shape.
    ///
    /// # Cost
    /// Every launch asks the driver whether the device's context is the current one, and has not
    /// been reset. Besides the events and timings above, these cases cost more:
    ///
    /// | Case | Extra cost |
    /// |---|---|
    /// | The first launch, and the first launch on a different stream | a check of every buffer for conflicting work |
    /// | A later change of stream | a wait for the exec's last launch, and a check of the buffers that other work has used |
    /// | A buffer was patched in, or another stream or the host has used it in a conflicting way | a check of that buffer, and a wait if it needs one |
    /// | The stream is borrowed | recording an event, and asking whether other code is capturing the stream |
    /// | Another device or context is current | selecting ours, and putting the other back |
    /// | The graph has host functions | a note for each, so that a panic is blamed on the right launch |
    /// | Foreign work points at memory that the graph does not own, or a buffer was wrapped with no owner | a question to the driver for each such allocation, unless `ExecOptions::check_allocations` is off |
    /// | `ExecOptions::timed` | recording two events, and reading those that have finished |
    /// | The graph uses managed memory | recording an event, as for pinned buffers |
    ///
    /// # Errors
    /// [`WrongDevice`](crate::ErrorKind::WrongDevice) if `stream` belongs to another device.
    /// [`Busy`](crate::ErrorKind::Busy) if a host guard holds a buffer that the exec needs, or a step that
    /// this thread is recording has used one in a conflicting way.
    /// [`Asleep`](crate::ErrorKind::Asleep) if its arena or one of its growing buffers is asleep.
    /// [`Check`](crate::ErrorKind::Check) if other code has [freed](ExecOptions::check_allocations)
    /// memory that the exec uses.
    #[inline]
    #[doc(alias = "cudaGraphLaunch")]
    pub fn launch(&self, stream: &Stream) -> Result<()> {
        let line = self.timeline_of(stream)?;
        self.0.device.with_room(|| {
            let mut state = self.lock()?;
            if state.instance.is_stale() | state.options.timed | state.instance.is_measuring() {
                // Mending it, or making events, may release things. That must wait until the lock is given up.
                drop(state);
                return self.change_once(|state| self.launch_locked(state, line));
            }
            self.launch_locked(&mut state, line)
        })
    }

    /// Does the set-up that would otherwise slow the first launch, without running anything.
    #[doc(alias = "cudaGraphUpload")]
    pub fn upload(&self, stream: &Stream) -> Result<()> {
        let line = self.timeline_of(stream)?;
        self.change(|state| {
            let _awake = state.plan().keep_awake()?;
            // SAFETY: both handles are live.
            let upload = || unsafe { cuda!(cudaGraphUpload(state.instance.raw(), line.raw())) };
            self.0.device.run_relaxed(upload)
        })?;
        line.advance(false);
        Ok(())
    }

    /// How often the exec has been launched, through any clone.
    pub fn launch_count(&self) -> u64 {
        self.0.launches.load(Ordering::Relaxed)
    }

    /// The device that the exec runs on.
    pub fn device(&self) -> Device {
        self.0.device
    }

    /// Returns the raw handle, which the library still owns, and which is valid until the next
    /// patch or update. The library does not see launches that are made through the handle, and
    /// does not [change the exec's shape](Self::launch) while it is valid.
    pub fn as_raw(&self) -> Result<sys::cudaGraphExec_t> {
        let _later = self.0.device.defer_releases();
        let instance = &mut self.lock()?.instance;
        // Another shape would take another handle.
        instance.search = None;
        Ok(instance.raw())
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    #[inline]
    pub(super) fn timeline_of<'a>(&self, stream: &'a Stream) -> Result<&'a Arc<Timeline>> {
        self.0.device.expect(stream.device(), "stream")?;
        stream.ready()
    }

    #[inline]
    pub(super) fn lock(&self) -> Result<MutexGuard<'_, ExecState>> {
        self.0.device.usable()?;
        let state = self.0.state.get();
        match state.try_lock() {
            Ok(state) => Ok(state),
            Err(TryLockError::Poisoned(state)) => Ok(PoisonError::into_inner(state)),
            // Its holder may be waiting for this very closure to end.
            Err(_) if in_foreign() => bail!(
                Busy,
                "a foreign closure used an exec that another thread is using"
            ),
            Err(_) => Ok(lock(state)),
        }
    }

    /// Changes the exec, and tries again if the device was full and memory can be found.
    #[inline]
    pub(super) fn change<T>(
        &self,
        mut change: impl FnMut(&mut ExecState) -> Result<T>,
    ) -> Result<T> {
        self.0.device.with_room(|| self.change_once(&mut change))
    }

    /// What the change replaces is released once the lock is given up.
    pub(super) fn change_once<T>(
        &self,
        change: impl FnOnce(&mut ExecState) -> Result<T>,
    ) -> Result<T> {
        let _later = self.0.device.defer_releases();
        change(&mut *self.lock()?)
    }

    #[inline]
    pub(super) fn launch_locked(&self, state: &mut ExecState, line: &Arc<Timeline>) -> Result<()> {
        if state.instance.is_stale() {
            state.restore_stale_nodes()?;
        }
        state.uses.check_allocations(state.description.plan())?;
        if state.instance.is_measuring() {
            state.change_shape_if_due();
        }
        // A first launch may allocate inside the driver.
        let first = !state.instance.launched;
        let _relaxed = first.then(|| line.device().relax()).transpose()?;
        let (plan, raw) = (state.description.plan(), state.instance.raw());
        let search = state.instance.search.as_deref_mut();
        let launched = (state.uses).launch(plan, raw, line, state.counters.timer(), search);
        launched.map_err(|error| state.explain(error))?;
        state.instance.launched = true;
        self.count_launch(state);
        Ok(())
    }

    #[inline]
    pub(super) fn count_launch(&self, state: &mut ExecState) {
        self.0
            .launches
            .store(state.counters.count_launch(), Ordering::Relaxed);
    }

    /// Returns the exec's current counts, memory and timings, without waiting for any launch.
    pub fn stats(&self) -> Result<ExecStats> {
        self.stats_and_resources(|_| {})
    }

    pub(crate) fn stats_and_resources(
        &self,
        visit: impl FnMut(&Arc<Resource>),
    ) -> Result<ExecStats> {
        Ok(self.lock()?.stats(visit))
    }

    /// The exec's state, if nothing but this handle can reach it.
    pub(super) fn lock_if_idle(&self) -> Option<MutexGuard<'_, ExecState>> {
        (Arc::strong_count(&self.0) == 1).then(|| self.0.state.get().try_lock().ok())?
    }

    /// The exec's statistics at the last such call, and now.
    pub(crate) fn hand_over_stats(&self) -> Result<[ExecStats; 2]> {
        let mut state = self.lock()?;
        let now = state.stats(|_| {});
        Ok([state.counters.hand_over(now.clone()), now])
    }
}

impl ExecState {
    #[inline]
    pub(super) fn plan(&self) -> &Arc<Plan> {
        self.description.plan()
    }

    fn stats(&mut self, mut visit: impl FnMut(&Arc<Resource>)) -> ExecStats {
        let resources = self.uses.footprint().iter().map(|(resource, _)| {
            visit(resource);
            &**resource
        });
        let memory = GraphMemory::of(resources, allocated_bytes(&self.plan().facts));
        self.counters.stats(memory)
    }

    #[cold]
    fn explain(&self, error: Error) -> Error {
        let leaves_memory = self.instance.built().raw.summary.allocates && !self.options.auto_free;
        if leaves_memory && self.instance.launched && error.is(cudaError_t::cudaErrorInvalidValue) {
            return error.advise(
                "the last launch left memory allocated; instantiate with ExecOptions::auto_free and caller_frees",
            );
        }
        error
    }
}

impl Drop for ExecState {
    fn drop(&mut self) {
        self.uses.withdraw();
        self.instance.retire(self.description.plan(), &self.uses);
    }
}

debug_as!(GraphExec, |this| device: this.0.device, launches: this.launch_count());
