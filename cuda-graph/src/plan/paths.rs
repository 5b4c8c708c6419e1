//! Whether a plan's edges order two nodes.

use super::Plan;
use super::dag::Dag;
use crate::track::{Reachability, count_steps};

/// A plan's edges, prepared for many questions.
pub(super) struct Paths {
    dag: Dag,
    reachability: Reachability,
}

impl Plan {
    /// `scope`, and those around it from the inside out.
    pub(super) fn scopes_outward(&self, scope: u32) -> impl Iterator<Item = u32> {
        std::iter::successors(Some(scope), |&scope| {
            (scope != 0).then(|| self.scopes[scope as usize].parent)
        })
    }

    /// `node`, and the conditionals around it from the inside out.
    pub(super) fn outward(&self, node: u32) -> impl Iterator<Item = u32> {
        std::iter::successors(Some(node), |&node| {
            let scope = self.nodes[node as usize].scope;
            (scope != 0).then(|| self.scopes[scope as usize].owner)
        })
    }
}

impl Paths {
    pub(super) fn of(plan: &Plan) -> Self {
        let (dag, mut reachability, mut sources) =
            (Dag::of(plan, |_| true), Reachability::default(), Vec::new());
        for place in dag.places() {
            dag.sources(place).clone_into(&mut sources);
            reachability.push(&mut sources);
        }
        Self { dag, reachability }
    }

    /// One of `rivals` that no path orders with `node`, in either direction.
    ///
    /// Each is compared with `node` in the innermost scope that holds both. Two bodies of one conditional
    /// never both run, so they count as ordered.
    pub(super) fn first_unordered(
        &self,
        plan: &Plan,
        node: u32,
        mut rivals: Vec<u32>,
    ) -> Option<u32> {
        let scope_of = |node: u32| plan.nodes[node as usize].scope;
        for outer in plan.outward(node) {
            // The rivals in this scope that need a search, each under the place that stands for it here.
            let (here, mut doubtful) = (self.dag.place_of(outer), Vec::new());
            rivals.retain(|&rival| {
                let beside = plan
                    .outward(rival)
                    .find(|&beside| scope_of(beside) == scope_of(outer));
                let there = beside.map(|beside| self.dag.place_of(beside));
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
        ordered[at(place)] = true;
        for later in place + 1..=high {
            let mut sources = self.dag.sources(later).iter();
            ordered[at(later)] = sources.any(|&source| source >= place && ordered[at(source)]);
        }
        for earlier in (low..=place).rev() {
            if ordered[at(earlier)] {
                for &source in self
                    .dag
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
