//! Chooses what each call does: launch a graph, or run the function in one of the ways that `stage` lists.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::{Duration, Instant};

use candle_core::cuda::cudarc::driver::CudaStream;
use candle_core::{Device, Error, Result, Tensor};
use cuda_graph::ErrorKind;
use lru::LruCache;

use super::build::{Build, Built, Source};
use super::kept::{Demand, Facts, KeptGraphs};
use super::observe::{Observed, Observer};
use super::stage::{Seen, Stage, Way};
use super::tensors::{Signature, extent_of};
use super::turns::{Launched, Turns};
use crate::frozen::Ends;
use crate::fusion::{self, Plan, Report};
use crate::graphed::{Function, Key, copies};
use crate::hooks::{self, Needs};
use crate::kv_cache::{Reservations, with_windows};
use crate::{NotGraphable, Options, Stats, cuda_error};

/// How many sets of shapes that have no graph are remembered, for each graph that there is room for.
const CANDIDATES_PER_GRAPH: usize = 16;

/// The heap's memory goes back once so many calls in a row have launched a graph.
const LAUNCHES_TO_RELEASE: u32 = 4;

/// All that decides which graph a call needs.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(in crate::graphed) struct CallKey<K> {
    own: K,
    inputs: Signature,
    /// The number and the window of each `KvCache` whose positions are among the inputs.
    windows: Vec<(u64, usize)>,
}

/// A set of shapes with no graph.
struct Candidate {
    stage: Stage,
    /// What its last trace needed.
    needs: Option<Needs>,
    writes_inputs: bool,
    host_time: Duration,
    demand: Demand,
}

impl Candidate {
    fn new(stage: Stage) -> Self {
        Self {
            stage,
            needs: None,
            writes_inputs: false,
            host_time: Duration::MAX,
            demand: Demand::default(),
        }
    }
}

/// The graphs of one function on one CUDA device.
pub(in crate::graphed) struct Runner<K: Key> {
    device: Device,
    /// On candle's default device it means the calling thread's own stream.
    stream: Arc<CudaStream>,
    options: Options,
    graphs: KeptGraphs<CallKey<K>>,
    candidates: LruCache<CallKey<K>, Candidate>,
    observer: Observer,
    turns: Turns,
    launches_in_a_row: u32,
}

/// What a call does once it has let other threads' calls go on.
pub(in crate::graphed) enum Afterwards<K> {
    Nothing,
    Wait(Launched),
    Build(Box<Build<CallKey<K>>>),
}

/// How far some shapes are from their best graph.
pub(in crate::graphed) enum Readiness {
    Settled,
    NeedsCall,
    Compiling(Arc<Plan>),
}

impl<K: Key> Runner<K> {
    /// Gives `None` where the function is simply to be called.
    pub(in crate::graphed) fn new(
        device: &Device,
        options: Options,
        stats: &mut Stats,
    ) -> Result<Option<Self>> {
        let Device::Cuda(cuda) = device else {
            return Ok(None);
        };
        if let Some(obstacle) = hooks::obstacle(cuda)? {
            note_refusal(NotGraphable::other(obstacle), stats);
            return Ok(None);
        }
        let (stream, mut candidates) = (cuda.cuda_stream(), LruCache::unbounded());
        let remembered = NonZeroUsize::new(options.capacity.saturating_mul(CANDIDATES_PER_GRAPH));
        candidates.resize(remembered.expect("the capacity is not zero"));
        let graphs = cuda_graph::Device::new(stream.context().ordinal())
            .and_then(|ours| KeptGraphs::new(ours, &options));
        Ok(Some(Self {
            device: device.clone(),
            graphs: graphs.map_err(cuda_error)?,
            options,
            candidates,
            observer: Observer::new(device, &stream),
            turns: Turns::new(stream.clone())?,
            stream,
            launches_in_a_row: 0,
        }))
    }

    fn key(own: &K, inputs: &[&Tensor], reservations: &Reservations) -> CallKey<K> {
        CallKey {
            own: own.clone(),
            inputs: Signature::of(inputs.iter().copied()),
            windows: reservations.windows(),
        }
    }

    pub(in crate::graphed) fn call(
        &mut self,
        own: &K,
        function: Function<'_>,
        inputs: &[&Tensor],
        reservations: &Reservations,
        stats: &mut Stats,
    ) -> Result<(Vec<Tensor>, Afterwards<K>)> {
        if hooks::is_in_call() || hooks::is_captured(&self.stream)? {
            stats.eager_calls += 1;
            return Ok((copies(&function(inputs)?)?, Afterwards::Nothing));
        }
        self.turns.begin_call()?;
        let key = Self::key(own, inputs, reservations);
        let windows = key.windows.clone();
        let function = &mut |inputs: &[&Tensor]| with_windows(&windows, || function(inputs));
        let result = self.call_in_turn(key, function, inputs, stats);
        let ended = self.turns.end_call();
        if self.launches_in_a_row == LAUNCHES_TO_RELEASE
            || (self.launches_in_a_row == 0 && self.bytes() > self.options.memory_limit)
        {
            self.observer.release_spare();
        }
        result.and_then(|done| ended.map(|()| done))
    }

