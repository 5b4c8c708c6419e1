//! One wrapped call: what it does with each operation, and when it flushes.

mod logging;
mod memory;
mod products;

use cuda_graph::{Error, Result};

use super::driver::real;
use super::gate::{Gate, Permit};
use super::guard::Capture;
use super::heap;
use super::log::Log;
use super::operation::Operation;
use super::stream::{Context, StreamName};
use super::tracer::Tracer;
use super::{Address, Handle};
use crate::TracedStats;
use products::Workspace;

/// The GPU should start early, and then be fed with few launches. So the first chunk has the least operations, and
/// each of the next has twice as many as the one before, up to the most.
const LEAST_OPERATIONS: usize = 16;
const MOST_OPERATIONS: usize = 128;

/// Bounds the memory of a wrapper whose closures draw random numbers in ever new places.
const MOST_RANDOM_PLACES: usize = 1 << 12;

pub(crate) struct Call {
    tracer: Box<Tracer>,
    stream: StreamName,
    gate: &'static Gate,
    is_recording: bool,
    log: Option<Box<Log>>,
    uses_heap: bool,
    /// Open while the chunk holds work.
    guard: Option<(Capture, Permit)>,
    /// Counts operations and not kernels, so that a product which changes its kernels moves no later chunk.
    operations: usize,
    chunk_start: usize,
    chunk_end: usize,
    chunk_length: usize,
    /// Small blocks stay allocated until the chunk ends, so that the next upload to one can move to its head.
    small_frees: Vec<Address>,
    /// Memory that is not the heap's is freed once the chunk's work has been issued.
    outside_frees: Vec<Address>,
    workspace: Workspace,
    /// Whether products that are not recorded use the workspace too.
    always_lends_workspace: bool,
    /// Set once work has been lost.
    failure: Option<Error>,
    stats: TracedStats,
}

/// What is left of a call.
pub(crate) struct Ended {
    pub(crate) tracer: Box<Tracer>,
    pub(crate) stats: TracedStats,
    /// Why work was lost, if any was.
    pub(crate) failure: Option<Error>,
}

impl Call {
    /// `stream` is live until the call has [ended](Self::end), and its context is bound.
    pub(crate) fn begin(
        mut tracer: Box<Tracer>,
        stream: Handle,
        is_recording: bool,
    ) -> Result<Self> {
        let stream = StreamName::of(stream);
        // Libraries set themselves up in their first call, in ways that a guard may forbid.
        let is_recording = is_recording && tracer.has_been_called();
        tracer.begin_call(stream, is_recording)?;
        Ok(Self {
            gate: Gate::of(tracer.heap.context()),
            tracer,
            stream,
            is_recording,
            log: None,
            uses_heap: true,
            guard: None,
            operations: 0,
            chunk_start: 0,
            chunk_end: LEAST_OPERATIONS,
            chunk_length: LEAST_OPERATIONS,
            small_frees: Vec::new(),
            outside_frees: Vec::new(),
            workspace: Workspace::Untaken,
            always_lends_workspace: false,
            failure: None,
            stats: TracedStats::default(),
        })
    }

    /// Issues the rest of the work.
    pub(super) fn end(mut self) -> Ended {
        self.cut();
        self.give_up_workspace();
        let ended = self
            .context()
            .run(|| self.tracer.heap.end_call(self.stream));
        Ended {
            tracer: self.tracer,
            stats: self.stats,
            failure: self.failure.or(ended.err()),
        }
    }

    pub(super) fn context(&self) -> Context {
        self.tracer.heap.context()
    }

    pub(super) fn tracer(&mut self) -> &mut Tracer {
        &mut self.tracer
    }

    pub(super) fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    /// Gives the old setting.
    pub(super) fn set_recording(&mut self, on: bool) -> bool {
        self.flush();
        std::mem::replace(&mut self.is_recording, on)
    }

    fn is_own(&self, stream: Handle) -> bool {
        stream == self.stream.handle && Context::current() == self.context()
    }

    /// Whether the closure has begun a capture of its own. All that it issues then belongs to that.
    fn is_captured_by_others(&self) -> bool {
        self.guard.is_none() && self.stream.is_capturing().unwrap_or(true)
    }

    /// Says whether it has recorded the operation. If not, all earlier work has been issued.
    ///
    /// # Safety
    /// The operation's pointers are valid, and its function is loaded.
    #[inline]
    pub(super) unsafe fn record(&mut self, stream: Handle, operation: Operation) -> bool {
        // SAFETY: the caller's promise.
        unsafe {
            if self.log.is_some() {
                self.log_operation(stream, operation);
            }
            let is_prepared = self.prepare(stream);
            let is_recorded = is_prepared && self.tracer.graphs().recorder.add(operation);
            self.count(is_recorded);
            if is_prepared && !is_recorded {
                self.tracer.graphs().try_out(self.failure.is_none());
            }
            is_recorded
        }
    }

