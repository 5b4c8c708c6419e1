//! Work that other libraries issue on a raw stream.

use std::sync::Arc;

use cuda_graph_sys::{self as sys, cudaStreamCaptureMode};
use smallvec::SmallVec;

use super::handle::Sink;
use super::live::add_empty_node;
use super::{Capturing, Live, Plan, Queue, Recorder, Work};
use crate::device::{Device, Mode, PerDevice, Place, Resource, Stream};
use crate::error::{Result, bail};
use crate::foreign::{Fact, NodeReader, RawGraph, ReadNode, report_likely_faults};
use crate::memory::sealed::Shape;
use crate::memory::{Arg, Memory, Operands, Pointers, Region};
use crate::node_id::NodeId;
use crate::op::{Action, Foreign, Op};
use crate::runtime::Handle;
use crate::track::Access;

type Spans = SmallVec<[(usize, usize); 16]>;
/// The caller's closure, to be called at most once.
type Call<'a> = &'a mut dyn FnMut(sys::cudaStream_t, &[(usize, usize)]) -> Result<()>;

/// How [foreign work](Queue::foreign_with) is ordered and compared.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ForeignOptions {
    key: Option<u64>,
    unordered: bool,
    may_be_empty: bool,
    /// Another stream that the closure issues work on, and that safe code can reach.
    pub(crate) shared_stream: Option<usize>,
}

impl ForeignOptions {
    /// Ordered with all other foreign work, and captured anew on every run of a manager.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lets a [`GraphManager`](crate::GraphManager) skip the closure, and replay what it captured
    /// last time, while this key and the buffers are unchanged. Hash into it everything else that
    /// the work depends on: scalars, shapes, and which function it is.
    pub fn key(mut self, key: u64) -> Self {
        self.key = Some(key);
        self
    }

    /// Orders the work by its buffers alone. It must share no workspace or handle with other work.
    pub fn unordered(mut self, on: bool) -> Self {
        self.unordered = on;
        self
    }

    /// Lets the closure capture nothing. Otherwise that is an error, unless every buffer that it writes
    /// is empty, because it usually means that the work went to another stream.
    pub fn may_be_empty(mut self, on: bool) -> Self {
        self.may_be_empty = on;
        self
    }
}

impl Queue<'_> {
    /// Runs cuBLAS, NCCL, cudarc or C code, which is given a raw stream and the addresses of `buffers`.
    ///
    /// The closure runs at once, unless a manager skips it by its [key](ForeignOptions::key). In a
    /// graph, what it issues is captured. The buffers are kept alive and ordered as a kernel's are,
    /// and foreign operations keep their order among themselves.
    /// [`keep_alive`](Self::keep_alive) retains anything else. If the closure fails or
    /// [captures nothing](ForeignOptions::may_be_empty), the recording fails.
    /// [`Graph::audit`](crate::Graph::audit) shows what the captured work points at.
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
    ///         match sys::cudaMemsetAsync(bytes.cast(), 9, 16, stream).0 {
    ///             0 => Ok(()),
    ///             code => Err(Error::from_cuda("cudaMemsetAsync", code)),
    ///         }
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

    /// [`foreign`](Self::foreign) with options.
    ///
    /// # Safety
    /// As for [`foreign`](Self::foreign), and what the options say is true.
    pub unsafe fn foreign_with<B: Operands>(
        &mut self,
        mut options: ForeignOptions,
        buffers: B,
        work: impl FnOnce(sys::cudaStream_t, Pointers<B>) -> Result<()>,
    ) -> Result<NodeId> {
        self.operation(|q| {
            let device = q.device();
            device.usable()?;
            let mut work = Some(work);
            let mut call = |stream, spans: &[(usize, usize)]| {
                let pointers = B::Shape::pointers(&mut spans.iter().copied());
                // The closure's error is passed around `run`, since it need not be about this device.
                work.take()
                    .map_or(Ok(()), |work| device.run(|| Ok(work(stream, pointers)))?)
            };
            buffers.with_args(|args| {
                if args
                    .iter()
                    .filter_map(Arg::memory)
                    .any(|(region, _)| region.place() == Place::Token)
                {
                    bail!(
                        InvalidArgument,
                        "a condition handle cannot be given to foreign work"
                    );
                }
                options.may_be_empty |= writes_only_empty_buffers(args);
                let mut args: SmallVec<[Arg<'_>; 17]> = args.iter().cloned().collect();
                if !options.unordered {
                    args.push(Arg::Indirect(Region::whole(lane(device)), Access::Write));
                }
                match &mut q.sink {
                    Sink::Stream(stream) => issue(stream, &args, &mut call).map(|()| NodeId::EAGER),
                    Sink::List(recorder) => recorder.foreign(&options, &args, &mut call),
                }
            })
        })
    }
}

