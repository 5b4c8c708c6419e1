//! [`Graph::import`] and its options.

use std::sync::Arc;

use cuda_graph_sys as sys;

use super::ImportReport;
use super::capture::capture;
use super::check::check_overlap;
use super::dependencies::Dependencies;
use super::order::depth_of;
use super::pointers::CapturedMemory;
use super::translate::translate;
use crate::device::{Device, Stream};
use crate::error::Result;
use crate::graph::{Graph, GraphOptions};
use crate::op::{Action, Arg, Op, Operands, Pointers, sealed::ClosureArgs};
use crate::plan::Plan;
use crate::record::{ForeignCall, OwnStream, foreign_order};

/// Options for [`Graph::import`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ImportOptions {
    graph: GraphOptions,
    pub(super) overlap: bool,
    check_overlap: bool,
    pub(super) same_work: bool,
    own_stream: Option<OwnStream>,
    unordered: bool,
}

impl ImportOptions {
    /// Returns the defaults: the graph keeps the order of the work and has an arena of its own, and
    /// its launches are ordered with all other foreign work.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the arena, the scratch budget and the shape, as for a recording.
    pub fn graph(mut self, options: GraphOptions) -> Self {
        self.graph = options;
        self
    }

    /// Lets two operations run side by side unless their arguments point into the same memory. That
    /// is faster if the work has independent parts.
    ///
    /// The caller of [`Graph::import`] then vouches that the arguments show all that kernels share, as
    /// its section on safety sets out. [`check_overlap`](Self::check_overlap) puts that to the test.
    ///
    /// | A kernel that | May it overlap? |
    /// |---|---|
    /// | has pointers as arguments, or in a struct that is an argument | Yes, unless the struct is packed so that the pointers are not aligned. |
    /// | has a pointer just past the end of a temporary or a declared buffer | Yes. |
    /// | reaches other memory only through a pointer just past its end | No, since the next allocation may start at that address. |
    /// | reads a texture object, or follows a pointer that is stored in device memory | Only if that leads to memory from before the import, which is not declared and which none of the work writes. |
    /// | points at plain `malloc` memory, on a GH200 or with HMM | Yes. All such kernels stay in order. |
    /// | reads a `__constant__` that `cudaMemcpyToSymbolAsync` wrote | Yes. A copy or a fill of device memory that is neither a temporary nor declared stays in order with every other node. |
    /// | passes data to another kernel through a module's variable | Only if one of the two kernels has no pointer arguments at all. |
    ///
    /// A pointer does not show whether the kernel reads or writes through it, so every use counts as a
    /// write. Two kernels that only read the same temporary therefore still run in order, unless the code
    /// itself put them on different streams. A buffer that was declared with `&` is known to be only read,
    /// so any number of kernels can use it at once.
    ///
    /// A temporary's memory is used again after the last kernel that points at it, even if the code frees
    /// it later.
    pub fn overlap(mut self, on: bool) -> Self {
        self.overlap = on;
        self
    }

    /// Tests [overlap](Self::overlap) before the import returns, by **running the work** several times.
    ///
    /// The nodes run one at a time from the same contents of memory: in the capture's order, and in
    /// the most different order that their edges allow. If the results differ, the import fails with
    /// [`Check`](crate::ErrorKind::Check), and names the first two nodes whose order matters. All
    /// memory that the nodes point at is compared, and then put back as it was. That takes twice its
    /// size in host memory.
    ///
    /// So the memory must be ready as for a launch, and nothing else may use it meanwhile. With
    /// [`same_work`](Self::same_work), an old address in a struct's padding counts too, so let no
    /// other GPU work of the program run during the check. Give it
    /// inputs that the work has not run on yet, since a kernel that starts too early would otherwise
    /// find the right values left over. Work whose results differ from run to run, as sums by
    /// floating-point atomics do, cannot be checked. Without overlap this option does nothing.
    pub fn check_overlap(mut self, on: bool) -> Self {
        self.check_overlap = on;
        self
    }

