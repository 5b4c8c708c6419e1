//! Recording a conditional: its bodies, and the kernels that set its condition.

use crate::error::{Result, bail};
use crate::kernel::{Builtin, LaunchConfig};
use crate::memory::{MemoryRef, Region, sealed};
use crate::node_id::NodeId;
use crate::op::{Action, Arg, ConditionalKind, Op};
use crate::queue::Queue;
use crate::record::Recorder;
use crate::track::Access;

/// Records the body with the given number.
pub(super) type BodyRecorder<'a> = &'a mut dyn FnMut(&mut Queue<'_>, usize) -> Result<()>;

/// A conditional that is about to be recorded.
pub(super) struct Conditional {
    pub(super) kind: ConditionalKind,
    /// A number in memory, or a handle that the user's kernels set. A loop with none ends only at its cap.
    pub(super) test: Option<Region<'static>>,
    pub(super) cases: usize,
    /// The most turns of a loop, and where it counts them if not in scratch of its own.
    pub(super) cap: Option<u32>,
    pub(super) counter: Option<Region<'static>>,
}

impl Conditional {
    pub(super) fn record(self, recorder: &mut Recorder, body: BodyRecorder<'_>) -> Result<NodeId> {
        self.check(recorder)?;
        let named = recorder.next.after().unwrap_or_default().to_vec();
        recorder.or_fail(|recorder| {
            let (handle, bodies) = recorder
                .without_annotations(|recorder| self.record_bodies(recorder, &named, body))?;
            let args = [Arg::Direct(handle, Access::Read)];
            recorder.submit(
                Op::new(&Action::Conditional(self.kind, bodies), &args),
                None,
            )
        })
    }

    fn check(&self, recorder: &Recorder) -> Result<()> {
        let args = [
            arg_or_null(&self.test, Access::Read),
            arg_or_null(&self.counter, Access::Write),
        ];
        recorder.check(Op::new(&Action::Empty, &args))?;
        if self.cases == 0 {
            bail!(InvalidArgument, "a switch needs at least one case");
        }
        if let (Some(test), Some(counter)) = (&self.test, &self.counter)
            && test.same_memory(counter)
            && test.span.overlaps(counter.span)
        {
            bail!(
                InvalidArgument,
                "the condition and the count of turns are the same element"
            );
        }
        for (what, region) in [("condition", &self.test), ("count of turns", &self.counter)] {
            let Some(region) = region else { continue };
            match region.memory {
                MemoryRef::Condition { .. } if self.cap.is_some() => bail!(
                    InvalidArgument,
                    "a loop whose kernels set the condition must count its own turns"
                ),
                MemoryRef::Condition { index, .. } if recorder.conditions_taken[index as usize] => {
                    bail!(
                        Unsupported,
                        "CUDA allows one conditional for each condition handle"
                    )
                }
                MemoryRef::Condition { .. } => {}
                _ if region.span.len() != size_of::<u32>() => bail!(
                    InvalidArgument,
                    "the {what} has {} elements; pass a view of one",
                    region.span.len() / size_of::<u32>()
                ),
                _ => {}
            }
        }
        Ok(())
    }

    /// Records the bodies, and unless the user's kernels set the handle, those that do. Returns it and the bodies.
    fn record_bodies(
        &self,
        recorder: &mut Recorder,
        named: &[NodeId],
        body: BodyRecorder<'_>,
    ) -> Result<(Region<'static>, Box<[u32]>)> {
        // Dropped execs with conditionals wait for a collection, and each eager conditional leaves one.
        recorder.plan.device.collect_if_due()?;
        let is_loop = self.kind == ConditionalKind::While;
        if is_loop {
            // Building a loop may add an idle kernel to it. That can happen under an exec's lock, where no
            // module may be loaded, so load it now.
            Builtin::Idle.on(recorder.plan.device)?;
        }
        if let Some(handle) = &self.test
            && let MemoryRef::Condition { index, .. } = handle.memory
        {
            recorder.conditions_taken[index as usize] = true;
            let record = |recorder: &mut Recorder, case| body(&mut recorder.queue(), case);
            return Ok((
                handle.clone(),
                recorder.record_bodies(self.cases, None, record)?,
            ));
        }
        let (_, handle) = recorder.condition()?;
        let setter = Builtin::SetCondition.on(recorder.plan.device)?;
        let setter = setter.action(LaunchConfig::new(1, 1));
        let own_counter = match (self.cap, &self.counter) {
            (Some(_), None) => Some(recorder.queue().scratch::<u32>(1)?.named("turns")),
            _ => None,
        };
        let counter = own_counter
            .as_ref()
            .map(sealed::Memory::region)
            .or(self.counter.clone());
        let set = |q: &mut Queue<'_>, first: u32| {
            let cap = self.cap.unwrap_or(0);
            let args = [
                Arg::Direct(handle.clone(), Access::Write),
                arg_or_null(&self.test, Access::Read),
                arg_or_null(&counter, Access::Write),
                Arg::value(&cap),
                Arg::value(&first),
            ];
            q.submit(Op::new(&setter, &args)).map(drop)
        };
        set(recorder.queue().after(named), 1)?;
        let tested = match self.test.as_ref().map(|test| &test.memory) {
            Some(&MemoryRef::Scratch { index, .. }) if is_loop => Some(index),
            _ => None,
        };
        let bodies = recorder.record_bodies(self.cases, tested, |recorder, case| {
            body(&mut recorder.queue(), case)?;
            if is_loop {
                recorder.without_annotations(|recorder| set(&mut recorder.queue(), 0))?;
            }
            Ok(())
        })?;
        Ok((handle, bodies))
    }
}

fn arg_or_null<'a>(region: &Option<Region<'a>>, access: Access) -> Arg<'a> {
    (region.clone()).map_or(Arg::value(&0usize), |region| Arg::Direct(region, access))
}
