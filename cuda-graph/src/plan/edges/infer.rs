//! The pass that gives each node its edges.

use rustc_hash::FxHashMap;

use super::order::{JOINED, Order};
use crate::op::Action;
use crate::plan::uses::{KeyedUse, MemoryKey};
use crate::plan::{EdgeOrigin, Plan, Vertex};
use crate::track::{CHAINS_KEPT, Hazards};

#[derive(Default)]
pub(crate) struct EdgePass {
    /// Whether the nodes are a capture's, in which the stream gives event nodes their place.
    in_capture: bool,
    pub(crate) order: Order,
    scopes: Vec<ScopeOrder>,
}

/// What the next node of one scope may have to follow. The numbers are places in the [`Order`].
#[derive(Default)]
struct ScopeOrder {
    hazards: FxHashMap<MemoryKey, Hazards<u32>>,
    /// The nodes that everything later must follow, and the nodes since the last of them.
    barriers: Vec<u32>,
    since_barrier: Vec<u32>,
}

impl EdgePass {
    pub(crate) fn new(in_capture: bool) -> Self {
        Self {
            in_capture,
            ..Self::default()
        }
    }

    /// Goes on from the last call, up to node `end`.
    pub(crate) fn run(&mut self, plan: &mut Plan, end: usize) {
        self.scopes
            .resize_with(plan.scopes.len(), ScopeOrder::default);
        let (mut uses, mut inferred, mut sources) = (Vec::new(), Vec::new(), Vec::new());
        for index in self.order.nodes()..end {
            uses.clear();
            plan.add_uses(index as u32, &mut uses);
            let node = &plan.nodes[index];
            let (order, scope) = (&mut self.order, &mut self.scopes[node.scope as usize]);
            inferred.clear();
            for &(key, span, access) in &uses {
                if let Some(hazards) = scope.hazards.get_mut(&key) {
                    // Others may imply a part of a join, and that part stays. So only very long lists are joined here.
                    let shorten = |list: &mut _| order.shorten(list, CHAINS_KEPT, &mut plan.joins);
                    hazards
                        .latest_conflicts(span, access, shorten, |&earlier| inferred.push(earlier));
                }
            }
            sources.clear();
            sources.extend(plan.deps(node).into_iter().map(|dep| order.place_of(dep)));
            sources.extend(scope.barriers.last());
            // An event shares no data, so unless it is given edges it keeps its place in the program.
            let is_event = matches!(node.work.action, Action::Record(_) | Action::Wait(_));
            let is_barrier = is_event && node.after.is_none() && !self.in_capture;
            if is_barrier {
                let earlier = scope.since_barrier.drain(..);
                sources.extend(earlier.filter(|&earlier| !order.reachability.is_followed(earlier)));
            }
            let place = connect(order, plan, index, &mut sources, &inferred);
            if is_barrier {
                scope.barriers.push(place);
            } else {
                scope.since_barrier.push(place);
            }
            for &(key, span, access) in &uses {
                let follows = |&earlier: &u32| order.reachability.precedes(earlier, place);
                scope
                    .hazards
                    .entry(key)
                    .or_default()
                    .record(span, access, &place, follows);
            }
        }
    }

    /// Orders the last node by `uses` too, which were found only after it was planned. Returns whether that took
    /// any edges. The order does not learn of them, which can only make later answers more cautious.
    pub(crate) fn add_late_uses(&mut self, plan: &mut Plan, uses: &[KeyedUse]) -> bool {
        let index = self.order.nodes() - 1;
        let (node, order) = (&mut plan.nodes[index], &self.order);
        let (place, mut sources) = (order.place_of(index as u32), Vec::new());
        let follows = |&earlier: &u32| order.reachability.precedes(earlier, place);
        for &(key, span, access) in uses {
            let hazards = &mut self.scopes[node.scope as usize].hazards;
            let hazards = hazards.entry(key).or_default();
            hazards.conflicts(span, access, |&earlier| sources.push(earlier));
            hazards.record(span, access, &place, follows);
        }
        sources.sort_unstable();
        sources.dedup();
        sources.retain(|earlier| *earlier != place && !follows(earlier));
        let vertices = sources.iter().map(|&source| order.vertex_at(source));
        node.add_edges(EdgeOrigin::Inferred, vertices);
        !sources.is_empty()
    }

    /// Whether an edge from `source` would put no node from place `first` on behind a further gate.
    pub(crate) fn allows_any_edge(&self, source: u32, first: u32) -> bool {
        let (gates, barriers) = (&self.order.gates, &self.scopes[0].barriers);
        let barrier = barriers[..barriers.partition_point(|&barrier| barrier < first)].last();
        gates.is_clear(source) || barrier.is_some_and(|&barrier| gates.allow_edge(source, barrier))
    }
}

/// Gives node `index` its named edges, and those from `sources` and `inferred` that no others imply. Returns its place.
#[inline]
fn connect(
    order: &mut Order,
    plan: &mut Plan,
    index: usize,
    sources: &mut Vec<u32>,
    inferred: &[u32],
) -> u32 {
    let node = &mut plan.nodes[index];
    let named = node
        .after
        .iter()
        .flatten()
        .map(|&named| order.place_of(named));
    let named: Vec<u32> = named.collect();
    let only_inferred = sources.is_empty() && named.is_empty();
    sources.extend_from_slice(inferred);
    sources.extend_from_slice(&named);
    if sources.len() >= JOINED && named.is_empty() {
        order.shorten(sources, JOINED - 1, &mut plan.joins);
    }
    let place = order.push_node(node.work.is_gate(), sources);
    if !named.is_empty() {
        sources.extend(&named);
        sources.sort_unstable();
        sources.dedup();
    }
    node.edges.clear();
    node.add_edges(
        EdgeOrigin::Inferred,
        sources.iter().map(|&source| order.vertex_at(source)),
    );
    if !only_inferred {
        let from_nodes = node
            .edges
            .iter_mut()
            .filter(|edge| matches!(edge.from, Vertex::Node(_)));
        for edge in from_nodes {
            edge.origin = EdgeOrigin::Added;
        }
        for (origin, list) in [
            (EdgeOrigin::Inferred, inferred),
            (EdgeOrigin::Named, &named),
        ] {
            for at in list
                .iter()
                .filter_map(|from| sources.binary_search(from).ok())
            {
                node.edges[at].origin = origin;
            }
        }
    }
    place
}
