//! The resources that an exec's launches use, kept in step with its patches.

use std::mem;
use std::sync::Arc;

use cuda_graph_sys as sys;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::description::{Edit, ExecDescription};
use super::measure::LaunchTimer;
use super::shape::ShapeSearch;
use crate::device::{Device, ExecOrdering, Footprint, Point, ReleaseAfter, SharedUse, Timeline};
use crate::error::Result;
use crate::plan::{LaunchListeners, NodeChange, NodeWork, Plan, StandIn, UseIndex};
use crate::raw::OutsideAllocations;
use crate::runtime::driver;

/// With more users than this, a slot's usage may lag behind a patch and cover bytes that are no longer used.
const FEW_USERS: usize = 32;

/// What an exec's launches use, and their place in program order.
///
/// It is all worked out from the exec's description, and [`account_for`](Self::account_for) keeps it so.
pub(super) struct ExecUses {
    device: Device,
    ordering: Arc<ExecOrdering>,
    footprint: Footprint,
    /// Built again by the first launch after a patch that may have changed them.
    listeners: Option<LaunchListeners>,
    /// Built by the first patch that needs it.
    index: Option<UseIndex>,
    /// For each slot with many users, how many more patches may only widen its usage before that is worked out again.
    patches_until_recount: FxHashMap<u32, usize>,
    /// What foreign nodes point at. Built by the first launch, and again after such nodes have changed.
    outside: Option<OutsideAllocations>,
    checks_allocations: bool,
}

impl ExecUses {
    pub(super) fn new(plan: &Plan, checks_allocations: bool) -> Self {
        Self {
            device: plan.device,
            ordering: Arc::default(),
            footprint: plan.footprint(),
            listeners: Some(plan.listeners()),
            index: None,
            patches_until_recount: FxHashMap::default(),
            outside: None,
            checks_allocations,
        }
    }

    pub(super) fn footprint(&self) -> &Footprint {
        &self.footprint
    }

    pub(super) fn last_launch(&self) -> Option<Point> {
        self.ordering.last()
    }

    /// Drops `value` once the launches so far have finished.
    pub(super) fn retire(&self, value: impl Send + 'static) {
        let points = self.last_launch().into_iter().collect();
        self.device.retire(ReleaseAfter::Points(points), value);
    }

    /// Fails if memory that the exec uses and cannot keep alive has been freed, unless the options turn that off.
    #[inline]
    pub(super) fn check_allocations(&mut self, plan: &Plan) -> Result<()> {
        if !self.checks_allocations {
            return Ok(());
        }
        self.footprint.check_allocated()?;
        let outside = self
            .outside
            .get_or_insert_with(|| plan.outside_allocations());
        if outside.is_empty() {
            return Ok(());
        }
        self.device.run(|| outside.check())
    }

    /// Launches `exec`, which does what `plan` says, in its place in program order.
    #[inline]
    pub(super) fn launch(
        &mut self,
        plan: &Plan,
        exec: sys::cudaGraphExec_t,
        line: &Arc<Timeline>,
        timer: Option<&mut LaunchTimer>,
        search: Option<&mut ShapeSearch>,
    ) -> Result<()> {
        let LaunchListeners { hosts, events } =
            &*self.listeners.get_or_insert_with(|| plan.listeners());
        let launch = || {
            for host in hosts {
                host.expect_run(line);
            }
            // SAFETY: both handles are live. The plan keeps what the nodes point at until after the
            // launch, and whoever recorded a kernel vouched for every replay.
            unsafe { driver!(cuGraphLaunch(exec, line.raw()) as cudaGraphLaunch) }
                .inspect_err(|_| hosts.iter().for_each(|host| host.cancel_run()))
        };
        let watched = || match search {
            Some(search) => search.watch(line, launch),
            None => launch(),
        };
        self.device.run(|| {
            self.ordering.launch(line, &self.footprint, || match timer {
                Some(timer) => timer.time(line, watched),
                None => watched(),
            })
        })?;
        for event in events {
            event.note_recorded(line.latest());
        }
        Ok(())
    }

