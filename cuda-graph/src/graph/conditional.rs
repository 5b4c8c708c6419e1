//! Control flow on the device.

use super::conditional_node::{BodyRecorder, Conditional};
use super::{Graph, GraphOptions};
use crate::error::{Result, bail};
use crate::memory::{
    Arena, DeviceBuffer, PinnedBuffer, Region, Source, Target, View, ViewMut, sealed,
};
use crate::node_id::NodeId;
use crate::op::{Arg, ConditionalKind, sealed::KernelArg};
use crate::queue::{Destination, Queue};
use crate::record::Recorder;
use crate::track::Access;

/// The value that a conditional tests: one `u32` or `i32` in a buffer or a view, or a
/// [`ConditionHandle`]. A *conditional* is a node that branches or loops on the device, such as
/// [`Queue::if_then`] or [`Queue::while_loop`].
///
/// Conditionals take `&buffer` directly. Convert first, with `Condition::from(&buffer)`, when the
/// body needs `&mut` to the same buffer: a `Condition` borrows nothing.
#[derive(Clone)]
pub struct Condition(Region<'static>);

/// A condition that kernels set themselves, with `cudaGraphSetConditional`; see
/// [`Queue::with_condition`]. As a kernel argument it is a `cudaGraphConditionalHandle`.
#[doc(alias = "cudaGraphConditionalHandle")]
pub struct ConditionHandle(pub(crate) Region<'static>);

macro_rules! conditions {
    ($($source:ty),*) => {$(
        impl From<&$source> for Condition {
            fn from(source: &$source) -> Self {
                Self(sealed::Memory::region(source).to_static())
            }
        }
    )*};
}

conditions!(
    DeviceBuffer<u32>,
    DeviceBuffer<i32>,
    PinnedBuffer<u32>,
    PinnedBuffer<i32>,
    View<'_, u32>,
    View<'_, i32>,
    ViewMut<'_, u32>,
    ViewMut<'_, i32>
);

impl From<&ConditionHandle> for Condition {
    fn from(handle: &ConditionHandle) -> Self {
        Self(handle.0.clone())
    }
}

impl Condition {
    fn of(self, kind: ConditionalKind, cases: usize) -> Conditional {
        Conditional {
            kind,
            test: Some(self.0),
            cases,
            cap: None,
            counter: None,
        }
    }
}

impl KernelArg for &ConditionHandle {
    fn kernel_arg(&self) -> Arg<'_> {
        Arg::Direct(self.0.clone(), Access::Write)
    }
}

/// Each closure runs once on the host, to record its body, in every mode: an eager queue builds
/// and launches a small graph. A body may hold kernels, copies, fills, children, foreign work and
/// other conditionals, but no host functions or events. If a closure fails, the recording fails.
impl Queue<'_> {
    /// Adds a branch on the device: the work that `body` records runs only if the condition is not
    /// zero when the device reaches this node.
    ///
    /// ```
    /// # use cuda_graph::prelude::*;
    /// # cuda_graph_sim::init();
    /// # let device = Device::new(0)?;
    /// # let stream = Stream::new(&device)?;
    /// let (mut is_stale, mut cache) = (stream.upload(&[0u32])?, stream.upload(&[7u32])?);
    /// let exec = Graph::record(&device, |q| q.if_then(&is_stale, |q| q.fill(&mut cache, 0)))?.instantiate()?;
    /// exec.launch(&stream)?;
    /// assert_eq!(stream.download(&cache)?, [7]);
    /// stream.queue().fill(&mut is_stale, 1)?;
    /// exec.launch(&stream)?;
    /// assert_eq!(stream.download(&cache)?, [0]);
    /// # Ok::<(), cuda_graph::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the condition is not exactly one
    /// element. A body cannot hold host functions or events: adding one is
    /// [`Unsupported`](crate::ErrorKind::Unsupported).
    pub fn if_then<T>(
        &mut self,
        condition: impl Into<Condition>,
        body: impl FnOnce(&mut Queue<'_>) -> Result<T>,
    ) -> Result<NodeId> {
        let body = &mut only_body(body);
        self.conditional(condition.into().of(ConditionalKind::If, 1), body)
    }

    /// Adds a two-way branch on the device. `body` is called to record both sides. What it records
    /// for `true` runs if the condition is not zero, and what it records for `false` runs
    /// otherwise. There is one closure so that both sides can write the same buffers.
    ///
    /// ```
    /// # use cuda_graph::prelude::*;
    /// # cuda_graph_sim::init();
    /// # let stream = Stream::new(&Device::new(0)?)?;
    /// let (is_even, mut sign) = (stream.upload(&[0u32])?, stream.alloc::<i32>(1)?);
    /// stream.queue().if_else(&is_even, |q, is_even| q.fill(&mut sign, if is_even { 1 } else { -1 }))?;
    /// assert_eq!(stream.download(&sign)?, [-1]);
    /// # Ok::<(), cuda_graph::Error>(())
    /// ```
    pub fn if_else<T>(
        &mut self,
        condition: impl Into<Condition>,
        mut body: impl FnMut(&mut Queue<'_>, bool) -> Result<T>,
    ) -> Result<NodeId> {
        let body = &mut |q: &mut Queue<'_>, case| body(q, case == 0).map(drop);
        self.conditional(condition.into().of(ConditionalKind::If, 2), body)
    }

    /// Adds a branch on the device with `cases` bodies, numbered from 0. `body` is called with each
    /// number to record that case. The case whose number is the condition's value runs, or none if
    /// there is no such case.
    ///
    /// ```
    /// # use cuda_graph::prelude::*;
    /// # cuda_graph_sim::init();
    /// # let stream = Stream::new(&Device::new(0)?)?;
    /// let experts = stream.upload(&[10u32, 20, 30])?;
    /// let (choice, mut chosen) = (stream.upload(&[2u32])?, stream.alloc(1)?);
    /// stream.queue().switch(&choice, 3, |q, case| q.copy(&experts.view(case..=case)?, &mut chosen))?;
    /// assert_eq!(stream.download(&chosen)?, [30]);
    /// # Ok::<(), cuda_graph::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if `cases` is 0, and otherwise as for
    /// [`if_then`](Self::if_then).
    pub fn switch<T>(
        &mut self,
        condition: impl Into<Condition>,
        cases: usize,
        mut body: impl FnMut(&mut Queue<'_>, usize) -> Result<T>,
    ) -> Result<NodeId> {
        let body = &mut |q: &mut Queue<'_>, case| body(q, case).map(drop);
        self.conditional(condition.into().of(ConditionalKind::Switch, cases), body)
    }

    /// Adds a loop on the device. The condition is tested before each turn, and the work that
    /// `body` records runs for as long as the condition is not zero, but at most `max_turns` times.
    ///
    /// ```
    /// # use cuda_graph::{prelude::*, Condition};
    /// # cuda_graph_sim::init();
    /// # let stream = Stream::new(&Device::new(0)?)?;
    /// let mut again = stream.upload(&[1u32])?;
    /// stream.queue().while_loop(Condition::from(&again), Some(100), |q| q.fill(&mut again, 0))?;
    /// assert_eq!(stream.download(&again)?, [0]);
    /// # Ok::<(), cuda_graph::Error>(())
    /// ```
    pub fn while_loop<T>(
        &mut self,
        condition: impl Into<Condition>,
        max_turns: Option<u32>,
        body: impl FnOnce(&mut Queue<'_>) -> Result<T>,
    ) -> Result<NodeId> {
        let body = &mut only_body(body);
        let conditional = Conditional {
            cap: max_turns,
            ..condition.into().of(ConditionalKind::While, 1)
        };
        self.conditional(conditional, body)
    }

    /// Adds a [`while_loop`](Self::while_loop) that counts its turns in `turns`, which must have
    /// one element. The body is given that element, which holds the number of the current turn,
    /// from 0. After the loop it holds how many turns ran.
    ///
    /// ```
    /// # use cuda_graph::{prelude::*, Condition};
    /// # cuda_graph_sim::init();
    /// # let stream = Stream::new(&Device::new(0)?)?;
    /// let (mut again, mut turns) = (stream.upload(&[1u32])?, stream.alloc::<u32>(1)?);
    /// stream.queue().counted_while_loop(Condition::from(&again), None, &mut turns, |q, _| q.fill(&mut again, 0))?;
    /// assert_eq!(stream.download(&turns)?, [1]);
    /// # Ok::<(), cuda_graph::Error>(())
    /// ```
    pub fn counted_while_loop<T>(
        &mut self,
        condition: impl Into<Condition>,
        max_turns: Option<u32>,
        turns: &mut impl Target<u32>,
        body: impl FnOnce(&mut Queue<'_>, &View<'_, u32>) -> Result<T>,
    ) -> Result<NodeId> {
        self.counted_loop(
            Some(condition.into().0),
            max_turns.unwrap_or(u32::MAX),
            &turns.as_view(),
            body,
        )
    }

    /// Adds a loop on the device that runs `body` exactly `turns` times. The body is recorded once,
    /// so the graph stays small however many turns there are. It is given a view of one element,
    /// which holds the number of the current turn, from 0.
    ///
    /// ```
    /// # use cuda_graph::prelude::*;
    /// # cuda_graph_sim::init();
    /// # let stream = Stream::new(&Device::new(0)?)?;
    /// let mut last = stream.alloc::<u32>(1)?;
    /// stream.queue().repeat(10, |q, turn| q.copy(turn, &mut last))?;
    /// assert_eq!(stream.download(&last)?, [9]);
    /// # Ok::<(), cuda_graph::Error>(())
    /// ```
    pub fn repeat<T>(
        &mut self,
        turns: u32,
        body: impl FnOnce(&mut Queue<'_>, &View<'_, u32>) -> Result<T>,
    ) -> Result<NodeId> {
        let counter = self.scratch(1).map(|counter| counter.named("turns"));
        let counter = self.operation(|_| counter)?;
        self.counted_loop(None, turns, &counter.as_view(), body)
    }

    fn counted_loop<T>(
        &mut self,
        test: Option<Region<'static>>,
        cap: u32,
        counter: &View<'_, u32>,
        body: impl FnOnce(&mut Queue<'_>, &View<'_, u32>) -> Result<T>,
    ) -> Result<NodeId> {
        let conditional = Conditional {
            kind: ConditionalKind::While,
            test,
            cases: 1,
            cap: Some(cap),
            counter: Some(sealed::Memory::region(counter).to_static()),
        };
        self.conditional(conditional, &mut only_body(|q| body(q, counter)))
    }

    /// Gives `work` a condition that your own kernels set, with `cudaGraphSetConditional`. That
    /// saves the small kernel that the library otherwise adds for each test of a condition.
    ///
    /// Exactly one conditional inside `work` must test the condition. Its value is 0 at the start
    /// of each launch, and after that the last value set.
    ///
    /// ```
    /// # use cuda_graph::prelude::*;
    /// # cuda_graph_sim::init();
    /// # let device = Device::new(0)?;
    /// # let stream = Stream::new(&device)?;
    /// # let module = unsafe { Module::load(&device, cuda_graph_sim::kernels::CONDITIONAL) }?;
    /// // set_conditional(handle, const unsigned* value) calls cudaGraphSetConditional(handle, *value).
    /// let decide = module.kernel("set_conditional")?;
    /// let (found, mut result) = (stream.upload(&[1u32])?, stream.zeroed::<u32>(1)?);
    /// stream.queue().with_condition(|q, handle| {
    ///     // SAFETY: the kernel reads one element.
    ///     unsafe { q.launch(&decide, LaunchConfig::new(1, 1), (handle, &found)) }?;
    ///     q.if_then(handle, |q| q.fill(&mut result, 5))
    /// })?;
    /// assert_eq!(stream.download(&result)?, [5]);
    /// # Ok::<(), cuda_graph::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if no conditional tests the
    /// condition. A second conditional that tests it fails with
    /// [`Unsupported`](crate::ErrorKind::Unsupported).
    #[doc(alias = "cudaGraphConditionalHandleCreate")]
    pub fn with_condition<T>(
        &mut self,
        work: impl FnOnce(&mut Queue<'_>, &ConditionHandle) -> Result<T>,
    ) -> Result<T> {
        self.in_graph(|recorder| {
            let (index, handle) = recorder.condition()?;
            recorder.or_fail(|recorder| {
                let value = work(&mut recorder.queue(), &ConditionHandle(handle))?;
                if !recorder.conditions_taken[index] {
                    bail!(InvalidArgument, "no conditional tests the condition handle");
                }
                Ok(value)
            })
        })
    }

    fn conditional(&mut self, conditional: Conditional, body: BodyRecorder<'_>) -> Result<NodeId> {
        let id = self.in_graph(|recorder| conditional.record(recorder, body))?;
        Ok(if self.is_eager() { NodeId::EAGER } else { id })
    }

    /// Runs `work` on this queue's recorder, or else on one whose graph is launched at once.
    fn in_graph<T>(&mut self, work: impl FnOnce(&mut Recorder) -> Result<T>) -> Result<T> {
        let pool = self.scratch_pool;
        let rules = self.rules;
        self.operation(|destination| match destination {
            Destination::Recorder(recorder) => work(recorder),
            Destination::Stream(stream) => {
                let options = GraphOptions {
                    arena: pool.map(Arena::for_one_graph),
                    rules,
                    ..GraphOptions::default()
                };
                let mut recorder = options.recorder(stream.device())?;
                recorder.run_at_once(stream);
                let value = work(&mut recorder)?;
                Graph::of(recorder.finish()?)?
                    .instantiate()?
                    .launch(stream)?;
                Ok(value)
            }
        })
    }
}

/// Records the only body of a conditional.
fn only_body<T>(
    body: impl FnOnce(&mut Queue<'_>) -> Result<T>,
) -> impl FnMut(&mut Queue<'_>, usize) -> Result<()> {
    let mut body = Some(body);
    move |q, _| body.take().map_or(Ok(()), |body| body(q).map(drop))
}

debug_as!(Condition, |_|);

debug_as!(ConditionHandle, |_|);
