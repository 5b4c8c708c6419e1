//! A node's direct sources, with the joins spelt out.

use rustc_hash::FxHashSet;
use smallvec::SmallVec;

use crate::plan::{Edge, EdgeOrigin, Node, Plan, Vertex};
use crate::track::count_steps;

/// Nodes by index, sorted.
pub(crate) type Deps = SmallVec<[u32; 4]>;

impl Plan {
    /// The nodes that `node` directly follows.
    #[inline]
    pub(crate) fn deps(&self, node: &Node) -> Deps {
        self.sources_of(node.edges.iter())
    }

    /// The nodes that `node` directly follows, unless it does so only to reuse their scratch.
    pub(crate) fn shown_deps(&self, node: &Node) -> Deps {
        self.sources_of(
            node.edges
                .iter()
                .filter(|edge| edge.origin != EdgeOrigin::Reuse),
        )
    }

    #[inline]
    fn sources_of<'a>(&self, edges: impl Iterator<Item = &'a Edge>) -> Deps {
        let mut deps = Deps::new();
        for edge in edges {
            match edge.from {
                Vertex::Node(node) => deps.push(node),
                Vertex::Join(join) => self.add_joined(join, &mut deps),
            }
        }
        if deps.len() > 1 {
            deps.sort_unstable();
            deps.dedup();
        }
        deps
    }

    fn add_joined(&self, join: u32, deps: &mut Deps) {
        let (mut to_do, mut seen) = (vec![join], FxHashSet::default());
        while let Some(join) = to_do.pop() {
            count_steps(self.joins[join as usize].len());
            for &source in &self.joins[join as usize] {
                match source {
                    Vertex::Node(node) => deps.push(node),
                    Vertex::Join(inner) => to_do.extend(seen.insert(inner).then_some(inner)),
                }
            }
        }
    }
}
