//! [`ExecDescription`], and the edits that can be made to one.

use std::mem;
use std::sync::Arc;

use super::disable::DisabledNodes;
use crate::error::Result;
use crate::node_id::NodeId;
use crate::op::Arg;
use crate::plan::{KeptValue, NodeChange, Plan, PlanOrigin, StandIn};

/// What an exec is meant to do. Only [`swap`](Self::swap) changes that.
pub(super) struct ExecDescription {
    /// Shared with its graph until the first patch.
    plan: Arc<Plan>,
    disabled: DisabledNodes,
    /// An earlier graph of the same shape, whose node ids still mean the same nodes.
    first_id: u64,
}

/// A change to what an exec does.
pub(super) enum Edit<'a> {
    /// The exec goes on doing the same, perhaps through another instance.
    Nothing,
    /// Some nodes get new work, for which their edges suffice.
    Work(&'a mut [NodeChange]),
    /// A value among a node's arguments is replaced by one of its size, which affects no memory.
    Value {
        node: usize,
        at: usize,
        value: Arg<'static>,
    },
    /// A node is turned off with a stand-in, or on again.
    StandIn(usize, Option<StandIn>),
    /// Other values are kept alive.
    Kept(&'a mut Vec<KeptValue>),
    /// All is new. The list is of the nodes that differ, where the two plans have the same edges.
    Everything(ExecDescription, Vec<usize>),
}

impl Edit<'_> {
    /// The nodes that an instance must be told about.
    #[inline]
    pub(super) fn nodes(&self) -> impl Iterator<Item = usize> + Clone {
        (0..).map_while(move |nth: usize| match self {
            Self::Nothing | Self::Kept(_) => None,
            Self::Work(changes) => changes.get(nth).map(|change| change.index),
            Self::Value { node, .. } | Self::StandIn(node, _) => (nth == 0).then_some(*node),
            Self::Everything(_, nodes) => nodes.get(nth).copied(),
        })
    }
}

impl ExecDescription {
    pub(super) fn new(plan: Arc<Plan>) -> Self {
        Self {
            first_id: plan.id,
            plan,
            disabled: DisabledNodes::new(),
        }
    }

    /// A description of `plan`, which goes on taking this one's node ids if it has the same shape.
    pub(super) fn successor(&self, plan: Arc<Plan>, same_shape: bool) -> Self {
        let first_id = if same_shape { self.first_id } else { plan.id };
        Self {
            first_id,
            ..Self::new(plan)
        }
    }

    pub(super) fn plan(&self) -> &Arc<Plan> {
        &self.plan
    }

    pub(super) fn disabled(&self) -> &DisabledNodes {
        &self.disabled
    }

    #[inline]
    pub(super) fn index_of(&self, mut node: NodeId) -> Result<usize> {
        if node.graph == self.first_id {
            node.graph = self.plan.id;
        }
        self.plan.index_of(node, self.plan.nodes.len())
    }

    /// Makes `edit`, and leaves what that replaces in it. So a second call undoes the first.
    #[inline(always)]
    pub(super) fn swap(&mut self, edit: &mut Edit<'_>) {
        match edit {
            Edit::Nothing => {}
            Edit::Work(changes) => {
                let nodes = &mut Arc::make_mut(&mut self.plan).nodes;
                for change in changes.iter_mut() {
                    mem::swap(&mut nodes[change.index].work, &mut change.work);
                }
            }
            Edit::Value { node, at, value } => mem::swap(
                &mut Arc::make_mut(&mut self.plan).nodes[*node].work.args[*at],
                value,
            ),
            Edit::StandIn(node, stand_in) => {
                *stand_in = match stand_in.take() {
                    Some(stand_in) => self.disabled.insert(*node, stand_in),
                    None => self.disabled.remove(node),
                }
            }
            Edit::Kept(kept) => mem::swap(&mut Arc::make_mut(&mut self.plan).kept, kept),
            Edit::Everything(description, _) => mem::swap(self, description),
        }
    }

    /// Notes that the plan's edges may no longer be those that recording its operations would give.
    pub(super) fn note_patched_by_hand(&mut self) {
        if self.plan.origin == PlanOrigin::Recording {
            Arc::make_mut(&mut self.plan).origin = PlanOrigin::PatchedRecording;
        }
    }
}
