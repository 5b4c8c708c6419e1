//! The one routine that changes an exec, for its setters, for updates and for the manager.

use std::collections::HashMap;
use std::mem;
use std::sync::Arc;

use super::disable::{Disabled, blanked};
use super::exec::State;
use super::handle::Source;
use super::instance::Instance;
use crate::error::Result;
use crate::memory::{Arg, Bytes};
use crate::queue::{Change, Plan, Work};
use crate::track::Usage;

impl State {
    /// Gives nodes new work that their edges suffice for, and leaves the old work in `changes`.
    /// Says whether that took a rebuild. After an error the exec does what it did before.
    pub(super) fn patch(&mut self, changes: &mut [Change]) -> Result<bool> {
        if changes.is_empty() {
            return Ok(false);
        }
        self.swap_work(changes);
        let result = self.set_own_nodes(changes.iter().map(|change| change.index));
        if result.is_ok() {
            self.account_for(changes);
        } else {
            self.swap_work(changes);
        }
        result
    }

    fn swap_work(&mut self, changes: &mut [Change]) {
        let nodes = &mut Arc::make_mut(&mut self.plan).nodes;
        changes
            .iter_mut()
            .for_each(|change| mem::swap(&mut nodes[change.index].work, &mut change.work));
    }

    /// [`patch`](Self::patch) for one value that replaces another of its size, which can affect
    /// neither edges nor ownership.
    pub(super) fn patch_value(&mut self, index: usize, at: usize, value: &[u8]) -> Result<()> {
        let mut other = Arg::Value(Bytes::copy_of(value));
        let mut swap = |plan: &mut Arc<Plan>| {
            mem::swap(
                &mut Arc::make_mut(plan).nodes[index].work.args[at],
                &mut other,
            )
        };
        swap(&mut self.plan);
        self.set_own_nodes([index].into_iter())
            .map(drop)
            .inspect_err(|_| swap(&mut self.plan))
    }

    /// [`set_nodes`](Self::set_nodes) from the exec's own plan.
    pub(super) fn set_own_nodes(
        &mut self,
        indices: impl Iterator<Item = usize> + Clone,
    ) -> Result<bool> {
        self.set_nodes(&self.plan.clone(), indices)
    }

    /// Gives some nodes their parameters in `plan`. If CUDA will not, builds `plan` anew where it can,
    /// and says so.
    pub(super) fn set_nodes(
        &mut self,
        plan: &Plan,
        mut indices: impl Iterator<Item = usize> + Clone,
    ) -> Result<bool> {
        let (all, mut touched) = (indices.clone(), 0);
        let set = |index| {
            let result = self.instance.set(plan, index, &self.disabled);
            // A node that CUDA refuses is as it was, and might refuse its old values too.
            touched += usize::from(
                !result
                    .as_ref()
                    .is_err_and(|error| error.refusal().is_some()),
            );
            result
        };
        let Err(error) = plan.device.run_relaxed(|| indices.try_for_each(set)) else {
            self.stats.patches += 1;
            self.changed = true;
            return Ok(false);
        };
        if plan.is_complete() && self.rebuild(plan, &self.disabled.clone()).is_ok() {
            return Ok(true);
        }
        self.unsettled.extend(all.take(touched));
        Err(error)
    }

    /// Sets again what a failed patch touched.
    pub(super) fn settle(&mut self) -> Result<()> {
        let restore = |&index: &usize| self.instance.set(&self.plan, index, &self.disabled);
        self.plan
            .device
            .run_relaxed(|| self.unsettled.iter().try_for_each(restore))
            .or_else(|error| {
                let plan = self.plan.clone();
                if plan.is_complete() {
                    self.rebuild(&plan, &self.disabled.clone())
                } else {
                    Err(error)
                }
            })?;
        self.unsettled.clear();
        Ok(())
    }

    /// Replaces the instance with one of a complete plan.
    #[cold]
    pub(super) fn rebuild(&mut self, plan: &Plan, disabled: &Disabled) -> Result<()> {
        let mut blank = Vec::new();
        let instance = loop {
            let blanked = (!blank.is_empty()).then(|| blanked(plan, &blank));
            let plan = blanked.as_ref().unwrap_or(plan);
            let (instance, known) = (
                Instance::new(&Source::of(plan)?, plan, &self.options)?,
                blank.len(),
            );
            for &index in disabled.keys() {
                match plan
                    .device
                    .run_relaxed(|| instance.set(plan, index, disabled))
                {
                    // A node that takes no stand-in is left out of the next try.
                    Err(error) if error.refusal().is_some() => blank.push(index),
                    result => result?,
                }
            }
            if blank.len() == known {
                break instance;
            }
        };
        self.install(instance);
        Ok(())
    }