    /// The index of `plan`, which is the description's.
    pub(super) fn index(&mut self, plan: &Plan) -> &mut UseIndex {
        self.index.get_or_insert_with(|| UseIndex::of(plan))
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
                (self.listeners, self.index) = (Some(plan.listeners()), None);
                self.patches_until_recount.clear();
                self.outside = None;
                if old.plan().outlives_launch() {
                    self.retire(old);
                }
            }
        }
    }

    fn account_for_work(&mut self, plan: &Plan, old: &mut [NodeChange]) {
        // Each slot whose use has changed, with the new use if there is one.
        let mut changed = SmallVec::<[_; 4]>::new();
        for NodeChange { index, work } in old {
            let now = &plan.nodes[*index].work;
            let mut before = work.uses().map(SharedUse::identity);
            for now in now.uses() {
                let was = before.next();
                if was != Some(now.identity()) {
                    changed.extend(was.map(|was| (was.0, None)));
                    changed.push((now.resource.slot, Some(now)));
                }
            }
            changed.extend(before.map(|was| (was.0, None)));
            if let Some(uses) = &mut self.index {
                uses.replace(*index, work, now);
            }
            if work.has_foreign_pointers() || now.has_foreign_pointers() {
                self.outside = None;
            }
            if work.action.outlives_launch() {
                self.retire(mem::replace(work, NodeWork::empty()));
                self.listeners = None;
            }
        }
        changed.sort_unstable_by_key(|one| one.0);
        for of_slot in changed.chunk_by(|a, b| a.0 == b.0) {
            if !self.widen(plan, of_slot) {
                self.recount(plan, of_slot);
            }
        }
    }

    /// Adds the new uses of one slot to its usage, and leaves the old. Returns false if it is due for a recount.
    fn widen(&mut self, plan: &Plan, changed: &[(u32, Option<SharedUse<'_>>)]) -> bool {
        let slot = changed[0].0;
        let index = self.index.get_or_insert_with(|| UseIndex::of(plan));
        let (Some(left), Some(usage)) = (
            self.patches_until_recount.get_mut(&slot),
            self.footprint.usage_mut(slot),
        ) else {
            return false;
        };
        *left = left.saturating_sub(changed.len());
        // Guards and rebinding depend on the strongest access, so that never lags.
        if *left == 0 || index.users(slot, usage.access()).next().is_none() {
            return false;
        }
        let new = changed.iter().filter_map(|one| one.1);
        if new.filter(|one| usage.add(one.span, one.access)).count() > 0 {
            self.ordering.withdraw(self.device, [slot].into_iter());
        }
        true
    }

    /// Works out again how the one slot that has `changed` is used.
    fn recount(&mut self, plan: &Plan, changed: &[(u32, Option<SharedUse<'_>>)]) {
        let slot = changed[0].0;
        let users: SmallVec<[_; 8]> = self.index(plan).all_users(slot).collect();
        match users.len() {
            ..=FEW_USERS => self.patches_until_recount.remove(&slot),
            many => self.patches_until_recount.insert(slot, many / 4),
        };
        let known = self.footprint.get(slot).map(|entry| &entry.0);
        let resource = known.or_else(|| changed.iter().find_map(|one| Some(one.1?.resource)));
        let uses = users.iter().filter_map(|&(_, span, access)| {
            Some(SharedUse {
                resource: resource?,
                span,
                access,
            })
        });
        let own_scratch = plan
            .layout
            .memory
            .uses()
            .filter(|one| one.resource.slot == slot);
        let new = Footprint::of(uses.chain(own_scratch));
        self.replace(&[slot], new);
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
    }

    /// Leaves every resource, since the exec is being dropped. Its launches so far stay on record there.
    pub(super) fn withdraw(&self) {
        self.ordering.withdraw(self.device, self.footprint.slots());
    }
}
