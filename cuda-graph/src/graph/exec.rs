//! [`GraphExec`], and launching it.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError};

use cuda_graph_sys::{self as sys, cudaError_t};

use super::disable::Disabled;
use super::handle::Source;
use super::instance::Instance;
use super::timer::Timer;
use super::{ExecOptions, ExecStats, Graph};
use crate::device::{After, Device, Footprint, Kept, Runs, Stream, Timeline, in_foreign};
use crate::error::{Error, Result, bail};
use crate::foreign::OutsideAllocations;
use crate::queue::{Listeners, Plan};
use crate::runtime::{Relaxed, cuda, lock};

/// A graph that is ready to launch.
///
/// It keeps alive what it uses, and its launches take their place in program order with all other
/// work on its buffers. Clones are the same exec, and any thread may launch or patch it. Launches of
/// one exec never overlap; instantiate the graph twice for that.
#[derive(Clone)]
#[doc(alias = "cudaGraphExec_t", alias = "cudaGraphExecDestroy")]
pub struct GraphExec(Arc<Shared>);

struct Shared {
    device: Device,
    launches: AtomicU64,
    /// Dropping the state takes the device's lock, which a callback must not.
    state: Kept<Mutex<State>>,
}

pub(super) struct State {
    pub(super) instance: Instance,
    /// What the exec does now. Shared with its graph until the first patch.
    pub(super) plan: Arc<Plan>,
    pub(super) runs: Arc<Runs>,
    pub(super) footprint: Footprint,
    pub(super) listeners: Listeners,
    /// By slot, the nodes that use it. Built by the first patch that needs it.
    pub(super) users: Option<HashMap<u32, Vec<u32>>>,
    /// A graph whose node ids still mean the same nodes, besides the plan's own.
    pub(super) first_id: u64,
    /// After CUDA has paired the nodes itself: the graph to instantiate before addressing any.
    pub(super) unpaired: Option<Arc<Source>>,
    /// Nodes that a failed patch may have left with other parameters than the plan's.
    pub(super) unsettled: BTreeSet<usize>,
    pub(super) disabled: Disabled,
    pub(super) options: ExecOptions,
    pub(super) stats: ExecStats,
    /// What a manager that no longer keeps it has already counted.
    pub(super) handed_over: Box<ExecStats>,
    /// Whether the next launch is the first since it was built or changed.
    pub(super) changed: bool,
    pub(super) timer: Option<Box<Timer>>,
    /// What to check before each launch, if the options ask for that.
    outside: Option<OutsideAllocations>,
}

impl Graph {
    /// Makes an exec, which does not need the graph to stay.
    ///
    /// A graph with conditional or allocation nodes has one exec at a time, so this waits for a
    /// dropped one that is still running.
    #[doc(alias = "cudaGraphInstantiate")]
    pub fn instantiate(&self) -> Result<GraphExec> {
        self.instantiate_with(ExecOptions::default())
    }

    /// [`instantiate`](Self::instantiate) with options.
    #[doc(
        alias = "cudaGraphInstantiateWithFlags",
        alias = "cudaGraphInstantiateWithParams"
    )]
    pub fn instantiate_with(&self, options: ExecOptions) -> Result<GraphExec> {
        // First, since instantiating pushes the plan out of the processor's caches.
        let (footprint, listeners) = (self.plan.footprint(), self.plan.listeners());
        let state = State {
            instance: self.instance(&options)?,
            plan: self.plan.clone(),
            runs: Arc::default(),
            footprint,
            listeners,
            users: None,
            first_id: self.plan.id,
            unpaired: None,
            unsettled: BTreeSet::new(),
            disabled: Disabled::new(),
            timer: options.timed.then(Box::default),
            outside: options.checks_allocations().then(Default::default),
            options,
            stats: ExecStats::default(),
            handed_over: Box::default(),
            changed: true,
        };
        let device = self.device();
        Ok(GraphExec(Arc::new(Shared {
            device,
            launches: AtomicU64::new(0),
            state: Kept::new(device, Mutex::new(state)),
        })))
    }

    pub(super) fn instance(&self, options: &ExecOptions) -> Result<Instance> {
        Instance::new(&self.source, &self.plan, options).map_err(|error| {
            let vague = error.is(cudaError_t::cudaErrorInvalidValue);
            vague
                .then(|| self.check_acyclic().err())
                .flatten()
                .unwrap_or(error)
        })
    }
}

impl GraphExec {
    /// Launches it on `stream`, after earlier work that it shares data with.
    ///
    /// Repeated on one stream, this is one `cudaGraphLaunch`, with no allocation and no work for
    /// each buffer. If it uses pinned buffers, or other streams keep waiting for it, it also records
    /// an event, and makes one if all that the stream has are still pending.
    #[inline]
    #[doc(alias = "cudaGraphLaunch")]
    pub fn launch(&self, stream: &Stream) -> Result<()> {
        let line = self.line_of(stream)?;
        let mut state = self.lock()?;
        if !state.unsettled.is_empty() {
            // Settling may release things, which must wait until the lock is given up.
            drop(state);
            return self.change(|state| self.launch_locked(state, line));
        }
        self.launch_locked(&mut state, line)
    }

    /// Does the set-up that would otherwise slow the first launch, without running anything.
    #[doc(alias = "cudaGraphUpload")]
    pub fn upload(&self, stream: &Stream) -> Result<()> {
        let line = self.line_of(stream)?;
        let state = self.lock()?;
        // SAFETY: both handles are live.
        self.0.device.run_relaxed(|| unsafe {
            cuda!(cudaGraphUpload(state.instance.raw.raw(), line.raw()))
        })?;
        line.advance(false);
        Ok(())
    }

