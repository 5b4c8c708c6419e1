//! Comparing a recording with the last one while it is being made.
//!
//! As long as each operation uses the same memory as its predecessor, the edges and the scratch
//! addresses cannot have changed. So nothing is stored but the operations that differ, and nothing
//! is planned. At the first other difference the recording takes a copy of what it has matched.

use std::sync::Arc;

use super::{Recorder, RecorderMode};
use crate::error::Result;
use crate::kernel::{KernelInfo, LaunchConfig};
use crate::memory::{MemoryRef, ScratchLog};
use crate::node_id::NodeId;
use crate::op::{Arg, KernelArgs, Op};
use crate::plan::{KeptValue, Node, NodeChange, OpDiff, Plan, ScratchLayout};
use crate::runtime::{lock, next_id};

impl Recorder {
    /// Starts a recording, which is compared with `previous` if that could be recorded again.
    pub(crate) fn compare_with(&mut self, previous: Option<Arc<Plan>>) {
        ScratchLog::renew(&mut self.log);
        (self.plan.id, self.mode) = match previous {
            Some(previous) if previous.is_recorded => {
                (previous.id, RecorderMode::Compare(previous))
            }
            _ => (next_id(), RecorderMode::RECORD),
        };
    }

    /// Empties it and lets go of all that it owns, but keeps its memory.
    pub(crate) fn reset(&mut self) {
        (self.mode, self.planner, self.failed) = (RecorderMode::RECORD, None, None);
        (self.count, self.total_nodes, self.plan.conditions) = (0, 0, 0);
        self.plan.layout = ScratchLayout::default();
        self.plan.nodes.clear();
        self.plan.scopes.truncate(1);
        self.plan.scratch.clear();
        self.plan.kept.clear();
        self.bodies.clear();
        self.conditions_taken.clear();
        self.next.clear();
        self.changes.clear();
    }

    /// If the whole recording matched `current` but for changes that a patch can make: those, and
    /// what the recording keeps alive.
    pub(crate) fn matched(
        &mut self,
        current: &Arc<Plan>,
    ) -> Option<(&mut [NodeChange], &mut Vec<KeptValue>)> {
        let compared =
            matches!(&self.mode, RecorderMode::Compare(previous) if Arc::ptr_eq(previous, current));
        if !compared || self.count != current.nodes.len() {
            return None;
        }
        // Leaves the exec's plan unshared, so that it is patched in place.
        self.mode = RecorderMode::RECORD;
        Some((self.changes.as_mut_slice(), &mut self.plan.kept))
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
    pub(super) fn repeat(&mut self, op: Op<'_>) -> Option<NodeId> {
        let old = self.expected()?.work.op();
        let same = old.action.same(op.action)
            && old.args.len() == op.args.len()
            && (old.args.iter().zip(op.args)).all(|(old, new)| self.repeats(old, new));
        same.then(|| self.count_node(op.action.nodes()))
    }

    /// [`repeat`](Self::repeat) for a launch, compiled for its types of arguments.
    #[inline(always)]
    pub(super) fn repeat_launch(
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
                            |at| self.repeats(&old.args[at], &args[at]),
                        )
                },
            );
        same.then(|| self.count_node(1))
    }

    #[inline(always)]
    fn repeats(&self, old: &Arg<'_>, new: &Arg<'_>) -> bool {
        old.same(new)
            && match new.memory().map(|(region, _)| &region.memory) {
                Some(MemoryRef::Scratch { log, .. } | MemoryRef::Condition { log, .. }) => {
                    *log == self.log.id
                }
                _ => true,
            }
    }

    /// How `op` differs from the expected operation, if there is one.
    pub(super) fn diff(&self, op: Op<'_>) -> Option<OpDiff> {
        self.expected().map(|node| OpDiff::of(node.work.op(), op))
    }

    /// Takes a checked operation as the expected one, or as a change to it that leaves its edges right.
    /// Returns false, having done nothing, if it is neither.
    pub(super) fn take_as_expected(&mut self, op: Op<'_>, child: Option<&Arc<Plan>>) -> bool {
        match self.diff(op) {
            Some(OpDiff::Same | OpDiff::SameUpload) => {}
            Some(OpDiff::Values) => self.changes.push(self.count, op, child),
            Some(OpDiff::Memory | OpDiff::Refused(_)) | None => return false,
        }
        self.count_node(op.action.nodes());
        true
    }

    /// Whether planning after the next operation would give the addresses that it gave last time.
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
        for change in self.changes.as_mut_slice() {
            std::mem::swap(&mut self.plan.nodes[change.index].work, &mut change.work);
        }
        self.changes.clear();
        // Foreign work has already been given addresses. Planning in the same steps arrives at them again.
        let checkpoints = previous.layout.checkpoints.iter();
        for &end in checkpoints.take_while(|end| end.nodes <= count) {
            let drops = &mut self.plan.layout.drops;
            drops.extend_from_slice(&previous.layout.drops[drops.len()..end.drops]);
            self.or_fail(|this| this.with_planner(|planner, plan| planner.run_to(plan, end)))?;
        }
        Ok(())
    }
}
