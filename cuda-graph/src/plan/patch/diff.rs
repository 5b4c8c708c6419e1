//! The one comparison: whether an exec that does one thing can be patched to do another.

use std::mem::discriminant;

use cuda_graph_sys::cudaAccessPolicyWindow;
use rustc_hash::FxHashMap;

use crate::error::Refusal;
use crate::kernel::{RawAttribute, l2_window_attribute};
use crate::memory::{MemoryRef, Region};
use crate::node_id::NodeId;
use crate::op::{Action, Arg, Op, regions};
use crate::plan::{Node, Plan, Vertex};

/// How a new operation differs from the one that a node has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum OpDiff {
    Same,
    /// The operation differs only in that it uploads the same bytes from another snapshot. The node may stay as it is,
    /// for as long as the old snapshot is kept.
    SameUpload,
    /// A patch can make the change. It uses memory in the same way, so the node's edges stay right.
    Values,
    /// A patch can make the change, if the node's edges suffice for the other memory that it uses.
    Memory,
    Refused(Refusal),
}

/// How a new plan differs from the one that an exec has.
#[derive(Debug, PartialEq)]
pub(crate) enum PlanDiff {
    Same,
    /// The edges are the same, and these nodes must be set.
    Patches(Vec<usize>),
    /// The user sees the same shape, but this node has other edges to reuse scratch. That takes a new instance.
    Reordered(NodeId),
    /// No patch will do: the reason, and the first node at fault in the new plan.
    Refused(Refusal, Option<NodeId>),
}

impl OpDiff {
    pub(crate) fn of(old: Op<'_>, new: Op<'_>) -> Self {
        let mut diff = if old.action.same(new.action) {
            Self::Same
        } else {
            Self::Values
        };
        if old.args.len() != new.args.len() {
            diff = Self::Memory;
        }
        let pairs = old.args.iter().zip(new.args);
        for (old, new) in pairs.filter(|(old, new)| !old.same(new)) {
            diff = match (diff, old.snapshot().zip(new.snapshot())) {
                (Self::Memory, _) => break,
                (Self::Same | Self::SameUpload, Some((old, new))) if old == new => Self::SameUpload,
                // A snapshot has no writer, so the edges are the same for any of them.
                (_, snapshots) if snapshots.is_some() || old.same_use(new) => Self::Values,
                _ => Self::Memory,
            };
        }
        match diff {
            Self::Same => diff,
            _ => refusal(old, new).map_or(diff, Self::Refused),
        }
    }

    pub(crate) fn refusal(self) -> Option<Refusal> {
        match self {
            Self::Refused(reason) => Some(reason),
            _ => None,
        }
    }
}

/// Why CUDA cannot set a node of `old` to `new`, which differs from it.
fn refusal(old: Op<'_>, new: Op<'_>) -> Option<Refusal> {
    let unless = |fits: bool, reason| (!fits).then_some(reason);
    // A copy or a fill of nothing is an empty node.
    let same_node_type = || old.does_nothing() == new.does_nothing();
    let same_side =
        |at| old.region(at).kind().is_on_device() == new.region(at).kind().is_on_device();
    match (old.action, new.action) {
        (Action::Kernel(f, a), Action::Kernel(g, b)) => unless(
            f.attributes(a) == g.attributes(b)
                && f.raw_attributes == g.raw_attributes
                && old
                    .l2_argument()
                    .zip(new.l2_argument())
                    .is_none_or(|(a, b)| a.same_use(b)),
            Refusal::Attributes,
        ),
        (Action::Copy(a), Action::Copy(b)) => unless(
            a == b && same_node_type() && same_side(0) && same_side(1),
            Refusal::Parameters,
        ),
        (Action::Fill(a), Action::Fill(b)) => unless(
            a.is_some() == b.is_some() && same_node_type(),
            Refusal::Parameters,
        ),
        (Action::Child(_), Action::Child(_)) | (Action::Foreign(_), Action::Foreign(_)) => {
            let (a, b) = (&old.action.graph()?.summary, &new.action.graph()?.summary);
            unless(a.nodes == b.nodes, Refusal::Topology).or(unless(a == b, Refusal::Attributes))
        }
        (Action::Conditional(..), Action::Conditional(..)) => Some(Refusal::Topology),
        (Action::Opaque(a), Action::Opaque(b)) => unless(a == b, Refusal::NodeKind),
        (a, b) => unless(
            discriminant::<Action<'_>>(a) == discriminant(b),
            Refusal::NodeKind,
        ),
    }
}