    /// How often it has been launched, through any clone.
    pub fn launch_count(&self) -> u64 {
        self.0.launches.load(Ordering::Relaxed)
    }

    /// Its device.
    pub fn device(&self) -> Device {
        self.0.device
    }

    /// The raw handle, which stays ours and is valid until the next patch or update. The library
    /// does not see launches made through it.
    pub fn as_raw(&self) -> Result<sys::cudaGraphExec_t> {
        Ok(self.lock()?.instance.raw.raw())
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    #[inline]
    pub(super) fn line_of<'a>(&self, stream: &'a Stream) -> Result<&'a Arc<Timeline>> {
        self.0.device.expect(stream.device(), "stream")?;
        stream.ready()
    }

    #[inline]
    pub(super) fn lock(&self) -> Result<MutexGuard<'_, State>> {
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

    /// Changes the exec. What that replaces is released once the lock is given up.
    pub(super) fn change<T>(&self, change: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        let _later = self.0.device.defer_releases();
        change(&mut *self.lock()?)
    }

    #[inline]
    pub(super) fn launch_locked(&self, state: &mut State, line: &Arc<Timeline>) -> Result<()> {
        if !state.unsettled.is_empty() {
            state.settle()?;
        }
        if state.outside.is_some() {
            state.check_outside_allocations()?;
        }
        // A first launch may allocate inside the driver.
        let first = !state.instance.launched;
        let _relaxed = line.device().note(first.then(Relaxed::enter).transpose())?;
        let mut timer = state.timer.take();
        let result = state.launch_as(state.instance.raw.raw(), line, timer.as_deref_mut());
        state.timer = timer;
        result.map_err(|error| state.explain(error))?;
        state.instance.launched = true;
        self.count_launch(state);
        Ok(())
    }

    #[inline]
    pub(super) fn count_launch(&self, state: &mut State) {
        state.stats.launches += 1;
        state.stats.replays += u64::from(!std::mem::take(&mut state.changed));
        self.0
            .launches
            .store(state.stats.launches, Ordering::Relaxed);
    }
}

impl State {
    /// Launches `exec`, which does what the plan says, as a launch of this one.
    #[inline]
    pub(super) fn launch_as(
        &self,
        exec: sys::cudaGraphExec_t,
        line: &Arc<Timeline>,
        timer: Option<&mut Timer>,
    ) -> Result<()> {
        let Listeners { hosts, events } = &self.listeners;
        let launch = || {
            hosts.iter().for_each(|host| host.expect_run(line));
            // SAFETY: both handles are live. The plan keeps what the nodes point at until after the
            // launch, and whoever recorded a kernel vouched for every replay.
            unsafe { cuda!(cudaGraphLaunch(exec, line.raw())) }
                .inspect_err(|_| hosts.iter().for_each(|host| host.cancel_run()))
        };
        line.device().run(|| {
            self.runs.launch(line, &self.footprint, || match timer {
                Some(timer) => timer.time(line, launch),
                None => launch(),
            })
        })?;
        events
            .iter()
            .for_each(|event| event.note_recorded(line.latest()));
        Ok(())
    }

    pub(super) fn check_outside_allocations(&mut self) -> Result<()> {
        let Some(outside) = &mut self.outside else {
            return Ok(());
        };
        if self.changed {
            *outside = self.plan.outside_allocations();
        }
        self.plan.device.run(|| outside.check())
    }

    #[cold]
    fn explain(&self, error: Error) -> Error {
        let relaunched = self.instance.launched
            && self.instance.source().raw.traits.allocates
            && !self.options.auto_free;
        if relaunched && error.is(cudaError_t::cudaErrorInvalidValue) {
            return error.advise(
                "the last launch left memory allocated; instantiate with ExecOptions::auto_free",
            );
        }
        error
    }

    /// Drops `value` once the launches so far have finished.
    pub(super) fn retire(&self, value: impl Send + 'static) {
        self.plan
            .device
            .retire(After::Points(self.runs.last().into_iter().collect()), value);
    }

    /// Keeps the plan for the launches so far, if they need more of it than its buffers.
    pub(super) fn retire_plan(&self) {
        if self.plan.outlives_launch() {
            self.retire(self.plan.clone());
        }
    }

    /// Keeps what the launches so far need of the instance, which is about to be dropped. CUDA lets a
    /// running exec be destroyed, but driver 580 then sometimes crashes or hangs.
    pub(super) fn retire_instance(&mut self) {
        let Some(last) = self.runs.last().filter(|_| self.instance.launched) else {
            return;
        };
        let leftovers = self.instance.take_leftovers(self.plan.device);
        let (source, raw) = (self.instance.source(), self.instance.raw.clone());
        // The plan goes after the exec: a kept NCCL communicator's destructor waits for that.
        let plan = self.plan.outlives_launch().then(|| self.plan.clone());
        if source.raw.traits.is_unique() {
            self.retire((source.lingering.keep(raw, leftovers, last), plan));
        } else {
            self.retire((raw, plan));
        }
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.runs.withdraw(
            self.plan.device,
            self.footprint.iter().map(|(resource, _)| resource.slot),
        );
        self.retire_instance();
    }
}

impl fmt::Debug for GraphExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GraphExec")
            .field("device", &self.0.device)
            .field("launches", &self.launch_count())
            .finish()
    }
}
