//! Giving a recording the edges of the one before it, so that its exec can stay.

use super::diff::EdgeMatcher;
use crate::plan::edges::Order;
use crate::plan::verify::debug_verify;
use crate::plan::{EdgeOrigin, Node, OpDiff, Plan, Vertex};

/// Edges are kept only if no more than one node in this many lacks some. Otherwise it is another program, and
/// the edges of both would leave neither its parallelism.
const MOST_LACKING: usize = 8;

impl Plan {
    /// If a patch could make `old` do what it does, but for its edges, it takes the edges of `old`, and of its own
    /// only those that these do not imply. An edge that comes and goes thus costs one rebuild.
    ///
    /// It does not if that would leave work behind a gate that it has ceased to depend on.
    pub(crate) fn keep_edges_of(&mut self, old: &Plan) {
        if old.nodes.len() != self.nodes.len() {
            return;
        }
        let pairs = || old.nodes.iter().zip(&self.nodes);
        let matcher = EdgeMatcher::new(old, self);
        let differing = pairs()
            .zip(0..)
            .filter(|((before, now), _)| !matcher.same_edges(before, now));
        let differing: Vec<_> = differing.collect();
        let is_patchable = |(before, now): (&Node, &Node)| {
            (before.scope, &before.after) == (now.scope, &now.after)
                && OpDiff::of(before.work.op(), now.work.op())
                    .refusal()
                    .is_none()
        };
        if differing.is_empty() || !pairs().all(is_patchable) {
            return;
        }
        let (old_order, new_order, mut lacking) = (Order::of(old), Order::of(self), Vec::new());
        for ((before, now), index) in differing {
            let (known, mut deps) = (old.deps(before), self.deps(now));
            if old_order.has_worked_too_long(known.len() + deps.len())
                || !known.iter().all(|&dep| new_order.allow_edge(dep, index))
            {
                return;
            }
            deps.retain(|dep| known.binary_search(dep).is_err());
            if old_order
                .first_unordered(old, index, deps.to_vec())
                .is_some()
            {
                lacking.push((index, deps));
            }
        }
        if lacking.len() > self.nodes.len().div_ceil(MOST_LACKING) {
            return;
        }
        self.joins.clone_from(&old.joins);
        for (now, before) in self.nodes.iter_mut().zip(&old.nodes) {
            now.edges.clone_from(&before.edges);
        }
        for (index, deps) in lacking {
            self.nodes[index as usize]
                .add_edges(EdgeOrigin::Inferred, deps.into_iter().map(Vertex::Node));
        }
        debug_verify(self);
    }
}