    /// Vouches that the work is the same on every call, so that no argument is a counter, a seed or
    /// a number computed from an address.
    ///
    /// Template code such as Thrust's, cuDNN's, CuPy's and PyTorch's passes structs with padding
    /// that nobody set. Those bytes may differ between the captures, and the import cannot tell them
    /// from a counter. With this option it keeps them as they were in the first capture. It still
    /// refuses work whose nodes, shapes or memory differ.
    pub fn same_work(mut self, on: bool) -> Self {
        self.same_work = on;
        self
    }

    /// Captures the work on this stream, for code that is bound to one, as
    /// [`ForeignOptions::stream`](crate::ForeignOptions::stream) does. The graph can be launched on any.
    pub fn stream(mut self, stream: &Stream) -> Self {
        self.own_stream = Some(OwnStream::of(stream));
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
    /// Turns the work of other CUDA code into an ordinary graph, which has fewer restrictions than a
    /// plain capture of that work, and can be faster.
    ///
    /// The closure is given a raw stream and the addresses of `buffers`, as by
    /// [`Queue::foreign`](crate::Queue::foreign). It may launch kernels, copy, fill, call libraries such as cuBLAS,
    /// and use `cudaMallocAsync` and `cudaFreeAsync`. Nothing runs. Its allocations become scratch, and its
    /// operations keep their order unless you ask for [overlap](ImportOptions::overlap). The result can have several
    /// execs, be a child or a loop's body, be profiled, and have its device buffers
    /// [rebound](crate::GraphExec::rebind).
    ///
    /// A pinned or managed buffer can be rebound only if the code does nothing but copy it. The code's own copies and
    /// fills cannot be patched or turned off, since its kernels may depend on them.
    ///
    /// The import preserves launch options, arguments that are passed as one block, the code's own parallel branches,
    /// 2-D fills and copies, and the code's programmatic edges. It adds no programmatic edges of its own.
    ///
    /// # The closure is captured at least twice
    ///
    /// After the first time, its allocations and its device buffers have other addresses, with no memory behind them.
    /// Comparing the captures shows which bytes of each kernel's arguments are pointers. So the closure must
    /// issue the same work each time, and free all that it allocates. If its first call ever loads or caches
    /// something, run it once before the import.
    ///
    /// # Errors
    ///
    /// [`Varies`](crate::ErrorKind::Varies) if the captures differ in anything but those addresses, as
    /// when a generator's offset is an argument. No single graph can stand for such work, so issue it
    /// on every call through [`GraphManager::run`](crate::GraphManager::run). If only the
    /// padding of a struct differs, set [`ImportOptions::same_work`].
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the import cannot keep a node. The error gives
    /// the node and the reason:
    ///
    /// | The work has | Why it cannot be imported |
    /// |---|---|
    /// | an allocation that it does not free | Scratch lasts only for one launch. Copy the result into a declared buffer. |
    /// | a copy from or to pageable host memory | A replay would use that address again after the memory was freed. |
    /// | the address of a temporary or a declared buffer in pinned or managed memory that it reads | The library can change an address only in a kernel's arguments. Have a kernel store it. |
    /// | a copy into a `&` buffer or, with overlap, a `&mut` buffer that no node points at | The declaration does not match the work. |
    /// | a kernel of NCCL | Those share state that their arguments do not show. |
    /// | a host function, an external event, a child graph or a conditional | These are not supported. Import the work before and after it separately, and record the parts as children. |
    /// | a 3-D or array copy, a device-updatable node, an edge from a launch completion event, an L2 window on memory that moves, or an allocation that other devices can reach | Part of its meaning would be lost. |
    ///
    /// [`Capture`](crate::ErrorKind::Capture) if the closure issued nothing on the stream that it
    /// was given, and [`LimitExceeded`](crate::ErrorKind::LimitExceeded) if the capture has
    /// [too many branches](crate::limits::MAX_IMPORTED_BRANCHES).
    ///
    /// # Safety
    /// The closure issues work only on the stream that it is given, or on streams that it forks from and joins to it,
    /// and neither keeps that stream nor begins or ends a capture on it. Also:
    ///
    /// - On every launch, the work writes only the `*mut` buffers among those declared, stays within all of them and
    ///   within its temporaries, and touches no other memory of the library's.
    /// - Whatever else it uses lasts until the last launch is done. That includes memory such as a model's weights, the
    ///   kernels' modules, and handles such as cuBLAS's.
    /// - The closure passes the addresses that it is given or allocates only to its kernels, copies and fills, and
    ///   keeps none. A kernel may store one for later kernels of the same launch.
    /// - No argument is a number that is computed from those addresses, such as the distance between two
    ///   temporaries. The import refuses one unless it is the same in every capture, or
    ///   [`same_work`](ImportOptions::same_work) is set.
    /// - A buffer is not rebound if the work also reaches it through an address from before the import, as in a
    ///   texture object.
    ///
    /// With [`overlap`](ImportOptions::overlap):
    ///
    /// - Each kernel's arguments point into every temporary and declared buffer that it uses, or just past its end.
    /// - They also point inside any other allocation that it uses, if any of the work writes that one. A texture
    ///   object, a pointer that is stored in memory, and a pointer that is not aligned to 8 bytes do not count. So
    ///   batched cuBLAS calls that take arrays of pointers do not qualify.
    /// - Two kernels that have pointer arguments pass no data through a module's variable.
    ///
    /// With the other options:
    ///
    /// - [`check_overlap`](ImportOptions::check_overlap): the work's memory is ready as for a launch, and nothing else
    ///   uses it during this call.
    /// - [`same_work`](ImportOptions::same_work): the work is the same on every call, so no argument is a counter or a
    ///   seed.
    /// - [`stream`](ImportOptions::stream): that stream still exists, and nothing but the closure uses it during this
    ///   call.
    /// - [`unordered`](ImportOptions::unordered): if the graph shares memory other than its declared buffers with other
    ///   work, and either side writes that memory, the program orders the two itself.
    ///
    /// # Examples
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
            let pointers = B::ClosureArgs::pointers(&mut spans.iter().copied());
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
    let recorder = options.graph.clone().recorder(device)?;
    Op::check_real(buffers)?;
    recorder.check(Op::new(&Action::Foreign(None), buffers))?;
    let uses: Vec<_> = buffers.iter().filter_map(Arg::as_use).collect();
    let stream = Stream::new(&device)?;
    let line = match &options.own_stream {
        Some(own) => own.ready(device)?,
        None => stream.ready()?,
    };
    let captures = capture(line, options.graph.rules, &uses, call)?;
    let memory = device.run_relaxed(|| CapturedMemory::of(device, &captures, &options))?;
    let plan_with = |recorder, overlap| -> Result<Plan> {
        let dependencies = device.run_relaxed(|| Dependencies::of(&captures, &memory, overlap))?;
        let mut plan = translate(recorder, buffers, &captures.first, &memory, &dependencies)?;
        plan.declare_buffers_in(&plan.facts.clone())?;
        if !options.unordered {
            plan.declared.push(foreign_order(device));
        }
        Ok(plan)
    };
    let mut plan = plan_with(recorder, options.overlap)?;
    if options.overlap && options.check_overlap {
        let in_order = plan_with(GraphOptions::new().recorder(device)?, false)?;
        // The code may have prepared its memory on its own stream.
        device.run_relaxed(|| line.synchronize())?;
        check_overlap(&stream, &captures.first, &in_order, &plan, buffers)?;
    }
    let (nodes_before, depth_before) = (captures.first.len(), depth_of(&captures.first));
    // A capture holds the addresses of its allocations, of which the driver has only so many.
    if memory.temporaries.is_empty() || memory.may_need_capture {
        plan.kept.push(Arc::new(captures.graph));
    }
    let graph = Graph::of(plan)?;
    let pointers = memory.pointers.iter().flatten();
    let report = ImportReport {
        nodes_before,
        nodes_after: graph.len(),
        depth_before,
        depth_after: graph.inspect()?.depth(),
        temporaries: memory.temporaries.len(),
        pointers_moved: pointers.filter(|pointer| pointer.moved).count(),
        scratch_bytes: graph.plan.layout.memory.bytes(),
        peak_live_bytes: memory.peak_bytes,
    };
    Ok((graph, report))
}
