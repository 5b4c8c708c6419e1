//! [`Plan`]: a graph's operations and edges, and everything that they keep alive.

use std::collections::HashMap;
use std::sync::Arc;

use smallvec::SmallVec;

use super::ArenaShare;
use super::emit::Fitting;
use crate::device::{Device, Resource};
use crate::error::{Result, bail};
use crate::kernel::RawAttribute;
use crate::memory::{MemoryRef, Region};
use crate::node_id::NodeId;
use crate::op::{Action, Arg, Op, regions};
use crate::raw::{Fact, FixedAttributes, GraphSummary};
use crate::runtime::next_id;
use crate::track::SegmentRange;

/// What a node does, which a patch replaces.
#[derive(Clone)]
pub(crate) struct NodeWork {
    pub(crate) action: Action<'static>,
    pub(crate) args: Vec<Arg<'static>>,
    /// The plan of a child graph.
    pub(crate) child: Option<Arc<Plan>>,
    /// Whether this is harmless work in place of none.
    pub(crate) is_stand_in: bool,
}

#[derive(Clone)]
pub(crate) struct Node {
    pub(crate) work: NodeWork,
    /// The index of the scope that it lies in: 0, or a conditional's body.
    pub(crate) scope: u32,
    /// The nodes that the user named with `Queue::after`.
    pub(crate) after: Option<Box<[u32]>>,
    pub(crate) label: Option<Box<str>>,
    /// Until it is planned, only those that a capture's stream order adds.
    pub(crate) edges: SmallVec<[Edge; 2]>,
}

/// An edge into a node.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Edge {
    pub(crate) from: Vertex,
    pub(crate) origin: EdgeOrigin,
    pub(crate) kind: EdgeKind,
}

/// Where an edge comes from, by its index in the plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Vertex {
    Node(u32),
    /// A join, which stands for an edge from each of the join's sources.
    Join(u32),
}

/// Why an edge is there. If several reasons hold, it has the first.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum EdgeOrigin {
    /// The user asked for it, so it stays even if other edges imply it.
    Named,
    /// The two nodes share data.
    Inferred,
    /// The library keeps the two in the order of issue, as it does in a capture and around an event.
    Added,
    /// The target's scratch lies where the source's did. Inspection does not show it.
    Reuse,
}

/// How long an edge's target waits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum EdgeKind {
    /// Until the source has finished.
    Full,
    /// Until the source lets it start, if that is a kernel. The target then waits in its own code.
    Programmatic,
}

/// The graph itself, or a conditional's body. No edge leads from one scope to another.
#[derive(Clone, Default)]
pub(crate) struct Scope {
    /// For a body: the scope that it lies in, its conditional, and its nodes.
    pub(crate) parent: u32,
    pub(crate) owner: u32,
    pub(crate) members: Vec<u32>,
    /// Scratch that a loop tests after this body, which may have dropped it by then.
    pub(crate) tested: Option<u32>,
}

/// A temporary that `Queue::scratch` gave out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct ScratchRequest {
    pub(crate) bytes: usize,
    pub(crate) scope: u32,
}

/// Where scratch lies, and enough history to arrive at the same addresses again.
#[derive(Clone, Default)]
pub(crate) struct ScratchLayout {
    /// An address for each request, or 0 if it needs no memory.
    pub(crate) addresses: Vec<usize>,
    /// Each request's part of `memory`, which may have room for more than was asked for.
    pub(super) ranges: Vec<Option<SegmentRange>>,
    pub(crate) names: HashMap<u32, Box<str>>,
    pub(crate) memory: ArenaShare,
    /// The arena's range, if scratch lies in it. Unlike `memory`, this is known before planning has ended.
    pub(super) leased_range: Option<Arc<Resource>>,
    /// Each time that the planner ran before the recording had ended.
    pub(crate) checkpoints: Vec<Checkpoint>,
    /// The requests whose buffers had been dropped by the last of those times, in order.
    pub(crate) drops: Vec<u32>,
}

/// How many nodes a recording had, and how many drops of scratch.
#[derive(Clone, Copy, Default)]
pub(crate) struct Checkpoint {
    pub(crate) nodes: usize,
    pub(crate) drops: usize,
}

/// A value that `Queue::keep_alive` was given.
pub(crate) type KeptValue = Arc<dyn Send + Sync>;

