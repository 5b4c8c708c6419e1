//! Whether a plan's edges order two nodes.

use super::Order;
use crate::op::Action;
use crate::plan::{Node, Plan};
use crate::track::count_steps;

/// Looking at this many rivals or places costs about as much as planning one node.
const MOST_WORK: usize = 64;

impl Plan {
    /// `scope`, and those around it from the inside out.
    pub(crate) fn scopes_outward(&self, scope: u32) -> impl Iterator<Item = u32> {
        std::iter::successors(Some(scope), |&scope| {
            (scope != 0).then(|| self.scopes[scope as usize].parent)
        })
    }

    /// `node`, and the conditionals around it from the inside out.
    pub(crate) fn outward(&self, node: u32) -> impl Iterator<Item = u32> {
        std::iter::successors(Some(node), |&node| {
            let scope = self.nodes[node as usize].scope;
            (scope != 0).then(|| self.scopes[scope as usize].owner)
        })
    }
}

impl Node {
    /// Whether the node is a gate that later nodes follow only if they need to.
    pub(crate) fn is_gate_for_some(&self) -> bool {
        self.work.is_gate()
            && (self.after.is_some() || !matches!(self.work.action, Action::Wait(_)))
    }
}

impl Order {
    /// Whether `node` is a gate, or waits for one.
    pub(crate) fn is_gated(&self, node: u32) -> bool {
        !self.gates.is_clear(self.place_of(node))
    }

    /// Whether an edge from `source` is known to put `node` behind no further gate.
    pub(crate) fn allow_edge(&self, source: u32, node: u32) -> bool {
        let [source, node] = [source, node].map(|one| self.place_of(one));
        self.gates.allow_edge(source, node) || self.reachability.precedes(source, node)
    }

    /// Counts `more` work, and says whether it would by now have been quicker to plan again.
    pub(crate) fn has_worked_too_long(&self, more: usize) -> bool {
        self.work.set(self.work.get() + more);
        self.work.get() > MOST_WORK * self.places().len().max(MOST_WORK)
    }

    pub(crate) fn forget_work(&self) {
        self.work.set(0);
    }

    /// One of `rivals` that no path orders with `node`, in either direction.
    ///
    /// Each is compared with `node` in the innermost scope that holds both. Two bodies of one conditional
    /// never both run, so they count as ordered.
    pub(crate) fn first_unordered(
        &self,
        plan: &Plan,
        node: u32,
        mut rivals: Vec<u32>,
    ) -> Option<u32> {
        let scope_of = |node: u32| plan.nodes[node as usize].scope;
        for outer in plan.outward(node) {
            // The rivals in this scope that need a search, each under the place that stands for it here.
            let (here, mut doubtful) = (self.place_of(outer), Vec::new());
            rivals.retain(|&rival| {
                let beside = plan
                    .outward(rival)
                    .find(|&beside| scope_of(beside) == scope_of(outer));
                let there = beside.map(|beside| self.place_of(beside));
                let is_known = |&there: &u32| {
                    there == here || self.reachability.precedes(there.min(here), there.max(here))
                };
                doubtful.extend(
                    there
                        .filter(|there| !is_known(there))
                        .map(|there| (there, rival)),
                );
                there.is_none()
            });
            if doubtful.is_empty() {
                continue;
            }
            let places = doubtful.iter().map(|&(place, _)| place);
            let low = places.clone().fold(here, u32::min);
            let ordered = self.ordered_with(here, low, places.fold(here, u32::max));
            if let Some(&(_, rival)) = doubtful
                .iter()
                .find(|(place, _)| !ordered[(place - low) as usize])
            {
                return Some(rival);
            }
        }
        None
    }

    /// For each place from `low` to `high`, whether a path leads from it to `place` or from `place` to it.
    fn ordered_with(&self, place: u32, low: u32, high: u32) -> Vec<bool> {
        let at = |place: u32| (place - low) as usize;
        let mut ordered = vec![false; at(high) + 1];
        count_steps(ordered.len());
        self.work.set(self.work.get() + ordered.len());
        ordered[at(place)] = true;
        for later in place + 1..=high {
            let mut sources = self.sources(later).iter();
            ordered[at(later)] = sources.any(|&source| source >= place && ordered[at(source)]);
        }
        for earlier in (low..=place).rev() {
            if ordered[at(earlier)] {
                for &source in self
                    .sources(earlier)
                    .iter()
                    .filter(|&&source| source >= low)
                {
                    ordered[at(source)] = true;
                }
            }
        }
        ordered
    }
}
