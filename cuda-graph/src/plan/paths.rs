//! Whether a plan's edges order two nodes.

use super::Plan;

impl Plan {
    /// `node`, and the conditionals around it from the inside out.
    pub(super) fn outward(&self, node: u32) -> impl Iterator<Item = u32> {
        std::iter::successors(Some(node), |&node| {
            let scope = self.nodes[node as usize].scope;
            (scope != 0).then(|| self.scopes[scope as usize].owner)
        })
    }

    /// One of `rivals` that no path orders with `node`, in either direction.
    ///
    /// Each is compared with `node` in the innermost scope that holds both. Two bodies of one conditional
    /// never both run, so they count as ordered.
    pub(crate) fn first_unordered(&self, node: u32, mut rivals: Vec<u32>) -> Option<u32> {
        let scope_of = |node: u32| self.nodes[node as usize].scope;
        for here in self.outward(node) {
            if rivals.is_empty() {
                break;
            }
            // The rivals in this scope, each under the node that stands for it here.
            let mut beside = Vec::new();
            rivals.retain(|&rival| {
                let outer = self
                    .outward(rival)
                    .find(|&outer| scope_of(outer) == scope_of(here));
                beside.extend(outer.map(|outer| (outer, rival)));
                outer.is_none()
            });
            let nodes = beside.iter().map(|&(outer, _)| outer);
            let low = nodes.clone().fold(here, u32::min);
            let high = nodes.fold(here, u32::max);
            let ordered = self.ordered_with(here, low, high);
            if let Some(&(_, rival)) = beside
                .iter()
                .find(|(outer, _)| !ordered[(outer - low) as usize])
            {
                return Some(rival);
            }
        }
        None
    }

    /// For each node from `low` to `high`, whether a path leads from it to `node` or from `node` to it.
    fn ordered_with(&self, node: u32, low: u32, high: u32) -> Vec<bool> {
        let at = |node: u32| (node - low) as usize;
        let mut ordered = vec![false; at(high) + 1];
        ordered[at(node)] = true;
        for later in node + 1..=high {
            let mut deps = self.nodes[later as usize].deps();
            ordered[at(later)] = deps.any(|dep| dep >= node && ordered[at(dep)]);
        }
        for earlier in (low..=node).rev() {
            if ordered[at(earlier)] {
                for dep in self.nodes[earlier as usize]
                    .deps()
                    .filter(|&dep| dep >= low)
                {
                    ordered[at(dep)] = true;
                }
            }
        }
        ordered
    }
}