/// Compares the edges of two plans without spelling out their joins.
pub(crate) struct EdgeMatcher {
    /// For each of the new plan's joins, the old plan's that has the same sources.
    joins: Vec<Option<u32>>,
}

impl EdgeMatcher {
    pub(crate) fn new(old: &Plan, new: &Plan) -> Self {
        let known: FxHashMap<&[Vertex], u32> = old
            .joins
            .iter()
            .map(|sources| &**sources)
            .zip(0..)
            .collect();
        let mut matcher = Self { joins: Vec::new() };
        for sources in &new.joins {
            let sources: Option<Vec<_>> = sources
                .iter()
                .map(|&source| matcher.in_old(source))
                .collect();
            matcher
                .joins
                .push(sources.and_then(|sources| known.get(&sources[..]).copied()));
        }
        matcher
    }

    fn in_old(&self, vertex: Vertex) -> Option<Vertex> {
        match vertex {
            Vertex::Node(_) => Some(vertex),
            Vertex::Join(join) => self.joins[join as usize].map(Vertex::Join),
        }
    }

    /// Whether two nodes have the same edges. The answer may be no for edges that are the same once their joins are spelt out.
    #[inline]
    pub(crate) fn same_edges(&self, old: &Node, new: &Node) -> bool {
        (old.edges.iter().map(|edge| Some(edge.from)))
            .eq(new.edges.iter().map(|edge| self.in_old(edge.from)))
    }
}

impl Plan {
    /// The L2 window of a kernel node, in the form in which a graph's summary compares attributes. A config says only
    /// which argument has the window, so without this two graphs whose windows lie apart would seem alike.
    pub(crate) fn window_of(&self, node: &Node) -> Option<RawAttribute> {
        let own = node.work.op().l2_argument().and_then(Arg::memory);
        let own = own.map(|(region, _)| {
            l2_window_attribute(cudaAccessPolicyWindow {
                base_ptr: self.address(region, &[]) as *mut _,
                num_bytes: region.span.len(),
                ..Default::default()
            })
        });
        own.or(self.stream_window)
    }
}

impl PlanDiff {
    pub(crate) fn of(old: &Plan, new: &Plan) -> Self {
        let refused = |reason, index: Option<usize>| {
            let resized = old.nodes.len() != new.nodes.len();
            let reason = if resized { Refusal::Topology } else { reason };
            Self::Refused(reason, index.map(|index| new.id_of(index)))
        };
        let moved = |(region, _): (&Region<'_>, _)| {
            matches!(region.memory, MemoryRef::Scratch { .. })
                && old.address(region, &[]) != new.address(region, &[])
        };
        let (matcher, mut reordered, mut patches) = (EdgeMatcher::new(old, new), None, Vec::new());
        for (index, (before, after)) in old.nodes.iter().zip(&new.nodes).enumerate() {
            let same_edges =
                matcher.same_edges(before, after) || old.deps(before) == new.deps(after);
            if !same_edges {
                reordered.get_or_insert(new.id_of(index));
            }
            let same_shape = before.scope == after.scope
                && (same_edges || old.shown_deps(before) == new.shown_deps(after));
            match OpDiff::of(before.work.op(), after.work.op()) {
                OpDiff::Refused(reason) => return refused(reason, Some(index)),
                _ if !same_shape => return refused(Refusal::Topology, Some(index)),
                _ if !before
                    .imported_early_sources()
                    .eq(after.imported_early_sources()) =>
                {
                    return refused(Refusal::Attributes, Some(index));
                }
                // No patch moves a window, so it would stay on the scratch's old address.
                _ if (after.work.op().l2_argument().and_then(Arg::memory)).is_some_and(moved) => {
                    return refused(Refusal::Attributes, Some(index));
                }
                OpDiff::Same if !regions(&after.work.args).any(moved) => {}
                _ => patches.push(index),
            }
        }
        if old.stream_window != new.stream_window {
            return refused(Refusal::Attributes, None);
        }
        if old.nodes.len() != new.nodes.len() {
            let first_added = (new.nodes.len() > old.nodes.len()).then_some(old.nodes.len());
            return refused(Refusal::Topology, first_added);
        }
        match reordered {
            Some(node) => Self::Reordered(node),
            None if patches.is_empty() => Self::Same,
            None => Self::Patches(patches),
        }
    }

    pub(crate) fn refusal(&self) -> Option<Refusal> {
        match self {
            Self::Refused(reason, _) => Some(*reason),
            _ => None,
        }
    }
}
