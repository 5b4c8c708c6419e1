//! Comparing a recording with the last one while it is being made.
//!
//! As long as each operation uses the same memory as its predecessor, the edges and the scratch
//! addresses cannot have changed. So nothing is stored but the operations that differ, and nothing
//! is planned. At the first other difference the recording takes a copy of what it has matched.

use std::mem::discriminant;
use std::sync::Arc;

use super::plan::Layout;
use super::{Node, Plan, Recorder, Work};
use crate::device::Place;
use crate::error::Result;
use crate::kernel::{Function, KernelArgs, LaunchConfig};
use crate::memory::{Arg, Ledger, Memory};
use crate::node_id::NodeId;
use crate::op::{Action, Op};
use crate::runtime::{lock, next_id};

/// New work for a node.
pub(crate) struct Change {
    pub(crate) index: usize,
    pub(crate) work: Work,
}

/// A list of changes that keeps its memory, so that filling it the same way again allocates nothing.
#[derive(Default)]
pub(crate) struct Changes {
    all: Vec<Change>,
    len: usize,
}

impl Changes {
    pub(crate) fn push(&mut self, index: usize, op: Op<'_>, child: Option<&Arc<Plan>>) {
        match self.all.get_mut(self.len) {
            Some(Change { index: at, work }) => {
                (*at, work.action, work.child) = (index, op.action.to_static(), child.cloned());
                work.args.resize(op.args.len(), Arg::NOTHING);
                work.args
                    .iter_mut()
                    .zip(op.args)
                    .for_each(|(old, new)| old.assign(new));
            }
            None => self.all.push(Change {
                index,
                work: Work::new(op, child),
            }),
        }
        self.len += 1;
    }

    pub(crate) fn as_mut_slice(&mut self) -> &mut [Change] {
        &mut self.all[..self.len]
    }

    /// Lets go of everything that the changes own.
    pub(crate) fn clear(&mut self) {
        for Change { work, .. } in self.as_mut_slice() {
            (work.action, work.child) = (Action::Empty, None);
            work.args.iter_mut().for_each(Arg::let_go);
        }
        self.len = 0;
    }
}

fn snapshot<'a>(arg: &'a Arg<'_>) -> Option<&'a [u8]> {
    let resource = arg.as_use()?.resource;
    // SAFETY: a snapshot is initialised host memory that never changes.
    let bytes =
        || unsafe { std::slice::from_raw_parts(resource.address as *const u8, resource.bytes) };
    (resource.place == Place::Snapshot).then(|| if resource.bytes == 0 { &[] } else { bytes() })
}

impl Recorder {
    /// Starts a recording that is compared with `previous`.
    pub(crate) fn follow(&mut self, previous: Option<Arc<Plan>>) {
        Ledger::renew(&mut self.ledger);
        let previous = previous.filter(|previous| previous.is_recorded);
        self.plan.id = previous
            .as_ref()
            .map_or_else(next_id, |previous| previous.id);
        self.following = previous.is_some();
        self.previous = previous;
    }

    /// Empties it and lets go of all that it owns, but keeps its memory.
    pub(crate) fn reset(&mut self) {
        (self.previous, self.planner, self.failed, self.following) = (None, None, None, false);
        (self.count, self.weight, self.plan.conditions) = (0, 0, 0);
        self.plan.layout = Layout::default();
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
    ) -> Option<(&mut Changes, &mut Vec<Arc<dyn Send + Sync>>)> {
        let whole = self.following
            && self.count == current.nodes.len()
            && self
                .previous
                .as_ref()
                .is_some_and(|previous| Arc::ptr_eq(previous, current));
        let patchable = |change: &Change| {
            current.nodes[change.index]
                .work
                .op()
                .unpatchable(change.work.op())
                .is_none()
        };
        if !whole || !self.changes.as_mut_slice().iter().all(patchable) {
            return None;
        }
        // Leaves the exec's plan unshared, so that it is patched in place.
        (self.previous, self.following) = (None, false);
        Some((&mut self.changes, &mut self.plan.kept))
    }

