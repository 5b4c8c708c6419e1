//! [`CaptureOrder`].

use smallvec::SmallVec;

use super::node::CapturedNode;
use crate::error::{Result, bail};
use crate::limits::MAX_IMPORTED_BRANCHES;

/// Which of a capture's nodes come before which.
///
/// Every node lies on a *chain*, whose nodes are all in order. A capture needs about as many chains as it has
/// streams that are busy at once. `Reachability` has the same idea, but may answer a false "no", and here that would
/// drop an edge that the work needs.
pub(super) struct CaptureOrder {
    chain_of: Vec<usize>,
    /// For each node and each chain, one more than the last node of that chain that is this one or comes before it.
    reached: Vec<SmallVec<[u32; 4]>>,
    chains: usize,
    /// The number of nodes on the longest path.
    pub(super) depth: usize,
}

impl CaptureOrder {
    pub(super) fn of(nodes: &[CapturedNode]) -> Result<Self> {
        let (mut chain_of, mut all) = (Vec::new(), Vec::<SmallVec<[u32; 4]>>::new());
        let (mut ends, mut depths) = (Vec::<u32>::new(), Vec::<usize>::new());
        for node in nodes {
            let mut reached = SmallVec::from_elem(0, ends.len());
            for source in &node.sources {
                for (own, &theirs) in reached.iter_mut().zip(&all[source.from]) {
                    *own = theirs.max(*own);
                }
            }
            // It continues the first chain that it follows all of.
            let chain = (reached.iter().zip(&ends)).position(|(reached, end)| reached == end);
            let chain = chain.unwrap_or_else(|| {
                reached.push(0);
                ends.push(0);
                ends.len() - 1
            });
            if chain == MAX_IMPORTED_BRANCHES {
                bail!(
                    LimitExceeded,
                    "a capture with more than {MAX_IMPORTED_BRANCHES} branches side by side cannot be imported"
                );
            }
            ends[chain] = node.index as u32 + 1;
            reached[chain] = ends[chain];
            chain_of.push(chain);
            all.push(reached);
            let before = node.sources.iter().map(|source| depths[source.from]).max();
            depths.push(before.unwrap_or(0) + 1);
        }
        Ok(Self {
            chain_of,
            reached: all,
            chains: ends.len(),
            depth: depths.into_iter().max().unwrap_or(0),
        })
    }

    pub(super) fn is_one_chain(&self) -> bool {
        self.chains == 1
    }

    pub(super) fn chain_of(&self, node: usize) -> usize {
        self.chain_of[node]
    }

    /// Whether `earlier` is `node`, or a path leads from it to `node`.
    pub(super) fn leads_to(&self, earlier: usize, node: usize) -> bool {
        let reached = self.reached[node].get(self.chain_of[earlier]);
        reached.is_some_and(|&reached| earlier < reached as usize)
    }
}