    /// Says whether an operation on `stream` can be recorded now. If so, the guard is open and empty.
    fn prepare(&mut self, stream: Handle) -> bool {
        if !self.is_recording || !self.is_own(stream) || self.gate.is_wanted() {
            return false;
        }
        if let Some((guard, permit)) = self.guard.take_if(|(guard, _)| !guard.is_untouched()) {
            self.close(guard);
            return self.open(permit);
        }
        self.guard.is_some()
            || (!self.is_captured_by_others()
                && self.gate.permit().is_some_and(|permit| self.open(permit)))
    }

    /// Says whether it has opened the guard. If not, all earlier work has been issued.
    fn open(&mut self, permit: Permit) -> bool {
        // SAFETY: the stream outlives the call, and the permit stays with the guard.
        let begin = || unsafe { Capture::guard(self.stream.raw()) }.ok();
        match self.failure.is_none().then(begin).flatten() {
            Some(guard) => {
                self.tracer.graphs().forget_if_stale();
                self.guard = Some((guard, permit));
            }
            None => self.issue(),
        }
        self.guard.is_some()
    }

    /// Ends a guard, and puts any work that it has caught after the chunk's.
    fn close(&mut self, guard: Capture) {
        let is_untouched = guard.is_untouched();
        let closed = guard.end().and_then(|caught| {
            if is_untouched {
                return Ok(());
            }
            self.stats.unhooked_operations += 1;
            let launches = caught.launches(&self.tracer.graphs().stream().device())?;
            self.log_caught(launches.as_deref());
            if let Some(launches) = launches {
                self.tracer.graphs().recorder.extend(&launches);
                return Ok(());
            }
            self.issue_chunk()?;
            caught.launch(self.tracer.graphs().stream())
        });
        self.note(closed);
    }

    fn count(&mut self, is_recorded: bool) -> bool {
        if self.is_recording {
            self.tracer.graphs().recorder.set_untouched(None);
        }
        self.operations += 1;
        if !is_recorded || self.tracer.random_places.contains(&self.operations) {
            self.flush();
        }
        if self.operations >= self.chunk_end {
            self.cut();
            self.chunk_length = (2 * self.chunk_length).min(MOST_OPERATIONS);
            self.chunk_end = self.operations + self.chunk_length;
        }
        is_recorded
    }

    /// Notes a call of cuRAND, so that later calls have closed their guard by the time that they come here.
    ///
    /// candle takes a lock before such a call. Its holder may be at the gate, waiting for this very guard.
    pub(super) fn note_random(&mut self) {
        let places = &mut self.tracer.random_places;
        if places.len() == MOST_RANDOM_PLACES {
            places.clear();
        }
        places.insert(self.operations);
    }

    /// The GPU is about to be idle.
    pub(super) fn start_with_short_chunks(&mut self) {
        self.chunk_length = LEAST_OPERATIONS;
        self.chunk_end = self.operations + LEAST_OPERATIONS;
    }

    /// Issues the chunk early, for an operation that cannot be recorded.
    pub(super) fn flush(&mut self) {
        self.stats.flushes += u64::from(self.guard.is_some());
        self.cut();
    }

    fn cut(&mut self) {
        if let Some((guard, _permit)) = self.guard.take() {
            self.context().run(|| {
                self.close(guard);
                self.issue();
            });
        }
        self.chunk_start = self.operations;
    }

    /// Issues the chunk, and the frees that have waited for it. The guard is closed.
    fn issue(&mut self) {
        let issued = self.issue_chunk();
        self.note(issued);
        self.tracer.heap.free(self.small_frees.drain(..));
        while let Some(address) = self.outside_frees.pop() {
            let stream = self.stream.handle;
            // SAFETY: the program has asked for this free.
            let free = || unsafe { real::cuMemFreeAsync(address, stream) };
            let status = heap::give_back(address, stream).unwrap_or_else(free);
            self.note(Error::check_cuda("cuMemFreeAsync", status));
        }
    }

    fn issue_chunk(&mut self) -> Result<()> {
        self.tracer
            .graphs()
            .issue(self.chunk_start, &mut self.stats)
    }

    fn note(&mut self, result: Result<()>) {
        if let Err(error) = result {
            self.failure.get_or_insert(error);
        }
    }
}
