//! Comparing a recording with the last one while it is being made.
//!
//! As long as each operation could be a patch of its predecessor, and uses the same temporaries, the scratch can
//! stay where it lies. So nothing is stored but the operations that differ, and nothing is planned. The exec then
//! checks that its edges suffice for those. At the first other difference the recording takes a copy of what it
//! has matched.

use std::sync::Arc;

use super::{Recorder, RecorderMode};
use crate::device::{MemoryKind, RecordedUses, StepKind, Stream};
use crate::error::Result;
use crate::kernel::{KernelInfo, LaunchConfig};
use crate::memory::{MemoryRef, Region, ScratchLog};
use crate::node_id::NodeId;
use crate::op::{Action, Arg, KernelArgs, Op, may_hold_address, regions};
use crate::plan::{
    KeptValue, MemoryKey, Node, NodeChange, NodeChanges, OpDiff, Plan, PlanOrigin, ScratchLayout,
    StandIn,
};
use crate::raw::RawGraph;
use crate::runtime::{lock, next_id};

/// The operations that differ from the last recording's.
#[derive(Default)]
pub(crate) struct Differences {
    pub(crate) changes: NodeChanges,
    /// Whether any of those uses other memory, and so may need other edges.
    pub(crate) use_other_memory: bool,
}

impl Differences {
    fn clear(&mut self) {
        self.changes.clear();
        self.use_other_memory = false;
    }
}

/// Whether two operations use the same memory of those kinds whose addresses planning gives out, or keeps clear of.
fn use_same_planned_memory(old: Op<'_>, new: Op<'_>) -> bool {
    let planned = |(region, _): (&Region<'_>, _)| match region.resource() {
        Some(resource) => {
            (resource.kind == MemoryKind::Arena).then(|| (MemoryKey::of(region), Some(region.span)))
        }
        None => Some((MemoryKey::of(region), None)),
    };
    regions(old.args)
        .filter_map(planned)
        .eq(regions(new.args).filter_map(planned))
}

impl Recorder {
    /// Starts a recording, which is compared with `previous` if that could be recorded again.
    pub(crate) fn compare_with(&mut self, previous: Option<Arc<Plan>>, stream: &Stream) {
        ScratchLog::renew(&mut self.log);
        (self.plan.id, self.mode) = match previous {
            Some(previous) if previous.origin == PlanOrigin::Recording => {
                (previous.id, RecorderMode::Compare(previous))
            }
            _ => (next_id(), RecorderMode::RECORD),
        };
        let earlier = (self.mode.previous().cloned()).map(|plan| plan as Arc<dyn RecordedUses>);
        self.step
            .begin(StepKind::Run(stream.timeline().id()), self.log.id, earlier);
    }

    /// Empties it and lets go of all that it owns, but keeps its memory.
    pub(crate) fn reset(&mut self) {
        self.step.end();
        (self.mode, self.planner, self.failed) = (RecorderMode::RECORD, None, None);
        (self.count, self.total_nodes) = (0, 0);
        self.plan.clear();
        self.bodies.clear();
        self.conditions_taken.clear();
        self.next.clear();
        self.differences.clear();
        (self.keyed, self.lent) = Default::default();
    }

    /// If the whole recording has matched the last but for changes that a patch can make: that plan, and those.
    pub(crate) fn matched(&self) -> Option<(&Arc<Plan>, &Differences)> {
        match &self.mode {
            RecorderMode::Compare(previous) if self.count == previous.nodes.len() => {
                Some((previous, &self.differences))
            }
            _ => None,
        }
    }

    /// Ends a recording that has [matched](Self::matched), and lends its changes and what it keeps alive.
    pub(crate) fn end_matched(&mut self) -> (&mut [NodeChange], &mut Vec<KeptValue>) {
        // Leaves the exec's plan unshared, so that it is patched in place.
        self.mode = RecorderMode::RECORD;
        (self.differences.changes.as_mut_slice(), &mut self.plan.kept)
    }

    /// The node that the next operation is expected to match, if its scope, named edges and label do.
    #[inline(always)]
    fn expected(&self) -> Option<&Node> {
        let RecorderMode::Compare(previous) = &self.mode else {
            return None;
        };
        let node = previous.nodes.get(self.count)?;
        let bare = node.after.is_none() && node.label.is_none() && self.next.is_empty();
        ((bare || self.is_annotated_as(node)) && node.scope == self.scope()).then_some(node)
    }

    /// Whether `after` and `label` say of the next operation what they said of `node`.
    fn is_annotated_as(&self, node: &Node) -> bool {
        let id = |&index: &u32| self.plan.id_of(index as usize);
        let same_after = match (&node.after, self.next.after()) {
            (Some(old), Some(new)) => old.iter().map(id).eq(new.iter().copied()),
            (old, new) => old.is_none() && new.is_none(),
        };
        same_after && node.label.as_deref() == self.next.label()
    }

    /// Counts an operation that equals the expected one, and so needs no checking.
    pub(super) fn match_op(&mut self, op: Op<'_>) -> Option<NodeId> {
        let old = self.expected()?.work.op();
        let same = old.action.same(op.action)
            && old.args.len() == op.args.len()
            && (old.args.iter().zip(op.args)).all(|(old, new)| self.matches_arg(old, new));
        same.then(|| self.count_node(op.action.nodes()))
    }