/// The token that all ordered foreign work on a device writes.
fn lane(device: Device) -> &'static Arc<Resource> {
    static LANES: PerDevice<Arc<Resource>> = PerDevice::new();
    LANES.get(device, |device| {
        let lane = Resource::token(device);
        lane.set_name("foreign order");
        lane
    })
}

fn spans(args: &[Arg<'_>], address: impl Fn(&Region<'_>) -> usize) -> Spans {
    args.iter()
        .filter_map(Arg::memory)
        .map(|(region, _)| (address(region), region.span.len()))
        .collect()
}

fn issue(stream: &Stream, args: &[Arg<'_>], call: Call<'_>) -> Result<()> {
    let (line, device) = (stream.ready()?, stream.device());
    Op::check_real(args)?;
    Op {
        action: &Action::Foreign(None),
        args,
    }
    .check(device)?;
    let spans = spans(args, |region| region.address().unwrap_or(0));
    device.run(|| {
        device.issue(
            line,
            &args
                .iter()
                .filter_map(Arg::as_use)
                .collect::<SmallVec<[_; 8]>>(),
            Mode::Foreign,
            || Ok(call(line.raw(), &spans)),
        )
    })?
}

/// As a call on an empty batch does, for which libraries issue nothing.
fn writes_only_empty_buffers(args: &[Arg<'_>]) -> bool {
    let written = (args.iter().filter_map(Arg::memory)).filter(|one| one.1 == Access::Write);
    written.map(|(region, _)| region.span.len()).max() == Some(0)
}

impl ForeignOptions {
    fn check_not_empty(&self, added_nodes: bool) -> Result<()> {
        if !added_nodes && !self.may_be_empty {
            bail!(
                Capture,
                "the foreign closure captured nothing; it must issue its work on the stream that it \
                 is given. If it can have nothing to do, say so with ForeignOptions::may_be_empty"
            );
        }
        Ok(())
    }
}

/// What was read from the nodes of the foreign call `id`, after any likely fault has been reported.
fn facts_of_call(id: NodeId, nodes: Vec<ReadNode>) -> Result<Vec<(NodeId, Fact)>> {
    let facts = nodes.into_iter().flat_map(|(_, facts)| facts);
    let facts: Vec<_> = facts.map(|fact| (id, fact)).collect();
    report_likely_faults(&facts).map(|()| facts)
}

impl Recorder {
    fn foreign(
        &mut self,
        options: &ForeignOptions,
        args: &[Arg<'_>],
        call: Call<'_>,
    ) -> Result<NodeId> {
        let (index, op) = (
            self.count,
            Op {
                action: &Action::Foreign(None),
                args,
            },
        );
        self.check(op)?;
        let has_scratch = args
            .iter()
            .filter_map(Arg::memory)
            .any(|(region, _)| matches!(region.memory, Memory::Scratch { .. }));
        let spans_in = |plan: &Plan| spans(args, |region| plan.address(region, &[]));
        self.or_fail(|this| {
            if this.fits_previous(op) && (!has_scratch || this.would_plan_alike()) {
                let spans = this.previous.as_deref().map(spans_in).unwrap_or_default();
                let foreign = this.as_child(index, options, op, &spans, call)?;
                let action = &Action::Foreign(Some(foreign));
                this.stage(Op { action, args }, None);
                return Ok(());
            }
            this.push(Work::new(op, None))?;
            let direct = this.live.is_some() && this.bodies.is_empty();
            if has_scratch || direct {
                this.plan_so_far()?;
            }
            let spans = spans_in(&this.plan);
            match this.live.as_mut().filter(|_| direct) {
                Some(live) => {
                    live.capture_in_place(&mut this.plan, index, options, |raw| call(raw, &spans))
                }
                None => {
                    let foreign = this.as_child(index, options, op, &spans, call)?;
                    this.weight += foreign.graph.traits.nodes;
                    this.plan.nodes[index].work.action = Action::Foreign(Some(foreign));
                    Ok(())
                }
            }
        })?;
        Ok(self.plan.id_of(index))
    }

    /// Captures the work as a graph of its own, unless the last recording's will do.
    fn as_child(
        &mut self,
        index: usize,
        options: &ForeignOptions,
        op: Op<'_>,
        spans: &[(usize, usize)],
        call: Call<'_>,
    ) -> Result<Arc<Foreign>> {
        let key = options.key;
        if let Some(old) = self
            .previous
            .as_ref()
            .and_then(|previous| previous.nodes.get(index))
            && let Action::Foreign(Some(foreign)) = &old.work.action
            && key.is_some()
            && (foreign.key, &*foreign.spans) == (key, spans)
            && old
                .work
                .args
                .iter()
                .zip(op.args)
                .all(|(old, new)| old.same_use(new))
        {
            self.check_child(&foreign.graph.traits)?;
            return Ok(foreign.clone());
        }
        let device = self.plan.device;
        let side = match &self.side {
            Some(side) => side,
            None => self.side.insert(Stream::new(&device)?),
        };
        // Relaxed, because libraries often allocate on their first call.
        let capturing = Capturing::begin(
            side.ready()?,
            cudaStreamCaptureMode::cudaStreamCaptureModeRelaxed,
        )?;
        capturing.lend(device, |stream| call(stream, spans))?;
        let raw = capturing.end()?;
        // SAFETY: the graph is ours alone.
        let (nodes, graph) = device.run_relaxed(|| unsafe {
            let nodes = NodeReader::default().read(RawGraph::nodes_of(raw.raw())?)?;
            options.check_not_empty(!nodes.is_empty())?;
            if nodes.is_empty() {
                add_empty_node(Handle(raw.raw()), &[])?;
            }
            Ok((nodes, RawGraph::survey(raw)?))
        })?;
        self.check_child(&graph.traits)?;
        let facts = facts_of_call(self.plan.id_of(index), nodes)?;
        Ok(Arc::new(Foreign {
            graph,
            key,
            spans: spans.into(),
            facts: facts.into_iter().map(|(_, fact)| fact).collect(),
        }))
    }
}

impl Live {
    /// Lets foreign work add its nodes straight to the capture, as the planned node `index`.
    fn capture_in_place(
        &mut self,
        plan: &mut Plan,
        index: usize,
        options: &ForeignOptions,
        work: impl FnOnce(sys::cudaStream_t) -> Result<()>,
    ) -> Result<()> {
        let before = self.position_for(plan, index)?;
        self.note_undeclared(&before.deps)?;
        let shared = options.shared_stream.map(|raw| raw as sys::cudaStream_t);
        if let Some(shared) = shared.filter(|&shared| shared != self.capturing.raw()) {
            // An earlier call may have left it in the capture, and this one would join what it holds.
            self.refuse_strays(shared, &before, "cudarc's stream")?;
        }
        self.capturing.move_to(&before.deps, &before.data)?;
        self.capturing.lend(plan.device, work)?;
        let after = self.capturing.position()?;
        let added_nodes = after.deps.iter().any(|node| !before.deps.contains(node));
        options.check_not_empty(added_nodes)?;
        let nodes = self.read_back_from(&after.deps)?;
        let added_nodes = !nodes.is_empty();
        plan.facts.extend(facts_of_call(plan.id_of(index), nodes)?);
        self.add_foreign(index, &after, added_nodes)
    }
}