    /// The node that the next operation is expected to match, if its place, edges and label do.
    #[inline(always)]
    fn expected(&self) -> Option<&Node> {
        let node = self
            .previous
            .as_ref()
            .filter(|_| self.following)?
            .nodes
            .get(self.count)?;
        let bare = node.after.is_none()
            && node.label.is_none()
            && !self.next.has_after
            && !self.next.has_label;
        ((bare || self.is_described_as(node)) && node.scope == self.scope()).then_some(node)
    }

    /// Whether `after` and `label` say of the next operation what they said of `node`.
    fn is_described_as(&self, node: &Node) -> bool {
        let next = &self.next;
        let same_after = match &node.after {
            None => !next.has_after,
            Some(after) => {
                next.has_after
                    && after
                        .iter()
                        .map(|&index| self.plan.id_of(index as usize))
                        .eq(next.after.iter().copied())
            }
        };
        same_after && node.label.as_deref() == next.has_label.then_some(next.label.as_str())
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
        function: &Arc<Function>,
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
                Some(Memory::Scratch { ledger, .. } | Memory::Condition { ledger, .. }) => {
                    *ledger == self.ledger.id
                }
                _ => true,
            }
    }

    /// Whether an operation would get the expected one's edges.
    pub(super) fn fits_previous(&self, op: Op<'_>) -> bool {
        let Some(Node { work, .. }) = self.expected() else {
            return false;
        };
        let same_kind = match (&work.action, op.action) {
            (Action::Conditional(..), new) => work.action.same(new),
            (old, new) => discriminant::<Action<'_>>(old) == discriminant(new),
        };
        // A snapshot has no writer, so any one is as good as another.
        let same_use = |(old, new): (&Arg<'_>, &Arg<'_>)| {
            old.same_use(new) || (snapshot(old).is_some() && snapshot(new).is_some())
        };
        same_kind && work.args.len() == op.args.len() && work.args.iter().zip(op.args).all(same_use)
    }

    /// Notes an operation that [fits](Self::fits_previous).
    pub(super) fn stage(&mut self, op: Op<'_>, child: Option<&Arc<Plan>>) {
        let same = |(old, new): (&Arg<'_>, &Arg<'_>)| {
            old.same(new) || snapshot(old).is_some_and(|old| Some(old) == snapshot(new))
        };
        if !self.expected().is_some_and(|old| {
            old.work.action.same(op.action) && old.work.args.iter().zip(op.args).all(same)
        }) {
            self.changes.push(self.count, op, child);
        }
        self.count_node(op.action.nodes());
    }

    /// Whether planning after the next operation would give the addresses that it gave last time.
    pub(super) fn would_plan_alike(&self) -> bool {
        let Some(Layout { passes, drops, .. }) =
            self.previous.as_ref().map(|previous| &previous.layout)
        else {
            return false;
        };
        let Ok(at) = passes.binary_search_by_key(&(self.count + 1), |pass| pass.0) else {
            return false;
        };
        let (from, to) = (
            at.checked_sub(1).map_or(0, |before| passes[before].1),
            passes[at].1,
        );
        lock(&self.ledger.dropped).get(from..) == Some(&drops[from..to])
    }

    /// Stops following, and takes over the nodes that matched.
    pub(super) fn diverge(&mut self) -> Result<()> {
        let Some(previous) = self.previous.as_ref().filter(|_| self.following).cloned() else {
            return Ok(());
        };
        self.following = false;
        self.plan
            .nodes
            .extend(previous.nodes[..self.count].iter().map(|node| Node {
                deps: Default::default(),
                ..node.clone()
            }));
        for change in self.changes.as_mut_slice() {
            std::mem::swap(&mut self.plan.nodes[change.index].work, &mut change.work);
        }
        self.changes.clear();
        // Foreign work has already been given addresses. The same passes arrive at them again.
        let count = self.count;
        for &pass in previous
            .layout
            .passes
            .iter()
            .take_while(|pass| pass.0 <= count)
        {
            let drops = &mut self.plan.layout.drops;
            drops.extend_from_slice(&previous.layout.drops[drops.len()..pass.1]);
            self.or_fail(|this| this.plan_pass(pass))?;
        }
        Ok(())
    }
}