/// Where a plan's nodes and edges came from.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum PlanOrigin {
    /// A recording, whose edges were inferred. A manager can compare the next recording with it.
    Recording,
    /// A recording that has since been patched by hand, so that recording it again might give other edges.
    PatchedRecording,
    /// A capture or an adopted graph, to which other code may have added edges that the plan lacks.
    Stream,
    /// A recording of other code's nodes, whose kernels may count on each of its copies and fills.
    Import,
}

#[derive(Clone)]
pub(crate) struct Plan {
    pub(crate) id: u64,
    pub(crate) device: Device,
    /// In the order of issue. A conditional comes after the nodes of its bodies.
    pub(crate) nodes: Vec<Node>,
    /// Long lists of sources, which many nodes may share. Two wide phases would otherwise need an edge for
    /// each pair of their nodes.
    pub(super) joins: Vec<Box<[Vertex]>>,
    /// How CUDA's graph is fitted to the driver, or `None` if it is to have exactly these edges.
    pub(super) fitting: Option<Fitting>,
    pub(crate) scopes: Vec<Scope>,
    pub(crate) scratch: Vec<ScratchRequest>,
    pub(crate) conditions: u32,
    pub(crate) layout: ScratchLayout,
    pub(crate) kept: Vec<KeptValue>,
    /// The uses that no node of ours accounts for: an adopted graph's, and those of other code's undeclared nodes.
    pub(crate) declared: Vec<Arg<'static>>,
    pub(crate) origin: PlanOrigin,
    /// The L2 window of the stream that it was captured on, for the kernels that have none of their own.
    pub(crate) stream_window: Option<RawAttribute>,
    /// What was read from the nodes that other code put straight into its capture, or that it was
    /// adopted with. Recorded foreign work and children keep their own.
    pub(crate) facts: Vec<(NodeId, Fact)>,
}

impl NodeWork {
    pub(crate) fn new(op: Op<'_>, child: Option<&Arc<Plan>>) -> Self {
        Self {
            action: op.action.to_static(),
            args: op.args.iter().map(Arg::to_static).collect(),
            child: child.cloned(),
            is_stand_in: false,
        }
    }

    pub(crate) fn empty() -> Self {
        Self::new(Op::new(&Action::Empty, &[]), None)
    }

    #[inline]
    pub(crate) fn op(&self) -> Op<'_> {
        Op::new(&self.action, &self.args)
    }

    /// Whether the work waits for something outside the graph.
    pub(super) fn is_gate(&self) -> bool {
        matches!(self.action, Action::Host(_) | Action::Wait(_))
            || self
                .action
                .graph()
                .is_some_and(|child| child.summary.leaves_device)
    }

    /// The kind of the edges that lead into it.
    pub(crate) fn edge_kind(&self) -> EdgeKind {
        match &self.action {
            Action::Kernel(_, config) if config.attributes.programmatic => EdgeKind::Programmatic,
            _ => EdgeKind::Full,
        }
    }
}

impl Node {
    pub(crate) fn new(work: NodeWork, scope: u32) -> Self {
        Self {
            work,
            scope,
            after: None,
            label: None,
            edges: SmallVec::new(),
        }
    }

    /// Appends edges from `sources`, of the kind that its work wants.
    pub(crate) fn add_edges(
        &mut self,
        origin: EdgeOrigin,
        sources: impl IntoIterator<Item = Vertex>,
    ) {
        let kind = self.work.edge_kind();
        for from in sources {
            self.edges.push(Edge { from, origin, kind });
        }
    }

    /// Whether the node may start while a kernel before it still runs.
    #[inline]
    pub(crate) fn starts_early(&self) -> bool {
        self.work.edge_kind() == EdgeKind::Programmatic
            || self
                .edges
                .iter()
                .any(|edge| edge.kind == EdgeKind::Programmatic)
    }

    /// The sources of its programmatic edges, if an import has chosen those one by one. A programmatic launch has
    /// none, since all its edges are of that kind.
    pub(crate) fn imported_early_sources(&self) -> impl Iterator<Item = u32> {
        self.edges.iter().filter_map(|edge| match edge.from {
            Vertex::Node(from)
                if edge.kind == EdgeKind::Programmatic
                    && self.work.edge_kind() == EdgeKind::Full =>
            {
                Some(from)
            }
            _ => None,
        })
    }

    /// The scopes of its bodies, if it is a conditional.
    pub(crate) fn bodies(&self) -> &[u32] {
        match &self.work.action {
            Action::Conditional(_, bodies) => bodies,
            _ => &[],
        }
    }
}

