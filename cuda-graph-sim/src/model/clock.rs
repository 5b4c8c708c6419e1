//! Happens-before, as vector clocks that stay cheap on graphs of any width.
//!
//! Work is split into chains, each totally ordered, and a clock says how far it has seen each. It is
//! a persistent trie, so a step copies one path. Every trie node names the step that made it: a
//! clock that has seen that step has seen the whole subtree, so a merge visits only what is news.

use std::sync::Arc;

const FAN_OUT: usize = 8;
const HOST_CHAIN: usize = 0;

/// One step of one chain.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stamp {
    chain: usize,
    position: u64,
}

#[derive(Clone, Default)]
struct Node {
    author: Stamp,
    position: u64,
    children: [Link; FAN_OUT],
}

type Link = Option<Arc<Node>>;

/// A step, with all that happened before it.
#[derive(Clone, Default)]
pub struct Moment {
    pub stamp: Stamp,
    /// Logical nanoseconds.
    pub time: u64,
    seen: Link,
}

impl Moment {
    /// Whether `stamp` is this step or happened before it.
    pub fn follows(&self, stamp: Stamp) -> bool {
        has_seen(&self.seen, stamp)
    }

    fn after<'a>(stamp: Stamp, earlier: impl Iterator<Item = &'a Moment>) -> Self {
        let (mut seen, mut time) = (None, 0);
        for moment in earlier {
            seen = merge(&seen, &moment.seen, [&seen, &moment.seen], stamp);
            time = moment.time.max(time);
        }
        advance(&mut seen, stamp.chain, stamp);
        Self { stamp, time, seen }
    }
}

fn has_seen(mut link: &Link, stamp: Stamp) -> bool {
    let mut path = stamp.chain;
    while let Some(node) = link {
        let Some(rest) = path.checked_sub(1) else {
            return node.position >= stamp.position;
        };
        (link, path) = (&node.children[rest % FAN_OUT], rest / FAN_OUT);
    }
    false
}

fn advance(link: &mut Link, path: usize, stamp: Stamp) {
    let node = Arc::make_mut(link.get_or_insert_default());
    node.author = stamp;
    match path.checked_sub(1) {
        None => node.position = stamp.position,
        Some(rest) => advance(&mut node.children[rest % FAN_OUT], rest / FAN_OUT, stamp),
    }
}

/// The maximum of two subtrees at the same place in the clocks `roots`.
fn merge(left: &Link, right: &Link, roots: [&Link; 2], author: Stamp) -> Link {
    match (left, right) {
        (only, None) | (None, only) => only.clone(),
        (Some(a), Some(b)) if Arc::ptr_eq(a, b) || has_seen(roots[0], b.author) => left.clone(),
        (Some(a), Some(_)) if has_seen(roots[1], a.author) => right.clone(),
        (Some(a), Some(b)) => Some(Arc::new(Node {
            author,
            position: a.position.max(b.position),
            children: std::array::from_fn(|i| merge(&a.children[i], &b.children[i], roots, author)),
        })),
    }
}

/// Hands out steps.
pub struct Chains {
    lengths: Vec<u64>,
    cursor: usize,
    /// All that the host has waited for. Threads share it: how they order themselves cannot be seen.
    pub host: Moment,
}

impl Chains {
    pub fn new() -> Self {
        Self {
            lengths: vec![0],
            cursor: 0,
            host: Moment::default(),
        }
    }

    /// A step of device work that follows exactly `earlier`.
    pub fn step(&mut self, earlier: &[&Moment]) -> Moment {
        // One more candidate, in rotation, lets finished chains be taken up again.
        self.cursor = (self.cursor + 1) % self.lengths.len();
        let extends =
            |moment: &Moment, chain| chain != HOST_CHAIN && moment.follows(self.end_of(chain));
        let chain = (earlier.iter().map(|&moment| (moment, moment.stamp.chain)))
            .chain(earlier.first().map(|&moment| (moment, self.cursor)))
            .find(|&(moment, chain)| extends(moment, chain))
            .map_or(self.lengths.len(), |(_, chain)| chain);
        if chain == self.lengths.len() {
            self.lengths.push(0);
        }
        self.lengths[chain] += 1;
        Moment::after(self.end_of(chain), earlier.iter().copied())
    }

    /// A step of the host, which learns that `seen` has happened.
    pub fn host_step(&mut self, seen: Option<&Moment>) {
        self.lengths[HOST_CHAIN] += 1;
        self.host = Moment::after(
            self.end_of(HOST_CHAIN),
            [&self.host].into_iter().chain(seen),
        );
    }

    fn end_of(&self, chain: usize) -> Stamp {
        Stamp {
            chain,
            position: self.lengths[chain],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::random::Random;

    #[test]
    fn clocks_agree_with_reachability_on_random_graphs() {
        for seed in 0..40 {
            let (mut random, mut chains) = (Random(seed), Chains::new());
            let mut moments: Vec<Moment> = Vec::new();
            let mut reaches = vec![[false; 200]; 200];
            for new in 0..200 {
                let earlier: Vec<_> = (0..random.below(4).min(new))
                    .map(|_| random.below(new))
                    .collect();
                moments.push(
                    chains.step(&earlier.iter().map(|&old| &moments[old]).collect::<Vec<_>>()),
                );
                for old in 0..=new {
                    reaches[new][old] = old == new || earlier.iter().any(|&via| reaches[via][old]);
                    assert_eq!(
                        moments[new].follows(moments[old].stamp),
                        reaches[new][old],
                        "seed {seed}"
                    );
                }
            }
        }
    }

    #[test]
    fn repeated_forks_reuse_their_chains() {
        let mut chains = Chains::new();
        let mut joined = chains.step(&[]);
        for _ in 0..10_000 {
            let branches: Vec<_> = (0..4).map(|_| chains.step(&[&joined])).collect();
            joined = chains.step(&branches.iter().collect::<Vec<_>>());
        }
        // Without reuse there would be 30,000. With it, their number grows as a square root.
        assert!(
            chains.lengths.len() < 1000,
            "{} chains",
            chains.lengths.len()
        );
    }
}
