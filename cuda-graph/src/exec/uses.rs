//! [`ExecUses`].

use std::mem;
use std::sync::Arc;

use cuda_graph_sys as sys;
use rustc_hash::FxHashMap;

use super::description::{Edit, ExecDescription};
use super::disable::StandIn;
use crate::device::{
    Device, ExecOrdering, Footprint, MemoryKind, Point, PoolId, ReleaseAfter, SharedUse, Spare,
    Timeline,
};
use crate::error::Result;
use crate::foreign::OutsideAllocations;
use crate::measure::LaunchTimer;
use crate::plan::{LaunchListeners, NodeChange, NodeWork, Plan};
use crate::runtime::cuda;

/// What an exec's launches use, and their place in program order.
///
/// It is all worked out from the exec's description, and [`account_for`](Self::account_for) keeps it so.
pub(super) struct ExecUses {
    device: Device,
    ordering: Arc<ExecOrdering>,
    footprint: Footprint,
    listeners: LaunchListeners,
    /// By slot, the nodes that use it. Built by the first patch that needs it.
    users: Option<FxHashMap<u32, Vec<u32>>>,
    /// What foreign nodes point at. Built by the first launch that checks it.
    outside: Option<OutsideAllocations>,
    checks_outside: bool,
}

impl ExecUses {
    pub(super) fn new(plan: &Plan, checks_outside: bool) -> Self {
        Self {
            device: plan.device,
            ordering: Arc::default(),
            footprint: plan.footprint(),
            listeners: plan.listeners(),
            users: None,
            outside: None,
            checks_outside,
        }
    }

    pub(super) fn footprint(&self) -> &Footprint {
        &self.footprint
    }

    /// Whether it uses such memory that lives only for graphs, in `pool` or in any.
    pub(super) fn holds_spare(&self, spare: Spare, pool: Option<PoolId>) -> bool {
        self.footprint.iter().any(|(resource, usage)| {
            // An arena shrinks only from its end, and not at all while it sleeps.
            let is_at_end = || {
                usage
                    .iter()
                    .any(|(span, _)| span.end >= resource.usable_and_held().0)
            };
            resource.is_held_by_graphs()
                && !resource.is_asleep()
                && pool.is_none_or(|_| resource.pool() == pool)
                && match resource.kind {
                    MemoryKind::Arena => spare == Spare::GraphsWithScratch && is_at_end(),
                    _ => spare == Spare::GraphWithDroppedBuffers,
                }
        })
    }

    pub(super) fn last_launch(&self) -> Option<Point> {
        self.ordering.last()
    }

    /// Drops `value` once the launches so far have finished.
    pub(super) fn retire(&self, value: impl Send + 'static) {
        let points = self.last_launch().into_iter().collect();
        self.device.retire(ReleaseAfter::Points(points), value);
    }

    /// Fails if the options ask for this check, and memory that foreign nodes point at has been freed.
    #[inline]
    pub(super) fn check_outside_allocations(&mut self, plan: &Plan) -> Result<()> {
        if !self.checks_outside {
            return Ok(());
        }
        let outside = self
            .outside
            .get_or_insert_with(|| plan.outside_allocations());
        self.device.run(|| outside.check())
    }

    /// Launches `exec`, which does what the description says, in its place in program order.
    #[inline]
    pub(super) fn launch(
        &self,
        exec: sys::cudaGraphExec_t,
        line: &Arc<Timeline>,
        timer: Option<&mut LaunchTimer>,
    ) -> Result<()> {
        let LaunchListeners { hosts, events } = &self.listeners;
        let launch = || {
            hosts.iter().for_each(|host| host.expect_run(line));
            // SAFETY: both handles are live. The plan keeps what the nodes point at until after the
            // launch, and whoever recorded a kernel vouched for every replay.
            unsafe { cuda!(cudaGraphLaunch(exec, line.raw())) }
                .inspect_err(|_| hosts.iter().for_each(|host| host.cancel_run()))
        };
        self.device.run(|| {
            self.ordering.launch(line, &self.footprint, || match timer {
                Some(timer) => timer.time(line, launch),
                None => launch(),
            })
        })?;
        for event in events {
            event.note_recorded(line.latest());
        }
        Ok(())
    }

