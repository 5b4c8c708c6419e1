//! [`Runner`].

use std::num::NonZeroUsize;
use std::sync::Arc;

use candle_core::cuda::cudarc::driver::CudaStream;
use candle_core::{Device, Error, Result, Tensor};
use lru::LruCache;

use super::capture::{Captured, capture};
use super::growth::{self, Growth, Verdict};
use super::kept::KeptGraphs;
use super::replay::Launched;
use super::turns::Turns;
use super::worker::{Preparing, Worker, is_preparing};
use super::{Signature, Stage, cuda_error, is_eager, tensors};
use crate::graphed::{Function, call_eagerly};
use crate::{NotGraphable, Options, Stats, hooks, lock};

/// How many sets of shapes that have no graph are remembered, for each graph that there is room for.
const STAGES_PER_GRAPH: usize = 16;

/// The graphs of one function on one CUDA device.
pub(crate) struct Runner {
    device: Device,
    /// On candle's default device it means the calling thread's own stream.
    stream: Arc<CudaStream>,
    options: Options,
    graphs: KeptGraphs,
    stages: LruCache<Signature, Stage>,
    worker: Worker,
    turns: Turns,
    /// See [`Captured::Ruined`].
    ruined: bool,
}

fn ruined() -> Error {
    Error::from(NotGraphable::ReplacesTensors).context(
        "the tensor that it now keeps has no memory, so this wrapper takes no more calls; make a new one",
    )
}

impl Runner {
    /// Gives `None` where there are to be no graphs.
    pub(crate) fn new(device: &Device, options: Options) -> Result<Option<Self>> {
        let (Device::Cuda(cuda), false) = (device, is_eager()) else {
            return Ok(None);
        };
        let stream = cuda.cuda_stream();
        let mut stages = LruCache::unbounded();
        let remembered = NonZeroUsize::new(options.capacity.saturating_mul(STAGES_PER_GRAPH));
        stages.resize(remembered.expect("the capacity is not zero"));
        let graphs = cuda_graph::Device::new(stream.context().ordinal())
            .and_then(|ours| KeptGraphs::new(ours, &options));
        Ok(Some(Self {
            device: device.clone(),
            graphs: graphs.map_err(cuda_error)?,
            options,
            stages,
            worker: Worker::spawn(cuda)?,
            turns: Turns::new(stream.clone())?,
            stream,
            ruined: false,
        }))
    }

    pub(crate) fn call(
        &mut self,
        function: &Function,
        inputs: &[&Tensor],
        stats: &mut Stats,
    ) -> Result<Vec<Tensor>> {
        if self.ruined {
            return Err(ruined());
        }
        if is_preparing() || hooks::is_in_call() {
            return call_eagerly(function, inputs, stats);
        }
        self.turns.stream()?;
        let outputs = self.call_in_turn(function, inputs, stats);
        let recorded = self.turns.end_call();
        outputs.and_then(|outputs| recorded.map(|()| outputs))
    }

    fn call_in_turn(
        &mut self,
        function: &Function,
        inputs: &[&Tensor],
        stats: &mut Stats,
    ) -> Result<Vec<Tensor>> {
        if let Some(reason) = self.obstacle(inputs) {
            return self.refuse(reason, function, inputs, stats);
        }
        let key = Signature::of(inputs.iter().copied());
        while let Some(replay) = self.graphs.get(&key) {
            match replay.call(self.turns.stream()?, inputs)? {
                Launched::Yes(outputs) => {
                    stats.graph_calls += 1;
                    return Ok(outputs);
                }
                Launched::Stale => {
                    stats.invalidations += 1;
                    self.graphs.remove(&key, stats);
                }
                Launched::OutOfMemory if self.make_room(&key, stats)? => {}
                Launched::OutOfMemory => {
                    self.graphs.remove(&key, stats);
                    return self.refuse(NotGraphable::OutOfMemory, function, inputs, stats);
                }
            }
        }
        // It is taken out, so that after an error or a panic these shapes start from the beginning.
        let stage = self.stages.pop(&key);
        let (outputs, next) = match stage.unwrap_or(Stage::Watch(Growth::default())) {
            Stage::Watch(growth) => self.watch(growth, function, inputs, stats)?,
            Stage::WarmUp => self.warm_up(function, inputs, stats)?,
            Stage::Capture {
                outputs,
                is_last_try,
            } => return self.capture(key, (outputs, is_last_try), function, inputs, stats),
            Stage::Refuse(reason) => {
                self.stages.put(key, Stage::Refuse(reason.clone()));
                return self.refuse(reason, function, inputs, stats);
            }
        };
        self.stages.put(key, next);
        Ok(outputs)
    }

    /// What rules a graph out before the function has run.
    fn obstacle(&self, inputs: &[&Tensor]) -> Option<NotGraphable> {
        let context = self.stream.context();
        if !self.are_here(inputs.iter().copied()) {
            Some(NotGraphable::OtherDevice)
        } else if context.is_managing_stream_synchronization() {
            Some(NotGraphable::Other(
                "cudarc's event tracking would break the capture; make the device with Device::new_cuda, \
                 or call CudaDevice::disable_event_tracking"
                    .into(),
            ))
        } else if !context.has_async_alloc() {
            Some(NotGraphable::Other(
                "this GPU cannot allocate inside a graph".into(),
            ))
        } else {
            None
        }
    }

