//! Lists of new work for the nodes of a plan.

use std::sync::Arc;

use crate::op::{Action, Arg, Op};
use crate::plan::{NodeWork, Plan};

/// New work for a node.
pub(crate) struct NodeChange {
    pub(crate) index: usize,
    pub(crate) work: NodeWork,
}

/// A list of changes that keeps its memory, so that filling it the same way again allocates nothing.
#[derive(Default)]
pub(crate) struct NodeChanges {
    all: Vec<NodeChange>,
    len: usize,
}

impl NodeChanges {
    pub(crate) fn push(
        &mut self,
        index: usize,
        op: Op<'_>,
        child: Option<&Arc<Plan>>,
    ) -> &mut NodeWork {
        match self.all.get_mut(self.len) {
            Some(NodeChange { index: at, work }) => {
                (*at, work.action, work.child) = (index, op.action.to_static(), child.cloned());
                work.is_stand_in = false;
                work.args.resize(op.args.len(), Arg::NOTHING);
                for (old, new) in work.args.iter_mut().zip(op.args) {
                    old.assign(new);
                }
            }
            None => self.all.push(NodeChange {
                index,
                work: NodeWork::new(op, child),
            }),
        }
        self.len += 1;
        &mut self.all[self.len - 1].work
    }

    pub(crate) fn as_slice(&self) -> &[NodeChange] {
        &self.all[..self.len]
    }

    pub(crate) fn as_mut_slice(&mut self) -> &mut [NodeChange] {
        &mut self.all[..self.len]
    }

    /// Lets go of everything that the changes own.
    pub(crate) fn clear(&mut self) {
        for NodeChange { work, .. } in self.as_mut_slice() {
            (work.action, work.child) = (Action::Empty, None);
            for arg in &mut work.args {
                arg.let_go();
            }
        }
        self.len = 0;
    }
}
