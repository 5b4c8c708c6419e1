//! Which nodes of a growing DAG come before which, in constant time.
//!
//! Nodes are dealt into chains, and each keeps its latest ancestor on each chain. Only the most
//! recent chains are kept, so in a very wide graph the answer may be a false "no", never a false
//! "yes". That costs a redundant edge or a missed reuse.

use smallvec::SmallVec;

const CHAINS_KEPT: usize = 32;

/// A set of nodes closed under "comes before", as the latest one on each chain.
#[derive(Clone, Default)]
struct Ancestors(SmallVec<[ChainPosition; 2]>);

#[derive(Clone, Copy)]
struct ChainPosition {
    chain: u32,
    node: u32,
}

#[derive(Default)]
pub(crate) struct Reachability {
    nodes: Vec<(u32, Ancestors)>,
    tails: Vec<u32>,
    /// By chain, one more than the latest node gathered. All zero between calls.
    gathered: Vec<u32>,
}

impl Reachability {
    /// Adds the next node. Sorts `deps`, and removes repeats and those that others imply.
    pub(crate) fn push(&mut self, deps: &mut Vec<u32>) {
        deps.sort_unstable();
        deps.dedup();
        let mut chains = SmallVec::<[u32; 16]>::new();
        let mut gather = |gathered: &mut [u32], ChainPosition { chain, node }| {
            let latest = &mut gathered[chain as usize];
            if *latest == 0 {
                chains.push(chain);
            }
            *latest = (*latest).max(node + 1);
        };
        // Latest first, since only a later node can imply an earlier one.
        deps.reverse();
        deps.retain(|&node| {
            let (chain, ancestors) = &self.nodes[node as usize];
            let needed = self.gathered[*chain as usize] <= node;
            if needed {
                let chain = *chain;
                gather(&mut self.gathered, ChainPosition { chain, node });
                for &latest in &ancestors.0 {
                    gather(&mut self.gathered, latest);
                }
            }
            needed
        });
        deps.reverse();

        let take = |&chain: &u32| ChainPosition {
            chain,
            node: std::mem::take(&mut self.gathered[chain as usize]) - 1,
        };
        let mut latest: SmallVec<[ChainPosition; 16]> = chains.iter().map(take).collect();
        latest.sort_unstable_by_key(|latest| std::cmp::Reverse(latest.node));
        let id = self.nodes.len() as u32;
        let open = latest
            .iter()
            .find(|latest| self.tails[latest.chain as usize] == latest.node);
        let chain = open.map_or(self.tails.len() as u32, |latest| latest.chain);
        if open.is_none() {
            self.tails.push(id);
            self.gathered.push(0);
        }
        self.tails[chain as usize] = id;
        latest.truncate(CHAINS_KEPT);
        self.nodes
            .push((chain, Ancestors(SmallVec::from_slice(&latest))));
    }

    /// Whether a path is known to lead from `earlier` to `node`.
    pub(crate) fn precedes(&self, earlier: u32, node: u32) -> bool {
        let chain = self.nodes[earlier as usize].0;
        let Ancestors(latest) = &self.nodes[node as usize].1;
        latest
            .iter()
            .any(|latest| latest.chain == chain && latest.node >= earlier)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn it_never_invents_a_path_and_is_exact_on_narrow_graphs(
            graph in prop::collection::vec(prop::collection::vec(any::<u32>(), 0..4), 1..150)
        ) {
            let mut reach = Reachability::default();
            let mut closure: Vec<BTreeSet<u32>> = Vec::new();
            for (id, picks) in (0u32..).zip(graph) {
                let mut deps: Vec<u32> = picks.iter().filter_map(|pick| pick.checked_rem(id)).collect();
                let close = |deps: &[u32]| -> BTreeSet<u32> {
                    deps.iter().flat_map(|&dep| closure[dep as usize].iter().copied().chain([dep])).collect()
                };
                let expected = close(&deps);
                reach.push(&mut deps);
                prop_assert_eq!(&close(&deps), &expected);
                let found: BTreeSet<u32> = (0..id).filter(|&node| reach.precedes(node, id)).collect();
                prop_assert!(found.is_subset(&expected));
                if reach.tails.len() <= CHAINS_KEPT {
                    prop_assert_eq!(&found, &expected);
                    prop_assert!(deps.iter().all(|a| deps.iter().all(|&b| !closure[b as usize].contains(a))));
                }
                closure.push(expected);
            }
        }
    }

    #[test]
    fn a_few_lines_stay_exact_however_long_they_grow() {
        const LINES: u32 = 3;
        const LAST: u32 = 300;
        let mut reach = Reachability::default();
        for id in 0..=LAST {
            reach.push(&mut id.checked_sub(LINES).into_iter().collect());
        }
        for node in 0..LAST {
            assert_eq!(
                reach.precedes(node, LAST),
                node % LINES == LAST % LINES,
                "{node}"
            );
        }
    }
}