    fn call_in_turn(
        &mut self,
        key: CallKey<K>,
        function: Function<'_>,
        inputs: &[&Tensor],
        stats: &mut Stats,
    ) -> Result<(Vec<Tensor>, Afterwards<K>)> {
        if let Some(reason) = self.obstacle(inputs) {
            return self.run_plain(&Way::Refused(reason), function, inputs, stats);
        }
        let Some(kept) = self.graphs.for_call(&key) else {
            return self.run_candidate(key, function, inputs, stats);
        };
        if kept.facts.needs.are_gone() {
            stats.invalidations += 1;
            let losses = kept.facts.losses + 1;
            self.graphs.remove(&key);
            self.candidates
                .put(key.clone(), Candidate::new(Stage::start(losses)));
            self.run_candidate(key, function, inputs, stats)
        } else if kept.facts.writes_inputs && !are_contiguous(inputs) {
            self.run_plain(&Way::Plain, function, inputs, stats)
        } else if kept.take_check() {
            self.check(key, function, inputs, stats)
        } else {
            self.launch(&key, inputs, stats)
        }
    }

    /// What rules a graph out before the function has run.
    fn obstacle(&self, inputs: &[&Tensor]) -> Option<NotGraphable> {
        if !self.observer.are_here(inputs.iter().copied()) {
            Some(NotGraphable::OtherDevice)
        } else if inputs.iter().any(|input| input.track_op()) {
            Some(NotGraphable::Gradients)
        } else if self.stream.context().is_managing_stream_synchronization() {
            Some(NotGraphable::other(
                "cudarc records an event after each kernel; make the device with Device::new_cuda, or call \
                 CudaDevice::disable_event_tracking",
            ))
        } else {
            None
        }
    }

    fn launch(
        &mut self,
        key: &CallKey<K>,
        inputs: &[&Tensor],
        stats: &mut Stats,
    ) -> Result<(Vec<Tensor>, Afterwards<K>)> {
        let kept = self.graphs.peek(key).expect("the caller has found it");
        let inputs = inputs
            .iter()
            .map(|input| input.contiguous())
            .collect::<Result<Vec<_>>>()?;
        // SAFETY: the graph writes all of each.
        let outputs = unsafe { kept.facts.outputs.empty(&self.device) }?;
        let starts = |tensors: &[Tensor]| tensors.iter().map(|one| extent_of(one).start).collect();
        let ends = Ends {
            inputs: starts(&inputs),
            outputs: starts(&outputs),
        };
        let deadline = Instant::now() + kept.facts.host_time;
        let (stream, arena) = (self.turns.stream(), self.graphs.arena.clone());
        let kept = self.graphs.peek(key).expect("it was found above");
        let compiled = kept.built.pending.take_if(|plan| !plan.is_compiling());
        // SAFETY: nothing that the graph needs is gone, and the wrapper's contract keeps it so. The key has the sizes
        // of the inputs, and the tensors are freed in this stream's order.
        unsafe {
            let has_run = compiled.as_ref().map_or(Ok(false), |plan| {
                // A product that has no verdict stays cuBLAS's.
                let _ = plan.race_products(&arena, stream);
                plan.run_and_compare(&ends, &arena, stream)
            });
            if !has_run.map_err(cuda_error)? {
                kept.built
                    .frozen
                    .launch(&ends, stream)
                    .map_err(cuda_error)?;
            }
        }
        kept.launches += 1;
        stats.graph_calls += 1;
        self.launches_in_a_row = self.launches_in_a_row.saturating_add(1);
        let refit = compiled.map(|plan| Source::Tried(plan, kept.number));
        let wait = Afterwards::Wait(self.turns.launched(deadline));
        Ok((
            outputs,
            refit.map_or(wait, |source| self.build(key.clone(), source)),
        ))
    }

    fn build(&self, key: CallKey<K>, source: Source) -> Afterwards<K> {
        let (arena, options) = (self.graphs.arena.clone(), self.options.clone());
        Afterwards::Build(Box::new(Build {
            key,
            source,
            arena,
            options,
        }))
    }

