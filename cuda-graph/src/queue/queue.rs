//! The queue itself, with launches, scratch, host functions, events and edges.

use std::marker::PhantomData;
use std::sync::{Arc, Mutex};

use bytemuck::Pod;

use crate::device::{Device, Event, ReleaseAfter, Stream, Timeline, UserValue};
use crate::error::{Result, bail};
use crate::kernel::{Kernel, LaunchConfig};
use crate::memory::{DeviceBuffer, MemoryPool, Target, ViewMut, byte_len};
use crate::node_id::NodeId;
use crate::op::{
    Action, Arg, HostCall, HostFn, KernelArgs, Op, Operands, Slices, launch_quickly, regions,
    sealed::ClosureArgs,
};
use crate::record::{CaptureRules, Recorder};
use crate::runtime::check_mode;

/// The interface through which GPU work is issued, whether it is to run now or to become a graph.
///
/// An *eager* queue, from [`Stream::queue`], issues each operation on its stream at once. The queue
/// of a [recording or a capture](crate#terms) turns each operation into a node of a graph. Write a
/// step once against `&mut Queue<'_>`, and it gives the same result in every mode.
///
/// An operation that is refused has done nothing, and the queue stays usable.
///
/// ```
/// # use cuda_graph::prelude::*;
/// # cuda_graph_sim::init();
/// fn step(q: &mut Queue<'_>, out: &mut DeviceBuffer<u32>) -> cuda_graph::Result<()> {
///     let mut ones = q.scratch(out.len())?;
///     q.fill(&mut ones, 1)?;
///     q.copy(&ones, out)?;
///     Ok(())
/// }
///
/// let device = Device::new(0)?;
/// let mut stream = Stream::new(&device)?;
/// let mut out = stream.alloc(4)?;
/// step(&mut stream.queue(), &mut out)?;
/// let _captured = stream.capture(|q| step(q, &mut out))?;
/// let _recorded = Graph::record(&device, |q| step(q, &mut out))?;
/// # Ok::<(), cuda_graph::Error>(())
/// ```
pub struct Queue<'a> {
    /// Private, so that the operations in other files can reach it only through [`Queue::operation`].
    destination: Destination<'a>,
    kept: Option<KeptForStream>,
    /// Where an eager queue takes its scratch, if not from the device's pool.
    pub(crate) scratch_pool: Option<&'a MemoryPool>,
    /// The rules for the graphs that an eager queue makes of its conditionals.
    pub(crate) rules: CaptureRules,
    /// A capture belongs to its thread.
    thread: PhantomData<*const ()>,
}

pub(crate) enum Destination<'a> {
    Stream(&'a Stream),
    Recorder(&'a mut Recorder),
}

impl Destination<'_> {
    #[inline]
    pub(crate) fn device(&self) -> Device {
        match self {
            Self::Stream(stream) => stream.device(),
            Self::Recorder(recorder) => recorder.plan.device,
        }
    }

    pub(crate) fn is_eager(&self) -> bool {
        matches!(self, Self::Stream(_))
    }

    #[inline]
    pub(crate) fn submit(&mut self, op: Op<'_>) -> Result<NodeId> {
        match self {
            Self::Stream(stream) => op.issue(stream).map(|()| NodeId::EAGER),
            Self::Recorder(recorder) => recorder.submit(op, None),
        }
    }
}

/// What an eager queue keeps alive until the work that it issued is done.
struct KeptForStream(Arc<Timeline>, Vec<Box<dyn Send>>);

impl Drop for KeptForStream {
    fn drop(&mut self) {
        self.0
            .device()
            .retire(ReleaseAfter::latest(&self.0), std::mem::take(&mut self.1));
    }
}

impl Stream {
    /// Returns an eager queue, which issues each operation on this stream at once.
    #[inline]
    pub fn queue(&self) -> Queue<'_> {
        Queue::new(Destination::Stream(self))
    }
}

impl Recorder {
    #[inline]
    pub(crate) fn queue(&mut self) -> Queue<'_> {
        Queue::new(Destination::Recorder(self))
    }
}

impl<'a> Queue<'a> {
    fn new(destination: Destination<'a>) -> Self {
        Self {
            destination,
            kept: None,
            scratch_pool: None,
            rules: CaptureRules::default(),
            thread: PhantomData,
        }
    }
}