    /// The nodes of `plan` that use `slot`. Some may be listed twice, or have ceased to use it.
    pub(super) fn users(&mut self, plan: &Plan, slot: u32) -> &mut Vec<u32> {
        let users = self.users.get_or_insert_with(|| {
            let mut users = FxHashMap::<u32, Vec<u32>>::default();
            for (node, index) in plan.nodes.iter().zip(0..) {
                for one in node.work.uses() {
                    users.entry(one.resource.slot).or_default().push(index);
                }
            }
            users
        });
        users.entry(slot).or_default()
    }

    /// Catches up with a description that has been edited, and releases what the edit `replaced` once
    /// the launches so far have finished.
    #[inline(always)]
    pub(super) fn account_for(&mut self, description: &ExecDescription, replaced: Edit<'_>) {
        let plan = description.plan();
        match replaced {
            Edit::Nothing | Edit::Value { .. } => {}
            Edit::Work(old) => self.account_for_work(plan, old),
            Edit::StandIn(node, old) => {
                let old = old.as_ref().and_then(StandIn::sink);
                let slots = old.map(|one| one.resource.slot);
                let new = description.disabled().get(&node).and_then(StandIn::sink);
                self.replace(slots.as_slice(), Footprint::of(new.into_iter()));
            }
            Edit::Kept(old) => self.retire(mem::take(old)),
            Edit::Everything(old, _) => {
                self.replace(&Vec::from_iter(self.footprint.slots()), plan.footprint());
                (self.listeners, self.users) = (plan.listeners(), None);
                if old.plan().outlives_launch() {
                    self.retire(old);
                }
            }
        }
    }

    fn account_for_work(&mut self, plan: &Plan, old: &mut [NodeChange]) {
        let (mut slots, mut any_retired) = (Vec::new(), false);
        for NodeChange { index, work } in old {
            let mut before = work.uses().map(SharedUse::identity);
            for now in plan.nodes[*index].work.uses().map(SharedUse::identity) {
                let was = before.next();
                if was != Some(now) {
                    slots.extend(was.iter().chain([&now]).map(|one| one.0));
                    self.users(plan, now.0).push(*index as u32);
                }
            }
            slots.extend(before.map(|one| one.0));
            if work.action.graph().is_some() {
                self.outside = None;
            }
            if work.action.outlives_launch() {
                self.retire(mem::replace(work, NodeWork::empty()));
                any_retired = true;
            }
        }
        if !slots.is_empty() {
            self.recount(plan, slots);
        }
        if any_retired {
            self.listeners = plan.listeners();
        }
    }

    /// Works out again how `slots` are used, from their users alone.
    fn recount(&mut self, plan: &Plan, mut slots: Vec<u32>) {
        slots.sort_unstable();
        slots.dedup();
        let mut uses = Vec::new();
        for &slot in &slots {
            let nodes = self.users(plan, slot);
            nodes.sort_unstable();
            nodes.dedup();
            nodes.retain(|&node| {
                let known = uses.len();
                let all = plan.nodes[node as usize].work.uses();
                uses.extend(all.filter(|one| one.resource.slot == slot));
                uses.len() > known
            });
            if nodes.is_empty()
                && let Some(users) = &mut self.users
            {
                users.remove(&slot);
            }
        }
        self.replace(&slots, Footprint::of(uses.into_iter()));
    }

    /// The one way in which the footprint changes: `new` takes the place of `slots`.
    fn replace(&mut self, slots: &[u32], new: Footprint) {
        let [before, after] =
            [&self.footprint, &new].map(|of| |slot| of.get(slot).map(|entry| &entry.1));
        let added = new.slots().filter(|&slot| before(slot).is_none());
        let all = slots.iter().copied().chain(added);
        self.ordering
            .withdraw(self.device, all.filter(|&slot| before(slot) != after(slot)));
        self.footprint.replace(slots, new);
        self.outside = None;
    }

    /// Leaves every resource, since the exec is being dropped. Its launches so far stay on record there.
    pub(super) fn withdraw(&self) {
        self.ordering.withdraw(self.device, self.footprint.slots());
    }
}
