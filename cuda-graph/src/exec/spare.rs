//! The memory that an exec keeps alive only for its next run, which a manager can make it give up.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::GraphExec;
use super::change::Via;
use super::description::Edit;
use super::exec::ExecState;
use crate::device::{IdleScratch, MemoryKind, PoolId, Resource, Spare};
use crate::memory::{MemoryRef, SharedRef};
use crate::op::Arg;
use crate::plan::{ArenaPart, NodeChange, NodeWork};

impl GraphExec {
    /// Whether dropping this handle would help to free such memory in `pool`, or in any pool.
    pub(crate) fn holds_spare(&self, spare: Spare, pool: Option<PoolId>) -> bool {
        let is_in_pool = |resource: &Resource| pool.is_none() || resource.pool() == pool;
        let Some(state) = self.lock_if_idle() else {
            return false;
        };
        let Spare::GraphsWithScratch(growing) = spare else {
            let mut resources = state.uses.footprint().iter();
            return resources
                .any(|(resource, _)| is_dropped_buffer(resource) && is_in_pool(resource));
        };
        let mut helps = false;
        state.visit_scratch(&mut |part| {
            let memory = part.as_use().resource;
            helps |= is_in_pool(memory) && Some(memory.slot) != growing && part.keeps_arena_large();
        });
        helps
    }

    /// Adds the scratch that dropping this handle would let go of.
    pub(crate) fn list_idle_scratch(&self, idle: &mut IdleScratch) {
        if let Some(state) = self.lock_if_idle() {
            state.visit_scratch(&mut |part| part.add_to(idle));
        }
    }

    /// Lets go of the pools' buffers that the program has dropped, if this is the only handle, and says whether there
    /// were any. The exec then refuses to launch until the nodes that used them have been given others.
    ///
    /// No later run can name those buffers, and it may need their memory. Once the run has begun it would be too
    /// late, since its recording is compared with the plan that owns them. The caller defers releases.
    pub(crate) fn let_go_of_dropped_buffers(&self) -> bool {
        (self.lock_if_idle()).is_some_and(|mut state| state.let_go_of_dropped_buffers())
    }
}

fn is_dropped_buffer(resource: &Resource) -> bool {
    resource.is_held_by_graphs() && resource.kind != MemoryKind::Arena && !resource.is_asleep()
}

impl ExecState {
    fn visit_scratch(&self, visit: &mut dyn FnMut(&ArenaPart)) {
        let mut resources = self.uses.footprint().iter();
        if resources.any(|(resource, _)| resource.kind == MemoryKind::Arena) {
            self.plan().visit_scratch(visit);
        }
    }

    fn let_go_of_dropped_buffers(&mut self) -> bool {
        let drops = Resource::left_to_graphs();
        if std::mem::replace(&mut self.drops_seen, drops) == drops {
            return false;
        }
        let resources = self.uses.footprint().iter().map(|(resource, _)| resource);
        let dropped =
            resources.filter(|resource| is_dropped_buffer(resource) && resource.is_from_a_pool());
        let dropped = Vec::from_iter(dropped.cloned());
        let (plan, mut nodes, mut placeholders) =
            (self.description.plan(), BTreeSet::new(), BTreeMap::new());
        for buffer in dropped {
            let users = self.uses.index(plan).all_users(buffer.slot);
            let users = Vec::from_iter(users.map(|(node, ..)| node));
            if users
                .iter()
                .all(|&node| names(&plan.nodes[node].work, &buffer))
            {
                let placeholder =
                    Resource::of_owner(plan.device, buffer.kind, buffer.address, buffer.bytes, ());
                placeholder.set_asleep(true);
                placeholders.insert(buffer.slot, placeholder);
                nodes.extend(users);
            }
        }
        let mut changes = Vec::new();
        for index in nodes {
            let mut work = plan.nodes[index].work.clone();
            for arg in &mut work.args {
                if let Arg::Direct(region, _) | Arg::Indirect(region, _) | Arg::Field(region, ..) =
                    arg
                    && let Some(placeholder) = region
                        .resource()
                        .and_then(|old| placeholders.get(&old.slot))
                {
                    region.memory = MemoryRef::Real(SharedRef::Owned(placeholder.clone()));
                }
            }
            changes.push(NodeChange { index, work });
        }
        !changes.is_empty() && self.apply(Edit::Work(&mut changes), Via::NextPatch).is_ok()
    }
}

/// Whether `work` uses `buffer` only because the program named it. A child, or an address, can come again.
fn names(work: &NodeWork, buffer: &Arc<Resource>) -> bool {
    let is_implied = |arg: &Arg<'_>| matches!(arg, Arg::Implied(region, _) if region.resource().is_some_and(|one| Arc::ptr_eq(one, buffer)));
    work.child.is_none() && !work.args.iter().any(is_implied)
}
