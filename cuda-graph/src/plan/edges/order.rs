//! The order that a plan's edges put its nodes in. The planner builds one as it goes, and other code builds one
//! from a finished plan.

use std::cell::Cell;
use std::ops::Range;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::plan::{Node, Plan, Vertex};
use crate::track::{Gates, Reachability, Stamps, count_steps};

/// A list of this many sources becomes a join.
pub(crate) const JOINED: usize = 10;

/// A plan's nodes and joins in one row, in which each comes after its sources. A *place* is an index in the row.
#[derive(Default)]
pub(crate) struct Order {
    pub(crate) reachability: Reachability,
    pub(crate) gates: Gates,
    vertices: Vec<Vertex>,
    node_places: Vec<u32>,
    /// For the planner: each join's place, by the places of its sources.
    join_places: FxHashMap<Box<[u32]>, u32>,
    /// For a finished plan: the places of every vertex's sources end to end, and where each vertex's end.
    sources: Vec<u32>,
    ends: Vec<usize>,
    /// How many rivals and places the questions in `paths.rs` have looked at.
    pub(super) work: Cell<usize>,
}

impl Order {
    /// The order of a finished plan. Its gates leave out the waits that every later node follows in any case.
    pub(crate) fn of(plan: &Plan) -> Self {
        let (mut order, mut sources) = (Self::row_of(plan, |_| true), Vec::new());
        for place in order.places() {
            order.sources(place).clone_into(&mut sources);
            order.reachability.push(&mut sources);
            let is_gate = matches!(order.vertex_at(place), Vertex::Node(node) if plan.nodes[node as usize].is_gate_for_some());
            order.gates.push(place, is_gate, &sources);
        }
        order
    }

    /// Only the places and sources, of the `wanted` nodes and the joins that they use.
    pub(super) fn row_of(plan: &Plan, wanted: impl Fn(&Node) -> bool) -> Self {
        let mut order = Self::default();
        order.node_places.resize(plan.nodes.len(), u32::MAX);
        let mut joins = vec![None; plan.joins.len()];
        for (node, index) in plan.nodes.iter().zip(0..).filter(|(node, _)| wanted(node)) {
            let sources: SmallVec<[_; 4]> = node.edges.iter().map(|edge| edge.from).collect();
            // Joins can be nested deeply, so this keeps a list of those that still need a place.
            let mut to_do: SmallVec<[_; 4]> = sources.iter().rev().copied().collect();
            while let Some(vertex) = to_do.pop() {
                let Vertex::Join(join) = vertex else { continue };
                if joins[join as usize].is_some() {
                    continue;
                }
                let inner = &plan.joins[join as usize];
                let is_unplaced = |source: &&Vertex| matches!(source, Vertex::Join(one) if joins[*one as usize].is_none());
                if inner.iter().any(|source| is_unplaced(&source)) {
                    to_do.push(vertex);
                    to_do.extend(inner.iter().filter(is_unplaced).copied());
                } else {
                    joins[join as usize] = Some(order.push_to_row(vertex, inner, &joins));
                }
            }
            order.node_places[index as usize] =
                order.push_to_row(Vertex::Node(index), &sources, &joins);
        }
        order
    }

    fn push_to_row(&mut self, vertex: Vertex, sources: &[Vertex], joins: &[Option<u32>]) -> u32 {
        count_steps(sources.len());
        self.sources
            .extend(sources.iter().filter_map(|&source| match source {
                Vertex::Node(node) => Some(self.node_places[node as usize]),
                Vertex::Join(join) => joins[join as usize],
            }));
        self.ends.push(self.sources.len());
        self.vertices.push(vertex);
        self.vertices.len() as u32 - 1
    }

    pub(super) fn places(&self) -> Range<u32> {
        0..self.vertices.len() as u32
    }

    pub(super) fn sources(&self, place: u32) -> &[u32] {
        let start = place
            .checked_sub(1)
            .map_or(0, |before| self.ends[before as usize]);
        &self.sources[start..self.ends[place as usize]]
    }

    pub(crate) fn nodes(&self) -> usize {
        self.node_places.len()
    }

    #[inline]
    pub(crate) fn place_of(&self, node: u32) -> u32 {
        self.node_places[node as usize]
    }

    #[inline]
    pub(crate) fn vertex_at(&self, place: u32) -> Vertex {
        self.vertices[place as usize]
    }

    /// Adds the next node, and takes out of its `sources` those that others imply.
    #[inline]
    pub(crate) fn push_node(&mut self, is_gate: bool, sources: &mut Vec<u32>) -> u32 {
        let place = self.push(Vertex::Node(self.nodes() as u32), is_gate, sources);
        self.node_places.push(place);
        place
    }

    #[inline]
    fn push(&mut self, vertex: Vertex, is_gate: bool, sources: &mut Vec<u32>) -> u32 {
        let place = self.vertices.len() as u32;
        self.vertices.push(vertex);
        self.reachability.push(sources);
        self.gates.push(place, is_gate, sources);
        place
    }

    /// Takes out of `places` those that others imply. If more than `most` are left, one of `joins` takes their place.
    pub(crate) fn shorten(
        &mut self,
        places: &mut Vec<u32>,
        most: usize,
        joins: &mut Vec<Box<[Vertex]>>,
    ) {
        self.reachability.reduce(places);
        if places.len() <= most {
            return;
        }
        let join = self
            .join_places
            .get(&places[..])
            .copied()
            .unwrap_or_else(|| {
                let (key, vertex) = (Box::from(&places[..]), Vertex::Join(joins.len() as u32));
                joins.push(places.iter().map(|&place| self.vertex_at(place)).collect());
                let join = self.push(vertex, false, places);
                self.join_places.insert(key, join);
                join
            });
        places.clear();
        places.push(join);
    }

    /// The fewest places that are known, by following which a node follows all of `users`. Those are sorted.
    pub(crate) fn last_of(&mut self, users: &[u32]) -> Stamps<u32> {
        let Some((&last, earlier)) = users.split_last() else {
            return Stamps::new();
        };
        let unordered = earlier
            .iter()
            .filter(|&&user| !self.reachability.precedes(user, last));
        let mut users: Vec<u32> = unordered.copied().collect();
        if users.is_empty() {
            return Stamps::from_buf([last]);
        }
        users.push(last);
        self.reachability.reduce(&mut users);
        match self.join_places.get(&users[..]) {
            Some(&join) => Stamps::from_buf([join]),
            None => users.into(),
        }
    }
}
