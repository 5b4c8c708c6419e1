//! Work that other libraries issue on a raw stream.

use cuda_graph_sys as sys;
use smallvec::SmallVec;

use super::{Destination, Queue};
use crate::device::{EnqueueKind, ResourceUse, Stream};
use crate::error::{Result, bail};
use crate::node_id::NodeId;
use crate::op::{Action, Arg, InputWatch, Op, Operands, Pointers, regions, sealed::ClosureArgs};
use crate::record::{ForeignCall, ForeignOptions, OperandSpans, foreign_order};
use crate::runtime::fork_to;
use crate::track::Access;

impl Queue<'_> {
    /// Runs *foreign work*: GPU work that other code issues, such as cuBLAS, NCCL, cudarc or C. The
    /// closure is given a raw stream and the addresses of `buffers`.
    ///
    /// The closure is called at once, unless a manager skips it by its [key](ForeignOptions::key).
    /// If the queue is making a graph, the work that the closure issues is captured into that
    /// graph.
    ///
    /// The buffers are kept alive and ordered as a kernel's are, and foreign operations keep their
    /// order among themselves. Use [`keep_alive`](Self::keep_alive) for anything else that the work
    /// needs. [`Graph::audit`](crate::Graph::audit) shows what the captured work points at.
    ///
    /// While the closure runs, another thread's conflicting operation, launch or guard waits for
    /// it. Inside a foreign closure, such a call fails with `Busy` instead of waiting.
    ///
    /// Check every launch in the closure. If other code launches through its own copy of the CUDA
    /// 12 runtime and ignores a failure, that launch is missing from the graph, and only that copy
    /// of the runtime knows.
    ///
    /// A slice of cudarc's that was allocated in a captured closure may be dropped later in the
    /// capture. The drop becomes a node that frees it. If the stream is one of cudarc's own,
    /// another `Queue::cudarc` on that stream must follow, or the capture fails.
    ///
    /// # Errors
    /// The closure's own error. If its work is being captured, also:
    ///
    /// - [`Capture`](crate::ErrorKind::Capture) if it
    ///   [captures nothing](ForeignOptions::may_be_empty), leaves work on
    ///   [stream 0](crate::GraphOptions::allow_default_stream), or makes a call that a capture
    ///   [forbids](crate::GraphOptions::capture_mode), such as `cudaMalloc`;
    /// - [`Check`](crate::ErrorKind::Check) if it copies
    ///   [pageable memory](ForeignOptions::allow_pageable), or fills or copies into a `&` buffer.
    ///
    /// After any of these the whole recording fails.
    ///
    /// # Safety
    /// The closure issues work only on the stream that it is given, or on streams that it forks from
    /// and joins to it, and neither keeps that stream nor begins or ends a capture on it. On every
    /// replay, that work writes only the `*mut` buffers, stays within all of them, and touches no
    /// other memory of the library's; whatever else it uses lives as long as the graph.
    ///
    /// ```
    /// # use cuda_graph::{prelude::*, sys, Error};
    /// # cuda_graph_sim::init();
    /// # let stream = Stream::new(&Device::new(0)?)?;
    /// let mut bytes = stream.alloc::<u8>(16)?;
    /// // SAFETY: the call writes the 16 bytes that were declared, on the given stream.
    /// unsafe {
    ///     stream.queue().foreign((&mut bytes,), |stream, (bytes,)| {
    ///         Error::check_cuda("cudaMemsetAsync", sys::cudaMemsetAsync(bytes.cast(), 9, 16, stream).0)
    ///     })?;
    /// }
    /// assert_eq!(stream.download(&bytes)?, [9; 16]);
    /// # Ok::<(), cuda_graph::Error>(())
    /// ```
    pub unsafe fn foreign<B: Operands>(
        &mut self,
        buffers: B,
        work: impl FnOnce(sys::cudaStream_t, Pointers<B>) -> Result<()>,
    ) -> Result<NodeId> {
        // SAFETY: the caller's promise.
        unsafe { self.foreign_with(ForeignOptions::default(), buffers, work) }
    }

    /// Runs [foreign work](Self::foreign) with options.
    ///
    /// # Safety
    /// As for [`foreign`](Self::foreign), and what the options say is true.
    pub unsafe fn foreign_with<B: Operands>(
        &mut self,
        mut options: ForeignOptions,
        buffers: B,
        work: impl FnOnce(sys::cudaStream_t, Pointers<B>) -> Result<()>,
    ) -> Result<NodeId> {
        self.operation(|destination| {
            let device = destination.device();
            device.usable()?;
            let mut work = Some(work);
            let mut call = |stream, spans: &[(usize, usize)]| {
                let pointers = B::ClosureArgs::pointers(&mut spans.iter().copied());
                // The closure's error is passed around `run`, since it need not be about this device.
                work.take()
                    .map_or(Ok(()), |work| device.run(|| Ok(work(stream, pointers)))?)
            };
            buffers.with_args(|args| {
                if regions(args).any(|(region, _)| !region.kind().is_memory()) {
                    bail!(
                        InvalidArgument,
                        "a condition handle cannot be given to foreign work"
                    );
                }
                for one in args.iter().filter_map(Arg::as_shared_use) {
                    one.resource.expose();
                }
                options.may_be_empty |= writes_only_empty_buffers(args);
                let mut args: SmallVec<[Arg<'_>; 17]> = args.iter().cloned().collect();
                if !options.unordered {
                    args.push(foreign_order(device));
                }
                match destination {
                    Destination::Stream(stream) => {
                        let own = options.own_stream.as_ref().map(|own| own.ready(device));
                        let own = own.transpose()?.map(|line| line.raw());
                        let mut call = |ours, spans: &[(usize, usize)]| {
                            let theirs = own.unwrap_or(ours);
                            // SAFETY: both streams have been found ready, and their device is selected.
                            unsafe { fork_to(ours, theirs, || call(theirs, spans)) }
                        };
                        issue_foreign(stream, &args, &mut call).map(|()| NodeId::EAGER)
                    }
                    Destination::Recorder(recorder) => recorder.foreign(&options, &args, &mut call),
                }
            })
        })
    }
}

/// Makes `call` at once, in order with all other work on the memory among `args`.
pub(crate) fn issue_foreign(
    stream: &Stream,
    args: &[Arg<'_>],
    call: ForeignCall<'_>,
) -> Result<()> {
    let (line, device) = (stream.ready()?, stream.device());
    Op::check_real(args)?;
    let op = Op::new(&Action::Foreign(None), args);
    op.check(device)?;
    let watch = InputWatch::of(device, op, &|region| region.address().unwrap_or(0))?;
    let uses: SmallVec<[_; 8]> = args.iter().filter_map(Arg::as_use).collect();
    let span = |one: &ResourceUse<'_>| (one.address(), one.span.len());
    let spans: OperandSpans = uses.iter().map(span).collect();
    device.run(|| {
        device.issue(line, &uses, EnqueueKind::Foreign, || {
            // SAFETY: the stream is ready, and `issue` holds the buffers.
            Ok(unsafe { InputWatch::around(watch.as_ref(), line, || call(line.raw(), &spans)) })
        })
    })?
}

/// As a call on an empty batch does, for which libraries issue nothing.
fn writes_only_empty_buffers(args: &[Arg<'_>]) -> bool {
    let written = regions(args).filter(|one| one.1 == Access::Write);
    written.map(|(region, _)| region.span.len()).max() == Some(0)
}
