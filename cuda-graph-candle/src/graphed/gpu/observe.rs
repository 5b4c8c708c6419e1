//! Running the function against the hooks.

use std::hash::BuildHasher;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::time::{Duration, Instant};

use candle_core::cuda::cudarc::driver::CudaStream;
use candle_core::{Device, Error, Result, Tensor};
use rustc_hash::FxBuildHasher;

use super::stage::Way;
use super::tensors::{Signature, extent_of, overwrite};
use super::writes::Writes;
use crate::graphed::{Function, copies};
use crate::hooks::{self, Call, Trace, Tracer};
use crate::program::{Access, Memory};
use crate::{NotGraphable, cuda_error};

/// Runs one function against the hooks, call after call.
pub(super) struct Observer {
    /// The tracer is `None` before the first call, and while a call has it.
    tracer: Option<Box<Tracer>>,
    device: Device,
    stream: Arc<CudaStream>,
}

pub(super) struct Observed {
    pub(super) outputs: Vec<Tensor>,
    /// Only a call with a log has a trace.
    pub(super) trace: Option<Trace>,
    /// How long the host took to issue the work.
    pub(super) host_time: Duration,
}

impl Observer {
    pub(super) fn new(device: &Device, stream: &Arc<CudaStream>) -> Self {
        Self {
            tracer: None,
            device: device.clone(),
            stream: stream.clone(),
        }
    }

    /// The memory that the tracer's heap holds for later calls.
    pub(super) fn spare_bytes(&self) -> usize {
        self.tracer
            .as_ref()
            .map_or(0, |tracer| tracer.spare_bytes())
    }

    pub(super) fn release_spare(&self) {
        if let Some(tracer) = &self.tracer {
            tracer.release_spare();
        }
    }

    /// Whether all these tensors are on the wrapper's device.
    pub(super) fn are_here<'a>(&self, tensors: impl IntoIterator<Item = &'a Tensor>) -> bool {
        (tensors.into_iter()).all(|tensor| tensor.device().same_device(&self.device))
    }

    /// If the wrapper `is_shared`, the work of another thread's call may still be running.
    pub(super) fn run(
        &mut self,
        way: &Way,
        function: Function<'_>,
        inputs: &[&Tensor],
        is_shared: bool,
    ) -> Result<Observed> {
        let start = Instant::now();
        let tracer = (self.tracer.take()).unwrap_or_else(|| Tracer::new(self.stream.context()));
        let mut call =
            Call::begin(tracer, self.stream.cu_stream() as usize, false).map_err(cuda_error)?;
        if is_shared {
            call.always_lend_workspace();
        }
        let mut trace = None;
        let (result, ended) = hooks::run(call, || match way {
            Way::First | Way::Observed | Way::Guarded => {
                self.run_with_log(way, function, inputs, &mut trace)
            }
            Way::Plain | Way::Refused(_) => hand_out(function(inputs)?),
        });
        self.tracer = Some(ended.tracer);
        let outputs = result.unwrap_or_else(|panic| resume_unwind(panic));
        if let Some(failure) = ended.failure {
            return self.recover(failure, trace, function, inputs, is_shared);
        }
        Ok(Observed {
            outputs: outputs?,
            trace,
            host_time: start.elapsed(),
        })
    }

    fn run_with_log(
        &self,
        way: &Way,
        function: Function<'_>,
        inputs: &[&Tensor],
        trace: &mut Option<Trace>,
    ) -> Result<Vec<Tensor>> {
        let own = if *way == Way::First {
            inputs.iter().map(|&input| input.clone()).collect()
        } else {
            copies(inputs.iter().copied())?
        };
        hooks::start_log(
            &Vec::from_iter(own.iter().map(extent_of)),
            *way == Way::Guarded,
        )
        .map_err(cuda_error)?;
        let outputs = function(&Vec::from_iter(&own)).and_then(hand_out);
        let made = outputs.as_deref().unwrap_or_default();
        let mut finished = hooks::finish_log(&Vec::from_iter(made.iter().map(extent_of)));
        finished.digest = FxBuildHasher.hash_one((finished.digest, Signature::of(made)));
        if !self.are_here(made) {
            finished.obstacle = Some(NotGraphable::OtherDevice);
        } else if made.iter().any(Tensor::track_op) {
            finished.obstacle = Some(NotGraphable::Gradients);
        }
        let finished = trace.insert(finished);
        if *way != Way::First {
            write_back(inputs, &own, finished)?;
        }
        outputs
    }

    /// A guard has forbidden something that passed no hook. The call is made again if its first try has changed nothing.
    fn recover(
        &mut self,
        failure: cuda_graph::Error,
        trace: Option<Trace>,
        function: Function<'_>,
        inputs: &[&Tensor],
        is_shared: bool,
    ) -> Result<Observed> {
        let reason = NotGraphable::other(format_args!(
            "a custom operation, or another thread, did what a capture cannot hold, such as waiting for the GPU or using stream 0 ({failure})"
        ));
        let is_change = |(memory, access)| {
            access == Access::Write && matches!(memory, Memory::Outside(_) | Memory::Input(_))
        };
        let is_repeatable = |trace: &Trace| !trace.program.uses().any(is_change);
        let Some(mut trace) = trace.filter(is_repeatable) else {
            return Err(Error::from(reason).context("only a part of this call's GPU work has run"));
        };
        trace.obstacle = Some(reason);
        // cudarc keeps the error of a free that failed, for its next call.
        let _ = self.stream.context().check_err();
        let again = self.run(&Way::Plain, function, inputs, is_shared)?;
        Ok(Observed {
            trace: Some(trace),
            ..again
        })
    }
}

/// Hands what the function may have written into the copies of its inputs back to the caller's own.
fn write_back(inputs: &[&Tensor], copies: &[Tensor], trace: &Trace) -> Result<()> {
    let mut writes = Writes::default();
    writes.update(trace);
    let is_certain = trace.obstacle == Some(NotGraphable::WritesInput);
    for (index, (input, copy)) in inputs.iter().zip(copies).enumerate() {
        let is_written = trace.written_inputs.contains(&index);
        if writes.has_alias_of(input) || (is_certain && is_written && !input.is_contiguous()) {
            let lost = "this call has written an input that earlier calls did not, and has worked on a copy of it";
            return Err(Error::from(NotGraphable::WritesInput).context(lost));
        }
        // With no guard, a kernel that passes no hook may have written any of them.
        if input.is_contiguous() && (is_written || !trace.was_guarded) {
            overwrite(input, copy)?;
        }
    }
    Ok(())
}

/// Copies a function's results into memory of the driver's, so that they pin no part of the heap.
fn hand_out(results: Vec<Tensor>) -> Result<Vec<Tensor>> {
    hooks::leave_heap();
    copies(&results)
}