impl Queue<'_> {
    /// The device that the queue's work runs on.
    #[inline]
    pub fn device(&self) -> Device {
        self.destination.device()
    }

    /// Whether operations run now, rather than becoming nodes.
    pub fn is_eager(&self) -> bool {
        self.destination.is_eager()
    }

    /// Launches a kernel. The number and sizes of `args` are checked against its parameters. Where the
    /// kernel's PTX tells, these are refused too: an integer for a float, a float for an integer, and `&`
    /// for a buffer that the kernel writes.
    ///
    /// # The checking mode
    /// With `CUDA_GRAPH_CHECK=1`, the library hashes each `&` buffer before and after the launch.
    /// It also fills new scratch, which is an extra node in a graph. The check does not notice:
    ///
    /// - a write that leaves the bytes as they were, or that lands outside every buffer;
    /// - mistakes in the kernels of an imported graph, in kernels that set a condition, or in
    ///   programmatic launches, which a check would keep from starting early;
    /// - a write to an operation's `&` buffers beyond the first 160.
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if `args` do not match the
    /// parameters, or `config` does not fit the kernel or the device.
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the device lacks a feature that `config`
    /// asks for, and [`WrongDevice`](crate::ErrorKind::WrongDevice) if the kernel or a buffer
    /// belongs to another device.
    ///
    /// # Safety
    /// On this and every replay, whatever its buffers then hold, the kernel takes arguments of these
    /// types, touches no memory outside its module's variables and the buffers and views in `args`, and
    /// writes none that is passed as `&`. With `CUDA_GRAPH_CHECK=1`, any other change to a `&` buffer fails the next wait.
    ///
    /// ```
    /// # use cuda_graph::prelude::*;
    /// # cuda_graph_sim::init();
    /// # let device = Device::new(0)?;
    /// # let stream = Stream::new(&device)?;
    /// # let module = unsafe { Module::load(&device, cuda_graph_sim::kernels::BASIC) }?;
    /// // axpy(float* y, const float* x, float a, unsigned n) sets y[i] += a * x[i].
    /// let axpy = module.kernel("axpy")?;
    /// let (x, mut y) = (stream.upload(&[1.0f32, 2.0])?, stream.upload(&[10.0f32, 20.0])?);
    /// // SAFETY: the kernel reads two elements of `x`, and writes two of `y`.
    /// unsafe { stream.queue().launch(&axpy, LaunchConfig::for_elements(2), (&mut y, &x, 3.0f32, 2u32)) }?;
    /// assert_eq!(stream.download(&y)?, [13.0, 26.0]);
    /// # Ok::<(), cuda_graph::Error>(())
    /// ```
    #[inline]
    #[doc(
        alias = "cudaLaunchKernel",
        alias = "cudaLaunchKernelExC",
        alias = "cudaGraphAddKernelNode"
    )]
    pub unsafe fn launch(
        &mut self,
        kernel: &Kernel,
        config: LaunchConfig,
        args: impl KernelArgs,
    ) -> Result<NodeId> {
        let done = match &mut self.destination {
            _ if !args.kinds_fit(&kernel.0) => None,
            Destination::Stream(stream) => {
                // SAFETY: the caller's promise.
                unsafe { launch_quickly(stream, &kernel.0, &config, &args) }
                    .map(|result| result.map(|()| NodeId::EAGER))
            }
            Destination::Recorder(recorder) => {
                recorder.match_launch(&kernel.0, &config, &args).map(Ok)
            }
        };
        done.unwrap_or_else(|| {
            if !args.kinds_fit(&kernel.0) {
                self.operation(|_| args.check(&kernel.0))?;
            }
            args.with_kernel_args(|args| self.submit_launch(kernel, config, args))
        })
    }

    /// The general way, kept apart so that the short ones are all that callers inline.
    #[inline(never)]
    fn submit_launch(
        &mut self,
        kernel: &Kernel,
        config: LaunchConfig,
        args: &[Arg<'_>],
    ) -> Result<NodeId> {
        let action = &kernel.action(config);
        (kernel.0).with_implied(args, |args| self.submit(Op { action, args }))
    }

    /// Returns *scratch*: a temporary buffer of `len` elements with unspecified contents.
    ///
    /// In a graph, scratch lies in the graph's [`Arena`](crate::Arena). It reuses the memory of
    /// earlier scratch when that costs no parallelism, or when the
    /// [budget](crate::GraphOptions::scratch_budget) is spent. It can be used only in the
    /// recording, or the conditional's body, that made it.
    ///
    /// An eager queue takes scratch from [`Device::pool`], or in a manager's run from the arena's
    /// pool, and does not check where it is used.
    ///
    /// With `CUDA_GRAPH_CHECK=1` every byte starts as 0xFF, so that a read before a write gives NaNs or huge numbers.
    #[inline]
    pub fn scratch<T: Pod>(&mut self, len: usize) -> Result<DeviceBuffer<T>> {
        let mut scratch = match &mut self.destination {
            Destination::Stream(stream) => match self.scratch_pool {
                Some(pool) => pool.alloc(stream, len),
                None => stream.alloc(len),
            },
            Destination::Recorder(recorder) => recorder
                .scratch(byte_len::<T>(len)?)
                .map(DeviceBuffer::of_scratch),
        }?;
        if check_mode() {
            self.spoil(&mut scratch.as_view_mut().cast()?)?;
        }
        Ok(scratch)
    }

    #[cold]
    fn spoil(&mut self, fresh: &mut ViewMut<'_, u8>) -> Result<NodeId> {
        match &mut self.destination {
            Destination::Stream(_) => self.fill(fresh, 0xFF),
            Destination::Recorder(recorder) => {
                recorder.without_annotations(|recorder| recorder.queue().fill(fresh, 0xFF))
            }
        }
    }

    /// Adds a *host function*: `function` runs on the host, on each launch, and is given `buffers`
    /// as slices. The buffers must be pinned or managed.
    ///
    /// Inside the function, library calls fail with
    /// [`WrongContext`](crate::ErrorKind::WrongContext), and library objects that it drops are
    /// released later. All host functions may share one thread, so the function must not wait for
    /// other GPU work, or for a thread that is issuing any. A panic is caught, and calls that wait
    /// for this work report it as [`HostPanic`](crate::ErrorKind::HostPanic).
    ///
    /// The runs of one host function never overlap.
    ///
    /// ```
    /// # use cuda_graph::prelude::*;
    /// # cuda_graph_sim::init();
    /// # let device = Device::new(0)?;
    /// # let stream = Stream::new(&device)?;
    /// let terms = PinnedBuffer::from_slice(&device, &[1u32, 2, 3])?;
    /// let mut sum = PinnedBuffer::<u32>::new(&device, 1)?;
    /// stream.queue().host((&terms, &mut sum), |(terms, sum)| sum[0] = terms.iter().sum())?;
    /// assert_eq!(sum.read()?[0], 6);
    /// # Ok::<(), cuda_graph::Error>(())
    /// ```
    #[doc(alias = "cudaLaunchHostFunc", alias = "cudaGraphAddHostNode")]
    pub fn host<B: Operands>(
        &mut self,
        buffers: B,
        function: impl for<'s> FnMut(Slices<'s, B>) + Send + 'static,
    ) -> Result<NodeId> {
        fn erase<S: ClosureArgs>(
            device: Device,
            mut function: impl for<'s> FnMut(S::Slices<'s>) + Send + 'static,
        ) -> Arc<HostFn> {
            // SAFETY: the spans are those of the pinned operands, and the node is ordered with every
            // other use of them. Their borrows kept the written ones apart from the rest.
            HostFn::new(
                device,
                Box::new(move |spans| function(unsafe { S::slices(&mut spans.iter().copied()) })),
            )
        }
        self.operation(|destination| {
            destination.device().usable()?;
            buffers.with_args(|args| {
                if let Some(index) =
                    regions(args).position(|(region, _)| !region.kind().is_host_accessible())
                {
                    bail!(
                        InvalidArgument,
                        "operand {index} of the host function is device memory; \
                         copy it to a PinnedBuffer first"
                    );
                }
                let call = HostCall::new(
                    erase::<B::ClosureArgs>(destination.device(), function),
                    args,
                );
                destination.submit(Op::new(&Action::Host(call), args))
            })
        })
    }

    /// Adds a node that does nothing. With [`after`](Self::after), it lets one node stand for the
    /// end of several.
    #[doc(alias = "cudaGraphAddEmptyNode")]
    pub fn empty(&mut self) -> Result<NodeId> {
        self.submit(Op::new(&Action::Empty, &[]))
    }

    /// Records `event`, on each launch.
    ///
    /// In a recording, an event node follows every earlier node and precedes every later one,
    /// unless it is given its own edges with [`after`](Self::after).
    #[doc(alias = "cudaGraphAddEventRecordNode")]
    pub fn record_event(&mut self, event: &Event) -> Result<NodeId> {
        self.submit(Op::new(&Action::Record(event.clone()), &[]))
    }

    /// Waits for `event`, on each launch. It is placed as [`record_event`](Self::record_event) is.
    #[doc(alias = "cudaGraphAddEventWaitNode")]
    pub fn wait_event(&mut self, event: &Event) -> Result<NodeId> {
        self.submit(Op::new(&Action::Wait(event.clone()), &[]))
    }

    /// Makes the next operation wait for `nodes`, as well as for the nodes that it shares data
    /// with. An eager queue already runs everything in order.
    #[doc(alias = "cudaGraphAddDependencies")]
    pub fn after(&mut self, nodes: &[NodeId]) -> &mut Self {
        if let Destination::Recorder(recorder) = &mut self.destination {
            let is_implied = |node: &NodeId| recorder.runs_at_once && *node == NodeId::EAGER;
            recorder
                .next
                .add_after(nodes.iter().copied().filter(|node| !is_implied(node)));
        }
        self
    }

    /// Gives the next operation's node a name, for [`Graph::to_dot`](crate::Graph::to_dot) and for
    /// profiles.
    pub fn label(&mut self, label: &str) -> &mut Self {
        if let Destination::Recorder(recorder) = &mut self.destination {
            recorder.next.set_label(label);
        }
        self
    }

    /// In a capture, puts the work of `branch` on a side branch. Later work does not wait for the
    /// branch until [`join`](Self::join), unless the two share data. The end of the capture joins
    /// any branches that are left.
    ///
    /// Other queues just run the closure, since a recording finds its branches by itself.
    pub fn fork<T>(&mut self, branch: impl FnOnce(&mut Queue<'_>) -> Result<T>) -> Result<T> {
        let Some(recorder) = self.capture() else {
            return branch(self);
        };
        let start = recorder.with_cursor(|cursor, _| cursor.begin_fork())?;
        let value = recorder.or_fail(|recorder| branch(&mut recorder.queue()))?;
        recorder.with_cursor(|cursor, _| cursor.end_fork(start))?;
        Ok(value)
    }

    /// Makes later work wait for the branches that this queue has [forked](Self::fork).
    pub fn join(&mut self) -> Result<()> {
        match self.capture() {
            Some(recorder) => recorder.with_cursor(|cursor, _| cursor.join()),
            None => Ok(()),
        }
    }

    /// Keeps `value` alive until the graph, its execs and their launches are gone. On an eager
    /// queue, `value` lives until the queue is dropped and the work issued by then is done.
    ///
    /// Its destructor runs inside a later library call or drop, on any thread, and may call the
    /// library. If it panics, that is caught and logged. If it blocks, so does that call. The same
    /// holds for a closure that the library keeps, and for a buffer's owner.
    pub fn keep_alive(&mut self, value: impl Send + 'static) {
        let value = UserValue::new(self.device(), value);
        match &mut self.destination {
            Destination::Stream(stream) => {
                let line = stream.timeline();
                let new = || KeptForStream(line.clone(), Vec::new());
                self.kept.get_or_insert_with(new).1.push(Box::new(value));
            }
            Destination::Recorder(recorder) => recorder.plan.kept.push(Arc::new(Mutex::new(value))),
        }
    }

    #[inline]
    pub(crate) fn submit(&mut self, op: Op<'_>) -> Result<NodeId> {
        self.operation(|destination| destination.submit(op))
    }

    /// Runs one operation. If it is refused, its `after` and `label` do not pass to the next.
    #[inline]
    pub(crate) fn operation<T>(
        &mut self,
        issue: impl FnOnce(&mut Destination<'_>) -> Result<T>,
    ) -> Result<T> {
        issue(&mut self.destination).inspect_err(|_| {
            if let Destination::Recorder(recorder) = &mut self.destination {
                recorder.next.clear();
            }
        })
    }

    /// The recorder, if operations now go straight into a capture.
    fn capture(&mut self) -> Option<&mut Recorder> {
        match &mut self.destination {
            Destination::Recorder(recorder) if recorder.is_in_capture() => Some(recorder),
            _ => None,
        }
    }
}

debug_as!(Queue<'_>, |this| device: this.device(), eager: this.is_eager());