    fn are_here<'a>(&self, mut tensors: impl Iterator<Item = &'a Tensor>) -> bool {
        tensors.all(|tensor| tensor.device().same_device(&self.device))
    }

    fn refuse(
        &self,
        reason: NotGraphable,
        function: &Function,
        inputs: &[&Tensor],
        stats: &mut Stats,
    ) -> Result<Vec<Tensor>> {
        stats.last_refusal = Some(reason.clone());
        if !self.options.eager_fallback {
            return Err(reason.into());
        }
        // An output may be a view of a tensor that the next call updates.
        tensors::copies(&call_eagerly(function, inputs, stats)?)
    }

    /// Evicts the graphs of all other shapes, and says whether there were any.
    fn make_room(&mut self, key: &Signature, stats: &mut Stats) -> Result<bool> {
        self.turns.wait_for_all_calls()?;
        Ok(self.graphs.evict_all_but(key, stats))
    }

    fn watch(
        &self,
        mut growth: Growth,
        function: &Function,
        inputs: &[&Tensor],
        stats: &mut Stats,
    ) -> Result<(Vec<Tensor>, Stage)> {
        let _preparing = Preparing::begin();
        // The function gets the caller's own inputs, so this call is right even if it writes to them.
        let before = tensors::copies(inputs.iter().copied())?;
        let (outputs, kept) = growth::measure(self.stream.context(), || {
            call_eagerly(function, inputs, stats)
        })?;
        let next = match growth.add(kept) {
            _ if !self.are_here(outputs.iter()) => Stage::Refuse(NotGraphable::OtherDevice),
            _ if !tensors::same_bits(inputs, &before)? => Stage::Refuse(NotGraphable::WritesInput),
            Verdict::Steady => Stage::WarmUp,
            Verdict::Grows(bytes) => Stage::Refuse(NotGraphable::Grows { bytes }),
            Verdict::Unclear => Stage::Watch(growth),
        };
        Ok((outputs, next))
    }

    fn warm_up(
        &self,
        function: &Function,
        inputs: &[&Tensor],
        stats: &mut Stats,
    ) -> Result<(Vec<Tensor>, Stage)> {
        // candle caches the strides that its kernels take, so the layouts must be those of the capture.
        let (function, inputs) = (function.clone(), tensors::copies(inputs.iter().copied())?);
        stats.eager_calls += 1;
        let outputs = (self.worker)
            .run(move || tensors::copies(&lock(&function)(&inputs.iter().collect::<Vec<_>>())?))?;
        let next = Stage::Capture {
            outputs: Signature::of(&outputs),
            is_last_try: false,
        };
        Ok((outputs, next))
    }

    fn capture(
        &mut self,
        key: Signature,
        (outputs, is_last_try): (Signature, bool),
        function: &Function,
        inputs: &[&Tensor],
        stats: &mut Stats,
    ) -> Result<Vec<Tensor>> {
        let fixed_inputs = tensors::copies(inputs.iter().copied())?;
        let fixed_outputs = outputs.zeros(&self.device)?;
        let (shared, stream, arena) = (
            function.clone(),
            self.stream.clone(),
            self.graphs.arena.clone(),
        );
        match (self.worker)
            .run(move || capture(&shared, &stream, fixed_inputs, fixed_outputs, arena))?
        {
            Captured::Graph(replay, imported) => {
                match imported {
                    Some(Ok(())) => stats.imports += 1,
                    Some(Err(refusal)) => stats.last_import_refusal = Some(refusal.to_string()),
                    None => {}
                }
                // Memory can be given back only once the launches that use it are done.
                self.turns.wait_for_all_calls()?;
                if let Err(bytes) = self.graphs.insert(key.clone(), replay, stats) {
                    self.stages
                        .put(key, Stage::Refuse(NotGraphable::TooLarge { bytes }));
                }
                self.call_in_turn(function, inputs, stats)
            }
            Captured::Refused(NotGraphable::OutOfMemory) => {
                if self.make_room(&key, stats)? {
                    return self.capture(key, (outputs, is_last_try), function, inputs, stats);
                }
                // There may be room later.
                self.stages.put(
                    key,
                    Stage::Capture {
                        outputs,
                        is_last_try,
                    },
                );
                self.refuse(NotGraphable::OutOfMemory, function, inputs, stats)
            }
            Captured::Refused(reason) => {
                // Another thread may have broken the capture, so a reason without a name gets one more try.
                let is_final = is_last_try
                    || self.options.eager_fallback
                    || !matches!(reason, NotGraphable::Other(_));
                let next = match is_final {
                    true => Stage::Refuse(reason.clone()),
                    false => Stage::Capture {
                        outputs,
                        is_last_try: true,
                    },
                };
                self.stages.put(key, next);
                self.refuse(reason, function, inputs, stats)
            }
            Captured::Ruined => {
                self.ruined = true;
                // Freeing that tensor would fail, and cudarc would report it at some unrelated later call.
                std::mem::forget(function.clone());
                stats.last_refusal = Some(NotGraphable::ReplacesTensors);
                Err(ruined())
            }
            Captured::RanOnce(outputs) => {
                let reason = NotGraphable::ReplacesTensors;
                self.stages.put(key, Stage::Refuse(reason.clone()));
                stats.last_refusal = Some(reason.clone());
                stats.graph_calls += 1;
                outputs.ok_or_else(|| {
                    Error::from(reason)
                        .context("only part of this call has run, so reset what the function keeps")
                })
            }
        }
    }

    pub(crate) fn clear(&mut self, stats: &mut Stats) -> Result<()> {
        let waited = self.turns.wait_for_all_calls();
        self.graphs.clear(stats);
        waited
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        // The model, the upload cache and the fixed tensors are freed next, on streams that know nothing
        // of the last launch.
        let _ = self.clear(&mut Stats::default());
    }
}
