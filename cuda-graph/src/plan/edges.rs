//! The pass that gives each node its edges.

use rustc_hash::FxHashMap;

use super::uses::{KeyedUse, MemoryKey};
use super::{EdgeOrigin, Node, Plan};
use crate::op::Action;
use crate::track::{Access, Hazards, Reachability, Span, Stamps};

#[derive(Default)]
pub(super) struct EdgePass {
    /// Whether the nodes are a capture's, in which the stream gives event nodes their place.
    in_capture: bool,
    reachability: Reachability,
    /// For each node so far, whether an edge leaves it.
    followed: Vec<bool>,
    scopes: Vec<ScopeOrder>,
}

/// What the next node of one scope may have to follow.
#[derive(Default)]
struct ScopeOrder {
    hazards: FxHashMap<MemoryKey, Hazards<u32>>,
    /// The last node that everything later must follow, and the nodes since.
    barrier: Option<u32>,
    since_barrier: Vec<u32>,
}

impl EdgePass {
    pub(super) fn new(in_capture: bool) -> Self {
        Self {
            in_capture,
            ..Self::default()
        }
    }

    /// Goes on from the last call, up to node `end`.
    pub(super) fn run(&mut self, plan: &mut Plan, end: usize) {
        self.scopes
            .resize_with(plan.scopes.len(), ScopeOrder::default);
        let (mut uses, mut inferred, mut sources) = (Vec::new(), Vec::new(), Vec::new());
        for index in self.followed.len() as u32..end as u32 {
            uses.clear();
            plan.add_uses(index, &mut uses);
            let node = &mut plan.nodes[index as usize];
            let scope = &mut self.scopes[node.scope as usize];
            inferred.clear();
            scope.find_conflicts(&uses, &mut inferred);
            for &(key, span, access) in &uses {
                let hazards = scope.hazards.entry(key).or_default();
                hazards.record(span, access, &index);
            }
            sources.clear();
            sources.extend(node.deps());
            sources.extend(scope.barrier);
            // An event shares no data, so unless it is given edges it keeps its place in the program.
            let is_event = matches!(node.work.action, Action::Record(_) | Action::Wait(_));
            if is_event && node.after.is_none() && !self.in_capture {
                let earlier = scope.since_barrier.drain(..);
                sources.extend(earlier.filter(|&earlier| !self.followed[earlier as usize]));
                scope.barrier = Some(index);
            } else {
                scope.since_barrier.push(index);
            }
            self.connect(node, &mut sources, &inferred);
        }
    }

    /// Gives `node` its named edges, and those from `sources` and `inferred` that no others imply.
    fn connect(&mut self, node: &mut Node, sources: &mut Vec<u32>, inferred: &[u32]) {
        let named = node.after.take();
        let only_inferred = sources.is_empty() && named.is_none();
        sources.extend_from_slice(inferred);
        sources.extend_from_slice(named.as_deref().unwrap_or_default());
        self.reachability.push(sources);
        if let Some(named) = &named {
            sources.extend(named);
            sources.sort_unstable();
            sources.dedup();
        }
        node.edges.clear();
        if only_inferred {
            node.add_edges(EdgeOrigin::Inferred, sources.iter().copied());
        } else {
            node.add_edges(EdgeOrigin::Added, sources.iter().copied());
            let named = named.as_deref().unwrap_or_default();
            for (origin, list) in [(EdgeOrigin::Inferred, inferred), (EdgeOrigin::Named, named)] {
                for at in list
                    .iter()
                    .filter_map(|from| sources.binary_search(from).ok())
                {
                    node.edges[at].origin = origin;
                }
            }
        }
        node.after = named;
        for &source in sources.iter() {
            self.followed[source as usize] = true;
        }
        self.followed.push(false);
    }

    /// Whether a path is known to lead from `earlier` to `node`. In a wide graph it may miss one.
    pub(super) fn precedes(&self, earlier: u32, node: u32) -> bool {
        self.reachability.precedes(earlier, node)
    }

    /// The nodes that whoever next writes the bytes of some scratch must follow. No later node uses it.
    pub(super) fn take_last_users(&mut self, scope: u32, scratch: u32) -> Stamps<u32> {
        let mut users = Stamps::new();
        if let Some(hazards) = self.scopes[scope as usize]
            .hazards
            .remove(&MemoryKey::Scratch(scratch))
        {
            hazards.conflicts(Span::ALL, Access::Write, |&user| users.push(user));
        }
        users
    }
}

impl ScopeOrder {
    fn find_conflicts(&self, uses: &[KeyedUse], found: &mut Vec<u32>) {
        for (key, span, access) in uses {
            if let Some(hazards) = self.hazards.get(key) {
                hazards.conflicts(*span, *access, |&earlier| found.push(earlier));
            }
        }
    }
}
