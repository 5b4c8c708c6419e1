//! Checking a finished plan against the invariants that memory safety rests on.
//!
//! It looks only at the plan's edges and addresses, and at nothing that the passes worked out on the way.

use rustc_hash::FxHashMap;

use super::edges::{DealtPlan, LaneNode};
use super::uses::{KeyedUse, MemoryKey};
use super::{EdgeOrigin, Node, Plan, Vertex};
use crate::device::SharedUse;
use crate::memory::{ALIGNMENT, MemoryRef};
use crate::op::{Action, given, regions};
use crate::track::{Access, Hazards, Span};

/// Stands for all scratch at once, where spans are addresses.
const BY_ADDRESS: MemoryKey = MemoryKey::Scratch(u32::MAX);

/// A broken invariant. The numbers are indices of nodes, or of temporaries.
#[derive(Debug, PartialEq)]
pub(super) enum Violation {
    /// An edge does not come from an earlier node of its scope, or one that the user named is missing.
    BadEdge { node: u32 },
    /// Two nodes conflict over some bytes, and no path orders them.
    Unordered { earlier: u32, later: u32 },
    /// A temporary is misaligned, or lies outside the plan's share of its arena.
    Misplaced { scratch: u32 },
    /// Two temporaries share bytes while both are in use.
    Overlap { first: u32, second: u32 },
    /// A child keeps its scratch in memory that its parent uses too.
    SharedBlock { node: u32 },
    /// Foreign work has captured other addresses than its operands now have.
    Moved { node: u32 },
}

/// Debug builds verify plans of up to this many nodes. It looks at every pair that conflicts, so its time can be
/// quadratic.
const MOST_VERIFIED: usize = 2048;

pub(super) fn debug_verify(plan: &Plan) {
    if cfg!(debug_assertions) && plan.nodes.len() <= MOST_VERIFIED {
        assert_eq!(verify(plan), Ok(()), "cuda-graph planned an unsafe graph");
    }
}

pub(super) fn debug_verify_lanes(plan: &Plan, dealt: &DealtPlan) {
    if cfg!(debug_assertions) && !dealt.scopes.is_empty() && plan.nodes.len() <= MOST_VERIFIED {
        assert_eq!(
            verify_lanes(plan, dealt),
            Ok(()),
            "cuda-graph made unsafe lanes"
        );
    }
}

/// The verifier's own answer to which vertices come before which: for each, a bit for itself and each ancestor.
struct Ancestors(Vec<Vec<u64>>);

impl Ancestors {
    fn new(vertices: usize) -> Self {
        Self(vec![vec![0; vertices.div_ceil(64)]; vertices])
    }

    fn add(&mut self, vertex: usize, sources: impl Iterator<Item = usize>) {
        for source in sources {
            for word in 0..self.0[source].len() {
                self.0[vertex][word] |= self.0[source][word];
            }
        }
        self.0[vertex][vertex / 64] |= 1 << (vertex % 64);
    }

    /// Fails unless each of the nodes `earlier` leads to node `later`.
    fn require(&self, earlier: impl IntoIterator<Item = u32>, later: u32) -> Result<(), Violation> {
        let is_missing =
            |&node: &u32| self.0[later as usize][node as usize / 64] >> (node % 64) & 1 == 0;
        let missing = earlier.into_iter().find(is_missing);
        missing.map_or(Ok(()), |earlier| {
            Err(Violation::Unordered { earlier, later })
        })
    }
}

/// The graph in lanes has a path for every edge of the scopes that were dealt.
pub(super) fn verify_lanes(plan: &Plan, dealt: &DealtPlan) -> Result<(), Violation> {
    let at = |&vertex: &Vertex| match vertex {
        Vertex::Node(node) => node as usize,
        Vertex::Join(join) => plan.nodes.len() + join as usize,
    };
    let mut ancestors = Ancestors::new(plan.nodes.len() + plan.joins.len());
    for LaneNode { vertex, sources } in dealt.scopes.iter().flatten() {
        ancestors.add(at(vertex), sources.iter().map(at));
    }
    for (node, later) in plan.nodes.iter().zip(0..) {
        if (dealt.scopes.get(node.scope as usize)).is_some_and(|nodes| !nodes.is_empty()) {
            ancestors.require(plan.deps(node).into_iter().chain([later]), later)?;
        }
    }
    Ok(())
}

pub(super) fn verify(plan: &Plan) -> Result<(), Violation> {
    for (node, index) in plan.nodes.iter().zip(0..) {
        check_node(plan, node, index)?;
    }
    check_order(plan)?;
    check_lifetimes(plan)
}