impl Plan {
    pub(crate) fn new(device: Device) -> Self {
        Self {
            id: next_id(),
            device,
            nodes: Vec::new(),
            joins: Vec::new(),
            fitting: None,
            scopes: vec![Scope::default()],
            scratch: Vec::new(),
            conditions: 0,
            layout: ScratchLayout::default(),
            kept: Vec::new(),
            declared: Vec::new(),
            origin: PlanOrigin::Stream,
            stream_window: None,
            facts: Vec::new(),
        }
    }

    /// Empties it, but keeps its memory.
    pub(crate) fn clear(&mut self) {
        (self.conditions, self.layout) = Default::default();
        self.nodes.clear();
        self.joins.clear();
        self.scopes.truncate(1);
        self.scratch.clear();
        self.kept.clear();
    }

    /// Appends a node, and enters it in its scope.
    #[inline(always)]
    pub(crate) fn push(&mut self, node: Node) {
        let index = self.nodes.len() as u32;
        if node.scope != 0 {
            self.scopes[node.scope as usize].members.push(index);
        }
        for &body in node.bodies() {
            self.scopes[body as usize].owner = index;
        }
        self.nodes.push(node);
    }

    #[inline]
    pub(crate) fn id_of(&self, index: usize) -> NodeId {
        NodeId {
            graph: self.id,
            index: index as u32,
        }
    }

    /// The index of one of the first `count` nodes.
    pub(crate) fn index_of(&self, id: NodeId, count: usize) -> Result<usize> {
        if id.graph != self.id || id.index() >= count {
            bail!(InvalidArgument, "{id} belongs to another graph");
        }
        Ok(id.index())
    }

    /// The address of planned memory, or the value of a condition's handle.
    #[inline]
    pub(crate) fn address(&self, region: &Region<'_>, conditions: &[u64]) -> usize {
        match &region.memory {
            MemoryRef::Real(resource) => resource.address + region.span.start,
            MemoryRef::Scratch { index, .. } => {
                self.layout.addresses[*index as usize] + region.span.start
            }
            MemoryRef::Condition { index, .. } => conditions[*index as usize] as usize,
        }
    }

    /// Whether another recording's `request` can take the place of its temporary `index`.
    pub(crate) fn has_room_for(&self, index: usize, request: ScratchRequest) -> bool {
        let range = self.layout.ranges.get(index).copied().flatten();
        let room = range.map_or(0, |range| range.span.len());
        (self.scratch.get(index))
            .is_some_and(|own| own.scope == request.scope && request.bytes <= own.bytes.max(room))
    }

    /// The address and the length of each region among `args`, as foreign work is given them.
    pub(crate) fn spans<'a>(&'a self, args: &'a [Arg<'_>]) -> impl Iterator<Item = (usize, usize)> {
        regions(args).map(|(region, _)| (self.address(region, &[]), region.span.len()))
    }

    /// Whether the raw graph can be built again from this alone.
    pub(crate) fn is_complete(&self) -> bool {
        let mut actions = self.nodes.iter().map(|node| &node.work.action);
        !actions.any(|action| matches!(action, Action::Opaque(_) | Action::Foreign(None)))
    }

    /// Whether dropping it must wait for the launches that use it.
    pub(crate) fn outlives_launch(&self) -> bool {
        !self.kept.is_empty()
            || self
                .nodes
                .iter()
                .any(|node| node.work.action.outlives_launch())
    }

    /// Sums up the nodes that the library made.
    pub(crate) fn summary(&self) -> GraphSummary {
        // A body's scope is made after the scope that its conditional lies in.
        let mut depths = vec![0];
        for body in &self.scopes[1..] {
            depths.push(depths[body.parent as usize] + 1);
        }
        let mut summary = GraphSummary::default();
        for node in &self.nodes {
            match &node.work.action {
                Action::Opaque(_) | Action::Foreign(None) => continue,
                Action::Kernel(function, config) => {
                    let mut raw = function.raw_attributes.clone();
                    raw.extend(self.window_of(node));
                    summary.add_attributes(FixedAttributes {
                        of_config: function.attributes(config),
                        raw,
                        programmatic_sources: node.imported_early_sources().collect(),
                    })
                }
                Action::Host(_) | Action::Record(_) | Action::Wait(_) => {
                    summary.leaves_device = true
                }
                Action::Conditional(..) => summary.conditional = true,
                Action::Child(_)
                | Action::Foreign(_)
                | Action::Copy(_)
                | Action::Fill(_)
                | Action::Empty => {}
            }
            if let Some(child) = node.work.action.graph() {
                summary.append(&child.summary, depths[node.scope as usize] + 1);
            }
            summary.nodes += 1;
        }
        summary
    }
}
