//! Reading a plan's edges: node by node with the joins spelt out, or all at once as a [`Dag`].

use rustc_hash::FxHashSet;
use smallvec::SmallVec;

use crate::plan::{Edge, EdgeKind, EdgeOrigin, Node, Plan, Vertex};
use crate::track::count_steps;

/// Nodes by index, sorted.
pub(crate) type Deps = SmallVec<[u32; 4]>;

impl Plan {
    /// The nodes that `node` directly follows.
    #[inline]
    pub(crate) fn deps(&self, node: &Node) -> Deps {
        self.sources_of(node.edges.iter())
    }

    /// The same, less those that it follows only to reuse their scratch.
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

impl Node {
    /// The one kind that is safe for every edge into it.
    #[inline]
    pub(crate) fn common_edge_kind(&self) -> EdgeKind {
        match self.edges.iter().any(|edge| edge.kind == EdgeKind::Full) {
            true => EdgeKind::Full,
            false => self.work.edge_kind(),
        }
    }
}

/// A plan's nodes and joins in one row, in which each comes after its sources. A *place* is an index in the row.
#[derive(Default)]
pub(crate) struct Dag {
    pub(crate) vertices: Vec<Vertex>,
    node_places: Vec<u32>,
    join_places: Vec<Option<u32>>,
    /// The places of every vertex's sources, end to end, and where each vertex's end.
    sources: Vec<u32>,
    ends: Vec<usize>,
}

impl Dag {
    /// It leaves out the nodes for which `wanted` says no, and the joins that only those use.
    pub(crate) fn of(plan: &Plan, wanted: impl Fn(&Node) -> bool) -> Self {
        let mut dag = Self {
            node_places: vec![u32::MAX; plan.nodes.len()],
            join_places: vec![None; plan.joins.len()],
            ..Self::default()
        };
        for (node, index) in plan.nodes.iter().zip(0..).filter(|(node, _)| wanted(node)) {
            let sources = node.edges.iter().map(|edge| edge.from);
            sources
                .clone()
                .for_each(|source| dag.push_joins(plan, source));
            dag.node_places[index as usize] = dag.push(Vertex::Node(index), sources);
        }
        dag
    }

    /// Gives a place to `source` if it is a join without one, and before that to the joins that it has.
    fn push_joins(&mut self, plan: &Plan, source: Vertex) {
        let mut to_do = SmallVec::<[Vertex; 4]>::from_slice(&[source]);
        while let Some(&vertex) = to_do.last() {
            let (Vertex::Join(join), None) = (vertex, self.place(vertex)) else {
                to_do.pop();
                continue;
            };
            let (sources, known) = (plan.joins[join as usize].iter().copied(), to_do.len());
            to_do.extend(
                sources
                    .clone()
                    .filter(|&source| self.place(source).is_none()),
            );
            if to_do.len() == known {
                self.join_places[join as usize] = Some(self.push(vertex, sources));
            }
        }
    }

    fn push(&mut self, vertex: Vertex, sources: impl Iterator<Item = Vertex>) -> u32 {
        for source in sources {
            count_steps(1);
            self.sources.extend(self.place(source));
        }
        self.ends.push(self.sources.len());
        self.vertices.push(vertex);
        self.vertices.len() as u32 - 1
    }

    fn place(&self, vertex: Vertex) -> Option<u32> {
        match vertex {
            Vertex::Node(node) => Some(self.place_of(node)),
            Vertex::Join(join) => self.join_places[join as usize],
        }
    }

    pub(crate) fn place_of(&self, node: u32) -> u32 {
        self.node_places[node as usize]
    }

    pub(crate) fn places(&self) -> std::ops::Range<u32> {
        0..self.vertices.len() as u32
    }

    pub(crate) fn sources(&self, place: u32) -> &[u32] {
        let start = place
            .checked_sub(1)
            .map_or(0, |before| self.ends[before as usize]);
        &self.sources[start..self.ends[place as usize]]
    }
}
