//! What the passes know of the order of the nodes so far.

use rustc_hash::FxHashMap;

use crate::plan::Vertex;
use crate::track::{Gates, Reachability, Stamps};

/// A list of this many sources becomes a join.
pub(crate) const JOINED: usize = 10;

/// Nodes and joins are numbered together as they are added, and such a number is a *place*.
#[derive(Default)]
pub(crate) struct NodeOrder {
    pub(crate) reachability: Reachability,
    pub(crate) gates: Gates,
    vertices: Vec<Vertex>,
    node_places: Vec<u32>,
    /// By the places of its sources, each join's own.
    join_places: FxHashMap<Box<[u32]>, u32>,
}

impl NodeOrder {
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

    /// The fewest places that it knows of, by following which a node follows all of `users`. Those are sorted.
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
