//! Chooses what each call does: launch a graph, or run the function in one of the ways that `stage` lists.

mod candidates;
mod upkeep;

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Instant;

use candle_core::cuda::cudarc::driver::CudaStream;
use candle_core::{Device, Error, Result, Tensor};
use lru::LruCache;

use super::build::{Build, Source};
use super::kept::KeptGraphs;
use super::observe::{Observed, Observer};
use super::stage::{Stage, Way};
use super::tensors::{Signature, extent_of};
use super::turns::{Launched, Turns};
use crate::frozen::Ends;
use crate::graphed::{Function, Key, copies};
use crate::kv_cache::{Reservations, with_windows};
use crate::{NotGraphable, Options, Stats, cuda_error, hooks};
use candidates::Candidate;
pub(in crate::graphed) use upkeep::Readiness;

/// How many sets of shapes that have no graph are remembered, for each graph that there is room for.
const CANDIDATES_PER_GRAPH: usize = 16;

/// The heap's memory goes back once so many calls in a row have launched a graph.
const LAUNCHES_TO_RELEASE: u32 = 4;

/// All that decides which graph a call needs.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(in crate::graphed) struct CallKey<K> {
    /// The key that the caller has given.
    own: K,
    inputs: Signature,
    /// The id and the window of each `KvCache` whose positions are among the inputs.
    windows: Vec<(u64, usize)>,
}

/// The graphs of one function on one CUDA device.
pub(in crate::graphed) struct Runner<K: Key> {
    device: Device,
    /// On candle's default device this handle means the calling thread's own stream.
    stream: Arc<CudaStream>,
    options: Options,
    graphs: KeptGraphs<CallKey<K>>,
    candidates: LruCache<CallKey<K>, Candidate>,
    observer: Observer,
    turns: Turns,
    launches_in_a_row: u32,
    /// How many graphs the runner has begun to make.
    builds: u64,
}

/// What one call has been given.
struct Invocation<'a> {
    function: Function<'a>,
    inputs: &'a [&'a Tensor],
    stats: &'a mut Stats,
}

/// A call's results, and what it has left to do.
type Outcome<K> = Result<(Vec<Tensor>, Afterwards<K>)>;

/// What a call does once it has let other threads' calls go on.
pub(in crate::graphed) enum Afterwards<K> {
    Nothing,
    Wait(Launched),
    Build(Box<Build<CallKey<K>>>),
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
        let stream = cuda.cuda_stream();
        let mut candidates = LruCache::unbounded();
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
            builds: 0,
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
    ) -> Outcome<K> {
        if hooks::is_in_call() || hooks::is_captured(&self.stream)? {
            stats.eager_calls += 1;
            return Ok((copies(&function(inputs)?)?, Afterwards::Nothing));
        }
        self.turns.begin_call()?;
        let key = Self::key(own, inputs, reservations);
        let windows = key.windows.clone();
        let function = &mut |inputs: &[&Tensor]| with_windows(&windows, || function(inputs));
        let result = self.call_in_turn(
            key,
            &mut Invocation {
                function,
                inputs,
                stats,
            },
        );
        let ended = self.turns.end_call();
        if self.launches_in_a_row == LAUNCHES_TO_RELEASE
            || (self.launches_in_a_row == 0 && self.bytes() > self.options.memory_limit)
        {
            self.observer.release_spare();
        }
        result.and_then(|done| ended.map(|()| done))
    }

    fn call_in_turn(&mut self, key: CallKey<K>, call: &mut Invocation<'_>) -> Outcome<K> {
        if let Some(reason) = self.obstacle(call.inputs) {
            return self.run_plain(&Way::Refused(reason), call);
        }
        let Some(kept) = self.graphs.for_call(&key) else {
            return self.run_candidate(key, call);
        };
        if kept.facts.needs.are_gone() {
            call.stats.invalidations += 1;
            let losses = kept.facts.losses + 1;
            self.graphs.remove(&key);
            self.candidates
                .put(key.clone(), Candidate::new(Stage::start(losses)));
            self.run_candidate(key, call)
        } else if !kept.facts.writes.allow_copies_of(call.inputs) {
            self.run_plain(&Way::Plain, call)
        } else if kept.take_recheck() {
            self.recheck(key, call)
        } else {
            self.launch(&key, call)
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

    fn launch(&mut self, key: &CallKey<K>, call: &mut Invocation<'_>) -> Outcome<K> {
        let stream = self.turns.stream();
        let arena = self.graphs.arena.clone();
        let kept = self.graphs.peek(key).expect("the caller has found it");
        let inputs = call
            .inputs
            .iter()
            .map(|input| input.contiguous())
            .collect::<Result<Vec<_>>>()?;
        // SAFETY: the graph writes all of each output.
        let outputs = unsafe { kept.facts.outputs.empty(&self.device) }?;
        let starts = |tensors: &[Tensor]| tensors.iter().map(|one| extent_of(one).start).collect();
        let ends = Ends {
            inputs: starts(&inputs),
            outputs: starts(&outputs),
        };
        let deadline = Instant::now() + kept.facts.host_time;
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
        call.stats.graph_calls += 1;
        self.launches_in_a_row = self.launches_in_a_row.saturating_add(1);
        let afterwards = match compiled {
            Some(plan) => {
                let source = Source::Tried(plan, kept.facts.number);
                self.build(key.clone(), source)
            }
            None => Afterwards::Wait(self.turns.launched(deadline)),
        };
        Ok((outputs, afterwards))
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
    fn recheck(&mut self, key: CallKey<K>, call: &mut Invocation<'_>) -> Outcome<K> {
        let observed = self.observe(&Way::Observed, call)?;
        let trace = observed.trace.expect("it had a log");
        let kept = self.graphs.peek(&key).expect("the caller has found it");
        if trace.digest == kept.facts.digest && trace.obstacle.is_none() {
            return Ok((observed.outputs, Afterwards::Nothing));
        }
        let launches = kept.launches;
        let reason = trace.obstacle.unwrap_or(NotGraphable::Varies);
        self.graphs.remove(&key);
        self.refuse_for_good(key, reason.clone(), call.stats);
        Err(Error::from(reason).context(format!(
            "the function no longer does what its graph replays, so some of that graph's {launches} results may be \
             wrong. Later calls with these shapes run without a graph"
        )))
    }

    fn observe(&mut self, way: &Way, call: &mut Invocation<'_>) -> Result<Observed> {
        call.stats.eager_calls += 1;
        self.launches_in_a_row = 0;
        let is_shared = self.turns.is_shared;
        self.observer
            .run(way, call.function, call.inputs, is_shared)
    }

    fn run_plain(&mut self, way: &Way, call: &mut Invocation<'_>) -> Outcome<K> {
        if let Way::Refused(reason) = way {
            note_refusal(reason.clone(), call.stats);
            if !self.options.eager_fallback {
                return Err(reason.clone().into());
            }
        }
        Ok((self.observe(way, call)?.outputs, Afterwards::Nothing))
    }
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
