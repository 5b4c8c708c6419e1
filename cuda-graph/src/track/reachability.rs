//! Which nodes of a growing DAG come before which, in constant time.
//!
//! Nodes are dealt into chains, and each keeps its latest ancestor on each chain. Only the most recent chains
//! are kept. In a wider graph, a short walk along the earlier node's edges usually finds one that was, such as
//! the node that joins a wide phase. So the answer may be a false "no", never a false "yes". That costs a
//! redundant edge or a missed reuse.

use smallvec::SmallVec;

use super::count_steps;

/// By default, answers are exact in a graph that is no wider than this.
pub(crate) const CHAINS_KEPT: usize = 32;
/// The most edges that such a walk follows.
const LONGEST_WALK: u32 = 3;

#[derive(Clone, Copy)]
struct ChainPosition {
    chain: u32,
    node: u32,
}

struct ChainedNode {
    chain: u32,
    /// The nodes that come before it, as the latest one on each chain.
    ancestors: SmallVec<[ChainPosition; 2]>,
    /// Whether some chains are missing from those.
    is_partial: bool,
    /// The first and the latest node that follow it directly, or 0.
    followers: [u32; 2],
}

pub(crate) struct Reachability {
    chains_kept: usize,
    nodes: Vec<ChainedNode>,
    /// By chain, its last node and its length.
    tails: Vec<(u32, u32)>,
    /// By chain, one more than the latest node gathered. All zero between calls.
    gathered: Vec<u32>,
}

impl Default for Reachability {
    fn default() -> Self {
        Self::exact_up_to(CHAINS_KEPT)
    }
}

impl Reachability {
    /// An empty graph, about which answers are exact while it has no more than so many chains.
    pub(crate) fn exact_up_to(chains_kept: usize) -> Self {
        Self {
            chains_kept,
            nodes: Vec::new(),
            tails: Vec::new(),
            gathered: Vec::new(),
        }
    }

    pub(crate) fn chains(&self) -> usize {
        self.tails.len()
    }

    /// The chain that `node` lies on. The nodes of one chain are all in order.
    pub(crate) fn chain_of(&self, node: usize) -> usize {
        self.nodes[node].chain as usize
    }

    /// Whether `earlier` is `node`, or [precedes](Self::precedes) it.
    pub(crate) fn leads_to(&self, earlier: usize, node: usize) -> bool {
        earlier == node || self.precedes(earlier as u32, node as u32)
    }

    /// Sorts `nodes`, and removes repeats and those that come before another.
    pub(crate) fn reduce(&mut self, nodes: &mut Vec<u32>) {
        self.reduce_and_gather(nodes);
    }

    /// [Reduces](Self::reduce) `nodes`, and returns the latest of them or their ancestors on each chain.
    #[inline]
    fn reduce_and_gather(&mut self, nodes: &mut Vec<u32>) -> SmallVec<[ChainPosition; 16]> {
        count_steps(nodes.len());
        nodes.sort_unstable();
        nodes.dedup();
        let mut chains = SmallVec::<[u32; 16]>::new();
        let mut gather = |gathered: &mut [u32], ChainPosition { chain, node }| {
            let latest = &mut gathered[chain as usize];
            if *latest == 0 {
                chains.push(chain);
            }
            *latest = (*latest).max(node + 1);
        };
        // Latest first, since only a later node can imply an earlier one.
        nodes.reverse();
        nodes.retain(|&node| {
            let ChainedNode {
                chain,
                ref ancestors,
                followers,
                ..
            } = self.nodes[node as usize];
            let is_gathered =
                |node: u32| self.gathered[self.nodes[node as usize].chain as usize] > node;
            let needed = !is_gathered(node)
                && (followers[0] == 0 || !followers.into_iter().any(is_gathered));
            if needed {
                gather(&mut self.gathered, ChainPosition { chain, node });
                for &latest in ancestors {
                    gather(&mut self.gathered, latest);
                }
            }
            needed
        });
        nodes.reverse();
        let take = |&chain: &u32| ChainPosition {
            chain,
            node: std::mem::take(&mut self.gathered[chain as usize]) - 1,
        };
        chains.iter().map(take).collect()
    }

    /// Adds the next node, and [reduces](Self::reduce) `deps`.
    pub(crate) fn push(&mut self, deps: &mut Vec<u32>) {
        let mut latest = self.reduce_and_gather(deps);
        latest.sort_unstable_by_key(|latest| std::cmp::Reverse(latest.node));
        let id = self.nodes.len() as u32;
        // The longest chain goes on, so that a graph's spine stays on one, which is then never forgotten.
        let open = latest
            .iter()
            .filter(|latest| self.tails[latest.chain as usize].0 == latest.node);
        let longest = open.max_by_key(|latest| (self.tails[latest.chain as usize].1, latest.node));
        let chain = longest.map_or(self.tails.len() as u32, |latest| latest.chain);
        if longest.is_none() {
            self.tails.push((id, 0));
            self.gathered.push(0);
        }
        self.tails[chain as usize] = (id, self.tails[chain as usize].1 + 1);
        let mut is_partial = latest.len() > self.chains_kept;
        for &dep in deps.iter() {
            let ChainedNode {
                followers: [first, last],
                is_partial: theirs,
                ..
            } = &mut self.nodes[dep as usize];
            (*first, *last) = (if *first == 0 { id } else { *first }, id);
            is_partial |= *theirs;
        }
        latest.truncate(self.chains_kept);
        let ancestors = SmallVec::from_slice(&latest);
        self.nodes.push(ChainedNode {
            chain,
            ancestors,
            is_partial,
            followers: [0; 2],
        });
    }

    pub(crate) fn is_followed(&self, node: u32) -> bool {
        self.nodes[node as usize].followers[0] != 0
    }

    /// Whether a path is known to lead from `earlier` to `node`.
    #[inline]
    pub(crate) fn precedes(&self, earlier: u32, node: u32) -> bool {
        count_steps(1);
        let walk = if self.nodes[node as usize].is_partial {
            LONGEST_WALK
        } else {
            0
        };
        self.precedes_within(earlier, node, walk)
    }

    fn precedes_within(&self, earlier: u32, node: u32, walk: u32) -> bool {
        let ChainedNode {
            chain,
            followers: [first, last],
            ..
        } = self.nodes[earlier as usize];
        let is_past = |latest: &ChainPosition| latest.chain == chain && latest.node >= earlier;
        let leads_on = |next: u32| {
            next == node || (next != 0 && next < node && self.precedes_within(next, node, walk - 1))
        };
        self.nodes[node as usize].ancestors.iter().any(is_past)
            || (walk > 0 && (leads_on(first) || (last != first && leads_on(last))))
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