    /// Runs the function in place of its graph, and compares the two.
    fn check(
        &mut self,
        key: CallKey<K>,
        function: Function<'_>,
        inputs: &[&Tensor],
        stats: &mut Stats,
    ) -> Result<(Vec<Tensor>, Afterwards<K>)> {
        let observed = self.observe(&Way::Observed, function, inputs, stats)?;
        let (trace, kept) = (
            observed.trace.expect("it had a log"),
            self.graphs.peek(&key).expect("the caller has found it"),
        );
        if trace.digest == kept.facts.digest && trace.obstacle.is_none() {
            return Ok((observed.outputs, Afterwards::Nothing));
        }
        let (launches, reason) = (
            kept.launches,
            trace.obstacle.unwrap_or(NotGraphable::Varies),
        );
        self.graphs.remove(&key);
        self.refuse_for_good(key, reason.clone(), stats);
        Err(Error::from(reason).context(format!(
            "the function no longer does what its graph replays, so some of that graph's {launches} results may be \
             wrong. Later calls with these shapes run without a graph"
        )))
    }

    fn observe(
        &mut self,
        way: &Way,
        function: Function<'_>,
        inputs: &[&Tensor],
        stats: &mut Stats,
    ) -> Result<Observed> {
        stats.eager_calls += 1;
        self.launches_in_a_row = 0;
        self.observer.run(way, function, inputs)
    }

    fn run_plain(
        &mut self,
        way: &Way,
        function: Function<'_>,
        inputs: &[&Tensor],
        stats: &mut Stats,
    ) -> Result<(Vec<Tensor>, Afterwards<K>)> {
        if let Way::Refused(reason) = way {
            note_refusal(reason.clone(), stats);
            if !self.options.eager_fallback {
                return Err(reason.clone().into());
            }
        }
        Ok((
            self.observe(way, function, inputs, stats)?.outputs,
            Afterwards::Nothing,
        ))
    }

    fn run_candidate(
        &mut self,
        key: CallKey<K>,
        function: Function<'_>,
        inputs: &[&Tensor],
        stats: &mut Stats,
    ) -> Result<(Vec<Tensor>, Afterwards<K>)> {
        let candidate =
            (self.candidates).get_or_insert_mut(key.clone(), || Candidate::new(Stage::start(0)));
        let way = match candidate
            .stage
            .way(|| self.graphs.admits(&mut candidate.demand))
        {
            Way::Observed | Way::Guarded if candidate.writes_inputs && !are_contiguous(inputs) => {
                Way::Plain
            }
            way => way,
        };
        if matches!(way, Way::Plain | Way::Refused(_)) {
            return self.run_plain(&way, function, inputs, stats);
        }
        let has_lost_memory = candidate.needs.as_mut().is_some_and(Needs::are_gone);
        let observed = self
            .observe(&way, function, inputs, stats)
            .inspect_err(|error| {
                // Any other error is the function's own, and says nothing of later calls.
                if let Some(reason) = NotGraphable::of(error) {
                    self.refuse_for_good(key.clone(), reason.clone(), stats);
                }
            })?;
        let (trace, candidate) = (
            observed.trace.expect("it had a log"),
            self.candidates
                .peek_mut(&key)
                .expect("it was put there above"),
        );
        candidate.writes_inputs |= !trace.written_inputs.is_empty();
        candidate.host_time = candidate.host_time.min(observed.host_time);
        let seen = Seen {
            digest: trace.digest,
            obstacle: trace.obstacle,
            has_lost_memory,
            was_guarded: trace.was_guarded,
        };
        let losses = candidate.stage.losses();
        candidate.stage.advance(&way, seen);
        if let Stage::Refused(reason) = &candidate.stage {
            note_refusal(reason.clone(), stats);
        }
        if candidate.stage != Stage::Building {
            candidate.needs = Some(trace.needs);
            return Ok((observed.outputs, Afterwards::Nothing));
        }
        let facts = Facts {
            digest: trace.digest,
            needs: trace.needs,
            outputs: Signature::of(&observed.outputs),
            writes_inputs: candidate.writes_inputs,
            host_time: candidate.host_time,
            losses,
        };
        let mut program = trace.program;
        program.read_constants_in_place();
        self.graphs.building += 1;
        Ok((
            observed.outputs,
            self.build(key, Source::Traced(program, facts)),
        ))
    }

    fn refuse_for_good(&mut self, key: CallKey<K>, reason: NotGraphable, stats: &mut Stats) {
        note_refusal(reason.clone(), stats);
        self.candidates
            .put(key, Candidate::new(Stage::Refused(reason)));
    }

