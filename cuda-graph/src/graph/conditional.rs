//! Control flow on the device.

use std::fmt;

use super::Graph;
use crate::error::{Result, bail};
use crate::kernel::{Builtin, LaunchConfig};
use crate::memory::{Arena, DeviceBuffer, MemoryRef, PinnedBuffer, Region, View, ViewMut, sealed};
use crate::node_id::NodeId;
use crate::op::{Action, Arg, ConditionalKind, Op, sealed::KernelArg};
use crate::plan::ShapeOptions;
use crate::queue::{Destination, Queue, Recorder};
use crate::track::{Access, Span};

/// What a conditional tests: one `u32` or `i32` in a buffer or a view, or a [`ConditionHandle`].
///
/// Conditionals take `&buffer` directly. Convert first, with `Condition::from(&buffer)`, when the
/// body needs `&mut` to the same buffer: a `Condition` borrows nothing.
#[derive(Clone)]
pub struct Condition(Region<'static>);

/// A condition that kernels set themselves, with `cudaGraphSetConditional`; see
/// [`Queue::with_condition`]. As a kernel argument it is a `cudaGraphConditionalHandle`.
#[doc(alias = "cudaGraphConditionalHandle")]
pub struct ConditionHandle(Region<'static>);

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

impl KernelArg for &ConditionHandle {
    fn kernel_arg(&self) -> Arg<'_> {
        Arg::Direct(self.0.clone(), Access::Write)
    }
}

/// Each closure runs once on the host, to record its body, in every mode: an eager queue builds
/// and launches a small graph. A body may hold kernels, copies, fills, children, foreign work and
/// other conditionals, but no host functions or events. If a closure fails, the recording fails.
impl Queue<'_> {
    /// Runs `body` if the condition is not zero when the device gets there.
    pub fn if_then<T>(
        &mut self,
        condition: impl Into<Condition>,
        body: impl FnOnce(&mut Queue<'_>) -> Result<T>,
    ) -> Result<NodeId> {
        let mut body = Some(body);
        let body = &mut |q: &mut Queue<'_>, _| call_once(&mut body, q);
        self.conditional(ConditionalKind::If, condition.into(), 1, None, body)
    }

    /// Runs the body that `body` records for `true` if the condition is not zero, and otherwise the
    /// one for `false`. One closure records both, so that both can write the same buffers.
    pub fn if_else<T>(
        &mut self,
        condition: impl Into<Condition>,
        mut body: impl FnMut(&mut Queue<'_>, bool) -> Result<T>,
    ) -> Result<NodeId> {
        let body = &mut |q: &mut Queue<'_>, case| body(q, case == 0).map(drop);
        self.conditional(ConditionalKind::If, condition.into(), 2, None, body)
    }

    /// Runs the body whose number is the condition's value, or none if there is no such body.
    pub fn switch<T>(
        &mut self,
        condition: impl Into<Condition>,
        cases: usize,
        mut body: impl FnMut(&mut Queue<'_>, usize) -> Result<T>,
    ) -> Result<NodeId> {
        let body = &mut |q: &mut Queue<'_>, case| body(q, case).map(drop);
        self.conditional(ConditionalKind::Switch, condition.into(), cases, None, body)
    }

    /// Tests the condition, and runs `body` again for as long as it is not zero, but at most
    /// `max_turns` times.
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
        let mut body = Some(body);
        let body = &mut |q: &mut Queue<'_>, _| call_once(&mut body, q);
        self.conditional(ConditionalKind::While, condition.into(), 1, max_turns, body)
    }

    /// Gives `work` a condition for its own kernels to set, which saves a small kernel for each test.
    ///
    /// Exactly one conditional inside `work` must test it. It is 0 at the start of each launch, and
    /// then keeps the last value set.
    #[doc(alias = "cudaGraphConditionalHandleCreate")]
    pub fn with_condition<T>(
        &mut self,
        work: impl FnOnce(&mut Queue<'_>, &ConditionHandle) -> Result<T>,
    ) -> Result<T> {
        self.in_graph(|recorder| {
            let (index, handle) = new_handle(recorder)?;
            recorder.or_fail(|recorder| {
                let value = work(&mut recorder.queue(), &ConditionHandle(handle))?;
                if !recorder.conditions_taken[index] {
                    bail!(InvalidArgument, "no conditional tests the condition handle");
                }
                Ok(value)
            })
        })
    }

    fn conditional(
        &mut self,
        kind: ConditionalKind,
        Condition(test): Condition,
        cases: usize,
        cap: Option<u32>,
        body: BodyRecorder<'_>,
    ) -> Result<NodeId> {
        let id = self.in_graph(|recorder| {
            check_test(recorder, &test, cases, cap)?;
            let named = recorder.named_dependencies();
            recorder.or_fail(|recorder| {
                let (handle, bodies) = recorder.without_annotations(|recorder| {
                    record_bodies(recorder, kind, test, cases, cap, &named, body)
                })?;
                let args = [Arg::Direct(handle, Access::Read)];
                recorder.submit(Op::new(&Action::Conditional(kind, bodies), &args), None)
            })
        })?;
        Ok(if self.is_eager() { NodeId::EAGER } else { id })
    }

    /// Runs `work` on this queue's recorder, or else on one whose graph is launched at once.
    fn in_graph<T>(&mut self, work: impl FnOnce(&mut Recorder) -> Result<T>) -> Result<T> {
        let pool = self.scratch_pool;
        self.operation(|destination| match destination {
            Destination::Recorder(recorder) => work(recorder),
            Destination::Stream(stream) => {
                let mut recorder = Recorder::new(
                    stream.device(),
                    pool.map(Arena::for_one_graph),
                    ShapeOptions::default(),
                )?;
                recorder.runs_at_once = true;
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
fn call_once<T>(
    body: &mut Option<impl FnOnce(&mut Queue<'_>) -> Result<T>>,
    q: &mut Queue<'_>,
) -> Result<()> {
    body.take().map_or(Ok(()), |body| body(q).map(drop))
}

/// Refuses what a conditional with so many `cases` and this `cap` on its turns cannot test.
fn check_test(
    recorder: &Recorder,
    test: &Region<'_>,
    cases: usize,
    cap: Option<u32>,
) -> Result<()> {
    let args = [Arg::Direct(test.clone(), Access::Read)];
    recorder.check(Op::new(&Action::Empty, &args))?;
    match test.memory {
        _ if cases == 0 => bail!(InvalidArgument, "a switch needs at least one case"),
        MemoryRef::Condition { .. } if cap.is_some() => bail!(
            InvalidArgument,
            "a loop whose kernels set the condition must count its own turns"
        ),
        MemoryRef::Condition { index, .. } if recorder.conditions_taken[index as usize] => bail!(
            Unsupported,
            "CUDA allows one conditional for each condition handle"
        ),
        MemoryRef::Condition { .. } => Ok(()),
        _ if test.span.len() != size_of::<u32>() => bail!(
            InvalidArgument,
            "the condition has {} elements; pass a view of one",
            test.span.len() / size_of::<u32>()
        ),
        _ => Ok(()),
    }
}

/// Records the body with the given number.
type BodyRecorder<'a> = &'a mut dyn FnMut(&mut Queue<'_>, usize) -> Result<()>;

fn new_handle(recorder: &mut Recorder) -> Result<(usize, Region<'static>)> {
    let index = recorder.conditions_taken.len();
    let (memory, span) = (recorder.condition()?, Span::new(0, 1));
    Ok((index, Region { memory, span }))
}

/// Records the bodies, and for a test in memory the kernels that copy it to a handle.
fn record_bodies(
    recorder: &mut Recorder,
    kind: ConditionalKind,
    test: Region<'static>,
    cases: usize,
    cap: Option<u32>,
    named: &[NodeId],
    body: BodyRecorder<'_>,
) -> Result<(Region<'static>, Box<[u32]>)> {
    if kind == ConditionalKind::While {
        // Building a loop may add an idle kernel to it. That can happen under an exec's lock, where no
        // module may be loaded, so load it now.
        Builtin::Idle.on(recorder.plan.device)?;
    }
    if let MemoryRef::Condition { index, .. } = test.memory {
        recorder.conditions_taken[index as usize] = true;
        let record = |recorder: &mut Recorder, case| body(&mut recorder.queue(), case);
        return Ok((test, recorder.record_bodies(cases, None, record)?));
    }
    let (_, handle) = new_handle(recorder)?;
    let setter = Builtin::SetCondition.on(recorder.plan.device)?;
    let setter = setter.action(LaunchConfig::new(1, 1));
    let turns = cap
        .map(|_| Result::<_>::Ok(recorder.queue().scratch::<u32>(1)?.named("turns")))
        .transpose()?;
    let set = |q: &mut Queue<'_>, first: u32| {
        let turns = turns.as_ref().map_or(Arg::value(&0usize), |turns| {
            Arg::Direct(sealed::Memory::region(turns), Access::Write)
        });
        let cap = cap.unwrap_or(0);
        let args = [
            Arg::Direct(handle.clone(), Access::Write),
            Arg::Direct(test.clone(), Access::Read),
            turns,
            Arg::value(&cap),
            Arg::value(&first),
        ];
        q.submit(Op::new(&setter, &args)).map(drop)
    };
    set(recorder.queue().after(named), 1)?;
    let tested = match (kind, &test.memory) {
        (ConditionalKind::While, &MemoryRef::Scratch { index, .. }) => Some(index),
        _ => None,
    };
    let bodies = recorder.record_bodies(cases, tested, |recorder, case| {
        body(&mut recorder.queue(), case)?;
        if kind == ConditionalKind::While {
            recorder.without_annotations(|recorder| set(&mut recorder.queue(), 0))
        } else {
            Ok(())
        }
    })?;
    Ok((handle, bodies))
}

impl fmt::Debug for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Condition").finish_non_exhaustive()
    }
}

impl fmt::Debug for ConditionHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConditionHandle").finish_non_exhaustive()
    }
}
