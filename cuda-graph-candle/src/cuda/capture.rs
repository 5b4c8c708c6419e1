//! Capturing one call, and working out why that failed.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use candle_core::cuda::cudarc::driver::CudaStream;
use candle_core::{Result, Tensor};
use cuda_graph::{
    Arena, CaptureStream, Device, ErrorKind, ExecOptions, FindingKind, ForeignOptions, Graph,
    GraphOptions, ImportOptions, ImportReport, Stream,
};

use super::replay::Replay;
use super::{Signature, cuda_error, tensors};
use crate::graphed::Function;
use crate::{NotGraphable, lock};

/// How a capture ended.
pub(super) enum Captured {
    /// None of the call's work has run yet.
    /// If an import was asked for, this also says whether it was made.
    Graph(Replay, Option<cuda_graph::Result<()>>),
    /// None of the call's work has run.
    Refused(NotGraphable),
    /// The function replaced a tensor that it keeps, so the work that was captured has been run: until
    /// then the new tensor had no memory. It holds the outputs if that work was the whole call.
    RanOnce(Option<Vec<Tensor>>),
    /// The function replaced a tensor that it keeps, and the work cannot be run, since it copies to or from
    /// host memory that is gone. The new tensor has no memory, so the function must never run again.
    Ruined,
}

/// Captures `function` from the fixed `inputs` to the fixed `outputs`, and imports it if it is given an `arena`.
/// It runs on the worker.
pub(super) fn capture(
    function: &Function,
    theirs: &Arc<CudaStream>,
    inputs: Vec<Tensor>,
    outputs: Vec<Tensor>,
    arena: Option<Arena>,
) -> Result<Captured> {
    let device = Device::new(theirs.context().ordinal()).map_err(cuda_error)?;
    let mut stream = Stream::new(&device).map_err(cuda_error)?;
    // A failure is kept here rather than returned, so that the part before it still becomes a graph.
    let (mut completed, mut dropped_older) = (Ok(Ok(())), false);
    let mut call = || {
        let inputs: Vec<_> = inputs.iter().collect();
        let results = catch_unwind(AssertUnwindSafe(|| lock(function)(&inputs)));
        // Freeing older memory fails in a capture, and cudarc keeps that error for its next call.
        dropped_older = theirs.context().check_err().is_err();
        completed = results.map(|results| store(&outputs, &results?));
    };
    // A graph with pageable copies is never launched, but the audit below must see them.
    let options = ForeignOptions::new()
        .unordered(true)
        .may_be_empty(true)
        .allow_pageable(true);
    // SAFETY: the wrapper's contract covers the function's work. The runner keeps the fixed tensors, the
    // upload cache and candle's kernels for as long as the graph, and orders all calls itself.
    let graph = stream.capture(|q| unsafe {
        q.cudarc_with(options, theirs, (), |_, ()| {
            call();
            Ok(())
        })
    });
    let graph = match graph {
        Ok(graph) => graph,
        Err(error) => {
            return Ok(Captured::Refused(
                match completed.unwrap_or_else(|panic| resume_unwind(panic)) {
                    Err(cause) => explain(&cause),
                    Ok(()) => reason_for(&error),
                },
            ));
        }
    };
    let audit = graph.audit().map_err(cuda_error)?;
    let copies_pageable = audit.find(FindingKind::PageableCopy).is_some();
    let replaced = dropped_older || audit.find(FindingKind::UnfreedAllocation).is_some();
    if replaced && copies_pageable {
        return Ok(Captured::Ruined);
    }
    if replaced {
        // Before a panic goes on, too: candle itself panics on the error that the refused free left.
        run_once(&graph, &stream).map_err(cuda_error)?;
    }
    match completed.unwrap_or_else(|panic| resume_unwind(panic)) {
        completed if replaced => return Ok(Captured::RanOnce(completed.ok().map(|()| outputs))),
        Err(cause) => return Ok(Captured::Refused(explain(&cause))),
        Ok(()) if copies_pageable => return Ok(Captured::Refused(NotGraphable::Uploads)),
        Ok(()) => {}
    }
    // The plain capture comes first because a function that replaces a tensor needs it run, and an import cannot be.
    let (graph, arena_bytes, imported) =
        match arena.map(|arena| import(function, theirs, &inputs, &outputs, &arena)) {
            Some(Ok((imported, report))) => (imported, report.scratch_bytes, Some(Ok(()))),
            // A plain graph would need more memory still.
            Some(Err(error)) if error.kind() == ErrorKind::OutOfMemory => {
                return Ok(Captured::Refused(NotGraphable::OutOfMemory));
            }
            refusal => (graph, 0, refusal.map(|result| result.map(drop))),
        };
    Ok(match graph.instantiate() {
        Ok(exec) => {
            let replay = Replay {
                exec,
                inputs,
                outputs,
                temporary_bytes: graph.memory().allocation_nodes,
                arena_bytes,
            };
            Captured::Graph(replay, imported)
        }
        Err(error) => Captured::Refused(reason_for(&error)),
    })
}

fn import(
    function: &Function,
    theirs: &Arc<CudaStream>,
    inputs: &[Tensor],
    outputs: &[Tensor],
    arena: &Arena,
) -> cuda_graph::Result<(Graph, ImportReport)> {
    let options = ImportOptions::new()
        .graph(GraphOptions::new().arena(arena))
        .overlap(true)
        .unordered(true);
    let inputs: Vec<_> = inputs.iter().collect();
    // SAFETY: as for the plain capture. The wrapper's contract also covers what an import asks of the kernels.
    let (graph, report) = unsafe {
        Graph::import_cudarc(options, theirs, (), |_, ()| {
            Ok(store(outputs, &lock(function)(&inputs)?)?)
        })
    }?;
    log::debug!("imported a candle function; {report}");
    Ok((graph, report))
}

fn store(outputs: &[Tensor], results: &[Tensor]) -> Result<()> {
    if Signature::of(results) != Signature::of(outputs) {
        return Err(NotGraphable::Varies.into());
    }
    tensors::copy_into(outputs, results)
}

fn run_once(graph: &Graph, stream: &Stream) -> cuda_graph::Result<()> {
    // The function's tensors own what the launch leaves allocated. The old tensors that it dropped are
    // still there, since CUDA refused to free them.
    let options = ExecOptions::new()
        .caller_frees(true)
        .check_allocations(false);
    graph.instantiate_with(options)?.launch(stream)?;
    stream.synchronize()
}

fn reason_for(error: &cuda_graph::Error) -> NotGraphable {
    match error.kind() {
        ErrorKind::OutOfMemory => NotGraphable::OutOfMemory,
        _ => NotGraphable::Other(error.to_string()),
    }
}

/// candle says only in words what it refuses in a capture.
fn explain(error: &candle_core::Error) -> NotGraphable {
    let text = error.to_string();
    if let Some(reason) = NotGraphable::of(error) {
        reason.clone()
    } else if text.contains("host/device copies are not permitted") {
        NotGraphable::Downloads
    } else if text.contains("cannot upload uncached host data") {
        NotGraphable::Uploads
    } else if text.contains("missing cached host data") || text.contains("param cache miss") {
        NotGraphable::Varies
    } else if text.contains("CUDA_ERROR_OUT_OF_MEMORY") {
        NotGraphable::OutOfMemory
    } else if text.contains("CUDA_ERROR_STREAM_CAPTURE") {
        NotGraphable::Other(format!(
            "it, or another thread, did something that a capture cannot hold, such as waiting for the GPU; \
             synchronize after the call ({text})"
        ))
    } else {
        NotGraphable::Other(text)
    }
}