    /// Keeps the graph that `build` has made, or notes why there is none.
    pub(in crate::graphed) fn finish(
        &mut self,
        build: Build<CallKey<K>>,
        mut built: cuda_graph::Result<Built>,
        stats: &mut Stats,
    ) {
        let is_full = |built: &cuda_graph::Result<_>| {
            built
                .as_ref()
                .is_err_and(|error| error.kind() == ErrorKind::OutOfMemory)
        };
        if let Source::Tried(_, number) = build.source {
            match built {
                Ok(built) => self.graphs.replace(&build.key, number, built),
                Err(error) => log::warn!("a graph keeps candle's own kernels: {error}"),
            }
            return;
        }
        self.graphs.building -= 1;
        if is_full(&built) {
            stats.evictions += self.graphs.len() as u64;
            let _ = self.drop_graphs();
            built = build.run();
        }
        let (key, Source::Traced(_, facts)) = (build.key, build.source) else {
            unreachable!("the other kind has returned above");
        };
        self.candidates.pop(&key);
        if is_full(&built) {
            // There may be room later.
            note_refusal(NotGraphable::OutOfMemory, stats);
            self.candidates
                .put(key, Candidate::new(Stage::start(facts.losses + 1)));
            return;
        }
        let inserted = built.map_err(NotGraphable::other).and_then(|built| {
            (self.graphs.insert(key.clone(), built, facts, stats))
                .map_err(|bytes| NotGraphable::TooLarge { bytes })
        });
        if let Err(reason) = inserted {
            self.refuse_for_good(key, reason, stats);
        }
        if self.bytes() > self.options.memory_limit {
            self.observer.release_spare();
        }
    }

    pub(in crate::graphed) fn readiness(&mut self, own: &K, inputs: &[&Tensor]) -> Readiness {
        let key = Self::key(own, inputs, &Reservations::among(inputs));
        let is_tracing = |candidate: &Candidate| {
            candidate.stage.losses() <= 1
                && (!candidate.writes_inputs || are_contiguous(inputs))
                && matches!(
                    candidate.stage.way(|| true),
                    Way::First | Way::Observed | Way::Guarded
                )
        };
        if hooks::is_in_call() || self.obstacle(inputs).is_some() {
            return Readiness::Settled;
        }
        match self.graphs.peek(&key).map(|kept| &kept.built.pending) {
            Some(Some(plan)) if plan.is_compiling() => Readiness::Compiling(plan.clone()),
            Some(Some(_)) => Readiness::NeedsCall,
            None if self.candidates.peek(&key).is_some_and(is_tracing) => Readiness::NeedsCall,
            _ => Readiness::Settled,
        }
    }

    /// Gives back the memory that only tracing and trying kernels have needed.
    pub(in crate::graphed) fn release_spare(&self) -> Result<()> {
        self.turns.wait_for_all_calls()?;
        self.observer.release_spare();
        self.graphs.give_back();
        Ok(())
    }

    pub(in crate::graphed) fn count(&self, stats: &mut Stats) {
        let sum = |count: fn(&Report) -> usize| {
            self.graphs
                .iter()
                .map(|(_, kept)| count(&kept.built.report))
                .sum()
        };
        (stats.graphs, stats.bytes) = (self.graphs.len(), self.bytes());
        (stats.replaced_launches, stats.generated_launches) =
            (sum(|one| one.replaced), sum(|one| one.generated));
        (stats.left_launches, stats.rejected_launches) =
            (sum(|one| one.left), sum(|one| one.rejected));
    }

    pub(in crate::graphed) fn explain(&self) -> String {
        let (mut text, mut listed) = (String::new(), Default::default());
        for (key, kept) in self.graphs.iter() {
            text += &format!(
                "// ==== The graph for {:?}\n{}\n",
                key.inputs,
                kept.built.report.explain(&mut listed)
            );
        }
        if listed.is_empty() {
            text
        } else {
            format!("{}\n{text}", fusion::prelude())
        }
    }

    fn bytes(&self) -> usize {
        self.graphs.bytes() + self.observer.spare_bytes()
    }

    /// Drops the graphs, and forgets all shapes.
    pub(in crate::graphed) fn clear(&mut self) -> Result<()> {
        self.candidates.clear();
        self.drop_graphs()
    }

    fn drop_graphs(&mut self) -> Result<()> {
        let waited = self.turns.wait_for_all_calls();
        self.observer.release_spare();
        self.graphs.clear();
        waited
    }
}

impl<K: Key> Drop for Runner<K> {
    fn drop(&mut self) {
        // The model is freed next, on a stream that may know nothing of the last launch.
        let _ = self.drop_graphs();
        fusion::cancel_unneeded();
    }
}

fn are_contiguous(tensors: &[&Tensor]) -> bool {
    tensors.iter().all(|tensor| tensor.is_contiguous())
}

/// Logs the first refusal of each kind.
fn note_refusal(reason: NotGraphable, stats: &mut Stats) {
    let kind = std::mem::discriminant(&reason);
    if !stats.logged_refusals.contains(&kind) {
        stats.logged_refusals.push(kind);
        log::warn!("{reason}");
    }
    stats.last_refusal = Some(reason);
}
