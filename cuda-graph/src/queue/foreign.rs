//! Work that other libraries issue on a raw stream.

use std::sync::Arc;

use cuda_graph_sys::{self as sys, cudaStreamCaptureMode};
use smallvec::SmallVec;

use super::handle::Sink;
use super::{Capturing, Plan, Queue, Recorder, Work};
use crate::device::{Device, Mode, PerDevice, Place, Resource, Stream};
use crate::error::{Result, bail};
use crate::memory::sealed::Shape;
use crate::memory::{Arg, Memory, Operands, Pointers, Region};
use crate::node_id::NodeId;
use crate::op::{Action, Foreign, Op, RawGraph};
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
}

impl Queue<'_> {
    /// Runs cuBLAS, NCCL, cudarc or C code, which is given a raw stream and the addresses of `buffers`.
    ///
    /// The closure runs at once, unless a manager skips it by its [key](ForeignOptions::key). In a
    /// graph, what it issues is captured. The buffers are kept alive and ordered as a kernel's are,
    /// and foreign operations keep their order among themselves.
    /// [`keep_alive`](Self::keep_alive) retains anything else. If the closure fails or
    /// captures nothing, the recording fails.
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
        options: ForeignOptions,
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
                let mut args: SmallVec<[Arg<'_>; 17]> = args.iter().cloned().collect();
                if !options.unordered {
                    args.push(Arg::Indirect(Region::whole(lane(device)), Access::Write));
                }
                match &mut q.sink {
                    Sink::Stream(stream) => issue(stream, &args, &mut call).map(|()| NodeId::EAGER),
                    Sink::List(recorder) => recorder.foreign(options.key, &args, &mut call),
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

fn captured_nothing<T>() -> Result<T> {
    bail!(
        Capture,
        "the foreign closure captured nothing; it must issue its work on the stream that it is given"
    )
}

impl Recorder {
    fn foreign(&mut self, key: Option<u64>, args: &[Arg<'_>], call: Call<'_>) -> Result<NodeId> {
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
                let action = Action::Foreign(Some(this.as_child(index, key, op, &spans, call)?));
                this.stage(
                    Op {
                        action: &action,
                        args,
                    },
                    None,
                );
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
                    let before = live.position_for(&this.plan, index)?;
                    live.capturing.move_to(&before.deps, &before.data)?;
                    live.capturing.lend(|stream| call(stream, &spans))?;
                    let after = live.capturing.position()?;
                    if after.deps.iter().all(|node| before.deps.contains(node)) {
                        return captured_nothing();
                    }
                    live.add_foreign(&this.plan, index, &after)
                }
                None => {
                    let foreign = this.as_child(index, key, op, &spans, call)?;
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
        key: Option<u64>,
        op: Op<'_>,
        spans: &[(usize, usize)],
        call: Call<'_>,
    ) -> Result<Arc<Foreign>> {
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
        capturing.lend(|stream| call(stream, spans))?;
        let raw = capturing.end()?;
        let graph = device.run_relaxed(|| RawGraph::survey(raw))?;
        if graph.traits.nodes == 0 {
            return captured_nothing();
        }
        self.check_child(&graph.traits)?;
        Ok(Arc::new(Foreign {
            graph,
            key,
            spans: spans.into(),
        }))
    }
}