    /// The old instance's launches go on.
    pub(super) fn install(&mut self, instance: Instance) {
        self.retire_instance();
        self.instance = instance;
        (self.unpaired, self.changed) = (None, true);
        self.unsettled.clear();
        self.stats.rebuilds += 1;
    }

    /// Takes a whole new plan, which the instance already carries out.
    pub(super) fn adopt(&mut self, plan: Arc<Plan>) {
        let footprint = plan.footprint();
        let differs = |&slot: &u32| {
            self.footprint.get(slot).map(|entry| &entry.1)
                != footprint.get(slot).map(|entry| &entry.1)
        };
        let slots = self
            .footprint
            .iter()
            .chain(footprint.iter())
            .map(|(resource, _)| resource.slot);
        self.runs.withdraw(plan.device, slots.filter(differs));
        self.retire_plan();
        (self.listeners, self.users, self.footprint, self.plan) =
            (plan.listeners(), None, footprint, plan);
    }

    /// The nodes that use a slot.
    pub(super) fn users(&mut self, slot: u32) -> Vec<u32> {
        self.users
            .get_or_insert_with(|| users_of(&self.plan))
            .get(&slot)
            .cloned()
            .unwrap_or_default()
    }

    /// Brings the footprint up to date, and releases what the `old` work owned.
    fn account_for(&mut self, old: &mut [Change]) {
        let (mut slots, mut nodes) = (Vec::new(), Vec::new());
        for Change { index, work } in old.iter() {
            let uses_of = |work| {
                Work::uses(work).map(|(resource, span, access)| (resource.slot, span, access))
            };
            let (mut before, mut after, known) = (
                uses_of(work),
                uses_of(&self.plan.nodes[*index].work),
                slots.len(),
            );
            for pair in std::iter::from_fn(|| {
                Some([before.next(), after.next()]).filter(|pair| *pair != [None, None])
            }) {
                slots.extend(
                    pair.iter()
                        .flatten()
                        .filter(|_| pair[0] != pair[1])
                        .map(|one| one.0),
                );
            }
            nodes.extend((slots.len() > known).then_some(*index as u32));
        }
        if !slots.is_empty() {
            self.recount(slots, &nodes);
        }
        let mut any_retired = false;
        for Change { work, .. } in old
            .iter_mut()
            .filter(|change| change.work.action.outlives_launch())
        {
            any_retired = true;
            self.retire(mem::replace(work, Work::empty()));
        }
        if any_retired {
            self.listeners = self.plan.listeners();
        }
    }

    /// Works out again how `slots` are used, now that `changed` nodes use them differently.
    fn recount(&mut self, mut slots: Vec<u32>, changed: &[u32]) {
        slots.sort_unstable();
        slots.dedup();
        self.runs.withdraw(self.plan.device, slots.iter().copied());
        let users = self.users.get_or_insert_with(|| users_of(&self.plan));
        for &node in changed {
            let used = self.plan.nodes[node as usize]
                .work
                .uses()
                .map(|(resource, ..)| resource.slot);
            used.filter(|slot| slots.binary_search(slot).is_ok())
                .for_each(|slot| users.entry(slot).or_default().push(node));
        }
        for slot in slots {
            let uses = |&node: &u32| {
                self.plan.nodes[node as usize]
                    .work
                    .uses()
                    .filter(move |(resource, ..)| resource.slot == slot)
            };
            let mut nodes = users.remove(&slot).unwrap_or_default();
            nodes.sort_unstable();
            nodes.dedup();
            nodes.retain(|node| uses(node).next().is_some());
            let Some((resource, ..)) = nodes.iter().flat_map(uses).next() else {
                self.footprint.remove(slot);
                continue;
            };
            self.footprint.insert(
                resource.clone(),
                Usage::of(
                    nodes
                        .iter()
                        .flat_map(uses)
                        .map(|(_, span, access)| (span, access)),
                ),
            );
            users.insert(slot, nodes);
        }
    }
}

fn users_of(plan: &Plan) -> HashMap<u32, Vec<u32>> {
    let mut users = HashMap::<u32, Vec<u32>>::new();
    for (node, index) in plan.nodes.iter().zip(0..) {
        for (resource, ..) in node.work.uses() {
            let nodes = users.entry(resource.slot).or_default();
            if nodes.last() != Some(&index) {
                nodes.push(index);
            }
        }
    }
    users
}
