//! Lending a capturing stream to other code, and noticing the work that CUDA leaves out of the graph.

use std::sync::Arc;

use cuda_graph_sys::{self as sys, CUgraph_st, cudaError_t};

use super::capture_rules::DefaultStreamTrap;
use super::causes::explain;
use super::{CaptureRules, StreamCapture};
use crate::device::{Device, Timeline};
use crate::error::{Error, ErrorKind, Result};
use crate::runtime::{DriverLog, Owned, pending_error};

impl StreamCapture {
    /// Captures other code's work as a graph of its own, on a stream that nothing else uses.
    pub(crate) fn of_foreign(
        line: &Arc<Timeline>,
        rules: CaptureRules,
        work: impl FnOnce(sys::cudaStream_t) -> Result<()>,
    ) -> Result<Owned<CUgraph_st>> {
        let capture = Self::begin(line, rules.mode)?;
        capture.lend(line.device(), rules, work)?;
        capture.end()
    }

    /// Lets other code issue work, and fails if some of that work is known to be missing.
    pub(super) fn lend(
        &self,
        device: Device,
        rules: CaptureRules,
        work: impl FnOnce(sys::cudaStream_t) -> Result<()>,
    ) -> Result<()> {
        // An earlier error is no fault of this work, and would be taken for one below.
        if let Some(earlier) = take_refusal() {
            log::warn!("an error that nobody had taken was cleared before a capture: {earlier}");
        }
        let log = device.run(DriverLog::from_now)?;
        let trap = DefaultStreamTrap::set(device, rules)?;
        let result = work(self.raw());
        self.judge(result, trap).map_err(|error| {
            // An error that is all the work's own has nothing to do with what the driver has refused.
            let is_of_cuda = error.code().is_some() || !self.is_intact();
            match log.filter(|_| is_of_cuda).and_then(DriverLog::read) {
                Some(log) => error.advise(format_args!("the driver has logged: {log}")),
                None => error,
            }
        })
    }

    /// What it means for the capture that the work has ended with `result`.
    fn judge(&self, result: Result<()>, trap: Option<DefaultStreamTrap>) -> Result<()> {
        // A broken capture has a better explanation.
        if let Some(Err(stray)) = trap.map(|trap| trap.check())
            && self.is_intact()
        {
            return Err(stray);
        }
        if let Err(error) = result {
            // The work has reported it, so it must not turn up again in unrelated code.
            take_refusal();
            return Err(explain(error, self.is_intact()));
        }
        self.check()?;
        match take_refusal() {
            Some(cause) => Err(explain(cause.with_kind(ErrorKind::Capture), true)
                .context("a call was left out of the capture")
                .advise("if the work has made up for it, clear the error with cudaGetLastError")),
            None => Ok(()),
        }
    }
}

/// Takes this thread's pending error, if it is one after which CUDA goes on capturing without the call.
///
/// CUDA 12 does that with a launch of a bad shape, and every release with a batched copy.
fn take_refusal() -> Option<Error> {
    // SAFETY: takes no arguments.
    match unsafe { sys::cudaPeekAtLastError() } {
        cudaError_t::cudaErrorInvalidConfiguration
        | cudaError_t::cudaErrorStreamCaptureUnsupported => pending_error(),
        _ => None,
    }
}
