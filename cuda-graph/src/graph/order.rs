//! Whether a graph's edges suffice for a node's new operands.

use super::exec::State;
use crate::error::{Error, Refusal, Result};
use crate::queue::{Plan, Work};

impl State {
    /// Refuses `work` for node `index` if it would race with another node.
    pub(super) fn check_edges(&mut self, index: usize, work: &Work) -> Result<()> {
        let plan = self.plan.clone();
        let mut old = plan.nodes[index].work.uses();
        let mut rivals = Vec::new();
        for (resource, span, access) in work.uses() {
            if old
                .next()
                .is_some_and(|was| (was.0.slot, was.1, was.2) == (resource.slot, span, access))
            {
                continue;
            }
            if plan
                .layout
                .blocks
                .iter()
                .any(|block| block.slot == resource.slot)
            {
                return Err(Error::refused(
                    Refusal::MissingEdge,
                    "the child's scratch overlaps its parent's; give it an arena of its own",
                ));
            }
            let conflicts = |&node: &u32| {
                let mut uses = plan.nodes[node as usize].work.uses();
                node as usize != index
                    && uses.any(|other| {
                        other.0.slot == resource.slot
                            && other.1.overlaps(span)
                            && other.2.conflicts(access)
                    })
            };
            rivals.extend(self.users(resource.slot).into_iter().filter(conflicts));
        }
        if rivals.is_empty() {
            return Ok(());
        }
        match first_unordered(&plan, index as u32, rivals) {
            Some(rival) => Err(Error::refused(
                Refusal::MissingEdge,
                format_args!(
                    "it would share data with {}, and no path orders the two; record again and use update_or_rebuild",
                    plan.id_of(rival as usize)
                ),
            )),
            None => Ok(()),
        }
    }
}

/// `node`, and the conditionals around it from the inside out.
fn outward(plan: &Plan, node: u32) -> impl Iterator<Item = u32> {
    std::iter::successors(Some(node), |&node| {
        Some(plan.nodes[node as usize].scope)
            .filter(|&scope| scope != 0)
            .map(|scope| plan.scopes[scope as usize].owner)
    })
}

/// Compares each rival with `node` in the innermost scope that holds both. Two bodies of one
/// conditional never both run, so they count as ordered.
fn first_unordered(plan: &Plan, node: u32, mut rivals: Vec<u32>) -> Option<u32> {
    outward(plan, node).find_map(|here| {
        let scope = plan.nodes[here as usize].scope;
        let mut beside = Vec::new();
        rivals.retain(|&rival| {
            let lifted =
                outward(plan, rival).find(|&outer| plan.nodes[outer as usize].scope == scope);
            beside.extend(lifted.map(|lifted| (lifted, rival)));
            lifted.is_none()
        });
        let (low, high) = beside
            .iter()
            .fold((here, here), |(low, high), &(other, _)| {
                (low.min(other), high.max(other))
            });
        let mut ordered = vec![false; (high - low) as usize + 1];
        let at = |node: u32| (node - low) as usize;
        ordered[at(here)] = true;
        for later in here + 1..=high {
            ordered[at(later)] = plan.nodes[later as usize]
                .deps
                .iter()
                .any(|&dep| dep >= here && ordered[at(dep)]);
        }
        for earlier in (low..=here).rev() {
            if ordered[at(earlier)] {
                plan.nodes[earlier as usize]
                    .deps
                    .iter()
                    .filter(|&&dep| dep >= low)
                    .for_each(|&dep| ordered[at(dep)] = true);
            }
        }
        beside
            .into_iter()
            .find(|&(other, _)| !ordered[at(other)])
            .map(|(_, rival)| rival)
    })
}
