//! [`Graph::import`] and its options.

use std::sync::Arc;

use cuda_graph_sys as sys;

use super::ImportReport;
use super::capture::capture_twice;
use super::dependencies::Dependencies;
use super::pointers::CapturedMemory;
use super::translate::translate;
use crate::device::Device;
use crate::error::Result;
use crate::graph::{Graph, GraphOptions};
use crate::op::{Action, Arg, Op, Operands, Pointers, sealed::Shape};
use crate::queue::{ForeignCall, foreign_order};

/// Options for [`Graph::import`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ImportOptions {
    graph: GraphOptions,
    unordered: bool,
}

impl ImportOptions {
    /// Returns the defaults: the graph has an arena of its own, and its launches are ordered with
    /// all other foreign work.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the arena, the scratch budget and the shape, as for a recording.
    pub fn graph(mut self, options: GraphOptions) -> Self {
        self.graph = options;
        self
    }

    /// Orders the graph's launches only by its declared buffers and its arena, and not with all
    /// other foreign work. If the graph shares any other memory with other work, and either side
    /// writes that memory, the program must order the two itself.
    pub fn unordered(mut self, on: bool) -> Self {
        self.unordered = on;
        self
    }
}

impl Graph {
    /// Turns the work of other CUDA code into an ordinary graph, which is faster than a plain
    /// capture of that work and has fewer restrictions.
    ///
    /// The closure is given a raw stream and the addresses of `buffers`, as by
    /// [`Queue::foreign`](crate::Queue::foreign). It may launch kernels, copy, fill, call libraries such as cuBLAS,
    /// and use `cudaMallocAsync` and `cudaFreeAsync`. Nothing runs. Its allocations become scratch, and two of its
    /// operations wait for each other only if they point into the same memory. The result can have several execs,
    /// be a child or a loop's body, be profiled, and have its device buffers [rebound](crate::GraphExec::rebind).
    ///
    /// # The closure is captured twice
    ///
    /// The second time, its allocations and its device buffers have other addresses, with no memory behind them.
    /// Comparing the two captures shows which bytes of each kernel's arguments are pointers. So the closure must
    /// issue the same work both times, free all that it allocates, and keep none of the addresses. If its first
    /// call ever loads or caches something, run it once before the import.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the import cannot keep a node or cannot
    /// prove what it uses. The error gives the node and the reason. Examples are a host function, a
    /// copy of pageable memory, an NCCL call, and an argument that differs between the captures for
    /// no known reason. The same closure can then still be captured plainly.
    ///
    /// [`Capture`](crate::ErrorKind::Capture) if the closure issued nothing on the stream that it
    /// was given, and [`LimitExceeded`](crate::ErrorKind::LimitExceeded) if the capture has
    /// [too many branches](crate::limits::MAX_IMPORTED_BRANCHES).
    ///
    /// # Safety
    /// As for [`Queue::foreign`](crate::Queue::foreign), and the options are true. Also:
    ///
    /// - Each kernel's arguments point into every temporary and declared buffer that it uses, or just past its end.
    ///   It reaches none of them through a pointer that is stored in memory.
    /// - They also point inside any other allocation that it uses, if any of the work's kernels writes that one.
    /// - Those pointers are aligned to 8 bytes, as they are in any struct that is not packed. No other argument
    ///   is computed from a temporary's or a declared buffer's address; the import notices most that are, not all.
    /// - Two kernels that have pointer arguments pass no data through a module's variable.
    ///
    /// ```
    /// # use cuda_graph::{prelude::*, sys, Error, ImportOptions};
    /// # cuda_graph_sim::init();
    /// # let device = Device::new(0)?;
    /// # let stream = Stream::new(&device)?;
    /// let (input, mut output) = (stream.upload(&[1u8, 2, 3, 4])?, stream.alloc::<u8>(4)?);
    /// // SAFETY: the work uses only the two buffers and its own temporary.
    /// let (graph, report) = unsafe {
    ///     Graph::import(&device, ImportOptions::new(), (&input, &mut output), |stream, (input, output)| {
    ///         let (mut temporary, kind) = (std::ptr::null_mut(), sys::cudaMemcpyKind::cudaMemcpyDefault);
    ///         Error::check_cuda("cudaMallocAsync", sys::cudaMallocAsync(&mut temporary, 4, stream).0)?;
    ///         Error::check_cuda("cudaMemcpyAsync", sys::cudaMemcpyAsync(temporary, input.cast(), 4, kind, stream).0)?;
    ///         Error::check_cuda("cudaMemcpyAsync", sys::cudaMemcpyAsync(output.cast(), temporary, 4, kind, stream).0)?;
    ///         Error::check_cuda("cudaFreeAsync", sys::cudaFreeAsync(temporary, stream).0)
    ///     })?
    /// };
    /// assert_eq!((report.nodes_before, report.nodes_after), (4, 2));
    ///
    /// let (exec, next) = (graph.instantiate()?, stream.upload(&[5u8, 6, 7, 8])?);
    /// exec.rebind_input(&input, &next)?;
    /// exec.launch(&stream)?;
    /// assert_eq!(stream.download(&output)?, [5, 6, 7, 8]);
    /// # Ok::<(), cuda_graph::Error>(())
    /// ```
    pub unsafe fn import<B: Operands>(
        device: &Device,
        options: ImportOptions,
        buffers: B,
        mut work: impl FnMut(sys::cudaStream_t, Pointers<B>) -> Result<()>,
    ) -> Result<(Self, ImportReport)> {
        let mut call = |stream, spans: &[(usize, usize)]| {
            let pointers = B::Shape::pointers(&mut spans.iter().copied());
            // The closure's error is passed around `run`, since it need not be about this device.
            device.run(|| Ok(work(stream, pointers)))?
        };
        buffers.with_args(|buffers| import(*device, options, buffers, &mut call))
    }
}

fn import(
    device: Device,
    options: ImportOptions,
    buffers: &[Arg<'_>],
    call: ForeignCall<'_>,
) -> Result<(Graph, ImportReport)> {
    let rules = options.graph.rules;
    let recorder = options.graph.recorder(device)?;
    Op::check_real(buffers)?;
    recorder.check(Op::new(&Action::Foreign(None), buffers))?;
    let uses: Vec<_> = buffers.iter().filter_map(Arg::as_use).collect();
    let captures = capture_twice(device, rules, &uses, call)?;
    let (memory, dependencies) = device.run_relaxed(|| {
        let memory = CapturedMemory::of(&captures)?;
        Dependencies::of(&captures, &memory).map(|dependencies| (memory, dependencies))
    })?;
    let mut plan = translate(recorder, buffers, &captures.first, &memory, &dependencies)?;
    plan.kept.push(Arc::new(captures.graph));
    plan.declare_buffers_in(&plan.facts.clone())?;
    if !options.unordered {
        plan.declared.push(foreign_order(device));
    }
    let graph = Graph::of(plan)?;
    let pointers = memory.pointers.iter().flatten();
    let report = ImportReport {
        nodes_before: captures.first.len(),
        nodes_after: graph.len(),
        depth_before: captures.order.depth,
        depth_after: graph.inspect()?.depth(),
        temporaries: memory.temporaries.len(),
        pointers_moved: pointers.filter(|pointer| pointer.moved).count(),
        scratch_bytes: graph
            .plan
            .layout
            .memory
            .uses()
            .map(|one| one.span.len())
            .sum(),
        peak_live_bytes: memory.peak_bytes,
    };
    Ok((graph, report))
}
