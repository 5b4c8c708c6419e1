//! Giving a recording the edges of the one before it, so that its exec can stay.

use super::paths::Paths;
use super::{EdgeOrigin, OpDiff, Plan, Vertex};

/// Edges are kept only if no more than one node in this many lacks some. Otherwise it is another program, and
/// the edges of both would leave neither its parallelism.
const MOST_LACKING: usize = 8;

impl Plan {
    /// If a patch could make `old` do what it does, but for its edges, it takes the edges of `old`, and of its own
    /// only those that these do not imply. An edge that comes and goes thus costs one rebuild.
    pub(crate) fn keep_edges_of(&mut self, old: &Plan) {
        let pairs = || old.nodes.iter().zip(&self.nodes);
        let same_joins = old.joins == self.joins;
        if old.nodes.len() != self.nodes.len()
            || (same_joins && pairs().all(|(before, now)| before.edges == now.edges))
            || pairs().any(|(before, now)| {
                (before.scope, &before.after) != (now.scope, &now.after)
                    || OpDiff::of(before.work.op(), now.work.op())
                        .refusal()
                        .is_some()
            })
        {
            return;
        }
        let (paths, mut lacking) = (Paths::of(old), Vec::new());
        for ((before, now), index) in pairs().zip(0..) {
            if same_joins && before.edges == now.edges {
                continue;
            }
            let deps = self.deps(now);
            if paths.first_unordered(old, index, deps.to_vec()).is_some() {
                lacking.push((index, deps));
                if lacking.len() > self.nodes.len().div_ceil(MOST_LACKING) {
                    return;
                }
            }
        }
        self.joins.clone_from(&old.joins);
        for (now, before) in self.nodes.iter_mut().zip(&old.nodes) {
            now.edges.clone_from(&before.edges);
        }
        for (index, mut deps) in lacking {
            let known = old.deps(&old.nodes[index as usize]);
            deps.retain(|dep| known.binary_search(dep).is_err());
            self.nodes[index as usize]
                .add_edges(EdgeOrigin::Inferred, deps.into_iter().map(Vertex::Node));
        }
    }
}