fn check_node(plan: &Plan, node: &Node, index: u32) -> Result<(), Violation> {
    let is_earlier = |from: u32| from < index && plan.nodes[from as usize].scope == node.scope;
    let is_named = |&from: &u32| {
        (node.edges.iter())
            .any(|edge| (edge.from, edge.origin) == (Vertex::Node(from), EdgeOrigin::Named))
    };
    if !plan.deps(node).into_iter().all(is_earlier) || !node.after.iter().flatten().all(is_named) {
        return Err(Violation::BadEdge { node: index });
    }
    let is_own = |one: SharedUse<'_>| plan.layout.memory.overlaps(one.resource.slot, one.span);
    if node.work.child.is_some() && node.work.uses().any(is_own) {
        return Err(Violation::SharedBlock { node: index });
    }
    if let Action::Foreign(Some(foreign)) = &node.work.action
        && !plan
            .spans(given(&node.work.args))
            .eq(foreign.spans.iter().copied())
    {
        return Err(Violation::Moved { node: index });
    }
    Ok(())
}

/// Every hazard is ordered. Scratch counts by its address, so this covers the reuse of memory too.
fn check_order(plan: &Plan) -> Result<(), Violation> {
    let mut hazards = FxHashMap::<(u32, MemoryKey), Hazards<u32>>::default();
    let mut ancestors = Ancestors::new(plan.nodes.len());
    for (node, later) in plan.nodes.iter().zip(0..) {
        let mut uses = Vec::new();
        add_uses_by_address(plan, node, &mut uses);
        let mut required = Vec::new();
        for &(key, span, access) in &uses {
            let hazards = hazards.entry((node.scope, key)).or_default();
            hazards.conflicts(span, access, |&earlier| required.push(earlier));
        }
        for (key, span, access) in uses {
            hazards
                .entry((node.scope, key))
                .or_default()
                .record(span, access, &later, |_| false);
        }
        ancestors.add(
            later as usize,
            plan.deps(node).into_iter().map(|dep| dep as usize),
        );
        ancestors.require(required, later)?;
    }
    Ok(())
}

/// Unlike `Plan::add_uses`, it keeps the scratch that is made inside bodies, whose memory others reuse.
fn add_uses_by_address(plan: &Plan, node: &Node, uses: &mut Vec<KeyedUse>) {
    for (region, access) in regions(&node.work.args) {
        uses.push(match &region.memory {
            MemoryRef::Real(resource) => (MemoryKey::Slot(resource.slot), region.span, access),
            MemoryRef::Condition { index, .. } => {
                (MemoryKey::Condition(*index), region.span, access)
            }
            MemoryRef::Scratch { .. } => (
                BY_ADDRESS,
                Span::new(plan.address(region, &[]), region.span.len()),
                access,
            ),
        });
    }
    for &member in plan.members_of(node) {
        add_uses_by_address(plan, &plan.nodes[member as usize], uses);
    }
}

/// Temporaries lie in the plan's own memory, and those that share bytes are used one after the other.
fn check_lifetimes(plan: &Plan) -> Result<(), Violation> {
    let mut lifetimes: Vec<_> = lifetimes(plan).into_iter().collect();
    lifetimes.sort_unstable_by_key(|&(scratch, (first, _))| (first, scratch));
    let mut owners = Hazards::<u32>::default();
    for (&(scratch, (start, _)), position) in lifetimes.iter().zip(0..) {
        let span = Span::new(
            plan.layout.addresses[scratch as usize],
            plan.scratch[scratch as usize].bytes,
        );
        let is_inside = plan.layout.memory.holds(span);
        if !span.is_empty() && (!is_inside || !span.start.is_multiple_of(ALIGNMENT)) {
            return Err(Violation::Misplaced { scratch });
        }
        let mut earlier = Vec::new();
        owners.conflicts(span, Access::Write, |&owner| {
            earlier.push(lifetimes[owner as usize])
        });
        if let Some((first, _)) = earlier.into_iter().find(|&(_, (_, end))| end >= start) {
            return Err(Violation::Overlap {
                first,
                second: scratch,
            });
        }
        owners.record(span, Access::Write, &position, |_| false);
    }
    Ok(())
}

/// By temporary, the first and the last node during which it holds data. One that a body uses, and that
/// was made outside it, holds data from the start of the body until its conditional has ended.
fn lifetimes(plan: &Plan) -> FxHashMap<u32, (u32, u32)> {
    // For each node, the first node that it contains, or itself.
    let mut starts: Vec<u32> = Vec::new();
    for (node, index) in plan.nodes.iter().zip(0..) {
        let first = plan.members_of(node).next();
        starts.push(first.map_or(index, |&member| starts[member as usize]));
    }
    let mut lifetimes = FxHashMap::default();
    for (node, index) in plan.nodes.iter().zip(0..) {
        for (region, _) in regions(&node.work.args) {
            let MemoryRef::Scratch { index: scratch, .. } = region.memory else {
                continue;
            };
            let home = plan.scratch[scratch as usize].scope;
            let is_at_home = |&outer: &u32| plan.nodes[outer as usize].scope == home;
            let user = plan.outward(index).find(is_at_home).unwrap_or(index);
            lifetimes
                .entry(scratch)
                .or_insert((starts[user as usize], user))
                .1 = user;
        }
    }
    lifetimes
}