    /// [`match_op`](Self::match_op) for a launch, compiled for its types of arguments.
    #[inline(always)]
    pub(crate) fn match_launch(
        &mut self,
        function: &Arc<KernelInfo>,
        config: &LaunchConfig,
        given: &impl KernelArgs,
    ) -> Option<NodeId> {
        let old = self.expected()?.work.op();
        let same = old.action.launches(function, config)
            && given.with_kernel_args(
                #[inline(always)]
                |args| {
                    old.args.len() == args.len()
                        && given.all_positions(
                            #[inline(always)]
                            |at| self.matches_arg(&old.args[at], &args[at]),
                        )
                },
            );
        same.then(|| self.count_node(1))
    }

    /// [`match_op`](Self::match_op) for a child. A graph never changes, so what it uses need not be compared.
    pub(crate) fn match_child(&mut self, graph: &Arc<RawGraph>) -> Option<NodeId> {
        let action = &self.expected()?.work.action;
        let nodes = matches!(action, Action::Child(old) if Arc::ptr_eq(old, graph))
            .then(|| action.nodes())?;
        Some(self.count_node(nodes))
    }

    #[inline(always)]
    fn matches_arg(&self, old: &Arg<'_>, new: &Arg<'_>) -> bool {
        old.same(new)
            && match (new, new.memory().map(|(region, _)| &region.memory)) {
                (_, Some(MemoryRef::Scratch { log, .. } | MemoryRef::Condition { log, .. })) => {
                    *log == self.log.id
                }
                // The memory at such an address may have become a buffer since the last recording.
                (Arg::Value(value), _) => !may_hold_address(value),
                _ => true,
            }
    }

    /// How `op` differs from the expected operation, if there is one and the scratch can stay where it lies.
    fn diff(&self, op: Op<'_>) -> Option<OpDiff> {
        let old = self.expected()?.work.op();
        let diff = OpDiff::of(old, op);
        let uses_other_memory = matches!(diff, OpDiff::Memory | OpDiff::Refused(_));
        (!uses_other_memory || use_same_planned_memory(old, op)).then_some(diff)
    }

    pub(super) fn could_be_a_patch(&self, op: Op<'_>) -> bool {
        matches!(self.diff(op), Some(OpDiff::Values | OpDiff::Memory))
    }

    /// Takes a checked operation as the expected one, or as a patch of it. Returns false, having done nothing, if
    /// it is neither.
    pub(super) fn take_as_expected(
        &mut self,
        op: Op<'_>,
        child: Option<&Arc<Plan>>,
    ) -> Result<bool> {
        let Some((diff, old)) = self.diff(op).zip(self.expected()) else {
            return Ok(false);
        };
        match diff {
            OpDiff::Same | OpDiff::SameUpload => {}
            OpDiff::Values | OpDiff::Memory => {
                self.differences.changes.push(self.count, op, child);
                self.differences.use_other_memory |= diff == OpDiff::Memory;
            }
            OpDiff::Refused(_) if !op.does_nothing() || !old.work.action.same(op.action) => {
                return Ok(false);
            }
            OpDiff::Refused(_) if old.work.is_stand_in => {}
            OpDiff::Refused(_) => {
                let Some(work) = StandIn::for_empty(self.plan.device, old, op)? else {
                    return Ok(false);
                };
                (self.differences.changes.push(self.count, work.op(), None)).is_stand_in = true;
                self.differences.use_other_memory = true;
            }
        }
        if matches!(diff, OpDiff::Memory | OpDiff::Refused(_)) {
            self.note_uses(self.count, op.args);
        }
        self.count_node(op.action.nodes());
        Ok(true)
    }

    /// Whether the scratch up to the next operation lives as long as it did last time, and so can lie where it did.
    pub(super) fn would_plan_alike(&self, previous: &ScratchLayout) -> bool {
        let ScratchLayout {
            checkpoints, drops, ..
        } = previous;
        let Ok(at) = checkpoints.binary_search_by_key(&(self.count + 1), |one| one.nodes) else {
            return false;
        };
        let from = checkpoints[..at].last().map_or(0, |before| before.drops);
        lock(&self.log.dropped).get(from..) == Some(&drops[from..checkpoints[at].drops])
    }

    /// Lets go of the last recording, once nothing more will be recorded.
    pub(crate) fn forget_previous(&mut self) {
        if let RecorderMode::Record { previous } = &mut self.mode {
            *previous = None;
        }
    }

    /// Goes over to plain recording, with a copy of the nodes that have matched.
    pub(super) fn stop_comparing(&mut self) -> Result<()> {
        let RecorderMode::Compare(previous) = &self.mode else {
            return Ok(());
        };
        let (previous, count) = (previous.clone(), self.count);
        self.mode = RecorderMode::Record {
            previous: Some(previous.clone()),
        };
        for node in &previous.nodes[..count] {
            self.plan.push(Node {
                edges: Default::default(),
                ..node.clone()
            });
        }
        for change in self.differences.changes.as_mut_slice() {
            std::mem::swap(&mut self.plan.nodes[change.index].work, &mut change.work);
        }
        self.differences.clear();
        let ScratchLayout {
            checkpoints, drops, ..
        } = &previous.layout;
        let passed = &checkpoints[..checkpoints.partition_point(|end| end.nodes <= count)];
        let Some(last) = passed.last() else {
            return Ok(());
        };
        self.plan.layout.drops = drops[..last.drops].to_vec();
        self.or_fail(|this| this.with_planner(|planner, plan| planner.plan_as_before(plan, passed)))
    }
}
